"""Which learner serves which settings."""

from importlib import import_module

from workbench.learn.learner import Learner
from workbench.learn.settings import RunSettings

# Named rather than imported, so that one algorithm does not wait for another's libraries.
_LEARNERS = {
    "on-policy": ("ppo", "PPO"),
    "economy": ("economy", "EconomyTrainer"),
    "sac": ("sac.learner", "SacLearner"),
    "offline": ("offline.dqn", "DQN"),
}


def learner_type(settings: type[RunSettings]) -> type[Learner]:
    module, name = _LEARNERS[settings.learner]
    kind: type[Learner] = getattr(import_module(f"workbench.learn.{module}"), name)
    return kind
