"""Follows a policy's probabilities, or its mean, back to the layer that gave them.

That layer's input tells the rows apart whatever is done to its output, and however the rows are
padded, sliced or regrouped. So it pairs a draw with the row that scores it, with no environment.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.watching.backends.torch.tape import Entry, Tape
from workbench.watching.backends.torch.tensors import measurable
from workbench.watching.backends.torch.update import is_weight
from workbench.watching.learning.graph import JOINS, only_moves
from workbench.watching.sites import Site

FEATURES = 16
SOFTMAXES = {"_softmax", "softmax"}
NORMALISERS = {*SOFTMAXES, "_log_softmax", "log_softmax"}
DROPOUTS = {"bernoulli", "native_dropout"}
# By operator: the places of a layer's input and of its weight. A table's rows stand for its input.
_LAYERS: dict[str, tuple[int | None, int]] = {"addmm": (1, 2), "addmv": (2, 1), "mv": (1, 0)}
_LAYERS |= dict.fromkeys(("mm", "bmm", "matmul", "linear"), (0, 1))
_LAYERS |= dict.fromkeys(("embedding", "index", "select"), (None, 0))
_ALONG_AN_AXIS = {
    "slice",
    "select",
    "narrow",
    "index_select",
    "split",
    "split_with_sizes",
    "unbind",
}
_MASKS = {"masked_fill", "where", "index_put", "_index_put_impl", "fill", "scatter", "index_fill"}
_MOST_STEPS = 400


class Treatment(NamedTuple):
    """What was done to a layer's output on its way to a distribution, and at which lines."""

    scalings: tuple[tuple[float, Site], ...] = ()
    """The factors on the logits, of which one may be the inverse of a temperature."""
    masked_at: Site | None = None
    normalised_at: Site | None = None
    cut_at: Site | None = None
    """Where some rows were sliced off."""
    are_probs: bool = False
    lines: frozenset[Any] = frozenset()
    """The keys of all the lines on the way."""

    def temperature(self, other: "Treatment") -> tuple[float, Site | None]:
        """With its line. Factors that the other side applies there too belong to the network."""
        own = [scaling for scaling in self.scalings if scaling not in other.scalings]
        return 1 / math.prod(factor for factor, _ in own), own[-1][1] if own else None


class Origin(NamedTuple):
    """The layer behind a tensor whose last axis is the actions'."""

    features: torch.Tensor
    """For each row, a projection of the layer's input onto `FEATURES` numbers."""
    layer: Entry
    weight: torch.Tensor
    steps: tuple[Entry, ...] = ()

    @property
    def is_coarse(self) -> bool:
        """Whether two passes over one row may differ by much more than float32's rounding."""
        return self.features.is_cuda or self.layer.outputs[0].element_size() < 4

    def version(self) -> bytes:
        """Equal for a copy of the weights, also in half precision, until they are trained."""
        flat = self.weight.detach().flatten()
        return flat[:: len(flat) // 64 | 1].bfloat16().float().cpu().numpy().tobytes()

    def treatment(self) -> Treatment:
        done = Treatment(lines=frozenset(entry.site.key for entry in self.steps))
        for entry in sorted(set(self.steps), key=lambda entry: entry.index):
            name, site = entry.op.name, entry.site._replace(module=None)
            fixed = [read for read in entry.inputs[1:] if read.numel() > 1]
            if name in NORMALISERS or name in ("exp", "log") or _is_normalising(entry):
                are_probs = name in (*SOFTMAXES, "exp", "div")
                done = done._replace(are_probs=are_probs, normalised_at=done.normalised_at or site)
            elif (factor := _factor(entry, done.are_probs)) and factor != 1:
                done = done._replace(scalings=(*done.scalings, (factor, site)))
            elif name in _MASKS or (name in ("add", "sub", "mul") and any(map(_is_mask, fixed))):
                done = done._replace(masked_at=site)
            elif name in ("slice", "narrow") and _rows(entry.outputs[0]) < _rows(entry.args[0]):
                done = done._replace(cut_at=site)
        return done


def origin_of(tape: Tape, tensor: torch.Tensor, reader: Entry | None = None) -> Origin | None:
    """None if no layer is found, or if the way from it mixes rows."""
    try:
        return _Walk(tape).back(tensor, reader.index if reader else float("inf"))
    except (RuntimeError, IndexError):  # an operator that cannot be run on the features
        return None


def dropout_behind(tape: Tape, layer: Entry) -> Entry | None:
    """The last dropout of the pass that ends in that layer."""
    passed = [entry for read in layer.inputs for entry in tape.ancestry(read, layer.index)]
    return next((entry for entry in reversed(passed) if is_dropout(entry)), None)


def is_dropout(entry: Entry) -> bool:
    """Unlike a `Bernoulli`'s draw, it has one probability for all elements."""
    is_torchs = entry.op.name in DROPOUTS and entry.site.through is not None
    return is_torchs and any(isinstance(value, float) for value in entry.values)


class _Walk:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._left = tape, _MOST_STEPS

    def back(self, tensor: torch.Tensor, before: float) -> Origin | None:
        self._left -= 1
        sources = self._tape.sources(tensor, before)
        if self._left < 0 or not sources or sources[0].op.writes or not tensor.dim():
            return None
        entry = sources[0]
        origin = self._of_layer(entry) or self._through(entry, tensor)
        if origin is None or _rows(origin.features) != _rows(tensor):
            return None
        features = origin.features.reshape(*tensor.shape[:-1], FEATURES)
        return origin._replace(features=features, steps=(*origin.steps, *sources))

    def _of_layer(self, entry: Entry) -> Origin | None:
        if entry.op.name not in _LAYERS:
            return None
        given, held = _LAYERS[entry.op.name]
        chain = [view for view in self._tape.behind_views(entry.args[held]) if only_moves(view)]
        weight = chain[-1].inputs[0] if chain else entry.args[held]
        data = entry.outputs[0] if given is None else entry.args[given]
        if not (is_weight(weight) and measurable(weight) and measurable(data)):
            return None
        features = data.detach().float() @ _projection(data.shape[-1], data.device)
        return Origin(features, entry, weight)

    def _through(self, entry: Entry, tensor: torch.Tensor) -> Origin | None:
        name, reads = entry.op.name, entry.inputs
        if name in JOINS:
            parts = [self.back(read, entry.index) for read in reads]
            if not (known := [part for part in parts if part]) or len(known) < len(parts):
                return None
            features = entry.op.run([part.features for part in known], *entry.args[1:])
            return known[-1]._replace(features=features)
        moves = only_moves(entry) or name in ("index", *_ALONG_AN_AXIS)
        if not (moves or entry.op.pointwise or name in NORMALISERS or name in _MASKS):
            return None
        for read in reads[:1] if moves else reads:
            may_hold = read.is_floating_point() and (moves or read.numel() == tensor.numel())
            if may_hold and (origin := self.back(read, entry.index)):
                return origin._replace(features=_moved(origin.features, entry, tensor))
        return None


def _moved(features: torch.Tensor, entry: Entry, result: torch.Tensor) -> torch.Tensor:
    """Does to the features' rows what the operation did to its operand's."""
    name, read = entry.op.name, entry.inputs[0]
    if name == "expand":
        return features.expand(*result.shape[:-1], FEATURES)
    reorders = name in ("transpose", "permute", "t", "index")
    if reorders or (name in _ALONG_AN_AXIS and _rows(result) != _rows(read)):
        moved = entry.op.run(features, *entry.args[1:], **entry.kwargs)
        if isinstance(moved, list | tuple):
            moved = moved[[id(output) for output in entry.outputs].index(id(result))]
        return moved.reshape(*result.shape[:-1], FEATURES)  # type: ignore[no-any-return]
    # One layer may give several distributions for each row.
    repeats = _rows(result) // _rows(features)
    return features.reshape(-1, FEATURES).repeat_interleave(repeats, 0) if repeats > 1 else features


def _rows(tensor: torch.Tensor) -> int:
    return max(1, tensor.shape[:-1].numel())


def _is_normalising(entry: Entry) -> bool:
    """Whether it takes one number from each row, or divides by it, as `Categorical` does."""
    other = entry.inputs[-1] if len(entry.inputs) == 2 else None
    if entry.op.name not in ("sub", "div") or other is None or other.shape[-1:] != (1,):
        return False
    return entry.op.name == "sub" or entry.site.through is not None


def _factor(entry: Entry, are_probs: bool) -> float | None:
    """By which it scales the logits, if it does."""
    if entry.op.name not in (("pow",) if are_probs else ("mul", "div")):
        return None
    by: Any = entry.args[1]
    if isinstance(by, torch.Tensor):
        if not measurable(by) or by.shape[-1:] not in ((), (1,)):
            return None
        by = by.flatten()[0]
    if not (by := float(by)) > 0:
        return None
    return 1 / by if entry.op.name == "div" else by  # type: ignore[no-any-return]


def _is_mask(operand: torch.Tensor) -> bool:
    return not operand.requires_grad and not operand.is_meta and bool((operand == 0).any())


@lru_cache(maxsize=16)
def _projection(width: int, device: torch.device) -> torch.Tensor:
    numbers = np.random.default_rng(width).standard_normal((width, FEATURES), np.float32)
    with torch.inference_mode(False):
        return torch.from_numpy(numbers).to(device)
