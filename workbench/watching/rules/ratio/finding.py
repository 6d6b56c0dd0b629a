"""Finds the probability ratios in an update, and the forward pass behind their new side.

A language model's are seldom one expression: they are computed by rows or chunks, joined, masked
and summed, and part of the way may lie inside a custom autograd function.
"""

from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from workbench.watching.backends.torch.backward import nodes_of
from workbench.watching.backends.torch.tape import CONVERSIONS, Entry
from workbench.watching.backends.torch.tensors import measurable
from workbench.watching.backends.torch.update import Update

_JOINS = {"cat", "stack", "copy", "index_put", "_index_put_impl"}
# Those after which a difference of log-probabilities is still one.
_KEEPS_LOG_RATIOS = {"clamp", "clamp_min", "clamp_max", "sum", "mean", "neg", "nan_to_num"}
_KEEPS_LOG_RATIOS |= {"where", "masked_fill", "masked_select", "index", *_JOINS}
_MAX_DEPTH, _MAX_PIECES = 12, 256


class Piece(NamedTuple):
    """An operation that makes ratios, the two sides of their comparisons, and whether the ratios
    are clipped about 1.
    """

    entry: Entry
    new: list[torch.Tensor]
    old: list[torch.Tensor]
    clipped: bool

    @property
    def value(self) -> torch.Tensor:
        return self.entry.outputs[0]


class ProbabilityRatio:
    """All the pieces that one line has made for one loss."""

    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces, self.entry = pieces, pieces[0].entry
        self.new = [side for piece in pieces for side in piece.new]
        self.old = [side for piece in pieces for side in piece.old]
        self.clipped = any(piece.clipped for piece in pieces)

    def old_values(self) -> torch.Tensor:
        return torch.cat([side.cpu().double().flatten() for side in self.old])


class Pass(NamedTuple):
    """The operations that gradients flow through, oldest first, and the weights that they reach."""

    entries: list[Entry]
    weights: list[torch.Tensor]


def ratios_in(update: Update) -> list[ProbabilityRatio]:
    """exp(new − old) or new / old, with gradients on one side, that weights the advantages."""
    lines: dict[Any, list[Piece]] = {}
    for entry in update.entries:
        is_candidate = entry.op.name in ("exp", "div") and measurable(entry.outputs[0])
        if is_candidate and (piece := _piece_of(update, entry)):
            lines.setdefault((entry.site.key, piece.clipped), []).append(piece)
    return [ProbabilityRatio(pieces[:_MAX_PIECES]) for pieces in lines.values()]


def _piece_of(update: Update, entry: Entry) -> Piece | None:
    ratio = entry.outputs[0]
    if not ratio.requires_grad and entry.op.name == "div" and not entry.inputs[0].requires_grad:
        return None
    readers = list(_readers(update, entry))
    clamps = [reader for reader in readers if reader.op.name.startswith("clamp")]
    clipped = any(map(_is_about_one, clamps))
    weighs = ratio.requires_grad and any(
        reader.op.name == "mul"
        and any(not t.requires_grad and t.numel() > 1 for t in reader.inputs)
        for reader in readers
    )
    if not (clipped or (weighs and not clamps)):
        return None
    comparisons = [entry]
    if entry.op.name == "exp":
        comparisons = list(_differences(update, entry.inputs[0], entry.index, clipped))
    pairs = [sorted(each.inputs, key=lambda t: not t.requires_grad) for each in comparisons]
    for sides in pairs:
        if len(sides) != 2 or sides[1].requires_grad or not sides[0].requires_grad:
            return None
        if sides[0].shape != sides[1].shape or not all(map(measurable, sides)):
            return None
    if not pairs:
        return None
    new, old = (list(sides) for sides in zip(*pairs, strict=True))
    # Without gradients of its own, only those of the new side tell which samples count.
    if not ratio.requires_grad and [side.shape for side in new] != [ratio.shape]:
        return None
    if entry.op.name == "div" and not (clipped or _is_probability(update, new[0])):
        return None
    # A constant weight is an importance weight, however it is clipped.
    return Piece(entry, new, old, clipped and ratio.requires_grad)


def _readers(update: Update, entry: Entry) -> Iterator[Entry]:
    """Also looks through the joining of pieces."""
    for reader in update.readers(entry):
        if reader.op.name in ("cat", "stack"):
            yield from _readers(update, reader)
        elif reader.op.name in _JOINS:
            yield from (each for each in update.readers(reader) if each.op.name not in _JOINS)
        else:
            yield reader


def _differences(
    update: Update, tensor: torch.Tensor, before: int, clipped: bool, depth: int = _MAX_DEPTH
) -> Iterator[Entry]:
    """The subtractions that a log-ratio was selected, joined and summed from."""
    sources = update.tape.sources(tensor, before)
    if sources and sources[-1].op.writes and not sources[-1].op.moves:
        sources = sources[-1:]  # computed in place
    elif any(source.op.moves for source in sources):
        sources = [source for source in sources if source.op.moves]  # filled piece by piece
    for entry in sources:
        name, inputs = entry.op.name, entry.inputs[entry.op.moves and entry.op.name in _JOINS :]
        learning = [each for each in inputs if each.requires_grad] or inputs[:1]
        scales = name in ("mul", "div") and len(learning) == 1
        if scales and not clipped:  # by a mask or a length
            factors = [each for each in inputs if each is not learning[0]]
            scales = bool(factors) and all(map(_is_whole, factors))
        if name == "sub" or (name == "add" and _is_negated(update, entry)):
            yield entry
        elif depth and (entry.op.view or scales or name in CONVERSIONS | _KEEPS_LOG_RATIOS):
            for each in learning:
                yield from _differences(update, each, entry.index, clipped, depth - 1)


def _is_negated(update: Update, entry: Entry) -> bool:
    makers = map(update.computed_by, entry.inputs)
    return sum(maker is not None and maker.op.name == "neg" for maker in makers) == 1


def _is_whole(factor: torch.Tensor) -> bool:
    if not factor.is_floating_point():
        return True
    return measurable(factor) and torch.equal(factor, factor.abs().round())


def _is_probability(update: Update, tensor: torch.Tensor) -> bool:
    maker = update.computed_by(tensor)
    if maker and maker.op.name in ("cat", "stack"):
        return _is_probability(update, maker.inputs[0])
    return maker is not None and maker.op.name in ("exp", "gather", "index")


def _is_about_one(clamp: Entry) -> bool:
    limits = [b for b in clamp.args[1:3] if b is not None and torch.as_tensor(b).numel() == 1]
    bounds = [float(b) for b in limits if not getattr(b, "is_meta", False)]
    return len(bounds) == 2 and 0 < bounds[0] < 1 < bounds[1] <= 2


def pass_behind(
    update: Update, ratio: ProbabilityRatio, forward_of: Callable[[Any], tuple[Any, Entry | None]]
) -> Pass:
    """Goes by autograd's graph, which also leads through buffers and code that is not traced.

    `forward_of` gives the first operation of a node. Inside a custom function nothing has a
    gradient, so all counts from there to the next node.
    """
    nodes = list(nodes_of(ratio.new))
    firsts = {node: entry for node in nodes if (entry := forward_of(node)[1])}
    found = {entry.index: entry for entry in firsts.values()}
    start = min(found, default=0)
    for side in ratio.new:
        found |= {e.index: e for e in update.differentiated(side) if e.index >= start}
    customs = [e for node, e in firsts.items() if isinstance(node, BackwardCFunction)]
    if customs:
        ancestry = {e.index: e for side in ratio.new for e in update.tape.ancestry(side)}
        marks = {entry.index for entry in firsts.values()}
        for first in customs:
            later = range(first.index + 1, ratio.pieces[-1].entry.index)
            inside = takewhile(lambda index: index not in marks, later)
            found |= {index: ancestry[index] for index in inside if index in ancestry}
    entries = [found[index] for index in sorted(found) if found[index].outputs]
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    # A checkpointed part's weights are not in the graph yet, and the tape may drop a large graph.
    leaves += [t for e in entries for t in e.inputs if type(t) is torch.nn.Parameter]
    weights = {id(leaf): leaf for leaf in leaves if leaf.requires_grad}
    return Pass(entries, list(weights.values()))
