"""Finds the objects of given classes, whose creation passes no hook."""

import gc
from itertools import chain, compress, starmap, tee
from typing import Any


def instances_of(classes: set[type]) -> list[Any]:
    """In one call, which no other thread interrupts. While the list of all objects is held, a
    tuple that another thread is building cannot grow, and that thread gets a SystemError.
    """
    objects, same = tee(chain.from_iterable(starmap(gc.get_objects, [()])))
    return list(compress(objects, map(classes.__contains__, map(type, same))))
