"""Comparing runs in the Training view, as `workbench compare` does."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.errors import InputError
from workbench.runs.comparison import Comparison, Side, apart_from_seed, split_by_settings
from workbench.runs.folder import runs_folder
from workbench.runs.follower import RunFollower
from workbench.runs.record import Record, record_of
from workbench.runs.writer import versions
from workbench.views.comparison import (
    BANDS,
    BandPlot,
    changed_findings,
    differences,
    verdict_of_comparison,
)
from workbench.views.curves import CurveChoice
from workbench.views.form import FULL_WIDTH
from workbench.views.plots import plot_rows
from workbench.views.run_picker import RunPicker, experiment_of, label_of, settings_of
from workbench.views.scenes.registry import described
from workbench.views.sharing.buttons import for_a_guest
from workbench.views.text import Text, Verdict

MAX_SIDE = 10
_READ_SECONDS = 0.05  # at a time, so that other tabs are served meanwhile
_REDRAW_SECONDS = 2.0
_HOW = f"Choose a run, or up to {MAX_SIDE} seeds, for each side."


class RunComparison:
    def __init__(self, guest: bool) -> None:
        self._root, self._guest = runs_folder(), guest
        self._sides = [
            pmui.MultiChoice(label=label, max_items=MAX_SIDE, visual_size="small", **FULL_WIDTH)
            for label in ("Before", "After")
        ]
        self._choice = CurveChoice()
        self.controls = [*self._sides, self._choice.control, Text("hint", f"{_HOW} {BANDS}")]
        self._differences, self._findings = Text("contents"), Text("findings")
        self._rows = pn.Column(sizing_mode="stretch_width")
        self._plots: list[BandPlot] = []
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
        """For the host, a chosen run stays on offer once newer ones have pushed it off the list."""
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
        self._comparison, self.verdict = comparison, verdict_of_comparison(comparison)
        if self._guest and not comparison.after[0].settings:
            self._differences.show("Only the host sees the settings of these runs.")
        else:
            self._differences.show_elements(differences(comparison))
        self._findings.show_elements(*changed_findings(comparison))
        self._draw_curves(comparison, changed=True)

    def _draw_curves(self, comparison: Comparison, changed: bool = False) -> None:
        preset = comparison.after[0].settings.get("preset")
        curves = [described(name, preset) for name in self._choice.among(comparison.bands)]
        if curves != [each.curve for each in self._plots]:
            self._plots, changed = [BandPlot(curve) for curve in curves], True
            self._rows.objects = plot_rows([each.plot for each in self._plots])
        for each in self._plots if changed else ():
            each.display(comparison.bands[each.curve.metric])

    def _clear(self, *verdict: Any) -> None:
        self._comparison, self.verdict, self._plots, self._rows.objects = None, verdict, [], []
        self._differences.show("")
        self._findings.show("")

    def __panel__(self) -> pn.viewable.Viewable:
        return pn.Column(self._differences, self._findings, self._rows, sizing_mode="stretch_width")


class CompareSwitch:
    """Builds the comparison once it is asked for. As a link has it, its `value` is `A,B/C,D`."""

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
    """The shown run and its other seeds, after the newest seeds that had other settings."""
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
    """It changes whenever the run does."""
    return sum(each.count for each in run.series.values()), len(run.findings), run.status


def _command(comparison: Comparison) -> str:
    """Empty if the command would sort these runs into other sides."""
    records = [*comparison.before, *comparison.after]
    try:
        fits = len(records) == 2 or split_by_settings(records)[0] == comparison.before
    except InputError:
        fits = False
    return shlex.join(["workbench", "compare", *(each.name for each in records)]) if fits else ""
