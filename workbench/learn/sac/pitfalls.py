"""Faults from real support threads, as code that really runs. Nothing that checks imports this."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from workbench.learn.sac.networks import GaussianNetwork
from workbench.learn.sac.replay import Batch
from workbench.learn.sac.update import Update


class BroadcastTargets(Update):
    def targets(self, batch: Batch, soft_values: Tensor) -> Tensor:
        rewards = batch.rewards.reshape(-1, 1)
        return rewards + batch.discounts * soft_values

    def critic_loss(self, values: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([(value - targets).square().mean() for value in values]).sum()


class JointAction(Update):
    """As convolutions over [1, S, E] do: a sample is a whole step, and all agents one action."""

    def places(self) -> Tensor:
        agents, step = self.replay.agents or 1, self.noise.below(self.replay.steps, 1)
        return step * agents + torch.arange(agents, device=step.device)

    def draw(self, states: Tensor) -> tuple[Tensor, Tensor]:
        squashed, log_prob = super().draw(states)
        return squashed, log_prob.sum(0, keepdim=True)


class MeanOnly(GaussianNetwork):
    def forward(self, states: Tensor) -> Tensor:
        mean: Tensor = super().forward(states)[0]
        return mean


def doubles_read_as_floats(states: Tensor) -> Tensor:
    memory = states.double().flatten().view(torch.float32)
    return memory[: states.numel()].reshape(states.shape)


def transposed(states: Tensor) -> Tensor:
    return states.T


def column_major(states: Tensor) -> Tensor:
    return states.T.reshape(states.shape)


def clipped_logarithm(states: Tensor) -> Tensor:
    compressed = (states - states.mean(0) + 1).log()
    return compressed.clamp(-5, 5)


class Pitfall(NamedTuple):
    hand_over: Callable[[Tensor], Tensor] = lambda states: states
    """What the agent gets, for the simulation's states."""
    update: type[Update] = Update
    network: Callable[[list[int], torch.Generator], nn.Module] | None = None


PITFALLS = {
    "none": Pitfall(),
    "broadcast": Pitfall(update=BroadcastTargets),
    "summed-log-prob": Pitfall(update=JointAction),
    "float64-as-float32": Pitfall(doubles_read_as_floats),
    "transposed": Pitfall(transposed),
    "column-major": Pitfall(column_major),
    "no-log-std": Pitfall(network=MeanOnly),
    "nan-through-clip": Pitfall(clipped_logarithm),
}
