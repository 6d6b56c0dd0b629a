"""Launches through NVIDIA's `cuda-bindings`, on torch's own stream."""

import struct
from collections.abc import Sequence
from typing import Any

from cuda import bindings
from cuda.bindings import driver

from workbench.cuda.driver.card import Card
from workbench.cuda.driver.launcher import Arguments, Shape, Start
from workbench.cuda.driver.library import DriverError

_ATTRIBUTES = driver.CUfunction_attribute

# NVIDIA supports no release of a later CUDA than the driver's. Without a driver, the call raises.
if int(bindings.__version__.partition(".")[0]) > driver.cuDriverGetVersion()[1] // 1000:
    raise ImportError("it needs a newer driver")


class Launcher:
    """The `Launcher` of `cuda-bindings`."""

    def __init__(self, card: Card) -> None:
        self._card = card

    def load(self, cubin: bytes, names: Sequence[str]) -> "_Module":
        return _Module(self._card, cubin, names)


class _Module:
    def __init__(self, card: Card, cubin: bytes, names: Sequence[str]) -> None:
        self._card = card
        self._handle = self._call("cuModuleLoadData", cubin)
        self._functions = [
            self._call("cuModuleGetFunction", self._handle, name.encode()) for name in names
        ]

    def bind(self, entry: int, layout: str, shape: Shape) -> Start:
        functions, launch = self._functions, driver.cuLaunchKernel
        pack, arguments = struct.Struct(layout).pack_into, Arguments(layout)
        (gx, gy, gz), (bx, by, bz), shared = shape

        def start(stream: int, values: Sequence[float]) -> None:
            buffer, extra = arguments.buffer_and_extra
            pack(buffer, 0, *values)
            function = functions[entry]
            (code,) = launch(function, gx, gy, gz, bx, by, bz, shared, stream or None, None, extra)
            if code:
                raise DriverError("cuLaunchKernel", int(code))

        return start

    def static_shared_bytes(self, entry: int) -> int:
        attribute = _ATTRIBUTES.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        return int(self._call("cuFuncGetAttribute", attribute, self._functions[entry]))

    def allow_shared_bytes(self, entry: int, dynamic_bytes: int) -> None:
        attribute = _ATTRIBUTES.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call("cuFuncSetAttribute", self._functions[entry], attribute, dynamic_bytes)

    def unload(self) -> None:
        if self._functions:
            self._functions.clear()
            self._call("cuModuleUnload", self._handle)

    def _call(self, routine: str, *arguments: Any) -> Any:
        """Calls the driver in the card's context, and returns the result, if there is one."""
        with self._card.pushed():
            code, *results = getattr(driver, routine)(*arguments)
        if code:
            raise DriverError(routine, int(code))
        return results[0] if results else None
