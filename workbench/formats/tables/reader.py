"""Reading the cells of a table with pandas, once its layout is known."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from workbench.core.errors import InputError
from workbench.formats.limits import MAX_NAMES, require_at_most
from workbench.formats.patterns import re
from workbench.formats.tables.layout import DELIMITERS, Layout, split_rows
from workbench.formats.tables.numbers import Numbers, read_numbers


@dataclass(frozen=True)
class RawTable:
    """A table's names and cells, before anything is made of them."""

    header: list[str] | None
    frame: Any
    """A DataFrame whose columns are numbered from 0. An empty cell is NaN."""
    numbers: Numbers
    read_as: list[str] = field(default_factory=list)
    """Phrases for the report that say how it was read."""
    place: Callable[[int], str] = lambda row: f"row {row + 1}"
    """Says where a row is in the file."""
    titles: tuple[int, ...] = ()
    """The lines above it that were passed over."""
    is_cut_off: bool = False


def read_table(layout: Layout, may_be_growing: bool = False) -> RawTable:
    """Reads all rows. An unfinished last row is dropped if its writer may still be at work."""
    require_at_most(layout.width, MAX_NAMES, "it has {} columns")
    if layout.header is not None and len(layout.header) < layout.width:
        raise InputError(
            f"its header has {len(layout.header)} names, but its rows have {layout.width} cells. "
            "If its numbers have decimal commas, save it with semicolons between the cells."
        )
    start = 0
    for _ in range(layout.first_line - 1):
        start = layout.text.find("\n", start) + 1 or len(layout.text)
    body = layout.text[start:]
    end = _end_of_whole_rows(body, layout) if may_be_growing else len(body)
    frame = _frame(body[:end], layout, [])
    if as_text := _may_hold_thousands(frame, body, layout.delimiter):
        frame = _frame(body[:end], layout, as_text)
    numbers = numbers_in(frame, layout.delimiter)
    read_as = [
        f"{DELIMITERS[layout.delimiter]} between cells" if layout.width > 1 else "one column",
        "decimal commas" if numbers.has_decimal_commas else "decimal points",
        f"rows from line {layout.first_line} "
        + ("under a header" if layout.header else "with no header"),
    ]

    def place(row: int) -> str:
        lines = (line for line, _ in layout.rows() if line >= layout.first_line)
        return f"line {next(islice(lines, row, None), layout.first_line + row)}"

    return RawTable(layout.header, frame, numbers, read_as, place, layout.titles, end < len(body))


def numbers_in(frame: Any, delimiter: str) -> Numbers:
    """Takes the columns that pandas has read as numbers, and reads the cells of the others."""
    import pandas as pd

    is_plain = np.array([dtype.kind in "biuf" for dtype in frame.dtypes], bool)
    values = np.full(frame.shape[::-1], np.nan)
    # All columns at once: pandas takes milliseconds over each, however short.
    values[is_plain] = frame.loc[:, is_plain].to_numpy(float).T
    present, unreadable = ~np.isnan(values), np.zeros(values.shape, bool)
    if is_plain.all():
        return Numbers(values, present, unreadable)
    cells = frame.loc[:, ~is_plain].to_numpy(object).T
    places, distinct = pd.factorize(cells.ravel())
    texts = [*map(str, distinct), ""]  # An empty cell has the place -1.
    read = read_numbers(texts, places.reshape(cells.shape), delimiter, _has_fractions(values))
    values[~is_plain], present[~is_plain] = read.values, read.present
    unreadable[~is_plain] = read.unreadable
    return Numbers(values, present, unreadable, read.has_decimal_commas)


def _has_fractions(values: Any) -> bool:
    return bool((np.isfinite(values) & (values != np.round(values))).any())


def _frame(body: str, layout: Layout, as_text: list[int]) -> Any:
    import pandas as pd

    # pandas would make an index of each cell too many, silently and slowly.
    if any(
        len(cells) > layout.width
        for _, cells in islice(split_rows(body[: 10**6], layout.delimiter), 1)
    ):
        raise InputError(f"its first row has more than the {layout.width} cells of the others.")
    try:
        return pd.read_csv(
            io.BytesIO(b"\n" * (layout.first_line - 1) + body.encode(errors="replace")),
            sep=r"\s+" if layout.delimiter == " " else layout.delimiter,
            names=range(layout.width),
            skipinitialspace=True,
            keep_default_na=False,  # A written NaN is a value, and an empty cell is none.
            na_values=[""],
            dtype=dict.fromkeys(as_text, object),
            low_memory=False,  # Otherwise the type of a column may change half-way down.
            # Older releases' own parser is often off in the last bit.
            **({"float_precision": "round_trip"} if pd.__version__ < "3" else {}),
        )
    except pd.errors.ParserError as error:
        problem = str(error).rpartition("error: ")[2].strip()
        raise InputError(f"its rows do not line up: {problem}.") from None


@np.errstate(all="ignore")
def _may_hold_thousands(frame: Any, body: str, delimiter: str) -> list[int]:
    """Returns the columns in which pandas may have taken 1.000 for one, beside decimal commas."""
    comma = r'"[-+]?[\d. ]++,\d' if delimiter == "," else r"\d,\d"
    if delimiter != ";" and not re.search(comma, body):
        return []
    floats = frame.select_dtypes(float)
    sizes = np.abs(floats.to_numpy())
    has_decimals = ((sizes > 0) & (sizes < 1)) | (np.abs(sizes - sizes.round(3)) > 1e-9)
    return list(floats.columns[~has_decimals.any(0)])


def _end_of_whole_rows(body: str, layout: Layout) -> int:
    """Returns where an unfinished last row starts, or else the length of the text."""
    mark = r" \t" if layout.delimiter == " " else re.escape(layout.delimiter)
    opens_cell = rf"(?:(?<![^{mark}\n])|(?<=[{mark}] ))"
    row = rf'(?:[^"\n]++|{opens_cell}"(?:[^"]++|"")*+"|(?!{opens_cell})")*+'
    whole = re.match(rf"(?:{row}\n)*+", body) if '"' in body else None
    start = whole.end() if whole else body.rfind("\n") + 1
    last = body[start:]
    if not last.strip() or not (start or layout.header):
        return len(body)
    if not re.fullmatch(row, last):
        later = [line.count(layout.delimiter) + 1 for line in last.splitlines()[1:]]
        if 2 * later.count(layout.width) > len(later):  # These are rows, not the rest of a cell.
            line = layout.first_line + body.count("\n", 0, start)
            raise InputError(f"line {line} opens a quote that is never closed.")
        return start
    cells = next(split_rows(last, layout.delimiter))[1]
    is_torn = len(cells) < layout.width or re.fullmatch(r"(?i)-|[-\d.,]+e[-+]?", cells[-1])
    return start if is_torn else len(body)
