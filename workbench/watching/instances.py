"""Finds the objects of given classes, whose creation passes no hook, and looks into them."""

import gc
from contextlib import suppress
from itertools import chain, compress, starmap
from typing import Any, cast

address = object.__hash__
"""Tells objects apart as `id` does, but runs no audit hook, of which filelock installs some."""


def instances_of(classes: set[type]) -> list[Any]:
    """In one call that runs no Python code, so that no other thread runs meanwhile. A tuple that
    one is building cannot grow while the list of all objects holds it: it gets a SystemError.
    """
    held: list[Any] = []
    # All lazy. Classes go by their address, since a metaclass may hash in Python.
    fill = map(held.extend, starmap(gc.get_objects, [()]))
    found = compress(
        held, map(set(map(address, classes)).__contains__, map(address, map(type, held)))
    )
    release = starmap(held.clear, [()])
    return list(chain(fill, found, release))[1:-1]


def subclasses(root: type) -> set[type]:
    """The class, and all that derive from it."""
    return {root}.union(*map(subclasses, root.__subclasses__()))


def attributes_of(thing: object) -> dict[str, Any]:
    """An object's own attributes, read without running any code of its class."""
    if type(thing).__dictoffset__ and not issubclass(type(thing), type):
        with suppress(AttributeError):  # Some of C's types hide theirs, as asyncio's futures do.
            return cast(dict[str, Any], object.__getattribute__(thing, "__dict__"))
    return {}
