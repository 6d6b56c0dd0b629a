"""Makes a profile's report from the logs of its threads. docs/profile.md describes its `data`."""

import math
from collections import Counter
from typing import Any

from workbench.core.findings import Report
from workbench.reporting.profiled import APART, OTHER, PHASES, UPDATE
from workbench.reporting.words import counted
from workbench.runs.verdict import Doubt, mark_inconclusive
from workbench.timing.profile.checks import NO_ENVIRONMENT, UNSTEADY
from workbench.timing.profile.logs import Logs, Thread, added
from workbench.timing.profile.phases import COMPILATION, WARMUP, users_place
from workbench.timing.profile.records import Place
from workbench.timing.profile.steady import Part, Steady
from workbench.watching.sites import site_at

_MOST_LINES, _MOST_PERIODS, _MOST_WORKERS = 20, 200, 64
_FEWEST_SECONDS, _FEWEST_UPDATES = 0.1, 2

NOTHING_SEEN = (
    "No training was seen: no environment stepped, and torch made no backward pass or optimiser "
    "step. Profile the process that trains."
)
_NO_ENVIRONMENT = (
    "No environment stepped. A simulator that is not a step returning an observation, a reward and "
    "flags, or that is compiled as a whole, counts as other, or as policy if it is a network."
)
_BY_HAND = (
    "No torch optimiser ran, so the update is the code that changes what the policy reads. "
    "Learning that is done in any other way counts as other."
)
_NO_SOURCE = (
    "The source of the training loop could not be read. So beside backward passes and optimiser "
    "steps, only networks and distributions count as policy or update."
)
_SIDE_BY_SIDE = (
    "Acting and learning ran in different threads or processes. Where they overlap, the phases "
    "share the time; each one's own split is listed too."
)
_SEVERAL = "Several threads or processes learn. The figures are of the first in the list."
_ON_A_GPU = (
    "The phases are the host's time. A GPU works behind the host, so a wait for it counts where "
    "the host waits, whichever phase gave it the work."
)


class Figures:
    """The steady state of the thread that learns most, with that of any threads that act for it."""

    def __init__(self, logs: Logs) -> None:
        """There must be a thread in the logs."""
        self._logs, threads = logs, logs.threads
        lead = max(threads, key=lambda each: (each.updates, each.counts["env_steps"]))
        self.lead = Steady(lead, bool(lead.updates))
        others = [each for each in threads if each is not lead]
        acting = [each for each in others if each.counts["env_steps"] and not each.updates]
        is_alone = self.lead.total.counts["env_steps"] or not lead.updates
        self.actors = [] if is_alone else [Steady(each, True, only_acts=True) for each in acting]
        self._peers = [Steady(each, True) for each in others if each.updates][:_MOST_WORKERS]
        """Other ranks, or other jobs of a sweep."""
        own = self.lead.total
        # As a whole: within one part, turns do not average out.
        self._total = self._with_actors(own)
        self._waited = own.seconds - self._total.seconds
        """For how long the learner only waited for the actors' windows."""
        kept = self._total.seconds / (own.seconds or 1)
        self._parts = [self._with_actors(p).scaled_to(kept * p.seconds) for p in self.lead.parts]

    def _with_actors(self, own: Part) -> Part:
        """Adds what an average actor did meanwhile. `other` is the time in which none worked."""
        if not self.actors:
            return own
        theirs, steps, lost = dict.fromkeys(PHASES, 0.0), 0.0, 0.0
        for part in (part for actor in self.actors for part in actor.parts):
            if (common := min(own.end, part.end) - max(own.start, part.start)) > 0:
                share = common / (part.end - part.start)
                lost += common - share * part.seconds
                steps += share * part.counts["transitions"]
                theirs = {phase: s + share * part.phases[phase] for phase, s in theirs.items()}
        at_once = max(1.0, sum(theirs.values()) / (own.end - own.start or 1))
        busy = {p: own.phases[p] + theirs[p] / at_once for p in PHASES if p != OTHER}
        idle = max(0.0, own.seconds - sum(busy.values()) - lost / at_once)
        counts = Counter({**own.counts, "transitions": round(steps)})
        joined = Part(own.start, own.end, counts, busy | {OTHER: idle})
        return joined.scaled_to(min(own.seconds, joined.seconds))

    def fill(self, report: Report, started: float) -> None:
        """Puts the figures into a report. The command was `started` at that time."""
        total, process = self._total, self.lead.thread.process
        threads = [steady.thread for steady in (self.lead, *self.actors)]
        unit = self._unit()
        report.device = process.device.get("name", "cpu")
        if hardware := process.device.get("hardware"):
            report.data["hardware"] = hardware
        report.data |= {
            "steps": self.lead.thread.counts["optimiser_steps"],
            "env_steps": sum(thread.counts["env_steps"] for thread in threads),
            "phases": total.phases,
            "steady_seconds": total.seconds,
            "apart": self._apart(started, started + report.data["seconds"]),
            "unit": "environment steps" if unit == "transitions" else "updates",
            "steps_per_second": total.counts[unit] / (total.seconds or 1),
            "timeline": self._timeline(unit, started),
            "lines": self._lines(),
            "workers": self._workers(),
            "notes": self._notes(report.device),
        }
        if total.seconds and unit != "transitions":
            report.not_checked[NO_ENVIRONMENT.code] = _NO_ENVIRONMENT
        if why := self._why_unsteady():
            mark_inconclusive(report, Doubt(UNSTEADY.code, why))

    def _unit(self) -> str:
        units = ("transitions", "optimiser_steps", "backward_passes")
        return next((unit for unit in units if self._total.counts[unit]), units[0])

    def _apart(self, started: float, now: float) -> dict[str, float]:
        apart, slices = dict(self.lead.apart), self.lead.thread.slices
        apart["profiler"] += self._waited
        apart["startup"] += slices[0].start - started
        apart["shutdown"] += max(0.0, now - slices[-1].end)
        return {kind: max(0.0, apart[kind]) for kind in APART}

    def _timeline(self, unit: str, started: float) -> list[dict[str, Any]]:
        size, periods, step = math.ceil(len(self._parts) / _MOST_PERIODS) or 1, [], 0
        for first in range(0, len(self._parts), size):
            period = Part(self._parts[first].start, 0.0)
            for part in self._parts[first : first + size]:
                period.absorb(part)
            step += period.counts[unit]
            if period.seconds:
                times = {"start": period.start - started, "end": period.end - started}
                rate = {"step": step, "steps_per_second": period.counts[unit] / period.seconds}
                periods.append(times | rate | {"phases": period.phases})
        return periods

    def _lines(self) -> list[dict[str, Any]]:
        lines = added(each for steady in (self.lead, *self.actors) for each in steady.lines.items())
        # Threads that overlap share the time, and one's wait for another is nobody's cost.
        sums = added((phase, seconds) for (_, phase), seconds in lines.items())
        scales = {
            p: min(1.0, self._total.phases[p] / (seconds or 1)) for p, seconds in sums.items()
        }
        scaled = {key: scales[key[1]] * seconds for key, seconds in lines.items()}
        costliest = sorted(
            (scaled or self._lines_of_whole_run()).items(), key=lambda item: -item[1]
        )[:_MOST_LINES]
        return [
            {"file": place.file, "line": place.line, "seconds": seconds, "phase": phase}
            | {"text": site_at(place.file, place.line).describe()["source"]}
            for (place, phase), seconds in costliest
        ]

    def _lines_of_whole_run(self) -> dict[tuple[Place, str], float]:
        """Without a steady state, it is still of use to know where the time went."""
        thread, phases = self.lead.thread, self.lead.phases
        return added(
            ((place, phases.of(span, at)), seconds)
            for piece in thread.slices
            for (span, at), seconds in piece.seconds.items()
            if at is not None and phases.of(span, at) not in (COMPILATION, WARMUP)
            if (place := users_place(thread.process.stacks[at]))
        )

    def _workers(self) -> list[dict[str, Any]]:
        workers = [self.lead, *self.actors, *self._peers][:_MOST_WORKERS]
        apart = len({each.thread.process for each in workers}) > 1
        return [
            {"name": _name(each.thread, apart), "phases": each.total.phases}
            for each in (workers if len(workers) > 1 else ())
        ]

    def _notes(self, device: str) -> list[str]:
        notes = list(self._logs.notes)
        notes += [_BY_HAND] * bool(self._total.phases[UPDATE] and not self.lead.thread.updates)
        notes += [_NO_SOURCE] * self.lead.phases.lacks_source
        notes += [_SIDE_BY_SIDE] * bool(self.actors)
        notes += [_SEVERAL] * bool(self._peers)
        return notes + [_ON_A_GPU] * (device != "cpu")

    def _why_unsteady(self) -> str:
        thread, total = self.lead.thread, self._total
        steps = counted(thread.counts["env_steps"], "environment step")
        updates = total.counts["optimiser_steps"] or total.counts["backward_passes"]
        if not thread.updates and not thread.counts["env_steps"]:
            return NOTHING_SEEN
        if total.seconds < _FEWEST_SECONDS or (thread.updates and updates < _FEWEST_UPDATES):
            return (
                f"The run was too short: of {steps} and {counted(thread.updates, 'update')}, only "
                f"{total.seconds:.2f} s came after the warm-up. Let it train for longer."
            )
        if not total.phases[UPDATE]:
            return f"There were {steps}, but nothing was seen to learn from them."
        return ""


def _name(thread: Thread, with_process: bool) -> str:
    if not with_process:
        return thread.name
    return thread.process.name + f", {thread.name}" * (thread.name != "MainThread")
