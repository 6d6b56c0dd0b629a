"""A table as a log or a matrix: progress.csv, Monitor files, and any table of metrics."""

from typing import Any

import numpy as np

from workbench.core.common_checks import CUT_OFF, SKIPPED
from workbench.core.errors import InputError
from workbench.formats.contents import TEXT, Column, Contents, ForeignError, Source, unused_name
from workbench.formats.limits import require_at_most
from workbench.formats.patterns import re
from workbench.formats.readers.columns import from_columns, from_lists
from workbench.formats.stored import Array, in_memory
from workbench.formats.tables.headings import has_loss, step_name
from workbench.formats.tables.layout import find_layout
from workbench.formats.tables.reader import RawTable, read_table

_UNNAMED = re.compile(r"column \d+")
_LIST = re.compile(r"(?i)\s*+(?:(?:tf\.)?tensor\(|array\()?[\[(]([^{'\"]*)[\])]")
_NUMBER = r"[-+]?(?:nan|inf|(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d+)?)"
_LISTED = re.compile(rf"(?i)(?<![\w.]){_NUMBER}")
_LOSS = re.compile(rf"(?i)['\"](\w{{0,40}}loss)['\"]: ?(?:[\w.]{{1,20}}\()?({_NUMBER})")


def read_csv(source: Source) -> Contents | None:
    if source.text is None:
        return None
    layout = find_layout(source.text)
    if layout is None and source.text.startswith("#{"):
        return Contents("Monitor CSV", series={}, is_log=True)
    if layout is None or not layout.is_table:
        raise ForeignError(
            "its format is not recognised: it is text, but not a table of numbers, a console log, "
            "JSON or gdb's output."
        )
    return from_table("CSV", source.path.stem, read_table(layout, may_be_growing=True))


def from_table(format: str, name: str, table: RawTable) -> Contents:
    """Returns a table's series and arrays. `name` is for its matrix."""
    names = _names(table)
    # Spreadsheets leave rows of empty cells, and so does pandas where all of a row is NaN.
    blank = np.asarray(~(table.numbers.present | table.numbers.unreadable).any(0))
    blank[blank] = table.frame[blank].isna().all(axis=1).to_numpy()
    has_index = len(names) < table.frame.shape[1]
    if len(names) + has_index == 1 or (has_loss(names) and not (has_index or step_name([*names]))):
        blank[:] = False
    columns, labels, skipped = _columns(table, names, ~blank)
    if not (columns or blank.all()):
        raise ForeignError("it is a table, but no column holds numbers.")
    for label, cells in labels.items() if table.header else ():
        columns |= {f"{label}/{key}": column for key, column in _losses(cells).items()}
    contents = _contents(format, name, columns, labels, named=table.header is not None)
    contents.read_as[:0] = table.read_as
    contents.unread |= {f"line {number}": "above the table" for number in table.titles}
    if blank.any() and not contents.is_log:
        contents.unread[f"{blank.sum():,} of the rows"] = "only empty cells"
    for label, cells in labels.items():
        if lists := _lists(cells):
            contents.arrays |= from_lists(unused_name(label, contents.arrays), lists)
            contents.unread.pop(label, None)
    if table.is_cut_off:
        kept = f"{(~blank).sum():,} rows are kept"
        contents.notes.append(CUT_OFF.note(f"The last row is cut off; {kept}."))
    has_gaps = any(c.present.any() and not c.present.all() for c in columns.values())
    if skipped and has_gaps and not contents.is_log:  # In an array they would pass for NaN.
        raise InputError(f"{skipped} Write nan where a value is missing.")
    if skipped:
        contents.notes.append(SKIPPED.note(f"{skipped} They were left out."))
    return contents


def _names(table: RawTable) -> dict[str, int]:
    """Returns the place of each column by a name of its own, leaving out an index."""
    if table.header is None:
        return {str(at): at for at in range(table.frame.shape[1])}
    names: dict[str, int] = {}
    for at, name in enumerate(table.header):
        if name or at:
            names[unused_name(name or f"column {at}", names)] = at
    return names


def _columns(
    table: RawTable, names: dict[str, int], rows: Array
) -> tuple[dict[str, Column], dict[str, Array], str]:
    """Returns the columns of numbers, the columns of text, and a sentence on cells left out."""
    numbers = table.numbers
    columns, labels, unreadable, strays = {}, {}, {}, {}
    for name, at in names.items():
        present, odd = numbers.present[at], numbers.unreadable[at]
        # One number makes a loss a column of numbers, so that no NaN hides among text.
        if present.sum() < (odd.any() if has_loss([name]) else odd.sum()):
            labels[name] = table.frame[at].to_numpy(object)
            continue
        columns[name] = Column(numbers.values[at], present)
        if odd.any():
            unreadable[name], strays[name] = odd, table.frame[at].to_numpy(object)[odd]
    # A total, a footnote or the header again is no row of data.
    kept, last = rows.copy(), np.flatnonzero(rows)[-1:]
    for odd in unreadable.values():
        kept &= ~odd
    if labels and table.frame.shape[1] > 2:
        kept[last] &= table.frame.iloc[last, 1:].notna().to_numpy().any()
    for column in columns.values():
        kept |= column.present
    if (clock := step_name(list(columns))) in unreadable:
        kept &= ~unreadable[str(clock)]
    elif (first := next(iter(columns), "")) in unreadable:
        kept[last] &= ~unreadable[first][last]
    columns = {name: Column(c.values[kept], c.present[kept]) for name, c in columns.items()}
    return columns, {name: c[kept] for name, c in labels.items() if columns}, _skipped(strays)


def _skipped(strays: dict[str, Array]) -> str:
    if not strays:
        return ""
    name, *more = strays
    return (
        f"{sum(map(len, strays.values())):,} cells hold no number; "
        f"one is {str(strays[name][0]).strip()[:40]!r} under {name}"
        + (f", and others are under {', '.join(more)}." if more else ".")
    )


def _contents(
    format: str, name: str, columns: dict[str, Column], labels: dict[str, Any], named: bool
) -> Contents:
    if columns and (not named or all(label.isdecimal() for label in columns)):
        kept = list(columns.values())
        while len(kept) > 1 and not kept[-1].present.any():  # After a delimiter that ends a line.
            kept.pop()
        matrix = np.stack([column.values for column in kept], axis=1)
        unread = {f"column {label}": TEXT for label in labels}
        return Contents(format, {name: in_memory(matrix, from_text=True)}, unread=unread)
    lowered = {label.lower(): column for label, column in columns.items()}
    if lowered.keys() >= {"r", "l", "t"}:
        steps = np.nancumsum(lowered["l"].values)
        return from_columns(f"Monitor {format}", name, columns, labels, steps)
    # A delimiter at the end of each line makes a column without a name or a value.
    columns = {n: c for n, c in columns.items() if c.present.any() or not _UNNAMED.fullmatch(n)}
    return from_columns(format, name, columns, labels)


def _lists(cells: Array) -> list[Array]:
    """Returns the numbers of each cell, if all are lists as Python, NumPy or torch print them."""
    lists = []
    for cell in cells:
        if isinstance(cell, str):
            if not (found := _LIST.match(cell)):
                return []
            lists.append(np.array(_LISTED.findall(found[1]), float))
    return [each for each in lists if each.size]


def _losses(cells: Array) -> dict[str, Column]:
    """Returns the losses in cells that are printed dictionaries, as RLlib's `info` is."""
    columns: dict[str, Column] = {}
    for row, cell in enumerate(cells):
        for key, number in _LOSS.findall(cell) if isinstance(cell, str) and cell[:1] == "{" else ():
            if key not in columns:
                require_at_most(len(columns) + 1, 1000, "a column holds at least {} losses")
                absent = np.zeros(len(cells), bool)
                columns[key] = Column(np.full(len(cells), np.nan), absent, ~absent)
            column = columns[key]
            if not column.present[row] or not np.isfinite(float(number)):  # Of several policies.
                column.values[row], column.present[row] = float(number), True
    return columns
