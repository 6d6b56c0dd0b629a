"""The economy's scene: its markets over an episode and over training, and best responses."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.errors import InputError, figure
from workbench.learn.curriculum import EconomySettings
from workbench.learn.presets import settings_from
from workbench.reporting.html import table
from workbench.runs.folder import MANIFEST, STATUS, read_document
from workbench.runs.follower import RunFollower
from workbench.views.curves import Curve, CurvePlot
from workbench.views.plots import (
    BLUE,
    empty_source,
    keep_axes,
    new_plot,
    plot_row,
    short_ticks,
    whole_ticks,
)
from workbench.views.scenes.roles import RolesScene
from workbench.views.scenes.timeline import Timeline
from workbench.views.text import Text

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


class EconomyScene(RolesScene):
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
                curve.display(run, [], redo=False)
            last = run.series["price"].last if run and "price" in run.series else None
            self._timeline.move_to(
                last[0] / self._settings.batch_size if last and self._settings else 0
            )
        if (recorded := run and run.episode) is not self._recorded:
            self._recorded, self._episode.data = recorded, _columns(recorded)
            for plot in self._in_episode:
                keep_axes(plot, empty=not len(self._episode.data["t"]))
        if time.monotonic() - self._looked_at >= _LOOK_SECONDS:
            self._looked_at = time.monotonic()
            self._show_responses(run)

    def _episode_plot(self, name: str) -> Any:
        title, unit, explain = _MARKETS[name]
        plot = new_plot(title, "step", unit, height=135, explain=explain)
        plot.name = f"{title} in an episode"
        plot.xaxis.ticker.desired_num_ticks = plot.yaxis.ticker.desired_num_ticks = 4
        plot.yaxis.formatter = short_ticks()
        whole_ticks(plot.xaxis)
        plot.line("t", name, source=self._episode, color=BLUE, line_width=2)
        plot.scatter("t", 0, source=self._episode, alpha=0)  # so that the axis includes 0
        keep_axes(plot, empty=True)
        return plot

    def _show_responses(self, run: RunFollower | None) -> None:
        if rows := _responses_to(run.folder, self.listed_runs) if run else []:
            headings = ("Role", "Return before", "Gain", "Standard error", "Run")
            title = "Best responses, on fresh episodes"
            self._responses.show_elements(table(title, headings, rows, _COLUMNS))
        else:
            how = "No best response yet. Choose a role under “Best response of”, and start from"
            self._responses.show(f"{how} {run.name}." if run else "")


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


def _responses_to(run: Path, names: Sequence[str]) -> list[tuple[str, ...]]:
    """The finished ones that started from this run, or this run itself if it is one."""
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
