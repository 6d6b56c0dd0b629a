"""The plots that are drawn on request, with HoloViews: slices of arrays, and comparisons of runs.

Import this module only when such a plot is wanted, since HoloViews is slow to load. Users' names
never pass through HoloViews, which would read `{}` in a title as a format and `@` as a field.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import holoviews as hv
import numpy as np
import panel as pn
from bokeh.document import Document
from bokeh.models import BoxZoomTool, CustomJSHover, DataRange1d, GridBox, HoverTool, Row
from bokeh.palettes import Cividis256
from holoviews.plotting.bokeh import BokehRenderer

from workbench.inspecting.snapshots import SlicePicture
from workbench.reporting.words import counted
from workbench.runs.comparison import Comparison
from workbench.views.common.curves import Curve, as_followed, curve_series, entitle
from workbench.views.common.plot_data import Column, Series, image_series, saves_as
from workbench.views.common.plots import (
    BLUE,
    ORANGE,
    PINK,
    RED,
    short_ticks,
    style_plot,
    whole_ticks,
)

_STRETCH: dict[str, Any] = {"sizing_mode": "stretch_width"}
_HISTOGRAM = "Histogram of the finite values"
_SIDES = {"before": (ORANGE, "dashed"), "after": (BLUE, "solid")}
_LEGEND = {
    "legend_position": "top",
    "legend_opts": {"location": "top_left", "label_height": 12, "padding": 0, "margin": 2},
}


class Grid:
    """Plots in a grid with one toolbar. Axes of the same dimension zoom together.

    Each of `panels` makes a plot from the data. `send` draws other data in the same plots, which
    keep the viewer's zoom. `series` gives the data for a CSV file.
    """

    def __init__(
        self,
        panels: Sequence[Callable[[Any], Any]],
        data: Any,
        columns: int,
        series: Callable[[Any], Iterator[Series]],
    ) -> None:
        pipe = hv.streams.Pipe(data=data)
        layout = hv.Layout([hv.DynamicMap(panel, streams=[pipe]) for panel in panels])
        layout = layout.cols(columns).opts(title="", toolbar="right", **_STRETCH)
        # `hv.extension` would change Panel's settings for all tabs, and `hv.render` the theme.
        self._plot = BokehRenderer.instance(theme=None, webgl=False).get_plot(
            layout, doc=Document()
        )
        plots, toolbar = self._plot.state.children, self._plot.state.toolbar
        # The merged toolbar would show panning as chosen, while dragging zooms.
        zoom = next(
            t for t in toolbar.tools if isinstance(getattr(t, "tools", [t])[0], BoxZoomTool)
        )
        toolbar.update(logo=None, active_drag=zoom)
        # Not HoloViews' own `GridPlot`: BokehJS never lays one out in a view that has other plots.
        grid = Row(GridBox(children=plots, **_STRETCH), toolbar, **_STRETCH)
        self._pane = pn.pane.Bokeh(grid, margin=(2, 6), **_STRETCH)
        self.send = pipe.send
        saves_as(self, lambda: series(pipe.data))

    def __panel__(self) -> pn.viewable.Viewable:
        return self._pane


def _options(height: int, finish: Callable[[Any], None], explain: str) -> dict[str, Any]:
    """Gives a plot the page's look. `finish` adjusts its Bokeh figure at every drawing."""

    def hook(plot: Any, _: Any) -> None:
        if not plot.state.elements:
            style_plot(plot.state, height, explain)
            plot.state.title.text_font_size = "13px"
            plot.state.xaxis.formatter = plot.state.yaxis.formatter = short_ticks()
        finish(plot.state)

    return {"height": height, "responsive": True, "title": "", "hooks": [hook]}


def _tools(zoom: str, *hover: Any) -> dict[str, Any]:
    """Returns the tools. Dragging zooms; the wheel scrolls the page until its tool is chosen."""
    tools = [f"{zoom}box_zoom", f"{zoom}pan", f"{zoom}wheel_zoom", "reset"]
    return {"default_tools": tools, "active_tools": tools[:1], "tools": list(hover)}


# Slices


def slice_grid(picture: SlicePicture) -> Grid:
    return Grid([_heat_map, _histogram], picture, 2, _slice_series)


def _slice_series(data: SlicePicture) -> Iterator[Series]:
    """A slice that is too large to save whole gives its blocks, each named by its first cell."""
    name = f"{data.array}[{data.selection}]"
    cells, (tall, wide) = (data.cells, data.block) if data.values is None else (data.values, (1, 1))
    unit = "value" if tall * wide == 1 else f"mean of {tall} × {wide} values"
    rows = data.rows.name, data.rows.indices[::tall]
    columns = data.columns.name, data.columns.indices[::wide]
    yield from image_series(f"Heat map of {name}", unit, cells, rows, columns)
    left, right = data.edges[:-1], data.edges[1:]
    bins = [Column("count", "values", data.counts), Column("from", "value", left)]
    bins.append(Column("to", "value", right))
    yield Series(_HISTOGRAM, name, bins, left / 2 + right / 2, "value")


def _heat_map(data: SlicePicture) -> Any:
    """Draws each cell at its index in the whole array, with the slice's first row on top."""
    (row_name, rows), (column_name, columns) = data.rows, data.columns
    axes = [hv.Dimension("x", label=column_name), hv.Dimension("y", label=row_name)]
    height, width = np.multiply(data.cells.shape, data.block)
    (left, right), (bottom, top) = _span(columns, width), _span(rows, height)
    cells = data.cells[:: -np.sign(rows.step), :: np.sign(columns.step)]
    finite = cells[np.isfinite(cells)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
    index = {"$x": _nearest("x", columns), "$y": _nearest("y", rows)}
    tips = [(row_name, "$y{index}"), (column_name, "$x{index}"), ("value", "@image")]
    image = hv.Image(cells, axes, "cell", bounds=(left, bottom, right, top)).opts(
        cmap=list(Cividis256),
        clim=(low, high if high > low else low + max(abs(low), 1)),
        clipping_colors={"NaN": RED, "min": PINK, "max": PINK},
        colorbar=True,
        clabel="",
        colorbar_opts={"width": 10, "padding": 4, "background_fill_alpha": 0},
        **_tools("", HoverTool(tooltips=tips, formatters=index)),
    )
    marks = [
        hv.Points(places[:, ::-1], axes, label=label).opts(
            marker=marker, color=colour, line_color="white", size=13, **_tools("")
        )
        for label, places, marker, colour in (
            ("NaN", data.nan, "square", RED),
            ("±∞", data.inf, "diamond", PINK),
        )
    ]

    def finish(figure: Any) -> None:
        figure.name = figure.title.text = "Heat map"
        whole_ticks(figure.xaxis, figure.yaxis)
        for item, places in zip(figure.legend.items, (data.nan, data.inf), strict=True):
            item.visible = bool(len(places))

    explain = "The chosen slice. NaN and infinity are marked, and left out of the colour scale."
    return hv.Overlay([image, *marks]).opts(
        xlim=_span(columns, len(columns)),
        ylim=_span(rows, len(rows)),
        invert_xaxis=columns.step < 0,
        invert_yaxis=rows.step > 0,
        **_options(290, finish, explain) | _tools("") | _LEGEND,
    )


def _span(indices: range, cells: int) -> tuple[float, float]:
    """Gives the lower and upper edge of that many cells, each centred on its index."""
    first, last = (indices.start + indices.step * (edge - 0.5) for edge in (0, cells))
    return min(first, last), max(first, last)


def _nearest(axis: str, indices: range) -> Any:
    """Formats the pointer's position as the index of the cell under it."""
    code = f"return `${{start + step * Math.round((special_vars.{axis} - start) / step)}}`"
    return CustomJSHover(args={"start": indices.start, "step": indices.step}, code=code)


def _histogram(data: SlicePicture) -> Any:
    def finish(figure: Any) -> None:
        figure.name = figure.title.text = _HISTOGRAM

    explain = "How many values fall in each range; a lone bar far from the rest is worth a look."
    hover = HoverTool(tooltips=[("from", "@left"), ("to", "@right"), ("count", "@top")])
    options = _options(290, finish, explain) | _tools("", hover)
    bars = hv.Histogram((data.edges, data.counts), kdims="value", vdims="count")
    return bars.opts(color=BLUE, line_color=BLUE, framewise=True, **options)


# Comparisons


def comparison_grid(curves: Sequence[Curve], comparison: Comparison) -> Grid:
    """Gives a plot for each curve. Plots that count the same kind of step share that axis."""
    panels = [partial(_compared, curve, number) for number, curve in enumerate(curves)]
    return Grid(panels, comparison, 3, partial(_compared_series, curves))


def _compared_series(curves: Sequence[Curve], data: Comparison) -> Iterator[Series]:
    """Yields each side's band as it is drawn, and then every point of each run behind it."""
    for curve in curves:
        sides = zip(_SIDES, data.bands[curve.metric], (data.before, data.after), strict=True)
        for side, band, records in sides:
            if band and band.runs > 1:
                names = ("mean", "lowest", "highest")
                columns = [Column(name, curve.unit, getattr(band, name)) for name in names]
                label = f"{side}, {counted(band.runs, 'run')}"
                yield Series(curve.title, label, columns, band.steps, curve.steps, device="")
            runs = [as_followed(run) for run in records if curve.metric in data.series_of(run)]
            for series in curve_series(curve, runs, data.after[0].series):
                yield series._replace(name=f"{side}: {series.name}")


def _compared(curve: Curve, number: int, data: Comparison) -> Any:
    steps = hv.Dimension("steps", label=curve.steps)
    mean = hv.Dimension("mean", label=f"mean {number}")  # Its own label keeps this axis unlinked.
    bands = zip(_SIDES, data.bands[curve.metric], strict=True)
    sides = {side: band for side, band in bands if band}
    layers = []
    for side, band in sides.items():
        colour, dash = _SIDES[side]
        if band.runs > 1:
            area = hv.Area((band.steps, band.lowest, band.highest), steps, [mean, "highest"])
            layers.append(area.opts(color=colour, alpha=0.2, line_alpha=0, **_tools("x")))
        points = band[:4], steps, [mean, "lowest", "highest"]
        label = f"{side}, {counted(band.runs, 'run')}"
        tips = [("step", "@steps{0,0}"), ("mean", "@mean"), ("band", "@lowest to @highest")]
        look = _tools("x", HoverTool(tooltips=tips)) | {"color": colour}
        if len(band.steps) > 1:
            layers.append(hv.Curve(*points, label=label).opts(line_dash=dash, **look))
        else:
            layers.append(hv.Scatter(*points, label=label).opts(size=6, **look))

    def finish(figure: Any) -> None:
        # These ranges follow growing runs until the viewer zooms. HoloViews links them by `tags`.
        for axis in ("x_range", "y_range"):
            if not isinstance(fixed := getattr(figure, axis), DataRange1d):
                setattr(figure, axis, DataRange1d(tags=fixed.tags, syncable=False))
        counts = [f"{band.nonfinite:,} {side}" for side, band in sides.items() if band.nonfinite]
        entitle(figure, curve, f"NaN or ∞: {', '.join(counts)}" if counts else "")
        figure.name = curve.title
        figure.xaxis.ticker.desired_num_ticks = figure.yaxis.ticker.desired_num_ticks = 4
        whole_ticks(figure.xaxis)

    options = _options(215, finish, curve.explanation) | _tools("x") | _LEGEND
    return hv.Overlay(layers).opts(ylabel=curve.unit, apply_ranges=False, show_grid=True, **options)
