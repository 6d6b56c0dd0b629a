"""Excel workbooks. Each sheet goes to the table reader, which finds its header as in a CSV."""

import csv
import io
import warnings
import zipfile
from dataclasses import replace
from typing import Any

from workbench.core.errors import InputError
from workbench.formats.contents import Contents, ForeignError, Source, optional_library
from workbench.formats.limits import MAX_CELLS, MAX_TEXT_BYTES, require_at_most, require_unpackable
from workbench.formats.patterns import re
from workbench.formats.readers.columns import merged
from workbench.formats.readers.table_files import from_table
from workbench.formats.tables.layout import find_layout
from workbench.formats.tables.reader import RawTable, read_table

_FORMAT = "Excel workbook"
# Libraries write formulas without computing them. Such a cell would pass for an empty one.
_NO_RESULT = re.compile(rb'<c (?![^<>]*t="str")[^<>]*+><f[^<>]*+>[^<]*+</f>(?:<v ?/>|<v></v>)?</c>')


def read_xlsx(source: Source) -> Contents | None:
    if (sheets := xlsx_tables(source)) is None:
        return None
    tables = {title: table for title, table in sheets.items() if table}
    if not tables:
        raise ForeignError("it is an Excel workbook, but no sheet holds a table of numbers.")
    if len(tables) == 1:
        contents = from_table(_FORMAT, source.path.stem, *tables.values())
    else:
        parts = [(title, from_table(_FORMAT, title, table)) for title, table in tables.items()]
        for title, part in parts:
            part.unread = {f"{title}: {key}": why for key, why in part.unread.items()}
        contents = merged(_FORMAT, parts)
    contents.unread |= {f"sheet {t}": "no table of numbers" for t in sheets if t not in tables}
    return contents


def xlsx_tables(source: Source) -> dict[str, RawTable | None] | None:
    """Returns the table of each sheet by its title, or None if the file is no workbook."""
    if not (source.head.startswith(b"PK") and zipfile.is_zipfile(source.path)):
        return None
    with zipfile.ZipFile(source.path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return None
        size = sum(member.file_size for member in archive.infolist())
        require_at_most(size, MAX_TEXT_BYTES, "it unpacks to {} bytes")
        require_unpackable(size, source.size)
        sheets = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
        if any(_NO_RESULT.search(archive.read(name)) for name in sheets):
            raise InputError(
                "it has formulas without results. Open it in a spreadsheet and save it."
            )
    openpyxl = optional_library("openpyxl", "Excel workbooks")
    # It warns of the styles and extensions that it does not keep.
    with source.path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        return {sheet.title: _table(sheet) for sheet in book.worksheets}


def _table(sheet: Any) -> RawTable | None:
    layout = find_layout(_as_csv(sheet))
    if not (layout and layout.is_table):
        return None
    header = "under a header" if layout.header else "with no header"
    how = f"sheet {sheet.title} from row {layout.first_line} {header}"
    return replace(read_table(layout), read_as=[how])


def _as_csv(sheet: Any) -> str:
    """Returns a line for each row, without the empty columns on either side."""
    sheet.reset_dimensions()  # Some writers state a wrong size.
    rows, width, length, characters = [], 0, 0, 0
    for cells in sheet.iter_rows():
        rows.append({at: text for at, cell in enumerate(cells) if (text := _text(cell.value))})
        # pandas writes NaN as empty text. An empty cell that only has a style is of type n.
        is_written = rows[-1] or any(cell.data_type != "n" for cell in cells)
        width, length = max(width, len(cells)), len(rows) if is_written else length
        characters += sum(map(len, rows[-1].values()))
        require_at_most(len(rows) * max(width, 1), MAX_CELLS, "a sheet has at least {} cells")
        require_at_most(characters, MAX_TEXT_BYTES, "a sheet has at least {} characters")
    used = set().union(*rows)
    columns, lines = range(min(used, default=0), max(used, default=0) + 1), io.StringIO()
    writer = csv.writer(lines, lineterminator="\n")
    writer.writerows([row.get(at, "") for at in columns] for row in rows[:length])
    return lines.getvalue()


def _text(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:.16e}"  # With an exponent, its point cannot be taken for thousands.
    return "" if cell is None else " ".join(str(cell).split())
