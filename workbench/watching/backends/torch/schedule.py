"""When to trace closely. It counts work, not time, so that a run is judged alike on any machine."""

from typing import Literal

from workbench.watching.context import Clock

OPENING_OPS = 25_000
BYTES_PER_OP = 16_384
"""In the opening, results of this size count as one more operation: holding them costs as much."""
# Where only a library computes, with none of the user's lines, the opening ends this soon.
LIBRARY_OPS = 6000
OPENING_UPDATES = 12
WINDOW_UPDATES = 8
GAP_UPDATES, LONGEST_GAP = 512, 32_768
"""The first gap between two windows. Each is four times the one before."""
GAP_ROLLOUTS, _LONG_ROLLOUT = 32, 256
"""A window needs two rollouts in the log. If those are long, a gap is this many of them."""
NOVELTIES = 3
"""So many windows may open early for an update of a new size, and one more after each gap."""
_MOST_SIZES = 4096
MAX_WINDOW_OPS = 1_000_000
ALARM_OPS, MAX_ALARMS = 150_000, 3
# This many operations without a gradient are a rollout, which a window sits out.
ROLLOUT_OPS = 5000
# A window starts this many steps before a rollout is due to end.
LEAD_STEPS = 4

Mode = Literal["on", "waiting", "off"]
"""`waiting` is off until the next forward pass that has gradients."""


class Schedule:
    """Decides when the traced windows open and close.

    An update here is a backward pass, since not every script has an optimiser.
    """

    def __init__(self, clock: Clock, trace_from: int | None) -> None:
        self._clock, self._trace_from = clock, trace_from
        self.updates = self.traced_updates = 0
        self._steps_at_update = self._rollout_steps = self.rollouts = 0
        self._started_at = self._awake_at = 0
        self._until_ops, self._until_update = 0, OPENING_UPDATES
        self._opening = True
        self._running, self._alarms = True, 0
        self._gap, self._rest_until = GAP_UPDATES, 0
        self._due_since: int | None = None
        """The rollout after which the present gap was over."""
        self._is_wanted = False
        self.size = 0
        """How many of autograd's nodes were made for the latest backward pass."""
        self._sizes: set[int] = set()
        self._nodes, self._novelties, self._is_novel = 0, NOVELTIES, False

    @property
    def is_running(self) -> bool:
        return self._running or self._opening

    @property
    def steps_since_update(self) -> int:
        return self._clock.env_steps - self._steps_at_update

    @property
    def nearly_due(self) -> bool:
        """Whether a window opens soon; also in the second rollout, where old values go stale."""
        is_over = self.updates - self._until_update >= self._gap
        return is_over or self._is_wanted or self.rollouts == 1

    def may_rest(self, nodes: int) -> bool:
        """Call it before each backward pass, with the number of autograd's nodes made so far.

        How many were made since the last pass tells, at no cost, that other code has run.
        """
        size = self.size = nodes - self._nodes
        self._nodes = nodes
        if size not in self._sizes and len(self._sizes) < _MOST_SIZES:
            self._sizes.add(size)
            if self._novelties and not self.is_running:
                self._novelties, self._is_novel = self._novelties - 1, True
                return False
        return self.updates < self._rest_until

    def on_update(self, traced: bool) -> None:
        self.updates += 1
        self.traced_updates += traced
        if steps := self._clock.env_steps - self._steps_at_update:
            self.rollouts, self._rollout_steps = self.rollouts + 1, steps
            self._steps_at_update += steps
            if steps >= _LONG_ROLLOUT and self.rollouts == 2:
                self._gap = max(self._gap, min(GAP_ROLLOUTS * (self.updates - 1), LONGEST_GAP))

    def wake(self, ops: int) -> None:
        self._awake_at = ops

    def alarm(self, ops: int) -> None:
        """Something has gone wrong, or is about to: see what comes of it."""
        if self._alarms < MAX_ALARMS:
            self._alarms += 1
            self._start(ops)
            self._until_ops = max(self._until_ops, ops + ALARM_OPS)

    def end_gap(self) -> None:
        self._is_wanted = True

    def prolong(self, ops: int, updates: int) -> None:
        """Traces at least so many more updates."""
        if not self._running:
            self._running, self._started_at, self._awake_at = True, ops, ops
        self._until_update = max(self._until_update, self.updates + updates)

    def mode(
        self, ops: int, traced_bytes: int, ops_at_last_graph: int, ops_at_last_own: int
    ) -> Mode:
        everything = self._trace_from is not None and self._clock.step >= self._trace_from
        self._opening &= ops + traced_bytes // BYTES_PER_OP < OPENING_OPS
        self._opening &= ops < ops_at_last_own + LIBRARY_OPS
        if everything or self._opening or ops < self._until_ops:
            return "on"
        if not self._running and (self._is_novel or self._due()):
            if self.updates - self._until_update >= self._gap:
                self._gap, self._novelties = min(4 * self._gap, LONGEST_GAP), self._novelties + 1
            self._start(ops)
        if not self._running:
            patience = 2 * GAP_UPDATES * self.nearly_due
            self._rest_until = self._until_update + self._gap + patience - 1
            return "off"
        if self.updates >= self._until_update or ops - self._started_at > MAX_WINDOW_OPS:
            self._running, self._until_update = False, self.updates
            return "off"
        return "waiting" if ops - max(ops_at_last_graph, self._awake_at) > ROLLOUT_OPS else "on"

    def _due(self) -> bool:
        rested = self.updates - self._until_update
        if not self.nearly_due:
            return False
        if self._due_since is None:
            self._due_since = self.rollouts
        # The first update after a rollout tells most, so wait for one, but not for ever. It needs
        # that rollout in the log, from the step before it on, so one more passes first.
        ending = self.steps_since_update >= max(1, self._rollout_steps - LEAD_STEPS)
        ending &= self.rollouts == 1 or self.rollouts > self._due_since
        return ending or not self._rollout_steps or rested >= self._gap + 2 * GAP_UPDATES

    def _start(self, ops: int) -> None:
        self._running, self._started_at, self._awake_at = True, ops, ops
        self._until_update = max(self._until_update, self.updates + WINDOW_UPDATES)
        self._due_since, self._is_novel, self._is_wanted = None, False, False
