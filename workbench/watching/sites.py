"""Where something happened: the user's line, and the library line beneath it."""

import linecache
import sys
import textwrap
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from workbench.core.credentials import mask, remember_source
from workbench.core.findings import Where
from workbench.core.frames import FRAME_KINDS, RELAYS, FrameKind, inside_packages
from workbench.watching.cells import cell_of

_USER, _LIBRARY, _TORCH = FrameKind.USER, FrameKind.LIBRARY, FrameKind.TORCH
# The user's `forward` may call helpers, so their module can be a few frames further up.
_FRAMES_TO_MODULE = 6


class Line(NamedTuple):
    file: str
    line: int


on_new_function: Callable[[FrameType], None] | None = None
"""Told of frames at places that have not been seen before."""
stands_for: dict[int, CodeType] = {}
"""While compiled code is repeated, frames stand in for the user's. This maps their codes' ids."""
_MAX_LINES = 50_000
_lines: dict[tuple[int, int], Line] = {}
_codes: list[CodeType] = []  # kept alive, so that their ids stay theirs


class Site(NamedTuple):
    """The user's line that ran something, the library's line beneath it, and the torch module."""

    own: Line | None = None
    library: Line | None = None
    through: CodeType | None = None
    """The outermost of torch's own functions between the caller and the operation."""
    module: Any = None

    @property
    def key(self) -> tuple[Line | None, Line | None]:
        return self.own, self.library

    def where(self, step: int | None = None, index: tuple[int, ...] | None = None) -> Where:
        place = self.own or self.library
        if place is None:
            return Where(step=step, index=index)
        return Where(place.file, place.line, step, index)

    @property
    def label(self) -> str:
        """The line that ran it, briefly."""
        place = self.library or self.own
        return _label(place) if place else "an unknown line"

    def describe(self) -> dict[str, Any]:
        where = self.where()
        source = _quote(where.file, where.line or 0, where.line or 0).strip()[:300]
        described = {"file": where.file, "line": where.line, "source": source}
        if cell := cell_of(where.file):
            described["cell"] = cell
        if self.own and self.library:
            path = Path(self.library.file)
            described["library"] = f"{inside_packages(path) or path.name}:{self.library.line}"
        return described


@lru_cache(maxsize=1024)
def _label(place: Line) -> str:
    return f"{cell_of(place.file) or Path(place.file).name}:{place.line}"


def forget_labels() -> None:
    """A notebook's cell that is run again keeps its file's name, but gets a new number."""
    _label.cache_clear()


def is_repeated(site: Site) -> bool:
    """Whether torch's function there did not really run, since it is part of compiled code."""
    return id(site.through) in stands_for


def context_of(where: Where) -> dict[str, Any]:
    """The lines around it, kept with the finding: the file may change, or be on another machine."""
    if not where.line or not linecache.getline(where.file or "", where.line):
        return {}
    first = max(1, where.line - 2)
    shown = textwrap.dedent(_quote(where.file, first, where.line + 1)).splitlines()
    return {"context": {"first": first, "lines": [line[:300] for line in shown]}}


def _quote(file: str | None, first: int, last: int) -> str:
    """Lines of a source file, without their credentials."""
    remember_credentials_in(file or "")
    return mask("".join(linecache.getlines(file or "")[max(first, 1) - 1 : last]))


def remember_credentials_in(file: str) -> None:
    """The user's whole file is read: a key may be named on one line and turn up on another."""
    if FRAME_KINDS[file] is _USER:
        remember_source("".join(linecache.getlines(file)))


def here(module_call: CodeType | None = None) -> Site:
    return site_of(sys._getframe(1), module_call)


def site_of(frame: FrameType | None, module_call: CodeType | None = None) -> Site:
    """Frames that run `module_call` name the torch module."""
    own = library = through = module = None
    beyond = _FRAMES_TO_MODULE
    while frame is not None:
        code = frame.f_code
        if module is None and code is module_call:
            module = frame.f_locals["self"]
        if own is None:
            kind = FRAME_KINDS[code.co_filename]
            if kind is _USER:
                own = _lines.get((id(code), frame.f_lasti)) or _line_of(frame)
            elif library is None:
                if kind is _TORCH:
                    through = None if code.co_name in RELAYS else code
                elif kind is _LIBRARY:
                    library = _lines.get((id(code), frame.f_lasti)) or _line_of(frame)
        if own is not None:
            beyond -= 1
            if module is not None or module_call is None or beyond < 0:
                break
        frame = frame.f_back
    return tuple.__new__(Site, (own, library, through, module))  # quicker than Site(...)


def _line_of(frame: FrameType) -> Line:
    """Remembered, because `f_lineno` scans the function's whole table of lines."""
    if len(_lines) > _MAX_LINES:
        _lines.clear()
        _codes.clear()
    _codes.append(frame.f_code)
    if on_new_function:
        on_new_function(frame)
    line = _lines[id(frame.f_code), frame.f_lasti] = Line(frame.f_code.co_filename, frame.f_lineno)
    return line


def site_at(file: str, line: int) -> Site:
    place = Line(file, line)
    return Site(own=place) if FRAME_KINDS[file] is _USER else Site(library=place)


def calling_frames() -> list[FrameType]:
    """Outside torch and the watcher, from the innermost up to the user's first."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        kind = FRAME_KINDS[frame.f_code.co_filename]
        if kind in (_USER, _LIBRARY):
            frames.append(frame)
        if kind is _USER:
            break
        frame = frame.f_back
    return frames
