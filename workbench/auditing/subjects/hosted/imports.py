"""Finds which modules a function or an object uses, when it was loaded before any `Host`."""

import functools
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from workbench.core.frames import FRAME_KINDS, FrameKind


def modules_used_by(code: object) -> set[str]:
    """Names the modules of all that it refers to, through the user's own modules and classes."""
    return set(map(module_of, _reached_from(code)))


def namespaces_used_by(code: object) -> list[dict[str, Any]]:
    """Returns the globals of the user's functions that it refers to, in the same way."""
    functions = (thing for thing in _reached_from(code) if type(thing) is FunctionType)
    own = (f for f in functions if FRAME_KINDS[f.__code__.co_filename] is FrameKind.USER)
    return list({id(f.__globals__): f.__globals__ for f in own}.values())


def _reached_from(code: object) -> list[Any]:
    waiting, seen = [code], {id(code): code}
    while waiting:
        thing = waiting.pop()
        for part in _parts_of(thing, module_of(thing)):
            if id(part) not in seen:
                seen[id(part)] = part
                waiting.append(part)
    return list(seen.values())


def users_modules() -> list[ModuleType]:
    return [module for name, module in [*sys.modules.items()] if _is_the_users(name)]


def module_of(thing: Any) -> str:
    kind = type(thing)  # Asking a proxy for its class could run its code.
    if issubclass(kind, ModuleType):
        return str(thing.__name__)
    return str(thing.__module__ if issubclass(kind, type | FunctionType) else kind.__module__)


def _parts_of(thing: Any, module: str) -> Iterator[Any]:
    kind = type(thing)
    if kind is functools.partial:
        yield from (thing.func, *thing.args, *thing.keywords.values())
    elif kind is MethodType:
        yield from (thing.__func__, thing.__self__)
    elif kind is FunctionType:
        yield getattr(thing, "__wrapped__", None)
        if FRAME_KINDS[thing.__code__.co_filename] is FrameKind.USER:
            yield from thing.__globals__.values()
            cells = (cell for cell in thing.__closure__ or () if cell != type(cell)())
            yield from (cell.cell_contents for cell in cells)
    elif _is_the_users(module):
        yield from (kind, *getattr(thing, "__dict__", {}).values())


def _is_the_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return FRAME_KINDS[file] is FrameKind.USER if isinstance(file, str) else module == "__main__"
