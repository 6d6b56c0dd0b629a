"""Which observation each element of an update's tensors was computed from.

A network's input is recognised by its keys. Those are carried forwards through every operation,
so that a row is still known after a shuffle, a transposition, or a loop over time.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.backends.torch.tensors import dense
from workbench.watching.learning.graph import JOINS, PICKS, Graph, by_row, only_moves
from workbench.watching.learning.keys import UNKNOWN, ZEROS, Keys, keys_of
from workbench.watching.learning.log import Log
from workbench.watching.learning.steps import ACTION_NUMBERS

RESHAPES = {"view", "_unsafe_view", "reshape", "flatten", "squeeze", "unsqueeze", "_reshape_alias"}
_REARRANGES = {*PICKS, "repeat", "flip", "roll", "masked_select", "repeat_interleave"}
_STORES = {"copy", "index_put", "_index_put_impl", "index_copy", "masked_scatter"}
_MOST_ELEMENTS = 4_000_000
_FURTHEST_BACK = 12


@dataclass(frozen=True)
class Source:
    """A batch of observations as the script had it, and the first layer that it went to."""

    tensor: torch.Tensor
    rows: int
    layer: Entry
    is_logged: bool
    """False if it is followed only because it is blank, or all its rows are alike."""
    joined_at: Entry | None = None
    """The operation that joined it to an action, on its way to that layer."""


class Traced(NamedTuple):
    """The observations behind a tensor."""

    keys: torch.Tensor
    """With the tensor's axes, each of length 1 if the observation is the same all along it."""
    source: Source
    depth: int
    """Layers passed. Where two meet, the shallower is the row's own, and the other its memory."""
    last_layer: int = 0
    """Its place on the tape. Of two that are equally deep, the earlier is the memory."""
    hops: int = 0
    """Operations since that layer. Of two from one layer, the memory has come further."""


class Rows:
    """Knows the observation behind each row of an update's tensors."""

    def __init__(self, graph: Graph, log: Log) -> None:
        self._graph, self._log = graph, log
        self._traced: dict[int, Traced] = {}
        self._stored: dict[int, Traced] = {}
        """By memory: keys for each element of a buffer that results were written into."""
        self._has_parts = any(stream.parts > 1 for stream in log.streams[-8:])
        entries = {entry.index: entry for entry in graph.entries}
        self._recognise(entries)
        for index in sorted(entries) if self._traced else ():
            try:
                self._pass(entries[index])
            except (RuntimeError, IndexError):  # an operator that cannot be run on keys
                continue

    @property
    def any_found(self) -> bool:
        return any(traced.source.is_logged for traced in self._traced.values())

    def of(self, tensor: Any) -> Traced | None:
        if not isinstance(tensor, torch.Tensor):
            return None
        if self._stored and dense(tensor) and (whole := self._stored.get(memory_of(tensor))):
            keys = whole.keys.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            return whole._replace(keys=_narrowed(keys))
        return self._traced.get(id(tensor))

    def keys(self, tensor: Any, shape: Any = None) -> Keys | None:
        """A key for each element, once the tensor is broadcast to `shape`."""
        if (traced := self.of(tensor)) is None:
            return None
        keys: Keys = traced.keys.expand(shape or tensor.shape).reshape(-1).numpy()
        return keys

    def row_keys(self, tensor: Any, count: int) -> Keys | None:
        """A key for each of its `count` rows, if each is from one observation."""
        table = by_row(self.keys(tensor), tensor.shape, count)
        return table[:, 0] if table is not None and (table == table[:, :1]).all() else None

    def action_given_to(self, output: torch.Tensor) -> tuple[torch.Tensor, Entry] | None:
        """What a critic takes beside its observation, and the operation that takes it."""
        graph, taken = self._graph, self._log.transitions["action"][-1:]
        width = int(np.isfinite(taken).sum())
        behind = graph.behind(output, past_layers=True)
        last_layer = max((e.index for e in behind if e.index in graph.layers), default=0)
        for entry in reversed(behind):
            parts: list[Any] = [graph.layers.get(entry.index)]
            if entry.op.name == "cat" and entry.inputs[0].shape[:-1] == entry.outputs[0].shape[:-1]:
                # The outputs of several critics may be joined too.
                forms = {(part.shape, (t := self.of(part)) and t.depth) for part in entry.inputs}
                parts = entry.inputs if entry.index < last_layer and len(forms) > 1 else []
            for part in reversed(parts):
                if part is None or not part.dim() or min(part.shape[-1], ACTION_NUMBERS) != width:
                    continue
                traced, maker = self.of(part), graph.maker(part, entry)
                is_chosen = traced and traced.depth and len(parts) > 1 and maker
                if part.is_floating_point() and (
                    is_chosen or not (traced or graph.from_network(part, entry))
                ):
                    return (part, entry) if self._is_whole(part, output) else None
        return None

    def _is_whole(self, actions: torch.Tensor, output: torch.Tensor) -> bool:
        """One pass may serve the present and the next states, of which the output is only half."""
        return output.numel() == 1 or not output.numel() % actions.shape[:-1].numel()

    def _recognise(self, entries: dict[int, Entry]) -> None:
        """Looks in the log for each layer's input, or for what that was made from."""
        graph = self._graph
        tried: dict[int, torch.Tensor] = {}
        inputs = []
        for index, data in graph.layers.items():
            forms = []
            for tensor, between in self._earlier_forms(data, entries[index]):
                if id(tensor) not in tried and (keys := self._keys_of(tensor)) is not None:
                    tried[id(tensor)] = keys
                if id(tensor) in tried:
                    forms.append((tensor, between))
            if forms:
                inputs.append((entries[index], forms))
        if not tried:
            return
        flat = [keys.reshape(-1).numpy() for keys in tried.values()]
        all_keys = np.concatenate(flat)
        known = np.split(self._log.knows(all_keys), np.cumsum([len(keys) for keys in flat]))
        share = dict(zip(tried, map(_share, flat, known), strict=False))
        logged = {key for key, seen in zip(tried, known, strict=False) if seen.any()}
        for layer, forms in inputs:
            best = max(share[id(tensor)] for tensor, _ in forms)
            for tensor, between in forms:
                if best and share[id(tensor)] >= (0.25 * best if not self._has_parts else 1e-9):
                    source = Source(tensor, tried[id(tensor)].numel(), layer, id(tensor) in logged)
                    self._traced.setdefault(id(tensor), Traced(tried[id(tensor)], source, 0))
                    entries |= {entry.index: entry for entry in between}
                    if not self._has_parts:
                        break

    def _earlier_forms(
        self, data: torch.Tensor, layer: Entry
    ) -> list[tuple[torch.Tensor, list[Entry]]]:
        """The layer's input, and then what it was before each cast, normaliser or concatenation."""
        graph = self._graph
        forms: list[tuple[torch.Tensor, list[Entry]]] = [(data, [layer])]
        for tensor, between in forms:
            sources = graph.tape.sources(tensor, between[-1].index)
            if len(between) > _FURTHEST_BACK or len(forms) > 2 * _FURTHEST_BACK or not sources:
                continue
            entry = sources[0]
            if entry.index in graph.layers:
                continue
            if tensor.numel() and sources[-1].op.name == "scatter":  # one-hot
                forms += [(read, [*between, sources[-1]]) for read in sources[-1].inputs[1:2]]
            elif entry.op.pointwise or only_moves(entry) or entry.op.name in ("cat", "one_hot"):
                most = entry.outputs[0].numel()
                rows = [r for r in entry.inputs if r.numel() <= most and _same_batch(entry, r)]
                forms += [(read, [*between, entry]) for read in rows]
        return [form for form in forms if not graph.from_network(form[0], form[1][-1])]

    def _keys_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if not dense(tensor) or not tensor.numel() or tensor.is_complex():
            return None
        shape = tensor.shape
        for cut in range(len(shape) + 1):
            width = shape[cut:].numel()
            if width in self._log.widths and (cut or len(shape) != 1 or tensor.is_floating_point()):
                keys = keys_of(tensor.reshape(-1, width)).cpu()
                return keys.reshape((*shape[:cut], *[1] * (len(shape) - cut)))
        return None

    def _pass(self, entry: Entry) -> None:
        name, is_layer = entry.op.name, entry.index in self._graph.layers
        reads = [self._graph.layers[entry.index]] if is_layer else entry.inputs
        known = [(read, traced) for read in reads if (traced := self.of(read))]
        if not known or not entry.outputs:
            return
        read, traced = min(known, key=lambda pair: _precedence(pair[1]))
        first, output = self.of(reads[0]), entry.outputs[0]
        if entry.op.writes and name in _STORES:
            self._store(entry)
            return
        results: list[torch.Tensor | None]
        if is_layer:
            results = [_fitted(traced.keys, read, out, entry, True) for out in entry.outputs]
            source = traced.source if traced.depth else replace(traced.source, layer=entry)
            traced = Traced(traced.keys, source, traced.depth + 1, entry.index)
        elif name in JOINS:
            results = [
                self._joined(
                    entry, [t for _, t in known if _precedence(t)[:2] == _precedence(traced)[:2]]
                )
            ]
            if not traced.depth:
                traced = traced._replace(source=replace(traced.source, joined_at=entry))
        elif name in RESHAPES:
            results = [_reshaped(traced.keys, read.shape, output.shape)]
        elif entry.op.view or name in _REARRANGES:
            if first is None:
                return
            traced, results = first, self._rerun(entry)
        else:
            results = [_fitted(traced.keys, read, out, entry, False) for out in entry.outputs]
        for output, keys in zip(entry.outputs, results, strict=False):
            seeded = id(output) in self._traced and self._traced[id(output)].source.tensor is output
            if keys is not None and keys.dim() == output.dim() and not seeded:
                self._traced[id(output)] = traced._replace(keys=keys, hops=traced.hops + 1)

    def _joined(self, entry: Entry, shallowest: list[Traced]) -> torch.Tensor | None:
        """Joins features of the same observations, or else batches of different ones."""
        keys, output = shallowest[0].keys, entry.outputs[0]
        axis = (entry.args[1] if len(entry.args) > 1 else 0) % output.dim()
        if entry.op.name == "cat" and keys.shape[axis] == 1 and (axis or output.dim() == 1):
            others = [other.keys for other in shallowest[1:]]
            if all(torch.equal(keys, other) for other in others):
                return keys
            if self._has_parts and all(other.shape == keys.shape for other in others):
                return self._of_all_parts([keys, *others])
        joined = self._rerun(entry)[0]
        if joined is None or entry.op.name != "stack" or output.is_contiguous():
            return joined
        # It has been transposed in place since, as in a recurrent layer with `batch_first`.
        return joined.permute(
            *np.argsort(np.argsort([-step for step in output.stride()], kind="stable")).tolist()
        )

    def _of_all_parts(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """A row is a logged one only if all its parts are, unlike one with a relabelled goal."""
        found = [self._log.find(keys.reshape(-1).numpy()) for keys in parts]
        states, nexts = found[0].states, found[0].nexts
        for other in found[1:]:
            states, nexts = states & other.states, nexts & other.nexts
        rarest = min(range(len(parts)), key=lambda part: len(found[part].rows))
        together = torch.from_numpy(states.found | nexts.found).reshape(parts[0].shape)
        return parts[rarest].where(together, UNKNOWN)

    def _rerun(self, entry: Entry) -> list[torch.Tensor | None]:
        """Runs an operation that only moves elements on their keys."""
        if max(output.numel() for output in entry.outputs) > _MOST_ELEMENTS and not entry.op.view:
            return [None]
        first, *rest = entry.args
        moved = (
            [*map(self._spread, first)] if isinstance(first, list | tuple) else self._spread(first)
        )
        if entry.op.name in ("detach", "alias", "lift_fresh"):
            return [_narrowed(moved)]  # type: ignore[arg-type]
        result = entry.op.run(moved, *map(_on_cpu, rest), **entry.kwargs)
        return [*map(_narrowed, result if isinstance(result, list | tuple) else [result])]

    def _spread(self, tensor: torch.Tensor) -> torch.Tensor:
        traced = self.of(tensor)
        return (traced.keys if traced else torch.tensor(UNKNOWN)).expand(tensor.shape)

    def _store(self, entry: Entry) -> None:
        target = entry.args[0]
        written = entry.args[1 if entry.op.name == "copy" else 2 + (entry.op.name == "index_copy")]
        size = target.untyped_storage().nbytes() // target.element_size() if dense(target) else 0
        traced = self.of(written)
        if not 0 < size <= _MOST_ELEMENTS or traced is None or not traced.depth:
            return
        if memory_of(target) in self._stored or self.of(target) is None:
            blank = traced._replace(keys=torch.full((size,), UNKNOWN))
            whole = self._stored.setdefault(memory_of(target), blank).keys
            keys = whole.as_strided(target.shape, target.stride(), target.storage_offset())
            rest = (self._spread(a) if a is written else _on_cpu(a) for a in entry.args[1:])
            entry.op.run(keys, *rest, **entry.kwargs)


def _share(keys: Keys, seen: Any) -> float:
    """How likely a batch is to be of observations. One that a fault has blanked is followed too."""
    if seen.any():
        return float((seen | (keys == ZEROS)).mean())
    is_blank = len(keys) >= 8 and (8 * len(np.unique(keys)) <= len(keys) or (keys == ZEROS).any())
    return 0.01 * is_blank


def _precedence(traced: Traced) -> tuple[bool, int, int, int]:
    return not traced.source.is_logged, traced.depth, -traced.last_layer, traced.hops


def _same_batch(entry: Entry, read: torch.Tensor) -> bool:
    """Whether the operand has the result's rows, unlike a normaliser's mean."""
    output = entry.outputs[0]
    return entry.op.name in ("cat", "one_hot", "expand") or read.numel() == output.numel()


def _on_cpu(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_cpu(item) for item in value]
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _narrowed(keys: torch.Tensor) -> torch.Tensor:
    """Leaves one element of each axis along which the keys do not change."""
    for axis in reversed(range(keys.dim())):
        if keys.shape[axis] > 1:
            first = keys.narrow(axis, 0, 1)
            if not keys.stride(axis) or bool((keys == first).all()):
                keys = first
    return keys


def _reshaped(keys: torch.Tensor, old: torch.Size, new: torch.Size) -> torch.Tensor | None:
    batch = max((axis + 1 for axis, size in enumerate(keys.shape) if size > 1), default=0)
    for cut in range(len(new) + 1):
        if new[:cut].numel() == old[:batch].numel():
            rows = keys.reshape(keys.shape[:batch]).expand(old[:batch])
            return rows.reshape((*new[:cut], *[1] * (len(new) - cut)))
    return _narrowed(keys.expand(old).reshape(new)) if old.numel() <= _MOST_ELEMENTS else None


def _fitted(
    keys: torch.Tensor, read: torch.Tensor, output: torch.Tensor, entry: Entry, is_layer: bool
) -> torch.Tensor | None:
    """The keys of a result that keeps its operand's rows, and at most loses axes of features."""
    lost = read.dim() - output.dim()
    if lost < 0:
        ones = [1] * -lost
        keys = keys.reshape((*keys.shape, *ones) if is_layer else (*ones, *keys.shape))
    elif lost:
        given = entry.args[1] if len(entry.args) > 1 and not is_layer else None
        axes = [given] if isinstance(given, int) else given if isinstance(given, list) else None
        axes = [axis % read.dim() for axis in axes or range(-lost, 0)]
        if any(keys.shape[axis] > 1 for axis in axes):
            keys = _narrowed(keys)  # The members of an ensemble have the same rows.
        if any(keys.shape[axis] > 1 for axis in axes):
            return None
        keys = keys.reshape([size for axis, size in enumerate(keys.shape) if axis not in axes])
    sizes = zip(keys.shape, output.shape, strict=False)
    return keys if all(size in (1, wanted) for size, wanted in sizes) else None
