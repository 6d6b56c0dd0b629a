"""Computes a traced probability ratio again with some operands changed, to test an explanation."""

from functools import cached_property
from typing import Any

import torch

from workbench.watching.backends.torch.tape import Entry, memory_of, tensors_in
from workbench.watching.backends.torch.tensors import measurable
from workbench.watching.backends.torch.update import Update

BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "_native_batch_norm_legit"}

Changes = dict[tuple[int, int], torch.Tensor]
"""New operands, by the index of an entry on the tape and the position of its argument."""


class Rescoring:
    """The forward pass behind one ratio. It draws nothing, and writes into none of the script's
    tensors.
    """

    def __init__(self, update: Update, pieces: list[torch.Tensor], counted: torch.Tensor) -> None:
        """`counted` marks the samples that move the loss."""
        self._pieces, self._counted, self._update = pieces, counted, update
        self.gap = self._logarithm(pieces)
        """The log-ratios of the samples that count, as the script got them."""

    @cached_property
    def entries(self) -> list[Entry]:
        found = {e.index: e for piece in self._pieces for e in self._update.tape.ancestry(piece)}
        return [found[index] for index in sorted(found)]

    @cached_property
    def _differentiated(self) -> set[int]:
        return {e.index for piece in self._pieces for e in self._update.differentiated(piece)}

    def is_faithful(self, changes: Changes) -> bool:
        """Whether the script's own operands in those places give the script's own result."""
        by_index = {entry.index: entry for entry in self.entries}
        gap = self.gap_with({(i, at): by_index[i].args[at] for i, at in changes})
        return gap is not None and torch.allclose(gap, self.gap, 1e-4, 1e-5)

    def gap_with(self, changes: Changes) -> torch.Tensor | None:
        """The log-ratios after the changes, or None if the pass cannot be repeated."""
        values: dict[int, torch.Tensor] = {}
        ours: set[int] = set()

        def current(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [current(item) for item in value]
            return values.get(id(value), value)

        for entry in self.entries:
            new = {at: value for (index, at), value in changes.items() if index == entry.index}
            changed = new or any(id(tensor) in values for tensor in entry.inputs)
            if not changed and entry.index not in self._differentiated:
                continue
            if not _is_repeatable(entry):
                return None
            args = [new.get(at, current(value)) for at, value in enumerate(entry.args)]
            if entry.op.writes and memory_of(args[0]) not in ours:
                args[0] = args[0].clone()
            given = set(map(memory_of, tensors_in(args)))
            try:
                result = entry.op.run(*args, **{k: current(v) for k, v in entry.kwargs.items()})
            except RuntimeError:  # The tape has let go of a large operand.
                return None
            outputs = tensors_in([result])
            ours |= set(map(memory_of, outputs)) - given
            values |= dict(zip(map(id, entry.outputs), outputs, strict=False))
        pieces = []
        for piece in self._pieces:
            again = values.get(id(piece))
            if not measurable(again) or again.shape != piece.shape:
                return None
            pieces.append(again)
        return self._logarithm(pieces)

    def _logarithm(self, pieces: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([piece.cpu().double().flatten() for piece in pieces]).log()[self._counted]


def _is_repeatable(entry: Entry) -> bool:
    """Not if it draws, moves running statistics, talks to other ranks or runs foreign code."""
    op = entry.op
    if op.name in BATCH_NORMS:
        return not any(value is True for value in entry.args)  # the flag of training
    if op.draws and "attention" in op.name:  # They draw only for their dropout.
        return not any(type(value) is float and value for value in entry.args)
    plain_write = (op.pointwise or op.moves) and "out" not in entry.kwargs
    plain_write &= bool(entry.args) and isinstance(entry.args[0], torch.Tensor)
    return hasattr(torch.ops.aten, op.name) and not op.draws and (plain_write or not op.writes)
