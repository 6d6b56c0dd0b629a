"""The look that all plots share. Colours follow Okabe and Ito's, for colour blindness."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import panel as pn
from bokeh.models import (
    ColorBar,
    ColumnDataSource,
    CustomJSTickFormatter,
    HoverTool,
    Image,
    Legend,
    Range1d,
    Scatter,
)
from bokeh.models.dom import HTML
from bokeh.plotting import figure

from workbench.auditing.snapshots import PooledMap
from workbench.core.snapshots import Array
from workbench.reporting.html import element, help_mark
from workbench.views.common.plot_data import Series, image_series, saves_as
from workbench.views.common.text import HELP_STYLE

BLUE, ORANGE, GREEN, PINK = "#1f83c6", "#e69f00", "#009e73", "#cc79a7"
RED, GREY = "#d55e00", "#8a939b"

_FRAME = "frame"
_SMALL_TEXT = ":host { --bokeh-font-size: 12px; font-size: 12px; }"
_CONTAINER = ":host { container-type: inline-size; }"
_WRAPPING = """:host .bk-grid {
    display: flex; flex-wrap: wrap; gap: 2px 12px;
    max-width: calc(100cqw - var(--axis-width, 80px) - 4px);
}"""


def new_plot(
    title: str, x: str, y: str, height: int = 235, explain: str = "", **options: Any
) -> Any:
    """Returns an empty figure. `explain` says in a sentence what is drawn, and what is healthy."""
    plot = figure(
        title=title,
        name=title,
        x_axis_label=x,
        y_axis_label=y,
        height=height,
        sizing_mode="stretch_width",
        tools="",
        toolbar_location=None,
        **options,
    )
    style_plot(plot, height, explain)
    return plot


def style_plot(plot: Any, height: int, explain: str) -> None:
    """Gives a Bokeh figure the page's font size, a height that grows, and its question mark."""
    # `height` suits a window of 720 pixels, of which 240 are above the plots. It grows with it.
    least_height = f"calc(min(100vh - 240px, 60vw, 840px) * {height / 480:.3f})"
    grows = f":host {{ min-height: {least_height}; }}"
    # The page's theme sets colours, and sizes in proportion to this font size.
    plot.update(stylesheets=[_SMALL_TEXT + _CONTAINER + HELP_STYLE + grows], frame_align=False)
    for axis_range in (plot.x_range, plot.y_range):
        # Sent back to the server, the browser's automatic limits would become fixed ones
        # whenever the plot is shown again.
        axis_range.syncable = False
    explain_plot(plot, explain)


def explain_plot(plot: Any, sentence: str) -> None:
    """Puts a question mark in the plot's corner, in place of any earlier one."""
    corner = element("div", "in-plot", help_mark(sentence))
    plot.elements = [HTML(html=corner.html)] if sentence else []


def add_glyph(
    plot: Any,
    kind: Any,
    source: ColumnDataSource,
    color: Any = None,
    alpha: float | None = None,
    **properties: Any,
) -> Any:
    """Draws `source` as glyphs of that kind, and returns the renderer.

    A figure's own methods, such as `line`, take twice as long: they also make and send glyphs for
    unselected and muted data, which no live plot has.
    """
    shared = {"line_color": color, "fill_color": color, "line_alpha": alpha, "fill_alpha": alpha}
    known = kind.properties()
    look = {name: value for name, value in shared.items() if value is not None and name in known}
    return plot.add_glyph(source, kind(**look | properties))


def log_axes(axes: str) -> dict[str, Any]:
    """Options for `new_plot`. Bokeh cannot range an empty log axis, so `fit_log` does."""
    options: dict[str, Any] = {f"{axis}_axis_type": "log" for axis in axes}
    return options | {f"{axis}_range": Range1d(1, 1000) for axis in axes}


def fit_log(axis_range: Any, *columns: Any) -> None:
    values = np.concatenate(columns)
    values = values[values > 0]
    if len(values):
        low, high = float(values.min()) / 1.4, float(values.max()) * 1.4
        # Across less than two decades, Bokeh crowds the axis with evenly spaced numbers.
        widen = max(1, 110 * low / high) ** 0.5
        axis_range.update(start=low / widen, end=high * widen)


def keep_axes(plot: Any, empty: bool) -> None:
    """Gives an `empty` plot two invisible points, since Bokeh draws no axes without data.

    Call it first when the plot is built, after all of its glyphs.
    """
    if plot.renderers[-1].name != _FRAME:
        frame = add_glyph(plot, Scatter, empty_source("x", "y"), x="x", y="y")
        frame.update(visible=False, name=_FRAME)
        if getattr(plot.y_range, "renderers", None):
            plot.y_range.renderers = [*plot.y_range.renderers, frame]
    source = plot.renderers[-1].data_source
    if empty != bool(source.data["x"]):
        source.data = {axis: [0, 1] * empty for axis in "xy"}


def add_legend(
    plot: Any, items: dict[str, Any], columns: int | None = None, side: str = "above"
) -> None:
    """Adds a legend outside the frame, where it hides nothing."""
    legend = Legend(
        items=[(label, [renderer]) for label, renderer in items.items()],
        ncols=columns or len(items),
        location="top_left",
        stylesheets=[_SMALL_TEXT + _WRAPPING * (side == "above")],
        label_height=12,
        padding=0,
        margin=2,
    )
    plot.add_layout(legend, side)


def add_hover(plot: Any, renderers: list[Any], **fields: str) -> None:
    tips = [(name.replace("_", " "), field) for name, field in fields.items()]
    plot.add_tools(HoverTool(renderers=renderers, tooltips=tips))


def short_ticks() -> Any:
    """Returns a formatter that writes 1.2M and 0.003 for Bokeh's 1.200e+6 and 3.000e-3."""
    return CustomJSTickFormatter(
        code="""
        const size = Math.abs(tick), span = Math.abs(ticks.at(-1) - ticks[0])
        if (size < 1e-9 * span) return "0"
        const extreme = size >= 1e15 || (size > 0 && size < 1e-4)
        const notation = extreme ? "scientific" : size >= 1e4 ? "compact" : "standard"
        const options = {notation, maximumSignificantDigits: 6, useGrouping: false}
        return new Intl.NumberFormat("en", options).format(tick).replace("-", "−").replace("K", "k")
        """
    )


def whole_ticks(*axes: Any) -> None:
    for axis in axes:
        axis.ticker.min_interval = 1


def empty_source(*columns: str) -> ColumnDataSource:
    return ColumnDataSource({column: [] for column in columns})


def plot_panes(*plots: Any) -> list[Any]:
    return [pn.pane.Bokeh(plot, sizing_mode="stretch_width", margin=(2, 6)) for plot in plots]


def plot_row(*plots: Any) -> pn.Row:
    return pn.Row(*plot_panes(*plots), sizing_mode="stretch_width")


def plot_rows(plots: Sequence[Any], across: int = 3) -> list[pn.Row]:
    return [plot_row(*plots[first : first + across]) for first in range(0, len(plots), across)]


class HeatMap:
    """A matrix with row 0 on top, and whole numbers at the middle of the cells."""

    def __init__(
        self, title: str, x: str, y: str, colours: Any, scale: str, **options: Any
    ) -> None:
        self.plot = new_plot(title, x, y, x_range=Range1d(0, 1), y_range=Range1d(1, 0), **options)
        self.plot.grid.visible = False
        whole_ticks(self.plot.xaxis, self.plot.yaxis)
        self.plot.xaxis.ticker.desired_num_ticks = 4
        self.plot.xaxis.formatter = self.plot.yaxis.formatter = short_ticks()
        self._source = empty_source("image", "width", "height")
        image = add_glyph(
            self.plot,
            Image,
            self._source,
            image="image",
            x=-0.5,
            y=-0.5,
            dw="width",
            dh="height",
            color_mapper=colours,
        )
        self.bar = ColorBar(color_mapper=colours, width=10, padding=4)
        self.plot.add_layout(self.bar, "right")
        add_hover(self.plot, [image], **{x: "$x{0}", y: "$y{0}"}, **{scale: "@image"})
        self._scale, self._block = scale, (1, 1)
        saves_as(self.plot, self._series)

    def display(
        self, values: Array, shape: tuple[int, int], block: tuple[int, int] = (1, 1)
    ) -> None:
        self._block = block
        height, width = np.multiply(values.shape, block).tolist()
        frame = {"image": [values], "width": [width], "height": [height]}
        self._source.data = frame if values.size else {column: [] for column in frame}
        self.plot.x_range.update(start=-0.5, end=shape[1] - 0.5)
        self.plot.y_range.update(start=shape[0] - 0.5, end=-0.5)

    def display_pooled(self, pooled: PooledMap) -> None:
        # An infinity would be drawn as a gap. It stays the strongest colour instead.
        self.display(np.clip(pooled.values, -1e6, 1e6), pooled.shape, pooled.block)

    def _series(self) -> list[Series]:
        """A block of cells is named by its first."""
        plot, (tall, wide) = self.plot, self._block
        cells = next(iter(self._source.data["image"]), np.empty((0, 0)))
        unit = self._scale + f", worst of {tall} × {wide}" * (tall * wide > 1)
        rows = plot.yaxis[0].axis_label, tall * np.arange(cells.shape[0])
        columns = plot.xaxis[0].axis_label, wide * np.arange(cells.shape[1])
        return image_series(plot.title.text, unit, cells, rows, columns)
