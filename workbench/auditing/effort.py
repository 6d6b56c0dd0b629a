"""Shares an audit's seconds, or its draws, among the probes, in calls that it can afford."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

import torch

from workbench.auditing.statistics.sequential import CONCLUSIVE_BIAS
from workbench.auditing.subjects.base import Draw, Shape

Steps = Iterator[None]
"""Work that yields wherever it may be paused."""

SLICE_SECONDS = 0.1
_BATCH_DRAWS = 2**18  # stays in the cache between drawing and counting
_LEAST_THREADS = 10
_LEAST_DRAWS = 300_000  # With fewer, no launch would fill several of a kernel's blocks.
_PLENTY = 10**6  # draws, with which every probe has the shape that it wants
_TO_PASS = 200_000  # draws in the last probe, which about rule out a bias
_BEFORE_THE_LAST = 0.6  # the other probes' shares, together
_PATIENCE = 0.5  # the share that a probe may take to get its least number of rounds
_SHORT_CALL, _LONG_CALL = 0.005, 0.05  # shares of the time


class Effort:
    """An audit's budget of seconds or draws, and how much of it is spent.

    If `draws` is given, the clock decides nothing, and a seed repeats the audit.
    The subject's `tolerance` says how many draws a pass takes.
    """

    def __init__(self, seconds: float, draws: int | None, tolerance: float) -> None:
        self._seconds, self._draws = seconds, draws
        self._to_pass = _TO_PASS / (1 - tolerance / CONCLUSIVE_BIAS) ** 2
        self._worked = 0.0
        self._since: float | None = None
        self.is_timed = not draws
        self.is_a_glance = bool(draws and draws < _LEAST_DRAWS)
        """With so few draws, each probe gets just its whole shape and its least rounds."""
        self.drawn = 0
        self._rate = self._measuring = self._quickest_call = 0.0
        self.free_threads = 0
        """A call with this many threads takes hardly longer than the smallest."""

    @property
    def budget(self) -> float:
        """The draws that the whole effort comes to, at least. It is infinite until measured."""
        if self.is_a_glance:
            return math.inf
        return self._draws or self._seconds * self._rate or math.inf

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
        """Sets the clock back. Call it after the first call, which may have compiled."""
        self._worked -= self.seconds - self._measuring

    def measure(self, draw: Draw, threads: int) -> Generator[None, None, bool]:
        """Times a few calls. Returns whether a call with more threads should be timed too."""
        quickest = math.inf
        # The first may compile, and an emulator searches the first two for races.
        for number in range(3):
            start = self.seconds
            draw(1)
            took = self.seconds - start
            self._measuring += took if number else 0
            quickest = min(quickest, took)
            self._rate = max(self._rate, threads / quickest)
            if took > SLICE_SECONDS:
                yield
            is_long = number and took > _LONG_CALL * self._seconds
            if self.budget >= _PLENTY or is_long or took < 2 * self._quickest_call:
                break
        self._quickest_call = self._quickest_call or quickest
        is_free = quickest < 2 * self._quickest_call
        self.free_threads = threads if is_free else self.free_threads
        longest = (_LONG_CALL if is_free else _SHORT_CALL) * self._seconds
        return self.budget < _PLENTY and quickest < longest

    def affordable(self, shape: Shape, share: float, rounds: float) -> Shape:
        """Halves the shape until that many rounds fit in the share, or halving saves no time."""
        envs, agents, width = shape
        most = max(self.budget * self._scaled(share) / rounds, self.free_threads, _LEAST_THREADS)
        while envs * agents > most:
            envs, agents = (envs // 2, agents) if envs >= agents else (envs, agents // 2)
        return envs, agents, width

    def last_share(self, share: float) -> float:
        """Returns the last probe's share: all that is left, and at least half of `share`."""
        return max(share / 2, 1 - self.progress)

    def affords(self, draws: float, rate: float) -> bool:
        """Whether the whole effort comes to that many, at `rate` draws a second."""
        return (self._draws or self._seconds * max(rate, self._rate)) >= draws

    def enough(self, draws: float, rate: float, call_seconds: float = 0) -> tuple[str, int]:
        """Returns the option, and its value, that would give the last probe that many draws.

        It also leaves an earlier probe time for calls that take `call_seconds` in all.
        """
        whole = max(
            draws / (1 - _BEFORE_THE_LAST / 2), (draws - self._to_pass) / (1 - _BEFORE_THE_LAST)
        )
        if self._draws:
            return "draws", _rounded_up(max(1.1 * whole, 1.5 * self._draws, _LEAST_DRAWS))
        seconds = max(whole / max(rate, self._rate), call_seconds / _PATIENCE, self._seconds)
        return "seconds", _rounded_up(1.5 * seconds)  # A machine's speed varies.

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

        The number of rounds stays within `rounds`, unless the least would take half of all time.
        """
        share, done = self._scaled(share), 0
        left, deadline = rounds[-1], self.seconds + self._seconds * share
        latest = self.seconds + self._seconds * max(share, _PATIENCE)
        if self._draws:
            wanted = math.ceil(self._draws * share / cost / threads)
            left, deadline = min(left, max(wanted, rounds[0])), math.inf
        batch, yielded = 1, self.seconds
        while True:
            start = self.seconds
            take(draw(batch))
            self.drawn += batch * threads
            left, done, now = left - batch, done + batch, self.seconds
            if left <= 0 or (now >= deadline and (done >= rounds[0] or now >= latest)):
                break
            affordable = batch * min(SLICE_SECONDS, deadline - now) / (now - start)
            batch = max(1, min(int(affordable), left, _BATCH_DRAWS // threads))
            if now - yielded > SLICE_SECONDS:
                yield
                yielded = self.seconds
        yield

    def _scaled(self, share: float) -> float:
        """Cuts an early probe's share by up to half, where that lets the last one reach a pass."""
        # The budget rests on a few calls, so the pace so far says more.
        expected = self.drawn / self.progress if self.drawn else self.budget
        if share >= _BEFORE_THE_LAST / 2 or max(expected, self.budget) < self._to_pass:
            return share
        return share * min(1, max(0.5, (1 - self._to_pass / expected) / _BEFORE_THE_LAST))


def _rounded_up(value: float) -> int:
    """Rounds up to a whole number with two significant digits."""
    unit = 10 ** max(0, int(math.log10(max(value, 1))) - 1)
    return int(math.ceil(value / unit) * unit)
