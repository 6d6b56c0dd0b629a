"""The bound of `sequential.py`'s kind on how often an outcome is drawn."""

import numpy as np
from numpy.typing import ArrayLike

from workbench.auditing.statistics.sequential import ROUNDING, Floats


def count_limit(draws: ArrayLike, alpha: float) -> Floats:
    """Returns the limit that `count_surprise` of a correct sampler stays below."""
    return np.asarray(np.log(2 * np.sqrt(np.maximum(draws, 1.0)) / alpha))


def count_surprise(
    counts: ArrayLike, draws: ArrayLike, expected_probs: ArrayLike, tolerance: float = ROUNDING
) -> Floats:
    """Returns the log likelihood ratio of the seen frequency against the expected one.

    It uses no normal approximation, so it also holds for small counts.
    """
    draws = np.asarray(draws, dtype=np.float64)
    seen = np.asarray(counts, dtype=np.float64) / np.maximum(draws, 1)
    wanted = np.asarray(expected_probs, dtype=np.float64)
    nearest = np.clip(seen, wanted - tolerance, wanted + tolerance)
    divergence = _x_log_ratio(seen, nearest) + _x_log_ratio(1 - seen, 1 - nearest)
    return np.asarray(np.maximum(draws * divergence, 0))


def frequency_band(expected_probs: ArrayLike, draws: int, alpha: float) -> tuple[Floats, Floats]:
    """The lowest and the highest frequency that chance allows."""
    wanted = np.asarray(expected_probs, dtype=np.float64)
    limit = count_limit(draws, alpha)
    inside = np.stack([wanted, wanted])
    outside = np.stack([np.zeros_like(wanted), np.ones_like(wanted)])
    # Bisection to 40 bits, which is many times as fast here as SciPy's `find_root`. For few
    # probabilities NumPy's calls are the cost, so each pass then finds five bits.
    bits = 5 if wanted.size <= 64 else 1
    cuts = np.arange(1, 2**bits).reshape(-1, *[1] * inside.ndim)
    for _ in range(40 // bits):
        step = (outside - inside) / 2**bits
        allowed = (count_surprise((inside + cuts * step) * draws, draws, wanted) < limit).sum(0)
        outside = np.where(allowed == len(cuts), outside, inside + (allowed + 1) * step)
        inside = inside + allowed * step
    return np.where(wanted == 1, 1, outside[0]), np.where(wanted == 0, 0, outside[1])


def _x_log_ratio(x: Floats, y: Floats) -> Floats:
    """Returns x log(x / y). `rel_entr` rounds otherwise, which would change seeded reports."""
    import scipy.special  # only now: it is slow to load, and the page may never need it

    with np.errstate(divide="ignore"):
        return np.asarray(scipy.special.xlogy(x, x / np.where(x > 0, y, 1)))
