"""Finding a table in text as people save it: its delimiter, its header and its first row."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass

from workbench.formats.readers.columns import step_name
from workbench.formats.text import MAX_NUMBER_CHARACTERS, WRAPPED_NUMBER

_HEAD_CHARACTERS = 1_000_000
_HEAD_ROWS = 60
_NUMBER = re.compile(
    r"(?i)[-+]?(\d{1,3}([., ']\d{3})+|\d+|(?=[.,]\d))([.,]\d*)?([ed][-+]?\d+)? ?%?"
    r"|[-+]?(nan|inf|infinity)|true|false|\([\d.,]+\)|[\d.,]+-"
)
# A comment or a Markdown fence or rule, but not a spreadsheet's #N/A.
COMMENT = re.compile(r"(?m)^(?:#(?![A-Z/]{3}).*|```.*|[|: ]*+---[-|: ]*+|sep=.)$")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    """A space stands for any run of blanks."""
    width: int
    header: list[str] | None
    lines_before: int
    numeric_share: float
    first_width: int = 0
    usual_width: int = 0
    """Of its rows, which may have fewer cells than its header."""
    titles: tuple[int, ...] = ()
    """The numbers of the lines above its first row, other than the header."""


def is_number(cell: str) -> bool:
    return len(cell) <= MAX_NUMBER_CHARACTERS and bool(_NUMBER.fullmatch(cell) or _is_wrapped(cell))


def _is_wrapped(cell: str) -> bool:
    """A row of units may hold [1]."""
    return cell != "[1]" and WRAPPED_NUMBER.fullmatch(cell) is not None


def find_layout(text: str) -> Layout | None:
    head = text[: text.find("\n", _HEAD_CHARACTERS) + 1 or None]
    layouts = [layout for delimiter in ",;\t| " if (layout := _try(head, delimiter))]

    def merit(layout: Layout) -> tuple[float, bool, int]:
        width = layout.usual_width or layout.width
        named = layout.header is not None and len(layout.header) == width
        return round(layout.numeric_share, 1), named, width

    return max(layouts, key=merit, default=None)


def split(text: str, delimiter: str, most: int) -> list[tuple[int, list[str]]]:
    """Rows that are not blank, each with the number of lines before it."""
    text = text.replace("\t", " ") if delimiter == " " else text
    lines = (line.strip(" \n") + "\n" for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, before = [], 0
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((before, [cell.strip() for cell in cells]))
            before = reader.line_num
            if len(rows) == most:
                break
    except csv.Error:
        pass  # A huge cell; the rows so far will do.
    return rows


def _share(cells: list[str]) -> float:
    return sum(map(is_number, cells)) / sum(map(bool, cells))


def _try(head: str, delimiter: str) -> Layout | None:
    rows = split(head, delimiter, _HEAD_ROWS)
    numeric = [cells for _, cells in rows if _share(cells)]
    if not numeric:
        return _header_alone(rows, delimiter, spaced=f"{delimiter} " in head)
    widths = Counter(map(len, numeric))
    width = max(widths, key=lambda width: (widths[width], width))
    shares = sorted(_share(cells) for cells in numeric if len(cells) == width)
    usual = shares[len(shares) // 2]
    first = next(
        at
        for at, (_, cells) in enumerate(rows)
        if _share(cells) > 0.6 * usual and (len(cells) >= width or _follows_header(rows, at, width))
    )
    if first + 1 < len(rows) and _numbers_its_columns(rows[first][1], rows[first + 1][1]):
        first += 1
    above = [cells for _, cells in rows[:first] if sum(map(bool, cells)) >= (width + 1) // 2]
    header = max(above[-3:][::-1], key=lambda cells: _header_merit(cells, width), default=None)
    body = rows[first:]
    titles = tuple(before + 1 for before, cells in rows[:first] if cells is not header)
    if header is not None and len(header) < width - 1 and not any(body[0][1][len(header) :]):
        header = header + [""] * (width - len(header))
    share = sum(_share(cells) for _, cells in body) / len(body)
    if share < (0.8 if header is None or delimiter == " " else 0.05) or first > len(body) + 10:
        return None
    widest = max(width, len(header or ()))
    return Layout(delimiter, widest, header, body[0][0], share, len(body[0][1]), width, titles)


def _follows_header(rows: list[tuple[int, list[str]]], at: int, width: int) -> bool:
    return at > 0 and len(rows[at - 1][1]) >= width and not _share(rows[at - 1][1])


def _header_merit(cells: list[str], width: int) -> tuple[bool, bool, int]:
    """A title has fewer cells, and a row of units repeats itself or is bracketed."""
    names = {cell for cell in cells if cell and cell[0] not in "(["}
    return len(cells) == width, step_name(cells) is not None, len(names)


def _numbers_its_columns(first: list[str], second: list[str]) -> bool:
    """pandas heads unnamed columns 0, 1, 2, …"""
    labels = first[1:] if first[0] == "" else first
    counts = len(labels) > 1 and labels == [str(number) for number in range(len(labels))]
    return counts and (first[0] == "" or not all(cell.isdecimal() for cell in second))


def _header_alone(rows: list[tuple[int, list[str]]], delimiter: str, spaced: bool) -> Layout | None:
    """A log that has no rows yet."""
    if not rows or len(rows) > 2 or delimiter == " ":
        return None
    before, names = rows[-1]
    plain = all(re.fullmatch(r"[\w/.()%-]*+( [\w/.()%-]+){0,2}", name) for name in names)
    terse = step_name(names) or not (spaced or any(" " in name for name in names))
    if len(names) < 2 or not plain or not terse:
        return None
    return Layout(delimiter, len(names), names, before + 1, 0)
