"""Finds the variables and attributes under which the script keeps given objects."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from workbench.watching.arrays import is_tensor
from workbench.watching.instances import attributes_of

_MAX_OBJECTS, _MAX_ITEMS = 20_000, 1000
_HOLD_NOTHING = (type, ModuleType, FunctionType, MethodType)


class Place(NamedTuple):
    """Where a tensor is kept, as in `agent.target` and `0.weight`."""

    holder: str
    """The variable or attribute."""
    key: str
    """The way through the dictionaries and lists in it; empty if it holds the tensor itself."""

    def __str__(self) -> str:
        return f"{self.holder}[{self.key}]" if self.key else self.holder


def held_tensors(variables: Iterable[tuple[str, Any]]) -> Iterator[tuple[Place, Any]]:
    """The tensors in those variables, nearest first. None of the script's code is run.

    Private attributes are left out of the names, so the parts of a module or a TensorDict are
    called as their users call them.
    """
    # The flag says that a container has been entered, so that further names are keys.
    waiting = deque((name, "", False, value) for name, value in variables if name[:2] != "__")
    seen: set[int] = set()
    room = _MAX_OBJECTS
    while waiting:
        holder, key, inside, value = waiting.popleft()
        if is_tensor(value):
            yield Place(holder, key), value
        elif room > 0 and id(value) not in seen and not issubclass(type(value), _HOLD_NOTHING):
            seen.add(id(value))
            inside |= issubclass(type(value), Mapping | list | tuple)
            for name, part in _parts(value):
                names = (holder, _joined(key, name)) if inside else (_joined(holder, name), key)
                waiting.append((*names, inside, part))
                room -= 1


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    for kind in (dict, list, tuple):
        if issubclass(type(value), kind):
            items = dict.items(value) if kind is dict else enumerate(kind.__iter__(value))
            yield from list(islice(items, _MAX_ITEMS))
            return
    for name, part in list(attributes_of(value).items()):
        if not str(name).startswith("_"):
            yield name, part
        elif issubclass(type(part), dict):
            yield from _parts(part)
        else:
            yield "", part


def _joined(first: str, name: Any) -> str:
    return ".".join(filter(None, (first, str(name) if type(name) in (str, int) else "…")))
