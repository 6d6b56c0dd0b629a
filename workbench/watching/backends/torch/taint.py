"""Finds where non-finite values originate on the tape, and follows them from tensor to tensor."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from workbench.watching.arrays import kind_of
from workbench.watching.backends.torch.explain import explain_forward
from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.backends.torch.tensors import all_finite, dense, measurable, sizes
from workbench.watching.context import Clock
from workbench.watching.origins import Explanation, Kind, Origin, Taint

_NORMALISERS = {"_softmax", "_log_softmax", "softmax", "log_softmax", "logsumexp", "_safe_softmax"}
_LEAVING = {"detach", "_local_scalar_dense", "item"}
_REPLACING = {"nan_to_num", "where", "masked_fill", "index_put", "clamp"}
_KEPT_ELEMENTS = 4_000_000
_LOADED = Explanation("The data that is loaded here is not finite.", "Inspect the file.", {})
_UNWRITTEN = Explanation(
    "This memory is read before all of it has been written, unless code outside torch wrote it.",
    "Fill all of it first, or make it with zeros.",
    {},
)


class Taints:
    """Marks the storage of each non-finite tensor with its taint, batch by batch."""

    def __init__(self, clock: Clock, from_outside: Callable[[Kind], Origin | None]) -> None:
        self._clock, self._from_outside = clock, from_outside
        self._taints: weakref.WeakKeyDictionary[Any, Taint] = weakref.WeakKeyDictionary()
        self._blank: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._left_torch: Taint | None = None
        self._left_at = self._copied = 0
        self._marked = False
        self._unbroken = True
        """Everything so far was traced, so a second run would show no more."""

    def after_gap(self) -> None:
        """What happens to memory from now on is not known."""
        self._blank.clear()
        self._unbroken = False

    def taint_of(self, tensor: torch.Tensor) -> Taint | None:
        return self._taints.get(tensor.untyped_storage()) if dense(tensor) else None

    def recently_left(self) -> Taint | None:
        """The latest non-finite tensor that may have become NumPy's or Python's numbers."""
        left = self._left_torch
        return left if left and self._clock.step - self._left_at <= 1 else None

    def mark(self, tensor: torch.Tensor, taint: Taint) -> None:
        if dense(tensor):
            self._taints[tensor.untyped_storage()] = taint
            self._marked = True

    def examine(self, entries: list[Entry]) -> int:
        """Returns how many bytes it copied as evidence, which live as long as their tensors."""
        self._copied = 0
        results: list[torch.Tensor] = []
        constants = False
        for entry in entries:
            op = entry.op
            if op.blank:
                for output in filter(dense, entry.outputs):
                    self._blank[output.untyped_storage()] = entry.site, op.name
                continue
            if op.writes and self._blank:
                for output in filter(dense, entry.outputs):
                    whole = output.nbytes == output.untyped_storage().nbytes()
                    if whole and (not op.moves or op.name in ("copy", "fill", "zero")):
                        self._blank.pop(output.untyped_storage(), None)
            if op.moves:
                results += filter(dense, entry.inputs[1:])
                constants = constants or _constant(entry) is not None
            elif not op.view:
                results += entry.outputs
        marked, self._marked = self._marked, False
        if marked or constants or not all_finite(results):
            self._follow(entries)
            self._marked = False
        return self._copied

    def _follow(self, entries: list[Entry]) -> None:
        past = Past(entries)
        working = [e for e in entries if e.op.name in _LEAVING or not (e.op.view or e.op.blank)]
        wanted = [(past.inputs(entry), past.outputs(entry)) for entry in working]
        known = {id(v): v for pair in wanted for side in pair for _, v in side if v is not None}
        kinds = dict(zip(known, map(kind_of, sizes(list(known.values()))), strict=True))
        for entry, (inputs, outputs) in zip(working, wanted, strict=True):
            bad = []
            for tensor, value in inputs:
                taint = self.taint_of(tensor)
                if kind := kinds[id(value)] if value is not None else taint and taint.origin.kind:
                    bad.append((tensor, kind, taint))
            if entry.op.moves:  # Its target may be a whole replay buffer, so is not looked at.
                made = _worst([_constant(entry), *(kind for _, kind, _ in bad)])
                spoiled = [(tensor, tensor) for tensor in entry.outputs if made]
            else:
                spoiled = [(t, v) for t, v in outputs if v is not None and kinds[id(v)]]
                made = _worst([kinds[id(value)] for _, value in spoiled])
            self._note_uses(entry, bad, made)
            if made and entry.op.name not in _LEAVING:
                values = [tensor if value is None else value for tensor, value in inputs]
                values += [t for t in entry.inputs if dense(t) and t.numel() == 0]
                taint = self._taint(entry, made, bad, values, spoiled[0][1])
                for tensor, _ in spoiled:
                    self.mark(tensor, taint)

    def _note_uses(self, entry: Entry, bad: list[Any], made: Kind | None) -> None:
        for _, kind, taint in bad:
            if taint is None:
                continue
            if entry.op.name in _NORMALISERS and kind == "inf" and made != "nan":
                taint.origin.intended = True
            elif entry.op.name in _LEAVING and not taint.origin.intended:
                self._left_torch, self._left_at = taint, self._clock.step
            elif entry.op.name in _REPLACING and not made:
                taint.origin.replaced_at = entry.site
            elif entry.op.pointwise and not made and entry.outputs[0].is_floating_point():
                taint.origin.absorbed = True

    def _taint(
        self, entry: Entry, made: Kind, bad: list[Any], values: list[torch.Tensor], output: Any
    ) -> Taint:
        if not bad:
            fresh = entry.op.name in ("lift_fresh", "lift_fresh_copy")
            return (
                self._arrival(entry, made, output)
                if fresh
                else self._originate(entry, made, values, output)
            )
        taints = [(kind, t or self._unknown(entry, tensor, kind)) for tensor, kind, t in bad]
        # NaN outranks infinity, and an accident outranks a mask.
        kind, taint = min(taints, key=lambda pair: (pair[0] != "nan", pair[1].origin.intended))
        if made == "nan" and kind == "inf" and taint.origin.intended:
            taint = self._originate(entry, made, values, output)
            taint.origin.cause = taint.origin
            return taint
        return taint.through(entry.site, entry.op.name)

    def _originate(
        self, entry: Entry, kind: Kind, inputs: list[torch.Tensor], output: Any
    ) -> Taint:
        name, constant = entry.op.name, _constant(entry)
        numbers = [value for value in entry.args if isinstance(value, int | float)]
        kept = [keep(value) for value in inputs]
        result = None if entry.op.moves else keep(output)
        tensors = {"inputs": kept, "output": result}
        self._copied += sum(c.nbytes for c in (*kept, result) if c is not None and not c.is_meta)

        def explain() -> Explanation:
            return explain_forward(name, kept, numbers, result, kind, constant, origin.cause)

        origin = Origin("forward", kind, self._clock.step, entry.site, name, explain)
        origin.intended, origin.tensors = constant == "inf", tensors
        origin.literal = constant is not None or not inputs
        return Taint(origin)

    def _arrival(self, entry: Entry, kind: Kind, value: torch.Tensor) -> Taint:
        """A tensor made from NumPy's or Python's numbers."""
        outside, left = self._from_outside(kind), self.recently_left()
        literal = kind == "inf" and value.dim() == 0
        if outside and not (literal and outside.stage != "env"):
            return Taint(outside).through(entry.site, "made into a tensor")
        if left and not literal:
            return left.through(entry.site, "made into a tensor")
        taint = self._originate(entry, kind, [], value)
        taint.origin.op, taint.origin.intended = "tensor", literal
        return taint

    def _unknown(self, entry: Entry, tensor: torch.Tensor, kind: Kind) -> Taint:
        step = self._clock.step
        if (outside := self._from_outside(kind)) and outside.stage == "env":
            origin = outside
        elif made := self._blank.get(tensor.untyped_storage()):
            explanation = _LOADED if made[1] == "set" else _UNWRITTEN
            origin = Origin("forward", kind, step, made[0], made[1], lambda: explanation)
        else:
            is_weight = isinstance(tensor, torch.nn.Parameter)
            what = "A weight" if is_weight else "An input"
            early = Explanation(f"{what} of this operation was not finite already.", "", {})
            name = entry.op.name
            origin = Origin("forward", kind, step, entry.site, name, lambda: early, self._unbroken)
            origin.intended = kind == "inf" and not is_weight  # most likely a stored mask
        self.mark(tensor, Taint(origin))
        return Taint(origin)


class Past:
    """Tensors' values as they were at an entry, before later entries overwrote them."""

    def __init__(self, entries: list[Entry]) -> None:
        self._overwritten: dict[int, list[Entry]] = {}
        for entry in entries:
            for memory in entry.before:
                self._overwritten.setdefault(memory, []).append(entry)

    def inputs(self, entry: Entry) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        read = entry.inputs[1:] if entry.op.moves else entry.inputs
        fresh = entry.op.name.startswith("lift_fresh") or entry.op.name in _RANDOM_FILLS
        return [] if fresh else [(t, self.at(t, entry.index)) for t in read if measurable(t)]

    def outputs(self, entry: Entry) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        made = [] if entry.op.moves else entry.outputs
        return [(t, self.at(t, entry.index + 1)) for t in made if measurable(t)]

    def at(self, tensor: torch.Tensor, index: int) -> torch.Tensor | None:
        memory = memory_of(tensor)
        writer = next((e for e in self._overwritten.get(memory, ()) if e.index >= index), None)
        if writer is None:
            return tensor
        kept = writer.before[memory]
        if kept is None:
            return None
        return tensor.new_empty(0).set_(
            kept, tensor.storage_offset(), tensor.shape, tensor.stride()
        )


_RANDOM_FILLS = {"uniform", "exponential", "random", "cauchy", "geometric", "log_normal"}


def keep(tensor: torch.Tensor) -> torch.Tensor:
    """A copy for the evidence; of a huge tensor, only its shape."""
    if tensor.numel() > _KEPT_ELEMENTS:
        return torch.empty_like(tensor, device="meta")
    return tensor.detach().clone()


def _constant(entry: Entry) -> Kind | None:
    """A non-finite number among the arguments. An unbounded clamp or norm is none."""
    if entry.op.name in ("clamp", "linalg_vector_norm", "norm", "hardtanh"):
        return None
    numbers = [value for value in entry.args if type(value) is float and not math.isfinite(value)]
    return _worst([kind_of(number) for number in numbers])


def _worst(kinds: list[Kind | None]) -> Kind | None:
    return "nan" if "nan" in kinds else "inf" if "inf" in kinds else None
