"""An array that stays in its file, and is read a block at a time."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.core.errors import InputError
from workbench.formats.elements import Element

Array = NDArray[Any]

BLOCK_BYTES = 1 << 20  # Stays in the processor's cache while it is looked at.


@dataclass(frozen=True)
class Stored:
    """An array of any size, whose values are read only when they are asked for."""

    shape: tuple[int, ...]
    element: Element
    read: Callable[[int, int], Array]
    """The elements from start to stop, flat, in the order and type that they are stored in."""
    column_major: bool = False
    columns: tuple[str, ...] = ()
    """Names along the last axis."""
    from_text: bool = False
    """Whether it was parsed from decimals, so that its bytes say nothing of its writer."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def memory_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.column_major else self.shape

    def blocks(self) -> Iterator[tuple[int, Array]]:
        length = max(1, BLOCK_BYTES // self.element.width)
        for start in range(0, self.size, length):
            yield start, self.read(start, min(start + length, self.size))

    def whole(self) -> Array:
        values = self.element.values(self.read(0, self.size))
        return values.reshape(self.shape, order="F" if self.column_major else "C")

    def gather(self, places: NDArray[np.int64]) -> Array:
        """Returns the values at these flat indices. Only the blocks that hold them are read."""
        order = np.argsort(places, axis=None, kind="stable")
        ordered, taken = places.ravel()[order], np.empty(places.size, self.element.storage)
        done = 0
        while done < len(ordered):
            start = int(ordered[done])
            end = int(np.searchsorted(ordered, start + BLOCK_BYTES // self.element.width))
            block = self.read(start, int(ordered[end - 1]) + 1)
            taken[order[done:end]], done = block[ordered[done:end] - start], end
        return self.element.values(taken).reshape(places.shape)


def in_memory(array: Array, element: Element | None = None, **options: Any) -> Stored:
    flat = array.ravel()
    element = element or Element.of(array.dtype)
    return Stored(array.shape, element, lambda start, stop: flat[start:stop], **options)


def in_file(
    path: Path, offset: int, shape: tuple[int, ...], element: Element, column_major: bool = False
) -> Stored:
    """Returns an array in a file. It is not mapped, since mapped pages count as our memory."""
    require_present(shape, element, path.stat().st_size - offset)

    def read(start: int, stop: int) -> Array:
        at = offset + start * element.width
        block = np.fromfile(path, element.storage, stop - start, offset=at)
        if len(block) < stop - start:
            raise InputError("it became shorter while it was being read.")
        return block

    return Stored(shape, element, read, column_major)


def concatenated(parts: list[Stored]) -> Stored:
    """Returns arrays of one element type end to end, as one flat array."""
    starts = np.cumsum([0, *(part.size for part in parts)]).tolist()

    def read(start: int, stop: int) -> Array:
        pieces = [np.empty(0, parts[0].element.storage)]
        for at in range(bisect_right(starts, start) - 1, bisect_left(starts, stop)):
            pieces.append(
                parts[at].read(max(start - starts[at], 0), min(stop, starts[at + 1]) - starts[at])
            )
        return np.concatenate(pieces, dtype=pieces[0].dtype)

    return Stored((starts[-1],), parts[0].element, read, from_text=parts[0].from_text)


def by_field(name: str, stored: Stored) -> dict[str, Stored]:
    """Splits a structured array into an array for each field."""
    record = stored.element.storage
    if not record.names:
        return {name: stored}
    found: dict[str, Stored] = {}
    for field in record.names:
        dtype = record[field]
        while dtype.base.shape:  # An array of arrays.
            dtype = np.dtype((dtype.base.base, dtype.shape + dtype.base.shape))
        each = max(math.prod(dtype.shape), 1)

        def read(start: int, stop: int, field: str = field, each: int = each) -> Array:
            values = stored.read(start // each, -(-stop // each))[field]
            return values.ravel()[start % each :][: stop - start]

        # The field's own axes are the fastest in memory.
        shape = (
            dtype.shape[::-1] + stored.shape if stored.column_major else stored.shape + dtype.shape
        )
        part = replace(stored, shape=shape, element=Element.of(dtype.base), read=read)
        found |= by_field(f"{name}/{field}", part)
    return found


def require_present(shape: tuple[int, ...], element: Element, present: int) -> None:
    needed = math.prod(shape) * element.width
    if min(shape, default=0) < 0 or needed > present:
        raise InputError(
            f"it is cut off or corrupt: {element.name} {list(shape)} takes {needed:,} bytes, "
            f"and {max(present, 0):,} are there."
        )
