"""The card that host code is told it has, and its streams and events."""

import time
from typing import Any

from workbench.auditing.subjects.hosted.stand_ins import Partial, ignored, running_host
from workbench.cuda.machine import MAX_BLOCK, MAX_SHARED_BYTES, SHARED_BYTES
from workbench.cuda.source.compiler import EMULATED_ARCHITECTURE, MEMORY_BYTES

NAME = "CPU, emulating CUDA"
CAPABILITY = divmod(EMULATED_ARCHITECTURE, 10)
CUDA_VERSION = 13000
LARGEST_GRID, LARGEST_BLOCK = (2**31 - 1, 65535, 65535), (MAX_BLOCK, MAX_BLOCK, 64)


class _Attributes(dict[str, Any]):
    """Takes a name in any library's spelling: WARP_SIZE, WarpSize or warpSize."""

    def __missing__(self, name: str) -> Any:
        plain = name.replace("_", "").lower().replace("memory", "mem")
        if plain not in self:
            running_host().refuse(f"the device's attribute {name}")
        return self[plain]


ATTRIBUTES = _Attributes(
    name=NAME.encode(),
    major=CAPABILITY[0],
    minor=CAPABILITY[1],
    computecapabilitymajor=CAPABILITY[0],
    computecapabilityminor=CAPABILITY[1],
    warpsize=32,
    multiprocessorcount=40,
    maxthreadsperblock=MAX_BLOCK,
    maxthreadspermultiprocessor=MAX_BLOCK,
    maxthreadsdim=LARGEST_BLOCK,
    maxgridsize=LARGEST_GRID,
    sharedmemperblock=SHARED_BYTES,
    maxsharedmemperblock=SHARED_BYTES,
    sharedmemperblockoptin=MAX_SHARED_BYTES,
    maxsharedmemperblockoptin=MAX_SHARED_BYTES,
    totalconstantmem=64 << 10,
    totalglobalmem=MEMORY_BYTES,
    **{f"maxblockdim{axis}": size for axis, size in zip("xyz", LARGEST_BLOCK, strict=True)},
    **{f"maxgriddim{axis}": size for axis, size in zip("xyz", LARGEST_GRID, strict=True)},
)


def memory_info() -> tuple[int, int]:
    """Returns the free bytes, and all."""
    return MEMORY_BYTES, MEMORY_BYTES


class Idle(Partial):
    """A device, a context or a stream. Every launch has ended before it returns, so none waits."""

    synchronize = use = wait_event = wait_for_event = staticmethod(ignored)
    ptr = handle = 0
    done = True

    def __init__(self, *_: Any, **__: Any) -> None:
        """No number or flag makes a difference."""

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        """Nothing was changed on entering."""

    def is_done(self) -> bool:
        return True

    query = is_done


class Event(Idle):
    """A moment, by the host's clock."""

    _time = 0.0

    def record(self, stream: Any = None) -> "Event":
        self._time = time.perf_counter()
        return self

    def time_since(self, start: "Event") -> float:
        """In milliseconds."""
        return 1000 * (self._time - start._time)

    def time_till(self, end: "Event") -> float:
        return end.time_since(self)
