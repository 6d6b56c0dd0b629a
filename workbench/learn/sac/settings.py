"""Settings of `workbench.SAC`, and of the presets that train it."""

from collections.abc import Mapping
from typing import Any, ClassVar

import param
from typing_extensions import Self

from workbench.core.errors import SettingError
from workbench.core.settings import Settings, setting_name
from workbench.learn.settings import RunSettings

WALL, PENDULUM = "wall", "Pendulum-v1"
PLOTS = "sac.json"
PITFALLS = (
    "none",
    "broadcast",
    "summed-log-prob",
    "float64-as-float32",
    "transposed",
    "column-major",
    "no-log-std",
    "nan-through-clip",
)

_GOALS = {WALL: -1.0, PENDULUM: -200.0}


class AgentSettings(Settings):
    """The keyword arguments of `workbench.SAC`."""

    learning_rate = param.Number(
        2e-3, bounds=(0, 1e30), label="Learning rate", doc="Of all three Adam optimisers."
    )
    batch_size = param.Integer(
        256, bounds=(1, 10**7), label="Batch size", doc="(step, agent) pairs in each update."
    )
    gamma = param.Number(0.99, bounds=(0, 1), label="Discount γ", doc="Weight of the next step.")
    rho = param.Number(
        0.99, bounds=(0, 1), label="Target keeps", doc="Share of a target critic that stays: rho."
    )
    num_critics = param.Integer(2, bounds=(1, 32), label="Critics", doc="The lowest one counts.")
    nstep = param.Integer(
        1, bounds=(1, 1000), label="n-step", doc="Rewards summed before the critics take over."
    )
    nstep_reward_reduction: param.Selector[str] = param.Selector(
        default="sum",
        objects=["sum", "mean", "weighted_mean"],
        label="n-step reduction",
        doc="Divides the discounted sum by 1, by its length, or by its discounts' sum.",
    )
    alpha = param.Number(
        0.1, bounds=(0, 1e6), label="Temperature α", doc="The worth of a nat of entropy."
    )
    learn_alpha = param.Boolean(True, label="Learn α", doc="So as to reach the target entropy.")
    target_entropy = param.Number(
        None,
        bounds=(-1e6, 1e6),
        label="Target entropy",
        doc="Of actions scaled to ±1. Empty: minus the number of components.",
    )
    squash: param.Selector[str] = param.Selector(
        default="tanh",
        objects=["tanh", "softsign"],
        label="Squashing",
        doc="What keeps actions within their bounds.",
    )
    hidden = param.Integer(64, bounds=(1, 10**6), label="Hidden units", doc="In each layer.")
    layers = param.Integer(2, bounds=(1, 16), label="Hidden layers", doc="Of each network.")
    buffer_size = param.Integer(
        1_000_000, bounds=(1, 2**31 - 1), label="Buffer size", doc="Transitions, over all agents."
    )
    min_buffer_size = param.Integer(
        256, bounds=(1, 2**31 - 1), label="Ready from", doc="Transitions stored before training."
    )

    def validate(self) -> None:
        if self.min_buffer_size > self.buffer_size:
            raise SettingError(
                "min_buffer_size",
                f"{self.min_buffer_size:,} transitions never fit in a buffer of "
                f"{self.buffer_size:,}.",
            )
        if self.learn_alpha and not self.alpha:
            raise SettingError("alpha", "must start above 0, unless learn_alpha is false.")


class SacSettings(AgentSettings, RunSettings):
    """The settings of a SAC run. The defaults suit a small Gymnasium environment."""

    preset = "pendulum-sac"
    learner = "workbench.learn.sac.learner:SacLearner"
    featured: ClassVar[tuple[str, ...]] = ("env", "total_steps", "learning_rate", "squash")

    env = param.String(
        PENDULUM, label="Environment", doc="wall, a Gymnasium id, or file.py:factory."
    )
    num_envs = param.Integer(
        1, bounds=(1, 10**8), label="Environments", doc="On the wall, nodes. All share one policy."
    )
    updates_per_step = param.Integer(
        1, bounds=(1, 1000), label="Updates per step", doc="After each step of all agents."
    )
    warm_up_steps = param.Integer(
        100,
        bounds=(0, 10**7),
        label="Warm-up steps",
        doc="Of each agent, before the policy acts: unactuated on the wall, else at random.",
    )
    normalize_states = param.Boolean(
        False, label="Normalise states", doc="By the warm-up's means and deviations."
    )
    normalize_rewards = param.Boolean(
        False, label="Normalise rewards", doc="Likewise. Reported returns are not."
    )
    pitfall: param.Selector[str] = param.Selector(
        default="none",
        objects=list(PITFALLS),
        label="Plant a pitfall",
        doc="Runs faulty code. The checks are not told.",
    )
    watch = param.Boolean(
        True, label="Watch", doc="Runs a few steps under the checks of `workbench watch`."
    )
    total_steps = param.Integer(8000, doc="Summed over all agents.")
    checkpoint_seconds = param.Number(4.0)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Starts from the defaults that suit `env`, since the wall's sizes fit no other task."""
        given = {setting_name(key): value for key, value in values.items()}
        if isinstance(env := given.get("env"), str):
            given["env"] = env = WALL if env.strip().lower() == WALL else env.strip()
            defaults = (WallSettings if env == WALL else SacSettings).fields()
            given = {name: field.default for name, field in defaults.items()} | given
        return super().from_values(given)

    @property
    def names_server_files(self) -> bool:
        return self.env not in (WALL, PENDULUM)

    @property
    def subject(self) -> str:
        return f"{self.env}-sac"

    @property
    def goal(self) -> float | None:
        return _GOALS.get(self.env)

    def validate(self) -> None:
        super().validate()
        if not self.env:
            raise SettingError("env", f"must be {WALL}, a Gymnasium id, or file.py:factory.")
        if self.pitfall != "none" and self.env != WALL:
            raise SettingError("pitfall", f"can be planted only where env is {WALL}.")
        if (self.normalize_states or self.normalize_rewards) and not self.warm_up_steps:
            raise SettingError("warm_up_steps", "must be above 0 for normalising.")


class WallSettings(SacSettings):
    """The preset for the wall model, whose nodes are agents that share one policy."""

    preset = "wall-sac"
    featured = ("pitfall", "total_steps", "learning_rate", "num_envs", "nstep", "squash")

    env = param.String(WALL)
    num_envs = param.Integer(11_664)
    total_steps = param.Integer(640 * 11_664)
    updates_per_step = param.Integer(3)
    warm_up_steps = param.Integer(32)
    normalize_states = param.Boolean(True)
    learning_rate = param.Number(1e-3)
    gamma = param.Number(0.9)
    alpha = param.Number(0.01)
    buffer_size = param.Integer(32 * 11_664)
    eval_episodes = param.Integer(11_664)
    checkpoint_seconds = param.Number(2.0)


PRESETS = (WallSettings, SacSettings)
