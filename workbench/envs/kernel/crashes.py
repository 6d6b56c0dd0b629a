"""Last words for a process that the user's kernel brings down, on a CPU."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from workbench.core.findings import Finding
from workbench.cuda.signature import KERNEL_FOLDER

_FATAL = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")
_SECONDS_TO_TELL = 10

_tell: Callable[[Finding], object] | None = None
_source: Path | None = None


def on_kernel_crash(tell: Callable[[Finding], object]) -> None:
    """For a command, which owns its process. That ends with status 1 once `tell` has returned."""
    global _tell
    _tell = tell


def guard(source: Path) -> None:
    """Call it before the functions of `source` first run in this process."""
    global _source
    if _tell is None or source.parent == KERNEL_FOLDER or sys.platform == "win32":
        return
    _source, library = source, ctypes.CDLL(None)
    for name in _FATAL:
        # Python's own handlers run only after the faulting code has returned, which it never does.
        library.signal(int(getattr(signal, name)), _HANDLER)


def _crashed(number: int) -> None:
    signal.alarm(_SECONDS_TO_TELL)  # Memory may be damaged, or a lock held: this may not end.
    try:
        cause = (
            "an integer division by 0" if number == signal.SIGFPE else "an index outside an array"
        )
        finding = Finding(
            "kernel.crash",
            "error",
            f"The process crashed ({signal.strsignal(number)}), most likely through {cause} in "
            f"the kernel {_source}.",
            "A pointer already points at its own copy: index it from 0, within its declared size. "
            "`workbench check-env` runs the environment alone, and looks closer.",
            evidence={"kernel": str(_source), "signal": number},
        )
        if _tell:
            _tell(finding)
        sys.stdout.flush()
    finally:
        os._exit(1)


_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)(_crashed)
