"""Settings of the on-policy trainer, and its presets for one kind of agent."""

from typing import Any, ClassVar, NamedTuple

import param

from workbench.core.errors import SettingError
from workbench.learn.settings import RunSettings
from workbench.samplers.catalogue import BROKEN, OURS, PLAIN

SOLVED_RETURN = 475  # Gymnasium's threshold for CartPole-v1


class RolePlan(NamedTuple):
    """How the agents of one role act and learn."""

    learning_rate: float
    reward_scale: float
    random: bool = False
    """Every allowed action is equally likely, and nothing is learned."""
    pinned: int | None = None
    """The one action that it takes, whatever the mask."""


def choice(*objects: str, **options: Any) -> Any:
    """The first is the default."""
    return param.Selector(default=objects[0], objects=list(objects), **options)


class OnPolicySettings(RunSettings):
    learner = "on-policy"
    featured: ClassVar[tuple[str, ...]] = (
        "total_steps",
        "learning_rate",
        "num_envs",
        "rollout_steps",
        "entropy_coef",
        "reward_scale",
        "sampler",
    )

    num_envs = param.Integer(
        64, bounds=(1, 10**9), label="Copies", doc="Environments stepped together, by all ranks."
    )
    rollout_steps = param.Integer(
        32, bounds=(1, 10**6), label="Rollout steps", doc="Steps of each copy between updates."
    )
    algorithm = choice(
        "ppo", "a2c", label="Algorithm", doc="a2c is the plain policy gradient, without a ratio."
    )
    epochs = param.Integer(
        4, bounds=(1, 100), label="Epochs", doc="PPO's passes over each rollout. A2C makes one."
    )
    minibatches = param.Integer(
        2, bounds=(1, 1024), label="Minibatches", doc="Optimiser steps in each pass."
    )
    learning_rate = param.Number(
        4e-3, bounds=(0, 1e30), label="Learning rate", doc="Adam's step size at the start."
    )
    anneal = param.Boolean(
        True, label="Anneal learning rate", doc="Lowers it in a straight line to 0 at the end."
    )
    gamma = param.Number(0.99, bounds=(0, 1), label="Discount γ", doc="Weight of the next step.")
    gae_lambda = param.Number(
        0.95, bounds=(0, 1), label="GAE λ", doc="0 trusts the critic; 1 trusts the rewards."
    )
    standardise = param.Boolean(
        True, label="Standardise advantages", doc="Over the whole rollout, before the first pass."
    )
    clip = param.Number(
        0.2, bounds=(0.001, 10), label="Clip range", doc="How far a probability ratio may pay off."
    )
    entropy_coef = param.Number(
        0.0, bounds=(0, 100), label="Entropy bonus", doc="Rewards an undecided policy."
    )
    value_coef = param.Number(
        0.5, bounds=(0, 100), label="Value weight", doc="The critic's share of the loss."
    )
    value_loss = choice("mse", "huber", label="Value loss", doc="Huber's is linear beyond 1.")
    value_clip = param.Number(
        0.0, bounds=(0, 1e30), label="Value clip", doc="PPO's range for a value. 0 is none."
    )
    max_grad_norm = param.Number(
        0.5, bounds=(1e-6, 1e30), label="Gradient cap", doc="Longer gradients are scaled down."
    )
    reward_scale = param.Number(
        0.05,
        bounds=(1e-12, 1e30),
        label="Reward scale",
        doc="Multiplies rewards, to keep the critic's targets small. Returns are shown unscaled.",
    )
    hidden = param.Integer(
        32, bounds=(1, 10**6), label="Hidden units", doc="In each of two layers of each network."
    )
    activation = choice("tanh", "relu", label="Activation", doc="Of the hidden layers.")
    shared_layers = param.Boolean(
        False, label="Shared layers", doc="The critic reads the policy's hidden layers."
    )
    normalise = param.Boolean(
        False, label="Normalise", doc="Standardises observations, and scales rewards, as it goes."
    )
    eval_steps = param.Integer(
        10_000, bounds=(1, 10**9), label="Eval steps", doc="Cuts off an episode that never ends."
    )
    sampler = choice(
        OURS,
        PLAIN,
        *BROKEN,
        label="Sampler",
        doc="Draws the discrete actions. All but the first two are broken on purpose.",
    )
    own_sampler = param.String(
        "",
        label="Your sampler",
        doc="file.py:function, of probabilities [copies, agents, actions].",
    )
    start_from = param.String(
        "", label="Start from", doc="A run, or a file of its networks, whose weights to begin with."
    )

    @property
    def environment(self) -> tuple[str, dict[str, Any]]:
        """Its name, and the options of a built-in one."""
        raise NotImplementedError

    @property
    def scored_role(self) -> str | None:
        """Whose mean is the return. None is the first."""
        return None

    @property
    def is_ppo(self) -> bool:
        return bool(self.algorithm == "ppo")

    def plan(self, role: str) -> RolePlan:
        return RolePlan(self.learning_rate, self.reward_scale)

    @property
    def names_server_files(self) -> bool:
        return bool(self.own_sampler or self.start_from)

    @property
    def batch_size(self) -> int:
        return int(self.num_envs * self.rollout_steps)

    def validate(self) -> None:
        super().validate()
        if self.batch_size < 2 * self.minibatches:
            raise SettingError(
                "minibatches",
                f"there must be at least {2 * self.minibatches} samples, two for each, "
                f"but copies × rollout steps is {self.batch_size}.",
            )


class TrainSettings(OnPolicySettings):
    preset = "cartpole"

    @property
    def environment(self) -> tuple[str, dict[str, Any]]:
        return "cartpole", {}

    @property
    def goal(self) -> float | None:
        return SOLVED_RETURN


class OwnEnvSettings(OnPolicySettings):
    """Cautious values, since nothing is known of the environment."""

    preset = "own"
    featured = ("env", *OnPolicySettings.featured)

    env = param.String(
        "cartpole", label="Environment", doc="A built-in name, a Gymnasium id, or file.py:factory."
    )
    total_steps = param.Integer(200_000)
    num_envs = param.Integer(16)
    rollout_steps = param.Integer(128)
    epochs = param.Integer(8)
    minibatches = param.Integer(8)
    learning_rate = param.Number(2e-3)
    entropy_coef = param.Number(0.005)
    hidden = param.Integer(64)
    eval_episodes = param.Integer(32)
    checkpoint_seconds = param.Number(5.0)
    normalise = param.Boolean(True)
    reward_scale = param.Number(1.0)

    @property
    def environment(self) -> tuple[str, dict[str, Any]]:
        return self.env.strip(), {}

    @property
    def subject(self) -> str:
        return str(self.env.strip())

    @property
    def names_server_files(self) -> bool:
        return self.env.strip() != "cartpole" or super().names_server_files
