"""A slice of an array in the page: its plots, its first values, and sliders for the other axes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import panel as pn
import panel_material_ui as pmui

from workbench.inspecting.snapshots import SlicePicture
from workbench.reporting.html import table
from workbench.views.common.plot_data import saves_as
from workbench.views.common.text import Text

if TYPE_CHECKING:
    from workbench.views.common.holoviews_plots import Grid


class SlicePlots:
    """A heat map on which non-finite cells stand out, beside a histogram."""

    def __init__(self) -> None:
        self._caption, self._corner = Text("status"), Text("corner")
        saves_as(self._corner, list)  # The heat map's data has those values, unrounded.
        self._plots = pn.Column(sizing_mode="stretch_width")
        self._grid: Grid | None = None
        self._frame: object = None

    def display(self, picture: SlicePicture) -> None:
        """Keeps the viewer's zoom while the array, its rows and its columns stay the same."""
        from workbench.views.common.holoviews_plots import slice_grid

        frame = picture.array, picture.rows, picture.columns
        if self._grid and frame == self._frame:
            self._grid.send(picture)
        else:
            self._grid, self._frame = slice_grid(picture), frame
            self._plots.objects = [self._grid]
        self._caption.show(picture.caption)
        headings = ["", *map(str, picture.columns.indices[: len(picture.corner[0])])]
        rows = [[i, *row] for i, row in zip(picture.rows.indices, picture.corner, strict=False)]
        self._corner.show_elements(table("The slice's first values", headings, rows))

    def __panel__(self) -> pn.viewable.Viewable:
        return pn.Column(self._caption, self._plots, self._corner, sizing_mode="stretch_width")


class SliceSliders:
    """A slider for each axis that the slice holds fixed. `select` is given each new selection."""

    def __init__(self, select: Callable[[str], None]) -> None:
        self._select = select
        self._parts: list[str] = []
        self._sliders: dict[int, Any] = {}
        self.layout = pn.Column(sizing_mode="stretch_width")

    def display(self, picture: SlicePicture) -> None:
        self._parts = list(picture.parts)  # First, so that `move` ignores the values set below.
        ends = {axis: length - 1 for axis, (_, length) in picture.fixed.items() if length > 1}
        if ends != {axis: slider.end for axis, slider in self._sliders.items()}:
            self._sliders = {axis: self._slider(axis, end) for axis, end in ends.items()}
            self.layout.objects = list(self._sliders.values())
        for axis, slider in self._sliders.items():
            slider.value = picture.fixed[axis][0]

    def _slider(self, axis: int, end: int) -> Any:
        def move(_: object) -> None:
            if str(slider.value) != self._parts[axis]:
                self._parts[axis] = str(slider.value)
                self._select(", ".join(self._parts))

        slider = pmui.IntSlider(
            label=f"Axis {axis}", end=end, size="small", margin=(0, 16), sizing_mode="stretch_width"
        )
        slider.param.watch(move, "value")
        return slider
