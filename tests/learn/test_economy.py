import math
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench
from tests.learn.support import codes, curves, finish, job_for, resume, train, weights
from workbench.learn.presets import settings_from

ITERATION = 4 * 10
SHORT = {
    "preset": "rbc-curriculum",
    "num_envs": 4,
    "total_steps": 12 * ITERATION,
    "curriculum_span": 4,
    "decay_length": 3,
    "networks_every": 5,
    "log_every": 4,
    "eval_episodes": 8,
    "debt_multiplier": 0.25,
    "debt_rate": 0.1,
    "debt_tolerance": 1,
}


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs"), **SHORT)


def test_consumers_learn_in_the_small_economy(tmp_path):
    report = train(tmp_path, preset="rbc-small", total_steps=100 * 160)
    assert report.findings == []
    assert report.data["initial_return"] == pytest.approx(48, abs=3)
    assert report.data["final_return"] >= 110
    last = curves(report.data["run"])[-1]
    assert (last["price"], last["wage"], last["income_tax"]) == (1000, 22, 0)
    assert "firm/entropy" not in last


def test_the_curriculum_follows_its_formulas():
    settings = settings_from({"preset": "rbc"})

    def allowed(role, iteration):
        return np.flatnonzero(settings.allowed(iteration)[role]).tolist()

    assert (allowed("firm", 0), allowed("government", 30_000)) == ([12], [0])
    assert allowed("firm", 15_000) == [6, 7, 8, 11, 12, 13, 16, 17, 18]
    assert allowed("government", 36_000) == [0, 1, 6, 7]
    assert (len(allowed("firm", 30_000)), len(allowed("government", 60_000))) == (30, 36)
    assert settings.aversion(10_000) == pytest.approx(1 - 1 / math.e)
    entropy = [settings.entropy_weight("firm", k) for k in (30_000, 40_000, 90_000)]
    assert entropy == pytest.approx([0.5, 0.5 / math.e, 0.05])
    assert settings.role_config("government").learning_rate == pytest.approx(5e-5)


@pytest.mark.parametrize(
    ("turns", "wanted"),
    [("", [4, 5, 6, 7]), ("Every 3", [0, 3, 6]), ("1-3, 6-", [1, 2, 6, 7])],
)
def test_a_role_learns_in_its_turns(turns, wanted):
    settings = settings_from(SHORT | {"firm_turns": turns})
    assert [k for k in range(8) if settings.learns("firm", k)] == wanted


def test_each_role_starts_in_its_turn_and_no_masked_action_is_drawn(short):
    assert short.findings == []
    records = curves(short.data["run"])
    for role, first in (("consumer", 0), ("firm", 4), ("government", 8)):
        assert [f"{role}/entropy" in record for record in records].index(True) == first
    assert (records[0]["price"], records[0]["work_aversion"]) == (1000, 0)
    assert [record["income_tax"] > 0 for record in records].index(True) == 5
    # With no debt, the multiplier falls to 0, from the role's first update on.
    found = [record["firm/multiplier"] for record in records[3:9]]
    assert found == pytest.approx([0.25, 0.25, 0.15, 0.05, 0, 0])


def test_the_multiplier_rises_with_debt(tmp_path):
    values = {
        "firm_action": 4,
        "firm_turns": "",
        "curriculum_span": 0,
        "total_steps": 3 * ITERATION,
    }
    pinned = curves(train(tmp_path, **SHORT | values).data["run"])
    free = curves(
        train(tmp_path, **SHORT | values | {"firm_action": None, "start_wage": 900}).data["run"]
    )
    assert (pinned[-1]["price"], pinned[-1]["firm/multiplier"]) == (100, 0.25)
    assert free[1]["firm/multiplier"] == pytest.approx(0.25 + 0.1 * (free[0]["firm/debt"] - 1))
    assert free[0]["firm/debt"] > 100


def test_dense_logs_and_numbered_networks(short):
    run = Path(short.data["run"])
    assert sorted(file.stem[-2:] for file in run.glob("networks-*.pt")) == ["05", "10", "12"]
    assert len(list(run.glob("dense-*.npz"))) == 3
    log = np.load(run / "dense-0000012.npz")
    assert log["consumer_states"].shape == (4, 10, 10, 13)
    assert (log["firm_states"].shape, log["exports"].shape) == ((4, 10, 2, 16), (4, 10, 2))
    states = log["government_states"][:, :, 0]
    assert states[0, :, -1].tolist() == list(range(10))
    chosen = log["firm_action_table"][log["firm_actions"][..., 0]]
    assert np.array_equal(states[:, 1:, :2], chosen[:, :-1, :, 0])  # from the next step on
    assert (log["consumption"] <= log["consumer_actions"][..., :2]).all()
    last = curves(run)[-1]
    assert log["consumption"].sum(-1).mean() == pytest.approx(last["consumption"])
    policy = workbench.load_policy(run / "networks-0000005.pt", role="firm")
    assert policy(torch.zeros(31)).shape == (30,)


def test_a_resumed_run_continues_bit_for_bit(short, tmp_path):
    resumed = resume(finish(job_for(tmp_path, **SHORT), updates=6))
    assert curves(resumed.data["run"]) == curves(short.data["run"])
    assert torch.equal(weights(resumed.data["run"]), weights(short.data["run"]))


def test_a_best_response_trains_one_role_and_leaves_the_earlier_run_alone(short, cli):
    before, run = weights(short.data["run"]), short.data["run"]
    done = cli("train", "--from", run, "--set", "best_response=firm", "--set", "total_steps=4000")
    assert done.returncode == 0, done.stderr
    response = done.stdout.split("Run: ")[1].splitlines()[0]
    gain, error = (float(x.replace(",", "")) for x in done.stdout.split("role: ")[1].split()[:3:2])
    assert gain > 3 * error > 0
    first = curves(response)[0]
    assert (first["work_aversion"], first["firm/clip_fraction"]) == (1, 0)
    for role in ("consumer", "firm", "government"):
        old, new = (workbench.load_policy(each, role)[0].weight for each in (run, response))
        assert torch.equal(old, new) == (role != "firm")
    assert torch.equal(weights(run), before)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"consumers": 11}, "saved with consumers = 10, not 11"),
        ({"hidden": 32}, "saved with consumer hidden = 64, not 32"),
        ({"start_from": ""}, "needs a run to respond to"),
        ({"first_price": 750, "best_response": "none"}, "mask would forbid every action"),
        ({"firm_turns": "sometimes", "best_response": "none"}, "not understood"),
        ({"exponents": "0,6 0,8"}, "numbers above 0"),
        ({"rollout_steps": 5}, "must equal episode_steps"),
        ({"consumer": 5}, "Did you mean 'consumers'"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(short, tmp_path, values, message):
    responding = {"best_response": "firm", "start_from": short.data["run"]}
    with pytest.raises(workbench.WorkbenchError, match=message):
        job_for(tmp_path, **SHORT | responding | values)


def test_an_overflow_stops_the_run_with_environment_agent_and_field(tmp_path):
    report = train(tmp_path, **SHORT | {"interest": 1e20})
    assert codes(report) == ["value.nan"]
    assert (
        "consumer 0 in environment 0 is nan in the field 'budget (digit 1)'"
        in report.findings[0].message
    )
