"""Pictures of what a watched script learns from: its numbers against those that the log gives."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import panel as pn
from bokeh.models import FactorRange, Line, Scatter, Segment

from workbench.core.findings import Report
from workbench.reporting.evidence import first_difference
from workbench.reporting.results import ODD_DATA
from workbench.views.common.plots import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    RED,
    add_glyph,
    add_hover,
    add_legend,
    empty_source,
    new_plot,
    plot_panes,
    short_ticks,
)

_HEIGHT, _MOST_POINTS, _MOST_ROWS = 230, 1000, 8
_ENDS = {
    "": ("goes on", BLUE, "circle"),
    "terminated": ("terminated", RED, "square"),
    "truncated": ("time limit", GREEN, "triangle"),
    "ended": ("ended", PINK, "diamond"),
    "reset": ("only a reset", GREY, "plus"),
}
"""For each way in which a row's step can end: its label, colour and shape."""
_ROWS = "rows"


class _Picture(NamedTuple):
    """A topic's plot. `x` and `y` name columns of its `plot` in the report."""

    title: str
    x: str
    y: str
    x_label: str
    y_label: str
    explain: str


_PICTURES = {
    "target": _Picture(
        "Targets",
        "recomputed",
        "script",
        "recomputed",
        "the script's",
        "Each row's target, against one made again from the logged ends and the script's own "
        "values. Right ones lie on the line.",
    ),
    "advantages": _Picture(
        "Advantages",
        "recomputed",
        "script",
        "recomputed",
        "the script's",
        "Each row's advantage, against one made again from the logged rewards and ends. Right "
        "ones lie on the line.",
    ),
    "direction": _Picture(
        "Weights",
        "returns",
        "weight",
        "return",
        "weight",
        "How hard the loss pushes each row's action up, against how well that action turned out. "
        "A healthy cloud rises to the right.",
    ),
}


class _Point(NamedTuple):
    """A row of a picture. `logged` is the value that `y` should have, where that is drawn too."""

    x: Any
    y: float
    end: str
    logged: float = math.nan


class LearningPlots:
    """The plots of a report's `data.learning`, and of its first finding with offending rows.

    Each is built when it first has points, and is hidden while it has none. They follow the plots
    in `beside`, and `only` keeps to some topics.
    """

    def __init__(self, beside: Sequence[Any] = (), only: Sequence[str] = ()) -> None:
        self._topics = only or (*_PICTURES, _ROWS)
        self._plots: dict[str, _Points] = {}
        self._holders: dict[str, pn.Column] = {}
        self._row = pn.Row(*map(_held, beside), sizing_mode="stretch_width")

    def display(self, report: Report | None) -> None:
        for topic in self._topics:
            points, label = list[_Point](), ""
            with suppress(*ODD_DATA):  # A damaged picture is left out.
                if report and topic == _ROWS:
                    label, points = _offending(report)
                elif report:
                    points = _plotted(report.data["learning"][topic]["plot"], _PICTURES[topic])
            if points and topic not in self._plots:
                self._plots[topic] = _Rows() if topic == _ROWS else _Cloud(_PICTURES[topic])
                self._holders[topic] = _held(self._plots[topic].plot)
            if topic in self._plots:
                self._plots[topic].display(points, label)
                self._holders[topic].visible = bool(points)
                if self._holders[topic] not in self._row.objects:
                    self._row.append(self._holders[topic])

    def __panel__(self) -> pn.viewable.Viewable:
        return self._row


def _held(plot: Any) -> pn.Column:
    return pn.Column(*plot_panes(plot), sizing_mode="stretch_width")


def _number(value: Any, index: int = 0) -> float:
    value = value[index] if isinstance(value, list) else value
    return math.nan if value is None else float(value)


def _drawable(points: Iterable[_Point]) -> list[_Point]:
    return [point for point in points if math.isfinite(point.y) and point.end in _ENDS]


def _plotted(plot: Mapping[str, Any], picture: _Picture) -> list[_Point]:
    columns = (plot[name][:_MOST_POINTS] for name in (picture.x, picture.y, "end"))
    points = (_Point(_number(x), _number(y), end) for x, y, end in zip(*columns, strict=True))
    return _drawable(point for point in points if math.isfinite(point.x))


def _offending(report: Report) -> tuple[str, list[_Point]]:
    """Gives what was compared, and its rows. Of a vector, the first number that differs counts."""
    shown = (f.evidence for f in report.findings if "compared" in f.evidence)
    evidence = next((each for each in shown if each.get("rows")), {})
    rows, points = evidence["rows"][:_MOST_ROWS], {}
    several = any(row["environment"] for row in rows)
    for row in rows:
        step = f"{row['step']:d}" + f"/{row['environment']:d}" * several
        script, logged = (_number(row[key], first_difference(row)) for key in ("script", "logged"))
        points[step] = _Point(step, script, row["end"], logged)
    return str(evidence["compared"])[:40], _drawable(points.values())


class _Points:
    """A scatter plot whose colours and shapes tell how each row's step ended."""

    def __init__(self, plot: Any, guides: dict[str, Any]) -> None:
        self.plot, self._drawn = plot, list[_Point]()
        self._sources = {end: empty_source("x", "y") for end in _ENDS}
        marks = {
            label: add_glyph(
                plot,
                Scatter,
                self._sources[end],
                x="x",
                y="y",
                color=colour,
                marker=marker,
                size=9 if end else 7,
                fill_alpha=0.8 if end else 0.45,
            )
            for end, (label, colour, marker) in _ENDS.items()
        }
        plot.yaxis.formatter = short_ticks()
        add_legend(plot, marks | guides, columns=3)
        add_hover(plot, [*marks.values()], x="@x", y="@y")

    def display(self, points: list[_Point], label: str) -> None:
        if str(points) == str(self._drawn):  # As text, since a NaN equals nothing.
            return
        self._drawn = points
        for (end, source), item in zip(self._sources.items(), self.plot.legend.items, strict=False):
            own = [point for point in points if point.end == end]
            source.data = {"x": [point.x for point in own], "y": [point.y for point in own]}
            item.visible = bool(own)
        self._draw_guides(points, label)

    def _draw_guides(self, points: list[_Point], label: str) -> None:
        raise NotImplementedError


class _Cloud(_Points):
    """One of the script's numbers against one from the log, and the line where they are equal."""

    def __init__(self, picture: _Picture) -> None:
        plot = new_plot(picture.title, picture.x_label, picture.y_label, _HEIGHT, picture.explain)
        plot.xaxis.formatter = short_ticks()
        self._equal, guides = empty_source("x"), {}
        if picture.x == "recomputed":
            guides["equal"] = add_glyph(
                plot, Line, self._equal, x="x", y="x", color=ORANGE, line_width=2
            )
        super().__init__(plot, guides)

    def _draw_guides(self, points: list[_Point], label: str) -> None:
        across = sorted(point.x for point in points)
        self._equal.data = {"x": across[:1] + across[-1:]}


class _Rows(_Points):
    """For each offending row, a stroke from the script's number to the logged one."""

    def __init__(self) -> None:
        explain = (
            "A mark is what the script trained on, and its bar what the log holds for that step. "
            "The finding has these rows as a table."
        )
        plot = new_plot("Offending rows", "step", "", _HEIGHT, explain, x_range=FactorRange())
        self._pairs = pairs = empty_source("x", "script", "logged")
        add_glyph(plot, Segment, pairs, x0="x", x1="x", y0="script", y1="logged", color=GREY)
        bar: dict[str, Any] = {"marker": "dash", "size": 18, "line_width": 3, "color": ORANGE}
        super().__init__(
            plot, {"logged": add_glyph(plot, Scatter, pairs, x="x", y="logged", **bar)}
        )

    def _draw_guides(self, points: list[_Point], label: str) -> None:
        steps = [point.x for point in points]
        self.plot.x_range.factors = steps
        self.plot.xaxis.axis_label = "step" + "/environment" * any("/" in step for step in steps)
        self.plot.yaxis.axis_label = label.replace("$", "")  # Bokeh would read $$…$$ as TeX.
        self._pairs.data = {
            "x": steps,
            "script": [point.y for point in points],
            "logged": [point.logged for point in points],
        }
