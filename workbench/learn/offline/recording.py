"""`workbench.record_dataset`: playing whole episodes with any policy, and logging them."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from workbench.core.errors import InputError
from workbench.cuda.launch import require_count
from workbench.cuda.seeds import require_seed
from workbench.envs.batch import EnvBatch, SinglesBatch, open_batch
from workbench.envs.opening import factory_for
from workbench.envs.registry import ENVIRONMENTS, make_env
from workbench.formats.datasets.dataset import ROW_BYTES, Budget, Dataset
from workbench.formats.stored import Array
from workbench.learn.offline.policies import Policy
from workbench.samplers.categorical import Sampler

_MAX_BUILT_IN_ENVS, _MAX_OTHER_ENVS = 4096, 32


def record_dataset(
    env: Any,
    policy: Any = None,
    *,
    episodes: int = 1000,
    epsilon: float = 0.0,
    seed: int = 0,
    max_episode_steps: int = 10_000,
) -> Dataset:
    """Plays whole episodes and logs them. `env` is whatever `check_env` takes.

    `policy` maps a batch of observations to probabilities or to actions; None is uniform. With
    probability `epsilon` a uniform action is taken instead.
    """
    episodes, limit = (
        require_count("episodes", episodes),
        require_count("max_episode_steps", max_episode_steps),
    )
    if not (isinstance(epsilon, int | float | np.floating) and 0 <= epsilon <= 1):
        raise InputError(f"epsilon must be a number from 0 to 1, not {epsilon!r}.")
    with opened(env, episodes) as batch:
        count = int(batch.action_space.n)
        asked = policy if isinstance(policy, Policy | None) else Policy(policy, count)
        recorder = _Recorder(batch, asked, epsilon, require_seed(seed), limit)
        for start in range(0, episodes, batch.num_envs):
            recorder.play(min(batch.num_envs, episodes - start), seed if start == 0 else None)
    named = batch.env if env is batch else env
    return recorder.dataset(named if isinstance(named, str) else type(named).__name__)


@contextlib.contextmanager
def opened(env: Any, episodes: int, device: str = "cpu", **options: Any) -> Iterator[EnvBatch]:
    """Opens a batch of a size that suits `episodes`. It is closed only if `env` is a name.

    `record_dataset` takes that batch in place of an environment. `options` are a built-in's.
    """
    if isinstance(env, EnvBatch):
        yield env
        return
    if isinstance(env, str) and env in ENVIRONMENTS:
        num_envs = min(episodes, _MAX_BUILT_IN_ENVS)
        make: Any = partial(make_env, env, num_envs, 0, device, **options)
    else:
        num_envs = min(episodes, _MAX_OTHER_ENVS)
        make = factory_for(env, num_envs, device)
    batch = open_batch(make(), make, num_envs, flat=False, allow_fewer=True, singles=_NextStepBatch)
    with contextlib.closing(batch) if isinstance(env, str) else contextlib.nullcontext():
        actions = batch.action_space
        if not isinstance(actions, spaces.Discrete) or actions.start:
            raise InputError(f"The actions must be Discrete, from 0; these are {actions}.")
        yield batch


class _NextStepBatch(SinglesBatch):
    """Resets as Gymnasium's `SyncVectorEnv` does by default. Seeded datasets depend on that."""

    autoreset = "next-step"


class _Recorder:
    """Collects a dataset in rounds. In each, every environment plays one episode from a reset."""

    def __init__(
        self, batch: EnvBatch, policy: Policy | None, epsilon: float, seed: int, limit: int
    ) -> None:
        self._batch, self._policy, self._epsilon, self._limit = batch, policy, epsilon, limit
        self._count = int(batch.action_space.n)
        self._sampler, self._budget = Sampler(seed, "cpu"), Budget()
        self._steps: list[dict[str, Array]] = []
        self._states: list[Array] = []
        self._episodes = self._stored = 0
        self._has_masks = False

    def play(self, episodes: int, seed: int | None) -> None:
        batch, playing = self._batch, np.arange(episodes)
        batch.reset(seed)
        at = self._keep(batch.obs[playing])
        for number in range(1, self._limit + 1):
            batch.reset_ended()
            legal = self._legal(playing)
            weights = self._weights(batch.obs[playing], legal)
            # The environments that have finished their episode take their first legal action.
            actions = self._legal(np.arange(batch.num_envs)).argmax(1)
            actions[playing] = self._sampler.sample(torch.from_numpy(weights)).numpy()
            step = batch.step(actions[:, None])
            ended = batch.ended[playing] | (number == self._limit)
            terminated, next_legal = step.terminated[playing], self._legal(playing)
            row = {
                "episode": self._episodes + playing,
                "at": at,
                "next_at": self._keep(step.final_obs[playing]),
                "actions": actions[playing],
                "probabilities": weights[np.arange(len(playing)), actions[playing]],
                "rewards": step.rewards[playing],
                "terminated": terminated,
                "truncated": ended & ~terminated,
                "masks": legal,
                "next_masks": next_legal if batch.masks is None else next_legal | ended[:, None],
            }
            self._steps.append(row)
            playing, at = playing[~ended], row["next_at"][~ended]
            if not len(playing):
                break
        self._episodes += episodes

    def dataset(self, name: str) -> Dataset:
        names = set(self._steps[0]) - (set() if self._has_masks else {"masks", "next_masks"})
        rows: dict[str, Any] = {k: np.concatenate([step[k] for step in self._steps]) for k in names}
        order = np.argsort(rows.pop("episode"), kind="stable")
        if self._policy and self._policy.draws:  # It drew its own actions, with unknown odds.
            del rows["probabilities"]
        return Dataset(
            name=name,
            format="recorded",
            states=np.concatenate(self._states),
            source_rows=np.arange(len(order)),
            action_count=self._count,
            **{key: values[order] for key, values in rows.items()},
        )

    def _legal(self, envs: Array) -> Array:
        """The masks of those environments. Without any, it is a view that takes no memory."""
        if self._batch.masks is None:
            return np.broadcast_to(True, (len(envs), self._count))
        self._has_masks = True
        return self._batch.masks[envs]

    def _weights(self, obs: Array, legal: Array) -> Array:
        uniform: Array = legal / np.maximum(legal.sum(1, keepdims=True), 1)
        if self._policy is None:
            return uniform
        return (1 - self._epsilon) * self._policy(obs, legal) + self._epsilon * uniform

    def _keep(self, obs: Array) -> Array:
        """Stores observations, and returns their indices among the dataset's states."""
        try:
            self._budget.spend(2 * (obs.nbytes + len(obs) * ROW_BYTES))  # It is joined at the end.
        except InputError as error:
            raise InputError(f"Record fewer episodes: {error}") from error
        self._states.append(obs)
        self._stored += len(obs)
        return np.arange(self._stored - len(obs), self._stored)
