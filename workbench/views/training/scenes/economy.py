"""The economy's scene: its curriculum, its markets, and best responses."""

import bisect
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from bokeh.models import FactorRange, HBar, Line, NumeralTickFormatter, Range1d, Scatter, Span

from workbench.core.errors import InputError
from workbench.envs.options import PRICES, ROLES, TAXES, WAGES
from workbench.learn.ppo.curriculum import EconomySettings
from workbench.learn.presets import settings_from
from workbench.reporting.html import table
from workbench.reporting.words import figure
from workbench.runs.folder import EPISODE, MANIFEST, STATUS, read_document, runs_folder
from workbench.runs.follower import RunFollower
from workbench.views.common.curves import Curve, CurvePlot, Overlay
from workbench.views.common.followed_logs import Followed
from workbench.views.common.plot_data import Series, saves_as, table_series
from workbench.views.common.plots import (
    BLUE,
    GREEN,
    ORANGE,
    add_glyph,
    add_hover,
    empty_source,
    keep_axes,
    new_plot,
    plot_row,
    short_ticks,
    whole_ticks,
)
from workbench.views.common.text import Text
from workbench.views.training.scenes.base import document_of
from workbench.views.training.scenes.on_policy import RolesScene

_MARKETS = {
    "price": ("Price", "per unit", "What a unit costs, averaged over the firms."),
    "wage": ("Wage", "per hour", "What an hour of work pays, averaged over the firms."),
    "income_tax": ("Income tax", "rate", "The share of pay that is taken, and shared out."),
    "corporate_tax": ("Firms' tax", "rate", "The share of profit that is taken, and shared out."),
    "consumption": ("Consumption", "units", "What a consumer really gets in a step, of all goods."),
    "hours": ("Hours", "per step", "How long a consumer works in a step, of at most 1,040."),
}
_COLUMNS = {
    "Gain": "How much more the role earns by training alone; at an equilibrium, nothing.",
    "Standard error": "The gain's uncertainty; a gain below twice this may be chance.",
}
_LOOK_SECONDS = 3


_CHOICES = {"price": PRICES, "wage": WAGES, "tax": TAXES}
_LANES = [*(f"{role} learns" for role in ROLES), *(f"{name} allowed" for name in _CHOICES)]


class EconomyScene(RolesScene):
    """The scene of an economy run: its curriculum, markets and best responses."""

    hint = (
        "The return is the consumers' mean. A best response trains one role against the others' "
        "fixed policies: the more it gains, the further the run was from an equilibrium."
    )

    @classmethod
    def describe(cls, metric: str) -> Curve | None:
        if metric not in _MARKETS:
            return super().describe(metric)
        title, unit, explain = _MARKETS[metric]
        return Curve(metric, title, unit, explain=explain)

    def __init__(self) -> None:
        super().__init__()
        self._timeline, self._responses = Timeline(), Text("hint")
        self._training = [
            CurvePlot(Curve(name, title, unit, explain=explain), height=135)
            for name, (title, unit, explain) in _MARKETS.items()
        ]
        for curve in self._training:
            curve.plot.xaxis.ticker.desired_num_ticks = 2
        self._episode = empty_source("t", *_MARKETS)
        self._overlays: dict[str, Overlay] = {}
        self._in_episode = [self._episode_plot(name) for name in _MARKETS]
        self._run: RunFollower | None = None
        self._settings: EconomySettings | None = None
        self._recorded: object = None
        self._looked_at = -float(_LOOK_SECONDS)

    def own_figures(self) -> list[Any]:
        return [
            plot_row(self._timeline.plot),
            self._responses,
            Text("hint", "Over training: the mean of each iteration's episodes."),
            plot_row(*(curve.plot for curve in self._training)),
            Text("hint", "Over an episode: the mean of fresh ones, played by the latest policies."),
            plot_row(*self._in_episode),
        ]

    def display(self, run: RunFollower | None, grew: bool) -> None:
        super().display(run, grew)
        if run is not self._run:
            self._run, self._settings, self._looked_at = run, _settings_of(run), -_LOOK_SECONDS
            self._timeline.plan(self._settings)
        if grew:
            for curve in self._training:
                curve.display(run, self.earlier)
            last = run.series["price"].last if run and "price" in run.series else None
            self._timeline.move_to(
                last[0] / self._settings.batch_size if last and self._settings else 0
            )
        self._draw_episodes(run)
        if time.monotonic() - self._looked_at >= _LOOK_SECONDS:
            self._looked_at = time.monotonic()
            self._show_responses(run)

    def _draw_episodes(self, run: RunFollower | None) -> None:
        recorded = [(other, document_of(other, EPISODE)) for other in (run, *self.earlier)]
        if recorded == self._recorded:
            return
        self._recorded, self._episode.data = recorded, _columns(recorded[0][1])
        for (name, overlay), plot in zip(self._overlays.items(), self._in_episode, strict=True):
            overlay.display(self.earlier, partial(_in_episode, name))
            keep_axes(plot, empty=overlay.is_empty and not len(self._episode.data["t"]))
            plot.renderers[0].name = run.label if run else None

    def _episode_plot(self, name: str) -> Any:
        title, unit, explain = _MARKETS[name]
        plot = new_plot(title, "step", unit, height=135, explain=explain)
        plot.name = f"{title} in an episode"
        plot.title.tags = [plot.name]
        plot.xaxis.ticker.desired_num_ticks = plot.yaxis.ticker.desired_num_ticks = 4
        plot.yaxis.formatter = short_ticks()
        whole_ticks(plot.xaxis)
        add_glyph(plot, Line, self._episode, x="t", y=name, color=BLUE, line_width=2)
        add_glyph(plot, Scatter, self._episode, x="t", y=0, alpha=0)  # so that the axis includes 0
        self._overlays[name] = Overlay(plot)
        keep_axes(plot, empty=True)
        return plot

    def _show_responses(self, run: RunFollower | None) -> None:
        if rows := _responses_to(run.folder, self.listed_runs) if run else []:
            headings = ("Role", "Return before", "Gain", "Standard error", "Run")
            title = "Best responses, on fresh episodes"
            self._responses.show_elements(table(title, headings, rows, _COLUMNS))
        else:
            how = "No best response yet. Choose a role under “Best response of”, and start from"
            name = run.name if run and run.folder.parent == runs_folder() else "this run's folder"
            self._responses.show(f"{how} {name}." if run else "")


def _settings_of(run: RunFollower | None) -> EconomySettings | None:
    try:
        settings = run and settings_from(run.manifest["settings"])
    except InputError:
        return None
    return settings if isinstance(settings, EconomySettings) else None


def _columns(recorded: Any) -> dict[str, Any]:
    try:
        series = np.array([recorded["series"][name] for name in _MARKETS], float)
        steps = np.arange(series.reshape(len(_MARKETS), -1).shape[1])
    except (KeyError, TypeError, ValueError, OverflowError):
        return {name: [] for name in ("t", *_MARKETS)}
    return {"t": steps, **dict(zip(_MARKETS, series.reshape(len(_MARKETS), -1), strict=True))}


def _in_episode(market: str, run: Followed) -> tuple[Any, Any]:
    columns = _columns(document_of(run, EPISODE))
    return columns["t"], columns[market]


def _responses_to(run: Path, names: Sequence[str]) -> list[tuple[str, ...]]:
    """Finds the finished best responses to this run, or this run if it is one itself."""
    rows = []
    for other in map(run.with_name, names):
        if "-response-" not in other.name and other != run:
            continue
        try:
            start = Path(read_document(other / MANIFEST)["settings"]["start_from"])
            status = read_document(other / STATUS)
            response = status["best_response"]
            if other == run or run.name in (start.name, start.parent.name):
                numbers = (status["initial_return"], response["gain"], response["error"])
                rows.append((str(response["role"]), *map(figure, numbers), other.name))
        except (InputError, KeyError, TypeError):
            continue
    return rows


class Timeline:
    """The curriculum: when each role learns, and when each action becomes allowed."""

    def __init__(self) -> None:
        self.plot = plot = new_plot(
            "Curriculum",
            "iteration (the dashed line is now)",
            "",
            height=200,
            explain="When each role learns, and when each price, wage and tax may first be chosen.",
            x_range=Range1d(0, 1),
            y_range=FactorRange(*reversed(_LANES)),
        )
        plot.xaxis.formatter, plot.grid.visible = NumeralTickFormatter(format="0.[0]a"), False
        self._bars = empty_source("lane", "first", "end", "what", "colour")
        self._labels = empty_source("lane", "first", "label")
        bars = add_glyph(
            plot,
            HBar,
            self._bars,
            y="lane",
            height=0.8,
            right="end",
            left="first",
            color="colour",
            line_color="white",
        )
        plot.text(
            "first",
            "lane",
            "label",
            source=self._labels,
            x_offset=3,
            text_baseline="middle",
            text_font_size="11px",
            text_color="white",
        )
        add_hover(plot, [bars], from_iteration="@first{0,0}", what="@what")
        self._now = Span(
            location=0, dimension="height", line_color=ORANGE, line_width=2, line_dash="dashed"
        )
        plot.add_layout(self._now)
        saves_as(plot, self._series)

    def plan(self, settings: EconomySettings | None) -> None:
        end = settings.iterations if settings else 1
        bars = [*_turns(settings), *_openings(settings)] if settings else []
        self._bars.data = {name: [bar[i] for bar in bars] for i, name in enumerate(self._bars.data)}
        # A label needs room before the next one. The others are a hover away.
        labels = [
            (lane, first, what)
            for (lane, first, _, what, _), after in zip(bars, [*bars[1:], None], strict=False)
            if not after or after[0] != lane or after[1] - first > end * len(what) / 150
        ]
        self._labels.data = {
            name: [x[i] for x in labels] for i, name in enumerate(self._labels.data)
        }
        self.plot.x_range.end = end

    def move_to(self, iteration: float) -> None:
        self._now.location = iteration

    def _series(self) -> list[Series]:
        columns = (self._bars.data[name] for name in ("lane", "first", "end", "what"))
        units = ("iteration", "iteration", "")
        return table_series("Curriculum", ("from", "to", "what"), zip(*columns, strict=True), units)


_Bar = tuple[str, float, float, str, str]


def _turns(settings: EconomySettings) -> list[_Bar]:
    bars = []
    for role in ROLES:
        spans, period = settings.turns(role)
        what = f"every {period}" if period > 1 else ""
        for first, end in spans[:50]:
            bars.append((f"{role} learns", first, min(end, settings.iterations), what, GREEN))
    return [bar for bar in bars if bar[1] < bar[2]]


def _openings(settings: EconomySettings) -> list[_Bar]:
    """Returns the bars that show when actions become allowed. Each overlaps the one before."""
    end, bars = settings.iterations, []
    for name, choices in _CHOICES.items():
        lane, pinned = f"{name} allowed", settings.pinned_choice(name)
        opened = defaultdict(list)
        for value in () if pinned else choices:

            def allowed(iteration: int, name: str = name, value: float = value) -> bool:
                return settings.allows(name, value, iteration)

            opened[bisect.bisect_left(range(end), True, key=allowed)].append(f"{value:g}")
        bars += [(lane, 0, end, f"pinned to {pinned}", BLUE)] if pinned else []
        for first, values in sorted(opened.items()):
            bars += [(lane, first, end, "+ " * bool(first) + ", ".join(values), BLUE)] * (
                first < end
            )
    return list(bars)
