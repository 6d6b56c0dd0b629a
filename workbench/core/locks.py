"""Locks on files, which the system releases however their process ends.

They are `flock`s (on Windows, a lock on the first byte), as in every release.
"""

import math
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_RETRY_SECONDS = 0.02


class FileLock:
    """An exclusive lock on a file, which is made if it is missing. Any thread may release it."""

    def __init__(self, path: Path | str) -> None:
        self._path = Path(path)
        self._file: IO[bytes] | None = None

    def acquire(self, timeout: float = math.inf) -> bool:
        """Waits for at most `timeout` seconds, and says whether it got the lock."""
        deadline, file = time.monotonic() + timeout, self._path.open("ab", buffering=0)
        while not hold(file.fileno()):
            if time.monotonic() >= deadline:
                file.close()
                return False
            time.sleep(_RETRY_SECONDS)
        self._file = file
        return True

    def release(self) -> None:
        file, self._file = self._file, None
        if file:
            with file, suppress(OSError):  # Closing is not enough, since a fork may share the file.
                if sys.platform == "win32":
                    msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
                else:
                    fcntl.flock(file, fcntl.LOCK_UN)

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *raised: object) -> None:
        self.release()


def hold(descriptor: int) -> bool:
    """Locks an open file until it is closed, and says whether it was free.

    On a file system without locks, as some clusters have, every file is free.
    """
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)
    return True


def may_be_held(path: Path) -> bool:
    """Whether a process may hold the file's lock. This only reads, so it needs no write access."""
    if sys.platform == "win32":
        return True
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        finally:
            os.close(descriptor)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False
