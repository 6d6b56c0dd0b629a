"""One pass over an array of any size, in bounded memory."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.formats.elements import Element
from workbench.formats.stored import Array, Stored

LISTED = 20
_MAX_MARKS = 50_000_000


class Places:
    """Where one kind of value is, along the first and the last axis."""

    def __init__(self, array: Stored) -> None:
        self._shape, self._column_major = array.memory_shape or (1,), array.column_major
        self._slow: list[int] = []
        self._slow_count, self._last_slow = 0, -1
        self._marks: NDArray[np.bool_] | None = None
        self.count = 0
        self.first: tuple[int, ...] | None = None

    def add(self, start: int, mask: NDArray[np.bool_]) -> None:
        places = np.flatnonzero(mask) + start
        if not len(places):
            return
        self.count += len(places)
        index = np.unravel_index(places if self._column_major else places[:1], self._shape)
        index = index[::-1] if self._column_major else index
        least = np.lexsort(index[::-1])[0]
        first = tuple(int(axis[least]) for axis in index)
        self.first = min(first, self.first or first)
        slow = places // math.prod(self._shape[1:])
        slow = slow[np.diff(slow, prepend=self._last_slow) > 0]
        if len(slow):
            self._slow += slow[: LISTED - len(self._slow)].tolist()
            self._slow_count, self._last_slow = self._slow_count + len(slow), int(slow[-1])
        if len(self._shape) > 1 and self._shape[-1] <= _MAX_MARKS:
            if self._marks is None:
                self._marks = np.zeros(self._shape[-1], bool)
            if not self._marks[:1000].all() or len(self._marks) > 1000:
                self._marks[places % self._shape[-1]] = True

    def rows_and_columns(self) -> tuple[tuple[int, list[int]], tuple[int, list[int]]]:
        """For each: how many hold such a value, and the first of them."""
        marked = np.flatnonzero([] if self._marks is None else self._marks)
        both = (self._slow_count, self._slow), (len(marked), marked[:LISTED].tolist())
        return both[::-1] if self._column_major and len(self._shape) > 1 else both


@dataclass
class Scan:
    nan: Places
    inf: Places
    positive_inf: int = 0
    low: Any = None
    """The least finite value."""
    high: Any = None
    samples: list[Array] = field(default_factory=list)
    """As stored, at the places that were asked for."""


def scan(array: Stored, *wanted: NDArray[np.int64]) -> Scan:
    result, element = Scan(Places(array), Places(array)), array.element
    places = np.concatenate([np.empty(0, np.int64), *(each.ravel() for each in wanted)])
    order = np.argsort(places, kind="stable")
    places, taken = places[order], np.empty(len(places), element.storage)
    with np.errstate(all="ignore"):
        for start, block in array.blocks():
            first, last = np.searchsorted(places, (start, start + len(block)))
            taken[order[first:last]] = block[places[first:last] - start]
            extremes = _extremes(block, element)
            if not np.isfinite(extremes).all():
                extremes = _take_nonfinite(result, start, element.values(block))
            if len(extremes):
                low, high = extremes.min().item(), extremes.max().item()
                result.low = low if result.low is None else min(low, result.low)
                result.high = high if result.high is None else max(high, result.high)
    pieces = np.split(taken, np.cumsum([each.size for each in wanted]))
    result.samples = [piece.reshape(w.shape) for piece, w in zip(pieces, wanted, strict=False)]
    return result


def _extremes(block: Array, element: Element) -> Array:
    """A few of the block's values, among them the least, the greatest and any NaN."""
    if element.is_float and element.width == 2:
        # NumPy compares 16-bit floats slowly. As integers, each sign's values are in order.
        bits = block.view(element.storage.str[0] + "u2").astype(np.uint16, copy=False)
        signed = bits.view(np.int16)
        ends = np.array([bits.min(), bits.max(), signed.min(), signed.max()]).astype(np.uint16)
        return element.values(ends.view(element.storage.newbyteorder("=")))
    values = element.values(block)
    ends = np.array([values.min(), values.max()])
    return ends.astype(float) if ends.dtype.itemsize > 8 else ends + 0


def _take_nonfinite(result: Scan, start: int, values: Array) -> Array:
    nan, inf = np.isnan(values), np.isinf(values)
    result.nan.add(start, nan)
    if inf.any():
        result.inf.add(start, inf)
        result.positive_inf += int((values[inf] > 0).sum())
        values = np.where(inf, np.nan, values)
    ends = np.array([np.fmin.reduce(values), np.fmax.reduce(values)], float)
    return np.asarray(ends[np.isfinite(ends)])
