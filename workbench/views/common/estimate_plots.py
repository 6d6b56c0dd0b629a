"""Each estimate with its interval, if it has one, beside the true value and the logged one."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from bokeh.models import FactorRange, Scatter, Segment, VSpan, VStrip

from workbench.reporting.results import ESTIMATORS, ODD_DATA, interval_text, why_no_interval
from workbench.runs.follower import RunFollower
from workbench.views.common.curves import Overlay, device_of
from workbench.views.common.plot_data import Column, Series, saves_as
from workbench.views.common.plots import (
    BLUE,
    GREY,
    ORANGE,
    add_glyph,
    add_hover,
    add_legend,
    empty_source,
    keep_axes,
    new_plot,
)

_UNITS = {
    "step": ("Reward of one step", "mean at the logged states", ("dm", "ips", "dr")),
    "episode": (
        "Return of an episode",
        "mean discounted return",
        ("episode_dm", "sequential_dr", "weighted_dr", "magic"),
    ),
}
_EXPLANATIONS = {
    "step": "Each estimate of the reward for one action of the policy in a logged state. DM "
    "(direct method) asks a model, IPS (inverse propensity score) reweights the logs, and DR "
    "(doubly robust) does both. A hollow dot has no interval; hover over it for the reason.",
    "episode": "Each estimate of the policy's discounted return, beside the true value. DM "
    "(direct method) asks a model, DR (doubly robust) corrects it by the logs, and MAGIC blends "
    "the two. A hollow dot has no interval; hover over it for the reason.",
}


class EstimatePlot:
    """The estimates of a step's reward or of an episode's return, which share no axis."""

    def __init__(self, per: str, height: int) -> None:
        self._per = per
        self._title, unit, self._names = _UNITS[per]
        labels = FactorRange(*[ESTIMATORS[name] for name in reversed(self._names)])
        self.plot = plot = new_plot(
            self._title, unit, "", height, _EXPLANATIONS[per], y_range=labels
        )
        plot.ygrid.visible = False
        plot.xaxis.ticker.desired_num_ticks = 5
        self._estimates = empty_source("name", "value", "low", "high", "interval", "fill")
        self._true, self._logged = empty_source("value", "low", "high"), empty_source("value")
        add_glyph(
            plot, VStrip, self._true, x0="low", x1="high", color=ORANGE, alpha=0.2, line_color=None
        )
        true = add_glyph(plot, VSpan, self._true, x="value", color=ORANGE, line_width=2.5)
        logged = add_glyph(
            plot, VSpan, self._logged, x="value", color=GREY, line_dash="dashed", line_width=2
        )
        bars = add_glyph(
            plot,
            Segment,
            self._estimates,
            x0="low",
            y0="name",
            x1="high",
            y1="name",
            color=BLUE,
            line_width=3,
        )
        dots = add_glyph(
            plot,
            Scatter,
            self._estimates,
            x="value",
            y="name",
            line_color=BLUE,
            fill_color=BLUE,
            fill_alpha="fill",
            line_width=2,
            size=9,
        )
        add_legend(plot, {"90% interval": bars, "true": true, "logs": logged})
        add_hover(plot, [dots], estimate="@value", interval="@interval")
        self._overlay = Overlay(plot, dots=True)
        self._earlier: Sequence[Any] = ()
        keep_axes(plot, empty=True)
        saves_as(plot, self._series)

    def overlay(self, earlier: Sequence[Any]) -> None:
        """Marks the estimates of earlier runs."""
        self._earlier = earlier
        self._overlay.display(earlier, self._estimates_of)
        keep_axes(self.plot, empty=self._overlay.is_empty and not self._estimates.data["name"])

    def display(self, results: dict[str, Any]) -> None:
        """Draws the estimates in a run's status, or nothing if that has the wrong shape."""
        try:
            self._display(results)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            self._display({})

    def _display(self, results: dict[str, Any]) -> None:
        found = {n: e for n, e in results.get("estimates", {}).items() if n in self._names}
        bounded = np.array([not why_no_interval(*each) for each in found.items()], bool)
        columns = _columns(list(found.values()))
        self._estimates.data = {
            "name": [ESTIMATORS[name] for name in found],
            "value": columns["value"],
            **{end: np.where(bounded, columns[end], np.nan) for end in ("low", "high")},
            "interval": [interval_text(name, each, 3) for name, each in found.items()],
            "fill": (bounded & np.isfinite(columns["low"])).astype(float),
        }
        keep_axes(self.plot, empty=not found and self._overlay.is_empty)
        true = [each for per, each in results.get("true", {}).items() if per == self._per]
        self._true.data = _columns(true)
        logged = [each for per, each in results.get("logged", {}).items() if per == self._per]
        self._logged.data = {"value": _finite(logged)}
        guessed = results.get("support", {}).get("probabilities") == "estimated"
        self.plot.title.text = self._title + " (estimated behaviour)" * guessed

    def _estimates_of(self, run: Any) -> tuple[Any, list[str]]:
        with suppress(*ODD_DATA):
            estimates = run.status["estimates"] if isinstance(run, RunFollower) else {}
            names = [name for name in self._names if name in estimates]
            return _finite([estimates[n]["value"] for n in names]), [ESTIMATORS[n] for n in names]
        return [], []

    def _series(self) -> Iterator[Series]:
        title, unit = self.plot.title.text, self.plot.xaxis[0].axis_label
        ends = {"value": "value", "low": "90% interval, low", "high": "90% interval, high"}
        sources = {"estimate": self._estimates, "true": self._true, "logs": self._logged}
        for name, source in sources.items():
            columns = [
                Column(label, unit, [None if np.isnan(n) else n for n in source.data.get(key, ())])
                for key, label in ends.items()
            ]
            names = source.data.get("name", ())
            yield Series(title, name, columns, names, "estimator" if names else "")
        for run in self._earlier:
            values, names = self._estimates_of(run)
            columns = [Column("value", unit, values)]
            yield Series(title, run.label, columns, names, "estimator", device_of(run))


def _columns(estimates: list[dict[str, Any]]) -> dict[str, Any]:
    keys = ("value", "low", "high")
    return {key: _finite([each.get(key, np.nan) for each in estimates]) for key in keys}


def _finite(values: list[Any]) -> np.ndarray:
    numbers = np.array([float(value) for value in values])
    return np.where(np.isfinite(numbers), numbers, np.nan)
