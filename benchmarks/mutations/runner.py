"""Runs cases under watch, each in a forked process, and judges their reports."""

import functools
import gc
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import pkgutil
import runpy
import signal
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import workbench
from benchmarks.mutations.cases import UNEDITED, Case

EDITED_LINE, RIGHT_LINE, ELSEWHERE, MISSED = "named", "named nearby", "elsewhere", "missed"
QUIET, ALARM = "quiet", "ALARM"
CRASHED, WATCH_FAULT = "CRASHED", "WATCH FAULT"
TIMEOUT = 300


@dataclass
class Result:
    """What watch said of one case."""

    case: Case
    report: dict  # Empty if the process left none.
    script: str  # The path that the edited script had, by which findings name it.
    seconds: float
    crash: str | None = None
    inherited: set[tuple] = field(default_factory=set)  # The unedited script's `blames`.

    @property
    def findings(self) -> list[dict]:
        """The errors and warnings. A fault gets no credit for those of the unedited script."""
        return [
            finding
            for finding in self.report.get("findings", [])
            if finding["severity"] in ("error", "warning")
            and (finding["code"], self.line_of(finding)) not in self.inherited
        ]

    @property
    def blames(self) -> list[tuple[str, int | None]]:
        """The code and the line of each error and warning."""
        return [(finding["code"], self.line_of(finding)) for finding in self.findings]

    @property
    def first_step(self) -> int | None:
        """The optimiser step of the earliest error or warning."""
        steps = [(finding.get("where") or {}).get("step") for finding in self.findings]
        return min((step for step in steps if step is not None), default=None)

    @property
    def named(self) -> bool:
        return self.outcome in (EDITED_LINE, RIGHT_LINE)

    @property
    def outcome(self) -> str:
        entries = self.report.get("findings", []) + self.report.get("not_checked", [])
        if any(entry["code"] == "watch.fault" for entry in entries):
            return WATCH_FAULT
        if self.crash:
            return CRASHED
        if self.case.area is None:
            return ALARM if self.findings else QUIET
        lines = {line for _, line in self.blames}
        if lines & self.case.edited_lines:
            return EDITED_LINE
        if lines & self.case.also_lines:
            return RIGHT_LINE
        return ELSEWHERE if lines else MISSED

    def line_of(self, finding: dict) -> int | None:
        """The script's line that a finding blames; None if it blames none, or another file."""
        where = finding.get("where") or {}
        return where.get("line") if where.get("file") == self.script else None


def run_case(case: Case, python: str | None = None, timeout: int = TIMEOUT) -> Result:
    """Runs one case. See `run_cases`."""
    (result,) = run_cases([case], 1, python, timeout)
    return result


def run_cases(
    cases: Iterable[Case], jobs: int = 1, python: str | None = None, timeout: int = TIMEOUT
) -> Iterator[Result]:
    """Runs cases, `jobs` at a time, and yields their results in order.

    With `python`, each goes through that interpreter's `workbench watch`. Otherwise it runs in a
    fork of this process, so that the imports are paid for once.
    """
    if python is None:
        _import_everything()
    waiting, started = deque(cases), deque()
    unedited: dict[Path, set[tuple]] = {}
    try:
        while waiting or started:
            running = {job.process.sentinel: job for job in started if job.seconds is None}
            if started and started[0].seconds is not None:
                result = started.popleft().collect()
                if result.case.name == UNEDITED:
                    unedited[result.case.script] = set(result.blames)
                elif result.case.area:
                    result.inherited = unedited.get(result.case.script, set())
                yield result
            elif waiting and len(running) < jobs:
                started.append(_Job(waiting.popleft(), python, timeout))
            else:
                for sentinel in multiprocessing.connection.wait(list(running)):
                    running[sentinel].join()
    finally:
        for job in started:
            job.process.kill()
            job.join()
            job.scratch.cleanup()


@functools.cache
def _import_everything() -> None:
    for name in ("torch", "torch._dynamo", "gymnasium", "gymnasium.envs.classic_control"):
        importlib.import_module(name)
    watching = importlib.import_module("workbench.watching")
    for module in pkgutil.walk_packages(watching.__path__, "workbench.watching."):
        # A folder that is not a package, such as one for a child's start-up code, is not walked.
        importlib.import_module(module.name)


class _Job:
    """A case in a process and a folder of its own."""

    def __init__(self, case: Case, python: str | None, timeout: int) -> None:
        self.case, self.python, self.timeout = case, python, timeout
        self.scratch = tempfile.TemporaryDirectory(prefix="mutation-")
        self.folder = Path(self.scratch.name).resolve()
        self.script = str(case.write(self.folder))
        self.seconds: float | None = None
        self.began = time.perf_counter()
        self.process = multiprocessing.get_context("fork").Process(target=self._run)
        self.process.start()

    def join(self) -> None:
        self.process.join()
        self.seconds = time.perf_counter() - self.began

    def collect(self) -> Result:
        """Reads the result of the ended process, and removes its folder."""
        with self.scratch:
            path = self.folder / "report.json"
            report = json.loads(path.read_text()) if path.exists() else {}
            return Result(self.case, report, self.script, self.seconds, self._crash(report))

    def _crash(self, report: dict) -> str | None:
        """Why the script did not run to its end, if it did not."""
        if self.process.exitcode == -signal.SIGALRM:
            return f"it was still running after {self.timeout} s"
        data = report.get("data", {})
        if data.get("state") == "finished" and not data.get("exit_status"):
            return None
        output = (self.folder / "output.txt").read_text(errors="replace").strip()
        return output.rpartition("\n")[2] or f"it ended with status {self.process.exitcode}"

    def _run(self) -> None:
        os.chdir(self.folder)
        output = os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        sys.stdout = sys.stderr = os.fdopen(output, "w", buffering=1)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(self.timeout)  # It outlasts exec.
        if self.python:
            self._watch_by_command()
        else:
            self._watch_here()

    def _watch_by_command(self) -> None:
        paths = [Path(workbench.__file__).parents[1], self.case.script.parent]
        paths += filter(None, [os.environ.get("PYTHONPATH")])
        os.environ.update(PYTHONPATH=os.pathsep.join(map(str, paths)), OMP_NUM_THREADS="1")
        options = ["--runs", self.folder / "runs", "--json", self.folder / "report.json"]
        command = [self.python, "-m", "workbench", "watch", *options, self.script]
        os.execvp(self.python, [*command, *self.case.arguments])

    def _watch_here(self) -> None:
        gc.freeze()  # Watch searches all objects for networks, and these are not the script's.
        sys.modules["torch"].set_num_threads(1)
        sys.argv = [self.script, *self.case.arguments]
        sys.path.insert(0, str(self.case.script.parent))
        report = None
        try:
            with workbench.watch(runs=self.folder / "runs") as report:
                runpy.run_path(self.script, run_name="__main__")
        finally:
            if report is not None:
                (self.folder / "report.json").write_text(json.dumps(report.to_dict()))
