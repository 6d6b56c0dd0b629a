"""An interval is given only where it holds. benchmarks/offline.py has the whole study."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench
from tests.learn.offline.families import (
    HELD_OUT,
    TUNED,
    climb,
    lognormal,
    maze,
    measure,
    rare_action,
)
from tests.learn.offline.logs import catch_logs, codes, mostly_optimal, walk
from workbench.core.files import strict_json
from workbench.learn.offline.estimators import Episodes, Scores, weighted_terms
from workbench.learn.offline.evaluation import estimate_all
from workbench.learn.offline.intervals import mean_with_interval
from workbench.reporting.results import dataset_tables
from workbench.views.common.estimate_plots import EstimatePlot

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WEIGHTED, OF_RETURNS = ["ips", "dr", "sequential_dr", "weighted_dr"], slice(2, None)
FAMILIES = {
    name: family
    for part in (TUNED, HELD_OUT)
    for kind in part.values()
    for name, family in kind.items()
}
DENSE = FAMILIES["dense"]


def evaluated(family, logs=None, **options):
    return workbench.evaluate_offline(
        lambda obs: family.policy[np.asarray(obs, int)[:, 0] % len(family.policy)],
        family.logs(0) if logs is None else logs,
        **{"gamma": family.gamma, "device": "cpu", "updates": 1} | options,
    )


def refusals(data):
    return [data["estimates"][name]["no_interval"] for name in WEIGHTED]


@pytest.mark.parametrize("name", ["dense, wrong model", "bandit", "estimated behaviour"])
def test_healthy_logs_get_useful_intervals_and_no_warning(name):
    warned, found = measure(FAMILIES[name], name, 100)
    assert (warned, list(found)) == (0, WEIGHTED)
    for held, widths, errors in map(np.transpose, found.values()):
        assert (len(held), held.mean() >= 0.85) == (100, True)
        assert np.median(widths) < 2 * 2 * np.quantile(np.abs(errors), 0.9)


@pytest.mark.parametrize(
    "name",
    ["clicks", "jackpots amid noise", "lognormal 3", "Pareto 1.5", "rare action", "40 episodes"],
)
def test_the_intervals_that_hard_logs_get_hold(name):
    _, found = measure(FAMILIES[name], name, 100)
    assert list(found) == WEIGHTED
    for rows in found.values():
        assert (len(rows) >= 50, rows[:, 0].mean() >= 0.85) == (True, True)


def test_a_model_that_fits_every_logged_episode_earns_no_false_certainty():
    _, found = measure(climb(7, 6, 0.7, episodes=150), "", 60)
    assert all(len(rows) >= 50 and rows[:, 0].mean() >= 0.85 for rows in found.values())


@pytest.mark.parametrize(
    ("broken", "healthy", "why", "code"),
    [
        (climb(8, 8, 0.6), {"rewards": climb(8, 6, 0.6).rewards}, "rare rewards", "no-interval"),
        (climb(8, 9, 0.6), {"rewards": climb(8, 6, 0.6).rewards}, "rare rewards", "no-interval"),
        (
            climb(8, 8, 0.6, cost=0.1),
            {"rewards": climb(8, 6, 0.6, cost=0.1).rewards},
            "rare rewards",
            "no-interval",
        ),
        (DENSE.but(cut_early=0.5), {"cut_early": 0.02}, "cut early", "no-interval"),
        (DENSE.but(episodes=20), {"episodes": 100}, "few episodes", "few-episodes"),
        (
            climb(16, 9, 0.72, gamma=0.5),
            {"policy": np.full((256, 2), 0.5)},
            "few episodes",
            "few-episodes",
        ),
        (rare_action(0, 0.02, 2, 20), {"horizon": 2}, "unsupported actions", "support"),
    ],
)
def test_logs_that_cannot_support_an_interval_are_inconclusive(broken, healthy, why, code):
    report = evaluated(broken)
    [doubt] = [finding for finding in report.findings if finding.code.startswith("ope.")]
    assert (report.verdict, report.reason) == ("inconclusive", doubt.message)
    assert (doubt.code, doubt.severity) == (f"ope.{code}", "warning")
    assert refusals(report.data)[OF_RETURNS] == [why] * 2
    each = report.data["estimates"]["weighted_dr"]
    assert np.isnan([each["low"], each["high"], each["standard_error"]]).all()
    assert np.isfinite(each["value"])

    report = evaluated(broken.but(**healthy))
    assert (report.verdict, refusals(report.data)) == ("pass", [None] * 4)


def test_a_solved_task_has_no_interval_but_is_no_fault():
    report = evaluated(climb(4, 0, 0.6))
    assert (report.verdict, report.findings) == ("pass", [])
    assert refusals(report.data)[OF_RETURNS] == ["constant rewards"] * 2


def test_each_metric_is_judged_by_itself():
    logs = DENSE.logs(0)
    report = evaluated(DENSE, replace(logs, metrics={"crash": np.arange(len(logs)) == 9.0}))
    assert (report.verdict, refusals(report.data)) == ("pass", [None] * 4)
    assert refusals(report.data["metrics"]["crash"]) == ["rare rewards"] * 4


def test_probabilities_that_do_not_fit_the_actions_allow_no_interval():
    family = rare_action(0.3, 0.01, 1, episodes=3000)
    logs = family.logs(0)
    wrong = np.where(logs.actions == 2, 0.15, logs.probabilities)
    report = evaluated(family, replace(logs, probabilities=wrong))
    assert (report.verdict, codes(report)) == (
        "inconclusive",
        ["dataset.probability", "ope.support"],
    )
    assert refusals(report.data) == ["wrong probabilities"] * 4
    assert evaluated(family, logs).verdict == "pass"


def test_rewards_that_are_left_out_at_a_time_limit_widen_the_interval():
    family = DENSE.but(episodes=2000, horizon=5)
    logs = family.logs(0)
    names = ("observations", "actions", "rewards", "terminated", "truncated")
    arrays = {name: getattr(logs, name) for name in names} | {"probs": logs.probabilities}
    each = evaluated(family, arrays).data["estimates"]["weighted_dr"]
    assert each["value"] + 5 * each["standard_error"] < family.true_return < each["high"]


def test_running_the_policy_can_contradict_the_logs():
    def judged(noise):
        env = workbench.make_env("catch", 1000, 0, "cpu", noise=noise)
        return workbench.evaluate_offline(mostly_optimal, catch_logs(400), env=env, device="cpu")

    fitting, other = judged(0.2), judged(1.0)
    assert (fitting.verdict, other.verdict, codes(other)) == (
        "pass",
        "inconclusive",
        ["ope.support"],
    )


def test_the_interval_of_a_true_value_holds_for_rare_rewards():
    found = map(mean_with_interval, 1.0 * (np.random.default_rng(0).random((300, 200)) < 0.02))
    held = [each["low"] <= 0.02 <= each["high"] for each in found if not each["no_interval"]]
    assert (50 < len(held) < 200, np.mean(held) >= 0.85) == (True, True)


@np.errstate(all="ignore")
def test_an_episodes_influence_is_what_logging_it_twice_adds():
    random = np.random.default_rng(0)
    lengths = random.integers(1, 6, 2000)
    episodes = Episodes(lengths)
    columns = np.r_[
        random.uniform(0.5, 1.5, (1, lengths.sum())), random.normal(3, 1, (5, lengths.sum()))
    ]

    def weighted(extra):
        ratios, *scores = np.c_[columns, columns[:, np.isin(episodes.of_row, extra)]]
        more = Episodes(np.r_[lengths, lengths[extra]])
        return weighted_terms(more, ratios, 0.9**more.steps, Scores(*scores)).weighted()

    whole = weighted([])
    added = [weighted([episode]).value - whole.value for episode in range(12)]
    assert whole.influences[:12] == pytest.approx(added, rel=0.02, abs=1e-5)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.integers(1, 80), st.floats(0, 1), st.sampled_from([1e-9, 1e9]))
def test_an_interval_is_whole_or_absent_whatever_the_rewards_unit(seed, episodes, gap, unit):
    family = maze(seed, 4, gap**3, ending=0.2, episodes=episodes, noise=lognormal(1))
    logs = family.logs(seed)
    ratios = family.policy[logs.at, logs.actions] / logs.probabilities
    scores = [Scores(size * logs.rewards, *np.zeros((4, len(logs)))) for size in (1, unit)]
    logs = replace(logs, metrics={"scaled": scores[1].rewards})
    data = estimate_all(logs, ratios, "logged", logs.step_discounts(0.9), scores)
    for name, each in data["estimates"].items():
        scaled = data["metrics"]["scaled"]["estimates"][name]
        assert (each["low"] < each["value"] < each["high"]) == (each["no_interval"] is None)
        assert scaled["high"] == pytest.approx(unit * each["high"], rel=1e-6, nan_ok=True)


@pytest.mark.parametrize("stored", ["now", "before no_interval"])
def test_tables_and_plots_show_no_interval_for_a_model(stored):
    data = json.loads(strict_json(evaluated(DENSE).data))
    assert data["estimates"]["magic"]["low"] == "nan"
    if stored != "now":
        for each in data["estimates"].values():
            each |= {"low": each["value"] - 1, "high": each["value"] + 1}
            del each["no_interval"]
    cells = {row[0]: row[3] for row in dataset_tables(data)["estimates"][1]}
    lacking = [name for name, cell in cells.items() if cell == "no interval: model only"]
    assert lacking == ["DM", "Episode DM", "MAGIC"]
    plot = EstimatePlot("episode", 200)
    plot.display(data)
    drawn = next(r.data_source.data for r in plot.plot.renderers if "fill" in r.data_source.data)
    assert np.isfinite(drawn["value"]).all()
    assert np.isfinite(drawn["low"]).tolist() == drawn["fill"].tolist() == [0, 1, 1, 0]


def test_checked_lists_only_what_the_dataset_allowed():
    def skipped(arrays):
        report = workbench.evaluate_offline(
            lambda obs: np.full((len(obs), 3), 1 / 3), arrays, updates=1, device="cpu"
        )
        assert not set(report.checked) & set(report.not_checked)
        return set(report.not_checked)

    assert skipped(walk()) == set()
    lacking = {name: values for name, values in walk().items() if name != "action_probs"}
    wanted = {"dataset.probability", "ope.support", "ope.few-episodes", "ope.no-interval"}
    assert skipped(lacking) == wanted
    order = np.random.default_rng(0).permutation(124)
    assert skipped({name: values[order] for name, values in walk().items()}) == {"dataset.broken"}
