"""The linear recurrence that measured targets or weights follow between the ends of episodes.

Whatever γ, λ and the scales and offsets of rewards, values and results are, a right formula obeys

    y[t] = trace·y[t+1] + on_reward·r[t] + on_next·V[t+1] + on_own·V[t] + constant.

So one regression finds them all, and it either holds to rounding error or does not hold.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench.inspecting.rollouts.arrays import Flags, Floats
from workbench.inspecting.rollouts.boundaries import moved
from workbench.inspecting.rollouts.judgement import shifted

ENOUGH_TO_ACCUSE = 4
"""A fit that names a mistake needs this many more distinct steps than it has free numbers."""
_ENOUGH_TO_DESCRIBE = 2
_FITTED_STEPS = 500
_FLOAT32_NOISE, _MOST_NOISE = 5e-8, 2e-6
_TRACE, _REWARD, _NEXT, _OWN = range(4)
_SIMPLEST_FIRST = (
    *((), (_TRACE,), (_NEXT,), (_OWN,), (_TRACE, _NEXT), (_NEXT, _OWN), (_TRACE, _OWN)),
    (_TRACE, _NEXT, _OWN),
)


@dataclass(frozen=True)
class Table:
    """A measured rollout as [steps, environments] arrays, with NaN for what is unknown."""

    theirs: Floats
    rewards: Floats
    values: Floats
    next_values: Floats
    """The value of the observation that the step returned."""
    final_values: Floats
    terminated: Flags
    truncated: Flags
    resets: Flags
    are_targets: bool
    ends_known: bool = True

    @cached_property
    def ended(self) -> Flags:
        return self.terminated | self.truncated

    @cached_property
    def ahead(self) -> Floats:
        """The value in the next row. After an end, it may be the next episode's."""
        return np.vstack([self.values[1:], self.next_values[-1:]])

    @cached_property
    def inner(self) -> Flags:
        """Flags the steps whose episode goes on in the next row."""
        inner = ~self.ended & ~self.resets
        inner[-1] = False
        return inner

    @cached_property
    def far(self) -> Flags:
        """Flags the inner steps that are not beside an end, where a misplaced flag would show."""
        edges = self.ended | self.resets
        far = self.inner & ~moved(edges, 1) & ~moved(edges, -1)
        far[0] = False
        return far

    @cached_property
    def terms(self) -> Floats:
        """What the recurrence multiplies, along a last axis."""
        columns = shifted(self.theirs, -1), self.rewards, self.ahead, self.values
        return np.stack([*columns, np.ones_like(self.rewards)], axis=-1)

    def without_values(self) -> "Table":
        zeros = np.zeros_like(self.values)
        return replace(self, values=zeros, next_values=zeros, final_values=zeros)


@dataclass(frozen=True)
class Recurrence:
    """A fitted recurrence. A factor that the numbers do not need is exactly 0."""

    trace: float
    on_reward: float
    on_next: float
    on_own: float
    constant: float
    noise: float
    """The typical rounding error of a step."""
    uncertainty: Floats
    """The five factors' covariance is this matrix times its transpose."""
    spare: int
    """Distinct steps that were fitted, less the free factors."""
    only_reward: float | None
    """If all those steps paid the same, this is it, and `constant` includes its effect."""

    def own_part(self, table: Table) -> Floats:
        """Returns the part of each step's result that does not come from later steps."""
        return self.on_reward * table.rewards + times(self.on_own, table.values) + self.constant

    def tolerance(self, terms: Floats) -> Floats:
        """Returns the error to allow with these terms, which grows where the fit extrapolates."""
        spread = np.linalg.norm(np.nan_to_num(terms) @ self.uncertainty, axis=-1)
        return np.asarray(10 * self.noise + 6 * spread)

    def broken(self, table: Table) -> Flags:
        """Flags the inner steps that do not follow it."""
        later = times(self.trace, table.terms[..., _TRACE]) + times(self.on_next, table.ahead)
        miss = np.abs(table.theirs - self.own_part(table) - later)
        broken = table.inner & (miss > 10 * self.noise)
        rounding = 10 * _MOST_NOISE * np.abs(table.theirs[broken])
        broken[broken] = miss[broken] > self.tolerance(table.terms[broken]) + rounding
        return broken

    def doubt(self, value_scale: float) -> float:
        """Returns how far γ or γλ may be from what was fitted, given the factor on the values."""
        errors = 6 * np.linalg.norm(self.uncertainty, axis=1)
        uses_values = self.on_next or self.on_own
        on_values = (errors[_NEXT] + errors[_OWN]) / abs(value_scale) if uses_values else 0
        return float(errors[_TRACE] + on_values + 2e-6)


def times(factor: float, array: Floats) -> Floats:
    """Multiplies, so that a factor of 0 also removes what is unknown."""
    return factor * array if factor else np.zeros_like(array)


def sum_backwards(own: ArrayLike, carried: ArrayLike) -> Floats:
    """Solves x[t] = own[t] + carried[t]·x[t+1], in log₂(steps) passes. NaN stops at a factor 0."""
    total, factors, reach = np.array(own, np.float64), np.array(carried, np.float64), 1
    while reach < len(total) and factors[:-reach].any():
        head = factors[:-reach]
        total[:-reach] += np.where(head != 0, head * total[reach:], 0)
        factors[:-reach] = head * factors[reach:]
        reach *= 2
    return total


def some_of(steps: Flags, most: int) -> NDArray[np.intp]:
    """Returns the flat indices of at most so many flagged steps, the same ones each time."""
    chosen = np.flatnonzero(steps)
    if len(chosen) <= most:
        return chosen
    return np.random.default_rng(0).choice(chosen, most, replace=False)


def count_distinct(*columns: Floats) -> int:
    """Counts the different rows. A step that repeats another is no further evidence."""
    mixed = sum(np.nan_to_num(column) * (1 + 0.37 * i) for i, column in enumerate(columns))
    ordered = np.sort(mixed)
    return int((np.diff(ordered) > 1e-6 * np.abs(ordered[1:])).sum()) + bool(len(ordered))


def is_rounding(miss: Floats, size: float, theirs: Floats) -> bool:
    """Whether a fit misses only by the rounding of terms of this size."""
    # Huge terms that cancel would excuse anything.
    allowed = min(_MOST_NOISE * size, 3e-4 * theirs.std() + 2e-7 * np.abs(theirs).max())
    return bool(np.sqrt(np.mean(miss**2)) <= allowed and np.abs(miss).max() <= 8 * allowed)


def fit_recurrence(table: Table, among: Flags, robust: bool = False) -> Recurrence | None:
    """Returns the simplest recurrence that these steps follow: all, or most if `robust`."""
    known = among & np.isfinite(table.theirs + table.terms.sum(-1))
    if not known.any():
        return None
    rare = known & (table.rewards != np.median(table.rewards[known]))
    chosen = np.union1d(some_of(known, _FITTED_STEPS), some_of(rare, _FITTED_STEPS // 10))
    terms, theirs = table.terms.reshape(-1, 5)[chosen], table.theirs.ravel()[chosen]
    if robust:
        kept = _best_steps(terms, theirs)
        terms, theirs = terms[kept], theirs[kept]
    varying = [i for i in range(4) if np.ptp(terms[:, i]) > 1e-6 * np.abs(terms[:, i]).max()]
    distinct = count_distinct(theirs, *terms.T[:4])
    if not varying and not np.ptp(theirs):  # One step, over and over: nothing is carried.
        distinct = len(theirs)
    fits: list[Recurrence] = []
    for model in reversed(_SIMPLEST_FIRST):
        used = [i for i in varying if i in model or i == _REWARD]
        if (spare := distinct - len(used) - 1) >= _ENOUGH_TO_DESCRIBE:
            if fit := _solve(terms, theirs, used, spare):
                fits.append(fit)
            elif used == varying:
                return None
    if not fits:
        return None
    least = min(fit.noise for fit in fits)
    simplest = next(fit for fit in reversed(fits) if fit.noise <= 3 * least)
    # Where terms move together, a simpler recurrence fits by luck. The fullest one shows that.
    only_reward = None if _REWARD in varying else float(terms[0, _REWARD])
    fullest = fits[0]
    return replace(
        simplest, uncertainty=fullest.uncertainty, spare=fullest.spare, only_reward=only_reward
    )


def _solve(terms: Floats, theirs: Floats, used: list[int], spare: int) -> Recurrence | None:
    used = [*used, 4]
    norms = np.linalg.norm(terms[:, used], axis=0)
    left, strengths, right = np.linalg.svd(terms[:, used] / norms, full_matrices=False)
    inverse = np.zeros((5, len(used)))
    inverse[used] = right.T / np.maximum(strengths, 1e-12) / norms[:, None]
    factors = inverse @ (left.T @ theirs * (strengths > 1e-9))
    miss = theirs - terms @ factors
    size = float(np.sqrt(np.mean((np.abs(theirs) + np.abs(terms) @ np.abs(factors)) ** 2)))
    if not is_rounding(miss, size, theirs):
        return None
    noise = max(float(np.sqrt(miss @ miss / (len(miss) - len(used)))), _FLOAT32_NOISE * size)
    trace, on_reward, on_next, on_own, constant = factors.tolist()
    return Recurrence(
        trace, on_reward, on_next, on_own, constant, noise, noise * inverse, spare, None
    )


def _best_steps(terms: Floats, theirs: Floats) -> Flags:
    """Flags the steps that agree with the best of many fits to a few steps each."""
    if len(theirs) < 24:
        return np.ones(len(theirs), dtype=bool)
    few = np.random.default_rng(0).integers(len(theirs), size=(24, 8))
    factors = np.linalg.pinv(terms[few], 1e-9) @ theirs[few, None]
    misses = np.abs(factors[..., 0] @ terms.T - theirs)
    typical = np.quantile(misses, 0.6, axis=1)
    return np.asarray(misses[typical.argmin()] <= 20 * typical.min())
