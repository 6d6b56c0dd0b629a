"""Finds per-sample tensors whose batch axes miss each other, as [B] and [B, 1] do.

The shapes of an accident and of a pairwise table are alike. What tells them apart is where the
operands come from, and what becomes of the result on its way to the loss.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations, pairwise, permutations
from typing import Any, NamedTuple

import torch

from workbench.core.common_checks import BROADCAST, MISMATCH
from workbench.core.findings import Severity
from workbench.watching.arrays import shape_text, with_origin
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.tape import CONVERSIONS, Entry, memory_of
from workbench.watching.backends.torch.tensors import dense
from workbench.watching.backends.torch.update import Update, is_weight, operand
from workbench.watching.events import TracedUpdate, on
from workbench.watching.rule import Rule
from workbench.watching.sites import Site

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


class _Slip(NamedTuple):
    """An accidental broadcast, as it will be reported."""

    site: Site
    severity: Severity
    message: str
    fix: str
    evidence: dict[str, Any]


@dataclass
class _Crossing:
    """Two operands whose samples land on different axes: `low` has fewer axes, or is a row."""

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


class Broadcast(Rule):
    """Looks at each traced update for three kinds of accidental broadcast."""

    checks = (BROADCAST,)

    @on(TracedUpdate)
    def see_update(self, event: TracedUpdate) -> None:
        self.mark_checked()
        self.findings.checked.add(MISMATCH.code)  # It ran, so its shapes fit.
        crossed = self._see_crossings(event.update)
        for slip in (*_wide_targets(event.update, crossed), *_square_batches(event.update)):
            if not self.findings.get(BROADCAST, slip.site.key):
                self._report(slip)

    def _report(self, slip: _Slip) -> None:
        evidence = slip.evidence | {"shapes": [item["shape"] for item in slip.evidence["operands"]]}
        self.report(
            BROADCAST, slip.severity, slip.message, slip.fix, slip.site, evidence, slip.site.key
        )

    def _see_crossings(self, update: Update) -> set[int]:
        """Returns the entries that descend from a crossing."""
        crossings = list(_crossings(update))
        crossed = {entry.index for crossing in crossings for entry in crossing.entries}
        for entry in update.entries if crossed else ():
            if any(update.comes_from(tensor, entry, crossed) for tensor in entry.inputs):
                crossed.add(entry.index)
        judged = set()
        for crossing in crossings:
            key = crossing.entries[0].site.key
            known = self.findings.get(BROADCAST, key)
            if key in judged or (known and known.severity == "error"):
                continue
            judged.add(key)
            if _both_hold_samples(update, crossing):
                fate = _fate(update, crossing, crossed)
                severity = _judge(update, crossing, fate)
                rank = _SEVERITIES.index
                if severity and (not known or rank(severity) > rank(known.severity)):
                    self._report(_crossing_slip(update, crossing, fate, severity))
        return crossed


def _crossings(update: Update) -> Iterator[_Crossing]:
    def cross(entries: tuple[Entry, ...], *pair: torch.Tensor) -> Iterator[_Crossing]:
        low, high = sorted(pair, key=lambda tensor: (tensor.dim(), tensor.shape[:1]))
        gap = high.dim() - low.dim()
        same_batch = gap and low.dim() and 1 < low.shape[0] == high.shape[0]
        shifted = same_batch and (high.shape[gap] == 1 or high.shape == (*low.shape, 1))
        if shifted or _is_row_for_column(update, low, high):
            yield _Crossing(entries, low, high)

    for entry in update.entries:
        if entry.op.pointwise and len(entry.args) > 1:
            for pair in combinations(entry.inputs, 2):
                yield from cross((entry,), *pair)
        elif _picks_for_every_row(entry):
            yield _Crossing((entry,), *entry.inputs[::-1])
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


def _both_hold_samples(update: Update, crossing: _Crossing) -> bool:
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


def _fate(update: Update, crossing: _Crossing, crossed: set[int]) -> _Fate:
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


def _judge(update: Update, crossing: _Crossing, fate: _Fate) -> Severity | None:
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


def _crossing_slip(update: Update, crossing: _Crossing, fate: _Fate, severity: Severity) -> _Slip:
    first = crossing.entries[0]
    pair = [t for entry in crossing.entries for t in entry.inputs]
    pair = [t for t in pair if t is crossing.low or t is crossing.high][:2]
    operands = [operand(update.tape, tensor) for tensor in pair]
    result = list(first.outputs[0].shape)
    op = first.site.through.co_name if first.site.through else first.op.name
    op = first.op.name if op in private.MODULE_CALLS else op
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
    evidence = {"op": op, "operands": operands, "result": result, **effect}
    return _Slip(first.site, severity, message, fix, evidence)


def _effect(fate: _Fate, crossing: _Crossing) -> dict[str, float]:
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


_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss"}
_PENALTIES = {"pow", "abs", "square"}


def _wide_targets(update: Update, explained: set[int]) -> Iterator[_Slip]:
    """Finds one prediction per sample that is fitted to a target which has grown an axis.

    `explained` are the entries that descend from a broadcast which is known already.
    """
    for entry in update.entries:
        if entry.index in explained or entry.op.name not in (*_LOSSES, "sub"):
            continue
        pair = sorted(map(update.unstretched, entry.inputs), key=torch.Tensor.numel)
        if len(pair) != 2 or not _is_stretched(*pair) or not _is_regression(update, entry, pair[1]):
            continue
        prediction, target = pair
        leak = _leak(update, target)
        by_loss_function = entry.site.through is not None and target.dim() == 2
        if leak or by_loss_function or _is_crossed(target):
            yield _wide_slip(update, entry, leak, prediction, target)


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


def _wide_slip(
    update: Update, loss: Entry, leak: Entry | None, prediction: torch.Tensor, target: torch.Tensor
) -> _Slip:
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
    return _Slip(blamed.site, "error", message, fix, evidence)


_SAME_ROWS = {"_softmax", "_log_softmax", "gather", "native_layer_norm", "detach", "alias"}
_RESHAPING = {"view", "squeeze", "unsqueeze", *CONVERSIONS}
_ALONG_AN_AXIS = {"sum", "mean", "max", "min", "amax", "amin", "logsumexp", "std", "var", "select"}


class _Batch(NamedTuple):
    address: int
    """Tensors made from one NumPy array share it."""
    is_index: bool


def _square_batches(update: Update) -> Iterator[_Slip]:
    """Finds [B, A] with [B], which runs only because B equals A.

    By its shape the [B] could be a bias. So both are followed back to the batch they came from.
    """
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
        if shared:
            # Rows may be agents that score each other, and then a number for each is a column's.
            reduced = any(t is table for e in update.tape.ancestry(vector) for t in e.inputs)
            certain = reduced or any(batch.is_index for batch in shared)
            yield _square_slip(update, entry, table, vector, certain)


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


def _square_slip(
    update: Update, entry: Entry, table: torch.Tensor, vector: torch.Tensor, certain: bool
) -> _Slip:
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
    return _Slip(entry.site, severity, message, fix, evidence)
