"""What a plot or a table puts in a CSV file, where that is more than can be read off the page."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

IMAGE = "image"
"""The name of a heat map's column, whose values lie side by side in one row."""

_ATTRIBUTE = "_saved_series"


class Column(NamedTuple):
    """One quantity of a series. Its values are numbers or, in a table, also text."""

    name: str
    unit: str
    values: Any


class Origin(NamedTuple):
    """The run or log that has every point of a thinned curve, and how many those are."""

    path: Path
    is_log: bool
    metric: str
    points: int


class Series(NamedTuple):
    """A line, a set of bars or a table's row, under the title of its plot or table."""

    title: str
    name: str
    columns: Sequence[Column]
    x: Any = ()
    """Where each value lies along the plot. A table has none."""
    x_unit: str = ""
    device: str | None = None
    """None stands for the device of the view."""
    origin: Origin | None = None
    """Set if the one column is thinned. The file then gets its points from there."""
    first_row: int = 0


def saves_as(part: Any, series: Callable[[], Iterable[Series]]) -> None:
    """Declares the data of a plot, a glyph's renderer, a `Text` or a layout.

    Without this, its data is read off the page, with the names of its legend, axes or headings.
    """
    while hasattr(part, "__panel__") and not hasattr(part, "param"):
        part = part.__panel__()
    # Not a weak dictionary: `series` usually refers to the part, which would then never go.
    vars(part)[_ATTRIBUTE] = series


def declared_series(part: Any) -> list[Series] | None:
    series = getattr(part, _ATTRIBUTE, None)
    return list(series()) if series else None


def title_of(plot: Any) -> str:
    """Returns a plot's title. One that had to be shortened has the whole of it as a tag."""
    return str(next(iter(plot.title.tags), plot.title.text))


def as_number(cell: str) -> Any:
    """Returns the number that a cell spells, or else its text."""
    if not re.fullmatch(r"[-+]?((\d{1,3}(,\d{3})+|\d+)(\.\d*)?(e[-+]?\d+)?|NaN|∞)", cell):
        return cell
    plain = cell.replace(",", "").replace("∞", "inf")
    return int(plain) if plain.isdecimal() and len(plain) <= 20 else float(plain)


def table_series(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[Any]], units: Sequence[str] = ()
) -> list[Series]:
    """Makes a series of each row, named by its first cell. `headings` are those of the others."""
    named = list(zip(headings, units or [""] * len(headings), strict=True))
    return [
        Series(
            title,
            str(name),
            [Column(*heading, [cell]) for heading, cell in zip(named, cells, strict=False)],
            first_row=number,
        )
        for number, (name, *cells) in enumerate(rows)
    ]


def image_series(
    title: str, unit: str, cells: Any, rows: tuple[str, Any], columns: tuple[str, Any]
) -> list[Series]:
    """Makes a series of each row of a heat map. An axis is its name and its cells' positions."""
    (y_unit, y), (x_unit, x) = rows, columns
    return [
        Series(title, f"{y_unit}: {y[row]}", [Column(IMAGE, unit, line)], x, x_unit, first_row=row)
        for row, line in enumerate(cells)
    ]
