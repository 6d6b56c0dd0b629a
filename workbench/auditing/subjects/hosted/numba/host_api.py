"""What host code calls in `numba.cuda`: decorators, memory, streams and the device."""

import contextlib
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

from workbench.auditing.subjects.hosted import device as card
from workbench.auditing.subjects.hosted.host import Host
from workbench.auditing.subjects.hosted.numba.arrays import (
    DeviceArray,
    MappedArray,
    allocate,
    on_device,
)
from workbench.auditing.subjects.hosted.numba.compiler import declare, declared
from workbench.auditing.subjects.hosted.stand_ins import ignored

_MemoryInfo = namedtuple("_MemoryInfo", "free total")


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

    device, mapped_array = Context.device, array_of(lambda values: values.view(MappedArray))
    devices = Devices([device])
    context = Context()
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
        **dict.fromkeys(("pinned", "defer_cleanup", "profiling"), card.Idle),
        **dict.fromkeys((*streams.split(), "external_stream"), Stream),
        "event": Event,
        "event_elapsed_time": Event.elapsed_time,
        **dict.fromkeys(("synchronize", "close", "profile_start", "profile_stop"), ignored),
        **dict.fromkeys(("is_available", "detect", "is_supported_version"), lambda: True),
        "cuda_error": ignored,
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


class Stream(card.Idle):
    def __int__(self) -> int:
        return 0

    def auto_synchronize(self) -> "Stream":
        return self

    def add_callback(self, callback: Callable[..., Any], arg: Any = None) -> None:
        callback(self, 0, arg)


class Event(card.Event):
    wait = ignored

    def elapsed_time(self, evtend: "Event") -> float:
        return self.time_till(evtend)


class Device(card.Idle):
    id, compute_capability, supports_float16 = 0, card.CAPABILITY, False
    reset = ignored

    def __getattr__(self, name: str) -> Any:
        return (
            card.ATTRIBUTES[name] if name.isupper() or name == "name" else super().__getattr__(name)
        )


class Devices(list[Device]):
    @property
    def current(self) -> Device:
        return self[0]


class Context(card.Idle):
    device, deallocations = Device(), SimpleNamespace(clear=ignored)
    reset = push = pop = ignored

    def get_memory_info(self) -> _MemoryInfo:
        return _MemoryInfo(*card.memory_info())
