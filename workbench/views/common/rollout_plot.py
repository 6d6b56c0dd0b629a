"""One environment's advantages or returns beside the right ones, with the ends of its episodes."""

import panel as pn
from bokeh.models import Line, VSpan

from workbench.inspecting.snapshots import RolloutPicture
from workbench.views.common.plots import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    add_glyph,
    add_hover,
    add_legend,
    empty_source,
    new_plot,
    plot_row,
    whole_ticks,
)


class RolloutPlot:
    """The plot of one environment's stored and recomputed values over a rollout."""

    def __init__(self) -> None:
        self._plot = plot = new_plot(
            "Yours beside the right values",
            "step",
            "",
            height=260,
            explain="Your values for one environment over those computed again from its rewards "
            "and episode ends; where the two part is where to look.",
        )
        self._curves = empty_source("step", "theirs", "right")
        self._ended, self._limited = empty_source("x"), empty_source("x")
        whole_ticks(plot.xaxis)
        right = add_glyph(
            plot, Line, self._curves, x="step", y="right", color=ORANGE, line_width=5, alpha=0.6
        )
        theirs = add_glyph(
            plot, Line, self._curves, x="step", y="theirs", color=BLUE, line_width=1.5
        )
        ended = add_glyph(plot, VSpan, self._ended, x="x", line_color=GREY, line_width=1.5)
        limited = add_glyph(plot, VSpan, self._limited, x="x", line_color=GREEN, line_dash="dashed")
        add_legend(
            plot, {"yours": theirs, "right": right, "episode ends": ended, "time limit": limited}
        )
        add_hover(plot, [theirs], step="@step", yours="@theirs", right="@right")

    def display(self, picture: RolloutPicture) -> None:
        self._curves.data = {
            "step": picture.steps,
            "theirs": picture.theirs,
            "right": picture.right,
        }
        self._ended.data, self._limited.data = {"x": picture.terminated}, {"x": picture.truncated}
        self._plot.yaxis.axis_label = f"{picture.name} of environment {picture.env:,}"

    def __panel__(self) -> pn.viewable.Viewable:
        return plot_row(self._plot)
