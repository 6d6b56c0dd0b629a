"""Comparing runs in the Training view, as `workbench compare` does."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.errors import InputError
from workbench.reporting.html import finding_cards, listed
from workbench.reporting.results import CHANGED_SETTINGS
from workbench.runs.comparison import BANDS, Comparison, Side, apart_from_seed, split_by_settings
from workbench.runs.folder import runs_folder
from workbench.runs.follower import RunFollower
from workbench.runs.record import Record, record_of
from workbench.runs.writer import versions
from workbench.views.common.curves import CurveChoice
from workbench.views.common.form import FULL_WIDTH
from workbench.views.common.run_picker import RunPicker, experiment_of, label_of, settings_of
from workbench.views.common.text import Text, Verdict
from workbench.views.export.buttons import for_a_guest
from workbench.views.training.scenes.registry import described

if TYPE_CHECKING:
    from workbench.views.common.holoviews_plots import Grid

MAX_SIDE = 10
_READ_SECONDS = 0.05  # at a time, so that other tabs are served meanwhile
_REDRAW_SECONDS = 2.0
_HOW = f"Choose a run, or up to {MAX_SIDE} seeds, for each side."


class RunComparison:
    """Two lists of runs to choose from, and their comparison, which follows them as they grow."""

    def __init__(self, guest: bool) -> None:
        self._root, self._guest = runs_folder(), guest
        self._sides = [
            pmui.MultiChoice(label=label, max_items=MAX_SIDE, visual_size="small", **FULL_WIDTH)
            for label in ("Before", "After")
        ]
        self._choice = CurveChoice()
        self.controls = [*self._sides, self._choice.control, Text("hint", f"{_HOW} {BANDS}")]
        self._differences, self._findings = Text("contents"), Text("findings")
        self._plots = pn.Column(sizing_mode="stretch_width")
        self._grid: Grid | None = None
        self._layers: object = None
        self._runs: dict[str, RunFollower] = {}
        self._unread: list[RunFollower] = []
        self._chosen: list[list[str]] = []
        self._comparison: Comparison | None = None
        self._stamps: object = None
        self._drawn_at = 0.0
        self.verdict: Verdict = "open", "Reading.", ""

    @property
    def chosen(self) -> list[list[str]]:
        return [[n for n in side.value if n in side.values][:MAX_SIDE] for side in self._sides]

    def offer(self, names: Sequence[str]) -> None:
        """Lists these runs. The host's chosen runs stay listed when newer ones displace them."""
        for side in self._sides:
            kept = [] if self._guest else side.value
            labels = {label_of(name): name for name in (*names, *kept)}
            if labels != side.options:
                side.options = labels

    def choose(self, sides: Sequence[Sequence[str]]) -> None:
        for side, names in zip(self._sides, sides, strict=False):
            side.value = [name for name in names if name in side.values][:MAX_SIDE]

    def refresh(self) -> None:
        try:
            self._follow()
        except InputError as error:
            self._clear("warn", "These cannot be compared.", str(error))
        if self._comparison:
            self._draw_curves(self._comparison)

    def record(self) -> Record | None:
        if not (comparison := self._comparison):
            return None
        return Record("", comparison.report(), versions=versions(), command=_command(comparison))

    def _follow(self) -> None:
        if (chosen := self.chosen) != self._chosen:
            self._chosen, self._stamps, self._drawn_at = chosen, None, 0.0
            known, self._runs, self._unread = self._runs, {}, []
            self._clear("open", "Reading." if all(chosen) else "Nothing to compare yet.", _HOW)
            self._runs = {
                name: known.get(name) or RunFollower(self._root / name)
                for name in (*chosen[0], *chosen[1])
                if all(chosen)
            }
        if not self._runs or time.monotonic() - self._drawn_at < _REDRAW_SECONDS:
            return
        self._unread = self._unread or list(self._runs.values())
        deadline = time.monotonic() + _READ_SECONDS
        while self._unread:
            if time.monotonic() > deadline:
                return
            if not self._unread[-1].poll():
                self._unread.pop()
        self._drawn_at = time.monotonic()
        if (stamps := [_stamp(run) for run in self._runs.values()]) != self._stamps:
            self._stamps = stamps
            self._draw(Comparison(*self._records()))

    def _records(self) -> list[Side]:
        sides = [[record_of(self._runs[name]) for name in side] for side in self._chosen]
        if self._guest:
            sides = [[for_a_guest(record) for record in side] for side in sides]
            if not all(record.settings for side in sides for record in side):
                # One side's hidden settings would all seem to differ.
                sides = [[replace(record, settings={}) for record in side] for side in sides]
        return sides

    def _draw(self, comparison: Comparison) -> None:
        self._comparison, summary = comparison, comparison.report().summary()
        self.verdict = summary.tone, summary.headline, summary.detail
        if self._guest and not comparison.after[0].settings:
            self._differences.show("Only the host sees the settings of these runs.")
        elif changed := summary.tables.get(CHANGED_SETTINGS):
            self._differences.show_elements(*listed({CHANGED_SETTINGS: changed}))
        else:
            self._differences.show("No setting differs.")
        self._findings.show_elements(*finding_cards(summary, fold=True))
        self._draw_curves(comparison, changed=True)

    def _draw_curves(self, comparison: Comparison, changed: bool = False) -> None:
        """Builds new plots only if their layers differ, so that growing runs keep the zoom."""
        from workbench.views.common.holoviews_plots import comparison_grid

        bands, preset = comparison.bands, comparison.after[0].settings.get("preset")
        names = self._choice.among(bands)
        layers = [
            (n, band and (band.runs, len(band.steps) > 1)) for n in names for band in bands[n]
        ]
        if layers != self._layers:
            curves = [described(name, preset) for name in names]
            self._layers, self._grid = (
                layers,
                comparison_grid(curves, comparison) if curves else None,
            )
            self._plots.objects = [self._grid] if self._grid else []
        elif changed and self._grid:
            self._grid.send(comparison)

    def _clear(self, *verdict: Any) -> None:
        self._comparison, self.verdict, self._plots.objects = None, verdict, []
        self._grid = self._layers = None
        self._differences.show("")
        self._findings.show("")

    def __panel__(self) -> pn.viewable.Viewable:
        return pn.Column(
            self._differences, self._findings, self._plots, sizing_mode="stretch_width"
        )


class CompareSwitch:
    """The switch that builds a comparison on request. Its `value`, for links, is `A,B/C,D`."""

    def __init__(self, guest: bool, runs: RunPicker) -> None:
        self.switch = pmui.Switch(label="Compare runs", size="small", margin=(2, 4))
        self._guest, self._runs = guest, runs
        self._comparison: RunComparison | None = None

    @property
    def value(self) -> str:
        comparison = self.switch.value and self._comparison
        return "/".join(map(",".join, comparison.chosen)) if comparison else ""

    @value.setter
    def value(self, text: str) -> None:
        self.switch.value = bool(text)
        if comparison := self.poll():
            comparison.choose([side.split(",") for side in f"{text}/".split("/")])

    def poll(self) -> RunComparison | None:
        if not self.switch.value:
            self._comparison = None
            return None
        names, shown = self._runs.runs, self._runs.shown
        fresh = self._comparison is None
        self._comparison = self._comparison or RunComparison(self._guest)
        self._comparison.offer(names)
        if fresh:
            self._comparison.choose(_likely_sides(names, shown.name if shown else ""))
        self._comparison.refresh()
        return self._comparison


def _likely_sides(names: Sequence[str], shown: str) -> list[list[str]]:
    """Proposes the newest seeds with other settings, against the shown run and its other seeds."""
    if not names:
        return [[], []]
    latest = shown if shown in names else names[0]
    alike = [name for name in names if experiment_of(name) == experiment_of(latest)]
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys([latest, *alike]):
        groups.setdefault(apart_from_seed(settings_of(runs_folder() / name)), []).append(name)
    after, *earlier = groups.values()
    return [earlier[0], after] if earlier else [after[1:2], after[:1]]


def _stamp(run: RunFollower) -> object:
    """Gives a value that changes whenever the run does."""
    return sum(each.count for each in run.series.values()), len(run.findings), run.status


def _command(comparison: Comparison) -> str:
    """Gives the equivalent command, or "" if it would sort these runs into other sides."""
    records = [*comparison.before, *comparison.after]
    try:
        fits = len(records) == 2 or split_by_settings(records)[0] == comparison.before
    except InputError:
        fits = False
    return shlex.join(["workbench", "compare", *(each.name for each in records)]) if fits else ""
