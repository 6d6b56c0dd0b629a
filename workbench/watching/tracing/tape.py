"""The latest operations, with what each one read and wrote."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from workbench.watching.sites import Site
from workbench.watching.tracing.measure import dense

KEPT_OPS = 4000
KEPT_BYTES = 256_000_000
_SMALL_BYTES = 65_536

_BLANK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize", "set"}
_MOVES = {
    *("copy", "fill", "zero", "index_put", "_index_put_impl", "index_copy", "index_fill"),
    *("masked_fill", "masked_scatter", "scatter", "put"),
}
CONVERSIONS = {"_to_copy", "to", "clone", "contiguous", "reshape", "flatten", "_unsafe_view"}


class Op(NamedTuple):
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
    schema = getattr(function, "_schema", None)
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
    moves, pointwise = writes and name in _MOVES, torch.Tag.pointwise in function.tags
    run = function._op if type(function) is torch._ops.OpOverload else function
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
    """The same for a tensor and all its views."""
    return tensor.untyped_storage()._cdata if dense(tensor) else id(tensor)


class Entry:
    __slots__ = ("args", "before", "index", "kwargs", "op", "outputs", "site")

    def __init__(self, index: int, op: Op, args: Any, kwargs: Any, site: Site) -> None:
        self.index, self.op, self.args, self.kwargs, self.site = index, op, args, kwargs, site
        self.outputs: list[torch.Tensor] = []
        self.before: dict[int, torch.UntypedStorage | None] = {}
        """The memory that it overwrote, or None where that was too much to keep."""

    @property
    def inputs(self) -> list[torch.Tensor]:
        if not self.op.reads:
            return []
        named = [value for name, value in self.kwargs.items() if name != "out"]
        return tensors_in((*self.args, *named))

    @property
    def targets(self) -> list[torch.Tensor]:
        return tensors_in([self.kwargs["out"]] if "out" in self.kwargs else self.args[:1])

    def keep_what_it_overwrites(self) -> int:
        """Entries are examined later, when the values that they read may be gone. Gives bytes."""
        for target in filter(dense, self.targets):
            memory = target.untyped_storage()
            own = 0 if self.op.moves else 4 * target.numel() * target.element_size()
            cheap = memory.nbytes() <= max(_SMALL_BYTES, own)
            self.before[memory._cdata] = memory.clone() if cheap else None
        return sum(kept.nbytes() for kept in self.before.values() if kept is not None)


class Tape:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.bytes = 0
        self._made: dict[int, Entry] = {}
        self._written: dict[int, list[Entry]] = {}
        self._stand_ins: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        if entry.op.writes:
            for target in entry.outputs:
                self._written.setdefault(memory_of(target), []).append(entry)
            return
        for output in entry.outputs:
            self._made.setdefault(id(output), entry)
            if not entry.op.view:
                self.bytes += 4 * output.numel()  # near enough, and sparse ones have no `nbytes`

    def maker(self, tensor: torch.Tensor) -> Entry | None:
        entry = self._made.get(id(tensor))
        if entry is None and self._stand_ins and tensor in self._stand_ins:
            return self._made.get(id(self._stand_ins[tensor]))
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
        waiting = self.sources(tensor, before)
        while waiting:
            entry = waiting.pop()
            if entry.index not in found:
                found[entry.index] = entry
                for read in entry.inputs:
                    waiting += self.sources(read, entry.index)
        return [found[index] for index in sorted(found)]

    def behind_views(self, tensor: torch.Tensor) -> Iterator[Entry]:
        """Its maker and, for as long as that only reshaped or converted, the maker's maker."""
        limit = float("inf")
        while (entry := self.maker(tensor)) and entry.index < limit:
            yield entry
            if not (entry.op.view or entry.op.name in CONVERSIONS) or not entry.inputs:
                return
            tensor, limit = entry.inputs[0], entry.index

    def trim(self) -> None:
        """Keeps memory bounded. Call it only once the entries have been examined."""
        if self.bytes > KEPT_BYTES:
            self._rebuild([self._lightened(entry) for entry in self.entries[-KEPT_OPS:]])
            self.bytes = 0
        elif len(self.entries) > 3 * KEPT_OPS:
            self._rebuild(self.entries[-KEPT_OPS:])

    def clear(self) -> None:
        self._rebuild([])

    def _rebuild(self, entries: list[Entry]) -> None:
        self.entries, self.bytes, self._made, self._written = [], 0, {}, {}
        for entry in entries:
            self.add(entry)

    def _lightened(self, entry: Entry) -> Entry:
        """The same links and shapes, without large values or autograd's graph."""

        def light(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [light(item) for item in value]
            if not dense(value) or isinstance(value, torch.nn.Parameter):
                return value
            small = value.untyped_storage().nbytes() <= _SMALL_BYTES
            if small and value.grad_fn is None and value not in self._stand_ins:
                return value
            if value not in self._stand_ins:
                stand_in = value.detach() if small else torch.empty_like(value, device="meta")
                self._stand_ins[value] = stand_in.requires_grad_(value.requires_grad)
            return self._stand_ins[value]

        entry.args, entry.outputs = light(entry.args), light(entry.outputs)
        entry.kwargs = {name: light(value) for name, value in entry.kwargs.items()}
        return entry
