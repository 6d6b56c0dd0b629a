"""A rollout that was saved as [copies, steps], with no array that says so."""

import numpy as np

from workbench.checks.rollout.arrays import Floats

_CLEARLY_SMOOTHER = 0.7


class Transposition:
    def applied(self, found: dict[str, Floats]) -> dict[str, Floats]:
        return {role: a.swapaxes(0, 1) if a.ndim > 1 else a for role, a in found.items()}

    def __str__(self) -> str:
        return (
            "The arrays were read as [copies, steps]. If their first axis is time, the sum runs "
            "along the wrong one."
        )


def states_copies_first(found: dict[str, Floats]) -> bool:
    """The values have one more column, for the bootstrap."""
    shape = found["rewards"].shape
    extra = len(shape) > 1 and (shape[0], shape[1] + 1, *shape[2:])
    return "values" in found and found["values"].shape == extra


def seems_copies_first(found: dict[str, Floats]) -> bool:
    """A right sum along the second axis is also the slip `wrong-axis`, so the inputs decide:
    values change little from one step to the next. Failing that, time is the longer axis.
    """
    shape = found["rewards"].shape
    if len(shape) < 2 or shape[1] < 2:
        return False
    for role, array in found.items():
        if role.startswith("last_") or (role == "next_values" and array.shape != shape):
            if array.size > 1 and shape[0] != shape[1]:  # It says how many copies there are.
                return False
        elif array.size > 1 and array.shape[:2] != shape[:2]:
            return False
    for inputs in (found[role] for role in ("values", "rewards") if role in found):
        if shape[0] > 1 and inputs.ndim > 1:
            first, second = (np.abs(np.diff(inputs, axis=axis)).mean() for axis in (0, 1))
            if min(first, second) < _CLEARLY_SMOOTHER * max(first, second):
                return bool(second < first)
    return bool(shape[1] > shape[0])
