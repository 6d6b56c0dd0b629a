"""Follows a run folder while it grows, whichever process or machine writes it."""

import time
from collections import deque
from pathlib import Path
from typing import Any

from workbench.errors import InputError
from workbench.runs.folder import EPISODE, FINDINGS, METRICS, STATUS, read_document, read_manifest
from workbench.runs.lines import LineReader
from workbench.runs.series import ThinnedSeries

MAX_SERIES = 200
MAX_FINDINGS = 50


class RunFollower:
    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, folder.name
        self.manifest = read_manifest(folder)
        self.series: dict[str, ThinnedSeries] = {}
        self.findings: deque[dict[str, Any]] = deque(maxlen=MAX_FINDINGS)
        self._metrics = LineReader(folder / METRICS)
        self._findings = LineReader(folder / FINDINGS)
        self._stepless = 0
        self._documents: dict[str, tuple[int, dict[str, Any]]] = {}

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
        return time.time() - max(self._modified(METRICS), self._modified(STATUS)) / 1e9

    def poll(self) -> bool:
        """Reads a bounded amount, and says whether any curve changed."""
        self.findings.extend(self._findings.read())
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

    def _modified(self, name: str) -> int:
        try:
            return (self.folder / name).stat().st_mtime_ns
        except OSError:
            return 0

    def document(self, name: str) -> dict[str, Any]:
        """Empty while the file is missing or unreadable. The same object until it changes."""
        modified = self._modified(name)
        if name not in self._documents or self._documents[name][0] != modified:
            try:
                self._documents[name] = modified, read_document(self.folder / name)
            except InputError:
                self._documents[name] = modified, {}
        return self._documents[name][1]
