"""Runs a formula that the script wrote out on other inputs, to see what function it is."""

from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Any

import torch

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.rules.distributions.flow import Flow, is_square, per_sample, reshapes

Node = Entry | int
"""A value in a formula: the operation that made it, or else the id of a tensor."""

_MAX_OPERATIONS, _MAX_STAGES = 40, 16

Change = Callable[[torch.Tensor], torch.Tensor]
# The ways to hold a Gaussian's spread: from a deviation to that form, and back.
FORMS: list[tuple[Change, Change]] = [
    (torch.clone, torch.clone),
    (torch.log, torch.exp),
    (torch.square, torch.sqrt),
    (lambda deviation: 2 * deviation.log(), lambda held: (held / 2).exp()),
]


class Formula:
    """The elementwise operations, sums and means that lead to one result.

    It is evaluated as if all elements of each input were equal, so shapes play no part: a sum is
    a product with a count. An input is a vector of doubles, with an element for each trial.
    """

    def __init__(self, flow: Flow, result: Entry) -> None:
        self._flow, self.result = flow, result
        self._seen: dict[Node, tuple[torch.Tensor, Entry]] = {}
        """By node: its tensor, and an operation that read it."""
        self._variables: dict[Entry, dict[int, Node]] = {}

    def node(self, tensor: torch.Tensor, reader: Entry) -> Node:
        """Looks through reshaping, but not through what picks a part or cuts the gradient."""
        source = self._flow.source(tensor, reader)
        while source and reshapes(source) and source.op.name != "detach":
            if source.inputs[0].numel() > tensor.numel():
                break
            tensor, reader = source.inputs[0], source
            source = self._flow.source(tensor, reader)
        node = source if source and len(source.outputs) == 1 else id(tensor)
        self._seen.setdefault(node, (tensor, reader))
        return node

    def values(self, node: Node) -> torch.Tensor | None:
        """What the script had there."""
        return self._flow.read(*self._seen[node])

    def learns(self, node: Node) -> bool:
        return self._seen[node][0].requires_grad

    def _operands(self, entry: Entry) -> dict[int, Node]:
        """Those that are no constants, by their tensors' ids."""
        if entry not in self._variables:
            varying = (
                t for t in entry.inputs if t.dim() or t.requires_grad or self._is_made(t, entry)
            )
            self._variables[entry] = {id(tensor): self.node(tensor, entry) for tensor in varying}
        return self._variables[entry]

    def _is_made(self, tensor: torch.Tensor, reader: Entry) -> bool:
        """Whether a single number was reduced from more, and so is no constant."""
        parts = self._flow.behind([self._flow.source(tensor, reader)], per_sample, 8)
        return any(t.numel() > 1 for part in parts for t in part.inputs)

    def inputs(self, fixed: Collection[Node]) -> Iterator[set[Node]]:
        """Ever earlier sets of nodes that decide the result. None is sought behind `fixed`."""
        front: set[Node] = {self.result}
        for _ in range(_MAX_OPERATIONS):
            open_ = [n for n in front if isinstance(n, Entry) and n not in fixed and _computes(n)]
            if not open_:
                return
            latest = max(open_, key=lambda entry: entry.index)
            front = front - {latest} | set(self._operands(latest).values())
            yield front

    def __call__(
        self, inputs: dict[Node, torch.Tensor], without: Entry | None = None
    ) -> torch.Tensor | None:
        """The results, with the operation `without` left out. None if it cannot be run."""
        known = dict(inputs)

        def operand(value: Any, entry: Entry) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if (node := self._operands(entry).get(id(value))) is not None:
                return run(node)
            if (constant := self._flow.read(value, entry)) is None:
                raise LookupError
            return constant.double().cpu()

        def run(node: Node) -> torch.Tensor:
            if node not in known:
                if not isinstance(node, Entry) or not _computes(node):
                    raise LookupError
                first = operand(node.args[0], node)
                if node is without or node.op.name == "mean":
                    known[node] = first
                elif node.op.name == "sum":
                    known[node] = first * (node.args[0].numel() / max(1, node.outputs[0].numel()))
                else:
                    rest = [operand(value, node) for value in node.args[1:]]
                    first = first.clone() if node.op.writes else first
                    known[node] = node.op.run(first, *rest, **node.kwargs)
            return known[node]

        try:
            return run(self.result).double()
        except (LookupError, RuntimeError):
            return None


def _computes(entry: Entry) -> bool:
    return per_sample(entry) and not reshapes(entry) and "out" not in entry.kwargs


def trials(speed: float) -> torch.Tensor:
    """Numbers between −1 and 1 that are unrelated for different speeds, without a random draw."""
    return (torch.arange(1, 17, dtype=torch.float64, device="cpu") * speed).sin()


def stages(flow: Flow, first: Entry) -> Iterator[Formula]:
    """The formulas that go on from an operation, up to each later one."""
    later = flow.descendants(first, flow.after(first), per_sample)
    computing = (entry for entry in later if per_sample(entry) and not reshapes(entry))
    return (Formula(flow, entry) for entry in islice(computing, _MAX_STAGES))


def squared_gap(flow: Flow, square: Entry) -> Entry | None:
    """The difference of two tensors that it squares, perhaps after scaling."""

    def scales(entry: Entry) -> bool:
        return reshapes(entry) or entry.op.name in ("div", "mul")

    gap = flow.origin(square.args[0], square, scales) if is_square(square) else None
    return gap if gap and gap.op.name == "sub" and len(gap.inputs) == 2 else None
