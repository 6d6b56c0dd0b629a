"""The outline of a loss's autograd graph: which weights it reaches, and how they are arranged.

It needs no tape, and holds no tensor. A set of its leaves is an integer with a bit for each.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from workbench.watching.backends.torch.links import behind_links

_LAYER = re.compile(r"(Addmm|Mm|Bmm|Baddbmm|Mv|Addmv|Linear|Convolution|Embedding)Backward|Rnn")
_FIT = re.compile(r"(Pow|MseLoss|SmoothL1Loss|HuberLoss)Backward")
_REDUCES = re.compile(r"(Mean|Sum)Backward")
_JOINS = re.compile(r"(Add|Stack)Backward")
_SUBTRACTS = re.compile(r"(Sub|Rsub|Neg)Backward")
_SCALES = re.compile(r"(Mul|Div|View|Squeeze|ToCopy)Backward")


class Branch(NamedTuple):
    """A value in the graph."""

    leaves: int
    """Those that it is computed from."""
    is_output: bool
    """Whether it has passed a layer. If not, it is a weight, or a function of weights alone."""


class Term(NamedTuple):
    """One of the terms that are added up to the loss."""

    leaves: int
    fits: bool
    """Whether it is a squared error or the like."""


@dataclass(eq=False)
class Graph:
    """Answers questions about leaves, which are given by their ids."""

    size: int = 0
    bits: dict[int, int] = field(default_factory=dict)
    terms: set[Term] = field(default_factory=set)
    meetings: set[tuple[Branch, ...]] = field(default_factory=set)
    """The operands of each operation that has several."""
    hidden: int = 0
    """The leaves behind compiled code or a custom function, whose arrangement is not known."""

    def among(self, ids: Iterable[int]) -> int:
        return sum({self.bits.get(each, 0) for each in ids})

    def _pairs(self) -> Iterator[tuple[Branch, Branch]]:
        for operands in self.meetings:
            for output in (operand for operand in operands if operand.is_output):
                yield from ((other, output) for other in operands if other is not output)

    def feeds(self, first: int, second: int) -> bool:
        """Whether weights among `second` are applied to an output of those among `first`."""
        return any(
            not weight.is_output and weight.leaves & second and output.leaves & first
            for weight, output in self._pairs()
        )

    def compares(self, one: int, other: int) -> bool:
        """Whether an output of `one`, which `other` had no part in, meets an output of `other`."""
        return any(
            own.is_output and own.leaves & one and not own.leaves & other and output.leaves & other
            for own, output in self._pairs()
        )


def read_graph(roots: Iterable[torch.Tensor]) -> tuple[Graph, list[torch.Tensor]]:
    """Returns the outline of the graph behind these tensors, and its leaves."""
    graph = Graph()
    leaves: list[torch.Tensor] = []
    branches: dict[Any, Branch] = {}
    tops = [behind_links(root.grad_fn) for root in roots if root.grad_fn]
    waiting = list(tops)
    while waiting:
        if (node := waiting[-1]) in branches:
            waiting.pop()
        elif hasattr(node, "variable"):
            graph.bits[id(node.variable)] = bit = 1 << len(leaves)
            leaves.append(node.variable)
            branches[node] = Branch(bit, False)
        elif unread := [operand for operand in _operands(node) if operand not in branches]:
            waiting += unread
        else:
            branches[node] = _join(graph, node, [branches[each] for each in _operands(node)])
    graph.size = len(branches)
    graph.terms = {Term(branches[n].leaves, bool(_FIT.match(n.name()))) for n in _terms(tops)}
    return graph, leaves


def _operands(node: Any) -> list[Any]:
    return [behind_links(operand) for operand, _ in node.next_functions if operand is not None]


def _join(graph: Graph, node: Any, operands: list[Branch]) -> Branch:
    leaves, is_output = 0, False
    for operand in operands:
        leaves, is_output = leaves | operand.leaves, is_output or operand.is_output
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        for operand in operands:
            graph.hidden |= 0 if operand.is_output else operand.leaves
        return Branch(leaves, True)
    if len(operands) > 1:
        graph.meetings.add(tuple(operands))
    return Branch(leaves, is_output or bool(_LAYER.search(node.name())))


def _terms(tops: list[Any]) -> Iterator[Any]:
    """Inside a mean, a difference is a comparison, and so one term."""
    waiting, seen = [(top, False) for top in tops], set()
    while waiting:
        if (item := waiting.pop()) in seen:
            continue
        seen.add(item)
        node, inside = item
        name, operands = node.name(), _operands(node)
        alone = len(operands) == 1
        if _REDUCES.match(name):
            waiting += [(operand, True) for operand in operands]
        elif (
            _JOINS.match(name)
            or (_SUBTRACTS.match(name) and not inside)
            or (_SCALES.match(name) and alone)
        ):
            waiting += [(operand, inside) for operand in operands]
        else:
            yield node
