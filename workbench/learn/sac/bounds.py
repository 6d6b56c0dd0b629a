"""The bounds of SAC's actions: as the caller gives them, and as its actions must keep them."""

from typing import Any

import torch
from torch import Tensor

from workbench.core.errors import InputError

_BOUNDS_SLACK = 1e-3  # of the range: room for a host's rounding


def read_bounds(low: Any, high: Any, size: int) -> tuple[Tensor, Tensor]:
    try:
        lows, highs = (
            torch.as_tensor(bound, dtype=torch.float64).detach().cpu().expand(size).clone()
            for bound in (low, high)
        )
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"low and high must each be one number, or {size:,} of them.") from None
    usable = (lows.float() < highs.float()) & (lows.abs() < 1e30) & (highs.abs() < 1e30)
    if not usable.all():
        first = int((~usable).nonzero()[0])
        if -1e30 < lows[first] < highs[first] < 1e30:
            raise InputError(
                f"The bounds of component {first}, {lows[first]:.15g} and {highs[first]:.15g}, are "
                "equal in float32. Let the action be the offset from their middle."
            )
        raise InputError(
            f"low must be below high, and both finite; for component {first} they are "
            f"{lows[first]:g} and {highs[first]:g}."
        )
    return lows, highs


def require_within(actions: Tensor, low: Tensor, high: Tensor) -> None:
    outside = (actions - actions.clamp(low, high)).abs() > _BOUNDS_SLACK * (high - low)
    if outside.any():
        agent, component = outside.nonzero()[0].tolist()
        raise InputError(
            f"actions[{agent}, {component}] is {actions[agent, component]:g}; expected "
            f"{low[component]:g} to {high[component]:g}. {int(outside.sum()):,} of "
            f"{outside.numel():,} are outside. Pass the actions as explore() gave them."
        )
