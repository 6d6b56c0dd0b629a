"""One way to step any environment: single or vector, NumPy or torch, Gymnasium's API or older."""

import copy
import inspect
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from workbench.core.errors import InputError
from workbench.envs.opening import batched_layer
from workbench.formats.stored import Array
from workbench.inspecting.environments.fields import MalformedError, fields, numbers
from workbench.inspecting.environments.legal import Legal
from workbench.inspecting.environments.observer import Observer
from workbench.inspecting.environments.trace import Flags, Floats, Mode

_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation", "terminal_obs")
_MODES: dict[str, Mode] = {"next": "next-step", "same": "same-step", "disa": "disabled"}


@dataclass(frozen=True)
class Step:
    obs: Floats
    """[copies, components]"""
    reward: Floats
    terminated: Flags
    truncated: Flags
    final: Floats
    has_final: Flags

    @property
    def ended(self) -> Flags:
        return self.terminated | self.truncated


class Driver:
    def __init__(self, env: Any) -> None:
        self.env = env
        self._batched = batched_layer(env)
        self.is_vector = self._batched is not None
        self.copies = int(self._batched.num_envs) if self.is_vector else 1
        self._just_ended = np.zeros(self.copies, bool)
        self.observation_space = self._single_space("observation_space")
        self.action_space = self._single_space("action_space")
        if not isinstance(self.action_space, spaces.Space):
            raise InputError("The environment needs an action_space, from gymnasium.spaces.")
        self._actions = copy.deepcopy(self.action_space)
        if self.is_vector:
            self._actions = batch_space(self._actions, self.copies)
        self._is_sb3 = hasattr(env, "step_async") and hasattr(env, "env_method")
        metadata = getattr(env, "metadata", None) or {}
        stated = metadata.get("autoreset_mode", getattr(self._batched, "autoreset_mode", None))
        mode = _MODES.get(str(getattr(stated, "value", stated)).lower()[:4])
        mode = "same-step" if self._is_sb3 else mode
        self.states_mode = mode is not None
        self.mode: Mode = (mode or "next-step") if self.is_vector else "disabled"
        parameters = inspect.signature(env.reset).parameters.values()
        self._takes_seed = any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters)
        self.can_seed = self._takes_seed or callable(getattr(env, "seed", None))
        layers = _layers(env)
        declares = any(vars(e).get(n) is False for e in layers for n in ("copy", "_copy"))
        leading = (self.copies,) if self.is_vector else ()
        reuses = declares or metadata.get("copy") is False
        self.observer = Observer(self.observation_space, leading, reuses, "agents" in metadata)
        for layer in layers:  # A normaliser's running statistics are meant to outlive a reset.
            if hasattr(layer, "obs_rms") or hasattr(layer, "return_rms"):
                setattr(layer, "training" if self._is_sb3 else "update_running_mean", False)
        self.legal = Legal(env, self.action_space, self.copies if self.is_vector else None)
        self.device: torch.device | None = None
        self._sends_tensors = True
        self.steps, self.seconds = 0, 0.0

    def _single_space(self, name: str) -> Any:
        single = getattr(self.env, f"single_{name}", None)
        space = getattr(self.env, name, None)
        if single is None and space is getattr(
            self._batched, name, None
        ):  # as no wrapper changed it
            single = getattr(self._batched, f"single_{name}", None)
        if single is not None and self.is_vector:
            return single
        return self._unbatched(space)

    def _unbatched(self, space: Any) -> Any:
        """One copy's share of a space that may have been declared for the whole batch."""
        if self.is_vector and not hasattr(self.env, "env_method"):
            if isinstance(space, spaces.Box) and space.shape[1:] and space.shape[0] == self.copies:
                return spaces.Box(space.low[0], space.high[0], dtype=space.dtype.type)
            if isinstance(space, spaces.MultiDiscrete) and space.shape == (self.copies,):
                return space[0]
            if isinstance(space, spaces.Dict):
                return spaces.Dict({key: self._unbatched(part) for key, part in space.items()})
        return space if isinstance(space, spaces.Space) else None

    def seed_actions(self, seed: int) -> None:
        self._actions.seed(seed)

    def random_actions(self) -> Any:
        """Those that the mask allows. For a vector, with a leading axis of copies."""
        return self.legal.allowed(self._actions.sample())

    def reset(self, seed: int | None = None) -> Floats:
        if seed is not None and not self._takes_seed and self.can_seed:
            self.env.seed(seed)
        seeded = seed is not None and self._takes_seed
        result = self.env.reset(seed=seed) if seeded else self.env.reset()
        paired = (
            isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | list)
        )
        obs = result[0] if paired else result
        for _, value, _ in fields(obs, self.observation_space):
            self.device = value.device if torch.is_tensor(value) else None
        self.observer.look_back("reset()")
        rows = self.observer.observation(obs, None, np.zeros(self.copies, bool))
        self._just_ended = np.zeros(self.copies, bool)
        self._see_mask(obs, result[1] if paired else None, np.zeros(self.copies, bool), None)
        return rows

    def step(self, actions: Any) -> Step:
        given = map_arrays(self._as_given, actions)
        began = time.perf_counter()
        try:
            result = self.env.step(given)
        except (TypeError, AttributeError):
            if self.steps or not (self.device and self._sends_tensors):
                raise
            self._sends_tensors = False  # It returns tensors, but takes NumPy's arrays.
            return self.step(actions)
        if self.device and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.seconds += time.perf_counter() - began
        self.steps += 1
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise MalformedError("step() must return obs, reward, terminated, truncated and info.")
        obs, reward, *flags, info = result
        watch = self.observer
        watch.look_back("step()")
        terminated = watch.per_copy("terminated", flags[0]) != 0
        if len(flags) == 2:
            truncated = watch.per_copy("truncated", flags[1]) != 0
        else:
            truncated = terminated & self._timed_out(info)
            terminated = terminated & ~truncated
        # A vector may show the next episode's start at an end, or a step later.
        restarted = (self._just_ended | terminated | truncated) & self.is_vector
        rows = watch.observation(obs, watch.step, ~restarted)
        self._just_ended = terminated | truncated
        final, has_final = self._final(info, terminated | truncated, rows)
        step = Step(rows, watch.per_copy("reward", reward), terminated, truncated, final, has_final)
        self._see_mask(obs, info, step.ended, watch.step)
        watch.step += 1
        return step

    def _see_mask(self, obs: Any, info: Any, ended: Flags, step: int | None) -> None:
        self.legal.read(obs, info, ended)
        if finding := self.legal.dead_end(ended, step):
            self.observer.findings.setdefault((finding.code, ""), finding)

    def _as_given(self, action: Any) -> Any:
        """A copy, which the environment may change."""
        if not (self.device and self._sends_tensors) or isinstance(action, str):
            return copy.copy(action)
        return torch.tensor(action, device=self.device)

    def _timed_out(self, info: Any) -> Flags:
        infos = info if isinstance(info, list | tuple) else [info]
        given = [each.get("TimeLimit.truncated", each.get("time_outs", False)) for each in infos]
        return np.broadcast_to(numbers("info's time limits", given).ravel() != 0, self.copies)

    def _final(self, info: Any, ended: Flags, rows: Floats) -> tuple[Floats, Flags]:
        final, has_final = rows.copy(), np.zeros(self.copies, bool)
        if not (self.is_vector and ended.any()):
            return final, has_final
        if isinstance(info, list | tuple):
            given: Any = [_final_in(each) for each in info]
        elif (given := _final_in(info)) is None:
            return final, has_final
        if isinstance(given, list) or getattr(given, "dtype", None) == np.dtype(object):
            for n in np.flatnonzero(ended[: len(given)]):
                if given[n] is not None:
                    final[n], has_final[n] = self.observer.final(given[n], None)[0], True
        else:
            final[ended], has_final = self.observer.final(given, ended), ended
        return final, has_final

    def close(self) -> None:
        if callable(getattr(self.env, "close", None)):
            self.env.close()


def _final_in(info: Any) -> Any:
    keys = _FINAL_KEYS if isinstance(info, Mapping) else ()
    return next((info[key] for key in keys if key in info), None)


def _layers(env: Any) -> list[Any]:
    """Its wrappers, and those of the environments inside it."""
    inner = [vars(env).get(name) for name in ("env", "venv")] if hasattr(env, "__dict__") else None
    if inner is None:
        return []
    listed = vars(env).get("envs")
    inner += listed if isinstance(listed, list) else []
    return [env, *(layer for e in inner if e is not None and e is not env for layer in _layers(e))]


def map_arrays(change: Any, actions: Any) -> Any:
    if isinstance(actions, Mapping):
        return {key: map_arrays(change, part) for key, part in actions.items()}
    if isinstance(actions, tuple):
        return tuple(map_arrays(change, part) for part in actions)
    return change(actions)


def for_all(actions: Array) -> Array:
    """The first copy's action, for every copy."""
    return np.repeat(actions[:1], len(actions), axis=0)
