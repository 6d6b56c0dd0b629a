"""Named columns of numbers, from a table or JSON, as a log or as an array."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from workbench.formats.contents import TEXT, Column, Contents, Series, Table, unused_name
from workbench.formats.limits import MAX_NAMES, require_at_most
from workbench.formats.stored import Array, Stored, in_memory
from workbench.formats.tables.headings import metric_name, step_name

_TAG_NAMES = ("tag", "metric", "name", "key", "series", "variable")
_RUN_NAMES = ("run", "dir_name")
_DOWNLOAD = {"Wall time", "Step", "Value"}


def from_columns(
    kind: str,
    name: str,
    columns: dict[str, Column],
    labels: dict[str, NDArray[np.object_]],
    steps: NDArray[np.float64] | None = None,
) -> Contents:
    """Returns a table as series, and as one matrix. `labels` are its columns of text.

    Without a column of steps the rows are counted, and it may as well be an array.
    """
    rows, clock = len(next(iter(columns.values())).values) if columns else 0, None
    if steps is None and (clock := step_name([n for n, c in columns.items() if c.present.any()])):
        values = columns[clock].values
        last_known = np.maximum.accumulate(np.where(np.isfinite(values), np.arange(rows), 0))
        steps = values[last_known]
    contents = Contents(kind, is_log=steps is not None or not rows)
    steps = np.arange(rows, dtype=float) if steps is None else steps
    table = Table(np.where(np.isfinite(steps), steps, 0), columns, clock, labels)
    contents.series = {label: _series(table, label) for label in columns if rows}
    contents.unread = dict.fromkeys(labels, TEXT)
    if filled := {label: c.values for label, c in columns.items() if c.present.any()}:
        matrix = np.stack(list(filled.values()), axis=1)
        contents.arrays[name] = in_memory(matrix, columns=tuple(filled), from_text=True)
    tag = next((label for label in labels if label.lower() in _TAG_NAMES), None)
    value = next((label for label in columns if label.lower() == "value"), None)
    if tag and value and clock:  # One row for each point, with a column that names its series.
        del contents.unread[tag]
        others = (label for label in columns if label not in (value, clock))
        contents.unread |= dict.fromkeys(others, f"beside {value}")
        run = next((label for label in labels if label.lower() in _RUN_NAMES), None)
        contents.series = _by_tag(table.steps, labels[tag], labels.get(run or ""), columns[value])
        contents.unread.pop(run or "", None)
        contents.read_as.append(f"one series for each name under {tag}")
    elif rows and columns.keys() == _DOWNLOAD:
        _name_download(contents, contents.series, name)
    return contents


def _series(table: Table, label: str) -> Series:
    column = table.columns[label]
    steps, values = table.steps[column.present], column.values[column.present]
    return Series(steps, values, metric_name(label), (table, label))


def _name_download(contents: Contents, series: dict[str, Series], stem: str) -> None:
    """Names the curve that TensorBoard downloads as `Value`. Only the file's name has its tag."""
    found = re.fullmatch(r"(?:.*-)?tag-(.+?)(?: ?\(\d+\))?", stem)
    if found and found[1] not in series:
        series[found[1]] = replace(series.pop("Value"), own_name=found[1])
    else:
        series["Value"] = replace(series["Value"], own_name="unnamed")  # It is no critic's value.
        contents.read_as.append("a curve of unknown kind (name the file like tag-loss.csv)")


def _by_tag(steps: Array, tags: Array, runs: Array | None, column: Column) -> dict[str, Series]:
    import pandas as pd

    # An export puts ' before a name that a spreadsheet would run.
    names = pd.Series(tags).map(str).str.replace(r"^'(?=\s*[-=+@])", "", regex=True)
    if runs is not None and len(set(map(str, runs))) > 1:
        names = pd.Series(runs).map(str) + " - " + names
    groups = names.groupby(names, sort=False).indices
    require_at_most(len(groups), MAX_NAMES, "it holds {} series")
    found = {}
    for tag, at in groups.items():
        own = {str(tag): Column(column.values[at], column.present[at])}
        found[str(tag)] = _series(Table(steps[at], own), str(tag))
    return found


def from_lists(name: str, lists: list[Array]) -> dict[str, Stored]:
    """Returns the lists in a column's cells as one array, end to end if their shapes differ."""
    if len({each.shape for each in lists}) > 1:
        name, lists = f"{name} (joined)", [np.concatenate([each.ravel() for each in lists])]
    return {name: in_memory(np.stack(lists) if lists[1:] else lists[0], from_text=True)}


def merged(kind: str, parts: list[tuple[str, Contents]]) -> Contents:
    """Returns a file's parts as one. A series that several of them have gets their key in front."""
    whole, series = Contents(kind), dict[str, Series]()
    uses = Counter(name for _, part in parts for name in part.series or ())
    for key, part in parts:
        for name, points in (part.series or {}).items():
            generic = name.lower() in ("value", "y")  # Then the key says what it is.
            full = f"{key}/{name}" if key and (uses[name] > 1 or generic) else name
            own = full if generic else points.own_name or name
            series[unused_name(full, series)] = replace(points, own_name=own)
        for name, array in part.arrays.items():
            whole.arrays[unused_name(name, whole.arrays)] = array
        whole.unread |= part.unread
        whole.settings |= part.settings
        whole.notes += part.notes
        whole.read_as += part.read_as
        whole.is_log |= part.is_log
    require_at_most(len(series), MAX_NAMES, "it holds {} series")
    whole.series = series or None
    return whole
