"""Lets the script get each signal exactly once, as it would without a supervisor.

Ctrl-C goes to the whole process group, and so reaches the script by itself. `kill` and job
schedulers signal only the supervisor. An idle third process in the group tells which it was.
"""

import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_GROUP_SECONDS = 0.2


class Relay:
    """Passes on to the script each signal that only the supervisor got."""

    def __init__(self) -> None:
        self.received: set[int] = set()
        self._script: subprocess.Popen[bytes] | None = None
        self._witness = self._new_witness()

    def wait(self, script: subprocess.Popen[bytes]) -> int:
        self._script = script
        return script.wait()

    def on_signal(self, number: int, frame: object) -> None:
        self.received.add(number)
        if self._witness is None or self._script is None:
            return
        try:
            self._witness.wait(_GROUP_SECONDS)
        except subprocess.TimeoutExpired:
            self._script.send_signal(number)
        else:
            self.close()
            self._witness = self._new_witness()

    def close(self) -> None:
        if self._witness:
            with suppress(OSError):
                self._witness.communicate()

    @staticmethod
    def _new_witness() -> subprocess.Popen[bytes] | None:
        if sys.platform == "win32":  # There, every process of the console gets Ctrl-C.
            return None
        command = [sys.executable, "-ISc", "import os; os.read(0, 1)"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)


@contextmanager
def relaying_signals() -> Iterator[Relay]:
    relay = Relay()
    numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
    # One that is ignored, as under nohup, stays ignored for the script too.
    heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    before = {number: signal.signal(number, relay.on_signal) for number in heeded}
    try:
        yield relay
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        relay.close()
