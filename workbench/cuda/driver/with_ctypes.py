"""Launches through the driver's library itself, on torch's own stream.

It serves where no package does. Older torch wheels bring no `cuda-bindings`, and ours cannot
depend on it: pip would take the one for CUDA 13, whatever CUDA the user's torch has.
"""

import struct
from collections.abc import Sequence
from ctypes import c_int, c_uint, c_void_p

from workbench.cuda.driver.card import Card
from workbench.cuda.driver.launcher import Arguments, Shape, Start
from workbench.cuda.driver.library import DriverError, call, fetch, library

# Values of CUfunction_attribute.
_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 1, 8


class Launcher:
    """The `Launcher` that needs no package."""

    def __init__(self, card: Card) -> None:
        self._card = card

    def load(self, cubin: bytes, names: Sequence[str]) -> "_Module":
        return _Module(self._card, cubin, names)


class _Module:
    def __init__(self, card: Card, cubin: bytes, names: Sequence[str]) -> None:
        self._card = card
        with card.pushed():
            self._handle = fetch("cuModuleLoadData", c_void_p, cubin)
            self._functions = [
                fetch("cuModuleGetFunction", c_void_p, self._handle, name.encode())
                for name in names
            ]

    def bind(self, entry: int, layout: str, shape: Shape) -> Start:
        functions, launch = self._functions, library().cuLaunchKernel
        pack, arguments = struct.Struct(layout).pack_into, Arguments(layout)
        sizes = [c_uint(size) for size in (*shape.grid, *shape.block, shape.shared_bytes)]

        def start(stream: int, values: Sequence[float]) -> None:
            buffer, extra = arguments.buffer_and_extra
            pack(buffer, 0, *values)
            if code := launch(functions[entry], *sizes, c_void_p(stream), None, c_void_p(extra)):
                raise DriverError("cuLaunchKernel", code)

        return start

    def static_shared_bytes(self, entry: int) -> int:
        with self._card.pushed():
            size = fetch("cuFuncGetAttribute", c_int, _SHARED_BYTES, self._functions[entry])
        return int(size.value)

    def allow_shared_bytes(self, entry: int, dynamic_bytes: int) -> None:
        function = self._functions[entry]
        with self._card.pushed():
            call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, dynamic_bytes)

    def unload(self) -> None:
        if self._functions:
            self._functions.clear()
            with self._card.pushed():
                call("cuModuleUnload", self._handle)
