"""Finds advantages that were divided by a deviation which is only rounding error."""

import torch

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.backends.torch.update import Update
from workbench.watching.rules.distributions.checks import Fault, Verdicts
from workbench.watching.rules.distributions.flow import Flow, elementwise, numbers_in

HUGE = 500
"""The root of float32's rounding error is about 3·10⁻⁴ of the scores, so a tie gives thousands. An
advantage that is standardised by its own batch stays below the root of the batch's size.
"""
_DEVIATIONS = {"sqrt", "std", "std_mean"}
_MOVES = {"index", "index_put", "index_select", "copy", "cat", "stack", "repeat", "gather"}
_COMPARISONS = {"gt", "ge", "lt", "le", "ne", "eq"}
_NEAR = 40


def _passes_on(entry: Entry) -> bool:
    return (elementwise(entry) or entry.op.name in _MOVES) and not _is_deviation(entry)


def _is_deviation(entry: Entry) -> bool:
    return entry.op.name in _DEVIATIONS or (entry.op.name == "pow" and 0.5 in numbers_in(entry))


def judge_divisors(flow: Flow, update: Update) -> Verdicts:
    """Judges the divisions behind whatever weights a tensor that has a gradient."""
    for entry in update.entries:
        if entry.op.name != "mul" or not entry.outputs[0].requires_grad:
            continue
        if flow.weights_of(entry):  # the gain of a normalising layer
            continue
        for weights in entry.inputs:
            if not weights.requires_grad and weights.numel() > 1:
                past = flow.behind([flow.source(weights, entry)], _passes_on, _NEAR)
                if any(map(_is_deviation, past)):
                    yield from _judge(flow, flow.read(weights, entry), past)


def _judge(flow: Flow, weights: torch.Tensor | None, past: list[Entry]) -> Verdicts:
    for division in past:
        if weights is None or division.op.name != "div" or len(division.inputs) != 2:
            continue
        behind = flow.behind([flow.source(division.args[1], division)], _passes_on, _NEAR)
        deviation = next(filter(_is_deviation, behind), None)
        if deviation is None:
            continue
        low, high = torch.stack(weights.aminmax()).tolist()
        if not (largest := max(-low, high)) >= HUGE:
            if low < 0 < high:  # Otherwise they may be no advantages.
                yield None
            continue
        quotients, divisors = flow.result(division), flow.read(division.args[1], division)
        if quotients is None or divisors is None:
            continue
        # A `where` may have thrown away the largest quotients, so look for the one that was used.
        worst = (quotients.abs().flatten() - largest).abs().nan_to_num(torch.inf).argmin()
        quotient = float(quotients.flatten()[worst])
        divisor = float(divisors.expand(quotients.shape).flatten()[worst])
        if abs(quotient) >= HUGE and divisor < 1 / HUGE:
            yield _fault(flow, past, division, deviation, quotient, divisor)


def _fault(
    flow: Flow,
    past: list[Entry],
    division: Entry,
    deviation: Entry,
    quotient: float,
    divisor: float,
) -> Fault:
    comparisons = (entry for entry in past if entry.op.name in _COMPARISONS)
    guard = next((e for e in comparisons if flow.origin(e.args[0], e) is deviation), None)
    message = (
        f"An advantage of {quotient * divisor:.3g} is divided at {division.site.label} by a "
        f"deviation of {divisor:.2g}, which is 0 but for rounding or an epsilon, and so becomes "
        f"{quotient:,.0f}. That one sample drowns the rest of its batch."
    )
    message += " The comparison on this line lets it through." if guard else ""
    fix = "Divide only by a deviation above 1e-3 of the scores' size, or clamp it from below."
    evidence = {"advantage": quotient, "divisor": divisor, "divided": division.site.describe()}
    return Fault("rounding", "error", message, fix, (guard or division).site, evidence)
