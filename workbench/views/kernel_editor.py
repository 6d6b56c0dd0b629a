"""The editor for a CUDA kernel, with errors marked on their lines."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import panel as pn
import param
from panel.custom import JSComponent

from workbench.core.findings import Finding
from workbench.engine.messages import Problem
from workbench.samplers.catalogue import EDITOR_FILE
from workbench.views.assets import ASSETS
from workbench.views.text import Text

_PANEL_FILES = Path(pn.__file__).parent / "dist"


class CodeBox(JSComponent):
    """Not Panel's CodeEditor, whose half megabyte every visitor would load with the first tab."""

    text = param.String("")
    marks = param.List([], item_type=dict)
    ace_url = param.String("")

    _esm = (ASSETS / "editor.js").read_text(encoding="utf-8")

    def __init__(
        self, text: str, submit: Callable[[str], None], edited: Callable[[str | None], None]
    ) -> None:
        ace = next(_PANEL_FILES.glob("bundled/aceplot/*/*/ace.js")).relative_to(_PANEL_FILES)
        url = f"{pn.state.rel_path or '.'}/static/extensions/panel/{ace.as_posix()}"
        super().__init__(text=text, ace_url=url, sizing_mode="stretch_width", margin=(4, 8))  # type: ignore[no-untyped-call]
        self._submit, self._edited = submit, edited

    def _handle_msg(self, data: Any) -> None:
        if isinstance(data, dict):
            typed = data.get("typed")
            self._edited(None if typed is None else str(typed))
        else:
            self._submit(str(data))


class KernelEditor:
    """Calls `submit` to compile, and `edited` with text that is not compiled yet, or None."""

    def __init__(
        self, text: str, submit: Callable[[str], None], edited: Callable[[str | None], None]
    ) -> None:
        self.box, self._errors = CodeBox(text, submit, edited), Text("code")

    def display(self, refusal: Problem | None, findings: Iterable[Finding]) -> None:
        if refusal:
            found = re.findall(
                rf"(?m)^{re.escape(EDITOR_FILE)}:(\d+): error: (.*)", refusal.message
            )
            marks = [_mark(int(line), "error", text) for line, text in found]
        else:
            marks = [
                _mark(finding.where.line or 1, finding.severity, finding.message)
                for finding in findings
                if finding.where.file == EDITOR_FILE and finding.severity != "note"
            ]
        self.box.marks = list({mark["row"]: mark for mark in reversed(marks)}.values())[::-1]
        self._errors.show(refusal.message if refusal else "")

    def __panel__(self) -> pn.viewable.Viewable:
        return pn.Column(self.box, self._errors, sizing_mode="stretch_width")


def _mark(line: int, severity: str, text: str) -> dict[str, Any]:
    return {"row": line - 1, "type": severity, "text": text}
