"""The Debug tab's section on watched scripts: what `workbench watch` finds, live and afterwards."""

import time
from functools import cached_property
from typing import Any

import panel as pn

from workbench.core.errors import InputError
from workbench.core.findings import Report
from workbench.engine.pool import Engine
from workbench.launching.launch import Launch
from workbench.reporting.html import cards, unchecked, understood
from workbench.reporting.results import ODD_DATA
from workbench.runs.folder import HEALTH
from workbench.runs.record import Record, record_of
from workbench.views.common.layout import beside
from workbench.views.common.learning_plots import LearningPlots
from workbench.views.common.scripts.output_pane import OutputPane
from workbench.views.common.report_pane import without_source
from workbench.views.common.run_choice import RunChoice
from workbench.views.common.stack import Stack
from workbench.views.common.text import Text, Verdict
from workbench.views.debug.layers import LayerHealth
from workbench.views.debug.live_curves import LiveCurves
from workbench.views.debug.sampling import SamplingPlots
from workbench.views.common.scripts.since import Since
from workbench.views.common.scripts.source_pane import SourcePane
from workbench.views.common.scripts.starter import Starter
from workbench.views.common.scripts.run import (
    ScriptRun,
    advice_on,
    progress_of,
    verdict_of_watched,
    verdict_without_a_run,
)

_POLL_SECONDS = 0.5
_HOW = (
    "Choose your training script under Script, and press Start. It runs unchanged, and its "
    "findings, output and curves appear here, beside its source.\n"
    "A script that you start in a terminal, with `workbench watch train.py`, appears here too."
)
_HOW_FOR_GUESTS = "A guest sees only the runs that the host shares."
_NOT_FOR_GUESTS = "Starting a script runs code on the server, so it is for trusted visitors."
_HALF = {"flex": "1 1 400px"}


class WatchedSection:
    """Follows one watched run. A trusted visitor also starts them, and sees source and output."""

    def __init__(self, engine: Engine) -> None:
        self._choice = RunChoice(engine, "Watched run", "The newest", "watch")
        self._starter = None if engine.guest else Starter(self._choice)
        self.linked = {"run": self._choice, **(self._starter.linked if self._starter else {})}
        self._run: ScriptRun | None = None
        self._since: Since | None = None
        self._report: Report | None = None
        self._health: object = None
        self._polled_at = -_POLL_SECONDS
        self._status, self._verdict = Text("status"), Text("verdict")
        # Each text is apart, so that one which changes does not fold another up again.
        self._changes, self._findings = Text("findings"), Text("findings")
        self._understood, self._unchecked = Text("findings"), (Text("findings"), Text("findings"))
        self._learning, self._sampling = LearningPlots(), SamplingPlots()
        self._curves, self._files = LiveCurves(), Text("hint")
        self._output_place, self._curves_place, self._layers_place = Stack(), Stack(), Stack()
        self._source_place = pn.Column(
            sizing_mode="stretch_width",
            visible=False,
            styles=_HALF | {"position": "sticky", "top": "0"},
        )

    @cached_property
    def _output(self) -> OutputPane:
        return OutputPane()

    @cached_property
    def _source(self) -> SourcePane:
        self._source_place.append(source := SourcePane())
        return source

    @cached_property
    def _layers(self) -> LayerHealth:
        return LayerHealth()

    def refresh(self) -> None:
        if not self._choice.is_due and time.monotonic() - self._polled_at < _POLL_SECONDS:
            return
        self._polled_at = time.monotonic()
        if self._starter:
            self._choice.poll(self._starter.default)
        else:
            self._choice.poll()
        if (follower := self._choice.run) is not (self._run and self._run.follower):
            self._run, self._since = ScriptRun(follower) if follower else None, None
        try:
            self._draw(self._run)
        except (InputError, *ODD_DATA) as error:
            self._draw(None)
            self._verdict.show_verdict(
                "warn", "That run cannot be shown.", f"It is damaged: {error}"
            )

    def record(self) -> Record | None:
        return record_of(self._run.follower) if self._run else None

    def close(self) -> None:
        """Does nothing: a script outlives its tab."""

    def _draw(self, run: ScriptRun | None) -> None:
        report = run.report() if run else None
        if self._starter:
            self._draw_for_the_host(self._starter, run, report)
        else:
            public = report and without_source(report)
            waiting: Verdict = "open", "Starting." if run else "No script yet.", _HOW_FOR_GUESTS
            self._status.show(progress_of(run.follower, public) if run and public else "")
            self._verdict.show_verdict(
                *verdict_of_watched(public) if public else self._choice.problem or waiting
            )
        if report is not self._report:
            self._draw_report(report if self._starter else report and without_source(report))
            self._report = report
        if run:
            before = self._since and self._since.run
            self._curves.display(run.follower, before.follower if before else None)
            if (health := run.follower.document(HEALTH)) is not self._health:
                self._layers.display(health)
                self._health = health
        self._curves.choice.control.visible = bool(run and run.follower.series)
        self._curves_place.show(*[self._curves] if run else [])
        self._layers_place.show(*[self._layers] if run and self._health else [])

    def _draw_for_the_host(
        self, starter: Starter, run: ScriptRun | None, report: Report | None
    ) -> None:
        starter.follow(run)
        launch = starter.launch
        if launch:
            silence = "Nothing has been printed yet." if starter.is_running else "Nothing."
            self._output.text = launch.output() or silence
        self._output_place.show(*[self._output] if launch else [])
        if run:
            self._source.display(run, report.findings if report else [])
        self._source_place.visible = bool(run)
        if run and report:
            self._status.show(progress_of(run.follower, report, _state_of(launch, report)))
            self._draw_changes(run, report)
        else:
            self._status.show("")
            self._changes.show_elements()
        verdict = self._own_verdict(starter, report)
        if objection := starter.objection(self._source.edited if run else []):
            was = f"\nThe run below: {verdict[1]}" * bool(report)
            verdict = objection[0], objection[1], objection[2] + was
        self._verdict.show_verdict(*verdict)

    def _own_verdict(self, starter: Starter, report: Report | None) -> Verdict:
        if report:
            tone, headline, detail = verdict_of_watched(report)
            if starter.launch and starter.command:
                detail += f"\n{advice_on(report, starter.command.words[0])}"
            return tone, headline, detail.strip()
        if starter.launch:
            return verdict_without_a_run(starter.launch)
        waiting: Verdict = (
            ("open", "Starting.", "") if self._run else ("open", "No script yet.", _HOW)
        )
        return self._choice.problem or waiting

    def _draw_changes(self, run: ScriptRun, report: Report) -> None:
        listed = {entry.folder: entry.label for entry in self._choice.listed}
        is_new = self._since is None and bool(run.folder in listed or run.notes.get("earlier"))
        if is_new:
            self._since = Since(run, listed)
        if is_new or report is not self._report:
            self._changes.show_elements(*self._since.changes(report) if self._since else ())

    def _draw_report(self, report: Report | None) -> None:
        summary = report.summary() if report else None
        found = cards(summary, fold=True, to_source=bool(self._starter)) if summary else []
        self._findings.show_elements(*found)
        self._understood.show_elements(understood(summary) if summary else None)
        self._learning.display(report)
        self._sampling.display(report)
        parts = unchecked(summary) if summary else (None, None)
        for text, part in zip(self._unchecked, parts, strict=True):
            text.show_elements(part)
        saved = report.data.get("recorder", {}) if report else {}
        kept = f"The flight recorder saved: {', '.join(saved)}. They are in the run's folder."
        self._files.show(kept * ("weights" in saved))

    def __panel__(self) -> pn.viewable.Viewable:
        starter = self._starter
        heading = pn.Column(
            Text("question", "Where did my training script go wrong?"),
            self._status,
            sizing_mode="stretch_width",
        )
        buttons = starter.buttons if starter else []
        top = pn.Row(heading, *buttons, sizing_mode="stretch_width")
        live = pn.Column(
            *(self._changes, self._findings, self._output_place, self._curves_place),
            sizing_mode="stretch_width",
            styles=_HALF | {"--beside-source": "block"},
        )
        both = pn.Row(live, self._source_place, sizing_mode="stretch_width")
        main: list[Any] = [*([starter.about] if starter else []), both]
        main += [self._understood, self._learning, self._sampling, *self._unchecked]
        side = [starter or Text("hint", _NOT_FOR_GUESTS), *self._choice.controls]
        side += [self._curves.choice.control, self._files]
        return beside(side, [*main, self._layers_place], top=[top, self._verdict])


def _state_of(launch: Launch | None, report: Report) -> str:
    """Names a state that only the launch knows of, or gives nothing."""
    if not (launch and launch.is_stopping):
        return ""
    if launch.ending() is None:
        return "stopping"
    return "stopped from the page" * (report.data.get("state") == "interrupted")
