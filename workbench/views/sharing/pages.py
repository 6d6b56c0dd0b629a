"""What goes on the sheet of a report, a run, or a comparison."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bokeh.models import NumeralTickFormatter

from workbench.files import strict_json
from workbench.findings import Finding, Report
from workbench.inspecting.tables import tables
from workbench.runs.comparison import Band, Comparison
from workbench.runs.record import Record
from workbench.views.curve_choice import curve_of
from workbench.views.curves import Curve, CurvePlot, without_maths
from workbench.views.finding_cards import cards
from workbench.views.layer_health import LayerHealth
from workbench.views.plots import BLUE, ORANGE, add_legend, new_plot, plot_row
from workbench.views.report_pane import headline_of
from workbench.views.scenes.registry import scene_type
from workbench.views.sharing.sheet import Sheet, style, table
from workbench.views.text import Element, element

MAX_CURVES = 60
_IN_A_ROW = 3
_ODD_EVIDENCE = (KeyError, TypeError, ValueError, AttributeError, IndexError)


def notebook_html(report: Report) -> str:
    """No script, so that it also shows in a notebook that is not trusted."""
    heading = element("div", "question", _title(report))
    parts = heading, _verdict(report), *finding_cards(report.findings), *_coverage(report)
    return style() + element("div", "workbench-report", *parts).html


def record_sheet(record: Record, figures: Sequence[Any] = ()) -> Sheet:
    report = record.report
    sheet = Sheet(_title(report))
    sheet.add(_verdict(report), *finding_cards(report.findings))
    sheet.add_figures([*figures, *curve_rows(record.series, record.settings.get("preset"))])
    sheet.add(_left_out(len(record.series)))
    if record.health:
        health = LayerHealth()
        try:
            health.display(record.health)
        except _ODD_EVIDENCE:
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
    groups = {
        "Findings that came": comparison.came,
        "Findings that went": comparison.went,
        "Findings whose check did not run again": comparison.unchecked,
        "Findings that stayed": comparison.stayed,
    }
    came, went, _, stayed = map(len, groups.values())
    tone, _ = headline_of(comparison.report())
    sheet.add(
        element("div", f"verdict {tone}", f"Findings: {came} came, {went} went, {stayed} stayed.")
    )
    for heading, findings in groups.items():
        sheet.add_section(heading, *finding_cards(findings))
    rows = [(name, *pair) for name, pair in comparison.differences.items()]
    same = element("p", "", "None.")
    sheet.add_section("Settings that differ", table("", ("", "Before", "After"), rows) or same)
    if bands := comparison.bands:
        hint = (
            "A line is the mean over a side's runs, and its band spans the lowest to the highest."
        )
        sheet.add_section("Curves", element("p", "hint", hint))
        preset = comparison.after[0].settings.get("preset")
        plots = [_band_plot(_curve(name, preset), bands[name]) for name in _first(bands)]
        sheet.add_figures(_in_rows(plots))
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
        curve = CurvePlot(_curve(name, preset), height=200)
        curve.display(_Curves(series), [], redo=False)  # type: ignore[arg-type]
        plots.append(curve.plot)
    return list(_in_rows(plots))


class _Curves:
    name = ""

    def __init__(self, series: Mapping[str, Any]) -> None:
        self.series = series


def finding_cards(findings: Sequence[Finding]) -> Iterator[Element]:
    """A stored finding's evidence may be of any shape. Its words are shown all the same."""
    for found in findings:
        try:
            yield from cards([found])
        except _ODD_EVIDENCE:
            yield from cards(
                [Finding(found.code, found.severity, str(found.message), str(found.fix))]
            )


def in_full(report: Report) -> Element:
    text = element("div", "code", strict_json(report.to_dict(), indent=1))
    return element("details", "", element("summary", "", "The whole report, as JSON"), text)


def _title(report: Report) -> str:
    return f"{report.command} {report.target}, on {report.device}"


def _verdict(report: Report) -> Element:
    tone, headline = headline_of(report)
    state = report.data.get("state")
    detail = f" The run is {state}." if state else ""
    return element("div", f"verdict {tone}", element("b", "", headline), detail)


def _results(report: Report) -> Iterator[Element | None]:
    numbers = [
        (name.replace("_", " "), f"{value:,}" if isinstance(value, int) else f"{value:.6g}")
        for name, value in report.data.items()
        if type(value) in (int, float)
    ]
    yield table("", (), numbers)
    try:
        listed = tables(report.data)
    except _ODD_EVIDENCE:
        return
    for title, (headings, rows) in listed.items():
        yield table(title.capitalize(), ["name", *headings], rows)


def _coverage(report: Report) -> Iterator[Element | None]:
    yield element("p", "hint", f"Checked: {', '.join(report.checked)}.") if report.checked else None
    yield table("Not checked", ("What", "Why"), report.not_checked.items())


def _left_out(curves: int) -> Element | None:
    words = f"These are the first {MAX_CURVES} curves. The CSV of `--csv` has all."
    return element("p", "hint", words) if curves > MAX_CURVES else None


def _first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: "return" not in name)[:MAX_CURVES]


def _curve(name: str, preset: object) -> Curve:
    return scene_type(preset).describe(name) or curve_of(name)


def _in_rows(plots: list[Any]) -> Iterator[Any]:
    for first in range(0, len(plots), _IN_A_ROW):
        yield plot_row(*plots[first : first + _IN_A_ROW])


def _band_plot(curve: Curve, sides: tuple[Band | None, Band | None]) -> Any:
    plot = new_plot(without_maths(curve.title), curve.steps, curve.unit, explain=curve.explain)
    lines = {}
    looks = ("before", ORANGE, "dashed"), ("after", BLUE, "solid")
    for band, (label, colour, dash) in zip(sides, looks, strict=True):
        if band:
            columns = {key: value for key, value in band._asdict().items() if key != "runs"}
            shade = plot.varea(
                "steps", "lowest", "highest", source=columns, color=colour, alpha=0.2
            )
            source = {"source": shade.data_source, "color": colour}
            label += f" ({band.runs} runs)" * (band.runs > 1)
            lines[label] = plot.line("steps", "mean", line_width=2, line_dash=dash, **source)
            if len(band.steps) == 1:
                plot.scatter("steps", "mean", **source)
    plot.xaxis.formatter = NumeralTickFormatter(format="0.[0]a")
    add_legend(plot, lines)
    return plot
