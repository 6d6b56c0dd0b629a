"""Finds terms of an actor's loss that can send no gradient to the actor."""

from collections.abc import Iterable, Iterator

import torch

from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.backends.torch.update import Update
from workbench.watching.rules.distributions.checks import Fault, Verdicts
from workbench.watching.rules.distributions.flow import (
    GAUSSIAN_DRAWS,
    LOG_SQRT_2PI,
    PRODUCTS,
    Flow,
    numbers_in,
    per_sample,
    reshapes,
)

_ADDITIVE = {
    *("add", "sub", "rsub", "neg", "sum", "mean", "cat", "stack"),
    *("min", "max", "minimum", "maximum", "amin", "amax"),
}
_MAX_ENTRIES = 2000


def judge_terms(flow: Flow, update: Update, stepping: list[torch.Tensor], since: int) -> Verdicts:
    """Judges the critic's value and the entropy in a loss.

    `stepping` are the weights that are about to learn from the loss, and `since` is the index
    on the tape at which they last did.
    """
    ours = set(map(memory_of, stepping))

    def is_ours(entry: Entry) -> bool:
        return not ours.isdisjoint(map(memory_of, flow.weights_of(entry)))

    def is_recent(entry: Entry) -> bool:
        return entry.index >= since and not entry.op.moves and not is_ours(entry)

    additive = _added_terms(flow, update)
    critics = [entry for entry in additive if flow.is_layer(entry) and not is_ours(entry)]
    reached = _with_gradient(flow, additive[:1])
    for cut in _detached_entropies(flow, additive, reached, bool(critics)):
        if any(map(is_ours, _with_gradient(flow, [flow.source(cut.args[0], cut)]))):
            yield _idle_entropy(update, cut)
    if not critics:
        return
    behind_critics = _with_gradient(flow, [critic for critic in critics if critic in reached])
    if any(map(is_ours, behind_critics)):
        yield None
        return
    if _has_other_use(flow, update, critics, additive) or _has_action(flow, behind_critics):
        return
    past = [e for e in flow.behind(critics, is_recent, _MAX_ENTRIES) if e.index >= since]
    actor = max(filter(is_ours, past), key=lambda entry: entry.index, default=None)
    if actor:
        cut = _cut(flow, actor, [*past, *additive])
        how = "is detached" if cut.op.name == "detach" else "is computed without gradients"
        what = "The critic's value" if cut in additive else "The action"
        why = f"{what} {'is drawn without a gradient' if cut.op.draws else how} on this line"
        fix = "Draw with rsample(), and give the critic that action with no detach() or no_grad()."
    elif any(map(is_ours, _with_gradient(flow, _scaled_noise(flow, reached)))):
        users = (e for e in additive if e.index > critics[0].index and e.site.module is None)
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


def _detached_entropies(
    flow: Flow, additive: list[Entry], reached: list[Entry], has_critic: bool
) -> Iterator[Entry]:
    """The `detach` of each entropy that is added to the loss as a mere constant.

    Beside a critic's value, a Gaussian's log-probability stands for the entropy, unless another one
    is there for it to be compared with.
    """
    live = set(reached)
    sums = [entry for entry in additive if entry in live and entry.op.name in ("add", "sub")]
    constants = [
        flow.source(t, entry) for entry in sums for t in entry.inputs if not t.requires_grad
    ]
    for cut in flow.behind(
        constants, lambda entry: entry in additive and entry.op.name != "detach"
    ):
        if cut.op.name != "detach" or flow.origin(cut.args[0], cut) in (None, *live):
            continue
        formula = flow.behind([cut], per_sample, 24)
        scored = has_critic and any(map(flow.is_gaussian_density, formula))
        scored = scored and not any(flow.is_gaussian_density(e) for e in additive if e in live)
        if scored or any(_is_entropy(flow, entry) for entry in formula[:8]):
            yield cut


def _is_entropy(flow: Flow, entry: Entry) -> bool:
    """Whether it has the constant of a Gaussian's entropy, or is p × log p."""
    if any(abs(number - 0.5 - LOG_SQRT_2PI) < 1e-3 for number in numbers_in(entry)):
        return True
    if entry.op.name != "mul" or len(entry.inputs) != 2:
        return False
    one, other = (flow.read(tensor, entry) for tensor in entry.inputs)
    if one is None or other is None or (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    pairs = ((one, other), (other, one)) if one.is_floating_point() else ()
    return any(torch.allclose(p.abs(), logged.exp(), atol=1e-4) for p, logged in pairs)


def _idle_entropy(update: Update, cut: Entry) -> Fault:
    message = (
        f"The entropy's term of the loss at {update.site.label} is detached on this line. It "
        "changes the loss's value, but its gradient is exactly 0, so nothing keeps the policy wide."
    )
    fix = "Leave out the detach(), or the term."
    return Fault("entropy", "warning", message, fix, cut.site, {"loss": update.site.describe()})


def _with_gradient(flow: Flow, entries: Iterable[Entry | None]) -> list[Entry]:
    """The part of their ancestry that their gradient reaches."""

    def has_gradient(each: Entry) -> bool:
        return any(output.requires_grad for output in each.outputs)

    return list(filter(has_gradient, flow.behind(entries, has_gradient, _MAX_ENTRIES)))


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
    in_order = sorted(set(past), key=lambda entry: entry.index)
    for entry in flow.descendants(actor, in_order, lambda each: True):
        if any(t.requires_grad for t in entry.inputs) and not entry.outputs[0].requires_grad:
            return entry
    return actor


def _scaled_noise(flow: Flow, entries: list[Entry]) -> list[Entry]:
    """The products with Gaussian noise among them, as in a reparameterised sample."""

    def is_noise(tensor: torch.Tensor) -> bool:
        draw = flow.draw_of(tensor)
        return draw is not None and draw.op.name in GAUSSIAN_DRAWS

    return [
        entry for entry in entries if entry.op.name == "mul" and any(map(is_noise, entry.inputs))
    ]


def _has_action(flow: Flow, reached: list[Entry]) -> bool:
    """Whether a critic's gradient goes into an action, whose actor has another optimiser."""
    joined = (
        flow.origin(t, entry) for entry in reached if entry.op.name == "cat" for t in entry.inputs
    )
    squashed = any(part and part.op.name == "tanh" and part in reached for part in joined)
    return squashed or bool(_scaled_noise(flow, reached))
