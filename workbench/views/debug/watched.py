"""The Debug tab's section on watched scripts: what `workbench watch` finds, live and afterwards."""

from functools import cached_property
from typing import Any

import panel as pn

from workbench.core.findings import Report
from workbench.engine.pool import Engine
from workbench.reporting.html import cards, unchecked, understood
from workbench.reporting.text import place_of
from workbench.runs.folder import HEALTH
from workbench.views.common.learning_plots import LearningPlots
from workbench.views.common.scripts.run import ScriptRun, as_seen_live
from workbench.views.common.scripts.section import ScriptSection
from workbench.views.common.scripts.since import Since
from workbench.views.common.scripts.tools import WATCH
from workbench.views.common.stack import Stack
from workbench.views.common.text import Text, Verdict
from workbench.views.debug.layers import LayerHealth
from workbench.views.debug.live_curves import LiveCurves
from workbench.views.debug.sampling import SamplingPlots

_HOW = (
    "Choose your training script under Script, and press Start. It runs unchanged, and its "
    "findings, output and curves appear here, beside its source.\n"
    "A script that you start in a terminal, with `workbench watch train.py`, appears here too."
)


class WatchedSection(ScriptSection):
    """Draws a watched run's findings and curves, beside those of its script's run before."""

    tool = WATCH
    question = "Where did my training script go wrong?"
    invitation = "open", "No script yet.", _HOW

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._since: Since | None = None
        self._health: object = None
        # Each text is apart, so that one which changes does not fold another up again.
        self._changes, self._findings = Text("findings"), Text("findings")
        self._understood, self._unchecked = Text("findings"), (Text("findings"), Text("findings"))
        self._learning, self._sampling = LearningPlots(), SamplingPlots()
        self._curves, self._files = LiveCurves(), Text("hint")
        self._curves_place, self._layers_place = Stack(), Stack()

    @cached_property
    def _layers(self) -> LayerHealth:
        return LayerHealth()

    def verdict(self, report: Report) -> Verdict:
        return verdict_of_watched(report)

    def draw(self, run: ScriptRun | None, report: Report | None, is_new: bool) -> None:
        if self._starter:
            self._draw_changes(run, report, is_new)
        if is_new:
            self._draw_report(report)
        if run:
            before = self._since and self._since.run
            self._curves.display(run.follower, before.follower if before else None)
            if (health := run.follower.document(HEALTH)) is not self._health:
                self._layers.display(health)
                self._health = health
        self._curves.choice.control.visible = bool(run and run.follower.series)
        self._curves_place.show(*[self._curves] if run else [])
        self._layers_place.show(*[self._layers] if run and self._health else [])

    def _draw_changes(self, run: ScriptRun | None, report: Report | None, is_new: bool) -> None:
        before, self._since = self._since, Since.of(run, self._choice.listed, self._since)
        if is_new or self._since is not before:
            self._changes.show_elements(
                *self._since.changes(report) if self._since and report else ()
            )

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
        live = self._changes, self._findings, self._output_place, self._curves_place
        main: list[Any] = [self.beside_the_source(*live), self._understood, self._learning]
        main += [self._sampling, *self._unchecked, self._layers_place]
        return self.lay_out([self._curves.choice.control, self._files], main)


def verdict_of_watched(report: Report) -> Verdict:
    summary = report.summary()
    if report.verdict == "fail":
        place = place_of(summary.findings[0])
        return summary.tone, summary.headline, f"Start at {place}." * bool(place)
    return summary.tone, summary.headline, as_seen_live(summary.detail)
