"""The latest operations, with what each one read and wrote."""

import operator
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.tensors import capturing, dense, node_of, unobserved
from workbench.watching.sites import Site

KEPT_OPS = 4000
KEPT_BYTES = 256_000_000
_SMALL_BYTES = 65_536
_INDEX = operator.attrgetter("index")
_HOLDERS = (torch.Tensor, torch.UntypedStorage, list, tuple)

_BLANK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize", "set"}
_MOVES = {
    *("copy", "fill", "zero", "index_put", "_index_put_impl", "index_copy", "index_fill"),
    *("masked_fill", "masked_scatter", "scatter", "put"),
}
_ACTIVATIONS = {
    *("celu", "elu", "hardshrink", "hardsigmoid", "hardtanh", "leaky_relu", "mish", "rad2deg"),
    *("relu6", "selu", "softplus", "softshrink", "threshold"),
}
"""These are pointwise, though older releases of torch do not tag them so."""
CONVERSIONS = {"_to_copy", "to", "clone", "contiguous", "reshape", "flatten", "_unsafe_view"}


class Op(NamedTuple):
    """What one of torch's operators does with its arguments."""

    name: str
    """Without the mark of an in-place or a list form."""
    writes: bool
    view: bool
    blank: bool
    """Leaves its memory as it found it."""
    moves: bool
    """Overwrites part of its first argument, without computing from it."""
    reads: bool
    """False if it takes only a shape from its argument."""
    pointwise: bool
    draws: bool
    run: Any


OPS: dict[int, Op] = {}
"""By the id of torch's operator, whose own hash is slow."""
_known: list[Any] = []


def op_of(function: Any) -> Op:
    _known.append(function)
    return OPS.setdefault(id(function), _described(function))


def _described(function: Any) -> Op:
    schema = private.schema_of(function)
    name = function.__name__.partition(".")[0].removeprefix("_foreach_").rstrip("_")
    if schema is None:  # a higher-order operator
        return Op(name, False, False, False, False, True, False, False, function)
    writes = schema.is_mutable and torch.Tag.inplace_view not in function.tags
    # Under inference mode `to` and `reshape` arrive whole, and may copy.
    composite = function.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
    view = (function.is_view and not composite and name != "lift_fresh") or (
        schema.is_mutable and not writes
    )
    reads = not (name.endswith("_like") or name.startswith("new_"))
    moves = writes and name in _MOVES
    pointwise = torch.Tag.pointwise in function.tags or name in _ACTIVATIONS
    run = private.fastest_form(function)
    draws = torch.Tag.nondeterministic_seeded in function.tags
    return Op(name, writes, view, name in _BLANK, moves, reads, pointwise, draws, run)


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def memory_of(tensor: torch.Tensor) -> int:
    """Identifies a tensor's storage, so it is the same for all its views."""
    return private.storage_id(tensor.untyped_storage()) if dense(tensor) else id(tensor)


class Entry:
    """One operation that ran: its operator, arguments, results and line."""

    __slots__ = ("_inputs", "args", "before", "index", "kwargs", "op", "outputs", "site")

    def __init__(self, index: int, op: Op, args: Any, kwargs: Any, site: Site) -> None:
        self.index, self.op, self.args, self.kwargs, self.site = index, op, args, kwargs, site
        self.outputs: list[torch.Tensor] = []
        self._inputs: list[torch.Tensor] | None = None
        self.before: dict[int, torch.UntypedStorage | None] = {}
        """The memory that it overwrote, or None where that was too much to keep."""

    @property
    def inputs(self) -> list[torch.Tensor]:
        if self._inputs is None:
            named = [value for name, value in self.kwargs.items() if name != "out"]
            self._inputs = tensors_in((*self.args, *named)) if self.op.reads else []
        return self._inputs

    @property
    def values(self) -> tuple[Any, ...]:
        """All that it was given."""
        return (*self.args, *self.kwargs.values()) if self.kwargs else tuple(self.args)

    @property
    def targets(self) -> list[torch.Tensor]:
        return tensors_in([self.kwargs["out"]] if "out" in self.kwargs else self.args[:1])

    def keep_what_it_overwrites(self) -> int:
        """Entries are examined later, when the values that they read may be gone. Gives bytes."""
        for target in filter(dense, self.targets):
            memory = target.untyped_storage()
            own = 0 if self.op.moves else 4 * target.numel() * target.element_size()
            cheap = memory.nbytes() <= max(_SMALL_BYTES, min(own, KEPT_BYTES // 4))
            self.before[private.storage_id(memory)] = memory.clone() if cheap else None
        return sum(kept.nbytes() for kept in self.before.values() if kept is not None)


class Tape:
    """The traced operations in order, linked by the tensors that they made and read.

    It holds its entries' tensors until they take `KEPT_BYTES`, and then only their shapes.
    A tensor counts with its whole storage, whoever made it: a view keeps all of that alive.
    """

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.copied_bytes = self.evidence_bytes = 0
        """In copies of what unexamined entries overwrote, and of non-finite values' origins."""
        self.traced_bytes = 0
        """In all the tensors that it has ever taken up."""
        self._made: dict[int, Entry] = {}
        self._written: dict[int, list[Entry]] = {}
        self._stand_ins: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._held: dict[int, int] = {}
        """The size of each memory, other than a weight's."""
        self._held_bytes = 0
        self._counted: set[int] = set()
        """The ids of the tensors whose memory is counted."""
        self._weights: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._weight_bytes = 0
        """Of weights first met since the tape was last empty. The script holds the older ones."""
        self._swept = 0
        """So many of the first entries hold no large memory."""
        self._reserve = 0
        """Room for what was dropped from a graph that later entries extend, and so keep alive."""
        self._borrowed: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """The memories that belong to compiled code, each with its copy once there is one."""
        self.made_up: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """The memories that a shadow filled from other random numbers than its compiled code's."""

    @property
    def overfull(self) -> bool:
        others = self.copied_bytes + self.evidence_bytes + self._reserve
        return self._held_bytes + self._weight_bytes + others > KEPT_BYTES

    def add(self, entry: Entry) -> None:
        if self._borrowed and any(map(self._is_borrowed, tensors_in(entry.values))):
            self._copy_borrowed(entry)
        held = self._held_bytes
        self._append(entry)
        self.traced_bytes += self._held_bytes - held

    def borrow(self, tensors: list[torch.Tensor]) -> None:
        """Marks results of compiled code. Its next call may reuse their memory, so only copies of
        them go on the tape.
        """
        for tensor in filter(dense, tensors):
            self._borrowed[tensor.untyped_storage()] = None
            self.evidence_bytes += tensor.untyped_storage().nbytes()  # Autograd may hold it.

    def replace_last_result(self, view: torch.Tensor) -> None:
        """Has the last entry make this view of its one result, in place of that result."""
        entry = self.entries[-1]
        self._made.pop(id(entry.outputs[0]), None)
        self._counted.discard(id(entry.outputs[0]))
        self._counted.add(id(view))
        entry.outputs = [view]
        self._index(entry)

    def _append(self, entry: Entry) -> None:
        self.entries.append(entry)
        self._index(entry)
        counted = self._counted
        for value in entry.values:
            if isinstance(value, _HOLDERS) and id(value) not in counted:
                self._count(value)
        if entry.op.view:
            counted.update(map(id, entry.outputs))
        else:  # Also one that is counted: `out=` may have resized it.
            for output in entry.outputs:
                self._count(output)

    def _index(self, entry: Entry) -> None:
        for output in entry.outputs:
            if entry.op.writes:
                self._written.setdefault(memory_of(output), []).append(entry)
            else:
                self._made.setdefault(id(output), entry)

    def _count(self, value: Any) -> None:
        if isinstance(value, list | tuple):
            for item in value:
                if isinstance(item, torch.Tensor) and id(item) not in self._counted:
                    self._count(item)
            return
        self._counted.add(id(value))
        if type(value) is torch.nn.Parameter and dense(value):
            if (weights := value.untyped_storage()) not in self._weights:
                self._weights.add(weights)
                self._weight_bytes += weights.nbytes()
            return
        memory, size = _memory_and_size(value)
        self._held_bytes += size - self._held.get(memory, 0)
        self._held[memory] = size

    def is_made_up(self, tensor: torch.Tensor) -> bool:
        return bool(self.made_up) and dense(tensor) and tensor.untyped_storage() in self.made_up

    def maker(self, tensor: torch.Tensor) -> Entry | None:
        entry = self._made.get(id(tensor))
        if entry is None and self._stand_ins and tensor in self._stand_ins:
            return self.maker(self._stand_ins[tensor])
        return entry

    def writers(self, tensor: torch.Tensor) -> list[Entry]:
        return self._written.get(memory_of(tensor), []) if self._written else []

    def sources(self, tensor: torch.Tensor, before: float = float("inf")) -> list[Entry]:
        """What made the tensor, and what has written into it since."""
        maker = self.maker(tensor)
        found = [writer for writer in self.writers(tensor) if writer.index < before]
        return [maker, *found] if maker and maker.index < before else found

    def ancestry(self, tensor: torch.Tensor, before: float = float("inf")) -> list[Entry]:
        """All that the tensor was computed from, oldest first."""
        found: dict[int, Entry] = {}
        taken: dict[int, int] = {}  # How many of each buffer's writers: it has one for every step.
        waiting = [(tensor, before)]
        while waiting:
            read, limit = waiting.pop()
            maker = self.maker(read)
            sources = [maker] if maker and maker.index < limit else []
            if writers := self.writers(read):
                first, last = taken.get(id(writers), 0), bisect_left(writers, limit, key=_INDEX)
                sources += writers[first:last]
                taken[id(writers)] = max(first, last)
            for entry in sources:
                if entry.index not in found:
                    found[entry.index] = entry
                    waiting += [(each, entry.index) for each in entry.inputs]
        return [found[index] for index in sorted(found)]

    def behind_views(self, tensor: torch.Tensor) -> Iterator[Entry]:
        """Its maker and, for as long as that only reshaped or converted, the maker's maker."""
        limit = float("inf")
        while (entry := self.maker(tensor)) and entry.index < limit:
            yield entry
            if not (entry.op.view or entry.op.name in CONVERSIONS) or not entry.inputs:
                return
            tensor, limit = entry.inputs[0], entry.index

    def trim(self, examined: list[Entry]) -> bool:
        """Keeps memory bounded, at the least loss. Returns False if it had to forget weights."""
        for entry in examined:
            if entry.before:
                entry.before = {}
        self.copied_bytes = 0
        if len(self.entries) > 3 * KEPT_OPS:
            self._rebuild(self.entries[-KEPT_OPS:])
        if self._weight_bytes > KEPT_BYTES // 2:  # The script may be making network after network.
            self.clear()
            return False
        if self.overfull:
            self._drop_large()
            if self._is_crowded():
                self._drop_values()
            while self.entries and self._is_crowded():
                self._rebuild(self.entries[(len(self.entries) + 1) // 2 :])
        return True

    def clear(self) -> None:
        self._rebuild([])
        self.copied_bytes = self.evidence_bytes = self._weight_bytes = self._reserve = 0

    def _is_crowded(self) -> bool:
        room = max(0, KEPT_BYTES - self._weight_bytes - self._reserve)
        return self._held_bytes + self.evidence_bytes > room // 2

    def _rebuild(self, entries: list[Entry]) -> None:
        self.entries, self._made, self._written = [], {}, {}
        self._held, self._held_bytes, self._counted, self._swept = {}, 0, set(), 0
        for entry in entries:
            self._append(entry)

    def _drop_large(self) -> None:
        """Drops large tensors, and autograd's graph if that may have saved them.

        A replay buffer may fill the tape at each use, so this passes only the new entries.
        """
        limit = max(_SMALL_BYTES, KEPT_BYTES // 16)
        # The latest entry is passed again, since its result is not yet part of a graph.
        recent, self._swept = self.entries[self._swept :], max(0, len(self.entries) - 1)
        large = set()

        def is_large(value: Any) -> bool:
            return _memory_and_size(value)[1] > limit and not isinstance(value, torch.nn.Parameter)

        learning = (e for e in recent if any(read.requires_grad for read in e.inputs))
        in_graph = any(is_large(t) for e in learning for t in (*e.inputs, *e.outputs))
        cuts, self._reserve = in_graph or self._reserve, in_graph * KEPT_BYTES // 2

        def light(value: Any) -> Any:
            if is_large(value):
                large.add(_memory_and_size(value)[0])
            elif not (cuts and dense(value) and node_of(value)):
                return value
            stand_in = self._stand_in(value, _shape_of if is_large(value) else torch.Tensor.detach)
            self._counted.discard(id(value))
            if maker := self._made.pop(id(value), None):
                self._made[id(stand_in)] = maker
            return stand_in

        for entry in recent:
            outputs = entry.outputs
            _replace_tensors(entry, light)
            if any(map(operator.is_not, outputs, entry.outputs)):
                self._index(entry)
        for memory in large:
            self._held_bytes -= self._held.pop(memory, 0)
            self._written.pop(memory, None)

    def _drop_values(self) -> None:
        """Leaves the same links and shapes, with only small values and without autograd's graph."""

        def light(value: Any) -> Any:
            if isinstance(value, torch.nn.Parameter) or getattr(value, "is_meta", False):
                return value
            small = dense(value) and _memory_and_size(value)[1] <= _SMALL_BYTES
            if not small and dense(self._stand_ins.get(value)):
                return self._stand_in(self._stand_ins[value], _shape_of)
            if small and node_of(value) is None and value not in self._stand_ins:
                return value
            return self._stand_in(value, torch.Tensor.detach if small else _shape_of)

        entries = self.entries[-KEPT_OPS:]
        for entry in entries:
            _replace_tensors(entry, light)
        self._rebuild(entries)
        self.evidence_bytes = 0

    def _stand_in(self, value: Any, make: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """The same one each time, since entries are linked by their tensors' identity."""
        if not isinstance(value, torch.Tensor):  # a bare storage, as when a file is loaded
            return None
        if value not in self._stand_ins:
            self._stand_ins[value] = make(value)
        stand_in = self._stand_ins[value]
        # An operation's result learns only afterwards that it requires a gradient.
        if value.requires_grad and not (stand_in.requires_grad or stand_in.is_inference()):
            stand_in.requires_grad_()
        return stand_in

    def _is_borrowed(self, value: Any) -> bool:
        return dense(value) and value.untyped_storage() in self._borrowed

    def _copy_borrowed(self, entry: Entry) -> None:
        def view(value: torch.Tensor) -> torch.Tensor:
            memory = value.untyped_storage()
            if capturing() or memory.nbytes() > KEPT_BYTES // 16:
                return _shape_of(value)
            if self._borrowed[memory] is None:
                self._borrowed[memory] = memory.clone()
            place = value.storage_offset(), value.shape, value.stride()
            return value.new_empty(0).set_(self._borrowed[memory], *place)

        def copied(value: Any) -> Any:
            return self._stand_in(value, view) if self._is_borrowed(value) else value

        with unobserved():
            for output in filter(dense, entry.outputs) if entry.op.writes else ():
                memory = output.untyped_storage()
                if (copy := self._borrowed.get(memory)) is not None:
                    entry.before[private.storage_id(copy)] = entry.before.pop(
                        private.storage_id(memory), None
                    )
                    copy.copy_(memory)
            _replace_tensors(entry, copied)


def _memory_and_size(value: Any) -> tuple[int, int]:
    """Identifies the memory that a tensor or a storage keeps alive, and gives its bytes."""
    if not isinstance(value, torch.Tensor):
        return private.storage_id(value), value.nbytes()
    if private.has_storage(value):
        memory = value.untyped_storage()
        return private.storage_id(memory), 0 if value.is_meta else memory.nbytes()
    stored = (
        value.numel()
        if value.layout in (torch.strided, private.MKLDNN)
        else private.stored_values(value)
    )
    return id(value), stored * (value.element_size() + 8 * value.dim())


def _shape_of(tensor: torch.Tensor) -> torch.Tensor:
    if dense(tensor) and not tensor.is_quantized:
        return torch.empty_like(tensor, device="meta")
    return torch.empty(0 if tensor.is_nested else tensor.shape, device="meta")


def _replace_tensors(entry: Entry, replace: Callable[[Any], Any]) -> None:
    def replaced(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [replaced(item) for item in value]
        return replace(value) if isinstance(value, _HOLDERS) else value

    entry._inputs = None
    entry.args, entry.outputs = replaced(entry.args), replaced(entry.outputs)
    entry.kwargs = {name: replaced(value) for name, value in entry.kwargs.items()}
