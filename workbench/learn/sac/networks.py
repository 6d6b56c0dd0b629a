"""SAC's networks. They draw their first weights from a generator of their own."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from workbench.learn.sac.inputs import require_distribution
from workbench.learn.sac.squashing import SQUASHES, squashed_draw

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


def _first_weights(inputs: int, shape: tuple[int, ...], generator: torch.Generator) -> nn.Parameter:
    """As torch's own linear layers start."""
    bound = 1 / math.sqrt(inputs)
    values = torch.empty(shape, dtype=torch.float32, device="cpu")
    return nn.Parameter(values.uniform_(-bound, bound, generator=generator))


class GaussianNetwork(nn.Module):
    """A ReLU trunk with two heads: states [E, S] to the mean and ln σ, each [E, A]."""

    def __init__(self, sizes: list[int], generator: torch.Generator) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise([*sizes[:-1], 2 * sizes[-1]]):
            layer = nn.Linear(inputs, outputs, device="meta")
            layer.weight = _first_weights(inputs, (outputs, inputs), generator)
            layer.bias = _first_weights(inputs, (outputs,), generator)
            self.layers.extend([layer, nn.ReLU(inplace=True)])
        del self.layers[-1]
        for weight in layer.parameters():  # Start mid-range, far from saturation.
            weight.detach().mul_(0.01)

    def forward(self, states: Tensor) -> Any:
        return self.layers(states).chunk(2, -1)


class Critics(nn.Module):
    """All critics in one batched product per layer: states and squashed actions to Q [C, B]."""

    def __init__(self, count: int, sizes: list[int], generator: torch.Generator) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in pairwise([*sizes, 1]):
            self.weights.append(_first_weights(inputs, (count, inputs, outputs), generator))
            self.biases.append(_first_weights(inputs, (count, 1, outputs), generator))
        self._layers = list(zip(self.weights, self.biases, strict=True))  # quicker to walk

    def forward(self, states: Tensor, squashed: Tensor) -> Tensor:
        *hidden, (last, last_bias) = self._layers
        x = torch.cat([states, squashed], -1).expand(len(last), -1, -1)
        for weight, bias in hidden:
            x = torch.baddbmm(bias, x, weight).relu_()
        return torch.baddbmm(last_bias, x, last).squeeze(-1)


class Actor(nn.Module):
    """The whole policy: raw states [E, S] to the squashed mean, within the bounds, [E, A]."""

    low: Tensor
    high: Tensor

    def __init__(
        self, network: nn.Module, state_size: int, low: Tensor, high: Tensor, squash: str
    ) -> None:
        super().__init__()
        self.standardise, self.network, self._squash = Standardiser(state_size), network, squash
        self.register_buffer("low", low.float())
        self.register_buffer("high", high.float())

    def forward(self, states: Tensor) -> Tensor:
        mean, _ = self._distribution(self.standardise(states))
        return self.physical(SQUASHES[self._squash].apply(mean))

    def draw(self, standardised: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Squashed actions [E, A] in ±1, and their log-densities [E]."""
        return squashed_draw(SQUASHES[self._squash], *self._distribution(standardised), noise)

    def physical(self, squashed: Tensor) -> Tensor:
        middle, half = (self.high + self.low) / 2, (self.high - self.low) / 2
        return (middle + half * squashed).clamp(self.low, self.high)

    def squashed(self, physical: Tensor) -> Tensor:
        middle, half = (self.high + self.low) / 2, (self.high - self.low) / 2
        return ((physical - middle) / half).clamp(-1, 1)

    def _distribution(self, standardised: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.network(standardised)
        if not torch.jit.is_tracing():  # type: ignore[attr-defined]
            require_distribution(outputs, (*standardised.shape[:-1], len(self.low)))
        mean, log_std = outputs
        return mean, log_std
