"""The settings of PPO, and its presets for CartPole, Tag and the user's own environment."""

from typing import Any, ClassVar, NamedTuple

import param

from workbench.core.errors import SettingError
from workbench.envs.options import ContinuousOptions, GridOptions
from workbench.learn.settings import RunSettings
from workbench.samplers.catalogue import BROKEN, OURS, PLAIN

SOLVED_RETURN = 475  # Gymnasium's threshold for CartPole-v1


class RoleConfig(NamedTuple):
    """How the agents of one role act and learn."""

    learning_rate: float
    reward_scale: float
    random: bool = False
    """Every allowed action is equally likely, and nothing is learned."""
    pinned: int | None = None
    """The one action that it takes, whatever the mask."""


def choice(*objects: str, **options: Any) -> Any:
    """Declares a setting that is one of `objects`. The first is the default."""
    return param.Selector(default=objects[0], objects=list(objects), **options)


class PPOSettings(RunSettings):
    """The settings of PPO and A2C. The defaults suit CartPole, and each preset is a subclass."""

    learner = "workbench.learn.ppo.trainer:PPO"
    featured: ClassVar[tuple[str, ...]] = (
        "total_steps",
        "learning_rate",
        "num_envs",
        "rollout_steps",
        "entropy_coef",
        "reward_scale",
        "sampler",
    )
    changeable_on_resume = (*RunSettings.changeable_on_resume, "cuda_graph")

    num_envs = param.Integer(
        64, bounds=(1, 10**9), label="Environments", doc="Stepped together, by all ranks."
    )
    rollout_steps = param.Integer(
        32, bounds=(1, 10**6), label="Rollout steps", doc="Of each environment, between updates."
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
        doc="file.py:function, of probabilities [envs, agents, actions].",
    )
    start_from = param.String(
        "", label="Start from", doc="A run, or a file of its networks, whose weights to begin with."
    )
    cuda_graph = param.Boolean(
        True, label="CUDA graph", doc="A GPU replays each rollout as one graph, to the same result."
    )

    @property
    def environment(self) -> tuple[str, dict[str, Any]]:
        """The environment's name, and its options if it is built in."""
        raise NotImplementedError

    @property
    def scored_role(self) -> str | None:
        """The role whose mean return is the run's. None means the first role."""
        return None

    @property
    def keeps_start_rules(self) -> bool:
        """Whether the environment's options must equal those of the run in `start_from`."""
        return False

    @property
    def is_ppo(self) -> bool:
        return bool(self.algorithm == "ppo")

    def role_config(self, role: str) -> RoleConfig:
        return RoleConfig(self.learning_rate, self.reward_scale)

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
                f"but environments × rollout steps is {self.batch_size}.",
            )


class TrainSettings(PPOSettings):
    """The CartPole preset, which `workbench train` and the page start from."""

    preset = "cartpole"

    @property
    def environment(self) -> tuple[str, dict[str, Any]]:
        return "cartpole", {}

    @property
    def goal(self) -> float | None:
        return SOLVED_RETURN


class TagSettings(PPOSettings):
    """What the presets of both games of Tag share."""

    gamma = param.Number(0.98)
    runner = choice(
        "learns", "random", label="Runner", doc="A random one takes every action equally often."
    )
    runner_learning_rate = param.Number(
        5e-3,
        bounds=(0, 1e30),
        label="Runner's rate",
        doc="The other learning rate is the taggers'.",
    )

    @property
    def scored_role(self) -> str | None:
        return "tagger"

    def role_config(self, role: str) -> RoleConfig:
        if role == "runner":
            return RoleConfig(self.runner_learning_rate, self.reward_scale, self.runner == "random")
        return super().role_config(role)


class TagGridSettings(TagSettings, GridOptions):
    """The preset for Tag on a grid, in which the taggers chase a random runner."""

    preset = "tag-grid"
    featured = ("total_steps", "learning_rate", "taggers", "size", "runner", "sampler")

    total_steps = param.Integer(600_000)
    num_envs = param.Integer(256)
    rollout_steps = param.Integer(16)
    epochs = param.Integer(2)
    minibatches = param.Integer(4)
    entropy_coef = param.Number(0.01)
    reward_scale = param.Number(0.1)
    shared_layers = param.Boolean(True)
    activation = choice("relu", "tanh")
    eval_episodes = param.Integer(1000)
    runner = choice("random", "learns")

    @property
    def environment(self) -> tuple[str, dict[str, Any]]:
        return "tag-grid", GridOptions.options_in(self)

    @property
    def goal(self) -> float | None:
        return 8 if self.runner == "random" and GridOptions.are_default(self) else None


class TagContinuousSettings(TagSettings, ContinuousOptions):
    """The preset for continuous Tag, in which both roles learn. It is sized for a CPU."""

    preset = "tag-continuous"
    featured = ("total_steps", "learning_rate", "taggers", "runners", "runner", "sampler")

    total_steps = param.Integer(60_000)
    num_envs = param.Integer(8)
    rollout_steps = param.Integer(32)
    epochs = param.Integer(2)
    minibatches = param.Integer(4)
    learning_rate = param.Number(3e-3)
    runner_learning_rate = param.Number(3e-3)
    entropy_coef = param.Number(0.01)
    reward_scale = param.Number(0.1)
    hidden = param.Integer(64)
    shared_layers = param.Boolean(True)
    activation = choice("relu", "tanh")
    eval_episodes = param.Integer(16)
    checkpoint_seconds = param.Number(10.0)

    @property
    def environment(self) -> tuple[str, dict[str, Any]]:
        return "tag-continuous", ContinuousOptions.options_in(self)


class OwnEnvSettings(PPOSettings):
    """The preset for the user's environment. The task is unknown, so its defaults are cautious."""

    preset = "own"
    featured = ("env", *PPOSettings.featured)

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


PRESETS = (TrainSettings, TagGridSettings, TagContinuousSettings, OwnEnvSettings)
