"""A watched script's own draws, in the plots of the Sampler and Randomness views."""

from statistics import NormalDist
from typing import Any

import numpy as np
import panel as pn

from workbench.auditing.snapshots import Bars, PooledMap
from workbench.auditing.statistics.count_bounds import frequency_band
from workbench.auditing.statistics.sequential import ALPHA
from workbench.core.findings import Report
from workbench.views.common.plots import explain_plot, plot_row
from workbench.views.common.stack import Stack
from workbench.views.common.text import Text
from workbench.views.randomness import StreamPlots
from workbench.views.sampler import DensityPlots, FrequencyPlots


class SamplingPlots:
    """Shows nothing, and builds nothing, until a report has figures on the script's sampling."""

    def __init__(self) -> None:
        self._heading = Text("question", "Your script's sampling")
        self._parts: dict[type, tuple[Any, pn.Row]] = {}
        self._top, self._below = Stack(), Stack()
        self._drawn: object = None

    def display(self, report: Report | None) -> None:
        learning = report.data.get("learning", {}) if report else {}
        figures = learning.get("sampling", {}).get("plot")
        if figures == self._drawn:
            return
        self._drawn = figures
        if figures:
            self._top.show(self._heading, self._draw_counts(figures))
            self._below.show(self._draw_streams(figures))
        else:
            self._top.show()
            self._below.show()

    def _part(self, kind: type, *arguments: str) -> tuple[Any, pn.Row]:
        if kind not in self._parts:
            plots = kind(*arguments)
            self._parts[kind] = plots, plot_row(*plots.plots)
        return self._parts[kind]

    def _draw_counts(self, figures: dict[str, Any]) -> pn.Row:
        counts, expected = (np.array(figures[name], float) for name in ("counts", "expected"))
        draws, probs = int(counts.sum()), expected / expected.sum()
        # Rows with different probabilities vary less than equal ones would, so the band holds.
        band = frequency_band(probs, draws, ALPHA / len(counts))
        bars = Bars(int(figures["actions_per_bar"]), counts, counts / draws, probs, *band)
        if figures["gaussian"]:
            plots, row = self._part(DensityPlots)
            edges = np.array([NormalDist().inv_cdf(n / len(counts)) for n in range(1, len(counts))])
            plots.display(bars, edges, edges, "(action − mean) / deviation")
            drawn = "The noise in the script's actions, under the standard normal's density"
        else:
            plots, row = self._part(FrequencyPlots)
            plots.display(bars, f"{draws:,} draws")
            drawn = "How often each action was drawn, beside the mean probability that it had"
        explain_plot(plots.plots[0], f"{drawn}; each bar should end inside the grey band.")
        return row

    def _draw_streams(self, figures: dict[str, Any]) -> pn.Row:
        plots, row = self._part(StreamPlots, "environment")
        latest, pairs, worst, means = (
            np.array(figures[name], np.float32)
            for name in ("latest", "correlations", "worst_lags", "mean_lags")
        )
        plots.display_actions(latest, len(latest), len(figures["counts"]))
        rows, columns = np.meshgrid(*map(np.arange, pairs.shape), indexing="ij")
        pooled = PooledMap((len(pairs), len(pairs)), (1, 1), pairs, rows, columns)
        plots.display_pairs(pooled, float(figures["correlation_bound"]))
        plots.display_lags(worst, means, float(figures["lag_bound"]))
        return row

    def __panel__(self) -> pn.viewable.Viewable:
        return pn.Column(self._top, self._below, sizing_mode="stretch_width", margin=0)
