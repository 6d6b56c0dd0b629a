"""The network that gives a value for each action."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from workbench.formats.datasets.dataset import Dataset

_MOST_CATEGORIES = 4096
_SAMPLED_VALUES = 20_000_000


class ValueNetwork(nn.Module):
    """Observations [rows, ...] to [rows, outputs]. Its `shape` rebuilds it from a checkpoint.

    With `categories`, an observation is one index. Without `second_relu` it is the RL Unplugged
    notebook's network.
    """

    centre: torch.Tensor
    spread: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self, inputs: int, hidden: int, outputs: int, categories: int, second_relu: bool
    ) -> None:
        super().__init__()
        self.shape = (inputs, hidden, outputs, categories, second_relu)
        self._categories, self._second_relu = categories, second_relu
        sizes = [(categories or inputs, hidden), (hidden, hidden), (hidden, outputs)]
        # The weights are not yet set, so that no global generator is touched.
        self.first, self.second, self.last = (nn.utils.skip_init(nn.Linear, *s) for s in sizes)
        self.register_buffer("centre", torch.zeros(categories or inputs))
        self.register_buffer("spread", torch.ones(categories or inputs))
        self.register_buffer("scale", torch.ones(outputs))

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        x = observations.reshape(len(observations), -1)
        if self._categories:
            x = x == torch.arange(self._categories, device=x.device)
        x = self.second(self.first((x.float() - self.centre) / self.spread).relu())
        values: torch.Tensor = self.last(x.relu() if self._second_relu else x) * self.scale
        return values


class Tempered(nn.Module):
    """The logits of the policy that a Q network stands for."""

    def __init__(self, q: ValueNetwork, temperature: float) -> None:
        super().__init__()
        self.q, self.temperature = q, temperature

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        values: torch.Tensor = self.q(observations)
        return values / self.temperature


class NetworkMaker:
    """Networks for one dataset. With `normalise`, their inputs and outputs start at its scales."""

    def __init__(
        self, dataset: Dataset, hidden: int, normalise: bool, second_relu: bool, seed: int
    ) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._inputs, self._hidden = math.prod(dataset.states.shape[1:]), hidden
        self._actions, self._second_relu = dataset.action_count or 0, second_relu
        self.categories = _categories(dataset)
        self._moments: Any = None
        self.sizes = np.ones(1 + len(dataset.metrics))
        """Of the reward, and of each metric."""
        if normalise:
            sizes = np.sqrt((dataset.quantities**2).mean(0))
            self.sizes = np.where(sizes > 0, sizes, 1)
        if normalise and not self.categories:
            stride = math.ceil(len(dataset) * self._inputs / _SAMPLED_VALUES)
            sample = dataset.states[dataset.at[::stride]].reshape(-1, self._inputs).astype(float)
            # A feature that is rarely on must not be blown up when it is.
            spread = np.maximum(sample.std(0), np.ptp(sample, axis=0) / 4)
            self._moments = torch.tensor(np.stack([sample.mean(0), np.where(spread, spread, 1)]))

    def make(self, sizes: Any) -> ValueNetwork:
        """With a block of outputs for each size: output j × actions + a belongs to size j."""
        outputs = len(sizes) * self._actions
        network = ValueNetwork(
            self._inputs, self._hidden, outputs, self.categories, self._second_relu
        )
        for layer in (network.first, network.second, network.last):
            sigma = layer.in_features**-0.5
            nn.init.trunc_normal_(layer.weight, 0, sigma, -2 * sigma, 2 * sigma, self._generator)
            nn.init.zeros_(layer.bias)
        network.scale.copy_(torch.tensor(np.repeat(sizes, self._actions)))
        if self._moments is not None:
            network.centre.copy_(self._moments[0])
            network.spread.copy_(self._moments[1])
        return network


def _categories(dataset: Dataset) -> int:
    states = dataset.states
    if states[0].size != 1 or states.dtype.kind not in "iu" or states.min() < 0:
        return 0
    return int(states.max()) + 1 if states.max() < _MOST_CATEGORIES else 0


@torch.no_grad()
def follow(target: nn.Module, online: nn.Module, tau: float) -> None:
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)
