"""Gives Gymnasium's API to the environments of libraries that are called in another way.

`conventions` says what their results mean. This module adds what only a caller needs: spaces,
actions in the library's own form, and results that have the same shape at every step.
"""

import inspect
import warnings
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from workbench.core.arrays import as_array
from workbench.core.errors import InputError
from workbench.envs import conventions
from workbench.envs.conventions import Outcome, Start, attribute, convention_of, with_rows
from workbench.envs.masks import MASK_KEY
from workbench.envs.specs import as_gymnasium, for_spec, space_of_spec


class ApiError(InputError):
    """What an environment returned cannot be read as its API and its spaces describe it."""


def translated(env: Any) -> Any:
    """Returns an object with Gymnasium's API, which is `env` itself if that is near enough."""
    convention = convention_of(env)
    if hasattr(type(env), "agent_iter"):
        raise InputError(
            f"{type(env).__name__} has PettingZoo's AEC API, in which agents take turns. Only the "
            "parallel API can be checked: return parallel_env(), or "
            "pettingzoo.utils.aec_to_parallel(env) if its agents act at once."
        )
    if isinstance(convention, conventions.TorchRL):
        return _FromTorchRL(env)
    if convention.by_agent:
        return _FromPettingZoo(env)
    if convention.is_pool and convention.size(env):
        return _FromPool(env)
    if attribute(env, "num_actions") and convention.size(env) and not hasattr(env, "action_space"):
        return _FromRslRl(env)
    if not hasattr(env, "reset"):
        raise InputError(f"{type(env).__name__} needs a reset(), or else num_envs and num_actions.")
    return env


def reset_with(env: Any, seed: int | None, **options: Any) -> Any:
    """Resets with a seed in whichever way the environment takes one, if it does."""
    if seed is not None and takes(env.reset, "seed"):
        return env.reset(seed=seed, **options)
    if seed is not None and callable(getattr(env, "seed", None)):
        env.seed(seed)
    return env.reset(**options)


def can_seed(env: Any) -> bool:
    reset = getattr(env, "reset", None)
    return callable(getattr(env, "seed", None)) or bool(reset and takes(reset, "seed"))


def takes(method: Any, name: str) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)


class Translation:
    """An environment with Gymnasium's API, around one without."""

    observation_space: Any = None
    """One environment's, as is `action_space`."""
    action_space: Any
    can_seed = True
    can_reset_some = False
    """Whether it has `reset_some`, which takes a mask and returns all observations."""
    has_agents = False
    """Whether an environment gets several rewards."""
    is_padded = False
    """Whether some agent's observation has been filled in, because it was not there."""

    def __init__(self, env: Any) -> None:
        self.env, self.convention = env, convention_of(env)
        self.num_envs = self.convention.num_envs(env)


class _FromTorchRL(Translation):
    convention: conventions.TorchRL
    can_reset_some = True
    _data: Any
    """The TensorDict from which the next step starts."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._axes = axes = len(env.batch_size)
        specs = {key: env.observation_spec[key] for key in self.convention.observation_keys(env)}
        parts = {conventions.dotted(key): space_of_spec(spec, axes) for key, spec in specs.items()}
        parts = {name: part for name, part in parts.items() if part is not None}
        is_plain = parts.keys() == {"observation"}
        self.observation_space = parts["observation"] if is_plain else spaces.Dict(parts)
        self._specs = {key: env.full_action_spec[key] for key in env.action_keys}
        actions = {
            conventions.dotted(key): space_of_spec(spec, axes, is_action=True)
            for key, spec in self._specs.items()
        }
        if not actions or None in actions.values():
            raise InputError("The environment needs an action_spec whose parts are all tensors.")
        self.action_space = spaces.Dict(actions) if len(actions) > 1 else actions.popitem()[1]
        rewards = [env.full_reward_spec[key].shape[axes:].numel() for key in env.reward_keys]
        self.has_agents = sum(rewards) > 1

    def reset(self, seed: int | None = None) -> Any:
        if seed is not None:
            self.env.set_seed(seed)
        return self._started(self.env.reset())

    def reset_some(self, which: Any) -> Any:
        data = self._data.clone()
        for key in self.env.reset_keys:
            done = data.get("done" if isinstance(key, str) else (*key[:-1], "done"))
            mask = torch.tensor(which).view(*self.env.batch_size, *[1] * (done.ndim - self._axes))
            data.set(key, mask.to(done.device).expand(done.shape).clone())
        return self._started(self.env.reset(data, select_reset_only=True))

    def step(self, actions: Any) -> Any:
        data = self._data.copy()
        for key, spec in self._specs.items():
            action = actions[conventions.dotted(key)] if len(self._specs) > 1 else actions
            data.set(key, for_spec(action, spec))
        data = self.env.step(data)
        self._data, outcome = self.env.step_mdp(data), self.convention.outcome(self.env, data)
        flags = outcome[2:4]
        if self.has_agents and data["next"].get("done", None) is not None:
            flags = self.convention.flags(data["next"], ())  # It may end before all agents do.
        return *outcome[:2], *flags, self._info(outcome.observation)

    def _started(self, data: Any) -> Any:
        self._data, obs = data, self.convention.start(self.env, data).observation
        return obs, self._info(obs)

    def _info(self, obs: Any) -> dict[str, Any]:
        """A group of agents has its mask beside its actions."""
        names = [conventions.dotted(key) for key in self._specs] if isinstance(obs, dict) else []
        masks = {
            name: obs[beside]
            for name in names
            if "." in name and (beside := f"{name.rpartition('.')[0]}.{MASK_KEY}") in obs
        }
        return {MASK_KEY: masks if len(names) > 1 else masks[names[0]]} if masks else {}


class _FromPettingZoo(Translation):
    """All possible agents as one environment. One that is absent keeps its last observation."""

    has_agents = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if not (agents := getattr(env, "possible_agents", None)):
            raise InputError(
                "The environment needs an action_space from gymnasium.spaces, or else "
                "possible_agents as in PettingZoo."
            )
        self.observation_space, self.action_space = (
            spaces.Dict({agent: as_gymnasium(space_of(agent)) for agent in agents})
            for space_of in (env.observation_space, env.action_space)
        )
        space = deepcopy(self.observation_space)
        space.seed(0)
        self._blank = space.sample()
        self.can_seed = can_seed(env)

    def reset(self, seed: int | None = None) -> Any:
        start = self.convention.start(self.env, reset_with(self.env, seed))
        self._latest: dict[Any, Any] = dict(self._blank)
        if not self.env.agents:
            raise ApiError("env.agents is empty after reset().")
        self._require("reset()", self.env.agents, observations=start.observation)
        return self._padded(start.observation), self._info(start.observation, start.info)

    def step(self, actions: Any) -> Any:
        acting = list(self.env.agents)
        result = self.env.step({agent: actions[agent] for agent in acting})
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            return result
        obs, rewards, terminated, truncated, info, *_ = self.convention.outcome(self.env, result)
        truncated = dict.fromkeys(acting, False) if truncated is None else truncated
        self._require("step()", acting, rewards=rewards, terminations=terminated)
        self._require("step()", acting, truncations=truncated)
        self._require("step()", self.env.agents, observations=obs)
        flags = [{agent: each[agent] for agent in acting} for each in (terminated, truncated)]
        if self.num_envs is None:
            flags = self._ends(acting, terminated, truncated)
        return self._padded(obs), rewards, *flags, self._info(obs, info)

    def _ends(self, acting: list[Any], terminated: Any, truncated: Any) -> list[Any]:
        for agent in acting:
            ended, stays = bool(terminated[agent] or truncated[agent]), agent in self.env.agents
            if ended and stays:
                raise ApiError(f"{agent!r} is still in env.agents after its episode has ended.")
            if not (ended or stays):
                raise ApiError(f"{agent!r} left env.agents, but was not terminated or truncated.")
        is_over = not self.env.agents
        is_cut = is_over and any(truncated[agent] for agent in acting)
        return [is_over and not is_cut, is_cut]

    def _require(self, call: str, agents: list[Any], **returned: Any) -> None:
        for name, given in returned.items():
            if not isinstance(given, Mapping):
                raise ApiError(f"The {name} that {call} returned are no dictionary by agent.")
            if missing := [agent for agent in agents if agent not in given]:
                raise ApiError(f"{call} returned {name} that have none for {missing[0]!r}.")
        if unknown := [agent for agent in agents if agent not in self._blank]:
            raise ApiError(f"{unknown[0]!r} is in env.agents, but not in possible_agents.")

    def _padded(self, obs: Mapping[Any, Any]) -> dict[Any, Any]:
        given = {agent: obs[agent] for agent in self._blank if agent in obs}
        self.is_padded |= len(given) < len(self._blank)
        padded = self._latest | given
        self._latest |= deepcopy({a: given[a] for a in given if a not in self.env.agents})
        return padded

    def _info(self, obs: Any, info: Any) -> dict[str, Any]:
        masks = {
            agent: own[MASK_KEY]
            for holder in (obs, info if isinstance(info, Mapping) else {})
            for agent in self.env.agents
            if isinstance(own := holder.get(agent), Mapping) and MASK_KEY in own
        }
        return {MASK_KEY: masks} if masks else {}


class _FromPool(Translation):
    """All environments of a pool in their order, however many of them a call returns."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.num_envs = count = int(self.convention.size(env))
        self.observation_space, self.action_space = (
            as_gymnasium(getattr(env, f"single_{name}", None) or getattr(env, name, None))
            for name in ("observation_space", "action_space")
        )
        self._batch = self.convention.batch_size(env)
        self._names_rows = isinstance(self.convention, conventions.EnvPool)
        if self._batch < count and not (self._names_rows and count % self._batch == 0):
            raise InputError(
                f"The pool returns {self._batch:,} of its {count:,} rows at a time, so they cannot "
                "all be stepped together. Make it with a batch_size equal to its num_envs."
            )
        self._is_direct = self._batch == count and hasattr(env, "step") and hasattr(env, "reset")
        self.can_seed = can_seed(env) if self._is_direct else takes(env.async_reset, "seed")
        self.can_reset_some = self._is_direct and takes(env.reset, "env_id")
        self._obs: Any = None

    def reset(self, seed: int | None = None) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*seed")  # EnvPool says that it takes none.
            if self._is_direct:
                start = self.convention.start(self.env, reset_with(self.env, seed))
                obs, info, _ = self._in_order([start])
                return obs, {} if info is None else info
            self.env.async_reset(**{"seed": seed} if self.can_seed and seed is not None else {})
        outcome = self._received()
        return outcome.observation, outcome.info

    def reset_some(self, which: Any) -> Any:
        rows = np.flatnonzero(which).astype(np.int32)
        start = self.convention.start(self.env, self.env.reset(env_id=rows))
        if start.rows is None:
            return start.observation, {}
        self._obs = with_rows(self._obs, as_array(start.rows), start.observation)
        return self._obs, {}

    def step(self, actions: Any) -> Any:
        if self._is_direct:
            result = self.env.step(actions)
            if not isinstance(result, tuple) or len(result) not in (4, 5):
                return result
            outcome = self._in_order([self.convention.outcome(self.env, result)])
        else:
            rows = [np.arange(self.num_envs, dtype=np.int32)] * self._names_rows
            self.env.send(actions, *rows)
            outcome = self._received()
        flags = [flag for flag in outcome[2:4] if flag is not None]
        parts = [outcome.reward, *flags]
        if self.num_envs == 1:  # PufferLib's emulation of one environment returns plain numbers.
            parts = [part if np.ndim(part) else np.array([part]) for part in parts]
        return outcome.observation, *parts, outcome.info

    def _received(self) -> Any:
        results = (self.env.recv() for _ in range(self.num_envs // self._batch))
        return self._in_order([self.convention.outcome(self.env, each) for each in results])

    def _in_order(self, parts: list[Any]) -> Any:
        whole, wanted = parts[0], list(range(self.num_envs))
        rows = wanted
        if whole.rows is not None:
            rows = np.concatenate([as_array(part.rows) for part in parts]).tolist()
        if sorted(rows) != wanted:
            raise ApiError(f"The pool returned the environments {rows[:16]}, and not each once.")
        if rows != wanted or len(parts) > 1:
            order, kind = np.argsort(rows), Start if isinstance(whole, Start) else Outcome
            whole = kind(*(_joined(each, order) for each in zip(*parts, strict=True)))
        self._obs = whole.observation
        return whole


def _joined(parts: Any, order: Any) -> Any:
    """Puts the rows of several results together. Whatever has no rows is left out."""
    if isinstance(parts[0], Mapping):
        keys = [key for key in parts[0] if all(key in part for part in parts)]
        joined = {key: _joined([part[key] for part in parts], order) for key in keys}
        return {key: value for key, value in joined.items() if value is not None}
    if not getattr(parts[0], "ndim", 0) or sum(map(len, parts)) != len(order):
        return None
    return (torch.cat(list(parts)) if torch.is_tensor(parts[0]) else np.concatenate(parts))[order]


class _FromRslRl(Translation):
    """rsl_rl's and legged_gym's simulators, which have no spaces and may have no `reset`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.action_space, self.can_seed = spaces.Box(-1, 1, (env.num_actions,)), can_seed(env)

    def reset(self, seed: int | None = None) -> Any:
        env = self.env
        result = reset_with(env, seed) if hasattr(env, "reset") else None
        result = env.get_observations() if result is None else result
        return result[0] if isinstance(result, tuple) else result, {}

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        if isinstance(conventions.recognise(self.env, result), conventions.LeggedGym):
            return result[0], *result[2:]
        return result
