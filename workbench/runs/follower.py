"""Follows a run folder while it grows, whichever process or machine writes it."""

import time
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError
from workbench.runs.folder import (
    EPISODE,
    FINDINGS,
    METRICS,
    REPORT,
    STATUS,
    is_abandoned,
    read_document,
    read_manifest,
)
from workbench.runs.lines import LineReader
from workbench.runs.series import ThinnedSeries
from workbench.runs.verdict import rejudged

MAX_SERIES = 200
MAX_FINDINGS = 50

_Version = tuple[int, int, int] | None


class RunFollower:
    """A reader of one run folder. `poll` takes in what has been written since the last call."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, folder.name
        self.label = self.name
        """What the page calls it."""
        self.manifest = read_manifest(folder)
        self.series: dict[str, ThinnedSeries] = {}
        self.findings: list[dict[str, Any]] = []
        self._metrics = LineReader(folder / METRICS)
        self._findings_version: _Version = None
        self._stepless = 0
        self._documents: dict[str, tuple[_Version, dict[str, Any]]] = {}

    @property
    def status(self) -> dict[str, Any]:
        return self.document(STATUS)

    @property
    def episode(self) -> dict[str, Any]:
        return self.document(EPISODE)

    @property
    def damaged_lines(self) -> int:
        return self._metrics.damaged + self._stepless

    @property
    def seconds_idle(self) -> float:
        versions = filter(None, map(self._version, (METRICS, STATUS)))
        return time.time() - max((modified for modified, _, _ in versions), default=0) / 1e9

    def poll(self) -> bool:
        """Reads a bounded amount, and says whether any curve changed."""
        self.poll_findings()
        records = self._metrics.read()
        for record in records:
            step = record.pop("step", None)
            if not (isinstance(step, int | float) and abs(step) < 2**53):
                self._stepless += 1
                continue
            for name, value in record.items():
                try:
                    number = float(value)  # also reads "nan", "inf" and "-inf"
                except (TypeError, ValueError, OverflowError):
                    continue
                if name not in self.series and len(self.series) < MAX_SERIES:
                    self.series[name] = ThinnedSeries()
                if name in self.series:
                    self.series[name].add(step, number)
        return bool(records)

    def poll_findings(self) -> None:
        if (version := self._version(FINDINGS)) != self._findings_version:
            self._findings_version = version
            self.findings = LineReader(self.folder / FINDINGS).read()[:MAX_FINDINGS]

    def document(self, name: str) -> dict[str, Any]:
        """Reads one of the run's JSON files, or gives {} while it is missing or unreadable.

        The result is the same object until the file changes. The `state` of a run whose writer
        has died is `interrupted`, whatever the file says, and a report has the verdict that its
        state allows.
        """
        version = self._version(name)
        if name not in self._documents or self._documents[name][0] != version:
            try:
                stored = read_document(self.folder / name)
                self._documents[name] = version, rejudged(stored) if name == REPORT else stored
            except InputError:
                self._documents[name] = version, {}
        document = self._documents[name][1]
        facts = document.get("data") if name == REPORT else document if name == STATUS else None
        if (
            isinstance(facts, dict)
            and facts.get("state") == "running"
            and is_abandoned(self.folder, self.seconds_idle)
            and self._version(name) == version  # Else it has just ended in good order.
        ):
            facts = facts | {"state": "interrupted"}
            document = rejudged(document | {"data": facts}) if name == REPORT else facts
            self._documents[name] = version, document
        return document

    def _version(self, name: str) -> _Version:
        try:
            facts = (self.folder / name).stat()
        except OSError:
            return None
        return facts.st_mtime_ns, facts.st_ino, facts.st_size
