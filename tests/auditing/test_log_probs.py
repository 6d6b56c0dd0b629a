import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution
from torch.nn.functional import softplus, softsign

import workbench
from tests.auditing import zoo
from workbench.auditing.log_probs.judging import Mistake, check_log_probs
from workbench.auditing.settings import AuditSettings
from workbench.auditing.subjects.opening import open_subject
from workbench.cuda.devices import choose_device
from workbench.cuda.seeds import seeded

SCALED = {"low": -1, "high": 5}
LOG_3 = math.log(3)


def judge(function, size=(8, 64, 5), seed=0, **options):
    settings = AuditSettings.from_values({"own": "a function", "device": "cpu", **options})
    with seeded(seed):
        return open_subject(settings, choose_device("cpu"), function).check_log_probs(*size)


def stable(u, _):
    return 2 * (math.log(2) - u - softplus(-2 * u))


def normal(u, mean, std):
    return Normal(mean, std, validate_args=False).log_prob(u)


def policy(term=stable, density=normal, total=lambda x: x.sum(-1), squash=torch.tanh, **bounds):
    """Returns a squashed Gaussian that is right but for the parts which are given."""
    low, high = bounds.get("low", -1), bounds.get("high", 1)

    def sample(mean, log_std):
        u = mean + log_std.exp() * torch.randn_like(mean)
        y = squash(u)
        return low + (high - low) * (y + 1) / 2, total(density(u, mean, log_std.exp()) - term(u, y))

    return sample


def inverting(limit):
    def density(u, mean, std):
        again = u.tanh().clamp(-limit, limit).atanh()
        return normal(again, mean, std) - stable(again, None)

    return policy(lambda u, y: 0, density)


def transformed(mean, log_std, cache_size=1):
    transform = TanhTransform(cache_size=cache_size)
    distribution = TransformedDistribution(Normal(mean, log_std.exp()), [transform])
    actions = distribution.rsample()
    return actions, distribution.log_prob(actions).sum(-1)


def by_hand(u, mean, std):
    return -0.5 * ((u - mean) / std) ** 2 - std.log() - 0.5 * math.log(math.tau)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (policy(), {}),
        (policy(density=by_hand), {}),
        (policy(lambda u, y: (1 - y**2 + 1e-7).log()), {}),
        (policy(lambda u, y: ((1 - y**2).clamp(0, 1) + 1e-6).log()), {}),
        (policy(lambda u, y: (1 - y.clamp(-0.995, 0.995) ** 2).log()), {}),
        (policy(lambda u, y: -2 * u.cosh().log()), {}),
        (policy(lambda u, y: (3 * (1 - y**2) + 1e-6).log(), **SCALED), SCALED),
        (policy(**SCALED), SCALED),
        (lambda mean, log_std: policy()(mean.clamp(-2, 2), log_std.clamp(-5, 2)), {}),
        (transformed, {}),
        (policy(lambda u, y: -2 * u.abs().log1p(), squash=softsign), {"kind": "softsign"}),
    ],
)
def test_the_usual_sound_forms_pass_also_where_they_saturate(function, options, dtype):
    assert judge(function, **{"kind": "tanh", "dtype": dtype} | options) is None


@pytest.mark.parametrize(
    ("function", "options", "cause", "words"),
    [
        (policy(lambda u, y: 0), {}, "squash-missing", "is missing"),
        (policy(lambda u, y: 2 * stable(u, y)), {}, "squash-doubled", "is doubled"),
        (policy(lambda u, y: LOG_3 - stable(u, y), **SCALED), SCALED, "squash-negated", "sign"),
        (policy(lambda u, y: (1 - y.tanh() ** 2 + 1e-7).log()), {}, "squashed-twice", "twice"),
        (policy(lambda u, y: (1 - u**2).log()), {}, "squash-argument", "raw action"),
        (policy(lambda u, y: stable(u, y).mean(-1, True) / 3), {}, "squash-averaged", "averaged"),
        (policy(lambda u, y: 1 - y**2), {}, "squash-formula", "logarithm"),
        (policy(squash=softsign), {"kind": "softsign"}, "squash-formula", "tanh's"),
        (policy(lambda u, y: 0, squash=softsign), {"kind": "softsign"}, "squash-missing", ""),
        (
            policy(lambda u, y: -u.abs().log1p(), squash=softsign),
            {"kind": "softsign"},
            "squash-halved",
            "",
        ),
        (policy(total=lambda x: x.sum(-1) - LOG_3, **SCALED), SCALED, "scale", "counted once"),
        (policy(lambda u, y: stable(u, y) - LOG_3, **SCALED), SCALED, "scale", "wrong sign"),
        (policy(lambda u, y: stable(u, y) + math.log(2)), {}, "scale", "high − low"),
        (policy(total=lambda x: x.sum(-1) + 0.4), {}, "constant", "+0.4"),
        (policy(total=lambda x: x.mean(-1)), {}, "averaged", "not summed"),
        (policy(total=lambda x: x.sum(-1).exp()), {}, "no-logarithm", ""),
        (policy(density=lambda u, m, s: normal(u, m, s) + s.log()), {}, "log-std", "left out"),
        (policy(density=lambda u, m, s: normal(u, m, s) + 0.9189), {}, "two-pi", "left out"),
        (policy(density=lambda u, m, s: normal(u, m, s**2)), {}, "variance", "variance is used"),
        (policy(density=lambda u, m, s: normal(u.tanh(), m, s)), {}, "density-of-action", ""),
        (
            policy(lambda u, y: 0, lambda u, m, s: normal(u, m, s.sqrt()), squash=torch.clone),
            {"kind": "gaussian"},
            "variance",
            "σ is used for the variance",
        ),
        (policy(lambda u, y: (1 - y**2).log()), {}, "saturated", "rounds to ±1"),
        (policy(lambda u, y: (1 - y**2).log()), {"dtype": "float64"}, "saturated", "±20"),
        (partial(transformed, cache_size=0), {}, "saturated", "atanh"),
        (inverting(1 - 1e-6), {}, "saturated-inverse", "inverting tanh"),
        (inverting(0.999), {}, "saturated-inverse", "about ±3."),
        (inverting(1 - 1e-12), {"dtype": "float64"}, "saturated-inverse", "about ±14"),
        # No cause is better than a wrong one.
        (policy(lambda u, y: (1 - y**2).log().nan_to_num(0, 0, 0)), {}, None, "saturates"),
        (policy(lambda u, y: 0, lambda u, m, s: normal(u, m, s**2)), {}, None, ""),
        (policy(density=lambda u, m, s: normal(torch.normal(m, s), m, s)), {}, None, ""),
    ],
)
def test_a_wrong_density_has_its_cause_named(function, options, cause, words):
    finding = judge(function, **{"kind": "tanh"} | options)
    assert (finding.code, finding.evidence["cause"]) == ("sampler.log-prob", cause), finding
    assert words in finding.message


@pytest.mark.parametrize(
    ("scores", "cause", "words"),
    [
        (lambda x: x.exp(), "no-logarithm", ""),
        (lambda x: x / math.log(2), "base", "base 2"),
        (lambda x: x.roll(1, -1), "wrong-action", "previous"),
        (lambda x: x.exp().log_softmax(-1), "softmax-twice", ""),
        (lambda x: x.log_softmax(1), "wrong-axis", "agents"),
        (lambda x: x - x.amax(-1, True), "unnormalised", "less the largest"),
        (lambda x: x / 0.7, "unnormalised", "0.7"),
        (lambda x: (x / 0.7).log_softmax(-1), "temperature", "a temperature of 0.7"),
        (lambda x: x + 0.1, "constant", "+0.1"),
        (lambda x: x + torch.rand(x.shape), None, ""),
        (lambda x: x * torch.nan, None, "nan"),
    ],
)
def test_a_wrong_categorical_log_probability_has_its_cause_named(scores, cause, words):
    def sample(logits):
        actions = Categorical(logits=logits).sample()
        return actions, scores(logits).gather(-1, actions[..., None])

    finding = judge(sample, (8, 16, 5), logits=True)
    assert finding.evidence["cause"] == cause, finding
    assert words in finding.message


@given(seed=st.integers(0, 2**32), size=st.tuples(*[st.integers(1, 4)] * 2))
def test_with_few_draws_there_is_no_false_alarm_and_no_wrong_cause(seed, size):
    assert judge(policy(), (*size, 0), seed, kind="tanh") is None
    finding = judge(policy(lambda u, y: 0), (*size, 0), seed, kind="tanh")
    assert finding is None or finding.evidence["cause"] in (None, "squash-missing")


def test_no_cause_is_named_if_two_fit_that_differ():
    right = -np.arange(8.0)[None]
    mistakes = [Mistake("a", "a", right + 0.992), Mistake("b", "b", right + 1.008)]
    assert check_log_probs(right + 1, [right], mistakes[:1], 0.01).evidence["cause"] == "a"
    assert check_log_probs(right + 1, [right], mistakes, 0.01).evidence["cause"] is None


def test_an_audit_reports_saturation_at_the_samplers_definition():
    report = workbench.audit(inverting(1 - 1e-6), kind="tanh", draws=400_000, device="cpu")
    assert [(f.code, f.where.file) for f in report.findings] == [("sampler.log-prob", __file__)]


def takes_std(mean, std):
    actions = mean + std * torch.randn_like(mean)
    return actions, by_hand(actions, mean, std).sum(-1)


def validates_std(mean, std):
    return Normal(mean, std).sample().tanh()


@pytest.mark.parametrize(("function", "kind"), [(takes_std, "gaussian"), (validates_std, "tanh")])
def test_a_sampler_that_takes_std_is_told_the_option_and_passes_with_it(function, kind):
    audit = partial(workbench.audit, function, kind=kind, device="cpu")
    (finding,) = audit(draws=400_000).findings
    assert "--std" in finding.message
    assert finding.evidence["cause"] == "log-std-as-std"
    assert audit(draws=1_000_000, std=True).verdict == "pass"


def test_the_second_argument_is_blamed_only_if_the_draws_show_it():
    audit = partial(workbench.audit, kind="gaussian", draws=400_000, device="cpu")
    assert "leave out --std" in audit(zoo.gaussian, std=True).findings[0].fix
    for function in (zoo.variance_for_deviation, lambda mean, _: Normal(mean, 0.4).sample()):
        assert "--std" not in audit(function).findings[0].message
