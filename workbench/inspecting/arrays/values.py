"""An array's values, from one pass in bounded memory: non-finite ones, and odd columns."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.core.checks import Check
from workbench.core.common_checks import INF, NAN
from workbench.core.findings import Finding, Severity, Where
from workbench.formats.contents import words_of
from workbench.formats.elements import Element
from workbench.formats.stored import Array, Stored

LISTED = 20
_MAX_MARKS = 50_000_000


class Places:
    """A record of where one kind of value is, along the first and the last axis."""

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
    """A scan is what one pass over an array has found."""

    nan: Places
    inf: Places
    positive_inf: int = 0
    low: Any = None
    """The least finite value."""
    high: Any = None
    samples: list[Array] = field(default_factory=list)
    """The stored elements at the indices that were asked for."""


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


# Findings

_MASKED = {"logit", "logits", "mask", "masks", "masked", "score", "scores", "attention", "attn"}
_BOUNDS = {"low", "high", "min", "max", "bound", "bounds", "limit", "limits", "best"}
_SAMPLED_CELLS, _MAX_COLUMNS, _FEWEST_ROWS = 200_000, 1024, 8
_SCALE_RATIO = 1000

CONSTANT = Check(
    code="column.constant",
    severities=("note",),
    commands=("inspect",),
    summary="A column never changes.",
    explanation="""
        It may be a feature that is never written. Columns are the last axis of an array of floats
        with at least 8 rows and at most 1,024 columns. Beyond 200,000 values, rows are sampled.
    """,
    bad="obs[:, :3] = position  # obs has six columns",
    good="obs[:, :3], obs[:, 3:] = position, velocity",
)

SCALE = Check(
    code="column.scale",
    severities=("note",),
    commands=("inspect",),
    summary="A column is 1,000 times another's size.",
    explanation="""
        A network that reads both sees little but the larger. The mean magnitudes of the columns
        that vary are compared, in the same arrays as for `column.constant`.
    """,
    bad="obs = np.stack([pressure_in_pascals, angle], 1)",
    good="obs = np.stack([pressure_in_pascals / 1e5, angle], 1)",
)


def nonfinite_findings(name: str, array: Stored, scan: Scan) -> list[Finding]:
    findings = []
    if scan.nan.count:
        fix = "Find its origin: run the script under `workbench watch`."
        findings.append(_finding(NAN, "error", "NaN", name, array, scan.nan, fix))
    if scan.inf.count:
        severity, fix = _meaning_of_infinity(name, array, scan)
        what = "−∞" if not scan.positive_inf else "infinite"
        findings.append(_finding(INF, severity, what, name, array, scan.inf, fix))
    return findings


def _meaning_of_infinity(name: str, array: Stored, scan: Scan) -> tuple[Severity, str]:
    words = set(words_of(name))
    is_bound = words & _BOUNDS and (len(array.shape) == 1 or words_of(name)[-1] in ("low", "high"))
    if is_bound or not array.shape:
        return "note", "As a bound or a starting value, this is usual."
    if not (scan.positive_inf or scan.nan.count) and scan.low is not None:
        if words & _MASKED or (words >= {"log", "probs"} and scan.inf.count > 1):
            return "note", "In masked logits or scores, this is usual."
        (rows, _), (columns, _) = scan.inf.rows_and_columns()
        if rows >= max(4, array.shape[0] / 4) and columns > 1:
            return "warning", "If these are masked logits, all is well. If not, look for log(0)."
    return "error", "Look for a division by 0, log(0), or overflow, as of exp or of float16."


def _finding(
    check: Check, severity: Severity, what: str, name: str, array: Stored, places: Places, fix: str
) -> Finding:
    (row_count, rows), (column_count, columns) = places.rows_and_columns()
    index = places.first if array.shape else ()
    message = f"{name} is {what}"
    if array.shape:
        message += f" in {places.count:,} of {array.size:,} values, first at {list(index or ())}"
    if len(array.shape) > 1:
        message += f"; {_listed('row', row_count, rows)}"
        if column_count:
            message += f"; {_listed('column', column_count, _labels(array, columns))}"
    evidence = {"array": name, "count": places.count, "rows": rows, "columns": columns}
    return check.finding(severity, message + ".", fix, Where(index=index), evidence)


def _labels(array: Stored, columns: list[int]) -> list[str]:
    return [array.columns[column] if array.columns else str(column) for column in columns]


def _listed(noun: str, count: int, first: list[int] | list[str]) -> str:
    shown = ", ".join(map(str, first[:6]))
    return f"{noun}{'s' * (count > 1)} {shown}{f', … ({count:,} in all)' * (count > 6)}"


def column_places(array: Stored) -> NDArray[np.int64]:
    """[rows, columns]: every row of a small table of floats, and a spread of a large one's."""
    columns = array.shape[-1] if len(array.shape) > 1 and array.element.is_float else 0
    if not 1 < columns <= _MAX_COLUMNS or array.size < _FEWEST_ROWS * columns:
        return np.empty((0, 0), np.int64)
    count, most = array.size // columns, _SAMPLED_CELLS // columns
    rows = np.arange(count) if count <= most else np.random.default_rng(0).integers(0, count, most)
    if array.column_major:
        return rows[:, None] + count * np.arange(columns)
    return rows[:, None] * columns + np.arange(columns)


def column_notes(name: str, array: Stored, sample: Array) -> list[Finding]:
    """`sample` holds the values at `column_places`."""
    if not sample.size:
        return []
    table = np.ma.masked_invalid(sample.astype(np.float64))
    among = "" if sample.size == array.size else f" in {len(sample):,} sampled rows"
    notes, flat = [], np.ma.filled(table.max(0) == table.min(0), False)
    if constant := np.flatnonzero(flat).tolist():
        notes.append(
            CONSTANT.note(
                f"{name}: {_listed('column', len(constant), _labels(array, constant))} "
                f"never change{'s' * (len(constant) == 1)}{among}.",
                "If that is not meant, look for a feature that is never written.",
                evidence={"array": name, "columns": constant[:100]},
            )
        )
    sizes = np.ma.filled(np.abs(table).mean(0), 0) * ~flat
    varying = np.flatnonzero(sizes)
    if len(varying) > 1 and sizes.max() > _SCALE_RATIO * sizes[varying].min():
        pair = [int(sizes.argmax()), int(varying[sizes[varying].argmin()])]
        large, small = _labels(array, pair)
        notes.append(
            SCALE.note(
                f"{name}: column {large} is typically {sizes[pair[0]]:.3g} in size, and column "
                f"{small} {sizes[pair[1]]:.3g}{among}.",
                "If a network reads these, standardise each column first.",
                evidence={"array": name, "columns": pair},
            )
        )
    return notes
