"""What a section on scripts has, whichever tool it runs them under."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import panel as pn

from workbench.core.errors import InputError
from workbench.core.findings import Report
from workbench.engine.pool import Engine
from workbench.launching.launch import Launch
from workbench.reporting.results import ODD_DATA
from workbench.runs.record import Record, record_of
from workbench.views.common.layout import beside
from workbench.views.common.report_pane import without_source
from workbench.views.common.run_choice import RunChoice
from workbench.views.common.scripts.output_pane import OutputPane
from workbench.views.common.scripts.run import (
    ScriptRun,
    advice_on,
    progress_of,
    verdict_without_a_run,
)
from workbench.views.common.scripts.source_pane import Label, SourcePane
from workbench.views.common.scripts.starter import Starter
from workbench.views.common.scripts.tools import Tool
from workbench.views.common.stack import Stack
from workbench.views.common.text import Text, Verdict

_POLL_SECONDS = 0.5
_HOW_FOR_GUESTS = "A guest sees only the runs that the host shares."
_NOT_FOR_GUESTS = "Starting a script runs code on the server, so it is for trusted visitors."
_HALF = {"flex": "1 1 400px"}


class ScriptSection(ABC):
    """Follows one run of a tool. A trusted visitor also starts them, and sees source and output.

    A subclass draws the report, and is given only as much of it as the visitor may see.
    """

    tool: ClassVar[Tool]
    question: ClassVar[str]
    invitation: ClassVar[Verdict]
    """What is said while there is no run."""

    def __init__(self, engine: Engine) -> None:
        self._choice = RunChoice(engine, self.tool.menu, "The newest", self.tool.name)
        self._starter = None if engine.guest else Starter(self.tool, self._choice)
        self.linked: dict[str, Any] = {"run": self._choice}
        self.linked |= self._starter.linked if self._starter else {}
        self._run: ScriptRun | None = None
        self._stored: Report | None = None
        self._report: Report | None = None
        self._judged: Verdict | None = None
        """The report's own verdict."""
        self._polled_at = -_POLL_SECONDS
        self._status, self._verdict = Text("status"), Text("verdict")
        self._said = self.invitation
        self._output_place = Stack()
        self._source_place = pn.Column(
            sizing_mode="stretch_width",
            visible=False,
            styles=_HALF | {"position": "sticky", "top": "0"},
        )

    @abstractmethod
    def draw(self, run: ScriptRun | None, report: Report | None, is_new: bool) -> None:
        """Is called at every poll. `is_new` says whether the report has changed since the last."""

    @abstractmethod
    def verdict(self, report: Report) -> Verdict: ...

    def labels(self) -> list[Label]:
        """Gives the lines to mark in the source, besides those of the findings."""
        return []

    @cached_property
    def _output(self) -> OutputPane:
        return OutputPane()

    @cached_property
    def _source(self) -> SourcePane:
        self._source_place.append(source := SourcePane())
        return source

    def refresh(self) -> None:
        if not self._choice.is_due and time.monotonic() - self._polled_at < _POLL_SECONDS:
            return
        self._polled_at = time.monotonic()
        if self._starter:
            self._choice.poll(self._starter.default)
        else:
            self._choice.poll()
        if (follower := self._choice.run) is not (self._run and self._run.follower):
            self._run = ScriptRun(self.tool, follower) if follower else None
        try:
            self._said = self._follow(self._run)
        except (InputError, *ODD_DATA) as error:
            self._follow(None)
            self._said = "warn", "That run cannot be shown.", f"It is damaged: {error}"
        self._verdict.show_verdict(*self._said)

    def record(self) -> Record | None:
        return record_of(self._run.follower) if self._run else None

    def close(self) -> None:  # noqa: B027
        """Does nothing: a script outlives its tab."""

    def _follow(self, run: ScriptRun | None) -> Verdict:
        stored = run.report() if run else None
        if is_new := stored is not self._stored:
            self._stored = stored
            self._report = stored if self._starter else stored and without_source(stored)
            self._judged = self.verdict(self._report) if self._report else None
        report = self._report
        self.draw(run, report, is_new)
        if self._starter:
            return self._follow_for_the_host(self._starter, run, report)
        self._status.show(progress_of(run.follower, report) if run and report else "")
        waiting: Verdict = "open", "Starting." if run else self.invitation[1], _HOW_FOR_GUESTS
        return self._judged or self._choice.problem or waiting

    def _follow_for_the_host(
        self, starter: Starter, run: ScriptRun | None, report: Report | None
    ) -> Verdict:
        starter.follow(run)
        launch = starter.launch
        if launch:
            silence = "Nothing has been printed yet." if starter.is_running else "Nothing."
            self._output.text = launch.output() or silence
        self._output_place.show(*[self._output] if launch else [])
        if run:
            self._source.display(run, report.findings if report else [], self.labels())
        self._source_place.visible = bool(run)
        if run and report:
            self._status.show(progress_of(run.follower, report, _state_of(launch, report)))
        else:
            self._status.show("")
        verdict = self._own_verdict(starter, report)
        if objection := starter.objection(self._source.edited if run else []):
            was = f"\nThe run below: {verdict[1]}" * bool(report)
            return objection[0], objection[1], objection[2] + was
        return verdict

    def _own_verdict(self, starter: Starter, report: Report | None) -> Verdict:
        if report and self._judged:
            tone, headline, detail = self._judged
            if starter.launch and starter.command:
                detail += f"\n{advice_on(report, starter.command.words[0])}"
            return tone, headline, detail.strip()
        if starter.launch:
            return verdict_without_a_run(starter.launch)
        return self._choice.problem or (("open", "Starting.", "") if self._run else self.invitation)

    def beside_the_source(self, *parts: Any) -> pn.Row:
        """Lays out parts whose `line_button`s lead to the source."""
        styles = _HALF | {"--beside-source": "block"}
        own = pn.Column(*parts, sizing_mode="stretch_width", styles=styles)
        return pn.Row(own, self._source_place, sizing_mode="stretch_width")

    def lay_out(self, side: Sequence[Any], main: Sequence[Any], *top: Any) -> pn.Column:
        """Puts a subclass's parts under the form and the menu, the command, and the verdict."""
        starter = self._starter
        heading = pn.Column(
            Text("question", self.question), self._status, sizing_mode="stretch_width"
        )
        row = pn.Row(heading, *(starter.buttons if starter else []), sizing_mode="stretch_width")
        controls = [starter or Text("hint", _NOT_FOR_GUESTS), *self._choice.controls, *side]
        about = [starter.about] if starter else []
        return beside(controls, [*about, *main], top=[row, self._verdict, *top])


def _state_of(launch: Launch | None, report: Report) -> str:
    """Names a state that only the launch knows of, or gives nothing."""
    if not (launch and launch.is_stopping):
        return ""
    if launch.ending() is None:
        return "stopping"
    return "stopped from the page" * (report.data.get("state") == "interrupted")
