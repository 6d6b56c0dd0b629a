"""The process that stays with a launched command: it keeps its output, and ends it when asked."""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from workbench.core.errors import InputError
from workbench.core.files import replace_file, strict_json
from workbench.core.signals import adopt_orphans, die_with_parent, reap_orphans
from workbench.launching.launch import ENDING, IN_RUN, OUTPUT, Ending, Launch
from workbench.launching.screen import Screen
from workbench.runs.origin import LAUNCH_VARIABLE, run_made_by

INTERRUPT_SECONDS, TERMINATE_SECONDS = 6.0, 2.0
"""How long a script has after Ctrl-C's signal, and then after SIGTERM."""
_REPORT_SECONDS = 20.0
"""How long our own command has to complete its report once the script is dead."""
_POLL_SECONDS = 0.1
_WRITE_SECONDS = 0.3


class Keeper:
    """Runs one command, in a process group of its own, with nothing on its standard input."""

    def __init__(self, launch: Launch, command: list[str]) -> None:
        self._launch, self._screen = launch, Screen()
        self._is_written, self._write_at = True, 0.0
        self._output, printed = os.pipe()  # Our end stays open, so that reading always waits.
        self._process = subprocess.Popen(
            command,
            env=os.environ | {LAUNCH_VARIABLE: str(launch.folder)},
            stdout=printed,
            stderr=printed,
            start_new_session=True,
            preexec_fn=die_with_parent if sys.platform == "linux" else None,
        )

    def keep(self) -> Ending:
        """Returns once the command, and all that it has started, have ended."""
        # Without its folder, nobody could stop it any more.
        while self._is_running() and self._launch.started and not self._launch.is_stopping:
            self._read()
            reap_orphans(but=self._process.pid)
        if was_stopped := self._is_running():
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGINT)
            self._wait(INTERRUPT_SECONDS)
        self._signal_the_rest(signal.SIGTERM)
        self._wait(TERMINATE_SECONDS)
        deadline = time.monotonic() + _REPORT_SECONDS
        while (self._signal_the_rest(signal.SIGKILL) or self._is_running()) and (
            time.monotonic() < deadline
        ):
            self._read()
        self._process.kill()
        deadline = time.monotonic() + TERMINATE_SECONDS
        while self._read() and time.monotonic() < deadline:
            pass
        self._write()
        return Ending(self._process.wait(), was_stopped)

    def _is_running(self) -> bool:
        return self._process.poll() is None

    def _the_rest(self) -> list[psutil.Process]:
        """Lists all that the command has started. On Linux that includes orphans and daemons."""
        alive = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if process.pid != self._process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def _signal_the_rest(self, number: int) -> bool:
        """Spares the command itself, which has the report to write. Says whether any was left."""
        for process in (rest := self._the_rest()):
            with suppress(psutil.Error):
                process.send_signal(number)  # It first checks that the id is still that process's.
        return bool(rest)

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (self._is_running() or self._the_rest()) and time.monotonic() < deadline:
            self._read()

    def _read(self) -> bool:
        """Waits briefly for output, and says whether there was any."""
        if has_more := bool(select.select([self._output], [], [], _POLL_SECONDS)[0]):
            self._screen.feed(os.read(self._output, 1 << 16))
            self._is_written = False
        if not self._is_written and time.monotonic() >= self._write_at:
            self._write()
        return has_more

    def _write(self) -> None:
        with suppress(OSError):  # A full disk must not end the script.
            replace_file(self._launch.folder / OUTPUT, self._screen.text().encode(), durable=False)
        self._is_written, self._write_at = True, time.monotonic() + _WRITE_SECONDS


def main() -> None:
    """Takes the launch's folder, that of a launch to wait for or else nothing, and the command."""
    folder, earlier, *command = sys.argv[1:]
    if os.fork():  # From here on it is no child of the server's.
        os._exit(0)
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # Nobody waits for the server's output now.
    adopt_orphans()
    launch = Launch(Path(folder))

    def stop(*_: object) -> None:
        with suppress(InputError):
            launch.stop()

    # Handlers also give the command the default ones, where the server ignores these signals.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    while earlier and not (Launch(Path(earlier)).ending() or launch.is_stopping):
        time.sleep(_POLL_SECONDS)
    ending = Ending(0, True) if launch.is_stopping else Keeper(launch, command).keep()
    with suppress(OSError):
        replace_file(launch.folder / ENDING, strict_json(ending._asdict()).encode())
        if run := run_made_by(launch.folder):  # So that it is moved and deleted with the run.
            launch.folder.rename(run / IN_RUN)
