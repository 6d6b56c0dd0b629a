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


def squashed_draw(
    squash: Squash, mean: Tensor, log_std: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """y [..., A] and ln p(y) [...]: summed over one agent's components, never over agents."""
    log_std = log_std.clamp(*LOG_STD_RANGE)
    u = torch.addcmul(mean, log_std.exp(), noise)
    log_normal = -0.5 * noise.square() - log_std - _HALF_LOG_TAU
    return squash.apply(u), (log_normal - squash.log_slope(u)).sum(-1)
