"""JSON lines as RLlib and our runs write them, a list of such rows, or arrays by name."""

import json
import re
from array import array
from collections import defaultdict
from typing import Any

import numpy as np

from workbench.errors import InputError
from workbench.formats.contents import Contents, Source, leaves
from workbench.formats.limits import MAX_NAMES, MAX_NESTING, require_at_most
from workbench.formats.readers.columns import Column, from_columns, step_name
from workbench.formats.stored import Array, in_memory
from workbench.formats.text import WRAPPED_NUMBER

MAX_CELLS = 100_000_000

_NUMBER = re.compile(
    r"(?i)[-+]?(nan|inf|infinity|(\d{1,30}\.?\d{0,30}|\.\d{1,30})(e[-+]?\d{1,3})?)"
)
# After at most a few lines of title.
_START = re.compile(
    r"(?=\{\s*+[\"}]|\[\s*+[-\d\[{\]Nn])|(?:[^\n{\[\"]{0,200}\n){1,4}?(?=[\[\s]{0,99}\{\s*+\")"
)
_DECIMAL_COMMA = re.compile(r"[-+]?\d{1,30},\d{1,30}")
_GAP = re.compile(r"(?:[\s,]+|```.*|(?:#|//).*)*+")
_NONFINITE = re.compile(r'"(?:[^"\\\n]|\\.)*+"|\b(nan|inf)\b|,(?=\s*+[\]}])')


def read_json(source: Source) -> Contents | None:
    text = source.text
    start = text and _START.match(text, _skip(text, 0))
    if not (text and start):
        return None
    text = "\n" * text.count("\n", 0, start.end()) + text[start.end() :]
    documents, cut_off = _documents(text)
    rows = documents[0] if len(documents) == 1 and _is_rows(documents[0]) else documents
    if len(rows) == 1 and (contents := _from_one(rows[0], source.path.stem)):
        return contents
    if not _is_rows(rows):
        contents = _from_one(rows, source.path.stem)
        if contents is None:
            raise InputError("it is JSON, but holds neither rows of metrics nor arrays of numbers.")
        return contents
    contents = from_columns("JSON lines", source.path.stem, _columns(rows))
    if not contents.series:
        raise InputError("it is JSON, but holds no numbers.")
    contents.is_log |= len(rows) > 1
    if cut_off:
        contents.note("file.cut-off", f"The last line is cut off; {len(rows):,} rows are kept.")
    return contents


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _documents(text: str, mended: bool = False) -> tuple[list[Any], bool]:
    documents: list[Any] = []
    decode, at = json.JSONDecoder().raw_decode, _skip(text, 0)
    while at < len(text):
        try:
            document, at = decode(text, at)
        except RecursionError:
            raise InputError(f"it is nested deeper than the limit of {MAX_NESTING}.") from None
        except json.JSONDecodeError as error:
            if not mended:  # Python's own spellings, and a comma before a closing bracket.
                spelt = {"nan": "NaN", "inf": "Infinity", ",": ""}
                return _documents(_NONFINITE.sub(lambda m: spelt.get(m[0], m[0]), text), True)  # noqa: B023
            if documents and "\n" not in text[at:].rstrip():
                return documents, True
            raise InputError(f"it is not valid JSON at line {error.lineno}: {error.msg}.") from None
        except ValueError:
            raise InputError("it holds a number with thousands of digits.") from None
        documents.append(document)
        at = _skip(text, at)
    return documents, False


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)


def _from_one(document: Any, name: str) -> Contents | None:
    tree = leaves(document, lambda node: isinstance(node, list))
    found = {key or name: leaf for key, leaf in tree.items()}
    arrays = {key: a for key, leaf in found.items() if (a := _array(leaf)) is not None}
    lists = {key: values for key, values in arrays.items() if values.ndim}
    if tables := [rows for rows in found.values() if _is_rows(rows)]:
        return from_columns("JSON", name, _columns(max(tables, key=len)))
    if not lists or (step_name(list(arrays)) and not step_name(list(lists))):
        return None
    if clock := step_name(list(lists)):
        shape = lists[clock].shape
        if len(shape) == 1 and all(values.shape == shape for values in lists.values()):
            given = {key: np.array([cell is not None for cell in found[key]]) for key in lists}
            return from_columns("JSON", name, {k: Column(v, given[k]) for k, v in lists.items()})
    return Contents("JSON", {key: in_memory(a, from_text=True) for key, a in arrays.items()})


def _array(leaf: Any) -> Array | None:
    if leaf is None or isinstance(leaf, dict):
        return None
    try:
        values = np.array(leaf, dtype=float)
    except (TypeError, ValueError, OverflowError):
        return None
    return values if values.size else None


def _columns(rows: list[dict[str, Any]]) -> dict[str, Column]:
    cells: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))

    def take(row: dict[str, Any], prefix: str, number: int, depth: int) -> None:
        for key, value in row.items():
            kind = type(value)
            if kind is float or (kind is int and abs(value) < 1e300):
                cells[prefix + key].extend((number, value))
            elif kind is bool or (kind is str and _NUMBER.fullmatch(value.strip())):
                cells[prefix + key].extend((number, float(value)))
            elif kind is str and (wrapped := WRAPPED_NUMBER.fullmatch(value)):
                cells[prefix + key].extend((number, float(wrapped[1])))
            elif kind is str and _DECIMAL_COMMA.fullmatch(value):
                if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", value):
                    raise InputError(
                        f"{key} is {value!r}, which is ambiguous. Save it as a number."
                    )
                cells[prefix + key].extend((number, float(value.replace(",", "."))))
            elif kind is dict and (depth or key != "config"):  # Settings are not metrics.
                require_at_most(depth + 1, MAX_NESTING, "it is nested at least {} levels deep")
                take(value, f"{prefix}{key}/", number, depth + 1)

    for number, row in enumerate(rows):
        take(row, "", number, 0)
    require_at_most(len(cells), MAX_NAMES, "it holds {} series")
    require_at_most(len(cells) * len(rows), MAX_CELLS, "as a table it has {} cells")
    columns = {}
    for name, flat in cells.items():
        at, given = np.array(flat).reshape(-1, 2).T
        column = columns[name] = Column(np.full(len(rows), np.nan), np.zeros(len(rows), bool))
        column.values[at.astype(int)], column.present[at.astype(int)] = given, True
    return columns
