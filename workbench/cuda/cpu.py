"""Runs kernels on the CPU."""

import ctypes
import functools
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from workbench.core.errors import DeviceError
from workbench.core.memory import free_memory
from workbench.cuda.backend import Backend, Runner
from workbench.cuda.entry import ENTRY
from workbench.cuda.host_compiler import build_library
from workbench.cuda.processor import describe_processor
from workbench.cuda.signature import Kernel

# Below this many elements (some 60 µs), other threads save little, and cost much if cores are busy.
_PARALLEL_WORK = 100_000


class CpuBackend(Backend):
    """Runs kernels as shared libraries, on torch's pool of threads."""

    thread_per_item = False

    def __init__(self) -> None:
        self.kind = self.name = "cpu"
        self.device = torch.device("cpu")
        processor = describe_processor()
        self.label = f"CPU ({processor.get('cpu_name') or processor['architecture']})"

    def runner(self, kernel: Kernel, count: int) -> Runner:
        entry = _load(kernel)
        threads = _torch_parallel_for() if count * kernel.work_per_item >= _PARALLEL_WORK else 0
        pack = functools.partial(struct.Struct("P" + kernel.format).pack, threads)
        return lambda *values: entry(pack(*values))

    def new_mailbox(self) -> None:
        return None

    def synchronize(self) -> None:
        """CPU launches have finished when they return."""

    def seconds(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def free_memory(self) -> int:
        return free_memory()


@contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    """Sets the number of threads for torch and our kernels, which share one pool."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@functools.cache
def _load(kernel: Kernel) -> Any:
    path = build_library(kernel)
    try:
        entry = ctypes.CDLL(str(path))[ENTRY]
    except OSError as error:
        raise DeviceError(
            f"A built kernel did not load ({error}). If that disk forbids running programs, "
            "set WORKBENCH_CACHE to a folder on another."
        ) from error
    entry.restype = ctypes.c_int64
    return entry


@functools.cache
def _torch_parallel_for() -> int:
    """Returns the address of torch's parallel loop, or 0 if it has none and one thread must do."""
    for path in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*"):
        if path.suffix in (".so", ".dylib", ".dll"):
            function = getattr(ctypes.CDLL(str(path)), "torch_parallel_for", None)
            return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0
    return 0
