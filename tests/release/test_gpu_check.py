"""`scripts/gpu-check`, as far as it can be tried without a card."""

from pathlib import Path

import psutil

from scripts import gpu_check
from scripts.gpu_check import Part
from tests.support import lives, wait_until

HANGS = """
import signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid, flush=True)
time.sleep(600)
"""


def test_every_file_of_gpu_tests_is_a_part_and_some_are_for_each_launcher(tmp_path):
    parts = gpu_check.list_parts(tmp_path, ["PyCUDA", "cuda-bindings"])
    files = {"PyCUDA": set(), "cuda-bindings": set(), "ctypes": set()}
    for part in parts:
        if "pytest" in part.arguments:
            files[part.variables[gpu_check.VARIABLE]].add(Path(part.arguments[-1]))
    assert set() < files["cuda-bindings"] < files["PyCUDA"] == set(Path("tests/gpu").glob("test_*"))
    assert files["ctypes"] == files["cuda-bindings"]
    assert len({part.name for part in parts}) == len(parts)


def test_a_hang_or_a_failure_costs_only_its_own_part(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "_GRACE_SECONDS", 0.1)
    parts = [
        Part("hangs", ["-c", HANGS], 2, alone=True),
        Part("fails", ["-c", "raise SystemExit('its reason')"], 60),
        Part("works", ["-c", "print('one\\ntwo\\nthree')"], 60, shown=2),
    ]
    assert not gpu_check.run_parts(parts, tmp_path, 600, 2)
    summary = (tmp_path / "summary.txt").read_text()
    hangs, child, fails, reason, works, *shown = map(str.strip, summary.splitlines())
    assert [line.split()[0] for line in (hangs, fails, works)] == ["TIMED", "FAILED", "passed"]
    assert (reason, shown) == ("its reason", ["two", "three"])
    assert "one\n" in (tmp_path / "log.txt").read_text()
    assert f"{summary}\n1 of 3 parts passed." in capsys.readouterr().out
    wait_until(lambda: not any(p.pid == int(child) and lives(p) for p in psutil.process_iter()))


def test_a_part_that_there_was_no_time_for_is_no_pass(tmp_path, capsys):
    parts = [Part("late", ["-c", ""], 60)]
    assert gpu_check.run_parts(parts, tmp_path, 600, 1)
    assert not gpu_check.run_parts(parts, tmp_path, 0, 1)
    assert "NOT RUN   late" in capsys.readouterr().out
