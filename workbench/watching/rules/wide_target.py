"""shape.broadcast: one prediction per sample, fitted to a target that has grown an axis."""

import torch

from workbench.core.findings import Finding
from workbench.watching.arrays import shape_text
from workbench.watching.findings import Findings
from workbench.watching.crash import with_origin
from workbench.watching.backends.torch.update import Update, operand
from workbench.watching.backends.torch.tape import Entry

_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss"}
_PENALTIES = {"pow", "abs", "square"}


def see_wide_targets(update: Update, findings: Findings, explained: set[int]) -> None:
    """`explained` are the entries that descend from a broadcast which is known already."""
    for entry in update.entries:
        if entry.index in explained or entry.op.name not in (*_LOSSES, "sub"):
            continue
        pair = sorted(map(update.unstretched, entry.inputs), key=torch.Tensor.numel)
        if len(pair) != 2 or not _is_stretched(*pair) or not _is_regression(update, entry, pair[1]):
            continue
        prediction, target = pair
        leak = _leak(update, target)
        by_loss_function = entry.site.through is not None and target.dim() == 2
        blamed = leak or entry
        if not findings.get("shape.broadcast", blamed.site.key) and (
            leak or by_loss_function or _is_crossed(target)
        ):
            findings.put(blamed.site.key, _finding(update, entry, leak, prediction, target, findings))


def _is_stretched(narrow: torch.Tensor, wide: torch.Tensor) -> bool:
    if not narrow.requires_grad or narrow.numel() < 2 or wide.numel() == narrow.numel():
        return False
    if narrow.dim() == 1:
        return wide.shape == (len(narrow), len(narrow))
    return narrow.shape[-1] == 1 and narrow.shape[:-1] == wide.shape[:-1] and 0 not in wide.stride()


def _is_regression(update: Update, entry: Entry, target: torch.Tensor) -> bool:
    through = entry.site.through
    if through and "distributions" in through.co_filename:
        return False
    if entry.op.name in _LOSSES:
        return True
    readers = update.readers(entry)
    squared = any(r.op.name in _PENALTIES or readers.count(r) == 2 for r in readers)
    return squared and not target.requires_grad


def _leak(update: Update, target: torch.Tensor) -> Entry | None:
    """The first sum of a column and a table of the target's shape, on the way to the target."""
    column = (*target.shape[:-1], 1)
    found, waiting, seen = [], [target], set()
    while waiting:
        entry = update.computed_by(waiting.pop())
        if entry is None or entry.index in seen or not entry.op.pointwise:
            continue
        seen.add(entry.index)
        wide = [tensor for tensor in entry.inputs if tensor.shape == target.shape]
        waiting += wide
        adds = entry.site.through is None and entry.op.name in ("add", "sub")
        if wide and adds and any(tensor.shape == column for tensor in entry.inputs):
            found.append(entry)
    return min(found, key=lambda entry: entry.index, default=None)


def _is_crossed(table: torch.Tensor) -> bool:
    """A column combined with a row, out of the tape's sight as in NumPy, has rank 2 at most."""
    if table.is_meta or table.shape != (len(table), len(table)) or len(table) < 4:
        return False
    corner = table[:64, :64].float()
    return bool(corner.isfinite().all()) and int(torch.linalg.matrix_rank(corner, rtol=1e-4)) <= 2


def _finding(
    update: Update,
    loss: Entry,
    leak: Entry | None,
    prediction: torch.Tensor,
    target: torch.Tensor,
    findings: Findings,
) -> Finding:
    blamed = leak or loss
    operands = [operand(update.tape, t) for t in (leak.inputs if leak else (prediction, target))]
    wanted, got = shape_text(prediction.shape), shape_text(target.shape)
    if leak:
        message = (
            f"{with_origin(operands[0])} and {with_origin(operands[1])} broadcast to {got} here. "
            f"That becomes the target of a prediction {wanted} at {loss.site.label}, "
        )
    else:
        message = f"The prediction {with_origin(operands[0])} meets a target "
        message += f"{with_origin(operands[1])}, "
    message += f"so each prediction is fitted to {target.shape[-1]:,} values at once."
    fix = (
        f"Reduce the wide operand to {wanted} first. A log-probability is summed over the "
        "action's components: .sum(-1, keepdim=True)."
    )
    evidence = {"op": blamed.op.name, "operands": operands, "result": list(target.shape)}
    evidence |= {"shapes": [item["shape"] for item in operands], **blamed.site.describe()}
    return Finding(
        "shape.broadcast", "error", message, fix, blamed.site.where(clock.step), evidence
    )
