"""One thread's stopwatch. The hooks move it from state to state, and it cuts its time in slices."""

import math
import sys
import threading
from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol

from workbench.timing.profile.inside.stacks import Stacks
from workbench.timing.profile.records import (
    BACKWARD,
    ENDED,
    LEARNING,
    OPTIMISING,
    RESETTING,
    STARTING,
    STATES,
    STEPPING,
)

_SHORTEST_SLICE, _LONGEST_SLICE, _SLICES_PER_RUN = 0.05, 1.0, 20
_WIDTH = len(STATES)
_CALLERS = {STEPPING: 2, RESETTING: 1, BACKWARD: 3, OPTIMISING: 3}
"""In each slice, the callers of so many of the first calls are noted. Samples find the others."""


class Listener(Protocol):
    """Is told of each step of a thread, while a window is due or open there."""

    def before_env_step(self, track: "Track") -> None: ...
    def after_update(self, track: "Track") -> None: ...


class Track:
    """Adds up the time of each kind of `Span`, with the samples that were taken during it.

    Only its own thread calls it, except that the sampler appends to `sampled`.
    """

    move_cost = 0.0
    """The seconds that the hooks add to each span, once that has been calibrated."""

    def __init__(self, stacks: Stacks, on_slice: Callable[["Track", dict[str, Any]], None]) -> None:
        self._stacks, self._on_slice = stacks, on_slice
        self.thread = threading.current_thread()
        self.state, self.since = STARTING, perf_counter()
        self.started = math.inf
        """When it first stepped an environment or began an update."""
        self.sampled: list[tuple[int, float, float]] = []
        """In the present span: each stack, the time that it stands for, and the sampler's cost."""
        self.listener: Listener | None = None
        self.moves: list[tuple[float, int]] | None = None
        """While it is traced: when it entered each state."""
        self.env_steps = self.transitions = self.optimiser_steps = self.backward_passes = 0
        self.iterations = 0
        """How often it has gone back to its environment after an update."""
        self.rollout = self.last_rollout = 0
        """Its environment steps since the last update, and between that and the one before."""
        self.updates_before = self.last_updates = 0
        """Its updates up to the latest rollout, and between that and the one before."""
        self.rollout_seconds = 0.0
        """How long the latest rollout has taken, up to its update."""
        self.is_in_window = False
        self._has_updated = False
        self._cut_at = self._cut_whole_at = self._rollout_began = 0.0
        self._counted = self._counts()
        self._begin_slice(self.since)

    @property
    def updates(self) -> int:
        """Its optimiser steps or, if it changes its weights by hand, its backward passes."""
        return self.optimiser_steps or self.backward_passes

    def move(self, state: int) -> None:
        """Ends the present span. This runs twice at every step, so it does no more than it must."""
        now, span = perf_counter(), self.state * _WIDTH + state
        self._seconds[span] += now - self.since
        self._spans[span] += 1
        self.state, self.since = state, now
        if self.sampled:
            self._keep_samples(span)
        if self.moves is not None:
            self.moves.append((now, state))

    def begin_env_step(self) -> None:
        self.move(STEPPING)
        if is_whole := self._has_updated:
            self.iterations += 1
            self.last_rollout, self.rollout, self._has_updated = self.rollout, 0, False
            self.last_updates, self.updates_before = (
                self.updates - self.updates_before,
                self.updates,
            )
            self._rollout_began = self.since
        if self.since >= (self._cut_whole_at if is_whole else self._cut_at):
            self.cut(is_whole)
        if self.listener:
            self.listener.before_env_step(self)
        if self._callers_wanted[STEPPING]:
            self._note_caller()
        self.rollout += 1

    def begin(self, state: int) -> None:
        """Begins a reset, a backward pass or an optimiser step."""
        self.move(state)
        if state != RESETTING and not self._has_updated:
            if self.started == math.inf:
                self.cut()
            self._has_updated, self.rollout_seconds = True, self.since - self._rollout_began
        if self._callers_wanted[state]:
            self._note_caller()

    def end_update(self) -> None:
        """Ends an optimiser step or, in a script without an optimiser, a backward pass."""
        self.move(LEARNING)
        if self.since >= self._cut_at:
            self.cut()
        if self.listener:
            self.listener.after_update(self)

    def charge(self, state: int, then: int, seconds: float) -> None:
        """Takes a cost of the profiler's out of a kind of span."""
        self._own[state * _WIDTH + then] += seconds

    def leave_out(self) -> None:
        """Makes the time since the last move the profiler's own."""
        self.since = perf_counter()
        self.sampled.clear()

    def _keep_samples(self, span: int) -> None:
        sampled, self.sampled = self.sampled, []
        for stack, seconds, cost in sampled:
            self._samples[span, stack] += seconds
            self._own[span] += cost

    def _note_caller(self) -> None:
        self._callers_wanted[self.state] -= 1
        self._callers.add((self.state, self._stacks.number_caller(sys._getframe())))
        self.leave_out()

    def _counts(self) -> dict[str, int]:
        names = "env_steps", "transitions", "optimiser_steps", "backward_passes"
        return {name: getattr(self, name) for name in names}

    def _begin_slice(self, start: float) -> None:
        self._start = start
        self._seconds, self._own = [0.0] * _WIDTH**2, [0.0] * _WIDTH**2
        self._spans = [0] * _WIDTH**2
        self._samples: dict[tuple[int, int], float] = Counter()  # type: ignore[assignment]
        self._callers: set[tuple[int, int]] = set()
        self._callers_wanted = dict(_CALLERS)

    def cut(self, is_whole: bool = False) -> None:
        """Hands over the time up to the last move. It `is_whole` if an iteration ends there.

        Each of its `spans` has two states, a count, and seconds without the profiler's cost. Each
        of its `samples` has two states, a stack, and the seconds that it stands for.
        """
        end, counts = self.since, self._counts()
        spans = [
            (*divmod(span, _WIDTH), count, max(0.0, seconds - own - count * self.move_cost))
            for span, count in enumerate(self._spans)
            if count
            for seconds, own in [(self._seconds[span], self._own[span])]
        ]
        samples = [(*divmod(span, _WIDTH), at, s) for (span, at), s in self._samples.items()]
        piece = {name: count - self._counted[name] for name, count in counts.items()}
        facts = {"start": self._start, "end": end, "is_whole": is_whole, "counts": piece}
        facts |= {"is_window": self.is_in_window, "callers": [*self._callers]}
        if self.started == math.inf:
            self.started = self._rollout_began = end
        length = min(max((end - self.started) / _SLICES_PER_RUN, _SHORTEST_SLICE), _LONGEST_SLICE)
        self._counted, self._cut_at = counts, end + 2 * length
        self._cut_whole_at = end + length if is_whole else self._cut_whole_at
        self._begin_slice(end)
        self._on_slice(self, facts | {"spans": spans, "samples": samples})
        self.leave_out()

    def finish(self, is_alive: bool) -> None:
        """Hands over the rest. A live thread's time since its last hook is a slice of its own."""
        since, sampled = self.since, self.sampled[:]
        if self.state != STARTING:
            self.cut()
        if is_alive:
            self.since, self.sampled = since, sampled
            self.move(ENDED)
            self.cut()
