"""Finds an entropy bonus, or a penalty on the distance from a reference, with the wrong sign."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from workbench.core.checks import Check
from workbench.core.common_checks import COLLAPSE
from workbench.watching.backends.torch.tape import Entry
from workbench.watching.backends.torch.tensors import measurable
from workbench.watching.events import on
from workbench.watching.learning.graph import (
    Graph,
    Link,
    called_in,
    is_square,
    other_operand,
    sign_of,
    slope,
)
from workbench.watching.learning.reader import UpdateRead
from workbench.watching.learning.reading import Reading
from workbench.watching.rule import Rule
from workbench.watching.sites import Site

BONUS = Check(
    code="policy.bonus",
    severities=("warning",),
    commands=("watch",),
    summary="Entropy is punished, or distance from a reference is rewarded.",
    explanation="""
        The loss rises with the policy's entropy, or falls with its KL divergence from another
        policy, in several updates. Both are seldom meant. The terms are recognised by their values
        and gradients, from torch.distributions or written by hand.
    """,
    bad="loss = policy_loss + 0.01 * entropy",
    good="loss = policy_loss - 0.01 * entropy",
    unchecked="the loss has no entropy or KL term that was recognised",
)

_UPDATES = 3
_WORDS = {
    "entropy": (
        "Entropy is punished: the loss rises by {size:.3g} with each nat of the policy's "
        "entropy, so it stops exploring.",
        "Subtract the entropy from the loss.",
    ),
    "distance": (
        "Distance from a reference is rewarded: the loss falls by {size:.3g} with each nat of KL "
        "divergence, so the policy runs away from it.",
        "Add the KL term to the loss.",
    ),
}


class _Term(NamedTuple):
    kind: str
    entry: Entry
    rises: int
    """+1 if the entropy or the distance rises with the operation's result."""
    is_by_hand: bool = False


class Bonuses(Rule):
    """Follows each such term to the loss, and asks which way that pushes it."""

    checks = (BONUS,)

    def setup(self) -> None:
        self._votes: Counter[Any] = Counter()

    @on(UpdateRead)
    def see_update(self, update: UpdateRead) -> None:
        graph, seen = update.reading.graph, set()
        has_policy = update.reading.densities or update.reading.choices or update.log.streams
        for term in _terms(update.reading) if update.descent and has_policy else ():
            gradient = graph.gradient(term.entry)
            push = -sign_of(gradient) * term.rises * update.descent
            if not push or gradient is None or term.kind in seen:
                continue
            seen.add(term.kind)
            is_wrong = push == (-1 if term.kind == "entropy" else 1)
            self._votes[term.kind, is_wrong] += 1
            self.mark_checked()
            if self._votes[term.kind, True] >= _UPDATES and not self._votes[term.kind, False]:
                path = graph.path_to_loss(term.entry)
                message, fix = _WORDS[term.kind]
                own = max(term.entry.inputs, key=torch.Tensor.numel)
                message = message.format(size=_coefficient([Link(term.entry, own, 1), *path]))
                if not self.findings.get(BONUS, term.kind):
                    self.report(
                        BONUS,
                        "warning",
                        message,
                        fix,
                        _line(term, path),
                        key=term.kind,
                        explains=(COLLAPSE,) * (term.kind == "entropy"),
                    )
            elif not is_wrong:  # A coefficient that adapts may have either sign.
                self.findings.withdraw(BONUS, term.kind)


def _terms(reading: Reading) -> Iterator[_Term]:
    graph = reading.graph
    weighted = {link.entry.index for weighting in reading.weightings for link in weighting.path}
    for entry in graph.differentiated:
        function = called_in(entry)
        if function in ("entropy", "kl_divergence", "kl_div"):
            if not any(called_in(reader) == function for reader, _ in graph.uses(entry)):
                yield _Term("entropy" if function == "entropy" else "distance", entry, 1)
        elif function:
            continue
        elif entry.op.name == "mul" and (kind := _weighs_logarithms(graph, entry)):
            yield _Term(kind, entry, -1 if kind == "entropy" else 1, is_by_hand=True)
        elif entry.op.name == "mul" and (rises := _scales_logarithms(graph, entry)):
            yield _Term("entropy", entry, rises)
    for start, _ in reading.densities:
        choice = next(
            (c for c in reading.choices if c.entry.index <= start.index and c.of_policy), None
        )
        if is_square(start) and choice is None:  # of a draw that has a gradient, as in SAC
            yield _Term("entropy", start, 1)
        for path in graph.paths(
            start, lambda link: link.entry.op.name == "exp" or is_square(link.entry)
        ):
            entry = path[-1].entry
            if entry.index not in weighted and _is_gap(graph, path) and not _is_ratio(graph, entry):
                yield _Term("distance", entry, 1)
    yield from _log_deviations(reading, weighted)


def _weighs_logarithms(graph: Graph, entry: Entry) -> str | None:
    """p × log p is a part of the entropy, and p × (log p − log q) of a KL divergence."""
    if len(entry.inputs) != 2 or not all(map(measurable, entry.inputs)):
        return None
    for odds, other in (entry.inputs, entry.inputs[::-1]):
        if (
            odds.shape != other.shape
            or not odds.dim()
            or odds.shape[-1] < 2
            or not odds.requires_grad
        ):
            continue
        rows, logs = (
            part.detach().reshape(-1, odds.shape[-1])[:8].float() for part in (odds, other)
        )
        if rows.min() < 0 or ((rows.sum(1) - 1).abs() > 1e-2).any():
            continue
        if torch.allclose(rows, logs.exp(), atol=1e-3):
            return "entropy"
        maker = graph.maker(other, entry)
        if (
            maker
            and maker.op.name == "sub"
            and len(maker.inputs) == 2
            and not maker.inputs[1].requires_grad
        ):
            sides = [
                side.detach().reshape(-1, side.shape[-1])[:8].float().exp() for side in maker.inputs
            ]
            if (
                sides[0].shape == rows.shape
                and torch.allclose(rows, sides[0], atol=1e-3)
                and ((sides[1].sum(1) - 1).abs() < 1e-2).all()
            ):
                return "distance"
    return None


def _scales_logarithms(graph: Graph, entry: Entry) -> int:
    """For α · log p in Σ p · (Q − α · log p): −1 if α is positive, +1 if negative; otherwise 0."""
    table = next((read for read in entry.inputs if read.requires_grad and read.dim() > 1), None)
    factor = other_operand(entry, table) if measurable(table) else None
    if table is None or factor is None or (torch.is_tensor(factor) and factor.numel() > 1):
        return 0
    totals = table.detach().reshape(-1, table.shape[-1])[:8].float().exp().sum(1)
    if table.shape[-1] < 2 or ((totals - 1).abs() > 1e-2).any():
        return 0
    sums = (reader for reader, _ in graph.uses(entry) if reader.op.name in ("add", "sub"))
    is_weighed = any(user.op.name == "mul" for total in sums for user, _ in graph.uses(total))
    return -sign_of(factor) * is_weighed


def _is_gap(graph: Graph, path: list[Link]) -> bool:
    """Whether the log-probability has just had another, of its own shape, taken from it."""
    last = [
        link for link in path[:-1] if link.entry.op.name not in ("clamp", "mul", "neg", "view")
    ][-1:]
    if not last or last[0].entry.op.name != "sub" or called_in(last[0].entry):
        return False
    other = other_operand(last[0].entry, last[0].read)
    return torch.is_tensor(other) and not other.requires_grad and other.shape == last[0].read.shape


def _is_ratio(graph: Graph, entry: Entry) -> bool:
    """A ratio is multiplied by something for each row, while a KL estimate is summed
    with its gap.
    """
    return not is_square(entry) and not all(
        r.op.name in ("sub", "add") for r, _ in graph.uses(entry)
    )


def _log_deviations(reading: Reading, weighted: set[int]) -> Iterator[_Term]:
    """A Gaussian's entropy, by hand, is a sum of the log σ that its density uses."""
    graph = reading.graph
    for weighting in reading.weightings[:1]:
        if not is_square(weighting.start) or called_in(weighting.start):
            continue
        inside = {entry.index for entry in graph.behind(weighting.path[-1].read, weighting.entry)}
        exponents = [
            e
            for e in graph.differentiated
            if e.index in inside and e.op.name == "exp" and e.index not in weighted
        ]
        for logarithm in (graph.root_of(exponent.inputs[0]) for exponent in exponents):
            for entry in graph.differentiated:
                reads = [read for read in entry.inputs if graph.root_of(read) is logarithm]
                if (
                    reads
                    and entry.index not in inside
                    and entry.op.name in ("sum", "mean", "add")
                    and graph.gradient(entry) is not None
                ):
                    yield _Term("entropy", entry, slope(entry, reads[0]), is_by_hand=True)


def _coefficient(path: list[Link]) -> float:
    size = 1.0
    for link in path:
        other = other_operand(link.entry, link.read) if link.entry.op.name == "mul" else None
        if not called_in(link.entry) and (
            isinstance(other, float) or (torch.is_tensor(other) and other.numel() == 1)
        ):
            size *= abs(float(other))
    return size


def _line(term: _Term, path: list[Link]) -> Site:
    """Where the term joins the loss, unless a hand-written entropy lacks its own minus."""
    joins = (
        link
        for link in path
        if link.entry.op.name in ("add", "sub")
        and link.entry.site.key != term.entry.site.key
        and not called_in(link.entry)
        and _is_other_term(link, path)
    )
    if term.entry.op.name == "mul" and not term.is_by_hand and not called_in(term.entry):
        return next((link.entry for link in path), term.entry).site  # α · log p, beside the values
    join = next(joins, None)
    if join is None:
        return (path[-1].entry if path else term.entry).site
    before = [link for link in path if link.entry.index < join.entry.index]
    has_minus = any(slope(link.entry, link.read) < 0 for link in before)
    if term.is_by_hand and term.rises < 0 and not has_minus and slope(join.entry, join.read) < 0:
        return term.entry.site
    return join.entry.site


def _is_other_term(link: Link, path: list[Link]) -> bool:
    """Whether it comes after the term's coefficient, or adds two single numbers."""
    other = other_operand(link.entry, link.read)
    earlier = [each for each in path if each.entry.index < link.entry.index]
    return (
        torch.is_tensor(other)
        and other.requires_grad
        and (_coefficient(earlier) != 1 or link.read.numel() == 1)
    )
