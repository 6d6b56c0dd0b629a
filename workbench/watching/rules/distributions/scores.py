"""Judges what a policy gradient takes for the log-probability of an action."""

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.backends.torch.update import Update
from workbench.watching.rules.distributions.checks import Fault, Verdicts
from workbench.watching.rules.distributions.flow import (
    PICKS,
    REDUCTIONS,
    Flow,
    elementwise,
    fit,
    numbers_in,
    reduced_axes,
    reshapes,
)
from workbench.watching.rules.distributions.formulas import (
    FORMS,
    Formula,
    squared_gap,
    stages,
    trials,
)


def judge_joint_densities(flow: Flow, update: Update) -> Verdicts:
    """Judges each reduction of a Gaussian's log-density that makes a policy's log-probability."""
    for entry in update.entries:
        if entry.op.name not in (*REDUCTIONS, "select") or not entry.outputs[0].requires_grad:
            continue
        given = entry.args[0]
        if given.dim() < 2 or given.shape[-1] < 2 or reduced_axes(entry) != [given.dim() - 1]:
            continue
        density = flow.source(given, entry)
        if density and flow.is_gaussian_density(density) and _scores_actions(flow, update, entry):
            alone = entry.op.name == "select" and update.readers(density) == update.readers(entry)
            partial = alone or averages_actions(update, entry, given.shape[-1])
            yield partial_density(entry) if partial else None


def _scores_actions(flow: Flow, update: Update, entry: Entry) -> bool:
    """Whether it goes into a ratio, or is weighted by advantages, as no model's likelihood is."""
    for reader in update.readers(entry):
        if reader.op.name == "neg" and _scores_actions(flow, update, reader):
            return True
        if reader.op.name == "sub" and any(r.op.name == "exp" for r in update.readers(reader)):
            return True
        for other in reader.inputs if reader.op.name == "mul" else ():
            weights = None if other.requires_grad else flow.read(other, reader)
            if weights is not None and weights.is_floating_point():
                return bool(weights.min() < 0) and weights.numel() > 1
    return False


def averages_actions(update: Update, entry: Entry, width: int) -> bool:
    """Whether it is a mean over the last axis that is neither undone, nor part of a loss's mean."""
    if entry.op.name != "mean" or width < 2 or entry.args[0].shape[-1:] != (width,):
        return False
    undone = (r.op.name in REDUCTIONS or width in numbers_in(r) for r in update.readers(entry))
    return reduced_axes(entry) == [entry.args[0].dim() - 1] and not any(undone)


def partial_density(entry: Entry) -> Fault:
    width = entry.args[0].shape[-1]
    if entry.op.name == "mean":
        message = (
            f"The log-probabilities of an action's {width} dimensions are averaged. That is "
            f"1/{width} of the action's own, so a clip range, a KL or an entropy that is taken "
            f"from it is off by a factor of {width}."
        )
    else:
        message = (
            f"Only one of an action's {width} dimensions is in its log-probability, so the others "
            "do not learn from their advantage."
        )
    fix = "Sum them over the last axis."
    return Fault("joint", "warning", message, fix, entry.site, {"dimensions": width})


def judge_gaussian_terms(flow: Flow, update: Update) -> Verdicts:
    """Judges each Gaussian log-density whose deviation learns, by the sizes of its two terms."""
    for square in update.entries:
        gap = squared_gap(flow, square) if square.outputs[0].requires_grad else None
        later = stages(flow, square) if gap else ()
        found = [(f.result, size) for f in later if gap and (size := _log_term(f, gap)) is not None]
        if any(abs(size - 1) < 0.02 for _, size in found):
            yield None
        elif found and any(_scores_actions(flow, update, result) for result, _ in found):
            size = found[-1][1]
            first = next(result for result, each in found if abs(each - size) < 0.02)
            has = f"{-size:.3g} × log σ" if abs(size) > 0.02 else "no term for its deviation σ"
            message = (
                f"This Gaussian log-probability has {has} beside -(action - mean)² / 2σ², where "
                "a density has -log σ. So σ is pushed one way, whatever the action was."
            )
            fix = "Use -(action - mean)² / (2σ²) - log σ - log(2π) / 2, or Normal.log_prob."
            yield Fault("gaussian", "error", message, fix, first.site, {"log_deviation": -size})


def _log_term(formula: Formula, gap: Entry) -> float | None:
    """If it is a multiple of gap² / 2σ² + c log σ + constant, for a σ that learns: that c."""
    deviation, distance = 1 + 0.4 * trials(1.0), trials(3.7)
    front = next((each for each in formula.inputs([gap]) if gap in each and len(each) == 2), None)
    if front is None or not formula.learns(spread := (front - {gap}).pop()):
        return None
    for form, _ in FORMS:
        result = formula({gap: distance, spread: form(deviation)})
        if result is not None and result.shape == distance.shape:
            sizes, left = fit(result, (distance / deviation).square() / 2, deviation.log())
            if left < 2e-3 and abs(sizes[0]) > 0.1 * abs(sizes[1]):
                return sizes[1] / sizes[0]
    return None


def judge_weighted_picks(flow: Flow, update: Update) -> Verdicts:
    """Judges whether what advantages weight is an action's probability, or its logarithm."""

    def keeps_values(entry: Entry) -> bool:
        return reshapes(entry) or entry.op.name in ("neg", "stack", "cat")

    def picks(entry: Entry) -> bool:
        return keeps_values(entry) or entry.op.name in PICKS

    for product in update.entries:
        if product.op.name != "mul" or not product.outputs[0].requires_grad:
            continue
        learning = [tensor for tensor in product.inputs if tensor.requires_grad]
        if len(learning) != 1:
            continue
        path = flow.behind([flow.source(learning[0], product)], picks, 24)
        softmax = next((entry for entry in path if entry.op.name == "_softmax"), None)
        pick = next((e for e in path if softmax and _takes_one_outcome(e, softmax)), None)
        if softmax and pick and _weighs_by_gain(flow, update, product):
            mean = flow.result(pick)
            size = f", here {float(mean.abs().mean()):.2g} on average" if mean is not None else ""
            message = (
                f"The policy gradient weights the action's probability, from {softmax.site.label}, "
                f"not its logarithm. That scales each sample by its probability{size}, so likely "
                "actions win over better ones."
            )
            fix = "Take log_softmax, or the log of the probability."
            yield Fault("logarithm", "warning", message, fix, pick.site, {}, softmax.site)


def _takes_one_outcome(entry: Entry, softmax: Entry) -> bool:
    outcomes = softmax.args[0].shape[softmax.args[1]]
    picks = entry.op.name in (*PICKS, "select") and entry.args[0].shape[-1:] == (outcomes,)
    if entry.op.name == "select":  # One column of a whole batch is no choice of actions.
        return picks and entry.args[0].numel() == outcomes
    return picks and entry.outputs[0].numel() * outcomes == entry.args[0].numel()


def _weighs_by_gain(flow: Flow, update: Update, product: Entry) -> bool:
    """Whether the product is only added up into the loss, and its weight is no importance ratio."""
    adding = ("neg", "add", "sub", "mul", "stack", "cat", *REDUCTIONS)
    for entry in flow.descendants(product, update.entries, lambda each: True):
        by_number = entry.op.name == "div" and not any(t.dim() for t in entry.inputs[1:])
        if not (by_number or reshapes(entry) or entry.op.name in adding):
            return False
    weights = [flow.source(t, product) for t in product.inputs if not t.requires_grad]
    divisions = (
        e
        for e in flow.behind(weights, elementwise, 12)
        if e.op.name in ("div", "reciprocal", "exp")
    )
    return not any(e.inputs[-1].numel() > 1 for e in divisions)
