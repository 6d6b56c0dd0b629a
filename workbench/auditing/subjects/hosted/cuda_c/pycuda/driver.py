"""The devices, contexts, streams and errors of `pycuda.driver`."""

from typing import Any

from workbench.auditing.subjects.hosted import device
from workbench.auditing.subjects.hosted.cuda_c.library import CudaC
from workbench.auditing.subjects.hosted.stand_ins import ignored


class Error(Exception):
    """Any error of the driver's."""


class LogicError(Error):
    """A call that cannot be right, such as for a name that is not there."""


class LaunchError(Error):
    """Host code may catch it. Here a fault ends the host code instead."""


class CompileError(SyntaxError, Error):
    """The source does not compile."""


class Stream(device.Idle):
    """A queue of launches, which is always empty."""


class Context(device.Idle):
    """The one context."""

    push = pop = detach = set_cache_config = set_shared_config = staticmethod(ignored)

    @staticmethod
    def get_current() -> "Context":
        return Context()

    attach = get_current

    @staticmethod
    def get_device() -> "Device":
        return Device(0)

    @staticmethod
    def set_limit(name: str, value: int) -> None:
        if name == "MALLOC_HEAP_SIZE":
            CudaC.running("pycuda").card.heap_limit = value

    @staticmethod
    def get_limit(name: str) -> int:
        return CudaC.running("pycuda").card.heap_limit if name == "MALLOC_HEAP_SIZE" else 1024


class Device:
    """The one card."""

    def __init__(self, number: int) -> None:
        """Any number will do: the user's machine may have more cards."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return device.ATTRIBUTES[name]

    @staticmethod
    def count() -> int:
        return 1

    def name(self) -> str:
        return device.NAME

    def compute_capability(self) -> tuple[int, int]:
        return device.CAPABILITY

    def total_memory(self) -> int:
        return device.memory_info()[1]

    def get_attribute(self, name: str) -> Any:
        return device.ATTRIBUTES[name]

    def get_attributes(self) -> dict[str, Any]:
        return device.ATTRIBUTES

    def make_context(self, flags: int = 0) -> Context:
        return Context()

    retain_primary_context = make_context


class _Names:
    """An enumeration whose members are their own names."""

    def __getattr__(self, name: str) -> str:
        if not name.isupper():
            raise AttributeError(name)
        return name


class _Flags:
    """An enumeration of flags that make no difference here."""

    def __getattr__(self, name: str) -> int:
        if not name.isupper():
            raise AttributeError(name)
        return 0


device_attribute = function_attribute = limit = func_cache = shared_config = _Names()
ctx_flags = event_flags = host_alloc_flags = mem_attach_flags = mem_host_register_flags = _Flags()
init = start_profiler = stop_profiler = ignored
mem_get_info, Event = device.memory_info, device.Event


def get_driver_version() -> int:
    return device.CUDA_VERSION


def get_version() -> tuple[int, int, int]:
    return device.CUDA_VERSION // 1000, 0, 0
