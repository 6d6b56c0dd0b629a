"""Editing a CUDA kernel in a view. A browser tab has one draft, which all of its views run."""

import re
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import panel as pn
import panel_material_ui as pmui
import param
from panel.custom import JSComponent

from workbench.core.findings import Finding
from workbench.engine.handle import JobHandle
from workbench.engine.messages import Problem
from workbench.samplers.catalogue import EDITOR_FILE, example_source
from workbench.samplers.checks import GUESS
from workbench.samplers.settings import KERNEL_OPTIONS
from workbench.views.common.assets import ASSETS
from workbench.views.common.form import SettingsForm
from workbench.views.common.text import Text
from workbench.views.private_api import ace_url
from workbench.views.visitors import may_run_code

_SHARED_FIELDS = ("source", "kernel", *KERNEL_OPTIONS)
_GUESSED = ("kernel", "args", "init", "init_args")
_EDITED = "The editor's text has changed. Press Compile and run."
_ROWS = [
    ("args",),
    ("init",),
    ("init_args",),
    ("block", "grid"),
    ("define", "shared"),
    ("include",),
]

_drafts: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()


class CodeBox(JSComponent):
    """An Ace editor with a button that compiles. The browser loads Ace only once it is shown."""

    text = param.String("")
    marks = param.List([], item_type=dict)
    ace_url = param.String("")

    _esm = (ASSETS / "editor.js").read_text(encoding="utf-8")

    def __init__(
        self, text: str, submit: Callable[[str], None], edited: Callable[[str | None], None]
    ) -> None:
        super().__init__(text=text, ace_url=ace_url(), sizing_mode="stretch_width", margin=(4, 8))  # type: ignore[no-untyped-call]
        self._submit, self._edited = submit, edited
        self.on_msg(self._receive)

    def _receive(self, event: Any) -> None:
        if isinstance(data := event.data, dict):
            typed = data.get("typed")
            self._edited(None if typed is None else str(typed))
        else:
            self._submit(str(data))


class KernelEditor:
    """The editor, with errors marked on their lines and listed below it.

    It calls `submit` to compile, and `edited` with text that is not compiled yet, or None.
    """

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


class KernelControls:
    """The switch, editor and options with which a view runs the browser tab's kernel."""

    def __init__(self, form: SettingsForm, job: JobHandle) -> None:
        self._form, self._job, self._trusted = form, job, may_run_code()
        self._draft = _drafts.setdefault(pn.state.curdoc, {}) if pn.state.curdoc else {}
        self._followed: dict[str, str] = {}
        self._editor: KernelEditor | None = None
        self._shown: tuple[bool, bool] = (False, False)
        self._guesses = Text("hint")
        self._typed: str | None = None
        """The editor's text, if it is not the text that was last compiled."""
        self.wants_an_audit = False
        self.switch = pmui.Switch(label="Edit a CUDA kernel", size="small", margin=(2, 4))
        self.switch.param.watch(self._switched, "value")
        self.options, self.editor = (pn.Column(sizing_mode="stretch_width") for _ in range(2))

    @property
    def refusal(self) -> Problem | None:
        if too_long := self._form.errors.get("source"):
            return Problem(too_long)
        problem = self._job.status.problem
        return problem if problem and problem.setting == "source" else None

    def take_typed_text(self) -> None:
        """Submits the editor's text, so that a job always starts on the text that is on screen."""
        if self._typed is not None:
            self._submit(self._typed or "\n")

    def refresh(self, findings: list[Finding]) -> None:
        self._share_the_draft()
        asked: Any = self._form.asked
        if self._trusted:  # A link may have set it, or another choice of sampler emptied it.
            self.switch.value = bool(self._form.shown("source"))
        self._show_options(editing=bool(asked.source), from_file=bool(asked.kernel_file))
        if self._editor and self.switch.value:
            self._editor.display(self.refusal, findings)
        guessed = next((f.evidence for f in findings if f.code == GUESS.code), {})
        lines = [f"{asked.fields()[n].label}: `{guessed[n]}`" for n in _GUESSED if guessed.get(n)]
        self._guesses.show("\n".join(["Guessed from the source:", *lines]) if lines else "")

    def _switched(self, event: Any) -> None:
        if not self._trusted:
            refusal = Text("hint", "Only a trusted visitor may compile code.")
            self.editor.objects = [refusal] if event.new else []
        elif event.new:
            self._editor = self._editor or KernelEditor(
                example_source(), self._compile, self._edited
            )
            self.editor.objects = [self._editor]
            self._run(self._form.shown("source") or self._editor.box.text)
        else:
            self.editor.objects = []
            if self._form.shown("source"):
                self._run("")
            self._edited(None)

    def _edited(self, typed: str | None) -> None:
        self._typed = typed if self.switch.value else None
        self._form.object_to("" if self._typed is None else _EDITED)

    def _compile(self, text: str) -> None:
        self.wants_an_audit = True
        self._run(text or "\n")  # An empty source would choose the built-in sampler.

    def _run(self, source: str) -> None:
        self._submit(source)
        self._job.run()

    def _submit(self, source: str) -> None:
        if source and self._editor:
            self._editor.box.text = source
        self._typed = None
        self._form.submit({"source": source})

    def _share_the_draft(self) -> None:
        if self._draft != self._followed:  # Another view has changed it.
            is_new_text = self._draft["source"] != self._form.shown("source")
            self._form.fill(self._draft)
            if self.switch.value and self._draft["source"]:
                if is_new_text:
                    self._submit(self._draft["source"])
                self._job.run()
            self.switch.value = bool(self._draft["source"])
        mine = {name: getattr(self._form.asked, name) for name in _SHARED_FIELDS}
        if mine["source"] or self._draft.get("source"):
            self._draft.update(mine)
        self._followed = dict(self._draft)

    def _show_options(self, editing: bool, from_file: bool) -> None:
        if self._shown != (editing, from_file):
            self._shown = editing, from_file
            rows = [("kernel",), *_ROWS] if editing else _ROWS if from_file else []
            fields = [
                pn.Row(*(self._form.widgets[name] for name in row), sizing_mode="stretch_width")
                for row in rows
            ]
            self.options.objects = [self._guesses, *fields] if fields else []
