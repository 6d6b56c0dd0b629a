"""Child processes are followed into one run and one report."""

import concurrent.futures
import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench
from tests.watching.parts import blamed, fit, mlp
from workbench.runs.lines import LineWriter
from workbench.runs.record import all_points
from workbench.watching.processes import family, inheritance

FORK = multiprocessing.get_context("fork")
LIBC = ctypes.CDLL(None)


@pytest.fixture(autouse=True, scope="module")
def imports_done_once(tmp_path_factory):
    """Each fork would otherwise import torch's compiler and the watcher's rules anew."""
    with workbench.watch(runs=tmp_path_factory.mktemp("runs")):
        learn()


def learn(fault="", steps=10):
    critic, spare = mlp(3, 1), [mlp(2, 2)] * (fault == "unused")

    def loss_of(step):
        values = critic(torch.randn(8, 5 if fault == "mismatch" else 3))  # mismatch
        targets = torch.randn(8) if fault == "broadcast" else torch.randn(8, 1)
        if fault == "nan" and step == 3:
            targets = (targets - 9).log()  # nan
        if fault == "raise" and step == 3:
            raise KeyError("lr")  # raise
        workbench.log({"score": os.getpid()}, step)
        return (values - targets).pow(2).mean()  # broadcast

    fit(loss_of, critic, *spare, steps=steps)


def in_children(*works):
    children = [FORK.Process(target=work) for work in works]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return [child.exitcode for child in children]


def in_pool(fault):
    with FORK.Pool(1) as pool:
        pool.apply(learn, [fault])


def in_executor(fault):
    with concurrent.futures.ProcessPoolExecutor(1, FORK) as pool:
        pool.submit(learn, fault).result()


def by_torch(fault):
    torch.multiprocessing.start_processes(lambda rank: learn(fault), start_method="fork")


def by_hand(fault):
    if not (pid := os.fork()):
        try:
            learn(fault)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)


def checked(fault):
    assert in_children(lambda: learn(fault)) == [0]


def report_of(script, *arguments):
    try:
        with workbench.watch() as report:
            script(*arguments)
    except Exception as error:
        report.data["raised"] = type(error)
    return report


CODES = {"broadcast": "shape.broadcast", "mismatch": "shape.mismatch"}
CODES |= {"nan": "value.nan", "raise": "script.error"}


@pytest.mark.parametrize(
    ("start", "fault"),
    [
        *((in_pool, fault) for fault in ("", *CODES)),
        *((by_torch, fault) for fault in ("mismatch", "nan")),
        *((in_executor, fault) for fault in ("nan", "raise")),
        (checked, "raise"),
        (by_hand, "broadcast"),
    ],
)
def test_a_childs_fault_is_one_finding_at_its_line(monkeypatch, runs, start, fault):
    monkeypatch.setattr(family, "STUCK_SECONDS", 0.3)  # A pool waits for ever for a dead worker.
    report = report_of(start, fault)
    assert [found.code for found in report.findings] == [CODES.get(fault)] * bool(fault)
    assert report.verdict == ("fail" if fault else "pass")
    for found in report.findings:
        assert f"# {fault}" in blamed(found)
        assert found.message.startswith("Process 1 (Fork" if start is not by_hand else "Process 1")
    assert (report.data.get("raised") is workbench.TrainingStoppedError) == (fault == "nan")
    (run,) = runs.iterdir()
    assert json.loads((run / "report.json").read_text())["verdict"] == report.verdict


def test_children_share_a_finding_and_keep_their_curves_apart(capfd):
    report = report_of(in_children, *[lambda: learn("broadcast")] * 2, learn)
    (found,) = report.findings
    assert (len(found.evidence["processes"]), report.data["steps"]) == (2, 30)
    assert capfd.readouterr().err.count("Fix:") == 1
    curves = {}
    for name, step, value in all_points(Path(report.data["run"])):
        curves.setdefault(name, []).append((step, value))
    scores = [points for name, points in curves.items() if name.startswith("score")]
    pids = [each["pid"] for each in report.data["processes"]]
    assert sorted(scores) == [[(step, pid) for step in range(10)] for pid in sorted(pids)]
    assert {"score"} < curves.keys() == report.data["series"].keys()


ENDINGS = {
    "from C": (lambda: LIBC._exit(0), ["grad.missing"]),
    "terminated": (lambda: os.kill(os.getpid(), signal.SIGTERM), ["grad.missing"]),
    "a failure from C": (lambda: LIBC._exit(3), ["grad.missing", "script.error"]),
    "out of memory": (lambda: os.kill(os.getpid(), 9), ["grad.missing", "script.error"]),
    "a failure": (lambda: sys.exit(3), ["grad.missing", "script.error"]),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_a_child_keeps_its_final_verdicts_however_it_ends(name):
    end, codes = ENDINGS[name]
    report = report_of(in_children, lambda: (learn("unused"), end()))
    assert [found.code for found in report.findings] == codes


def test_a_long_run_that_exits_from_c_has_the_report_of_one_that_returns():
    def summary(end):
        torch.manual_seed(0)
        report = report_of(in_children, lambda: (learn(steps=150), end(0)))
        series = {name: (s["count"], s["last_step"]) for name, s in report.data["series"].items()}
        return report.verdict, report.checked, report.data["steps"], series

    assert summary(LIBC._exit) == summary(os._exit)


def test_a_point_that_comes_while_others_are_written_outlasts_a_kill(monkeypatch):
    monkeypatch.setattr("workbench.watching.curves.PROMPT_WRITES", 0)
    monkeypatch.setattr("workbench.watching.curves.PERIOD_SECONDS", 0.3)

    def child():
        writing, append = threading.Event(), LineWriter.append
        LineWriter.append = lambda *args: (writing.set(), time.sleep(0.05), append(*args))
        workbench.log({"score": 0}, 0)
        writing.wait()
        workbench.log({"score": 1}, 1)
        time.sleep(0.15)
        os.kill(os.getpid(), signal.SIGKILL)

    report = report_of(in_children, lambda: (learn(), child()))
    points = all_points(Path(report.data["run"]))
    assert {value for name, _, value in points if name == "score"} >= {0, 1}


@pytest.mark.parametrize("spoiled", [True, False])
@pytest.mark.parametrize("sign", ["look-up", "close"])
def test_a_nan_after_the_last_step_outlasts_an_exit_from_c(sign, spoiled):
    leave = LIBC._exit

    def script():
        env, critic, twin = gym.make("CartPole-v1"), mlp(3, 1), mlp(3, 1).requires_grad_(False)
        env.reset(seed=0), env.step(0)
        fit(lambda _: (critic(x := torch.randn(8, 3)) - twin(x)).pow(2).mean(), critic)
        twin[0].weight[0, 0] = float("nan") if spoiled else 0.0
        if sign == "look-up":
            ctypes.CDLL(None)._exit(0)
        env.close()
        leave(0)

    report = report_of(in_children, script)
    assert [(f.code, f.severity) for f in report.findings] == [("value.nan", "error")] * spoiled


def test_a_failure_that_harms_no_training_is_none_of_the_runs():
    def script():
        learn()
        assert in_children(lambda: {}["probe"]) == [1]
        with pytest.raises(KeyError):
            in_pool("raise")

    assert report_of(script).verdict == "pass"
    assert report_of(in_children, learn, lambda: learn("mismatch")).verdict == "fail"


def test_a_child_that_still_trains_prevents_a_pass():
    ready = FORK.Event()

    def endless():
        fit(lambda _: (ready.set(), critic(torch.ones(3)).sum())[1], critic, steps=10**9, lr=1e-6)

    critic, child = mlp(3, 1), FORK.Process(target=endless)
    with workbench.watch() as report:
        learn()
        child.start()
        for _ in range(3):
            ready.wait(), ready.clear()
    child.kill()
    assert "was still training" in report.reason


def test_a_child_that_cannot_be_followed_prevents_a_pass():
    def script():
        learn()
        subprocess.run([sys.executable, "-I", "-c", "import time, torch; time.sleep(1)"])

    report = report_of(script)
    assert (report.verdict, "-I, -E and -S" in report.reason) == ("inconclusive", True)


def test_a_child_whose_watcher_cannot_start_trains_all_the_same(monkeypatch):
    def script():
        learn()
        monkeypatch.setattr("mmap.mmap", None)
        checked("")

    report = report_of(script)
    assert (report.verdict, "could not start" in report.reason) == ("inconclusive", True)


class Leaky(gym.Wrapper):
    def __init__(self, fault):
        super().__init__(gym.make("Pendulum-v1"))
        self.fault, self.steps = fault, 0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        if self.fault == "nan" and self.steps == 4:
            reward = float("inf") * 0  # nan
        if self.fault == "far":
            observation[0] = np.inf  # far
        return observation, reward, *rest


def with_environments(fault, action=0.0):
    makers = [lambda: Leaky(""), lambda: Leaky(fault), lambda: Leaky(fault)]
    envs, critic = gym.vector.AsyncVectorEnv(makers, context="fork"), mlp(3, 1)
    envs.reset(seed=0)

    def loss_of(step):
        observations, rewards, *_ = envs.step(np.full((3, 1), action, np.float32))  # action
        values = critic(torch.as_tensor(observations.clip(-9, 9)))[:, 0]
        return (values - torch.as_tensor(rewards).float()).pow(2).mean()

    try:
        fit(loss_of, critic)
    finally:
        envs.close(terminate=True)


def test_an_environment_in_a_subprocess_gets_its_line():
    (found,) = report_of(with_environments, "nan").findings
    assert (found.severity, "# nan" in blamed(found)) == ("error", True)
    assert [found.evidence[key] for key in ("env_step", "copies")] == [4, [1, 2]]
    assert "the loss" in found.message
    (found,) = report_of(with_environments, "far").findings
    assert (found.severity, "# far" in blamed(found)) == ("warning", True)
    (found,) = report_of(with_environments, "", np.nan).findings
    assert "# action" in blamed(found)
    report = report_of(with_environments, "")
    assert (report.verdict, report.data["env_steps"]) == ("pass", 12)
    assert "processes" not in report.data


def test_an_environment_that_is_sent_by_value_gets_its_line():
    class Local(gym.Wrapper):
        def step(self, action):
            observation, _, *rest = self.env.step(action)
            return observation, float("inf") * 0, *rest  # nan

    def script():
        makers = [lambda: Local(gym.make("CartPole-v1"))]
        with closing(gym.vector.AsyncVectorEnv(makers, context="forkserver")) as envs:
            envs.reset(seed=0), envs.step([0])

    (found,) = report_of(script).findings
    assert "# nan" in blamed(found)


class Baseless:
    def reset(self):
        self.steps = 0
        return np.zeros(3)

    def step(self, action):
        self.steps += 1
        reward = float("inf") * 0 if self.steps == 4 else 1.0  # nan
        return np.zeros(3), reward, False, {}


def test_a_nan_that_an_actor_sends_to_the_learner_gets_its_line():
    def act(queue):
        env = Baseless()
        env.reset()
        for _ in range(12):
            queue.put(env.step(np.zeros(1, np.float32))[1])
        time.sleep(100)

    def script():
        queue, critic = FORK.SimpleQueue(), mlp(3, 1)
        actor = FORK.Process(target=act, args=[queue], daemon=True)
        actor.start()
        try:
            fit(lambda _: (critic(torch.ones(3)) - torch.tensor([queue.get()])).sum() ** 2, critic)
        finally:
            actor.kill()

    (found,) = report_of(script).findings
    assert (found.code, "# nan" in blamed(found)) == ("value.nan", True)


@pytest.mark.parametrize("same_seed", [False, True])
def test_ranks_that_a_script_starts_are_compared(tmp_path, monkeypatch, same_seed):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def train(rank):
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meet", None, 2, rank)
        model = torch.nn.parallel.DistributedDataParallel(mlp(3, 1))
        torch.manual_seed(0 if same_seed else rank)
        fit(lambda _: model(torch.randn(8, 3)).pow(2).mean(), model)

    report = report_of(torch.multiprocessing.start_processes, train, (), 2, True, False, "fork")
    assert [found.code for found in report.findings] == ["rank.duplicate"] * same_seed
    assert (report.reason, len(report.data["ranks"])) == ("", 2)
    assert "rank.diverged" in report.checked


def test_the_block_leaves_no_hook_behind():
    def look():
        return os.kill, os.putenv, sys.exit, subprocess.check_output(["env"]), dict(os.environ)

    before = look()
    with workbench.watch():
        assert dict(os.environ) == before[-1]
    assert look() == before


@given(st.none() | st.text("ab/.:", min_size=1))
def test_a_child_gets_the_path_that_it_was_given(path):
    given = {} if path is None else {"PYTHONPATH": path}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", inheritance.with_hook(given, "ticket"))
        inheritance.hide_hook()
        assert os.environ == given
