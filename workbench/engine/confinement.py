"""Holds a guest's job to its allowance, inside a worker that others share.

Going over raises an error in the job, so the worker and everybody else's jobs live on.
"""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import psutil

from workbench.core.errors import InputError
from workbench.core.settings import Settings
from workbench.cuda.memory import Ration, rationing
from workbench.engine.quota import MB, Allowance, require_free_disk
from workbench.formats.limits import UNPACKING_RATION
from workbench.runs.folder import runs_folder

# Estimates come first. This is for what they miss, and leaves room for libraries that load late.
_UNESTIMATED_MEMORY = 600 * MB


class _OutOfTime(BaseException):
    """Raised in a job whose slice has used up its CPU time.

    It is not an Exception, which the job might catch and take for its subject's fault.
    """


@dataclass
class Usage:
    """What one guest's job has used so far."""

    memory: int = 0
    cpu_seconds: float = 0
    disk: int = 0


@contextlib.contextmanager
def confined(allowance: Allowance | None, usage: Usage, settings: Settings) -> Iterator[None]:
    """Limits the memory and CPU time of the code inside, and adds what it used to `usage`."""
    if allowance is None:
        yield
        return
    ration, began = Ration(allowance.memory), time.process_time()
    token = UNPACKING_RATION.set(allowance.memory)
    try:
        with (
            rationing(ration),
            _memory_ceiling(allowance.memory + _UNESTIMATED_MEMORY, settings),
            _cpu_alarm(allowance.slice_seconds),
        ):
            yield
    except _OutOfTime:
        raise InputError(
            f"One step took over {allowance.slice_seconds:g} s, which is a guest's limit. "
            "Choose smaller sizes."
        ) from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "allocate memory" not in str(error):  # torch's
            raise
        raise InputError("It needs more memory than a guest has. Choose smaller sizes.") from None
    finally:
        UNPACKING_RATION.reset(token)
        usage.memory = max(usage.memory, ration.claimed)
        usage.cpu_seconds += time.process_time() - began


def require_room(allowance: Allowance, usage: Usage, settings: Settings, run: Path | None) -> None:
    """Raises if a guest's training run has used up its CPU time or its share of the disk."""
    if not settings.saves_a_run and run is None:
        return
    if usage.cpu_seconds > allowance.job_seconds:
        minutes = allowance.job_seconds / 60
        raise InputError(f"A guest's run ends after {minutes:g} minutes of work. It is saved.")
    if usage.disk >= allowance.disk:
        raise InputError("Your runs have used up their share of the server's disk.")
    require_free_disk(runs_folder())


def folder_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).stat().st_size
    return total


@contextlib.contextmanager
def _cpu_alarm(seconds: float) -> Iterator[None]:
    """CPU time, so that a busy machine fails nobody's job."""
    if sys.platform == "win32":
        yield
        return

    rang_at, left = time.process_time(), seconds

    def ring(_: int, frame: FrameType | None) -> None:
        nonlocal rang_at, left
        since, rang_at = time.process_time() - rang_at, time.process_time()
        files = (place.f_code.co_filename for place, _ in traceback.walk_stack(frame))
        # Imports are free: a library left half imported would stay broken for every job.
        if any(name.startswith("<frozen importlib") for name in files):
            return
        if (left := left - since) < 0:
            signal.setitimer(signal.ITIMER_PROF, 0)
            raise _OutOfTime

    signal.signal(signal.SIGPROF, ring)
    signal.setitimer(signal.ITIMER_PROF, seconds / 20, seconds / 20)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@contextlib.contextmanager
def _memory_ceiling(room: int, settings: Settings) -> Iterator[None]:
    # CUDA's driver maps memory in its own ways, and does not recover from a refusal.
    only_reads = settings.files_read and not settings.saves_a_run
    if sys.platform != "linux" or (sys.modules["torch"].cuda.is_available() and not only_reads):
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    limits = [psutil.Process().memory_info().data + room, *(n for n in before if n >= 0)]
    resource.setrlimit(resource.RLIMIT_DATA, (min(limits), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
