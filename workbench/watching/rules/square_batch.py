"""shape.broadcast: [B, A] with [B], which runs only because B equals A.

By its shape the [B] could be a bias. So both are followed back to the batch that they came from.
"""

from itertools import permutations
from typing import NamedTuple

import torch

from workbench.core.findings import Finding, Severity
from workbench.watching.arrays import shape_text
from workbench.watching.findings import Findings
from workbench.watching.crash import with_origin
from workbench.watching.backends.torch.update import Update, is_weight, operand
from workbench.watching.backends.torch.tensors import dense
from workbench.watching.backends.torch.tape import CONVERSIONS, Entry

_SAME_ROWS = {"_softmax", "_log_softmax", "gather", "native_layer_norm", "detach", "alias"}
_RESHAPING = {"view", "squeeze", "unsqueeze", *CONVERSIONS}
_ALONG_AN_AXIS = {"sum", "mean", "max", "min", "amax", "amin", "logsumexp", "std", "var", "select"}


class _Batch(NamedTuple):
    address: int
    """Tensors made from one NumPy array share it."""
    is_index: bool


def see_square_batches(update: Update, findings: Findings) -> None:
    suspects = [
        (entry, table, vector)
        for entry in update.entries
        if entry.op.pointwise and len(entry.args) > 1
        for table, vector in permutations(entry.inputs, 2)
        if vector.dim() == 1 and len(vector) > 1 and table.shape == (len(vector), len(vector))
    ]
    batches = _batches(update) if suspects else {}
    for entry, table, vector in suspects:
        shared = batches.get(id(table), set()) & batches.get(id(vector), set())
        if shared and not findings.get("shape.broadcast", entry.site.key):
            # Rows may be agents that score each other, and then a number for each is a column's.
            reduced = any(t is table for e in update.tape.ancestry(vector) for t in e.inputs)
            certain = reduced or any(batch.is_index for batch in shared)
            findings.put(entry.site.key, _finding(update, entry, table, vector, certain, clock.step))


def _batches(update: Update) -> dict[int, set[_Batch]]:
    """By a tensor's id, the batches whose samples are known to lie along its first axis."""
    batches: dict[int, set[_Batch]] = {}
    for entry in update.entries:
        for output in entry.outputs:
            if output.dim() and (found := _batches_of(update, entry, output, batches)):
                batches[id(output)] = found
    return batches


def _batches_of(
    update: Update, entry: Entry, output: torch.Tensor, batches: dict[int, set[_Batch]]
) -> set[_Batch]:
    name, inputs = entry.op.name, entry.inputs
    if name in ("addmm", "mm"):  # A layer: its input's rows are samples.
        maker = update.computed_by(inputs[-1])
        turned = maker and (maker.op.view or maker.op.name in CONVERSIONS)
        if not is_weight(maker.inputs[0] if maker and turned else inputs[-1]):
            return set()
        return batches.get(id(inputs[-2])) or _named(inputs[-2], False)
    if name == "index" and len(entry.args[1]) == 1 and inputs[1].dim() == 1:  # A minibatch.
        return _named(inputs[1], True) if len(inputs[0]) > len(output) else set()
    if entry.op.pointwise:
        inputs = [tensor for tensor in inputs if tensor.shape == output.shape]
    elif name in _SAME_ROWS or name in _RESHAPING or _reduces_features(entry):
        inputs = [tensor for tensor in inputs[:1] if tensor.shape[:1] == output.shape[:1]]
    else:
        return set()
    return {batch for tensor in inputs for batch in batches.get(id(tensor), ())}


def _reduces_features(entry: Entry) -> bool:
    if entry.op.name not in _ALONG_AN_AXIS or len(entry.args) < 2:
        return False
    axes = entry.args[1] if isinstance(entry.args[1], list) else [entry.args[1]]
    return bool(axes) and all(type(a) is int and a % entry.inputs[0].dim() for a in axes)


def _named(batch: torch.Tensor, is_index: bool) -> set[_Batch]:
    return {_Batch(batch.data_ptr(), is_index)} if dense(batch) and not is_weight(batch) else set()


def _finding(
    update: Update,
    entry: Entry,
    table: torch.Tensor,
    vector: torch.Tensor,
    certain: bool,
    step: int,
) -> Finding:
    operands = [operand(update.tape, tensor) for tensor in (table, vector)]
    message = (
        f"{with_origin(operands[1])} has a number for each sample, but in {entry.op.name} it runs "
        f"along the columns of {with_origin(operands[0])}, whose samples are the rows. That only "
        f"fits because there are {len(vector):,} of both."
    )
    fix = f"Make the {shape_text(vector.shape)} a column, with [:, None] or keepdim=True."
    fix += "" if certain else " If the columns stand for the samples too, ignore this."
    severity: Severity = "error" if certain else "warning"
    evidence = {"op": entry.op.name, "operands": operands, "result": list(table.shape)}
    evidence |= {"shapes": [item["shape"] for item in operands], **entry.site.describe()}
    return Finding("shape.broadcast", severity, message, fix, entry.site.where(step), evidence)
