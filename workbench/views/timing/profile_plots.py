"""The plots of one profile, or of two: the split, the phases over time, and the rate over time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import panel as pn
from bokeh.models import FixedTicker, Line, Quad, Range1d, Scatter, VBar

from workbench.reporting.profiled import PHASES, Profile
from workbench.views.common.plot_data import Column, Series, saves_as
from workbench.views.common.plots import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    add_glyph,
    add_hover,
    add_legend,
    empty_source,
    new_plot,
    plot_row,
    short_ticks,
)

SPLIT, OVER_TIME, RATE, PER_STEP = (
    "Split into phases",
    "Phases over time",
    "Steps a second",
    "Time for one step",
)
BEFORE, AFTER = "Before", "After"
_OF_PHASES = dict(zip(PHASES, (GREEN, BLUE, PINK, GREY), strict=True))
_OF_SIDES = {BEFORE: ORANGE, AFTER: BLUE}
_TIME, _SHARE = "seconds since the warm-up", "% of the time"
_HEIGHT = 190


class Drawn(NamedTuple):
    """A profile, with its series' name and the device that it ran on."""

    name: str
    device: str
    profile: Profile

    def times(self) -> tuple[Any, Any]:
        """Gives the start and the end of each period, from the first one's start."""
        edges = np.array([(p.start, p.end) for p in self.profile.timeline]).reshape(-1, 2)
        starts, ends = (edges - edges[:1, :1].sum()).T
        return starts, ends


class PhaseBars:
    """A bar for each phase. With two `sides` they are in pairs, and coloured by their side."""

    def __init__(self, title: str, explain: str, sides: Sequence[str] = ()) -> None:
        self.plot = plot = new_plot(
            title, "phase", "", _HEIGHT, explain, x_range=Range1d(-0.5, len(PHASES) - 0.5)
        )
        plot.xaxis.ticker = FixedTicker(ticks=list(range(len(PHASES))))
        plot.xaxis.major_label_overrides = dict(enumerate(PHASES))
        plot.xgrid.visible, plot.y_range.start = False, 0
        plot.yaxis.formatter = short_ticks()
        self._colours = [[_OF_SIDES[side]] * len(PHASES) for side in sides]
        self._colours = self._colours or [list(_OF_PHASES.values())]
        self._width = 0.8 / len(self._colours)
        self._sources = [empty_source("x", "top", "colour", "phase") for _ in self._colours]
        bars = [
            add_glyph(plot, VBar, source, "colour", x="x", top="top", width=self._width)
            for source in self._sources
        ]
        if sides:
            add_legend(plot, dict(zip(sides, bars, strict=True)))
        add_hover(plot, bars, phase="@phase", value="@top{0,0.[00]}")
        self._series: list[Series] = []
        saves_as(plot, lambda: self._series)

    def display(
        self, drawn: Sequence[Drawn], unit: str, values: Callable[[Profile], dict[str, float]]
    ) -> None:
        self.plot.yaxis.axis_label, self._series = unit, []
        for at, (name, device, profile) in enumerate(drawn):
            tops = list(values(profile).values())
            self._sources[at].data = {
                "x": np.arange(len(PHASES)) + (at - (len(drawn) - 1) / 2) * self._width,
                "top": tops,
                "colour": self._colours[at],
                "phase": list(PHASES),
            }
            columns = [Column(self.plot.name.lower(), unit, tops)]
            self._series.append(Series(self.plot.name, name, columns, PHASES, "phase", device))


class PhasesOverTime:
    """Each period's shares, stacked. The gaps are the time that is left out."""

    def __init__(self, title: str = OVER_TIME) -> None:
        explain = "Each period's time, by phase. A gap is the profiler's own, or compilation."
        self.plot = plot = new_plot(title, _TIME, _SHARE, _HEIGHT, explain, y_range=Range1d(0, 100))
        plot.x_range.range_padding = 0
        columns = "left", "right", "bottom", "top", "share", "phase"
        self._sources = {phase: empty_source(*columns) for phase in PHASES}
        edges: dict[str, Any] = {edge: edge for edge in columns[:4]}
        blocks = {
            phase: add_glyph(plot, Quad, source, _OF_PHASES[phase], **edges)
            for phase, source in self._sources.items()
        }
        add_legend(plot, blocks)
        add_hover(plot, list(blocks.values()), phase="@phase", share="@share{0}%")
        self._series: list[Series] = []
        saves_as(plot, lambda: self._series)

    def display(self, drawn: Drawn) -> None:
        self._series, (left, right) = [], drawn.times()
        periods, bottom = [_percent(p.phases) for p in drawn.profile.timeline], np.zeros(len(left))
        for phase, source in self._sources.items():
            share = np.array([period[phase] for period in periods])
            edges = {"left": left, "right": right, "bottom": bottom, "top": bottom + share}
            source.data = edges | {"share": share, "phase": [phase] * len(share)}
            bottom = bottom + share
            seconds = [period.phases[phase] for period in drawn.profile.timeline]
            columns = [Column("share", _SHARE, share), Column("time", "s", seconds)]
            self._series.append(Series(self.plot.name, phase, columns, right, _TIME, drawn.device))


class Rates:
    """The steps a second of each period, for one profile or for both `sides`."""

    def __init__(self, title: str = RATE, sides: Sequence[str] = ()) -> None:
        explain = "Each period's rate. It is level if the training's speed is steady."
        self.plot = plot = new_plot(title, _TIME, "", _HEIGHT, explain)
        plot.y_range.start, plot.yaxis.formatter = 0, short_ticks()
        colours = [_OF_SIDES[side] for side in sides] or [BLUE]
        self._sources = [empty_source("x", "y") for _ in colours]
        lines, dots = [], []
        for source, colour in zip(self._sources, colours, strict=True):
            lines.append(add_glyph(plot, Line, source, colour, x="x", y="y", line_width=2))
            dots.append(add_glyph(plot, Scatter, source, colour, x="x", y="y", size=3))
        if sides:
            add_legend(plot, dict(zip(sides, lines, strict=True)))
        add_hover(plot, dots, seconds="@x{0.0}", rate="@y{0,0.[0]}")
        self._series: list[Series] = []
        saves_as(plot, lambda: self._series)

    def display(self, drawn: Sequence[Drawn]) -> None:
        units = dict.fromkeys(each.profile.unit for each in drawn)
        self.plot.yaxis.axis_label, self._series = f"{' or '.join(units)} / s", []
        for source, each in zip(self._sources, drawn, strict=True):
            x, y = each.times()[1], [period.steps_per_second for period in each.profile.timeline]
            source.data = {"x": x, "y": y}
            columns = [Column("rate", f"{each.profile.unit} per second", y)]
            self._series.append(Series(self.plot.name, each.name, columns, x, _TIME, each.device))


class ProfilePlots:
    """The three plots of one profile."""

    def __init__(self) -> None:
        self._split = PhaseBars(SPLIT, "The steady state's time, without warm-up and compilation.")
        self._phases, self._rate = PhasesOverTime(), Rates()

    def display(self, drawn: Drawn) -> None:
        self._split.display([drawn], _SHARE, _shares)
        self._phases.display(drawn)
        self._rate.display([drawn])

    def __panel__(self) -> pn.viewable.Viewable:
        return plot_row(self._split.plot, self._phases.plot, self._rate.plot)


class PairPlots:
    """The plots of two profiles, side by side."""

    def __init__(self) -> None:
        sides = BEFORE, AFTER
        explain = "Each phase's time divided by the steps. Lower is faster."
        self._per_step = PhaseBars(PER_STEP, explain, sides)
        explain = "A phase's share also grows when another phase gets faster."
        self._split = PhaseBars(f"{SPLIT}, both", explain, sides)
        self._rates = Rates(f"{RATE}, both", sides)
        self._phases = [PhasesOverTime(f"{OVER_TIME}, {side.lower()}") for side in sides]

    def display(self, before: Drawn, after: Drawn) -> None:
        both = before, after
        self._per_step.plot.visible = before.profile.unit == after.profile.unit
        unit, scale = step_unit(before.profile, after.profile)
        self._per_step.display(both, unit, lambda each: _scaled(each.per_step, scale))
        self._split.display(both, _SHARE, _shares)
        self._rates.display(both)
        for plot, drawn in zip(self._phases, both, strict=True):
            plot.display(drawn)

    def __panel__(self) -> pn.viewable.Viewable:
        top = plot_row(self._per_step.plot, self._split.plot, self._rates.plot)
        bottom = plot_row(*(each.plot for each in self._phases))
        return pn.Column(top, bottom, sizing_mode="stretch_width")


def step_unit(*profiles: Profile) -> tuple[str, float]:
    """Gives a unit for these profiles' times per step, and how many of it make a second."""
    longest = max(sum(each.per_step.values()) for each in profiles)
    name, scale = ("ms", 1e3) if longest >= 0.01 else ("µs", 1e6)
    return f"{name} per {profiles[0].unit.removesuffix('s')}", scale


def _scaled(seconds: dict[str, float], factor: float) -> dict[str, float]:
    return {phase: factor * value for phase, value in seconds.items()}


def _percent(seconds: dict[str, float]) -> dict[str, float]:
    return _scaled(seconds, 100 / (sum(seconds.values()) or 1))


def _shares(profile: Profile) -> dict[str, float]:
    return _percent(profile.phases)
