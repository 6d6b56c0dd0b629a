"""Finds one thread's steady state, and adds up its time by phase, by period and by line."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from workbench.reporting.profiled import APART, PHASES
from workbench.timing.profile.logs import Slice, Thread, Where, added
from workbench.timing.profile.phases import COMPILATION, WARMUP, Phases, users_place
from workbench.timing.profile.records import ENDED, Place, Span

_SLOW_START, _MOST_WARMUP = 2.5, 0.2
"""First iterations that take so many times the usual are warm-up, up to this share of the steps."""


@dataclass
class Part:
    """The steady time between two moments, by phase, and the steps in it."""

    start: float
    end: float
    counts: Counter[str] = field(default_factory=Counter)
    phases: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())

    def scaled_to(self, seconds: float) -> "Part":
        factor = seconds / (self.seconds or 1)
        return replace(self, phases={phase: factor * s for phase, s in self.phases.items()})

    def absorb(self, later: "Part") -> None:
        self.end = later.end
        self.counts += later.counts
        for phase, seconds in later.phases.items():
            self.phases[phase] += seconds


class Steady:
    """The figures of one thread. `apart` has all of its time that is in none of the `parts`."""

    def __init__(self, thread: Thread, learns: bool, only_acts: bool = False) -> None:
        """One that `only_acts` for another keeps all its time, of which that one takes its part."""
        self.thread, self.phases = thread, Phases(thread, learns)
        self.apart = dict.fromkeys(APART, 0.0)
        self.parts: list[Part] = []
        """Whole iterations, where the thread has any."""
        self.lines: defaultdict[tuple[Place, str], float] = defaultdict(float)
        self.spans: Counter[Span] = Counter()
        first, *running = thread.slices
        last = running.pop() if running and _is_after_training(running[-1]) else None
        begin, end = (0, len(running)) if only_acts else self._bounds(running)
        steady = running[begin:end]
        self._set_apart([first], "startup")
        self._set_apart(running[:begin], WARMUP)
        self._set_apart(running[end:], "shutdown")
        clean = [piece for piece in steady if not piece.is_window]
        self._sampled: defaultdict[Span, dict[int | None, float]] = defaultdict(dict)
        for (span, at), seconds in added(self._in_phases(clean)).items():
            if at is not None:
                self._sampled[span][at] = seconds
        counts = sum((piece.spans for piece in clean), Counter())
        totals = added((span, seconds) for (span, _), seconds in self._in_phases(clean))
        self._usual = {span: seconds / counts[span] for span, seconds in totals.items()}
        self._callers = dict(sorted(thread.callers, reverse=True))
        self._gather(steady)
        if last and steady and end == len(running):
            self._finish_iteration(last)
        elif last:
            self._set_apart([last], "shutdown")

    @property
    def total(self) -> Part:
        whole = Part(self.parts[0].start if self.parts else 0.0, 0.0)
        for part in self.parts:
            whole.absorb(part)
        return whole

    def _bounds(self, running: list[Slice]) -> tuple[int, int]:
        """From the end of the first iteration to the last update, without a slow start."""
        updating = [at for at, piece in enumerate(running) if piece.has_update]
        if not updating:
            return self._past_slow_start(running, min(1, len(running)), len(running)), len(running)
        begin, end = updating[0] + 1, updating[-1] + 1
        wholes = (at + 1 for at in range(updating[0], end - 1) if running[at].is_whole)
        after_first = next(wholes, begin)
        later = sum(piece.counts["backward_passes"] for piece in running[after_first:])
        if 3 * later >= self.thread.counts["backward_passes"]:  # Else it is only evaluated there.
            begin = after_first
        return self._past_slow_start(running, begin, end), end

    def _past_slow_start(self, running: list[Slice], begin: int, end: int) -> int:
        unit = "env_steps" if self.thread.counts["env_steps"] else "backward_passes"
        paces, most = [], _MOST_WARMUP * self.thread.counts[unit]
        for group in _iterations(running[begin:end]):
            seconds = sum(seconds for _, seconds in self._in_phases(group))
            steps = sum(piece.counts[unit] for piece in group)
            is_window = any(piece.is_window for piece in group)
            paces.append((seconds / (steps or 1), steps, len(group), is_window))
        usual = statistics.median(pace for pace, *_ in paces) if paces else 0.0
        at = begin
        for pace, steps, slices, is_window in paces:
            at, most = at + slices, most - steps
            if most < 0 or not (is_window or pace > _SLOW_START * usual):
                break
            begin = begin if is_window else at
        return begin

    def _in_phases(self, slices: Iterable[Slice]) -> Iterable[tuple[Where, float]]:
        amounts = (each for piece in slices for each in piece.seconds.items())
        return ((where, seconds) for where, seconds in amounts if self.phases.of(*where) in PHASES)

    def _set_apart(self, slices: list[Slice], kind: str) -> None:
        for piece in slices:
            for where, seconds in piece.seconds.items():
                is_compiling = self.phases.is_compiling(where[1])
                self.apart[COMPILATION if is_compiling else kind] += seconds
            self.apart["profiler"] += piece.end - piece.start - sum(piece.seconds.values())

    def _gather(self, steady: list[Slice]) -> None:
        for group in _iterations(steady):
            self.parts.append(part := Part(group[0].start, group[-1].end))
            for piece in group:
                part.counts += piece.counts
                self.spans += piece.spans
                self._add(piece, part)

    def _add(self, piece: Slice, part: Part) -> None:
        amounts = dict(self._in_phases([piece]))
        for where, seconds in piece.seconds.items():
            if where not in amounts:
                self.apart[self.phases.of(*where)] += seconds
        left = piece.end - piece.start - sum(piece.seconds.values()) + sum(amounts.values())
        if piece.is_window:
            amounts = self._as_usual(piece, amounts)
        self.apart["profiler"] += left - sum(amounts.values())
        for (span, at), seconds in amounts.items():
            # A span that is too short to be sampled in each slice is divided as in the whole run.
            shares = (at is None and self._sampled.get(span)) or {at: 1.0}
            for stack, share in shares.items():
                self._charge(part, span, stack, seconds * share / (sum(shares.values()) or 1))

    def _as_usual(self, window: Slice, measured: dict[Where, float]) -> dict[Where, float]:
        """Replaces a window's times, which are inflated, by what its spans take at other times.

        Merely dropping them would tilt a short run, since a window is only a part of an iteration.
        """
        usual: dict[Where, float] = {
            (span, None): count * self._usual[span]
            for span, count in window.spans.items()
            if span in self._usual
        }
        usual |= {where: s for where, s in measured.items() if where[0] not in self._usual}
        scale = min(1.0, sum(measured.values()) / (sum(usual.values()) or 1))
        return {where: scale * seconds for where, seconds in usual.items()}

    def _charge(self, part: Part, span: Span, at: int | None, seconds: float) -> None:
        phase = self.phases.of(span, at)
        part.phases[phase] += seconds
        at = self._callers.get(span.state) if at is None else at
        if at is not None and (place := users_place(self.thread.process.stacks[at])):
            self.lines[place, phase] += seconds

    def _finish_iteration(self, last: Slice) -> None:
        """After the last hook, time at the loop's usual stacks is still the last iteration's."""
        rest, part = dict(last.seconds), self.parts[-1]
        for span, at in last.seconds:
            usual = (each for each, stacks in self._sampled.items() if at in stacks)
            if own := next((each for each in usual if each.state == span.state), None):
                seconds = rest.pop((span, at))
                self._charge(part, own, at, seconds)
                part.end += seconds
        start = last.start + sum(last.seconds.values()) - sum(rest.values())
        self._set_apart([replace(last, start=start, seconds=rest)], "shutdown")


def _is_after_training(piece: Slice) -> bool:
    return any(span.then == ENDED for span in piece.spans)


def _iterations(slices: list[Slice]) -> list[list[Slice]]:
    """Groups slices so that each group ends with an iteration, unless that takes unusually long."""
    wholes = sum(piece.is_whole for piece in slices)
    longest = 3 * (slices[-1].end - slices[0].start) / (wholes + 1) if wholes else 0.0
    groups: list[list[Slice]] = []
    is_open = False
    for piece in slices:
        if is_open:
            groups[-1].append(piece)
        else:
            groups.append([piece])
        is_short = piece.end - groups[-1][0].start < longest and not piece.is_whole
        is_open = is_short or not any(+each.counts for each in groups[-1])
    return groups
