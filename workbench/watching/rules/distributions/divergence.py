"""Recognises the formulas of KL divergences, and tries them between equal distributions.

A formula is a KL if, as a function of its inputs, it is made of a KL's terms. It is sound if the
terms have the right sizes at any stage, since a limit or a target may be applied to it afterwards.
"""

from itertools import islice, permutations, product
from typing import NamedTuple

import torch

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.rules.distributions.checks import Fault, Verdicts
from workbench.watching.rules.distributions.flow import (
    PICKS,
    Flow,
    elementwise,
    fit,
    numbers_in,
    per_sample,
    reshapes,
)
from workbench.watching.rules.distributions.formulas import (
    FORMS,
    Change,
    Formula,
    Node,
    squared_gap,
    stages,
    trials,
)

OFFSET = 0.003
"""In nats: about a third of the least KL that adaptive learning rates aim at."""
_CLOSE, _SAME_SIZE = 2e-3, 0.02
_EPSILON = 0.05


class _Gaussian(NamedTuple):
    """A formula made of log(b / a), a² / 2b², gap² / 2b² and a constant, for deviations a and b."""

    formula: Formula
    gap: Entry
    spreads: tuple[Node, Node]
    forms: tuple[tuple[Change, Change], ...]
    sizes: list[float]
    """Of those four terms, where the second has size 1. A KL has 1, 1, 1 and −0.5."""
    scale: float

    def between_equals(self, deviations: torch.Tensor, without: Entry | None = None) -> float:
        """Its mean over those deviations, for one dimension."""
        pairs = zip(self.spreads, self.forms, strict=True)
        inputs = {node: form[0](deviations) for node, form in pairs}
        result = self.formula(inputs | {self.gap: 0 * deviations}, without)
        return 0.0 if result is None else float(result.mean()) / self.scale


def _as_gaussian(formula: Formula, gap: Entry) -> _Gaussian | None:
    a, b, distance = 1 + 0.4 * trials(1.0), 1 + 0.4 * trials(2.3), trials(3.7)
    terms = (b / a).log(), (a / b).square() / 2, (distance / b).square() / 2
    fronts = (front - {gap} for front in formula.inputs([gap]) if gap in front and len(front) == 3)
    for front in fronts:
        spreads = dict(zip(front, (a, b), strict=True))
        apart, together = (formula(spreads | {gap: 0 * a + size}) for size in (1, 0))
        if apart is None or together is None or apart.shape != a.shape:
            continue
        for (one, other), forms in product(permutations(front), product(FORMS, repeat=2)):
            # The gap's term alone tells which input is b, and its form.
            weight = (apart - together) * forms[1][1](spreads[other]).square()
            if not weight.std() < _CLOSE * weight.mean().abs():
                continue
            result = formula({gap: distance, one: forms[0][0](a), other: forms[1][0](b)})
            if result is None or result.shape != a.shape:
                break
            sizes, left = fit(result, *terms)
            if left < _CLOSE and min(map(abs, sizes[:3])) > 0.1 * max(map(abs, sizes[:3])):
                relative = [size / sizes[1] for size in sizes]
                return _Gaussian(formula, gap, (one, other), forms, relative, sizes[1])
    return None


def judge_gaussian_kl(flow: Flow, square: Entry) -> Verdicts:
    """Judges the closed form for two Gaussians, if `square` is of the gap between their means."""
    if (gap := squared_gap(flow, square)) is None:
        return
    if any(flow.is_gaussian_density(stage.result) for stage in islice(stages(flow, square), 6)):
        return
    found = []
    for stage in stages(flow, square):
        if kl := _as_gaussian(stage, gap):
            found.append(kl)
            if _have_sizes(kl.sizes, [1, 1, 1, -0.5]):
                yield _judge_epsilon(flow, kl)
                return
    if not found:
        return
    sizes, width = found[-1].sizes, _width(gap)
    if _have_sizes(sizes[:3], [1, 1, 1]):
        yield _offset(found[0].formula, width * (sizes[3] + 0.5))
        return
    message = (
        f"This KL of two Gaussians is {sizes[0]:.3g} × log(b/a) + a²/2b² + {sizes[2]:.3g} × "
        f"gap²/2b² {sizes[3]:+.3g} for deviations a and b, where both factors should be 1 and the "
        "constant -0.5."
    )
    fix = "Use log(b / a) + (a² + gap²) / (2b²) - 0.5, or torch.distributions.kl_divergence."
    yield Fault("terms", "error", message, fix, found[0].formula.result.site, {"terms": sizes})


def _have_sizes(sizes: list[float], expected: list[float]) -> bool:
    return all(abs(size - right) < _SAME_SIZE for size, right in zip(sizes, expected, strict=True))


def _width(gap: Entry) -> int:
    shape = gap.outputs[0].shape
    return shape[-1] if len(shape) > 1 else 1


def _offset(formula: Formula, value: float) -> Fault:
    message = (
        f"This KL is {value:.3g} between equal distributions, not 0. Its gradient is right, but "
        "anything that compares it with a limit or a target is misled."
    )
    fix = "Mend its constant term."
    return Fault("offset", "warning", message, fix, formula.result.site, {"between_equals": value})


def _judge_epsilon(flow: Flow, kl: _Gaussian) -> Fault | None:
    """An epsilon that does no harm at a deviation of 1 may do so at the policy's own."""
    held = kl.formula.values(kl.spreads[1])
    if held is None:
        return None
    width = _width(kl.gap)
    deviations = kl.forms[1][1](held.flatten()[: 16 * width].double().cpu())
    value = width * kl.between_equals(deviations)
    if not abs(value) >= OFFSET:
        return None
    parts = flow.behind([kl.formula.result], lambda e: per_sample(e) and e not in kl.spreads)
    guards = [e for e in parts if elementwise(e) and any(0 < n < _EPSILON for n in numbers_in(e))]
    line = min(guards, key=lambda e: abs(kl.between_equals(deviations, e)), default=None)
    deviation = float(deviations.median())
    message = (
        f"This KL is {value:.3g} between equal distributions, not 0: its epsilon is not small "
        f"beside a deviation of {deviation:.3g}. Limits on a KL are usually about 0.01."
    )
    fix = "Leave the epsilon out, and put a floor under the deviation itself if it needs one."
    evidence = {"between_equals": value, "deviation": deviation}
    return Fault("offset", "warning", message, fix, (line or kl.formula.result).site, evidence)


def judge_sampled_kl(flow: Flow, power: Entry) -> Verdicts:
    """Judges exp(d) − d − 1, if `power` is the exp of a difference d of log-probabilities."""

    def keeps_size(entry: Entry) -> bool:
        return reshapes(entry) or entry.op.name in ("clamp", "neg")

    gap = flow.origin(power.args[0], power, keeps_size)
    if gap is None or gap.op.name != "sub" or len(gap.inputs) != 2:
        return
    parts = flow.behind([gap], per_sample, 16)
    if not any(part.op.name in PICKS or flow.is_gaussian_density(part) for part in parts):
        return
    found = []
    for stage in stages(flow, power):
        one, other = (stage.node(tensor, gap) for tensor in gap.inputs)
        inputs = {one: -1 + 0.5 * trials(1.0), other: -1 + 0.5 * trials(2.3)}
        ratio, result = Formula(flow, power)(inputs), stage(inputs)
        if ratio is None or result is None or result.shape != ratio.shape:
            continue
        (scale, slope, constant), left = fit(result, ratio, ratio.log())
        if left < _CLOSE and scale and _have_sizes([abs(slope / scale)], [1]):
            if _have_sizes([slope / scale, constant / scale], [-1, -1]):
                yield None
                return
            found.append((stage, slope / scale, constant / scale))
    if found and found[-1][1] < 0:
        yield _offset(found[0][0], 1 + found[-1][2])
    elif found:
        message = (
            f"This estimate of a KL is exp(d) + d {found[-1][2]:+.3g}, for a log-ratio d. Its "
            "slope between equal distributions is 2, not 0, so it falls without end as they part."
        )
        fix = "Use exp(d) - d - 1, with the same d in both places."
        yield Fault("terms", "error", message, fix, found[0][0].result.site, {"slope": 2.0})


def judge_categorical_kl(flow: Flow, difference: Entry) -> Verdicts:
    """Judges p × (log p − log q), and p log p − p × log q as `kl_div` has it: is q logged?"""
    if len(difference.inputs) != 2 or difference.outputs[0].dim() < 2:
        return
    sources = [flow.source(tensor, difference) for tensor in difference.inputs]
    if sources[0] and sources[1] and (sources[0].op.name, sources[1].op.name) == ("xlogy", "mul"):
        weights = sources[0].args[0]
        others = [flow.read(t, sources[1]) for t in sources[1].inputs if t is not weights]
        p, q = flow.read(weights, sources[0]), others[0] if len(others) == 1 else None
    else:
        readers = flow.descendants(difference, flow.after(difference)[:8], reshapes)
        weighing = next((r for r in readers if r.op.name == "mul" and len(r.inputs) == 2), None)
        if weighing is None:
            return
        p = flow.read(weighing.inputs[weighing.inputs[0] is difference.outputs[0]], weighing)
        logged, q = (flow.read(tensor, difference) for tensor in difference.inputs)
        if p is None or logged is None or not _is_simplex(p) or logged.shape != p.shape:
            return
        if not torch.allclose(logged.exp().to(p), p, atol=1e-4):
            return
    if p is None or q is None or p.shape != q.shape or not _is_simplex(p):
        return
    if _is_simplex(q.exp()):
        yield None
    elif _is_simplex(q):
        value = float((p.xlogy(p) - p * p).sum(-1).mean())
        message = (
            "This KL is given probabilities where their logarithms belong, so it is "
            f"{value:.3g} between equal distributions, not 0."
        )
        fix = "Give it log_softmax of the scores; kl_div takes that as its first argument."
        yield Fault("terms", "error", message, fix, difference.site, {"between_equals": value})


def _is_simplex(values: torch.Tensor) -> bool:
    if not values.is_floating_point() or values.dim() < 2 or values.shape[-1] < 2:
        return False
    return bool(values.min() >= 0 and (values.sum(-1) - 1).abs().max() < 1e-3)
