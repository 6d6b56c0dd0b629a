"""The tensors of one launch, and every access to them, checked.

A pointer here is no address. Its high bits number the tensor that it came from, and the rest count
bytes from that tensor's start. So wherever arithmetic takes it, its bounds are known.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.auditing.subjects.hosted.memory import Bytes, Memory
from workbench.auditing.subjects.hosted.triton.arithmetic import Value, stored_dtype, unsigned
from workbench.auditing.subjects.hosted.triton.ir import UnsupportedError
from workbench.core.findings import Where

_OFFSET_BITS = 48
_START = 1 << (_OFFSET_BITS - 1)  # leaves room below, for negative indices
_FARTHEST = 2**42  # An offset is cut to this, so that it cannot reach another tensor's pointers.
_MOST_READS = 2**22  # that are kept for the search for races
_MASK_IT = (
    "Mask the access in every dimension, as in mask=(rows < n_rows) & (cols < K): the last program "
    "and a block's padding reach past the tensor. Check the strides, too."
)
_OWN_ELEMENTS = "Give each program its own elements, by tl.program_id, or use an atomic."

_ATOMICS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("add", "fadd"), np.add),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "max": np.maximum,
    "min": np.minimum,
    "umax": lambda old, new: np.where(unsigned(new) > unsigned(old), new, old),
    "umin": lambda old, new: np.where(unsigned(new) < unsigned(old), new, old),
    "exch": lambda _, new: new,
    "cas": lambda old, expected, new: np.where(unsigned(old) == unsigned(expected), new, old),
}


class ProgramError(Exception):
    """A program did something wrong. `kind` is a key of `FAULTS`, and `what` follows its name."""

    def __init__(self, kind: str, what: str, fix: str, program: int, **facts: Any) -> None:
        super().__init__(what)
        self.kind, self.fix, self.program, self.facts = kind, fix, int(program), facts
        self.where: Where | None = None
        """Where it happened, if that is not the line that is running."""


@dataclass(eq=False)
class _Tensor:
    name: str
    content: Bytes
    """From its first element to its last."""

    @functools.cached_property
    def address(self) -> int:
        return int(self.content.ctypes.data)

    def elements(self, dtype: np.dtype[Any]) -> Value:
        return self.content[: len(self.content) // dtype.itemsize * dtype.itemsize].view(dtype)


class Access(NamedTuple):
    """The lanes of a load, a store or an atomic that are not masked, in a row."""

    pointers: Value
    element: str
    programs: Callable[[], Value]
    """Returns the program of each lane."""
    where: Callable[[], Where]


class _Touch(NamedTuple):
    tensor: _Tensor
    indices: Value
    size: int
    programs: Value
    where: Where
    written: Value | None


class Tensors:
    """What the pointers of one launch lead to. With `careful`, `check_races` may be called."""

    def __init__(self, memory: Memory, careful: bool) -> None:
        self._memory, self._careful = memory, careful
        self._tensors: list[_Tensor] = []
        self._touches: list[_Touch] = []
        self._reads = 0

    def pointer_to(self, name: str, argument: Any) -> Value:
        if not isinstance(argument, torch.Tensor):
            address = argument if isinstance(argument, int) else argument.data_ptr()
            return self.from_addresses(np.array([address], "i8"), name)
        if argument.device.type != "cpu":
            raise UnsupportedError(f"a tensor that is really on {argument.device}")
        last = sum(
            (n - 1) * step for n, step in zip(argument.shape, argument.stride(), strict=True)
        )
        size = (last + 1) * argument.element_size() if argument.numel() else 0
        content: Any = (ctypes.c_ubyte * size).from_address(argument.data_ptr())
        return np.array([self._add(_Tensor(name, np.frombuffer(content, np.uint8)))], "i8")

    def from_addresses(self, addresses: Value, name: str = "a tensor") -> Value:
        """Turns integers into pointers. One that leads to no tensor stays as it is."""
        pointers: Value = addresses.copy()
        for address in np.unique(addresses).tolist():
            if found := self._find(address, name):
                pointers[addresses == address] = found
        return pointers

    def to_addresses(self, pointers: Value) -> Value:
        starts = np.array([_START, *(tensor.address for tensor in self._tensors)])
        numbers = (pointers >> _OFFSET_BITS).clip(0, len(self._tensors))
        return np.asarray(pointers - (numbers << _OFFSET_BITS) - _START + starts[numbers])

    def load(self, access: Access) -> Value:
        loaded = np.empty(len(access.pointers), stored_dtype(access.element))
        for tensor, lanes, indices in self._locate(access, "reads"):
            loaded[lanes] = tensor.elements(loaded.dtype)[indices]
            if self._careful and self._reads < _MOST_READS:
                self._reads += len(indices)
                self._note(access, tensor, lanes, indices, None)
        return loaded

    def store(self, access: Access, values: Value) -> None:
        for tensor, lanes, indices in self._locate(access, "writes"):
            tensor.elements(values.dtype)[indices] = values[lanes]
            if self._careful:
                self._note(access, tensor, lanes, indices, unsigned(values[lanes]).astype("u8"))

    def update(self, access: Access, kind: str, *operands: Value) -> Value:
        """Makes an atomic's lanes take effect one by one, and returns what each of them found."""
        if access.element == "bf16":
            raise UnsupportedError("an atomic on bfloat16")
        found = np.empty(len(access.pointers), stored_dtype(access.element))
        for tensor, lanes, indices in self._locate(access, "updates"):
            elements, places = tensor.elements(found.dtype), np.arange(len(found))[lanes]
            is_shared = len(np.unique(indices)) < len(indices)
            order = np.argsort(access.programs()[lanes], kind="stable")
            for turn in order[:, None] if is_shared else [order]:
                found[places[turn]] = old = elements[indices[turn]]
                elements[indices[turn]] = _ATOMICS[kind](old, *(x[places[turn]] for x in operands))
        return found

    def check_races(self) -> None:
        """Raises ProgramError if a program touched an element that another wrote.

        Programs that only write one and the same value do no harm.
        """
        writes = [touch for touch in self._touches if touch.written is not None]
        if not writes:
            return
        addresses = np.concatenate([_addresses(touch) for touch in writes])
        order = np.argsort(addresses, kind="stable")
        addresses = addresses[order]
        writers = np.concatenate([touch.programs for touch in writes])[order]
        values = np.concatenate([touch.written for touch in writes])[order]
        origins = np.repeat(np.arange(len(writes)), [len(t.indices) for t in writes])[order]
        written = {touch.tensor for touch in writes}
        for touch in self._touches:
            if not any(np.may_share_memory(touch.tensor.content, t.content) for t in written):
                continue
            own = _addresses(touch)
            first, end = (np.searchsorted(addresses, own, side) for side in ("left", "right"))
            for other in (first.clip(max=len(addresses) - 1), end - 1):
                races = (first < end) & (writers[other] != touch.programs)
                if touch.written is not None:
                    races &= values[other] != touch.written
                if races.any():
                    lane = int(races.argmax())
                    raise _race(touch, lane, writers[other[lane]], writes[origins[other[lane]]])

    def _add(self, tensor: _Tensor) -> int:
        self._tensors.append(tensor)
        return (len(self._tensors) << _OFFSET_BITS) + _START

    def _find(self, address: int, name: str) -> int | None:
        for number, tensor in enumerate(self._tensors, 1):
            if 0 <= address - tensor.address < len(tensor.content):
                return (number << _OFFSET_BITS) + _START + address - tensor.address
        found = self._memory.find(address)
        return found and self._add(_Tensor(name, found[0])) + found[1]

    def _note(
        self, access: Access, tensor: _Tensor, lanes: Any, indices: Value, written: Value | None
    ) -> None:
        size, programs = stored_dtype(access.element).itemsize, access.programs()[lanes]
        self._touches.append(_Touch(tensor, indices, size, programs, access.where(), written))

    def _locate(self, access: Access, does: str) -> Iterator[tuple[_Tensor, Any, Value]]:
        """Yields each tensor that is reached, the lanes that reach it, and their indices in it."""
        pointers, size = access.pointers, stored_dtype(access.element).itemsize
        if not len(pointers):
            return
        low, high = int(pointers.min()), int(pointers.max())
        is_one = low >> _OFFSET_BITS == high >> _OFFSET_BITS
        for number in [low >> _OFFSET_BITS] if is_one else np.unique(pointers >> _OFFSET_BITS):
            lanes = slice(None) if is_one else pointers >> _OFFSET_BITS == number
            if not 0 < number <= len(self._tensors):
                what = f"{does} at address {int(pointers[lanes][0]):#x}, which is in no tensor."
                fix = "Pass tensors as arguments, and keep them alive."
                raise ProgramError("pointer", what, fix, access.programs()[lanes][0])
            tensor = self._tensors[number - 1]
            offsets = pointers[lanes] - ((int(number) << _OFFSET_BITS) + _START)
            indices, length = offsets >> (size.bit_length() - 1), len(tensor.content) // size
            if int(unsigned(indices).max()) >= length:
                raise _outside(tensor.name, indices, length, access.programs()[lanes], does)
            if int(np.bitwise_or.reduce(offsets)) % size:
                what = f"{does} {tensor.name} at an address that is not a multiple of {size}."
                program = access.programs()[lanes][(offsets % size).argmax()]
                raise ProgramError("signal", what, "Cast the pointer before adding to it.", program)
            yield tensor, lanes, indices


def advanced(pointers: Value, offsets: Value, element: str) -> Value:
    """Returns the pointers that many elements further on."""
    steps = offsets.clip(-_FARTHEST, _FARTHEST) if offsets.itemsize == 8 else offsets.astype("i8")
    return np.asarray(pointers + steps * stored_dtype(element).itemsize)


def _addresses(touch: _Touch) -> Value:
    return np.asarray(touch.tensor.address + touch.indices * touch.size)


def _outside(name: str, indices: Value, length: int, programs: Value, does: str) -> ProgramError:
    """Reports the first program that is outside."""
    outside = np.flatnonzero((indices < 0) | (indices >= length))
    lane = outside[programs[outside].argmin()]
    index = int(indices[lane])
    what = f"{does} {name}[{index}], but {name} has {length:,} elements."
    facts = {"argument": name, "index": index, "length": length}
    return ProgramError("outside", what, _MASK_IT, programs[lane], **facts)


def _race(touch: _Touch, lane: int, other: int, write: _Touch) -> ProgramError:
    name, index = touch.tensor.name, int(touch.indices[lane])
    what = (
        f"{'reads' if touch.written is None else 'writes'} {name}[{index}], which program {other} "
        f"writes on line {write.where.line}, with nothing to put the two in order."
    )
    facts = {"argument": name, "index": index, "other": int(other)}
    error = ProgramError("race", what, _OWN_ELEMENTS, touch.programs[lane], **facts)
    error.where = touch.where
    return error
