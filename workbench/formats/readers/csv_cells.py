"""Cells of text as numbers, whichever marks they use for decimals and thousands."""

import re
from typing import Any

import numpy as np

from workbench.core.errors import InputError
from workbench.formats.contents import Column
from workbench.formats.limits import require_at_most
from workbench.formats.stored import Array
from workbench.formats.text import MAX_NUMBER_CHARACTERS, WRAPPED_NUMBER

_ABSENT = ("", "-", "--", "–", "—", "na", "n/a", "#n/a", "none", "null", "<na>")
_SPELLINGS = {"true": "1", "false": "0", "∞": "inf", "-∞": "-inf"}
_NAN = r"[-+]?nan(?:\(\w*\))?|#num!|#div/0!|-?1\.#(?:ind|qnan)0*"
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+"
_LIST = re.compile(r"(?i)\s*+(?:(?:tf\.)?tensor\(|array\()?[\[(]([^{'\"]*)[\])]")
_NUMBER = r"[-+]?(?:nan|inf|(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d+)?)"
_LISTED = re.compile(rf"(?i)(?<![\w.]){_NUMBER}")
_LOSS = re.compile(rf"(?i)['\"](\w{{0,40}}loss)['\"]: ?(?:[\w.]{{1,20}}\()?({_NUMBER})")


def read_cells(cells: Any, has_points: bool, delimiter: str) -> tuple[Column, Any]:
    """An array of any shape. Also returns which cells hold something that is no number.

    `has_points`: other cells of the table were read with decimal points.
    """
    import pandas as pd

    places, distinct = pd.factorize(cells.ravel(), use_na_sentinel=False)
    texts, places = _tidied(pd.Series(distinct, dtype=object)), places.reshape(cells.shape)
    column, unreadable = _to_column(texts, _decimal_mark(texts, has_points, delimiter))
    return Column(column.values[places], column.present[places]), unreadable[places]


def read_lists(cells: Any) -> list[Array]:
    """Returns the numbers of each cell, if all are lists as Python, NumPy or torch print them."""
    lists = []
    for cell in cells:
        if isinstance(cell, str):
            if not (found := _LIST.match(cell)):
                return []
            lists.append(np.array(_LISTED.findall(found[1]), float))
    return [each for each in lists if each.size]


def read_losses(cells: Any) -> dict[str, Column]:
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


def _decimal_mark(cells: Any, has_points: bool, delimiter: str) -> str:
    """One mark for the whole table."""
    marked = cells[cells.str.fullmatch(r"[-+]?[\d. ']*,[\d,]*\d(?:\.\d+|e[-+]?\d+)? ?%?")]
    thousands = marked.str.fullmatch(_GROUPED.format(",") + r"(?:\.\d+)?")
    if (~thousands & (marked.str.count(",") == 1)).any():
        return ","
    if has_points or not thousands.any() or marked.str.contains(r"\.|,.*,").any():
        return "."
    if cells.str.fullmatch(r"[-+]?\d*\.\d+(?:e[-+]?\d+)?").any():
        return "."
    if delimiter == ";":
        return ","
    raise InputError(
        f"{marked[thousands].iloc[0]} is ambiguous: its comma may mark decimals or thousands. "
        "Save the file with decimal points and without thousands separators."
    )


def _tidied(cells: Any) -> Any:
    cells = cells.fillna("").astype(str).str.strip()
    cells = cells.mask(cells.str.len() > MAX_NUMBER_CHARACTERS, "text")
    cells = cells.str.normalize("NFKC").str.strip().str.lower()
    cells = cells.str.replace(WRAPPED_NUMBER, r"\1", regex=True)
    return cells.str.replace(r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2", regex=True)  # Negatives.


def _to_column(cells: Any, mark: str) -> tuple[Column, Any]:
    import pandas as pd

    absent, nan = cells.isin(_ABSENT), cells.str.fullmatch(_NAN)
    cells = cells.replace(_SPELLINGS)
    values = pd.to_numeric(cells, errors="coerce").astype(float)
    odd = values.isna() & ~absent & ~nan
    if mark == ",":
        odd |= cells.str.contains(".", regex=False)
    if odd.any():
        rest, grouping = cells[odd], r"[. ']" if mark == "," else r"[, ']"
        grouped = rest.str.fullmatch(_GROUPED.format(grouping) + r"(?:[.,]\d*)? ?%?")
        rest = rest.mask(grouped, rest.str.replace(grouping, "", regex=True))
        percent = rest.str.endswith("%")
        rest = rest.str.replace(mark, ".").str.removesuffix("%").str.strip()
        rest = rest.str.replace(r"(?<=[\d.])d(?=[-+]?\d+$)", "e", regex=True)  # Fortran's exponent
        values[odd] = pd.to_numeric(rest, errors="coerce") / np.where(percent, 100, 1)
    unreadable = (values.isna() & ~absent & ~nan).to_numpy()
    return Column(values.to_numpy(), ~absent.to_numpy() & ~unreadable), unreadable
