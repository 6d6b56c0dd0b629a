"""Compares the log-probability of a tanh-squashed Gaussian action with its true density.

The draw's mean and deviation are read from the tape, so the true density and its known slips can
be computed. The script's own log-probability is the tensor whose values fit one of them.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch.nn.functional import softplus

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.backends.torch.update import Update
from workbench.watching.rules.distributions.checks import Fault, Verdicts
from workbench.watching.rules.distributions.flow import (
    GAUSSIAN_DRAWS,
    LOG_SQRT_2PI,
    PRODUCTS,
    Flow,
    fit,
    per_sample,
)
from workbench.watching.rules.distributions.scores import averages_actions, partial_density

_LOGARITHMS = {"log", "log1p", "softplus", "log_sigmoid_forward", "logaddexp", "atanh"}
# Beyond this, the epsilon that scripts put in the correction changes it.
_UNSATURATED = 3.0
_MIN_ROWS, _MAX_ROWS, _MAX_ACTIONS = 8, 256, 4
# What a fit may leave, as a share of the values' deviation; and how much more the truth must.
_CLOSE, _CLEARLY_WORSE = 2e-3, 20
_FIX = "Score the draw u from before tanh, and subtract log(1 - tanh(u)²) in each dimension."


class _Action(NamedTuple):
    """tanh(mean + deviation × noise). Its tensors are doubles, with a row for each sample."""

    draw: Entry
    sample: Entry
    squash: Entry
    drawn: torch.Tensor
    mean: torch.Tensor
    deviation: torch.Tensor

    def gaussian(self, at: torch.Tensor) -> torch.Tensor:
        distance = (at - self.mean) / self.deviation
        return -0.5 * distance.square() - self.deviation.log() - LOG_SQRT_2PI


class _Formula(NamedTuple):
    """A way to compute the log-probability: a Gaussian's at some point, less a correction."""

    words: str
    """What is wrong with it; empty for the true density."""
    point: torch.Tensor
    correction: torch.Tensor
    other_correction: bool = False
    """Whether the correction is no multiple of the true one, so that its own line is at fault."""


def _log_slope(at: torch.Tensor) -> torch.Tensor:
    return 2 * (math.log(2) - at - softplus(-2 * at))


def _rows(tensor: torch.Tensor, count: int) -> torch.Tensor:
    return tensor.reshape(count, -1)[:_MAX_ROWS].cpu().double()


def _action(flow: Flow, squash: Entry) -> _Action | None:
    """Recognises the tanh of a Gaussian draw."""
    sample = flow.origin(squash.args[0], squash)
    if sample is None or sample.op.name not in ("normal", "add", "addcmul"):
        return None
    drawn = flow.result(sample)
    if drawn is None or drawn.numel() != squash.outputs[0].numel():
        return None
    for draw, noise in _noises(flow, sample, drawn):
        values = flow.result(draw)
        if values is None or values.numel() != drawn.numel() or noise.shape != drawn.shape:
            continue
        centre, spread = _parameters(flow, draw)
        if centre is None or spread is None:
            continue
        standard = ((values.double() - centre) / spread).reshape(drawn.shape)
        deviation = (spread if draw is sample else noise / standard).expand(drawn.shape)
        if (deviation > 0).all():
            count = drawn.numel() // (drawn.shape[-1] if drawn.dim() else 1)
            count = len(drawn) if drawn.dim() == 1 and len(drawn) >= _MIN_ROWS else count
            parts = (drawn, drawn - deviation * standard, deviation)
            return _Action(draw, sample, squash, *(_rows(part, count) for part in parts))
    return None


def _noises(flow: Flow, sample: Entry, drawn: torch.Tensor) -> Iterator[tuple[Entry, torch.Tensor]]:
    """The Gaussian draws that it adds, each with the noise as it was scaled."""
    if sample.op.name == "normal":
        yield sample, drawn
        return
    for operand in sample.inputs:
        scaling = flow.origin(operand, sample)
        factors = scaling.inputs if scaling and scaling.op.name == "mul" else []
        for draw in filter(None, map(flow.draw_of, (operand, *factors))):
            parts = sample.inputs[1:] if sample.op.name == "addcmul" else [operand]
            values = [value for part in parts if (value := flow.read(part, sample)) is not None]
            if draw.op.name in GAUSSIAN_DRAWS and len(values) == len(parts):
                yield draw, values[0] if len(values) == 1 else values[0] * values[1]


def _parameters(flow: Flow, draw: Entry) -> list[torch.Tensor | None]:
    """The mean and the deviation that torch was asked to draw with."""
    given = (
        list(draw.args[draw.op.writes and "out" not in draw.kwargs :][:2])
        if draw.op.name == "normal"
        else []
    )
    return [
        flow.read(value, draw)
        if torch.is_tensor(value)
        else torch.tensor(float(value), device=draw.outputs[0].device)
        for value in given + [0.0, 1.0][len(given) :]
    ]


def _values(flow: Flow, action: _Action, entries: list[Entry]) -> dict[Entry, torch.Tensor]:
    """The results that have a number for each sample, or for each of its dimensions."""
    size = action.squash.outputs[0].numel()
    count = size // action.drawn.shape[1]
    fitting = (entry for entry in entries if entry.outputs[0].numel() in (size, count))
    return {e: _rows(value, count) for e in fitting if (value := flow.result(e)) is not None}


def _squashed_forms(action: _Action, values: dict[Entry, torch.Tensor]) -> list[torch.Tensor]:
    """The squashed action, and then whatever it is rescaled to."""
    forms = [action.drawn.tanh()]
    for entry, value in values.items():
        rescales = entry.op.name in ("mul", "add") and value.shape == action.drawn.shape
        if rescales and fit(value[:, 0], forms[0][:, 0])[1] < 1e-5:
            forms.append(value)
    return forms[:4]


def _line_of_distance(
    action: _Action, values: dict[Entry, torch.Tensor], point: torch.Tensor
) -> Entry | None:
    """The operation that takes the mean from that point."""
    distance = (point - action.mean).abs()
    for entry, value in values.items():
        subtracts = entry.op.name == "sub" and value.shape == distance.shape
        if subtracts and torch.allclose(value.abs(), distance, 1e-3, 1e-5):
            return entry
    return None


def judge_scored_point(flow: Flow, squash: Entry) -> Verdicts:
    """Judges whether a draw's Gaussian is evaluated at the draw, or at its tanh.

    This needs no loss, so it also serves a rollout whose log-probabilities are only stored.
    """
    if (action := _action(flow, squash)) is None:
        return
    later = flow.descendants(action.draw, flow.after(action.draw), _is_before_network)
    values = _values(flow, action, list(later))
    squashed = action.drawn.tanh()
    right, wrong = (action.gaussian(point).sum(1) for point in (action.drawn, squashed))

    def is_computed(density: torch.Tensor) -> bool:
        return any(torch.allclose(value.sum(1), density, 1e-4, 1e-4) for value in values.values())

    if (right - wrong).abs().max() < 0.01:
        return
    if is_computed(right):
        yield None
    elif is_computed(wrong) and (line := _line_of_distance(action, values, squashed)):
        yield _fault(action, "evaluates the Gaussian at the squashed action", wrong - right, line)


def _is_before_network(entry: Entry) -> bool:
    return entry.op.name not in PRODUCTS


def judge_entropy_terms(flow: Flow, update: Update) -> Verdicts:
    """Judges the log-probabilities that a loss, or its target, adds to a critic's value."""
    squashes = (entry for entry in reversed(update.entries) if entry.op.name == "tanh")
    actions = filter(None, (_action(flow, squash) for squash in islice(squashes, 64)))
    for action in islice(actions, _MAX_ACTIONS):
        own, terms = _added_to_value(flow, update, action)
        formula = set(flow.behind(terms, own.__contains__))
        values = _values(flow, action, [entry for entry in own if entry in formula])
        kept = (action.drawn.abs() < _UNSATURATED).all(1)
        if kept.sum() >= _MIN_ROWS:
            forms = _squashed_forms(action, _values(flow, action, list(own)))
            yield from _judge(flow, update, action, terms, own, values, forms, kept)


def _added_to_value(
    flow: Flow, update: Update, action: _Action
) -> tuple[dict[Entry, None], list[Entry]]:
    """Gives what is computed from the draw without a network, in order; and those of them that are
    added to what a network makes of the squashed action.
    """
    from_squash = flow.descendants(action.squash, update.entries, _is_before_network)
    valued = {entry for entry in from_squash if entry.op.name in PRODUCTS}
    from_draw = set(flow.descendants(action.draw, update.entries, _is_before_network))
    own: dict[Entry, None] = {action.draw: None}
    terms = []
    for entry in update.entries:
        if entry.index <= action.draw.index or (entry.op.name in PRODUCTS and entry in from_draw):
            continue
        sources = [source for t in entry.inputs if (source := flow.source(t, entry))]
        if not valued.isdisjoint(sources):
            valued.add(entry)
            terms += [s for s in sources if s in own and entry.op.name in ("add", "sub")]
        elif entry in from_draw:
            own[entry] = None
    return own, terms


def _formulas(action: _Action, squashed: list[torch.Tensor]) -> Iterator[_Formula]:
    """The true density first, and then its known slips."""
    drawn, width = action.drawn, action.drawn.shape[1]
    true = _log_slope(drawn)
    yield _Formula("", drawn, true)
    multiples = {0.0: "has no correction for tanh", -1.0: "has its correction's sign reversed"}
    multiples.setdefault(2.0, "counts its correction for tanh twice")
    if width > 1:
        multiples.setdefault(width, f"counts its correction for tanh {width} times")
        multiples[1 / width] = "averages its correction for tanh over the action's dimensions"
    for multiple, words in multiples.items():
        yield _Formula(words, drawn, multiple * true)
    yield _Formula("lacks the logarithm of the deviation", drawn, true - action.deviation.log())
    others = [
        ("takes its correction at the mean, not at the draw", _log_slope(action.mean)),
        ("lacks the square in its correction for tanh", (-squashed[0]).log1p()),
        ("adds the square in its correction for tanh", squashed[0].square().log1p()),
        ("lacks the logarithm in its correction for tanh", 1 - squashed[0].square()),
        ("takes its correction without tanh", (1 - drawn.square()).clamp_min(0).add(1e-6).log()),
    ]
    for form in squashed:
        others.append(("squashes the action again in its correction", _log_slope(form)))
        if form is not squashed[0]:
            slope = (1 - form.square()).clamp_min(0).add(1e-6).log()
            others.append(("takes its correction at the rescaled action", slope))
        for correction in (true, 0 * true):
            yield _Formula("evaluates the Gaussian at the squashed action", form, correction)
    for words, correction in others:
        yield _Formula(words, drawn, correction, True)


def _judge(
    flow: Flow,
    update: Update,
    action: _Action,
    terms: list[Entry],
    own: dict[Entry, None],
    values: dict[Entry, torch.Tensor],
    squashed: list[torch.Tensor],
    kept: torch.Tensor,
) -> Verdicts:
    """Finds the last tensor that fits a formula, up to a factor and a constant."""

    def misfit(value: torch.Tensor, expected: torch.Tensor) -> float:
        return fit(value.sum(1)[kept], expected.sum(1)[kept])[1]

    formulas = list(_formulas(action, squashed)) if values else []
    densities = [action.gaussian(formula.point) - formula.correction for formula in formulas]
    for last in reversed(values):
        left = [misfit(values[last], density) for density in densities]
        best = left.index(min(left))
        if left[best] < _CLOSE:
            break
    else:
        return
    if best == 0:
        averaging = (e for e in values if averages_actions(update, e, action.drawn.shape[1]))
        mean = next(averaging, None)
        yield partial_density(mean) if mean else None
        return
    # What else is added may be the correction, or a prior's density, against which it cancels.
    rest = flow.behind(terms, lambda entry: entry in own and entry not in (last, action.squash))
    others = [entry for entry in rest if entry in own and entry is not last]
    if any(e in (action.sample, action.draw) or e.op.name in _LOGARITHMS for e in others):
        return
    if left[0] < max(_CLEARLY_WORSE * left[best], _CLOSE):
        return
    formula = formulas[best]
    culprit = formula.correction if formula.other_correction else densities[best]
    parts = _values(flow, action, sorted(flow.behind([last], per_sample), key=lambda e: e.index))
    line = next((entry for entry in parts if misfit(parts[entry], culprit) < _CLOSE), last)
    if formula.point is not action.drawn:
        line = _line_of_distance(action, values, formula.point) or line
    yield _fault(action, formula.words, (densities[best] - densities[0]).sum(1), line)


def _fault(action: _Action, words: str, error: torch.Tensor, line: Entry) -> Fault:
    mean, worst = float(error.abs().nanmean()), float(error.abs().nan_to_num().max())
    message = (
        f"The action is squashed by tanh at {action.squash.site.label}, but its log-probability "
        f"{words}. It is off the true density by {mean:.3g} nats"
    )
    message += f" on average, and by up to {worst:.3g}." if len(error) > 1 else "."
    cause = action.squash.site
    evidence = {"mean_error": mean, "largest_error": worst, "squashed": cause.describe()}
    return Fault("squashing", "error", message, _FIX, line.site, evidence, cause)
