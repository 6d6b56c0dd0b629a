"""Telling a mask of allowed actions from a penalty that is meant to be added to the logits."""

from workbench.core.errors import InputTypeError
from workbench.formats.stored import Array

SMALLEST_PENALTY = 10_000
"""A smaller positive number, such as 255 or a count of items in stock, stands for true."""


class AdditiveMaskError(InputTypeError):
    """A mask that holds penalties, where flags are expected."""


def allowed_by(mask: Array, name: str) -> Array:
    """Returns the mask as booleans. An additive one, with 0 for allowed, is refused."""
    if mask.dtype.kind != "b" and mask.size:
        require_flags(mask.min(), mask.max(), name)
    return mask.astype(bool)


def require_flags(lowest: float, highest: float, name: str) -> None:
    """Refuses a mask whose smallest or largest value shows that it is additive."""
    if not (lowest >= 0 and highest < SMALLEST_PENALTY):
        raise AdditiveMaskError(
            f"{name} holds {highest if lowest >= 0 else lowest}; expected bool, or 1 where an "
            "action is allowed and 0 where it is not. If it is meant to be added to the logits, "
            "pass `mask == 0` instead."
        )
