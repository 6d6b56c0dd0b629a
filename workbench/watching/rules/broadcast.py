"""shape.broadcast: two per-sample tensors whose batch axes miss each other, as [B] and [B, 1].

The shapes of an accident and of a pairwise table are alike. What tells them apart is where the
operands come from, and what becomes of the result on its way to the loss.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations, pairwise

import torch

from workbench.core.findings import Finding, Severity
from workbench.watching.arrays import shape_text
from workbench.watching.findings import Findings
from workbench.watching.crash import with_origin
from workbench.watching.backends.torch.update import Update, is_weight, operand
from workbench.watching.backends.torch.tape import CONVERSIONS, Entry, memory_of

# Nobody does these to what they take for a vector of samples.
_TABLE_USES = {
    *("mm", "bmm", "addmm", "baddbmm", "mv", "diagonal", "diag", "trace", "triu", "tril"),
    *("_softmax", "_log_softmax", "logsumexp", "topk", "sort", "argmin", "argmax", "kthvalue"),
    *("cumsum", "cumprod", "scatter", "scatter_add", "index_add", "fill_diagonal", "linalg_inv_ex"),
    *("linalg_cholesky_ex", "_linalg_solve_ex", "nll_loss_forward"),
}
_EXTREMES = {"min", "max", "amin", "amax"}
_ADDITIVE = {"add", "sub", "rsub", "neg", "mean", "sum"}
_POLYNOMIAL = _ADDITIVE | {"mul", "div", "pow", "mse_loss", "smooth_l1_loss", "huber_loss"}
_CONSTANTS = {"arange", "linspace", "logspace"}
_SEVERITIES = ("note", "warning", "error")


@dataclass
class Crossing:
    """`low` has fewer axes than `high`, or is a row, so its samples land on another axis."""

    entries: tuple[Entry, ...]
    low: torch.Tensor
    high: torch.Tensor

    @property
    def size(self) -> int:
        return self.high.shape[0]

    @property
    def has_row(self) -> bool:
        return self.low.dim() == self.high.dim()

    def spans(self, tensor: torch.Tensor) -> bool:
        most = min(list(side.shape).count(self.size) for side in (self.low, self.high))
        flat = tensor.numel() == self.size * self.low.numel()
        return flat or list(tensor.shape).count(self.size) > most


@dataclass
class _Fate:
    """What became of a crossing's result."""

    used_as_table: bool = False
    meets_samples: bool = False
    linear: bool = True
    polynomial: bool = True
    reductions: list[Entry] = field(default_factory=list)


class Broadcast:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    def see(self, update: Update) -> set[int]:
        """Returns the entries that descend from a crossing."""
        self._findings.checked.add("shape.broadcast")
        crossings = list(_crossings(update))
        crossed = {entry.index for crossing in crossings for entry in crossing.entries}
        for entry in update.entries if crossed else ():
            if any(update.comes_from(tensor, entry, crossed) for tensor in entry.inputs):
                crossed.add(entry.index)
        judged = set()
        for crossing in crossings:
            key = crossing.entries[0].site.key
            known = self._findings.get("shape.broadcast", key)
            if key in judged or (known and known.severity == "error"):
                continue
            judged.add(key)
            if _both_hold_samples(update, crossing):
                fate = _fate(update, crossing, crossed)
                severity = _judge(update, crossing, fate)
                rank = _SEVERITIES.index
                if severity and (not known or rank(severity) > rank(known.severity)):
                    self._findings.put(key, _finding(update, crossing, fate, severity, self._findings))
        return crossed


def _crossings(update: Update) -> Iterator[Crossing]:
    def cross(entries: tuple[Entry, ...], *pair: torch.Tensor) -> Iterator[Crossing]:
        low, high = sorted(pair, key=lambda tensor: (tensor.dim(), tensor.shape[:1]))
        gap = high.dim() - low.dim()
        same_batch = gap and low.dim() and 1 < low.shape[0] == high.shape[0]
        shifted = same_batch and (high.shape[gap] == 1 or high.shape == (*low.shape, 1))
        if shifted or _is_row_for_column(update, low, high):
            yield Crossing(entries, low, high)

    for entry in update.entries:
        if entry.op.pointwise and len(entry.args) > 1:
            for pair in combinations(entry.inputs, 2):
                yield from cross((entry,), *pair)
        elif _picks_for_every_row(entry):
            yield Crossing((entry,), *entry.inputs[::-1])
    # Loss functions and distributions first expand both operands.
    for first, second in pairwise(e for e in update.entries if e.op.name == "expand"):
        together = first.site.through and first.site[:2] == second.site[:2]
        if together and second.index - first.index <= 2:
            yield from cross((first, second), first.inputs[0], second.inputs[0])


def _is_row_for_column(update: Update, row: torch.Tensor, column: torch.Tensor) -> bool:
    """[1, B] beside [B, 1]. Whoever wants all pairs gives both an axis, or transposes one."""
    size = column.numel()
    if size < 2 or column.shape != (size, 1) or row.shape != (1, size):
        return False
    makers = list(update.tape.behind_views(row))
    # A network's output for one sample, or a statistic of a batch, is a row of features.
    given = any(_adds_an_axis(entry) or entry.op.name == "lift_fresh" for entry in makers)
    turned = any(entry.op.name in ("t", "transpose", "permute") for entry in makers)
    return given and not (turned or _given_an_axis(update, column))


def _adds_an_axis(entry: Entry) -> bool:
    reshapes = bool(entry.inputs) and (entry.op.view or entry.op.name in CONVERSIONS)
    return reshapes and entry.outputs[0].dim() > entry.inputs[0].dim()


def _picks_for_every_row(entry: Entry) -> bool:
    """`q[:, actions]`, where a gather was meant. A choice of features repeats no column."""
    if entry.op.name not in ("index", "index_select") or len(entry.inputs) != 2:
        return False
    table, chosen = entry.inputs
    by_column = entry.args[1] == 1 if entry.op.name == "index_select" else entry.args[1][0] is None
    square = table.dim() == 2 and entry.outputs[0].shape == (len(table), len(table))
    return by_column and square and chosen.dim() == 1 and table.shape[1] < len(table)


def _both_hold_samples(update: Update, crossing: Crossing) -> bool:
    """Not a bias or a grid that happens to be as long as the batch, nor one tensor twice."""
    if memory_of(crossing.low) == memory_of(crossing.high):
        return False
    return not any(_is_fixed(update, tensor) for tensor in (crossing.low, crossing.high))


def _is_fixed(update: Update, tensor: torch.Tensor) -> bool:
    if not tensor.requires_grad and not tensor.is_meta and tensor.numel() > 4:
        steps = tensor.flatten().cpu().double().diff()
        if steps[0] != 0 and torch.allclose(steps, steps.mean(), rtol=1e-2):
            return True
    ancestry = update.tape.ancestry(tensor)
    # Data enters as a tensor from before the trace, from NumPy, or from a random generator.
    entering = [t for e in ancestry for t in e.inputs if not update.tape.maker(t)]
    for entry in ancestry:
        from_nothing = not entry.inputs and entry.op.name not in _CONSTANTS
        if from_nothing or entry.op.name.startswith(("lift_fresh", "normal", "bernoulli")):
            entering += entry.outputs
    return all(is_weight(t) or t.numel() == 1 for t in (entering if ancestry else [tensor]))


def _fate(update: Update, crossing: Crossing, crossed: set[int]) -> _Fate:
    first = crossing.entries[0]
    fate = _Fate(linear=first.op.name in _ADDITIVE or first.op.name == "expand")
    table = {entry.index for entry in crossing.entries}
    for entry in update.entries:
        mine = [t for t in entry.inputs if update.comes_from(t, entry, table)]
        if not mine or entry.index in table:
            continue
        name = entry.op.name
        still = any(crossing.spans(output) for output in entry.outputs)
        partly = not still and any(output.numel() > 1 for output in entry.outputs)
        fate.used_as_table |= name in _TABLE_USES or (name in _EXTREMES and partly)
        others = [t for t in entry.inputs if t.numel() > 1 and not any(t is m for m in mine)]
        for other in others:
            if not crossing.spans(update.unstretched(other)):
                fate.meets_samples |= crossing.size in other.shape and not _is_fixed(update, other)
            elif not update.comes_from(other, entry, crossed):
                fate.used_as_table = True
        if not (entry.op.view or name in CONVERSIONS):
            scales = name in ("mul", "div") and len(mine) == 1 and not others
            fate.linear &= name in _ADDITIVE or (
                scales and (name == "mul" or entry.args[0] is mine[0])
            )
            fate.polynomial &= name in _POLYNOMIAL
        if still:
            table.add(entry.index)
        elif name != "detach":
            fate.reductions.append(entry)
    return fate


def _judge(update: Update, crossing: Crossing, fate: _Fate) -> Severity | None:
    if fate.used_as_table:
        return None
    first = crossing.entries[0]
    along_one_axis = any(entry.outputs[0].numel() > 1 for entry in fate.reductions)
    asked_for = first.op.name != "expand" and _given_an_axis(update, crossing.high)
    pairwise_function = first.op.name == "sub" and not fate.polynomial and not fate.meets_samples
    if crossing.has_row and (pairwise_function or along_one_axis):
        return None
    if asked_for and first.site.through is None:
        features = crossing.low.numel() > crossing.size
        if features or (along_one_axis and not fate.meets_samples):
            return None
    uniform = any(
        not t.requires_grad and not t.is_meta and bool((t == t.flatten()[0]).all())
        for t in (crossing.low, crossing.high)
    )
    summed = any(entry.op.name == "sum" for entry in fate.reductions)
    if not summed and (fate.linear or (uniform and not fate.meets_samples)):
        return "note"
    inline = asked_for and update.tape.maker(crossing.high).site.key == first.site.key  # type: ignore[union-attr]
    return "warning" if inline and pairwise_function else "error"


def _given_an_axis(update: Update, tensor: torch.Tensor) -> bool:
    """As by `x[:, None]`, outside torch's own functions."""
    for entry in update.tape.behind_views(tensor):
        if _adds_an_axis(entry):
            return entry.site.through is None
    return False


def _finding(
    update: Update, crossing: Crossing, fate: _Fate, severity: Severity, findings: Findings
) -> Finding:
    first = crossing.entries[0]
    pair = [t for entry in crossing.entries for t in entry.inputs]
    pair = [t for t in pair if t is crossing.low or t is crossing.high][:2]
    operands = [operand(update.tape, tensor) for tensor in pair]
    result = list(first.outputs[0].shape)
    op = first.site.through.co_name if first.site.through else first.op.name
    op = {"_call_impl": first.op.name, "_wrapped_call_impl": first.op.name}.get(op, op)
    message = (
        f"{with_origin(operands[0])} and {with_origin(operands[1])} broadcast to "
        f"{shape_text(result)} in {op}, which pairs each of the {crossing.size:,} samples with "
        "every other. "
    )
    if picked := first.op.name in ("index", "index_select"):
        operands[0]["shape"] = [crossing.size, 1]
        message = (
            f"Indexing {shape_text(crossing.high.shape)} with {with_origin(operands[1])} gives "
            f"{shape_text(result)}: every row gets every sample's column. "
        )
    effect = _effect(fate, crossing)
    if severity == "note":
        message += "So far this has left the loss and its gradient as they would be."
    elif severity == "warning":
        message += "That is wrong unless all pairs are meant."
    elif effect and abs(effect["value"] - effect["paired"]) > 1e-3 * abs(effect["paired"]):
        message += (
            f"That term of the loss is {effect['value']:.4g}; with each sample paired with "
            f"itself it would be {effect['paired']:.4g}."
        )
    else:
        message += "That changes the loss or its gradient."
    low, high = shape_text(crossing.low.shape), shape_text(crossing.high.shape)
    turn = "transpose" if crossing.has_row else "unsqueeze"
    fix = (
        f"Give both the same axes first: squeeze the {high} or {turn} the {low}. "
        "If all pairs are meant, say so with a[:, None] and b[None, :]."
    )
    fix = "Pick one column for each row: .gather(1, index[:, None]).squeeze(1)." if picked else fix
    evidence = {"op": op, "operands": operands, "result": result, **effect, **first.site.describe()}
    evidence["shapes"] = [item["shape"] for item in operands]
    return Finding(
        "shape.broadcast", severity, message, fix, first.site.where(clock.step), evidence
    )


def _effect(fate: _Fate, crossing: Crossing) -> dict[str, float]:
    """The diagonal of the table holds what was meant."""
    square = (crossing.size, crossing.size)
    for entry in fate.reductions:
        name, inputs = entry.op.name, entry.inputs
        whole = entry.outputs[0].numel() == 1 and not entry.outputs[0].is_meta
        known = whole and name in ("mean", "sum", "mse_loss", "smooth_l1_loss", "huber_loss")
        if known and all(t.squeeze().shape == square and not t.is_meta for t in inputs):
            diagonals = [tensor.squeeze().diagonal() for tensor in inputs]
            rest = entry.args[2:] if len(inputs) == 2 else ()
            paired = getattr(torch.ops.aten, name)(*diagonals, *rest)
            return {"value": float(entry.outputs[0]), "paired": float(paired)}
    return {}
