"""SAC's networks. They draw their first weights from a generator of their own."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from workbench.learn.sac.inputs import require_distribution
from workbench.learn.sac.squashing import SQUASHES, squashed_draw, unsquashed_draw

_CONSTANT = 1e-8


class Standardiser(nn.Module):
    """(x − mean) / deviation over all rows seen so far. Before any, it changes nothing."""

    moments: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        # Each column's count, mean, and sum of squared deviations
        self.register_buffer("moments", torch.zeros(3, width, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float32))
        self.register_buffer("scale", torch.ones(width, dtype=torch.float32))

    def see(self, rows: Tensor) -> None:
        count, mean, squares = self.moments
        variance, their_mean = torch.var_mean(rows.double(), 0, correction=0)
        gap, share = their_mean - mean, len(rows) / (count + len(rows))
        squares += variance * len(rows) + gap.square() * count * share
        mean += gap * share
        count += len(rows)
        deviation = (squares / count).sqrt()
        self.mean.copy_(mean)
        # A feature that rests while unactuated would explode once it moves, if divided by ~0.
        self.scale.copy_(torch.where(deviation > _CONSTANT, deviation, 1.0))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) / self.scale


class _Perceptrons(nn.Module):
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


class GaussianNetwork(_Perceptrons):
    """States [E, S] to the mean and ln σ, each [E, A]."""

    def __init__(self, sizes: list[int], generator: torch.Generator) -> None:
        super().__init__((), [*sizes[:-1], 2 * sizes[-1]], generator)
        for weight in (self.weights[-1], self.biases[-1]):  # Start mid-range, far from saturation.
            weight.detach().mul_(0.01)

    def forward(self, states: Tensor) -> Any:
        return self._run(torch.addmm, states).chunk(2, -1)


class Critics(_Perceptrons):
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
        """The same draw as an action, without the cost of its density."""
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
