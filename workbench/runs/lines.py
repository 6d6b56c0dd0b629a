"""Append-only files of JSON lines: each line is written in one piece."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workbench.core.files import strict_json

MAX_LINE_BYTES = 1_000_000


class LineWriter:
    """Appends records without a buffer, so that a killed process loses at most one line."""

    def __init__(self, path: Path, shared: bool = False) -> None:
        """A file that is `shared` has other writers, so its last line may be in the making."""
        self._file = path.open("a+b", buffering=0)
        start = self._file.seek(max(0, self._file.seek(0, os.SEEK_END) - MAX_LINE_BYTES))
        *lines, torn = self._file.readall().split(b"\n")
        if torn and not shared:
            self._file.truncate(start + sum(len(line) + 1 for line in lines))
        self.last = next(filter(None, map(_parse, reversed(lines))), None)
        """The last record that an earlier writer left."""

    def append(self, *records: dict[str, Any]) -> None:
        lines = memoryview(as_lines(records))
        written = 0
        try:
            while written < len(lines):
                written += self._file.write(lines[written:])
        except OSError:  # Once the disk has room again, the next line must not join half of this.
            self._file.truncate(self._file.seek(0, os.SEEK_END) - written)
            raise

    def close(self) -> None:
        self._file.close()


class LineReader:
    """Reads the records of a file that may still grow, and counts its damaged lines."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self._path, self._offset = path, offset
        self.damaged = 0

    def read(self) -> list[dict[str, Any]]:
        """Reads the next complete records, a bounded amount at a time."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                chunk = file.read(MAX_LINE_BYTES)
        except OSError:
            return []
        end = chunk.rfind(b"\n") + 1
        if end == 0 and len(chunk) == MAX_LINE_BYTES:
            end = len(chunk)
        self._offset += end
        records = [_parse(line) for line in chunk[:end].split(b"\n") if line.strip()]
        self.damaged += records.count(None)
        return [record for record in records if record is not None]


def last_records(path: Path, most_bytes: int = 16_000) -> Iterator[dict[str, Any]]:
    """Reads the records at the end of a file, the last one first."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - most_bytes))
            lines = file.read(most_bytes).split(b"\n")
    except OSError:
        lines = []
    return filter(None, map(_parse, reversed(lines[:-1])))


def as_lines(records: Iterable[dict[str, Any]]) -> bytes:
    return "".join(strict_json(record) + "\n" for record in records).encode()


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
