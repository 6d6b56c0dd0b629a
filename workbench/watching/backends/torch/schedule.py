"""When to trace closely. It counts work, not time, so that a run is judged alike on any machine."""

from typing import Literal

from workbench.watching.context import Clock

OPENING_OPS = 100_000
# Where only a library computes, with none of the user's lines, the opening ends this soon.
LIBRARY_OPS = 6000
OPENING_UPDATES = 12
WINDOW_UPDATES = 8
GAP_UPDATES = 512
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
        self._steps_at_update = self._rollout_steps = self._rollouts = 0
        self._started_at = self._awake_at = 0
        self._until_ops, self._until_update = 0, OPENING_UPDATES
        self._opening = True
        self._running, self._alarms = True, 0

    @property
    def steps_since_update(self) -> int:
        return self._clock.env_steps - self._steps_at_update

    @property
    def nearly_due(self) -> bool:
        """Whether a window opens soon; also in the second rollout, where old values go stale."""
        return self.updates - self._until_update >= GAP_UPDATES or self._rollouts == 1

    def on_update(self, traced: bool) -> None:
        self.updates += 1
        self.traced_updates += traced
        self._rollouts += self.steps_since_update > 0
        self._rollout_steps = self.steps_since_update or self._rollout_steps
        self._steps_at_update = self._clock.env_steps

    def wake(self, ops: int) -> None:
        self._awake_at = ops

    def alarm(self, ops: int) -> None:
        """Something has gone wrong, or is about to: see what comes of it."""
        if self._alarms < MAX_ALARMS:
            self._alarms += 1
            self._start(ops)
            self._until_ops = max(self._until_ops, ops + ALARM_OPS)

    def prolong(self, ops: int, updates: int) -> None:
        """Traces at least so many more updates."""
        if not self._running:
            self._running, self._started_at, self._awake_at = True, ops, ops
        self._until_update = max(self._until_update, self.updates + updates)

    def mode(self, ops: int, ops_at_last_graph: int, ops_at_last_own: int) -> Mode:
        everything = self._trace_from is not None and self._clock.step >= self._trace_from
        self._opening &= ops < min(OPENING_OPS, ops_at_last_own + LIBRARY_OPS)
        if everything or self._opening or ops < self._until_ops:
            return "on"
        if not self._running and self._due():
            self._start(ops)
        if not self._running:
            return "off"
        if self.updates >= self._until_update or ops - self._started_at > MAX_WINDOW_OPS:
            self._running, self._until_update = False, self.updates
            return "off"
        return "waiting" if ops - max(ops_at_last_graph, self._awake_at) > ROLLOUT_OPS else "on"

    def _due(self) -> bool:
        rested = self.updates - self._until_update
        if not self.nearly_due:
            return False
        # The first update after a rollout tells most, so wait for one, but not for ever.
        ending = self.steps_since_update >= max(1, self._rollout_steps - LEAD_STEPS)
        return ending or not self._rollout_steps or rested >= 2 * GAP_UPDATES

    def _start(self, ops: int) -> None:
        self._running, self._started_at, self._awake_at = True, ops, ops
        self._until_update = max(self._until_update, self.updates + WINDOW_UPDATES)
