"""Finds a critic that is trained away from its target."""

from collections.abc import Iterator

import torch

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.backends.torch.tensors import measurable
from workbench.watching.events import on
from workbench.watching.learning.graph import Graph, is_square, numbers, only_moves, slope
from workbench.watching.learning.reader import CriticUnderstood, UpdateRead
from workbench.watching.learning.reading import Reading
from workbench.watching.rule import Rule
from workbench.watching.rules.learning.checks import TARGET

_FEWEST_UPDATES, _GROWTH = 6, 1.5
_CROSS_ENTROPY_GROWTH = 1.1  # It starts near that of even odds, which learning only lowers.
_KEY = "maximised"

Heads = frozenset[int]


class MaximisedError(Rule):
    """Accuses only if no update lowers that critic's error, and the error has really grown.

    An adversary may raise an error that the critic's own loss lowers, and a script may reverse
    the gradient on its way to the weights.
    """

    checks = (TARGET,)

    def setup(self) -> None:
        self._errors: dict[Heads, list[float]] = {}
        """By each critic that may be at fault: its error at each update that raised it."""
        self._lowered: set[int] = set()
        self._accused: Heads = frozenset()

    @on(CriticUnderstood)
    def see_critic(self, critic: CriticUnderstood) -> None:
        if (critic.sign or self.clock.env_steps) and self._lowered.isdisjoint(critic.heads):
            self._errors.setdefault(critic.heads, [])

    @on(UpdateRead)
    def see_update(self, update: UpdateRead) -> None:
        if not (self._errors and update.descent):
            return
        graph = update.reading.graph
        raised: dict[Heads, tuple[Entry, float]] = {}
        for term, heads in _errors_in(update.reading):
            sizes, gradient = numbers(term.outputs[0]), numbers(graph.gradient(term))
            if sizes is None or gradient is None or sizes.shape != gradient.shape:
                continue
            pushes = update.descent * gradient * sizes
            if (pushes > 0).any():
                self._lowered |= heads
            elif (pushes < 0).any():
                size = abs(sizes).mean() * (term.outputs[0].shape[-1] if _is_product(term) else 1)
                raised.setdefault(heads, (term, float(size)))
        self._errors = {h: e for h, e in self._errors.items() if self._lowered.isdisjoint(h)}
        if self._accused & self._lowered:
            self.findings.withdraw(TARGET, _KEY)
            self._accused = frozenset()
        for heads in raised.keys() & self._errors.keys() if not self._accused else ():
            self._errors[heads].append(raised[heads][1])
            self._judge(graph, heads, raised[heads][0])

    def _judge(self, graph: Graph, heads: Heads, term: Entry) -> None:
        errors = self._errors[heads]
        first, last = sum(errors[:3]) / 3, sum(errors[-3:]) / 3
        growth = _CROSS_ENTROPY_GROWTH if _is_product(term) else _GROWTH
        if len(errors) < _FEWEST_UPDATES or not last > growth * first:
            return
        turns = [link.entry for link in graph.path_to_loss(term) if slope(*link[:2]) < 0]
        message = (
            "The critic's error is maximised: each update pushes it away from its target, and the "
            f"error has grown from {first:.3g} to {last:.3g}."
        )
        fix = "Turn this term's sign round. A cross-entropy is −Σ target × log p."
        evidence = {"slip": _KEY, "first_error": first, "last_error": last}
        self.report(TARGET, "error", message, fix, [term, *turns][-1].site, evidence, _KEY)
        self.mark_checked()
        self._accused = heads


def _errors_in(reading: Reading) -> Iterator[tuple[Entry, Heads]]:
    """Each operation whose result is as large as a prediction's error, with the predictor."""
    graph = reading.graph
    for regression in reading.regressions:
        heads, entry = graph.heads(regression.prediction, regression.entry), regression.entry
        terms = _sizes_of(graph, entry) if entry.op.name == "sub" else [entry]
        yield from ((term, heads) for term in terms)
    for entry in graph.differentiated:
        if entry.op.name == "mul" and len(entry.inputs) == 2:
            target, logs = sorted(entry.inputs, key=lambda side: side.requires_grad)
            if _is_cross_entropy(target, logs):
                yield entry, graph.heads(logs, entry)


def _sizes_of(graph: Graph, difference: Entry) -> list[Entry]:
    """The squares and absolute values of a difference, which may first be masked or scaled."""
    found, waiting = {}, [difference]
    while waiting:
        for reader, _ in graph.uses(waiting.pop()):
            if is_square(reader) or reader.op.name == "abs":
                found[reader.index] = reader
            elif only_moves(reader) or reader.op.name in ("mul", "div"):
                waiting += [reader] * (sum(each.requires_grad for each in reader.inputs) == 1)
    return list(found.values())


def _is_cross_entropy(target: torch.Tensor, logs: torch.Tensor) -> bool:
    """Either may have been negated."""
    if target.requires_grad or target.shape != logs.shape or target.dim() < 2:
        return False
    if not (measurable(target) and measurable(logs)) or target.shape[-1] < 2:
        return False
    totals = target.abs().sum(-1), (-logs.detach().abs()).exp().sum(-1)
    return all(bool(((total - 1).abs() < 0.02).float().mean() > 0.5) for total in totals)


def _is_product(term: Entry) -> bool:
    """Whether it is a cross-entropy's, whose last axis adds up to one row's error."""
    return term.op.name == "mul" and not is_square(term)
