"""SAC's networks, their squashed Gaussian, and the policy's export as TorchScript."""

import copy
import io
import math
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.core.errors import InputError
from workbench.learn.sac.inputs import require_distribution

_LEAST_DEVIATION = 1e-8
LOG_STD_RANGE = (-20.0, 2.0)
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Squash(NamedTuple):
    """A function from a Gaussian draw u to an action y in (−1, 1)."""

    apply: Callable[[Tensor], Tensor]
    log_slope: Callable[[Tensor], Tensor]
    """ln dy/du, in a form that stays finite where y rounds to ±1."""


SQUASHES = {
    "tanh": Squash(torch.tanh, lambda u: 2 * (math.log(2) - u - functional.softplus(-2 * u))),
    "softsign": Squash(functional.softsign, lambda u: -2 * u.abs().log1p()),
}


def unsquashed_draw(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the Gaussian draw u, and the clamped ln σ that it was drawn with."""
    log_std = log_std.clamp(*LOG_STD_RANGE)
    return torch.addcmul(mean, log_std.exp(), noise), log_std


def squashed_draw(
    squash: Squash, mean: Tensor, log_std: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns y [..., A] and ln p(y) [...], summed over one agent's components only."""
    u, log_std = unsquashed_draw(mean, log_std, noise)
    log_normal = -0.5 * noise * noise - _HALF_LOG_TAU - log_std
    return squash.apply(u), (log_normal - squash.log_slope(u)).sum(-1)


class Standardiser(nn.Module):
    """Standardises by the moments of all rows given to `update`. Before any, it changes nothing."""

    moments: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        # Each column's count, mean, and sum of squared deviations
        self.register_buffer("moments", torch.zeros(3, width, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float32))
        self.register_buffer("scale", torch.ones(width, dtype=torch.float32))

    def update(self, rows: Tensor) -> None:
        count, mean, squares = self.moments
        variance, their_mean = torch.var_mean(rows.double(), 0, correction=0)
        gap, share = their_mean - mean, len(rows) / (count + len(rows))
        squares += variance * len(rows) + gap.square() * count * share
        mean += gap * share
        count += len(rows)
        deviation = (squares / count).sqrt()
        self.mean.copy_(mean)
        # A feature that rests while unactuated would explode once it moves, if divided by ~0.
        self.scale.copy_(torch.where(deviation > _LEAST_DEVIATION, deviation, 1.0))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) / self.scale


class _MLP(nn.Module):
    """ReLU layers, with weights [*stack, inputs, outputs] that start as torch's own do."""

    def __init__(self, stack: tuple[int, ...], sizes: list[int], generator: torch.Generator):
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in pairwise(sizes):
            for held, rows in ((self.weights, inputs), (self.biases, 1)):
                values = torch.empty(*stack, rows, outputs, dtype=torch.float32, device="cpu")
                held.append(values.uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator))

    def _run(self, affine: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
        # At these sizes, calling modules or indexing the lists would cost as much as the products.
        weights: Any = self.weights._parameters.values()
        biases: Any = self.biases._parameters.values()
        *hidden, (last, last_bias) = zip(weights, biases, strict=True)
        for weight, bias in hidden:
            x = affine(bias, x, weight).relu_()
        return affine(last_bias, x, last)


class GaussianNetwork(_MLP):
    """States [E, S] to the mean and ln σ, each [E, A]."""

    def __init__(self, sizes: list[int], generator: torch.Generator) -> None:
        super().__init__((), [*sizes[:-1], 2 * sizes[-1]], generator)
        for weight in (self.weights[-1], self.biases[-1]):  # Start mid-range, far from saturation.
            weight.detach().mul_(0.01)

    def forward(self, states: Tensor) -> Any:
        return self._run(torch.addmm, states).chunk(2, -1)


class Critics(_MLP):
    """All critics in one batched product per layer: states and squashed actions to Q [C, B]."""

    def __init__(self, count: int, sizes: list[int], generator: torch.Generator) -> None:
        super().__init__((count,), [*sizes, 1], generator)
        self._count = count

    def forward(self, states: Tensor, squashed: Tensor) -> Tensor:
        x = torch.cat([states, squashed], -1).expand(self._count, -1, -1)
        return self._run(torch.baddbmm, x).squeeze(-1)


class Actor(nn.Module):
    """The whole policy: raw states [E, S] to the squashed mean, within the bounds, [E, A]."""

    low: Tensor
    high: Tensor
    _middle: Tensor
    _half: Tensor

    def __init__(
        self, network: nn.Module, state_size: int, low: Tensor, high: Tensor, squash: str
    ) -> None:
        super().__init__()
        self.standardise, self.network, self._squash = Standardiser(state_size), network, squash
        self.register_buffer("low", low.float())
        self.register_buffer("high", high.float())
        self.register_buffer("_middle", ((high + low) / 2).float(), persistent=False)
        self.register_buffer("_half", ((high - low) / 2).float(), persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        mean, _ = self._distribution(self.standardise(states))
        return self.physical(SQUASHES[self._squash].apply(mean))

    def draw(self, standardised: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Squashed actions [E, A] in ±1, and their log-densities [E]."""
        return squashed_draw(SQUASHES[self._squash], *self._distribution(standardised), noise)

    def explore(self, states: Tensor, noise: Tensor) -> Tensor:
        """Draws an action within the bounds, and skips the cost of its log-density."""
        u, _ = unsquashed_draw(*self._distribution(self.standardise(states)), noise)
        return self.physical(SQUASHES[self._squash].apply(u))

    def physical(self, squashed: Tensor) -> Tensor:
        return torch.addcmul(self._middle, self._half, squashed).clamp(self.low, self.high)

    def squashed(self, physical: Tensor) -> Tensor:
        return ((physical - self._middle) / self._half).clamp(-1, 1)

    def _distribution(self, standardised: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.network(standardised)
        if not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            require_distribution(outputs, (*standardised.shape[:-1], len(self.low)))
        mean, log_std = outputs
        return mean, log_std


class Networks(nn.Module):
    """All that SAC learns: the actor, the critics with their targets, and the temperature."""

    def __init__(self, actor: Actor, critics: Critics, alpha: float) -> None:
        super().__init__()
        self.actor, self.critics = actor, critics
        self.targets = copy.deepcopy(critics).requires_grad_(False)
        self.standardise_rewards = Standardiser(1)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(alpha or 1), dtype=torch.float32))


class _Exported(nn.Module):
    """The exported policy. It takes doubles too, and refuses one column, which would broadcast."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor, self._width = actor, len(actor.standardise.mean)

    def forward(self, states: Tensor) -> Tensor:
        actions: Tensor = self.actor(states.float().reshape(states.size(0), self._width))
        return actions


def torchscript(actor: Actor) -> bytes:
    """Traces the policy for a C++ or Fortran host, and checks it at another number of agents."""
    policy = copy.deepcopy(actor).cpu().eval().requires_grad_(False)
    mean, scale = policy.standardise.mean, policy.standardise.scale
    spread = torch.randn(12, len(mean), generator=torch.Generator().manual_seed(0))
    example, other = (mean + scale * spread.float()).split([5, 7])
    expected, content = policy(other), io.BytesIO()
    with warnings.catch_warnings():
        # torch prefers torch.export, but TorchScript is what these hosts load.
        warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is deprecated")
        traced = torch.jit.trace(_Exported(policy).eval(), example, check_trace=False)
        try:
            actions = traced(other)
            agrees = actions.shape == expected.shape and torch.allclose(
                actions, expected, atol=1e-6
            )
        except RuntimeError:
            agrees = False
        if not agrees:
            raise InputError(
                "The traced policy gives other actions than the policy. Its forward must not "
                "branch on values or on the number of agents."
            )
        torch.jit.save(traced, content)
    return content.getvalue()
