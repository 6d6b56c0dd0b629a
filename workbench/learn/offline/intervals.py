"""90% intervals of offline estimates, and the reasons to give none.

The spread of the logged episodes understates the error when the episodes that matter most are
rare, since the logs often lack them. So each interval leaves room for one more such episode.
Refusing uneven rewards would be no substitute: logs that lack those episodes look the most even.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from workbench.formats.datasets.dataset import Dataset
from workbench.formats.datasets.flat import NO_NEXT
from workbench.formats.stored import Array
from workbench.learn.offline.estimators import (
    Episodes,
    Estimate,
    effective_size,
    expected_effective_sizes,
    student_factor,
)

ENOUGH_EPISODES = 30
"""The least effective sample size."""
LEAST_EPISODES, LEAST_REWARDED = 10, 5
MOST_MISSING = 0.1
"""The share of the policy's episodes, or of the rewards, that the logs may be known to lack."""
_HEAVIEST_TAIL = 0.9

NoInterval = Literal[
    "model only",
    "unsupported actions",
    "wrong probabilities",
    "few episodes",
    "rare rewards",
    "constant rewards",
    "cut early",
    "estimated behaviour",
    "training data",
    "overflow",
]
"""Why an estimate has no interval. These are the documented values of a report's `no_interval`."""


@dataclass(frozen=True)
class Allowance:
    """The room that an interval leaves for episodes that the logs lack, in the estimate's unit."""

    unseen: float
    """The least by which one more episode, unlike the logged ones, could move the estimate."""
    tail: float
    """The rewards' tail index: 0 if they are bounded, and 1 where they cease to have a mean."""
    bias: float = 0.0
    """How far the parts that are known to be missing from the logs could move it."""


@np.errstate(all="ignore")
def with_interval(estimate: Estimate, allowance: Allowance | NoInterval) -> dict[str, Any]:
    """An estimate as a report has it. Without an interval, its ends and its error are NaN."""
    value, influences = estimate
    if influences is None or isinstance(allowance, str):
        why = "model only" if influences is None else allowance
        return {"value": value, **_NO_INTERVAL, "no_interval": why}
    count, sizes = len(influences), np.abs(influences)
    error = float(np.sqrt((sizes**2).sum() * count / (count - 1)))
    # An unseen episode may outdo the largest, if the tail is heavy or that one stands alone.
    growth = np.fmax(1 / (1 - allowance.tail), 1 + (sizes.max() / error) ** 2)
    unseen = growth * max(sizes.max(), allowance.unseen)
    # The count of such episodes is taken to have a mean and a variance of 1, on either side.
    half = float(unseen + student_factor(count) * np.hypot(error, unseen) + allowance.bias)
    if not np.isfinite(value + half):
        return with_interval(estimate, "overflow")
    ends = {"low": value - half, "high": value + half}
    return {"value": value, **ends, "standard_error": error, "no_interval": None}


_NO_INTERVAL = {"low": np.nan, "high": np.nan, "standard_error": np.nan}


def _tail_index(values: Array) -> float:
    """Hill's estimate of the tail index. Beyond a size, the tail's mean is size / (1 − index)."""
    sizes = np.sort(np.abs(values - np.median(values))[_unusual(values)])[::-1]
    largest = sizes[: int(len(sizes) ** 0.5) + 1]
    gaps = np.sort(-np.diff(np.log(largest)) * np.arange(1, len(largest)))
    if len(gaps) < 2:
        return 0.0
    # One wide gap is no tail: it parts the episodes that reach a goal from the rest.
    return min(float(gaps.clip(max=gaps[-2]).sum()) / (len(gaps) - 1), _HEAVIEST_TAIL)


def mean_with_interval(values: Array) -> dict[str, Any]:
    """The mean of independent episodes' returns, as when the policy is run."""
    mean = Estimate(float(values.mean()), (values - values.mean()) / len(values))
    if len(values) < LEAST_EPISODES:
        return with_interval(mean, "few episodes")
    return with_interval(mean, _too_alike(values) or Allowance(0, _tail_index(values)))


@np.errstate(all="ignore")
def step_allowance(episodes: Episodes, ratios: Array, rewards: Array) -> Allowance | NoInterval:
    """Returns the allowance for a one-step estimate, or the reason to give no interval."""
    effective = effective_size(np.log(ratios)) / max(ratios.mean(), 1) ** 2  # See `luck` below.
    if episodes.count < LEAST_EPISODES or round(effective, 6) < ENOUGH_EPISODES:
        return "few episodes"
    if no_interval := _too_alike(rewards):
        return no_interval
    surprises = episodes.sums(ratios * (rewards - rewards.mean()))
    unseen = max(_reach(rewards) / effective, _reach(surprises) / len(rewards))
    return Allowance(unseen, _tail_index(rewards), _missing_share(ratios) * _size(rewards))


@np.errstate(all="ignore")
def episode_allowance(
    dataset: Dataset, episodes: Episodes, ratios: Array, discounts: Array, rewards: Array
) -> Allowance | NoInterval:
    """Returns the allowance for an estimate of the return, or the reason to give no interval.

    `discounts` are from the episode's start.
    """
    returns, earned = episodes.sums(discounts * rewards), np.abs(discounts * rewards)
    if no_interval := _too_alike(returns):
        return no_interval
    # Weights grow uneven step by step, so what counts is at which steps the rewards come.
    shares = np.bincount(episodes.steps, earned) / earned.sum()
    # Logs that follow the policy more often than chance would have them do not count for more.
    luck = np.cumprod(1 + np.bincount(episodes.steps, ratios - 1) / episodes.count).clip(1)
    sizes = np.fmax(expected_effective_sizes(episodes, ratios) / luck**2, 1)
    effective = 1 / (shares / sizes).sum()
    if round(effective, 6) < ENOUGH_EPISODES:
        return "few episodes"
    missing = 1 - (1 - _missing_share(ratios)) ** (shares @ np.arange(1, len(shares) + 1))
    if missing > MOST_MISSING:
        return "unsupported actions"
    cut = dataset.truncated[dataset.ended]
    lost = _still_to_earn(episodes, earned)[episodes.lengths[cut]].sum()
    if lost > MOST_MISSING * earned.sum():
        return "cut early"
    if NO_NEXT in dataset.dropped:  # Then each episode that was cut has lost its last reward.
        lost += discounts[dataset.truncated].sum() * np.abs(ratios * rewards).mean()
    bias = missing * _size(returns) + 2 * lost / episodes.count  # The policy may earn more.
    # A model that fits every logged episode may still be wrong about one like the weightiest.
    usual = (np.bincount(episodes.steps, rewards) / np.bincount(episodes.steps))[episodes.steps]
    weights = np.exp(episodes.log_products(ratios) + np.log(discounts))
    surprises = episodes.sums(weights * (rewards - usual))
    unseen = max(_reach(returns) / effective, _reach(surprises) / episodes.count)
    return Allowance(unseen, _tail_index(returns), bias)


def _too_alike(values: Array) -> NoInterval | None:
    """Refuses values that are nearly all the same, as they do not show what another could be.

    A task that nearly always pays in full does show that: the whole of its pay.
    """
    count, usual = np.count_nonzero(_unusual(values)), np.median(values)
    if usual <= 0 and count < LEAST_REWARDED:
        return "rare rewards"
    return None if count else "constant rewards"


def _unusual(values: Array) -> Array:
    return np.asarray(~np.isclose(values, np.median(values), rtol=1e-6, atol=0))


def _reach(values: Array) -> float:
    """Returns the values' greatest distance from their mean."""
    return float(np.abs(values - values.mean()).max())


def _size(values: Array) -> float:
    """Bounds the error of guessing an unseen value, whether the guess is the mean or 0."""
    return max(_reach(values), float(np.abs(values).max()))


def _missing_share(ratios: Array) -> float:
    """The policy's probability on actions that the logs do not try, where that is beyond chance."""
    gap = abs(1 - float(ratios.mean()))
    return min(gap, 1) if gap > 4 * ratios.std() / len(ratios) ** 0.5 else 0.0


def _still_to_earn(episodes: Episodes, earned: Array) -> Array:
    """Returns, for each step, the mean reward still to come in the episodes that reach it."""
    later = np.bincount(episodes.steps, earned)[::-1].cumsum()[::-1]
    return np.append(later / np.bincount(episodes.steps), 0)
