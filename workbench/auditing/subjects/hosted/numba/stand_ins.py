"""Swaps what a function names from `numba.cuda` for what emulates it, however it was imported."""

import contextlib
import importlib
import inspect
import math
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numba
import numpy as np
from numba import cuda
from numba.core import ir
from numba.core.errors import TypingError
from numba.core.ir_utils import build_definitions
from numba.cuda.dispatcher import CUDADispatcher

from workbench.auditing.subjects.hosted.numba import maths, operations, xoroshiro
from workbench.auditing.subjects.hosted.numba.builder import refuse
from workbench.auditing.subjects.hosted.numba.state import Program
from workbench.core.findings import Where

for _module in ("random", "libdevice"):
    importlib.import_module(f"numba.cuda.{_module}")


def _by_identity(module: ModuleType, stand_ins: dict[str, Any]) -> dict[int, Any]:
    """Leaves out the names that this version of the module lacks."""
    found = {}
    for name, stand_in in stand_ins.items():
        with contextlib.suppress(AttributeError):
            found[id(operator.attrgetter(name)(module))] = stand_in
    return found


_VALUES = _by_identity(cuda, operations.VALUES)
_FUNCTIONS = _by_identity(cuda, operations.FUNCTIONS | maths.FUNCTIONS | xoroshiro.FUNCTIONS)
_FUNCTIONS |= _by_identity(math, maths.MATH)
_GROUPS = (cuda.local, cuda.shared, cuda.const, cuda.atomic)
_JITTED = (CUDADispatcher, numba.core.dispatcher.Dispatcher)
_INTRINSIC = type(operations.FUNCTIONS["grid"]).__name__  # NVIDIA's package has its own class.


def substitute(
    function: Any, program: Program, device_function: Callable[[Any, Where], Any]
) -> list[tuple[str, Any, Where]]:
    """Rewrites a function's IR. Returns the plain Python functions that it names.

    `device_function` returns the stand-in for one of the user's own compiled functions.
    """
    definitions = build_definitions(function.blocks)
    known: dict[str, tuple[str, Any]] = {}
    plain = []
    for _, block in sorted(function.blocks.items()):
        for statement in list(block.find_insts(ir.Assign)):
            if not (named := _named(statement.value, known)):
                continue
            (name, value), loc = named, statement.loc
            where = Where(loc.filename, loc.line)
            if isinstance(value, ModuleType) or any(value is group for group in _GROUPS):
                if len(definitions[statement.target.name]) == 1:
                    known[statement.target.name] = named
                if not isinstance(value, ModuleType):
                    statement.value = ir.Const(None, loc)
            elif id(value) in _VALUES:
                getter = block.scope.redefine("$getter", loc)
                definition = ir.Assign(ir.Global(name, _VALUES[id(value)], loc), getter, loc)
                block.body.insert([*map(id, block.body)].index(id(statement)), definition)
                statement.value = ir.Expr.call(getter, [], (), loc)
            elif id(value) in _FUNCTIONS:
                statement.value = ir.Global(name, _FUNCTIONS[id(value)], loc)
            elif isinstance(value, _JITTED):
                statement.value = ir.Global(name, device_function(value, where), loc)
            elif _needs_a_gpu(value):
                refuse(program, name, where)
            elif _is_host_generator(value):
                problem = f"A kernel cannot call {name}; use the generators of numba.cuda.random."
                raise TypingError(problem, loc)
            elif inspect.isfunction(value):
                plain.append((name, value, where))
    function._definitions = build_definitions(function.blocks)
    return plain


def _named(value: Any, known: dict[str, tuple[str, Any]]) -> tuple[str, Any] | None:
    """Returns the dotted name and the object, for a global or an attribute of a module."""
    if isinstance(value, ir.Global | ir.FreeVar):
        return value.name, value.value
    if isinstance(value, ir.Var):
        return known.get(value.name)
    if isinstance(value, ir.Expr) and value.op == "getattr" and value.value.name in known:
        name, owner = known[value.value.name]
        if not hasattr(owner, value.attr):
            raise TypingError(f"There is no {name}.{value.attr}.", value.loc)
        return f"{name}.{value.attr}", getattr(owner, value.attr)
    return None


def _needs_a_gpu(value: Any) -> bool:
    homes = (getattr(value, "__module__", None), type(value).__module__)
    return (
        any(str(home).startswith("numba.cuda") for home in homes)
        or type(value).__name__ == _INTRINSIC  # It may write PTX.
        or value is numba.types.float16
        or value is np.float16
        or cuda.is_cuda_array(value)
    )


def _is_host_generator(value: Any) -> bool:
    """Whether it is of `random` or `np.random`, which Numba compiles only for the CPU."""
    home = type(getattr(value, "__self__", None)).__module__
    return home == "random" or home.startswith("numpy.random")
