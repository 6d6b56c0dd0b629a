"""Makes the trace for Perfetto: what torch's profiler saw of a window, and the phases."""

import bisect
import json
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from workbench.reporting.profiled import PHASES
from workbench.timing.profile.logs import added
from workbench.timing.profile.records import CLOCK_RANGE, Span
from workbench.timing.profile.steady import Steady

TRACE = "trace.json"
_LAUNCHES, _DEVICE_WORK = ("cuda_runtime", "cuda_driver"), ("kernel", "gpu_memcpy", "gpu_memset")
_PRIVATE = ("host_name", "traceName")
_ROW = 0
"""The phases get a row of their own, since the script's ranges need not nest with them."""

Event = dict[str, Any]


class _Range(NamedTuple):
    start: float
    end: float
    span: Span
    phase: str


class Trace:
    """One thread's traced window, on the clock of torch's profiler if that ran, in microseconds."""

    def __init__(self, steady: Steady) -> None:
        self._steady, seen = steady, steady.thread.trace
        self._document: dict[str, Any] = {"traceEvents": []}
        with suppress(OSError, ValueError):  # Without torch's part, the phases are still of use.
            self._document = json.loads(Path(seen["file"]).read_text("utf-8", "replace"))
        events: list[Event] = self._document["traceEvents"]
        clocks = [
            e for e in events if e.get("name") == CLOCK_RANGE and e.get("cat") == "user_annotation"
        ]
        self._events = [event for event in events if event.get("name") != CLOCK_RANGE]
        self._process = clocks[-1]["pid"] if clocks else 0
        self._offset = max((e["ts"] + e["dur"] - 1e6 * seen["clock"] for e in clocks), default=0.0)
        self._spans = Counter(Span(a, b) for (_, a), (_, b) in pairwise(seen["moves"]))
        self._ranges = self._ranges_of(steady)

    def _ranges_of(self, steady: Steady) -> list[_Range]:
        """Cuts the window at each hook and at each line of the loop, and judges each piece."""
        lines = steady.thread.trace["lines"]
        times, ranges = [time for time, _ in lines], []
        for (start, state), (end, then) in pairwise(steady.thread.trace["moves"]):
            first, last = bisect.bisect_right(times, start), bisect.bisect_left(times, end)
            cuts = [
                (start, lines[first - 1][1] if first else None),
                *lines[first:last],
                (end, None),
            ]
            for (since, stack), (until, _) in pairwise(cuts):
                span, ends = Span(state, then), (1e6 * at + self._offset for at in (since, until))
                ranges.append(_Range(next(ends), next(ends), span, steady.phases.of(span, stack)))
        return ranges

    def document(self, others: list[Steady]) -> dict[str, Any]:
        """Gives the whole trace, with a row for the phases of each of the run's other threads."""
        events = list(self._events)
        for row, steady in enumerate([self._steady, *others], _ROW):
            place = {"pid": self._process, "tid": row}
            name = f"phases of {steady.thread.name}" if others else "phases"
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": name}})
            for each in _joined(self._ranges_of(steady)):
                times = {"ts": each.start, "dur": max(0.0, each.end - each.start - 0.002)}
                events.append({"ph": "X", "cat": "phase", "name": each.phase, **place, **times})
        kept = {key: value for key, value in self._document.items() if key not in _PRIVATE}
        return kept | {"traceEvents": events}

    def device_phases(self) -> dict[str, float]:
        """Estimates how long the GPU was busy with each phase of the steady state.

        A kernel belongs to the phase that launched it. Each kind of span in the window stands for
        all of its kind. Empty if the window has no work of a GPU.
        """
        starts = [each.start for each in self._ranges]
        launched = {
            event["args"].get("correlation"): self._ranges[at - 1]
            for event in self._events
            if event.get("cat") in _LAUNCHES and (at := bisect.bisect_right(starts, event["ts"]))
        }
        busy = added(
            (by.phase, event["dur"] / 1e6 * self._steady.spans[by.span] / self._spans[by.span])
            for event in self._events
            if event.get("cat") in _DEVICE_WORK
            and (by := launched.get(event["args"].get("correlation")))
        )
        return {phase: busy[phase] for phase in PHASES} if busy else {}


def _joined(ranges: list[_Range]) -> list[_Range]:
    joined: list[_Range] = []
    for each in ranges:
        if joined and joined[-1].phase == each.phase:
            joined[-1] = joined[-1]._replace(end=each.end)
        else:
            joined.append(each)
    return joined
