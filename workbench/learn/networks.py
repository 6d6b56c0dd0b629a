"""The policy's and the critic's networks."""

import math

import torch
from torch import nn


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """Two tanh layers. The weights are not yet set, so that no global generator is touched."""
    sizes = [(inputs, hidden), (hidden, hidden), (hidden, outputs)]
    first, second, last = (nn.utils.skip_init(nn.Linear, *size) for size in sizes)
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), last)


def initialise(network: nn.Sequential, last_gain: float, generator: torch.Generator) -> None:
    for layer in network:
        if isinstance(layer, nn.Linear):
            gain = last_gain if layer is network[-1] else math.sqrt(2)
            nn.init.orthogonal_(layer.weight, gain, generator)
            nn.init.zeros_(layer.bias)
