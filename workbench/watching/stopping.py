"""Ends the whole run when one thread is stopped, since the others may wait for it for ever.

Only a signal wakes a thread that waits for a lock, and Python handles signals only in the main
thread. Any other thread gets the exception once it runs Python code again.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from workbench.watching.options import STOPPED, Stop
from workbench.watching.patches import Patches

PATIENCE_SECONDS = 5.0
"""How long a stopped script may wait for its other threads and processes."""
_RETRY_SECONDS, _MOST_TRIES = 0.05, 20
# Hardly used, and ignored by default, so one that arrives late does no harm.
_WAKE = getattr(signal, "SIGURG", None)
_WAITING_MODULES = ("threading", "multiprocessing")
# An exception there could skip the end of the session.
_FRAGILE_MODULES = (__name__.rpartition(".")[0], "contextlib")


class Stopper:
    """Stops training in every thread, by raising `Stop` there."""

    def __init__(self, patches: Patches, owns_process: bool, on_stop: Callable[[], None]) -> None:
        """If it `owns_process`, it ends a script that swallows the stop again and again, as a bare
        `except` does. `on_stop` is called at the first stop.
        """
        self.requested, self._owns_process = False, owns_process
        self._on_stop = on_stop
        self._owner = threading.main_thread() if owns_process else threading.current_thread()
        """The thread that runs the script, or the `with` block."""
        self._earlier = set() if owns_process else set(threading.enumerate())
        self._earlier_children = set() if owns_process else set(_children())
        self.from_elsewhere = False
        """Whether another thread than the owner's was stopped."""
        self._released = False
        self._patient_until = 0.0
        self._tries = 0
        self._wake = None
        in_main = threading.current_thread() is threading.main_thread()
        if _WAKE and in_main and signal.getsignal(_WAKE) == signal.SIG_DFL:
            self._wake = _WAKE
            signal.signal(_WAKE, self._on_signal)
            patches.later(self._restore_signal)

    @property
    def in_owner(self) -> bool:
        return threading.current_thread() is self._owner

    def stop(self) -> NoReturn:
        """Raises `Stop` in this thread, and sees that the owner's thread ends too."""
        first, self.requested = not self.requested, True
        if first:
            self._patient_until = time.monotonic() + PATIENCE_SECONDS
            self._on_stop()
        if not (self.in_owner or self.from_elsewhere):
            self.from_elsewhere = True
            self._interrupt_owner()
        if first:
            with suppress(RuntimeError):  # Python is already shutting down.
                threading.Thread(target=self._insist, name="workbench-stop", daemon=True).start()
        raise Stop

    def follow(self) -> None:
        """Stops any other thread that goes on training or acting. The owner may clean up."""
        if self.requested and not self.in_owner:
            raise Stop

    def release(self) -> None:
        """Call it first when the session ends: from then on, the owner is not interrupted."""
        released, self._released = self._released, True
        if self.requested and not released:
            left = [t for t in threading.enumerate() if not (t.daemon or t in self._earlier)]
            with suppress(RuntimeError):  # Python is past waiting for threads.
                threading._register_atexit(self._wait_briefly, left, self._new_children())  # type: ignore[attr-defined]

    def _new_children(self) -> list[Any]:
        return [c for c in _children() if not (c.daemon or c in self._earlier_children)]

    def _insist(self) -> None:
        while not self._released:
            time.sleep(_RETRY_SECONDS)
            if self._has_signal():
                self._interrupt_owner()

    def _has_signal(self) -> bool:
        return self._wake is not None and signal.getsignal(self._wake) == self._on_signal

    def _interrupt_owner(self) -> None:
        owner = self._owner.ident
        if self._released or owner is None:
            return
        if self._wake and self._has_signal():
            signal.pthread_kill(owner, self._wake)
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(owner), ctypes.py_object(Stop)
            )

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._released or not self.requested or frame is None:
            return
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_FRAGILE_MODULES):
            return
        exiting = threading._SHUTTING_DOWN  # type: ignore[attr-defined]
        if self.from_elsewhere and not (exiting or _is_handling_stop()):
            self._tries += 1
            if self._tries > _MOST_TRIES and self._owns_process:
                _end_process()
            raise Stop
        if time.monotonic() >= self._patient_until and module.startswith(_WAITING_MODULES):
            if exiting:
                _end(self._new_children())
                _leave_quietly()
            raise Stop

    def _restore_signal(self) -> None:
        if self._wake and self._has_signal():
            with suppress(ValueError):  # Only the main thread may.
                signal.signal(self._wake, signal.SIG_DFL)

    def _wait_briefly(self, threads: list[threading.Thread], children: list[Any]) -> None:
        """Runs as Python starts to wait for its threads, which an exception here calls off."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        for worker in (*threads, *children):
            with suppress(ValueError):  # The script has closed that process.
                worker.join(max(0.0, deadline - time.monotonic()))
        _end(children)
        if any(thread.is_alive() for thread in threads):
            _leave_quietly()


def _end_process() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, RuntimeError):
            stream.flush()
    os._exit(STOPPED)


def _end(children: list[Any]) -> None:
    for child in set(children) & set(_children()):
        child.terminate()


def _children() -> list[Any]:
    library = sys.modules.get("multiprocessing")
    return library.active_children() if library else []


def _is_handling_stop() -> bool:
    """Whether this thread is in a `finally`, an `except` or an `__exit__` on account of a stop."""
    error = sys.exc_info()[1]
    while error is not None and not isinstance(error, Stop):
        error = error.__context__
    return error is not None


def _leave_quietly() -> NoReturn:
    shown = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if lost.exc_type is Stop else shown(lost)
    raise Stop
