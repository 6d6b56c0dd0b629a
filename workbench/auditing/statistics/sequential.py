"""Bounds that hold at every number of draws at once, so a verdict may be watched continuously.

Each comes from a mixture of likelihood ratios, which under a correct sampler is a martingale.
By Ville's inequality the chance that it ever reaches 1/alpha is at most alpha.
"Why a verdict can be trusted" in docs/audit.md derives them. `count_bounds.py` has those on counts.
"""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

ALPHA = 0.001
"""The chance that a healthy sampler ever gets an error finding in one run."""

ROUNDING = 2.0**-22
"""Probabilities this close to the expected ones are float32 rounding, not bias."""

CONCLUSIVE_BIAS = 0.01
"""With too few draws to catch this, a verdict is inconclusive."""

MARGIN = 1.645
"""A fault this many standard errors past a bound is caught 19 times in 20."""

_PRIOR_DRAWS = 100.0  # the normal mixture is tightest at some tens of times this


def sum_limit(variance: float, alpha: float) -> float:
    """Returns the limit on the magnitude of a sum of sub-Gaussian terms of this total variance."""
    padded = variance + _PRIOR_DRAWS
    return math.sqrt(padded * math.log(padded / _PRIOR_DRAWS / alpha**2))
