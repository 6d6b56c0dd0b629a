"""From a network's outputs to distributions over a space of actions.

Within the trainer an agent's actions are one row: an index for each head, or floats for a Box.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
from gymnasium import spaces

from workbench.envs.roles import head_sizes

# Finite, so that the entropy's 0 × log 0 is 0. The sampler is given the mask itself.
_FORBIDDEN = -1e30


class Group(NamedTuple):
    """Neighbouring heads of one size, which are drawn in one call."""

    heads: slice
    outputs: slice
    size: int

    def of(self, outputs: torch.Tensor) -> torch.Tensor:
        """[..., outputs] to [..., heads, size]"""
        return torch.unflatten(outputs[..., self.outputs], -1, (-1, self.size))


class Heads:
    def __init__(self, space: spaces.Space[Any]) -> None:
        self.continuous = isinstance(space, spaces.Box)
        sizes = head_sizes(space)
        self.count = math.prod(space.shape or ())
        self.outputs = self.count if self.continuous else sum(sizes)
        self.groups: list[Group] = []
        head = output = 0
        for size, alike in itertools.groupby(sizes):
            count = len(list(alike))
            self.groups.append(
                Group(slice(head, head + count), slice(output, output + count * size), size)
            )
            head, output = head + count, output + count * size

    def log_tables(self, logits: torch.Tensor, mask: torch.Tensor | None) -> list[torch.Tensor]:
        """Every action's log-probability, for each group."""
        masked = logits if mask is None else logits.masked_fill(~mask, _FORBIDDEN)
        return [_log_softmax(group.of(masked)) for group in self.groups]

    def log_prob(self, tables: list[torch.Tensor], actions: torch.Tensor) -> torch.Tensor:
        """Heads are independent, so they add."""
        parts = [
            table.gather(-1, actions[..., group.heads, None]).sum((-2, -1))
            for group, table in zip(self.groups, tables, strict=True)
        ]
        return sum(parts[1:], parts[0])

    def judge(
        self,
        outputs: torch.Tensor,
        log_std: torch.Tensor | None,
        mask: torch.Tensor | None,
        actions: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's log-probability, and the mean entropy."""
        if log_std is not None:
            normal = torch.distributions.Normal(outputs, log_std.exp(), validate_args=False)
            return normal.log_prob(actions).sum(-1), normal.entropy().sum(-1).mean()
        tables = self.log_tables(outputs, mask)
        parts = [-(table.exp() * table).sum() for table in tables]
        return self.log_prob(tables, actions), sum(parts[1:], parts[0]) / len(outputs)


def _log_softmax(logits: torch.Tensor) -> torch.Tensor:
    """On a CPU, torch is several times faster along a short axis if that is not the last."""
    if logits.is_cuda or logits.shape[-1] > 16:
        return logits.log_softmax(-1)
    return logits.movedim(-1, 0).contiguous().log_softmax(0).movedim(0, -1)
