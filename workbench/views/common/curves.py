"""The curves of a run: which of its series are drawn, and each one's plot over earlier runs."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import panel_material_ui as pmui
from bokeh.models import Line, MultiLine, Range1d, Scatter

from workbench.inspecting.snapshots import Thinned
from workbench.runs.series import ThinnedSeries
from workbench.views.common.followed_logs import Followed
from workbench.views.common.form import FULL_WIDTH
from workbench.views.common.plots import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    RED,
    add_glyph,
    add_hover,
    empty_source,
    explain_plot,
    keep_axes,
    new_plot,
    short_ticks,
    whole_ticks,
)

OVERLAY_COLOURS = (ORANGE, GREEN, PINK, GREY)


def shortened(name: str, most: int = 30) -> str:
    """Shortens a name for a title or an axis. It keeps the numbers and the end, which differ."""
    path, last = re.split(r"(?s)(?=[^./]*\Z)", name[-500:], maxsplit=1)
    for letters in (4, 2, 1):
        if len(name) > most:
            name = re.sub(rf"([^\W\d_]{{{letters}}})[^\W\d_]+", r"\1", path) + last
    name = name if len(name) <= most else f"{name[:6]}…{name[7 - most :]}"
    return re.sub(r"([$\\])", "\\1\u200b", name)  # Bokeh would typeset what looks like TeX.


class Curve(NamedTuple):
    """How to title and explain one metric."""

    metric: str
    title: str
    unit: str
    steps: str = "steps"
    explain: str = ""

    @property
    def explanation(self) -> str:
        return self.explain or f"What the run logged as {self.metric}. A cross marks NaN or ∞."


def curve_axes(curve: Curve, height: int) -> Any:
    plot = new_plot(shortened(curve.title), curve.steps, curve.unit, height, curve.explanation)
    plot.xaxis.formatter = plot.yaxis.formatter = short_ticks()
    whole_ticks(plot.xaxis)
    plot.xaxis.major_label_standoff = 0
    plot.xaxis.ticker.desired_num_ticks = plot.yaxis.ticker.desired_num_ticks = 4
    return plot


def entitle(plot: Any, curve: Curve, remark: str) -> None:
    is_as_logged = curve.title == curve.metric
    title = shortened(curve.title, 25) if is_as_logged else shortened(curve.title)
    plot.title.text = title + f" ({remark})" * bool(remark)
    plot.title.tags = [curve.title]  # in full, for the CSV


class CurvePlot:
    """One metric of a run, over the same metric of earlier runs."""

    def __init__(self, curve: Curve, height: int) -> None:
        self.curve = curve
        self.plot = plot = curve_axes(curve, height)
        self._earlier = empty_source("xs", "ys", "colour", "run")
        self._shown = empty_source("x", "y")
        self._marks = empty_source("x", "value", "count", "run")
        self.overlays = add_glyph(
            plot, MultiLine, self._earlier, xs="xs", ys="ys", color="colour", alpha=0.8
        )
        self.line = add_glyph(plot, Line, self._shown, x="x", y="y", color=BLUE, line_width=2)
        # Non-finite points have no height, so they are marked along the top.
        plot.extra_y_ranges = {"marks": Range1d(0, 1)}
        marks = add_glyph(
            plot,
            Scatter,
            self._marks,
            x="x",
            y=0.94,
            marker="x",
            color=RED,
            size=11,
            line_width=2.5,
        )
        marks.y_range_name = "marks"
        self._newest = empty_source("x", "y")
        add_glyph(plot, Scatter, self._newest, x="x", y="y", color=BLUE, size=5)
        plot.y_range.renderers = [self.overlays, self.line]
        keep_axes(plot, empty=True)
        add_hover(plot, [self.line], step="@x{0,0}", value="@y")
        add_hover(plot, [self.overlays], run="@run")
        add_hover(plot, [marks], run="@run", step="@x{0,0}", value="@value", points="@count")

    def switch_to(self, curve: Curve) -> None:
        self.curve = curve
        self.plot.xaxis.axis_label, self.plot.yaxis.axis_label = curve.steps, curve.unit
        explain_plot(self.plot, curve.explanation)

    def display(self, run: Followed | None, earlier: Sequence[Followed], redo: bool) -> None:
        """Draws the run, and with `redo` the earlier runs too."""
        x, y = self._points(run)
        self._shown.data = {"x": x, "y": y}
        self._newest.data = {"x": x[-1:], "y": y[-1:]}
        if redo:
            curves = [self._points(other) for other in earlier]
            self._earlier.data = {
                "xs": [x for x, _ in curves],
                "ys": [y for _, y in curves],
                "colour": list(OVERLAY_COLOURS[: len(earlier)]),
                "run": [other.label for other in earlier],
            }
        keep_axes(self.plot, empty=not (len(x) or any(map(len, self._earlier.data["xs"]))))
        marks = [
            (step, str(value), count, source.label)
            for source in filter(None, (run, *earlier))
            for step, value, count in self._series(source).marks()
        ]
        self._marks.data = {name: [m[i] for m in marks] for i, name in enumerate(self._marks.data)}
        count, missing = self._series(run).nonfinite, bool(run and not len(x))
        entitle(self.plot, self.curve, f"{count:,} NaN or ∞" if count else "no points" * missing)

    def _series(self, run: Followed | None) -> ThinnedSeries | Thinned:
        name = run and same_metric(self.curve.metric, run.series)
        return run.series[name] if run and name else ThinnedSeries()

    def _points(self, run: Followed | None) -> tuple[np.ndarray, np.ndarray]:
        x, y = np.array(self._series(run).points(), dtype=np.float64).reshape(-1, 2).T
        return x, y


PLOTS = 9
NO_CURVE = Curve("", "", "", "")
# With more series than plots, those whose names hold one of these words are drawn first.
_INTERESTING = ("return", "rew", "loss", "grad", "entropy", "kl")
_STEPS = "optimiser steps"
_WATCHERS = {
    "episode_return": (
        "Episode return",
        "sum of rewards",
        "environment steps",
        "What each episode collected, as the environment gave it; it should rise.",
    ),
    "loss": ("Loss", "value", _STEPS, "What this line called backward on; in RL it need not fall."),
    "grad_norm": (
        "Gradient norm",
        "at the step",
        _STEPS,
        "The length of the gradient that the optimiser used. Steady growth comes before a NaN.",
    ),
    "entropy": (
        "Entropy",
        "nats",
        _STEPS,
        "How undecided the policy is. If it falls to 0 early, the agent stops exploring.",
    ),
    "deviation": (
        "Policy's σ",
        "geometric mean",
        _STEPS,
        "The size of the policy's noise. If it falls to 0 early, the agent stops exploring.",
    ),
}


class CurveChoice:
    """Decides which of a run's series are drawn: the visitor's choice, or else the likeliest."""

    def __init__(self) -> None:
        self.control = pmui.MultiChoice(
            label="Curves (or else the likeliest)",
            max_items=PLOTS,
            visual_size="small",
            **FULL_WIDTH,
        )
        self._asked: object = None
        self._curves: list[Curve] = []

    def curves(self, run: Followed | None, ours: tuple[Curve, ...]) -> list[Curve]:
        """Returns a curve for each plot, the large one first."""
        asked = run, run and len(run.series), ours, list(self.control.value)
        if asked != self._asked:  # Among hundreds of series, this is too slow for every poll.
            self._asked, self._curves = asked, self._choose(run, ours)
        return self._curves

    def _choose(self, run: Followed | None, ours: tuple[Curve, ...]) -> list[Curve]:
        known = [same_metric(curve.metric, run.series) for curve in ours] if run else []
        ranked = sorted(run.series, key=_rank) if run else []
        names = list(dict.fromkeys([*filter(None, known), *ranked]))
        if run and run.manifest.get("command") == "watch":
            names = ranked
        chosen = self._offer(names)
        if run is None or run.manifest.get("command") == "train":
            named = {curve.metric: curve for curve in ours}
            curves = [named.get(name) or curve_of(name) for name in chosen] or list(ours)
        else:
            curves = [curve_of(name) for name in chosen or names]
        return [*curves, *[NO_CURVE] * PLOTS][:PLOTS]

    def among(self, names: Iterable[str]) -> list[str]:
        ranked = sorted(names, key=_rank)
        return (self._offer(ranked) or ranked)[:PLOTS]

    def _offer(self, names: list[str]) -> list[str]:
        """Offers these series in the control, and returns the chosen ones."""
        if names != self.control.options:
            self.control.options = names
        return [name for name in self.control.value if name in names]


def _rank(name: str) -> int:
    words = (i for i, word in enumerate(_INTERESTING) if word in name.lower())
    return next(words, len(_INTERESTING))


def curve_of(name: str) -> Curve:
    kind, at, place = name.partition("@")
    if at and kind in _WATCHERS:
        title, *rest = _WATCHERS[kind]
        return Curve(name, title if place == "env" else f"{title}, {place}", *rest)
    return Curve(name, name, "value")


# What other programs call our metrics, the likeliest first.
# A name matches by its ending, after any slash.
_ALIASES = {
    "return": "return ep_rew_mean episodic_return episode_return_mean episode_reward_mean "
    "mean_reward rewards/step averagereturn episode_return@env reward r results",
    "policy_loss": "policy_loss policy_gradient_loss surrogate a_loss actor_loss",
    "value_loss": "value_loss vf_loss value_function c_loss critic_loss",
    "entropy": "entropy",
    "kl": "kl approx_kl",
    "clip_fraction": "clip_fraction clipfrac",
    "explained_variance": "explained_variance vf_explained_var",
    "grad_norm": "grad_norm grad_gnorm",
    "steps_per_second": "steps_per_second fps sps total_fps",
}


def same_metric(metric: str, names: Collection[str]) -> str | None:
    """The name among `names` of the series that measures what `metric` does."""
    if metric in names:
        return metric
    if any(name.endswith("/return") for name in names) and "sampler_evidence" in names:
        return None  # A run of ours with roles: one role's curve never stands in for another's.
    for aliases in map(str.split, _ALIASES.values()):
        if any(_is(metric, alias) for alias in aliases):
            return next((name for alias in aliases for name in names if _is(name, alias)), None)
    return None


def _is(name: str, alias: str) -> bool:
    return f"/{name.lower()}".endswith(f"/{alias}")
