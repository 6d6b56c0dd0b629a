"""`workbench profile` as a command: how it ends, and what other commands make of its run."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import forked
from tests.support import wait_until
from workbench.reporting.profiled import read_profile
from workbench.runs.entry import read_entry
from workbench.runs.folder import REPORT, list_runs
from workbench.runs.follower import RunFollower

TRAINER = Path(__file__).parents[2] / "benchmarks/watch/small_dqn.py"
TABULAR = """
import itertools, sys, time

class World:
    def reset(self):
        return 0

    def step(self, action):
        time.sleep(0.002)
        return 0, 1.0 / (len(sys.argv) < 3 or next(steps) < 200), False, {}

world, table, steps = World(), [0.0], itertools.count()
for step in range(int(sys.argv[1])):
    _, reward, done, _ = world.step(int(table[0] > 0))
    table[0] += time.sleep(0.001) or reward
print("done")
"""
ENDLESS = str(10**9)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text(TABULAR)
    return tmp_path


def start(folder, *arguments):
    return forked.Command("profile", "--runs", "runs", "--json", "out.json", *arguments, cwd=folder)


def ended(command, folder):
    return command.wait(), json.loads((folder / "out.json").read_text())


def test_the_script_gives_the_same_results(folder):
    plain = subprocess.run([sys.executable, TRAINER, "1200"], capture_output=True, text=True)
    done, report = ended(start(folder, TRAINER, "1200"), folder)
    assert (done.returncode, done.stdout) == (0, plain.stdout)
    assert done.stderr.startswith(f"{TRAINER}: ")
    assert "environment steps a second on cpu" in done.stderr
    assert "slow.host-read" in report["checked"]
    assert (report["data"]["env_steps"], report["data"]["steps"]) == (1200, 174)


def test_other_commands_take_its_run(folder):
    shell = ("--", "sh", "-c", f"{sys.executable} train.py 200; true")
    for arguments in (shell, ("--html", "out.html", "train.py", "220")):
        done, report = ended(start(folder, *arguments), folder)
        assert (done.returncode, done.stdout, report["verdict"]) == (0, "done\n", "pass")
    newest, older = list_runs(folder / "runs")
    entry = read_entry(newest)
    assert (entry.script, entry.verdict, entry.can_resume) == ("train.py", "pass", False)
    assert entry.settings == {"arguments": "220"}
    assert forked.run("report", newest, "--out", "run.html", cwd=folder).returncode == 0
    for name in ("out.html", "run.html"):
        page = (folder / name).read_text()
        assert all(words in page for words in ("Costliest lines", "workbench profile train.py 220"))
    compared = forked.run("compare", older, newest, cwd=folder)
    assert (compared.returncode, "share/environment" in compared.stdout) == (0, True)


def test_an_endless_script_is_ended_after_some_seconds(folder):
    done, report = ended(start(folder, "--seconds", "0.5", "train.py", ENDLESS), folder)
    assert (done.returncode, report["data"]["state"]) == (0, "finished")
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("number", "verdict"), [(signal.SIGINT, "pass"), (signal.SIGTERM, "inconclusive")]
)
def test_a_run_is_followed_live_and_keeps_its_figures_when_interrupted(folder, number, verdict):
    def is_steady():
        reports = [RunFollower(run).document(REPORT) for run in list_runs(folder / "runs")]
        assert all(each["verdict"] == "inconclusive" for each in reports if each)
        return any(read_profile(each["data"]).seconds > 0.2 for each in reports if each)

    command = start(folder, "train.py", ENDLESS)
    wait_until(is_steady)
    command.send_signal(number)
    done, report = ended(command, folder)
    assert (done.returncode, report["verdict"]) == (128 + number, verdict)
    assert report["data"]["phases"]["environment"] > 0


def test_a_crash_fails_at_its_line_without_our_frames(folder):
    done, report = ended(start(folder, "train.py", ENDLESS, "crash"), folder)
    (finding,) = report["findings"]
    assert (done.returncode, finding["code"], finding["where"]["line"]) == (1, "script.error", 10)
    assert done.stderr.count('  File "') == 2
    assert report["data"]["phases"]["update"] > 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "workbench profile train.py"),
        (("gone.py",), "no file gone.py"),
        (("--seconds", "nan", "train.py"), "finite"),
        (("--ignore", "slow.uplaod", "train.py"), "slow.upload"),
        (("--", "true"), "started no Python"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_run(folder, arguments, words):
    done = start(folder, *arguments).wait()
    assert (done.returncode, words in done.stderr, list_runs(folder / "runs")) == (2, True, [])
