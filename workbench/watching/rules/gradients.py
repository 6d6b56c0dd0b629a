"""Finds parameters in an optimiser that never get a gradient, or only zeros."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from workbench.core.checks import Check
from workbench.core.findings import Severity
from workbench.watching.backends.torch.backward import BackwardTrace, op_name
from workbench.watching.backends.torch.models import Models
from workbench.watching.backends.torch.optimisers import OptimiserRecord, gradient_of
from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.backends.torch.tensors import WeightSample, measurable
from workbench.watching.backends.torch.update import Update
from workbench.watching.events import Finish, Gradients, OptimiserDropped, Review, TargetNetwork, on
from workbench.watching.rule import Rule
from workbench.watching.sites import Site

MISSING = Check(
    code="grad.missing",
    severities=("error", "warning", "note"),
    commands=("watch", "train"),
    summary="A parameter in an optimiser never learns.",
    explanation="""
        It had no gradient over 5 steps or more, or only zeros over 8 or more, and nothing else
        moved it. The finding blames the `detach`, the `rsample` or whatever else cut the gradient.

        It is a warning behind a clamp or a gate, which may rest on purpose, and when the loss was
        always 0. It is a note for a bias that cancels in a difference or a softmax.
    """,
    bad="loss = -(torch.tensor(log_probs, requires_grad=True) * returns).mean()",
    good="loss = -(torch.stack(log_probs) * returns).mean()",
    unchecked="no optimiser took enough steps",
    matters_with="optimiser",
)

# Delayed updates skip a few steps, and a layer that starts at zero blocks those before it for one.
STEPS_FOR_NONE, STEPS_FOR_ZERO = 5, 8
STEPS_TO_SHOW = 64
_DIAGNOSES = 3


class _Cause(NamedTuple):
    why: str
    fix: str
    site: Site | None = None
    severity: Severity = "error"


@dataclass
class _Idle:
    """A weight that has not had a gradient yet."""

    weight: torch.Tensor
    name: str
    sample: WeightSample
    steps: int = 0
    zeros: bool = False


@dataclass
class _History:
    """What one optimiser's steps have shown."""

    models: Models
    idle: dict[int, _Idle] = field(default_factory=dict)
    causes: dict[bool, _Cause] = field(default_factory=dict)
    """By whether the gradients are zeros, and not missing."""
    diagnoses: int = 0
    any_loss: bool = False
    seen_at: int = 0


class MissingGradients(Rule):
    """Counts the steps at which a weight has no gradient, and looks on the tape for the cause."""

    checks = (MISSING,)

    def setup(self) -> None:
        self._histories: dict[OptimiserRecord, _History] = {}
        self._target_memories: set[int] = set()

    @on(TargetNetwork)
    def see_target_network(self, network: TargetNetwork) -> None:
        self._target_memories |= network.memories

    @on(Gradients)
    def see_gradients(self, event: Gradients) -> None:
        record, models = event.record, event.models
        if record.steps >= STEPS_FOR_NONE and record.weights:
            self.mark_checked()
        if record.all_learn == len(record.weights) and record not in self._histories:
            return
        history = self._histories.setdefault(record, _History(models))
        history.any_loss |= event.loss != 0
        # The hooks rest only while no further weight gets a gradient.
        steps, history.seen_at = max(1, record.steps - history.seen_at), record.steps
        for weight in record.weights:
            if weight in models.learning:
                history.idle.pop(id(weight), None)
            elif weight.requires_grad:
                if id(weight) not in history.idle:
                    name = str(models.name(weight))
                    history.idle[id(weight)] = _Idle(weight, name, WeightSample(weight))
                history.idle[id(weight)].steps += steps if history.idle[id(weight)].steps else 1
                history.idle[id(weight)].zeros |= gradient_of(weight) is not None
        if history.idle and event.update and event.trace and history.diagnoses < _DIAGNOSES:
            history.diagnoses += 1
            for zeros, group in _groups(history).items():
                weights = [idle.weight for idle in group]
                history.causes[zeros] = (
                    _why_zero(weights, event.trace)
                    if zeros
                    else _why_none(weights, event.update, event.trace)
                )
        if not history.idle:
            self._judge(record, self._histories.pop(record))
        elif record.steps % STEPS_TO_SHOW == STEPS_TO_SHOW - 1:
            self._judge(record, history)

    @on(OptimiserDropped)
    def forget(self, event: OptimiserDropped) -> None:
        if history := self._histories.pop(event.record, None):
            self._judge(event.record, history)

    @on(Review)
    @on(Finish)
    def finish(self, event: Finish | Review) -> None:
        for record, history in list(self._histories.items()):
            self._judge(record, history)

    def _judge(self, record: OptimiserRecord, history: _History) -> None:
        groups = _groups(history)
        for zeros, needed in ((False, STEPS_FOR_NONE), (True, STEPS_FOR_ZERO)):
            waited = [idle for idle in groups.get(zeros, []) if idle.steps >= needed]
            idle = [each for each in waited if each.weight not in history.models.learning]
            if not zeros:  # TRPO and target copies move weights without the optimiser.
                idle = [each for each in idle if not each.sample.moved(each.steps)]
                idle = [
                    each for each in idle if memory_of(each.weight) not in self._target_memories
                ]
            if idle:
                self._report(record, history, idle, zeros)
            else:
                self.findings.withdraw(MISSING, (id(record), zeros))

    def _report(
        self, record: OptimiserRecord, history: _History, idle: list[_Idle], zeros: bool
    ) -> None:
        names, steps = [each.name for each in idle], max(each.steps for each in idle)
        listed = ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")
        got = "a gradient of exactly 0 at every one" if zeros else "no gradient at any"
        cause = history.causes.get(zeros, _Cause("", "See that the loss depends on them."))
        severity = cause.severity
        if zeros and not history.any_loss:
            severity, cause = "warning", _Cause("The loss was always 0: is there any reward?", "")
        elif zeros and all(_is_spare_bias(each.name, record, history.models) for each in idle):
            why = "A bias drops out of a difference or a softmax, which does no harm."
            severity, cause = "note", _Cause(why, "", cause.site)
        message = f"{listed} had {got} of {steps:,} optimiser steps. {cause.why}".strip()
        site = cause.site or record.site
        evidence = {"parameters": names[:100], "steps": steps, "always_zero": zeros}
        self.report(MISSING, severity, message, cause.fix, site, evidence, (id(record), zeros))


def _is_spare_bias(name: str, record: OptimiserRecord, models: Models) -> bool:
    """Whether it is a bias, and the rest of its layer learns."""
    layer, _, part = name.rpartition(".")
    learning = (weight for weight in record.weights if weight in models.learning)
    return part == "bias" and f"{layer}.weight" in map(models.name, learning)


def _why_zero(weights: list[torch.Tensor], trace: BackwardTrace) -> _Cause:
    """Looks for the node, on the way to these weights, at which the gradient dies."""
    leading = {node for node, leaf in trace.leaves.items() if any(leaf is w for w in weights)}
    if not leading:
        return _Cause("The loss does not depend on them.", "Include them, or freeze them.")
    for flow in reversed(trace.flows):
        if any(following in leading for following, _ in flow.node.next_functions):
            leading.add(flow.node)
    received: dict[Any, list[Any]] = {}
    blocked = None
    for flow in trace.flows:
        if flow.node in received and not any(map(_alive, flow.incoming)):
            return _cancelled(received[flow.node], trace)
        for (following, _), gradient in zip(flow.node.next_functions, flow.outgoing, strict=False):
            if following in leading and _alive(gradient):
                received.setdefault(following, []).append(flow.node)
            elif following in leading and any(map(_alive, flow.incoming)):
                blocked = flow.node
    if cancelled := next(
        (received[n] for n in trace.leaves if n in leading and n in received), None
    ):
        return _cancelled(cancelled, trace)
    if blocked is None:
        return _Cause("", "See that the loss depends on them.")
    why = f"{op_name(blocked)} on this line passes only zeros back."
    fix = "Look for a factor of 0, rounding, or an input outside a clamp or deep in saturation."
    site, entry = trace.forward_of(blocked)
    # Free bits and a Lagrange multiplier rest on purpose until some quantity is large enough.
    gated = entry and entry.op.name == "mul" and len(entry.inputs) == 2
    hinge = gated or op_name(blocked).startswith(("clamp", "max", "min"))
    return _Cause(why, fix, site, "warning" if hinge else "error")


def _cancelled(nodes: list[Any], trace: BackwardTrace) -> _Cause:
    sites = [site for node in reversed(nodes) if (site := trace.forward_of(node)[0])]
    labels = " and ".join(dict.fromkeys(site.label for site in sites))
    why = (
        f"The gradients through {labels} cancel exactly, as when a reparameterised sample is "
        "scored by its own distribution."
    )
    fix = "For a score-function loss, use sample() in place of rsample(), or detach the action."
    return _Cause(why, fix, sites[0] if sites else None)


def _groups(history: _History) -> dict[bool, list[_Idle]]:
    groups: dict[bool, list[_Idle]] = {}
    for idle in history.idle.values():
        groups.setdefault(idle.zeros, []).append(idle)
    return groups


def _alive(gradient: Any) -> bool:
    return gradient is not None and measurable(gradient) and bool(gradient.any())


def _why_none(weights: list[torch.Tensor], update: Update, trace: BackwardTrace) -> _Cause:
    if any(leaf is weight for leaf in trace.leaves.values() for weight in weights):
        why = "The backward pass reaches them, but their gradients are gone by the step."
        return _Cause(why, "Call zero_grad() before backward(), not between it and step().")
    cut = _cut(weights, update, update.entries) or _cut(weights, update, update.tape.entries)
    computing = (e for e in update.tape.entries if not (e.op.writes or e.op.name == "detach"))
    if cut is None and any(t is w for e in computing for t in e.inputs for w in weights):
        fresh = [
            e for e in update.entries if e.op.name == "lift_fresh" and e.outputs[0].requires_grad
        ]
        why = "They are run, but their output does not reach the loss with its gradient."
        fix = (
            "Use it in the loss; join tensors with torch.stack, since torch.tensor copies numbers."
        )
        return _Cause(why, fix, fresh[-1].site if fresh else None)
    if cut is None:
        why = "No traced forward pass uses them."
        return _Cause(why, "Give the optimiser the network that is run, or leave these out of it.")
    how = {"detach": "detached", "_local_scalar_dense": "turned into a number"}
    why = f"Their output is {how.get(cut.op.name, 'computed without gradients')} on this line."
    fix = "Keep the graph from them to the loss: no detach(), item(), numpy() or no_grad() on it."
    return _Cause(why, fix, cut.site)


def _cut(weights: list[torch.Tensor], update: Update, entries: list[Entry]) -> Entry | None:
    """The last operation that takes a result of these weights, and drops its gradient."""
    carrying = {id(weight) for weight in weights}
    memories = {memory_of(weight) for weight in weights}
    cut = None
    for entry in entries:
        read = [t for t in entry.inputs if id(t) in carrying]
        if not read or entry.op.writes:
            continue
        if any(output.requires_grad for output in entry.outputs):
            carrying.update(map(id, entry.outputs))
        elif entry.op.name != "detach" or memory_of(read[0]) not in memories:
            saved_for_backward = entry.op.name == "detach" and _same_line(update, read[0], entry)
            if (not entry.outputs or entry.outputs[0].is_floating_point()) and (
                entries is update.entries or not saved_for_backward
            ):
                cut = entry
    return cut


def _same_line(update: Update, tensor: torch.Tensor, entry: Entry) -> bool:
    maker = update.tape.maker(tensor)
    return maker is not None and maker.site[:2] == entry.site[:2]
