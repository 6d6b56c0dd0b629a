"""Ends a call of the user's function that does not return, even in the caller's process."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class TooSlow(BaseException):
    """Interrupts a call. It is no Exception, so that the user's code does not catch it."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises TooSlow inside after that long. Only the main thread can be interrupted."""
    can_interrupt = (
        hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread()
    )
    if not can_interrupt or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return

    def interrupt(*_: object) -> None:
        raise TooSlow

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
