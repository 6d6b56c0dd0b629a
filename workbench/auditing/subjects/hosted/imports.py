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
    own = filter(_is_the_users, functions)
    return list({id(f.__globals__): f.__globals__ for f in own}.values())


def _reached_from(code: object) -> list[Any]:
    waiting, seen = [code], {id(code): code}
    while waiting:
        thing = waiting.pop()
        for part in _parts_of(thing):
            if id(part) not in seen:
                seen[id(part)] = part
                waiting.append(part)
    return list(seen.values())


def users_modules() -> list[ModuleType]:
    modules = (each for each in [*sys.modules.values()] if issubclass(type(each), ModuleType))
    return list(filter(_is_the_users, modules))


def module_of(thing: Any) -> str:
    kind = type(thing)  # Asking a proxy for its class could run its code.
    if issubclass(kind, ModuleType):
        return str(thing.__name__)
    return str(thing.__module__ if issubclass(kind, type | FunctionType) else kind.__module__)


def _parts_of(thing: Any) -> Iterator[Any]:
    kind = type(thing)
    if kind is functools.partial:
        yield from (thing.func, *thing.args, *thing.keywords.values())
    elif kind is MethodType:
        yield from (thing.__func__, thing.__self__)
    elif kind is FunctionType:
        yield getattr(thing, "__wrapped__", None)
        if _is_the_users(thing):
            yield from thing.__globals__.values()
            cells = (cell for cell in thing.__closure__ or () if cell != type(cell)())
            yield from (cell.cell_contents for cell in cells)
    elif _is_the_users(thing):
        yield from getattr(thing, "__dict__", {}).values()
        yield from thing.__bases__ if issubclass(kind, type) else [kind]


def _is_the_users(thing: Any) -> bool:
    """A class is known by its methods, since its module need not be in `sys.modules`."""
    kind = type(thing)
    if kind is FunctionType:
        file = thing.__code__.co_filename
    elif issubclass(kind, ModuleType):
        file = vars(thing).get("__file__", "<stdin>" if thing.__name__ == "__main__" else None)
    else:
        classes = (thing if issubclass(kind, type) else kind).__mro__
        members = (member for each in classes for member in vars(each).values())
        return any(type(member) is FunctionType and _is_the_users(member) for member in members)
    return isinstance(file, str) and FRAME_KINDS[file] is FrameKind.USER
