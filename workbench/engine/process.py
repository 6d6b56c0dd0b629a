"""The server's end of one worker process."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import workbench
from workbench.core.findings import Where
from workbench.core.frames import users_last_line
from workbench.engine.messages import Reply, Request


class WorkerDiedError(Exception):
    pass


class Death(NamedTuple):
    """How a worker process ended."""

    how: str
    hung: bool
    where: Where
    """The user's line that was running, if any was."""


# A file in the user's folder, such as random.py, must not shadow a library.
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from workbench.engine.worker import main; main()"
)


def _start_worker(last_words: str) -> subprocess.Popen[bytes]:
    home = str(Path(workbench.__file__).parents[1])
    path = os.pathsep.join(filter(None, [home, os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-c", _START, str(os.getpid()), last_words],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": path},
        start_new_session=True,  # Ctrl-C is for the server, which then stops us in order.
    )


class WorkerProcess:
    """A worker process, which answers one request at a time over a pipe.

    Create it on a thread that lives as long as it should: on Linux it dies with that thread.
    """

    def __init__(self) -> None:
        descriptor, self._last_words_path = tempfile.mkstemp(".scratch", "workbench-worker-")
        self._last_words = os.fdopen(descriptor, errors="replace")
        self._death: Death | None = None
        try:
            self._process = _start_worker(self._last_words_path)
        except OSError:
            self._last_words.close()
            Path(self._last_words_path).unlink()
            raise
        assert self._process.stdin and self._process.stdout  # noqa: PT018
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self.pid = self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Request) -> Reply:
        try:
            pickle.dump(request, self._requests)
            self._requests.flush()
            reply: Reply = pickle.load(self._replies)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise WorkerDiedError from error
        return reply

    def stop(self, patience: float) -> Death:
        """Ends it, and says how it ended."""
        if self._death:
            return self._death
        with contextlib.suppress(OSError):
            self._requests.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self.kill()
        code = self._process.wait()
        self._replies.close()
        with self._last_words as file:
            said = file.read(100_000)
        Path(self._last_words_path).unlink(missing_ok=True)
        where = Where(*own) if (own := users_last_line(said)) else Where()
        how = f"signal {-code}" if code < 0 else f"exit status {code}"
        self._death = Death(how, said.startswith("Timeout"), where)
        return self._death

    def kill(self) -> None:
        """Kills the worker, and any compiler that it started."""
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self.pid, signal.SIGKILL)
