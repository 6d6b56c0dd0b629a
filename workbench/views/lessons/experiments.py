"""Shows a lesson's experiment: its figures and verdict, and only the controls that it names."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import panel as pn
import panel_material_ui as pmui
from bokeh.models import Line, Scatter

from workbench.auditing.settings import AuditSettings
from workbench.core.errors import InputError
from workbench.core.settings import Settings
from workbench.core.snapshots import AuditSnapshot
from workbench.engine.handle import Status
from workbench.engine.pool import Engine
from workbench.learn.ppo.settings import TrainSettings
from workbench.learn.settings import TrainingSnapshot
from workbench.lessons.experiments.outcome import Chart, ExperimentSnapshot, Outcome
from workbench.reporting.html import finding_cards, table
from workbench.reporting.words import figure
from workbench.runs.follower import RunFollower
from workbench.samplers.catalogue import GALLERY
from workbench.samplers.settings import RandomnessSettings, SamplerSettings
from workbench.views.common.curves import CurvePlot
from workbench.views.common.estimate_plots import EstimatePlot
from workbench.views.common.job_view import STATES, JobView, verdict_of_failure
from workbench.views.common.learning_plots import LearningPlots
from workbench.views.common.plots import (
    BLUE,
    ORANGE,
    RED,
    add_glyph,
    add_legend,
    empty_source,
    fit_log,
    log_axes,
    new_plot,
    plot_row,
)
from workbench.views.common.rollout_plot import RolloutPlot
from workbench.views.common.text import Text, Verdict
from workbench.views.common.validity import Figures, in_place_of_result, is_current
from workbench.views.randomness import RandomnessView
from workbench.views.sampler import SamplerView
from workbench.views.training.scenes.base import ON_POLICY_CURVES

_CONTROLS_ACROSS = 4
_AGAIN = "Run again"
_CURVES = ("return", "entropy", "kl", "clip_fraction")


class ExperimentView(JobView):
    """A view of which a lesson shows only the figures, and whose goals read its measures."""

    question = ""
    reveals = True
    """Whether it may show a script's lines and findings, which would give a mystery away."""

    def measures(self, snapshot: Any) -> dict[str, float]:
        """Returns the measures that `EXPERIMENTS` lists, once they are known."""
        return {"draws": snapshot.draws}

    def controls(self) -> list[Any]:
        return []

    def difference(self) -> str:
        """The line in which the chosen sampler differs from a correct one."""
        broken = GALLERY.get(getattr(self.form.asked, "sampler", ""))
        return f"− {broken.right}\n+ {broken.wrong}" if broken else ""


class Sampling(SamplerView, ExperimentView):
    """The Sampler view, as an experiment."""

    def measures(self, snapshot: Any) -> dict[str, float]:
        if not snapshot.draws:
            return {}
        error, gap = snapshot.errors[-1], snapshot.softmax_gap
        return {"draws": snapshot.draws, "error": error, "softmax_gap": gap}


class Streams(RandomnessView, ExperimentView):
    """The Randomness view, as an experiment."""


class Auditing(ExperimentView):
    """A full audit of a sampler, as an experiment."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        super().__init__(engine, settings)
        self._findings = Text("findings")

    def figures(self) -> list[Any]:
        return [self._findings]

    def draw(self, snapshot: AuditSnapshot) -> None:
        self._findings.show_elements(*finding_cards(snapshot.report.summary()))

    def progress(self, snapshot: AuditSnapshot) -> str:
        return f"{snapshot.progress:.0%}"

    def verdict(self, snapshot: AuditSnapshot) -> Verdict:
        if snapshot.progress < 1:
            return "open", "Auditing.", snapshot.summary
        summary = snapshot.report.summary()
        return summary.tone, summary.headline, summary.reason

    def measures(self, snapshot: AuditSnapshot) -> dict[str, float]:
        return {"all_draws": snapshot.report.data["draws"]} if snapshot.progress == 1 else {}


class Training(ExperimentView):
    """A CartPole run, whose curves lie over those of the learner's run before it."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        super().__init__(engine, settings)
        self._plots = [
            CurvePlot(curve, 185) for curve in ON_POLICY_CURVES if curve.metric in _CURVES
        ]
        self._run: RunFollower | None = None
        self._earlier: list[RunFollower] = []

    def figures(self) -> list[Any]:
        plots = [curve.plot for curve in self._plots]
        hint = Text("hint", "Blue is this run, and orange your run before it.")
        return [plot_row(*plots[:2]), plot_row(*plots[2:]), hint]

    def draw(self, snapshot: TrainingSnapshot) -> None:
        if snapshot.run and snapshot.run != (self._run and self._run.folder):
            self._earlier = [self._run] if self._run else self._earlier
            try:
                self._run = RunFollower(snapshot.run)
            except InputError:  # Somebody has removed the folder.
                self._run = None
        if self._run and self._run.poll():
            for curve in self._plots:
                curve.display(self._run, self._earlier)

    def progress(self, snapshot: TrainingSnapshot) -> str:
        return snapshot.summary

    def verdict(self, snapshot: TrainingSnapshot) -> Verdict:
        report = snapshot.report
        if report.verdict == "fail":
            return verdict_of_failure(report)
        if not report.conclusive:
            return "open", "Learning.", ""
        before, after = report.data["initial_return"], report.data["final_return"]
        return (
            "open",
            "Trained.",
            f"Fresh episodes returned {figure(before)} before and {figure(after)} after.",
        )

    def measures(self, snapshot: TrainingSnapshot) -> dict[str, float]:
        if not (snapshot.report.conclusive and self._run):
            return {}
        seen = {name: [y for _, y in curve.points()] for name, curve in self._run.series.items()}
        found = {
            "final_return": snapshot.report.data["final_return"],
            "largest_kl": max(seen.get("kl", []), default=None),
            "largest_clip_fraction": max(seen.get("clip_fraction", []), default=None),
            "least_entropy": min(seen.get("entropy", []), default=None),
        }
        return {name: value for name, value in found.items() if value is not None}


class Program(ExperimentView):
    """Shows the `Outcome` of any experiment that is written for a lesson."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        super().__init__(engine, settings)
        self._listing, self._findings = Text("code"), Text("findings")
        self._plots, self._tables = pn.Column(sizing_mode="stretch_width"), Text("tables")
        self._learning: LearningPlots | None = None
        self._charts: list[ChartPlot] = []
        self._rollout: RolloutPlot | None = None
        self._estimates: EstimatePlot | None = None

    def figures(self) -> list[Any]:
        return [self._listing, self._tables, self._plots, self._findings]

    def draw(self, snapshot: ExperimentSnapshot) -> None:
        """The last outcome stays on screen until the next one is there."""
        if not (outcome := snapshot.outcome):
            return
        if self.reveals:
            self._listing.show(outcome.listing)
            self._findings.show_elements(*finding_cards(outcome.report.summary()))
        tables = outcome.tables.items()
        self._tables.show_elements(*(table(name, ["", *t.headings], t.rows) for name, t in tables))
        if not self._plots.objects:
            self._build_plots(outcome)
        for plot, chart in zip(self._charts, outcome.charts, strict=True):
            plot.display(chart)
        if self._learning:
            self._learning.display(outcome.report)
        if self._rollout and outcome.rollout:
            self._rollout.display(outcome.rollout)
        if self._estimates:
            self._estimates.display(outcome.report.data)

    def _build_plots(self, outcome: Outcome) -> None:
        self._charts = [ChartPlot(chart) for chart in outcome.charts]
        plots = [chart.plot for chart in self._charts]
        if "learning" in outcome.report.data:
            self._learning = LearningPlots(beside=plots, only=["target"])
            self._plots.append(self._learning)
        elif plots:
            self._plots.append(plot_row(*plots))
        if outcome.rollout:
            self._rollout = RolloutPlot()
            self._plots.append(self._rollout)
        if outcome.has_estimates:
            self._estimates = EstimatePlot("episode", height=250)
            self._plots.append(plot_row(self._estimates.plot))

    def progress(self, snapshot: ExperimentSnapshot) -> str:
        return ""

    def verdict(self, snapshot: ExperimentSnapshot) -> Verdict:
        if not snapshot.outcome:
            return "open", "Measuring.", ""
        if not snapshot.report.checked:
            return "open", "Measured.", snapshot.summary
        summary = snapshot.report.summary()
        return summary.tone, summary.headline, f"{summary.reason} {snapshot.summary}".strip()

    def measures(self, snapshot: ExperimentSnapshot) -> dict[str, float]:
        return snapshot.outcome.measures if snapshot.outcome else {}


_VIEWS: dict[type[Settings], Callable[[Engine, Settings], ExperimentView]] = {
    SamplerSettings: Sampling,
    RandomnessSettings: Streams,
    AuditSettings: Auditing,
    TrainSettings: Training,
}
"""Of the product's own jobs. Every other experiment is a `Program`."""


class ChartPlot:
    """The plot that an experiment's `Chart` describes."""

    def __init__(self, chart: Chart) -> None:
        options = log_axes(chart.log_axes)
        self.plot = plot = new_plot(
            chart.title, chart.x, chart.y, chart.height, chart.explain, **options
        )
        self._sources = [empty_source("x", "y") for _ in chart.traces]
        colours = (BLUE, ORANGE, RED) if len(chart.traces) % 2 else (BLUE, ORANGE) * 2
        drawn = {}
        for at, (trace, source) in enumerate(zip(chart.traces, self._sources, strict=True)):
            look = {"source": source, "color": colours[at]}
            if trace.style == "dots":
                marker = "square" if at % 2 else "circle"
                drawn[trace.label] = add_glyph(
                    plot, Scatter, x="x", y="y", size=8, marker=marker, **look
                )
            else:
                dash = "dashed" if at % 2 else "solid"
                drawn[trace.label] = add_glyph(
                    plot, Line, x="x", y="y", line_width=2, line_dash=dash, **look
                )
        add_legend(plot, drawn, columns=2 if len(drawn) > 3 else None)

    def display(self, chart: Chart) -> None:
        for trace, source in zip(chart.traces, self._sources, strict=True):
            drawable = np.isfinite(trace.y) & ((trace.y > 0) | ("y" not in chart.log_axes))
            source.data = {"x": trace.x, "y": np.where(drawable, trace.y, np.nan)}
        for axis in chart.log_axes:
            columns = (source.data[axis] for source in self._sources)
            fit_log(getattr(self.plot, f"{axis}_range"), *columns)


class RunningExperiment:
    """An experiment with the controls that a lesson shows. It runs again when one changes."""

    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        controls: Mapping[str, list[Any]],
        shows_verdict: bool,
    ) -> None:
        self.view = view = _VIEWS.get(type(settings), Program)(engine, type(settings)())
        self.shows_verdict = shows_verdict
        """If not, only the plots tell what is wrong."""
        view.form.fill(settings.values())
        widgets = [view.form.widgets[name] for name in controls]
        for widget, options in zip(widgets, controls.values(), strict=True):
            if isinstance(widget, pmui.TextAreaInput):
                widget.param.update(rows=1, auto_grow=True, max_rows=6)
            if options:
                labels = {value: label for label, value in widget.options.items()}
                widget.options = {labels[value]: value for value in options}
        self._started_with: Settings | None = None
        self._again = pmui.Button(
            label=_AGAIN,
            variant="outlined",
            size="small",
            margin=(8, 4),
            width=100,
            on_click=self._restart,
        )
        self._status, self._verdict = Text("status"), Text("verdict")
        self._difference = Text("code")
        self._figures = Figures(*view.figures())
        rows = [
            widgets[at : at + _CONTROLS_ACROSS] for at in range(0, len(widgets), _CONTROLS_ACROSS)
        ] or [[]]
        rows[0].append(self._again)
        self._layout = pn.Column(
            *(pn.Row(*row, sizing_mode="stretch_width", margin=(2, 4, 0, 4)) for row in rows),
            self._status,
            self._verdict,
            self._difference,
            self._figures,
            sizing_mode="stretch_width",
        )
        self.status: Status = view.job.status
        """The status that is on screen."""

    @property
    def measures(self) -> dict[str, float]:
        """The measures of the settings on screen, or none while the result is of others."""
        return self.view.measures(self.status.snapshot) if is_current(self.status) else {}

    def refresh(self) -> None:
        view = self.view
        if view.form.asked is not self._started_with:
            self._started_with = view.form.asked
            view.job.run()
        status, drawn = view.job.status, self.status.snapshot
        self.status, snapshot = status, status.snapshot
        parts = [STATES[status.state]]
        if snapshot:
            if snapshot is not drawn or view.reveals != self.shows_verdict:
                view.reveals = self.shows_verdict
                view.draw(snapshot)
            parts += [view.progress(snapshot), snapshot.device]
        self._status.show(" · ".join(filter(None, parts)))
        view.form.mark(status.problem)
        self._figures.follow(status)
        self._difference.show(view.difference() if self.shows_verdict else "")
        if self.shows_verdict or status.problem:
            self._verdict.show_verdict(
                *in_place_of_result(status, _AGAIN) or view.verdict(snapshot)
            )
        else:
            self._verdict.show("")

    def close(self) -> None:
        self.view.close()

    def _restart(self, _: object) -> None:
        self.view.job.reset()
        self.view.job.run()

    def __panel__(self) -> pn.viewable.Viewable:
        return self._layout
