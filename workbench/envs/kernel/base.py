"""`workbench.KernelEnv`, and the reading of its arguments, with clear errors."""

import functools
import inspect
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from workbench.core.errors import InputError, InputTypeError, suggest
from workbench.cuda.backend import Backend
from workbench.cuda.devices import choose_device
from workbench.cuda.eager import eager, mark_overwritten
from workbench.cuda.launch import Attempt, Launch, LaunchCache, require_count
from workbench.cuda.memory import require_memory
from workbench.cuda.seeds import Seed
from workbench.cuda.signature import C_TYPES
from workbench.envs.kernel.guards import ActionChecker, FencedArrays, guard_against_crashes
from workbench.envs.kernel.program import ARRAY_PREFIX, NUM_ENVS, Layout, Program, read_source
from workbench.envs.roles import DISCRETE_SPACES, Role, head_sizes
from workbench.envs.vector import SameStepEnv

_CLOCKS = {"time": Layout(torch.int32, ()), "wb_tick": Layout(torch.int64, ())}
_FLAGS = ("terminated", "wb_truncated", "wb_ended")
_LATEST = "latest"
"""Among the launches: a whole step, for actions like the last that went the general way."""
_DONE = (None,)  # neither declined nor faulted
_PLAIN_TYPES: dict[Any, torch.dtype] = {float: torch.float32, int: torch.int32, bool: torch.bool}
_PLAIN_TYPES |= {torch.empty(0, dtype=dtype).numpy().dtype.type: dtype for dtype in C_TYPES}


class KernelEnv(SameStepEnv):
    """A vector environment whose reset, step and observe functions are written in CUDA C++.

    It has Gymnasium's vector API on torch tensors, and resets in the step that ends an episode.
    docs/environments.md has a template, and what the functions may take.
    """

    source: ClassVar[str | os.PathLike[str]]
    """The file of the functions, relative to the one that defines the subclass."""

    def __init__(
        self,
        num_envs: int = 1,
        seed: int | None = None,
        device: str | torch.device = "auto",
        *,
        observation_space: spaces.Space[Any] | Mapping[str, spaces.Space[Any]],
        action_space: spaces.Space[Any] | Mapping[str, spaces.Space[Any]],
        state: Mapping[str, Any],
        constants: Mapping[str, Any] | None = None,
        agents: int | Mapping[str, int] | None = None,
        fields: Sequence[str] | Mapping[str, Sequence[str]] = (),
        max_episode_steps: int | None = None,
        copy: bool = True,
    ) -> None:
        self.metadata = dict(SameStepEnv.metadata)
        self.num_envs, self.copy = require_count("num_envs", num_envs), copy
        if max_episode_steps is not None:
            require_count("max_episode_steps", max_episode_steps)
        self.max_episode_steps = max_episode_steps
        self._backend, self.why_not_gpu = choose_device(device)
        self.device = self._backend.device
        self._roles = read_roles(agents, observation_space, action_space, fields)
        self._role_names = dict.fromkeys(role.name for role in self._roles)
        if agents is not None:
            self.metadata["agents"] = agents

        source = read_source(self._source_path())
        if self.device.type == "cpu":
            guard_against_crashes(source.path)
        numbers, tables = read_constants(constants or {})
        named = {parameter.name for f in source.functions for parameter in f.parameters}
        own, results = read_state(state), _result_layouts(self._roles, named)
        for name in (own.keys() | tables.keys()) & results.keys() | own.keys() & tables.keys():
            raise InputError(f"The name {name!r} is taken twice. Rename the state or the constant.")
        layouts = own | _CLOCKS | results
        size = sum(math.prod(part.shape) * part.dtype.itemsize for part in layouts.values())
        require_memory(
            self._backend, 2 * size * self.num_envs, f"{num_envs:,} environments", "num_envs"
        )
        with torch.inference_mode(False):
            self._fenced = FencedArrays(layouts, self.num_envs, self.device)
            tables["wb_seed"] = torch.zeros(1, dtype=torch.int64)
            tables = {name: table.to(self.device, copy=True) for name, table in tables.items()}
        self._arrays = self._fenced.arrays | tables
        self._saved = [*own, *_CLOCKS, *tables]
        self._live = {name: self._arrays[name] for name in self._saved if name[:3] != "wb_"}
        vars(self)["state"] = self._live  # check-env looks for arrays among the attributes.

        layouts |= {n: Layout(t.dtype, tuple(t.shape), shared=True) for n, t in tables.items()}
        counts = {role.name: role.agents or 1 for role in self._roles if role.name}
        counts["agent"] = counts.get("agent") or sum(role.agents or 1 for role in self._roles)
        counts |= {f"{name}_index": math.prod(part.shape) for name, part in own.items()}
        self._program = Program(source, numbers, layouts, counts, max_episode_steps)
        self._launches = LaunchCache()
        for stepping in (False, True):  # now, so that an error in the source shows at once
            self._bind(stepping)
        self._action_checkers = [
            ActionChecker(self._backend, role, self._arrays[role.key("actions")])
            for role in self._roles
        ]
        self._results = [self._arrays[name] for name in results if not name.endswith("actions")]
        terminated, truncated, ended = (self._arrays[name] for name in _FLAGS)
        info = {"final_obs": self._results_by_role("obs", "wb_final_"), "_final_obs": ended}
        info |= {"final_info": {}, "_final_info": ended}
        if len(masks := self._results_by_role("mask")):
            info["action_mask"] = masks
        obs, rewards = self._results_by_role("obs"), self._results_by_role("reward")
        self._returned: list[Any] = [obs, rewards, terminated, truncated, info]
        self._seed = Seed(self._arrays["wb_seed"], seed)
        self._started = self._stepped = False

    @property
    def state(self) -> Mapping[str, torch.Tensor]:
        """By name, the live state, `time` and the tables.

        Write into them to change them, or assign a dictionary of some of them, which is copied.
        """
        return MappingProxyType(self._live)

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise InputTypeError(f"state takes a dictionary, not a {type(state).__name__}.")
        for name in state.keys() - self.state.keys():
            raise InputError(f"There is no state {name!r}. {suggest(str(name), self.state)}")
        # Copies, because one of them may be another of the live tensors.
        given = {name: torch.as_tensor(value).detach().clone() for name, value in state.items()}
        self._overwrite(list(given), given, "given")

    # Gymnasium takes seconds to batch a space for millions of agents, so these are lazy.
    @functools.cached_property
    def single_observation_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return self._space_of_env([role.observation_space for role in self._roles])

    @functools.cached_property
    def single_action_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return self._space_of_env([role.action_space for role in self._roles])

    @eager
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if options:
            raise InputError(f"reset() has no option {min(options)!r}.")
        if seed is not None:
            self._seed.use(seed)
            self._arrays["wb_tick"].zero_()
        self._run(stepping=False, first=not self._started)
        self._started = True
        obs, info = self._returned[0], self._returned[-1]
        masks = {key: value for key, value in info.items() if key == "action_mask"}
        if self.copy:
            return _cloned(obs), _cloned(masks)
        mark_overwritten(self._results)
        return obs.copy() if type(obs) is dict else obs, masks

    @eager
    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """An action outside its space raises an error that names the agent, and nothing moves.

        A GPU is not waited for: there it acts as 0, and a later step or `check()` raises.
        """
        if not self._started:
            raise InputError("Call reset() before step().")
        given = self._by_role(actions)
        if self._backend.kind != "cpu":
            for checker in self._action_checkers:
                checker.check(wait=False)
        whole_step = self._launches.get(_LATEST)
        if not (whole_step and whole_step(*given) == _DONE):
            self._step_any(given)
        if self.copy:
            return tuple(map(_cloned, self._returned))
        mark_overwritten(self._results)
        obs, rewards, terminated, truncated, info = self._returned
        if type(obs) is dict:  # The caller may change the outer dictionaries, as wrappers do.
            obs, rewards = obs.copy(), rewards.copy()
        return obs, rewards, terminated, truncated, info.copy()

    def check(self) -> None:
        """Waits for the device, and raises the error of any invalid action or stray write."""
        for checker in self._action_checkers:
            checker.check()
        self._fenced.check(self._program.source.path)

    def state_dict(self) -> dict[str, Any]:
        saved = {name: self._arrays[name].cpu().clone() for name in self._saved}
        return saved | {"wb_unseeded": torch.tensor(True)} if self._seed.unseeded else saved

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._overwrite(self._saved, state, "saved")
        self._seed.unseeded, self._started = "wb_unseeded" in state, True

    def __getstate__(self) -> dict[str, Any]:
        """A subclass's views of the state stay views, which pickle alone would copy apart."""
        arrays = {array.untyped_storage(): array for array in self._arrays.values()}
        return {name: _as_view(value, arrays) for name, value in vars(self).items()}

    def _overwrite(self, names: list[str], state: Mapping[str, Any], origin: str) -> None:
        for name in names:
            wanted = list(self._arrays[name].shape)
            if (found := list(state[name].shape) if name in state else "missing") != wanted:
                raise InputError(f"The {origin} {name} is {found}; this environment's is {wanted}.")
        for name in names:
            self._arrays[name].copy_(state[name])

    def _source_path(self) -> Path:
        owner = next((kind for kind in type(self).mro() if "source" in vars(kind)), None)
        if owner is None:
            raise InputError(f'{type(self).__name__} needs a line such as: source = "my_env.cu"')
        try:
            return Path(inspect.getfile(owner)).parent / self.source
        except (TypeError, OSError):  # A notebook's classes have no file.
            return Path(self.source)

    def _bind(self, stepping: bool) -> list[Launch]:
        if stepping not in self._launches:
            fixed = {ARRAY_PREFIX + name: array for name, array in self._arrays.items()}
            fixed[NUM_ENVS] = self.num_envs  # type: ignore[assignment]
            self._launches[stepping] = [
                Launch(kernel, self._backend, [self.num_envs, items], **fixed)
                for kernel, items in self._program.kernels(stepping, self._backend.thread_per_item)
            ]
        return self._launches[stepping]  # type: ignore[no-any-return]

    def _joined(self, stepping: bool, *takers: Launch) -> Attempt:
        """Returns one call for the launches that take the actions, and those of a step or reset."""
        if (key := (stepping, *takers)) not in self._launches:
            self._launches[key] = Launch.in_turn([*takers, *self._bind(stepping)])
        return self._launches[key]  # type: ignore[no-any-return]

    def _run(self, stepping: bool, first: bool) -> None:
        self._joined(stepping)()
        if first:
            self._fenced.check(self._program.source.path)

    def _step_any(self, given: Sequence[Any]) -> None:
        """The general way, which converts the actions or says what is wrong with them."""
        pairs = zip(self._action_checkers, given, strict=True)
        takers = [launch for checker, actions in pairs if (launch := checker.take(actions))]
        self._run(stepping=True, first=not self._stepped)
        self._stepped = True
        if len(takers) == len(given):
            self._launches[_LATEST] = self._joined(True, *takers)

    def _by_role(self, actions: Any) -> list[Any]:
        names = self._role_names.keys()
        if "" in names:
            return [actions]
        if not (type(actions) is dict or isinstance(actions, Mapping)) or actions.keys() != names:
            found = list(actions) if isinstance(actions, Mapping) else type(actions).__name__
            raise InputError(
                f"actions must be a dictionary with the keys {list(names)}, not {found}."
            )
        return [actions[name] for name in names]

    def _results_by_role(self, part: str, prefix: str = "") -> Any:
        keys = {role.name: prefix + role.key(part) for role in self._roles}
        found = {name: self._arrays[key] for name, key in keys.items() if key in self._arrays}
        return found.get("", found)

    def _space_of_env(self, of_agents: list[spaces.Space[Any]]) -> spaces.Space[Any]:
        parts = {
            role.name: space if role.agents is None else batch_space(space, role.agents)
            for role, space in zip(self._roles, of_agents, strict=True)
        }
        return parts[""] if "" in parts else spaces.Dict(list(parts.items()))


class _View:
    """A stand-in for a view, which becomes the same view of its array's copy when loaded."""

    def __init__(self, array: torch.Tensor, view: torch.Tensor) -> None:
        self._arguments = (array, view.shape, view.stride(), view.storage_offset())

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.as_strided, self._arguments


def _as_view(value: Any, arrays: Mapping[torch.UntypedStorage, torch.Tensor]) -> Any:
    if type(value) is not torch.Tensor or value.layout is not torch.strided:
        return value
    array = arrays.get(value.untyped_storage(), value)
    return _View(array, value) if array is not value and array.dtype is value.dtype else value


def _cloned(part: Any) -> Any:
    return {key: _cloned(x) for key, x in part.items()} if type(part) is dict else part.clone()


def _result_layouts(roles: list[Role], named: set[str]) -> dict[str, Layout]:
    """A role has a mask only if some function takes it."""
    layouts = dict.fromkeys(_FLAGS, Layout(torch.bool, ()))
    for role in roles:
        obs = Layout(torch.float32, (*role.axes, *(role.observation_space.shape or ())))
        sizes = head_sizes(role.action_space)
        action_shape = (*role.axes, *(role.action_space.shape or ()))
        layouts[role.key("obs")] = layouts["wb_final_" + role.key("obs")] = obs
        layouts[role.key("actions")] = Layout(torch.int32 if sizes else torch.float32, action_shape)
        layouts[role.key("reward")] = Layout(torch.float32, role.axes)
        if sizes and role.key("mask") in named:
            layouts[role.key("mask")] = Layout(torch.bool, (*role.axes, sum(sizes)))
    return layouts


def roles_of(env: KernelEnv) -> list[Role]:
    return env._roles


def internals_of(env: KernelEnv) -> tuple[Program, dict[str, torch.Tensor], Backend]:
    return env._program, env._arrays, env._backend


def read_roles(agents: Any, observation_space: Any, action_space: Any, fields: Any) -> list[Role]:
    named = isinstance(agents, Mapping)
    if named and not agents:
        raise InputError("agents names no role.")
    roles = []
    for name, count in (agents if named else {"": agents}).items():
        if named:
            require_name("role", name)
        given = {"observation_space": observation_space, "action_space": action_space}
        observed, acted = (_of_role(what, value, name) for what, value in given.items())
        whose = f" of {name}" * named
        if not (isinstance(observed, spaces.Box) and observed.dtype == np.float32):
            raise InputTypeError(f"The observation_space{whose} must be a float32 Box: {observed}")
        floats = isinstance(acted, spaces.Box) and acted.dtype == np.float32
        if not (floats or isinstance(acted, DISCRETE_SPACES)) or np.any(getattr(acted, "start", 0)):
            raise InputTypeError(
                f"The action_space{whose} must be a float32 Box, or Discrete, MultiDiscrete or "
                f"MultiBinary and start at 0: {acted}"
            )
        columns = tuple(map(str, _of_role("fields", fields or (), name)))
        if columns and len(columns) != (width := math.prod(observed.shape)):
            raise InputError(f"fields{whose} has {len(columns)} names for {width} columns.")
        count = None if agents is None else require_count(f"agents{whose}", count)
        roles.append(Role(name, count, observed, acted, columns))
    return roles


def _of_role(what: str, value: Any, role: str) -> Any:
    """A dictionary holds one for each role. Anything else is for all."""
    if not (role and isinstance(value, Mapping)):
        return value
    if role not in list(value):  # To a Dict space, `in` asks whether it is a sample.
        raise InputError(f"{what} has no entry for the role {role!r}.")
    return value[role]


def require_name(what: str, name: Any) -> None:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise InputError(f"The {what} {name!r} must be named like a C variable.")
    if name.startswith("wb_") or name == "time":
        raise InputError(f"The {what} {name!r} has a reserved name. Choose another.")


def read_state(state: Mapping[str, Any]) -> dict[str, Layout]:
    layouts = {}
    for name, declared in state.items():
        require_name("state", name)
        kind, *shape = declared if isinstance(declared, Sequence) else (declared,)
        shape = list(shape[0]) if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        dtype = _PLAIN_TYPES.get(kind, kind) if isinstance(kind, type | torch.dtype) else None
        if dtype not in C_TYPES:
            raise InputTypeError(
                f"state[{name!r}] must be float, int or bool, or one of them and a shape, as in "
                f"(float, 8, 2); not {declared!r}."
            )
        sizes = tuple(require_count(f"A size of state[{name!r}]", size) for size in shape)
        layouts[name] = Layout(dtype, sizes)
    return layouts


def read_constants(
    constants: Mapping[str, Any],
) -> tuple[dict[str, bool | int | float], dict[str, torch.Tensor]]:
    """The numbers, and the tables. Tensors keep their type; other tables get 32 bits."""
    plain: dict[str, bool | int | float] = {}
    tables = {}
    for name, value in constants.items():
        require_name("constant", name)
        if isinstance(value, bool | np.bool_):
            plain[name] = bool(value)
        elif isinstance(value, numbers.Integral):
            plain[name] = int(value)
        elif isinstance(value, numbers.Real):
            if not abs(float(value)) <= float(np.finfo(np.float32).max):
                raise InputError(f"The constant {name} is {value}, which no finite float32 holds.")
            plain[name] = float(np.float32(float(value)))
        else:
            tables[name] = _table(name, value)
    return plain, tables


def _table(name: str, value: Any) -> torch.Tensor:
    try:
        if not isinstance(value, torch.Tensor):
            array = np.array(value)
            value = torch.from_numpy(
                array.astype({"f": "f4", "b": "?", "i": "i4", "u": "i4"}[array.dtype.kind])
            )
        C_TYPES[value.dtype]
    except (KeyError, ValueError):
        raise InputTypeError(
            f"The constant {name} must be a number, or an array of floats, integers or booleans."
        ) from None
    table: torch.Tensor = value.detach().clone(memory_format=torch.contiguous_format)
    return table
