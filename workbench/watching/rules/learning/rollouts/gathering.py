"""Takes the targets, weights and actions out of each minibatch, and puts them in their rollout."""

from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.instances import attributes_of
from workbench.watching.learning.blame import flatten
from workbench.watching.learning.bootstrap import take_apart
from workbench.watching.learning.graph import PICKS, Floats, numbers, only_moves
from workbench.watching.learning.keys import Keys
from workbench.watching.learning.log import Indices, Pairs
from workbench.watching.learning.reader import UpdateRead
from workbench.watching.learning.reading import on_first_line, raw_forms
from workbench.watching.learning.rows import RESHAPES, Rows
from workbench.watching.learning.steps import count_of
from workbench.watching.rules.learning.rollouts.table import Name, Rollout
from workbench.watching.sites import Site, calling_frames

_MOST_SEARCHED = 4096
_LARGEST = 16_000_000


class _Piece(NamedTuple):
    """Some rows of one of the script's arrays."""

    name: Name
    keys: Keys | None
    values: Floats | None
    site: Site
    tensor: Any
    output: torch.Tensor
    """The network's, which has the keys."""


def gather(update: UpdateRead, rollout: Rollout | None, step: int) -> Rollout | None:
    """Returns the rollout, which it starts if the rows are of the one made at that
    optimiser step.
    """
    rows = update.rows
    assert rows is not None
    pieces: dict[Name, list[_Piece]] = {}
    for piece in (
        *_targets(update, rows),
        *_weights(update, rows, rollout is None),
        *_actions(update, rows),
    ):
        if piece.keys is not None and piece.values is not None:
            pieces.setdefault(piece.name, []).append(piece)
    for name, found in pieces.items():
        # A loop over time has many on one line. A clipped value loss has two of the same rows.
        found = [piece for piece in found if piece.site.key == found[0].site.key]
        found = found if len(found) > 2 else found[:1]
        found.sort(key=lambda piece: _made_at(update, piece.output))  # The loop may run backwards.
        keys, values = (np.concatenate([piece[part] for piece in found]) for part in (1, 2))
        pairs = update.log.find(keys).states
        # A recurrent state may carry the keys of a loop's first step to its later ones.
        is_unique = len(found) > 2 and len(pairs.at) <= pairs.count
        if is_unique and 2 * len(np.unique(keys)) <= len(keys):
            continue
        rollout = rollout or Rollout.around(update.log, step, pairs)
        if rollout and len(keys) == len(values):
            cells = _cells(update, rollout, pairs, values, found[0] if len(found) == 1 else None)
            rollout.fill(name, cells, values, found[0].site, found[0].tensor)
    return rollout


def _made_at(update: UpdateRead, tensor: torch.Tensor) -> int:
    maker = update.reading.graph.tape.maker(tensor)
    return maker.index if maker else 0


def _cells(
    update: UpdateRead, rollout: Rollout, pairs: Pairs, values: Floats, piece: _Piece | None
) -> Indices:
    """Where observations repeat, a row's place must come from how it was picked."""
    size = rollout.places.size
    is_ambiguous = len(pairs.at) > pairs.count
    cells = rollout.cells_of(
        pairs, _picked(update, piece.output, size) if piece and is_ambiguous else None
    )
    if is_ambiguous and (cells < 0).mean() > 0.2 and len(np.unique(values)) >= 8:
        by_value = (rollout.cells_by_value(pairs, values, whole) for whole in _arrays_at_hand(size))
        return next((found for found in by_value if found is not None), cells)
    return cells


def _arrays_at_hand(size: int) -> Iterator[Floats]:
    """The arrays of that size that the script's frames hold, or the objects in those."""
    held = [value for frame in calling_frames() for value in list(frame.f_locals.values())]
    for _ in range(4):
        arrays = (v for v in held if type(v) in (np.ndarray, torch.Tensor) and count_of(v) == size)
        yield from (flatten(array) for array in arrays if "float" in str(array.dtype))
        held = [member for owner in held for member in _members(owner)][:_MOST_SEARCHED]


def _members(owner: Any) -> list[Any]:
    if type(owner) in (tuple, list):
        return list(owner[:16])
    is_code = isinstance(owner, type | ModuleType | FunctionType | torch.nn.Module)
    return (
        [] if is_code else list((owner if type(owner) is dict else attributes_of(owner)).values())
    )


def _picked(update: UpdateRead, output: torch.Tensor, size: int) -> Indices | None:
    """Which rows of the whole rollout the observations are, if the tape shows them being picked."""
    tape, traced = update.reading.graph.tape, update.rows.of(output) if update.rows else None
    if traced is None:
        return None
    tensor, steps = traced.source.tensor, list[Entry]()
    width = tensor.numel() // traced.source.rows
    while tensor.numel() != size * width:
        entry = tape.maker(tensor)
        if not entry or not (only_moves(entry) or entry.op.name in PICKS) or len(steps) > 16:
            break
        steps.append(entry)
        tensor = entry.args[0]
    count = tensor.numel() // width
    if not steps or count > size or tensor.numel() > _LARGEST:
        return None
    places = (
        torch.arange(count, device=tensor.device).repeat_interleave(width).reshape(tensor.shape)
    )
    for entry in reversed(steps):
        if entry.op.name in PICKS or (entry.op.view and entry.op.name not in RESHAPES):
            places = entry.op.run(places, *entry.args[1:], **entry.kwargs)
            if not isinstance(places, torch.Tensor):  # One of the pieces of `unbind` or `split`.
                return None
        else:
            places = places.reshape(entry.outputs[0].shape)
    return np.asarray(places.reshape(-1, width)[:, 0].cpu().numpy())


def _targets(update: UpdateRead, rows: Rows) -> Iterator[_Piece]:
    graph = update.reading.graph
    for regression in update.reading.regressions:
        prediction, target = regression.prediction, regression.target
        bootstrap = take_apart(graph, regression)
        is_one_step = bootstrap and bootstrap.discount and rows.of(bootstrap.value)
        is_loop = len(on_first_line(update.reading.regressions)) > 3
        if target.numel() == prediction.numel() and (is_loop or not is_one_step):
            name: Name = "targets", graph.heads(prediction, regression.entry)
            yield _Piece(
                name,
                rows.keys(prediction),
                numbers(target),
                regression.entry.site,
                target,
                prediction,
            )


def _weights(update: UpdateRead, rows: Rows, is_first: bool) -> Iterator[_Piece]:
    """Each minibatch may be standardised by itself, so they are taken from before that."""
    for weighting in on_first_line(update.reading.weightings):
        shape, site = weighting.entry.outputs[0].shape, weighting.entry.site
        keys, raw = rows.keys(weighting.path[-1].read, shape), weighting.factor
        values = numbers(raw)
        if isinstance(factor := weighting.factor, torch.Tensor):
            raw = raw_forms(update.reading.graph, factor)[-1]
            values = numbers(raw.reshape(factor.shape).expand(shape))
        yield _Piece(("weights", "factor"), keys, values, site, raw, weighting.path[-1].read)
        if is_first and not weighting.ratio:  # The weight may be a product of several factors.
            yield _Piece(
                ("weights", "gradient"), keys, weighting.weights, site, raw, weighting.path[-1].read
            )


def _actions(update: UpdateRead, rows: Rows) -> Iterator[_Piece]:
    for choice in on_first_line([each for each in update.reading.choices if each.weighting]):
        keys = rows.row_keys(choice.output, len(choice.trained))
        actions = np.where(choice.trained, choice.actions[:, 0], np.nan)
        yield _Piece(
            ("actions", None), keys, actions, choice.entry.site, (choice, update), choice.output
        )
