"""How much memory this process may still take."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory() -> int:
    """The bytes that this process may still take, within any container's limit or `ulimit`."""
    free = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            free.append(int(Path(path).read_text()))
    if sys.platform == "linux":
        process = psutil.Process()
        for which, used in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
            # The hard limit, since a guest's job has a soft one for the moment, and its own ration.
            if (most := process.rlimit(which)[1]) != psutil.RLIM_INFINITY:
                free.append(max(0, most - getattr(process.memory_info(), used)))
    return min(free)
