"""The plots of the Timing view: each contender's time for a call, as the work grows."""

from collections.abc import Iterator
from typing import NamedTuple

from workbench.core.snapshots import counted
from workbench.timing.contest.standing import SWEPT_ROWS, Standing
from workbench.timing.results import CaseResult, Timing
from workbench.timing.settings import (
    BY_ACTIONS,
    BY_COMPONENTS,
    BY_ENVS,
    BY_THREADS,
    CARTPOLE_CONTENDERS,
    OURS_THROUGH,
    SAMPLER_CONTENDERS,
)
from workbench.views.common.curves import shortened
from workbench.views.common.plot_data import Column, Series, saves_as
from workbench.views.common.plots import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    RED,
    add_hover,
    add_legend,
    empty_source,
    fit_log,
    log_axes,
    new_plot,
)

_LOOKS = (
    (BLUE, "circle"),
    (ORANGE, "square"),
    (RED, "diamond"),
    (PINK, "triangle"),
    (GREEN, "inverted_triangle"),
    (GREY, "star"),
)
_LAUNCHER_LOOKS = (BLUE, "plus"), (BLUE, "asterisk")
_SUBJECT_LOOK = "#9a5fd0", "hex"
UNIT = "µs per call"
STATISTICS = {"median": "median", "low": "lower quartile", "high": "upper quartile"}
_EXPLANATIONS = {
    BY_THREADS: "Time for one call as threads are added; the flat part on the left is the cost of "
    "the call itself, and lower is faster.",
    BY_ACTIONS: "Time for one call as each thread's row of probabilities grows longer; lower is "
    "faster.",
    BY_COMPONENTS: "Time for one call as each action gets more components; lower is faster.",
    BY_ENVS: "Time to step that many environments once; lower is faster.",
}


class Sweep(NamedTuple):
    """What one plot shows. `subject` is the contender that is raced against the others, if any."""

    title: str
    axis: str
    contenders: tuple[str, ...]
    subject: str = ""


_OUR_SWEEPS = [
    Sweep("Sampling, 4 actions", BY_THREADS, SAMPLER_CONTENDERS),
    Sweep("Sampling, 10,000 threads", BY_ACTIONS, SAMPLER_CONTENDERS),
    Sweep("CartPole step", BY_ENVS, CARTPOLE_CONTENDERS),
]


def our_sweeps(results: tuple[CaseResult, ...] = ()) -> list[Sweep]:
    """Returns the plots of our kernels, with a line for each further launcher that was timed."""
    timed = dict.fromkeys(each.contender for result in results for each in result.timings)
    more = [name for name in timed if name.startswith(OURS_THROUGH)]
    return [sweep._replace(contenders=(*sweep.contenders, *more)) for sweep in _OUR_SWEEPS]


def sweeps_of(standing: Standing) -> list[Sweep]:
    """Returns a plot for each axis that has been timed, or none before the first result."""
    sweeps = []
    for axis in standing.axes:
        if swept := [result for result in standing.results if axis in result.sweeps]:
            rivals = tuple(each.contender for each in swept[0].timings[not swept[0].untimed :])
            title = "One step"
            if axis == BY_THREADS:
                noun = "action" if standing.kind == "categorical" else "component"
                title = f"Sampling, {counted(swept[0].size[2], noun)}"
            elif axis != BY_ENVS:
                title = f"Sampling, {SWEPT_ROWS:,} threads"
            is_timed = any(not result.untimed for result in swept)
            sweeps.append(Sweep(title, axis, rivals, standing.label * is_timed))
    return sweeps


def time_columns(timings: list[Timing], names: dict[str, str]) -> list[Column]:
    return [
        Column(name, UNIT, [1e6 * getattr(each, key) for each in timings])
        for key, name in names.items()
    ]


class SweepPlot:
    """A log-log plot of each contender's time per call, along one axis of size."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, explain = sweep, _EXPLANATIONS[sweep.axis]
        self.plot = plot = new_plot(sweep.title, sweep.axis, UNIT, 310, explain, **log_axes("xy"))
        others = [name for name in sweep.contenders if name.startswith(OURS_THROUGH)]
        looks = dict(zip((n for n in sweep.contenders if n not in others), _LOOKS, strict=False))
        looks |= zip(others, _LAUNCHER_LOOKS, strict=False)
        looks = ({sweep.subject: _SUBJECT_LOOK} if sweep.subject else {}) | looks
        self._sources = {name: empty_source("x", "median", "low", "high", "on") for name in looks}
        self._timings: dict[str, list[Timing]] = {}
        dots = {}
        for name, (colour, marker) in looks.items():
            look = {"source": self._sources[name], "color": colour}
            width = 3.5 if name == sweep.subject else 1.5
            plot.line("x", "median", line_width=width, **look)
            plot.segment("x", "low", "x", "high", line_width=3, **look)
            dots[shortened(name)] = plot.scatter(
                "x", "median", marker=marker, size=4 + 2 * width, name=name, **look
            )
        add_legend(plot, dots, columns=2)
        add_hover(
            plot, list(dots.values()), contender="$name", on="@on", median="@median{0,0.0} µs"
        )
        saves_as(plot, self._series)

    def display(self, results: tuple[CaseResult, ...]) -> None:
        axis = self.sweep.axis
        swept = sorted((r for r in results if axis in r.sweeps), key=lambda r: r.sweeps[axis])
        for name, source in self._sources.items():
            timed = [(r.sweeps[axis], t) for r in swept for t in r.timings if t.contender == name]
            self._timings[name] = timings = [timing for _, timing in timed]
            source.data = {
                "x": [x for x, _ in timed],
                "on": [timing.device for timing in timings],
                **{key: [1e6 * getattr(t, key) for t in timings] for key in STATISTICS},
            }
        data = [source.data for source in self._sources.values()]
        fit_log(self.plot.x_range, *(columns["x"] for columns in data))
        fit_log(self.plot.y_range, *(columns[key] for columns in data for key in ("low", "high")))

    def _series(self) -> Iterator[Series]:
        title, axis, *_ = self.sweep
        for name, timings in self._timings.items():
            if timings:
                x, columns = self._sources[name].data["x"], time_columns(timings, STATISTICS)
                yield Series(title, name, columns, x, axis, timings[0].device)
