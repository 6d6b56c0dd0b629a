"""Tells which of a ratio's samples are in the loss: padding is masked out only after the ratio."""

from typing import Any

import torch

from workbench.watching.backends.torch.tensors import measurable, node_of
from workbench.watching.backends.torch.update import Update
from workbench.watching.rules.ratio.finding import Piece, ProbabilityRatio


class _Slope:
    """Catches the gradient of one tensor in the next backward pass."""

    def __init__(self, value: torch.Tensor) -> None:
        self.value = value
        self._caught: list[Any] = []
        node = node_of(value)
        self._hook = node and node.register_prehook(self._caught.extend)

    def nonzero(self, unknown: bool) -> torch.Tensor:
        if self._hook:
            self._hook.remove()
        slope = self._caught[self.value.output_nr] if self._caught else None
        if measurable(slope) and slope.shape == self.value.shape:
            return slope.cpu().flatten() != 0
        return torch.full((self.value.numel(),), unknown, device="cpu")


class Counting:
    """Make it before the backward pass, and ask it afterwards."""

    def __init__(self, update: Update, ratio: ProbabilityRatio) -> None:
        self._slopes = [
            (
                _Slope(piece.value if piece.value.requires_grad else piece.new[0]),
                [_Slope(objective) for objective in _objectives(update, piece)],
            )
            for piece in ratio.pieces
        ]

    def counted(self) -> torch.Tensor:
        """Marks the samples that move the loss, or would but for the clip."""
        marks = []
        for own, objectives in self._slopes:
            marks.append(own.nonzero(unknown=True))
            for each in objectives:
                marks[-1] |= each.nonzero(unknown=False) & (each.value.cpu().flatten() != 0)
        return torch.cat(marks)


def _objectives(update: Update, piece: Piece) -> list[torch.Tensor]:
    """The choices between the weighted ratio and its clipped form."""
    products = [reader for reader in update.readers(piece.entry) if reader.op.name == "mul"]
    choices = [reader for product in products for reader in update.readers(product)]
    values = [choice.outputs[0] for choice in choices if choice.op.name in ("minimum", "maximum")]
    return [value for value in values if measurable(value) and value.shape == piece.value.shape]
