"""Settings of the Training view and `workbench train`."""

import param

from workbench.errors import SettingError
from workbench.settings.runs import RunSettings

SOLVED_RETURN = 475  # Gymnasium's threshold for CartPole-v1


class TrainSettings(RunSettings):
    preset = "cartpole"
    learner = "on-policy"
    featured = (
        "total_steps",
        "learning_rate",
        "num_envs",
        "rollout_steps",
        "epochs",
        "reward_scale",
    )

    env: param.Selector[str] = param.Selector(
        default="cartpole", objects=["cartpole"], label="Environment", doc="What to learn."
    )
    num_envs = param.Integer(
        64, bounds=(1, 10**9), label="Copies", doc="Environments stepped together."
    )
    rollout_steps = param.Integer(
        32, bounds=(1, 10**6), label="Rollout steps", doc="Steps of each copy between updates."
    )
    epochs = param.Integer(4, bounds=(1, 100), label="Epochs", doc="Passes over each rollout.")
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
    clip = param.Number(
        0.2, bounds=(0.001, 10), label="Clip range", doc="How far a probability ratio may pay off."
    )
    entropy_coef = param.Number(
        0.0, bounds=(0, 100), label="Entropy bonus", doc="Rewards an undecided policy."
    )
    value_coef = param.Number(
        0.5, bounds=(0, 100), label="Value weight", doc="The critic's share of the loss."
    )
    max_grad_norm = param.Number(
        0.5, bounds=(1e-6, 1e30), label="Gradient cap", doc="Longer gradients are scaled down."
    )
    reward_scale = param.Number(
        0.05,
        bounds=(1e-6, 1e30),
        label="Reward scale",
        doc="Keeps the critic's targets small. Reported returns are not scaled.",
    )
    hidden = param.Integer(
        32, bounds=(1, 10**6), label="Hidden units", doc="In each of two layers of each network."
    )

    @property
    def goal(self) -> float | None:
        return SOLVED_RETURN

    @property
    def batch_size(self) -> int:
        return int(self.num_envs * self.rollout_steps)

    def validate(self) -> None:
        if self.batch_size < 2 * self.minibatches:
            raise SettingError(
                "minibatches",
                f"{self.minibatches} minibatches need at least {2 * self.minibatches} samples, "
                f"but copies × rollout steps is {self.batch_size}.",
            )
