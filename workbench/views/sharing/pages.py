"""What goes on the sheet of a report, a run, or a comparison."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from workbench.core.files import strict_json
from workbench.core.findings import Report, by_cause
from workbench.inspecting.tables import tables
from workbench.runs.comparison import Comparison
from workbench.runs.record import Record
from workbench.views.comparison import (
    BANDS,
    BandPlot,
    changed_findings,
    differences,
    verdict_of_comparison,
)
from workbench.views.curves import CurvePlot
from workbench.views.finding_cards import ODD_EVIDENCE, cards
from workbench.views.plots import plot_rows
from workbench.views.report_pane import headline_of, reason_of
from workbench.views.scenes.registry import described
from workbench.views.sharing.sheet import Sheet, style
from workbench.views.tables import listed
from workbench.views.text import Element, element, prose, table
from workbench.views.watched import LayerHealth

MAX_CURVES = 60


def notebook_html(report: Report) -> str:
    """No script, so that it also shows in a notebook that is not trusted."""
    heading = element("div", "question", _title(report))
    parts = heading, _verdict(report), *cards(report.findings), *_coverage(report)
    return style() + element("div", "workbench-report", *parts).html


def record_sheet(record: Record, figures: Sequence[Any] = ()) -> Sheet:
    report = record.report
    sheet = Sheet(_title(report))
    sheet.add(_verdict(report), *cards(report.findings))
    sheet.add_figures([*figures, *curve_rows(record.series, record.settings.get("preset"))])
    sheet.add(_left_out(len(record.series)))
    if record.health:
        health = LayerHealth()
        try:
            health.display(record.health)
        except ODD_EVIDENCE:
            sheet.add(element("p", "hint", "The run's health.json is damaged."))
        else:
            sheet.add_figures([health])
    sheet.add_section("Results", *_results(report), *_coverage(report))
    sheet.add_provenance(record.command, record.settings, record.versions)
    sheet.add(in_full(report))
    return sheet


def comparison_sheet(comparison: Comparison, command: str) -> Sheet:
    before, after = comparison.names
    sheet = Sheet(f"{before} → {after}")
    tone, headline, detail = verdict_of_comparison(comparison)
    sheet.add(element("div", f"verdict {tone}", element("b", "", headline), f" {detail}"))
    sheet.add(*changed_findings(comparison), differences(comparison))
    if bands := comparison.bands:
        sheet.add_section("Curves", element("p", "hint", BANDS))
        preset = comparison.after[0].settings.get("preset")
        plots = [BandPlot(described(name, preset)) for name in _first(bands)]
        for each in plots:
            each.display(bands[each.curve.metric])
        sheet.add_figures(plot_rows([each.plot for each in plots]))
        sheet.add(_left_out(len(bands)))
    runs = [
        (side, r.name, r.command) for side in ("before", "after") for r in getattr(comparison, side)
    ]
    sheet.add_section("What was compared", table("", ("Side", "Name", "Command"), runs))
    last = comparison.after[0]
    sheet.add_provenance(command, last.settings, last.versions)
    return sheet


def curve_rows(series: Mapping[str, Any], preset: object = None) -> list[Any]:
    """Of thinned series, from a run or from another program's log."""
    plots = []
    for name in _first(series):
        curve = CurvePlot(described(name, preset), height=200)
        curve.display(_Curves(series), [], redo=False)  # type: ignore[arg-type]
        plots.append(curve.plot)
    return plot_rows(plots)


class _Curves:
    name = ""

    def __init__(self, series: Mapping[str, Any]) -> None:
        self.series = series


def in_full(report: Report) -> Element:
    text = element("div", "code", strict_json(report.to_dict(), indent=1))
    return element("details", "", element("summary", "", "The whole report, as JSON"), text)


def _title(report: Report) -> str:
    return f"{report.command} {report.target}, on {report.device}"


def _verdict(report: Report) -> Element:
    tone, headline = headline_of(report)
    state = report.data.get("state")
    detail = f" {reason}" if (reason := reason_of(report)) else ""
    detail += f" The run is {state}." if state and not reason else ""
    return element("div", f"verdict {tone}", element("b", "", headline), detail)


def _results(report: Report) -> Iterator[Element | None]:
    numbers = [
        (name.replace("_", " "), f"{value:,}" if isinstance(value, int) else f"{value:.6g}")
        for name, value in report.data.items()
        if type(value) in (int, float)
    ]
    yield table("", (), numbers)
    with suppress(*ODD_EVIDENCE):
        yield from listed(tables(report.data))


def _coverage(report: Report) -> Iterator[Element | None]:
    yield element("p", "hint", f"Checked: {', '.join(report.checked)}.") if report.checked else None
    yield table("Not checked", ("What", "Why"), by_cause(report.not_checked))


def _left_out(curves: int) -> Element | None:
    words = f"These are the first {MAX_CURVES} curves. `workbench report --csv` saves all."
    return element("p", "hint", prose(words)) if curves > MAX_CURVES else None


def _first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: "return" not in name)[:MAX_CURVES]
