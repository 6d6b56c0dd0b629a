"""Heat maps of a watched run's layers."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import panel as pn
from bokeh.models import ColorBar, FactorRange, HBar, LogColorMapper, NumeralTickFormatter, Scatter
from bokeh.palettes import Viridis256

from workbench.reporting.words import figure
from workbench.views.common.curves import shortened
from workbench.views.common.plot_data import Column, Series, saves_as
from workbench.views.common.plots import (
    GREY,
    RED,
    add_glyph,
    add_hover,
    empty_source,
    new_plot,
    plot_row,
    whole_ticks,
)
from workbench.views.common.text import Text

MAX_ROWS = 40
_ROW_PIXELS, _FRAME_PIXELS = 18, 110
_COLUMNS = ("left", "right", "layer", "size", "text", "middle", "name")


class LayerHealth:
    """Heat maps of each layer's gradient and weight norms, over the steps of a watched run."""

    def __init__(self) -> None:
        self._maps = {
            "gradient": _Map(
                "Gradient norm by layer",
                "The length of each layer's gradient over time: a row that goes dark has "
                "stopped learning, and one that keeps brightening is exploding.",
            ),
            "weight": _Map(
                "Weight norm",
                "The length of each layer's weights over time, which should change slowly.",
            ),
        }
        self._hint = Text("hint")

    def display(self, health: dict[str, Any]) -> None:
        layers = [str(layer) for layer in health.get("layers", [])]
        rows = _rows_to_draw(len(layers), health.get("gradient", []))
        for name, heat_map in self._maps.items():
            table = health.get(name, [])
            saves_as(heat_map.plot, partial(_layer_series, heat_map.plot.title.text, name, health))
            drawn = [table[row] for row in rows if row < len(table)]
            heat_map.display(health.get("steps", []), [layers[row] for row in rows], drawn)
        more = f" These are {len(rows)} of {len(layers):,} layers." * (len(rows) < len(layers))
        self._hint.show(
            f"Grey: no gradient, or exactly 0. Red, from a cross on: NaN or ∞.{more}"
            if layers
            else "Layers appear after the first optimiser step."
        )

    def __panel__(self) -> pn.viewable.Viewable:
        plots = plot_row(*(heat_map.plot for heat_map in self._maps.values()))
        return pn.Column(plots, self._hint, sizing_mode="stretch_width")


def _layer_series(title: str, name: str, health: dict[str, Any]) -> Iterator[Series]:
    """Yields the norms of every layer, drawn or not."""
    steps = health.get("steps", [])
    for layer, sizes in zip(health.get("layers", []), health.get(name, []), strict=False):
        norms = [None if size is None else float(size) for size in sizes[: len(steps)]]
        yield Series(title, str(layer), [Column(name, "L2 norm", norms)], steps, "optimiser step")


def _rows_to_draw(count: int, gradients: list[list[Any]]) -> list[int]:
    """Picks layers evenly over the network, and first those whose gradient was not finite."""

    def spread(rows: list[int], most: int) -> list[int]:
        places = np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)
        return [rows[place] for place in places]

    nonfinite = [
        row
        for row, sizes in enumerate(gradients[:count])
        if not all(size is None or math.isfinite(float(size)) for size in sizes)
    ]
    first = spread(nonfinite, MAX_ROWS // 2)
    others = [row for row in range(count) if row not in first]
    return sorted(first + spread(others, MAX_ROWS - len(first)))


class _Map:
    """A heat map of one norm, by layer and optimiser step."""

    def __init__(self, title: str, explain: str) -> None:
        self.plot = plot = new_plot(
            title, "optimiser step", "", 150, explain, y_range=FactorRange()
        )
        plot.grid.visible, plot.x_range.range_padding = False, 0
        plot.xaxis.formatter = NumeralTickFormatter(format="0.[0]a")
        whole_ticks(plot.xaxis)
        self._colours = LogColorMapper(Viridis256, low=1e-3, high=1, nan_color=GREY)
        self._cells, self._nonfinite, self._crosses = (empty_source(*_COLUMNS) for _ in range(3))
        bar: dict[str, Any] = {
            "y": "layer",
            "left": "left",
            "right": "right",
            "height": 1,
            "line_width": 0.5,
        }
        colour = {"field": "size", "transform": self._colours}
        cells = add_glyph(plot, HBar, self._cells, color=colour, **bar)
        nonfinite = add_glyph(plot, HBar, self._nonfinite, color=RED, **bar)
        add_glyph(
            plot,
            Scatter,
            self._crosses,
            x="middle",
            y="layer",
            marker="x",
            color="white",
            size=13,
            line_width=3,
        )
        plot.add_layout(ColorBar(color_mapper=self._colours, width=10, padding=4), "right")
        add_hover(plot, [cells, nonfinite], layer="@name", step="@left{0,0}", norm="@text")

    def display(self, steps: list[int], layers: list[str], table: list[list[Any]]) -> None:
        ends = [*steps[1:], steps[-1] + max(1, (steps[-1] - steps[0]) // 50)] if steps else []
        labels = [shortened(layer) for layer in layers]
        labels = labels if len(set(labels)) == len(labels) else layers
        cells = [
            (left, right, label, float(size), figure(size, 6), (left + right) / 2, layer)
            for label, layer, row in zip(labels, layers, table, strict=False)
            for left, right, size in zip(steps, ends, row, strict=False)
            if size is not None
        ]
        finite = [(*c[:3], c[3] or np.nan, *c[4:]) for c in cells if np.isfinite(c[3])]
        nonfinite = [(*c[:3], np.nan, *c[4:]) for c in cells if not np.isfinite(c[3])]
        if sizes := [cell[3] for cell in finite if cell[3] > 0]:
            self._colours.update(low=min(sizes), high=max(*sizes, 100 * min(sizes)))
        self.plot.y_range.factors = labels[::-1]
        self.plot.height = max(150, _FRAME_PIXELS + _ROW_PIXELS * len(layers))
        first = list({cell[2]: cell for cell in reversed(nonfinite)}.values())  # of each layer
        for source, rows in (
            (self._cells, finite),
            (self._nonfinite, nonfinite),
            (self._crosses, first),
        ):
            source.data = {name: [row[i] for row in rows] for i, name in enumerate(_COLUMNS)}
