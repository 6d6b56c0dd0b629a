import random
from functools import partial

import numpy as np
import pytest
import torch

import workbench
from benchmarks.calibration import HEALTHY, alarm_limit, count_alarms
from tests.auditing import zoo
from workbench.samplers.catalogue import BROKEN, CONTINUOUS

ENOUGH = 2_000_000


def audit(subject, draws=ENOUGH, **options):
    return workbench.audit(subject, draws=draws, device="cpu", **options)


def errors(report):
    return [finding.code for finding in report.findings if finding.severity == "error"]


@pytest.mark.parametrize("name", BROKEN)
def test_each_gallery_fault_is_named_first(name):
    report = audit(name, 10**8 if name == "slight-bias" else 400_000)
    assert report.findings[0].code == BROKEN[name].code
    assert report.verdict == ("pass" if name == "unchecked" else "fail")


@pytest.mark.parametrize(
    ("subject", "options"),
    [
        *((name, {}) for name in ("workbench", "plain", *CONTINUOUS)),
        ("softsign", {"low": 0.9, "high": 1.1}),
        (zoo.categorical, {"dtype": torch.float64}),
        (zoo.multinomial, {"shape": (32, 8, 100)}),
        (zoo.gumbel_max, {}),
        (zoo.with_numpy, {}),
        (zoo.numpy_multinomial, {"numpy": True}),
        (zoo.masked_logits, {"logits": True, "mask": True}),
        (zoo.rounding_goes_to_the_last_possible, {}),
        (zoo.gaussian, {"kind": "gaussian"}),
        (partial(zoo.squashed, low=0, high=5), {"kind": "tanh", "low": 0, "high": 5}),
        (zoo.drifting, {"kind": "ou"}),
        (lambda mean, log_std: zoo.clipped(mean, log_std)[0], {"kind": "gaussian", "low": -1}),
    ],
)
def test_healthy_samplers_pass_and_say_what_could_have_been_missed(subject, options):
    report = audit(subject, **options)
    report.raise_for_errors()
    assert report.verdict == "pass"
    assert report.findings[-1].code == "audit.power"
    assert 0 < report.data["power"]["bias"] <= 0.01


@pytest.mark.parametrize(
    ("function", "options", "code", "words"),
    [
        (zoo.probs_as_logits, {}, "sampler.bias", "softmax applied twice"),
        (zoo.warm, {}, "sampler.bias", "a temperature of 1.2"),
        (zoo.rolled, {}, "sampler.bias", "shifted by one"),
        (zoo.first_environments_rows, {}, "sampler.bias", ""),
        (zoo.gumbel_with_the_wrong_sign, {}, "sampler.bias", ""),
        (zoo.skewed_uniform, {}, "sampler.bias", ""),
        (zoo.counts_from_one, {}, "sampler.out-of-range", ""),
        (zoo.clamps_to_the_last, {}, "sampler.impossible-action", "sum to 0.999"),
        (zoo.rarely_the_least_likely, {}, "sampler.impossible-action", ""),
        (zoo.forgets_the_mask, {"mask": True}, "sampler.impossible-action", "masked"),
        (lambda p: zoo.with_numpy(p + 0.01), {}, "sampler.impossible-action", "a uniform action"),
        (zoo.drops_small_probabilities, {}, "sampler.tail", "too seldom"),
        (zoo.half_precision_gumbel, {}, "sampler.tail", "Rare actions"),
        (zoo.reads_raw_memory, {}, "sampler.layout", "transposed view"),
        (zoo.logit_for_log_prob, {"logits": True}, "sampler.log-prob", ""),
        (zoo.one_uniform_per_environment, {}, "stream.duplicate", "all 64 agents"),
        (zoo.wraps_at_1024_agents, {}, "stream.duplicate", "4,500 threads share 3,072"),
        (zoo.reseeds, {}, "stream.frozen", ""),
        (zoo.seeds_with_environment_plus_step, {}, "stream.shifted", "1 draw earlier"),
        (zoo.counter_wraps, {}, "stream.serial", "every 256 draws"),
        (zoo.sticky, {}, "stream.serial", ""),
        (zoo.antithetic, {}, "stream.correlated", "i+64"),
        (zoo.common_noise, {}, "stream.correlated", ""),
        (zoo.lcg_seeded_by_index, {}, "stream.correlated", ""),
        (zoo.variance_for_deviation, {"kind": "gaussian"}, "sampler.bias", "deviation 0.4"),
        (zoo.drifting, {"kind": "ou", "dt": 0.01}, "sampler.bias", ""),
        (zoo.ignores_the_mean, {"kind": "gaussian"}, "sampler.bias", ""),
        (zoo.squashed, {"kind": "softsign", "low": -9, "high": 9}, "sampler.bias", ""),
        (zoo.truncated_noise, {"kind": "gaussian"}, "sampler.tail", ""),
        (zoo.one_noise_for_all_components, {"kind": "gaussian"}, "stream.duplicate", ""),
        (zoo.gaussian, {"kind": "gaussian", "low": -1}, "sampler.out-of-range", "outside"),
        (zoo.not_summed, {"kind": "gaussian"}, "sampler.log-prob", "not summed"),
        (zoo.clipped, {"kind": "gaussian", "low": -1}, "sampler.log-prob", "unclipped"),
        (partial(zoo.squashed, times=0), {"kind": "tanh"}, "sampler.log-prob", "is missing"),
        (partial(zoo.squashed, times=2), {"kind": "tanh"}, "sampler.log-prob", "is doubled"),
        (partial(zoo.drifting, theta=0.3), {"kind": "ou"}, "stream.serial", ""),
    ],
)
def test_one_cause_gives_one_leading_finding(function, options, code, words):
    report = audit(function, **options)
    assert errors(report) == [code], report
    assert words in report.findings[0].message, report


@pytest.mark.parametrize("alpha", [0.05, 0.01])
def test_false_alarms_stay_within_alpha(alpha):
    audits = 4 * len(HEALTHY)
    alarms = sum(
        count_alarms(subject, range(first, audits, len(HEALTHY)), alpha=alpha, draws=100_000)
        for first, subject in enumerate(HEALTHY)
    )
    assert alarms <= alarm_limit(audits, alpha)


def test_the_stated_power_is_real():
    bias = audit(zoo.with_numpy).data["power"]["bias"]

    def nudged(probs):
        """Moves that much between the two likeliest actions."""
        top = probs.topk(2).indices
        moved = torch.tensor([-bias, bias]) * (probs.shape[-1] == 4)
        return zoo.with_numpy(probs.scatter_add(-1, top, moved.expand(top.shape)))

    assert errors(audit(nudged)) == ["sampler.bias"]


def test_a_single_thread_still_meets_every_kind_of_row():
    def ends_at_the_last(probs):
        return zoo.pick(probs + (torch.arange(4) == 3) * 0.01, zoo.rand(probs))

    report = audit(ends_at_the_last, 10_000, shape=(1, 1, 4))
    assert errors(report)
    assert report.data["draws"] > 9000
    assert errors(audit(zoo.with_numpy, 10_000, shape=(1, 1, 4))) == []


def test_any_dlpack_array_is_read():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert errors(audit(lambda probs: Foreign(zoo.with_numpy(probs)), 10_000)) == []


def test_too_few_draws_are_inconclusive():
    report = audit(zoo.categorical, 50_000)
    assert (report.verdict, errors(report)) == ("inconclusive", [])
    assert "too few" in report.findings[-1].fix


def test_a_seed_repeats_the_audit_and_the_callers_generators_are_left_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    first, again, other = (audit(zoo.warm, 300_000, seed=seed).findings for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    assert before[2] == random.getstate()


def test_invalid_rows_give_only_a_warning():
    (finding, _) = audit(zoo.gumbel_max, 10_000).findings
    assert (finding.code, finding.severity) == ("sampler.bad-input", "warning")
    assert [f.code for f in audit(zoo.categorical, 10_000).findings] == ["audit.power"]


def test_a_report_raises_and_displays_as_text():
    report = audit("frozen-stream", 100_000)
    with pytest.raises(AssertionError, match=r"error stream\.frozen"):
        report.raise_for_errors()
    report.target = "<script>"
    assert "<script>" not in report._repr_html_()
