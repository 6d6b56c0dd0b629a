import numpy as np
import pytest
import torch
from scipy import optimize, stats

import workbench
from tests.learn.offline.logs import GAMMA, catch_logs, codes, exact_values, mostly_optimal, walk
from workbench.envs.catch import optimal_actions
from workbench.learn.offline import estimators
from workbench.learn.offline.estimators import Episodes, Scores
from workbench.learn.offline.evaluation import estimate_all
from workbench.learn.offline.intervals import Allowance, with_interval
from workbench.learn.offline.models import cross_fitted, scores_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def estimate(lengths, ratios, scores, gamma):
    episodes = Episodes(np.array(lengths))
    discounts = episodes.discounts(np.full(len(ratios), gamma))
    found = estimators.step_estimates(episodes, ratios, scores)
    found |= estimators.episode_estimates(episodes, ratios, discounts, scores)
    return found, estimators.weighted_terms(episodes, ratios, discounts, scores)


@np.errstate(all="ignore")
def test_the_test_vector():
    actions, rewards = np.array([0, 1, 1, 0]), np.array([0.0, 1, 1, 3])
    policy, reward, value = np.array([[0.8, 0.2], [1, 0.5], [2, 1]])
    means = [np.full(4, policy @ model) for model in (reward, value)]
    scores = Scores(rewards, reward[actions], means[0], value[actions], means[1])
    found, terms = estimate([2, 2], policy[actions] / 0.5, scores, 0.9)
    wanted = {"dm": 0.9, "ips": 1.4, "dr": 1.4, "sequential_dr": 2.108, "weighted_dr": 2.27}
    assert {name: found[name].value for name in wanted} == pytest.approx(wanted)
    assert terms.partial_returns(np.array([-1, 0, 1])).sum(0) == pytest.approx([1.8, 1.82, 2.27])


def test_an_episode_that_has_ended_keeps_its_weight():
    scores = Scores(np.ones(3), *np.zeros((4, 3)))
    assert estimate([1, 2], np.ones(3), scores, 1)[0]["weighted_dr"].value == pytest.approx(1.5)


def padded_returns(rho, r, q, v, gamma):
    """[episodes, j + 1]: each g_i(j), by the definition, from padded arrays."""
    (n, horizon), products = rho.shape, np.cumprod(rho, 1)
    totals = products.sum(0)
    w = np.c_[np.full(n, 1 / n), np.where(totals > 0, products / np.maximum(totals, 1e-300), 1 / n)]
    v = np.c_[v, np.zeros(n)]
    terms = gamma ** np.arange(horizon) * (w[:, 1:] * (r - q) + w[:, :-1] * v[:, :-1])
    return np.c_[np.zeros(n), terms.cumsum(1)] + gamma ** np.arange(horizon + 1) * w * v


@pytest.mark.parametrize(("longest", "zeros"), [(7, 0), (7, 0.6), (60, 0.01)])
def test_ragged_episodes_agree_with_the_padded_definitions(longest, zeros):
    random, n, gamma = np.random.default_rng(longest), 50, 0.9
    lengths = np.append(random.integers(1, longest, n - 1), longest)
    real = np.arange(longest) < lengths[:, None]
    rho = np.where(
        real, random.uniform(0.5, 1.5, real.shape) * (random.random(real.shape) > zeros), 1
    )
    r, q, v = real * (random.normal(size=(3, *real.shape)) + np.reshape([1, 0, 3], (3, 1, 1)))
    found, _ = estimate(
        lengths, rho[real], Scores(r[real], r[real], r[real], q[real], v[real]), gamma
    )

    z = np.zeros(n)
    for t in reversed(range(longest)):
        z = v[:, t] + rho[:, t] * (r[:, t] + gamma * z - q[:, t])
    shares = padded_returns(rho, r, q, v, gamma)
    assert found["sequential_dr"].value == pytest.approx(z.mean())
    assert found["weighted_dr"].value == pytest.approx(shares[:, -1].sum())

    pairs = np.arange(n).reshape(25, 2)
    groups = [padded_returns(rho[i], r[i], q[i], v[i], gamma)[:, -1].sum() for i in pairs]
    low, high = stats.t.interval(0.9, 24, np.mean(groups), stats.sem(groups))
    shares = shares if longest < 24 else shares[:, [0, *range(3, 48, 2), 60]]
    g = shares.sum(0)
    bias = g - g.clip(low, high)
    matrix = n * np.cov(shares.T) + np.abs(np.outer(bias, bias))
    x = optimize.nnls(
        np.r_[np.linalg.cholesky(matrix + 1e-12 * np.eye(len(g))).T, [1 + 0 * g]], np.r_[0 * g, 1]
    )[0]
    assert found["magic"].value == pytest.approx(x @ g / x.sum(), rel=1e-3)


@pytest.mark.parametrize("samples", [2, 10, 26, 1000])
def test_students_factor_gives_a_90_percent_interval(samples):
    half = estimators.student_factor(samples)
    assert stats.t.cdf(half, samples - 1) - stats.t.cdf(-half, samples - 1) == pytest.approx(0.9)


@pytest.mark.parametrize("size", [1, 1e100, 1e-160, 0])
@pytest.mark.parametrize("rank", [1, 3, 30])
def test_magics_blend_is_least_also_for_singular_or_vanishing_errors(rank, size):
    root = size * np.random.default_rng(rank).normal(size=(12, rank))
    errors = root @ root.T
    blend = estimators._least_on_simplex(errors)
    assert (blend.min() >= 0, blend.sum()) == (True, pytest.approx(1))
    # At the least point no horizon has a lower slope than the blend. Subnormals keep few digits.
    errors /= errors.max() or 1
    assert (errors @ blend).min() >= blend @ errors @ blend - (1e-3 if size < 1 else 1e-9)


def test_a_long_episodes_weight_does_not_overflow():
    ratios, rewards = np.repeat([3.0, 0.5], 2000), np.repeat([1.0, 0.0], 2000)
    found, _ = estimate([2000, 2000], ratios, Scores(rewards, *np.zeros((4, 4000))), 1)
    assert found["weighted_dr"].value == pytest.approx(2000, abs=1)


def test_the_error_is_that_of_whole_episodes():
    rewards = np.repeat(np.random.default_rng(0).normal(size=400), 5)
    found, _ = estimate([5] * 400, np.ones(2000), Scores(rewards, *np.zeros((4, 2000))), 1)
    error = with_interval(found["ips"], Allowance(0, 0))["standard_error"]
    assert error == pytest.approx(rewards.std() / 400**0.5, rel=0.01)


def test_the_intervals_hold_the_true_value_as_often_as_they_claim():
    """benchmarks/offline.py measures every estimator, through the public function."""
    everything, held = catch_logs(200 * 300), {"dr": [], "sequential_dr": [], "weighted_dr": []}
    for rows in np.arange(len(everything)).reshape(200, -1):
        part = everything.take(rows)
        names = ("observations", "next_observations", "actions", "rewards", "terminated")
        logs = workbench.load_dataset({name: getattr(part, name) for name in names})
        now, later = (
            mostly_optimal(torch.tensor(x)).numpy()
            for x in (logs.observations, logs.next_observations)
        )
        *models, _ = cross_fitted(logs, later, logs.step_discounts(GAMMA), 0, 0, "cpu")
        ratios = now[np.arange(len(logs)), logs.actions] / part.probabilities
        scores = scores_of(logs, now, *models)
        found = estimate_all(logs, ratios, "logged", logs.step_discounts(GAMMA), scores)
        for name in held:
            each = found["estimates"][name]
            error = abs(each["value"] - exact_values()[each["per"]])
            held[name].append((error, each["high"] - each["value"]))
    for errors, halves in map(np.transpose, held.values()):
        assert (errors <= halves).sum() >= 170
        assert halves.mean() < 1.6 * np.quantile(errors, 0.9)  # Not by being far too wide.


@pytest.fixture(scope="module")
def logs():
    return catch_logs(200)


def test_a_policy_is_judged_beside_its_true_value(logs):
    env = workbench.make_env("catch", 4000, 0, "cpu", noise=0.2)
    report = workbench.evaluate_offline(mostly_optimal, logs, env=env, episodes=4000, device="cpu")
    data = report.data
    assert (report.verdict, report.findings, data["models"]) == ("pass", [], "table")
    for per, exact in exact_values().items():
        assert data["true"][per]["value"] == pytest.approx(
            exact, abs={"step": 0.015, "episode": 0.05}[per]
        )
    assert len(data["estimates"]) == 7
    for each in data["estimates"].values():
        assert each["value"] == pytest.approx(
            exact_values()[each["per"]], abs=0.012 if each["per"] == "step" else 0.15
        )
        assert each["normalised"] == each["value"] / data["logged"][each["per"]]


def test_data_that_cannot_support_the_policy_is_named():
    def codes_for(epsilon, policy):
        report = workbench.evaluate_offline(policy, catch_logs(50, epsilon), device="cpu")
        assert report.verdict == ("inconclusive" if report.findings else "pass")
        return codes(report), report.data["estimates"]["weighted_dr"]["normalised"]

    assert codes_for(0, optimal_actions) == ([], pytest.approx(1, abs=0.2))
    assert codes_for(0, mostly_optimal)[0] == ["ope.support"]
    assert codes_for(1, optimal_actions) == (["ope.few-episodes"], None)


def test_without_probabilities_it_says_so_and_can_estimate_them(logs):
    names = ("observations", "next_observations", "actions", "rewards", "terminated")
    arrays = {name: getattr(logs, name) for name in names} | {"metrics": {"loss": -logs.rewards}}
    report = workbench.evaluate_offline(mostly_optimal, arrays, device="cpu")
    assert (codes(report), list(report.data["estimates"])) == (
        ["ope.no-probabilities"],
        ["dm", "episode_dm"],
    )
    assert report.data["metrics"]["loss"]["estimates"]["dm"]["value"] == pytest.approx(
        -report.data["estimates"]["dm"]["value"]
    )
    del arrays["metrics"]
    report = workbench.evaluate_offline(
        mostly_optimal, arrays, estimate_behaviour=True, device="cpu"
    )
    assert codes(report, "note") == ["ope.estimated-behaviour"]
    assert report.data["support"]["probabilities"] == "estimated"
    assert report.data["estimates"]["weighted_dr"]["value"] == pytest.approx(
        exact_values()["episode"], abs=0.15
    )


def test_networks_model_states_that_never_repeat():
    random = np.random.default_rng(0)
    x = random.normal(size=(1500, 2))
    right = 1 / (1 + np.exp(-x[:, 1]))
    actions = random.random(1500) < right
    arrays = {
        "obs": x,
        "act": actions,
        "rew": 100 * (actions == (x[:, 0] > 0)),
        "done": np.ones(1500),
    }
    report = workbench.evaluate_offline(
        lambda obs: (obs[:, 0] > 0).astype(int),
        arrays,
        estimate_behaviour=True,
        updates=150,
        device="cpu",
    )
    assert (report.data["models"], codes(report)) == ("network", [])
    for each in report.data["estimates"].values():
        assert each["value"] == pytest.approx(100, abs=12)
        assert each["no_interval"] in ("model only", "estimated behaviour")


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda obs: obs, "Apply softmax to logits"),
        (lambda obs: torch.ones(3) / 3, r"returned \[3\]; expected probabilities \[124, 3\]"),
        (lambda obs: torch.full([len(obs)], 3), "chose action 3; the actions are 0 to 2"),
        (lambda obs: torch.randint(3, [len(obs)]), "different actions for the same"),
        (lambda obs: 1 / 0, r"ZeroDivisionError.*test_estimators.py, line"),
        (3, "must be a function"),
    ],
)
def test_an_unusable_policy_is_named(policy, message):
    with pytest.raises(workbench.WorkbenchError, match=message):
        workbench.evaluate_offline(policy, walk(), device="cpu")


def test_estimates_stop_at_a_time_limit_or_say_that_they_do_not():
    random, steps = np.random.default_rng(0), np.arange(600) % 6
    arrays = {
        "obs": np.zeros((600, 1)),
        "next_obs": np.zeros((600, 1)),
        "actions": random.integers(2, size=600),
        "rewards": np.ones(600),
        "timeouts": steps == 5,
        "probs": np.full(600, 0.5),
    }

    def judged(**changes):
        return workbench.evaluate_offline(
            lambda obs: np.tile([0.4, 0.6], (len(obs), 1)), arrays | changes, gamma=0.9, updates=1
        )

    report = judged()
    values = [each["value"] for each in report.data["estimates"].values()]
    assert values[3:] == pytest.approx([(1 - 0.9**6) / 0.1] * 4)
    assert codes(report, "note") == []
    states = random.normal(size=(601, 1))
    assert codes(judged(obs=states[:-1], next_obs=states[1:]), "note") == ["ope.time-limit"]
    too_low = judged(probs=np.full(600, 0.42))
    assert (codes(too_low), too_low.conclusive) == (["ope.support"], False)


def test_logs_that_lack_the_rare_heavy_episodes_are_doubted():
    report = workbench.evaluate_offline(mostly_optimal, catch_logs(200, epsilon=0.1, seed=3))
    support = report.data["support"]
    each = report.data["estimates"]["weighted_dr"]
    assert each["value"] > exact_values()["episode"] + 0.1
    assert each["no_interval"] == "few episodes"
    assert support["effective_episodes"] > 60
    exact = 200 / (0.8**2 / (1 - 0.2 / 3) + 2 * 0.1**2 / (0.1 / 3)) ** 9
    assert support["expected_effective_episodes"] == pytest.approx(exact, rel=0.3)
    assert codes(report) == ["ope.few-episodes"]
