"""Keeps the log, reads each traced update against it, and tells the rules."""

import threading
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.inspecting.rollouts.boundaries import BOUNDARY
from workbench.watching.backends.torch.backward import BackwardTrace
from workbench.watching.backends.torch.schedule import GAP_UPDATES, WINDOW_UPDATES
from workbench.watching.backends.torch.tape import memory_of
from workbench.watching.backends.torch.tensors import dense, unobserved
from workbench.watching.backends.torch.tracing import Tracing
from workbench.watching.backends.torch.update import Update
from workbench.watching.context import Context
from workbench.watching.events import (
    AfterStep,
    AfterTracedBackward,
    Backward,
    BeforeStep,
    EnvStep,
    Finishing,
    OptimiserMade,
    Repeated,
    Tick,
    WindowOpened,
    on,
)
from workbench.watching.learning.blame import Blame
from workbench.watching.learning.calls import Calls, users_stack
from workbench.watching.learning.graph import Graph
from workbench.watching.learning.log import Log, Stream
from workbench.watching.learning.reading import Reading, read
from workbench.watching.learning.rows import Rows
from workbench.watching.learning.steps import Chunk
from workbench.watching.learning.trail import Trail
from workbench.watching.sites import Site

OPENING_READINGS = 40
"""So many updates are traced at the start, if their rows are in the log."""
_LARGE_GRAPH, _SMALL_SHARE, _UPDATES_AHEAD = 300, 1 / 8, 4
_UPDATES_FOR_BLAME = 16
_ROLLOUTS_FOR_BLAME, _LONG_ROLLOUT = 24, 32
# The networks' calls are followed for this long, or longer while they give the only keys.
_CALLED_ROLLOUTS, _CALLED_STEPS, _MOST_CALLED_STEPS = 3, 1000, 5000
_CALLED_TRANSITIONS = 32_000
UNBROKEN_STEPS, UNBROKEN_TRANSITIONS = 5000, 100_000
"""Every step is logged until there are so many; after that, only those around a window."""


@dataclass(slots=True)
class StepsLogged:
    """Some steps of an environment have been added to the log. `stream.last` is the one before."""

    stream: Stream
    chunk: Chunk
    trail: Trail


@dataclass(slots=True)
class UpdateRead:
    """A loss has been taken apart, and an optimiser that holds some of its weights is stepping."""

    reading: Reading
    rows: Rows | None
    """None without an environment."""
    log: Log
    calls: Calls
    trail: Trail
    descent: int
    """+1 if the optimiser lowers the loss, −1 if it maximises, and 0 if that is not known."""

    def blame(self) -> Blame:
        return Blame(self.reading.graph.update.entries, self.trail)


@dataclass(slots=True)
class UpdatesEnded:
    """The first environment step after an update that was read, or the end of the run."""


@dataclass(slots=True)
class Suspicion:
    """A rule has found a fault, and wants to see it made again; or it has now seen that."""

    key: Any
    is_settled: bool


@dataclass(slots=True)
class CriticUnderstood:
    """The target of a critic has been compared with the logged rewards."""

    heads: frozenset[int]
    """As `Graph.heads` gives them."""
    sign: int
    """+1 if it estimates the rewards, −1 if it estimates them negated, as a cost; 0 if unclear."""
    columns: int = 0
    """How many discrete actions it has a value for."""
    least_at: Site | None = None
    """The line at which it takes the lowest of the next actions' values, if it does."""


class Reader:
    """Emits `StepsLogged` and `UpdateRead`, and lays the trail while a rule has a `Suspicion`."""

    def __init__(self, context: Context, tracing: Tracing) -> None:
        self._clock, self._emit, self._tracing = context.clock, context.events.emit, tracing
        self._findings = context.findings
        self._log = Log(self._see_chunk)
        self._calls = Calls(context, tracing.module_hooks, lambda: tracing.tracer.count)
        self._trail = Trail(context.findings)
        self._fresh_from = self._rollouts = self._called_steps = self._called_rows = 0
        self._passes = self._last_step_at = 0
        self._allowed: float = OPENING_READINGS
        """How many more updates may be read."""
        self._descents: dict[int, int] = {}
        """By the memory of each weight that an optimiser holds."""
        self._optimisers: set[int] = set()
        self._waiting: list[tuple[UpdateRead, set[int]]] = []
        self._suspicions: dict[Any, int] = {}
        """Each with the rollout at which it is given up."""
        self._given_up: set[Any] = set()
        self._has_told = False
        self._ends_read: set[int] = set()
        """The kinds of `End` in the rollouts of a policy gradient that have been read."""
        self._lock = threading.RLock()
        """A script may act in one thread while it learns in another."""
        self._calls.switch(True)
        self._attention = context.attention
        self._logged_step = self._clock.env_steps
        self._rollouts_at_gap = self._steps_before_training = 0
        self._is_unbroken = True
        self._ask_attention()
        context.patches.later(self._trail.stop)
        context.events.subscribe(self)

    def unsettled(self) -> set[str]:
        """Gives the codes of the findings whose lines are still being looked for."""
        return {code for _, (code, _) in list(self._suspicions)}

    @on(EnvStep)
    def _see_step(self, step: EnvStep) -> None:
        if self._tracing.turns.is_mine:  # Else an update may be under way in another thread.
            self._fresh_from = self._tracing.tracer.count
        with self._lock:
            if self._has_told or self._waiting:
                self._end_updates()
            if not self._attention.on_environments:
                return
            skipped = self._clock.env_steps - self._logged_step - 1
            self._logged_step = self._clock.env_steps
            if skipped > 0 and not self._is_unbroken:
                self._rollouts_at_gap = self._tracing.schedule.rollouts
                with unobserved():
                    self._log.skip(skipped)
            calls = self._calls.take_acting()
            if calls:
                self._called_steps += 1
                self._called_rows += calls[0].rows
            with unobserved() if self._calls.is_on else nullcontext():
                stack = users_stack() if calls else ()
                is_due = self._log.add(step, calls, stack, self._clock.step)
            if self._trail.is_on and self._log.latest_step:
                self._trail.marks.append((self._trail.count, self._log.latest_step))
            if is_due:
                with unobserved():
                    self._log.flush()
                self._ask_attention()

    @property
    def _transitions(self) -> int:
        return self._log.dropped + len(self._log.transitions)

    def _ask_attention(self) -> None:
        steps = self._clock.env_steps - self._steps_before_training
        self._is_unbroken &= steps < UNBROKEN_STEPS and self._transitions < UNBROKEN_TRANSITIONS
        is_busy = self._calls.is_on or bool(self._suspicions)
        logs = is_busy or self._is_unbroken or self._has_told
        self._attention.ask(self, updates=is_busy, environments=logs)

    def _end_updates(self) -> None:
        self._tell()
        self._has_told = False
        with unobserved():
            self._emit(UpdatesEnded())
        self._ask_attention()

    def _see_chunk(self, stream: Stream, chunk: Chunk) -> None:
        self._emit(StepsLogged(stream, chunk, self._trail))
        if self._ends_read and not self._calls.is_on:
            ends = set(np.unique(chunk.ends).tolist())
            # A policy may reach its first time limit only once it has learned.
            if not ends <= self._ends_read:
                self._ends_read |= ends
                self._rollouts, self._called_steps = 0, _MOST_CALLED_STEPS
                self._calls.switch(True)
                self._tracing.trace_soon()

    @on(Backward)
    def _see_backward(self, backward: Backward) -> None:
        self._passes += 1
        if self._passes == 1:
            self._steps_before_training = self._clock.env_steps
        if not self._passes % GAP_UPDATES:
            self._allowed = max(self._allowed, WINDOW_UPDATES)
        self._rollouts += backward.rollout_steps > 0
        # It may be the first in which an episode ends.
        is_long = backward.rollout_steps >= _LONG_ROLLOUT
        self._tracing.wants_rollout = is_long and BOUNDARY.code not in self._findings.checked
        if self._calls.is_on:
            self._calls.take_acting()
        if self._suspicions and backward.rollout_steps:
            self._given_up |= {key for key, n in self._suspicions.items() if n <= self._rollouts}
            self._suspicions = {k: n for k, n in self._suspicions.items() if n > self._rollouts}
            self._tracing.prolong(_UPDATES_FOR_BLAME)

    @on(Repeated)
    def _see_hidden_statements(self, event: Repeated) -> None:
        if self._trail.is_on:
            with self._lock, unobserved():
                self._trail.add_operations(event.entries)

    @on(OptimiserMade)
    @on(WindowOpened)
    def _allow_more(self, event: WindowOpened | OptimiserMade) -> None:
        self._allowed = max(self._allowed, WINDOW_UPDATES)

    @on(AfterTracedBackward)
    def _see_traced_backward(self, event: AfterTracedBackward) -> None:
        if event.update is None or not event.update.entries or not event.accumulates:
            return
        if self._allowed <= 0 and not self._suspicions:
            return
        with self._lock:
            self._read(event.update, event.trace)

    def _read(self, update: Update, trace: BackwardTrace) -> None:
        log = self._log
        log.flush()
        graph = Graph(update, trace, self._fresh_from)
        reading = read(graph)
        can_find = bool(log.streams) and (self._calls.is_on or not log.inputs_differ)
        if not self._is_unbroken:
            can_find &= self._clock.env_steps <= self._logged_step + 1
        if log.has_gaps:  # The latest rollout must be there whole, with the step before it.
            rollouts = self._tracing.schedule.rollouts + bool(update.rollout_steps)
            can_find &= rollouts > self._rollouts_at_gap + 1 and not log.is_ambiguous
        rows = Rows(graph, log) if can_find else None
        # An update of a single row says little, and one of a long loop costs much.
        size = sum(len(choice.trained) for choice in reading.choices)
        size += sum(regression.prediction.numel() for regression in reading.regressions)
        self._allowed -= _SMALL_SHARE if 0 < size < 4 else 1
        self._allowed -= len(graph.differentiated) // _LARGE_GRAPH
        if rows and reading.weightings and update.rollout_steps > 1 and self._calls.is_on:
            latest = log.transitions[log.transitions["update"] == self._clock.rollout_step]
            self._ends_read.update(np.unique(latest["end"]).tolist())
        if rows and rows.any_found and self._allowed > 0:
            self._tracing.prolong(_UPDATES_AHEAD)
        weights = {memory_of(leaf) for leaf in trace.leaves.values()}
        self._waiting.append((UpdateRead(reading, rows, log, self._calls, self._trail, 0), weights))
        self._tell(only_known=True)

    @on(BeforeStep)
    def _see_optimiser(self, event: BeforeStep) -> None:
        if id(event.record) not in self._optimisers and len(self._optimisers) < 64:
            self._optimisers.add(id(event.record))
            for group in event.optimiser.param_groups:
                descent = -1 if group.get("maximize") else 1
                self._descents |= {memory_of(w): descent for w in group["params"] if dense(w)}
        if self._waiting:
            with self._lock:
                self._tell()

    def _tell(self, only_known: bool = False) -> None:
        """Until an optimiser has stepped, it is not known which way the loss is pushed."""
        waiting, self._waiting = self._waiting, []
        for update, weights in waiting:
            descents = {self._descents[weight] for weight in weights if weight in self._descents}
            if only_known and not descents and update is waiting[-1][0]:
                self._waiting.append((update, weights))
                continue
            self._has_told = True
            update.descent = descents.pop() if len(descents) == 1 else 0
            with unobserved():
                self._emit(update)

    @on(AfterStep)
    def _after_step(self, event: AfterStep) -> None:
        # A target may have been computed before another optimiser's step.
        self._fresh_from = max(self._fresh_from, self._last_step_at)
        self._last_step_at = self._tracing.tracer.count
        if self._log.is_behind:
            with self._lock:
                self._log.flush()
        if self._calls.is_on and not self._suspicions and self._has_seen_enough_calls():
            self._calls.switch(False)
            self._is_unbroken &= not self._ends_read  # A policy gradient needs no old transitions.
        self._ask_attention()

    def _has_seen_enough_calls(self) -> bool:
        if not self._clock.env_steps:
            return self._clock.step >= OPENING_READINGS
        if self._log.inputs_differ:
            is_enough = self._called_steps >= _MOST_CALLED_STEPS
        else:
            is_enough = self._called_steps >= _CALLED_STEPS
            is_enough |= self._called_steps > 0 and self._called_rows >= _CALLED_TRANSITIONS
        schedule = self._tracing.schedule
        is_read = self._rollouts == 2 and not (schedule.is_running or schedule.nearly_due)
        if (is_read or self._rollouts >= _CALLED_ROLLOUTS) and (is_enough or not self._is_unbroken):
            return True
        is_offline = self._clock.step - (self._clock.rollout_step or 0) > GAP_UPDATES * 2
        return is_offline or self._clock.step > _MOST_CALLED_STEPS

    @on(Suspicion)
    def _see_suspicion(self, event: Suspicion) -> None:
        if event.is_settled:
            self._suspicions.pop(event.key, None)
        elif self._log.streams and event.key not in self._given_up:
            self._suspicions.setdefault(event.key, self._rollouts + _ROLLOUTS_FOR_BLAME)
        self._ask_attention()

    @on(Tick)
    def _lay_trail(self, tick: Tick) -> None:
        if not self._tracing.turns.is_mine:
            return
        if self._suspicions and not self._trail.is_on:
            self._calls.switch(True)
            self._trail.start()
            if not self._trail.is_on:  # There is another tracer, or it has run for too long.
                self._given_up, self._suspicions = {*self._given_up, *self._suspicions}, {}
            self._tracing.prolong(_UPDATES_FOR_BLAME)
        elif self._trail.is_on and not self._suspicions:
            self._trail.stop()

    @on(Finishing)
    def _tell_the_rest(self, event: Finishing) -> None:
        with self._lock:
            self._log.flush()
            self._end_updates()
