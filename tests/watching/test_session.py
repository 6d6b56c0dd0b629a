"""`with workbench.watch()`: stopping, the flight recorder, curves, the schedule and its limits."""

import gc
import json
import math
import threading
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.tensorboard import SummaryWriter

import workbench
from tests.watching.parts import blamed, fit, mlp
from workbench.runs.follower import RunFollower
from workbench.watching import session
from workbench.watching.backends.torch import schedule, tape, tensors, tracer
from workbench.watching.rules.broadcast import Broadcast


@pytest.fixture
def short_opening(monkeypatch):
    monkeypatch.setattr(schedule, "OPENING_OPS", 300)
    monkeypatch.setattr(schedule, "ROLLOUT_OPS", 200)
    monkeypatch.setattr(schedule, "GAP_UPDATES", 40)
    monkeypatch.setattr(tracer, "BATCH", 100)


def spoiling(critic, at, steps=None):
    def loss(step):
        obs = torch.full((8, 3), float(step))
        scale = torch.tensor(-1.0 if step == at else 2.0).log()  # blame
        return scale * critic(obs).pow(2).mean()

    optimiser = torch.optim.Adam(critic.parameters())
    for step in range(steps or at + 3):
        batch = {"obs": torch.full((8, 3), float(step))}
        optimiser.zero_grad()
        loss(step).backward()
        try:
            optimiser.step()
        except Exception:
            assert batch is None, "a loop's own handler must not swallow the stop"


def finite(module):
    return all(weight.isfinite().all() for weight in module.parameters())


@pytest.mark.parametrize("keep_going", [False, True])
def test_the_recorder_holds_the_batch_and_the_last_finite_weights(keep_going):
    critic, twin = mlp(3, 1), mlp(3, 1)
    twin.load_state_dict(critic.state_dict())
    spoiling(twin, at=5, steps=5)
    stopped = None
    try:
        with workbench.watch(keep_going=keep_going) as report:
            spoiling(critic, at=5)
    except workbench.TrainingStoppedError as error:
        stopped = error
    assert finite(critic) == (stopped is not None) == (not keep_going)
    (finding,) = report.findings
    assert (finding.where.step, finding.evidence["inputs"][0]["value"]) == (5, -1)
    saved = report.data["recorder"]
    weights = torch.load(saved["weights"], weights_only=True)["critic"]
    assert all(torch.equal(weights[name], value) for name, value in twin.state_dict().items())
    assert (torch.load(saved["batch"], weights_only=True)["variables"]["batch.obs"] == 5).all()
    steps = json.loads(Path(saved["statistics"]).read_text())["steps"]
    assert [(step["step"], step["loss"] == "nan") for step in steps[-2:]] == [(4, False), (5, True)]


def test_a_step_that_spoils_the_weights_by_itself_is_taken_back(watched):
    critic = mlp(3, 1)
    before = torch.nn.utils.parameters_to_vector(critic.parameters())
    report = watched(lambda: fit(lambda _: critic(torch.ones(3)).sum(), critic, lr=math.inf))
    assert report.findings[0].evidence["stage"] == "optimizer"
    assert torch.equal(torch.nn.utils.parameters_to_vector(critic.parameters()), before)


def test_a_late_fault_names_the_option_that_finds_its_line(watched, short_opening):
    (late,) = watched(lambda: spoiling(mlp(3, 1), at=35)).findings
    assert (late.evidence["located"], late.where.step) == (False, 35)
    assert "trace_from=15" in late.fix
    (found,) = watched(lambda: spoiling(mlp(3, 1), at=35), trace_from=15).findings
    assert "# blame" in blamed(found)


@pytest.mark.parametrize("with_env", [False, True])
def test_the_first_update_after_a_long_rollout_is_traced(watched, short_opening, with_env):
    def train():
        critic, env = mlp(4, 1), gym.make("MountainCar-v0")
        env.reset(seed=0)

        def loss(_):
            for _ in range(150):
                with torch.no_grad():
                    critic(torch.ones(4))
                with_env and env.step(0)
            return (critic(torch.randn(8, 4)) - torch.randn(8)).pow(2).mean()

        fit(loss, critic, steps=1)

    report = watched(train)
    assert [finding.code for finding in report.findings] == ["shape.broadcast"]
    assert report.data["traced_operations"] < 600


def test_a_fault_that_starts_late_is_met_by_a_later_stretch(watched, short_opening):
    critic = mlp(3, 1)

    def loss(step):
        returns = torch.randn((8,) if step > 30 else (8, 1))
        return (critic(torch.randn(8, 3)) - returns).pow(2).mean()

    report = watched(lambda: fit(loss, critic, steps=100))
    assert [finding.code for finding in report.findings] == ["shape.broadcast"]
    assert report.data["traced_backward_passes"] < 50
    assert "watch.untraced" in report.not_checked


def test_tracing_does_not_wait_for_the_device_at_each_operation(watched, monkeypatch):
    waits, fetch = [], tensors.fetch
    monkeypatch.setattr(tensors, "fetch", lambda norms: waits.append(1) or fetch(norms))
    critic = mlp(3, 1)

    def loss(_):
        logits = critic(torch.randn(8, 3)).expand(8, 4)
        for _ in range(100):
            logits = logits.masked_fill(torch.arange(4) == 0, -math.inf).log_softmax(-1)
        return logits[:, 1].mean() + critic(torch.ones(3)).sum()

    report = watched(lambda: fit(loss, critic, steps=10))
    assert report.data["traced_operations"] > 4000
    assert len(waits) <= 12 * 10


def test_memory_stays_bounded_when_everything_is_traced(monkeypatch):
    monkeypatch.setattr(tape, "KEPT_OPS", 200)
    monkeypatch.setattr(tracer, "_KEPT_NODES", 200)
    critic, counts = mlp(3, 1), []

    def loss(step):
        if step in (250, 749):
            gc.collect()
            counts.append(len(gc.get_objects()))
        return (critic(torch.randn(8, 3)) * (torch.zeros(1).log() < 0)).pow(2).mean()

    with workbench.watch(trace=True):
        fit(loss, critic, steps=750)
    assert counts[1] - counts[0] < 3000  # six for each step would be a leak


def test_shapes_are_still_judged_when_tensors_are_too_large_to_keep(watched, monkeypatch):
    monkeypatch.setattr(tape, "KEPT_BYTES", 100_000)
    critic = mlp(3, 1)

    def loss(_):
        return (critic(torch.randn(300, 3)) - torch.randn(300)).pow(2).mean()  # blame

    (finding,) = watched(lambda: fit(loss, critic, steps=1)).findings
    assert (finding.evidence["result"], "# blame" in blamed(finding)) == ([300, 300], True)


def test_an_ignored_code_becomes_a_note(watched):
    critic = mlp(3, 1)

    def train():
        fit(lambda _: (critic(torch.randn(8, 3)) - torch.randn(8)).pow(2).mean(), critic)

    report = watched(train, ignore=["shape.broadcast"])
    assert ([finding.severity for finding in report.findings], report.verdict) == (["note"], "pass")
    with pytest.raises(workbench.WorkbenchError, match=r"Did you mean 'ppo\.ratio'"):
        workbench.watch(ignore=["ppo.ratios"]).__enter__()


@pytest.mark.parametrize(("clip", "severity"), [(9.0, "warning"), (math.inf, "error")])
def test_an_infinite_observation_is_only_a_warning_if_it_is_clipped(watched, clip, severity):
    critic = mlp(2, 1)
    env = gym.make("MountainCar-v0")
    env = gym.wrappers.TransformObservation(env, lambda obs: obs + np.array([0, np.inf]), None)
    env.reset(seed=0)

    def loss(_):
        return critic(torch.tensor(env.step(0)[0].clip(-clip, clip)).float()).sum()

    (finding,) = watched(lambda: fit(loss, critic)).findings
    assert (finding.evidence["stage"], finding.severity) == ("env", severity)


def test_a_fault_in_the_watcher_is_a_warning_and_training_goes_on(watched, monkeypatch):
    monkeypatch.delenv("WORKBENCH_WATCH_RAISE")
    monkeypatch.setattr(Broadcast, "_see_crossings", lambda *_: 1 / 0)
    report = watched(lambda: spoiling(mlp(3, 1), at=6))
    assert [finding.code for finding in report.findings] == ["value.nan", "watch.fault"]


def test_curves_reach_the_run_folder_while_the_script_runs(tmp_path):
    env, critic = gym.make("CartPole-v1"), mlp(3, 1)
    with workbench.watch() as report, SummaryWriter(tmp_path) as board:
        env.reset(seed=0)
        length = next(step for step in range(1, 99) if env.step(0)[2])
        fit(lambda _: critic(torch.ones(3)).sum(), critic, steps=3)
        board.add_scalar("charts/lr", 0.5, 40)
        board.add_scalar("charts/new", 0.25, 2, new_style=True)
        workbench.log({"reward": torch.tensor(1.5), "eval": {"best": math.nan}}, step=10)
        with pytest.warns(UserWarning, match="skipped 'name'"):
            workbench.log({"name": "cartpole", "reward": 2, "step": 4})
        run = RunFollower(Path(report.data["run"]))
        run.poll()
    last = {name.partition("@")[0]: series.last for name, series in run.series.items()}
    assert last["episode_return"] == (length, length)
    assert (last["charts/lr"], last["charts/new"], last["reward"]) == ((40, 0.5), (2, 0.25), (4, 2))
    assert last["loss"][0] == last["grad_norm"][0] == 2
    assert report.data["series"]["eval/best"]["nonfinite"] == 1
    assert report.findings == []


def test_nothing_is_left_behind_and_a_nested_watch_joins(runs):
    def state():
        functions = torch.autograd._engine_run_backward, gym.Wrapper.step, warnings._showwarnmsg
        return functions, torch._C._len_torch_dispatch_stack(), session.current

    before = state()
    with workbench.watch() as outer, workbench.watch() as inner:
        assert inner is outer
        assert state() != before
    assert state() == before
    workbench.log({"reward": 1})
    assert len(list(runs.iterdir())) == 1


def test_the_scripts_own_modes_threads_and_compiled_code_keep_working(watched, short_opening):
    critic, graphs = mlp(3, 1), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def train():
        compiled = torch.compile(critic, backend=backend, fullgraph=True)
        with FlopCounterMode(display=False) as counter:
            fit(lambda _: critic(torch.randn(8, 3)).pow(2).mean(), critic, steps=20)
        assert counter.get_total_flops() > 0
        fit(lambda _: compiled(torch.randn(8, 3)).pow(2).mean(), critic, steps=60)
        worker = threading.Thread(target=spoiling, args=(mlp(3, 1), 2))
        worker.start()
        worker.join()

    report = watched(train, keep_going=True)
    assert len(graphs) == 1
    assert "watch.compiled" not in report.not_checked
    assert [finding.code for finding in report.findings] == ["value.nan"]


STEPS = {
    "add": lambda x: x + 1,
    "in place": lambda x: x.mul_(0.5),
    "view": lambda x: x.view(2, 3).t().reshape(6),
    "clamp": lambda x: x.clamp(-5, 5),
    "buffer": lambda x: torch.zeros(40_000).index_copy_(0, torch.arange(6), x)[:6],
    "write": lambda x: torch.ones(6).copy_(x),
    "decoy": lambda x: x + torch.zeros(1).log().exp(),
    "cat": lambda x: torch.cat([x[3:], x[:3]]),
}
CHAINS = st.lists(st.sampled_from(sorted(STEPS)), max_size=5)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(CHAINS, CHAINS)
def test_the_birth_is_found_wherever_it_lies_in_a_chain(before, after):
    with workbench.watch() as report:
        x = torch.rand(6)
        for name in before:
            x = STEPS[name](x)
        x = (x - 100).sqrt()  # blame
        for name in after:
            x = STEPS[name](x)
        (x * torch.ones(6, requires_grad=True)).sum().backward()
    (finding,) = report.findings
    assert (finding.evidence["op"], "# blame" in blamed(finding)) == ("sqrt", True)


def test_the_trace_may_end_inside_an_inference_mode_block(short_opening):
    """Leaving such a block restores the dispatch keys that it met, the tracer's among them."""
    weight = torch.nn.Parameter(torch.ones(3))
    optimiser = torch.optim.SGD([weight], 0.001)
    with workbench.watch() as report:
        for _ in range(100):
            with torch.inference_mode(False):
                optimiser.zero_grad()
                weight.square().sum().backward()
                optimiser.step()
            torch.zeros(1)
    assert (report.findings, report.data["steps"]) == ([], 100)
    assert report.data["traced_backward_passes"] < 100


def test_the_advice_for_a_masked_entropy_mends_it(watched):
    def train(entropy):
        policy = mlp(3, 4)

        def loss(_):
            logits = policy(torch.randn(8, 3)).masked_fill(torch.arange(4) == 0, -math.inf)
            return -entropy(torch.distributions.Categorical(logits=logits)).mean()

        fit(loss, policy, steps=2)

    report = watched(train, lambda choice: -(choice.probs * choice.probs.log()).sum(-1))
    assert "Categorical.entropy()" in report.findings[0].fix
    assert not watched(train, lambda choice: choice.entropy()).findings
