"""The page's jobs over files: looking into one, and following logs while they grow.

Their process keeps what it has read from one set of settings to the next. Guests share one.
"""

import itertools
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from workbench.core.errors import InputError
from workbench.core.findings import Report
from workbench.core.job import Job
from workbench.core.snapshots import Focus
from workbench.engine.input_files import stamp_of
from workbench.formats.blame import blaming
from workbench.formats.contents import Contents
from workbench.formats.limits import MAX_PAGE_DATASET_MB
from workbench.formats.log_folder import LogFolder
from workbench.inspecting.arrays.slices import default_selection, picture_of
from workbench.inspecting.curves import drawn_series, rollout_picture
from workbench.inspecting.files import Inspection, add_series, ranked
from workbench.inspecting.settings import (
    BrowseSettings,
    FollowSettings,
    InspectSettings,
    PointsSettings,
)
from workbench.inspecting.snapshots import (
    BrowseSnapshot,
    FollowSnapshot,
    LogPicture,
    PointsSnapshot,
    RolloutPicture,
    SlicePicture,
)


@dataclass
class _Log:
    folder: LogFolder
    picture: LogPicture


_inspections: dict[tuple[Any, ...], Inspection] = {}
_logs: WeakValueDictionary[str, _Log] = WeakValueDictionary()
_versions = itertools.count(1)


class BrowseJob(Job):
    """The job that inspects a file, and draws the part of it that the viewer has chosen."""

    finished = True

    def __init__(self, settings: BrowseSettings) -> None:
        options = (getattr(settings, name) for name in InspectSettings.fields())
        key = (stamp_of(settings.path), *options)
        if key not in _inspections:
            while _inspections:
                _inspections.popitem()[1].resources.close()
            _inspections[key] = Inspection(settings, settings.title, MAX_PAGE_DATASET_MB * 10**6)
        inspection = _inspections[key]
        part, curves = pictures_of(inspection, settings)
        series = drawn_series(inspection.contents)
        self._snapshot = BrowseSnapshot("cpu", "", inspection.report, "", part, curves, series)

    def advance(self) -> None:
        """Does nothing, since the constructor did all the work."""

    def snapshot(self, focus: Focus = (0, 0)) -> BrowseSnapshot:
        return self._snapshot


def pictures_of(
    inspection: Inspection, settings: BrowseSettings
) -> tuple[SlicePicture | None, RolloutPicture | None]:
    rollout = inspection.rollout if inspection.report.conclusive else None
    curves = rollout_picture(rollout, settings.env) if rollout else None
    return _slice(inspection, settings), curves


def _slice(inspection: Inspection, settings: BrowseSettings) -> SlicePicture | None:
    arrays = inspection.contents.arrays
    names = [name for name, array in arrays.items() if array.size and array.element.is_numeric]
    if inspection.contents.is_log and not inspection.rollout:  # Its table is drawn as curves.
        names = [name for name in names if not arrays[name].columns]
    if not names:
        return None
    findings = [f for f in inspection.report.findings if f.evidence.get("array") in names]
    first = findings[0].evidence["array"] if findings else max(names, key=lambda n: arrays[n].size)
    name = settings.array if settings.array in names else first
    mended = inspection.checked[name].corrected
    array = mended if mended and settings.mended else arrays[name]
    own = (f for f in findings if f.evidence["array"] == name and f.code.startswith("value."))
    at = next((finding.where.index for finding in own), None)
    selection = settings.selection.strip() or default_selection(array.shape, at)
    return picture_of(name, array, selection, mended is not None)


_NO_LOG = LogPicture(0, 0, "There is no log there yet.", None, {})


class FollowJob(Job):
    """The job that reads logs again as they grow, and sends their curves and findings."""

    period = 0.5

    def __init__(self, settings: FollowSettings) -> None:
        self._logs = {
            path: _logs.setdefault(path, _Log(LogFolder(Path(path)), _NO_LOG))
            for path in settings.files_read
        }
        self.advance()

    def advance(self) -> None:
        began = time.monotonic()
        for path, log in self._logs.items():
            try:
                with blaming(Path(path).name):
                    if log.folder.catch_up():
                        log.picture = _log_picture(log.folder)
            except InputError as error:
                log.picture = LogPicture(next(_versions), 0, str(error), None, {})
        # A large table is read whole each time that it grows, so it is read less often.
        self.period = max(FollowJob.period, 4 * (time.monotonic() - began))

    def snapshot(self, focus: Focus = (0, 0)) -> FollowSnapshot:
        logs = {path: log.picture for path, log in self._logs.items()}
        return FollowSnapshot("cpu", "", Report("inspect", "logs", "cpu"), "", logs)


def _log_picture(folder: LogFolder) -> LogPicture:
    if (contents := folder.contents()) is None:
        return _NO_LOG
    report = Report("inspect", "", "cpu")
    add_series(report, contents, is_log=True)
    report.findings, report.data = ranked([*report.findings, *contents.notes]), {}
    return LogPicture(next(_versions), folder.modified, "", report, drawn_series(contents))


class PointsJob(Job):
    """The job that reads a log once more, and sends some of its series whole."""

    finished = True

    def __init__(self, settings: PointsSettings) -> None:
        path, names = Path(settings.paths), set(json.loads(settings.series))
        with blaming(path.name):
            (log := LogFolder(path)).catch_up()
            series = (log.contents() or Contents("")).series or {}
        points = {name: (series[name].steps, series[name].values) for name in names & {*series}}
        self._snapshot = PointsSnapshot("cpu", "", Report("inspect", "", "cpu"), "", points)

    def advance(self) -> None:
        """Does nothing, since the constructor did all the work."""

    def snapshot(self, focus: Focus = (0, 0)) -> PointsSnapshot:
        return self._snapshot
