"""Judges a squashed Gaussian's log-probabilities where the mean lies so far out that it saturates.

The noise cannot be recovered from such an action, and an epsilon in the squashing term hides that
term's true size. But the Gaussian's own part has a known distribution, which sets a floor.
"""

import math

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.log_probs.gaussian import LOG_ROOT_TAU, STABLE_TERMS
from workbench.auditing.log_probs.judging import log_prob_finding
from workbench.auditing.statistics.sequential import Floats
from workbench.core.findings import Finding

LOG_STD = -2.0
_MEANS = (12, 20, 28)  # tanh rounds to 1 from 9 in float32, and from 19 in float64.
_SURPRISE = 40  # A sound sampler falls below the floor with a chance of exp(−this).
_ROUNDING = 0.5  # for each component, since a 16-bit draw is coarse out there
_AT_A_BOUND = 0.999
_LEAST_TERM = 3.0  # what the squashing term adds at a bound, even with an epsilon of 0.05
_SAME_POINT = 0.5


def saturating_means(shape: tuple[int, ...]) -> Floats:
    """Returns means of both signs, which have one size in all of an agent's components."""
    signs = np.random.default_rng(5).choice([-1.0, 1.0], shape)
    return np.asarray(signs * np.resize(_MEANS, (*shape[:2], 1)))


def check_saturated(
    returned: Floats, y: Floats, mean: Floats, kind: str, half: float
) -> Finding | None:
    """Judges the log-probabilities of the squashed actions y, which are scaled by `half`."""
    sizes, count = np.abs(mean[..., 0]), y.shape[-1]
    fix = (
        "Keep the draw u from before the squash. Take the Gaussian's density there, and subtract "
        f"{STABLE_TERMS[kind]}."
    )

    def report(among: NDArray[np.bool_], what: str, cause: str | None) -> Finding:
        env, agent = at = tuple(int(i) for i in np.argwhere(among)[0])
        message = (
            f"With a mean of ±{sizes[at]:g}, where {kind} saturates, environment {env}, agent "
            f"{agent} got log-probability {returned[at]:.5g}. {what}"
        )
        return log_prob_finding(message.strip(), at, cause, fix)

    # Actions that are not finite, or beyond the bounds, have a check of their own.
    if not (np.abs(y) <= 1 + 1e-2).all():
        return None
    if (infinite := ~np.isfinite(returned)).any():
        if kind != "tanh" or np.abs(y[infinite]).min() < _AT_A_BOUND:
            return report(infinite, "", None)
        what = "There tanh rounds to ±1, so log(1 − y²) and atanh(y) of the action are not finite."
        return report(infinite, what, "saturated")
    term = _LEAST_TERM * (np.abs(y) > _AT_A_BOUND)
    peak = (term - LOG_STD - LOG_ROOT_TAU - math.log(max(half, 1))).sum(-1)
    squares = 2 * (peak - returned) / count  # at most the mean square of an agent's noise
    wrong = [size for size in _MEANS if _is_too_large(squares[sizes == size], count)]
    if not wrong:
        return None
    among = sizes == wrong[0]
    what = f"That of its action is at least about {peak[among][0] - count / 2:.3g}."
    # An inverse that is clamped gives the same point, however far out the mean lies.
    points = (sizes - np.sqrt(squares.clip(0)) * math.exp(LOG_STD))[sizes >= wrong[-2:][0]]
    if len(wrong) < 2 or np.ptp(points) > _SAME_POINT or points.min() < 1:
        return report(among, what, None)
    what += (
        f" The values fit this: it recovers the draw by inverting {kind}, and the saturated action "
        f"gives about ±{np.median(points):.2g} at most."
    )
    return report(among, what, "saturated-inverse")


def _is_too_large(squares: Floats, count: int) -> bool:
    """Compares a sum of squared normals with Laurent and Massart's bound on its tail."""
    normals = squares.size * count
    bound = (1 + _ROUNDING) * normals + 2 * math.sqrt(normals * _SURPRISE) + 2 * _SURPRISE
    return bool(squares.sum() * count > bound)
