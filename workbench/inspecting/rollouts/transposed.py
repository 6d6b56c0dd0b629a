"""A rollout that was saved as [copies, steps], as language models' [batch, tokens] are."""

import math
from typing import NamedTuple

import numpy as np

from workbench.inspecting.rollouts.arrays import Floats
from workbench.inspecting.rollouts.flattened import miss_at_stride

_CLEARLY_SMOOTHER = 0.7
_ROWS = ("last_values", "last_dones", "next_values", "dones")


class Transposition(NamedTuple):
    stated: bool
    """The arrays' shapes leave no doubt of it."""

    def applied(self, found: dict[str, Floats]) -> dict[str, Floats]:
        return {
            role: a.swapaxes(0, 1) if a.ndim > 1 and not _is_row(role, found) else a
            for role, a in found.items()
        }

    def __str__(self) -> str:
        doubt = " If their first axis is time, the sum runs along the wrong one."
        return "The arrays were read as [copies, steps]." + doubt * (not self.stated)


def _is_row(role: str, found: dict[str, Floats]) -> bool:
    """Whether it has one entry for each copy, and none for each step."""
    return role in _ROWS and found[role].size < _steps(found).size


def _steps(found: dict[str, Floats]) -> Floats:
    return min((found[r] for r in ("rewards", "advantages", "returns") if r in found), key=np.size)


def states_copies_first(found: dict[str, Floats]) -> bool:
    """Whether an array has one more column, for the bootstrap, or one entry for each row."""
    shape = _steps(found).shape
    if len(shape) < 2 or shape[1] < 2:
        return False
    extra = (shape[0], shape[1] + 1, *shape[2:])
    sizes = {found[role].size for role in found if _is_row(role, found)}
    copies = math.prod(shape) // shape[1]
    by_rows = shape[0] != shape[1] and copies in sizes and (copies > 1 or "last_values" in found)
    return by_rows or any(array.shape == extra for array in found.values())


def sums_along_second_axis(found: dict[str, Floats]) -> bool:
    """Whether each result follows from its neighbour there, and not from that on the first axis."""
    shape = found["rewards"].shape
    if found["rewards"].size < 100 or min(shape[:2]) < 4:
        return False
    if any(
        found[role].shape != shape for role in found.keys() & {"values", "advantages", "returns"}
    ):
        return False
    first, second = (miss_at_stride(found, math.prod(shape[axis:])) for axis in (1, 2))
    return first > 1e-9 + 100 * second


def may_be_copies_first(found: dict[str, Floats]) -> bool:
    """A right sum along the second axis is also the slip `wrong-axis`, and is called that only
    if the inputs show that the first axis is time.
    """
    shape = found["rewards"].shape
    if len(shape) < 2 or shape[1] < 2:
        return False
    for role, array in found.items():
        if _is_row(role, found):
            if array.size > 1 and shape[0] != shape[1]:  # It says how many copies there are.
                return False
        elif array.size > 1 and array.shape[:2] != shape[:2]:
            return False
    inputs = found.get("values", found["rewards"])
    if "mask" in found or shape[0] < 4 or (inputs == 0).mean() > 0.5:
        return True
    # Along time, neighbours are closer than steps far apart. The order of the copies is chance.
    near = [np.abs(np.diff(inputs, axis=axis)).mean() for axis in (0, 1)]
    far = [np.abs(inputs - np.roll(inputs, shape[a] // 2, a)).mean() for a in (0, 1)]
    in_order = [a < _CLEARLY_SMOOTHER * b for a, b in zip(near, far, strict=True)]
    return not (in_order[0] and not in_order[1] and near[0] < near[1])
