"""Finding a table in text as people save it: its delimiter, its header and its first row.

The plain reading comes first: commas, with a header over rows of the same width. Only text that
does not fit it is tried with other delimiters, and with titles above the header.
"""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise

from workbench.core.errors import InputError
from workbench.formats.limits import MAX_TEXT_BYTES
from workbench.formats.patterns import re
from workbench.formats.tables.headings import step_name
from workbench.formats.tables.numbers import readings

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "blanks"}

_HEAD_CHARACTERS, _HEAD_ROWS, _HEAD_CELLS = 1_000_000, 60, 200
# A comment or a Markdown fence or rule, but not a spreadsheet's #N/A.
_COMMENT = re.compile(r"(?m)^(?:#(?![A-Z/]{3}).*|```.*|[|: ]*+---[-|: ]*+|sep=.)$")
_QUOTED_OR_COMMENT = re.compile(rf'{_COMMENT.pattern}|((?<![^,;\t|\n])"(?:[^"]++|"")*+")')

Row = tuple[int, list[str]]
"""The number of the line on which a row starts, and its cells."""


@dataclass(frozen=True)
class Layout:
    """Where a table lies in a text, as judged from its first rows."""

    text: str
    """With its comment lines emptied."""
    delimiter: str
    """A space stands for any run of blanks."""
    header: list[str] | None
    first_line: int
    """The line of the first row under the header."""
    row_width: int
    """How many cells most rows have."""
    is_table: bool
    """False if it has too few numbers, as prose and source code do."""
    numeric_share: float = 0
    titles: tuple[int, ...] = ()
    """The lines above the first row, other than the header."""

    @property
    def width(self) -> int:
        return max(self.row_width, len(self.header or ()))

    @property
    def header_fits(self) -> bool:
        return self.header is not None and len(self.header) == self.row_width

    def rows(self) -> Iterator[Row]:
        """Yields every row that is not an empty line, titles and header included."""
        return split_rows(self.text, self.delimiter)


def split_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yields the rows of a text. A quoted cell may span lines."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
    text = text.replace("\t", " ") if delimiter == " " else text
    text = text.replace("\0", "\ufffd")  # Python 3.10's reader raises at a NUL.
    lines = (line.strip(" \n") + "\n" for line in io.StringIO(text))
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    for cells in reader:
        if cells:
            yield line, [cell.strip() for cell in cells]
        line = reader.line_num + 1


def is_number(cell: str) -> bool:
    """Whether a cell looks like data. A row of units may hold [1], and a target may hold 1/3."""
    return cell != "[1]" and (
        readings(cell) != (None, None) or bool(re.fullmatch(r"\d+/\d+", cell))
    )


def find_layout(text: str, min_width: int = 1) -> Layout | None:
    """Returns the best reading, or None for a text without cells."""
    text = text.removeprefix("\ufeff")
    commented = re.search(r"(?m)^# ?([^\n{]+)\n(?!#)", text[:10_000])
    if _COMMENT.search(text):
        text = _QUOTED_OR_COMMENT.sub(r"\1", text)
    head = text[: text.find("\n", _HEAD_CHARACTERS) + 1 or None]
    layouts = {}
    for delimiter in DELIMITERS:
        filled = (row for row in split_rows(head, delimiter) if any(row[1]))
        if rows := list(islice(filled, _HEAD_ROWS)):
            layouts[delimiter] = layout = _layout(text, delimiter, rows)
            if delimiter == "," and _is_plain(layout, rows):
                return layout

    def merit(layout: Layout) -> tuple[bool, bool, bool, float, bool, int]:
        width, fits = layout.row_width, layout.header_fits
        delimited = fits and width > 1 and layout.delimiter != " " and layout.numeric_share > 0
        share = round(layout.numeric_share, 1)
        return width >= min_width, layout.is_table, delimited, share, fits, width

    best = max(layouts.values(), key=merit, default=None)
    if best and best.is_table and best.width == 1:
        _refuse_steps_that_pass_for_decimals(best)
    if best and best.header is None and commented:  # np.savetxt writes its header as a comment.
        names = next(split_rows(commented[1], best.delimiter), (0, []))[1]
        return replace(best, header=names) if len(names) == best.width > 1 else best
    return best


def _is_plain(layout: Layout, rows: list[Row]) -> bool:
    has_other_delimiter = any(re.search(r"[;\t|]", ",".join(cells)) for _, cells in rows[:2])
    return (
        layout.is_table
        and layout.header_fits
        and layout.width > 1
        and not (layout.titles or has_other_delimiter)
    )


def _refuse_steps_that_pass_for_decimals(layout: Layout) -> None:
    """Under one name, 1,20 and 2,35 may be a column of decimals, or steps and values."""
    rows = (cells[0] for line, cells in layout.rows() if line >= layout.first_line)
    pairs = [re.fullmatch(r"(\d{1,18}),[1-9]\d*", cell) for cell in islice(rows, _HEAD_ROWS)]
    steps = [int(pair[1]) for pair in pairs if pair]
    strides = {after - before for before, after in pairwise(steps)}
    if len(steps) == len(pairs) > 2 and len(strides) == 1 and min(strides) > 0 and pairs[0]:
        raise InputError(
            f"{pairs[0][0]} in line {layout.first_line} is ambiguous: it may be one number or "
            "two. Give each column a name, or use decimal points."
        )


def _numeric_share(cells: list[str]) -> float:
    filled = list(filter(None, cells))
    sample = filled[:: len(filled) // _HEAD_CELLS + 1]
    return sum(map(is_number, sample)) / len(sample)


def _layout(text: str, delimiter: str, rows: list[Row]) -> Layout:
    """Reads the first rows with one delimiter."""
    shares = [_numeric_share(cells) for _, cells in rows]
    widths = Counter(len(cells) for (_, cells), share in zip(rows, shares, strict=True) if share)
    if not widths:
        return _without_numbers(text, delimiter, rows)
    width = max(widths, key=lambda width: (widths[width], width))
    first = _first_row(rows, shares, width)
    above = [
        cells
        for _, cells in rows[:first]
        if 2 * sum(map(bool, cells)) >= width and len(cells) >= min(width, 2)
    ]
    names = max(above[-3:][::-1], key=lambda cells: _header_merit(cells, width), default=None)
    titles = tuple(line for line, cells in rows[:first] if cells is not names)
    body = [cells for _, cells in rows[first:]]
    header = names and _widened(names, width, body, delimiter)
    if names and delimiter == " " and len(names) > width:
        line = next(line for line, cells in rows if cells is names)
        spaced = re.split(r"\s{2,}|\t", text.split("\n", line)[line - 1].strip())
        header = spaced if len(spaced) == width else header  # Aligned names may hold a blank.
    share = sum(shares[first:]) / len(body)
    enough = 0.8 if header is None or delimiter == " " else 0.05
    is_table = share >= enough and first <= len(body) + 10
    return Layout(text, delimiter, header, rows[first][0], width, is_table, share, titles)


def _first_row(rows: list[Row], shares: list[float], width: int) -> int:
    """Returns the place of the first row that holds about as many numbers as the others."""
    cells = [cells for _, cells in rows]
    usual = sorted(s for s, row in zip(shares, cells, strict=True) if s and len(row) == width)
    follows_header = [False] + [
        len(row) >= width and not share for row, share in zip(cells, shares, strict=True)
    ]
    first = next(
        at
        for at, row in enumerate(cells)
        if shares[at] > 0.6 * usual[len(usual) // 2] and (len(row) >= width or follows_header[at])
    )
    has_header = follows_header[first] and sum(map(bool, cells[first - 1])) > width // 2
    if first + 1 < len(rows) and not has_header:
        return first + _numbers_its_columns(cells[first], cells[first + 1])
    return first


def _numbers_its_columns(first: list[str], second: list[str]) -> bool:
    """Whether a row is 0, 1, 2, …, which pandas puts above columns without names."""
    numbers = [cell for cell in first if is_number(cell)]
    counts = len(numbers) > 1 and numbers == [str(number) for number in range(len(numbers))]
    if not counts or len(first) > len(second) + 1:
        return False
    heads_labels = first[0] == "" or (first[0] != "0" and is_number(second[0]))
    return heads_labels or not all(cell.isdecimal() for cell in second if is_number(cell))


def _header_merit(cells: list[str], width: int) -> tuple[bool, bool, int]:
    """Ranks a row as the header. A title has fewer cells, and units repeat or are bracketed."""
    names = {cell for cell in cells if cell and cell[0] not in "(["}
    return len(cells) == width, step_name(cells) is not None, len(names)


def _widened(names: list[str], width: int, body: list[list[str]], delimiter: str) -> list[str]:
    """Adds empty names for delimiters that end each line, or for the labels of R and pandas."""
    if len(names) >= width or not any(any(cells[len(names) :]) for cells in body):
        return names + [""] * (width - len(names))
    labels = [cells[0] for cells in body]
    start = int(labels[0]) if labels[1:] and re.fullmatch(r"\d{1,18}", labels[0]) else 0
    counts = labels == [str(start + number) for number in range(len(labels))]
    # Whole numbers between commas may be halves of decimals.
    counts &= delimiter != "," or any("." in cell for cells in body for cell in cells)
    is_labelled = len(names) == width - 1 and (counts or not any(map(is_number, labels)))
    return ["", *names] if is_labelled else names


def _without_numbers(text: str, delimiter: str, rows: list[Row]) -> Layout:
    """Text without a number is a table only as a log that has no rows yet."""
    line, names = rows[-1]
    plain = all(re.fullmatch(r"[\w/.()%-]*+( [\w/.()%-]+){0,2}", name) for name in names)
    terse = step_name(names) or not (f"{delimiter} " in text or any(" " in name for name in names))
    is_header = len(rows) <= 2 and len(names) > 1 and delimiter != " " and plain and bool(terse)
    line, names = rows[-1] if is_header else rows[0]
    return Layout(text, delimiter, names, line + 1, len(names), is_header)
