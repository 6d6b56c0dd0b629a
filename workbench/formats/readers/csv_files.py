"""Tables in text: matrices, progress.csv, Monitor files, and any CSV of metrics."""

import io
import re
import warnings
from typing import Any

import numpy as np

from workbench.core.errors import InputError
from workbench.formats.contents import TEXT, Column, Contents, ForeignError, Source, unused_name
from workbench.formats.limits import MAX_NAMES, require_at_most
from workbench.formats.readers.columns import from_columns, from_lists, has_loss, step_name
from workbench.formats.readers.csv_cells import read_cells, read_lists, read_losses
from workbench.formats.readers.csv_layout import COMMENT, Layout, find_layout, split
from workbench.formats.stored import in_memory

_UNNAMED = re.compile(r"column \d+")


def read_csv(source: Source) -> Contents | None:
    if source.text is None:
        return None
    # np.savetxt writes its header as a comment.
    commented = re.search(r"(?m)^# ?([^\n{]+)\n(?!#)", source.text[:10_000])
    text = COMMENT.sub("", source.text)
    if not text.strip() and source.text.startswith("#{"):
        return Contents("Monitor CSV", series={}, is_log=True)
    layout = find_layout(text)
    if layout is None:
        raise ForeignError(
            "its format is not recognised: it is text, but not a table of numbers, JSON or "
            "gdb's output."
        )
    require_at_most(layout.width, MAX_NAMES, "it has {} columns")
    header = layout.header
    if header is None and commented:
        cells = [cells for _, cells in split(commented[1], layout.delimiter, 1)]
        header = next((names for names in cells if len(names) == layout.width > 1), None)
    text, cut_off = _without_torn_row(text, layout)
    frame = _frame(text, layout)
    names = _names(header, layout, frame)
    # Spreadsheets leave rows of empty cells, and so does pandas where all of a row is NaN.
    blank, titled = frame.isna().all(axis=1), [name for name in names if name]
    if layout.width == 1 or (None not in names and has_loss(titled) and not step_name(titled)):
        blank[:] = False
    frame = frame[~blank]
    columns, labels, skipped = _columns(frame, names, layout)
    if len(frame) and not columns:
        raise ForeignError("it is a table, but no column holds numbers.")
    for name, cells in labels.items() if header else ():
        columns |= {f"{name}/{key}": column for key, column in read_losses(cells).items()}
    contents = _contents(source.path.stem, columns, labels, named=header is not None)
    contents.unread |= {f"line {number}": "above the table" for number in layout.titles}
    if blank.any() and not contents.is_log:
        contents.unread[f"{blank.sum():,} of the rows"] = "only empty cells"
    for name, cells in labels.items():
        if lists := read_lists(cells):
            contents.arrays |= from_lists(unused_name(name, contents.arrays), lists)
            contents.unread.pop(name, None)
    if cut_off:
        contents.note("file.cut-off", f"The last row is cut off; {len(frame):,} rows are kept.")
    has_gaps = any(c.present.any() and not c.present.all() for c in columns.values())
    if skipped and has_gaps and not contents.is_log:  # In an array they would pass for NaN.
        raise InputError(f"{skipped} Write nan where a value is missing.")
    if skipped:
        contents.note("file.skipped", f"{skipped} They were left out.")
    return contents


def _without_torn_row(text: str, layout: Layout) -> tuple[str, bool]:
    start = text.rfind("\n") + 1
    last = split(text[start:], layout.delimiter, 1)
    if not last or text.count("\n") < layout.lines_before + (layout.header is None):
        return text, False
    cells = last[0][1]
    unfinished = text.count('"', start) % 2 or re.fullmatch(r"(?i)-|[-\d.,]+e[-+]?", cells[-1])
    torn = unfinished or len(cells) < layout.width
    return (text[:start], True) if torn else (text, False)


def _frame(text: str, layout: Layout, as_text: bool = False) -> Any:
    import pandas as pd

    start = 0
    for _ in range(layout.lines_before):
        start = text.find("\n", start) + 1 or len(text)
    too_long = InputError(f"its first row has more than the {layout.width} cells of the others.")
    # pandas would make an index of each cell too many, which is slow for thousands.
    if layout.first_width > layout.width + 100:
        raise too_long
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(
                io.BytesIO(b"\n" * layout.lines_before + text[start:].encode(errors="replace")),
                sep=r"\s+" if layout.delimiter == " " else layout.delimiter,
                names=range(layout.width),
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""],
                dtype=str if as_text else None,
            )
    except pd.errors.ParserError as error:
        problem = str(error).rpartition("error: ")[2].strip()
        raise InputError(f"its rows do not line up: {problem}.") from None
    if not isinstance(frame.index, pd.RangeIndex) and len(frame):
        raise too_long
    if not as_text and layout.delimiter != "," and re.search(r"\d,\d", text):
        return _frame(text, layout, as_text=True)  # Beside decimal commas, 1.000 is a thousand.
    return frame


def _names(header: list[str] | None, layout: Layout, frame: Any) -> list[str | None]:
    """None for a column that only numbers the rows."""
    if header is None:
        return [str(number) for number in range(layout.width)]
    if missing := layout.width - len(header):
        if frame[layout.width - 1].isna().all():
            header = [*header, *[""] * missing]
        elif missing == 1 and (frame[0].dtype.kind == "O" or (frame[0].diff()[1:] == 1).all()):
            header = ["", *header]
        else:
            raise InputError(
                f"its header has {len(header)} names, but its rows have {layout.width} cells. "
                "If its numbers have decimal commas, save it with semicolons between the cells."
            )
    named: dict[str, None] = {}
    for number, name in enumerate(header):
        named[unused_name(name or f"column {number}", named)] = None
    return [None if at == 0 and not header[0] else name for at, name in enumerate(named)]


def _columns(
    frame: Any, names: list[str | None], layout: Layout
) -> tuple[dict[str, Column], dict[str, Any], str]:
    """Columns of numbers, columns of text, and what was left out."""
    places = {name: at for at, name in enumerate(names) if name is not None}
    are_text = [dtype.kind not in "biuf" for dtype in frame.dtypes]
    # All columns at once: pandas takes milliseconds over each, however short.
    plain, texts = (
        [at for at in places.values() if are_text[at] == kind] for kind in (False, True)
    )
    numbers, cells = frame[plain].to_numpy(float).T, frame[texts].to_numpy(object).T
    found = {at: Column(row, ~np.isnan(row)) for at, row in zip(plain, numbers, strict=True)}
    columns, labels, unreadable = {}, {}, {}
    odd_cells: dict[str, Any] = {}
    if texts:
        read, odd = read_cells(cells, bool((numbers % 1 > 0).any()), layout.delimiter)
    rows = {at: row for row, at in enumerate(texts)}
    for name, at in places.items():
        if (row := rows.get(at)) is None:
            columns[name] = found[at]
        elif read.present[row].sum() < (odd[row].any() if has_loss([name]) else odd[row].sum()):
            labels[name] = cells[row]
        else:
            columns[name], unreadable[name] = Column(read.values[row], read.present[row]), odd[row]
            odd_cells |= {name: cells[row][odd[row]]} if odd[row].any() else {}
    # A total, a footnote or the header again: no row of data.
    clock = step_name(list(columns))
    kept = np.ones(len(frame), bool)
    for strays in unreadable.values():
        kept &= ~strays
    if labels and layout.width > 2 and len(kept):
        kept[-1] &= frame.iloc[-1, 1:].notna().any()
    for column in columns.values():
        kept |= column.present
    if clock in unreadable:
        kept &= ~unreadable[clock]
    elif unreadable and len(kept):
        first = next(iter(columns))
        kept[-1] &= not (first in unreadable and unreadable[first][-1])
    skipped = ""
    if odd_cells:
        name, *more = odd_cells
        strays = odd_cells[name]
        skipped = (
            f"{sum(len(each) for each in odd_cells.values()):,} cells hold no number; "
            f"one is {str(strays[0]).strip()[:40]!r} under {name}"
        )
        skipped += f", and others are under {', '.join(more)}." if more else "."
    columns = {name: Column(c.values[kept], c.present[kept]) for name, c in columns.items()}
    return columns, {name: c[kept] for name, c in labels.items() if columns}, skipped


def _contents(
    name: str, columns: dict[str, Column], labels: dict[str, Any], named: bool
) -> Contents:
    if columns and (not named or all(label.isdecimal() for label in columns)):
        kept = list(columns.values())
        while len(kept) > 1 and not kept[-1].present.any():  # After a delimiter that ends a line.
            kept.pop()
        matrix = np.stack([column.values for column in kept], axis=1)
        return Contents(
            "CSV",
            {name: in_memory(matrix, from_text=True)},
            unread={f"column {label}": TEXT for label in labels},
        )
    lowered = {label.lower(): column for label, column in columns.items()}
    if lowered.keys() >= {"r", "l", "t"}:
        return from_columns("Monitor CSV", name, columns, labels, np.nancumsum(lowered["l"].values))
    # A delimiter at the end of each line makes a column without a name or a value.
    columns = {n: c for n, c in columns.items() if c.present.any() or not _UNNAMED.fullmatch(n)}
    return from_columns("CSV", name, columns, labels)
