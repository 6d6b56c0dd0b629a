"""One metric of a run, over those of earlier runs."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from bokeh.models import Range1d

from workbench.inspecting.snapshots import Thinned
from workbench.runs.series import ThinnedSeries
from workbench.views.followed_logs import Followed
from workbench.views.metric_names import same_metric
from workbench.views.plots import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    RED,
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
    """For a title or an axis. Long names differ in their numbers and their ends, which stay."""
    path, last = re.split(r"(?s)(?=[^./]*\Z)", name[-500:], maxsplit=1)
    for letters in (4, 2, 1):
        if len(name) > most:
            name = re.sub(rf"([^\W\d_]{{{letters}}})[^\W\d_]+", r"\1", path) + last
    name = name if len(name) <= most else f"{name[:6]}…{name[7 - most :]}"
    return re.sub(r"([$\\])", "\\1\u200b", name)  # Bokeh would typeset what looks like TeX.


class Curve(NamedTuple):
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
    def __init__(self, curve: Curve, height: int) -> None:
        self.curve = curve
        self.plot = plot = curve_axes(curve, height)
        self._earlier = empty_source("xs", "ys", "colour", "run")
        self._shown = empty_source("x", "y")
        self._marks = empty_source("x", "value", "count", "run")
        self.overlays = plot.multi_line("xs", "ys", source=self._earlier, color="colour", alpha=0.8)
        self.line = plot.line("x", "y", source=self._shown, color=BLUE, line_width=2)
        # Non-finite points have no height, so they are marked along the top.
        plot.extra_y_ranges = {"marks": Range1d(0, 1)}
        marks = plot.scatter(
            "x", 0.94, source=self._marks, y_range_name="marks", marker="x", color=RED, size=11
        )
        marks.glyph.line_width = 2.5
        self._newest = empty_source("x", "y")
        plot.scatter("x", "y", source=self._newest, color=BLUE, size=5)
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
        """`redo` also redraws the earlier runs."""
        x, y = self._points(run)
        self._shown.data = {"x": x, "y": y}
        self._newest.data = {"x": x[-1:], "y": y[-1:]}
        if redo:
            curves = [self._points(other) for other in earlier]
            self._earlier.data = {
                "xs": [x for x, _ in curves],
                "ys": [y for _, y in curves],
                "colour": list(OVERLAY_COLOURS[: len(earlier)]),
                "run": [other.name for other in earlier],
            }
        keep_axes(self.plot, empty=not (len(x) or any(map(len, self._earlier.data["xs"]))))
        marks = [
            (step, str(value), count, source.name)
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
