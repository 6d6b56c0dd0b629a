"""Faults of distributions are named at their lines, and their healthy twins pass."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.distributions import Categorical

from tests.watching import zoo_distributions as zoo
from tests.watching.parts import blamed, fit, mlp, serious


@pytest.mark.parametrize("name", zoo.BROKEN)
def test_a_slip_gives_one_finding_at_its_line(watched, name):
    script, code, slip = zoo.BROKEN[name]
    report = watched(script)
    assert [(f.code, f.evidence.get("slip")) for f in report.findings] == [(code, slip)]
    assert "# blame" in blamed(report.findings[0])


@pytest.mark.parametrize("name", zoo.HEALTHY)
def test_a_healthy_form_passes(watched, name):
    script, code, _ = zoo.HEALTHY[name]
    report = watched(script)
    assert serious(report) == []
    assert not code or code in report.checked


def test_a_regression_has_none_of_them_checked(watched):
    network = mlp(3, 1)
    report = watched(fit, lambda _: network(torch.randn(8, 3)).square().mean(), network)
    codes = {code for _, code, _ in zoo.BROKEN.values()}
    assert codes <= set(report.not_checked)


def test_two_slips_in_a_row_are_two_findings(watched):
    def score(out):
        probs = out.softmax(0)
        return zoo.own_draw(Categorical(logits=probs))

    report = watched(zoo.reinforce, score)
    lines = {f.evidence["slip"]: blamed(f) for f in report.findings}
    assert ("softmax(0)" in lines["axis"], "logits=probs" in lines["logits"]) == (True, True)


def test_a_cut_that_leaves_no_gradient_at_all_is_one_finding(watched):
    actor, critic = mlp(3, 2), mlp(2, 1)
    report = watched(fit, lambda _: -critic(actor(torch.randn(8, 3)).detach()).mean(), actor)
    (finding,) = report.findings
    assert finding.code == "policy.detached"
    assert "grad.missing" in [each["code"] for each in finding.evidence["consequences"]]


@settings(max_examples=12, deadline=None, suppress_health_check=list(HealthCheck), derandomize=True)
@given(st.tuples(*[st.integers(2, 4)] * 3), st.permutations(range(3)), st.integers(0, 2))
def test_the_normalised_axis_is_followed_through_any_reshaping(watched, shape, order, axis):
    def script():
        probs = torch.randn(shape).softmax(axis).permute(order)
        torch.multinomial(probs.reshape(-1, probs.shape[-1]), 1)
        torch.ones(1, requires_grad=True).sum().backward()

    report = watched(script)
    assert [f.code for f in report.findings] == ["policy.density"] * (order[-1] != axis)


def test_watching_a_squashed_policy_changes_no_number(watched):
    results = []

    def act(mean, std):
        action, log_prob = zoo.corrected_in_place(mean, std)
        results.append((action.tolist(), log_prob.tolist()))
        return action, log_prob

    torch.manual_seed(0)
    zoo.soft_actor_critic(act)
    watched(zoo.soft_actor_critic, act)
    assert results[:4] == results[4:]


@pytest.mark.parametrize(("off", "is_rounding"), [(3e-6, True), (0.01, False)])
def test_a_crash_on_rounded_probabilities_names_the_rounding(watched, off, is_rounding):
    def script():
        policy = Categorical(logits=torch.zeros(2, 1000))
        policy.probs = policy.probs * (1 + off)
        policy.__init__(logits=policy.logits)  # blame

    (finding,) = watched(script).findings
    assert ("only by rounding" in finding.message) == is_rounding
    assert "# blame" in blamed(finding)
