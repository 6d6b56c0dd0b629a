"""`workbench.record_dataset`: playing whole episodes with any policy, and logging them."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from workbench.core.errors import InputError
from workbench.cuda.launch import require_count
from workbench.cuda.seeds import require_seed
from workbench.envs.opening import factory_for
from workbench.envs.registry import ENVIRONMENTS, make_env
from workbench.formats.datasets.dataset import ROW_BYTES, Budget, Dataset
from workbench.formats.masks import allowed_by
from workbench.formats.stored import Array
from workbench.inspecting.rollouts.arrays import as_array
from workbench.learn.offline.policies import Policy
from workbench.samplers.categorical import Sampler

_MOST_KERNEL_COPIES, _MOST_PYTHON_COPIES = 4096, 32


def record_dataset(
    env: Any,
    policy: Any = None,
    *,
    episodes: int = 1000,
    epsilon: float = 0.0,
    seed: int = 0,
    max_episode_steps: int = 10_000,
) -> Dataset:
    """`env` is an environment, single or vector, or whatever `check_env` takes.

    `policy` maps a batch of observations to probabilities or to actions; None is uniform. With
    probability `epsilon` a uniform action is taken instead.
    """
    episodes, limit = (
        require_count("episodes", episodes),
        require_count("max_episode_steps", max_episode_steps),
    )
    if not (isinstance(epsilon, int | float | np.floating) and 0 <= epsilon <= 1):
        raise InputError(f"epsilon must be a number from 0 to 1, not {epsilon!r}.")
    with opened(env, episodes) as copies:
        count = int(copies.single_action_space.n)
        asked = policy if isinstance(policy, Policy | None) else Policy(policy, count)
        recorder = _Recorder(copies, asked, epsilon, require_seed(seed), limit)
        for start in range(0, episodes, copies.num_envs):
            recorder.play(min(copies.num_envs, episodes - start), seed if start == 0 else None)
    return recorder.dataset(env if isinstance(env, str) else type(env).__name__)


@contextlib.contextmanager
def opened(env: Any, episodes: int, device: str = "cpu", **options: Any) -> Iterator[Any]:
    """A vector environment. Only one that is made from a name is closed."""
    with contextlib.ExitStack() as resources:
        if isinstance(env, str) and env in ENVIRONMENTS:
            copies = make_env(env, min(episodes, _MOST_KERNEL_COPIES), 0, device, **options)
        else:
            count = min(episodes, _MOST_PYTHON_COPIES)
            make = factory_for(env, count, device)
            made = [copies := make()]
            if isinstance(copies, gymnasium.Env):
                # A factory may return one and the same environment each time.
                made += [other for _ in range(count - 1) if (other := make()) is not copies]
                copies = SyncVectorEnv([partial(_Borrowed, each) for each in made])
            for each in made:
                if isinstance(env, str) and hasattr(each, "close"):
                    resources.callback(each.close)
        if not hasattr(copies, "single_action_space"):
            raise InputError(f"Expected a Gymnasium environment, not a {type(copies).__name__}.")
        actions, observations = copies.single_action_space, copies.single_observation_space
        if not isinstance(actions, gymnasium.spaces.Discrete) or actions.start:
            raise InputError(f"The actions must be Discrete, from 0; these are {actions}.")
        if observations.shape is None:
            raise InputError(
                f"An observation must be one array, not a {type(observations).__name__}. "
                "Wrap the environment in gymnasium.wrappers.FlattenObservation."
            )
        yield copies


class _Borrowed(gymnasium.Wrapper[Any, Any, Any, Any]):
    def close(self) -> None:
        """Its owner does that."""


class _Recorder:
    """Each copy plays one episode from a reset, so the way that it resets itself is no matter."""

    def __init__(
        self, env: Any, policy: Policy | None, epsilon: float, seed: int, limit: int
    ) -> None:
        self._env, self._policy, self._epsilon, self._limit = env, policy, epsilon, limit
        self._count = int(env.single_action_space.n)
        self._sampler, self._budget = Sampler(seed, "cpu"), Budget()
        self._steps: list[dict[str, Array]] = []
        self._states: list[Array] = []
        self._episodes = self._stored = 0

    def play(self, episodes: int, seed: int | None) -> None:
        given, info = self._env.reset(seed=seed)
        obs, masks, playing = as_array(given), self._masks(info), np.arange(episodes)
        at = self._keep(obs[playing])
        for step in range(1, self._limit + 1):
            legal = np.ones((len(obs), self._count), bool) if masks is None else masks
            weights = self._weights(obs[playing], legal[playing])
            actions = legal.argmax(1)
            actions[playing] = self._sampler.sample(torch.from_numpy(weights)).numpy()
            sent = torch.tensor(actions, device=given.device) if torch.is_tensor(given) else actions
            given, rewards, terminated, truncated, info = self._env.step(sent)
            obs, next_masks = as_array(given), self._masks(info)
            over = (as_array(terminated) != 0) | (as_array(truncated) != 0)
            terminated, ended = as_array(terminated)[playing] != 0, over[playing]
            led_to = obs[playing]
            if "final_obs" in info and ended.any():
                led_to[ended] = np.stack(list(as_array(info["final_obs"])[playing[ended]]))
            ended |= step == self._limit
            row = {
                "episode": self._episodes + playing,
                "at": at,
                "next_at": self._keep(led_to),
                "actions": actions[playing],
                "probabilities": weights[np.arange(len(playing)), actions[playing]],
                "rewards": as_array(rewards)[playing].astype(np.float64),
                "terminated": terminated,
                "truncated": ended & ~terminated,
            }
            if masks is not None and next_masks is not None:
                row |= {"masks": masks[playing], "next_masks": next_masks[playing] | ended[:, None]}
            self._steps.append(row)
            playing, at, masks = playing[~ended], row["next_at"][~ended], next_masks
            if not len(playing):
                break
            if over.any() and self._env.metadata.get("autoreset_mode") is AutoresetMode.DISABLED:
                self._env.reset(options={"reset_mask": over})
        self._episodes += episodes

    def dataset(self, name: str) -> Dataset:
        names = set.intersection(*map(set, self._steps))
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

    def _weights(self, obs: Array, legal: Array) -> Array:
        uniform: Array = legal / np.maximum(legal.sum(1, keepdims=True), 1)
        if self._policy is None:
            return uniform
        return (1 - self._epsilon) * self._policy(obs, legal) + self._epsilon * uniform

    def _masks(self, info: Any) -> Array | None:
        masks = as_array(info.get("action_mask", ()))
        fits = masks.shape == (self._env.num_envs, self._count)
        return allowed_by(masks, "info['action_mask']") if fits else None

    def _keep(self, obs: Array) -> Array:
        try:
            self._budget.spend(2 * (obs.nbytes + len(obs) * ROW_BYTES))  # It is joined at the end.
        except InputError as error:
            raise InputError(f"Record fewer episodes: {error}") from error
        self._states.append(obs)
        self._stored += len(obs)
        return np.arange(self._stored - len(obs), self._stored)
