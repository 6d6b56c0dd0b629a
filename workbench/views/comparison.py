"""A comparison's verdict, findings and curves, for the page and for a report alike."""

from typing import Any

from workbench.core.snapshots import counted
from workbench.runs.comparison import Band, Comparison
from workbench.views.curves import Curve, curve_axes, entitle
from workbench.views.finding_cards import folded_cards
from workbench.views.plots import BLUE, ORANGE, add_hover, add_legend, empty_source
from workbench.views.report_pane import headline_of, reason_of
from workbench.views.text import Element, Verdict, element, table

BANDS = "A line is the mean over a side's runs, and its band spans the lowest to the highest."

_LOOKS = {"before": (ORANGE, "dashed"), "after": (BLUE, "solid")}
_COLUMNS = ("steps", "mean", "lowest", "highest")


def verdict_of_comparison(comparison: Comparison) -> Verdict:
    came, went, stayed = map(len, (comparison.came, comparison.went, comparison.stayed))
    report = comparison.report()
    headline = f"Findings: {came} came, {went} went, {stayed} stayed."
    ends = [
        f"{band.mean[-1]:.4g} {side}"
        for side, band in zip(_LOOKS, comparison.bands.get("return", ()), strict=False)
        if band
    ]
    detail = [reason_of(report), f"The return ends at {' and '.join(ends)}." * bool(ends)]
    return headline_of(report)[0], headline, " ".join(filter(None, detail))


def differences(comparison: Comparison) -> Element:
    rows = [(name, *pair) for name, pair in comparison.differences.items()]
    listed = table("Settings that differ", ("", "Before", "After"), rows)
    return listed or element("p", "hint", "No setting differs.")


def changed_findings(comparison: Comparison) -> list[Element]:
    groups = {
        "Findings that came": comparison.came,
        "Findings that went": comparison.went,
        "Findings whose check did not run again": comparison.unchecked,
        "Findings that stayed": comparison.stayed,
    }
    return [
        part
        for heading, findings in groups.items()
        if findings
        for part in (element("h2", "", heading), *folded_cards(findings))
    ]


class BandPlot:
    def __init__(self, curve: Curve) -> None:
        self.curve, self.plot = curve, curve_axes(curve, 215)
        self._sources = [empty_source(*_COLUMNS) for _ in _LOOKS]
        self._dots: list[Any] = []
        lines = {}
        for source, (side, (colour, dash)) in zip(self._sources, _LOOKS.items(), strict=True):
            look = {"source": source, "color": colour}
            self.plot.varea("steps", "lowest", "highest", alpha=0.2, **look)
            lines[side] = self.plot.line("steps", "mean", line_width=2, line_dash=dash, **look)
            self._dots.append(self.plot.scatter("steps", "mean", **look))
        add_legend(self.plot, lines)
        tips = {"step": "@steps{0,0}", "mean": "@mean", "band": "@lowest to @highest"}
        add_hover(self.plot, list(lines.values()), **tips)

    def display(self, bands: tuple[Band | None, Band | None]) -> None:
        spoiled = []
        for at, (side, band) in enumerate(zip(_LOOKS, bands, strict=True)):
            self._sources[at].data = {name: getattr(band, name, []) for name in _COLUMNS}
            self._dots[at].visible = bool(band and len(band.steps) == 1)  # too few for a line
            label = f"{side}, {counted(band.runs, 'run')}" if band else f"{side}: none"
            self.plot.legend[0].items[at].label = {"value": label}
            spoiled += [f"{band.nonfinite:,} {side}"] if band and band.nonfinite else []
        entitle(self.plot, self.curve, f"NaN or ∞: {', '.join(spoiled)}" if spoiled else "")
