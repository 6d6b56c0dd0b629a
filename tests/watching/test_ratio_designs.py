"""A running normaliser and RPO's noise get a note, and hide no fault of the ratio."""

import copy
import linecache

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Normal, Uniform

from tests.watching.parts import blamed, mlp


class InPlace(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.register_buffer("centre", torch.zeros(1, width))
        self.register_buffer("spread", torch.ones(1, width))

    def learn(self, x):
        self.centre.lerp_(x.mean(0), 0.3)
        self.spread.copy_(0.7 * self.spread + 0.3 * (x - self.centre).abs().mean(0))

    def forward(self, x):
        return ((x - self.centre) / (self.spread + 0.01)).clamp(-5, 5)  # design


class Rebound:
    """Plain tensors in double precision."""

    def __init__(self):
        self.a, self.b, self.n = torch.zeros(3).double(), torch.ones(3).double(), 1

    def learn(self, x):
        share, self.n = len(x) / (self.n + len(x)), self.n + len(x)
        self.a = self.a + share * (x.mean(0) - self.a)
        self.b = self.b + share * ((x - self.a).pow(2).mean(0) - self.b)

    def __call__(self, x):
        return self.b.rsqrt().float() * (x - self.a.float())  # design


class InNumpy:
    def __init__(self):
        self.a, self.b, self.n = np.zeros(3), np.ones(3), 1

    def learn(self, x):
        x = x.numpy()
        share, self.n = len(x) / (self.n + len(x)), self.n + len(x)
        self.a += share * (x.mean(0) - self.a)
        self.b = self.b + share * (((x - self.a) ** 2).mean(0) - self.b)

    def __call__(self, x):
        scaled = np.clip((x.numpy() - self.a) / np.sqrt(self.b + 1e-8), -10, 10)
        return torch.tensor(scaled, dtype=torch.float32)  # design


class Unchanged:
    def learn(self, x):
        pass

    def __call__(self, x):
        return x


def uniform(mean):
    return mean + torch.empty(mean.shape).uniform_(-0.5, 0.5)  # design


def rescaled(mean):
    return mean - 0.3 * (2 * torch.rand_like(mean) - 1)  # design


def from_a_distribution(mean):
    mean += Uniform(-0.1, 0.1).sample(mean.shape)  # design
    return mean


def in_both_passes(mean):
    return mean + 0.02 * torch.randn_like(mean)  # design


def from_numpy(mean):
    return torch.as_tensor(np.random.uniform(-1, 1, mean.shape)).float() + mean  # design


class Drifting:
    def __init__(self, copies):
        self.num_envs, self.rng = copies, np.random.default_rng(0)

    def reset(self):
        return torch.tensor(self.rng.normal(1, 2, (self.num_envs, 3)).astype("f"))

    def step(self, actions):
        return self.reset(), np.zeros(self.num_envs), np.zeros(self.num_envs, bool), {}


def train(
    normaliser, jitter=None, fault=None, learns="in the update", steps=4, copies=8, rollouts=1
):
    layers = {"dropout": nn.Dropout(0.2), "batch norm": nn.BatchNorm1d(16)}
    policy = mlp(3, 2, layers.get(fault, nn.Identity()))
    optimiser = torch.optim.Adam(policy.parameters(), 1e-3)
    acting = copy.deepcopy(normaliser) if fault == "a second normaliser" else normaliser
    actor = copy.deepcopy(policy) if fault == "a stale actor" else policy
    envs = Drifting(copies)
    obs = envs.reset()
    for _ in range(rollouts):
        rows = []
        for _ in range(steps):
            if learns == "at each step":
                normaliser.learn(obs)
            with torch.no_grad():
                mean = actor(obs if fault == "raw in the rollout" else acting(obs))
                law = Normal(jitter(mean) if jitter is in_both_passes else mean, 0.7)
                action = law.sample()
                kept = action.clamp(-1, 1) if fault == "clipped action" else action
                rows.append((obs, kept, law.log_prob(action).sum(1)))
            obs = envs.step(action)[0]
        seen, actions, old = map(torch.cat, zip(*rows, strict=True))
        old = old.roll(1) if fault == "wrong old values" else old
        seen = seen.roll(copies, 0) if fault == "observations a step late" else seen
        for chosen in torch.randperm(len(old)).chunk(2):
            x = seen[chosen]
            if learns == "in the update":
                normaliser.learn(x)
            mean = policy(x if fault == "raw in the update" else normaliser(x))
            law = Normal(jitter(mean) if jitter else mean, 0.8 if fault == "another σ" else 0.7)
            ratio = (law.log_prob(actions[chosen]).sum(1) - old[chosen]).exp()
            gain = torch.randn(len(chosen))
            optimiser.zero_grad()
            (-torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()).backward()
            optimiser.step()
    return policy


def only(report):
    (finding,) = report.findings
    assert finding.code == "ppo.ratio"
    return finding


NORMALISERS = [InPlace, Rebound, InNumpy]
FAULTS = ["dropout", "batch norm", "clipped action", "wrong old values", "another σ"]
FAULTS += ["observations a step late"]


@pytest.mark.parametrize("learns", ["in the update", "at each step"])
@pytest.mark.parametrize("kind", NORMALISERS)
def test_a_running_normaliser_gets_a_note_at_its_line(watched, kind, learns):
    report = watched(lambda: train(kind(), learns=learns, rollouts=2))
    assert (only(report).severity, "ppo.ratio" in report.checked) == ("note", True)
    assert "# design" in blamed(only(report))
    assert only(report).evidence["normaliser"] in only(report).message


@pytest.mark.parametrize("fault", [*FAULTS, "raw in the update", "raw in the rollout"])
@pytest.mark.parametrize(
    ("kind", "learns"), [(InPlace, "in the update"), (InNumpy, "at each step")]
)
def test_a_fault_beside_a_normaliser_is_still_an_error(watched, kind, learns, fault):
    finding = only(watched(lambda: train(kind(), fault=fault, learns=learns)))
    assert finding.severity == "error"
    says = {"dropout": "Dropout", "batch norm": "Batch normalisation"}
    assert says.get(fault, "should be 1") in finding.message


SQUASHES = {
    "symlog": lambda z: z.sign() * z.abs().log1p(),
    "tanh": torch.tanh,
    "asinh": torch.asinh,
    "asinh by hand": lambda z: (z + (z * z + 1).sqrt()).log(),
    "softsign": nn.functional.softsign,
    "hardtanh": lambda z: nn.functional.hardtanh(z, -2, 2),
    "two branches": lambda z: torch.where(z > 0, z.abs().log1p(), -z.abs().log1p()),
}


class Squashed:
    def __init__(self, normaliser, name):
        self.normaliser, self.learn, self.squash = normaliser, normaliser.learn, SQUASHES[name]

    def __call__(self, x):
        return self.squash(self.normaliser(x))


@pytest.mark.parametrize(
    ("kind", "name", "copies"),
    [
        *((Rebound, name, 8) for name in SQUASHES),
        (InPlace, "symlog", 1),
        *((InNumpy, name, 8) for name in ("symlog", "tanh", "asinh")),
    ],
)
def test_an_elementwise_function_may_follow_a_normaliser(watched, kind, name, copies):
    report = watched(lambda: train(Squashed(kind(), name), copies=copies, rollouts=2))
    assert (only(report).severity, "ppo.ratio" in report.checked) == ("note", True)


@pytest.mark.parametrize("fault", ["clipped action", "raw in the update"])
@pytest.mark.parametrize("kind", [Rebound, InNumpy])
def test_symlog_hides_no_fault(watched, kind, fault):
    assert only(watched(lambda: train(Squashed(kind(), "symlog"), fault=fault))).severity == "error"


def test_a_rollout_that_keeps_its_first_statistics_is_found_at_the_second(watched):
    finding = only(watched(lambda: train(InPlace(), fault="a second normaliser", rollouts=2)))
    assert (finding.severity, "keep their first" in finding.message) == ("error", True)
    finding = only(watched(lambda: train(InNumpy(), fault="raw in the rollout", rollouts=2)))
    assert finding.severity == "warning"


@pytest.mark.parametrize(("kind", "jitter"), [(Rebound, None), (Unchanged, uniform)])
def test_a_design_hides_no_actor_that_goes_stale(watched, kind, jitter):
    finding = only(watched(lambda: train(kind(), jitter, "a stale actor", rollouts=2)))
    assert (finding.severity, "stale" in finding.message) == ("warning", True)


def test_statistics_of_the_batch_alone_are_no_running_normaliser(watched):
    class OfTheBatch(Unchanged):
        def __call__(self, x):
            return (x - x.mean(0)) / (x.std(0) + 1e-8)

    assert only(watched(lambda: train(OfTheBatch()))).severity == "error"


@pytest.mark.parametrize("kind", [Rebound, InNumpy])
def test_a_rollout_too_long_to_score_again_is_listed_as_not_checked(watched, kind):
    report = watched(lambda: train(kind(), learns="at each step", steps=140, copies=1))
    assert only(report).severity == "note"
    assert ("ppo.ratio" in report.checked, "ppo.ratio" in report.not_checked) == (False, True)


@pytest.mark.parametrize("jitter", [uniform, rescaled, from_a_distribution, from_numpy])
def test_jitter_gets_a_note_at_its_line(watched, jitter):
    finding = only(watched(lambda: train(Unchanged(), jitter)))
    assert (finding.severity, "# design" in blamed(finding)) == ("note", True)


@pytest.mark.parametrize("fault", ["dropout", "clipped action", "wrong old values"])
def test_a_fault_beside_jitter_is_an_error(watched, fault):
    assert only(watched(lambda: train(Unchanged(), uniform, fault))).severity == "error"


def test_jitter_in_both_passes_is_listed_as_not_checked_and_hides_no_large_fault(watched):
    report = watched(lambda: train(InPlace(), in_both_passes))
    assert (only(report).severity, "ppo.ratio" in report.not_checked) == ("note", True)
    for fault in ("dropout", "wrong old values"):
        assert (
            only(watched(lambda f=fault: train(InPlace(), in_both_passes, f))).severity == "error"
        )


def test_an_offset_in_the_update_alone_is_no_jitter(watched):
    def offset(mean):
        return mean + torch.tensor(np.full(mean.shape, 0.2, "f"))

    assert only(watched(lambda: train(Unchanged(), offset))).severity == "error"


@settings(max_examples=3, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(NORMALISERS), st.integers(2, 5), st.integers(2, 6))
def test_both_designs_are_named_and_scoring_again_changes_nothing(watched, kind, steps, copies):
    weights = []

    def run():
        torch.manual_seed(0)
        policy = train(kind(), uniform, steps=steps, copies=copies)
        weights.append(nn.utils.parameters_to_vector(policy.parameters()).tolist())

    run()
    finding = only(watched(run))
    jitter = finding.evidence["jitter"]
    assert (finding.severity, "normaliser" in finding.evidence) == ("note", True)
    assert "uniform_" in linecache.getline(jitter["file"], jitter["line"])
    assert weights[0] == weights[1]


@pytest.mark.parametrize("fault", ["clipped action", "wrong old values"])
def test_a_single_environments_observation_is_not_taken_for_a_statistic(watched, fault):
    finding = only(watched(lambda: train(Unchanged(), fault=fault, steps=48, copies=1)))
    assert (finding.severity, "normaliser" in finding.evidence) == ("error", False)
