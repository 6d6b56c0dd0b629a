"""The curves of a run: which of its series are drawn, and each one's plot over earlier runs."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import panel_material_ui as pmui
from bokeh.models import Line, MultiLine, Range1d, Scatter

from workbench.inspecting.snapshots import Thinned
from workbench.reporting.words import figure
from workbench.runs.folder import REPORT
from workbench.runs.follower import RunFollower
from workbench.runs.record import Record
from workbench.runs.series import ThinnedSeries, aligned
from workbench.views.common.followed_logs import Followed
from workbench.views.common.form import FULL_WIDTH
from workbench.views.common.plot_data import Column, Origin, Series, saves_as, title_of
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


class Overlay:
    """Earlier runs in one plot, as lines or as dots, each in its own colour."""

    def __init__(self, plot: Any, dots: bool = False) -> None:
        self._plot, self._dots = plot, dots
        self._drawn: list[tuple[Followed, Any, Any]] = []
        self._source = source = empty_source("xs", "ys", "colour", "run")
        if dots:
            look: dict[str, Any] = {"x": "xs", "y": "ys", "marker": "diamond", "size": 7}
            self.renderer = add_glyph(plot, Scatter, source, color="colour", alpha=0.6, **look)
        else:
            look = {"xs": "xs", "ys": "ys"}
            self.renderer = add_glyph(plot, MultiLine, source, color="colour", alpha=0.8, **look)
        add_hover(plot, [self.renderer], run="@run")
        saves_as(self.renderer, self._series)

    @property
    def is_empty(self) -> bool:
        return not any(len(x) for _, x, _ in self._drawn)

    def display(self, earlier: Sequence[Followed], points: Callable[[Any], Sequence[Any]]) -> None:
        """`points` gives a run's x and y, which are empty if it has no data for this plot."""
        self._drawn = [(run, x, y) for run in earlier for x, y in [points(run)]]
        rows: list[tuple[Any, ...]] = [
            (x, y, colour, run.label)
            for (run, x, y), colour in zip(self._drawn, OVERLAY_COLOURS, strict=False)
        ]
        if self._dots:
            rows = [(*dot, *rest) for x, y, *rest in rows for dot in zip(x, y, strict=True)]
        self._source.data = {name: [r[i] for r in rows] for i, name in enumerate(self._source.data)}

    def _series(self) -> Iterator[Series]:
        title = title_of(self._plot)
        x_unit, unit = (axis[0].axis_label for axis in (self._plot.xaxis, self._plot.yaxis))
        for run, x, y in self._drawn:
            yield Series(title, run.label, [Column(title, unit, y)], x, x_unit, device_of(run))


def as_followed(record: Record) -> Any:
    """Gives a stored run the form in which curves are drawn from it."""
    manifest = {"device": record.report.device}
    return SimpleNamespace(
        label=record.name, folder=record.folder, series=record.series, manifest=manifest
    )


def device_of(run: Followed) -> str:
    """A watched script's device is known only to its report."""
    report = run.document(REPORT) if isinstance(run, RunFollower) else {}
    return str(report.get("device") or run.manifest.get("device", ""))


def curve_series(
    curve: Curve, runs: Iterable[Followed], like: Collection[str] = ()
) -> Iterator[Series]:
    """Yields each run's points of a curve for a CSV file, which fetches those thinned away."""
    for run in runs:
        if not (name := name_in(run, curve, like)):
            continue
        thinned = run.series[name]
        drawn = [*map(tuple, thinned.points()), *(mark[:2] for mark in thinned.marks())]
        x, y = np.array(sorted(drawn, key=lambda point: point[0])).reshape(-1, 2).T
        origin = Origin(run.folder, run.manifest.get("command") == "log", name, thinned.count)
        yield Series(
            *(
                curve.title,
                run.label,
                [Column(name, curve.unit, y)],
                x,
                curve.steps,
                device_of(run),
            ),
            origin=origin if len(x) < thinned.count else None,
        )


class CurvePlot:
    """One metric of a run, over the same metric of earlier runs."""

    def __init__(self, curve: Curve, height: int) -> None:
        self.curve = curve
        self.plot = plot = curve_axes(curve, height)
        self._runs: list[Followed] = []
        self._like: Collection[str] = ()
        self._overlaid: object = None
        saves_as(plot, lambda: curve_series(self.curve, self._runs, self._like))
        self._shown = empty_source("x", "y")
        self._marks = empty_source("x", "value", "count", "run")
        self._earlier = Overlay(plot)
        self.overlays = self._earlier.renderer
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
        add_hover(plot, [marks], run="@run", step="@x{0,0}", value="@value", points="@count")

    def switch_to(self, curve: Curve) -> None:
        self.curve = curve
        self.plot.xaxis.axis_label, self.plot.yaxis.axis_label = curve.steps, curve.unit
        explain_plot(self.plot, curve.explanation)

    def display(self, run: Followed | None, earlier: Sequence[Followed] = ()) -> None:
        self._runs = [*filter(None, (run, *earlier))]
        self._like = next((each.series for each in self._runs if each.series), ())
        x, y = self._points(run)
        self._shown.data = {"x": x, "y": y}
        self._newest.data = {"x": x[-1:], "y": y[-1:]}
        overlaid = [(other, other.label, self._series(other)) for other in earlier]
        stamp = [
            (other, name, each.count and (id(each), each.count)) for other, name, each in overlaid
        ]
        if stamp != self._overlaid:
            self._overlaid = stamp
            self._earlier.display(earlier, self._points)
        keep_axes(self.plot, empty=not len(x) and self._earlier.is_empty)
        marks = [
            (step, figure(value), count, source.label)
            for source in self._runs
            for step, value, count in self._series(source).marks()
        ]
        self._marks.data = {name: [m[i] for m in marks] for i, name in enumerate(self._marks.data)}
        count, missing = self._series(run).nonfinite, bool(run and not len(x))
        entitle(self.plot, self.curve, f"{count:,} NaN or ∞" if count else "no points" * missing)

    def _series(self, run: Followed | None) -> ThinnedSeries | Thinned:
        name = run and name_in(run, self.curve, self._like)
        return run.series[name] if run and name else ThinnedSeries()

    def _points(self, run: Followed | None) -> tuple[np.ndarray, np.ndarray]:
        x, y = np.array(self._series(run).points(), dtype=np.float64).reshape(-1, 2).T
        return x, y


PLOTS = 9
NO_CURVE = Curve("", "", "", "", "No curve has been logged.")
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
        "L2 norm",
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
        self._awaited: list[str] = []
        """What a link has chosen, until the run's series have been read."""

    @property
    def value(self) -> str:
        """The choice, for a link, with one name in each line."""
        return "\n".join(self.control.value or self._awaited)

    @value.setter
    def value(self, text: str) -> None:
        self._awaited, self._asked = text.splitlines()[:PLOTS], None

    def curves(self, run: Followed | None, ours: tuple[Curve, ...]) -> list[Curve]:
        """Returns a curve for each plot, the large one first."""
        asked = run, run and len(run.series), ours, list(self.control.value)
        if asked != self._asked:  # Among hundreds of series, this is too slow for every poll.
            self._asked, self._curves = asked, self._choose(run, ours)
        return self._curves

    def _choose(self, run: Followed | None, ours: tuple[Curve, ...]) -> list[Curve]:
        known = [same_metric(curve.metric, run.series) for curve in ours] if run else []
        ranked = likeliest_first(run.series) if run else []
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
        ranked = likeliest_first(names)
        return (self._offer(ranked) or ranked)[:PLOTS]

    def _offer(self, names: list[str]) -> list[str]:
        """Offers these series in the control, and returns the chosen ones."""
        if names != self.control.options:
            self.control.options = names
        if awaited := [name for name in self._awaited if name in names]:
            self.control.value, self._awaited = awaited, []
        return [name for name in self.control.value if name in names]


def likeliest_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=_rank)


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


def name_in(run: Followed, curve: Curve, like: Collection[str]) -> str | None:
    """What `run` calls a curve of the run whose series are named `like`."""
    if "@" in curve.metric and (own := aligned(run.series, like).get(curve.metric)):
        return own
    return same_metric(curve.metric, run.series)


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
