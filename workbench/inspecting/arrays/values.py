"""Findings about an array's values: the non-finite ones, and columns that a network dislikes."""

import numpy as np
from numpy.typing import NDArray

from workbench.core.findings import Finding, Severity, Where
from workbench.formats.contents import words_of
from workbench.formats.stored import Array, Stored
from workbench.inspecting.arrays.scan import Places, Scan

_MASKED = {"logit", "logits", "mask", "masks", "masked", "score", "scores", "attention", "attn"}
_BOUNDS = {"low", "high", "min", "max", "bound", "bounds", "limit", "limits", "best"}
_SAMPLED_CELLS, _MAX_COLUMNS, _FEWEST_ROWS = 200_000, 1024, 8
_SCALE_RATIO = 1000


def nonfinite_findings(name: str, array: Stored, scan: Scan) -> list[Finding]:
    findings = []
    if scan.nan.count:
        fix = "Find where it is born: run the script under `workbench watch`."
        findings.append(_finding("value.nan", "error", "NaN", name, array, scan.nan, fix))
    if scan.inf.count:
        severity, fix = _meaning_of_infinity(name, array, scan)
        what = "−∞" if not scan.positive_inf else "infinite"
        findings.append(_finding("value.inf", severity, what, name, array, scan.inf, fix))
    return findings


def _meaning_of_infinity(name: str, array: Stored, scan: Scan) -> tuple[Severity, str]:
    words = set(words_of(name))
    if not array.shape or (words & _BOUNDS and len(array.shape) == 1):
        return "note", "As a bound or a starting value, this is usual."
    if not (scan.positive_inf or scan.nan.count) and scan.low is not None:
        if words & _MASKED or (words >= {"log", "probs"} and scan.inf.count > 1):
            return "note", "In masked logits or scores, this is usual."
        (rows, _), (columns, _) = scan.inf.rows_and_columns()
        if rows >= max(4, array.shape[0] / 4) and columns > 1:
            return "warning", "If these are masked logits, all is well. If not, look for log(0)."
    return "error", "Look for a division by 0, log(0), or overflow, as of exp or of float16."


def _finding(
    code: str, severity: Severity, what: str, name: str, array: Stored, places: Places, fix: str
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
    return Finding(code, severity, message + ".", fix, Where(index=index), evidence)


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
            Finding(
                "column.constant",
                "note",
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
            Finding(
                "column.scale",
                "note",
                f"{name}: column {large} is typically {sizes[pair[0]]:.3g} in size, and column "
                f"{small} {sizes[pair[1]]:.3g}{among}.",
                "If a network reads these, standardise each column first.",
                evidence={"array": name, "columns": pair},
            )
        )
    return notes
