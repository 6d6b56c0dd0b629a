import copy
import json

import numpy as np
import pytest
import torch

import workbench
from tests.learn.offline.logs import catch_logs, codes, walk
from workbench.learn.job import TrainingJob, resumed_settings
from workbench.learn.offline.checks import findings_about
from workbench.learn.offline.data import RowSampler
from workbench.learn.offline.dqn import DQN
from workbench.learn.presets import settings_from

LEGAL = np.random.default_rng(1).random((2, 124, 3)) < 0.6
LEGAL[0, np.arange(124), walk()["actions"]] = LEGAL[1, :, 0] = True
RICH = walk() | {
    "action_masks": LEGAL[0],
    "next_action_masks": LEGAL[1],
    "time_diffs": np.arange(124) % 4,
    "metrics/cost": np.arange(124) / 50,
}


@pytest.fixture
def settings(tmp_path):
    def make(arrays=RICH, **changes):
        np.savez(tmp_path / "own.npz", **arrays)
        small = {"dataset": str(tmp_path / "own.npz"), "batch_size": 8, "hidden": 8, "holdout": 0}
        return settings_from({"preset": "offline-dqn", "device": "cpu", **small, **changes})

    return make


def finish(settings, resume=None, slices=10**9):
    job = TrainingJob(settings, resume)
    while not job.finished and (slices := slices - 1) >= 0:
        job.advance()
    job.close()
    return job.snapshot()


def reference_losses(agent, rows):
    """Row by row, from the arrays as they were saved."""
    s, data, errors = agent.settings, RICH, []
    ended = data["terminals"] | data["timeouts"]

    def ask(network, name, row):
        return network(torch.tensor(data[name][[row]]))[0].detach().numpy().astype(float)

    def legal(row):
        return np.arange(3) == data["actions"][row + 1] if s.backup == "sarsa" else LEGAL[1, row]

    def discount(row):
        return (
            s.gamma ** (data["time_diffs"][row] if s.discount_by_time else 1)
            * ~data["terminals"][row]
        )

    for row in rows:
        goal, weight, action = 0, 1, data["actions"][row]
        for last in range(row, row + s.multi_steps):
            reward = np.clip(data["rewards"][last], -(s.reward_clip or 99), s.reward_clip or 99)
            goal += weight * (reward + (s.boosts or [0] * 3)[data["actions"][last]])
            weight *= discount(last)
            if ended[last]:
                break
        online, target = (ask(n, "next_observations", last) for n in (agent.q, agent.q_target))
        best = np.where(legal(last), target if s.backup == "max" else online, -np.inf).argmax()
        td = goal + weight * target[best] - ask(agent.q, "observations", row)[action]

        chances = legal(row) * np.exp(ask(agent.q, "next_observations", row) / s.temperature)
        logged, critics = np.array([data["rewards"][row], data["metrics/cost"][row]]), agent.critics
        ahead = (
            ask(critics.target, "next_observations", row).reshape(2, 3) @ chances / chances.sum()
        )
        reward, value = (
            ask(n, "observations", row)[[action, 3 + action]]
            for n in (critics.reward, critics.value)
        )
        errors.append([td, *(logged - reward), *(logged + discount(row) * ahead - value)])
    errors = np.abs(errors)
    lost = errors**2 if s.loss == "mse" else np.where(errors < 1, errors**2 / 2, errors - 0.5)
    return [lost[:, 0].mean(), (errors[:, 1:3] ** 2).mean(), lost[:, 3:].mean()]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"backup": "max", "loss": "huber", "reward_clip": 0.5, "reward_boosts": "0, 2, -1"},
        {"backup": "sarsa", "discount_by_time": True},
        {"multi_steps": 3},
        {"multi_steps": 4, "backup": "sarsa"},
    ],
)
def test_the_losses_follow_their_definitions(settings, changes):
    agent = DQN(settings(normalise=False, temperature=0.5, learning_rate=0.05, **changes))
    for _ in range(5):  # So that the targets differ from their networks.
        agent.update()
    rows = agent.picker.pick(300)
    rows = rows[rows < 117]
    td, _, reward, value = (loss.item() for loss in agent.losses(rows))
    assert [td, reward, value] == pytest.approx(reference_losses(agent, rows.tolist()), rel=1e-4)
    unused = [f.evidence["count"] for f in agent.findings() if f.code == "dataset.unused"]
    assert bool(unused) == (agent.settings.backup == "sarsa")


def test_targets_are_copied_or_blended_and_gradients_accumulate(settings):
    agent, copies = DQN(settings(target_period=3)), []
    for _ in range(7):
        agent.update()
        copies.append(torch.equal(agent.q.last.weight, agent.q_target.last.weight))
    assert copies == [True, False, False, True, False, False, True]

    whole, halves = DQN(settings(tau=0.25)), DQN(settings(tau=0.25, batch_size=4, accumulate=2))
    before = copy.deepcopy(whole.critics.target.last.weight)
    whole.update(), halves.update()
    blended = 0.25 * whole.critics.value.last.weight + 0.75 * before
    assert torch.allclose(whole.critics.target.last.weight, blended)
    for one, other in zip(whole.weights, halves.weights, strict=True):
        assert torch.allclose(one.grad, other.grad, atol=1e-6)


def test_the_notebooks_network_and_order():
    agent = DQN(settings_from({"preset": "catch-unplugged", "episodes": 4, "device": "cpu"}))
    first, second, last = (layer.weight for layer in (agent.q.first, agent.q.second, agent.q.last))
    boards = torch.tensor(agent.data.dataset.observations)
    assert torch.allclose(
        agent.q(boards), (boards.flatten(1) @ first.T).relu() @ second.T @ last.T, atol=1e-6
    )
    assert (first.shape, first.abs().max() <= 2 / 50**0.5) == ((56, 50), True)
    assert first.std().item() == pytest.approx(0.88 / 50**0.5, rel=0.05)
    picker = RowSampler(np.arange(10_000), 0, (2, 20))
    rows = torch.cat([picker.pick(2) for _ in range(500)])
    assert len(set(rows.tolist())) == 1000
    assert 0 < (rows - torch.arange(1000)).max() <= 22


def test_catch_is_learned_from_random_play():
    run = finish(
        settings_from({"preset": "catch-offline", "device": "cpu", "evaluate_every": 10**6})
    )
    data = run.report.data
    assert (data["final_return"], codes(run.report)) == (1, [])
    assert data["true"]["episode"]["value"] == pytest.approx(0.99**8, abs=0.01)
    for name in ("episode_dm", "sequential_dr", "weighted_dr", "magic"):
        assert data["estimates"][name]["value"] == pytest.approx(0.99**8, abs=0.03)
    each = data["estimates"]["weighted_dr"]
    assert each["low"] < data["true"]["episode"]["value"] < each["high"]
    assert len(workbench.load_dataset(run.run / "dataset.npz")) == 18_000
    played = workbench.record_dataset("catch", run.run, episodes=50)
    assert played.returns.mean() > 0.9


@pytest.mark.parametrize(
    ("q", "warned"),
    [
        ({"realised": 0.9}, False),
        ({"realised": -0.2}, True),
        ({"realised": -0.2, "episodes": 400}, True),
        ({"realised": -0.2, "episodes": 2, "standard_error": 0}, False),
        ({"most": 0.5}, True),
        ({"most": None}, False),
    ],
)
def test_q_is_held_against_what_can_be_earned(q, warned):
    found = findings_about({"q": {"predicted": 1.0, "scale": 1.0, "standard_error": 0.02, **q}})
    assert [finding.code for finding in found] == ["ope.overestimate"] * warned


@pytest.mark.parametrize(
    "changes", [{"holdout": 0.3}, {"shuffle_buffers": "2,20", "target_period": 7}]
)
def test_a_resumed_run_is_bit_for_bit_the_same(settings, changes):
    plain = walk() | {"metrics/cost": RICH["metrics/cost"]} if "holdout" in changes else walk()
    chosen = settings(plain, total_steps=30, evaluate_every=10, **changes)
    whole, stopped = finish(chosen), finish(chosen, slices=2)
    assert stopped.step == 20
    resumed = finish(resumed_settings(stopped.run, {}), stopped.run)
    states = [torch.load(run.run / "checkpoint.pt")["agent"] for run in (whole, resumed)]
    for part in ("q", "q_target", "critics"):
        torch.testing.assert_close(states[0][part], states[1][part], rtol=0, atol=0)
    np.testing.assert_equal(whole.report.data["estimates"], resumed.report.data["estimates"])
    settings(walk(seed=1))
    with pytest.raises(workbench.WorkbenchError, match="has changed since"):
        finish(resumed_settings(stopped.run, {}), stopped.run)


@pytest.mark.parametrize(
    ("arrays", "changes", "message"),
    [
        (walk() | {"rewards": np.full(124, np.nan)}, {}, "In row 0, the reward is NaN"),
        (walk() | {"actions": np.full(124, 0.5)}, {}, "actions are continuous"),
        (walk(), {"dataset": ""}, "dataset: name the file"),
        (walk(), {"env": "cartpole"}, r"env: .*observations \[4\] and 2 actions.*\[3\] and 3"),
        (walk(), {"loss": "l1"}, "loss: 'l1' is unknown"),
        (walk(), {"discount_by_time": True}, "has no time_diffs"),
        (RICH, {"discount_by_time": True, "multi_steps": 2}, "multi_steps: must be 1"),
        (walk(), {"reward_boosts": "1,2"}, "2 numbers, for 3 actions"),
    ],
)
def test_what_cannot_be_learned_is_refused(settings, arrays, changes, message):
    with pytest.raises(workbench.WorkbenchError, match=message):
        DQN(settings(arrays, **changes))


def test_a_policy_gets_no_interval_from_the_luck_that_it_learned(settings):
    arrays = walk((2,) * 300)
    own, held = (
        finish(settings(arrays, total_steps=2, temperature=10, holdout=share)).report
        for share in (0, 0.5)
    )
    assert own.data["estimates"]["weighted_dr"]["no_interval"] == "training data"
    assert "ope.no-interval" in codes(own, "note")
    assert held.data["estimates"]["weighted_dr"]["no_interval"] is None
    assert "ope.no-interval" not in codes(held, "note")


def test_a_run_lists_only_the_checks_that_it_made(settings):
    def skipped(slices=10**9, **changes):
        chosen = settings(walk(), total_steps=4, evaluate_every=2, **changes)
        report = finish(chosen, slices=slices).report
        assert not set(report.checked) & set(report.not_checked)
        return set(report.not_checked) - {"train.unsolved"}

    estimates = {"ope.support", "ope.few-episodes", "ope.no-interval"}
    assert skipped() == set()
    assert skipped(estimates=False) == estimates
    assert skipped(gamma=1) == {"ope.overestimate"}
    assert skipped(slices=1) == estimates | {"ope.overestimate"}


def test_zero_probabilities_and_divergence_fail_the_run(settings):
    report = finish(settings(walk() | {"action_probs": np.zeros(124)}, total_steps=2)).report
    assert (report.verdict, codes(report)[0]) == ("fail", "dataset.probability")
    assert list(report.data["estimates"]) == ["dm", "episode_dm"]
    report = finish(settings(learning_rate=1e30, total_steps=20, evaluate_every=1)).report
    assert (report.verdict, report.findings[-1].code[:6]) == ("fail", "value.")


def test_the_commands_take_a_users_dataset_and_policy(cli, tmp_path):
    np.savez(tmp_path / "mine.npz", **walk())
    done = cli(
        "train",
        "catch-offline",
        "--set",
        "dataset=mine.npz",
        "--set",
        "total_steps=20",
        "--json",
        "-",
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["data"]["final_return"]) == (0, None)
    assert report["data"]["estimates"]["magic"]["low"] == "nan"
    assert "no interval: model only" in done.stderr
    assert all(words in done.stderr for words in ("Weighted DR", "ope.no-truth"))

    catch_logs(40).save(tmp_path / "catch", shards=2)
    (tmp_path / "mine.py").write_text("import numpy\ndef stay(obs): return numpy.ones(len(obs))")
    done = cli("inspect", "catch", "--policy", "mine.py:stay", "--gamma", "0.5", "--json", "-")
    report = json.loads(done.stdout)
    assert (report["data"]["gamma"], len(report["data"]["estimates"])) == (0.5, 7)
    assert "360 transitions in 40 episodes" in done.stderr
