"""Slips that the form of a policy's objective shows, whatever the rewards are."""

import numpy as np
import torch

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.learning.accusing import Fault, correlation
from workbench.watching.learning.graph import Graph, called_in, numbers, other_operand, sign_of
from workbench.watching.learning.reading import Reading, Weighting
from workbench.watching.rules.learning.checks import DIRECTION


def upside_down(weighting: Weighting) -> Fault | None:
    ratio = weighting.ratio
    if ratio is None or weighting.path[-1].sign > 0:
        return None
    is_exponent = ratio.entry.op.name == "exp"
    if ratio.sign > 0 if is_exponent else ratio.entry.args[0] is ratio.read:
        return None
    before = [link.entry for link in weighting.path if link.entry.index < ratio.entry.index]
    gaps = [entry for entry in before if entry.op.name == "sub" and not called_in(entry)]
    message = (
        "The probability ratio is upside down: it is old / new, so it falls as an action becomes "
        f"likelier, and all {len(weighting.weights):,} rows' gradients have the wrong sign."
    )
    site = (gaps[-1] if gaps and is_exponent else ratio.entry).site
    return Fault(DIRECTION, "ratio", message, "Use exp(new_log_prob − old_log_prob).", site)


def _clip_of(graph: Graph, weighting: Weighting) -> Entry | None:
    """The choice between the plain and the clipped objective."""
    if weighting.ratio is None:
        return None
    for *_, link in graph.paths(
        weighting.entry, lambda k: k.entry.op.name in ("minimum", "maximum")
    ):
        other, reader = other_operand(link.entry, link.read), link.entry
        while (maker := graph.maker(other, reader)) and maker.op.name in ("mul", "neg"):
            other, reader = next((r for r in maker.inputs if r.requires_grad), None), maker
        if maker and maker.op.name == "clamp":
            return link.entry
    return None


def clip_signs_differ(graph: Graph, weighting: Weighting) -> Fault | None:
    if not (choice := _clip_of(graph, weighting)):
        return None
    one, other = (numbers(side) for side in choice.inputs)
    if one is None or other is None or one.shape != other.shape:
        return None
    if (agreement := correlation(one, other)) > -0.9:
        return None
    message = (
        "The clipped and the unclipped objective have opposite signs (correlation "
        f"{agreement:.2f}), so the loss follows the size of the advantage and not its sign."
    )
    # With a maximum of losses both have a minus, and with a minimum of gains neither has.
    makers = [graph.maker(side, choice) or choice for side in choice.inputs]
    for maker in makers:
        operands = [maker, *(graph.maker(read, maker) for read in maker.inputs)]
        if any(e and e.op.name == "neg" for e in operands) == (choice.op.name == "minimum"):
            return Fault(DIRECTION, "clip", message, "Give both the same sign.", maker.site)
    return Fault(DIRECTION, "clip", message, "Give both the same sign.", choice.site)


def optimistic_clip(graph: Graph, weighting: Weighting, descent: int) -> Fault | None:
    if not (choice := _clip_of(graph, weighting)):
        return None
    if sign_of(graph.gradient(choice)) * descent != (1 if choice.op.name == "minimum" else -1):
        return None
    message = (
        "The clip takes the optimistic side: of the plain and the clipped objective, the "
        "loss keeps the better. So it limits the steps that undo a change, and none that go "
        "too far."
    )
    fix = "Take the minimum of the two gains, or the maximum of the two losses."
    return Fault(DIRECTION, "clip", message, fix, choice.site)


def undetached(reading: Reading, weighting: Weighting) -> Fault | None:
    graph, factor, product = reading.graph, weighting.factor, weighting.entry
    if not isinstance(factor, torch.Tensor) or not factor.requires_grad:
        return None
    gradient = numbers(graph.trace.gradient_through(product.outputs[0], factor))
    critics = {head for r in reading.regressions for head in graph.heads(r.prediction, r.entry)}
    if gradient is None or not gradient.any() or not graph.heads(factor, product) & critics:
        return None
    message = (
        "The advantage is not detached, so the policy's loss also trains the critic: it "
        "pushes each value by its action's log-probability, with a gradient of "
        f"{np.abs(gradient).mean():.2g} a row."
    )
    # The critic's own loss may need that very difference with its gradient.
    maker = graph.maker(factor, product)
    is_own = maker and maker.op.name == "sub" and len(graph.uses(maker)) == 1
    site, fix = (maker if maker and is_own else product).site, "Use advantage.detach()."
    return Fault(DIRECTION, "undetached", message, fix, site, severity="warning", key="undetached")
