"""A watched run passes only on what was seen, and `compare` believes no other."""

import json
import multiprocessing
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_map

import workbench
from tests import forked
from tests.support import wait_until
from tests.watching.parts import blamed, fit, mlp
from workbench.core.findings import Finding, Report
from workbench.runs.comparison import Comparison
from workbench.runs.follower import RunFollower
from workbench.runs.record import Record, open_record, read_run
from workbench.runs.verdict import UNSEEN, Doubt, mark_inconclusive
from workbench.watching.ranks.gathering import _doubt_about


def learn(critic=None, steps=6):
    critic = critic or mlp(3, 1)
    fit(lambda _: critic(torch.randn(8, 3)).pow(2).mean(), critic, steps=steps)


def act():
    env = gym.make("CartPole-v1")
    env.reset(seed=0)
    env.step(0)


def by_hand():
    weight = torch.ones(3, requires_grad=True)
    for _ in range(3):
        weight.pow(2).sum().backward()
        weight.data -= 0.1 * weight.grad


def with_child(method, work):
    learn()
    child = multiprocessing.get_context(method).Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 0


class Opaque(torch.Tensor):
    """Keeps its values where only its own dispatch finds them."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map(lambda x: getattr(x, "inner", x), (args, kwargs or {}))
        return tree_map(lambda x: cls(x) if torch.is_tensor(x) else x, function(*args, **kwargs))


def opaque():
    learn()
    weight = nn.Parameter(Opaque(torch.ones(3)))
    weight.grad = Opaque(torch.full((3,), torch.nan))
    torch.optim.SGD([weight]).step()


UNSEEN_RUNS = {
    "nothing": (lambda: None, "unseen", "No backward pass"),
    "only acting": (act, "unseen", "only 1 environment step."),
    "by hand": (by_hand, "unseen", "after the 3 backward passes"),
    "no gradient": (lambda: torch.optim.SGD(mlp(3, 1).parameters()).step(), "unseen", "None of"),
    "opaque weights": (opaque, "unreadable", "Opaque"),
}


@pytest.mark.parametrize("name", UNSEEN_RUNS)
def test_training_that_was_not_seen_is_inconclusive_and_says_why(watched, name):
    script, code, says = UNSEEN_RUNS[name]
    report = watched(script)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert next(iter(report.not_checked.items())) == (f"watch.{code}", report.reason)
    assert says in report.reason
    assert read_run(Path(report.data["run"])).report.reason == report.reason


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_child_that_only_acts_leaves_the_pass(watched, method):
    report = watched(with_child, method, act)
    assert (report.verdict, "processes" in report.data) == ("pass", False)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_the_steps_of_a_child_that_learns_are_counted(watched, method):
    report = watched(with_child, method, learn)
    assert report.verdict == "pass"
    assert [each["steps"] for each in report.data["processes"]] == [6, 6]


def test_a_python_subprocess_is_heard_and_sees_what_it_would_unwatched(watched, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    look = "import os, sys; print(sys.path, sorted(os.environ.items()))"
    step = "import torch; torch.optim.SGD([torch.ones(1)]).step()"
    seen = []

    def script(source, **options):
        learn()
        done = subprocess.run([sys.executable, "-c", source], capture_output=True, **options)
        seen.append((done.returncode, done.stdout, done.stderr))

    for variables in ({}, {"PYTHONPATH": str(tmp_path)}):
        script(look, env=variables)
        assert watched(lambda: script(look, env=variables)).verdict == "pass"  # noqa: B023
        assert seen[-1] == seen[-2]
    assert watched(script, step).reason.startswith("Process 1 (-c): None of the 1 optimiser steps")


def test_another_framework_is_named(watched, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", type(sys)("jax"))
    assert "JAX" in watched(act).reason


@pytest.mark.parametrize(("script", "verdict"), [(act, "inconclusive"), (learn, "pass")])
def test_ctrl_c_passes_only_after_training(script, verdict):
    with pytest.raises(KeyboardInterrupt), workbench.watch() as report:
        script(), signal.default_int_handler(signal.SIGINT, None)
    assert report.verdict == read_run(Path(report.data["run"])).report.verdict == verdict


def test_a_stop_whose_finding_is_ignored_is_no_pass(watched):
    critic = mlp(3, 1)

    def script():
        fit(lambda step: critic(torch.ones(3)).sum() * torch.tensor(2.0 - step).sqrt(), critic)

    assert watched(script, ignore=["value.nan"]).verdict == "inconclusive"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_learner_that_dies_in_its_thread_fails_the_run(watched):
    def script():
        thread = threading.Thread(target=lambda: (learn(), {}["lr"]))  # blame
        thread.start()
        thread.join()

    (finding,) = watched(script).findings
    assert (finding.code, "# blame" in blamed(finding)) == ("script.error", True)


def test_a_check_that_had_too_little_data_is_not_listed(watched):
    def script():
        env = gym.make("Pendulum-v1")
        env.reset(seed=0)
        env.step(torch.distributions.Normal(torch.zeros(1), 1).sample().numpy())
        learn(steps=1)

    assert watched(script).checked == [
        "shape.broadcast",
        "shape.mismatch",
        "value.inf",
        "value.nan",
    ]


class Tagged(nn.Parameter):
    pass


WEIGHTS = {
    "complex": lambda: nn.Parameter(torch.ones(3, 2, dtype=torch.complex64)),
    "a subclass": lambda: Tagged(torch.ones(3, 2)),
    "sparse gradient": lambda: nn.Parameter(torch.ones(3, 2)),
}


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("broken", [False, True])
def test_unusual_weights_are_read(watched, name, broken):
    weight, sparse = WEIGHTS[name](), name == "sparse gradient"

    def script():
        optimiser = torch.optim.SGD([weight])
        for step in range(3):
            optimiser.zero_grad()
            rows = (
                nn.functional.embedding(torch.arange(2), weight, sparse=True) if sparse else weight
            )
            (rows.abs().sum() * (not broken or step < 2)).sqrt().backward()
            optimiser.step()

    assert watched(script).verdict == ("fail" if broken else "pass")
    assert weight.isfinite().all()


SHARDED = """
import json, torch, torch.distributed as dist, workbench
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch import nn

def train(shard):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    spare = torch.nn.Linear(2, 2)
    for part in (model[0], model, spare):
        shard(part)
    optimiser = torch.optim.SGD([*model[2].parameters(), model[0].weight, *spare.parameters()])
    try:
        with workbench.watch() as report:
            for step in range(9):
                values = model(torch.randn(16, 4))
                optimiser.zero_grad()
                (values.pow(2).mean() * (step < 8)).sqrt().backward()
                optimiser.step()
    except workbench.TrainingStoppedError:
        pass
    local = lambda x: x.to_local() if hasattr(x, "to_local") else x
    assert all(local(weight).isfinite().all() for weight in model.parameters())
    model.load_state_dict(torch.load(report.data["recorder"]["weights"])["model"])
    steps = json.load(open(report.data["recorder"]["statistics"]))["steps"]
    found = [(f.code, f.severity, f.where.line, f.evidence.get("op")) for f in report.findings]
    print(json.dumps([found, [step["grad_norm"] for step in steps[:8]]]))

train(lambda part: None)
dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
train(fully_shard)
"""


def test_sharded_weights_give_the_findings_and_norms_of_plain_ones(tmp_path):
    (tmp_path / "train.py").write_text(SHARDED)
    done = forked.run("-c", "import runpy; runpy.run_path('train.py')", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    plain, sharded = map(json.loads, done.stdout.splitlines())
    assert [found[0] for found in plain[0]] == ["value.nan", "grad.missing"]
    assert sharded[0] == plain[0]
    assert sharded[1] == pytest.approx(plain[1], rel=1e-5)


def test_a_killed_run_is_inconclusive_wherever_it_is_read(tmp_path, runs):
    (tmp_path / "train.py").write_text("import time; open('ready', 'w'); time.sleep(100)")
    command = forked.Command("watch", "train.py", cwd=tmp_path)
    wait_until((tmp_path / "ready").exists)
    (folder,) = runs.iterdir()
    assert "had not ended" in read_run(folder).report.reason
    command.send_signal(signal.SIGKILL)
    command.wait()
    wait_until(lambda: "was killed before" in read_run(folder).report.reason)

    # As an earlier version left it.
    stale = Report("watch", "train.py", "cpu", data={"state": "running", "steps": 9}).to_dict()
    for path in (folder / "report.json", tmp_path / "saved.json"):
        path.write_text(json.dumps(stale))
        assert open_record(path, runs).report.verdict == "inconclusive"
    assert RunFollower(folder).document("report.json")["verdict"] == "inconclusive"


def ranks(*steps_and_env_steps):
    reports = {}
    for rank, (steps, env_steps) in enumerate(steps_and_env_steps):
        reports[rank] = Report("watch", "", "", data={"steps": steps, "env_steps": env_steps})
        if not steps:
            mark_inconclusive(reports[rank], Doubt(UNSEEN.code, "Nothing."))
    return reports


def test_every_rank_must_learn_or_act_for_one_that_does():
    assert _doubt_about(ranks((5, 0), (0, 9)), []) is None
    assert _doubt_about(ranks((5, 0), (0, 0)), []).reason == "Rank 1: Nothing."
    assert _doubt_about(ranks((0, 9), (0, 9)), []).reason == "Nothing."
    assert "Rank 1 did not join" in _doubt_about(ranks((5, 0)), [1]).reason


@given(
    st.sampled_from(["finished", "running", "interrupted", "failed", "stopped"]),
    st.sampled_from(["", "Too little."]),
    st.sampled_from([["value.nan"], ["grad.missing"]]),
    st.sampled_from([3, 50]),
)
def test_a_finding_goes_only_from_a_run_that_could_have_shown_it(state, reason, checked, steps):
    found = Finding("value.nan", "error", "", evidence={"optimizer_step": 20})
    before = Report("watch", "", "", [found], ["value.nan"])
    after = Report("watch", "", "", [], checked, {}, {"state": state, "steps": steps}, reason)
    comparison = Comparison([Record("a", before)], [Record("b", after)])
    could = (state, reason, checked, steps) == ("finished", "", ["value.nan"], 50)
    assert (len(comparison.went), len(comparison.unchecked)) == (could, not could)
    assert comparison.report().conclusive == (not reason)
