"""The formula behind measured targets and weights, with nothing given and much unknown."""

from dataclasses import replace

import numpy as np
import pytest

import workbench
from tests.inspecting import measured_rollouts as made
from tests.inspecting.measured_rollouts import FOREIGN, SLIPS, UNDERSTOOD, gae, measure, world
from workbench.inspecting.rollouts.measured import explain

CLEAR = {"shape": (64, 8), "rewards": "dense", "critic": "trained", "autoreset": "manual"}
WARNINGS = ("truncation-as-termination", "own-bootstrap", "no-baseline", "reward-masked")


@pytest.mark.parametrize("kind", ["targets", "weights"])
@pytest.mark.parametrize("rewards", ["constant", "dense", "sparse"])
def test_settings_are_recovered(kind, rewards):
    w = replace(world(1, (64, 8), rewards, "fresh", "next", kind), gamma=0.99, lam=0.95)
    measured = measure(w, made.paid(w, w.r * 0.1), 0.3, standardise=True, normalise=False)
    found = explain(measured)
    assert (found.formula, found.gamma, found.gae_lambda) == ("gae", 0.99, 0.95)
    assert found.reward_scale == pytest.approx(0.1, rel=0.02)
    assert (found.terminations, found.time_limits) == ("stops", "bootstraps")
    assert found.standardised == (kind == "weights")
    known = np.isfinite(measured.theirs) & ~w.resets
    assert np.allclose(found.recomputed[known], measured.theirs[known], atol=1e-3)
    if kind == "targets":
        assert found.words == (
            "Targets = GAE returns with γ = 0.99 and λ = 0.95, of 0.1 × reward; "
            "0 after a termination; bootstraps at time limits."
        )


@pytest.mark.parametrize("name", UNDERSTOOD)
def test_right_formulas_are_understood(name):
    for seed in range(6):
        found = explain(made.healthy_case(name, seed))
        assert (found.formula, found.findings) == ("gae", []), seed


@pytest.mark.parametrize("name", FOREIGN)
def test_other_estimators_are_never_accused(name):
    for seed in range(3):
        found = explain(made.healthy_case(name, seed))
        assert found is None or not found.findings, seed


@pytest.mark.parametrize("name", [*UNDERSTOOD, *FOREIGN])
def test_little_evidence_accuses_nothing(name):
    for seed in range(4):
        found = explain(made.scant_case(name, seed))
        assert found is None or not found.findings, seed


def test_windows_of_a_few_steps():
    w = replace(world(0, **CLEAR, kind="weights"), gamma=0.98)
    assert explain(measure(w, made.windows(w, 5))).words.startswith(
        "Weights = 5-step advantages with γ = 0.98"
    )


@pytest.mark.parametrize("name", SLIPS)
def test_each_slip_is_named_with_its_size(name):
    w = world(3, **CLEAR, kind="weights" if name in ("no-baseline", "negated") else "targets")
    w = replace(w, gamma=0.99, lam=0.95)
    w.terminated[10::17, 0] = True
    w.truncated &= ~w.terminated
    found = explain(measure(w, SLIPS[name](w), 0.3, normalise=False))
    assert found.formula == name
    finding = found.findings[0]
    assert finding.severity == ("warning" if name in WARNINGS else "error")
    assert "on average" in finding.message
    assert found.offending[finding.where.index]


@pytest.mark.parametrize(("by", "name"), [(-1, "flags-early"), (1, "flags-late")])
def test_only_the_sums_mask_is_off_by_one(by, name):
    w = replace(world(3, **CLEAR, kind="targets"), gamma=0.99, lam=0.95)
    w.terminated[10::17, 0] = True
    w.truncated &= ~w.terminated
    stops = np.zeros_like(w.ended)
    stops[1:-1] = np.roll(w.ended, by, 0)[1:-1]
    found = explain(measure(w, made.result(w, made.gae(w, stops=stops)), 0, normalise=False))
    assert found.formula == name


def test_a_slip_is_recomputed_rightly():
    w = world(0, **CLEAR, kind="targets")
    for name in ("flags-ignored", "reversed", "flags-inverted", "forwards"):
        found = explain(measure(w, SLIPS[name](w), 0, normalise=False))
        assert np.allclose(found.recomputed, gae(w) + w.v, atol=0.01), name


def test_one_episode_without_a_critic():
    rewards, ends = np.ones((14, 1)), np.arange(14)[:, None] == 13
    returns = made.standardised(made.summed(rewards.astype(np.float32), 0.99))
    measured = made.Measured(rewards, ends, ends & False, ends & False, returns, "weights")
    found = explain(measured)
    assert (found.formula, found.gamma, found.uses_values) == ("gae", 0.99, False)
    assert found.terminations == "stops"
    assert explain(replace(measured, theirs=-returns)).reward_scale < 0
    assert explain(replace(measured, theirs=returns[::-1])).formula == "reversed"


SHORT = {
    "flags-inverted": lambda w: made.as_returns(w, made.summed(w.r, w.gamma * w.ended)),
    "wrong-delta": lambda w: made.of_errors(w, w.r + made.following(w) - made.F(w.gamma) * w.v),
    **{name: SLIPS[name] for name in ("own-bootstrap", "first-bootstrap", "fixed-bootstrap")},
}


@pytest.mark.parametrize("kind", ["targets", "weights"])
@pytest.mark.parametrize("name", [*SHORT, "gae"])
def test_short_rollouts_of_equal_rewards_without_a_last_value(name, kind):
    w = replace(world(2, (8, 8), "constant", "fresh", "same", kind), gamma=0.99, lam=0.95)
    measured = measure(w, (SHORT | UNDERSTOOD)[name](w), 0, normalise=False)
    assert explain(replace(measured, next_values=None)).formula == name


def test_values_added_to_reversed_advantages():
    w = world(0, **CLEAR, kind="targets")
    assert explain(measure(w, gae(w)[::-1] + w.v, 0, normalise=False)).formula == "reversed"


def test_one_done_flag_may_hide_time_limits():
    w = world(0, **CLEAR, kind="weights")
    measured = measure(w, gae(w), 0)
    found = explain(replace(measured, terminated=w.ended, truncated=w.resets, ends_known=False))
    assert (found.terminations, found.findings) == ("stops", [])


def test_many_environments_are_sampled():
    w = world(0, (16, 4096), "dense", "fresh", "same", "weights")
    found = explain(measure(w, SLIPS["flags-ignored"](w), 0))
    assert found.formula == "flags-ignored"
    assert w.ended[found.findings[0].where.index]
    assert not found.offending[~w.ended].any()


@pytest.mark.parametrize("fill", [np.nan, 0.0, np.inf])
def test_empty_results_are_not_understood(fill):
    w = world(0, **CLEAR)
    assert explain(measure(w, np.full_like(w.r, fill), standardise=False)) is None


@pytest.mark.parametrize("stated", [{}, {"gamma": 0.99, "gae_lambda": 0.95}])
@pytest.mark.parametrize("name", ["flags-inverted", "last-zero"])
def test_a_saved_rollout_gets_the_same_name(name, stated):
    w = replace(world(0, (48, 4), "constant", "fresh", "same", "weights"), gamma=0.99, lam=0.95)
    arrays = {"rewards": w.r, "values": w.v, "last_values": w.returned[-1], "final_values": w.final}
    flags = {"terminated": w.terminated, "truncated": w.truncated}
    [finding] = workbench.check_rollout(arrays | flags | stated, advantages=SLIPS[name](w)).findings
    assert (finding.severity, finding.evidence["formula"]) == ("error", name)
    if name == "flags-inverted":
        assert finding.code == "rollout.boundary"
        assert finding.evidence["mean_error"] > 1
