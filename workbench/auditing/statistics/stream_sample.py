"""Every stream check, on one stretch of draws."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.statistics.dependence import (
    find_pooled_correlation,
    find_pooled_table,
    pooled_bound,
)
from workbench.auditing.statistics.repeats import find_repeats
from workbench.auditing.statistics.sequential import MARGIN, Floats
from workbench.auditing.statistics.streams import Streams
from workbench.core.findings import Finding

CODES = [
    "stream.frozen",
    "stream.duplicate",
    "stream.shifted",
    "stream.correlated",
    "stream.serial",
]
SYMBOLS = 16
MAX_PAIRED_THREADS = 8192


@dataclass(frozen=True)
class StreamVerdict:
    finding: Finding | None
    pooled_correlation: float
    """The weakest that would have been caught, if all threads had it."""
    pair_correlation: float | None
    """The same, for a single pair. None if there were too many threads to pair."""


def check_uniform(actions: NDArray[np.integer], width: int, alpha: float) -> StreamVerdict:
    """`actions` [draws, envs, agents] were drawn from `width` equally likely ones."""
    actions = actions.clip(0, width - 1)
    # A lopsided sampler repeats itself more often, and is not to be accused of that.
    commonest = np.bincount(actions.ravel()).max() / actions.size
    likeliest = np.full(actions.shape[1:], commonest if commonest < 0.9 else 1 / width)
    if width <= SYMBOLS:
        return check_streams(actions, likeliest, actions, width, alpha)
    symbols = to_symbols(actions / width, np.float64(1 / width))
    return check_streams(actions, likeliest, symbols, SYMBOLS, alpha)


def to_symbols(below: Floats, own: Floats | np.float64) -> NDArray[np.uint8]:
    """A random point in each draw's own share of the distribution is uniform, for any row."""
    uniform = below + own * np.random.default_rng(0x5EED).random(below.shape)
    return np.asarray(uniform * SYMBOLS).clip(0, SYMBOLS - 1).astype(np.uint8)


def check_streams(
    actions: NDArray[np.integer],
    likeliest: Floats,
    symbols: NDArray[np.integer],
    width: int,
    alpha: float,
) -> StreamVerdict:
    """The most specific cause first, since each also upsets the tests after it."""
    share = alpha / 4
    pooled = min(1.0, pooled_bound(symbols, share) + MARGIN / math.sqrt(symbols.size))
    repeat = find_repeats(actions, likeliest, share)
    if repeat and repeat.code != "stream.duplicate":
        return StreamVerdict(repeat, pooled, None)
    pattern = find_pooled_correlation(symbols, width, share)
    # Threads that hardly move can agree with each other by chance.
    sluggish = pattern and pattern.code == "stream.serial" and pattern.evidence["correlation"] > 0.9
    finding = pattern if sluggish else repeat or pattern or find_pooled_table(symbols, width, share)
    if finding or symbols[0].size > MAX_PAIRED_THREADS:
        return StreamVerdict(finding, pooled, None)
    streams = Streams.of(symbols, width, share)
    pair = min(1.0, streams.correlation_bound + MARGIN / math.sqrt(len(symbols)))
    return StreamVerdict(streams.serial() or streams.correlated(), pooled, pair)
