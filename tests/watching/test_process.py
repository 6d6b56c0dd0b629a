"""The command: a script behaves as under plain Python, and however it ends there is a report."""

import json
import os
import shlex
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.support import wait_until

WATCH = [sys.executable, "-m", "workbench", "watch"]


@pytest.fixture
def write(tmp_path):
    def write(source, name="train.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return name

    return write


@pytest.fixture
def watch(tmp_path):
    def run(*arguments, stdin=""):
        (tmp_path / "report.json").unlink(missing_ok=True)
        command = [*WATCH, "--json", "report.json", *arguments]
        done = subprocess.run(command, cwd=tmp_path, input=stdin, text=True, capture_output=True)
        if (tmp_path / "report.json").exists():
            done.report = json.loads((tmp_path / "report.json").read_text())
        return done

    return run


SURROUNDINGS = """
    import atexit, os, pickle, sys, threading, time
    import neighbour
    class Saved: pass
    print(__name__, __file__, __package__, sys.argv, sys.path, os.getcwd(), input())
    print(sorted(name for name in globals() if name.startswith("__")), __spec__ and __spec__.name)
    print("torch" in sys.modules, "numpy" in sys.modules, sys.stdout.isatty())
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Saved())))))
    threading.Thread(target=lambda: (time.sleep(0.1), print("a thread ends"))).start()
    os.chdir("/")
"""


@pytest.mark.parametrize("target", [["my project/tráin.py"], ["-m", "package.train"], ["package"]])
def test_a_script_sees_what_it_would_under_python(tmp_path, write, watch, target):
    for name in ("my project/tráin.py", "package/train.py", "package/__main__.py"):
        write(SURROUNDINGS, name)
    for name in ("my project/neighbour.py", "package/neighbour.py", "neighbour.py"):
        write("", name)
    arguments = [*target, "--json", "x", "--trace", "-m", "two words", "--", "--help"]
    plain = subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, input="typed", text=True, capture_output=True
    )
    done = watch(*arguments, stdin="typed")
    assert (done.returncode, plain.returncode) == (3, 0)
    assert done.stdout == plain.stdout
    assert done.report["verdict"] == "inconclusive"


def test_a_failure_has_pythons_traceback_and_is_a_finding(tmp_path, write, watch):
    script = write("def load():\n    return {}['lr']\nload()\n")
    plain = subprocess.run([sys.executable, script], cwd=tmp_path, text=True, capture_output=True)
    done = watch(script)
    (finding,) = done.report["findings"]
    assert done.returncode == 1
    assert done.stderr.startswith(plain.stderr)
    assert (finding["code"], finding["where"]["line"]) == ("script.error", 2)
    assert (finding["evidence"]["traceback"], finding["evidence"]["exit_status"]) == (
        plain.stderr,
        1,
    )


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(3)", 3),
        ("sys.exit('no data')", 1),
        ("os._exit(4)", 4),
        ("ctypes.string_at(0)", -signal.SIGSEGV),
        ("def (", 1),
        ("sys.exit()", 0),
        ("os._exit(0)", 0),
    ],
)
def test_however_it_ends_the_status_is_reported(write, watch, runs, ending, status):
    done = watch(write(f"import ctypes, os, sys\n{ending}\n"))
    found = [(f["code"], f["evidence"]["exit_status"]) for f in done.report["findings"]]
    assert found == [("script.error", status)] * bool(status)
    assert done.returncode == (1 if status else 3)
    assert all(finding["where"]["line"] == 2 for finding in done.report["findings"])
    (run,) = runs.iterdir()
    assert len((run / "findings.jsonl").read_text().splitlines()) == len(found)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["trian.py"], "Did you mean 'train.py'?"),
        (["-m", "nowhere"], "no module 'nowhere'"),
        (["-m", "json.nowhere"], "no module 'json.nowhere'"),
        (["."], "without a __main__.py"),
        ([], "Name a script"),
        (["--trace-from", "-1", "train.py"], "--trace-from"),
    ],
)
def test_an_unusable_call_says_why(write, cli, runs, arguments, says):
    write("")
    done = cli("watch", *arguments)
    assert (done.returncode, says in done.stderr) == (2, True), done.stderr
    assert not runs.exists()


def test_findings_are_still_shown_when_the_run_folder_is_lost(write, cli):
    script = write("""
        import os, shutil, gymnasium as gym
        shutil.rmtree(os.environ["WORKBENCH_RUNS"])
        env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: float("nan"))
        env.reset(), env.step(0)
        print("carried on")
    """)
    done = cli("watch", script, env={"WORKBENCH_WATCH_RAISE": ""})
    assert done.stdout == "carried on\n"
    assert "error value.nan" in done.stderr
    assert "Verdict: inconclusive" in done.stderr


def test_json_on_standard_output_is_not_mixed_with_the_scripts(write, cli):
    done = cli(
        "watch",
        "--json",
        "-",
        write("import workbench; print('hello'); workbench.log({'a': 2}, 7)"),
    )
    assert json.loads(done.stdout)["data"]["series"]["a"]["last_step"] == 7
    assert "hello" in done.stderr


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [
        (os.killpg, signal.SIGINT, 130),
        (os.kill, signal.SIGINT, 130),
        (os.kill, signal.SIGTERM, 143),
    ],
)
def test_a_signal_reaches_the_script_exactly_once(tmp_path, write, send, number, status):
    script = write("""
        import pathlib, time
        try:
            pathlib.Path("ready").touch()
            time.sleep(100)
        finally:
            time.sleep(0.6)
            print("saved")
    """)
    command = [*WATCH, "--json", "report.json", script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(
        command,
        cwd=tmp_path,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    )
    wait_until((tmp_path / "ready").exists)
    send(process.pid, number)
    output, _ = process.communicate(timeout=60)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (process.returncode, output) == (status, "saved\n" * (number == signal.SIGINT))
    assert (report["findings"], report["data"]["state"]) == ([], "interrupted")


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_environments_in_subprocesses_get_their_line(write, watch, start):
    script = write(f"""
        import gymnasium as gym, numpy as np
        class Leaky(gym.Wrapper):
            steps = 0
            def step(self, action):
                obs, reward, *rest = self.env.step(action)
                self.steps += 1
                return obs, np.nan if self.steps == 3 else reward, *rest
        if __name__ == "__main__":
            makers = [lambda: gym.make("CartPole-v1"), lambda: Leaky(gym.make("CartPole-v1"))]
            envs = gym.vector.AsyncVectorEnv(makers, context="{start}")
            envs.reset(seed=0)
            for _ in range(5):
                envs.step(np.zeros(2, int))
            envs.close()
            print("closed")
    """)
    done = watch(script)
    (finding,) = done.report["findings"]
    assert (done.stdout, finding["where"]["line"]) == ("closed\n", 7)
    assert [finding["evidence"][key] for key in ("stage", "env_step", "copies")] == ["env", 3, [1]]


LATE = """
    import pathlib, random
    import numpy as np, torch
    critic = torch.nn.Linear(3, 1)
    optimiser = torch.optim.SGD(critic.parameters(), 0.01)
    from workbench.watching.backends.torch import schedule

    schedule.OPENING_OPS = 300  # so that the fault comes after the opening
    draws = random.random(), np.random.rand(), np.random.default_rng().random(), torch.rand(1)
    bad = 60 + int(1000 * sum(draws)) % 200
    if {only_once} and pathlib.Path("ran").exists():
        bad = -1
    pathlib.Path("ran").touch()
    for step in range(400):
        weights = torch.log(torch.full((8, 1), -1.0 if step == bad else 2.0))
        optimiser.zero_grad()
        (weights * critic(torch.randn(8, 3)) ** 2).mean().backward()
        optimiser.step()
"""


def test_a_replay_finds_the_line_of_an_unseeded_late_fault(write, watch):
    done = watch("--replay", write(LATE.format(only_once=False)))
    (finding,) = done.report["findings"]
    assert done.report["data"]["replay"]["reproduced"]
    assert (finding["where"]["line"], finding["evidence"]["op"]) == (14, "log")


def test_a_replay_that_differs_says_so_and_leaves_the_command(write, watch):
    done = watch("--replay", write(LATE.format(only_once=True), "my train.py"), "--lr", "1")
    first, second = done.report["findings"]
    assert (first["code"], first["where"]["line"], first["evidence"]["stage"]) == (
        "value.nan",
        16,
        "forward",
    )
    start = str(first["where"]["step"] - 20)
    command = ["workbench", "watch", "--trace-from", start, "my train.py", "--lr", "1"]
    assert shlex.join(command) in done.stderr
    assert (second["code"], "did not reproduce" in second["message"]) == ("watch.replay", True)


def test_an_option_after_the_script_that_it_refuses_is_pointed_out(write, cli):
    script = write("import argparse; argparse.ArgumentParser().parse_args()")
    assert "--replay went to the script" in cli("watch", script, "--replay").stderr
