"""Tells a range sensor, which reads +∞ when it hits nothing, from a value that has blown up."""

from typing import Any

import numpy as np

from workbench.inspecting.environments.trace import Flags, Floats

_FEWEST_RAYS = 3
# A reading above this is on its way to an overflow.
_HUGE, _HUGE_IN_HALF_PRECISION = 1e15, 3e4
# An infinity that lasts until the episode ends must follow readings below this.
_FARTHEST = 1e6


class Ranges:
    """Follows one array of observations whose space allows +∞.

    A sensor's infinity comes and goes: it gives way to a finite reading within an episode, or a
    sound state starts with it. Its finite readings are moderate, and not negative unless the space
    has a lower bound. In a fan of rays, one that was seldom infinite is judged by its neighbours.

    A sensor may also leave its range for the rest of each episode. That is weaker evidence, so it
    must have a lower bound, and readings that vary and stay far from an overflow.
    """

    def __init__(self, low: Any, high: Any) -> None:
        self.allowed: Flags = np.isposinf(high).ravel()
        self._bounded = np.isfinite(low).ravel()
        self._limit = _HUGE_IN_HALF_PRECISION if high.dtype == np.float16 else _HUGE
        self._lowest, self._highest = np.zeros((2, high.size))
        self._nearest = np.full(high.size, np.inf)
        self._comes_and_goes, self._ends_with_episode = np.zeros((2, high.size), bool)
        self._last: Flags | None = None
        self.first: dict[int, tuple[int | None, int]] = {}
        """By component: the step and the copy of its first infinity."""

    def see(self, rows: Floats, step: int | None, goes_on: Flags | None) -> None:
        """`step` is None for a reset. `goes_on` marks the copies whose last observation was of the
        same episode, and is None for final observations, which are out of turn.
        """
        infinite = (rows == np.inf) & self.allowed
        finite = np.where(np.isfinite(rows), rows, 0) if not np.isfinite(rows).all() else rows
        np.minimum(self._lowest, finite.min(0), out=self._lowest)
        np.maximum(self._highest, finite.max(0), out=self._highest)
        np.fmin(self._nearest, rows.min(0), out=self._nearest)
        for column in np.flatnonzero(infinite.any(0)).tolist():
            if column not in self.first:
                self.first[column] = step, int(infinite[:, column].argmax())
        if goes_on is None:
            if self._last is not None:  # It holds the starts of the next episodes.
                self._ends_with_episode |= infinite.any(0) & ~self._last.all(0)
            return
        last = np.zeros_like(infinite) if self._last is None else self._last
        if self.first and last.shape == infinite.shape:
            recovered = last & np.isfinite(rows)
            starts = infinite & ~last if step is None else False
            self._comes_and_goes |= ((recovered & goes_on[:, None]) | starts).any(0)
            self._ends_with_episode |= recovered.any(0)
        self._last = infinite

    def sensors(self) -> Flags:
        """The components whose infinities are readings."""
        plausible = (self._bounded | (self._lowest >= 0)) & (self._highest < self._limit)
        plausible &= self.allowed
        measures = self._bounded & (self._nearest < self._highest) & (self._highest < _FARTHEST)
        proven = plausible & (self._comes_and_goes | (measures & self._ends_with_episode))
        beside = np.convolve(proven, np.ones(3))[1:-1] > 0
        return np.asarray(proven | (plausible & beside & (proven.sum() >= _FEWEST_RAYS)))
