"""The real command in a process of its own, forked from one that has done the slow imports."""

import atexit
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [
        *("tests.forked", "torch._dynamo", "workbench.cli.main", "workbench.cli.output"),
        *("workbench.learn.job", "workbench.learn.ppo.economy"),
        *("workbench.learn.sac.learner", "workbench.learn.offline.dqn"),
        *("workbench.inspecting.files", "workbench.views.export.commands"),
    ]
)


class Done(NamedTuple):
    returncode: int
    stdout: str
    stderr: str
    seconds: float
    """Of CPU time, with the children that it waited for."""
    peak_bytes: int


class Command:
    """`arguments` are those of `workbench`, or `-c` and Python code. In `env`, None unsets."""

    def __init__(self, *arguments, cwd, env=None, limits=None):
        self._outputs = tempfile.TemporaryDirectory()
        variables = {k: str(v) for k, v in (os.environ | (env or {})).items() if v is not None}
        orders = list(map(str, arguments)), cwd, variables, limits or {}, Path(self._outputs.name)
        self._process = _PROCESSES.Process(target=_main, args=orders)
        self._process.start()
        self.pid = self._process.pid

    @property
    def alive(self):
        return self._process.is_alive()

    def send_signal(self, number):
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def wait(self, seconds=300):
        """Past `seconds` it is killed, with all that it started."""
        self._process.join(seconds)
        if self.alive:
            for process in family_of(self.pid):
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
            self._process.join()
        with self._outputs as folder:
            out, err, used = (
                path.read_text("utf-8", "surrogateescape") if path.exists() else ""
                for path in (Path(folder, name) for name in ("1", "2", "used"))
            )
        cpu, peak = map(float, used.split() or (0, 0))
        return Done(self._process.exitcode, out, err, cpu, int(peak))


def run(*arguments, seconds=300, **options):
    return Command(*arguments, **options).wait(seconds)


def family_of(pid):
    try:
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _main(arguments, cwd, variables, limits, outputs):
    from workbench.cli.main import main

    for number in (1, 2):
        os.dup2(os.open(outputs / str(number), os.O_WRONLY | os.O_CREAT), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.argv = ["workbench", *arguments]
    for which, most in limits.items():
        resource.setrlimit(which, (most, most))
    started = time.process_time()
    try:
        if arguments[:1] == ["-c"]:
            exec(arguments[1], {"__name__": "__main__"})
        else:
            main()
    finally:
        atexit._run_exitfuncs()
        own, others = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        seconds = time.process_time() - started + others.ru_utime + others.ru_stime
        with suppress(OSError):
            (outputs / "used").write_text(
                f"{seconds} {1024 * max(own.ru_maxrss, others.ru_maxrss)}"
            )
