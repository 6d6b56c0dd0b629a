"""The curves of an inspected log, alike in the page and in the command's report."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import panel as pn

from workbench.inspecting.snapshots import Thinned
from workbench.views.common.curves import CurvePlot, curve_of, curve_series, likeliest_first
from workbench.views.common.plot_data import Series, saves_as
from workbench.views.common.plots import plot_row
from workbench.views.common.text import Text

MAX_CURVES = 60
_ACROSS = 3


class LogCurves:
    """A plot for each of a log's likeliest series. A CSV file has the others too."""

    def __init__(self, name: str, path: Path, series: Mapping[str, Thinned]) -> None:
        self._log: Any = SimpleNamespace(
            label=name, folder=path, series=series, manifest={"command": "log"}
        )
        self._undrawn = likeliest_first(series)[:MAX_CURVES]
        more = f"These are {MAX_CURVES} of {len(series):,} series. The CSV has the others too."
        self._layout = pn.Column(
            Text("hint", more * (len(series) > MAX_CURVES)), sizing_mode="stretch_width"
        )
        saves_as(self._layout, self._series)

    def draw_more(self) -> bool:
        """Adds one row of plots, since all at once would hold up the server. False at the end."""
        names, self._undrawn = self._undrawn[:_ACROSS], self._undrawn[_ACROSS:]
        if curves := [CurvePlot(curve_of(name), height=200) for name in names]:
            for curve in curves:
                curve.display(self._log)
            self._layout.append(plot_row(*(curve.plot for curve in curves)))
        return bool(curves)

    @property
    def is_drawn(self) -> bool:
        return not self._undrawn

    def _series(self) -> Iterator[Series]:
        for name in self._log.series:
            yield from curve_series(curve_of(name), [self._log])

    def __panel__(self) -> pn.viewable.Viewable:
        return self._layout
