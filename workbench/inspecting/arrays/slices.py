"""A slice of an array, as a heat map and a histogram of bounded size."""

import math
import re

import numpy as np

from workbench.core.errors import SettingError
from workbench.formats.stored import Array, Stored
from workbench.inspecting.snapshots import MAX_SAVED_CELLS, SliceAxis, SlicePicture

MAX_CELLS = 2_000_000
_MAP_SIDE, _BINS, _CORNER, _MAX_MARKS = 200, 50, (6, 8), 2000
_PART = re.compile(r"(-?\d{1,18})?(:(-?\d{1,18})?(?::(-?[1-9]\d{0,17})?)?)?")


def default_selection(shape: tuple[int, ...], at: tuple[int, ...] | None) -> str:
    """Selects the first and the last axis, through the cell `at`."""
    at = at if at and len(at) == len(shape) else (0,) * len(shape)
    parts, room = [str(index) for index in at], MAX_CELLS
    for axis in sorted({0, len(shape) - 1}, key=lambda axis: shape[axis]) if shape else ():
        length = min(shape[axis], math.isqrt(room) if room == MAX_CELLS and shape[1:] else room)
        start = max(0, min(at[axis] - length // 2, shape[axis] - length))
        parts[axis] = ":" if length == shape[axis] else f"{start}:{start + length}"
        room = room // length - (length == 1)
    return ", ".join(parts)


def _parts(selection: str, shape: tuple[int, ...]) -> list[str]:
    """Splits a selection into one part for each axis."""
    parts = [part for part in re.sub(r"[\s\[\]]", "", selection).split(",") if part]
    if "..." not in parts:
        parts.append("...")
    at = parts.index("...")
    parts[at : at + 1] = [":"] * (len(shape) - len(parts) + 1)
    if len(parts) != len(shape):
        raise SettingError("selection", f"has {len(parts)} parts, but the array is {list(shape)}.")
    return parts


def _indices(selection: str, shape: tuple[int, ...]) -> list[int | range]:
    indices: list[int | range] = []
    for part, length in zip(_parts(selection, shape), shape, strict=True):
        if not (found := _PART.fullmatch(part)):
            raise SettingError("selection", f"{part[:20]!r} is neither an index nor a range a:b.")
        start, stop, step = (None if found[n] is None else int(found[n]) for n in (1, 3, 4))
        if found[2]:
            indices.append(range(length)[start:stop:step])
        elif start is not None and -length <= start < length:
            indices.append(start % length)
        else:
            raise SettingError("selection", f"{part} is outside an axis of length {length:,}.")
    ranges = [index for index in indices if isinstance(index, range)]
    if len(ranges) > 2:
        raise SettingError("selection", "give a number for all but two axes.")
    if not 0 < (cells := math.prod(map(len, ranges))) <= MAX_CELLS:
        raise SettingError("selection", f"has {cells:,} cells; take 1 to {MAX_CELLS:,}.")
    return indices


@np.errstate(invalid="ignore")  # Misread bytes may be a signalling NaN.
def take(array: Stored, selection: str) -> Array:
    """Reads the selected values, as a matrix."""
    indices = _indices(selection, array.shape)
    axes = [
        np.array([i]) if isinstance(i, int) else np.arange(i.start, i.stop, i.step) for i in indices
    ]
    order = "F" if array.column_major else "C"
    places = np.ravel_multi_index(np.ix_(*axes), array.shape, order=order) if axes else 0  # type: ignore[call-overload]
    lengths = [len(index) for index in indices if isinstance(index, range)]
    return array.gather(np.reshape(places, [1, 1, *lengths][-2:])).astype(np.float64)


def picture_of(name: str, array: Stored, selection: str, can_be_mended: bool) -> SlicePicture:
    values, indices = take(array, selection), _indices(selection, array.shape)
    drawn_axes = [SliceAxis(f"axis {n}", i) for n, i in enumerate(indices) if isinstance(i, range)]
    rows = drawn_axes[0] if len(drawn_axes) == 2 else SliceAxis("row", range(1))
    columns = drawn_axes[-1] if drawn_axes else SliceAxis("column", range(1))
    block = (-(-values.shape[0] // _MAP_SIDE), -(-values.shape[1] // _MAP_SIDE))

    def pooled(cells: Array) -> Array:
        for axis, size in enumerate(block):
            cells = np.add.reduceat(cells, np.arange(0, cells.shape[axis], size), axis, dtype=float)
        return cells

    def blocks_with(mask: Array) -> Array:
        first = np.argwhere(pooled(mask)) * block
        first = first[:: 1 + len(first) // _MAX_MARKS]
        middle = (first + np.minimum(first + block, values.shape) - 1) / 2
        down, across = rows.indices, columns.indices
        return np.asarray(middle * (down.step, across.step) + (down.start, across.start))

    finite, nan, inf = np.isfinite(values), np.isnan(values), np.isinf(values)
    # The plots work in float32.
    drawn = np.clip(np.where(finite, values, 0), -1e37, 1e37)
    with np.errstate(invalid="ignore"):
        known, others = pooled(finite), pooled(np.where(finite, 0, values))
        cells = np.where(known, pooled(drawn) / known, others).astype(np.float32)
    low, high = (drawn[finite].min(), drawn[finite].max()) if finite.any() else (0, 1)
    margin = max(abs(low) * 1e-3, 0.5) if high - low <= 1e-9 * abs(low) + 1e-300 else 0
    counts, edges = np.histogram(drawn[finite], _BINS, (low - margin, high + margin))
    caption = f"{name}[{selection}] as {array.element}"
    caption += f" · {nan.sum():,} NaN · {inf.sum():,} infinite"
    if block != (1, 1):
        caption += f" · each cell is the mean of {block[0]:,} × {block[1]:,} values"
    corner = [[f"{value:.6g}" for value in row] for row in values[: _CORNER[0], : _CORNER[1]]]
    fixed = {n: (i, array.shape[n]) for n, i in enumerate(indices) if isinstance(i, int)}
    parts = _parts(selection, array.shape)
    return SlicePicture(
        array=name,
        selection=selection,
        parts=tuple(str(fixed[n][0]) if n in fixed else part for n, part in enumerate(parts)),
        fixed=fixed,
        caption=caption,
        can_be_mended=can_be_mended,
        rows=rows,
        columns=columns,
        block=block,
        cells=cells,
        nan=blocks_with(nan),
        inf=blocks_with(inf),
        corner=corner,
        edges=edges,
        counts=counts,
        values=np.array(values) if values.size <= MAX_SAVED_CELLS else None,
    )
