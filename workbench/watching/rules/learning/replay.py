"""Compares each part of a temporal-difference update's rows with the logged transitions."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from workbench.watching.events import on
from workbench.watching.learning.accusing import LearningRule
from workbench.watching.learning.reader import CriticUnderstood, UpdateRead
from workbench.watching.learning.samples import Sample, joined, samples_in
from workbench.watching.rules.learning.checks import MISALIGNED, TARGET
from workbench.watching.rules.learning.transitions import Comparison

_POOLED_ROWS = 1500
_FEWEST_NEW_ROWS = 6
_MOST_POOLS = 8


@dataclass
class _Pool:
    """The latest batches of one critic."""

    samples: deque[Sample] = field(default_factory=deque)
    updates: int = 0
    unjudged: int = 0
    ends: dict[str, str] = field(default_factory=dict)
    """What it has been seen to do at terminations and at time limits."""


class Replay(LearningRule):
    """Pools a few batches, since ends are rare, and judges the pool after each."""

    checks = (MISALIGNED, TARGET)

    def setup(self) -> None:
        self._pools: dict[Any, _Pool] = {}

    @on(UpdateRead)
    def see_update(self, update: UpdateRead) -> None:
        for place, sample in enumerate(samples_in(update)):
            key = sample.site.key, place
            if key not in self._pools and len(self._pools) >= _MOST_POOLS:
                continue
            pool = self._pools.setdefault(key, _Pool())
            pool.samples.append(sample.without_tensors())
            pool.updates += 1
            while sum(len(each.states) for each in pool.samples) > _POOLED_ROWS + len(
                sample.states
            ):
                pool.samples.popleft()
            pool.unjudged += len(sample.states)
            if pool.unjudged < _FEWEST_NEW_ROWS and not self.is_suspicious:
                continue
            pool.unjudged = 0
            comparison = Comparison(update, sample, joined(pool.samples), pool.ends)
            with np.errstate(all="ignore"), torch.no_grad():
                comparison.run()
            self._tell(update, comparison, pool, is_first=key == next(iter(self._pools)))

    def _tell(
        self, update: UpdateRead, comparison: Comparison, pool: _Pool, is_first: bool
    ) -> None:
        blame = update.blame()
        # The same evidence is asked of several updates.
        for fault in comparison.faults if pool.updates > 1 else ():
            self.accuse(fault, blame)
        self.findings.checked.update(check.code for check in comparison.checked)
        if comparison.sign is not None:
            heads = comparison.latest.heads
            self.emit(CriticUnderstood(heads, comparison.sign, comparison.least_at))
        said = self.understanding.get("target")
        if comparison.words and (is_first or not said):
            self.understanding.say("target", comparison.words, **comparison.figures)
