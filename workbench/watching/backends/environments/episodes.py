"""Adds rewards up into the returns of episodes."""

import sys
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from workbench.envs.conventions import Outcome
from workbench.watching.arrays import as_numpy, is_array, is_tensor, on_gpu, snapshot
from workbench.watching.context import Context
from workbench.watching.deferred import MOST_WAITING
from workbench.watching.events import EpisodeEnd, Finishing, Measurement, on
from workbench.watching.instances import address

SERIES = "episode_return@env"
_MAX_ENVIRONMENTS = 100_000
_STEPS_AT_ONCE = 32
"""While the hooks rest, so many steps of a batch are added up together."""


@dataclass(eq=False)
class _Batch:
    """The unfinished episodes of one object that steps many environments."""

    totals: Any = 0.0
    waiting: list[list[Any]] = field(default_factory=list)
    """For each step that is yet to be added: copies of its rewards and of its flags."""


class Episodes:
    """Emits `EpisodeEnd`, from the innermost environment's rewards: no wrapper has scaled those."""

    def __init__(self, context: Context) -> None:
        self._emit, self._deferred = context.events.emit, context.deferred
        self._attentive = context.attention.on_environments
        self._running: dict[int, float] = {}
        self._batches: dict[int, _Batch] = {}
        self._samples = 0
        """Steps, summed over environments."""
        context.events.subscribe(self)

    def restart(self, env: object, only_some: bool) -> None:
        """Call it at a reset, which is all that an environment learns of a wrapper's time limit."""
        if (running := self._running.pop(address(env), None)) is not None:
            self._ended(running, running)
        elif not only_some and (batch := self._batches.pop(address(env), None)):
            self._add_waiting(batch)  # Of only some, those that ended start from 0 already.
        if len(self._running) + len(self._batches) > _MAX_ENVIRONMENTS:
            self._running, self._batches = {}, {}

    def add_one(self, env: object, reward: float, ended: Any) -> None:
        """Takes a step of a single environment."""
        self._samples += 1
        total = self._running.pop(key := address(env), 0.0) + float(reward)
        if ended:
            self._ended(total, total)
        else:
            self._running[key] = total

    def add(self, env: object, outcome: Outcome) -> None:
        """Takes any step. Call it unobserved if that has tensors."""
        reward = outcome.reward
        flags = [end for end in outcome[2:4] if hasattr(end, "all") or isinstance(end, int)]
        if not is_array(reward) or not (reward.ndim or on_gpu(reward)):
            if hasattr(reward, "__float__"):
                self.add_one(env, reward, any(as_numpy(flag).all() for flag in flags))
            return
        batch = self._batches.get(address(env)) or self._batches.setdefault(address(env), _Batch())
        if batch.waiting and batch.waiting[-1][0].shape != reward.shape:
            self._add_waiting(batch)
        batch.waiting.append([snapshot(part) for part in (reward, *flags)])
        self._samples += len(reward) if reward.ndim else 1
        if outcome.rows is not None:
            self._add_waiting(batch, as_numpy(outcome.rows))
        elif not on_gpu(reward):
            if self._attentive or len(batch.waiting) >= _STEPS_AT_ONCE:
                self._add_waiting(batch)
        elif len(batch.waiting) == 1:
            self._deferred.prepare(partial(self._add_waiting, batch))
        elif len(batch.waiting) >= MOST_WAITING:
            self._deferred.flush()

    @on(Finishing)
    def _add_the_rest(self, event: Finishing) -> None:
        for batch in list(self._batches.values()):
            self._add_waiting(batch)

    def _ended(self, returns: Any, mean: float) -> None:
        self._emit(Measurement(SERIES, self._samples, mean))
        self._emit(EpisodeEnd(returns))

    def _add_waiting(self, batch: _Batch, rows: Any = None) -> None:
        waiting, batch.waiting = batch.waiting, []
        columns = list(zip(*waiting, strict=False))
        arrays: dict[int, Any] = {}

        def arrive(place: int, array: Any) -> None:
            arrays[place] = array
            if len(arrays) == len(columns):
                self._add_steps(batch, arrays.pop(0), list(arrays.values()), rows)

        for place, column in enumerate(columns):
            stacked = sys.modules["torch"].stack(column) if is_tensor(column[0]) else column
            self._deferred.read(stacked, partial(arrive, place))

    def _add_steps(self, batch: _Batch, rewards: Any, flags: list[Any], rows: Any) -> None:
        """The arrays are [steps, environments, …], where further axes are an environment's agents.

        `rows` has the numbers of those environments, if they are only some of a pool.
        """
        import numpy as np

        shape = len(rewards), len(rewards[0]) if rewards.ndim > 1 else 1
        ends = np.zeros(shape, bool)
        for flag in flags:
            each = shape[1] if flag[0].size % shape[1] == 0 else 1
            ends |= flag.reshape(shape[0], each, -1).all(2)
        if rows is None:
            totals = batch.totals if np.shape(batch.totals) == shape[1:] else np.zeros(shape[1])
        else:
            whole = np.atleast_1d(batch.totals)
            whole = np.pad(whole, (0, max(0, rows.max() + 1 - len(whole))))
            totals = whole[rows]
        returns = []
        with np.errstate(all="ignore"):  # The script may have asked NumPy to warn, or to raise.
            for reward, ended in zip(rewards.reshape(*shape, -1).mean(2), ends, strict=True):
                totals += reward
                returns.append(totals[ended])
                totals[ended] = 0.0
            if rows is not None:
                whole[rows], totals = totals, whole
            batch.totals = totals
            if len(finished := np.concatenate(returns)):
                self._ended(finished, float(finished.mean()))
