"""Ids or timestamps near 10⁹ have the very bits of ordinary floats of one sign.

Their spread tells them apart. Above each power of 2 a float's steps double, so numbers that are
spread smoothly as floats are spread in jumps as integers, and the other way round.
"""

import math
from typing import Literal

import numpy as np

from workbench.formats.stored import Array

_CLEARLY_FLOATS, _CLEARLY_INTEGERS = 5, -2  # Logarithms of a ratio of likelihoods.

Fit = Literal["theirs", "other", "either"]
"""Which reading fits: the declared one, or the other."""


def floats_or_integers(floats: Array, integers: Array) -> Fit:
    """Of bytes that are declared as integers."""
    sizes = np.abs(floats[np.isfinite(floats) & (floats != 0)])
    integers = integers[integers != 0]
    if len(sizes) < 2 or integers.min() * integers.max() < 0:
        return "other"
    fractions, powers = np.frexp(sizes)
    bits = powers + 2 * fractions  # As the integers are, in units of one power of 2.
    if (span := np.ptp(bits)) < 1.5 and _is_at_a_round_number(integers, digits=2):
        return "theirs"
    if not span:
        return "either"
    against = _fit(bits) - (powers - 1).sum() * math.log(2)
    by_value = _fit(sizes) - against
    odds = max(by_value, _fit(np.log(sizes)) - np.log(sizes).sum() - against)
    if _is_flat_or_normal(bits):
        if odds > _CLEARLY_FLOATS:
            return "other"
        is_round = _is_at_a_round_number(integers, digits=1)
        return "theirs" if odds < _CLEARLY_INTEGERS or is_round else "either"
    # Neither spread describes them, so only long odds count against ids that start at 10⁹.
    if 0 <= integers.min() - 1e9 < 1e6 and by_value < _CLEARLY_FLOATS + 0.1 * len(bits):
        return "theirs"
    return "either" if span < 1.5 else "other"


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
