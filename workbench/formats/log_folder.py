"""Every log in a folder and below it, as one set of series. It can be read again as it grows."""

import os
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import InputError
from workbench.findings import Finding
from workbench.formats.blame import blaming
from workbench.formats.contents import Contents, Series, Source
from workbench.formats.limits import MAX_NAMES, MAX_NESTING, require_at_most
from workbench.formats.log_places import is_named_like_a_log
from workbench.formats.readers.registry import read_file

_EVENTS = "TensorBoard events"


def files_under(root: Path) -> list[Path]:
    found: list[Path] = []
    for folder, folders, names in os.walk(root):
        depth = len(Path(folder).relative_to(root).parts)
        require_at_most(depth, MAX_NESTING, "it is nested at least {} folders deep")
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
        require_at_most(len(found), MAX_NAMES, "it holds at least {} files")
    return [path for path in found if path.is_file()]


class LogFolder:
    """`root` may also be one file."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._memory: dict[Path, Any] = {}
        self._stamps: dict[Path, tuple[int, int]] = {}
        self._logs: dict[Path, Contents] = {}

    @property
    def modified(self) -> float:
        return max((self._stamps[path][1] / 1e9 for path in self._logs), default=0)

    def catch_up(self) -> bool:
        """Reads the files that changed, and says whether any log did."""
        paths = files_under(self._root) if self._root.is_dir() else [self._root]
        changed = False
        for path in paths:
            try:
                status = path.stat()
            except OSError:
                continue
            if self._stamps.get(path) != (stamp := (status.st_size, status.st_mtime_ns)):
                self._stamps[path] = stamp
                if log := self._read(path):
                    self._logs[path], changed = log, True
        return changed

    def contents(self) -> Contents | None:
        logs = dict(sorted(self._logs.items()))
        notes = [note for log in logs.values() for note in log.notes]
        readable = {path: log for path, log in logs.items() if log.series is not None}
        if not readable:
            if damaged := next((note for note in notes if note.severity == "warning"), None):
                raise InputError(damaged.message)
            return None
        readable = {p: log for p, log in readable.items() if not _is_settings(p, log)} or readable
        files = {self._name(path): log.format for path, log in readable.items()}
        series = self._merged(readable)
        return Contents("folder of logs", {}, {}, series, True, notes, {"files": files})

    def _name(self, path: Path) -> str:
        return path.name if path == self._root else path.relative_to(self._root).as_posix()

    def _read(self, path: Path) -> Contents | None:
        name = self._name(path)
        # Most files are not logs, and deserve no word if they cannot be read as one.
        expected = path == self._root or is_named_like_a_log(path.name)
        try:
            with blaming(name), ExitStack() as resources:
                source = Source(path, resources, self._memory)
                if not source.size:  # Its writer has not flushed yet.
                    return Contents("empty", series={}) if expected and path != self._root else None
                log = read_file(source, "logs")
        except InputError as error:
            if not expected:
                return None
            note = Finding("file.skipped", "warning", str(error))
            return replace(self._logs.get(path, Contents("damaged")), notes=[note])
        if log is None or log.series is None:
            return None
        if not (expected or log.format == "NumPy archive" or (log.is_log and log.series)):
            return None
        notes = [replace(note, message=f"{name}: {note.message}") for note in log.notes]
        return replace(log, arrays={}, notes=notes)

    def _merged(self, logs: dict[Path, Contents]) -> dict[str, Series]:
        """A name that several folders or files use gets theirs in front."""
        parts: dict[tuple[Path, str], list[Series]] = defaultdict(list)
        for path, log in logs.items():
            for name, series in (log.series or {}).items():
                # A resumed run starts another event file beside the first.
                parts[path.parent if log.format == _EVENTS else path, name].append(series)
        owners: dict[tuple[Path, str], dict[Path, Series]] = defaultdict(dict)
        by_format: dict[tuple[Path, str], dict[str, list[Series]]] = defaultdict(dict)
        for (owner, name), pieces in parts.items():
            steps, values = zip(*((piece.steps, piece.values) for piece in pieces), strict=True)
            series = Series(np.concatenate(steps), np.concatenate(values), name)
            folder, kind = (owner.parent, logs[owner].format) if owner in logs else (owner, _EVENTS)
            formats = by_format[folder, name]
            others = (other for its, each in formats.items() if its != kind for other in each)
            if not any(_same(series, other) for other in others):
                owners[folder, name][owner] = series
                formats.setdefault(kind, []).append(series)
        uses = Counter(name for (_, name), beside in owners.items() for _ in beside)
        merged = {}
        for (folder, name), beside in owners.items():
            for owner, series in beside.items():
                place = owner if len(beside) > 1 else folder
                bare = uses[name] == 1 or place == self._root
                merged[name if bare else f"{self._name(place)}/{name}"] = series
        return merged


def _is_settings(path: Path, log: Contents) -> bool:
    """Settings or a status look like one row of a log if a key is named as a count of steps."""
    return (
        log.format.startswith("JSON")
        and not is_named_like_a_log(path.name)
        and all(
            len(s.values) == 1 and not np.isnan(s.values[0]) for s in (log.series or {}).values()
        )
    )


def _same(first: Series, second: Series) -> bool:
    """Loggers write one series in several formats, and flush them at different times."""
    shared = min(len(first.values), len(second.values))
    return np.allclose(first.values[:shared], second.values[:shared], 1e-5, 0, equal_nan=True)
