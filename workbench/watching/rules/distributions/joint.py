"""Finds a Gaussian action's log-probability that is not the sum over all its dimensions."""

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.backends.torch.update import Update
from workbench.watching.rules.distributions.checks import Fault, Verdicts
from workbench.watching.rules.distributions.flow import REDUCTIONS, Flow, numbers_in, reduced_axes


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
    """Whether it goes into a ratio, or is weighted by advantages. A model's likelihood does not."""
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
