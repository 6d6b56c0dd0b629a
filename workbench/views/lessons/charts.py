"""Draws a lab's chart."""

import numpy as np

from workbench.lessons.experiments.settings import Chart
from workbench.views.plots import (
    BLUE,
    ORANGE,
    RED,
    add_legend,
    empty_source,
    fit_log,
    log_axes,
    new_plot,
)


class ChartPlot:
    def __init__(self, chart: Chart, height: int) -> None:
        options = log_axes(chart.log_axes)
        self.plot = plot = new_plot(chart.title, chart.x, chart.y, height, chart.explain, **options)
        self._sources = [empty_source("x", "y") for _ in chart.traces]
        colours = (BLUE, ORANGE, RED) if len(chart.traces) % 2 else (BLUE, ORANGE) * 2
        drawn = {}
        for at, (trace, source) in enumerate(zip(chart.traces, self._sources, strict=True)):
            look = {"source": source, "color": colours[at]}
            if trace.style == "dots":
                marker = "square" if at % 2 else "circle"
                drawn[trace.label] = plot.scatter("x", "y", size=8, marker=marker, **look)
            else:
                dash = "dashed" if at % 2 else "solid"
                drawn[trace.label] = plot.line("x", "y", line_width=2, line_dash=dash, **look)
        add_legend(plot, drawn)

    def display(self, chart: Chart) -> None:
        for trace, source in zip(chart.traces, self._sources, strict=True):
            drawable = np.isfinite(trace.y) & ((trace.y > 0) | ("y" not in chart.log_axes))
            source.data = {"x": trace.x, "y": np.where(drawable, trace.y, np.nan)}
        for axis in chart.log_axes:
            columns = (source.data[axis] for source in self._sources)
            fit_log(getattr(self.plot, f"{axis}_range"), *columns)
