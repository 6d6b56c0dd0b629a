"""Each estimate with its interval, beside the true value and the logged one."""

from typing import Any

import numpy as np
from bokeh.models import FactorRange

from workbench.inspecting.tables import ESTIMATORS
from workbench.views.plots import (
    BLUE,
    GREY,
    ORANGE,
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
    "(doubly robust) does both. The intervals of IPS and DR should cross the true value.",
    "episode": "Each estimate of the policy's discounted return, beside the true value. DM "
    "(direct method) asks a model, DR (doubly robust) corrects it by the logs, and MAGIC blends "
    "the two. Episode DM and MAGIC lean on the models, so their intervals are too narrow.",
}


class EstimatePlot:
    """One for each unit, since a step's reward and an episode's return share no axis."""

    def __init__(self, per: str, height: int) -> None:
        self._per = per
        self._title, unit, self._names = _UNITS[per]
        labels = FactorRange(*[ESTIMATORS[name] for name in reversed(self._names)])
        self.plot = plot = new_plot(
            self._title, unit, "", height, _EXPLANATIONS[per], y_range=labels
        )
        plot.ygrid.visible = False
        plot.xaxis.ticker.desired_num_ticks = 5
        self._estimates = empty_source("name", "value", "low", "high")
        self._true, self._logged = empty_source("value", "low", "high"), empty_source("value")
        plot.vstrip("low", "high", source=self._true, color=ORANGE, alpha=0.2, line_color=None)
        true = plot.vspan("value", source=self._true, color=ORANGE, line_width=2.5)
        logged = plot.vspan(
            "value", source=self._logged, color=GREY, line_dash="dashed", line_width=2
        )
        plot.segment(
            "low", "name", "high", "name", source=self._estimates, color=BLUE, line_width=3
        )
        dots = plot.scatter("value", "name", source=self._estimates, color=BLUE, size=9)
        add_legend(plot, {"90% interval": dots, "true": true, "logs": logged})
        add_hover(plot, [dots], estimate="@value", interval="@low to @high")
        keep_axes(plot, empty=True)

    def display(self, results: dict[str, Any]) -> None:
        """`results` is a run's status. One of the wrong shape shows nothing."""
        try:
            self._display(results)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            self._display({})

    def _display(self, results: dict[str, Any]) -> None:
        found = {n: e for n, e in results.get("estimates", {}).items() if n in self._names}
        self._estimates.data = {
            "name": [ESTIMATORS[name] for name in found],
            **{k: _finite([each[k] for each in found.values()]) for k in ("value", "low", "high")},
        }
        keep_axes(self.plot, empty=not found)
        true = [each for per, each in results.get("true", {}).items() if per == self._per]
        value, error = (_finite([each[k] for each in true]) for k in ("value", "standard_error"))
        self._true.data = {
            "value": value,
            "low": value - 1.645 * error,
            "high": value + 1.645 * error,
        }
        logged = [each for per, each in results.get("logged", {}).items() if per == self._per]
        self._logged.data = {"value": _finite(logged)}
        guessed = results.get("support", {}).get("probabilities") == "estimated"
        self.plot.title.text = self._title + " (estimated behaviour)" * guessed


def _finite(values: list[Any]) -> np.ndarray:
    numbers = np.array([float(value) for value in values])
    return np.where(np.isfinite(numbers), numbers, np.nan)
