"""Is the returned log-probability that of the action drawn?"""

from collections.abc import Iterable

import numpy as np

from workbench.auditing.statistics.frequencies import worst_index
from workbench.auditing.statistics.sequential import Floats
from workbench.core.findings import Finding, Where

_FIX = "Return the log-density of the action as it is returned, summed over its components."


def check_log_probs(
    returned: Floats,
    accepted: list[Floats],
    mistakes: Iterable[tuple[str, Floats]],
    tolerance: float,
) -> Finding | None:
    """`accepted` holds the right values under each convention, NaN where nothing is demanded.
    `mistakes` pairs a description with the values that it would give.
    """

    def misses(values: Floats) -> Floats:
        with np.errstate(invalid="ignore"):
            distance = np.nan_to_num(np.abs(returned - values), nan=np.inf, posinf=np.inf)
        return np.where(np.isnan(accepted[0]), 0, distance)

    if any(misses(values).max() <= tolerance for values in accepted):
        return None
    at = worst_index(misses(accepted[0]))
    cause = next((name for name, values in mistakes if misses(values).max() <= tolerance), None)
    return log_prob_finding(
        f"Environment {at[0]}, agent {at[1]} got log-probability {returned[at]:.5g}; that of its "
        f"action is {accepted[0][at]:.5g}." + (f" The values fit this: {cause}." if cause else ""),
        at,
    )


def log_prob_finding(message: str, index: tuple[int, ...] | None = None) -> Finding:
    return Finding("sampler.log-prob", "error", message, _FIX, Where(index=index))
