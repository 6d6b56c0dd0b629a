"""A command that runs apart from whoever started it."""

import json
import os
import sys

import psutil

from tests.support import lives, wait_until
from workbench.launching.launch import Ending, Launch, launches_in
from workbench.runs.follower import RunFollower
from workbench.views.common.scripts.command import ScriptCommand
from workbench.views.common.scripts.run import ScriptRun, verdict_without_a_run
from workbench.views.common.scripts.tools import WATCH

STUBBORN = """
import os, signal, time
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
if os.fork() == 0:  # A daemon, in a session of its own and without a parent.
    os.setsid()
    if os.fork():
        os._exit(0)
os.write(1, f"{os.getpid()}\\n".encode())
time.sleep(600)
"""


def start(runs, code, after=None):
    return Launch.start(runs, [sys.executable, "-c", code], runs.parent, {"a": 1}, {}, after)


def watch(runs, code, python=sys.executable):
    (runs.parent / "train.py").write_text(code)
    return ScriptCommand(WATCH, [python, "train.py"], runs.parent, {}).start(runs, None, None)


def ended_run(runs):
    """The only run, once its launch has moved into it."""
    return ScriptRun(WATCH, RunFollower(wait_until(lambda: [*runs.glob("*/launch")])[0].parent))


def test_it_has_no_secret_of_the_server_no_input_and_is_no_child(runs, monkeypatch):
    for name in ("WORKBENCH_TOKEN", "WORKBENCH_PASSWORD", "PANEL_BASIC_AUTH", "MINE"):
        monkeypatch.setenv(name, "the-servers-own")
    (runs.parent / "json.py").write_text("raise SystemExit('It shadows a library.')")
    launch = start(
        runs,
        "import os, sys; print(*(n for n, v in os.environ.items() if v == 'the-servers-own'));"
        "print(repr(sys.stdin.read()), os.getcwd(), file=sys.stderr); sys.exit(4)",
    )
    assert wait_until(launch.ending) == Ending(4, was_stopped=False)
    assert launch.output() == f"MINE\n'' {runs.parent}"
    assert [each.notes() for each in launches_in(runs)] == [{"a": 1}]


def test_stop_ends_a_stubborn_script_and_its_daemon_and_keeps_the_report(runs):
    launch = watch(runs, STUBBORN)
    wait_until(lambda: len(launch.output().split()) == 2)
    processes = [psutil.Process(int(pid)) for pid in launch.output().split()]
    assert os.getpid() not in [each.pid for each in processes[0].parents()]
    Launch(launch.folder).stop()
    following = start(runs, "print('next')", after=launch)
    wait_until(following.ending)
    assert not any(map(lives, processes))
    run = ended_run(runs)
    assert (run.launch.ending().was_stopped, following.output()) == (True, "next")
    report = run.report()
    assert (report.data["state"], report.verdict) == ("interrupted", "inconclusive")
    assert json.loads((run.folder / "status.json").read_text())["state"] == "interrupted"


def test_a_script_that_ends_politely_on_stop_has_still_not_finished(runs):
    code = "import time\ntry:\n    print('up'); time.sleep(600)\nexcept KeyboardInterrupt: pass"
    launch = watch(runs, code)
    wait_until(launch.output)
    launch.stop()
    run = ended_run(runs)
    assert (run.report().data["state"], run.launch.output()) == ("interrupted", "up")


def test_a_killed_keeper_takes_its_command_along_and_the_launch_has_ended(runs):
    launch = start(runs, "import os, time; print(os.getpid()); time.sleep(600)")
    command = psutil.Process(int(wait_until(launch.output)))
    assert launch.ending() is None
    command.parent().kill()
    assert wait_until(launch.ending) == Ending(None, was_stopped=False)
    wait_until(lambda: not lives(command))


def test_a_program_that_is_no_python_is_named(runs):
    launch = watch(runs, "", python="/bin/true")
    wait_until(launch.ending)
    assert verdict_without_a_run(launch)[1:] == (
        "Not run.",
        "/bin/true started no Python that could be watched. Choose a Python as the Interpreter.",
    )
