"""Tells a target network from other frozen twins, by what becomes of its output.

A target's is discounted and added to a reward. A reference model or a teacher scores the learner's
own samples, and an opponent's output is only drawn from.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

import torch

from workbench.watching.backends.torch.tape import CONVERSIONS, Entry, memory_of
from workbench.watching.backends.torch.tensors import dense, measurable
from workbench.watching.backends.torch.update import Update, is_weight

Use = Literal["target", "reference", "unknown"]
_IsWeight = Callable[[torch.Tensor], bool]

# Those after which a value is still a value.
_KEEPS_VALUES = {"max", "amax", "min", "amin", "minimum", "maximum", "gather", "index", "sum"}
_KEEPS_VALUES |= {"mean", "logsumexp", "where", "masked_fill", "cat", "stack", "clamp", "mul"}
_KEEPS_VALUES |= {"index_put", "copy"}
_MAX_ELEMENTS = 1 << 22


def use_of(update: Update, own: list[Entry], twins: list[Entry], weights: set[int]) -> Use:
    """Takes the operations of the frozen network and of its twin, and the memories of those of
    their weights that need not be parameters.
    """

    def weighs(tensor: torch.Tensor) -> bool:
        source = stored_as(update, tensor)
        return is_weight(source) or memory_of(source) in weights

    inside = {entry.index for entry in own}
    derived, learned = _derived(update, own), _derived(update, twins)
    outputs = [e for e in own if not weighs(e.outputs[0])]
    if _is_bootstrapped(update, outputs, inside, derived, learned):
        return "target"
    only_drawn_from = update.entries[-1].index not in derived
    if only_drawn_from or _scores_choices(update, derived):
        return "reference"
    if _has_same_rows(update, own, twins, weighs) or _is_compared(update, own, twins):
        return "reference"
    return "unknown"


def _is_compared(update: Update, own: list[Entry], twins: list[Entry]) -> bool:
    """Whether its features are taken from its twin's, as for a bonus by random distillation, or
    its log-probabilities, as in a KL estimate.
    """
    sides = [{entry.index for entry in entries} for entries in (own, twins)]
    derived = _derived(update, own)
    for entry in update.entries:
        if entry.op.name in ("sub", "mse_loss") and len(entry.inputs) == 2:
            makers = {maker.index for read in entry.inputs if (maker := update.computed_by(read))}
            if all(makers & side for side in sides) and entry.inputs[0].shape[-1:] > (1,):
                return True
            is_gap = entry.index in derived and entry.outputs[0].requires_grad
            if is_gap and any(reader.op.name == "exp" for reader in update.readers(entry)):
                return True
    return False


def _derived(update: Update, entries: list[Entry]) -> set[int]:
    """Their indices, and those of all that is computed from them without a random draw."""
    found = {entry.index for entry in entries}
    for entry in update.entries:
        draws = entry.op.draws and "attention" not in entry.op.name
        if not draws and any(update.comes_from(read, entry, found) for read in entry.inputs):
            found.add(entry.index)
    return found


def _is_bootstrapped(
    update: Update, outputs: list[Entry], inside: set[int], derived: set[int], learned: set[int]
) -> bool:
    """Whether an output is multiplied by a discount, and then added to something else."""
    waiting, seen = [(entry, False) for entry in outputs], set()
    while waiting:
        entry, discounted = waiting.pop()
        for reader in update.readers(entry):
            if (reader.index, discounted) in seen or reader.index in inside:
                continue
            seen.add((reader.index, discounted))
            name, operands = reader.op.name, reader.args[:2]
            others = [
                value
                for value in operands
                if not (torch.is_tensor(value) and update.comes_from(value, reader, derived))
            ]
            if name in ("add", "sub") and others:
                if discounted:
                    return True
                # An entropy bonus may come between. A comparison with the learner ends the search.
                tensors = filter(torch.is_tensor, others)
                if not any(update.comes_from(other, reader, learned) for other in tensors):
                    waiting += [(reader, False)] * (name == "sub" and others[0] is operands[1])
            elif name in _KEEPS_VALUES or (
                name in ("add", "sub") and not _is_normalised(update, reader)
            ):
                discounts = name == "mul" and any(map(_is_discount, others))
                waiting.append((reader, discounted or discounts))
    return False


def _is_discount(factor: Any) -> bool:
    """A number such as 0.99, perhaps with zeros where episodes ended."""
    if not (type(factor) is float or measurable(factor)):
        return False
    values = torch.as_tensor(factor)
    values = values[values != 0]
    return len(values) > 0 and bool(((values > 0.5) & (values < 1)).all())


def _is_normalised(update: Update, entry: Entry) -> bool:
    """Whether it turns logits into log-probabilities."""
    if entry.op.name == "sub" and len(entry.inputs) == 2:
        total = update.computed_by(entry.inputs[1])
        while total and total.op.name in ("stack", "cat"):  # computed row by row
            total = update.computed_by(total.inputs[0])
        return total is not None and total.op.name == "logsumexp"
    if entry.op.name == "log":
        return any(e.op.name == "_softmax" for e in update.tape.ancestry(entry.inputs[0])[-4:])
    return entry.op.name in ("_log_softmax", "log_softmax")


def _scores_choices(update: Update, derived: set[int]) -> bool:
    """Whether log-probabilities are taken from it, and used as such."""
    return any(
        any(reader.op.name != "exp" for reader in update.readers(entry))
        for entry in update.entries
        if entry.index in derived and _is_normalised(update, entry)
        if not entry.outputs[0].requires_grad
    )


def _has_same_rows(update: Update, own: list[Entry], twins: list[Entry], weighs: _IsWeight) -> bool:
    """Whether one of the two was given only samples that the other was, in whatever batches."""
    learning = [entry for entry in twins if entry.outputs[0].requires_grad]
    frozen, learner = _given(update, own, own, weighs), _given(update, learning, twins, weighs)
    if {_identity(t) for t in frozen} & {_identity(t) for t in learner}:
        return True
    mine, theirs = _rows(frozen), _rows(learner)
    return bool(mine and theirs) and (mine <= theirs or theirs <= mine)


def _given(
    update: Update, entries: list[Entry], module: list[Entry], weighs: _IsWeight
) -> list[torch.Tensor]:
    """The data that those entries of a module read from outside it."""
    inside = {entry.index for entry in module if not entry.op.view}

    def is_data(tensor: torch.Tensor) -> bool:
        made_inside = any(entry.index in inside for entry in update.tape.behind_views(tensor))
        return dense(tensor) and tensor.dim() > 0 and not (made_inside or weighs(tensor))

    read = (tensor for entry in entries if not entry.op.view for tensor in entry.inputs)
    return list({id(tensor): tensor for tensor in read if is_data(tensor)}.values())


def stored_as(update: Update, tensor: torch.Tensor, reader: Entry | None = None) -> torch.Tensor:
    """The tensor of which an operand is only a view or a passing copy, as a linear layer's
    transpose is of its weight. A copy that another line made for keeping is a tensor of its own.
    """
    before = float("inf")
    while (maker := update.tape.maker(tensor)) and maker.inputs and maker.index < before:
        if tensor in update.models.stepped:
            break
        reader = reader or maker
        # Under vmap, a bias is multiplied by 1.
        by_one = maker.op.name == "mul" and len(maker.inputs) == 1 and maker.args[1] == 1
        copies = by_one or maker.op.name in CONVERSIONS
        casts = maker.site.module is not None and maker.inputs[0].dtype != tensor.dtype
        if not (maker.op.view or (copies and (casts or maker.site.key == reader.site.key))):
            break
        tensor, before = maker.inputs[0], maker.index
    return tensor


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return memory_of(tensor), tensor.storage_offset(), tensor.shape


def _rows(tensors: list[torch.Tensor]) -> Counter[bytes]:
    usable = [t for t in tensors if 0 < t.numel() <= _MAX_ELEMENTS and t.untyped_storage().nbytes()]
    tables = (t.detach().cpu().double().reshape(len(t) if t.dim() > 1 else 1, -1) for t in usable)
    return Counter(row.tobytes() for table in tables for row in table.numpy())
