"""What is recorded of an environment. Observations are flat rows of numbers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Mode = Literal["next-step", "same-step", "disabled"]


@dataclass(frozen=True)
class Trace:
    """One long run, as [steps, copies] and [steps, copies, components]."""

    before: Floats
    """The observation that each action was chosen for."""
    after: Floats
    final: Floats
    """The final observation given in `info`, where `has_final`."""
    has_final: Flags
    reward: Floats
    terminated: Flags
    truncated: Flags
    was_reset: Flags
    """[steps]: `before` came from a call of reset()."""
    components: list[str]

    @cached_property
    def ended(self) -> Flags:
        return self.terminated | self.truncated

    @cached_property
    def ends(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Step and copy of each end that has a step after it, and none just before it."""
        fresh = self.ended.copy()
        fresh[1:] &= ~self.ended[:-1] | self.was_reset[1:, None]
        steps, copies = np.nonzero(fresh[:-1])
        return steps, copies

    @cached_property
    def ordinary(self) -> Flags:
        """Steps that neither end an episode nor follow an end."""
        ordinary = ~self.ended
        ordinary[1:] &= ~self.ended[:-1] | self.was_reset[1:, None]
        return ordinary


@dataclass(frozen=True)
class Trials:
    """Many resets, each with its own seed and then the same actions for every copy."""

    starts: Floats
    """[trials, copies, components]"""
    first_rewards: Floats
    moves: Floats
    """[trials, copies, components]: how the first step changed the observation."""
    start_prints: Floats
    """[trials, all copies]: equal exactly when the whole observations are."""
    path_prints: Floats
    """The same, for everything that followed."""


@dataclass(frozen=True)
class Restarts:
    """Each episode's start that followed an end, and that episode's last observation."""

    steps: NDArray[np.intp]
    copies: NDArray[np.intp]
    starts: Floats
    lasts: Floats


def finite_readings(rows: Floats, components: list[str], sensors: set[str]) -> Floats:
    """With −1 for the +∞ of those components, so that statistics can be taken of them."""
    chosen = np.array([name in sensors for name in components], bool)
    return np.where((rows == np.inf) & chosen, -1.0, rows)


def with_finite_readings(trace: Trace, sensors: set[str]) -> Trace:
    if not sensors:
        return trace
    before, after, final = (
        finite_readings(rows, trace.components, sensors)
        for rows in (trace.before, trace.after, trace.final)
    )
    return replace(trace, before=before, after=after, final=final)


def restarts(trace: Trace, mode: Mode) -> Restarts:
    t, n = trace.ends
    if mode == "same-step":
        kept = trace.has_final[t, n] & (trace.final[t, n] != trace.after[t, n]).any(-1)
        lasts = np.where(kept[:, None], trace.final[t, n], trace.before[t, n])
        return Restarts(t, n, trace.after[t, n], lasts)
    starts = (trace.after if mode == "next-step" else trace.before)[t + 1, n]
    return Restarts(t + 1, n, starts, trace.after[t, n])


def correlations(first: Floats, second: Floats) -> Floats:
    """Along the first axis; 0 where either is constant."""
    first, second = first - first.mean(0), second - second.mean(0)
    scale = np.sqrt((first**2).sum(0) * (second**2).sum(0))
    return np.asarray(
        np.nan_to_num((first * second).sum(0) / np.where(scale > 1e-24, scale, np.inf))
    )


def distinct(rows: Floats) -> int:
    return len(np.unique(rows, axis=0))
