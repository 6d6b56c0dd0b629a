"""Compares what host code passes with what a kernel takes. A launch itself passes only bytes."""

import functools
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.auditing.subjects.hosted.memory import MEMORY
from workbench.core.findings import Finding, Where
from workbench.core.snapshots import counted
from workbench.cuda.machine import NULL_PAGE, CType
from workbench.samplers.checks import ARGUMENT

_RAW = ("", "int8", "uint8")


class Parameter(NamedTuple):
    """A kernel's parameter, or a module's variable."""

    name: str
    type: CType
    size: int

    @property
    def is_number(self) -> bool:
        is_one = self.size == self.type.number_bytes and not self.type.is_pointer
        return is_one and self.type.kind not in "VO"

    @property
    def element_bytes(self) -> int:
        return self.type.pointee_bytes or 1

    @property
    def may_hold_pointers(self) -> bool:
        """Whether its value or its elements may, as a structure or a `uintptr_t` does."""
        return self.type.kind in "VO" or (self.type.kind in "iu" and self.type.number_bytes == 8)

    def takes_array_of(self, dtype_name: str) -> bool:
        """Whether it can point to such numbers. Bytes can be anything, and so can a structure."""
        return _agrees(self.type, dtype_name)

    @property
    def may_cast(self) -> bool:
        """Whether it is a `char*`, which may stand for an array of anything."""
        return self.type.is_pointer and self.type.kind in "iu" and self.type.number_bytes == 1


class Argument(NamedTuple):
    """What host code passes for one parameter."""

    content: bytes
    dtype: np.dtype[Any] | None
    """None for a device array."""
    dtype_name: str = ""
    """That of the array, if it is known."""
    is_host_array: bool = False

    @classmethod
    def pointer(cls, address: int, dtype_name: str) -> "Argument":
        return cls(struct.pack("Q", address), None, dtype_name)

    @classmethod
    def by_value(cls, value: Any) -> "Argument":
        """Takes a NumPy scalar or array. A number may be the address of a device array."""
        array = np.asarray(value)
        if array.size != 1:
            return cls(array.tobytes(), np.dtype(f"V{array.nbytes}"), array.dtype.name, True)
        is_address = array.dtype.kind in "iu" and array.itemsize == 8 and array.item() >= NULL_PAGE
        return cls(
            array.tobytes(), array.dtype, MEMORY.dtype_name_at(array.item()) if is_address else ""
        )

    @property
    def address(self) -> int:
        return int.from_bytes(self.content, "little")

    def __str__(self) -> str:
        if self.is_host_array:
            return f"a NumPy array of {self.dtype_name}, which is not on the device"
        if self.dtype is None or self.dtype_name:
            return f"an array of {self.dtype_name}" if self.dtype_name else "a pointer"
        if self.dtype.kind == "V":
            return f"a structure of {self.dtype.itemsize} bytes"
        return f"the {self.dtype.name} {np.frombuffer(self.content, self.dtype)[0]}"


class MismatchError(Exception):
    """An argument that a card would turn into rubbish."""

    def __init__(self, problem: str, fix: str, **evidence: Any) -> None:
        super().__init__(problem)
        self._fix, self._evidence = fix, evidence

    @classmethod
    def between(cls, parameter: Parameter, argument: Argument) -> "MismatchError":
        type, is_struct = parameter.type, not (parameter.is_number or parameter.type.is_pointer)
        expected = f"a structure of {parameter.size} bytes" if is_struct else str(type)
        if is_struct:
            fix = "Give the dtype the structure's own fields, with align=True."
        elif not type.is_pointer:
            fix = f"Pass np.{type.dtype_name}(…), or change the parameter's type."
        elif argument.dtype_name and not argument.is_host_array:
            numbers = "addresses" if type.kind == "O" else type.dtype_name
            fix = f"Make the array one of {numbers}, or change the type in the kernel."
        else:
            fix = "Pass an array that is on the device, and check the order of the arguments."
        given = argument.dtype_name or (
            argument.dtype.name if argument.dtype is not None else "pointer"
        )
        problem = f"declares '{parameter.name}' as {expected}, and gets {argument}."
        return cls(problem, fix, argument=parameter.name, expected=expected, given=given)

    def finding(self, kernel: str, where: Where) -> Finding:
        return ARGUMENT.error(
            f"{kernel} {self}", self._fix, where, {"kernel": kernel, **self._evidence}
        )


def received(
    parameters: Sequence[Parameter], arguments: Sequence[Argument], are_packed: bool
) -> list[bytes]:
    """Returns the bytes that each parameter gets, or raises MismatchError.

    PyCUDA's arguments `are_packed` into one buffer, so one of the wrong size moves those after it.
    CuPy points to each apart, and the kernel reads as much as it needs.
    """
    if len(parameters) != len(arguments):
        names = ", ".join(parameter.name for parameter in parameters)
        raise MismatchError(
            f"takes {counted(len(parameters), 'argument')} ({names}), and gets {len(arguments)}.",
            "Pass one for each parameter, in their order.",
            expected=len(parameters),
            given=len(arguments),
        )
    pairs = list(zip(parameters, arguments, strict=True))
    resized = [(p, a) for p, a in pairs if len(a.content) != p.size and not _lacks_padding(p, a)]
    wrong = [pair for pair in pairs if not _fits(*pair)]
    if not are_packed:
        wrong += [(p, a) for p, a in resized if len(a.content) < p.size]
    elif resized and _layout([p.size for p in parameters]) != _layout(
        [len(a.content) for a in arguments]
    ):
        wrong += resized
    if wrong:
        raise MismatchError.between(*wrong[0])
    return [argument.content[: p.size].ljust(p.size, b"\0") for p, argument in pairs]


def _fits(parameter: Parameter, argument: Argument) -> bool:
    """Whether the bytes mean the same to both sides, provided that they arrive in their place."""
    type, dtype, size = parameter.type, argument.dtype, len(argument.content)
    if type.is_pointer:
        if dtype is not None:
            is_word = dtype.kind in "iuV" and size <= 8 and not argument.is_host_array
            if not is_word or 0 < argument.address < (NULL_PAGE if size == 8 else 2**64):
                return False
        return parameter.may_cast or parameter.takes_array_of(argument.dtype_name)
    if dtype is None:
        return parameter.size == 8 and parameter.may_hold_pointers
    if dtype.kind == "V" or not parameter.is_number:
        is_enum = parameter.size <= 8 and dtype.kind in "iu"
        return size == parameter.size or is_enum or _lacks_padding(parameter, argument)
    if size == parameter.size and dtype.itemsize > 1 and parameter.takes_array_of(dtype.name):
        return True
    if dtype.kind in "biu" and not type.is_float and size >= parameter.size:
        return True
    read = argument.content[: parameter.size].ljust(parameter.size, b"\0")
    value = type.decode(np.frombuffer(read, type.dtype))[0]
    return bool(value == np.frombuffer(argument.content, dtype)[0])


def _lacks_padding(parameter: Parameter, argument: Argument) -> bool:
    """Whether it is a structure with its fields in their places, and only its end is short."""
    if argument.dtype is None or not argument.dtype.fields:
        return False
    fields = [(field[0].alignment, field[1]) for field in argument.dtype.fields.values()]
    widest = max(alignment for alignment, _ in fields)
    is_aligned = all(offset % alignment == 0 for alignment, offset in fields)
    return is_aligned and -(-len(argument.content) // widest) * widest == parameter.size


def _layout(sizes: list[int]) -> list[int]:
    """Returns where values of these sizes begin in a buffer, and where it ends."""
    places = [0]
    for size in sizes:
        alignment = min(size & -size, 8) or 1
        places[-1] = -(-places[-1] // alignment) * alignment
        places.append(places[-1] + size)
    return places


@functools.cache
def _agrees(type: CType, dtype_name: str) -> bool:
    family, bits = _family_and_bits(dtype_name)
    if dtype_name in _RAW or family in ("void", "bytes") or type.kind == "V":
        return True
    if type.kind == "O":
        return family == "int"
    own_family, own_bits = _family_and_bits(type.dtype_name)
    is_float16_as_bits = bits == 16 and "int" in (family, own_family)
    return bits == own_bits and (family == own_family or is_float16_as_bits)


def _family_and_bits(dtype_name: str) -> tuple[str, int]:
    found = re.match(r"u?(\D*)(\d*)", dtype_name)
    assert found
    family, bits = found[1], int(found[2] or 8)
    return {"bool": ("int", 8), "complex": ("float", bits // 2)}.get(family, (family, bits))
