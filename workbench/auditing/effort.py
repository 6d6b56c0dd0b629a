"""Shares an audit's seconds, or its draws, among the probes."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from workbench.auditing.subjects.base import Draw

Steps = Iterator[None]
"""Work that yields wherever it may be paused."""

SLICE_SECONDS = 0.1
_BATCH_DRAWS = 2**18  # stays in the cache between drawing and counting


class Effort:
    """An audit's budget of seconds or draws, and how much of it is spent.

    If `draws` is given, the clock decides nothing, and a seed repeats the audit.
    """

    def __init__(self, seconds: float, draws: int | None) -> None:
        self._seconds, self._draws = seconds, draws
        self._worked = 0.0
        self._since: float | None = None
        self.drawn = 0

    @property
    def seconds(self) -> float:
        """The time spent working. A pause costs the audit nothing."""
        return self._worked + (time.perf_counter() - self._since if self._since else 0)

    @property
    def progress(self) -> float:
        return self.drawn / self._draws if self._draws else self.seconds / self._seconds

    @contextmanager
    def working(self) -> Iterator[None]:
        self._since = time.perf_counter()
        try:
            yield
        finally:
            self._worked, self._since = self.seconds, None

    @contextmanager
    def not_counting(self) -> Iterator[None]:
        """Leaves the time inside uncounted, as for compiling."""
        before = self.seconds
        try:
            yield
        finally:
            self._worked -= self.seconds - before

    def start_again(self) -> None:
        """Sets the clock back to 0. Call it after the first call, which may have compiled."""
        self._worked -= self.seconds

    def last_share(self, share: float) -> float:
        """Returns the last probe's share: `share` of the draws, or all the time that is left."""
        return share if self._draws else max(share / 2, 1 - self.progress)

    def affords(self, draws: int, rate: float) -> bool:
        """Whether the whole effort comes to that many, at `rate` draws a second."""
        return (self._draws or self._seconds * rate) >= draws

    def spend(
        self,
        draw: Draw,
        take: Callable[[torch.Tensor], object],
        threads: int,
        share: float,
        cost: float = 1,
        rounds: range = range(1, 2**62),
    ) -> Steps:
        """Hands batches to `take` until the share is spent. A draw here counts as `cost` draws.

        The number of rounds stays within `rounds`, unless time runs out first.
        """
        left, deadline = rounds[-1], self.seconds + self._seconds * share
        if self._draws:
            wanted = math.ceil(self._draws * share / cost / threads)
            left, deadline = min(left, max(wanted, rounds[0])), math.inf
        batch, yielded = 1, self.seconds
        while True:
            start = self.seconds
            take(draw(batch))
            self.drawn += batch * threads
            left, now = left - batch, self.seconds
            if left <= 0 or now >= deadline:
                break
            affordable = batch * min(SLICE_SECONDS, deadline - now) / (now - start)
            batch = max(1, min(int(affordable), left, _BATCH_DRAWS // threads))
            if now - yielded > SLICE_SECONDS:
                yield
                yielded = self.seconds
        yield
