"""Writes the machine code that emulation adds to a kernel: checks, counts and waits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import UnsupportedError

from workbench.auditing.subjects.hosted.numba import races, threads
from workbench.auditing.subjects.hosted.numba.state import (
    ENDED,
    READ,
    STATES,
    WRITE,
    Program,
    Site,
)
from workbench.core.findings import Where

WORD = ir.IntType(64)
_FAILED, _RETURNED = -1, (0, -2)  # Numba's statuses


def refuse(program: Program, what: str, where: Where) -> NoReturn:
    """Ends the compilation. Numba wraps errors in others, so the reason is kept in the program."""
    program.refusal = program.refusal or (what, where)
    raise UnsupportedError(what)


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """Numba's instruction builder for one function, with the operations of the emulation."""

    def __init__(self, block: Any, context: Any, program: Program) -> None:
        super().__init__(block)
        self.context, self.program = context, program
        self.where, self.array_name = Where(), ""
        """The line that is being compiled, and what it calls the array that it works on."""

    # The state.

    def get(self, name: str, index: int = 0) -> Any:
        return self.load(self._field(name, index))

    def set(self, name: str, value: Any, index: int = 0) -> None:
        self.store(WORD(value) if isinstance(value, int) else value, self._field(name, index))

    def site(self, kind: str, **facts: Any) -> Any:
        self.program.sites.append(Site(self.where, kind, **facts))
        return WORD(len(self.program.sites) - 1)

    def fail(self, kind: str, **facts: Any) -> None:
        """Ends the thread, and with it the launch."""
        self.set("site", self.site(kind, **facts))
        super().ret(ir.IntType(32)(_FAILED))

    def refuse(self, what: str) -> NoReturn:
        refuse(self.program, what, self.where)

    # Where a GPU, or the need for a line, makes Numba's own instructions differ.

    def ret(self, value: Any) -> Any:
        """Gives a line to an exception from inside Numba, such as a tuple's IndexError."""
        if getattr(value, "constant", None) not in _RETURNED:
            earlier = self.get("site")
            known = cgutils.is_true(self, earlier)
            self.set("site", self.select(known, earlier, self.site("raise")))
        return super().ret(value)

    def fptosi(self, value: Any, kind: Any, name: str = "") -> Any:
        """A GPU clamps a float that is too large for the integer."""
        return self.call_c(f"llvm.fptosi.sat.{kind}.{value.type.intrinsic_name}", kind, value)

    def fptoui(self, value: Any, kind: Any, name: str = "") -> Any:
        return self.call_c(f"llvm.fptoui.sat.{kind}.{value.type.intrinsic_name}", kind, value)

    def call_c(self, name: str, returns: Any, *args: Any) -> Any:
        kind = ir.FunctionType(returns, [arg.type for arg in args])
        return self.call(cgutils.get_or_insert_function(self.module, kind, name), args)

    # Memory.

    def check_index(
        self, kind: Any, array: Any, index: Sequence[tuple[Any, Any] | None], **facts: Any
    ) -> list[Any]:
        """Fails outside the array. `index` has a type and a value for each axis that is no slice.

        Returns those values as words. A negative one counts from the end, on a GPU too.
        """
        shape = cgutils.unpack_tuple(self, array.shape, kind.ndim)
        words, outside = {}, cgutils.false_bit
        for axis, part in enumerate(index):
            if part:
                words[axis] = word = self.context.cast(self, part[1], part[0], types.int64)
                below = shape[axis] if part[0].signed else WORD(0)
                beyond = self.icmp_unsigned(
                    ">=", self.add(word, below), self.add(shape[axis], below)
                )
                outside = self.or_(outside, beyond)
        with self.if_then(outside, likely=False):
            for axis, length in enumerate(shape):
                self.set("shape", length, axis)
                self.set("index", words.get(axis, 0), axis)
            self.set("address", self.ptrtoint(array.data, WORD))
            self.fail("outside", name=self.array_name, axes=tuple(map(bool, index)), **facts)
        return list(words.values())

    def element(self, kind: Any, value: Any, index: Sequence[tuple[Any, Any]], **facts: Any) -> Any:
        """Returns a pointer to one element of an array, after checking the index."""
        array = self.context.make_array(kind)(self.context, self, value)
        words = self.check_index(kind, array, index, **facts)
        return cgutils.get_item_pointer(self.context, self, kind, array, words, wraparound=True)

    @contextmanager
    def if_careful(self) -> Iterator[None]:
        with self.if_then(cgutils.is_true(self, self.get("careful")), likely=False):
            yield

    def watch(self, pointer: Any, access: int, stored: Any = None, **facts: Any) -> None:
        """Shows an access to the search for races. Call it before `stored` is stored."""
        if access != READ:
            self.set("wrote", 1)
        with self.if_careful():
            changes = WORD(1)
            if access == WRITE and stored is not None:
                old, new = self.to_word(self.load(pointer, align=1)), self.to_word(stored)
                changes = self.zext(self.icmp_unsigned("!=", old, new), WORD)
            size = WORD(self.context.get_abi_sizeof(pointer.type.pointee))
            site = self.site("access", name=self.array_name, access=access, **facts)
            address = self.ptrtoint(pointer, WORD)
            self._call_runtime(races.watch, address, size, WORD(access), changes, site)

    def fence(self) -> None:
        """Counts all accesses so far as in order: the search cannot follow flags and locks."""
        self.program.fences = True
        now = self.add(self.get("now"), WORD(1))
        self.set("now", now)
        self.set("fenced_at", now)

    def to_word(self, value: Any) -> Any:
        """Returns the bits of a number."""
        bits = {ir.FloatType(): ir.IntType(32), ir.DoubleType(): WORD}.get(value.type, value.type)
        return self.zext(self.bitcast(value, bits), WORD)

    def from_word(self, word: Any, kind: Any) -> Any:
        bits = {ir.FloatType(): ir.IntType(32), ir.DoubleType(): WORD}.get(kind, kind)
        return self.bitcast(self.trunc(word, bits), kind)

    # Threads.

    def burn_fuel(self, counts: bool) -> None:
        """Counts one turn of a loop, and fails if the block has had its time."""
        fuel = self.sub(self.get("fuel"), WORD(1))
        self.set("fuel", fuel)
        with self.if_then(cgutils.is_neg_int(self, fuel), likely=False):
            overdue = self._call_runtime(threads.is_overdue, WORD(int(counts)))
            with self.if_then(cgutils.is_true(self, overdue)):
                self.fail("hang")

    def wait(self, status: int, site: Any, **fields: Any) -> tuple[Any, Any]:
        """Hands over to the scheduler. Returns its result, and which or how many took part."""
        if not threads.HAS_FIBERS:
            self.refuse("a barrier or a warp operation on this kind of processor")
        self.program.waits = True
        layout = STATES.dtype["threads"].base
        offset = self.mul(self.get("thread"), WORD(layout.itemsize))

        def address(name: str) -> Any:
            return self.add(offset, WORD(_address("threads") + layout.fields[name][1]))

        def pointer(name: str) -> Any:
            return self.inttoptr(address(name), WORD.as_pointer())

        for name, value in {"status": WORD(status), "site": site, **fields}.items():
            self.store(value, pointer(name))
        threads.emit_switch(self, address("context"), WORD(_address("scheduler")))
        return self.load(pointer("result")), self.load(pointer("present"))

    def run_threads(self, kernel: Any) -> None:
        """Writes the body of the program's entry, which calls the kernel for every thread."""
        # Numba's functions first take places for their result and for an exception.
        args = [self.alloca(arg.type.pointee) for arg in kernel.args[:2]]
        for n, arg in enumerate(kernel.args[2:]):
            args.append(self.load(self.bitcast(self._field("arguments", n), arg.type.as_pointer())))
        if self.program.waits:
            again = self.append_basic_block()
            self.branch(again)
            self.position_at_end(again)
            self.call(kernel, args)
            self.wait(ENDED, WORD(0))
            self.branch(again)
            return
        with cgutils.for_range(self, self.get("blocks")) as block:
            self.set("block_number", block.index)
            with cgutils.for_range(self, self.get("block_size")) as thread:
                self.set("thread", thread.index)
                self.call(kernel, args)
                with self.if_then(cgutils.is_true(self, self.get("site")), likely=False):
                    self.ret_void()
        self.ret_void()

    def _field(self, name: str, index: int) -> Any:
        return WORD(_address(name) + 8 * index).inttoptr(WORD.as_pointer())

    def _call_runtime(self, function: Any, *words: Any) -> Any:
        kind = ir.FunctionType(WORD, [WORD] * (1 + len(words)))
        address = WORD(threads.compiled(function, len(words)).address)
        callee = self.inttoptr(address, kind.as_pointer())
        return self.call(callee, [WORD(STATES.ctypes.data), *words])


def _address(name: str) -> int:
    return int(STATES[name].ctypes.data)
