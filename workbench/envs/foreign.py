"""The conventions of other people's environments, all in one place.

`ForeignEnv` knows how to tell a single environment from a vector, how each is seeded, reset and
stepped, and where it puts its final observations and its masks. It repairs nothing, because
`check-env` judges what it hands on. `EnvBatch` turns that into arrays to learn from.

PPO, SAC, `record_dataset` and `check-env` all call an environment through this class, so a
convention that it learns works in all four. A new key of `info` goes in the tables below, and a new
form of mask in `MaskReader`.
"""

import copy
import inspect
import reprlib
import time
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from workbench.core.arrays import as_array
from workbench.core.errors import InputError
from workbench.envs.conventions import FINAL_OBSERVATION_KEYS, TIME_LIMIT_KEYS
from workbench.envs.masks import Flags, MaskReader
from workbench.envs.roles import map_leaves

Autoreset = Literal["next-step", "same-step", "disabled"]

_MODES: dict[str, Autoreset] = {"next": "next-step", "same": "same-step", "disa": "disabled"}
_NUMBERS, _BOOLEANS = (float, int, np.floating, np.integer), (bool, np.bool_)


class ApiError(InputError):
    """What an environment returned cannot be read as its API and its spaces describe it."""


class RawReset(NamedTuple):
    """What `reset()` returned. The observation is the environment's own object."""

    obs: Any
    masks: Flags | None


class Returned(NamedTuple):
    """A reward or a flag: the environment's own object, and its numbers in the same shape."""

    name: str
    value: Any
    array: NDArray[Any]


class RawStep(NamedTuple):
    """What `step()` returned. The observations are the environment's own objects."""

    obs: Any
    masks: Flags | None
    rewards: NDArray[np.float64]
    """[num_envs, however many it gave for each]"""
    terminated: Flags
    truncated: Flags
    final_obs: list[tuple[int | None, Any]]
    """Each final observation in `info`, after the index of its environment.

    An index of None stands for a batch: of all environments, or of those that ended.
    """
    returned: list[Returned]


class ForeignEnv:
    """One environment that somebody else wrote, with one way to reset and step it.

    It may be single or a vector, on NumPy or torch, and have Gymnasium's API, Gym's older one or
    that of Stable-Baselines3's `VecEnv`. A single environment counts as a vector of one that does
    not reset by itself, except that its actions and observations have no leading axis.
    """

    def __init__(self, env: Any, *, numpy_first: bool = False, strict_masks: bool = True) -> None:
        """An environment that returns tensors is sent tensors, and arrays if it refuses those.

        `numpy_first` reverses that order. For `strict_masks`, see `MaskReader`.
        """
        self.env, self._batched = env, batched_layer(env)
        self.is_vector = self._batched is not None
        self.num_envs = int(self._batched.num_envs) if self.is_vector else 1
        self.leading = (self.num_envs,) if self.is_vector else ()
        self._is_sb3 = hasattr(env, "step_async") and hasattr(env, "env_method")
        self.observation_space = self._single_space("observation_space")
        """The space of one environment, or None if it declares none of Gymnasium's."""
        self.action_space = self._single_space("action_space")
        if not isinstance(self.action_space, spaces.Space):
            raise InputError("The environment needs an action_space, from gymnasium.spaces.")

        self._metadata = getattr(env, "metadata", None) or {}
        self.has_agents = "agents" in self._metadata
        mode = self._metadata.get("autoreset_mode", getattr(self._batched, "autoreset_mode", None))
        declared = _MODES.get(str(getattr(mode, "value", mode)).lower()[:4])
        declared = "same-step" if self._is_sb3 else declared
        self.declares_autoreset = declared is not None
        self.autoreset: Autoreset = (declared or "next-step") if self.is_vector else "disabled"

        parameters = inspect.signature(env.reset).parameters.values()
        self._takes_seed = any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters)
        self.can_seed = self._takes_seed or callable(getattr(env, "seed", None))
        self.mask_reader = MaskReader(env, self.action_space, self.leading, strict_masks)
        self.device: torch.device | None = None
        """Where its observations are, if they are tensors. It is known after a reset."""
        self._sends_tensors = not numpy_first
        self.steps, self.seconds = 0, 0.0
        """How often its `step()` has returned, and the time spent there."""

    @property
    def declares_reuse(self) -> bool:
        """Whether it says, with `copy=False`, that a call overwrites what earlier ones returned."""
        flags = (vars(layer).get(n) for layer in _layers(self.env) for n in ("copy", "_copy"))
        return any(flag is False for flag in (*flags, self._metadata.get("copy")))

    def freeze_normalisers(self) -> None:
        """Stops the running statistics of its normalising wrappers, which outlive a reset."""
        for layer in _layers(self.env):
            if hasattr(layer, "obs_rms") or hasattr(layer, "return_rms"):
                setattr(layer, "training" if self._is_sb3 else "update_running_mean", False)

    def reset(self, seed: int | None = None) -> RawReset:
        if seed is not None and self._takes_seed:
            return self._read_reset(self.env.reset(seed=seed))
        if seed is not None and self.can_seed:
            self.env.seed(seed)
        return self._read_reset(self.env.reset())

    def reset_some(self, which: Flags) -> RawReset:
        """Resets part of a vector. The masks are valid only for that part."""
        return self._read_reset(self.env.reset(options={"reset_mask": which.copy()}))

    def step(self, actions: Any) -> RawStep:
        """Takes a sample of the action space, batched for a vector. The environment gets a copy."""
        obs, reward, *flags, info = self._five_or_four(self._call_step(actions))
        if not self.is_vector and _are_plain(reward, flags):
            return self._plain_step(obs, reward, flags, info)
        returned: list[Returned] = []
        terminated = np.asarray(self._rows("terminated", flags[0], returned).all(1))
        if len(flags) == 2:
            truncated = np.asarray(self._rows("truncated", flags[1], returned).all(1))
        else:
            truncated = terminated & self._timed_out(info)
            terminated = terminated & ~truncated
        rewards = self._rows("reward", reward, returned).astype(np.float64)
        ended, masks, final_obs = terminated | truncated, None, []
        if self.is_vector and ended.any():
            final_obs = _final_observations(info, ended)
            if self._is_sb3:  # Its infos are those of the last states, but `obs` has the starts.
                infos = zip(ended, self._sb3_reset_infos(), info, strict=True)
                info = [fresh if restarted else own for restarted, fresh, own in infos]
        if self.is_vector or not ended[0]:
            masks = self.mask_reader.read(obs, info, ended & (self.autoreset != "same-step"))
        return RawStep(obs, masks, rewards, terminated, truncated, final_obs, returned)

    def close(self) -> None:
        if callable(getattr(self.env, "close", None)):
            self.env.close()

    def _plain_step(self, obs: Any, reward: Any, flags: list[Any], info: Any) -> RawStep:
        """Reads the usual result of a single environment, with less work than `_rows` takes."""
        rewards, ends = np.array([[reward]], np.float64), np.array(flags)
        masks = None if any(flags) else self.mask_reader.read(obs, info, ends[:1])
        returned = [Returned("reward", reward, rewards.reshape(()))]
        return RawStep(obs, masks, rewards, ends[:1], ends[1:], [], returned)

    def _single_space(self, name: str) -> Any:
        single = getattr(self.env, f"single_{name}", None) if self.is_vector else None
        if single is not None:
            return single
        space = getattr(self.env, name, None)
        if space is getattr(self._batched, name, None):  # No wrapper has changed it.
            single = getattr(self._batched, f"single_{name}", None)
        return self._unbatched(space) if single is None else single

    def _unbatched(self, space: Any) -> Any:
        """One environment's share of a space that may have been declared for the whole batch."""
        if self.is_vector and not self._is_sb3:
            shape = getattr(space, "shape", None) or ()
            if isinstance(space, spaces.Box) and shape[1:] and shape[:1] == self.leading:
                return spaces.Box(space.low[0], space.high[0], dtype=space.dtype.type)
            if isinstance(space, spaces.MultiDiscrete) and shape == self.leading:
                return space[0]
            if isinstance(space, spaces.Dict):
                return spaces.Dict({key: self._unbatched(part) for key, part in space.items()})
        return space if isinstance(space, spaces.Space) else None

    def _read_reset(self, result: Any) -> RawReset:
        """Gym's older API, and Stable-Baselines3, return the observation alone."""
        obs, info = result, self._sb3_reset_infos() if self._is_sb3 else None
        info_types = Mapping | list if isinstance(result, tuple) else Mapping
        if (
            isinstance(result, tuple | list)
            and len(result) == 2
            and isinstance(result[1], info_types)
        ):
            obs, info = result
        arrays: list[Any] = []
        map_leaves(arrays.append, obs)
        self.device = next((array.device for array in arrays if torch.is_tensor(array)), None)
        return RawReset(obs, self.mask_reader.read(obs, info, np.zeros(self.num_envs, bool)))

    def _sb3_reset_infos(self) -> Any:
        inner = getattr(self.env, "unwrapped", self.env)
        return getattr(inner, "reset_infos", [{}] * self.num_envs)

    def _call_step(self, actions: Any) -> Any:
        try:
            return self._timed_step(actions)
        except (TypeError, AttributeError) as refusal:
            if self.steps or self.device is None:
                raise
            self._sends_tensors = not self._sends_tensors
            try:
                return self._timed_step(actions)
            except (TypeError, AttributeError):
                raise refusal from None

    def _timed_step(self, actions: Any) -> Any:
        given = map_leaves(self._as_sent, actions)
        began = time.perf_counter()
        result = self.env.step(given)
        if self.device and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.seconds += time.perf_counter() - began
        self.steps += 1
        return result

    def _as_sent(self, action: Any) -> Any:
        if self.device and self._sends_tensors and not isinstance(action, str):
            return torch.tensor(action, device=self.device)
        return action if isinstance(action, np.generic) else copy.copy(action)

    def _five_or_four(self, result: Any) -> Any:
        """Gym's older API, and Stable-Baselines3, have one flag `done` in place of two."""
        parts = result if isinstance(result, tuple | list) else [result]
        if len(parts) == 5 or (len(parts) == 4 and isinstance(parts[3], Mapping | list | tuple)):
            return parts
        found = ", ".join(type(part).__name__ for part in parts[:6])
        raise ApiError(
            "step() must return (obs, reward, terminated, truncated, info), "
            f"but returned ({found})."
        )

    def _rows(self, name: str, value: Any, returned: list[Returned]) -> NDArray[Any]:
        """Reads a reward or a flag as a row for each environment, and adds it to `returned`."""
        if self.has_agents and isinstance(value, Mapping) and value:
            return np.hstack([self._rows(name, part, returned) for part in value.values()])
        if (array := numbers_in(value)) is None:
            raise ApiError(f"step() returned {reprlib.repr(value)} as `{name}`, not a number.")
        if array.size % self.num_envs or not array.size:
            raise ApiError(f"{name} has shape {list(array.shape)}; expected {list(self.leading)}.")
        returned.append(Returned(name, value, array))
        return array.reshape(self.num_envs, -1)

    def _timed_out(self, info: Any) -> Flags:
        infos = info if isinstance(info, list | tuple) else [info]
        given = as_array([_first_of(TIME_LIMIT_KEYS, each, False) for each in infos])
        return np.broadcast_to(given.astype(bool).ravel(), self.num_envs)


def numbers_in(value: Any) -> NDArray[Any] | None:
    """The value as an array on the host, or None if it is not made of numbers."""
    try:
        array = as_array(value)
    except (TypeError, ValueError):
        return None
    return array if array.dtype.kind in "biuf" else None


def batched_layer(env: Any) -> Any:
    """The environment itself, or the one inside its wrappers, that has `num_envs`; else None.

    `gymnasium.make` puts a simulator that steps many environments, as Isaac Lab's does, in wrappers
    that hide this. A wrapper that takes the batch's axis off the actions makes it a single one.
    """
    layer = env
    while not hasattr(layer, "num_envs"):
        if not isinstance(layer, gymnasium.Wrapper):
            return None
        layer = layer.env
    if layer is env:
        return env
    outer, inner = (getattr(each, "action_space", None) for each in (env, layer))
    has_axis = (getattr(outer, "shape", None) or ())[:1] == (layer.num_envs,)
    is_batch = hasattr(layer, "single_action_space") or layer.num_envs > 1
    return layer if is_batch and (outer is inner or has_axis) else None


def _are_plain(reward: Any, flags: list[Any]) -> bool:
    """Whether these are one number and two booleans."""
    return (
        isinstance(reward, _NUMBERS)
        and len(flags) == 2
        and isinstance(flags[0], _BOOLEANS)
        and isinstance(flags[1], _BOOLEANS)
    )


def _final_observations(info: Any, ended: Flags) -> list[tuple[int | None, Any]]:
    if isinstance(info, list | tuple):
        given: Any = [_first_of(FINAL_OBSERVATION_KEYS, each) for each in info]
    elif (given := _first_of(FINAL_OBSERVATION_KEYS, info)) is None:
        return []
    if isinstance(given, list) or getattr(given, "dtype", None) == np.dtype(object):
        indices = np.flatnonzero(ended[: len(given)]).tolist()
        return [(index, given[index]) for index in indices if given[index] is not None]
    return [(None, given)]


def _first_of(keys: tuple[str, ...], info: Any, default: Any = None) -> Any:
    present = (info[key] for key in keys if isinstance(info, Mapping) and key in info)
    return next(present, default)


def _layers(env: Any) -> list[Any]:
    """The environment, whatever it wraps, and the same for each environment of a vector."""
    if not hasattr(env, "__dict__"):
        return []
    inner, listed = [vars(env).get(name) for name in ("env", "venv")], vars(env).get("envs")
    inner += listed if isinstance(listed, list) else []
    return [env, *(layer for e in inner if e is not None and e is not env for layer in _layers(e))]
