"""Ids or timestamps near 10⁹ have the very bits of ordinary floats of one sign.

Their spread tells them apart. Above each power of 2 a float's steps double, so numbers that are
spread smoothly as floats are spread in jumps as integers, and the other way round.
"""

import math
from typing import Literal

import numpy as np

from workbench.formats.stored import Array

_CLEARLY_FLOATS, _CLEARLY_INTEGERS = 5, -2  # Logarithms of a ratio of likelihoods.

_LIKELY_FLOATS = 1.5
_TIGHT, _LOOSE = 0.02, 0.15  # Widths of a cluster, in powers of 2.

Fit = Literal["theirs", "either", "likely other", "other"]
"""Which reading fits: the declared one, or the other."""


def floats_or_integers(floats: Array, integers: Array) -> Fit:
    """Of bytes that are declared as integers."""
    floats = np.unique(floats[np.isfinite(floats) & (floats != 0)])  # A repeat is no evidence.
    sizes, integers = np.abs(floats), np.unique(integers[integers != 0])
    if len(sizes) < 2:
        return "other"
    fractions, powers = np.frexp(sizes)
    bits = powers + 2 * fractions  # As the integers are, in units of one power of 2.
    width = _width_of_clusters(np.sort(bits))
    if width < _TIGHT:
        return "theirs"
    if floats[0] < 0 < floats[-1]:
        return "other"
    if width < _LOOSE:
        return "either"
    if (span := np.ptp(bits)) < 1.5 and _is_at_a_round_number(integers, digits=2):
        return "theirs"
    if not span:
        return "either"
    against = _fit(bits) - (powers - 1).sum() * math.log(2)
    by_value = _fit(sizes) - against
    odds = max(by_value, _fit(np.log(sizes)) - np.log(sizes).sum() - against)
    # Ids fill their range evenly, where measurements thin out towards its ends.
    tapers = span > 0.25 and span > 3.9 * bits.std()
    doubt: Fit = "likely other" if odds > _LIKELY_FLOATS or tapers else "either"
    if _is_flat_or_normal(bits):
        if odds > _CLEARLY_FLOATS:
            return "other"
        is_round = _is_at_a_round_number(integers, digits=1)
        return "theirs" if odds < _CLEARLY_INTEGERS or is_round else doubt
    # Neither spread describes them, so only long odds count against ids that start at 10⁹.
    if 0 <= integers.min() - 1e9 < 1e6 and by_value < _CLEARLY_FLOATS + 0.1 * len(bits):
        return "theirs"
    return doubt if span < 1.5 else "other"


def _width_of_clusters(bits: Array) -> float:
    """Returns the usual width of the blocks that they lie in, as ids from several sources do.

    It is infinite unless there are several blocks, far apart, with several values in each.
    """
    gaps = np.diff(bits)
    apart = np.flatnonzero(gaps > 30 * np.median(gaps)) + 1
    blocks = [block for block in np.split(bits, apart) if len(block) > 1]
    if len(blocks) < 2 or sum(map(len, blocks)) < max(8, 0.7 * len(bits)):
        return math.inf
    widths = np.array([np.ptp(block) for block in blocks])
    if widths.sum() > 0.3 * np.ptp(np.quantile(bits, [0.03, 0.97])):
        return math.inf
    return float(np.average(widths, weights=list(map(len, blocks))))


def _is_at_a_round_number(integers: Array, digits: int) -> bool:
    low, middle, high = np.quantile(integers, [0, 0.5, 1])
    margin = (high - low) * min(0.1, max(0.05, 3 / len(integers)))
    unit = 10 ** (math.floor(math.log10(max(abs(low), abs(high)))) + 1 - digits)
    return any(abs(at - round(at / unit) * unit) <= margin for at in (low, middle, high))


def _fit(values: Array) -> float:
    """The log-likelihood of a flat or a normal spread, whichever is greater."""
    width = min(np.ptp(values), values.std() * math.sqrt(2 * math.pi * math.e))
    return float(-len(values) * np.log(width))


def _is_flat_or_normal(values: Array) -> bool:
    """By Kolmogorov's distance."""
    values, count = np.sort(values), len(values)
    flat = (values - values[0]) / np.ptp(values)
    scores = (values - values.mean()) / (values.std() * math.sqrt(2))
    normal = (1 + np.array(list(map(math.erf, scores)))) / 2
    ranks = (np.arange(count) + 0.5) / count
    return any(np.abs(fitted - ranks).max() < 2 / math.sqrt(count) for fitted in (flat, normal))
