"""Old log-probabilities that go stale after the first rollout, beside off-policy learners."""

import copy

import pytest
import torch
from torch.distributions import Categorical

from tests.watching.parts import mlp
from tests.watching.test_ratio_designs import Drifting, only
from workbench.watching.backends.torch import schedule


def train(way, layout="plain", clipped=True, epochs=2):
    policy, critic = mlp(3, 4), mlp(3, 1)
    old_policy, envs, kept = copy.deepcopy(policy), Drifting(8), []
    optimisers = [torch.optim.Adam(net.parameters(), 1e-2) for net in (policy, critic)]

    def descend(optimiser, loss):
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    for _ in range(3):
        if way != "copy never updated":
            old_policy.load_state_dict(policy.state_dict())
        obs = torch.randn(32, 3)
        with torch.no_grad():
            law = Categorical(logits=old_policy(obs))
            actions = law.sample()
            old = law.log_prob(actions)
        for part in actions.chunk(4) if layout != "no environment" else ():
            envs.step(part)
        kept.append((obs, actions, old))
        if way == "stored once":
            old = kept[0][2]
        if way == "replay":
            obs, actions, old = map(torch.cat, zip(*kept, strict=True))
        for _ in range(epochs):
            if layout == "critic first":
                descend(optimisers[1], critic(obs).pow(2).mean())
            ratio = (Categorical(logits=policy(obs)).log_prob(actions) - old).exp()
            gain = torch.randn(len(obs))
            gains = ratio * gain
            gains = torch.min(gains, ratio.clamp(0.8, 1.2) * gain) if clipped else gains
            descend(optimisers[0], -gains.mean())


LAYOUTS = ["plain", "critic first", "no environment"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fresh_old_values_pass(watched, layout):
    report = watched(train, "healthy", layout)
    assert (report.findings, "ppo.ratio" in report.checked) == ([], True)


@pytest.mark.parametrize("way", ["copy never updated", "stored once"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_stale_old_values_get_a_warning(watched, layout, way):
    finding = only(watched(train, way, layout))
    assert (finding.severity, "stale" in finding.message) == ("warning", True)


def test_the_second_rollout_is_traced_after_the_opening(watched, monkeypatch):
    monkeypatch.setattr(schedule, "OPENING_OPS", 100)
    assert only(watched(lambda: train("stored once", epochs=20))).severity == "warning"


@pytest.mark.parametrize(
    ("way", "clipped", "severities"),
    [("replay", True, ["note"]), ("replay", False, []), ("copy never updated", False, [])],
)
def test_an_off_policy_learner_is_listed_as_not_checked(watched, way, clipped, severities):
    report = watched(lambda: train(way, clipped=clipped))
    assert [finding.severity for finding in report.findings] == severities
    assert ("ppo.ratio" in report.checked, "ppo.ratio" in report.not_checked) == (False, True)
