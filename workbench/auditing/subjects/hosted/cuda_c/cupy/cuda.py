"""`cupy.cuda`: the device, its streams, and pointers to its memory."""

import ctypes
from typing import Any

import numpy as np

from workbench.auditing.subjects.hosted import device
from workbench.auditing.subjects.hosted.cuda_c.arrays import bytes_at
from workbench.auditing.subjects.hosted.cuda_c.library import CudaC
from workbench.auditing.subjects.hosted.memory import MEMORY
from workbench.auditing.subjects.hosted.stand_ins import Partial, ignored

_HEAP_LIMIT = 2  # cudaLimitMallocHeapSize
_DIRECTIONS = ("HostToHost", "HostToDevice", "DeviceToHost", "DeviceToDevice", "Default")


class CompileException(SyntaxError):  # noqa: N818
    """The source does not compile."""


class CUDADriverError(RuntimeError):
    """The driver refuses a call, such as for a name that is not there."""


class Device(device.Idle):
    """The one card."""

    id = 0
    attributes = device.ATTRIBUTES
    compute_capability = "{}{}".format(*device.CAPABILITY)
    mem_info = device.memory_info()

    def __int__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device)

    def __hash__(self) -> int:
        return self.id


class Stream(device.Idle):
    """A queue of launches, which is always empty."""

    def record(self, event: device.Event | None = None) -> device.Event:
        return (event or device.Event()).record()

    @classmethod
    def from_external(cls, stream: Any) -> "Stream":
        return cls()


Stream.null = Stream.ptds = Stream()  # type: ignore[attr-defined]


class UnownedMemory:
    """A stretch of the card's memory, which `owner` keeps alive."""

    device_id = 0

    def __init__(self, ptr: int, size: int, owner: Any, device_id: int = -1) -> None:
        self.ptr, self.size, self._owner = ptr, size, owner


class Memory(UnownedMemory):
    """A new allocation."""

    def __init__(self, size: int) -> None:
        content = MEMORY.allocate(size)
        super().__init__(MEMORY.expose(content.ctypes.data, ""), size, content)


class MemoryPointer:
    """An address in a `Memory`."""

    device, device_id = Device(), 0

    def __init__(self, mem: UnownedMemory, offset: int) -> None:
        self.mem, self.ptr = mem, mem.ptr + offset

    def __int__(self) -> int:
        return self.ptr

    def __add__(self, offset: int) -> "MemoryPointer":
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    __radd__ = __add__

    def __sub__(self, offset: int) -> "MemoryPointer":
        return self + -offset

    def copy_from(self, source: Any, size: int, stream: Any = None) -> None:
        _memcpy(self.ptr, source, size, _DIRECTIONS.index("HostToDevice"))

    def copy_to_host(self, destination: Any, size: int, stream: Any = None) -> None:
        _memcpy(destination, self.ptr, size, _DIRECTIONS.index("DeviceToHost"))

    def memset(self, value: int, size: int, stream: Any = None) -> None:
        _memset(self.ptr, value, size)

    copy_from_host = copy_from_device = copy_from_async = copy_from
    copy_from_host_async = copy_from_device_async = copy_from
    copy_to_host_async, memset_async = copy_to_host, memset


def alloc(size: int) -> MemoryPointer:
    return MemoryPointer(Memory(size), 0)


class MemoryPool(Partial):
    """Keeps nothing: memory is freed with its last array."""

    __init__ = free_all_blocks = set_limit = staticmethod(ignored)
    malloc = staticmethod(alloc)


Event, ExternalStream, get_current_stream, PinnedMemoryPool = (
    device.Event,
    Stream,
    Stream,
    MemoryPool,
)
malloc_managed, set_allocator, set_pinned_memory_allocator = alloc, ignored, ignored


def get_elapsed_time(start: device.Event, end: device.Event) -> float:
    return end.time_since(start)


def is_available() -> bool:
    return True


def get_device_id() -> int:
    return Device.id


def _memcpy(to: Any, source: Any, size: int, kind: int, stream: Any = None) -> None:
    """Either side may be in the host's own memory, whose size cannot be checked."""
    to, source = (int(getattr(each, "value", each) or 0) for each in (to, source))  # or a c_void_p
    for address in (to, source):
        if MEMORY.storage_at(address) is not None:
            bytes_at(address, size)
    ctypes.memmove(to, source, size)


def _memset(address: int, value: int, size: int, stream: Any = None) -> None:
    bytes_at(address, size)[:] = np.uint8(value % 256)


def _set_limit(limit: int, value: int) -> None:
    if limit == _HEAP_LIMIT:
        CudaC.running("cupy").card.heap_limit = value


RUNTIME: dict[str, Any] = {
    **dict.fromkeys(("deviceSynchronize", "streamSynchronize", "setDevice"), ignored),
    **dict.fromkeys(("runtimeGetVersion", "driverGetVersion"), lambda: device.CUDA_VERSION),
    **dict.fromkeys(("memcpy", "memcpyAsync"), _memcpy),
    **dict.fromkeys(("memset", "memsetAsync"), _memset),
    **{f"memcpy{direction}": number for number, direction in enumerate(_DIRECTIONS)},
    "getDevice": get_device_id,
    "getDeviceCount": lambda: 1,
    "getDeviceProperties": lambda _: device.ATTRIBUTES,
    "memGetInfo": device.memory_info,
    "deviceSetLimit": _set_limit,
    "cudaLimitStackSize": 0,
    "cudaLimitMallocHeapSize": _HEAP_LIMIT,
    "CUDARuntimeError": CUDADriverError,
    "is_hip": False,
}
"""The contents of `cupy.cuda.runtime`."""
