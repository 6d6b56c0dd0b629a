"""How each library's environments are called, and what their results mean.

`watch` reads other people's calls through this module, and `ForeignEnv` makes its own through it.
It runs inside watched scripts, so it imports only the standard library. A convention is recognised
once for each class. After that, reading a result copies nothing and never waits for a GPU.
"""

import inspect
import sys
from collections.abc import Iterable, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any, Literal, NamedTuple

Autoreset = Literal["next-step", "same-step", "disabled"]

FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation", "terminal_obs")
TIME_LIMIT_KEYS = ("TimeLimit.truncated", "time_outs")
"""Under these keys the usual libraries' environments give them in a step's `info`."""

_MODES: dict[str, Autoreset] = {"next": "next-step", "same": "same-step", "disa": "disabled"}
_POOL_METHODS = ("send", "recv", "async_reset")
_BOOKKEEPING = ("step_count", "traj_count", "is_init", "episode_reward")
"""TorchRL's transforms put these among the observations."""


class Outcome(NamedTuple):
    """What a step returned, in Gymnasium's order and in the environment's own objects."""

    observation: Any
    reward: Any
    terminated: Any
    truncated: Any = None
    """None if there is only one flag. `terminated` is then `done`: see `time_limit`."""
    info: Any = None
    rows: Any = None
    """The number of each row's environment, if a step may return only some of them."""
    live: Any = None
    """Flags for the rows that took part, if the others are only padding."""


class Start(NamedTuple):
    """What a reset returned."""

    observation: Any
    info: Any = None
    rows: Any = None


class Convention:
    """Gymnasium's, which is also Gym's and Stable-Baselines3's.

    The others are subclasses. `args` and `kwargs` are always those of the environment's method.
    """

    library = ""
    """Its name, if the library settles when episodes start, and no environment need declare it."""
    keeps_final = True
    """Whether an environment that resets in the same step must hand over the final observation."""
    reuses: tuple[str, ...] = ()
    """What the library overwrites by design: "obs", or the "other" arrays."""
    by_agent = False
    """Whether each part of a step is a dictionary with an entry for each agent."""
    is_pool = False
    """Whether actions may be sent at one time, and their results fetched at another."""
    computes = False
    """Whether reading a call takes tensor operations."""

    def action(self, env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The action in a call of `step` or `send`."""
        return args[0] if args else next(iter(kwargs.values()), None)

    def addressed(self, env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The numbers of the environments that those actions are for, if the call names them."""
        return None

    def outcome(self, env: Any, result: Any) -> Outcome:
        """Reads the result of `step`, `step_wait` or `recv`."""
        if len(result) == 4:
            return Outcome(result[0], result[1], result[2], None, result[3])
        return Outcome(*result)

    def pooled(self, env: Any, outcome: Outcome) -> Outcome:
        """The same step with one reward and one end for each environment, to add up returns."""
        if (live := outcome.live) is None:
            return outcome
        terminated, truncated = (flags & live for flags in outcome[2:4])
        return outcome._replace(terminated=terminated, truncated=truncated)

    def start(self, env: Any, result: Any) -> Start:
        """Reads the result of `reset`. Gym's older API returns the observation alone."""
        if isinstance(result, tuple | list) and len(result) == 2 and _is_info(result):
            return Start(result[0], result[1])
        return Start(result.observation if _is_time_step(result) else result)

    def resets_some(self, env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a call of `reset` may name some environments. Ask before the call."""
        given = [*args, *(value for name, value in kwargs.items() if name != "seed")]
        return not all(value is None or isinstance(value, int) for value in given)

    def num_envs(self, env: Any) -> Any:
        """How many environments it steps at once, or None if it does not say so itself."""
        return attribute(env, "num_envs")

    def has_rows(self, env: Any, array: Any, reward: Any = None) -> bool:
        """Whether the first axis of an array that it returned counts environments."""
        if self.by_agent and isinstance(reward, Mapping):
            reward = next(iter(reward.values()), None)
        if self.num_envs(env) is not None or getattr(reward, "ndim", 0) > 0:
            return True
        return reward is None and not declares_spaces(env) and getattr(array, "ndim", 0) > 1

    def size(self, env: Any) -> Any:
        """How many it has in all. A pool may have more than it steps at once."""
        return self.num_envs(env)

    def batch_size(self, env: Any) -> Any:
        """How many rows a call returns."""
        return self.num_envs(env)

    def seeds_once(self, env: Any) -> bool:
        """Whether it takes its seed when it is made, and ignores that of a reset."""
        return False

    def autoreset(self, env: Any) -> Autoreset | None:
        """When it says that it starts new episodes, or when its library always does."""
        metadata = getattr(env, "metadata", None)
        mode = metadata.get("autoreset_mode") if isinstance(metadata, Mapping) else None
        mode = attribute(env, "autoreset_mode") if mode is None else mode
        if is_stable_baselines3(env):
            return "same-step"
        return _MODES.get(str(getattr(mode, "value", mode)).lower()[:4])

    def action_space(self, env: Any, agent: Any = None) -> Any:
        """One environment's, if it has any. Only its `low` and `high` can be relied on."""
        single = _passed_on(env, "single_action_space")
        return _passed_on(env, "action_space") if single is None else single


class IsaacLab(Convention):
    """Isaac Lab's and rsl_rl's: a batch that resets in the same step, and keeps no final
    observations. Learners bootstrap from `time_outs` instead.
    """

    library, keeps_final, reuses = "Isaac Lab", False, ("other",)

    def autoreset(self, env: Any) -> Autoreset | None:
        return super().autoreset(env) or "same-step"


class _TwoFlags(Convention):
    """(observation, reward, terminated, truncated), as simulators without a base class return."""

    def outcome(self, env: Any, result: Any) -> Outcome:
        return Outcome(*result)


class _FinalFourth(Convention):
    """(observation, reward, done, anything, info), where the fourth may be final observations."""

    def outcome(self, env: Any, result: Any) -> Outcome:
        return Outcome(result[0], result[1], result[2], None, {"": result[3]})


class LeggedGym(Convention):
    """legged_gym's: the critic's observation, or None, follows the policy's."""

    def outcome(self, env: Any, result: Any) -> Outcome:
        observation = self.start(env, result[:2]).observation
        return Outcome(observation, result[2], result[3], None, result[4])

    def start(self, env: Any, result: Any) -> Start:
        if not isinstance(result, tuple):
            return Start(result)
        policy, critic = result[:2]
        return Start({"policy": policy, "critic": critic} if hasattr(critic, "shape") else policy)


class _TimeSteps(Convention):
    """dm_env's. An episode's last step has the discount 0 unless a time limit cut it."""

    def outcome(self, env: Any, result: Any) -> Outcome:
        if result.reward is None:  # The step after an end only resets.
            return Outcome(result.observation, 0.0, False, False)
        last, goes_on = result.step_type == 2, result.discount != 0
        return Outcome(result.observation, result.reward, last & (last ^ goes_on), last & goes_on)


class PettingZoo(Convention):
    """PettingZoo's parallel API, and RLlib's. Agents may leave and join during an episode."""

    by_agent = True

    def pooled(self, env: Any, outcome: Outcome) -> Outcome:
        """The return is the mean over all possible agents, and ends with the last of them."""
        rewards, terminated, truncated = outcome.reward, outcome.terminated, outcome.truncated or {}
        agents = len(getattr(env, "possible_agents", None) or rewards) or 1
        ended: Any = bool(terminated)
        for agent in ("__all__",) if "__all__" in terminated else terminated:
            ended = ended & ((terminated[agent] != 0) | (truncated.get(agent, False) != 0))
        return Outcome(outcome.observation, sum(rewards.values()) / agents, ended)

    def action_space(self, env: Any, agent: Any = None) -> Any:
        space = getattr(env, "action_space", None)
        space = space(agent) if callable(space) else space
        return space.get(agent, space) if isinstance(space, Mapping) else space


class _EmulatedAgents(PettingZoo):
    """PufferLib's wrapper of a PettingZoo environment."""

    library, reuses = "PufferLib", ("obs", "other")


class EnvPool(Convention):
    """EnvPool's. A call may be for any of its environments, which `env_id` names."""

    library, is_pool = "EnvPool", True

    def addressed(self, env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rows = args[1] if len(args) > 1 else kwargs.get("env_id")
        rows = _entry(self.action(env, args, kwargs), "env_id") if rows is None else rows
        return range(size) if rows is None and (size := self.size(env)) else rows

    def action(self, env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[0] if args else kwargs.get("action")

    def outcome(self, env: Any, result: Any) -> Outcome:
        if _is_time_step(result):
            outcome = _TIME_STEPS.outcome(env, result)
            return outcome._replace(rows=getattr(result.observation, "env_id", None))
        outcome = super().outcome(env, result)
        return outcome._replace(rows=_entry(outcome.info, "env_id"))

    def start(self, env: Any, result: Any) -> Start:
        start = super().start(env, result)
        return start._replace(rows=_entry(start.info, "env_id"))

    def num_envs(self, env: Any) -> Any:
        return super().num_envs(env) or (len(env) if hasattr(type(env), "__len__") else None)

    def batch_size(self, env: Any) -> Any:
        configured = _entry(attribute(env, "config"), "batch_size")
        return configured or attribute(env, "batch_size") or self.size(env)

    def autoreset(self, env: Any) -> Autoreset | None:
        return super().autoreset(env) or ("next-step" if self.seeds_once(env) else None)

    def seeds_once(self, env: Any) -> bool:
        return _has(env, "all_env_ids") or not _takes(type(env), "reset", "seed")


class PufferLib(Convention):
    """PufferLib's. Each agent is a row, and every call returns the same buffers."""

    library, is_pool, keeps_final, reuses = "PufferLib", True, False, ("obs", "other")

    def outcome(self, env: Any, result: Any) -> Outcome:
        """`recv` adds the agents' numbers and their mask."""
        return Outcome(*result) if len(result) == 7 else super().outcome(env, result)

    def num_envs(self, env: Any) -> Any:
        return attribute(env, "agents_per_batch") or self.size(env)

    def size(self, env: Any) -> Any:
        return attribute(env, "num_agents")

    def autoreset(self, env: Any) -> Autoreset | None:
        """An emulated environment is reset by the vector that holds it."""
        if declared := super().autoreset(env):
            return declared
        if not attribute(env, "emulated"):
            return "same-step"
        return "next-step" if _has(env, "driver_env", "recv") else "disabled"


class TorchRL(Convention):
    """TorchRL's. One TensorDict goes in, and comes back with the results under "next"."""

    computes = True

    def action(self, env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, actions = super().action(env, args, kwargs), {}
        for key in env.action_keys:
            if _is_tensor(action := given.get(key, None)):
                is_one_hot = type(env.full_action_spec[key]).__name__ == "OneHot"
                action = action.detach().byte().argmax(-1) if is_one_hot else action
                actions[dotted(key)] = _in_rows(action, given.ndim)
        return next(iter(actions.values())) if len(actions) == 1 else actions

    def outcome(self, env: Any, result: Any) -> Outcome:
        if isinstance(result, tuple):  # `step_and_maybe_reset` adds what follows the resets.
            stepped = self.outcome(env, result[0])
            info = {FINAL_OBSERVATION_KEYS[0]: stepped.observation}
            return stepped._replace(observation=self._observation(env, result[1]), info=info)
        after, live = result.get("next"), result.get("_step", None)
        parts = {dotted(key): self._paid(after, key) for key in env.reward_keys}
        observation = self._observation(env, after)
        if len(parts) > 1:
            columns = ({name: part[at] for name, part in parts.items()} for at in range(3))
            return Outcome(observation, *columns)
        reward, terminated, truncated = next(iter(parts.values()))
        live = live.reshape(-1) if live is not None and reward.ndim == 1 else None
        return Outcome(observation, reward, terminated, truncated, None, None, live)

    def pooled(self, env: Any, outcome: Outcome) -> Outcome:
        """With several groups of agents, the first one's rewards are the return."""
        if isinstance(outcome.reward, dict):
            return Outcome(None, *(next(iter(part.values())) for part in outcome[1:4]))
        return super().pooled(env, outcome)

    def start(self, env: Any, result: Any) -> Start:
        return Start(self._observation(env, result))

    def resets_some(self, env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        given = args[0] if args else kwargs.get("tensordict")
        return given is not None and any(given.get(k, None) is not None for k in env.reset_keys)

    def num_envs(self, env: Any) -> Any:
        return env.batch_size.numel() if len(env.batch_size) else None

    def autoreset(self, env: Any) -> Autoreset | None:
        return "disabled"

    def action_space(self, env: Any, agent: Any = None) -> Any:
        spec = env.full_action_spec[env.action_keys[0]]
        if len(env.action_keys) > 1 or not hasattr(spec.space, "low"):
            return SimpleNamespace()
        first = (0,) * max(len(env.batch_size), len(spec.shape) - 1)
        low, high = (bound[first].cpu().numpy() for bound in (spec.space.low, spec.space.high))
        return SimpleNamespace(low=low, high=high)

    def observation_keys(self, env: Any) -> list[Any]:
        keys = env.observation_spec.keys(True, True)
        return [key for key in keys if dotted(key).rpartition(".")[2] not in _BOOKKEEPING]

    def flags(self, after: Any, group: tuple[str, ...]) -> tuple[Any, Any]:
        """`terminated` and `truncated` of a group of agents, or with () of the environments."""
        done = after.get((*group, "done"))
        terminated = after.get((*group, "terminated"), done)
        truncated = after.get((*group, "truncated"), None)
        return terminated, done ^ terminated if truncated is None else truncated

    def _observation(self, env: Any, data: Any) -> Any:
        """A dictionary by dotted names, or the tensor alone if there is only "observation"."""
        found = ((dotted(key), data.get(key, None)) for key in self.observation_keys(env))
        parts = {name: _in_rows(part, data.ndim) for name, part in found if _is_tensor(part)}
        return parts["observation"] if parts.keys() == {"observation"} else parts

    def _paid(self, after: Any, key: Any) -> tuple[Any, Any, Any]:
        """A reward with the flags that are nearest to it, all without their last axis of 1."""
        reward, group = after.get(key), () if isinstance(key, str) else key[:-1]
        while group and after.get((*group, "done"), None) is None:
            group = group[:-1]
        flags: Any = self.flags(after, group)
        if (done := flags[0]).shape != reward.shape:  # Its agents end together.
            shape = (*done.shape[:-1], *[1] * (reward.ndim - done.ndim + 1))
            flags = tuple(flag.all(-1).reshape(shape).expand(reward.shape) for flag in flags)
        reward, terminated, truncated = (
            _in_rows(part.squeeze(-1) if part.ndim > after.ndim else part, after.ndim)
            for part in (reward, *flags)
        )
        return reward, terminated, truncated


GYMNASIUM, ISAAC_LAB, _TIME_STEPS = Convention(), IsaacLab(), _TimeSteps()
_BY_CLASS: dict[type, Convention] = {}


def convention_of(env: Any) -> Convention:
    """The convention of an environment's class, as far as its public API shows that."""
    if (known := _BY_CLASS.get(type(env))) is None:
        known = _BY_CLASS[type(env)] = _by_api(env)
    return known


def _by_api(env: Any) -> Convention:
    if _has(env, "step_and_maybe_reset", "observation_spec"):
        return TorchRL()
    if callable(getattr(type(env), "action_space", None)):
        return _EmulatedAgents() if _has(env, "emulated") else PettingZoo()
    if _has(env, "num_agents", "single_observation_space"):
        return PufferLib() if _has(env, "recv") or not _has(env, "num_envs") else GYMNASIUM
    if _takes(type(env), "step", "env_id") or _has(env, *_POOL_METHODS):
        return EnvPool()
    if any(parent.__name__ == "VectorEnv" for parent in type(env).__mro__):
        return GYMNASIUM
    is_simulator = getattr(type(env), "is_vector_env", None) is True
    return ISAAC_LAB if is_simulator or _has(env, "get_observations", "num_actions") else GYMNASIUM


def recognise(env: Any, result: Any) -> Convention | None:
    """The convention of a class's first step, or None if that returned no transition.

    Trainers and schedulers have a `step` too. This may wait for a GPU.
    """
    known = convention_of(env)
    if isinstance(known, TorchRL):
        try:
            known.outcome(env, result)
        except (AttributeError, KeyError, RuntimeError, TypeError):  # Its agents' shapes differ.
            return None
        return known
    if _is_time_step(result):
        return known if isinstance(known, EnvPool) else _TIME_STEPS
    if not isinstance(result, tuple) or len(result) < 3 or result[0] is None:
        return None
    if len(result) == 7 and _has(env, "recv"):
        return PufferLib()
    if len(result) > 5:
        return None
    _, reward, ended, *rest = result
    if isinstance(reward, Mapping) and isinstance(ended, Mapping):
        return PettingZoo()
    if len(rest) == 2 and _is_privileged(*result[1:4]):
        return LeggedGym()
    if not (_are_flags(ended) and (hasattr(reward, "__float__") or _is_many(reward))):
        return None
    is_flag = bool(rest) and (type(rest[0]) is bool or is_like(rest[0], ended))
    if len(rest) == 1 and is_flag and "bool" in str(getattr(rest[0], "dtype", "bool")):
        return _TwoFlags()
    if len(rest) == 2 and not is_flag and _size(rest[0]) != _size(ended):
        return _FinalFourth()
    return GYMNASIUM if known.by_agent else known


def watched_methods(kind: type, parent: type) -> tuple[str, ...]:
    """The methods of a parent through which a class of environments may be stepped and reset."""
    names = ("step", "step_wait", "reset")
    if all(hasattr(kind, name) for name in _POOL_METHODS):
        return (*names, *_POOL_METHODS)
    if parent.__name__ == "ParallelEnv":  # TorchRL's others go through `step` and `reset`.
        return (*names, "step_and_maybe_reset")
    return names


def time_limit(info: Any) -> Any:
    """The flags in `info` that say which of a step's `done` are only time limits, or None."""
    return next((info[key] for key in TIME_LIMIT_KEYS if _holds(info, key)), None)


def final_observations(info: Any, ended: Iterable[int]) -> list[tuple[int | None, Any]]:
    """Each final observation in `info`, after the index of its environment.

    An index of None stands for a batch: of all environments, or of those that ended. `ended` has
    the indices of those, and is read only if each environment has an entry of its own.
    """
    if is_per_row(info):
        given: Any = {index: _final(info[index]) for index in ended if index < len(info)}
    elif is_per_row(whole := _final(info)) and not isinstance(whole, tuple):
        given = {index: whole[index] for index in ended if index < len(whole)}
    else:
        given = {None: whole}
    return [(index, final) for index, final in given.items() if final is not None]


def is_per_row(value: Any) -> bool:
    """Whether it holds an object for each environment, as Stable-Baselines3's `info` does."""
    is_objects = getattr(getattr(value, "dtype", None), "kind", "") == "O" and value.ndim > 0
    return is_objects or isinstance(value, list | tuple)


def is_like(one: Any, other: Any) -> bool:
    """Whether the first is an array or a flag of the second's shape."""
    is_array = isinstance(one, bool) or (hasattr(one, "dtype") and not isinstance(one, Mapping))
    return is_array and getattr(one, "shape", ()) == getattr(other, "shape", ())


def with_rows(whole: Any, rows: Any, some: Any) -> Any:
    """A copy of all environments' observations, with those of `rows` replaced by `some`."""
    if isinstance(whole, Mapping):
        return {key: with_rows(part, rows, some[key]) for key, part in whole.items()}
    merged = whole.clone() if hasattr(whole, "clone") else whole.copy()
    merged[rows] = some
    return merged


def dotted(key: Any) -> str:
    """The name of an entry of a TensorDict, which may be nested."""
    return key if isinstance(key, str) else ".".join(key)


def declares_spaces(env: Any) -> bool:
    return _has(env, "observation_space") or _has(env, "observation_spec")


def is_stable_baselines3(env: Any) -> bool:
    return _has(env, "step_async", "env_method")


def is_skrl(env: Any) -> bool:
    """Whether it is one of skrl's wrappers. Around a batch, those reset only once."""
    return all(hasattr(type(env), name) for name in ("num_envs", "num_agents", "state_space"))


def is_rl_games(observation: Mapping[str, Any]) -> bool:
    """Whether it is rl_games' pair of the policy's observation and the critic's."""
    return "obs" in observation and observation.keys() <= {"obs", "states"}


def has_time_outs(info: Any) -> bool:
    """Whether a step's `info` is like Isaac Lab's `extras`."""
    return _holds(info, TIME_LIMIT_KEYS[1])


def attribute(env: Any, name: str) -> Any:
    """An attribute of this very layer, or None.

    A missing one is never asked for: Gymnasium 0.29's wrappers would print a warning, and TorchRL's
    `ParallelEnv` would make up an answer.
    """
    return getattr(env, name, None) if _has(env, name) else None


def _passed_on(env: Any, name: str) -> Any:
    """Like `getattr`, but without the warning of Gymnasium 0.29's wrappers."""
    while getattr(type(env), "__getattr__", _has).__module__.startswith("gymnasium."):
        if _has(env, name):
            break
        env = vars(env).get("env")
    return getattr(env, name, None)


def _has(env: Any, *names: str) -> bool:
    own = getattr(env, "__dict__", ()) if type(env).__dictoffset__ else ()
    return all(name in own or hasattr(type(env), name) for name in names)


def _takes(owner: type, method: str, name: str) -> bool:
    function = getattr(owner, method, None)
    return isinstance(function, FunctionType) and name in inspect.signature(function).parameters


def _holds(info: Any, key: str) -> bool:
    return isinstance(info, Mapping) and key in info


def _entry(info: Any, key: str) -> Any:
    return info[key] if _holds(info, key) else None


def _final(info: Any) -> Any:
    return next((info[key] for key in FINAL_OBSERVATION_KEYS if _holds(info, key)), None)


def _is_info(pair: Any) -> bool:
    """Whether the second is a dictionary, or a list of them, and not a part of the observation."""
    info = pair[1]
    if isinstance(pair, tuple) and is_per_row(info):
        return not len(info) or isinstance(info[0], Mapping)
    return isinstance(info, Mapping)


def _is_time_step(result: Any) -> bool:
    return "step_type" in getattr(type(result), "_fields", ())


def _is_privileged(critic: Any, reward: Any, ended: Any) -> bool:
    is_batch = getattr(reward, "ndim", 0) == 1 and "float" in str(reward.dtype)
    is_rows = critic is None or (getattr(critic, "ndim", 0) > 1 and critic.shape[1] > 1)
    return is_batch and is_rows and is_like(ended, reward) and _are_flags(ended)


def _are_flags(value: Any) -> bool:
    dtype = str(getattr(value, "dtype", ""))
    if isinstance(value, bool | Mapping) or "bool" in dtype or "int" in dtype:
        return True
    return bool(dtype and getattr(value, "ndim", 0) and ((value == 0) | (value == 1)).all())


def _is_many(value: Any) -> bool:
    return isinstance(value, Mapping | list)


def _size(value: Any) -> int | None:
    """How many numbers an array or a number has; None for anything else."""
    if isinstance(value, int | float):
        return 1
    is_array = hasattr(value, "dtype") and not isinstance(value, Mapping)
    return len(value.reshape(-1)) if is_array and not is_per_row(value) else None


def _is_tensor(value: Any) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor)


def _in_rows(tensor: Any, batch_axes: int) -> Any:
    return tensor.flatten(0, batch_axes - 1) if batch_axes > 1 else tensor
