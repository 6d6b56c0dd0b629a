"""The HTML files that commands write: of a report, a run or a comparison, each with its plots."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from workbench.auditing.settings import AuditSettings
from workbench.core.findings import Report
from workbench.engine.pool import Engine
from workbench.formats.contents import Contents
from workbench.inspecting.curves import drawn_series
from workbench.inspecting.snapshots import MAX_SAVED_POINTS, RolloutPicture, SlicePicture
from workbench.reporting import html
from workbench.reporting.html import Element, element, prose, table
from workbench.reporting.results import ODD_DATA
from workbench.reporting.summary import Summary
from workbench.reporting.words import figure
from workbench.runs.comparison import BANDS, Comparison
from workbench.runs.record import Record
from workbench.samplers.checks import BAD_OUTPUT
from workbench.samplers.settings import DrawSettings
from workbench.timing.results import TimingSnapshot
from workbench.views.common.curves import CurvePlot, as_followed, curve_of
from workbench.views.common.job_view import JobView
from workbench.views.common.learning_plots import LearningPlots
from workbench.views.common.log_curves import MAX_CURVES, LogCurves
from workbench.views.common.plot_data import Column, Series, saves_as
from workbench.views.common.plots import plot_rows
from workbench.views.common.rollout_plot import RolloutPlot
from workbench.views.common.text import Text
from workbench.views.debug.layers import LayerHealth
from workbench.views.debug.slices import SlicePlots
from workbench.views.export.html_report import HtmlReport, command_of, device_of_report
from workbench.views.randomness import RandomnessView
from workbench.views.sampler import SamplerView
from workbench.views.timing.race import TimingView
from workbench.views.training.scenes.registry import described

_AUDIT_STEPS = 22
_FATAL = ("kernel.", BAD_OUTPUT.code)


def html_report_of(record: Record, figures: Sequence[Any] = ()) -> HtmlReport:
    report, summary = record.report, record.report.summary()
    learning = LearningPlots()
    learning.display(report)
    saved = _opening(summary, learning, device=device_of_report(report))
    saved.add_figures([*figures, *_curve_rows(record)])
    saved.add(_left_out(len(record.series)))
    if record.health:
        health = LayerHealth()
        try:
            health.display(record.health)
        except ODD_DATA:
            saved.add(element("p", "hint", "The run's health.json is damaged."))
        else:
            saved.add_figures([health])
    numbers = [
        (name.replace("_", " "), f"{value:,}" if isinstance(value, int) else figure(value, 6))
        for name, value in report.data.items()
        if type(value) in (int, float)
    ]
    saved.add_section("Results", table("", (), numbers), *html.listed(summary.tables))
    saved.add_provenance(command_of(record), record.settings, record.versions)
    saved.add_json(report)
    return saved


def html_report_of_comparison(comparison: Comparison, command: str) -> HtmlReport:
    summary, last = comparison.report().summary(), comparison.after[0]
    saved = _opening(summary)
    if bands := comparison.bands:
        from workbench.views.common.holoviews_plots import comparison_grid

        saved.add_section("Curves", element("p", "hint", BANDS))
        curves = [described(name, last.settings.get("preset")) for name in _first(bands)]
        saved.add_figures([comparison_grid(curves, comparison)])
        saved.add(_left_out(len(bands)))
    saved.add_section("Results", *html.listed(summary.tables))
    sides = {"before": comparison.before, "after": comparison.after}
    runs = [(side, run.name, command_of(run)) for side, records in sides.items() for run in records]
    saved.add_section("What was compared", table("", ("Side", "Name", "Command"), runs))
    saved.add_provenance(command, last.settings, last.versions)
    return saved


def _opening(summary: Summary, *figures: Any, device: str = "") -> HtmlReport:
    saved = HtmlReport(summary.title, device)
    saved.add(html.verdict_box(summary.tone, summary.headline, summary.detail))
    saved.add(*html.cards(summary), html.understood(summary))
    saved.add_figures(figures)
    saved.add(*html.unchecked(summary))
    return saved


def _curve_rows(record: Record) -> list[Any]:
    run, preset = as_followed(record), record.settings.get("preset")
    curves = [CurvePlot(described(name, preset), height=200) for name in _first(record.series)]
    for curve in curves:
        curve.display(run)
    return plot_rows([curve.plot for curve in curves])


def _left_out(curves: int) -> Element | None:
    words = f"These are the first {MAX_CURVES} curves. `workbench report --csv` saves all."
    return element("p", "hint", prose(words)) if curves > MAX_CURVES else None


def _first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: "return" not in name)[:MAX_CURVES]


# A command's own plots. A view draws them, as it would in the page.


def audit_figures(settings: AuditSettings, report: Report) -> Iterator[Any]:
    """Runs the sampler again briefly and plots that, since an audit keeps no draws."""
    if settings.names_a_recording or any(f.code.startswith(_FATAL) for f in report.findings):
        return
    values = {name: getattr(settings, name) for name in DrawSettings.fields()}
    with closing(Engine(workers=1)) as engine:
        for kind in (SamplerView, RandomnessView):
            view = kind(engine)
            view.job.configure(view.settings_type.from_values(values))
            yield from _after_some_draws(view)
            view.close()


def _after_some_draws(view: JobView) -> Iterator[Any]:
    seen: list[object] = [None]
    view.job.step()
    while len(seen) <= _AUDIT_STEPS:
        status = view.job.status
        if status.problem:
            yield Text("hint", f"{view.question} No plots: {status.problem.message}")
            return
        if status.state == "finished":
            break
        if status.state == "paused" and status.snapshot is not seen[-1]:
            seen.append(status.snapshot)
            view.job.step()
        time.sleep(0.002)
    snapshot = view.job.status.snapshot
    view.draw(snapshot)
    yield Text("question", view.question)
    yield Text("hint", f"Drawn afresh for these plots: {view.progress(snapshot)}.")
    yield from view.figures()


def timing_figures(snapshot: TimingSnapshot) -> list[Any]:
    with closing(Engine(workers=1)) as engine:
        view = TimingView(engine)
        view.job.exclusive = True  # The command had the machine to itself.
        view.draw(snapshot)
        return view.figures()


def inspection_figures(
    name: str, contents: Contents, part: SlicePicture | None, rollout: RolloutPicture | None
) -> Iterator[Any]:
    if rollout:
        yield (plot := RolloutPlot())
        plot.display(rollout)
    if part:
        yield (plots := SlicePlots())
        plots.display(part)
    if series := drawn_series(contents):
        curves = LogCurves(name, Path(name), series)
        while curves.draw_more():
            pass
        whole = [
            Series(
                curve.title,
                name,
                [Column(metric, curve.unit, each.values)],
                each.steps,
                curve.steps,
            )
            for metric, each in (contents.series or {}).items()
            for curve in [curve_of(metric)]
        ]
        if sum(len(each.x) for each in whole) <= MAX_SAVED_POINTS:
            saves_as(curves, lambda: whole)  # They are at hand, and the file may be gone.
        yield curves
