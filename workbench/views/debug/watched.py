"""The Debug tab's section on what `workbench watch` found, during a script and afterwards."""

import time
from typing import Any

import panel as pn

from workbench.core.errors import InputError
from workbench.core.findings import Report
from workbench.engine.pool import Engine
from workbench.reporting.html import cards, unchecked, understood
from workbench.reporting.text import place_of
from workbench.runs.folder import HEALTH, REPORT
from workbench.runs.follower import RunFollower
from workbench.runs.record import Record, record_of
from workbench.views.common.learning_plots import LearningPlots
from workbench.views.common.report_pane import beside, without_source
from workbench.views.common.run_choice import RunChoice
from workbench.views.common.stack import Stack
from workbench.views.common.text import Text, Verdict
from workbench.views.debug.layers import LayerHealth
from workbench.views.debug.sampling import SamplingPlots

_POLL_SECONDS = 0.5
_IDLE_SECONDS = 60
_NEWEST = "The newest"
_HOW = "In a terminal, run `workbench watch train.py`. It appears here within a second."
_HOW_FOR_GUESTS = "A guest sees only the runs that the host shares."


class WatchedSection:
    """Follows the folder of one watched run, and shows its findings, algorithm and layers."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._choice = engine, RunChoice(engine, "Watched run", _NEWEST, "watch")
        self.linked = {"run": self._choice}
        self._run: RunFollower | None = None
        self._drawn: tuple[object, object] = None, None
        self._polled_at = -_POLL_SECONDS
        self._status, self._verdict = Text("status"), Text("verdict")
        # Each text is apart, so that one which changes does not fold another up again.
        self._findings, self._understood = Text("findings"), Text("findings")
        self._unchecked = Text("findings"), Text("findings")
        self._learning, self._sampling = LearningPlots(), SamplingPlots()
        self._files = Text("hint")
        self._health: LayerHealth | None = None
        self._layers = Stack()

    def refresh(self) -> None:
        if not self._choice.is_due and time.monotonic() - self._polled_at < _POLL_SECONDS:
            return
        self._polled_at = time.monotonic()
        self._choice.poll()
        self._run = self._choice.run
        try:
            self._draw(self._run)
        except (InputError, KeyError, TypeError, ValueError, AttributeError) as error:
            self._draw(None)
            self._verdict.show_verdict(
                "warn", "That run cannot be shown.", f"It is damaged: {error}"
            )

    def record(self) -> Record | None:
        return record_of(self._run) if self._run else None

    def close(self) -> None:
        pass

    def _draw(self, run: RunFollower | None) -> None:
        stored, health = (run.document(REPORT), run.document(HEALTH)) if run else (None, None)
        report = Report.from_dict(stored) if stored else None
        if report and self._engine.guest:
            report = without_source(report)
        if run and report:
            self._status.show(progress_of(run, report))
            self._verdict.show_verdict(*verdict_of_watched(report))
        else:
            self._status.show("")
            how = _HOW_FOR_GUESTS if self._engine.guest else _HOW
            waiting: Verdict = "open", "Starting." if run else "No script yet.", how
            self._verdict.show_verdict(*self._choice.problem or waiting)
        if stored is not self._drawn[0]:
            self._draw_report(report)
            saved = report.data.get("recorder", {}) if report else {}
            kept = f"The flight recorder saved: {', '.join(saved)}. They are in the run's folder"
            self._files.show(f"{kept}, `{run.name}`." if run and "weights" in saved else "")
        if run and (not self._health or health is not self._drawn[1]):
            self._health = self._health or LayerHealth()
            self._health.display(health or {})
        self._layers.show(*[self._health] * bool(run))
        self._drawn = stored, health

    def _draw_report(self, report: Report | None) -> None:
        summary = report.summary() if report else None
        self._findings.show_elements(*cards(summary, fold=True) if summary else ())
        self._understood.show_elements(understood(summary) if summary else None)
        self._learning.display(report)
        self._sampling.display(report)
        parts = unchecked(summary) if summary else (None, None)
        for text, part in zip(self._unchecked, parts, strict=True):
            text.show_elements(part)

    def __panel__(self) -> pn.viewable.Viewable:
        hint = Text("hint", "Losses, gradient norms and returns are in the Training tab.")
        question = Text("question", "Where did my training script go wrong?")
        main: list[Any] = [question, self._status, self._verdict, self._findings, self._understood]
        main += [self._learning, self._sampling, *self._unchecked, self._layers]
        return beside([*self._choice.controls, hint, self._files], main)


def progress_of(run: RunFollower, report: Report) -> str:
    state = str(report.data.get("state"))
    if state == "running" and run.seconds_idle > _IDLE_SECONDS:
        state = "silent for over a minute"
    steps, env_steps = (int(report.data.get(name, 0)) for name in ("steps", "env_steps"))
    counts = f"{steps:,} optimiser steps · {env_steps:,} environment steps"
    return f"{report.target} · {state} · {counts} · {report.device}"


def verdict_of_watched(report: Report) -> Verdict:
    summary = report.summary()
    if report.verdict == "fail":
        place = place_of(summary.findings[0])
        return summary.tone, summary.headline, f"Start at {place}." * bool(place)
    return summary.tone, summary.headline, summary.detail
