"""From a Gaussian draw to an action in (−1, 1), with its log-density."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

LOG_STD_RANGE = (-20.0, 2.0)
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Squash(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    log_slope: Callable[[Tensor], Tensor]
    """ln dy/du, in a form that stays finite where y rounds to ±1."""


SQUASHES = {
    "tanh": Squash(torch.tanh, lambda u: 2 * (math.log(2) - u - functional.softplus(-2 * u))),
    "softsign": Squash(functional.softsign, lambda u: -2 * u.abs().log1p()),
}


def unsquashed_draw(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """u, and the ln σ that it was drawn with."""
    log_std = log_std.clamp(*LOG_STD_RANGE)
    return torch.addcmul(mean, log_std.exp(), noise), log_std


def squashed_draw(
    squash: Squash, mean: Tensor, log_std: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """y [..., A] and ln p(y) [...]: summed over one agent's components, never over agents."""
    u, log_std = unsquashed_draw(mean, log_std, noise)
    log_normal = -0.5 * noise * noise - _HALF_LOG_TAU - log_std
    return squash.apply(u), (log_normal - squash.log_slope(u)).sum(-1)
