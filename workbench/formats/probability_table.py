"""Tables of probabilities as people type and paste them: [environments, agents, actions].

Rows are bracketed (by hand, or as Python, NumPy and torch print them) or one to a line (from a
spreadsheet or a CSV file). The table reader finds the layout of the latter, and reads the numbers
of both. Their cells do not go through pandas, which takes seconds over a row of many actions.
"""

import math
import unicodedata
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.core.errors import InputError
from workbench.formats.patterns import re
from workbench.formats.tables.layout import Layout, find_layout, is_number
from workbench.formats.tables.numbers import read_numbers
from workbench.formats.text import with_newlines

MAX_TABLE_CHARACTERS = 2_000_000

_PRINTED_WRAPPING = re.compile(
    r"\b(?:(?:np|numpy|torch)\.)?(?:array|tensor)(?=\()"
    r"|\A\s*[A-Za-z_][\w.]* *=(?= *(?:[(\[{]|[\w.]+\())"
    r"|\b(?:dtype|device|grad_fn|requires_grad)=[^,)]*"
)
# A Markdown fence too, but not a spreadsheet's #N/A or #DIV/0!, which must be refused.
_COMMENT = re.compile(r"^```.*\n?|^ *#(?![A-Z/]{3}).*\n?| #(?![A-Z/]{3}).*", re.MULTILINE)
_BRACKETS = str.maketrans("[]{}", "()()")
_FRACTION = re.compile(r"(.+)/(0*[1-9]\d{0,17})")

# The words of headings. Columns of environments and labels say where a row belongs.
_ENVS = {"env", "environment", "replica"}
_LABELS = {"agent", "player", "thread", "row", "unnamed"}
_REMARKS = {"note", "comment", "remark", "description", "label", "name"}
_IDENTIFIERS = {"id", "idx", "index", "no", "nr", "num", "number", "name"}
_TOTALS = {"total", "sum", "σ"}
_ROUNDING = 0.011


class _Row(NamedTuple):
    env: int | str
    place: str
    cells: list[str]


def read_probability_table(text: str) -> NDArray[np.float64]:
    """Returns the rows as they were written: they need not sum to 1."""
    if len(text) > MAX_TABLE_CHARACTERS:
        raise InputError(f"The table is longer than {MAX_TABLE_CHARACTERS:,} characters.")
    text = re.sub("[\ufeff\u200b]", "", unicodedata.normalize("NFKC", with_newlines(text)))
    text = _PRINTED_WRAPPING.sub("", _COMMENT.sub("", text)).replace(" %", "%")
    headings: list[str] = []
    if re.search(r"(?m)^[^\S\n]*[(\[{]", text):
        rows, delimiter = _from_brackets(text), ";" if re.search(r"\([^()]*;", text) else ","
    elif layout := find_layout(re.sub(r"(?m)^[^\S\n]*/+[^\S\n]*$", "", text), min_width=2):
        (rows, headings), delimiter = _from_lines(layout), layout.delimiter
    else:
        rows, delimiter = [], ","
    if not rows:
        raise InputError("The table has no numbers. Type a row such as (.2, .5, .3).")
    values = _numbers(rows, delimiter)
    if headings and {len(row) for row in values} == {len(headings)}:
        values = _without_totals(np.array(values), headings, rows).tolist()
    envs: dict[int | str, list[list[float]]] = {}
    for row, probabilities in zip(rows, values, strict=True):
        envs.setdefault(row.env, []).append(probabilities)
    return _checked(list(envs.values()))


def _checked(table: list[list[list[float]]]) -> NDArray[np.float64]:
    for e, env in enumerate(table):
        if len(env) != len(table[0]):
            raise InputError(
                f"Environment {e} has {len(env)} agents, but environment 0 has {len(table[0])}. "
                "A slash or a blank line starts a new environment."
            )
        for a, row in enumerate(env):
            if problem := _problem(row, len(table[0][0])):
                raise InputError(f"Environment {e}, agent {a} {problem}.")
    return np.array(table, dtype=np.float64)


def _problem(row: list[float], width: int) -> str | None:
    if len(row) != width:
        return f"has {len(row)} probabilities, but the first row has {width}"
    for action, value in enumerate(row):
        if not 0 <= value < math.inf:
            return f"gives action {action} the probability {value:g}"
    return None if any(row) else "gives every action probability 0"


def _from_brackets(text: str) -> list[_Row]:
    if "..." in text:
        raise InputError("The table was printed with '...' for part of it. Paste its .tolist().")
    text = text.translate(_BRACKETS)
    if text.count("(") != text.count(")"):
        raise InputError(
            f"The table opens {text.count('(')} brackets and closes {text.count(')')}."
        )
    rows, env = [], 0
    for position, part in enumerate(re.split(r"\(([^()]*)\)", text)):
        if position % 2:
            rows.append(_Row(env, f"({_short(part)})", _between_brackets(part.strip())))
        elif stray := re.search(r"[^\s(),;/][^\s(),;/]{0,20}", part):
            raise InputError(f"{stray.group()!r} stands outside the brackets of any row.")
        elif re.search(r"[)/]|\n[^\S\n]*\n", part):
            env += 1
    return rows


def _between_brackets(row: str) -> list[str]:
    # "0,2 0,8" has decimal commas; "0, 2" and "0,2,8" do not.
    has_decimal_commas = re.fullmatch(r"\d++(,\d++)?%?(\s++\d++(,\d++)?%?)+", row)
    delimiter = next((each for each in ";|," if each in row), None)
    cells = row.split(None if has_decimal_commas else delimiter)
    return _trimmed([cell.strip().strip('"') for cell in cells])


def _from_lines(layout: Layout) -> tuple[list[_Row], list[str]]:
    """Returns the rows without their labels, and the headings of the cells that remain."""
    lines = [(line, cells) for line, cells in layout.rows() if any(cells)]
    above = 0
    while above < len(lines) and _is_heading(*lines[above], layout):
        above += 1
    headings = _headings(layout, [cells for _, cells in lines[:above]])
    lines = lines[above:]
    if not headings and len(lines) > 1 and _numbers_the_actions(lines[0][1], lines[1][1]):
        lines, headings = lines[1:], lines[0][1]
    env_column, labels = _label_columns(headings, [cells for _, cells in lines])
    actions = [heading for at, heading in enumerate(headings) if at not in labels]
    rows, previous = list[_Row](), 0
    env: int | str = 0
    for line, cells in lines:
        if env_column is None:
            env = line if line > previous + 1 else env
        else:  # A merged cell has its value in the first of its rows.
            env = "".join(cells[env_column : env_column + 1]) or env
        previous = line
        is_total = any(_words(cell) & _TOTALS for cell in cells[: len(labels) + 1])
        if is_total or (cells == layout.header and headings):
            continue
        kept = _trimmed([cell for at, cell in enumerate(cells) if at not in labels])
        if len(kept) < len(actions) and len(cells) >= len(headings):
            raise InputError(f"In line {line}, the cell under {actions[-1]!r} is empty.")
        rows.append(_Row(env, f"line {line}", kept))
    # Some programs write a blank line after every row.
    if above and env_column is None and len({row.env for row in rows}) == len(rows):
        rows = [row._replace(env=0) for row in rows]
    return rows, actions


def _is_heading(line: int, cells: list[str], layout: Layout) -> bool:
    """Whether a row is a title or the names of columns. A row of numbers with a typo is neither."""
    numbers = [cell for cell in cells if is_number(cell)]
    if len(numbers) > 1 and numbers == [str(number) for number in range(len(numbers))]:
        header = layout.header or []
        if cells in (header, header[1:]) and len(numbers) < len(_trimmed(header)):
            return True  # The actions are numbered, beside a column of labels or totals.
    if numbers and line >= layout.first_line:
        return False
    has_digits = any(re.search(r"\d", cell.replace("[1]", "")) for cell in cells)
    if layout.header not in (None, cells) and line < layout.first_line and not has_digits:
        return True  # Units, such as - and (%).
    words = [cell for cell in cells if re.match(r"\W*[^\W\d](?![.,]\d)", cell)]
    return 2 * sum(not is_number(word) for word in words) > sum(map(bool, cells))


def _headings(layout: Layout, above: list[list[str]]) -> list[str]:
    """Returns the name above each column, or nothing if there are only titles."""
    header = layout.header
    if header is None or " ".join(header).split() not in (" ".join(row).split() for row in above):
        return []
    if not layout.header_fits:
        if any(_words(name) & (_ENVS | _LABELS | _TOTALS) for name in header):
            raise InputError(
                f"{_short(' '.join(header))!r} has {len(header)} headings for rows of "
                f"{layout.row_width} cells. Give each column one, or leave the line out."
            )
        return []
    for row in above:
        if len(row) == len(header) and sum(map(bool, row)) > 1:
            header = [_joined(*names) for names in zip(header, row, strict=True)]
    return header


def _joined(upper: str, lower: str) -> str:
    """Returns one heading for two that stand above each other. The lower may be only a unit."""
    says_more = _words(upper) & (_ENVS | _LABELS | _TOTALS) or not re.match(r"\w", lower)
    return upper if says_more else lower


def _numbers_the_actions(first: list[str], second: list[str]) -> bool:
    """Whether 0, 1, 2, … above the rows is pandas's heading, and not a row of weights."""
    if len(first) < 3 or first != [str(number) for number in range(len(first))]:
        return False
    return abs(sum(_numbers([_Row(0, "the second row", second)], ",")[0]) - 1) < _ROUNDING


def _label_columns(headings: list[str], rows: list[list[str]]) -> tuple[int | None, set[int]]:
    """Returns the column of environments, and all the columns that hold no probabilities."""
    env_column, labels = None, set[int]()
    for at, heading in enumerate(headings):
        words, cells = _words(heading), [row[at] for row in rows if any(row[at : at + 1])]
        is_leading, nouns = len(labels) == at, words - _IDENTIFIERS
        if "unnamed" not in words and re.search(r"\d", heading):
            continue  # Choosing `agent 2` is an action.
        if nouns and nouns <= _ENVS and env_column is None:
            env_column = at
        is_text = len(cells) > 1 and all(
            re.match(r"[^\W\d]{2}", c) and not is_number(c) for c in cells
        )
        if (
            (nouns and nouns <= _ENVS | _LABELS)
            or words & {"id", "idx", "index"}
            or (words & _REMARKS and not any(map(is_number, cells)))
            or (is_leading and (heading in ("", "#") or is_text))
            or not (heading or cells)
        ):
            labels.add(at)
    if not headings and not any(row[0] for row in rows):  # Each line starts with a delimiter.
        labels.add(0)
    return env_column, labels


def _without_totals(
    values: NDArray[np.float64], headings: list[str], rows: list[_Row]
) -> NDArray[np.float64]:
    """Drops the columns of totals. It refuses a column that may be an action or something else."""
    is_total = np.array([bool(_words(heading) & _TOTALS) for heading in headings])
    if not np.isfinite(values).all():
        return values[:, ~is_total]
    actions, names = values[:, ~is_total], np.array(headings)[~is_total].tolist()
    sums = actions.sum(1)
    for at in np.flatnonzero(is_total).tolist():
        if (wrong := ~np.isclose(values[:, at], sums, rtol=_ROUNDING * len(names))).any():
            row = wrong.argmax()
            raise InputError(
                f"In {rows[row].place}, {headings[at]!r} is {values[row, at]:g}, but the actions "
                f"sum to {sums[row]:g}. Mend the row, or rename the column if it is an action."
            )
    if len(names) > 2 and not is_total.any():
        counts = (actions[:, 0] % 1 == 0).all() and np.ptp(actions[:, 0]) > 0
        for at, kind, fits in ((0, "agent", counts), (-1, "total", (actions[:, -1] == 1).all())):
            if fits and np.allclose(sums - actions[:, at], 1, rtol=_ROUNDING):
                raise InputError(
                    f"The column {names[at]!r} is ambiguous: the rows sum to 1 without it. "
                    f"Head it {kind!r}, or scale the rows to sum to 1 if it is an action."
                )
    return actions


def _numbers(rows: list[_Row], delimiter: str) -> list[list[float]]:
    """Reads all cells together, so that they agree on a decimal mark."""
    cells = [cell for row in rows for cell in row.cells]
    fractions = [_FRACTION.fullmatch(cell) for cell in cells]
    texts = [found[1] if found else cell for found, cell in zip(fractions, cells, strict=True)]
    distinct = {text: at for at, text in enumerate(dict.fromkeys(texts))}
    places = np.array([[distinct[text] for text in texts]], np.intp)
    values = read_numbers(list(distinct), places, delimiter).values[0]
    values = values / [int(found[2]) if found else 1 for found in fractions]
    ends = np.cumsum([len(row.cells) for row in rows])
    for at in np.flatnonzero(np.isnan(values)):
        if cells[at].lower() != "nan":
            what = f"{_short(cells[at])!r} is not a number" if cells[at] else "a cell is empty"
            raise InputError(f"In {rows[ends.searchsorted(at, 'right')].place}, {what}.")
    return [part.tolist() for part in np.split(values, ends[:-1])]


def _words(heading: str) -> set[str]:
    """Returns the words of a heading in the singular. `AgentID` has agent and id."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower()
    return {word.removesuffix("s") for word in re.findall(r"[^\W\d_]+", spaced)}


def _trimmed(cells: list[str]) -> list[str]:
    """Drops the empty cells at the end."""
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=0)]


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 30 else text[:27] + "..."
