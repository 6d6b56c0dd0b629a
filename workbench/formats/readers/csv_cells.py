"""Cells of text as numbers, whichever marks they use for decimals and thousands."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from workbench.errors import InputError
from workbench.formats.readers.columns import Column
from workbench.formats.text import WRAPPED_NUMBER

_ABSENT = ("", "-", "--", "–", "—", "na", "n/a", "#n/a", "none", "null", "<na>")
_SPELLINGS = {"true": "1", "false": "0", "∞": "inf", "-∞": "-inf"}
_NAN = r"[-+]?nan(?:\(\w*\))?|#num!|#div/0!|-?1\.#(?:ind|qnan)0*"
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+"


def decimal_mark(columns: Iterable[Any], has_points: bool, delimiter: str) -> str:
    """One mark for the whole table. `has_points`: another column was read with decimal points."""
    undecided = None
    for cells in columns:
        marked = cells[cells.str.fullmatch(r"[-+]?[\d. ']*,[\d,]*\d(?:\.\d+|e[-+]?\d+)? ?%?")]
        thousands = marked.str.fullmatch(_GROUPED.format(",") + r"(?:\.\d+)?")
        if (~thousands & (marked.str.count(",") == 1)).any():
            return ","
        if thousands.any():
            undecided = marked[thousands].iloc[0]
            has_points |= bool(marked.str.contains(r"\.|,.*,").any())
        has_points |= bool(cells.str.fullmatch(r"[-+]?\d*\.\d+(?:e[-+]?\d+)?").any())
    if undecided is None or has_points:
        return "."
    if delimiter == ";":
        return ","
    raise InputError(
        f"{undecided} is ambiguous: its comma may mark decimals or thousands. Save the file with "
        "decimal points and without thousands separators."
    )


def tidied(cells: Any) -> Any:
    cells = cells.fillna("").astype(str).str.normalize("NFKC").str.strip().str.lower()
    cells = cells.str.replace(WRAPPED_NUMBER, r"\1", regex=True)
    return cells.str.replace(r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2", regex=True)  # Negatives.


def to_column(cells: Any, mark: str) -> tuple[Column, Any]:
    """Also returns which cells hold something that is no number."""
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
