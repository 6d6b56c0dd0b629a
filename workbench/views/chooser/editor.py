"""The editor of a kernel, with its errors marked on their lines."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import panel as pn
import param
from panel.custom import JSComponent

from workbench.core.findings import Finding
from workbench.samplers.catalogue import CUDA, LANGUAGES, NUMBA
from workbench.samplers.checks import NOT_EMULATED
from workbench.views.chooser.draft import Draft
from workbench.views.chooser.save_as import SaveAs
from workbench.views.common.assets import ASSETS
from workbench.views.common.browser_store import browser_store
from workbench.views.common.text import Text
from workbench.views.private_api import ace_url

_NOT_KEPT = "This browser's storage is full or blocked, so a reload may lose the text. Download it."
_ACE_MODES = {CUDA: "c_cpp", NUMBA: "python"}


class CodeBox(JSComponent):
    """An Ace editor and its buttons. The browser loads Ace only once it is shown.

    Each of its messages has the `text` on screen, the `revision` that it was typed over, and the
    `action` that was asked for, if any. A new `revision` replaces the text on screen by `text`.
    """

    text = param.String("")
    revision = param.Integer(0)
    has_earlier = param.Boolean(False)
    marks = param.List([], item_type=dict)
    ace_url = param.String("")
    ace_mode = param.String("")
    label = param.String("")
    store_key = param.String("")
    file_name = param.String("")

    _esm = (ASSETS / "editor.js").read_text(encoding="utf-8")


class KernelEditor:
    """One view's editor of one of the page's drafts. Only a trusted visitor may be given one."""

    def __init__(self, draft: Draft, compile_and_run: Callable[[], None]) -> None:
        self._draft, self._compile_and_run = draft, compile_and_run
        language = LANGUAGES[draft.language]
        self._file = language.editor_file
        self._box = CodeBox(  # type: ignore[no-untyped-call]
            ace_url=ace_url(),
            ace_mode=_ACE_MODES[draft.language],
            label=f"{language.label.split()[0]} source",
            store_key=draft.text_key,
            file_name=self._file,
            sizing_mode="stretch_width",
            margin=(4, 8),
        )
        self._typed: str | None = None
        """The text that the browser is known to show."""
        self._box.on_msg(self._receive)
        self._save_as = SaveAs(lambda: draft.text, f"kernel{language.suffix}")
        self._errors, self._warning = Text("code"), Text("hint")
        parts = self._box, self._save_as, self._warning, self._errors
        self._layout = pn.Column(*parts, sizing_mode="stretch_width")

    def display(self, refusal: str, stop: str, findings: Iterable[Finding]) -> None:
        """Shows the draft, and marks the compiler's errors, why its job stopped, or findings."""
        place = rf"(?:^|: ){re.escape(self._file)}(?::|, line )(\d+): (?:error: )?"
        if found := re.findall(rf"(?m){place}(.*)", refusal or stop):
            marks = [_mark(int(line), "error", text) for line, text in found]
        else:
            marks = [
                _mark(finding.where.line or 1, finding.severity, finding.message)
                for finding in findings
                if finding.where.file == self._file
                and (finding.severity != "note" or finding.code == NOT_EMULATED.code)
            ]
        draft, box = self._draft, self._box
        if draft.text != self._typed:  # The example, a link or another view has changed it.
            self._typed = draft.text
            box.param.update(text=draft.text, revision=box.revision + 1)
        box.text = draft.text  # For when the browser draws the editor anew.
        box.has_earlier = draft.earlier not in ("", draft.text)
        box.marks = list({mark["row"]: mark for mark in reversed(marks)}.values())[::-1]
        self._save_as.refresh()
        self._warning.show("" if browser_store().works else _NOT_KEPT)
        self._errors.show(refusal)

    def _receive(self, event: Any) -> None:
        if not isinstance(message := event.data, dict):
            return
        # The draft has been replaced since this was sent, as by a double click's first half.
        if message.get("revision") != self._box.revision or self._typed != self._draft.text:
            return
        self._typed = str(message.get("text"))
        self._draft.type(self._typed)
        match message.get("action"):
            case "compile":
                self._compile_and_run()
            case "save":
                self._save_as.open()
            case "example":
                self._draft.replace(self._draft.example)
            case "earlier":
                self._draft.replace(self._draft.earlier)

    def __panel__(self) -> pn.viewable.Viewable:
        return self._layout


def _mark(line: int, severity: str, text: str) -> dict[str, Any]:
    return {"row": line - 1, "type": "info" if severity == "note" else severity, "text": text}
