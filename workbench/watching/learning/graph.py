"""The operations of one update as a graph: who reads what, and which way each result moves."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.watching.backends.torch.backward import BackwardTrace
from workbench.watching.backends.torch.tape import CONVERSIONS, Entry, memory_of
from workbench.watching.backends.torch.tensors import dense, node_of
from workbench.watching.backends.torch.update import Update, is_weight

Floats = NDArray[np.float64]

JOINS = {"cat", "stack"}
PICKS = {"gather", "index", "index_select", "take_along_dim"}
EXTREMES = {"minimum", "maximum", "min", "max", "amin", "amax"}
_RISING = {
    *("sum", "mean", "exp", "log", "clamp", "clamp_min", "clamp_max", "where", "masked_fill"),
    *("copy", "index_put", "repeat", "masked_select", *JOINS, *PICKS, *EXTREMES, *CONVERSIONS),
}
# By operator: the argument that a layer is applied to.
_LAYERS = {"addmm": 1, "baddbmm": 1, "addmv": 2, "embedding": 1}
_LAYERS |= dict.fromkeys(("linear", "convolution", "conv2d", "mkldnn_rnn_layer", "_cudnn_rnn"), 0)
_PRODUCTS = {"mm", "bmm", "matmul", "mv"}


class Link(NamedTuple):
    """An operation on the way from a value to the loss."""

    entry: Entry
    read: torch.Tensor
    """Its operand that holds the value."""
    sign: int
    """+1 if that operand rises with the value, and −1 if it falls."""


def numbers(value: Any) -> Floats | None:
    """A tensor or a number as a flat array; None if the tape has kept only its shape."""
    if isinstance(value, int | float):
        return np.array([value], float)
    if not dense(value) or value.is_complex() or not value.untyped_storage().nbytes():
        return None
    return np.asarray(value.detach().cpu().double().numpy()).ravel()


def by_row(flat: NDArray[Any] | None, shape: Any, count: int) -> NDArray[Any] | None:
    """[rows, the rest]. The rest may come after the rows, as quantiles do, or before them."""
    if flat is None or len(flat) % count:
        return None
    leading = any(int(np.prod(shape[:cut])) == count for cut in range(len(shape) + 1))
    return flat.reshape(count, -1) if leading else flat.reshape(-1, count).T


def sign_of(value: Any) -> int:
    """+1 or −1 if no element has the other sign and some are not 0; otherwise 0."""
    if isinstance(value, int | float):
        return (value > 0) - (value < 0)
    if not dense(value):
        return 0
    return int((value > 0).any()) - int((value < 0).any())


def only_moves(entry: Entry) -> bool:
    """Whether its result is its operand in another shape or type."""
    return bool(entry.op.view or entry.op.name in CONVERSIONS or entry.op.name == "lift_fresh")


def other_operand(entry: Entry, read: object) -> Any:
    return entry.args[1] if entry.args[0] is read else entry.args[0]


def slope(entry: Entry, read: torch.Tensor) -> int:
    """+1 if its result rises with that operand, −1 if it falls, and 0 if it may do either."""
    name, first = entry.op.name, entry.args[0] is read
    if name in ("add", "sub", "rsub"):
        scaled = first if name == "rsub" else not first
        factor = sign_of(entry.kwargs.get("alpha", 1)) * (1 if name == "add" else -1)
        return factor if scaled else 1
    if name in ("mul", "div"):
        other = other_operand(entry, read)
        return 0 if other is read else sign_of(other) * (1 if first or name == "mul" else -1)
    if name in ("neg", "reciprocal", "nll_loss_forward"):
        return -1
    return int((entry.op.view or name in _RISING) and read.is_floating_point())


def is_square(entry: Entry) -> bool:
    name, args = entry.op.name, entry.args
    is_two = name == "pow" and isinstance(args[1], int | float) and args[1] == 2
    return is_two or (name == "mul" and args[0] is args[1])


def called_in(entry: Entry) -> str:
    """The function of torch's that the script called, such as `log_prob`, if it is in Python."""
    return entry.site.through.co_name if entry.site.through else ""


class Graph:
    """The part of a loss's past that belongs to this update, and the gradients that reached it.

    That is all through which gradients flow, and whatever else has run since `fresh_from`. The rest
    made the data.
    """

    def __init__(self, update: Update, trace: BackwardTrace, fresh_from: int) -> None:
        self.update, self.tape, self.trace = update, update.tape, trace
        self.fresh_from = fresh_from
        self.entries = [e for e in update.entries if e.index >= fresh_from or _has_gradient(e)]
        self.differentiated = [e for e in self.entries if _has_gradient(e)]
        self._inside = {entry.index for entry in self.entries}
        self._sources: dict[tuple[int, int | None], list[Entry]] = {}
        self._uses: dict[int, list[tuple[Entry, torch.Tensor]]] = {}
        self._from_network: set[int] = set()
        self.layers: dict[int, torch.Tensor] = {}
        """By the index of each layer's operation: the tensor that it is applied to."""
        for entry in self.entries:
            if (data := self._layer_input(entry)) is not None:
                self.layers[entry.index] = data
                self._from_network.add(entry.index)
            for read in entry.inputs:
                for source in self.sources(read, entry):
                    self._uses.setdefault(source.index, []).append((entry, read))
                    if source.index in self._from_network:
                        self._from_network.add(entry.index)

    def _layer_input(self, entry: Entry) -> torch.Tensor | None:
        name, inputs = entry.op.name, entry.inputs
        if name in _LAYERS:
            data: torch.Tensor = entry.args[_LAYERS[name]]
            return data
        if (name in _PRODUCTS or name in PICKS) and len(inputs) > 1:
            weights = [self.weight_behind(read) is not None for read in inputs[:2]]
            if weights[0] != weights[1]:
                return inputs[weights.index(False)]
            # A target network's weights may be plain tensors, which a layer still transposes.
            turned = any(e.op.name in ("t", "transpose") for e in self.tape.behind_views(inputs[1]))
            if name in _PRODUCTS and turned and not self.tape.maker(self.root_of(inputs[1])):
                return inputs[0]
        return None

    def root_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """As it was before it was reshaped or converted."""
        chain = [entry for entry in self.tape.behind_views(tensor) if only_moves(entry)]
        return chain[-1].inputs[0] if chain else tensor

    def weight_behind(self, tensor: torch.Tensor) -> torch.Tensor | None:
        origin = self.root_of(tensor)
        if is_weight(origin) or (origin.requires_grad and not node_of(origin)):
            return origin
        # A stacked ensemble's weights are detached from what they were made of.
        forms = (entry.outputs[0] for entry in self.tape.behind_views(tensor))
        return next((w for w in forms if w.requires_grad and w in self.update.models.stepped), None)

    def weights_of(self, layer: Entry) -> list[torch.Tensor]:
        return [w for read in layer.inputs if (w := self.weight_behind(read)) is not None]

    def sources(self, tensor: torch.Tensor, reader: Entry | None = None) -> list[Entry]:
        """The operations of this update that gave the tensor the value that `reader` saw."""
        key = id(tensor), reader.index if reader else None
        if key not in self._sources:
            found = self.tape.sources(tensor, reader.index if reader else float("inf"))
            if found and found[-1].op.writes and found[-1].outputs[0] is tensor:
                found = found[-1:]
            self._sources[key] = [entry for entry in found if entry.index in self._inside]
        return self._sources[key]

    def maker(self, tensor: Any, reader: Entry | None = None) -> Entry | None:
        """The last operation of this update that did more to it than change its shape or type."""
        while isinstance(tensor, torch.Tensor) and (found := self.sources(tensor, reader)):
            if not only_moves(reader := found[-1]):
                return reader
            tensor = reader.inputs[0]
        return None

    def uses(self, entry: Entry) -> list[tuple[Entry, torch.Tensor]]:
        """The operations that read its result, each with the operand that holds it."""
        return self._uses.get(entry.index, [])

    def from_network(self, tensor: Any, reader: Entry | None = None) -> bool:
        """Whether a layer that ran in this update has a part in it."""
        sources = self.sources(tensor, reader) if isinstance(tensor, torch.Tensor) else []
        return any(source.index in self._from_network for source in sources)

    def behind(
        self, tensor: torch.Tensor, reader: Entry | None = None, past_layers: bool = False
    ) -> list[Entry]:
        """The operations that made it, back to the nearest layers and including those."""
        found: dict[int, Entry] = {}
        waiting = list(self.sources(tensor, reader))
        while waiting:
            if (entry := waiting.pop()).index not in found:
                found[entry.index] = entry
                if past_layers or entry.index not in self.layers:
                    for read in entry.inputs:
                        waiting += self.sources(read, entry)
        return [found[index] for index in sorted(found)]

    def heads(self, tensor: torch.Tensor, reader: Entry | None = None) -> frozenset[int]:
        """Identifies the networks that gave it, by the memory of their last layers' weights."""
        layers = (entry for entry in self.behind(tensor, reader) if entry.index in self.layers)
        return frozenset(memory_of(weight) for layer in layers for weight in self.weights_of(layer))

    def paths(self, start: Entry, is_goal: Callable[[Link], bool]) -> Iterator[list[Link]]:
        """Ways from its result to each goal, through operations that only rise or only fall."""
        waiting: list[tuple[Entry, int, list[Link]]] = [(start, 1, [])]
        seen = set()
        while waiting:
            entry, sign, path = waiting.pop(0)
            for reader, read in self.uses(entry):
                if (reader.index, id(read), sign) not in seen:
                    seen.add((reader.index, id(read), sign))
                    link = Link(reader, read, sign)
                    if is_goal(link):
                        yield [*path, link]
                    elif turn := slope(reader, read):
                        waiting.append((reader, sign * turn, [*path, link]))

    def path_to_loss(self, start: Entry) -> list[Link]:
        """The shortest one; empty if the loss does not simply rise or fall with its result."""
        paths = self.paths(start, lambda k: any(o is self.update.loss for o in k.entry.outputs))
        return next(paths, [])

    def is_density_square(self, entry: Entry) -> bool:
        """Whether it is (x − μ)² in one of torch's own densities, which square σ too."""
        if not is_square(entry) or called_in(entry) != "log_prob":
            return False
        maker = self.maker(entry.args[0], entry)
        return maker is not None and called_in(maker) == "log_prob"

    def goes_into_log(self, entry: Entry) -> bool:
        """Whether each element of its result has its logarithm taken, as in a tanh's correction."""
        size = entry.outputs[0].numel()
        paths = self.paths(
            entry, lambda k: k.entry.op.name in ("log", "log1p") or k.read.numel() != size
        )
        return any(path[-1].read.numel() == size for path in paths)

    def gradient(self, entry: Entry) -> torch.Tensor | None:
        """The loss's gradient with respect to its result."""
        gradient = self.trace.gradient_at(entry.outputs[0]) if entry.outputs else None
        return gradient if dense(gradient) else None


def _has_gradient(entry: Entry) -> bool:
    return any(output.requires_grad and node_of(output) for output in entry.outputs)
