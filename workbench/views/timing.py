"""The Timing view."""

from typing import Any

import panel_material_ui as pmui

from workbench.core.snapshots import counted, duration
from workbench.engine.pool import Engine
from workbench.reporting.html import table
from workbench.reporting.summary import Tone
from workbench.timing.results import CaseResult, TimingSnapshot
from workbench.timing.settings import (
    BY_ACTIONS,
    BY_ENVS,
    BY_THREADS,
    CARTPOLE_CONTENDERS,
    SAMPLER_CONTENDERS,
    TimingSettings,
)
from workbench.views.common.job_view import JobView
from workbench.views.common.plots import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    RED,
    add_hover,
    add_legend,
    empty_source,
    fit_log,
    log_axes,
    new_plot,
    plot_row,
)
from workbench.views.common.text import Text, Verdict
from workbench.views.visitors import is_local

_LOOKS = (
    (BLUE, "circle"),
    (ORANGE, "square"),
    (RED, "diamond"),
    (PINK, "triangle"),
    (GREEN, "inverted_triangle"),
    (GREY, "star"),
)
_COLUMNS = {
    "Ours is": "The ratio of the two median times, for the same work in the same run.",
    "Median": "The middle of the timed rounds, which one slow round does not move.",
    "Quartiles": "Half of the rounds took between these two times.",
    "First call": "The first call also compiles or loads, so it is kept out of the median.",
}


class TimingView(JobView):
    """Plots our kernels' times beside their peers', and lists every timing."""

    question = "How fast are our kernels, beside what you would otherwise use?"
    settings_type = TimingSettings
    runs_unasked = False

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, exclusive=is_local())
        self._sweeps = [
            SweepPlot(
                "Sampling, 4 actions",
                BY_THREADS,
                SAMPLER_CONTENDERS,
                "Time for one call as threads are added; the flat part on the left is the "
                "cost of the call itself, and lower is faster.",
            ),
            SweepPlot(
                "Sampling, 10,000 threads",
                BY_ACTIONS,
                SAMPLER_CONTENDERS,
                "Time for one call as each thread's row of probabilities grows longer; "
                "lower is faster.",
            ),
            SweepPlot(
                "CartPole step",
                BY_ENVS,
                CARTPOLE_CONTENDERS,
                "Time to step that many CartPole environments once; lower is faster.",
            ),
        ]
        self._bar = pmui.LinearProgress(value=0, sizing_mode="stretch_width", margin=(4, 8))
        self._comparisons, self._details = Text("comparisons"), Text("details")
        self._results: tuple[CaseResult, ...] | None = None

    def controls(self) -> list[Any]:
        return [
            self.pair("threads", "rounds"),
            self.pair("max_elements", "ppo_seeds"),
            self.pair("samplers", "cartpole"),
            Text(
                "hint",
                "Contenders take turns. Dots are medians and whiskers quartiles. The first call, "
                "which compiles or loads, and a warm-up are not counted.\n\n`Categorical` and "
                "`multinomial` are torch's own samplers; a cumsum compares a uniform number with "
                "each row's running sum.",
            ),
        ]

    def figures(self) -> list[Any]:
        plots = plot_row(*(sweep.plot for sweep in self._sweeps))
        return [self._bar, plots, self._comparisons, self._details]

    def progress(self, snapshot: TimingSnapshot) -> str:
        return " · ".join(filter(None, [snapshot.summary, counted(snapshot.threads, "CPU thread")]))

    def verdict(self, snapshot: TimingSnapshot) -> Verdict:
        if self.job.exclusive:
            conditions = "Timings are taken with all other jobs paused."
        else:
            conditions = "Contended: other jobs keep running, because only the host may pause them."
        if not snapshot.results:
            waiting = self.job.status.state == "paused"
            return "open", "Press Run to time." if waiting else "Timing.", conditions
        report = snapshot.report
        notes = [*(finding.message for finding in report.findings), *report.not_checked.values()]
        clean = self.job.exclusive and not notes
        tone: Tone = "warn" if not clean else "pass" if report.conclusive else "open"
        return tone, "Timed.", " ".join(filter(None, [report.reason, conditions, *notes]))

    def draw(self, snapshot: TimingSnapshot) -> None:
        if snapshot.results == self._results:
            return
        self._results = snapshot.results
        self._bar.value = round(100 * snapshot.progress)
        for sweep in self._sweeps:
            sweep.display(snapshot.results)
        label = snapshot.device + ("" if self.job.exclusive else ", contended")
        comparisons = table(
            f"Speed-ups on {label}",
            ("Work", "Ours", "Against", "Theirs", "Ours is"),
            (
                (
                    row.work,
                    duration(row.ours.median),
                    row.rival,
                    duration(row.theirs.median),
                    row.speed,
                )
                for row in snapshot.comparisons
            ),
            _COLUMNS,
        )
        details = table(
            "Every timing",
            ("Work", "Contender", "On", "Median", "Quartiles", "First call"),
            (
                (
                    result.work,
                    timing.contender,
                    timing.device,
                    duration(timing.median),
                    timing.quartiles,
                    duration(timing.first_call),
                )
                for result in snapshot.results
                for timing in result.timings
            ),
            _COLUMNS,
        )
        self._comparisons.show_elements(comparisons)
        self._details.show_elements(details)


class SweepPlot:
    """A log-log plot of each contender's time per call, along one axis of size."""

    def __init__(self, title: str, axis: str, contenders: tuple[str, ...], explain: str) -> None:
        self._axis = axis
        self.plot = plot = new_plot(
            title, axis, "µs per call", height=310, explain=explain, **log_axes("xy")
        )
        self._sources = {
            name: empty_source("x", "median", "low", "high", "on") for name in contenders
        }
        dots = {}
        for (name, source), (colour, marker) in zip(self._sources.items(), _LOOKS, strict=False):
            plot.line("x", "median", source=source, color=colour, line_width=1.5)
            plot.segment("x", "low", "x", "high", source=source, color=colour, line_width=3)
            dots[name] = plot.scatter(
                "x", "median", source=source, color=colour, marker=marker, size=7, name=name
            )
        add_legend(plot, dots, columns=2)
        add_hover(
            plot, list(dots.values()), contender="$name", on="@on", median="@median{0,0.0} µs"
        )

    def display(self, results: tuple[CaseResult, ...]) -> None:
        swept = sorted(
            (r for r in results if self._axis in r.sweeps), key=lambda r: r.sweeps[self._axis]
        )
        for name, source in self._sources.items():
            timings = [t for result in swept for t in result.timings if t.contender == name]
            source.data = {
                "x": [result.sweeps[self._axis] for result in swept],
                "on": [timing.device for timing in timings],
                **{
                    key: [1e6 * getattr(t, key) for t in timings]
                    for key in ("median", "low", "high")
                },
            }
        data = [source.data for source in self._sources.values()]
        fit_log(self.plot.x_range, data[0]["x"])
        fit_log(self.plot.y_range, *(columns[key] for columns in data for key in ("low", "high")))
