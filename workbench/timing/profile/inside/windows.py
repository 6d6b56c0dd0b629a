"""Decides when a thread is looked at closely, for slowness or for the trace.

A window slows the script, so it is short: the last steps of a rollout, the first updates after it,
and the way back to the environment if that comes soon. If not, a close window goes on at the last
update, since that is where a script logs, and where it stops its timers.
"""

import math
import threading
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any

from workbench.timing.profile.inside.tracer import Tracer
from workbench.timing.profile.inside.track import Track
from workbench.timing.profile.slowness import Slowness

if TYPE_CHECKING:
    from workbench.timing.profile.inside.session import Session

_CLOSE, _TAIL, _TRACED = "close", "tail", "traced"
_PLAN = ((_CLOSE, 0.0), (_TRACED, 0.0), (_CLOSE, 10.0), (_CLOSE, 100.0))
"""Each window, and the seconds of training before which it does not open."""
_FEWEST_STEPS, _MOST_STEPS, _MOST_UPDATES = 6, 24, 6
_SECONDS = 0.1
"""What its environment steps should take, and likewise its updates."""
_LONGEST_WAIT = 512
"""So many steps, if the rollout's end was foreseen wrongly."""
_MOST_THREADS = 2


@dataclass
class _Window:
    kind: str
    track: Track
    steps: int
    """How many environment steps it is meant to have."""
    first_step: int
    first_update: int
    opened: float = field(default_factory=perf_counter)
    updating_since: float = math.inf


class Windows:
    """Opens one window at a time, in the thread whose hook finds it due."""

    def __init__(self, session: "Session") -> None:
        self._session, self._tracer = session, Tracer(session)
        self._slowness: Slowness | None = None
        self._plans: dict[Track, list[tuple[str, float]]] = {}
        self._only_acted: set[Track] = set()
        self._open: _Window | None = None
        self._owes_tail: Track | None = None
        self._turn = threading.Lock()

    def see_torch(self) -> None:
        self._slowness = Slowness()
        self._session.patches.later(self._slowness.close)
        self._tracer.see_torch(lambda: self.abandon(self._session.here.track))

    def consider(self, track: Track) -> None:
        """After a slice: listens to the track's steps if it is warm, and a window is due."""
        if track in self._only_acted and track.iterations:  # Its windows came before training.
            self._only_acted.remove(track)
            del self._plans[track]
        if track not in self._plans:
            if len(self._plans) >= _MOST_THREADS or not self._is_warm(track):
                return
            self._plans[track] = [w for w in _PLAN if self._slowness or w[0] == _TRACED]
            if not track.updates:
                self._only_acted.add(track)
        is_due = track is self._owes_tail or self._is_due(track)
        is_open = self._open and self._open.track is track
        track.listener = self if is_open or (is_due and not self._session.only_counts) else None

    def _is_warm(self, track: Track) -> bool:
        if track.updates:
            only_learns = track.updates > 2 and track.since - track.started > _SECONDS
            return bool(
                track.iterations or (only_learns and (not track.rollout or track.updates > 1000))
            )
        only_acts = not self._session.has_optimiser or self._session.learns_elsewhere(track)
        return only_acts and track.env_steps > 2

    def before_env_step(self, track: Track) -> None:
        window = self._open
        if window and window.track is track:
            steps = track.env_steps - window.first_step
            is_between_rollouts = not track.rollout or not track.updates
            is_enough = steps >= window.steps or (
                steps >= _FEWEST_STEPS and track.updates - window.first_update >= _MOST_UPDATES
            )
            is_long = track.since - window.opened > 10 * _SECONDS or steps >= _LONGEST_WAIT
            if (is_between_rollouts and is_enough) or (is_long and steps >= 2 * window.steps):
                self._close(window)
        elif not window and self._is_due(track):
            each = (track.since - track.started) / (track.env_steps or 1)
            if track.iterations:
                each = track.rollout_seconds / (track.last_rollout or 1)
            steps = min(max(int(_SECONDS / (each or 1)), _FEWEST_STEPS), _MOST_STEPS)
            left = track.last_rollout - track.rollout
            if not track.updates or 0 < left <= steps:
                self._begin(track, steps if left < _FEWEST_STEPS else left)

    def after_update(self, track: Track) -> None:
        window, left = self._open, track.updates_before + track.last_updates - track.updates
        is_near_end = bool(track.iterations) and 0 <= left <= 1
        if window and window.track is track:
            window.updating_since = min(window.updating_since, track.since)
            steps, updates = (
                track.env_steps - window.first_step,
                track.updates - window.first_update,
            )
            is_long = track.since - window.updating_since > _SECONDS
            has_steps = steps >= min(window.steps, _FEWEST_STEPS)
            goes_on = is_near_end and window.kind != _TRACED
            if (updates >= _MOST_UPDATES or is_long) and has_steps and not goes_on:
                if window.kind == _CLOSE and track.iterations:
                    self._owes_tail = track
                self._close(window)
        elif not window and track is self._owes_tail:
            if is_near_end:
                self._begin(track, 0, is_tail=True)
        elif not window and not track.iterations:
            self._begin(track, 0)  # It learns without an environment of its own.

    def _is_due(self, track: Track) -> bool:
        plan = self._plans[track]
        return bool(plan) and plan[0][1] <= track.since - track.started

    def _begin(self, track: Track, steps: int, is_tail: bool = False) -> None:
        if self._session.is_capturing or not self._turn.acquire(blocking=False):
            return
        kind = _TAIL if is_tail else self._plans[track].pop(0)[0]
        if is_tail:
            self._owes_tail = None
        self._open = _Window(kind, track, steps, track.env_steps, track.updates)
        if not steps:
            self._open.updating_since = track.since
        track.cut()
        track.is_in_window = True
        with self._session.apart("opening a window"):
            if kind == _TRACED:
                self._tracer.start(track)
            elif self._slowness:
                self._slowness.start(track.started)
        track.leave_out()

    def _close(self, window: _Window) -> None:
        track = window.track
        with self._session.apart("closing a window"):
            if window.kind == _TRACED:
                self._tracer.stop(track)
            elif self._slowness:
                self._slowness.stop()
                self._session.write(slowness=self._slowness.result())
        self._open = None
        self._turn.release()
        track.leave_out()
        track.cut(is_whole=bool(track.iterations) and not track.rollout)
        track.is_in_window = False

    def abandon(self, track: Track) -> None:
        """Ends any window of this thread's at once."""
        if (window := self._open) and window.track is track:
            track.move(track.state)
            self._close(window)

    def finish(self, track: Track) -> None:
        self.abandon(track)
        if self._slowness:
            self._session.write(slowness=self._slowness.result())

    def see_env_step(self, action: Any, result: Any) -> None:
        if self._slowness:
            self._slowness.see_env_step(action, result)

    def see_optimiser_step(self, optimiser: Any) -> None:
        if self._slowness:
            self._slowness.see_optimiser_step(optimiser)
