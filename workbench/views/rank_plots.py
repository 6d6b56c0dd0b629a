"""The Sampler view's plots for a sampler of tokens: by rank, on a logarithmic axis."""

from typing import Any

import numpy as np
from bokeh.models import Line, Quad, Range1d, Scatter, VSpan

from workbench.auditing.snapshots import RankBins, TokenSnapshot
from workbench.views.common.plots import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    add_glyph,
    add_hover,
    add_legend,
    empty_source,
    log_axes,
    new_plot,
    short_ticks,
)

_HEIGHT = 400
_RANK = "rank of the token"
_LOWEST = 1e-9  # A steep row would otherwise leave its kept tokens no room.


class RankPlots:
    """Each token's frequency beside its target, and their running totals, with the cut-off."""

    def __init__(self) -> None:
        no_bins = RankBins(np.zeros(1), *np.zeros((6, 0)))
        self._source = source = empty_source(*_columns(no_bins, _LOWEST))
        self._cut_off = empty_source("rank")
        each = new_plot(
            "Sampled beside target, by rank",
            _RANK,
            "probability of a token",
            _HEIGHT,
            explain="How often each token was drawn, the likeliest first; beyond rank 64, the mean "
            "of neighbours. Correct dots stay in the grey band, and end at the cut-off.",
            **log_axes("xy"),
        )
        total = new_plot(
            "Running total, by rank",
            _RANK,
            "probability up to this rank",
            _HEIGHT,
            explain="The share of the draws that went to the likeliest tokens. The filters cut the "
            "dashed curve, and scale the rest up to reach 1 at the cut-off.",
            y_range=Range1d(0, 1.04),
            **log_axes("x"),
        )
        edges = {"left": "left", "right": "right", "bottom": "low", "top": "high"}
        band = add_glyph(each, Quad, source, color=GREY, alpha=0.35, line_alpha=0, **edges)
        series = self._add_series(each, "x", "")
        look = {"color": RED, "marker": "triangle", "size": 12}
        outside = add_glyph(each, Scatter, source, x="x", y="outside", **look)
        add_legend(each, series | {"chance allows": band, "outside it": outside})
        add_legend(total, self._add_series(total, "last", "_total"))
        tips = {"first_rank": "@first", "last_rank": "@last", "count": "@count{0,0}"}
        add_hover(each, [series["sampled"]], **tips, sampled="@seen", target="@target")
        self.plots = (each, total)

    def display(self, snapshot: TokenSnapshot) -> None:
        bins, (least, most) = snapshot.bins, snapshot.kept
        sizes, each = np.diff(bins.edges), self.plots[0]
        drawn = (bins.seen / sizes)[bins.counts > 0]
        floor = min(max((bins.uncut / sizes).min(), _LOWEST), drawn.min(initial=1), 0.01) / 2
        self._source.data = _columns(bins, floor)
        ends = [end + 0.5 for end in sorted({least, most}) if end < snapshot.shape[2]]
        if ends != self._cut_off.data["rank"]:
            self._cut_off.data = {"rank": ends}
        each.y_range.update(start=floor / 1.5, end=1.5)
        for plot in self.plots:
            plot.x_range.update(start=0.7, end=max(1.3 * snapshot.shape[2], 80))

    def _add_series(self, plot: Any, x: str, suffix: str) -> dict[str, Any]:
        plot.xaxis.formatter = short_ticks()
        line = {"source": self._source, "x": x, "line_width": 2}
        uncut = add_glyph(plot, Line, y=f"uncut{suffix}", color=GREY, line_dash="dashed", **line)
        cut_off = add_glyph(plot, VSpan, self._cut_off, x="rank", color=GREEN, line_width=2)
        target = add_glyph(plot, Line, y=f"target{suffix}", color=ORANGE, **line)
        seen = add_glyph(plot, Scatter, self._source, x=x, y=f"seen{suffix}", color=BLUE, size=5)
        return {"sampled": seen, "target": target, "before the cut": uncut, "cut-off": cut_off}


def _columns(bins: RankBins, floor: float) -> dict[str, Any]:
    """A logarithmic axis has no place for 0, so the band and its marks stop at `floor`."""
    first, last = bins.edges[:-1] + 1.0, bins.edges[1:].astype(np.float64)
    sizes = np.diff(bins.edges)
    shares = {"seen": bins.seen, "target": bins.expected_probs, "uncut": bins.uncut}
    is_outside = ((bins.seen < bins.low) | (bins.seen > bins.high)) & bins.counts.any()
    return {
        "x": np.sqrt(first * last),
        "first": first,
        "last": last,
        "left": first - 0.5,
        "right": last + 0.5,
        "count": bins.counts.astype(np.float64),
        **{name: np.where(share > 0, share / sizes, np.nan) for name, share in shares.items()},
        **{f"{name}_total": share.cumsum() for name, share in shares.items()},
        "low": np.where(bins.high > 0, np.maximum(bins.low / sizes, floor), np.nan),
        "high": np.where(bins.high > 0, np.maximum(bins.high / sizes, floor), np.nan),
        "outside": np.where(is_outside, np.maximum(bins.seen / sizes, floor), np.nan),
    }
