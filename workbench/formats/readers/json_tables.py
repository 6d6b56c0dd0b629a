"""Every table and array in parsed JSON: rows of metrics, lists by name, and pandas' orients."""

import re
from array import array
from collections import defaultdict
from typing import Any

import numpy as np

from workbench.core.errors import InputError
from workbench.formats.contents import SETTINGS, TEXT, Column, Contents, leaves, unused_name
from workbench.formats.limits import MAX_CELLS, MAX_NAMES, MAX_NESTING, require_at_most
from workbench.formats.readers.columns import from_columns, from_lists, merged
from workbench.formats.stored import Array, in_memory
from workbench.formats.tables.headings import has_loss, step_name
from workbench.formats.tables.numbers import WRAPPED_NUMBER

Part = tuple[str, Contents]
"""A table or some arrays, with the key that they were found under."""

_NUMBER = re.compile(
    r"(?i)[-+]?(nan|inf|infinity|(\d{1,30}\.?\d{0,30}|\.\d{1,30})(e[-+]?\d{1,3})?)"
)
_DECIMAL_COMMA = re.compile(r"[-+]?\d{1,30},\d{1,30}")
# How pandas writes an index as keys: numbers, dates, or tuples.
_INDEX = re.compile(r"-?\d[-+\d.:TZe ]*|[(\[].*[)\]]")


def from_documents(documents: list[Any], name: str) -> Contents:
    """Returns all that a file's documents hold. `name` is for what has no key of its own."""
    whole: Any = _as_rows(documents[0], 0) if len(documents) == 1 else documents
    rows = whole if _is_rows(whole) else None
    if isinstance(whole, dict) or (rows and len(rows) == 1):
        whole = rows[0] if rows else whole
        rows = [whole] if _is_one_row(whole) else None
    if rows is None:
        return merged("JSON", _tree(whole, name))
    contents = merged("JSON lines", _rows(rows, "", name, 0))
    contents.is_log |= len(rows) > 1
    contents.settings |= leaves(rows[0], _is_list) if len(rows) == 1 else {}
    return contents


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)


def _is_one_row(document: dict[str, Any]) -> bool:
    """Whether it is the first row of a log: single values, or some lists beside a single step."""
    found = leaves(document, _is_list)
    lists = [key for key, leaf in found.items() if _is_list(leaf)]
    if any(_is_rows(found[key]) for key in lists):
        return False
    lists = [key for key in lists if _array(found[key]) is not None]
    return not lists or bool(step_name(list(found)) and not step_name(lists))


def _as_rows(node: Any, depth: int) -> Any:
    """Returns the document with pandas' tables as lists of rows, and its Series as lists."""
    if not (isinstance(node, dict) and node):
        return node
    require_at_most(depth, MAX_NESTING, "it is nested at least {} levels deep")
    if node.keys() == {"schema", "data"} and _is_rows(node["data"]):
        return node["data"]
    names, cells = node.get("columns"), node.get("data")
    is_split = node.keys() <= {"columns", "index", "data"} and _is_list(names) and _is_list(cells)
    if is_split and all(_is_list(row) and len(row) == len(node["columns"]) for row in node["data"]):
        header: dict[str, None] = {}
        for name in node["columns"]:
            header[unused_name(str(name), header)] = None
        return [dict(zip(header, row, strict=True)) for row in node["data"]]
    children = list(node.values())
    if _is_indexed(node):
        if all(isinstance(row, dict) and all(map(_is_cell, row.values())) for row in children):
            return children
        if not any(isinstance(child, dict | list) for child in children):
            return children
    if all(_is_indexed(column) and all(map(_is_cell, column.values())) for column in children):
        rows: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for name, column in node.items():
            for index, cell in column.items():
                rows[index][name] = cell
        order = sorted(rows, key=float) if all(map(_NUMBER.fullmatch, rows)) else list(rows)
        return [rows[index] for index in order]
    return {key: _as_rows(child, depth + 1) for key, child in node.items()}


def _is_indexed(node: Any) -> bool:
    return isinstance(node, dict) and bool(node) and all(map(_INDEX.fullmatch, node))


def _is_cell(value: Any) -> bool:
    return not isinstance(value, dict) and not (_is_list(value) and len(value) > 1)


def _tree(document: Any, name: str) -> list[Part]:
    """Returns a document's tables, and its other numbers as arrays."""
    rest, parts = Contents("JSON"), list[Part]()
    found = {key or name: leaf for key, leaf in leaves(document, _is_list).items()}
    arrays: dict[str, Array] = {}
    for key, leaf in found.items():
        if key.startswith("config/"):
            rest.unread["config"], rest.settings[key] = SETTINGS, leaf
        elif _is_rows(leaf):
            parts += _rows(leaf, "" if leaf is document else key, key, 0)
        elif (values := _array(leaf)) is not None:
            arrays[key] = values
        elif _is_list(leaf):
            _take_lists(rest, key, [leaf])
        elif leaf is not None:
            rest.unread[key] = TEXT
    # Lists of one length, side by side, are a table if one of them counts steps or is a loss.
    groups: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
    for key, values in arrays.items():
        if values.ndim and values.size == len(values):
            groups[key.rpartition("/")[0], values.size].append(key)
    # Lists as long as a matrix are a batch or a dataset, in which any NaN counts.
    batches = {len(values) for values in arrays.values() if values.ndim > 1 and values[0].size > 1}
    for (parent, length), keys in groups.items():
        if length not in {1, *batches} and (step_name(keys) or has_loss(keys)):
            given = {key: np.array([c not in (None, [None]) for c in found[key]]) for key in keys}
            columns = {key: Column(arrays.pop(key).ravel(), given[key]) for key in keys}
            texts = (key for key in rest.unread if key.rpartition("/")[0] == parent)
            labels = {
                key: np.fromiter(found[key], object)
                for key in texts
                if _is_list(found.get(key)) and len(found[key]) == length
            }
            rest.unread = {key: why for key, why in rest.unread.items() if key not in labels}
            parts.append(("", from_columns("JSON", name, columns, labels)))
    rest.arrays |= {key: in_memory(values, from_text=True) for key, values in arrays.items()}
    return [*parts, ("", rest)]


def _array(leaf: Any) -> Array | None:
    if leaf is None or isinstance(leaf, dict):
        return None
    try:
        values = np.array(leaf, dtype=float)
    except (TypeError, ValueError, OverflowError):
        return None
    return values if values.size else None


def _take_lists(contents: Contents, key: str, lists: list[Any]) -> None:
    """Adds the numbers in these lists as one array, however ragged or mixed with text they are."""
    found = []
    for each in lists:
        if (values := _array(each)) is None:
            cells = [cell for cell in leaves(each).values() if cell is not None]
            values = np.array([n for cell in cells if (n := _number(key, cell)) is not None])
            if len(values) < len(cells):
                contents.unread[f"part of {key}" if len(values) else key] = TEXT
        found += [values] * bool(values.size)
    contents.arrays |= from_lists(key, found) if found else {}


def _number(key: str, value: Any) -> float | None:
    if not isinstance(value, str):
        return float(value) if not isinstance(value, int) or abs(value) < 1e300 else None
    if _NUMBER.fullmatch(value.strip()):
        return float(value)
    if wrapped := WRAPPED_NUMBER.fullmatch(value):
        return float(wrapped[1])
    if not _DECIMAL_COMMA.fullmatch(value):
        return None
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", value):
        raise InputError(f"{key} is {value!r}, which is ambiguous. Save it as a number.")
    return float(value.replace(",", "."))


class _Cells:
    """The cells of some rows, sorted by their key and by what they hold."""

    def __init__(self) -> None:
        self.numbers: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        """Pairs of a row and its number."""
        self.nulls: defaultdict[str, list[int]] = defaultdict(list)
        self.texts: defaultdict[str, dict[int, Any]] = defaultdict(dict)
        self.lists: defaultdict[str, list[Any]] = defaultdict(list)
        self.tables: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        self.config: dict[str, Any] = {}

    def take(self, row: dict[str, Any], prefix: str, at: int, depth: int) -> None:
        require_at_most(depth, MAX_NESTING, "it is nested at least {} levels deep")
        for own, value in row.items():
            key = prefix + own
            while type(value) is list and len(value) == 1 and type(value[0]) is not dict:
                value = value[0]
            if type(value) is float:
                self.numbers[key].extend((at, value))
            elif value is None:
                self.nulls[key].append(at)
            elif type(value) is dict:
                if key == "config":  # Settings are not metrics.
                    self.config = value
                else:
                    self.take(value, f"{key}/", at, depth + 1)
            elif _is_rows(value):
                self.tables[key] += value
            elif type(value) is list:
                self.lists[key].append(value)
            elif (number := _number(key, value)) is not None:
                self.numbers[key].extend((at, number))
            else:
                self.texts[key][at] = value

    def columns(self, rows: int) -> dict[str, Column]:
        others = self.texts.keys() | self.lists.keys() | self.tables.keys()
        groups = {key.rpartition("/")[0] for key in self.numbers}
        keys = [*self.numbers]
        keys += [k for k in self.nulls if not (k in self.numbers or k in others or k in groups)]
        require_at_most(len(keys) + len(self.texts), MAX_NAMES, "it holds {} series")
        require_at_most(
            (len(keys) + len(self.texts)) * rows, MAX_CELLS, "as a table it has {} cells"
        )
        columns = {}
        for key in keys:
            at, given = np.array(self.numbers.get(key, ())).reshape(-1, 2).T
            values, present = np.full(rows, np.nan), np.zeros(rows, bool)
            values[at.astype(int)], present[at.astype(int)] = given, True
            omitted = ~present
            omitted[[*self.nulls.get(key, ()), *self.texts.get(key, ())]] = False
            columns[key] = Column(values, present, omitted)
        return columns

    def labels(self, rows: int) -> dict[str, Array]:
        labels = {key: np.full(rows, None) for key in self.texts if key not in self.numbers}
        for key, cells in labels.items():
            cells[list(self.texts[key])] = list(self.texts[key].values())
        return labels


def _rows(rows: list[dict[str, Any]], key: str, name: str, depth: int) -> list[Part]:
    """Returns the rows as a table, then the tables that their cells hold."""
    cells, prefix = _Cells(), f"{key}/" * bool(key)
    for at, row in enumerate(rows):
        cells.take(row, "", at, depth)
    table = from_columns("JSON", name, cells.columns(len(rows)), cells.labels(len(rows)))
    table.is_log &= bool(table.series)
    for own, texts in cells.texts.items():
        if own in cells.numbers:
            table.unread[f"{len(texts):,} of the cells of {own}"] = TEXT
    if cells.config:
        table.unread["config"] = SETTINGS
        table.settings = leaves({"config": cells.config}, _is_list)
    for own, lists in cells.lists.items():
        _take_lists(table, prefix + own, lists)
    parts = [(key, table)]
    for own, inner in cells.tables.items():
        parts += _rows(inner, prefix + own, prefix + own, depth + 1)
    return parts
