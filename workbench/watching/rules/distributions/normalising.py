"""Follows a softmax, or its like, to what is done with its result.

On the way it keeps track of the axis that was normalised, and of whether the values are
probabilities or their logarithms. Nothing is followed through a product of matrices, so attention
is never judged.
"""

import math
from typing import Literal, NamedTuple

import torch

from workbench.core.findings import Severity
from workbench.watching.backends.torch.tape import Entry
from workbench.watching.backends.torch.update import Update
from workbench.watching.rules.distributions.checks import Fault, Verdicts
from workbench.watching.rules.distributions.flow import Flow, elementwise, reduced_axes, reshapes

Kind = Literal["probabilities", "logs", "exp of probabilities", "other"]

SOFTMAXES: dict[str, Kind] = {
    **dict.fromkeys(("_softmax", "softmax"), "probabilities"),
    **dict.fromkeys(("_log_softmax", "log_softmax"), "logs"),
}
_CHANGES: dict[tuple[str, Kind], Kind] = {
    ("log", "probabilities"): "logs",
    ("exp", "logs"): "probabilities",
    ("exp", "probabilities"): "exp of probabilities",
}
_GUARDS = {"add", "clamp", "clamp_min"}
_KEEP_KIND = {*_GUARDS, "sub", "mul", "div", "masked_fill", "where"}
_PRODUCTS = {"mv", "mm", "bmm", "matmul"}
_MIN_ATOMS = 5
_PICKS = "picks from"


class _Normaliser(NamedTuple):
    entry: Entry
    """The operation that names the axes."""
    given: torch.Tensor
    gives: Kind
    takes_logits: bool


class _Carried(NamedTuple):
    """What is known of a tensor that came from a normaliser."""

    axis: int | None
    """Where the normalised axis now is, if it can be told."""
    kind: Kind
    scaled: bool = False


def _normaliser(flow: Flow, entry: Entry) -> _Normaliser | None:
    """Recognises a softmax, x − logsumexp(x), x − log Σ exp(x) and x / Σ x."""
    name = entry.op.name
    if name in SOFTMAXES:
        return _Normaliser(entry, entry.args[0], SOFTMAXES[name], True)
    if name not in ("sub", "div") or len(entry.inputs) != 2:
        return None

    def guards(each: Entry) -> bool:
        return reshapes(each) or (each.op.name in _GUARDS and len(each.inputs) == 1)

    given, total = entry.args[0], flow.origin(entry.args[1], entry, guards)
    if total is None:
        return None
    if name == "div" and total.op.name == "sum" and total.args[0] is given:
        maker = flow.origin(given, entry)
        is_softmax = maker is not None and maker.op.name == "exp"
        return _Normaliser(total, given, "probabilities" if is_softmax else "other", False)
    if name == "sub" and total.op.name == "logsumexp" and total.args[0] is given:
        return _Normaliser(total, given, "logs", True)
    if name == "sub" and total.op.name == "log":
        total = flow.origin(total.args[0], total, guards)
        power = flow.source(total.args[0], total) if total and total.op.name == "sum" else None
        if total and power and power.op.name == "exp" and power.args[0] is given:
            return _Normaliser(total, given, "logs", True)
    return None


def follow_odd_axes(flow: Flow, update: Update) -> Verdicts:
    """Follows each softmax along another axis than the last all the way to the loss."""
    entries = [entry for entry in update.entries if entry.outputs]
    softmaxes = ((place, e) for place, e in enumerate(entries) if e.op.name in SOFTMAXES)
    odd = {
        (e.site.key, e.outputs[0].requires_grad): place  # A target may be used in another way.
        for place, e in softmaxes
        if reduced_axes(e)[0] < e.args[0].dim() - 1
    }
    for place in odd.values():
        yield from follow_normaliser(flow, entries[place], entries[place + 1 :])


def follow_normaliser(flow: Flow, start: Entry, later: list[Entry] | None = None) -> Verdicts:
    """Judges each use of the result, if `start` normalises."""
    first = _normaliser(flow, start)
    if first is None or first.given.numel() < 2:
        return
    axes, shape = reduced_axes(first.entry), first.given.shape
    long = [axis for axis in axes if shape[axis] > 1]
    # A total over several axes is harmless if the rows are normalised again, as a draw does.
    overall = len(long) > 1
    is_joint = overall and len(axes) < len(shape)  # as over the cells of a board
    carried = {
        id(start.outputs[0]): _Carried(long[0] if long and not is_joint else None, first.gives)
    }
    for entry in later or flow.after(start):
        tensor = next((each for each in entry.inputs if id(each) in carried), None)
        if tensor is None:
            continue
        state = carried[id(tensor)]
        if (again := _normaliser(flow, entry)) and again.given is tensor:
            if fault := _mistaken_kind(flow, first, again, entry, state):
                yield fault
            kind = state.kind if again.gives == "other" else again.gives
            carried[id(entry.outputs[0])] = _Carried(None if overall else state.axis, kind)
            continue
        if use := _use(flow, entry, tensor, state) or _averages(flow, first, entry, tensor, state):
            draws = entry.op.name == "multinomial"
            if use.axis == state.axis:
                yield _raw_scores(flow, first, start) if draws else None
            elif (not long or state.axis in use.across) and (use.verb == _PICKS or not overall):
                yield _wrong_axis(flow, first, start, entry, use.verb, tensor.shape[use.axis])
            continue
        for output in entry.outputs:
            if following := _carry(flow, entry, tensor, output, state):
                carried[id(output)] = following
            else:
                carried.pop(id(output), None)


def _carry(
    flow: Flow, entry: Entry, tensor: torch.Tensor, output: torch.Tensor, state: _Carried
) -> _Carried | None:
    name, axis = entry.op.name, state.axis
    if name in ("stack", "cat"):
        added = entry.args[1] % output.dim() if len(entry.args) > 1 else 0
        moves = name == "stack" and axis is not None and added <= axis
        return state._replace(axis=axis if axis is None else axis + moves)
    if reshapes(entry):
        return state._replace(axis=None if axis is None else _moved(entry, tensor, output, axis))
    if not elementwise(entry) or output.shape != tensor.shape or not output.is_floating_point():
        return None
    for other in entry.inputs:
        if other is not tensor and other.numel() == tensor.numel():
            maker = flow.origin(other, entry)
            is_gumbel = name in ("add", "sub") and maker and maker.op.name in ("neg", "log")
            if not (is_gumbel or _is_mask(flow.read(other, entry))):
                return None
    if name in _KEEP_KIND:
        factors = [value for value in entry.args if value is not tensor and name in ("mul", "div")]
        scales = any(not torch.is_tensor(f) and f != 1 for f in factors) or any(
            torch.is_tensor(f) and f.numel() < tensor.numel() for f in factors
        )
        return state._replace(scaled=state.scaled or scales)
    kind = _CHANGES.get((name, state.kind))
    return state._replace(kind=kind or "other") if kind or name in ("log", "neg") else None


def _is_mask(values: torch.Tensor | None) -> bool:
    if values is None or not values.is_floating_point():
        return values is not None
    return bool(((values == values.min()) | (values == values.max())).all())


def _moved(entry: Entry, tensor: torch.Tensor, output: torch.Tensor, axis: int) -> int | None:
    """The output's axis that holds the input's, which is told from their strides."""
    if output.dim() == tensor.dim() and entry.op.name.startswith(("slice", "split", "narrow")):
        return axis if output.shape[axis] > 1 else None
    if not entry.op.view and output.shape == tensor.shape:
        return axis
    step, length = tensor.stride(axis), tensor.shape[axis]
    for place, (stride, size) in enumerate(zip(output.stride(), output.shape, strict=True)):
        if size > 1 and 0 < stride <= step and step * length <= stride * size:
            return place
    return None


class _Use(NamedTuple):
    """An operation that takes one axis of a tensor for the outcomes of a distribution."""

    verb: str
    axis: int
    across: list[int]
    """The axes along which it treats rows as separate distributions."""


def _use(flow: Flow, entry: Entry, tensor: torch.Tensor, state: _Carried) -> _Use | None:
    name, last = entry.op.name, tensor.dim() - 1
    use = None
    if last < 0:
        return None
    if name == "multinomial":
        use = _Use("draws from", last, list(range(last)))
    elif name == "gather" and tensor is entry.args[0]:
        use = _picks(flow, entry, entry.args[2], entry.args[1] % tensor.dim())
    elif name == "nll_loss_forward" and last == 1:
        use = _picks(flow, entry, entry.args[1], 1)
    elif name == "index" and tensor is entry.args[0]:
        use = _indexes(flow, entry, tensor)
    elif name in _PRODUCTS and tensor is entry.args[0] and state.kind == "probabilities":
        column = entry.args[1]
        is_column = column.numel() == tensor.shape[-1] and not column.requires_grad
        if is_column and (values := flow.read(column, entry)) is not None:
            use = _weighs(values.flatten(), tensor, state)
    elif name == "mul" and len(entry.inputs) == 2 and state.kind != "other":
        other = entry.inputs[entry.inputs[0] is tensor]
        if not other.requires_grad and (values := flow.read(other, entry)) is not None:
            use = _weighs(values, tensor, state)
    return use if use and tensor.shape[use.axis] > 1 else None


def _averages(
    flow: Flow, first: _Normaliser, entry: Entry, tensor: torch.Tensor, state: _Carried
) -> _Use | None:
    """Σ p × value over a layer's outputs, as in an entropy or a soft value, where p adds up to 1
    along another axis. Attention is summed along the axis that it was normalised on.
    """
    last, width = tensor.dim() - 1, first.given.shape[-1]
    if entry.op.name != "mul" or state.kind != "probabilities" or state.axis in (None, last):
        return None
    if [read.shape for read in entry.inputs] != [tensor.shape] * 2 or tensor.shape[-1] != width:
        return None
    layer = flow.origin(first.given, first.entry, elementwise)
    if not (layer and flow.is_layer(layer) and layer.outputs[0].shape[-1] == width > 1):
        return None
    if first.given.stride(-1) != 1 or reduced_axes(first.entry) == [first.given.dim() - 1]:
        return None
    readers = flow.descendants(entry, flow.after(entry), lambda each: each.op.name == "neg")
    total = next((reader for reader in readers if reader.op.name != "neg"), None)
    if total and total.op.name == "sum" and reduced_axes(total) == [last]:
        return _Use("takes an expectation over", last, list(range(last)))
    return None


def _picks(flow: Flow, entry: Entry, index: torch.Tensor, axis: int) -> _Use | None:
    """An index that is the same all along an axis picks whole distributions, as C51 does."""
    maker, values = flow.origin(index, entry), flow.read(index, entry)
    if values is None or not values.numel() or (maker and maker.op.name in ("topk", "sort")):
        return None
    if axis < values.dim() and values.shape[axis] > 1:
        return _Use(_PICKS, axis, [])
    return _Use(_PICKS, axis, _varying(values))


def _varying(index: torch.Tensor) -> list[int]:
    """The axes along which it picks by choice: neither one column, nor a diagonal."""
    flat = index.flatten()
    if len(flat) > 1 and _counts_up(flat):
        return []
    return [axis for axis in range(index.dim()) if (index != index.narrow(axis, 0, 1)).any()]


def _counts_up(index: torch.Tensor) -> bool:
    return torch.equal(index.flatten().long().cpu(), torch.arange(index.numel(), device="cpu"))


def _indexes(flow: Flow, entry: Entry, tensor: torch.Tensor) -> _Use | None:
    """`tensor[rows, actions]`, where `rows` counts through the batch."""
    given = [flow.read(index, entry) for index in entry.args[1] if index is not None]
    if len(given) != 2 or len(entry.args[1]) != 2:
        return None
    rows, chosen = given
    if rows is None or chosen is None or rows.numel() != len(tensor) or not _counts_up(rows):
        return None
    return _Use(_PICKS, 1, [0] if chosen.numel() and _varying(chosen) else [])


def _weighs(values: torch.Tensor, tensor: torch.Tensor, state: _Carried) -> _Use | None:
    """A product with one-hot actions, or with the evenly spaced support of a value distribution."""
    last = tensor.dim() - 1
    if last < 1 or values.dim() == 0 or values.shape[-1] != tensor.shape[-1]:
        return None
    if values.shape == tensor.shape and _is_mask(values) and (values.sum(-1) == 1).all():
        return _Use(_PICKS, last, _varying(values.float().argmax(-1)))
    if state.kind == "probabilities" and values.numel() == values.shape[-1] >= _MIN_ATOMS:
        gaps = values.flatten().float().diff()
        if gaps.min() > 0.99 * gaps.max() > 0:
            return _Use("takes an expectation over", last, list(range(last)))
    return None


def _wrong_axis(
    flow: Flow, first: _Normaliser, start: Entry, entry: Entry, verb: str, count: int
) -> Fault | None:
    axes, shape = reduced_axes(first.entry), list(first.given.shape)
    along = f"axis {axes[0]}" if len(axes) == 1 else "all axes at once"
    message = (
        f"A tensor of shape {shape} is normalised along {along}, but {entry.site.label} "
        f"{verb} another axis, of {count:,} outcomes."
    )
    evidence: dict[str, object] = {"axes": axes, "shape": shape, "used": entry.site.describe()}
    outcomes = [a for a, n in enumerate(shape) if n == count and axes != [a]]
    if outcomes and (values := flow.result(start)) is not None:
        sums = (values.float().exp() if first.gives == "logs" else values).sum(outcomes[-1])
        if (sums - 1).abs().max() < 1e-4:  # Rows and columns were both normalised.
            return None
        low, high = float(sums.min()), float(sums.max())
        evidence["sums"] = [low, high]
        total = f"{low:.3g}" if f"{low:.3g}" == f"{high:.3g}" else f"{low:.3g} to {high:.3g}"
        message += f" Their probabilities add up to {total}, not to 1."
    alone = all(shape[axis] == 1 for axis in axes)
    message += " Each is 1, whatever the network says." if alone else " Each row depends on others."
    fix = "Normalise along the axis of the outcomes, which is usually dim=-1."
    return Fault("axis", "error", message, fix, first.entry.site, evidence)


def _mistaken_kind(
    flow: Flow, first: _Normaliser, again: _Normaliser, entry: Entry, state: _Carried
) -> Fault | None:
    """Judges what a second normaliser is given."""
    made, site = first.entry.site, again.entry.site
    evidence: dict[str, object] = {"made": made.describe()}
    count = math.prod(again.given.shape[axis] for axis in reduced_axes(again.entry))
    if count < 2:
        return None
    if state.kind == ("probabilities" if again.takes_logits else "exp of probabilities"):
        message = f"The probabilities from {made.label} are used as logits."
        if state.scaled:
            message += " They are scaled first, but that only sets how sure the result can be."
        else:
            evidence["highest_probability"] = most = math.e / (math.e + count - 1)
            message += (
                f" They differ by at most 1, so none of the {count:,} outcomes can ever get a "
                f"probability above {most:.2g}."
            )
        fix = "Pass the scores from before the softmax, or pass these as probabilities."
        severity: Severity = "warning" if state.scaled else "error"
        return Fault("logits", severity, message, fix, site, evidence, made)
    if state.kind == "logs" and not again.takes_logits:
        values = flow.read(again.given, entry)
        if values is not None and values.max() <= 0:
            message = (
                f"The log-probabilities from {made.label} are used as probabilities. Dividing them "
                f"by their sum hides the sign, and makes the likeliest of the {count:,} outcomes "
                "the least likely."
            )
            fix = "Pass them as logits, or take their exp() first."
            return Fault("probabilities", "error", message, fix, site, evidence, made)
    return None


def _raw_scores(flow: Flow, first: _Normaliser, start: Entry) -> Fault | None:
    """Judges whether what is drawn from is a linear layer's output, divided by its sum."""
    layer = flow.origin(first.given, start)
    if first.takes_logits or layer is None or not flow.is_layer(layer):
        return None
    message = (
        f"The raw outputs of the layer at {layer.site.label} are used as probabilities. That works "
        "only while all of a row have the same sign."
    )
    fix = "Pass them as logits, or take their softmax first."
    return Fault("probabilities", "warning", message, fix, first.entry.site, {})


def judge_binary_logits(flow: Flow, entry: Entry) -> Verdicts:
    """Judges whether a sigmoid, or a Bernoulli's log-probability, is given a sigmoid's result."""
    maker = flow.origin(entry.args[0], entry)
    if maker and maker.op.name == "sigmoid":
        message = (
            f"The probabilities from {maker.site.label} are used as logits, so the result is "
            "always between 0.5 and 0.73."
        )
        fix = "Pass the scores from before the sigmoid, or pass these as probabilities."
        yield Fault("logits", "error", message, fix, entry.site, {"made": maker.site.describe()})
