"""What is recorded of an environment. Each observation is a flat row of numbers."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from workbench.envs.conventions import Autoreset
from workbench.envs.masks import Flags

Floats = NDArray[np.float64]

FEWEST_ENDS = 3


@dataclass(frozen=True)
class Trace:
    """The record of one run with random actions, as [steps, envs] and [steps, envs, components]."""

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
        """Step and environment of each end that has a step after it, and none just before it."""
        fresh = self.ended.copy()
        fresh[1:] &= ~self.ended[:-1] | self.was_reset[1:, None]
        steps, num_envs = np.nonzero(fresh[:-1])
        return steps, num_envs

    @cached_property
    def ordinary(self) -> Flags:
        """Steps that neither end an episode nor follow an end."""
        ordinary = ~self.ended
        ordinary[1:] &= ~self.ended[:-1] | self.was_reset[1:, None]
        return ordinary


@dataclass(frozen=True)
class Trials:
    """The record of many resets, each with its own seed and then the same actions for all."""

    starts: Floats
    """[trials, envs, components]"""
    first_rewards: Floats
    moves: Floats
    """[trials, envs, components]: how the first step changed the observation."""
    start_prints: Floats
    """[trials, all envs]: equal exactly when the whole observations are."""
    path_prints: Floats
    """The same, for everything that followed."""


@dataclass(frozen=True)
class Restarts:
    """The starts that followed an end, each with the last observation of the episode before."""

    steps: NDArray[np.intp]
    envs: NDArray[np.intp]
    starts: Floats
    lasts: Floats


def finite_readings(rows: Floats, components: list[str], sensors: set[str]) -> Floats:
    """Puts −1 for the +∞ of those components, so that statistics can be taken of them."""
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


def restarts(trace: Trace, mode: Autoreset) -> Restarts:
    t, n = trace.ends
    if mode == "same-step":
        kept = trace.has_final[t, n] & (trace.final[t, n] != trace.after[t, n]).any(-1)
        lasts = np.where(kept[:, None], trace.final[t, n], trace.before[t, n])
        return Restarts(t, n, trace.after[t, n], lasts)
    starts = (trace.after if mode == "next-step" else trace.before)[t + 1, n]
    return Restarts(t + 1, n, starts, trace.after[t, n])


def correlations(first: Floats, second: Floats) -> Floats:
    """Correlates along the first axis. The result is 0 where either is constant."""
    first, second = first - first.mean(0), second - second.mean(0)
    scale = np.sqrt((first**2).sum(0) * (second**2).sum(0))
    return np.asarray(
        np.nan_to_num((first * second).sum(0) / np.where(scale > 1e-24, scale, np.inf))
    )


def distinct(rows: Floats) -> int:
    return len(np.unique(rows, axis=0))


def fewest_ends(num_envs: int) -> int:
    """So many episodes must end for a verdict on what follows an end."""
    return FEWEST_ENDS if num_envs > 2 else 1


def first_difference(one: Trace, other: Trace) -> tuple[int, int, str, float, float] | None:
    """Returns step, environment, field and both values, among the steps that both runs have."""
    steps, found = min(len(one.reward), len(other.reward)), []
    for order, name in enumerate(("before", "after", "reward", "terminated", "truncated")):
        a, b = (getattr(trace, name)[:steps].astype(float) for trace in (one, other))
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        if differs.any():
            index = np.unravel_index(differs.argmax(), differs.shape)
            field = one.components[index[2]] if len(index) > 2 else name
            found.append(
                (int(index[0]), order, int(index[1]), field, float(a[index]), float(b[index]))
            )
    if not found:
        return None
    step, _, env, field, first, second = min(found)
    return step, env, field, first, second
