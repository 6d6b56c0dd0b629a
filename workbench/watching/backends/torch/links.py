"""Ties the results of compiled code to those of its shadow, in autograd's graph.

A gradient then flows through both. The compiled code's goes on to the weights, and the shadow's
is only looked at.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from workbench.watching.backends.torch import private

_HELD_BACK = "workbench: gradients"


class Link(torch.autograd.Function):
    """Gives a tensor with the real values, whose gradient goes to the shadow as well."""

    @staticmethod
    def forward(node: Any, shadow: torch.Tensor, real: torch.Tensor, values: list[Any]) -> Any:
        node.is_link = True
        node.set_materialize_grads(False)
        return values[0]  # In a list, or autograd would make a view of it.

    @staticmethod
    def backward(node: Any, gradient: Any) -> Any:
        return gradient, gradient, None


def is_link(node: Any) -> bool:
    return hasattr(node, "is_link")


def edges_of(node: Any) -> Any:
    """A node's `next_functions`, without the way into compiled code that has a shadow."""
    return node.next_functions[:1] if is_link(node) else node.next_functions


def behind_links(node: Any) -> Any:
    while is_link(node):
        node = node.next_functions[0][0]
    return node


def seal(results: Iterable[torch.Tensor], first: int, inputs: Iterable[torch.Tensor]) -> None:
    """Lets no gradient leave the shadow, whose nodes are numbered from `first`."""
    outside = {tensor.grad_fn for tensor in inputs}
    waiting: list[Any] = list({result.grad_fn for result in results} - outside - {None})
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        inside = []
        for after, _ in node.next_functions:
            is_leaf = after is None or hasattr(after, "variable")
            inside.append(
                not is_leaf and after not in outside and private.node_number(after) >= first
            )
            if inside[-1] and after not in seen:
                seen.add(after)
                waiting.append(after)
        if not all(inside):
            node.register_hook(partial(_hold_back, inside, node.metadata))


def _hold_back(inside: list[bool], notes: dict[str, Any], outgoing: Any, incoming: Any) -> Any:
    notes[_HELD_BACK] = outgoing
    return tuple(
        gradient if stays else None for gradient, stays in zip(outgoing, inside, strict=True)
    )


def computed_by(node: Any, outgoing: Sequence[Any]) -> Sequence[Any]:
    """The gradients that a node has just computed, including any that were held back."""
    if any(gradient is None for gradient in outgoing):
        return node.metadata.pop(_HELD_BACK, outgoing)  # type: ignore[no-any-return]
    return outgoing
