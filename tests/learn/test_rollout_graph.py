"""A rollout's graph changes no result. Here a double replays it; tests/gpu has a real one do so."""

import gc
import itertools
import json
from pathlib import Path

import pytest
import torch

import workbench
from tests.envs.own import doors
from tests.learn import card_double
from tests.learn.support import curves, finish, job_for, resume, train, weights
from workbench.learn.learner import InvalidRunError, learner_type
from workbench.learn.ppo import graph, rollout
from workbench.learn.presets import settings_from

SMALL = {"num_envs": 6, "rollout_steps": 10, "eval_episodes": 2, "eval_steps": 10}
ROLLOUT = 6 * 10


@pytest.fixture
def device(monkeypatch):
    card_double.install(monkeypatch)
    return "cpu"


def learner(device, **values):
    settings = settings_from(SMALL | {"device": device} | values)
    return learner_type(type(settings))(settings)


def assert_alike(one, other, iterations):
    """They must learn the same, and be left in the same state."""
    for _ in range(iterations):
        assert one.iterate() == other.iterate()
    ours, theirs = (torch.utils._pytree.tree_leaves(each.state_dict()) for each in (one, other))
    for a, b in zip(ours, theirs, strict=True):
        assert torch.equal(a, b) if torch.is_tensor(a) else a == b


@pytest.mark.parametrize(
    "values",
    [
        {"preset": "cartpole", "normalise": True},
        {"preset": "tag-grid", "runner": "learns"},
        {"preset": "tag-continuous"},
        {"preset": "rbc-small"},
        {"env": "wall"},
        {"env": "catch"},
    ],
    ids=lambda values: values.get("preset") or values["env"],
)
def test_replays_learn_what_plain_rollouts_do(device, values):
    replayed, plain = (learner(device, cuda_graph=on, **values) for on in (True, False))
    assert_alike(replayed, plain, 5)
    assert (replayed.graph.replays, replayed.graph.why_not) == (4, "")
    assert (plain.graph.replays, plain.graph.why_not) == (0, "cuda_graph is off")


def test_a_users_kernel_with_masks_is_captured_unless_python_steps_it(
    device, monkeypatch, tmp_path
):
    kind = doors(tmp_path)

    class Counted(kind):
        calls = 0

        def step(self, actions):
            self.calls += 1
            return super().step(actions)

    monkeypatch.setattr(rollout, "named_factory", {"bare": kind, "counted": Counted}.get)
    bare, counted = (learner(device, env=name) for name in ("bare", "counted"))
    assert_alike(bare, counted, 4)
    assert (bare.graph.replays, counted.runner.adapter.env.calls) == (3, 40)
    assert "a step() of its own" in counted.graph.why_not


def test_a_curriculums_masks_dials_and_logs_follow_each_iteration(device):
    values = {"preset": "rbc-curriculum", "curriculum_span": 3, "decay_length": 2, "log_every": 1}
    values |= {"debt_rate": 0.1}
    replayed, plain = (learner(device, cuda_graph=on, **values) for on in (True, False))
    for _ in range(9):
        assert_alike(replayed, plain, 1)
        for (_, ours), (_, theirs) in zip(replayed._last_episode, plain._last_episode, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert replayed.graph.replays == 6  # Each of three sets of masks begins with a plain rollout.


def test_a_run_that_pauses_and_resumes_ends_as_a_plain_one(device, tmp_path):
    values = SMALL | {"device": device, "total_steps": 10 * ROLLOUT, "checkpoint_seconds": 0}
    plain = train(tmp_path / "plain", cuda_graph=False, **values).data
    job = job_for(tmp_path / "replayed", **values)
    for _ in range(3):
        job.advance()
        job.pause()
    replayed = resume(finish(job, updates=2)).data
    assert curves(replayed["run"]) == curves(plain["run"])
    assert torch.equal(weights(replayed["run"]), weights(plain["run"]))
    assert (replayed["graph_replays"], replayed["audited_draws"]) == (4, 10 * ROLLOUT)
    status = json.loads((Path(plain["run"]) / "status.json").read_text())
    assert status["why_no_graph"] == "cuda_graph is off"


def test_a_state_that_is_loaded_after_the_capture_is_replayed_from(device):
    replayed, plain = learner(device, seed=1), learner(device, seed=1, cuda_graph=False)
    for _ in range(4):
        replayed.iterate()
    replayed.load_state_dict(plain.state_dict())
    assert_alike(replayed, plain, 2)


def spoil_capture(trainer, at_step, spoil):
    model, calls = trainer.roles[""], itertools.count()

    def outputs(obs, original=model.outputs):
        if torch.cuda.is_current_stream_capturing() and next(calls) == at_step:
            spoil(obs)
        return original(obs)

    model.outputs = outputs


@pytest.mark.parametrize("at_step", [0, 4, 9])
def test_a_capture_that_fails_says_why_and_loses_nothing(device, at_step):
    def run_out(obs):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.\nMuch advice follows.")

    failing, plain = learner(device), learner(device, cuda_graph=False)
    spoil_capture(failing, at_step, run_out)
    assert_alike(failing, plain, 4)
    assert failing.results()["why_no_graph"] == "its capture failed (CUDA out of memory)"
    assert (failing.graph.replays, gc.isenabled()) == (0, True)


def test_a_nan_in_a_replay_is_found_at_its_step_and_environment(device):
    places = []
    for on in (True, False):
        trainer = learner(device, cuda_graph=on)
        for _ in range(3):
            trainer.iterate()
        trainer.runner.adapter.env.state[4, 1] = torch.nan
        with pytest.raises(InvalidRunError) as stopped:
            trainer.iterate()
        places.append((stopped.value.finding.code, stopped.value.finding.where))
    assert places[0] == places[1]
    assert (places[0][0], places[0][1].step, places[0][1].index[0]) == ("value.nan", 31, 4)


@pytest.mark.parametrize(
    ("values", "why"),
    [
        ({"sampler": "plain"}, "the host checks each draw"),
        ({"env": "CartPole-v1"}, "through the host"),
        ({"rollout_steps": 21}, "more than 20 steps"),
    ],
)
def test_what_waits_or_is_too_long_is_played_step_by_step(device, monkeypatch, values, why):
    monkeypatch.setattr(graph, "MOST_STEPS", 20)
    trainer = learner(device, **values)
    for _ in range(2):
        trainer.iterate()
    assert (trainer.graph.replays, why in trainer.graph.why_not) == (0, True)


def test_a_watched_trainer_hides_nothing_in_a_graph(device):
    trainer = learner(device)
    with workbench.watch() as report:
        for _ in range(3):
            trainer.iterate()
    assert (trainer.graph.replays, "watch.cuda-graph" in report.not_checked) == (0, False)
