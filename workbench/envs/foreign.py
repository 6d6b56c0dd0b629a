"""One way to reset and step other people's environments, whichever their convention.

`ForeignEnv` knows how to tell a single environment from a vector, and how each is seeded, reset and
stepped. It repairs nothing, because `check-env` judges what it hands on. `EnvBatch` turns that into
arrays to learn from.

PPO, SAC, `record_dataset` and `check-env` all call an environment through this class. What a result
means is in `conventions`, which `watch` shares; a library with other calls has a class in
`translations`; and a new form of mask goes in `MaskReader`.
"""

import copy
import inspect
import reprlib
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from workbench.core.arrays import as_array
from workbench.core.errors import InputError
from workbench.envs import conventions
from workbench.envs.conventions import GYMNASIUM, Autoreset, attribute, convention_of
from workbench.envs.masks import Flags, MaskReader
from workbench.envs.roles import map_leaves
from workbench.envs.specs import as_gymnasium
from workbench.envs.translations import (
    ApiError,
    Translation,
    can_seed,
    reset_with,
    takes,
    translated,
)

_NUMBERS, _BOOLEANS = (float, int, np.floating, np.integer), (bool, np.bool_)
_RESET_MASK, _WARM_UP_STEPS = "reset_mask", 16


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

    It may be single or a vector, on NumPy or torch. A single environment counts as a vector of one
    that does not reset by itself, except that its actions and observations have no leading axis.
    """

    def __init__(self, env: Any, *, numpy_first: bool = False, strict_masks: bool = True) -> None:
        """An environment that returns tensors is sent tensors, and arrays if it refuses those.

        `numpy_first` reverses that order. For `strict_masks`, see `MaskReader`.
        """
        self.env, self._api, self._batched = env, translated(env), batched_layer(env)
        self.translation = own = self._api if isinstance(self._api, Translation) else None
        self.is_vector = self._batched is not None
        self.num_envs = int((own or self._batched).num_envs) if self.is_vector else 1
        self.leading = (self.num_envs,) if self.is_vector else ()
        self._is_sb3 = hasattr(self._api, "step_async") and hasattr(self._api, "env_method")
        self._is_skrl = conventions.is_skrl(env)
        self.observation_space = self._single_space("observation_space")
        """The space of one environment, or None if it declares none of Gymnasium's."""
        self.action_space = self._single_space("action_space")
        if not isinstance(self.action_space, spaces.Space):
            raise InputError("The environment needs an action_space, from gymnasium.spaces.")

        self._metadata = getattr(self._api, "metadata", None) or {}
        self.has_agents = own.has_agents if own else "agents" in self._metadata
        stack = _stack(env) if self.is_vector else [env]
        libraries = (each for layer in stack if (each := convention_of(layer)).library)
        self.convention = next(libraries, convention_of(env))
        """That of the simulator inside its wrappers."""
        declared = next(filter(None, (convention_of(x).autoreset(x) for x in stack)), None)
        declared = "same-step" if self._is_sb3 else declared
        declared = declared or ("disabled" if self._is_skrl and self.num_envs == 1 else None)
        self.declares_autoreset = declared is not None
        self.may_wait = not self.convention.keeps_final and not any(map(GYMNASIUM.autoreset, stack))
        """Whether its mode is only its library's usual one, so that next-step is right too."""
        self.autoreset: Autoreset = (declared or "next-step") if self.is_vector else "disabled"

        self.can_reset = hasattr(env, "reset") or hasattr(env, "async_reset")
        """False if it starts only once. `reset` then gives its present observations."""
        self.can_reset &= not (self._is_skrl and self.num_envs > 1)
        self.seeds_once = any(convention_of(layer).seeds_once(layer) for layer in stack)
        """Whether its library takes the seed when an environment is made, and not in a reset."""
        self.can_seed = own.can_seed if own else can_seed(env)
        self._reset_some = self._way_to_reset_some()
        self.can_reset_some = self._reset_some is not None and self.num_envs > 1
        self.has_read_mask = True
        """False while `options["reset_mask"]` may have been ignored."""
        self.mask_reader = MaskReader(self._api, self.action_space, self.leading, strict_masks)
        self.device: torch.device | None = None
        """Where its observations are, if they are tensors. It is known after a reset."""
        self._sends_tensors = not numpy_first
        self._obs: Any = None
        self.steps, self.seconds = 0, 0.0
        """How often its `step()` has returned, and the time spent there after the first."""
        self.first_seconds: dict[str, float] = {}
        """Of its first "reset" and its first "step", which may compile or load something."""

    @property
    def declares_reuse(self) -> bool:
        """Whether it says, with `copy=False`, that a call overwrites what earlier ones returned."""
        flags = (vars(layer).get(n) for layer in _layers(self.env) for n in ("copy", "_copy"))
        return any(flag is False for flag in (*flags, self._metadata.get("copy")))

    @property
    def holds_singles(self) -> bool:
        """Whether it is a vector of single environments, Gymnasium's or TorchRL's."""
        layers = [*_stack(self.env), attribute(self.env, "base_env")]
        return any(attribute(x, name) for x in layers for name in ("env_fns", "create_env_fn"))

    def freeze_normalisers(self) -> None:
        """Stops the running statistics of its normalising wrappers, which outlive a reset."""
        if isinstance(self.convention, conventions.TorchRL):
            learning = [m for m in self.env.modules() if attribute(m, "frozen") is False]
            if learning:  # TorchRL's have no statistics at all until they have seen some steps.
                self.env.set_seed(0)
                self.env.rollout(_WARM_UP_STEPS, break_when_any_done=False)
            for transform in learning:
                transform.freeze()
            return
        for layer in _layers(self.env):
            if hasattr(layer, "obs_rms") or hasattr(layer, "return_rms"):
                setattr(layer, "training" if self._is_sb3 else "update_running_mean", False)

    def reset(self, seed: int | None = None) -> RawReset:
        began = time.perf_counter()
        reset = self._read_reset(reset_with(self._api, seed))
        self.first_seconds.setdefault("reset", self.seconds_since(began))
        return reset

    def reset_some(self, which: Flags) -> RawReset:
        """Resets part of a vector. The masks are valid only for that part.

        The observation is None if the call returns none, as legged_gym's `reset_idx` does.
        """
        if (result := (self._reset_some or self._reset_by_mask)(which.copy())) is None:
            return RawReset(None, None)
        start = GYMNASIUM.start(self.env, result)
        arrays: list[Any] = []
        map_leaves(arrays.append, start.observation)
        if not which.all() and all(np.shape(array)[:1] == (which.sum(),) for array in arrays):
            result = conventions.with_rows(self._obs, np.flatnonzero(which), start.observation), {}
        return self._read_reset(result)

    def _way_to_reset_some(self) -> Callable[[Flags], Any] | None:
        if self.translation and self.translation.can_reset_some:
            return self._api.reset_some  # type: ignore[no-any-return]
        if self.translation and convention_of(self.env).is_pool:
            return None
        if name := _rows_parameter(self.env):
            return lambda which: self.env.reset(**{name: self._as_sent(np.flatnonzero(which))})
        if callable(attribute(self.env, "reset_idx")):
            return lambda which: self.env.reset_idx(self._as_sent(np.flatnonzero(which)))
        return self._reset_by_mask if takes(self._api.reset, "options") else None

    def _reset_by_mask(self, which: Flags) -> Any:
        options = _Options({_RESET_MASK: which})
        try:
            return self.env.reset(options=options)
        finally:
            self.has_read_mask = options.was_read

    def step(self, actions: Any) -> RawStep:
        """Takes a sample of the action space, batched for a vector. The environment gets a copy."""
        obs, reward, *flags, info = self._five_or_four(self._call_step(actions))
        self._obs = obs = self._as_declared(obs)
        if self._is_skrl:  # Its rewards and flags are columns.
            reward, *flags = (part.reshape(self.leading) for part in (reward, *flags))
        if not self.is_vector and _are_plain(reward, flags):
            return self._plain_step(obs, reward, flags, info)
        returned: list[Returned] = []
        done = self._rows("terminated", flags[0], returned) != 0
        terminated = np.asarray(done.all(1))
        if len(flags) == 2:
            limits = self._rows("truncated", flags[1], returned) != 0
            truncated = np.asarray(limits.all(1))
            if limits.shape == done.shape:  # Some agents may end in one way, and some in the other.
                truncated |= (done | limits).all(1) & ~terminated
        else:
            truncated = terminated & self._timed_out(info)
            terminated = terminated & ~truncated
        rewards = self._rows("reward", reward, returned).astype(np.float64)
        ended, masks, final_obs = terminated | truncated, None, []
        if self.is_vector and ended.any():
            finals = conventions.final_observations(info, np.flatnonzero(ended).tolist())
            final_obs = [(index, self._as_declared(final)) for index, final in finals]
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
        if self.translation:
            return getattr(self.translation, name)
        space: Any = getattr(self.env, name, None)
        if self._is_skrl:  # It declares one environment's, and flattens it.
            return spaces.flatten_space(space) if name == "observation_space" else space
        single = getattr(self.env, f"single_{name}", None) if self.is_vector else None
        if single is not None:
            return as_gymnasium(single)
        if space is getattr(self._batched, name, None):  # No wrapper has changed it.
            single = getattr(self._batched, f"single_{name}", None)
        return self._unbatched(as_gymnasium(space)) if single is None else as_gymnasium(single)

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

    def _as_declared(self, obs: Any) -> Any:
        """Makes a dictionary of a TensorDict, and takes rl_games' observation out of its own."""
        if type(obs) is np.ndarray or not isinstance(obs, Mapping):
            return obs
        if isinstance(self.observation_space, spaces.Box) and conventions.is_rl_games(obs):
            return obs["obs"]
        return obs if isinstance(obs, dict) else map_leaves(lambda part: part, obs)

    def _read_reset(self, result: Any) -> RawReset:
        obs, info, _ = GYMNASIUM.start(self.env, result)
        info = self._sb3_reset_infos() if self._is_sb3 and info is None else info
        self._obs = obs = self._as_declared(obs)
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
        result = self._api.step(given)
        seconds = self.seconds_since(began)
        self.first_seconds.setdefault("step", seconds)
        self.seconds += seconds if self.steps else 0.0
        self.steps += 1
        return result

    def seconds_since(self, began: float) -> float:
        """Waits for the environment's device first."""
        if self.device and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter() - began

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
        if self.is_vector and not self.declares_autoreset and conventions.has_time_outs(info):
            self.convention, self.autoreset = conventions.ISAAC_LAB, "same-step"
            self.declares_autoreset = True
        self.may_wait &= not conventions.has_time_outs(info)
        limits = [conventions.time_limit(each) for each in _listed(info)]
        given = as_array([False if limit is None else limit for limit in limits or [None]])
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
    convention = convention_of(env)
    if isinstance(convention, conventions.TorchRL) or (convention.is_pool and convention.size(env)):
        return env if convention.size(env) else None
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


def _listed(info: Any) -> Any:
    return info if conventions.is_per_row(info) else [info]


def layer_that_resets_some(env: Any) -> Any:
    """The layer that names the environments to reset, since `gym.make`'s wrappers hide that."""
    named = (x for x in _stack(env) if _rows_parameter(x) or callable(attribute(x, "reset_idx")))
    return next(named, env)


def _rows_parameter(env: Any) -> str | None:
    """Isaac Lab's `reset` takes `env_ids`."""
    parameters = inspect.signature(env.reset).parameters if hasattr(env, "reset") else {}
    return next((name for name in ("env_ids", "env_id") if name in parameters), None)


class _Options(dict[str, Any]):
    """Options for `reset` that notice whether the mask was looked at."""

    was_read = False

    def __getitem__(self, key: str) -> Any:
        self.was_read |= key == _RESET_MASK
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: str, *default: Any) -> Any:
        self.was_read |= key == _RESET_MASK
        return super().pop(key, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _stack(env: Any) -> list[Any]:
    """The environment and whatever it wraps, outermost first."""
    own = getattr(env, "__dict__", {})
    inner = next((own[name] for name in ("env", "_env") if hasattr(own.get(name), "step")), env)
    is_last = inner is env or isinstance(convention_of(env), conventions.TorchRL)
    return [env] if is_last else [env, *_stack(inner)]


def _layers(env: Any) -> list[Any]:
    """The environment, whatever it wraps, and the same for each environment of a vector."""
    if not hasattr(env, "__dict__"):
        return []
    inner, listed = [vars(env).get(name) for name in ("env", "venv")], vars(env).get("envs")
    inner += listed if isinstance(listed, list) else []
    return [env, *(layer for e in inner if e is not None and e is not env for layer in _layers(e))]
