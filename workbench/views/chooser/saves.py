"""Noticing that the user has saved their code."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

from workbench.engine.input_files import Stamp, stamp_of

QUIET_SECONDS = 0.4
"""An editor may empty, rename or remove a file before it writes it, and may save several."""
_SOURCES = (".py", ".cu", ".cuh", ".h", ".hh", ".hpp", ".hxx", ".inc", ".inl", ".c", ".cc", ".cpp")
"""Data and built libraries are left out: code that rewrites its own would run without end."""


class Saves:
    """Follows one file, and each source file that a job of it has ever found changed.

    A job that dies or hangs while it loads names no files, so its own list is not enough.
    """

    def __init__(self, file: Path | None = None) -> None:
        self.file = file
        self._stamps = _stamps_of([str(file)] if file else [])
        self._latest: dict[str, Stamp] | None = None
        self._latest_at = 0.0

    def is_complete(self, changed: Iterable[str]) -> bool:
        """Whether a save has just ended. `changed` are the files that have outdated a job."""
        sources = [path for path in changed if path.lower().endswith(_SOURCES)]
        stamps = _stamps_of([*self._stamps, *sources])
        if stamps == self._stamps and not sources:
            return False
        if stamps != self._latest:
            self._latest, self._latest_at = stamps, time.monotonic()
        if time.monotonic() - self._latest_at < QUIET_SECONDS:
            return False
        self._stamps, self._latest = stamps, None
        return True


def _stamps_of(paths: Iterable[str]) -> dict[str, Stamp]:
    return {path: stamp_of(path) if os.path.isfile(path) else None for path in paths}  # noqa: PTH113
