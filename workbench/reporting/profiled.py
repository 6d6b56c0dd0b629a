"""Reads a profile out of its report, and puts it into words and tables.

docs/profile.md describes the stored form. This needs neither torch nor the profiled script.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from workbench.reporting import slowness
from workbench.reporting.results import ODD_DATA, Table
from workbench.reporting.words import counted, figure, printable

PHASES = ENVIRONMENT, POLICY, UPDATE, OTHER = "environment", "policy", "update", "other"
APART = {
    "startup": "start-up",
    "warmup": "warm-up",
    "compilation": "compilation",
    "profiler": "the profiler's own",
    "shutdown": "after training",
}
"""The kinds of time that are not steady state: the key in `data.apart`, and its words."""
PROFILE_SECTION = "Profile a script"
"""Where the page's Timing tab shows profiles, as a link names it."""

_SHOWN_LINES, _SHOWN_WORKERS, _LONGEST_TEXT = 5, 8, 60


class Period(NamedTuple):
    """A part of the steady state, in seconds since the script started."""

    start: float
    end: float
    step: int
    """How many steps had been taken by its end, in the profile's `unit`."""
    steps_per_second: float
    phases: dict[str, float]
    """They add up to its length, less what is counted apart."""


class CostlyLine(NamedTuple):
    """A line of the user's, with the steady time that it took in one phase."""

    file: str
    line: int
    text: str
    seconds: float
    phase: str


class Worker(NamedTuple):
    """One of several threads or processes that act or learn, with its own steady seconds."""

    name: str
    phases: dict[str, float]


@dataclass(frozen=True)
class Profile:
    """The figures of one run of `workbench profile`, as far as it has got."""

    phases: dict[str, float]
    apart: dict[str, float]
    steps_per_second: float
    unit: str
    """What the steps are: "environment steps", or "updates" if no environment was seen."""
    timeline: list[Period]
    lines: list[CostlyLine]
    workers: list[Worker]
    device_phases: dict[str, float]
    """How long a GPU was busy with each phase. Empty unless that was measured."""
    notes: list[str]
    trace: str
    """The path of the trace, or empty."""

    @property
    def seconds(self) -> float:
        """The length of the steady state."""
        return sum(self.phases.values())

    @property
    def steps(self) -> float:
        """How many steps the steady state had, in the `unit`."""
        return self.seconds * self.steps_per_second

    @property
    def per_step(self) -> dict[str, float]:
        """Each phase's seconds for one step."""
        return {phase: seconds / (self.steps or 1) for phase, seconds in self.phases.items()}


def read_profile(data: Mapping[str, Any]) -> Profile | None:
    """Takes a report's `data`. Gives None if that is not a profile's, or is damaged."""
    try:
        return Profile(
            _phases(data["phases"]),
            {kind: float(data["apart"][kind]) for kind in APART},
            float(data["steps_per_second"]),
            str(data["unit"]),
            [_period(each) for each in data["timeline"]],
            [_line(each) for each in data["lines"]],
            [Worker(str(each["name"]), _phases(each["phases"])) for each in data["workers"]],
            _phases(data["device_phases"]) if data["device_phases"] else {},
            [str(note) for note in data["notes"]],
            str(PurePath(data["run"], data["trace"])) if data["trace"] else "",
        )
    except ODD_DATA:
        return None


def _phases(stored: Mapping[str, Any]) -> dict[str, float]:
    return {phase: float(stored[phase]) for phase in PHASES}


def _period(stored: Mapping[str, Any]) -> Period:
    start, end, rate = (float(stored[key]) for key in ("start", "end", "steps_per_second"))
    return Period(start, end, int(stored["step"]), rate, _phases(stored["phases"]))


def _line(stored: Mapping[str, Any]) -> CostlyLine:
    file, text, phase = (str(stored[key]) for key in ("file", "text", "phase"))
    return CostlyLine(file, int(stored["line"]), text, float(stored["seconds"]), phase)


def rate_in_words(profile: Profile, device: str) -> str:
    """Gives a sentence, or nothing without a steady state."""
    rate = f"{figure(profile.steps_per_second)} {profile.unit} a second"
    return f"{rate} on {device}, over {_time(profile.seconds)}." * bool(profile.seconds)


def facts(report: Mapping[str, Any]) -> str:
    """Gives the rate, the time that stands apart, any caveats and the trace, a line for each."""
    if not (profile := read_profile(report["data"])):
        return ""
    device, lines = report["data"].get("hardware") or report["device"], []
    if rate := rate_in_words(profile, device):
        lines += [f"{report['target']}: {rate}"]
    apart = [f"{APART[kind]} {_time(s)}" for kind, s in profile.apart.items() if s >= 0.005]
    lines += [f"Left out: {', '.join(apart)}."] * bool(apart)
    lines += profile.notes
    lines += [f"Trace, for ui.perfetto.dev: {profile.trace}"] * bool(profile.trace)
    return "\n".join(map(printable, lines))


def tables(report: Mapping[str, Any]) -> dict[str, Table]:
    """Gives the split, each thread's or process's own, and the costliest lines."""
    if not (profile := read_profile(report["data"])):
        return {}
    found = {}
    if profile.seconds:
        on_device = profile.device_phases
        rows = [
            [phase, f"{seconds:,.2f}", f"{seconds / profile.seconds:.0%}"]
            + ([f"{on_device[phase]:,.2f}"] if on_device else [])
            for phase, seconds in profile.phases.items()
        ]
        found["phase"] = Table(["seconds", "share", *["GPU busy"] * bool(on_device)], rows)
    if profile.workers:
        rows = [_worker_row(worker) for worker in profile.workers[:_SHOWN_WORKERS]]
        if more := len(profile.workers) - len(rows):
            rows.append([f"… and {counted(more, 'other')}", *[""] * len(PHASES)])
        found["thread or process"] = Table(list(PHASES), rows)
    if profile.lines:
        rows = [[_quoted(line), f"{line.seconds:,.2f}", line.phase] for line in profile.lines]
        found["costliest lines"] = Table(["seconds", "phase"], rows[:_SHOWN_LINES])
    return found | slowness.tables(report["data"])


def _time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds < 10 else f"{seconds:,.1f} s"


def _worker_row(worker: Worker) -> list[str]:
    whole = sum(worker.phases.values()) or 1
    return [printable(worker.name), *(f"{part / whole:.0%}" for part in worker.phases.values())]


def _quoted(line: CostlyLine) -> str:
    words = printable(f"{PurePath(line.file).name}:{line.line}  {line.text}")
    return words if len(words) <= _LONGEST_TEXT else f"{words[: _LONGEST_TEXT - 1]}…"
