"""Lets the script get each signal exactly once, as it would without a supervisor.

Ctrl-C goes to the whole process group, and so reaches the script by itself. `kill` and job
schedulers signal only the supervisor. An idle third process in the group tells which it was.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from workbench.watching.processes.descendants import catches, children_of, is_shell

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_GROUP_SECONDS = 0.2


class Relay:
    """Passes on to the script each signal that only the supervisor got."""

    def __init__(self) -> None:
        self.received: set[int] = set()
        self.count = 0
        self.script: subprocess.Popen[bytes] | None = None
        self.others: list[int] = []
        """The processes that the command has left behind, once it has ended."""
        self._witness = self._new_witness()

    def on_signal(self, number: int, frame: object) -> None:
        self.received.add(number)
        self.count += 1
        if self._witness is None:
            return
        try:
            self._witness.wait(_GROUP_SECONDS)
        except subprocess.TimeoutExpired:
            is_alive = self.script and self.script.returncode is None
            for pid in (
                _takers(self.script.pid, number) if self.script and is_alive else self.others
            ):
                with suppress(OSError):
                    os.kill(pid, number)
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


def _takers(pid: int, number: int) -> list[int]:
    """A shell passes no signal on to the program that it waits for, unless it has a trap for it.

    It always catches SIGINT, and dies of a user's signal, which is not meant to end anything.
    """
    if not is_shell(pid) or (number != signal.SIGINT and catches(pid, number)):
        return [pid]
    inner = [taker for child in children_of(pid) for taker in _takers(child, number)]
    return inner if inner and number in (signal.SIGUSR1, signal.SIGUSR2) else [pid, *inner]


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
