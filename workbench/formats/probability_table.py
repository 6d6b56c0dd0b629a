"""Tables of probabilities as people type and paste them: [environments, agents, actions].

Rows are bracketed (by hand, or as Python, NumPy and torch print them) or one to a line (from a
spreadsheet or a CSV file).
"""

import csv
import math
import re
import unicodedata

import numpy as np
from numpy.typing import NDArray

from workbench.core.errors import InputError
from workbench.formats.text import tidy

MAX_TABLE_CHARACTERS = 2_000_000

Table = list[list[list[float]]]

_NUMBER = re.compile(r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_PRINTED_WRAPPING = re.compile(
    r"\b(?:(?:np|numpy|torch)\.)?(?:array|tensor)(?=\()"
    r"|\A\s*[A-Za-z_][\w.]* *=(?= *(?:[(\[{]|[\w.]+\())"
    r"|\b(?:dtype|device|grad_fn|requires_grad)=[^,)]*"
)
# A Markdown fence too, but not a spreadsheet's #N/A or #DIV/0!, which must be refused.
_COMMENT = re.compile(r"^```.*\n?|^ *#(?![A-Z/]{3}).*\n?| #(?![A-Z/]{3}).*", re.MULTILINE)
_BRACKETS = str.maketrans("[]{}", "()()")
# Columns with these headings say where a row belongs.
_ENV_HEADINGS = ("env", "environment", "env_id", "replica")
_LABEL_HEADINGS = (*_ENV_HEADINGS, "agent", "agent_id", "thread", "row", "index", "id", "")


def read_probability_table(text: str) -> NDArray[np.float64]:
    """Rows come back as written: they need not sum to 1."""
    if len(text) > MAX_TABLE_CHARACTERS:
        raise InputError(f"The table is longer than {MAX_TABLE_CHARACTERS:,} characters.")
    text = _COMMENT.sub("", unicodedata.normalize("NFKC", tidy(text)))
    text = _PRINTED_WRAPPING.sub("", text)
    bracketed = re.search(r"(?m)^[^\S\n]*[(\[{]", text)
    table = [env for env in (_from_brackets(text) if bracketed else _from_lines(text)) if env]
    if not table:
        raise InputError("The table has no numbers. Type a row such as (.2, .5, .3).")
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


def _from_brackets(text: str) -> Table:
    if "..." in text:
        raise InputError("The table was printed with '...' for part of it. Paste its .tolist().")
    text = text.translate(_BRACKETS)
    if text.count("(") != text.count(")"):
        raise InputError(
            f"The table opens {text.count('(')} brackets and closes {text.count(')')}."
        )
    table: Table = [[]]
    for position, part in enumerate(re.split(r"\(([^()]*)\)", text)):
        if position % 2:
            table[-1].append(_numbers(_cells(part, _delimiter(part)), f"({_short(part)})"))
        elif stray := re.search(r"[^\s(),;/][^\s(),;/]{0,20}", part):
            raise InputError(f"{stray.group()!r} stands outside the brackets of any row.")
        elif re.search(r"[)/]|\n[^\S\n]*\n", part):
            table.append([])
    return table


def _from_lines(text: str) -> Table:
    lines = re.sub(r"(?i)\Asep=.\n", "\n", text).split("\n")
    numeric = [line for line in lines if re.search(r"\d", line)]
    delimiter = _delimiter(numeric[-1]) if numeric else " "
    table: Table = [[]]
    headings: list[str] = []
    first = [_cells(line, delimiter) for line in numeric[:2]]
    if len(first) == 2 and _numbers_its_columns(*first):
        headings = [""] * (len(first[1]) - len(first[0])) + first[0]
        lines[lines.index(numeric[0])] = ""
    env_label = None
    for number, line in enumerate(lines, start=1):
        cells = _cells(line, delimiter)
        started = bool(table[0])
        if not any(cell.strip("/") for cell in cells):
            if table[-1] and not set(headings) & set(_ENV_HEADINGS):
                table.append([])
        elif not started and _is_heading(cells):
            headings = [cell.lower() for cell in cells]
        else:
            by_column = list(zip(headings, cells, strict=False)) if len(headings) > 1 else []
            label = [cell for heading, cell in by_column if heading in _ENV_HEADINGS]
            if table[-1] and label != env_label:
                table.append([])
            env_label = label
            skipped = {i for i, (heading, _) in enumerate(by_column) if heading in _LABEL_HEADINGS}
            kept = [cell for i, cell in enumerate(cells) if i not in skipped]
            table[-1].append(_numbers(kept, f"line {number}"))
            if delimiter != " " and len(cells) < len(headings) <= line.count(delimiter) + 1:
                raise InputError(f"In line {number}, the cell under {headings[-1]!r} is empty.")
    # Some programs write a blank line after every row.
    envs = [env for env in table if env]
    double_spaced = bool(headings) and not env_label and all(len(env) == 1 for env in envs)
    return [[env[0] for env in envs]] if double_spaced else envs


def _numbers_its_columns(first: list[str], second: list[str]) -> bool:
    """Whether 0, 1, 2, … above the rows is pandas's heading, and not a row of weights."""
    if first != [str(n) for n in range(len(first))]:
        return False
    sums_to_one = abs(sum(_number(cell) or 0 for cell in second) - 1) < 0.01
    return len(second) == len(first) + 1 or (len(first) > 2 and sums_to_one)


def _is_heading(cells: list[str]) -> bool:
    """A title or column names. A row of numbers with a typo is neither."""
    actions = [cell for cell in cells if cell.lower() not in _LABEL_HEADINGS]
    if len(actions) < len(cells) and actions == [str(n) for n in range(len(actions))]:
        return True  # numbered columns after a label, as pandas writes them
    words = [cell for cell in cells if re.match(r"\W*[^\W\d](?![.,]\d)", cell)]
    return 2 * sum(_number(word) is None for word in words) > sum(map(bool, cells))


def _delimiter(line: str) -> str:
    line = line.strip()
    for delimiter in "\t;|":
        if delimiter in line:
            return delimiter
    # "0,2 0,8" has decimal commas; "0, 2" and "0,2,8" do not.
    decimal_commas = re.fullmatch(r"\d+(,\d+)?%?(\s+\d+(,\d+)?%?)+", line)
    return "," if "," in line and not decimal_commas else " "


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.replace(" %", "%").split()
    try:
        cells = next(
            csv.reader([line.replace("\n", " ")], delimiter=delimiter, skipinitialspace=True)
        )
    except csv.Error as error:
        raise InputError(f"Cannot read the row {_short(line)!r}: {error}.") from error
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _numbers(cells: list[str], place: str) -> list[float]:
    values = []
    for cell in cells:
        value = _number(cell)
        if value is None:
            what = repr(_short(cell)) + " is not a number" if cell else "a cell is empty"
            raise InputError(f"In {place}, {what}.")
        values.append(value)
    return values


def _number(cell: str) -> float | None:
    top, slash, bottom = cell.removesuffix("%").strip().replace(",", ".").partition("/")
    if not _NUMBER.fullmatch(top) or (slash and not (bottom.isdecimal() and float(bottom))):
        return None
    return float(top) / (float(bottom) if slash else 1) / (100 if cell.endswith("%") else 1)


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 30 else text[:27] + "..."
