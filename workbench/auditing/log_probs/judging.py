"""Compares log-probabilities with the right ones, and then with those of usual mistakes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.statistics.frequencies import worst_index
from workbench.auditing.statistics.sequential import Floats
from workbench.core.findings import Finding, Where
from workbench.samplers.checks import LOG_PROB

_FIX = "Return the log-density of the action as it is returned, summed over its components."
_LEAST_VALUES = 4  # Fewer could fit a mistake by chance.
_RELATIVE = 1e-4


class Mistake(NamedTuple):
    """A way to get log-probabilities wrong."""

    cause: str
    """For `evidence.cause`."""
    words: str
    """They complete "The values fit this: "."""
    values: Floats
    """What it would give, with NaN where that cannot be foreseen."""
    fix: str = _FIX


def check_log_probs(
    returned: Floats, accepted: list[Floats], mistakes: Iterable[Mistake], tolerance: float
) -> Finding | None:
    """Judges returned log-probabilities, and names the mistake if the values fit just one.

    `accepted` holds the right values under each convention, with NaN where nothing is demanded.
    `mistakes` is read only if the values are wrong. Of two that give the same values, the earlier
    is named, so those with a fitted number belong last.
    """
    judged = ~np.isnan(accepted[0])
    with np.errstate(all="ignore"):
        misses = [np.where(judged, _distance(returned, values), 0) for values in accepted]
        if any(each.max() <= tolerance for each in misses):
            return None
        mistake = _best_fit(np.where(judged, returned, 0), judged, accepted, mistakes, tolerance)
    at = worst_index(misses[0])
    message = (
        f"Environment {at[0]}, agent {at[1]} got log-probability {returned[at]:.5g}; that of its "
        f"action is {accepted[0][at]:.5g}."
    )
    if not mistake:
        return log_prob_finding(message, at)
    message += f" The values fit this: {mistake.words}."
    return log_prob_finding(message, at, mistake.cause, mistake.fix)


def log_prob_finding(
    message: str, index: tuple[int, ...] | None = None, cause: str | None = None, fix: str = _FIX
) -> Finding:
    return LOG_PROB.error(message, fix, Where(index=index), {"cause": cause})


def general_mistakes(right: Floats) -> Iterator[Mistake]:
    """Yields the mistakes that any kind of sampler can make."""
    yield Mistake("no-logarithm", "the probability itself, not its logarithm", np.exp(right))
    yield Mistake("negated", "the sign is reversed", -right)
    for base in (2, 10):
        yield Mistake("base", f"the logarithm is to base {base}", right / np.log(base))


def offset(returned: Floats, right: Floats) -> float:
    """Returns the constant that is best added to the right values."""
    return float(np.nanmedian(np.nan_to_num(returned, nan=0) - right))


def constant_mistake(returned: Floats, right: Floats) -> Mistake:
    constant = offset(returned, right)
    words = f"they are off by a constant, {constant:+.4g}"
    return Mistake("constant", words, right + constant, "Look for a normalising constant.")


def _best_fit(
    returned: Floats,
    judged: NDArray[np.bool_],
    accepted: list[Floats],
    mistakes: Iterable[Mistake],
    tolerance: float,
) -> Mistake | None:
    """A wrong cause is worse than none. So it must stand out from the truth, and from any other."""
    fits = []
    for mistake in mistakes:
        at = judged & np.isfinite(mistake.values)
        values = mistake.values[at]
        if (
            len(values) >= _LEAST_VALUES
            and (_distance(returned[at], values) <= tolerance + _RELATIVE * np.abs(values)).all()
            and all(_distance(values, right[at]).max() > 2 * tolerance for right in accepted)
        ):
            fits.append(mistake)
    rivals = (other for other in fits if other.cause != fits[0].cause)
    gaps = (np.abs(other.values - fits[0].values)[judged] for other in rivals)
    return fits[0] if fits and not any((gap > tolerance / 2).any() for gap in gaps) else None


def _distance(these: Floats, those: Floats) -> Floats:
    return np.nan_to_num(np.abs(these - those), nan=np.inf, posinf=np.inf)
