"""Finds a tensor whose memory is not what the native code that gets its address takes it for."""

from __future__ import annotations

import math
from collections import Counter
from typing import TYPE_CHECKING

from workbench.core.checks import Check
from workbench.watching.arrays import shape_text
from workbench.watching.events import AddressPassed, on
from workbench.watching.rule import Rule
from workbench.watching.sites import Site

if TYPE_CHECKING:
    from workbench.watching.backends.native.following import Address, Reading

LAYOUT = Check(
    code="native.layout",
    severities=("warning",),
    commands=("watch",),
    summary="Native code gets the address of a strided or wrongly typed tensor.",
    explanation="""
        An address carries neither strides nor a type. So a kernel reads a column, a transpose or an
        expanded tensor as if its elements lay side by side, and doubles as if they were floats. It
        gets other numbers, and nothing fails. The finding blames the line that made the view or the
        conversion, or else the one that passed the tensor on.

        An address counts once it is seen to go from `data_ptr()`, or from the `ctypes` of
        `tensor.numpy()`, to ctypes, cffi, PyCUDA, Warp or a function of an extension module. One
        that is only compared does not. Each line is followed once for each type and layout, for the
        next 300 calls or so, and not under a profiler.

        - Strides are left alone if the script reads `stride()` of that memory, passes the strides
          as numbers, or maps another length than the tensor's. So is channels-last.
        - The type is known only from a pointer's or an array's type, or a `dtype`; not from a bare
          `void *`. Bytes, unsigned integers of the same size, and an array that fills just the
          tensor's memory are taken to be meant.
    """,
    bad="kernel(out[:, 3].data_ptr(), len(out))",
    good="""
        values = out[:, 3].contiguous()
        kernel(values.data_ptr(), len(values))
    """,
    unchecked="no tensor's address was seen to go to native code",
)


class NativeLayouts(Rule):
    """Compares each tensor that native code gets with what that code was told about it."""

    checks = (LAYOUT,)

    @on(AddressPassed)
    def see_address(self, event: AddressPassed) -> None:
        address = event.address
        self.mark_checked()
        tensor = f"a tensor of {address.dtype} and shape {shape_text(address.shape)}"
        if wrong := next((each for each in address.readings if _misreads(address, each)), None):
            message = f"Native code reads {tensor} as {wrong.element}, through {wrong.through}."
            fix = f"Convert it with .to(torch.{wrong.element}) first, or declare its real type."
            self._warn(address, message, fix, address.converted_at, {"read_as": str(wrong.element)})
        elif not (address.is_packed or _knows_strides(address)):
            message = (
                f"Native code gets the address of {tensor}, through {address.readings[0].through}, "
                f"but not its strides {shape_text(address.strides)}. Its elements do not lie side "
                "by side in that order, so others are used."
            )
            fix = "Pass .contiguous(), and keep that copy during the call; or pass stride() too."
            self._warn(address, message, fix, address.strided_at, {})

    def _warn(
        self, address: Address, message: str, fix: str, made: Site | None, more: dict[str, str]
    ) -> None:
        site = made or address.passed_at
        evidence = {"shape": list(address.shape), "strides": list(address.strides)}
        described = {"dtype": address.dtype, "passed_at": address.passed_at.describe()}
        if not self.findings.get(LAYOUT, site.key):
            self.report(
                LAYOUT, "warning", message, fix, site, evidence | described | more, site.key
            )


def _misreads(address: Address, reading: Reading) -> bool:
    element, size = reading.element, address.itemsize
    if element is None or element.size == 1:
        return False
    is_float = "float" in address.dtype or "complex" in address.dtype
    if element.size * (1 + ("complex" in address.dtype)) == size:
        # C has no type for half precision, which therefore travels as short integers.
        if element.kind == "f":
            return not is_float or address.dtype == "bfloat16"
        return element.kind == "i" and is_float and size > 2
    return (element.length or 0) * element.size != math.prod(address.shape) * size


def _knows_strides(address: Address) -> bool:
    count, size = math.prod(address.shape), address.itemsize
    sizes = Counter([*address.shape, count * size, *[count] * (len(address.shape) > 1)])
    needed = {
        stride
        for at, stride in enumerate(address.strides)
        if address.shape[at] > 1 and stride not in (1, math.prod(address.shape[at + 1 :]))
    }
    for reading in address.readings:
        mapped = reading.element
        if mapped and mapped.length and mapped.length * mapped.size != count * size:
            return True
        # The sizes account for some of the numbers, and any 0 may be a stream or a flag.
        others = (Counter(reading.numbers) - sizes).keys() - {0}
        if needed and all(stride in others or stride * size in others for stride in needed):
            return True
    return address.strides_read
