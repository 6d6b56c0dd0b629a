"""Reading the arguments of `KernelEnv`, with a clear error for each that is wrong."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from workbench.core.errors import InputError, InputTypeError
from workbench.cuda.launch import require_count
from workbench.cuda.signature import C_TYPES
from workbench.envs.kernel.program import Layout
from workbench.envs.roles import Role

_DISCRETE = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_PLAIN_TYPES: dict[Any, torch.dtype] = {float: torch.float32, int: torch.int32, bool: torch.bool}
_PLAIN_TYPES |= {torch.empty(0, dtype=dtype).numpy().dtype.type: dtype for dtype in C_TYPES}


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
        if not (floats or isinstance(acted, _DISCRETE)) or np.any(getattr(acted, "start", 0)):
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
