"""Two profiles side by side: which is faster, in which phase and line, and what was changed."""

from typing import Any, NamedTuple

import numpy as np
import panel as pn

from workbench.core.findings import Report
from workbench.reporting.html import table
from workbench.reporting.profiled import PHASES, Profile
from workbench.reporting.words import figure, printable
from workbench.runs.changes import changes_between
from workbench.runs.entry import RunEntry
from workbench.runs.sources import Source
from workbench.views.common.scripts.since import listed_changes
from workbench.views.common.stack import Stack
from workbench.views.common.text import Text, Verdict
from workbench.views.export.html_report import device_of_report
from workbench.views.timing.edits import edits
from workbench.views.timing.profile_plots import AFTER, BEFORE, Drawn, PairPlots, step_unit
from workbench.views.timing.profile_tables import CHANGE, PERCENT, Line, NumberTable

_PARTS = 5
"""A profile's rate is judged to vary as much as it does among this many parts of it."""


class Side(NamedTuple):
    """One of the two, as far as the visitor may see it."""

    entry: RunEntry
    report: Report
    profile: Profile
    sources: dict[str, Source]

    @property
    def device(self) -> str:
        return device_of_report(self.report)

    @property
    def description(self) -> str:
        return f"{self.entry.label}, on {self.device}"

    @property
    def doubt(self) -> str:
        """Says why its figures are not those of a whole, steady run, if they are not."""
        if self.report.data.get("state") == "running":
            return f"{self.entry.label} is still running."
        if self.report.verdict == "fail":
            return f"{self.entry.label} failed, and its figures are those up to then."
        reason = self.report.reason
        return reason and f"{self.entry.label} is inconclusive. {reason}"


def answer(before: Side, after: Side) -> Verdict:
    """Says in a sentence which is faster, and then all that qualifies it."""
    old, new = before.profile, after.profile
    names = f"{BEFORE}: {before.description}; {AFTER}: {after.description}."
    doubts = [each.doubt for each in (before, after) if each.doubt]
    if not (old.steps_per_second and new.steps_per_second):
        return "open", "Nothing to compare: one has no steady state.", "\n".join([names, *doubts])
    if old.unit != new.unit:
        why = f"{BEFORE} counts {old.unit}, and {AFTER} {new.unit}."
        return "warn", "Only their shares can be compared.", "\n".join([why, names, *doubts])
    ratio = new.steps_per_second / old.steps_per_second
    times = figure(max(ratio, 1 / ratio))
    speed = f"{times} times {'as fast as' if ratio > 1 else 'as slow as'}"
    rates = f"{figure(new.steps_per_second)} against {figure(old.steps_per_second)} {new.unit}"
    headline = f"{AFTER} is {'as fast as' if times == '1' else speed} {BEFORE}: {rates} a second."
    (low, high), (other_low, other_high) = _range_of_rate(old), _range_of_rate(new)
    if low <= other_high and other_low <= high:
        said = "Their rates overlap from one moment to the next, so the difference may be chance."
    else:
        unit, scale = step_unit(old, new)
        phase = max(PHASES, key=lambda p: (old.per_step[p] - new.per_step[p]) * (ratio - 1))
        costs = (figure(scale * each.per_step[phase]) for each in (old, new))
        said = f"The largest change is in {phase}, from {' to '.join(costs)} {unit}."
    doubts += ["They ran on different devices."] * (before.device != after.device)
    return "warn" if doubts else "open", headline, "\n".join([said, names, *doubts])


def _range_of_rate(profile: Profile) -> tuple[float, float]:
    """Gives the least and the greatest rate among parts of the steady state."""
    if len(profile.timeline) < 2:
        return 0.0, np.inf
    periods = np.array([(sum(p.phases.values()), p.steps_per_second) for p in profile.timeline])
    parts = np.array_split(periods, min(_PARTS, len(periods)))
    rates = [float(part.prod(1).sum() / (part[:, 0].sum() or 1)) for part in parts]
    return min(rates), max(rates)


class ProfilePair:
    """The answer, the plots and the tables of a comparison."""

    def __init__(self) -> None:
        self._plots, self._place = PairPlots(), Stack()
        self._phases, self._lines = NumberTable(), NumberTable()
        self._settings, self._edits, self._findings = (Text("findings") for _ in range(3))
        self._sources: object = None

    def display(self, before: Side, after: Side) -> None:
        are_steady = before.profile.seconds and after.profile.seconds
        self._place.show(*[self._plots] if are_steady else [])
        if are_steady:
            self._plots.display(
                Drawn(f"{BEFORE}: {before.entry.label}", before.device, before.profile),
                Drawn(f"{AFTER}: {after.entry.label}", after.device, after.profile),
            )
        if are_steady and before.profile.unit == after.profile.unit:
            self._tabulate(before.profile, after.profile)
        else:
            self._phases.clear()
            self._lines.clear()
        headings, rows = ["Setting", BEFORE, AFTER], _changed(before, after)
        self._settings.show_elements(table("What changed in the settings", headings, rows))
        if (sources := (before.sources, after.sources)) != self._sources:
            self._sources = sources
            self._edits.show_elements(*edits(*sources))
        changes = changes_between(before.report, after.report)
        listed = listed_changes(changes, f"Findings from {BEFORE} to {AFTER}", to_source=False)
        self._findings.show_elements(*listed if any(changes) else ())

    def _tabulate(self, old: Profile, new: Profile) -> None:
        unit, scale = step_unit(old, new)
        costs = {BEFORE: unit, AFTER: unit, CHANGE: unit}

        def compared(before: float | None, after: float | None) -> list[float | None]:
            change = None if before is None or after is None else after - before
            return [None if each is None else scale * each for each in (before, after, change)]

        rows: list[list[Any]] = [
            [phase, *compared(old.per_step[phase], new.per_step[phase])]
            + [100 * each.phases[phase] / each.seconds for each in (old, new)]
            for phase in PHASES
        ]
        totals = (sum(each.per_step.values()) for each in (old, new))
        rows.append(["all", *compared(*totals), 100.0, 100.0])
        shares = {"Share before": PERCENT, "Share after": PERCENT}
        self._phases.show("Phases, before and after", "Phase", costs | shares, rows)
        (was, was_at), (now, now_at) = _costs_of_lines(old), _costs_of_lines(new)
        # A line that is only in one list may be gone, or merely cheap, so it is given no change.
        lines = sorted(was | now, key=lambda key: -max(was.get(key, 0), now.get(key, 0)))
        rows = [[(was_at | now_at)[key], *compared(was.get(key), now.get(key))] for key in lines]
        self._lines.show("Costliest lines, before and after", "Line", costs, rows)

    def __panel__(self) -> pn.viewable.Viewable:
        parts: list[Any] = [self._place, self._phases, self._settings, self._edits]
        return pn.Column(*parts, self._findings, self._lines, sizing_mode="stretch_width")


def _costs_of_lines(profile: Profile) -> tuple[dict[str, float], dict[str, Line]]:
    """Gives seconds per step, and places, by the lines' text, which outlasts an edit above them."""
    costs: dict[str, float] = {}
    for each in profile.lines:
        costs[each.text] = costs.get(each.text, 0) + each.seconds / (profile.steps or 1)
    return costs, {e.text: Line(e.file, e.line, e.text) for e in reversed(profile.lines)}


def _changed(before: Side, after: Side) -> list[list[str]]:
    """Lists the script, arguments, options, device and versions that differ."""
    old, new = (
        {"script": side.entry.script, "ran on": side.device}
        | side.entry.settings
        | side.entry.conditions
        for side in (before, after)
    )
    return [
        [printable(name), *(printable(v.get(name, "not given") or "given") for v in (old, new))]
        for name in old | new
        if old.get(name) != new.get(name)
    ]
