"""What the estimates estimate, from running the policy."""

from typing import Any

import numpy as np
import torch

from workbench.core.errors import InputError
from workbench.envs.discrete import DiscreteEnv
from workbench.formats.datasets.dataset import Dataset
from workbench.formats.stored import Array
from workbench.learn.offline.estimators import Episodes
from workbench.learn.offline.intervals import mean_with_interval
from workbench.learn.offline.policies import MORE_ACTIONS


def require_fit(env: Any, dataset: Dataset) -> None:
    theirs = (list(env.single_observation_space.shape), int(env.single_action_space.n))
    ours = (list(dataset.states.shape[1:]), dataset.action_count or 0)
    if np.prod(theirs[0]) != np.prod(ours[0]) or theirs[1] != ours[1]:
        raise InputError(
            f"The environment has observations {theirs[0]} and {theirs[1]} actions, but the "
            f"dataset has {ours[0]} and {ours[1]}." + f" {MORE_ACTIONS}" * (theirs[1] > ours[1])
        )


def discounted_returns(played: Dataset, gamma: float, rewards: Array | None = None) -> Array:
    episodes = Episodes(played.lengths)
    discounts = episodes.discounts(played.step_discounts(gamma))
    return episodes.sums(discounts * (played.rewards if rewards is None else rewards))


def true_values(
    env: Any, played: Dataset, gamma: float, logged: Dataset, chances: Array
) -> dict[str, Any]:
    """`played` is the policy's own episodes, and `chances` its probabilities at the logged rows.

    The per-step value needs an environment that can be put in each logged state.
    """
    returns = discounted_returns(played, gamma)
    error = float(returns.std() / max(len(returns) - 1, 1) ** 0.5)
    true = {"episode": mean_with_interval(returns) | {"standard_error": error}}
    if isinstance(env, DiscreteEnv):
        value = float(_rewards_at(env, logged, chances).mean())
        true["step"] = {"value": value, "standard_error": 0.0}
    return true


def _rewards_at(env: DiscreteEnv, logged: Dataset, chances: Array) -> Array:
    rewards = np.zeros(len(logged))
    for start in range(0, len(logged), env.num_envs):
        rows = np.arange(start, min(start + env.num_envs, len(logged)))
        observations = logged.states[logged.at[np.resize(rows, env.num_envs)]]
        state = env.state_showing(torch.tensor(observations, dtype=torch.float32))
        for action in range(env.action_count):
            env.state = state
            earned = env.step(np.full(env.num_envs, action))[1].cpu().numpy()
            rewards[rows] += chances[rows, action] * earned[: len(rows)]
    return rewards
