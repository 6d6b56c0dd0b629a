"""Copies of the user's files as a run read them, and which of them have changed since."""

import hashlib
import stat
import time
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path
from typing import Any, NamedTuple

from workbench.core.credentials import mask, remember_source
from workbench.core.files import replace_file, strict_json
from workbench.runs.folder import SOURCES

MAX_FILES, MAX_FILE_BYTES, MAX_TOTAL_CHARACTERS = 200, 500_000, 2_000_000
SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")


class Source(NamedTuple):
    """One file of a run."""

    digest: str
    """Of what the run read. It is empty if the file changed before it could be copied."""
    text: str | None
    """With its credentials masked. None if it is too large, is not code, or has no digest."""


def copy_of(file: Path, started: float) -> Source | None:
    """Copies a file that a run has read since `started`, or gives None if it cannot be read."""
    try:
        content, modified = _read(file), file.stat().st_mtime
    except (OSError, ValueError):
        return None
    if started < modified <= time.time():
        return Source("", None)
    if len(content) > MAX_FILE_BYTES or file.suffix in SETTINGS_SUFFIXES:
        return Source(_digest(content), None)
    try:
        text = decode_source(content)
    except (SyntaxError, ValueError, LookupError):  # A wrong encoding may be the very fault.
        text = content.decode(errors="replace")
    remember_source(text)
    hidden = mask(text)
    if hidden.count("\n") != text.count("\n"):  # A credential of several lines would move the rest.
        return Source(_digest(content), None)
    return Source(_digest(content), hidden)


def write_sources(run: Path, sources: dict[str, Source]) -> None:
    stored = {path: source._asdict() for path, source in sources.items()}
    with suppress(OSError):  # The run is of use without them.
        replace_file(run / SOURCES, strict_json(stored).encode(), durable=False)


def sources_in(stored: dict[str, Any]) -> dict[str, Source]:
    """Gives the copies in a run's document by their files' paths, its script first."""
    with suppress(KeyError, TypeError):
        return {
            path: Source(str(kept["digest"]), None if kept["text"] is None else str(kept["text"]))
            for path, kept in stored.items()
        }
    return {}


class Edits:
    """Tells which files differ from a run's copies. It reads one only when its stamp is new."""

    def __init__(self) -> None:
        self._digests: dict[str, tuple[object, str]] = {}

    def among(self, sources: dict[str, Source]) -> list[str]:
        return [path for path, kept in sources.items() if self._differs(path, kept)]

    def _differs(self, path: str, kept: Source) -> bool:
        try:
            facts = Path(path).stat()
            stamp = facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns
            if self._digests.get(path, (None,))[0] != stamp:
                self._digests[path] = stamp, _digest(_read(Path(path)))
        except (OSError, ValueError):
            return bool(kept.digest)  # Otherwise the run itself may have made it, and removed it.
        return self._digests[path][1] != kept.digest


def _read(file: Path) -> bytes:
    """Reads up to ten times what is copied, so that an edit of a larger file shows too."""
    if not stat.S_ISREG(file.stat().st_mode):
        raise ValueError("Reading a pipe would wait, or take the script's input.")
    with file.open("rb") as opened:
        return opened.read(10 * MAX_FILE_BYTES)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
