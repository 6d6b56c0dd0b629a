"""The Randomness view."""

from typing import Any

import numpy as np
from bokeh.models import Line, LinearColorMapper, Quad, Scatter
from bokeh.palettes import Cividis256, interp_palette, linear_palette

from workbench.auditing.snapshots import PooledMap, RandomnessSnapshot
from workbench.core.settings import Settings
from workbench.core.snapshots import Array
from workbench.engine.pool import Engine
from workbench.samplers.settings import RandomnessSettings
from workbench.views.chooser.drawing import DrawingView
from workbench.views.common.plots import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    HeatMap,
    add_glyph,
    add_hover,
    add_legend,
    empty_source,
    fit_log,
    keep_axes,
    log_axes,
    new_plot,
    plot_row,
    whole_ticks,
)
from workbench.views.common.text import Text


class RandomnessView(DrawingView):
    """Shows whether threads' draws are independent of each other and of their own past."""

    question = "Does each thread have a random stream of its own?"
    settings_type = RandomnessSettings
    uncovered = "unequal or zero probabilities, log-probabilities, and other shapes of input"

    def __init__(self, engine: Engine, settings: Settings | None = None) -> None:
        super().__init__(engine, settings)
        self._streams = StreamPlots("thread")
        self._means = ChancePlot(
            "Mean of each thread",
            "thread",
            "mean action",
            "measured",
            explain="Each thread's average action, which tends to the middle one when all are "
            "equally likely.",
        )
        self._uniformity = ChancePlot(
            "Uniformity of each thread",
            "thread",
            "share of the band",
            "worst action",
            explain="Each thread's largest departure from equal frequencies, divided by what "
            "chance allows; above 1 it is biased.",
        )
        self._spread = SpreadPlot()

    def controls(self) -> list[Any]:
        return [
            *self.sampler_controls(),
            self.pair("envs", "agents"),
            self.form.widgets["actions"],
            Text(
                "hint",
                "Threads are numbered environment × agents + agent. Choose Broken and its shared "
                "stream: "
                "its means, uniformity and spread stay perfect, and only the raster and the "
                "correlations give it away. Full colour there is the most that chance allows.",
            ),
        ]

    def figures(self) -> list[Any]:
        return [
            plot_row(*self._streams.plots),
            plot_row(self._means.plot, self._uniformity.plot, self._spread.plot),
        ]

    def draw(self, snapshot: RandomnessSnapshot) -> None:
        envs, agents, actions = snapshot.shape
        self._streams.display_actions(snapshot.raster, envs * agents, actions)
        self._streams.display_pairs(snapshot.correlations, snapshot.correlation_bound)
        self._streams.display_lags(snapshot.lag_extremes, snapshot.lag_means, snapshot.lag_bound)
        middle = (actions - 1) / 2
        bound = min(snapshot.mean_bound, middle)
        self._means.display(0, (middle - bound, middle + bound), snapshot.means)
        self._uniformity.display(0, (0, 1), snapshot.uniformity)
        self._spread.display(snapshot)


class StreamPlots:
    """The latest actions, and their correlations between streams and over time."""

    def __init__(self, unit: str) -> None:
        """`unit` is what has a stream, such as "thread"."""
        self._unit = unit
        self._action_colours = LinearColorMapper(palette=Cividis256)
        self._raster = HeatMap(
            "Latest actions",
            "draw",
            unit,
            self._action_colours,
            "action",
            explain=f"One row for each {unit}, one colour for each action: independent {unit}s "
            "look like static, and shared streams make stripes.",
        )
        self._raster.bar.ticker = self._raster.plot.xaxis[0].ticker
        self._signs = LinearColorMapper(
            palette=interp_palette((BLUE, "#f4f4f4", RED), 65), low=-1, high=1
        )
        self._pairs = HeatMap(
            f"Correlation between {unit}s",
            f"other {unit}",
            unit,
            self._signs,
            "r",
            explain=f"The correlation r of each pair of {unit}s' actions, with full colour at the "
            "most that chance allows; it should look like faint noise.",
        )
        self._lags = ChancePlot(
            "Autocorrelation by lag",
            "lag (draws)",
            "r",
            "worst",
            "mean",
            explain=f"How well one {unit}'s action predicts its own action that many draws later, "
            f"for the worst {unit} and on average; it should stay in the grey band.",
        )
        self.plots = self._raster.plot, self._pairs.plot, self._lags.plot

    def display_actions(self, raster: Array, streams: int, actions: int) -> None:
        shown, draws = raster.shape
        self._action_colours.update(
            palette=linear_palette(Cividis256, actions), low=-0.5, high=actions - 0.5
        )
        self._raster.display(raster, (shown, max(draws, 1)))
        cut = f" (first {shown} {self._unit}s)" if shown < streams else ""
        self._raster.plot.title.text = "Latest actions" + cut

    def display_pairs(self, correlations: PooledMap, bound: float) -> None:
        self._signs.update(low=-min(bound, 1), high=min(bound, 1))
        self._pairs.display_pooled(correlations)

    def display_lags(self, worst: Array, means: Array, bound: float) -> None:
        self._lags.display(1, (-min(bound, 1), min(bound, 1)), worst, means)


class ChancePlot:
    """Dots over the band that chance allows, and optionally a line."""

    def __init__(
        self, title: str, x: str, y: str, dots: str, line: str | None = None, explain: str = ""
    ) -> None:
        self.plot = plot = new_plot(title, x, y, explain=explain)
        self._band = empty_source("left", "right", "bottom", "top")
        self._values = empty_source("x", "y", "line")
        band = add_glyph(
            plot,
            Quad,
            self._band,
            left="left",
            right="right",
            top="top",
            bottom="bottom",
            color=GREY,
            alpha=0.25,
        )
        items = {dots: add_glyph(plot, Scatter, self._values, x="x", y="y", color=BLUE, size=5)}
        if line:
            items[line] = add_glyph(
                plot, Line, self._values, x="x", y="line", color=ORANGE, line_width=2
            )
        add_legend(plot, {**items, "chance": band})
        add_hover(plot, [items[dots]], **{x: "@x", y: "@y"})
        whole_ticks(plot.xaxis)

    def display(
        self, first: int, band: tuple[float, float], dots: Array, line: Array | None = None
    ) -> None:
        x = first + np.arange(len(dots), dtype=np.int32)
        self._band.data = {
            "left": [first - 0.5],
            "right": [x[-1] + 0.5],
            "bottom": [band[0]],
            "top": [band[1]],
        }
        y = dots.astype(np.float32)
        self._values.data = {"x": x, "y": y, "line": y if line is None else line}


class SpreadPlot:
    """How much one environment's agents differ, beside theory and NumPy's generator."""

    def __init__(self) -> None:
        self.plot = plot = new_plot(
            "Spread across agents",
            "draws per thread",
            "standard deviation",
            explain="How much the agents of one environment differ in one draw; it falls below "
            "theory and NumPy's if they share a stream.",
            **log_axes("x"),
        )
        self._source = empty_source("draws", "measured", "NumPy", "theory")
        looks = {
            "measured": (BLUE, "solid"),
            "NumPy": (GREEN, "dotted"),
            "theory": (ORANGE, "dashed"),
        }
        lines = {
            name: add_glyph(
                plot,
                Line,
                self._source,
                x="draws",
                y=name,
                color=colour,
                line_dash=dash,
                line_width=2,
            )
            for name, (colour, dash) in looks.items()
        }
        add_legend(plot, lines)
        keep_axes(plot, empty=True)

    def display(self, snapshot: RandomnessSnapshot) -> None:
        self._source.data = {
            "draws": snapshot.spread_draws,
            "measured": snapshot.spreads,
            "NumPy": snapshot.numpy_spreads,
            "theory": np.full(len(snapshot.spreads), snapshot.expected_spread),
        }
        fit_log(self.plot.x_range, snapshot.spread_draws)
        keep_axes(self.plot, empty=not len(snapshot.spreads))
