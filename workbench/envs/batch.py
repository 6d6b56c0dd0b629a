"""Other people's environments as a batch of NumPy arrays, for PPO, SAC and `record_dataset`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np
import psutil
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from numpy.typing import NDArray

from workbench.core.arrays import as_array
from workbench.core.errors import InputError, WorkbenchError
from workbench.cuda.devices import cpu_backend
from workbench.cuda.memory import require_memory
from workbench.envs.conventions import Autoreset
from workbench.envs.foreign import ForeignEnv, RawStep, numbers_in
from workbench.envs.kernel.base import KernelEnv
from workbench.envs.masks import Flags, merged_masks
from workbench.envs.roles import leaves, map_leaves, nest, parts_of
from workbench.envs.translations import ApiError
from workbench.samplers.loading import describe_with_line, users_line

Array = NDArray[Any]
_WEIGHED_ENVS = 16  # The memory that these take predicts that of the others.


class Transition(NamedTuple):
    """The result of one step, with a row for each environment."""

    final_obs: Array
    """Where the actions led, before any reset."""
    rewards: NDArray[np.float64]
    terminated: Flags
    truncated: Flags
    idle: Flags
    """The environments that spent this step on a reset, and ignored their actions."""


class EnvBatch(ABC):
    """Environments that are stepped together: one vector environment, or many single ones.

    Actions are a row of numbers for each environment, with discrete choices counted from 0. The
    caller may keep every array that it is given. An error in the environment becomes an
    `InputError` that names the user's line.
    """

    seed_limit: ClassVar[int] = 2**31
    """A learner's seeds stay below this, since many environments take no larger ones."""

    num_envs: int
    autoreset: Autoreset
    obs: Array
    """What the next actions are chosen for."""
    masks: Flags | None
    """What those actions may be, as [num_envs, choices], if any environment says so."""

    def __init__(self, first: ForeignEnv, flat: bool) -> None:
        """With `flat`, or if it is no single array, an observation becomes a row of float32."""
        self.env, self.action_space = first.env, first.action_space
        if (space := first.observation_space) is None:
            space = _space_like(first.reset().obs, len(first.leading))
        self.observation_space = space
        if not space.is_np_flattenable:
            raise InputError(f"Observations in {space} have no fixed size.")
        self._flat = flat or space.shape is None
        self._is_one_array = isinstance(space, spaces.Box) or not self._flat
        self.obs_shape: tuple[int, ...] = (spaces.flatdim(space),) if self._flat else space.shape
        self.ended = np.zeros(self.num_envs, bool)
        """The environments whose episodes ended in the last step."""

    def reset(self, seed: int | None) -> None:
        self.ended = np.zeros(self.num_envs, bool)
        with users_code("reset()"):
            self._reset(seed)

    def step(self, actions: Array) -> Transition:
        """Steps all environments. Call `reset_ended` before the next step."""
        idle = self.ended & (self.autoreset == "next-step")
        with users_code("step()"):
            transition = self._step(self._in_action_space(self.action_space, actions), idle)
        self.ended = transition.terminated | transition.truncated
        return transition

    def reset_ended(self) -> None:  # noqa: B027
        """Starts new episodes after the last step's ends, where that does not happen by itself."""

    def state_dict(self) -> dict[str, Any] | None:
        """Returns the episodes in progress, or None if they cannot be saved."""
        return None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        raise InputError("This environment cannot load the state that the checkpoint has for it.")

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _reset(self, seed: int | None) -> None: ...

    @abstractmethod
    def _step(self, actions: Any, idle: Flags) -> Transition: ...

    def _in_action_space(self, space: Any, rows: Array) -> Any:
        if parts := parts_of(space):
            widths = [sum(math.prod(x.shape) for x in leaves(part)) for part in parts.values()]
            shares = np.split(rows, np.cumsum(widths)[:-1], axis=1)
            return nest(space, list(map(self._in_action_space, parts.values(), shares)))
        rows = rows.reshape(len(rows), *space.shape) + getattr(space, "start", 0)
        if isinstance(space, spaces.Box):
            rows = rows.clip(space.low, space.high)
        return rows.astype(space.dtype)

    def _one_obs(self, obs: Any) -> Array:
        """Copies one environment's observation, in its space's dtype unless that cuts fractions."""
        space = self.observation_space
        if not self._is_one_array:
            return self._shaped(spaces.flatten(space, map_leaves(_on_host, obs)), self.obs_shape)
        if type(obs) is np.ndarray and obs.shape == space.shape and obs.dtype == space.dtype:
            return np.array(obs)
        array = self._shaped(obs, space.shape)
        keeps_fractions = array.dtype.kind == "f" != space.dtype.kind
        return array.astype(array.dtype if keeps_fractions else space.dtype)

    def _shaped(self, obs: Any, shape: tuple[int, ...], leading: tuple[int, ...] = ()) -> Array:
        """Reshapes an observation, unless that would scramble its axes."""
        array = numbers_in(obs)
        if array is not None and array.shape == leading + shape:
            return array
        if array is not None and array.shape[: len(leading)] == leading:
            given, wanted = ([n for n in s if n != 1] for s in (array.shape[len(leading) :], shape))
            one_is_flat = 1 in (len(given), len(wanted))
            if given == wanted or (one_is_flat and math.prod(given) == math.prod(wanted)):
                return array.reshape(leading + shape)
        found = type(obs).__name__ if array is None else f"shape {array.shape}"
        raise ApiError(
            f"The environment returned an observation of {found}, but observation_space has the "
            f"shape {leading + shape}. `workbench check-env` looks closer."
        )

    def _stacked(self, rows: Any) -> Array:
        """Copies the observations of some environments into one array."""
        with np.errstate(over="ignore"):  # The learners name what is infinite.
            array = np.array(rows, np.float32 if self._flat else None)
        return array.reshape(len(array), *self.obs_shape)


class VectorBatch(EnvBatch):
    """A batch that is one vector environment, in whichever autoreset mode that has."""

    def __init__(self, env: ForeignEnv, flat: bool) -> None:
        self._env, self.num_envs, self.autoreset = env, env.num_envs, env.autoreset
        super().__init__(env, flat)
        if not self._is_one_array:
            self._batched_space = batch_space(self.observation_space, self.num_envs)

    def reset_ended(self) -> None:
        if self.autoreset != "disabled" or not self.ended.any():
            return
        with users_code("reset()"):
            obs, fresh = self._env.reset_some(self.ended)
            self.obs = self._all_obs(obs, self.num_envs)
        self.masks = merged_masks(self.ended, fresh, self.masks)

    def close(self) -> None:
        self._env.close()

    def _reset(self, seed: int | None) -> None:
        obs, self.masks = self._env.reset(seed)
        self.obs = self._all_obs(obs, self.num_envs)

    def _step(self, actions: Any, idle: Flags) -> Transition:
        step = self._env.step(actions)
        self.obs, self.masks = self._all_obs(step.obs, self.num_envs), step.masks
        final = self.obs.copy() if step.final_obs else self.obs
        for index, obs in step.final_obs:
            if index is None:
                ended, rows = step.terminated | step.truncated, self._all_obs(obs)
                final[ended] = rows[ended] if len(rows) == self.num_envs else rows
            else:
                final[index] = self._one_obs(obs).reshape(self.obs_shape)
        return Transition(final, _rewards(step), step.terminated, step.truncated, idle)

    def _all_obs(self, obs: Any, count: int | None = None) -> Array:
        if self._is_one_array:
            leading = (len(obs) if count is None else count,)
            return self._stacked(self._shaped(obs, self.observation_space.shape, leading))
        each = iterate(self._batched_space, map_leaves(_on_host, obs))
        return self._stacked([self._one_obs(one) for one in each])


class SinglesBatch(EnvBatch):
    """A batch of single environments, which are stepped in turn. Number i is seeded with seed + i.

    The batch resets them itself, in the same step unless `autoreset` is set to "next-step".
    """

    autoreset: Autoreset = "same-step"

    def __init__(self, envs: list[ForeignEnv], flat: bool) -> None:
        self._envs, self.num_envs = envs, len(envs)
        super().__init__(envs[0], flat)
        if any(env.action_space != self.action_space for env in envs[1:]):
            raise InputError("The factory makes environments whose action spaces differ.")
        self._each_obs: list[Any] = [None] * len(envs)
        self._each_masks: list[Flags | None] = [None] * len(envs)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _reset(self, seed: int | None) -> None:
        for index in range(self.num_envs):
            self._reset_one(index, None if seed is None else seed + index)
        self._gather()

    def _step(self, actions: Any, idle: Flags) -> Transition:
        rewards, final = np.zeros(self.num_envs), []
        terminated, truncated = np.zeros((2, self.num_envs), bool)
        for index in range(self.num_envs):
            if idle[index]:
                self._reset_one(index, None)
            else:
                action = map_leaves(lambda array: array[index], actions)  # noqa: B023
                rewards[index], terminated[index], truncated[index] = self._step_one(index, action)
            final.append(self._each_obs[index])
            if self.autoreset == "same-step" and (terminated[index] or truncated[index]):
                self._reset_one(index, None)
        self._gather()
        return Transition(self._stacked(final), rewards, terminated, truncated, idle)

    def _reset_one(self, index: int, seed: int | None) -> None:
        obs, self._each_masks[index] = self._envs[index].reset(seed)
        self._each_obs[index] = self._one_obs(obs)

    def _step_one(self, index: int, action: Any) -> tuple[float, bool, bool]:
        step = self._envs[index].step(action)
        self._each_obs[index], self._each_masks[index] = self._one_obs(step.obs), step.masks
        return _rewards(step)[0], step.terminated[0], step.truncated[0]

    def _gather(self) -> None:
        self.obs, self.masks = self._stacked(self._each_obs), None
        for index, masks in enumerate(self._each_masks):
            if masks is not None:
                if self.masks is None:
                    self.masks = np.ones((self.num_envs, masks.shape[1]), bool)
                self.masks[index] = masks[0]


def open_batch(
    first: Any,
    make: Callable[[], Any],
    num_envs: int,
    *,
    flat: bool = True,
    allow_fewer: bool = False,
    singles: type[SinglesBatch] = SinglesBatch,
) -> EnvBatch:
    """Makes a batch of `first`, which `make` returned. A vector environment keeps its own size.

    A single one is joined by more from `make`, in a batch of the type `singles`. If `make` returns
    `first` again, that is an error, or with `allow_fewer` the batch has only that one.
    """
    inner = getattr(first, "unwrapped", first)
    if inner is not first and isinstance(inner, KernelEnv) and "agents" in inner.metadata:
        raise InputError(
            f"{type(first).__name__} hides the agents of the environment that it wraps. "
            "Return the KernelEnv itself, and do the wrapper's work in its source."
        )
    with users_code("The set-up"):
        if (env := ForeignEnv(first)).translation and env.has_agents:
            raise InputError(
                f"{type(first).__name__} has several agents. `workbench check-env` and `workbench "
                "watch` take it, but here only a KernelEnv may have agents."
            )
        if env.is_vector:
            return VectorBatch(env, flat)
        made = [first, *(other for other in _make_more(make, num_envs - 1) if other is not first)]
        if len(made) < num_envs and not allow_fewer:
            raise InputError("The factory returns the same environment each time. Make a new one.")
        return singles([ForeignEnv(each, numpy_first=True) for each in made], flat)


@contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Turns what an environment raises into an error that names the user's line."""
    try:
        yield
    except WorkbenchError:
        raise
    except (Exception, SystemExit) as error:
        said = f"{doing} of the environment raised {describe_with_line(error).rstrip('.')}."
        advice = " It must follow Gymnasium's API; `workbench check-env` looks closer."
        raise InputError(said if users_line(error).file else said + advice) from error


def _make_more(make: Callable[[], Any], count: int) -> list[Any]:
    before = psutil.Process().memory_info().rss
    envs = [make() for _ in range(min(count, _WEIGHED_ENVS))]
    if rest := count - len(envs):
        each = (psutil.Process().memory_info().rss - before) // _WEIGHED_ENVS
        require_memory(cpu_backend(), rest * each, f"{count + 1:,} environments", "num_envs")
    return envs + [make() for _ in range(rest)]


def _rewards(step: RawStep) -> NDArray[np.float64]:
    if (count := step.rewards.shape[1]) != 1:
        raise ApiError(f"step() returned {count:,} rewards for an environment, not one number.")
    return step.rewards[:, 0]


def _on_host(value: Any) -> Any:
    return as_array(value) if torch.is_tensor(value) else value


def _space_like(obs: Any, leading: int) -> spaces.Space[Any]:
    """A space for an environment that declares none, from one of its observations."""
    if isinstance(obs, Mapping):
        return spaces.Dict({key: _space_like(part, leading) for key, part in obs.items()})
    if (array := numbers_in(obs)) is None:
        raise InputError("The environment needs an observation_space, from gymnasium.spaces.")
    return spaces.Box(-np.inf, np.inf, array.shape[leading:])
