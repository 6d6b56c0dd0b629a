"""Runs the programs of a launch side by side: each operation once, for many programs.

Where they part ways, in an `if` or a loop, each way is run with a mask of the programs that take
it. The others compute along, but touch no memory, and their results are dropped.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from workbench.auditing.subjects.hosted.triton import arithmetic
from workbench.auditing.subjects.hosted.triton.arithmetic import Value, whole
from workbench.auditing.subjects.hosted.triton.generator import Draw, Generator
from workbench.auditing.subjects.hosted.triton.ir import (
    Function,
    Module,
    Operation,
    Region,
    UnsupportedError,
)
from workbench.auditing.subjects.hosted.triton.memory import (
    Access,
    ProgramError,
    Tensors,
    advanced,
)
from workbench.auditing.subjects.kernel.faults import FAULTS
from workbench.core.findings import Where
from workbench.cuda.machine import Triple
from workbench.samplers.loading import innermost_own_line

Values = Sequence[Value]
Scope = dict[str, Value]

ELEMENTS_AT_ONCE = 2**16
"""So many programs run together that the largest value has this size, and stays in the cache."""
_ALL = np.ones(1, bool)
_NO_EFFECT = ("tt.print", "gpu.barrier", "ttg.barrier", "llvm.intr.assume")
_PAD_WITH_NAN = [2]
_ENDLESS = 2**24  # steps of a `for` loop, which only a wrong bound asks for
_REDUCTIONS: dict[str, np.ufunc] = {  # in which the order does not matter
    "arith.addi": np.add,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
}


class Programs:
    """One launch. It raises ProgramError or UnsupportedError, and `where` then gives the line."""

    def __init__(
        self, module: Module, grid: Triple, tensors: Tensors, generator: Generator, timeout: float
    ) -> None:
        self._module, self._grid, self._tensors = module, grid, tensors
        self._generator, self._timeout = generator, timeout
        self._numbers, self._deadline = np.zeros(1, int), math.inf
        self._operation = module.kernel.definition
        self._calls: list[tuple[Operation, Function]] = []
        self._whiles: list[Operation] = []
        self._steps: dict[str, Callable[[Operation, Any, Value, Scope], Values]] = {
            "tt.get_program_id": self._program_id,
            "tt.get_num_programs": self._num_programs,
            "tt.call": self._call,
            "scf.if": self._if,
            "scf.for": self._for,
            "scf.while": self._while,
            "tt.reduce": self._reduce,
            "tt.scan": self._scan,
            "tt.assert": self._assert,
            "tt.load": self._load,
            "tt.store": self._store,
            "tt.atomic_rmw": self._atomic,
            "tt.atomic_cas": self._atomic,
            "tt.addptr": lambda op, given, *_: [advanced(given[0], given[1], op.types[0].element)],
            "tt.ptr_to_int": lambda _, given, *__: [tensors.to_addresses(given[0])],
            "tt.int_to_ptr": lambda _, given, *__: [tensors.from_addresses(given[0])],
            "tt.make_tensor_ptr": _block_pointer,
            "tt.advance": _advance_block,
            **dict.fromkeys(_NO_EFFECT, lambda *_: []),
        }

    def run(self, arguments: Values) -> None:
        total, module = math.prod(self._grid), self._module
        together = 1 if module.waits else max(1, ELEMENTS_AT_ONCE // module.widest)
        with np.errstate(all="ignore"):
            for first in range(0, total, together):
                self._numbers = np.arange(first, min(first + together, total))
                self._deadline = time.process_time() + self._timeout
                self._region(module.kernel.definition.regions[0], arguments, _ALL, {})

    def where(self) -> Where:
        """Returns the user's innermost line, or for an installed kernel its own."""
        places = [self._operation.where, *(call.where for call, _ in reversed(self._calls))]
        lines = ((p.file, p.line) for p in places if p.file and "/triton/language/" not in p.file)
        own = innermost_own_line(lines)
        return own if own.file else places[-1]

    def _region(self, region: Region, arguments: Values, active: Value, scope: Scope) -> Values:
        """Returns what the region yields. Each block runs once, for the programs that reach it."""
        waiting = {next(iter(region)): (active, arguments)}
        results: Values | None = None
        for label, block in region.items():
            if label not in waiting:
                continue
            active, arguments = waiting.pop(label)
            scope.update(zip(block.parameters, arguments, strict=True))
            given: Values = []
            for operation in block.operations:
                given = [scope[name] for name in operation.operands]
                self._operation = operation
                if step := self._steps.get(operation.name):
                    scope.update(
                        zip(operation.results, step(operation, given, active, scope), strict=True)
                    )
                elif len(operation.results) == 1:
                    scope[operation.results[0]] = arithmetic.compute(operation, given)
                elif operation.name.endswith(("return", "yield", "condition", "br")):
                    break
                else:
                    parts = arithmetic.compute(operation, given)
                    scope.update(zip(operation.results, parts, strict=True))
                    given = []
                for name in operation.last_uses:
                    del scope[name]
            else:
                return []  # An empty yield is not printed.
            if not operation.targets:
                results = given if results is None else _merge(active, given, results)
            ways = [given[0], ~given[0]] if len(operation.targets) == 2 else [_ALL]
            for way, (target, names) in zip(ways, operation.targets, strict=False):
                taking, passed = active & way, [scope[name] for name in names]
                if target in waiting:
                    others, theirs = waiting[target]
                    waiting[target] = taking | others, _merge(taking, passed, theirs)
                elif taking.any():
                    waiting[target] = taking, passed
        return results or []

    def _program_id(self, operation: Operation, *_: Any) -> Values:
        axis = "xyz".index(operation.keyword)
        return [(self._numbers // math.prod(self._grid[:axis]) % self._grid[axis]).astype("i4")]

    def _num_programs(self, operation: Operation, *_: Any) -> Values:
        return [np.array([self._grid["xyz".index(operation.keyword)]], "i4")]

    def _call(self, operation: Operation, given: Values, active: Value, _: Scope) -> Values:
        function = self._module.functions[operation.symbol]
        self._calls.append((operation, function))
        results = self._region(function.definition.regions[0], given, active, {})
        if function.is_generator:
            outermost = next(called for _, called in self._calls if called.is_generator)
            if function.name == "philox_impl":
                shape = (*operation.types[-1].shape, len(self._numbers))
                draw = Draw(outermost.name, given, shape, self._numbers, active, self.where)
                results = self._generator.draw(draw, results)
            if function is outermost:
                self._generator.returned(results)
        self._calls.pop()
        return results

    def _if(self, operation: Operation, given: Values, active: Value, scope: Scope) -> Values:
        taken = [
            self._region(region, [], taking, scope)
            for region, taking in zip(
                operation.regions, (active & given[0], active & ~given[0]), strict=False
            )
            if taking.any()
        ]
        return _merge(given[0], *taken) if len(taken) == 2 else taken[0] if taken else []

    def _for(self, operation: Operation, given: Values, active: Value, scope: Scope) -> Values:
        index, end, step, *carried = given
        read = arithmetic.unsigned if operation.keyword == "unsigned" else np.asarray
        while (active := active & (read(index) < read(end))).any():
            if time.process_time() > self._deadline:
                left = np.where(active, (end.astype("f8") - index) / step, 0)
                self._stop(operation, active, ends=bool(((left >= 0) & (left < _ENDLESS)).all()))
            results = self._region(operation.regions[0], [index, *carried], active, scope)
            index, carried = index + step, _merge(active, results, carried)
        return carried

    def _while(self, operation: Operation, given: Values, active: Value, scope: Scope) -> Values:
        before, body = operation.regions
        goes_on, *results = self._region(before, given, active, scope)
        self._whiles.append(operation)
        while (active := active & goes_on).any():
            if time.process_time() > self._deadline:
                self._stop(operation, active, ends=False)
            carried = self._region(body, results, active, scope)
            goes_on, *passed = self._region(before, carried, active, scope)
            results = _merge(active, passed, results)
        self._whiles.pop()
        return results

    def _stop(self, loop: Operation, active: Value, ends: bool) -> NoReturn:
        """Ends a loop that has run out of time. One that `ends` by itself is only slow."""
        self._operation, seconds = loop, f"{self._timeout:g} s"
        if ends and not self._whiles:
            raise UnsupportedError(f"a loop that takes more than the timeout of {seconds}")
        if self._module.waits and math.prod(self._grid) > 1:
            raise UnsupportedError("a program that waits for a later one")
        self._operation = self._whiles[-1] if ends else loop
        what = f"is still running after {seconds}, and was stopped."
        raise ProgramError("hang", what, FAULTS["hang"][2], self._first(active))

    def _assert(self, operation: Operation, given: Values, active: Value, _: Scope) -> Values:
        if (failing := active & ~given[0]).any():
            what = f"fails an assertion{f': {operation.string}' if operation.string else ''}."
            program = self._first(failing)
            raise ProgramError(
                "assert", what, FAULTS["assert"][2], program, exception="AssertionError"
            )
        return []

    def _first(self, lanes: Value) -> int:
        """Returns the first program that has one of these lanes."""
        return int(self._numbers[lanes.reshape(-1, lanes.shape[-1]).any(0).argmax()])

    def _reduce(self, operation: Operation, given: Values, _: Value, scope: Scope) -> Values:
        """Folds the second half onto the first, as a warp does, which decides where a NaN goes."""
        parts, only = _along_axis(operation, given), self._only_step(operation.regions[0])
        if only in _REDUCTIONS and parts[0].dtype != bool:
            return [_REDUCTIONS[only].reduce(parts[0], 0, parts[0].dtype)]
        if only == "arith.addf":  # A card's order depends on its layout, so this sum is exact.
            return [arithmetic.rounded(parts[0].sum(0, dtype="f8"), operation.types[0].element)]
        while half := len(parts[0]) // 2:
            pairs = [*(x[:half] for x in parts), *(x[half:] for x in parts)]
            parts = self._combine(operation, pairs, scope)
        return [x[0] for x in parts]

    def _scan(self, operation: Operation, given: Values, _: Value, scope: Scope) -> Values:
        order = slice(None, None, -1 if "reverse = true" in operation.text else 1)
        parts, apart = [x[order] for x in _along_axis(operation, given)], 1
        if self._only_step(operation.regions[0]) == "arith.addf":
            parts = [arithmetic.rounded(parts[0].cumsum(0, "f8"), operation.types[0].element)]
            apart = len(parts[0])
        while apart < len(parts[0]):
            pairs = [*(x[:-apart] for x in parts), *(x[apart:] for x in parts)]
            later = self._combine(operation, pairs, scope)
            parts = [
                np.concatenate([np.broadcast_to(x[:apart], (apart, *y.shape[1:])), y])
                for x, y in zip(parts, later, strict=True)
            ]
            apart *= 2
        return [np.moveaxis(x[order], 0, operation.numbers["axis"][0]) for x in parts]

    def _combine(self, operation: Operation, pairs: Values, scope: Scope) -> list[Value]:
        shape = np.broadcast_shapes(*(x.shape for x in pairs))
        results = self._region(operation.regions[0], pairs, _ALL, scope)
        return [np.broadcast_to(x, shape) for x in results]

    def _only_step(self, region: Region) -> str:
        """Names the operation, if the region does no more than apply one to its two values."""
        block = next(iter(region.values()))
        only, *rest = block.operations
        if len(rest) != 1 or len(block.parameters) != 2 or {*only.operands} != {*block.parameters}:
            return ""
        if only.name == "tt.call":
            return self._only_step(self._module.functions[only.symbol].definition.regions[0])
        return only.name if rest[0].operands == only.results else ""

    def _load(self, operation: Operation, given: Values, active: Value, _: Scope) -> Values:
        """A masked lane without `other` gets 0, as in the code that Triton makes for NVIDIA."""
        pointers, mask = given[0], given[1] if len(given) > 1 else _ALL
        other: Any = given[2] if len(given) > 2 else 0
        element = operation.types[0].element
        if not operation.types[0].is_pointer:
            pointers, mask = _block_lanes(operation, pointers)
            other = np.nan if operation.numbers.get("padding") == _PAD_WITH_NAN else 0
        access, lanes = self._access(operation, pointers, mask & active)
        return [lanes.spread(arithmetic.from_stored(self._tensors.load(access), element), other)]

    def _store(self, operation: Operation, given: Values, active: Value, _: Scope) -> Values:
        pointers, values, mask, *__ = *given, _ALL
        if not operation.types[0].is_pointer:
            pointers, mask = _block_lanes(operation, pointers)
        access, lanes = self._access(operation, pointers, mask & active)
        self._tensors.store(access, arithmetic.to_stored(lanes.pick(values), access.element))
        return []

    def _atomic(self, operation: Operation, given: Values, active: Value, _: Scope) -> Values:
        is_swap = operation.name == "tt.atomic_cas"
        operands, mask = (given[1:], _ALL) if is_swap else (given[1:2], (*given, _ALL)[2])
        access, lanes = self._access(operation, given[0], mask & active)
        kind = "cas" if is_swap else operation.keyword
        return [lanes.spread(self._tensors.update(access, kind, *map(lanes.pick, operands)), 0)]

    def _access(
        self, operation: Operation, pointers: Value, mask: Value
    ) -> "tuple[Access, _Lanes]":
        kind = operation.types[0]
        lanes = _Lanes((*kind.shape, len(self._numbers)), mask)
        access = Access(
            lanes.pick(pointers), kind.element, lambda: lanes.pick(self._numbers), self.where
        )
        return access, lanes


class _Lanes:
    """The lanes of a block, in all programs, that a mask leaves."""

    def __init__(self, shape: tuple[int, ...], mask: Value) -> None:
        self._shape = shape
        self._mask = None if mask.all() else np.broadcast_to(mask, shape)

    def pick(self, value: Value) -> Value:
        spread = np.broadcast_to(value, self._shape)
        return spread.ravel() if self._mask is None else spread[self._mask]

    def spread(self, picked: Value, other: Any) -> Value:
        if self._mask is None:
            return picked.reshape(self._shape)
        result = np.full(self._shape, other, picked.dtype)
        result[self._mask] = picked
        return result


def _merge(mask: Value, taken: Values, others: Values) -> list[Value]:
    if mask.all():
        return list(taken)
    return [np.where(mask, x, y) for x, y in zip(taken, others, strict=True)]


def _along_axis(operation: Operation, given: Values) -> list[Value]:
    """Returns the operands of a reduction or a scan, with its axis first."""
    axis = operation.numbers["axis"][0]
    return [np.moveaxis(whole(x, operation.types[0]), axis, 0) for x in given]


def _block_pointer(_: Operation, given: Values, *__: Any) -> Values:
    """Stacks its base, shape, strides and offsets, so that it is carried like any other value."""
    return [np.stack(np.broadcast_arrays(*given)).astype("i8")]


def _advance_block(_: Operation, given: Values, *__: Any) -> Values:
    block, *steps = given
    kept, offsets = block[: -len(steps)], block[-len(steps) :]
    return _block_pointer(_, [*kept, *(x + step for x, step in zip(offsets, steps, strict=True))])


def _block_lanes(operation: Operation, block: Value) -> tuple[Value, Value]:
    """Returns the pointers and the mask that a block pointer stands for."""
    kind, pointers, mask = operation.types[0], block[0], _ALL
    sizes, strides, offsets = np.split(block[1:], 3)
    for axis, length in enumerate(kind.shape):
        indices = offsets[axis] + np.arange(length).reshape(-1, *[1] * (len(kind.shape) - axis))
        pointers = advanced(pointers, indices * strides[axis], kind.element)
        if axis in operation.numbers.get("boundaryCheck", ()):
            mask = mask & (indices >= 0) & (indices < sizes[axis])
    return pointers, mask
