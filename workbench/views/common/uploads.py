"""Uploaded files on the server's disk, and the titles that tell a tab's files apart."""

import itertools
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import panel as pn

from workbench.engine.quota import uploads_folder

_uploads: "weakref.WeakValueDictionary[str, Upload]" = weakref.WeakValueDictionary()
_titles: "weakref.WeakKeyDictionary[Any, dict[Path, str]]" = weakref.WeakKeyDictionary()


class Upload:
    """A new, empty file, which is deleted once neither a tab nor a run holds this object."""

    def __init__(self, name: str) -> None:
        self.name = name[-200:].replace("/", "_")
        folder = tempfile.mkdtemp(dir=uploads_folder())
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        safe = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-100:].strip(".") or "file"
        self.path = Path(folder, safe)
        self.path.touch()
        _uploads[str(self.path)] = self

    @property
    def size(self) -> int:
        return self.path.stat().st_size


def is_upload(path: Path) -> bool:
    return str(path) in _uploads


def uploads_among(paths: Iterable[str]) -> list[Upload]:
    return [upload for path in paths if (upload := _uploads.get(path))]


def give_again(name: str) -> str:
    """Says why a file that a link names is not there."""
    return f"{name[:200]} must be given again: an upload or a paste does not outlast a reload."


def title_of(path: Path, name: str) -> str:
    """Returns what this browser tab calls a file. No other of its files has the same title.

    If `name` is taken, a path gets as many of its folders as it needs, and an upload a number.
    """
    titles = _titles.setdefault(pn.state.curdoc, {}) if pn.state.curdoc else {}
    if path not in titles:
        depths = () if is_upload(path) else range(2, len(path.parts) + 1)
        longer = (Path(*path.parts[-depth:]).as_posix() for depth in depths)
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        taken = set(titles.values())
        titles[path] = next(t for t in itertools.chain([name], longer, numbered) if t not in taken)
    return titles[path]
