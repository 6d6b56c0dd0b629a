"""Tells a target network from other frozen twins of a learner, by what becomes of its output.

A target's output is discounted and added to a reward. A reference model or a teacher scores the
learner's own samples, and an opponent's output is only drawn from.
"""

from collections import Counter
from typing import Any, Literal

import torch
from torch import nn

from workbench.watching.rules.update import Update, is_weight
from workbench.watching.tracing.measure import dense, measurable
from workbench.watching.tracing.tape import Entry, memory_of

Use = Literal["target", "reference", "unknown"]

# Those after which a value is still a value.
_KEEPS_VALUES = {"max", "amax", "min", "amin", "minimum", "maximum", "gather", "index", "sum"}
_KEEPS_VALUES |= {"mean", "logsumexp", "where", "masked_fill", "cat", "stack", "clamp", "mul"}
_KEEPS_VALUES |= {"index_put", "copy"}
_MAX_ELEMENTS = 1 << 22


def use_of(update: Update, frozen: nn.Module, twin: nn.Module) -> Use:
    own, twins = (_entries_of(update, module) for module in (frozen, twin))
    inside = {entry.index for entry in own}
    derived, learned = _derived(update, own), _derived(update, twins)
    outputs = [e for e in own if not _is_weight(update, e.outputs[0])]
    if _is_bootstrapped(update, outputs, inside, derived, learned):
        return "target"
    only_drawn_from = update.entries[-1].index not in derived
    if only_drawn_from or _scores_choices(update, derived) or _has_same_rows(update, own, twins):
        return "reference"
    return "unknown"


def _entries_of(update: Update, module: nn.Module) -> list[Entry]:
    parts = set(module.modules())
    return [entry for entry in update.entries if entry.site.module in parts and entry.outputs]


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


def _has_same_rows(update: Update, own: list[Entry], twins: list[Entry]) -> bool:
    """Whether one of the two was given only samples that the other was, in whatever batches."""
    learning = [entry for entry in twins if entry.outputs[0].requires_grad]
    frozen, learner = _given(update, own, own), _given(update, learning, twins)
    if {_identity(t) for t in frozen} & {_identity(t) for t in learner}:
        return True
    mine, theirs = _rows(frozen), _rows(learner)
    return bool(mine and theirs) and (mine <= theirs or theirs <= mine)


def _given(update: Update, entries: list[Entry], module: list[Entry]) -> list[torch.Tensor]:
    """The data that those entries of a module read from outside it."""
    inside = {entry.index for entry in module if not entry.op.view}

    def is_data(tensor: torch.Tensor) -> bool:
        made_inside = any(entry.index in inside for entry in update.tape.behind_views(tensor))
        return (
            dense(tensor) and tensor.dim() > 0 and not (made_inside or _is_weight(update, tensor))
        )

    read = (tensor for entry in entries if not entry.op.view for tensor in entry.inputs)
    return list({id(tensor): tensor for tensor in read if is_data(tensor)}.values())


def _is_weight(update: Update, tensor: torch.Tensor) -> bool:
    """Also if it is a view of one, such as a linear layer's transpose."""
    views = (entry for entry in update.tape.behind_views(tensor) if entry.op.view)
    return is_weight(tensor) or any(is_weight(entry.inputs[0]) for entry in views)


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return memory_of(tensor), tensor.storage_offset(), tensor.shape


def _rows(tensors: list[torch.Tensor]) -> Counter[bytes]:
    usable = [t for t in tensors if 0 < t.numel() <= _MAX_ELEMENTS and t.untyped_storage().nbytes()]
    tables = (t.detach().cpu().double().reshape(len(t) if t.dim() > 1 else 1, -1) for t in usable)
    return Counter(row.tobytes() for table in tables for row in table.numpy())
