"""What host code calls in `numba.cuda`: decorators, memory, streams and the device."""

import contextlib
import time
from collections import namedtuple
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numba import cuda, types
from numba.core import sigutils
from numba.cuda.cudadrv import devicearray
from numba.cuda.decorators import jit as real_jit

from workbench.auditing.subjects.hosted.host import Host
from workbench.auditing.subjects.hosted.numba.arrays import (
    DeviceArray,
    MappedArray,
    allocate,
    on_device,
)
from workbench.auditing.subjects.hosted.numba.compiler import declare, declared
from workbench.auditing.subjects.hosted.numba.state import WARP
from workbench.cuda.machine import MAX_BLOCK, SHARED_BYTES
from workbench.cuda.source.compiler import EMULATED_ARCHITECTURE

MAX_BLOCK_SHAPE, MAX_GRID_SHAPE = (MAX_BLOCK, MAX_BLOCK, 64), (2**31 - 1, 2**16 - 1, 2**16 - 1)
_MemoryInfo = namedtuple("_MemoryInfo", "free total")
_MEMORY = 4 << 30


def stand_ins(host: Host) -> dict[str, Any]:
    """Returns what replaces each name in `numba.cuda`."""

    def array_of(wrap: Callable[..., Any]) -> Callable[..., Any]:
        def make(
            shape: Any,
            dtype: Any = np.float64,
            strides: Any = None,
            order: str = "C",
            *_: Any,
            **__: Any,
        ) -> Any:
            return wrap(allocate(host, shape, dtype, strides, order))

        return make

    def to_device(obj: Any, stream: Any = 0, copy: bool = True, to: Any = None) -> Any:
        if to is None:
            is_on_host = isinstance(obj, torch.Tensor) and not host.memory.holds(obj)
            if not is_on_host and (values := on_device(host, obj)) is not None:
                return DeviceArray(values)
            obj = np.asarray(obj)
            devicearray.sentry_contiguous(obj)
            to = cuda.device_array_like(obj)
        if copy:
            to.copy_to_device(obj)
        return to

    def as_cuda_array(obj: Any, sync: bool = True) -> DeviceArray:
        if (values := on_device(host, obj)) is None:
            raise TypeError(f"{type(obj).__name__} has no __cuda_array_interface__.")
        return DeviceArray(values)

    def from_interface(desc: dict[str, Any], owner: Any = None, sync: bool = True) -> DeviceArray:
        return as_cuda_array(SimpleNamespace(__cuda_array_interface__=desc, owner=owner))

    @contextlib.contextmanager
    def mapped(*arrays: Any, stream: Any = 0) -> Iterator[Any]:
        views = [DeviceArray(array) for array in arrays]
        yield views[0] if len(views) == 1 else views

    device, mapped_array = _Device(host), array_of(lambda values: values.view(MappedArray))
    devices = _Devices([device])
    context = _Context(host, device)
    streams = "stream default_stream legacy_default_stream per_thread_default_stream"
    return {
        "jit": jit,
        "device_array": array_of(DeviceArray),
        "pinned_array": array_of(np.asarray),
        "mapped_array": mapped_array,
        "managed_array": mapped_array,
        "to_device": to_device,
        "as_cuda_array": as_cuda_array,
        "from_cuda_array_interface": from_interface,
        "mapped": mapped,
        **dict.fromkeys(("pinned", "defer_cleanup", "profiling"), _no_context),
        **dict.fromkeys((*streams.split(), "external_stream"), _Stream),
        "event": _Event,
        "event_elapsed_time": _Event.elapsed_time,
        **dict.fromkeys(("synchronize", "close", "profile_start", "profile_stop"), _nothing),
        **dict.fromkeys(("is_available", "detect", "is_supported_version"), lambda: True),
        "cuda_error": _nothing,
        "gpus": devices,
        "list_devices": lambda: devices,
        "select_device": lambda device_id: device,
        "get_current_device": lambda: device,
        "current_context": lambda devnum=None: context,
        "require_context": lambda function: function,
    }


def jit(func_or_sig: Any = None, *args: Any, **options: Any) -> Any:
    """Numba's own decorator, except that an explicit signature waits for the first launch."""
    options.pop("cache", None)
    signatures = [func_or_sig] if sigutils.is_signature(func_or_sig) else func_or_sig
    if not isinstance(signatures, list):
        return real_jit(func_or_sig, *args, **options)

    def decorate(function: Callable[..., Any]) -> Any:
        made = real_jit(function, *args, **options)
        declare(made, signatures)
        returns = any(result not in (None, types.void) for _, result in declared(made))
        if returns and not made.targetoptions["device"]:
            raise TypeError("A kernel's signature must return void.")
        return made

    return decorate


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _no_context(*_: Any) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


class _Stream:
    """Every launch has ended before it returns, so a stream never has work to wait for."""

    handle = 0
    synchronize = _nothing

    def __init__(self, ptr: int = 0) -> None:
        pass

    def __int__(self) -> int:
        return 0

    def auto_synchronize(self) -> contextlib.nullcontext["_Stream"]:
        return contextlib.nullcontext(self)

    def add_callback(self, callback: Callable[..., Any], arg: Any = None) -> None:
        callback(self, 0, arg)


class _Event:
    synchronize = wait = _nothing

    def __init__(self, timing: bool = True) -> None:
        self.record()

    def record(self, stream: Any = 0) -> None:
        self._recorded_at = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, evtend: "_Event") -> float:
        return 1000 * (evtend._recorded_at - self._recorded_at)


class _Partial:
    """Stands in for a part of one of the driver's objects, and refuses the rest by name."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._host.refuse(f"the {type(self).__name__[1:].lower()}'s {name}")


class _Device(_Partial, contextlib.nullcontext[None]):
    id, name = 0, b"CPU, emulating CUDA"
    compute_capability = divmod(EMULATED_ARCHITECTURE, 10)
    supports_float16 = False
    WARP_SIZE, MULTIPROCESSOR_COUNT = WARP, 8
    MAX_THREADS_PER_BLOCK = MAX_THREADS_PER_MULTIPROCESSOR = MAX_BLOCK
    MAX_THREADS_PER_MULTI_PROCESSOR = MAX_BLOCK
    MAX_SHARED_MEMORY_PER_BLOCK = SHARED_BYTES
    MAX_BLOCK_DIM_X, MAX_BLOCK_DIM_Y, MAX_BLOCK_DIM_Z = MAX_BLOCK_SHAPE
    MAX_GRID_DIM_X, MAX_GRID_DIM_Y, MAX_GRID_DIM_Z = MAX_GRID_SHAPE
    enter_result = None
    reset = _nothing


class _Devices(list[_Device]):
    @property
    def current(self) -> _Device:
        return self[0]


class _Context(_Partial):
    synchronize = reset = push = pop = _nothing
    deallocations = SimpleNamespace(clear=_nothing)

    def __init__(self, host: Host, device: _Device) -> None:
        super().__init__(host)
        self.device = device

    def get_memory_info(self) -> _MemoryInfo:
        return _MemoryInfo(_MEMORY, _MEMORY)
