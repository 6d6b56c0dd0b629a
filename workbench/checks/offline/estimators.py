"""Counterfactual estimates of a policy's reward and value, with intervals over episodes.

Episodes lie end to end, unpadded. One that has ended keeps its weight, as if padded with a ratio
of 1. Weights are held as logarithms, since a long episode's product overflows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from workbench.checks.offline.blending import blend, horizons_for, student_interval
from workbench.formats.stored import Array

CONFIDENCE = 0.9
RESAMPLES = 1000
# A resample of these two goes over every row, and MAGIC's finds its blend again.
_MOST_MAGIC_RESAMPLES, _LEAST_RESAMPLES, _MOST_RESAMPLED_ROWS = 200, 100, 20_000_000
_MOST_GROUPS = 25


@dataclass(frozen=True)
class Scores:
    """For each row: the logged reward, and what the two models say of it."""

    rewards: Array
    logged_reward: Array
    """R(s, a)"""
    policy_reward: Array
    """The mean of R(s, ·) under the policy."""
    logged_value: Array
    """F(s, a)"""
    policy_value: Array


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    standard_error: float


class Episodes:
    def __init__(self, lengths: Array) -> None:
        self.lengths, self.count = lengths, len(lengths)
        self.starts = np.cumsum(lengths) - lengths
        self.of_row = np.repeat(np.arange(self.count), lengths)
        self.steps = np.arange(len(self.of_row)) - self.starts[self.of_row]

    def sums(self, values: Array) -> Array:
        return np.bincount(self.of_row, values, self.count)

    def log_products(self, factors: Array) -> Array:
        """Of each row's factor and those before it in its episode."""
        zero = factors == 0
        logs = self._running(np.log(np.where(zero, 1, factors)))
        return np.where(self._running(zero) > 0, -np.inf, logs)

    def earlier(self, logs: Array) -> Array:
        return np.where(self.steps == 0, 0, np.roll(logs, 1))

    def discounts(self, step_discounts: Array) -> Array:
        """What each row's reward is worth at its episode's start."""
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

    def take(self, chosen: Array) -> "Weighted":
        new = Episodes(self.episodes.lengths[chosen])
        rows = self.episodes.starts[chosen][new.of_row] + new.steps
        return Weighted(new, self.logs[rows], self.errors[rows], self.values[rows])

    def sequential(self) -> Array:
        """Each episode's Z at its start."""
        before = np.exp(self.episodes.earlier(self.logs))
        return self.episodes.sums(np.exp(self.logs) * self.errors + before * self.values)

    def weighted(self) -> float:
        return float(sum(terms.sum() for terms in self._terms))

    def partial_returns(self, horizons: Array) -> Array:
        """[episodes, horizons]: each one's share of g(j)."""
        episodes, width = self.episodes, len(horizons)
        sums = np.zeros(episodes.count * width)
        for lead, terms in enumerate(self._terms):
            first = np.searchsorted(horizons, np.arange(self.horizon) - lead)[episodes.steps]
            sums += np.bincount(episodes.of_row * width + first, terms, len(sums))
        return sums.reshape(-1, width).cumsum(1)

    def magic(self) -> float:
        count = self.episodes.count
        groups = min(count // 2, _MOST_GROUPS)
        group = np.arange(count) * groups // count
        by_group = np.bincount(group[self.episodes.of_row], np.add(*self._terms_within(group)))
        low, high = student_interval(by_group)
        return blend(self.partial_returns(horizons_for(self.horizon)), low, high)

    @cached_property
    def _terms(self) -> tuple[Array, Array]:
        return self._terms_within(np.zeros(self.episodes.count, int))

    def _terms_within(self, group: Array) -> tuple[Array, Array]:
        """With each step's weights summing to 1 in each group, or equal if all have vanished."""
        episodes, sizes = self.episodes, np.bincount(group)
        shape = (len(sizes), self.horizon + 1)
        places = group[episodes.of_row] * shape[1] + episodes.steps
        finals = self.logs[episodes.starts + episodes.lengths - 1]
        ended = _log_sums(group * shape[1] + episodes.lengths, finals, shape)
        totals = np.logaddexp(
            _log_sums(places, self.logs, shape), np.logaddexp.accumulate(ended, 1)
        )
        equal, total = 1 / sizes[group][episodes.of_row], totals.ravel()[places]
        weights = np.where(total == -np.inf, equal, np.exp(self.logs - total))
        before = np.where(episodes.steps == 0, equal, np.roll(weights, 1))
        return weights * self.errors, before * self.values


def _log_sums(places: Array, logs: Array, shape: tuple[int, int]) -> Array:
    peaks = np.full(shape[0] * shape[1], -1e300)
    np.maximum.at(peaks, places, logs)
    sums: Array = np.log(np.bincount(places, np.exp(logs - peaks[places]), len(peaks))) + peaks
    return sums.reshape(shape)


@np.errstate(all="ignore")
def step_estimates(
    episodes: Episodes, ratios: Array | None, scores: Scores, random: Any, resamples: int
) -> dict[str, Estimate]:
    """The mean reward for one action of the policy, at the logged states."""
    terms = {"dm": scores.policy_reward}
    if ratios is not None:
        terms["ips"] = ratios * scores.rewards
        terms["dr"] = scores.policy_reward + ratios * (scores.rewards - scores.logged_reward)
    sums = {name: episodes.sums(values) for name, values in terms.items()}
    return _means(sums, episodes.lengths, random, resamples)


@np.errstate(all="ignore")
def episode_estimates(
    episodes: Episodes,
    ratios: Array | None,
    discounts: Array,
    scores: Scores,
    random: Any,
    resamples: int,
    magic: bool = True,
) -> dict[str, Estimate]:
    """The policy's discounted return. `discounts` are from the episode's start."""
    sums, ones = {"episode_dm": scores.policy_value[episodes.starts]}, np.ones(episodes.count)
    if ratios is None:
        return _means(sums, ones, random, resamples)
    whole = weighted_terms(episodes, ratios, discounts, scores)
    found = _means(sums | {"sequential_dr": whole.sequential()}, ones, random, resamples)
    affordable = min(resamples, max(_LEAST_RESAMPLES, _MOST_RESAMPLED_ROWS // len(ratios)))
    found["weighted_dr"] = _resampled(Weighted.weighted, whole, random, affordable)
    if magic and episodes.count >= 4:
        fewer = min(affordable, _MOST_MAGIC_RESAMPLES)
        found["magic"] = _resampled(Weighted.magic, whole, random, fewer)
    return found


def weighted_terms(episodes: Episodes, ratios: Array, discounts: Array, scores: Scores) -> Weighted:
    errors = discounts * (scores.rewards - scores.logged_value)
    return Weighted(
        episodes, episodes.log_products(ratios), errors, discounts * scores.policy_value
    )


def effective_size(logs: Array) -> float:
    """Kish's: as many equal weights would give the same variance."""
    if logs.max() == -np.inf:
        return 0.0
    weights = np.exp(logs - logs.max())
    return float(weights.sum() ** 2 / (weights**2).sum())


def expected_effective_size(episodes: Episodes, ratios: Array) -> float:
    """From each step's spread of ratios. Kish's is far too hopeful while the rare episodes that
    would carry most of the weight are missing from the logs.
    """
    ended = episodes.count - np.bincount(episodes.steps)
    sums, squares = (np.bincount(episodes.steps, ratios**power) + ended for power in (1, 2))
    shares = np.divide(sums**2, episodes.count * squares, np.zeros(len(sums)), where=squares > 0)
    return float(episodes.count * shares.prod())


def _means(
    sums: dict[str, Array], sizes: Array, random: Any, resamples: int
) -> dict[str, Estimate]:
    table, count = np.stack([*sums.values(), sizes]), len(sizes)
    drawn = np.empty((resamples, len(table)))
    for totals in drawn:
        totals[:] = table @ np.bincount(random.integers(count, size=count), minlength=count)
    return {
        name: _estimate(values.sum() / sizes.sum(), drawn[:, column] / drawn[:, -1], count)
        for column, (name, values) in enumerate(sums.items())
    }


def _resampled(
    statistic: Callable[[Weighted], float], whole: Weighted, random: Any, resamples: int
) -> Estimate:
    count = whole.episodes.count
    drawn = [statistic(whole.take(random.integers(count, size=count))) for _ in range(resamples)]
    return _estimate(statistic(whole), np.array(drawn), count)


def _estimate(value: float, drawn: Array, episodes: int) -> Estimate:
    if episodes < 2:  # Its resamples are all alike.
        return Estimate(float(value), np.nan, np.nan, np.nan)
    low, high = np.quantile(drawn, [0.5 - CONFIDENCE / 2, 0.5 + CONFIDENCE / 2], method="weibull")
    return Estimate(float(value), float(low), float(high), float(drawn.std(ddof=1)))
