"""The Debug tab's section on what `workbench watch` found, during a script and afterwards."""

import time
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.errors import InputError
from workbench.core.findings import Report
from workbench.engine.pool import Engine
from workbench.reporting.html import cards, unchecked, understood
from workbench.reporting.text import place_of
from workbench.runs.folder import HEALTH, REPORT, read_manifest, runs_folder
from workbench.runs.follower import RunFollower
from workbench.runs.record import Record, record_of
from workbench.views.common.followed_logs import runs_in
from workbench.views.common.form import CONTROL
from workbench.views.common.learning_plots import LearningPlots
from workbench.views.common.report_pane import beside, without_source
from workbench.views.common.run_picker import LISTED_RUNS, ShareSwitch, label_of
from workbench.views.common.stack import Stack
from workbench.views.common.text import Text, Verdict
from workbench.views.debug.layers import LayerHealth
from workbench.views.debug.sampling import SamplingPlots
from workbench.views.links import requested

_POLL_SECONDS = 0.5
_IDLE_SECONDS = 60
_NEWEST = "The newest"
_HOW = "In a terminal, run `workbench watch train.py`. It appears here within a second."
_HOW_FOR_GUESTS = "A guest sees only the runs that the host shares."


class WatchedSection:
    """Follows the folder of one watched run, and shows its findings, algorithm and layers."""

    def __init__(self, engine: Engine) -> None:
        self._root = runs_folder()
        self._select = pmui.Select(label="Watched run", options=[_NEWEST], **CONTROL)
        self.linked = {"run": self._select}
        self._linked_to = requested().get("run")
        self._engine, self._share = engine, ShareSwitch(engine, self._root)
        self._is_watched: dict[str, bool] = {}
        self._names: list[str] = []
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
        if time.monotonic() - self._polled_at < _POLL_SECONDS:
            return
        self._polled_at = time.monotonic()
        self._list()
        chosen: Any = self._select.value
        name = chosen if chosen in self._names else next(iter(self._names), None)
        try:
            if name != (self._run and self._run.folder.name):
                self._run = None
                self._run = RunFollower(self._root / name) if name else None
            self._share.follow(self._run.folder if self._run else None)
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

    def _list(self) -> None:
        found = runs_in(self._root, self._engine)
        listed = found[:LISTED_RUNS] + [f for f in found[LISTED_RUNS:] if f.name == self._linked_to]
        for folder in listed:
            if folder.name not in self._is_watched:
                try:
                    self._is_watched[folder.name] = read_manifest(folder).get("command") == "watch"
                except InputError:
                    self._is_watched[folder.name] = False
        names = [folder.name for folder in listed if self._is_watched[folder.name]]
        if names != self._names:
            self._names = names
            self._select.options = {_NEWEST: _NEWEST, **{label_of(name): name for name in names}}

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
            self._verdict.show_verdict("open", "Starting." if run else "No script yet.", how)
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
        return beside([self._select, *self._share.controls, hint, self._files], main)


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
