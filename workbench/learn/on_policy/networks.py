"""One role's policy and critic."""

import math
from typing import Any

import torch
from torch import nn

from workbench.learn.ranks import Ranks

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
_LARGEST_DEVIATIONS = 10


class Normaliser(nn.Module):
    """Standardises each column by all that `learn` has seen of it."""

    count: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("variance", torch.ones(columns))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        scores = (rows - self.mean) * (self.variance + 1e-8).rsqrt()
        # Adding 0 × rows lets no infinity hide in the clamp.
        return scores.clamp(-_LARGEST_DEVIATIONS, _LARGEST_DEVIATIONS) + 0 * rows

    def learn(self, rows: torch.Tensor, ranks: Ranks) -> None:
        """Each call weighs the same."""
        mean, variance = moments(rows, ranks)
        self.count += 1
        shift, weight = mean - self.mean, 1 / self.count
        self.mean += weight * shift
        self.variance.copy_((1 - weight) * (self.variance + weight * shift**2) + weight * variance)


def moments(rows: torch.Tensor, ranks: Ranks) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and the variance along the first axis, over all ranks."""
    mean = rows.mean(0)
    ranks.average([mean], len(rows))
    variance = (rows - mean).square().mean(0)
    ranks.average([variance], len(rows))
    return mean, variance


class Networks(nn.Module):
    """Each has two hidden layers. `design` holds the arguments, to build them again."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        hidden: int,
        activation: str,
        shared_layers: bool,
        normalise: bool,
        continuous: bool,
    ) -> None:
        super().__init__()
        self.design: dict[str, Any] = {
            "inputs": inputs,
            "outputs": outputs,
            "hidden": hidden,
            "activation": activation,
            "shared_layers": shared_layers,
            "normalise": normalise,
            "continuous": continuous,
        }

        def body() -> nn.Sequential:
            kind = _ACTIVATIONS[activation]
            return nn.Sequential(_linear(inputs, hidden), kind(), _linear(hidden, hidden), kind())

        self.normaliser = Normaliser(inputs) if normalise else None
        self.body, self.head = body(), _linear(hidden, outputs)
        self.value_body, self.value_head = None if shared_layers else body(), _linear(hidden, 1)
        self.log_std = nn.Parameter(torch.full([outputs], -0.5)) if continuous else None

    def initialise(self, generator: torch.Generator) -> None:
        gains = {self.head: 0.01, self.value_head: 1.0}  # small logits: start nearly uniform
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight, gains.get(layer, math.sqrt(2)), generator)
                nn.init.zeros_(layer.bias)

    def policy(self) -> nn.Sequential:
        """Shares these weights: observations to the heads' logits, side by side, or to means."""
        return nn.Sequential(*filter(None, [self.normaliser]), *self.body, self.head)

    def value(self, obs: torch.Tensor) -> torch.Tensor:
        obs = self.normaliser(obs) if self.normaliser else obs
        values: torch.Tensor = self.value_head((self.value_body or self.body)(obs))
        return values.squeeze(-1)

    def forward(self, obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        obs = self.normaliser(obs) if self.normaliser else obs
        features = self.body(obs)
        value_features = self.value_body(obs) if self.value_body else features
        return self.head(features), self.value_head(value_features).squeeze(-1)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    """The weights are not yet set, so that no global generator is touched."""
    layer: nn.Linear = nn.utils.skip_init(nn.Linear, inputs, outputs)
    return layer
