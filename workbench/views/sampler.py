"""The Sampler view: how often each thread draws each action, beside its target."""

import re
from statistics import NormalDist
from typing import Any

import numpy as np
import panel as pn
import panel_material_ui as pmui
from bokeh.events import Tap
from bokeh.models import ColumnDataSource, Line, LinearColorMapper, Quad, Rect, Scatter
from bokeh.palettes import interp_palette

from workbench.auditing.snapshots import Bars, PooledMap, SamplerSnapshot, TokenSnapshot
from workbench.core.errors import InputError
from workbench.core.settings import Settings
from workbench.core.snapshots import Array
from workbench.engine.pool import Engine
from workbench.samplers.settings import TARGET_PRESETS, SamplerSettings
from workbench.views.chooser.drawing import DrawingView
from workbench.views.common.form import CONTROL
from workbench.views.common.linked import Linked
from workbench.views.common.plots import (
    BLUE,
    GREY,
    ORANGE,
    RED,
    HeatMap,
    add_glyph,
    add_hover,
    add_legend,
    empty_source,
    fit_log,
    log_axes,
    new_plot,
    plot_panes,
    plot_row,
    whole_ticks,
)
from workbench.views.common.text import Text
from workbench.views.rank_plots import RankPlots

_OWN_TABLE = "Your own"
_TARGETS = {"continuous": ("mean", "log_std"), "tokens": ("vocabulary",)}
"""The settings that take the table's place, for these kinds of sampler."""
_BAND = (
    "The band holds for all threads and all moments at once: a correct sampler "
    "ever leaves it in at most one run of a thousand."
)
_POOLED = (
    "All threads get the same row, and their draws are counted together. So threads that share a "
    "stream can leave the band too."
)


class SamplerView(DrawingView):
    """Compares each thread's frequencies with its target, live."""

    question = "Does each thread draw its actions as often as its target says?"
    settings_type = SamplerSettings
    uncovered = "shared or repeating streams, log-probabilities, tiny biases, and other inputs"

    def __init__(self, engine: Engine, settings: Settings | None = None) -> None:
        super().__init__(engine, settings)
        self._errors = ErrorPlot()
        self._preset = pmui.Select(
            label="Preset",
            options=[*TARGET_PRESETS, _OWN_TABLE],
            **CONTROL,
        )
        self._preset.param.watch(self._use_preset, "value")
        self._is_naming = False
        self.form.widgets["table"].param.watch(self._table_edited, "value")
        self._focus = [
            pmui.IntInput(label=label, value=0, start=0, **CONTROL)
            for label in ("Show environment", "Show agent")
        ]
        for widget in self._focus:
            widget.param.watch(self._look, "value")
        self.linked["thread"] = Linked(self._name_thread, self._show_thread)

        colours = LinearColorMapper(
            palette=interp_palette(("#eef4f9", "#0b4f80"), 64), low=0, high=1, high_color=RED
        )
        self._map = HeatMap(
            "Each thread's worst share of its band (click one)",
            "agent",
            "environment",
            colours,
            "share of the band",
            explain="Each cell is one thread's worst gap between sampled and target, divided by "
            "the gap that chance allows; past 1 it turns red.",
        )
        self._map.plot.on_event(Tap, self._drill_in)
        self._outline = empty_source("x", "y", "width", "height")
        add_glyph(
            self._map.plot,
            Rect,
            self._outline,
            x="x",
            y="y",
            width="width",
            height="height",
            fill_alpha=0,
            color=ORANGE,
            line_width=3,
        )
        self._deviations: PooledMap | None = None
        self._target, self._top = pn.Column(sizing_mode="stretch_width"), plot_row()
        self._by_thread = plot_row(self._map.plot, self._errors.plot)
        self._focus_row, self._hint = (
            pn.Row(*self._focus, sizing_mode="stretch_width"),
            Text("hint"),
        )
        self._plots: Any = None
        self._show(FrequencyPlots)
        self._offer_target("actions")

    def controls(self) -> list[Any]:
        return [
            *self.sampler_controls(),
            self._target,
            self.pair("envs", "agents"),
            self._focus_row,
            self._hint,
        ]

    def figures(self) -> list[Any]:
        return [self._top, self._by_thread]

    def refresh(self) -> None:
        """Also offers the target's controls for the sampler's kind, even if it was refused."""
        self._name_the_preset()
        super().refresh()
        kind = "tokens" if self.chooser.samples_tokens else "actions"
        if (kind := "continuous" if self.chooser.is_continuous else kind) != self._offered:
            self._offer_target(kind)

    def draw(self, snapshot: SamplerSnapshot | TokenSnapshot) -> None:
        self._by_thread.visible = isinstance(snapshot, SamplerSnapshot)
        if isinstance(snapshot, TokenSnapshot):
            self._show(RankPlots).display(snapshot)
            return
        if snapshot.edges:
            self._show(DensityPlots).display(snapshot.bars, *snapshot.edges)
        else:
            whose = "environment {}, agent {}".format(*snapshot.focus)
            self._show(FrequencyPlots).display(snapshot.bars, whose)
        self._errors.display(snapshot)
        self._deviations = pooled = snapshot.deviations
        self._map.display_pooled(pooled)
        (env, agent), (tall, wide) = snapshot.focus, pooled.block
        x, y = (agent // wide + 0.5) * wide - 0.5, (env // tall + 0.5) * tall - 0.5
        self._outline.data = {"x": [x], "y": [y], "width": [wide], "height": [tall]}
        for widget, size in zip(self._focus, snapshot.shape, strict=False):
            if widget.end != size - 1:
                widget.param.update(value=min(widget.value or 0, size - 1), end=size - 1)

    def _show(self, kind: type[Any]) -> Any:
        """Puts plots of that kind on top, unless they are there, and returns them."""
        if not isinstance(self._plots, kind):
            self._plots = kind()
            self._top.objects = plot_panes(*self._plots.plots)
        return self._plots

    def _offer_target(self, kind: str) -> None:
        self._offered, names = kind, _TARGETS.get(kind, ())
        table = [self._preset, self.form.widgets["table"]]
        self._target.objects = [self.pair(*names)] if names else table
        self._focus_row.visible = kind != "tokens"
        self._hint.show(_POOLED if kind == "tokens" else _BAND)
        self.form.forget_errors(*(n for own in _TARGETS.values() if own != names for n in own))

    def _use_preset(self, event: Any) -> None:
        if event.new in TARGET_PRESETS and not self._is_naming:
            self.form.fill(TARGET_PRESETS[event.new])

    def _name_the_preset(self) -> None:
        """Selects the preset that matches the table, since a link gives only the table."""
        if self._preset.value == _OWN_TABLE and not self.form.errors:
            table = self.form.shown("table")
            alike = (name for name, preset in TARGET_PRESETS.items() if preset["table"] == table)
            self._is_naming = True  # The sizes on screen stay, whatever the preset's are.
            self._preset.value = next(alike, _OWN_TABLE)
            self._is_naming = False

    def _table_edited(self, event: Any) -> None:
        preset = TARGET_PRESETS.get(self._preset.value)
        if preset and event.new != preset["table"]:
            self._preset.value = _OWN_TABLE
            # A preset's repetition must not cut or stretch a pasted table.
            sizes = [name for name in ("envs", "agents") if preset[name]]
            self.form.fill({n: None for n in sizes if self.form.widgets[n].value == str(preset[n])})

    def _look(self, *_: object) -> None:
        env, agent = (max(0, widget.value or 0) for widget in self._focus)
        self.job.look_at((env, agent))

    def _name_thread(self) -> str:
        focus = [widget.value or 0 for widget in self._focus]
        return ",".join(map(str, focus)) * any(focus)

    def _show_thread(self, text: str) -> None:
        if not (found := re.fullmatch(r"([0-9]{1,9}),([0-9]{1,9})", text)):
            raise InputError("must be an environment and an agent, such as 2,0.")
        for widget, number in zip(self._focus, found.groups(), strict=True):
            widget.param.update(end=None, value=int(number))  # The next snapshot gives the end.

    def _drill_in(self, tap: Any) -> None:
        """Shows the clicked thread, or the worst of those that the clicked cell covers."""
        pooled = self._deviations
        if pooled is None or tap.x is None or tap.y is None:
            return
        env, agent = round(tap.y), round(tap.x)
        if 0 <= env < pooled.shape[0] and 0 <= agent < pooled.shape[1]:
            cell = (env // pooled.block[0], agent // pooled.block[1])
            self._focus[0].value = int(pooled.rows[cell])
            self._focus[1].value = int(pooled.columns[cell])


class FrequencyPlots:
    """One thread's bars, and their differences, where the band stays visible as it narrows."""

    def __init__(self) -> None:
        self._source = source = empty_source(*_bar_columns(Bars(1, *np.zeros((5, 0)))))
        self._bars = bars = new_plot(
            "Sampled beside target",
            "action",
            "probability",
            explain="How often this thread drew each action, beside the probability "
            "that it was given; a correct sampler's bar ends inside the grey band.",
        )
        bars.y_range.start = 0
        seen = add_glyph(
            bars, Quad, source, left="left", right="x", top="seen", bottom=0, color=BLUE
        )
        target = add_glyph(
            bars, Quad, source, left="x", right="right", top="target", bottom=0, color=ORANGE
        )
        close = new_plot(
            "The difference, magnified",
            "action",
            "sampled − target",
            explain="Sampled frequency minus target; the grey band, which narrows as draws add up, "
            "is what chance allows, and a red triangle lies outside it.",
        )
        shade = {"left": "left", "right": "right", "source": source, "color": GREY, "alpha": 0.35}
        band = add_glyph(bars, Quad, bottom="low", top="high", **shade)
        close_band = add_glyph(close, Quad, bottom="below", top="above", **shade)
        dots = add_glyph(close, Scatter, source, x="x", y="difference", color=BLUE, size=8)
        add_glyph(close, Scatter, source, x="x", y="outside", color=RED, marker="triangle", size=14)
        add_legend(bars, {"sampled": seen, "target": target, "chance allows": band})
        add_legend(close, {"sampled − target": dots, "chance allows": close_band})
        tips = {"action": "@x", "count": "@count{0,0}", "sampled": "@seen", "target": "@target"}
        add_hover(bars, [seen, target], **tips)
        add_hover(close, [dots], **tips)
        whole_ticks(bars.xaxis, close.xaxis)
        self.plots = (bars, close)

    def display(self, bars: Bars, whose: str) -> None:
        self._source.data = _bar_columns(bars)
        self._bars.title.text = f"Sampled beside target: {whose}"
        grouped = f" ({bars.actions_per_bar} to a bar)" if bars.actions_per_bar > 1 else ""
        for plot in self.plots:
            plot.xaxis.axis_label = "action" + grouped


def _bar_columns(bars: Bars) -> dict[str, Any]:
    step = bars.actions_per_bar
    x = np.arange(len(bars.seen)) * step + (step - 1) / 2
    difference = (bars.seen - bars.expected_probs) * bars.counts.any()
    below, above = bars.low - bars.expected_probs, bars.high - bars.expected_probs
    return {
        "x": x,
        "left": x - 0.36 * step,
        "right": x + 0.36 * step,
        "count": bars.counts.astype(np.float64),
        "seen": bars.seen,
        "target": bars.expected_probs,
        "low": bars.low,
        "high": bars.high,
        "difference": difference,
        "below": below,
        "above": above,
        "outside": np.where((difference < below) | (difference > above), difference, np.nan),
    }


class ErrorPlot:
    """The error against the number of draws, beside what a correct sampler would have."""

    def __init__(self) -> None:
        self._source = empty_source("draws", "error", "expected")
        self.plot = plot = new_plot(
            "Error against number of draws",
            "draws per thread",
            "RMS error, all threads",
            explain="The root-mean-square (RMS) gap between frequencies and targets: it halves "
            "with four times the draws, and levels off if the sampler is biased.",
            **log_axes("xy"),
        )
        line = {"source": self._source, "line_width": 2}
        expected = add_glyph(
            plot, Line, x="draws", y="expected", color=ORANGE, line_dash="dashed", **line
        )
        measured = add_glyph(plot, Line, x="draws", y="error", color=BLUE, **line)
        add_legend(plot, {"measured": measured, "expected, 1/√n": expected})

    def display(self, snapshot: SamplerSnapshot) -> None:
        draws = snapshot.error_draws
        curves = {"error": snapshot.errors, "expected": snapshot.error_at_one_draw / np.sqrt(draws)}
        # A log axis has no place for an error of exactly 0.
        positive = {name: np.where(y > 0, y, np.nan) for name, y in curves.items()}
        self._source.data = {"draws": draws, **positive}
        fit_log(self.plot.x_range, draws)
        fit_log(self.plot.y_range, *curves.values())


class DensityPlots:
    """A continuous sampler's histogram under its density, and a Q–Q plot of its noise."""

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
        seen = add_glyph(density, Quad, bottom=0, top="seen", color=BLUE, line_alpha=0, **span)
        band = add_glyph(
            density, Quad, bottom="low", top="high", color=GREY, alpha=0.35, line_alpha=0, **span
        )
        target = add_glyph(density, Line, bins, x="middle", y="target", color=ORANGE, line_width=2)
        add_legend(density, {"sampled": seen, "target": target, "chance allows": band})
        qq = new_plot(
            "Q–Q plot of the noise",
            "standard normal quantile",
            "sampled quantile",
            explain="Quantiles of the noise, with mean, scale and squash undone, against a "
            "standard normal's; dots off the line mean the wrong shape or tails.",
        )
        diagonal = ColumnDataSource({"x": [-4, 4], "y": [-4, 4]})
        line = add_glyph(
            qq, Line, diagonal, x="x", y="y", color=ORANGE, line_width=2, line_dash="dashed"
        )
        dots = add_glyph(qq, Scatter, self._quantiles, x="target", y="seen", color=BLUE, size=6)
        add_legend(qq, {"sampled": dots, "standard normal": line})
        self.plots = (density, qq)

    def display(self, bars: Bars, edges: Array, noise_edges: Array, name: str) -> None:
        """The first and the last bar lie beyond the edges."""
        widths = np.maximum(np.diff(edges), 1e-12)
        probs = {
            "seen": bars.seen,
            "target": bars.expected_probs,
            "low": bars.low,
            "high": bars.high,
        }
        heights = {column: values[1:-1] / widths for column, values in probs.items()}
        heights["high"] = np.minimum(heights["high"], 2 * heights["target"].max())
        places = {"left": edges[:-1], "right": edges[1:], "middle": edges[:-1] + widths / 2}
        self._bins.data = places | heights
        self.plots[0].xaxis.axis_label = name
        below = bars.seen.cumsum()[:-1]
        inside = (below > 0) & (below < 1 - 1e-12)
        normal = np.array([NormalDist().inv_cdf(share) for share in below[inside]])
        self._quantiles.data = {"target": normal, "seen": noise_edges[inside]}
