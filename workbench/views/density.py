"""A continuous sampler's density and Q–Q plots."""

from statistics import NormalDist

import numpy as np

from workbench.auditing.snapshots import Bars
from workbench.core.snapshots import Array
from workbench.views.plots import BLUE, GREY, ORANGE, add_legend, empty_source, new_plot


class DensityPlots:
    def __init__(self) -> None:
        self._bins = bins = empty_source("left", "right", "middle", "seen", "target", "low", "high")
        self._quantiles = empty_source("target", "seen")
        density = new_plot(
            "Density",
            "action",
            "density",
            explain="A histogram of this thread's actions under the density that they should have; "
            "each bar should end inside the grey band.",
        )
        density.y_range.start = 0
        span = {"left": "left", "right": "right", "source": bins}
        seen = density.quad(bottom=0, top="seen", color=BLUE, line_alpha=0, **span)
        band = density.quad(bottom="low", top="high", color=GREY, alpha=0.35, line_alpha=0, **span)
        target = density.line("middle", "target", source=bins, color=ORANGE, line_width=2)
        add_legend(density, {"sampled": seen, "target": target, "chance allows": band})
        qq = new_plot(
            "Q–Q plot of the noise",
            "standard normal quantile",
            "sampled quantile",
            explain="Quantiles of the noise, with mean, scale and squash undone, against a "
            "standard normal's; dots off the line mean the wrong shape or tails.",
        )
        line = qq.line([-4, 4], [-4, 4], color=ORANGE, line_width=2, line_dash="dashed")
        dots = qq.scatter("target", "seen", source=self._quantiles, color=BLUE, size=6)
        add_legend(qq, {"sampled": dots, "standard normal": line})
        self.plots = (density, qq)

    def display(self, bars: Bars, edges: Array, noise_edges: Array, name: str) -> None:
        """The first and the last bar lie beyond the edges."""
        widths = np.maximum(np.diff(edges), 1e-12)
        heights = {
            key: getattr(bars, key)[1:-1] / widths for key in ("seen", "target", "low", "high")
        }
        heights["high"] = np.minimum(heights["high"], 2 * heights["target"].max())
        places = {"left": edges[:-1], "right": edges[1:], "middle": edges[:-1] + widths / 2}
        self._bins.data = places | heights
        self.plots[0].xaxis.axis_label = name
        below = bars.seen.cumsum()[:-1]
        inside = (below > 0) & (below < 1 - 1e-12)
        normal = np.array([NormalDist().inv_cdf(share) for share in below[inside]])
        self._quantiles.data = {"target": normal, "seen": noise_edges[inside]}
