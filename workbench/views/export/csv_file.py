"""The CSV file of a view or a report: one number in each row, with its names and units."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from workbench.core.findings import Report
from workbench.engine.pool import Engine
from workbench.formats.exports import csv_bytes
from workbench.inspecting.settings import PointsSettings
from workbench.inspecting.snapshots import MAX_SAVED_POINTS, PointsSnapshot
from workbench.runs.record import all_points
from workbench.views.common.plot_data import IMAGE, Origin, Series, table_series

HEADINGS = ("plot", "series", "row", "column", "value", "unit", "x", "x_unit", "device", "text")

_PATIENCE_SECONDS = 120
_Points = dict[str, tuple[Any, Any]]


class CsvFile(NamedTuple):
    """A finished file. `shortfall` says why it has only the points that are drawn, if so."""

    content: bytes
    shortfall: str


def csv_file(series: Sequence[Series], device: str, engine: Engine | None = None) -> CsvFile:
    """Reads every point of the thinned curves, which can be slow. A log needs a worker for that."""
    origins = [each.origin for each in series if each.origin]
    shortfall, whole = "", {}
    if (count := sum(origin.points for origin in origins)) > MAX_SAVED_POINTS:
        shortfall = (
            f"The curves are thinned as drawn: they have {count:,} points, and the limit is "
            f"{MAX_SAVED_POINTS:,}. `workbench report RUN --csv FILE` saves all of a run's."
        )
    else:
        whole = _read(origins, engine)
        if unread := [origin for origin in origins if origin not in whole]:
            shortfall = f"{unread[0].path.name} could not be read again, so it is thinned as drawn."
    noted = note(shortfall) if shortfall else []
    completed = (
        _with_points(each, *whole[each.origin]) if each.origin in whole else each for each in series
    )
    rows = (row for each in (*noted, *completed) for row in _rows(each, device))
    return CsvFile(csv_bytes(itertools.chain([HEADINGS], rows)), shortfall)


def note(words: str) -> list[Series]:
    return table_series("About this file", ["note"], [("note", words)])


def report_series(report: Report) -> list[Series]:
    """Returns a verdict, its findings and its figures, for a view that has no plot or table."""
    summary = report.summary()
    verdict = [(report.target or "this view", summary.verdict, summary.reason)]
    findings = [
        (
            found.code,
            found.severity,
            PurePath(found.where.file or "").name,
            found.where.line,
            found.message,
        )
        for found in report.findings
    ]
    numbers = [(name, value) for name, value in report.data.items() if type(value) in (int, float)]
    return [
        *table_series("Verdict", ["verdict", "reason"], verdict),
        *table_series("Findings", ["severity", "file", "line", "message"], findings),
        *table_series("Results", ["value"], numbers),
    ]


def _with_points(series: Series, steps: Any, values: Any) -> Series:
    return series._replace(x=steps, columns=[series.columns[0]._replace(values=values)])


def _rows(series: Series, device: str) -> Iterator[tuple[Any, ...]]:
    places = _plain(series.x)
    device = device if series.device is None else series.device
    for name, unit, values in series.columns:
        for at, value in enumerate(_plain(values)):
            if value is None or value == "":
                continue
            row, column = (0, f"{name}[{at}]") if name == IMAGE and places else (at, name)
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            yield (
                *(series.title, series.name, series.first_row + row, column),
                *(value if is_number else "", unit, places[at] if places else "", series.x_unit),
                *(device, "" if is_number else str(value)),
            )


def _plain(values: Any) -> list[Any]:
    if isinstance(values, np.ndarray):
        return list(values.tolist())
    return [value.item() if isinstance(value, np.generic) else value for value in values]


def _read(origins: Sequence[Origin], engine: Engine | None) -> dict[Any, tuple[Any, Any]]:
    """Returns the steps and values of each origin that still has all of its points."""
    wanted: dict[tuple[Path, bool], set[str]] = defaultdict(set)
    for origin in origins:
        wanted[origin.path, origin.is_log].add(origin.metric)
    points = {
        path: _of_log(path, names, engine) if is_log else _of_run(path, names)
        for (path, is_log), names in wanted.items()
    }
    found = {origin: points[origin.path].get(origin.metric, ((), ())) for origin in origins}
    return {origin: curve for origin, curve in found.items() if len(curve[0]) >= origin.points}


def _of_run(folder: Path, names: set[str]) -> _Points:
    points: _Points = {name: ([], []) for name in names}
    for name, step, value in all_points(folder):
        if curve := points.get(name):
            curve[0].append(step)
            curve[1].append(value)
    return points


def _of_log(path: Path, names: set[str], engine: Engine | None) -> _Points:
    if engine is None:
        return {}
    job = engine.submit(PointsSettings.of(path, names))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    try:
        while job.status.is_under_way and not job.closed and time.monotonic() < deadline:
            time.sleep(0.05)
        snapshot = job.status.snapshot
    finally:
        job.close()
    return snapshot.points if isinstance(snapshot, PointsSnapshot) else {}
