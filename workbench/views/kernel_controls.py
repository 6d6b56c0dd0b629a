"""Editing a kernel in a view. A browser tab has one draft, which all of its views run."""

from typing import Any
from weakref import WeakKeyDictionary

import panel as pn
import panel_material_ui as pmui

from workbench.core.findings import Finding
from workbench.engine.handle import JobHandle
from workbench.engine.messages import Problem
from workbench.samplers.catalogue import example_source
from workbench.samplers.settings import KERNEL_OPTIONS
from workbench.views.form import SettingsForm
from workbench.views.kernel_editor import KernelEditor
from workbench.views.text import Text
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


class KernelControls:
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
        """Whatever starts a job starts it on the text that is on screen."""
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
        guessed = next((f.evidence for f in findings if f.code == "kernel.guess"), {})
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
