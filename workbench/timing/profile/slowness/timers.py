"""Finds timers that stop while the device may still be working.

Two readings of a clock are a timer if the script subtracts one from the other. The earlier one is
recognised by its value, so it may have been kept anywhere. A meter of the whole run subtracts a
reading from before training, and a lap timer one from its own line: neither is a timer.
"""

import ast
import math
import time
import traceback
from dataclasses import dataclass
from datetime import datetime
from types import CodeType, FrameType
from typing import Any, NamedTuple

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.timing.profile.slowness import source
from workbench.timing.profile.slowness.counts import Counts
from workbench.watching.sites import Line, Site

_NAMES = ("time", "perf_counter", "monotonic", "process_time")
CLOCKS = {name: getattr(time, name) for each in _NAMES for name in (each, f"{each}_ns")}
CLOCKS["now"] = time.time  # datetime's

_ROUNDING = 2e-6
"""A datetime has only microseconds."""


class Progress(NamedTuple):
    """How much had happened by some moment."""

    launches: int = 0
    waits: int = 0
    steps: int = 0
    updates: int = 0


class Reading(NamedTuple):
    """A reading of a clock. Its value lies between two of our own."""

    clock: Any
    low: float
    high: float
    at: float
    """The moment of `high`, by `perf_counter`."""
    stack: dict[CodeType, int]
    """The line that each of the user's functions was at, from the innermost."""
    progress: Progress

    @property
    def places(self) -> tuple[Line, ...]:
        return tuple(Line(code.co_filename, line) for code, line in self.stack.items())


@dataclass
class Timer:
    """What all runs of one timer added up to."""

    count: int = 0
    early: int = 0
    """The runs that stopped with work in the queue."""
    launches: int = 0
    pending: int = 0
    waits: int = 0
    spans_iteration: bool = False
    last_work: Line | None = None


class Timers:
    """Pairs the user's readings of clocks, and compares them with launches and waits."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self.on_accelerator = False
        self.launches = self._waits = self._waited_at = 0
        self._last_work: Line | None = None
        self._low = 0.0
        self._training_began = math.inf
        self._openings: list[tuple[float, Progress]] = []
        self._readings: dict[Any, Reading] = {}
        """The latest for each stack of lines."""
        self._unseen_starts: dict[tuple[Line, Line], float] = {}
        """By timer: the value of a start that was read outside the windows."""
        self._timers: dict[tuple[Line, Line], Timer] = {}
        self._understood: set[Line] = set()
        self._unfinished: set[Line] = set()
        """Readings that start a timer."""
        self._doubtful: dict[Any, Line] = {}
        """Other readings that came with work in the queue, by their stack of lines."""

    def see_launch(self, line: Line | None) -> None:
        self.launches += 1
        self._last_work = line

    def see_wait(self) -> None:
        self._waits += 1
        self._waited_at = self.launches

    def open_window(self, training_began: float) -> None:
        self._training_began = training_began
        self._openings.append((time.perf_counter(), self._progress()))

    def see_clock(self, frame: FrameType, function: Any, has_returned: bool) -> None:
        clock = CLOCKS[function.__name__]
        if function is not clock and function.__self__ is not datetime:
            return
        if not has_returned:
            self._low = clock()
            return
        slack = 0 if function is clock else _ROUNDING
        high, at = clock() + slack, time.perf_counter()
        frames = [each for each, _ in traceback.walk_stack(frame) if _is_users(each)]
        stack = {each.f_code: each.f_lineno for each in frames}
        reading = Reading(clock, self._low - slack, high, at, stack, self._progress())
        places = reading.places
        starts = [place for place in places[:2] if source.is_subtracted(*place)]  # Or a helper's.
        self._unfinished.update(starts)
        is_end = any(self._stop(reading, each, frames) for each in frames)
        if self._pending and not (is_end or starts):
            self._doubtful[places] = places[0]
        self._readings[places] = reading

    @property
    def _pending(self) -> int:
        """The launches since the last wait. There may have been one between two windows."""
        is_known = self.launches > self._openings[-1][1].launches
        return self.launches - self._waited_at if is_known else 0

    def _progress(self) -> Progress:
        return Progress(self.launches, self._waits, self._counts.steps, self._counts.updates)

    def _stop(self, end: Reading, frame: FrameType, frames: list[FrameType]) -> bool:
        """Returns whether this frame subtracts an earlier reading from the new one."""
        is_understood = False
        for operand in source.subtracted(frame.f_code.co_filename, frame.f_lineno):
            value = source.value_of(operand, frame)
            value = value.timestamp() if isinstance(value, datetime) else value
            if type(value) not in (int, float):
                continue
            is_understood = True
            earlier = (each for each in self._readings.values() if each.clock is end.clock)
            start = next((each for each in earlier if each.low <= value <= each.high), None)
            if start is None:
                self._stop_unseen(value, ast.unparse(operand), end, frame, frames)
                continue
            self._understood.update(start.places)
            if start.stack != end.stack:
                self._add(_lines_apart(start, end), start.progress, start.stack, frames)
        return is_understood

    def _stop_unseen(
        self, value: float, holder: str, end: Reading, frame: FrameType, frames: list[FrameType]
    ) -> None:
        """A window may open in the middle of a timer. The start's value says when that was read."""
        file, line = frame.f_code.co_filename, frame.f_lineno
        age = (end.high - value) * (1e-9 if isinstance(end.high, int) else 1)
        started = end.at - age
        since = next((progress for at, progress in self._openings if at > started), None)
        first = source.filled_at(file, holder, line)
        if since is None or first is None or first == line or started < self._training_began:
            return
        lines = Line(file, first), Line(file, line)
        self._understood.add(lines[0])
        if self._unseen_starts.get(lines) == value:  # A meter, which started after a warm-up.
            self._timers.pop(lines, None)
        else:
            self._unseen_starts[lines] = value
            is_local = frame.f_code.co_firstlineno <= first < line
            self._add(lines, since, end.stack | {frame.f_code: first} if is_local else {}, frames)

    def _skipped_wait(self, start: dict[CodeType, int], frames: list[FrameType]) -> bool:
        """On a CPU a script skips its `synchronize`, as in `if device.type == "cuda"`."""
        if self.on_accelerator:
            return False
        is_shared = True  # Whether both readings were made beneath one call of this frame's.
        for frame in reversed(frames):
            code, line, work = frame.f_code, frame.f_lineno, self._last_work
            last = source.last_line_of_with(code.co_filename, line)
            first = start.get(code, 0)
            if is_shared := is_shared and first == line == last:
                continue
            if not code.co_firstlineno <= first < last:
                first = code.co_firstlineno
            if work and work.file == code.co_filename and first < work.line <= last:
                first = work.line
            if source.has_wait(frame, first, last):
                return True
        return False

    def _add(
        self,
        lines: tuple[Line, Line],
        since: Progress,
        start: dict[CodeType, int],
        frames: list[FrameType],
    ) -> None:
        timer, now = self._timers.setdefault(lines, Timer()), self._progress()
        launches, waits, steps, updates = (b - a for a, b in zip(since, now, strict=True))
        timer.count += 1
        timer.launches += launches
        timer.waits += waits
        timer.spans_iteration |= steps > 0 and updates > 0
        pending = min(launches, self._pending)
        if pending and not self._skipped_wait(start, frames):
            timer.early += 1
            timer.pending += pending
            timer.last_work = self._last_work

    def result(self) -> dict[str, Any]:
        rows = [
            Site(end).describe()
            | vars(timer)
            | {"start": Site(start).describe(), "waits_elsewhere": self._waits - timer.waits}
            | {"last_work": timer.last_work and Site(timer.last_work).describe()}
            for (start, end), timer in list(self._timers.items())
        ]
        unjudged = sorted(self._unfinished - self._understood)
        doubtful = [line for at, line in self._doubtful.items() if self._understood.isdisjoint(at)]
        unjudged += doubtful * (len(doubtful) > 1)  # One alone is no timer.
        return {"timers": rows, "unjudged_readings": [Site(line).describe() for line in unjudged]}


def _is_users(frame: FrameType) -> bool:
    return FRAME_KINDS[frame.f_code.co_filename] is FrameKind.USER


def _lines_apart(start: Reading, end: Reading) -> tuple[Line, Line]:
    """Where one helper makes both readings, the lines that call it are the timer's."""
    pairs = list(zip(start.places, end.places, strict=False))
    return next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])
