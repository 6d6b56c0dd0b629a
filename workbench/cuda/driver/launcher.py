"""What a launcher does: it loads a cubin on a card, and starts its kernels on a stream.

Whichever library it uses, it raises `DriverError`.
"""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from workbench.cuda.driver.card import Card
from workbench.cuda.machine import Triple

Start = Callable[[int, Sequence[float]], None]
"""Launches on one of torch's streams, given by its handle. The card's context must be current."""


class Shape(NamedTuple):
    """The grid, the block, and the bytes of dynamic shared memory."""

    grid: Triple
    block: Triple
    shared_bytes: int = 0


class Module(Protocol):
    """A loaded cubin. An `entry` is the place of a kernel among the names that were loaded."""

    def bind(self, entry: int, layout: str, shape: Shape) -> Start:
        """Prepares launches, without calling the driver. `layout` is the values' struct format."""

    def static_shared_bytes(self, entry: int) -> int: ...

    def allow_shared_bytes(self, entry: int, dynamic_bytes: int) -> None:
        """Opts a kernel in to more shared memory than a block gets by default."""

    def unload(self) -> None: ...


class Launcher(Protocol):
    """One library's way to the driver, for one card."""

    def __init__(self, card: Card) -> None: ...

    def load(self, cubin: bytes, names: Sequence[str]) -> Module: ...


class Arguments(threading.local):
    """A launch's values in one buffer, and the `extra` list of cuLaunchKernel that points to it.

    Each thread has its own, because Python lets other threads run while the driver reads them.
    """

    def __init__(self, layout: str) -> None:
        size = struct.calcsize(layout)
        self._size = ctypes.c_size_t(size)
        buffer = (ctypes.c_uint64 * (size // 8 + 1))()
        # CU_LAUNCH_PARAM_BUFFER_POINTER is 1, CU_LAUNCH_PARAM_BUFFER_SIZE 2, and the end 0.
        extra = 1, ctypes.addressof(buffer), 2, ctypes.addressof(self._size), 0
        self._extra = (ctypes.c_void_p * len(extra))(*extra)
        self.buffer_and_extra = memoryview(buffer), ctypes.addressof(self._extra) if size else 0
