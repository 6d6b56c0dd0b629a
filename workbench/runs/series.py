"""A curve of any length, kept in bounded memory, and which curves of two runs are the same."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

Point = tuple[float, float]

_AT_A_LINE = re.compile(r"([^@]+@.+):(\d{1,9})(\D.*)?")


@dataclass(slots=True)
class _Bucket:
    count: int = 0
    lowest: Point | None = None
    highest: Point | None = None
    nonfinite: int = 0
    first_nonfinite: Point | None = None

    def take(self, point: Point) -> None:
        if self.lowest is None or point[1] < self.lowest[1]:
            self.lowest = point
        if self.highest is None or point[1] > self.highest[1]:
            self.highest = point

    def absorb(self, later: "_Bucket") -> "_Bucket":
        for point in filter(None, (later.lowest, later.highest)):
            self.take(point)
        self.count += later.count
        self.nonfinite += later.nonfinite
        self.first_nonfinite = self.first_nonfinite or later.first_nonfinite
        return self


class ThinnedSeries:
    """A curve that is thinned as it grows.

    Neighbouring points share a bucket that keeps their extremes, so no spike is lost.
    Non-finite points are counted in their bucket, and its first is kept as a mark.
    """

    def __init__(self, buckets: int = 400) -> None:
        self._capacity = buckets + buckets % 2
        self._buckets = [_Bucket()]
        self._bucket_size = 1
        self._last_finite: Point | None = None
        self.count = 0
        self.nonfinite = 0
        self.last: Point | None = None

    def add(self, step: float, value: float) -> None:
        if self._buckets[-1].count == self._bucket_size:
            if len(self._buckets) == self._capacity:
                pairs = zip(self._buckets[::2], self._buckets[1::2], strict=True)
                self._buckets = [first.absorb(second) for first, second in pairs]
                self._bucket_size *= 2
            self._buckets.append(_Bucket())
        bucket = self._buckets[-1]
        self.last = point = (step, value)
        self.count += 1
        bucket.count += 1
        if math.isfinite(value):
            bucket.take(point)
            self._last_finite = point
        else:
            self.nonfinite += 1
            bucket.nonfinite += 1
            bucket.first_nonfinite = bucket.first_nonfinite or point

    def points(self) -> list[Point]:
        """Gives the finite points, in order of step."""
        kept = {point for bucket in self._buckets for point in (bucket.lowest, bucket.highest)}
        return sorted(filter(None, kept | {self._last_finite}))

    def marks(self) -> list[tuple[float, float, int]]:
        """Gives each mark's step and value, and how many non-finite points it stands for."""
        return [(*b.first_nonfinite, b.nonfinite) for b in self._buckets if b.first_nonfinite]


def aligned(names: Iterable[str], like: Iterable[str]) -> dict[str, str]:
    """Keys a run's names of series by those that another run, `like`, has for the same series.

    A watched script's are named after a line, as in `loss@train.py:21`, and an edit moves that.
    Those of one kind and file are paired in the order of their lines, if both runs have as many.
    """
    names = list(names)
    theirs, moved = _by_kind_and_file(like), dict[str, str]()
    for group, own in _by_kind_and_file(names).items():
        if len(own) == len(theirs.get(group, ())):
            moved.update(zip(own, theirs[group], strict=True))
    return {moved.get(name, name): name for name in names}


def _by_kind_and_file(names: Iterable[str]) -> dict[tuple[str, ...], list[str]]:
    groups: dict[tuple[str, ...], list[str]] = {}
    matches = filter(None, map(_AT_A_LINE.fullmatch, names))
    for match in sorted(matches, key=lambda match: int(match[2])):
        groups.setdefault((match[1], match[3]), []).append(match[0])
    return groups
