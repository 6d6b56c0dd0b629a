"""Cells of text as numbers, whichever marks they use for decimals and thousands.

A cell is read twice: with a decimal point, and with a decimal comma. Most cells, such as 0.5 and
2,5, have one reading. Those with two, such as 1.000, follow the cells around them.
"""

import math
import unicodedata
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workbench.core.errors import InputError
from workbench.formats.patterns import re

MAX_NUMBER_CHARACTERS = 400

# What str() and repr() make of a scalar that was logged without .item().
WRAPPED_NUMBER = re.compile(
    r"(?i)^(?:(?:tf\.)?tensor\(|array\(|np\.(?:float|u?int)\d*\(|(?=\[))\[{0,4} ?"
    r"([-+]?(?:nan|inf|\d++\.?\d*+(?:e[-+]?\d+)?)) ?(?:\]{1,4}|\]{0,4}(?:, ?[a-z_]+=.{0,200})?\))$"
)

_ABSENT = {"", "-", "--", "–", "—", "na", "n/a", "#n/a", "none", "null", "<na>"}
_WORDS = {"true": 1.0, "false": 0.0} | {
    sign + word: float(f"{sign}inf") for sign in ("", "+", "-") for word in ("inf", "infinity", "∞")
}
# As Python, C, spreadsheets and old Microsoft compilers write it.
_NAN = re.compile(r"[-+]?nan(?:\(\w*\))?|#num!|#div/0!|-?1\.#(?:ind|qnan)0*")
_ACCOUNTANTS_MINUS = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")
_TYPOGRAPHY = str.maketrans({"−": "-", "\u2019": "'", "\ufeff": "", "\u200b": ""})
_GRAMMAR = (
    r"([-+]?(?:[1-9]\d{{0,2}}(?:[{thousands} ']\d{{3}})+(?:{fraction})?"
    r"|(?=[.,]?\d)\d*+(?:{fraction})?(?:[ed][-+]?\d+)?)) ?(%?)"
)
# Each grammar has a translation into Python's. Fortran writes its exponents with a d.
_POINT = (
    re.compile(_GRAMMAR.format(thousands=",", fraction=r"\.\d*")),
    str.maketrans("d", "e", ", '"),
)
_COMMA = (
    re.compile(_GRAMMAR.format(thousands=".", fraction=r",\d+")),
    str.maketrans("d,", "e.", ". '"),
)

Readings = tuple[float | None, float | None]


@dataclass(frozen=True)
class Numbers:
    """The numbers in a table's cells. Each array is [columns, rows]."""

    values: NDArray[np.float64]
    present: NDArray[np.bool_]
    """The cells that hold a number, which may be a written NaN."""
    unreadable: NDArray[np.bool_]
    """The cells that hold something else. The remaining ones are empty."""
    has_decimal_commas: bool = False


def readings(cell: str) -> Readings:
    """Returns a cell's value with a decimal point, and with a decimal comma, where it has one."""
    if len(cell) > MAX_NUMBER_CHARACTERS:
        return None, None
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate(_TYPOGRAPHY)
    cell = cell.strip().lower().removeprefix("'")  # It keeps a spreadsheet from running -inf.
    found = _read(cell, *_POINT), _read(cell, *_COMMA)
    if found != (None, None):
        return found
    if negative := _ACCOUNTANTS_MINUS.fullmatch(cell):
        return readings(f"-{negative[1] or negative[2]}")
    if wrapped := WRAPPED_NUMBER.fullmatch(cell):
        return float(wrapped[1]), float(wrapped[1])
    value = math.nan if _NAN.fullmatch(cell) else _WORDS.get(cell)
    return value, value


def _read(cell: str, grammar: re.Pattern[str], to_python: dict[int, int | None]) -> float | None:
    found = grammar.fullmatch(cell)
    return float(found[1].translate(to_python)) / (100 if found[2] else 1) if found else None


def read_numbers(
    texts: list[str], places: NDArray[np.intp], delimiter: str, shows_points: bool = False
) -> Numbers:
    """Reads the cells `texts[places]`, which are [columns, rows].

    `shows_points` says that other columns of the table have decimal points.
    """
    both = np.array([readings(text) for text in texts], object).reshape(-1, 2).T
    (point, comma), (has_point, has_comma) = both.astype(float), both != None  # noqa: E711
    present = has_point | has_comma
    unreadable = ~present
    unreadable[unreadable] = [
        texts[at].strip().lower() not in _ABSENT for at in np.flatnonzero(unreadable)
    ]
    by_comma = (has_comma & ~has_point)[places]
    commas, points = by_comma.any(1), (has_point & ~has_comma)[places].any(1)
    twofold = (np.isfinite(point) & np.isfinite(comma) & (point != comma))[places]
    for column in np.flatnonzero(twofold.any(1)):
        signs = commas[column], points[column]
        if not any(signs):
            signs = commas.any(), points.any() or shows_points
        if signs[0] == signs[1]:
            first = texts[places[column, twofold[column].argmax()]].strip()
            is_comma = _mark_by_custom(first, delimiter, is_contested=bool(signs[0])) == ","
        else:
            is_comma = signs[0]
        by_comma[column] |= twofold[column] & is_comma
    values = np.where(by_comma, comma[places], point[places])
    return Numbers(values, present[places], unreadable[places], bool(by_comma.any()))


def _mark_by_custom(cell: str, delimiter: str, is_contested: bool) -> str:
    """Returns the decimal mark of a cell such as 1.000, when no other cell settles it.

    Semicolons are the custom where decimals have commas. A mark that agrees with the delimiter is
    the decimal one, and any other is refused.
    """
    mark = "," if "," in cell else "."
    if (mark == ",") == (delimiter == ";") and (delimiter == "," or not is_contested):
        return mark
    raise InputError(
        f"{cell} is ambiguous: its {'comma' if mark == ',' else 'point'} may mark decimals or "
        "thousands. Save it with commas between the cells, decimal points and no thousands marks."
    )
