"""A SAC run: its actions against their bounds, Q against the return, and the optimal policy."""

from typing import Any

import numpy as np
import panel as pn
from bokeh.models import Line, Quad, Range1d, Scatter, Segment

from workbench.core.snapshots import Array
from workbench.learn.sac.settings import PLOTS
from workbench.runs.follower import RunFollower
from workbench.views.common.curves import Curve, Overlay
from workbench.views.common.plots import (
    BLUE,
    GREY,
    RED,
    add_glyph,
    add_hover,
    add_legend,
    empty_source,
    keep_axes,
    new_plot,
    plot_row,
)
from workbench.views.common.text import Text
from workbench.views.training.scenes.base import Scene, curve_among, document_of

MAX_POINTS = 2000
_CURVES = (
    Curve(
        "return",
        "Return",
        "reward per episode",
        explain="Of the latest episodes, which explore; it should rise, and then level off.",
    ),
    Curve(
        "saturation",
        "Saturation",
        "share at a bound",
        explain="Actions at a bound pass almost no gradient, so near 1 is trouble.",
    ),
    Curve(
        "log_prob",
        "Log-probability",
        "nats, one agent",
        explain="With α learned, it settles near minus the target entropy.",
    ),
    Curve(
        "alpha",
        "Temperature α",
        "reward per nat",
        explain="It rises while the policy explores too little, and else falls.",
    ),
    Curve(
        "q",
        "Mean Q",
        "discounted reward",
        explain="The batch's mean should level off near the discounted return.",
    ),
    Curve(
        "critic_loss",
        "Critic loss",
        "squared error",
        explain="Of Q against its targets; steady growth means divergence.",
    ),
    Curve(
        "policy_loss",
        "Policy loss",
        "α ln p − Q",
        explain="It mostly mirrors Q, and need not go to 0.",
    ),
    Curve(
        "steps_per_second",
        "Speed",
        "steps per second",
        explain="Over all agents; it dips where the watcher looks on.",
    ),
)


class SacScene(Scene):
    """The scene of a SAC run, drawn from the plots that it stores at checkpoints."""

    hint = (
        "A planted pitfall runs faulty code, and the checks that guard your own scripts find it. "
        "Return is lower while exploring than in the final evaluation."
    )

    def __init__(self) -> None:
        self._drawn: object = None
        self._reading = Text("hint")
        self._bars, self._bounds = empty_source("left", "right", "share"), empty_source("x")
        self._actions = plot = new_plot(
            "Actions against their bounds",
            "action",
            "share",
            215,
            "Actions should not pile up at a bound, unless that is best.",
        )
        bars = add_glyph(
            plot, Quad, self._bars, left="left", right="right", top="share", bottom=0, color=BLUE
        )
        plot.extra_y_ranges = {"full": Range1d(0, 1)}
        bounds = add_glyph(
            plot, Segment, self._bounds, x0="x", y0=0, x1="x", y1=1, color=RED, line_width=2
        )
        bounds.y_range_name = "full"
        add_legend(plot, {"explored": bars, "bounds": bounds})
        add_hover(plot, [bars], share="@share{0.0%}")

        self._pairs, self._diagonal = empty_source("realised", "q"), empty_source("x")
        self._values = plot = new_plot(
            "Q against realised return",
            "realised return",
            "Q",
            215,
            "A good critic lies near the diagonal; above it, it overestimates.",
        )
        pairs = add_glyph(
            plot, Scatter, self._pairs, x="realised", y="q", color=BLUE, size=4, alpha=0.5
        )
        diagonal = add_glyph(plot, Line, self._diagonal, x="x", y="x", color=GREY, line_width=2)
        add_legend(plot, {"one step": pairs, "equal": diagonal})

        self._choices = empty_source("z", "learned", "optimal")
        self._policy = plot = new_plot(
            "Policy beside the optimum",
            "modelled / true stress",
            "action",
            215,
            "Once it has learned, the dots lie on the line.",
        )
        optimal = add_glyph(plot, Line, self._choices, x="z", y="optimal", color=GREY, line_width=3)
        learned = add_glyph(
            plot, Scatter, self._choices, x="z", y="learned", color=BLUE, size=4, alpha=0.6
        )
        add_legend(plot, {"learned": learned, "optimal": optimal})
        self._overlays = {
            self._actions: (Overlay(self._actions), _outline),
            self._values: (Overlay(self._values, dots=True), _values),
            self._policy: (Overlay(self._policy, dots=True), _policy),
        }
        self._actions.y_range.renderers = [bars, self._overlays[self._actions][0].renderer]
        for plot in self._overlays:
            plot.xaxis.ticker.desired_num_ticks = plot.yaxis.ticker.desired_num_ticks = 4
            keep_axes(plot, empty=True)

    @classmethod
    def describe(cls, metric: str) -> Curve | None:
        return curve_among(_CURVES, metric)

    def curves(self, run: RunFollower | None) -> tuple[Curve, ...]:
        return _CURVES

    def figures(self) -> list[Any]:
        plots = plot_row(self._actions, self._values, self._policy)
        return [pn.Column(plots, self._reading, sizing_mode="stretch_width")]

    def display(self, run: RunFollower | None, grew: bool) -> None:
        stored = [(each, document_of(each, PLOTS)) for each in (run, *self.earlier)]
        if stored == self._drawn:
            return
        self._drawn, document = stored, stored[0][1]
        parts = (self._draw_actions, self._draw_values, self._draw_policy)
        self._reading.show(" ".join(filter(None, (draw(document) for draw in parts))))
        for plot, (overlay, points) in self._overlays.items():
            overlay.display(self.earlier, lambda run: points(document_of(run, PLOTS)))  # noqa: B023
            keep_axes(plot, empty=overlay.is_empty and not len(points(document)[0]))

    def _draw_actions(self, document: dict[str, Any]) -> str:
        shares, edges, scaled = _bins(document)
        self._bars.data = {"left": edges[:-1], "right": edges[1:], "share": shares}
        self._bounds.data = {"x": edges[[0, -1]] if len(shares) else []}
        self._actions.xaxis.axis_label = "action, scaled to ±1" if scaled else "action"
        updates = document.get("updates")
        return f"Fresh episodes after {updates:,} updates." if isinstance(updates, int) else ""

    def _draw_values(self, document: dict[str, Any]) -> str:
        realised, q = _values(document)
        self._pairs.data = {"realised": realised, "q": q}
        if not len(q):
            self._diagonal.data = {"x": []}
            return ""
        both = np.concatenate([realised, q])
        self._diagonal.data = {"x": [both.min(), both.max()]}
        return (
            f"Q averages {q.mean():.3g}, and the discounted returns that followed "
            f"{realised.mean():.3g}, entropy bonus included."
        )

    def _draw_policy(self, document: dict[str, Any]) -> str:
        z, learned, optimal = _columns(document.get("policy"), "z", "learned", "optimal")
        order = z.argsort()
        self._choices.data = {"z": z[order], "learned": learned[order], "optimal": optimal[order]}
        self._policy.visible = "policy" in document or not document
        if not len(z):
            return ""
        return (
            f"The policy's actions are {np.abs(learned - optimal).mean():.2g} from the optimum's."
        )


def _bins(document: dict[str, Any]) -> tuple[Array, Array, bool]:
    """Returns the shares of the actions, their bins' edges, and whether those are scaled to ±1."""
    (shares,), (bounds,) = _columns(document, "shares"), _columns(document, "bounds")
    scaled = len(bounds) != 2
    low, high = (-1.0, 1.0) if scaled else bounds
    return shares, np.linspace(low, high, len(shares) + 1), scaled


def _outline(document: dict[str, Any]) -> list[Array]:
    shares, edges, _ = _bins(document)
    return [(edges[:-1] + edges[1:]) / 2, shares]


def _values(document: dict[str, Any]) -> list[Array]:
    return _columns(document, "realised", "q")


def _policy(document: dict[str, Any]) -> list[Array]:
    return _columns(document.get("policy"), "z", "learned")


def _columns(document: Any, *names: str) -> list[Array]:
    """Returns the named lists, equally long and without non-finite rows, or else empty ones."""
    try:
        table = np.array([document[name][:MAX_POINTS] for name in names], dtype=np.float64)
    except (KeyError, TypeError, ValueError, OverflowError):
        table = np.empty(0)
    if table.ndim != 2:
        return [np.empty(0) for _ in names]
    return list(table[:, (np.abs(table) < 1e100).all(0)])
