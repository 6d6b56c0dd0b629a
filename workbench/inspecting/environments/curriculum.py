"""Tells a curriculum from state that a reset forgot. Either keeps a seed from repeating a run.

A curriculum moves one way, in several stages or after many episodes, and an unfinished episode
leaves it nothing. It also leaves a task to solve, which a supply that has run out does not.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.inspecting.environments.driver import Driver
from workbench.inspecting.environments.recording import Recorder, Work, first_difference
from workbench.inspecting.environments.trace import Trace

_RESETS, _HISTORIES, _STAGES = 24, 3, 3
_LEAST_STEPS = 300  # for a kept step counter to bring a time limit forward
_BRIEF = 10  # steps of an episode that is cut short again and again
_SLIGHT = 0.02
"""Of a component's spread: what a few more steps may do to a curriculum that counts them."""


class Experiments:
    """On new environments. `first` is the run of a new one with `seed`."""

    def __init__(self, make: Callable[[], Any], first: Trace, seed: int) -> None:
        self._make, self._first, self._seed = make, first, seed
        self._open: list[Driver] = []

    def is_curriculum(self, shows_within: int) -> Work[bool]:
        """`shows_within` steps, a used environment differs from a new one."""
        try:
            return (
                (yield from self._moves_one_way(shows_within))
                and not (yield from self._runs_out(shows_within))
                and (yield from self._forgets_unfinished_episodes(shows_within))
                and (
                    (yield from self._has_stages(shows_within))
                    or (yield from self._takes_many_episodes(shows_within))
                )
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

    def _runs_out(self, steps: int) -> Work[bool]:
        """Fuel that each step burns is a count of steps too. But once it is gone, the actions do
        nothing, or each episode ends at once.
        """
        used = self._new()
        yield from used.run(self._seed, len(self._first.reward))
        yield from used.run(self._seed, steps)
        run = yield from used.run(self._seed, 2 * _BRIEF)
        if run.ended[0].all() and not self._first.ended[0].any():
            return True
        if first_difference(run, (yield from self._with_other_actions(used))):
            return False
        new = yield from self._with_other_actions(self._new())
        return first_difference(self._first, new) is not None

    def _with_other_actions(self, recorder: Recorder) -> Work[Trace]:
        return recorder.run(self._seed, 2 * _BRIEF, lambda *_: recorder.driver.random_actions())

    def _forgets_unfinished_episodes(self, shows_within: int) -> Work[bool]:
        steps = max(shows_within, min(len(self._first.reward), _LEAST_STEPS))
        lengths = {}
        for seed in range(self._seed + 1000, self._seed + 1000 * (_HISTORIES + 1), 1000):
            ended = (yield from self._new().run(seed, steps)).ended.any(1)
            lengths[seed] = int(ended.argmax()) if ended.any() else steps
        longest, common = max(lengths, key=lengths.__getitem__), min(lengths.values())
        if not common:
            return False
        # A curriculum may count the steps, but what happened in them must not matter.
        first = yield from self._after(longest, common, steps)
        for seed in lengths.keys() - {longest}:
            if first_difference(first, (yield from self._after(seed, common, steps))):
                return False
        untouched = yield from self._after(longest, 0, steps)
        touched = yield from self._after(longest, lengths[longest], steps)
        if not self._hardly_differ(untouched, touched):
            return False
        # Nor must it add up over many episodes, as fuel does that shows only when it is gone.
        length, steps = min(common, _BRIEF), max(shows_within, _BRIEF)
        runs = yield from self._after_each(longest, length, steps)
        for seed in lengths.keys() - {longest}:
            others = yield from self._after_each(seed, length, steps)
            if any(map(first_difference, runs, others)):
                return False
        return True

    def _after_each(self, seed: int, length: int, steps: int) -> Work[list[Trace]]:
        """A new environment's runs, each after one more repeat of the same unfinished episode."""
        recorder, runs = self._new(), []
        for _ in range(1 + 2 * len(self._first.reward) // (length + steps)):
            if (yield from recorder.run(seed, length)).ended.any():
                break  # A later stage has let it finish.
            runs.append((yield from recorder.run(self._seed, steps)))
        return runs

    def _after(self, seed: int, length: int, steps: int) -> Work[Trace]:
        """A new environment's run, after so many steps of another."""
        recorder = self._new()
        if length:
            yield from recorder.run(seed, length)
        else:
            recorder.driver.reset(seed)
        return (yield from recorder.run(self._seed, steps))

    def _hardly_differ(self, one: Trace, other: Trace) -> bool:
        if not (difference := first_difference(one, other)):
            return True
        step, copy, field, ours, theirs = difference
        if field in ("terminated", "truncated"):
            return False
        if step and other.ended[step - 1 : step + 1, copy].any():
            return True  # A later episode starts otherwise: the next stage has come sooner.
        trace = self._first
        seen = (
            trace.reward if field == "reward" else trace.after[..., trace.components.index(field)]
        )
        return bool(abs(ours - theirs) <= _SLIGHT * np.std(seen[np.isfinite(seen)]))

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

    def _takes_many_episodes(self, steps: int) -> Work[bool]:
        """A second stage has to be earned. A flag that is never cleared is set by one episode."""
        total, ended = len(self._first.reward), self._first.ended
        length = int(np.clip(ended.size // max(1, ended.sum()), 1, total))
        recorder = self._new()
        for seed in range(self._seed + 1, self._seed + 2 + 3 * total // (length + steps)):
            if (yield from self._changes(recorder, seed, length, steps)):
                return not (yield from self._changes(self._new(), seed, length, steps))
        return False

    def _changes(self, recorder: Recorder, seed: int, length: int, steps: int) -> Work[bool]:
        """Whether the first run no longer repeats, after about an episode of another."""
        before = yield from recorder.run(self._seed, steps)
        yield from recorder.run(seed, length)
        after = yield from recorder.run(self._seed, steps)
        return any(first_difference(self._first, run) for run in (before, after))


def _by_copy(trace: Trace) -> Any:
    """[copies, numbers]: a run's start and its last step."""
    last = (trace.reward[-1], trace.terminated[-1], trace.truncated[-1])
    return np.nan_to_num(np.column_stack([trace.before[0], trace.after[-1], *last]), posinf=-1)
