"""Follows the return of a watched run, and tells a trend in it from noise."""

import itertools
import math
import operator
import re
import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

from workbench.reporting.watched import ENVIRONMENT
from workbench.watching.events import EpisodeEnd, on

_MOST_BUCKETS, _MOST_LOGGED = 200, 16
_FEWEST = 3
"""So many values are needed at each end."""
_SMALLEST_CHANGE = 0.05
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_RETURNS = {"return", "returns", "ret", "reward", "rewards", "rew", "score"}
_OF_EPISODES = {"return", "episode", "episodic", "ep", "total"}
_OTHER_FIGURES = {"std", "var", "min", "max", "best", "loss", "error", "len", "length", "scale"}
_OTHER_FIGURES |= {"coef", "weight", "target", "predicted", "frac", "time", "intrinsic", "shaped"}


class _Level(NamedTuple):
    mean: float
    error: float
    """The standard error of that mean."""


class _Course:
    """A series in bounded memory: equally many neighbours share a bucket, which keeps their sum."""

    def __init__(self) -> None:
        self._sums: list[float] = []
        self._size, self._count = 1, 0

    def add(self, values: list[float]) -> None:
        if not math.isfinite(sum(values)):
            values = list(filter(math.isfinite, values))
        while values:
            if not self._count % self._size:
                if len(self._sums) == _MOST_BUCKETS:
                    self._sums = list(map(operator.add, self._sums[::2], self._sums[1::2]))
                    self._size *= 2
                self._sums.append(0.0)
            room = self._size - self._count % self._size
            taken, values = values[:room], values[room:]
            self._sums[-1] += sum(taken)
            self._count += len(taken)

    def figures(self, skip: float = 0) -> dict[str, Any] | None:
        """Compares the first fifth with the last, leaving out the first `skip` values."""
        if not self._count:
            return None
        figures = {"count": self._count, "mean": sum(self._sums) / self._count}
        full = self._sums[math.ceil(skip / self._size) : self._count // self._size]
        means = [total / self._size for total in full]
        if len(means) < 3 * _FEWEST:
            return figures | {"trend": "unknown"}
        size = max(_FEWEST, len(means) // 5)
        first, last = _level(means[:size]), _level(means[-size:])
        peak = max(_level(means[at : at + size]) for at in range(size, len(means) - size, size))
        # A return that takes off within the last fifth makes that look noisy. Its ranks do not.
        ordered = sorted(means)
        ranks = [bisect_left(ordered, mean) + bisect_right(ordered, mean) for mean in means]
        early, late = _level(ranks[:size]), _level(ranks[-size:])
        rose = _exceeds(last, first, size) or (
            _exceeds(late, early, size) and _differs(last, first)
        )
        fell = _exceeds(first, last, size) or (
            _exceeds(early, late, size) and _differs(first, last)
        )
        figures |= {"first": first.mean, "first_noise": 2 * _level(_levelled(means[:size])).error}
        figures |= {"last": last.mean, "last_noise": 2 * _level(_levelled(means[-size:])).error}
        if _exceeds(peak, last, size) and _exceeds(peak, first, size):
            figures["peak"] = peak.mean
        return figures | {"trend": "rose" if rose else "fell" if fell else "flat"}


def _level(values: Sequence[float]) -> _Level:
    """Neighbours that resemble each other, as in a running mean, count as fewer values."""
    mean = sum(values) / len(values)
    offsets = [value - mean for value in values]
    squares = sum(each * each for each in offsets)
    alike = sum(a * b for a, b in itertools.pairwise(offsets)) / squares if squares else 0.0
    alike = min(max(alike, 0.0), 0.9)
    variance = squares / (len(values) - 1) * (1 + alike) / (1 - alike)
    return _Level(mean, math.sqrt(variance / len(values)))


def _exceeds(high: _Level, low: _Level, values: int) -> bool:
    """By three standard errors, or by more when those come from few values."""
    noise = (3 + 6 / values) * math.hypot(high.error, low.error)
    return high.mean - low.mean > noise and _differs(high, low)


def _differs(high: _Level, low: _Level) -> bool:
    return high.mean - low.mean > _SMALLEST_CHANGE * max(abs(high.mean), abs(low.mean))


def _levelled(values: list[float]) -> list[float]:
    """Without their own straight trend, which is no noise."""
    slope = statistics.linear_regression(range(len(values)), values).slope
    return [value - slope * at for at, value in enumerate(values)]


class Returns:
    """Keeps the returns of the environment's episodes, and each logged curve that may be one."""

    def __init__(self) -> None:
        self._episodes = _Course()
        self.logged: dict[str, _Course] = {}

    @on(EpisodeEnd)
    def _see_episodes(self, end: EpisodeEnd) -> None:
        returns = end.returns.tolist() if hasattr(end.returns, "tolist") else end.returns
        self._episodes.add(returns if isinstance(returns, list) else [returns])

    def consider(self, name: str) -> None:
        """Adds a new curve to `logged`, if it is named as loggers name a return."""
        words = _words(name)
        if words & _RETURNS and not words & _OTHER_FIGURES and len(self.logged) < _MOST_LOGGED:
            self.logged[name] = _Course()

    def figures(self, environments: float) -> dict[str, Any] | None:
        """Gives the report's `data.return`, from the likeliest source that shows a trend."""
        # Of environments that start together, the shortest episodes end first. That is no trend.
        sources = {ENVIRONMENT: self._episodes.figures(2 * environments * (environments > 1.5))}
        for name in sorted(self.logged, key=lambda n: (not _words(n) & _OF_EPISODES, len(n))):
            sources.setdefault(name, self.logged[name].figures())
        found = [{"source": name} | figures for name, figures in sources.items() if figures]
        # The script's log of the same episodes would have the same bias.
        found = found[:1] if sources[ENVIRONMENT] else found
        return min(found, key=lambda figures: figures["trend"] == "unknown", default=None)


def _words(name: str) -> set[str]:
    return {word.lower() for word in _WORDS.findall(name)}
