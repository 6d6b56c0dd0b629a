"""The adapter for any Gymnasium environment. All data crosses to the host and back."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import psutil
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, iterate

from workbench.core.errors import InputError
from workbench.cuda.devices import cpu_target
from workbench.cuda.memory import require_memory
from workbench.envs.adapter import ByRole, EnvAdapter, Observation, Outcome
from workbench.envs.foreign import CheckedEnv, on_host, users_code
from workbench.envs.kernel.base import KernelEnv
from workbench.envs.masks import leaves, masks_in
from workbench.envs.roles import Role, head_sizes

_WEIGHED_COPIES = 16  # What these take tells what the others will.
_DISCRETE = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class GymnasiumAdapter(EnvAdapter):
    def __init__(self, first: Any, make: Callable[[], Any], copies: int, device: torch.device):
        """`first` is what `make` returns: one environment, or a vector of them."""
        self._device = device
        self._tensors_on: torch.device | None = None
        if (
            isinstance(inner := getattr(first, "unwrapped", 0), KernelEnv)
            and "agents" in inner.metadata
        ):
            raise InputError(
                f"{type(first).__name__} hides the agents of the environment that it wraps. "
                "Return the KernelEnv itself, and do the wrapper's work in its source."
            )
        with users_code("The set-up"):
            self.env = first if hasattr(first, "num_envs") else _vector(first, make, copies)
            self.num_envs = self.env.num_envs
            self._observed = self.env.single_observation_space
            self._acted = self.env.single_action_space
            self._mode = AutoresetMode(self.env.metadata.get("autoreset_mode", "NextStep"))
            if not self._observed.is_np_flattenable:
                raise InputError(f"Observations in {self._observed} have no fixed size.")
            flat = spaces.Box(-np.inf, np.inf, (spaces.flatdim(self._observed),))
        self.roles = [Role("", None, flat, _one_row(self._acted), tuple(_fields(self._observed)))]
        self._choices = sum(head_sizes(self.roles[0].action_space))
        self._ended = np.zeros(self.num_envs, bool)

    def reset(self, seed: int) -> Observation:
        self._ended[:] = False
        with users_code("reset()"):
            obs, info = self.env.reset(seed=seed % 2**31)
            self._tensors_on = obs.device if torch.is_tensor(obs) else None
            return self._sight(self._flat(obs), info)

    def step(self, actions: ByRole) -> Outcome:
        given = self._nested(self._acted, actions[""][:, 0].cpu().numpy())
        with users_code("step()"):
            obs, rewards, *flags, info = self.env.step(given)
            terminated, truncated = (on_host(flag).astype(bool).reshape(-1) for flag in flags)
            rewards = on_host(rewards).astype(np.float32).reshape(self.num_envs, 1)
            idle, self._ended = self._ended, terminated | truncated
            rows = final = self._flat(obs)
            if self._ended.any() and self._mode is AutoresetMode.SAME_STEP:
                final = self._final(info.get("final_obs"), rows)
            if self._ended.any() and self._mode is AutoresetMode.DISABLED:
                obs, fresh = self.env.reset(options={"reset_mask": self._ended.copy()})
                rows = self._flat(obs)
                if self._choices and ("action_mask" in info or "action_mask" in fresh):
                    masks = np.where(self._ended[:, None], self._masks(fresh), self._masks(info))
                    info = {"action_mask": masks}
            return Outcome(
                self._sight(rows, info),
                {"": self._tensor(rewards)},
                self._tensor(terminated),
                self._tensor(truncated),
                {"": self._tensor(final[:, None])},
                self._tensor(idle) if self._mode is AutoresetMode.NEXT_STEP else None,
            )

    def _sight(self, rows: np.ndarray, info: Mapping[str, Any]) -> Observation:
        obs = {"": self._tensor(rows[:, None])}
        if "action_mask" not in info or not self._choices:
            return Observation(obs, {})
        mask = self._masks(info)[:, None]
        if self._mode is AutoresetMode.NEXT_STEP:
            mask[self._ended] = True  # A last state may allow nothing, and its action is ignored.
        return Observation(obs, {"": self._tensor(mask)})

    def _masks(self, info: Mapping[str, Any]) -> np.ndarray:
        return masks_in(info, self._acted, self.num_envs, self._choices)

    def _flat(self, obs: Any) -> np.ndarray:
        if isinstance(self._observed, spaces.Box):
            return (
                on_host(obs)
                .astype(np.float32)
                .reshape(self.num_envs, spaces.flatdim(self._observed))
            )
        each = iterate(batch_space(self._observed, self.num_envs), obs)
        return np.array([spaces.flatten(self._observed, one) for one in each], np.float32)

    def _final(self, given: Any, rows: np.ndarray) -> np.ndarray:
        if given is None:
            return rows
        if not (isinstance(given, list) or getattr(given, "dtype", None) == np.dtype(object)):
            return self._flat(given)
        final = rows.copy()
        for copy in np.flatnonzero(self._ended):
            final[copy] = spaces.flatten(self._observed, given[copy])
        return final

    def _nested(self, space: Any, rows: np.ndarray) -> Any:
        """From a row for each copy to what the space takes."""
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = list(space.values()) if isinstance(space, spaces.Dict) else list(space)
            ends = np.cumsum([sum(int(np.prod(x.shape)) for x in leaves(p)) for p in parts])
            values = map(self._nested, parts, np.split(rows, ends[:-1], axis=1))
            is_dict = isinstance(space, spaces.Dict)
            return dict(zip(space, values, strict=True)) if is_dict else tuple(values)
        rows = rows.reshape(self.num_envs, *space.shape) + getattr(space, "start", 0)
        if isinstance(space, spaces.Box):
            rows = rows.clip(space.low, space.high)
        rows = rows.astype(space.dtype)
        return torch.from_numpy(rows).to(self._tensors_on) if self._tensors_on else rows

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)


def _vector(first: Any, make: Callable[[], Any], copies: int) -> Any:
    before = psutil.Process().memory_info().rss
    envs = [first, *(make() for _ in range(min(copies - 1, _WEIGHED_COPIES)))]
    if rest := copies - len(envs):
        each = (psutil.Process().memory_info().rss - before) // _WEIGHED_COPIES
        require_memory(cpu_target(), rest * each, f"{copies:,} copies", "num_envs")
        envs += [make() for _ in range(rest)]
    if copies > 1 and envs[1] is first:
        raise InputError("The factory returns the same environment each time. Make a new one.")
    makers = [lambda env=env: CheckedEnv(env) for env in envs]
    return SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)


def _one_row(space: Any) -> spaces.Space[Any]:
    parts = leaves(space)
    if all(isinstance(leaf, _DISCRETE) for leaf in parts):
        return spaces.MultiDiscrete([size for leaf in parts for size in head_sizes(leaf)])
    if all(isinstance(leaf, spaces.Box) for leaf in parts):
        low, high = (np.hstack([getattr(x, end).ravel() for x in parts]) for end in ("low", "high"))
        return spaces.Box(low.astype(np.float32), high.astype(np.float32))
    raise InputError(f"Actions must be all discrete or all continuous, unlike {space}.")


def _fields(space: Any, name: str = "obs") -> list[str]:
    """A name for each column that `spaces.flatten` makes."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [field for key, part in parts for field in _fields(part, f"{name}[{key}]")]
    return [f"{name}[{column}]" for column in range(spaces.flatdim(space))]
