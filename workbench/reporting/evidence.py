"""Puts the evidence under a finding into words and a table, for both text and HTML.

Stored evidence may be of any shape. A part that cannot be read is left out, and the rest is shown.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any, NamedTuple

from workbench.reporting.results import ODD_DATA, Table
from workbench.reporting.words import figure, printable

_MOST_ROWS, _MOST_CONSEQUENCES = 8, 5


class Remark(NamedTuple):
    """A line under a finding. `source` is a line of the user's code, or empty."""

    label: str
    words: str
    source: str = ""


def cell_in(place: Mapping[str, Any]) -> str:
    """Gives the name of the notebook's cell that a place lies in, or else nothing."""
    cell = place.get("cell")
    return f"Cell {printable(cell)}" if isinstance(cell, str) else ""


def places(evidence: Mapping[str, Any]) -> list[Remark]:
    """Gives the library's line beneath the user's, and where the wrong value is first used."""
    found = []
    if isinstance(library := evidence.get("library"), str) and library:
        found.append(Remark("In the library at", printable(library)))
    with suppress(*ODD_DATA):
        used = evidence["used_at"]
        place = f"{cell_in(used) or PurePath(used['file']).name}, line {used['line']:d}"
        place += f" → {used['library']}" if used.get("library") else ""
        source = printable(used.get("source") or "")
        found.append(Remark("First used at", printable(place), source))
    return found


def consequences(evidence: Mapping[str, Any]) -> list[Remark]:
    """Gives the findings that were folded into this one. A NaN's message and path tell its own."""
    with suppress(*ODD_DATA):
        folded = [] if evidence.get("path") else evidence["consequences"]
        told = [printable(f"{each['code']}: {each['message']}") for each in folded]
        if len(told) > _MOST_CONSEQUENCES:
            told[_MOST_CONSEQUENCES - 1 :] = [f"{len(told) - _MOST_CONSEQUENCES + 1} more findings"]
        return [Remark("It also causes", words) for words in told]
    return []


def offending_rows(evidence: Mapping[str, Any], numbers: int) -> tuple[str, Table] | None:
    """Gives a title, and the rows beside their logged transitions. Vectors are cut to `numbers`."""
    with suppress(*ODD_DATA):
        title = f"Offending rows (compared: {printable(evidence['compared'])})"
        headings = ["environment", "observation", "action", "reward", "end", "script", "logged"]
        if rows := [_cells(row, numbers) for row in evidence["rows"][:_MOST_ROWS]]:
            return title, Table(headings, rows)
    return None


def first_difference(row: Mapping[str, Any]) -> int:
    """Returns the first index at which an offending row's two vectors differ, or else 0."""
    script, logged = row["script"], row["logged"]
    if not (isinstance(script, list) and isinstance(logged, list)):
        return 0
    return next((at for at, (a, b) in enumerate(zip(script, logged, strict=False)) if a != b), 0)


def _cells(row: Mapping[str, Any], numbers: int) -> list[str]:
    differs = first_difference(row)
    first = differs if differs >= numbers else 0
    return [
        f"{row['step']:,d}",
        f"{row['environment']:,d}",
        *(_shortened(row[name], numbers) for name in ("observation", "action", "reward")),
        printable(row["end"]),
        *(_shortened(row[name], numbers, first) for name in ("script", "logged")),
    ]


def _shortened(value: Any, numbers: int, first: int = 0) -> str:
    """Writes a number, or some of a vector's from `first` on. None is a number that is unknown."""
    values = value if isinstance(value, list) else [value]
    digits = 5 if len(values) == 1 else 3
    shown = ["?" if x is None else figure(x, digits) for x in values[first : first + numbers]]
    if len(values) < 2:
        return "".join(shown)
    return f"[{' '.join(['…'] * bool(first) + shown + ['…'] * (len(values) > first + numbers))}]"
