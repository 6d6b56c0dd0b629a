"""Every log in a folder and below it, as one set of series. It can be read again as it grows."""

import os
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.common_checks import SKIPPED
from workbench.core.errors import InputError
from workbench.formats.blame import blaming
from workbench.formats.contents import Contents, ForeignError, Series, Source
from workbench.formats.datasets.minari import holds_tables
from workbench.formats.limits import MAX_NAMES, MAX_NESTING, require_at_most
from workbench.formats.log_places import is_named_like_a_log
from workbench.formats.readers.console import CONSOLE_LOG
from workbench.formats.readers.registry import read_file
from workbench.formats.tables.headings import has_loss

_EVENTS = "TensorBoard events"
_PRINTED_TOLERANCE = 6e-3  # Stable-Baselines3 prints three digits.


def files_under(root: Path, unread: dict[str, str] | None = None) -> list[Path]:
    """Returns the regular files. What is passed over goes into `unread`, with the reason."""
    found: list[Path] = []
    unread = {} if unread is None else unread

    def kept(path: Path, why: str = "") -> bool:
        if path.name.startswith("."):
            why = "hidden"
        elif path.is_symlink() and path.is_dir():
            why = "a link to a folder"
        elif not (path.is_dir() or path.is_file()):
            why = "no regular file"
        elif not why and path.is_dir() and holds_tables(path):
            why = "a Minari dataset, which is checked when its own folder is named"
        if why:
            unread[path.relative_to(root).as_posix()] = why
        return not why

    def refused(error: OSError) -> None:
        kept(Path(error.filename), error.strerror or "unreadable")

    for folder, folders, names in os.walk(root, onerror=refused):
        depth = len(Path(folder).relative_to(root).parts)
        require_at_most(depth, MAX_NESTING, "it is nested at least {} folders deep")
        folders[:] = [name for name in sorted(folders) if kept(Path(folder, name))]
        found += [path for name in sorted(names) if kept(path := Path(folder, name))]
        require_at_most(len(found), MAX_NAMES, "it holds at least {} files")
    return found


class LogFolder:
    """The logs in a folder or in one file, each read again only when it has changed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._memory: dict[Path, Any] = {}
        self._stamps: dict[Path, tuple[int, int]] = {}
        self.files: dict[Path, Contents] = {}
        """What each log holds. Of its arrays, only those parsed from text are kept."""

    @property
    def modified(self) -> float:
        return max((self._stamps[path][1] / 1e9 for path in self.files), default=0)

    def catch_up(self) -> bool:
        """Reads the files that changed, and says whether any log changed, came or went."""
        paths = files_under(self._root) if self._root.is_dir() else [self._root]
        before, stamps, logs = self.files, {}, {}
        for path in paths:
            try:
                status = path.stat()
            except OSError:
                continue
            stamps[path] = status.st_size, status.st_mtime_ns
            if (
                log := before.get(path)
                if self._stamps.get(path) == stamps[path]
                else self._read(path)
            ):
                logs[path] = log
        self._stamps, self.files = stamps, logs
        return logs.keys() != before.keys() or any(logs[p] is not before[p] for p in logs)

    def contents(self) -> Contents | None:
        logs = dict(sorted(self.files.items()))
        notes = [note for log in logs.values() for note in log.notes]
        readable = {path: log for path, log in logs.items() if log.series is not None}
        if not readable:
            if damaged := next((note for note in notes if note.severity == "warning"), None):
                raise InputError(damaged.message)
            return None
        readable = {p: log for p, log in readable.items() if not _is_settings(p, log)} or readable
        files = {self._name(path): log.format for path, log in readable.items()}
        printed = {path: log for path, log in readable.items() if log.format == CONSOLE_LOG}
        series = self._merged({p: log for p, log in readable.items() if p not in printed})
        series |= self._only_printed(printed, series)
        unread = {
            f"{self._name(path)}: {key}": why
            for path, log in readable.items()
            for key, why in log.unread.items()
        }
        contents = Contents("folder of logs", {}, {}, series, True, notes, {"files": files}, unread)
        contents.read_as = self._readings(readable)
        return contents

    def _readings(self, logs: dict[Path, Contents]) -> list[str]:
        """Says how the tables were read, once for all the files that were read alike."""
        alike: dict[str, list[str]] = defaultdict(list)
        for path, log in logs.items():
            alike[", ".join(log.read_as)].append(self._name(path))
        return [
            f"{how} ({names[0]}{f' and {len(names) - 1:,} more' * (len(names) > 1)})"
            for how, names in alike.items()
            if how
        ]

    def _name(self, path: Path) -> str:
        return path.name if path == self._root else path.relative_to(self._root).as_posix()

    def _read(self, path: Path) -> Contents | None:
        name = self._name(path)
        # Most files are not logs, and are not damaged if they cannot be read as one.
        expected = path == self._root or is_named_like_a_log(path.name)
        try:
            with blaming(name), ExitStack() as resources:
                source = Source(path, resources, self._memory)
                if not source.size:  # Its writer has not flushed yet.
                    return Contents("empty", series={}) if expected and path != self._root else None
                log = read_file(source, "logs")
        except InputError as error:
            if not expected or (isinstance(error.__cause__, ForeignError) and path != self._root):
                return None
            note = SKIPPED.warning(str(error), evidence={"file": name})
            return replace(self.files.get(path, Contents("damaged")), notes=[note])
        if log is None or log.series is None:
            return None
        named = log.series and (log.is_log or has_loss(list(log.series)))
        if not (expected or log.format == "NumPy archive" or named):
            return None
        notes = [replace(note, message=f"{name}: {note.message}") for note in log.notes]
        arrays = {key: array for key, array in log.arrays.items() if array.from_text}
        return replace(log, arrays=arrays, notes=notes)

    def _merged(self, logs: dict[Path, Contents]) -> dict[str, Series]:
        """A name that several folders or files use gets theirs in front."""
        parts: dict[tuple[Path, str], list[Series]] = defaultdict(list)
        for path, log in logs.items():
            for name, series in (log.series or {}).items():
                # A resumed run starts another event file beside the first.
                parts[path.parent if log.format == _EVENTS else path, name].append(series)
        owners: dict[tuple[Path, str], dict[Path, Series]] = defaultdict(dict)
        kinds = {path: log.format for path, log in logs.items()}
        for (owner, name), pieces in parts.items():
            steps, values = zip(*((piece.steps, piece.values) for piece in pieces), strict=True)
            own, cells = pieces[0].own_name or name, pieces[0].cells
            series = Series(np.concatenate(steps), np.concatenate(values), own, cells)
            beside = owners[owner.parent if owner in logs else owner, name]
            others = (other for other in beside if kinds.get(other) != kinds.get(owner))
            twin = next((other for other in others if _same(series, beside[other])), None)
            # Of two copies, the one that goes further may show what the other does not.
            if twin is None or _reach(series) > _reach(beside[twin]):
                beside[twin or owner] = series
        uses = Counter(name for (_, name), beside in owners.items() for _ in beside)
        merged = {}
        for (folder, name), beside in owners.items():
            for owner, series in beside.items():
                place = owner if len(beside) > 1 else folder
                bare = uses[name] == 1 or place == self._root
                merged[name if bare else f"{self._name(place)}/{name}"] = series
        return merged

    def _only_printed(
        self, logs: dict[Path, Contents], saved: dict[str, Series]
    ) -> dict[str, Series]:
        """Returns the series of console logs, but for those that another log holds in full."""
        by_name: dict[str | None, list[Series]] = defaultdict(list)
        for series in saved.values():
            by_name[series.own_name].append(series)
        new = []
        for path, log in logs.items():
            for name, series in (log.series or {}).items():
                copies = (each for each in by_name[name] if len(each.values) >= len(series.values))
                if not any(_same(series, copy, _PRINTED_TOLERANCE) for copy in copies):
                    by_name[name].append(series)
                    new.append((path, name, series))
        return {
            name if len(by_name[name]) == 1 else f"{self._name(path)}/{name}": series
            for path, name, series in new
        }


def _is_settings(path: Path, log: Contents) -> bool:
    """Whether a file of one row holds settings, among which may be a count of steps."""
    return (
        log.format.startswith("JSON")
        and not is_named_like_a_log(path.name)
        and all(
            len(s.cells[0].steps if s.cells else s.steps) == 1 and not np.isnan(s.values).any()
            for s in (log.series or {}).values()
        )
    )


def _reach(series: Series) -> tuple[int, int]:
    """Returns how many points it has, and how many rows its table has."""
    return len(series.values), len(series.cells[0].steps) if series.cells else 0


def _same(first: Series, second: Series, tolerance: float = 1e-5) -> bool:
    """Whether two are one series, which a logger wrote in two formats and flushed apart."""
    shared = min(len(first.values), len(second.values))
    same = np.allclose(first.values[:shared], second.values[:shared], tolerance, 0, equal_nan=True)
    return same and bool(shared or len(first.values) == len(second.values))
