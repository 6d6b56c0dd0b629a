"""Tells a curriculum from state that a reset forgot. Either keeps a seed from repeating a run.

A curriculum moves one way, in several stages, and an unfinished episode leaves it nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.checks.env.trace import Trace
from workbench.inspecting.env.driver import Driver
from workbench.inspecting.env.recording import Recorder, Work, first_difference

_RESETS, _HISTORIES, _STAGES = 24, 3, 3
_SLIGHT = 0.02
"""Of a component's spread: what a few more steps may do to a curriculum that counts them."""


class Trial:
    """Experiments on new environments. `first` is the run of a new one with `seed`."""

    def __init__(self, make: Callable[[], Any], first: Trace, seed: int) -> None:
        self._make, self._first, self._seed = make, first, seed
        self._open: list[Driver] = []

    def is_curriculum(self, shows_within: int) -> Work[bool]:
        """`shows_within` steps, a used environment differs from a new one."""
        try:
            return (
                (yield from self._moves_one_way(shows_within))
                and (yield from self._forgets_unfinished_episodes(shows_within))
                and (yield from self._has_stages(shows_within))
            )
        finally:
            self._close()

    def _new(self) -> Recorder:
        self._close()
        self._open.append(Driver(self._make()))
        return Recorder(self._open[0], len(self._first.reward))

    def _close(self) -> None:
        while self._open:
            self._open.pop().close()

    def _moves_one_way(self, steps: int) -> Work[bool]:
        """A generator that the seed does not reach goes up and down from reset to reset."""
        recorder, runs = self._new(), []
        for _ in range(_RESETS):
            runs.append(_by_copy((yield from recorder.run(self._seed, min(steps, 50)))))
        changes = np.diff(runs, axis=0)
        return not (np.minimum((changes > 0).sum(0), (changes < 0).sum(0)) > 2).any()

    def _forgets_unfinished_episodes(self, steps: int) -> Work[bool]:
        steps = max(steps, min(len(self._first.reward), 300))
        recorder = self._new()
        recorder.driver.reset(self._seed + 1)
        untouched = yield from recorder.run(self._seed, steps)
        seeds = [self._seed + 1000 * number for number in range(1, _HISTORIES + 1)]
        for seed in seeds:
            ends = np.flatnonzero((yield from self._new().run(seed, steps)).ended.any(1))
            if (length := int(ends[0]) if len(ends) else steps) == 0:
                return False
            recorder = self._new()
            yield from recorder.run(seed, length)
            after = yield from recorder.run(self._seed, steps)
            if not first_difference(untouched, after):
                continue
            # Then it counts steps, and only their number may matter.
            recorder = self._new()
            other = yield from recorder.run(seed + 1, length)
            twin = yield from recorder.run(self._seed, steps)
            if not self._is_slight(untouched, after) or (
                first_difference(after, twin) and not other.ended.any()
            ):
                return False
            if not other.ended.any():
                return True
            seeds += [seed + 1] * (len(seeds) < 4 * _HISTORIES)
        return len(seeds) < 4 * _HISTORIES

    def _is_slight(self, one: Trace, other: Trace) -> bool:
        difference = first_difference(one, other)
        assert difference
        _, _, field, ours, theirs = difference
        if field in ("terminated", "truncated"):
            return False
        first = self._first
        values = (
            first.reward if field == "reward" else first.after[..., first.components.index(field)]
        )
        return bool(abs(ours - theirs) <= _SLIGHT * np.std(values))

    def _has_stages(self, steps: int) -> Work[bool]:
        """A flag that is never cleared has two."""
        recorder, total = self._new(), len(self._first.reward)
        runs = [_by_copy((yield from recorder.run(self._seed, steps)))]
        for share in (64, 32, 16, 8, 8, 4, 4, 2, 2, 1, 1):
            yield from recorder.run(self._seed + len(runs), max(1, total // share))
            runs.append(_by_copy((yield from recorder.run(self._seed, steps))))
            if any(len(np.unique(copy, axis=0)) >= _STAGES for copy in np.stack(runs, 1)):
                return True
        return False


def _by_copy(trace: Trace) -> Any:
    """[copies, numbers]: a run's start and its last step."""
    last = (trace.reward[-1], trace.terminated[-1], trace.truncated[-1])
    return np.column_stack([trace.before[0], trace.after[-1], *last])
