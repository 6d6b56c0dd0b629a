"""The chooser's controls, which keep one view's form in step with the page's choice."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.findings import Finding
from workbench.engine.messages import Problem
from workbench.samplers.catalogue import CUDA, GALLERY, LANGUAGES, OURS, SAMPLERS
from workbench.samplers.checks import GUESS
from workbench.samplers.settings import OPTIONS, TOKEN_OPTIONS, DrawSettings
from workbench.views.chooser.choice import BROKEN, BUILT_IN, EDITOR, FILE, MODES, choice_of_page
from workbench.views.chooser.editor import KernelEditor
from workbench.views.chooser.own_file import OwnFile, split_subject
from workbench.views.common.browser_store import browser_store
from workbench.views.common.form import CONTROL, FULL_WIDTH, SettingsForm, side_by_side
from workbench.views.common.text import Text
from workbench.views.visitors import may_run_code

_NO_SUBJECT = {"sampler": OURS, "own": "", "source": "", "language": CUDA}
_DEFAULTS = {name: DrawSettings.fields()[name].default for name in OPTIONS}
_PAIRS = (
    ("kind", "dtype"),
    ("logits", "mask"),
    ("temperature", "top_k"),
    ("top_p", "min_p"),
    ("low", "high"),
    ("theta", "dt"),
    ("block", "grid"),
)
_GUESSED = ("kernel", "args", "init", "init_args", "dtype")
_MENUS = {
    BUILT_IN: {label: name for name, label in SAMPLERS.items() if name not in GALLERY},
    BROKEN: {fault.label[0].upper() + fault.label[1:]: name for name, fault in GALLERY.items()},
}
_FOR_THE_TRUSTED = {
    FILE: "Only a trusted visitor may load a file. Choose Built-in or Broken.",
    EDITOR: "Only a trusted visitor may compile code. Choose Built-in or Broken.",
}
_EDITED = "The editor's text has changed. Press Compile and run."
MODE_BUTTONS = {
    "marginTop": "4px",
    "& .MuiToggleButton-root": {
        "textTransform": "none",
        "whiteSpace": "nowrap",
        "padding": "6px 2px",
        "&:not(.Mui-selected)": {"color": "text.primary"},
    },
}


class Chooser:
    """Chooses among a built-in sampler, a broken one, the user's file and the editor's kernel.

    It is the only writer of the form's sampler and its options. An option that does not apply is
    hidden and at its default. What a link writes into the form becomes the page's choice.
    """

    values = (FILE, EDITOR)
    """What `value` may be in a link. The other modes follow from its `sampler`."""

    def __init__(self, form: SettingsForm, compile_and_run: Callable[[], None]) -> None:
        self._form, self._compile_and_run = form, compile_and_run
        self._choice, self._trusted = choice_of_page(), may_run_code()
        self._is_writing = False
        self._written: dict[str, Any] = _NO_SUBJECT | _DEFAULTS
        self._seen = {name: form.shown(name) for name in self._written}
        """The form's values, as it showed them after they were last written or read."""
        self._written_mode = BUILT_IN
        self._options: tuple[str, ...] = ()
        self._described: tuple[object, ...] = ()
        self._watched: set[str] = set()
        self._laid_out: tuple[object, ...] = ()
        self._modes = pmui.RadioButtonGroup(
            label="Which sampler?",
            options=MODES,
            value=self.mode,
            size="small",
            sx=MODE_BUTTONS,
            **FULL_WIDTH,
        )
        self._modes.param.watch(lambda event: setattr(self, "value", event.new), "value")
        self._menus: dict[str, Any] = {}
        self._editors: dict[str, KernelEditor] = {}
        self._difference, self._guesses = Text("code"), Text("hint")
        self._subject, self._rows = (pn.Column(sizing_mode="stretch_width") for _ in range(2))
        self.buttons = pn.Column(sizing_mode="stretch_width")
        """For the view's own, between the sampler and its options."""
        self.editor = pn.Column(sizing_mode="stretch_width")
        """For the view to place where it has room."""

    @property
    def mode(self) -> str:
        return self._choice.mode

    @property
    def value(self) -> str:
        """The mode, as a link has it."""
        return self.mode if self.mode in self.values else ""

    @value.setter
    def value(self, mode: str) -> None:
        self._choice.mode = mode

    @property
    def file(self) -> Path | None:
        """The user's file, if that is what is chosen."""
        return self._own_file.path if self.mode == FILE and self._trusted else None

    @property
    def text(self) -> str:
        """The editor's text, compiled or not, if that is what is chosen."""
        return self._choice.draft.text if self.mode == EDITOR and self._trusted else ""

    @property
    def is_continuous(self) -> bool:
        """Whether the chosen sampler is, even while it is not ready to run."""
        return bool(self._kind() != "categorical")

    @property
    def samples_tokens(self) -> bool:
        """Whether a temperature or a filter is filled in, even while it is not ready to run."""
        given = self._choice.options[self.mode]
        return any(str(given.get(n) or "").strip() for n in TOKEN_OPTIONS if n in self._options)

    def take_typed_text(self) -> None:
        """Makes the editor's text the one to compile, so that what runs is what is on screen."""
        if self.mode == EDITOR:
            self._choice.draft.compiled = self._choice.draft.text

    def read_again(self) -> None:
        if self.file:
            self._own_file.read_again()

    def write_form(self) -> bool:
        """Brings the form up to the page's choice, and says whether that changed the sampler."""
        self._read_form()
        subject, objection = self._subject_values()
        self._options = self._applicable(subject)
        given = self._choice.options[self.mode]
        values = _NO_SUBJECT | subject | _DEFAULTS
        values |= {name: given[name] for name in self._options if name in given}
        is_new = any(values[name] != self._written[name] for name in _NO_SUBJECT)
        self._is_writing = True
        # In this order, the form never applies settings that are only half chosen.
        if objection:
            self._form.object_to(objection)
        if values != self._written:
            self._form.fill(values)
            self._seen = {name: self._form.shown(name) for name in values}
        self._form.object_to(objection)
        self._written, self._written_mode, self._is_writing = values, self.mode, False
        return is_new

    def display(self, problem: Problem | None, findings: list[Finding]) -> None:
        """Shows the controls of the choice, and in the editor what is wrong with its text."""
        mode, sampler = self.mode, self._choice.samplers.get(self.mode, "")
        self._modes.value = mode
        if sampler:
            self._menu(mode).value = sampler
        if is_editing := mode == EDITOR and self._trusted and self._choice.draft.is_restored:
            self._languages.value = self._choice.language
            stop = problem.message if problem else ""
            self._editor.display(self.refusal_of_text(problem), stop, findings)
        if (layout := (mode, self._options, is_editing, self._choice.language)) != self._laid_out:
            self._laid_out = layout
            if sampler or not self._trusted:
                self._subject.objects = [self._menu(mode)] if sampler else []
            else:
                self._subject.objects = [self._own_file if mode == FILE else self._languages]
            self._rows.objects = self._option_rows()
            self.editor.objects = [self._editor] if is_editing else []
        broken = GALLERY.get(sampler)
        self._difference.show(f"− {broken.right}\n+ {broken.wrong}" if broken else "")
        guessed = next((f.evidence for f in findings if f.code == GUESS.code), {})
        lines = [
            f"{DrawSettings.fields()[name].label}: `{guessed[name]}`"
            for name in _GUESSED
            if guessed.get(name) and name in self._options
        ]
        self._guesses.show("\n".join(["Guessed from the source:", *lines]) if lines else "")

    def refusal_of_text(self, problem: Problem | None) -> str:
        """Returns why the editor's text was refused, if it was."""
        refusal = problem.message if problem and problem.setting == "source" else ""
        return self._form.errors.get("source", refusal) if self.mode == EDITOR else ""

    @cached_property
    def _own_file(self) -> OwnFile:
        return OwnFile(self._choice)

    @cached_property
    def _languages(self) -> Any:
        buttons = pmui.RadioButtonGroup(
            label="Language",
            options={language.label: key for key, language in LANGUAGES.items()},
            value=self._choice.language,
            size="small",
            sx=MODE_BUTTONS,
            **FULL_WIDTH,
        )
        buttons.param.watch(lambda event: setattr(self._choice, "language", event.new), "value")
        return buttons

    @property
    def _editor(self) -> KernelEditor:
        draft = self._choice.draft
        if draft.language not in self._editors:
            self._editors[draft.language] = KernelEditor(draft, self._compile_and_run)
        return self._editors[draft.language]

    def _menu(self, mode: str) -> Any:
        if mode not in self._menus:
            samplers = self._choice.samplers
            menu = pmui.Select(
                label="Sampler", options=_MENUS[mode], value=samplers[mode], **CONTROL
            )
            menu.param.watch(lambda event: samplers.update({mode: event.new}), "value")
            self._menus[mode] = menu
        return self._menus[mode]

    def _option_rows(self) -> list[Any]:
        rows: dict[tuple[str, ...], list[Any]] = {}
        for name in self._options:
            widget = self._form.widgets[name]
            if name not in self._watched:  # The next refresh may be another view's.
                self._watched.add(name)
                widget.param.watch(self._read_form, "value")
            rows.setdefault(next((p for p in _PAIRS if name in p), (name,)), []).append(widget)
        return [side_by_side(*row) for row in rows.values()]

    def _subject_values(self) -> tuple[dict[str, str], str]:
        """Returns the setting that names the chosen sampler, and why it cannot run yet, if so."""
        choice, mode = self._choice, self.mode
        if mode in choice.samplers:
            return {"sampler": choice.samplers[mode]}, ""
        if not self._trusted:
            return {}, _FOR_THE_TRUSTED[mode]
        if mode == FILE:
            self._own_file.refresh()
            own, missing = self._own_file.subject()
            return {"own": own}, missing
        draft = choice.draft
        draft.follow(browser_store())
        subject = {"language": choice.language}
        if not draft.is_restored:
            return subject | {"source": self._form.shown("source")}, "The editor is opening."
        # An empty source would choose the built-in sampler.
        subject["source"] = draft.compiled or "\n"
        return subject, _EDITED * (draft.text != draft.compiled)

    def _kind(self) -> str:
        if sampler := self._choice.samplers.get(self.mode):
            return DrawSettings.kind_of(sampler)
        return str(self._choice.options[self.mode].get("kind", "categorical"))

    def _applicable(self, subject: dict[str, str]) -> tuple[str, ...]:
        if (described := (subject, self._kind())) == self._described:
            return self._options
        self._described = described
        # Not validated: a text that is refused still has its options.
        return DrawSettings(**subject, kind=self._kind()).applicable_options  # type: ignore[no-untyped-call]

    def _read_form(self, *_: object) -> None:
        """Takes what a link, or an option's control, has put into the form."""
        shown = {name: self._form.shown(name) for name in self._seen}
        changes = {name: value for name, value in shown.items() if value != self._seen[name]}
        if self._is_writing or not changes:
            return
        self._seen, choice = shown, self._choice
        self._written |= changes
        choice.language = changes.get("language", choice.language)
        if changes.get("source"):
            choice.mode = EDITOR
            choice.draft.take_from_link(changes["source"])
        elif changes.get("own"):
            choice.mode = FILE
            choice.file, choice.function = split_subject(changes["own"])
        elif "sampler" in changes and choice.mode in choice.samplers:
            choice.mode = BROKEN if changes["sampler"] in GALLERY else BUILT_IN
            choice.samplers[choice.mode] = changes["sampler"]
        for name in changes.keys() & _DEFAULTS.keys():
            # A link may name no mode, and its options arrive before its file is trusted.
            is_own = self._written_mode in self.values
            for mode in [self._written_mode] if is_own else choice.options:
                choice.options[mode][name] = changes[name]

    def __panel__(self) -> pn.viewable.Viewable:
        parts = (
            self._modes,
            self._subject,
            self._difference,
            self.buttons,
            self._guesses,
            self._rows,
        )
        return pn.Column(*parts, sizing_mode="stretch_width")
