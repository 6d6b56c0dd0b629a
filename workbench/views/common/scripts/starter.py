"""Starts, stops and repeats scripts from the page, and knows what its form has run."""

import shlex
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.errors import InputError
from workbench.launching.launch import Launch, launches_in
from workbench.reporting.results import ODD_DATA
from workbench.reporting.run_keys import run_key
from workbench.reporting.words import counted, printable
from workbench.runs.folder import runs_folder
from workbench.runs.origin import run_made_by
from workbench.views.common.form import FULL_WIDTH
from workbench.views.common.run_choice import RunChoice
from workbench.views.common.scripts.command import ScriptCommand, is_under
from workbench.views.common.scripts.command_form import CommandForm, form_of
from workbench.views.common.scripts.run import ScriptRun
from workbench.views.common.scripts.tools import Tool
from workbench.views.common.text import Text, Verdict

_DOUBLE_CLICK_SECONDS = 1.0
_NAMED_FILES = 3
_IS_RUNNING = "This is running already. Stop and Run again are beside its status."
_CAUTION = "This came from the page's address. Read it before you start it with your rights."


class Starter:
    """The form and its buttons. It runs code, so it is built for a trusted visitor alone.

    The form follows the shown run until it is edited. Nothing of a script's life is kept here:
    after a reload or a restart, all of it is read from the launch's folder again.
    """

    def __init__(self, tool: Tool, choice: RunChoice) -> None:
        self._choice, self._root, self._form = choice, runs_folder(), CommandForm(tool)
        self._tool, self._empty = tool, dict.fromkeys(self._form.fields, "")
        self.linked = {name: _LinkedField(self, name) for name in self._form.fields}
        self.launch: Launch | None = None
        """That of the shown run or, without a run, the one that is shown in its place."""
        self.command: ScriptCommand | None = None
        self._run: ScriptRun | None = None
        self._without_a_run: Launch | None = None
        self._own: Launch | None = None
        self._own_run: Path | None = None
        self._followed: object = None
        self._shown = self._empty
        """The form's texts that stand for the shown run."""
        self._from_a_link: dict[str, str] = {}
        self._as_linked = self._empty
        self._refusal: tuple[dict[str, str], str] = {}, ""
        self._pressed_at = -_DOUBLE_CLICK_SECONDS
        self._start = pmui.Button(
            label="Start", icon="play_arrow", on_click=self._start_form, **FULL_WIDTH
        )
        small = {"size": "small", "margin": (8, 4), "visible": False}
        self._again = pmui.Button(label="Run again", icon="replay", on_click=self._repeat, **small)
        self._stop = pmui.Button(
            label="Stop", icon="stop", variant="outlined", on_click=self._ask_to_stop, **small
        )
        self.buttons = [self._stop, self._again]
        self._running, self._caution, self.about = Text("hint"), Text("hint"), Text("hint")

    # Which run is shown

    def default(self, keys: list[str]) -> str:
        """Picks this tab's script while that runs, and else the newest, which may lack a run."""
        if self._choice.runs.listing is None:
            return ""
        newest = self._choice.listed[0].last_start / 1e9 if keys else 0
        own = [self._own] if self._own and self._own.ending() is None else []
        later = (each for each in launches_in(self._root) if each.started > newest)
        for launch in own or (each for each in later if is_under(self._tool, each)):
            self._own_run = run_made_by(launch.folder)
            self._without_a_run = None if self._own_run else launch
            return run_key(self._own_run) if self._own_run else ""
        self._without_a_run = None
        if self._own_run and run_key(self._own_run) not in keys and self._own_run.is_dir():
            return run_key(self._own_run)  # It has ended before it was listed.
        return next(iter(keys), "")

    def follow(self, run: ScriptRun | None) -> None:
        """Points the form and the buttons at the shown run."""
        self._run, self.command = run, run.command if run else None
        self.launch = run.launch if run else None if self._choice.chosen else self._without_a_run
        if self.launch and not run:
            with suppress(*ODD_DATA):
                self.command = ScriptCommand.from_stored(self._tool, self.launch.notes())
        why_not = run.why_not_again() if run else ""
        shown = (None if why_not else form_of(self.command)) or self._empty
        if (followed := (run and run.folder, shown)) != self._followed:
            if self._choice.chosen or self._form.texts == self._shown:
                self._form.fill(shown)
            self._followed, self._shown = followed, shown
        self._stop.param.update(
            visible=self.is_running, disabled=bool(self.launch and self.launch.is_stopping)
        )
        runs_elsewhere = bool(run and not self.launch and run.is_running)
        is_barred = why_not or runs_elsewhere or self._names_another_script
        self._again.visible = bool(self.command and not is_barred)
        self.about.show(self._describe(why_not, runs_elsewhere))
        linked = [f"{name}: {printable(text)}" for name, text in self._from_a_link.items()]
        is_linked = self.is_edited and self._form.texts == self._as_linked
        self._caution.show("\n".join([_CAUTION, *linked]) * is_linked)
        running = [each for each in launches_in(self._root) if not each.ending()]
        others = sum(is_under(self._tool, each) for each in running) - self.is_running
        advice = f"To stop one, choose it under {self._tool.menu}."
        said = [_IS_RUNNING] * self._runs_the_form
        said += [f"Also running: {counted(others, 'script')}. {advice}"] * (others > 0)
        self._running.show("\n".join(said))

    @property
    def is_running(self) -> bool:
        return bool(self.launch and self.launch.ending() is None)

    @property
    def _runs_the_form(self) -> bool:
        return self.is_running and self._form.texts == self._shown

    def _describe(self, why_not: str, runs_elsewhere: bool) -> str:
        said = []
        if command := self.command:
            said += [printable(f"`{shlex.join(command.words)[:1000]}` in {command.folder}.")]
        if why_not:
            said += [f"Run again is not offered. {why_not}"]
        elif runs_elsewhere:
            said += ["It was started in a terminal, so stop it there."]
        elif command and not self.launch:
            said += ["Run again gives it the server's environment variables, not the terminal's."]
        return " ".join(said)

    # What is said in place of the run's verdict

    @property
    def is_edited(self) -> bool:
        return bool(self._form.texts["script"]) and self._form.texts != self._shown

    @property
    def _names_another_script(self) -> bool:
        return self._form.texts["script"] not in ("", self._shown["script"])

    def objection(self, edited_files: list[str]) -> Verdict | None:
        """Says why the shown result is not that of the inputs on screen, if it is not."""
        texts, button = self._form.texts, "Run again" if self._again.visible else ""
        if self._refusal[0] == texts:
            return "warn", "Not run.", self._refusal[1]
        if self._names_another_script:
            name = printable(Path(texts["script"]).name)
            return "open", "Not run yet.", f"Press Start to {self._tool.name} `{name}`."
        changed = [f"`{printable(Path(path).name)}`" for path in edited_files]
        if (more := len(changed) - _NAMED_FILES) > 0:
            changed[_NAMED_FILES:] = [counted(more, "other file")]
        if self.is_edited:
            fields = self._form.fields.items()
            changed += [words for name, words in fields if texts[name] != self._shown[name]]
        advice = f" Press {button}." * bool(button)
        detail = f"Changed since this run began: {', '.join(changed)}.{advice}"
        return ("warn", "Out of date.", detail) if changed else None

    # The buttons

    def _start_form(self, _: object) -> None:
        if not self._runs_the_form:
            self._launch(None, None)

    def _repeat(self, _: object) -> None:
        if not self._again.visible:
            return
        if not self._form.texts["script"]:
            self._form.fill(self._shown)
        stored = None if self._shown["script"] else self.command
        self._launch(stored, self.launch if self.is_running else None)

    def _launch(self, stored: ScriptCommand | None, replaced: Launch | None) -> None:
        """Starts the `stored` command or else the form's, once `replaced` has been stopped."""
        if time.monotonic() - self._pressed_at < _DOUBLE_CLICK_SECONDS:
            return
        try:
            earlier = self._run.folder if self._run else None
            self._own = (stored or self._form.command()).start(self._root, earlier, replaced)
            self._pressed_at = time.monotonic()
            if replaced:
                replaced.stop()
            self._refusal, self._choice.value = ({}, ""), ""
        except InputError as error:
            self._refuse(error)

    def _ask_to_stop(self, _: object) -> None:
        try:
            if self.launch:
                self.launch.stop()
                self._choice.is_due = True
        except InputError as error:
            self._refuse(error)

    def _refuse(self, error: InputError) -> None:
        self._refusal = self._form.texts, printable(getattr(error, "problem", str(error)))
        self._choice.is_due = True

    # Links

    def linked_text(self, name: str) -> str:
        """A link holds the form only where its run does not say it all."""
        return self._form.texts[name] * self.is_edited

    def take_from_link(self, name: str, text: str) -> None:
        """Fills in the form, and starts nothing. What a link leaves out is empty."""
        self._from_a_link[name] = text
        self._form.fill(self._empty | self._from_a_link)
        self._as_linked, self._choice.is_due = self._form.texts, True

    def __panel__(self) -> pn.viewable.Viewable:
        parts: list[Any] = [self._form, self._caution, self._start, self._running]
        return pn.Column(*parts, sizing_mode="stretch_width")


class _LinkedField:
    """One field of the form, as `links.py` reads and sets it."""

    def __init__(self, starter: Starter, name: str) -> None:
        self._starter, self._name = starter, name

    @property
    def value(self) -> str:
        return self._starter.linked_text(self._name)

    @value.setter
    def value(self, text: str) -> None:
        self._starter.take_from_link(self._name, text)
