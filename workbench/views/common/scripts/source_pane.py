"""The source that a run ran, with its blamed lines marked."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import panel as pn
import param
from panel.custom import JSComponent

from workbench.core.findings import Finding, by_severity
from workbench.reporting.words import printable
from workbench.runs.folder import is_written_here
from workbench.runs.sources import SETTINGS_SUFFIXES, Edits, Source, copy_of
from workbench.views.common.assets import ASSETS
from workbench.views.common.scripts.run import ScriptRun

_QUOTED = "The findings quote their own lines."


class Label(NamedTuple):
    """Words to show under a line that no finding need blame."""

    file: str
    line: int
    text: str


class SourceBox(JSComponent):
    """Draws one file, and sends a message for each file or line that is asked for."""

    text = param.String("")
    shown = param.Dict({})

    _esm = (ASSETS / "source.js").read_text(encoding="utf-8")


class SourcePane:
    """For a trusted visitor. It starts at the first finding's line, or else at the script."""

    def __init__(self) -> None:
        self._box = SourceBox(sizing_mode="stretch_width", margin=(2, 8))  # type: ignore[no-untyped-call]
        self._box.on_msg(self._receive)
        self._run: ScriptRun | None = None
        self._labels: Sequence[Label] = ()
        self._from_disk: dict[str, Source | None] = {}
        self._findings: list[Finding] = []
        self._asked: tuple[str, int] | None = None
        self._clicks = 0
        self._edits = Edits()
        self.edited: list[str] = []
        """The run's files that have changed since it read them."""

    def display(self, run: ScriptRun, findings: list[Finding], labels: Sequence[Label]) -> None:
        if run is not self._run:
            self._run, self._asked, self._from_disk = run, None, {}
        self._labels = labels
        self._findings = [found for found in by_severity(findings) if found.where.file]
        self.edited = self._edits.among(run.sources) if is_written_here(run.folder) else []
        self._draw(run)

    def _receive(self, event: Any) -> None:
        with suppress(KeyError, TypeError, ValueError):
            if self._run:
                self._asked = self._whole(str(event.data["file"])), int(event.data["line"])
                self._clicks += 1
                self._draw(self._run)

    def _whole(self, file: str | None) -> str:
        origin = self._run.origin if self._run else None
        return os.path.normpath(Path(origin.folder if origin else "", file or ""))

    def _draw(self, run: ScriptRun) -> None:
        blamed: dict[str, list[Finding]] = {}
        for found in self._findings:
            blamed.setdefault(self._whole(found.where.file), []).append(found)
        code = [path for path in run.sources if not path.endswith(SETTINGS_SUFFIXES)]
        files = list(dict.fromkeys([*code[:1], *blamed, *code])) or [run.script]
        file, line = self._asked or (next(iter(blamed), files[0]), 0)
        file = next((path for path in files if printable(path) == file), files[0])
        here = blamed.get(file, [])
        text, remark = self._text_of(run, file, here)
        labels = [[each.line, "note", each.text] for each in self._labels if each.file == file]
        marks = [
            [found.where.line or 0, found.severity, f"{found.severity.capitalize()}: {found.code}"]
            for found in here
        ]
        line = line or next((found.where.line or 0 for found in here), 0)
        home = Path(run.script).parent
        names = [str(Path(p).relative_to(home)) if home in Path(p).parents else p for p in files]
        counts = [f" ({len(blamed[path])} marked)" if path in blamed else "" for path in files]
        shown = {
            "files": [
                [printable(path), printable(name + count)]
                for path, name, count in zip(files, names, counts, strict=True)
            ],
            "file": printable(file),
            "remark": printable(remark),
            "marks": marks + labels,
            "line": line,
            "turn": printable(f"{run.folder} {file} {line} {self._clicks}"),
            "is_asked": bool(self._asked),
        }
        self._box.param.update(text=text, shown=shown)

    def _text_of(self, run: ScriptRun, file: str, blamed: list[Finding]) -> tuple[str, str]:
        """Gives the text that ran, or none, and a remark on it."""
        if file not in run.sources and file not in self._from_disk:
            self._from_disk[file] = _unchanged(run, Path(file), blamed)
        if (source := run.sources.get(file) or self._from_disk[file]) is None:
            return "", f"The run kept no copy of this file, and it cannot be read here. {_QUOTED}"
        if not source.digest:
            return "", f"This file has changed since the run began, so it is not shown. {_QUOTED}"
        if source.text is None:
            return "", f"The run kept no copy of this file, as with any very large one. {_QUOTED}"
        if file in self.edited:
            return source.text, "This is the text that ran. The file has changed since."
        return (
            source.text,
            "" if file in run.sources else "As it was on disk; the run kept no copy.",
        )

    def __panel__(self) -> pn.viewable.Viewable:
        return self._box


def _unchanged(run: ScriptRun, file: Path, blamed: list[Finding]) -> Source | None:
    """Reads a file of which the run has no copy. It must be older, and have the quoted lines."""
    started = -math.inf
    with suppress(KeyError, TypeError, ValueError):
        started = datetime.fromisoformat(run.follower.manifest["started"]).timestamp() + 1
    source = copy_of(file, started) if file.is_absolute() else None
    if source and source.text is not None:
        lines = dict(enumerate(source.text.split("\n"), 1))
        for found in blamed:
            if str(found.evidence.get("source", "")) not in lines.get(found.where.line or 0, ""):
                return Source("", None)
    return source
