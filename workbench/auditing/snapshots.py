"""What the Sampler and Randomness jobs send to the page. Each has a bounded size."""

from dataclasses import dataclass

from workbench.core.snapshots import Array, Focus, Snapshot


@dataclass(frozen=True)
class Bars:
    """One thread's frequencies. Each bar covers `actions_per_bar` neighbouring actions."""

    actions_per_bar: int
    counts: Array
    seen: Array
    expected_probs: Array
    low: Array
    high: Array


@dataclass(frozen=True)
class PooledMap:
    """A matrix shrunk by keeping the largest magnitude of each block, and where that was."""

    shape: tuple[int, int]
    block: tuple[int, int]
    values: Array
    rows: Array
    columns: Array


@dataclass(frozen=True)
class SamplerSnapshot(Snapshot):
    """What the Sampler view draws: one thread's bars, all threads' deviations, and the error."""

    shape: tuple[int, int, int]
    draws: int
    focus: Focus
    bars: Bars
    deviations: PooledMap
    error_draws: Array
    errors: Array
    error_at_one_draw: float
    softmax_gap: float
    """The most that a softmax would change a probability of the target."""
    edges: tuple[Array, Array, str] | None
    """For a continuous sampler: the bars' edges as values and as noise, and the values' name."""


@dataclass(frozen=True)
class RankBins:
    """All threads' draws of tokens, in bins of ranks. Each share is that of a whole bin."""

    edges: Array
    counts: Array
    seen: Array
    expected_probs: Array
    uncut: Array
    """The shares after the temperature, and before any truncation."""
    low: Array
    high: Array


@dataclass(frozen=True)
class TokenSnapshot(Snapshot):
    """What the Sampler view draws for a sampler of tokens."""

    shape: tuple[int, int, int]
    draws: int
    bins: RankBins
    kept: tuple[int, int]
    """The fewest and the most tokens that it may keep, which ties and rounding set apart."""


@dataclass(frozen=True)
class RandomnessSnapshot(Snapshot):
    """What the Randomness view draws: recent draws, and each statistic beside its bound."""

    shape: tuple[int, int, int]
    draws: int
    raster: Array
    means: Array
    mean_bound: float
    uniformity: Array
    correlations: PooledMap
    correlation_bound: float
    lag_means: Array
    lag_extremes: Array
    lag_bound: float
    spread_draws: Array
    spreads: Array
    numpy_spreads: Array
    expected_spread: float
