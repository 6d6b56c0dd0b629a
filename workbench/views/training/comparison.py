"""Comparing runs in the Training view, as `workbench compare` does."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.errors import InputError
from workbench.reporting.html import finding_cards, listed
from workbench.reporting.results import CHANGED_SETTINGS
from workbench.runs.comparison import BANDS, Comparison, Side, apart_from_seed, split_by_settings
from workbench.runs.entry import RunEntry, experiment_of
from workbench.runs.folder import runs_folder
from workbench.runs.follower import RunFollower
from workbench.runs.record import Record, record_of
from workbench.runs.writer import versions
from workbench.views.common.curves import CurveChoice
from workbench.views.common.run_choice import RunChoice, RunMenu, follow, labels_of, why_missing
from workbench.views.common.run_picker import RunPicker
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

    def __init__(self, guest: bool, runs: RunChoice) -> None:
        self._guest, self._all = guest, runs
        self.chosen: list[list[str]] = [[], []]
        """The keys of each side's runs."""
        self._menus = [
            RunMenu(label, partial(self.choose, side), MAX_SIDE)
            for side, label in enumerate(("Before", "After"))
        ]
        self.curve_choice = CurveChoice()
        self.controls = [menu.control for menu in self._menus]
        self.controls += [self.curve_choice.control, Text("hint", f"{_HOW} {BANDS}")]
        self._differences, self._findings = Text("contents"), Text("findings")
        self._plots = pn.Column(sizing_mode="stretch_width")
        self._grid: Grid | None = None
        self._layers: object = None
        self._runs: dict[str, RunFollower] = {}
        self._unread: list[RunFollower] = []
        self._sides: list[list[str]] = []
        self._comparison: Comparison | None = None
        self._stamps: object = None
        self._drawn_at = 0.0
        self.verdict: Verdict = "open", "Reading.", ""

    def choose(self, side: int, keys: Sequence[str]) -> None:
        self.chosen[side] = list(dict.fromkeys(filter(None, keys)))[:MAX_SIDE]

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
        command = _command(comparison, self._guest)
        return Record("", comparison.report(), versions=versions(), command=command)

    def _find(self) -> list[list[RunEntry]]:
        """Gives each side's runs, and shows them in the menus. Raises if one has gone."""
        found = {key: self._all.runs.find(key) for side in self.chosen for key in side}
        sides = [[entry for key in side if (entry := found[key])] for side in self.chosen]
        labels = labels_of(self._all.listed, *sides)
        gone = [key for key, entry in found.items() if not entry]
        labels |= {key: f"Not found ({number})" for number, key in enumerate(gone, 1)}
        for menu, keys in zip(self._menus, self.chosen, strict=True):
            menu.show(labels, [entry.key if (entry := found[key]) else key for key in keys])
        if gone:
            self._sides = []
            raise InputError(why_missing(gone[0], self._guest))
        return sides

    def _follow(self) -> None:
        entries = self._find()
        if (sides := [[entry.key for entry in side] for side in entries]) != self._sides:
            self._sides, self._stamps, self._drawn_at = sides, None, 0.0
            known, self._runs, self._unread = self._runs.values(), {}, []
            self._clear("open", "Reading." if all(sides) else "Nothing to compare yet.", _HOW)
            if all(sides):
                self._runs = {entry.key: follow(entry, known) for side in entries for entry in side}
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
        runs = [[self._runs[key] for key in side] for side in self._sides]
        sides = [[replace(record_of(run), name=run.label) for run in side] for side in runs]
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
        names = self.curve_choice.among(bands)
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
        if text:
            self._comparison = self._comparison or RunComparison(self._guest, self._runs.choice)
            for side, keys in enumerate(f"{text}/".split("/")[:2]):
                self._comparison.choose(side, keys.split(","))

    def poll(self) -> RunComparison | None:
        if not self.switch.value:
            self._comparison = None
            return None
        if self._comparison is None:
            choice = self._runs.choice
            self._comparison = RunComparison(self._guest, choice)
            for side, entries in enumerate(_likely_sides(choice.listed, choice.entry)):
                self._comparison.choose(side, [entry.key for entry in entries])
        self._comparison.refresh()
        return self._comparison


def by_settings(entries: Sequence[RunEntry]) -> list[list[RunEntry]]:
    """Groups the runs that differ only in their seed."""
    groups: dict[tuple[str, str], list[RunEntry]] = {}
    for entry in entries:
        settings = {name.lstrip("-"): text for name, text in entry.settings.items()}
        groups.setdefault((entry.script, apart_from_seed(settings)), []).append(entry)
    return list(groups.values())


def _likely_sides(listed: list[RunEntry], shown: RunEntry | None) -> list[list[RunEntry]]:
    """Proposes the newest seeds with other settings, against the shown run and its other seeds."""
    if not listed:
        return [[], []]
    latest = shown or listed[0]
    experiment, others = experiment_of(latest.folder.name), (e for e in listed if e != latest)
    alike = [entry for entry in others if experiment_of(entry.folder.name) == experiment]
    after, *earlier = by_settings([latest, *alike])
    return [earlier[0], after] if earlier else [after[1:2], after[:1]]


def _stamp(run: RunFollower) -> object:
    """Gives a value that changes whenever the run does."""
    return sum(each.count for each in run.series.values()), len(run.findings), run.status


def _command(comparison: Comparison, guest: bool) -> str:
    """Gives the equivalent command, or "" if it would sort these runs into other sides."""
    records = [*comparison.before, *comparison.after]
    try:
        fits = len(records) == 2 or split_by_settings(records)[0] == comparison.before
    except InputError:
        fits = False
    folders, own = [each.folder for each in records if each.folder], runs_folder()
    if not fits or (guest and any(folder.parent != own for folder in folders)):
        return ""
    names = [folder.name if folder.parent == own else str(folder) for folder in folders]
    return shlex.join(["workbench", "compare", *names])
