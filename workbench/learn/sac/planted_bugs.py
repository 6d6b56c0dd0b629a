"""The bugs that the setting `pitfall` plants: faults from real support threads, as running code.

No check imports this module, so each must find them by their values.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from workbench.learn.sac.networks import GaussianNetwork
from workbench.learn.sac.replay import Batch
from workbench.learn.sac.update import Update


class BroadcastTargets(Update):
    """Adds a column of rewards to a row of values, which broadcasts to [B, B]."""

    def targets(self, batch: Batch, soft_values: Tensor) -> Tensor:
        rewards = batch.rewards.reshape(-1, 1)
        return rewards + batch.discounts * soft_values

    def critic_loss(self, values: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([(value - targets).square().mean() for value in values]).sum()


class JointAction(Update):
    """Treats all agents of a step as one action, as convolutions over [1, S, E] do."""

    def sample_indices(self) -> Tensor:
        agents, step = self.replay.agents or 1, self.noise.below(self.replay.steps, 1)
        return step * agents + torch.arange(agents, device=step.device)

    def draw(self, states: Tensor) -> tuple[Tensor, Tensor]:
        squashed, log_prob = super().draw(states)
        return squashed, log_prob.sum(0, keepdim=True)


class MeanOnly(GaussianNetwork):
    """Returns the mean without ln σ, as a deterministic policy would."""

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


class PlantedBug(NamedTuple):
    """The parts of a run that one bug replaces. The defaults are the healthy ones."""

    convert_states: Callable[[Tensor], Tensor] = lambda states: states
    """Turns the environment's states into what the agent is given."""
    update: type[Update] = Update
    network: Callable[[list[int], torch.Generator], nn.Module] | None = None


PLANTED_BUGS = {
    "none": PlantedBug(),
    "broadcast": PlantedBug(update=BroadcastTargets),
    "summed-log-prob": PlantedBug(update=JointAction),
    "float64-as-float32": PlantedBug(doubles_read_as_floats),
    "transposed": PlantedBug(transposed),
    "column-major": PlantedBug(column_major),
    "no-log-std": PlantedBug(network=MeanOnly),
    "nan-through-clip": PlantedBug(clipped_logarithm),
}
