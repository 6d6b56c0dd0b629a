"""A slice of an array: a heat map on which non-finite cells stand out, and a histogram."""

import numpy as np
import panel as pn
from bokeh.models import LinearColorMapper, Range1d
from bokeh.palettes import Cividis256

from workbench.inspecting.snapshots import SlicePicture
from workbench.views.plots import (
    BLUE,
    PINK,
    RED,
    HeatMap,
    add_hover,
    add_legend,
    empty_source,
    new_plot,
    plot_row,
)
from workbench.views.text import Text, table

_MAX_MARKS = 2000


class SlicePlots:
    def __init__(self) -> None:
        self._colours = LinearColorMapper(palette=Cividis256, low=0, high=1, nan_color=RED)
        self._map = HeatMap(
            "Heat map",
            "column",
            "row",
            self._colours,
            "value",
            height=290,
            explain="The chosen slice, one cell for each value; NaN and infinity are marked, and "
            "left out of the colour scale.",
        )
        self._marks = {name: empty_source("x", "y") for name in ("NaN", "±∞")}
        looks = {"NaN": ("square", RED), "±∞": ("diamond", PINK)}
        marks = {
            name: self._map.plot.scatter(
                "x", "y", source=self._marks[name], marker=shape, size=13, color=colour
            )
            for name, (shape, colour) in looks.items()
        }
        for mark in marks.values():
            mark.glyph.line_color = "white"
        add_legend(self._map.plot, marks)
        self._bars = empty_source("left", "right", "count")
        self._histogram = new_plot(
            "Histogram of the finite values",
            "value",
            "count",
            height=290,
            explain="How many values of the slice fall in each range; a lone bar far from the "
            "rest is worth a look.",
            x_range=Range1d(0, 1),
        )
        bars = self._histogram.quad("left", "right", "count", 0, source=self._bars, color=BLUE)
        add_hover(self._histogram, [bars], start="@left", end="@right", count="@count")
        self._caption, self._corner = Text("status"), Text("corner")

    def display(self, picture: SlicePicture) -> None:
        finite = picture.cells[np.isfinite(picture.cells)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
        self._colours.update(low=low, high=high if high > low else low + max(abs(low), 1))
        self._map.display(picture.cells, picture.shape, picture.block)
        for source, places in zip(self._marks.values(), (picture.nan, picture.inf), strict=True):
            places = places[:: 1 + len(places) // _MAX_MARKS]
            source.data = {"x": places[:, 1], "y": places[:, 0]}
        # The legend would name a mark without showing it.
        for item, source in zip(self._map.plot.legend[0].items, self._marks.values(), strict=True):
            item.visible = bool(len(source.data["x"]))
        edges = picture.edges
        self._bars.data = {"left": edges[:-1], "right": edges[1:], "count": picture.counts}
        self._histogram.x_range.update(start=float(edges[0]), end=float(edges[-1]))
        self._caption.show(picture.caption)
        headings = ["row", *map(str, range(len(picture.corner[0])))]
        rows = [[str(number), *row] for number, row in enumerate(picture.corner)]
        self._corner.show_elements(table("The slice's first values", headings, rows))

    def __panel__(self) -> pn.viewable.Viewable:
        plots = plot_row(self._map.plot, self._histogram)
        return pn.Column(self._caption, plots, self._corner, sizing_mode="stretch_width")
