"""The training presets of both games of Tag."""

from typing import Any

import param

from workbench.envs.tag_rules import ContinuousRules, GridRules
from workbench.learn.on_policy.settings import OnPolicySettings, RolePlan, choice


class TagSettings(OnPolicySettings):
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

    def plan(self, role: str) -> RolePlan:
        if role == "runner":
            return RolePlan(self.runner_learning_rate, self.reward_scale, self.runner == "random")
        return super().plan(role)


class TagGridSettings(TagSettings, GridRules):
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
        return "tag-grid", GridRules.options_in(self)

    @property
    def goal(self) -> float | None:
        return 8 if self.runner == "random" and GridRules.are_default(self) else None


class TagContinuousSettings(TagSettings, ContinuousRules):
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
        return "tag-continuous", ContinuousRules.options_in(self)
