"""The parts of `scripts/gpu-check`, which runs this once all that they import is there.

Each part is a process with a time limit, so a hang or a broken context costs only that part. The
reports are brought up to date as each ends.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from workbench.core.settings import usable_cores
from workbench.cuda.driver.choice import CTYPES, VARIABLE, installed_launchers

TESTS = Path("tests/gpu")
FIRST_TESTS = (
    *("profile", "against_cpu", "short_rows", "rollout_graph", "watched_graphs", "page_jobs"),
    *("watch", "sac", "offline"),
)
"""The most valuable files of tests/gpu, in order. The others follow."""
LAUNCHER_TESTS = ("against_cpu", "rollout_graph", "plain_kernels")
"""Those that are repeated with each of the other launchers."""
TIMED_TESTS = ("profile",)
"""Those that read the device's times, which other processes on the card would spoil."""
PASSED = "passed"
_GRACE_SECONDS = 5
_stop = threading.Event()


class Part(NamedTuple):
    """The arguments of one Python process, and the seconds that it may take."""

    name: str
    arguments: Sequence[str]
    seconds: float
    alone: bool = False
    """Whether it measures time, and so must have the machine to itself."""
    variables: Mapping[str, str] = {}
    shown: int = 1
    """How many of the last lines that it prints go into the summary."""


def list_parts(reports: Path, launchers: Sequence[str]) -> list[Part]:
    """All parts, the most valuable first. The first launcher is the one that serves by default."""

    def workbench(name: str, seconds: int, *more: str) -> Part:
        report = ["--json", str(reports / f"{name}.json")]
        return Part(
            name, ["-m", "workbench", name, "--device", "cuda", *more, *report], seconds, True
        )

    def figures(name: str, lines: int) -> Part:
        return Part(f"speed of {name}", ["-m", "benchmarks.gpu", name], 60, True, shown=lines)

    def tests(name: str, launcher: str = launchers[0]) -> Part:
        file = str(TESTS / f"test_{name}.py")
        arguments = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", file]
        variables = {VARIABLE: launcher, "REQUIRE_GPU": "1", "OMP_NUM_THREADS": "2"}
        alone = name in TIMED_TESTS
        return Part(f"{name} ({launcher})", arguments, 90 if alone else 240, alone, variables)

    others = list(dict.fromkeys([*launchers, CTYPES]))[1:]
    found = sorted(path.stem.removeprefix("test_") for path in TESTS.glob("test_*.py"))
    return [
        workbench("doctor", 60),
        figures("calls", len(launchers)),
        figures("rows", 2),
        figures("training", 2),
        *map(tests, dict.fromkeys([*FIRST_TESTS, *found])),
        *(tests(name, launcher) for launcher in others for name in LAUNCHER_TESTS),
        workbench("bench", 120, "--set", "ppo_seeds=0", "--set", "peers=false"),
    ]


def run_part(part: Part, deadline: float) -> tuple[str, str]:
    """Returns how it ended, and what it printed. No process of its group outlives it."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *part.arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **part.variables},
            start_new_session=True,
        )
        while process.poll() is None and time.monotonic() < deadline and not _stop.is_set():
            time.sleep(0.05)
        endings = {0: PASSED, None: "STOPPED" if _stop.is_set() else "TIMED OUT"}
        ending = endings.get(process.poll(), "FAILED")
        process.send_signal(signal.SIGINT)  # If it still runs, pytest prints the failures so far.
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return ending, output.read()


def run_parts(parts: Sequence[Part], reports: Path, seconds: float, at_once: int) -> bool:
    """Runs as many as `seconds` allow, and prints a summary. Returns whether all passed."""
    deadline, lock = time.monotonic() + seconds - _GRACE_SECONDS, threading.Lock()
    endings = {part.name: "NOT RUN" for part in parts}
    entries = {part.name: f"{'NOT RUN':<10}{part.name}\n" for part in parts}
    log, summary = reports / "log.txt", reports / "summary.txt"
    log.write_text("")

    def run(part: Part) -> None:
        start = time.monotonic()
        if start >= deadline or _stop.is_set():
            return
        ending, printed = run_part(part, min(start + part.seconds, deadline))
        heading = f"{ending:<10}{part.name}, in {time.monotonic() - start:.0f} s\n"
        last = printed.strip().splitlines()[-part.shown :]
        with lock, log.open("a") as file:
            file.write(f"##### {heading}{printed}\n")
            endings[part.name] = ending
            entries[part.name] = heading + "".join(f"{'':<12}{x.strip('= ')}\n" for x in last)
            summary.write_text("".join(entries.values()))
            print(heading, end="", flush=True)

    for alone, group in groupby(parts, lambda part: part.alone):
        with ThreadPoolExecutor(1 if alone else at_once) as pool:
            list(pool.map(run, group))
    passed = list(endings.values()).count(PASSED)
    print(f"\nSummary\n{''.join(entries.values())}")
    print(f"{passed} of {len(parts)} parts passed. The reports are in {reports}.")
    return passed == len(parts)


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu-check")
    parser.add_argument("reports", type=Path)
    parser.add_argument("--seconds", type=float, default=570, help="for all parts together")
    parser.add_argument("--only", nargs="+", default=[""], help="words in the names of parts")
    asked = parser.parse_args()
    parts = list_parts(asked.reports, installed_launchers())
    if not (chosen := [part for part in parts if any(word in part.name for word in asked.only)]):
        parser.error(f"--only matches none of: {', '.join(part.name for part in parts)}")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: _stop.set())
    at_once = min(max(usable_cores() // 2, 1), 8)
    return 0 if run_parts(chosen, asked.reports, asked.seconds, at_once) else 1


if __name__ == "__main__":
    sys.exit(main())
