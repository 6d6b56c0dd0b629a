"""The user's files that a job has read, so that its result is known to be out of date.

A worker records each file with its stamp, and the server compares the stamps with the disk.
"""

import itertools
import os
import stat
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

MAX_FILES = 2000
_CHECK_SECONDS = 0.25
_CHECK_SHARE = 0.02  # of the server's time, however many files there are

Stamp = int | None


def stamp_of(path: str) -> Stamp:
    """A number that changes when the file, or any file in the folder, does. None if it is gone."""
    try:
        facts = Path(path).stat()
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(facts.st_mode):
        stamps = map(stamp_of, itertools.islice(_files_in(path), MAX_FILES))
        return hash(tuple(filter(None, stamps)))
    # The change time also shows a copy that kept its size and modification time.
    return hash((facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns))


def _files_in(root: str) -> Iterator[str]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (f"{folder}/{name}" for name in sorted(names) if not name.startswith("."))


@dataclass(frozen=True)
class InputFiles:
    stamps: Mapping[str, Stamp] = field(default_factory=dict)
    ran_code: bool = False
    """Whether the worker has run the user's Python, which cannot be unloaded again."""

    def changed(self) -> tuple[str, ...]:
        return tuple(path for path, stamp in self.stamps.items() if stamp_of(path) != stamp)


class ChangedFiles:
    """The server's cached answer to which of a job's files have changed."""

    def __init__(self) -> None:
        self.files = InputFiles()
        self.paths: tuple[str, ...] = ()
        self._due = 0.0

    def follow(self, files: InputFiles) -> None:
        if files != self.files:
            self.files, self.paths, self._due = files, (), 0.0

    def check(self, at_once: bool = False) -> None:
        if at_once or time.monotonic() >= self._due:
            began = time.monotonic()
            self.paths = self.files.changed()
            self._due = began + max(_CHECK_SECONDS, (time.monotonic() - began) / _CHECK_SHARE)
