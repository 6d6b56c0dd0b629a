"""Counterfactual estimates of a policy's reward and value, and each episode's part in them.

Episodes lie end to end, unpadded. One that has ended keeps its weight, as if padded with a ratio
of 1. Weights are held as logarithms, since a long episode's product overflows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy  # Its subpackages load at their first use.

from workbench.formats.stored import Array

CONFIDENCE = 0.9
_MOST_GROUPS = 25


@dataclass(frozen=True)
class Scores:
    """Each row's logged reward, with the predictions of the reward and value models."""

    rewards: Array
    logged_reward: Array
    """R(s, a)"""
    policy_reward: Array
    """The mean of R(s, ·) under the policy."""
    logged_value: Array
    """F(s, a)"""
    policy_value: Array


class Estimate(NamedTuple):
    """An estimator's value, with what its standard error is computed from."""

    value: float
    influences: Array | None = None
    """How far each episode moves the value, to first order. They sum to 0.

    An estimate that trusts a model has none: the model's error does not show in them.
    """


class Episodes:
    """Sums and products over each episode, of arrays whose rows lie episode after episode."""

    def __init__(self, lengths: Array) -> None:
        self.lengths, self.count = lengths, len(lengths)
        self.starts = np.cumsum(lengths) - lengths
        self.of_row = np.repeat(np.arange(self.count), lengths)
        self.steps = np.arange(len(self.of_row)) - self.starts[self.of_row]

    def sums(self, values: Array) -> Array:
        return np.bincount(self.of_row, values, self.count)

    def log_products(self, factors: Array) -> Array:
        """The log of the product of each row's factor and those before it in its episode."""
        zero = factors == 0
        logs = self._running(np.log(np.where(zero, 1, factors)))
        return np.where(self._running(zero) > 0, -np.inf, logs)

    def earlier(self, logs: Array) -> Array:
        return np.where(self.steps == 0, 0, np.roll(logs, 1))

    def discounts(self, step_discounts: Array) -> Array:
        """Returns the discount of each row's reward, counted from its episode's start."""
        return np.exp(self.earlier(self.log_products(step_discounts)))

    def _running(self, values: Array) -> Array:
        sums = np.cumsum(values)
        running: Array = sums - (sums - values)[self.starts][self.of_row]
        return running


@dataclass(frozen=True)
class Weighted:
    """The discounted terms of the doubly robust sums, and the logarithm of each row's weight."""

    episodes: Episodes
    logs: Array
    errors: Array
    values: Array

    @cached_property
    def horizon(self) -> int:
        return int(self.episodes.lengths.max())

    def sequential(self) -> Array:
        """Each episode's sequential doubly robust estimate."""
        before = np.exp(self.episodes.earlier(self.logs))
        return self.episodes.sums(np.exp(self.logs) * self.errors + before * self.values)

    def weighted(self) -> Estimate:
        episodes, total = self.episodes, self._totals(np.zeros(self.episodes.count, int))[0]
        steps, first = episodes.steps, self.values[episodes.starts]
        # A step's weight multiplies its own error and the next step's value.
        terms = self.errors + np.roll(np.where(steps == 0, 0, self.values), -1)
        total = np.where(total == -np.inf, np.inf, total)  # Weights that all vanish move nothing.
        weights = np.exp(self.logs - total[steps])
        means = np.bincount(steps, weights * terms, len(total))
        influences = episodes.sums(weights * (terms - means[steps]))
        for sign in (1, -1):  # An episode that has ended keeps its weight, with terms of 0.
            later = np.logaddexp.accumulate((np.log((sign * means).clip(0)) - total)[::-1])[::-1]
            influences -= sign * np.exp(self._final_logs + later[episodes.lengths])
        value = float(sum(part.sum() for part in self._terms))
        return Estimate(value, influences + (first - first.mean()) / episodes.count)

    def partial_returns(self, horizons: Array) -> Array:
        """Each episode's share of the return corrected up to each horizon: [episodes, horizons]."""
        episodes, width = self.episodes, len(horizons)
        sums = np.zeros(episodes.count * width)
        for lead, terms in enumerate(self._terms):
            first = np.searchsorted(horizons, np.arange(self.horizon) - lead)[episodes.steps]
            sums += np.bincount(episodes.of_row * width + first, terms, len(sums))
        return sums.reshape(-1, width).cumsum(1)

    def magic(self) -> float:
        """MAGIC (Thomas and Brunskill, 2016): the blend of partial returns with the least error.

        A return's bias is taken to be its distance from the interval of weighted DR.
        """
        count = self.episodes.count
        groups = min(count // 2, _MOST_GROUPS)
        group = np.arange(count) * groups // count
        by_group = np.bincount(group[self.episodes.of_row], np.add(*self._terms_within(group)))
        half = student_factor(groups) * by_group.std(ddof=1) / groups**0.5
        shares = self.partial_returns(_horizons(self.horizon))
        returns = shares.sum(0)
        bias = np.maximum(0, np.abs(returns - by_group.mean()) - half)
        errors = count * np.cov(shares.T) + np.outer(bias, bias)
        return float(_least_on_simplex(errors) @ returns) if np.isfinite(errors).all() else np.nan

    @cached_property
    def _terms(self) -> tuple[Array, Array]:
        return self._terms_within(np.zeros(self.episodes.count, int))

    @cached_property
    def _final_logs(self) -> Array:
        return np.asarray(np.take(self.logs, self.episodes.starts + self.episodes.lengths - 1))

    def _totals(self, group: Array) -> Array:
        """Returns the logarithm of the sum of each step's weights, as [groups, steps + 1]."""
        episodes, shape = self.episodes, (group.max() + 1, self.horizon + 1)
        going = _log_sums(group[episodes.of_row] * shape[1] + episodes.steps, self.logs, shape)
        ended = _log_sums(group * shape[1] + episodes.lengths, self._final_logs, shape)
        totals: Array = np.logaddexp(going, np.logaddexp.accumulate(ended, 1))
        return totals

    def _terms_within(self, group: Array) -> tuple[Array, Array]:
        """Weights both terms so that each step's sum to 1 in a group, equally if all vanish."""
        episodes, own = self.episodes, group[self.episodes.of_row]
        equal, total = 1 / np.bincount(group)[own], self._totals(group)[own, episodes.steps]
        weights = np.where(total == -np.inf, equal, np.exp(self.logs - total))
        before = np.where(episodes.steps == 0, equal, np.roll(weights, 1))
        return weights * self.errors, before * self.values


def student_factor(samples: int) -> float:
    """The half-width of Student's interval for the mean of so many samples, in standard errors."""
    return float(scipy.special.stdtrit(samples - 1, (1 + CONFIDENCE) / 2))


def _horizons(length: int) -> Array:
    """The last steps that importance weights correct. At -1 the model stands alone."""
    if length < 24:
        return np.arange(-1, length)
    return np.unique([-1, *(np.arange(1, 24) * (length // 24)), length - 1])


def _least_on_simplex(matrix: Array) -> Array:
    """Finds the x ≥ 0 that sums to 1 and minimises xᵀMx.

    With M = RᵀR, that is the y ≥ 0 that minimises ‖Ry − R⁻ᵀ1‖, rescaled. M is often singular, so
    its eigenvalues get a small ridge.
    """
    values, vectors = np.linalg.eigh(matrix / (matrix.diagonal().max() or 1))
    roots = np.sqrt(values.clip(0) + 1e-11)
    point, _ = scipy.optimize.nnls(
        (vectors * roots).T, vectors.sum(0) / roots, maxiter=100 * len(matrix)
    )
    return np.asarray(point / point.sum())


def _log_sums(places: Array, logs: Array, shape: tuple[int, int]) -> Array:
    peaks = np.full(shape[0] * shape[1], -1e300)
    np.maximum.at(peaks, places, logs)
    sums: Array = np.log(np.bincount(places, np.exp(logs - peaks[places]), len(peaks))) + peaks
    return sums.reshape(shape)


@np.errstate(all="ignore")
def step_estimates(episodes: Episodes, ratios: Array | None, scores: Scores) -> dict[str, Estimate]:
    """The mean reward for one action of the policy, at the logged states."""
    found = {"dm": Estimate(float(episodes.sums(scores.policy_reward).sum() / len(scores.rewards)))}
    if ratios is not None:
        corrected = scores.policy_reward + ratios * (scores.rewards - scores.logged_reward)
        found["ips"] = mean_of(episodes.sums(ratios * scores.rewards), episodes.lengths)
        found["dr"] = mean_of(episodes.sums(corrected), episodes.lengths)
    return found


@np.errstate(all="ignore")
def episode_estimates(
    episodes: Episodes, ratios: Array | None, discounts: Array, scores: Scores
) -> dict[str, Estimate]:
    """The policy's discounted return. `discounts` are from the episode's start."""
    found = {"episode_dm": Estimate(float(scores.policy_value[episodes.starts].mean()))}
    if ratios is not None:
        whole = weighted_terms(episodes, ratios, discounts, scores)
        found["sequential_dr"] = mean_of(whole.sequential(), np.ones(episodes.count))
        found["weighted_dr"] = whole.weighted()
        if episodes.count >= 4:
            found["magic"] = Estimate(whole.magic())
    return found


def mean_of(sums: Array, sizes: Array) -> Estimate:
    """The mean of some terms, from their sum and their number in each episode."""
    value = float(sums.sum() / sizes.sum())
    return Estimate(value, (sums - value * sizes) / sizes.sum())


def weighted_terms(episodes: Episodes, ratios: Array, discounts: Array, scores: Scores) -> Weighted:
    errors = discounts * (scores.rewards - scores.logged_value)
    return Weighted(
        episodes, episodes.log_products(ratios), errors, discounts * scores.policy_value
    )


def effective_size(logs: Array) -> float:
    """Kish's effective sample size: as many equal weights would give the same variance."""
    if logs.max() == -np.inf:
        return 0.0
    weights = np.exp(logs - logs.max())
    return float(weights.sum() ** 2 / (weights**2).sum())


def expected_effective_sizes(episodes: Episodes, ratios: Array) -> Array:
    """The effective size after each step, from each step's spread of ratios.

    Kish's is far too hopeful while the rare episodes that would carry most of the weight are
    missing from the logs.
    """
    ended = episodes.count - np.bincount(episodes.steps)
    sums, squares = (np.bincount(episodes.steps, ratios**power) + ended for power in (1, 2))
    shares = np.divide(sums**2, episodes.count * squares, np.zeros(len(sums)), where=squares > 0)
    return np.cumprod(shares) * episodes.count
