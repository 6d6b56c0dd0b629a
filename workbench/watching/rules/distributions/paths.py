"""Finds a critic's value in an actor's loss that can send no gradient to the actor."""

import torch

from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.backends.torch.update import Update
from workbench.watching.rules.distributions.checks import Fault, Verdicts
from workbench.watching.rules.distributions.flow import GAUSSIAN_DRAWS, PRODUCTS, Flow, reshapes

_ADDITIVE = {
    *("add", "sub", "rsub", "neg", "sum", "mean", "cat", "stack"),
    *("min", "max", "minimum", "maximum", "amin", "amax"),
}
_MAX_ENTRIES = 2000


def judge_critic_terms(
    flow: Flow, update: Update, stepping: list[torch.Tensor], since: int
) -> Verdicts:
    """`stepping` are the weights that are about to learn from the loss, and `since` is the index
    on the tape at which they last did.
    """
    ours = set(map(memory_of, stepping))

    def is_ours(entry: Entry) -> bool:
        return not ours.isdisjoint(map(memory_of, flow.weights_of(entry)))

    def is_recent(entry: Entry) -> bool:
        return entry.index >= since and not entry.op.moves and not is_ours(entry)

    additive = _added_terms(flow, update)
    critics = [entry for entry in additive if flow.is_layer(entry) and not is_ours(entry)]
    if not critics:
        return
    if any(is_ours(entry) for c in critics for entry in _with_gradient(flow, c)):
        yield None
        return
    if _has_other_use(flow, update, critics, additive):
        return
    past = [e for e in flow.behind(critics, is_recent, _MAX_ENTRIES) if e.index >= since]
    actor = max(filter(is_ours, past), key=lambda entry: entry.index, default=None)
    if actor:
        cut = _cut(flow, actor, past)
        how = "is computed without gradients"
        if cut.op.draws or cut.op.name == "detach":
            how = "is drawn without a gradient" if cut.op.draws else "is detached"
        why = f"The action {how} on this line"
        fix = "Draw with rsample(), and give the critic that action with no detach() or no_grad()."
    elif _reparameterises(flow, update):
        users = (e for e in reversed(additive) if e.index > critics[0].index and not e.site.module)
        cut = min(users, key=lambda entry: entry.index, default=critics[0])
        why = "The critic is not given the action that the actor has just drawn"
        fix = "Give the critic the actor's new action, not a stored one."
    else:
        return
    message = (
        f"{why}, so the critic's term of the loss at {update.site.label} has a gradient of exactly "
        "0 for the actor. Nothing moves the actor towards better actions."
    )
    yield Fault("detached", "error", message, fix, cut.site, {"loss": update.site.describe()})


def _added_terms(flow: Flow, update: Update) -> list[Entry]:
    """The operations that only add up and scale the loss, and those that make its terms."""
    found = [maker] if (maker := update.entries[-1] if update.entries else None) else []
    seen = set(found)
    for entry in found:
        name, operands = entry.op.name, entry.inputs
        if name in ("mul", "div"):
            # A factor of something that has a gradient is its weight, and no term of its own.
            weighs = any(t.requires_grad and t.numel() > 1 for t in operands)
            operands = [
                t for t in operands[: 1 if name == "div" else 2] if t.requires_grad >= weighs
            ]
        elif not (name in _ADDITIVE or reshapes(entry)):
            continue
        for source in (flow.source(tensor, entry) for tensor in operands):
            if source and source not in seen:
                seen.add(source)
                found.append(source)
    return found


def _with_gradient(flow: Flow, entry: Entry) -> list[Entry]:
    """The part of its ancestry that its gradient reaches."""

    def has_gradient(each: Entry) -> bool:
        return any(output.requires_grad for output in each.outputs)

    return list(filter(has_gradient, flow.behind([entry], has_gradient, _MAX_ENTRIES)))


def _has_other_use(flow: Flow, update: Update, critics: list[Entry], additive: list[Entry]) -> bool:
    """Whether the loss also trains the critic, as CQL's does, or weights a score by its value."""
    weights = {memory_of(weight) for critic in critics for weight in flow.weights_of(critic)}
    for entry in update.entries:
        other = (
            entry.op.name in PRODUCTS and entry not in critics and entry.outputs[0].requires_grad
        )
        if other and not weights.isdisjoint(map(memory_of, flow.weights_of(entry))):
            return True
    for critic in critics:
        for entry in flow.descendants(critic, update.entries, lambda each: True):
            learns = entry.outputs[0].requires_grad
            batched = [tensor for tensor in entry.inputs if tensor.numel() > 1]
            if learns and (entry not in additive or (entry.op.name == "mul" and len(batched) > 1)):
                return True
    return False


def _cut(flow: Flow, actor: Entry, past: list[Entry]) -> Entry:
    """The operation after the actor's last layer that drops the gradient; else that layer."""
    in_order = sorted(past, key=lambda entry: entry.index)
    for entry in flow.descendants(actor, in_order, lambda each: True):
        if any(t.requires_grad for t in entry.inputs) and not entry.outputs[0].requires_grad:
            return entry
    return actor


def _reparameterises(flow: Flow, update: Update) -> bool:
    """Whether the loss has Gaussian noise that is scaled by something which learns."""
    products = (e for e in update.entries if e.op.name == "mul" and e.outputs[0].requires_grad)
    draws = (flow.draw_of(tensor) for entry in products for tensor in entry.inputs)
    return any(draw and draw.op.name in GAUSSIAN_DRAWS for draw in draws)
