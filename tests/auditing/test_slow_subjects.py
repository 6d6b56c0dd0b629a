"""Audits of slow samplers. Time is a clock that only the samplers move, so no test waits."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import workbench
from tests.auditing import zoo
from workbench.auditing import effort, live
from workbench.auditing.chosen_uniforms import search
from workbench.core.job import start_job
from workbench.samplers.settings import RandomnessSettings, SamplerSettings


@pytest.fixture
def slowed(monkeypatch):
    """Audits a function as if it drew `rate` rows a second. Returns the report and the calls."""

    def audit(function, rate, overhead=0.0, **options):
        calls, now = [], [1.0]

        def clock():
            now[0] += 1e-7
            return now[0]

        def slow(*inputs):
            calls.append(overhead + inputs[0][..., 0].numel() / rate)
            now[0] += calls[-1]
            return function(*inputs)

        for module in (effort, search):
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=clock))
        return workbench.audit(slow, device="cpu", **options), calls

    return audit


def errors(report):
    return [finding.code for finding in report.findings if finding.severity == "error"]


def uniforms_of_one_block(probs):
    """Every block of 256 rows gets the same numbers."""
    uniforms = torch.rand(256)[torch.arange(probs[..., 0].numel()) % 256]
    return zoo.pick(probs, uniforms.view(probs.shape[:2]))


def rows_of_one_block(probs):
    rows = probs.flatten(0, 1)
    return zoo.with_numpy(rows[torch.arange(len(rows)) % 256].view(probs.shape))


@pytest.mark.parametrize(
    ("rate", "overhead"), [(30, 0), (100, 0), (2000, 0), (16_000, 0), (1e7, 0.05), (1e7, 0.4)]
)
def test_it_keeps_to_the_time_in_short_calls(slowed, rate, overhead):
    report, calls = slowed(zoo.with_numpy, rate, overhead)
    assert errors(report) == []
    # The search with chosen uniforms, and each probe's first call, come on top.
    assert 9 < sum(calls) < (13 if rate >= 2000 and overhead < 0.1 else 24)
    assert max(calls) < 1.1


@pytest.mark.parametrize(
    ("function", "rate", "overhead", "options"),
    [
        (zoo.with_numpy, 2000, 0, {}),
        (zoo.with_numpy, 16_000, 0, {}),
        (zoo.with_numpy, 1e7, 0.4, {}),
        (zoo.with_numpy, 16_000, 0, {"shape": (16, 16, 6)}),
        (zoo.gaussian, 1000, 0, {"kind": "gaussian"}),
    ],
)
def test_the_seconds_that_it_asks_for_are_enough(slowed, function, rate, overhead, options):
    report, _ = slowed(function, rate, overhead, **options)
    seconds = report.data["enough"]["seconds"]
    assert report.verdict == "inconclusive"
    assert f"--seconds {seconds} should be enough" in report.reason
    assert slowed(function, rate, overhead, seconds=seconds, **options)[0].verdict == "pass"


@pytest.mark.parametrize("rate", [28_000, 50_000, 300_000])
def test_a_quarter_of_a_million_draws_give_a_pass(slowed, rate):
    report, _ = slowed(zoo.with_numpy, rate, overhead=0.001)
    assert report.verdict == "pass"
    assert ("of the row drawn most" in report.findings[-1].message) == (rate < 200_000)


def test_the_power_that_is_stated_for_one_row_is_real():
    bias = workbench.audit(zoo.with_numpy, draws=300_000).data["power"]["bias"]

    def nudged(probs):
        top = probs.topk(2).indices
        moved = torch.tensor([-bias, bias]) * (probs.shape[-1] == 4)
        return zoo.with_numpy(probs.scatter_add(-1, top, moved.expand(top.shape)))

    assert bias <= 0.01
    assert errors(workbench.audit(nudged, draws=300_000)) == ["sampler.bias"]


@pytest.mark.parametrize(
    ("function", "rate", "codes"),
    [
        (zoo.reseeds, 100, ["stream.frozen"]),
        (zoo.one_uniform_per_environment, 100, ["stream.duplicate"]),
        (zoo.seeds_with_environment_plus_step, 300, ["stream.shifted"]),
        (uniforms_of_one_block, 2000, ["stream.duplicate"]),
        (zoo.wraps_at_1024_agents, 16_000, ["stream.duplicate"]),
        (zoo.counts_from_one, 100, ["sampler.out-of-range"]),
        (zoo.probs_as_logits, 300, ["sampler.bias", "sampler.impossible-action"]),
        (zoo.warm, 16_000, ["sampler.bias"]),
        (zoo.first_environments_rows, 100, ["sampler.bias", "sampler.impossible-action"]),
        (rows_of_one_block, 2000, ["sampler.bias", "sampler.impossible-action"]),
        (zoo.drops_small_probabilities, 16_000, ["sampler.tail"]),
    ],
)
def test_gross_faults_are_still_caught(slowed, function, rate, codes):
    report, calls = slowed(function, rate)
    assert errors(report)[0] in codes, report
    assert sum(calls) < 17


def test_a_check_without_power_is_not_listed_as_checked(slowed):
    report, _ = slowed(zoo.with_numpy, 1e9, 0.6, shape=(512, 256, 4))
    assert {"stream.frozen", "stream.duplicate"} <= report.not_checked.keys()
    assert report.data["power"]["bias"] < 0.01
    assert report.verdict == "inconclusive"
    report, _ = slowed(zoo.with_numpy, 30)
    assert {"sampler.tail", "sampler.bias"} <= report.not_checked.keys()
    assert not report.not_checked.keys() & set(report.checked)


@pytest.mark.parametrize("draws", [2000, 200_000, 400_000])
def test_draws_have_a_floor_and_do_not_depend_on_the_speed(slowed, draws):
    (slow, calls), (fast, _) = (slowed(zoo.with_numpy, rate, draws=draws) for rate in (1, 1e9))
    assert slow.findings == fast.findings
    assert 0.95 * max(draws, 300_000) < sum(calls) < 450_000
    assert slow.verdict == ("pass" if draws > 300_000 else "inconclusive")
    enough = slow.data.get("enough") or {"draws": draws}
    assert workbench.audit(zoo.with_numpy, **enough).verdict == "pass"


def test_false_alarms_stay_within_alpha_with_few_draws(slowed):
    rates = np.geomspace(50, 3000, 40).astype(int).tolist()
    reports = [slowed(zoo.with_numpy, rate, seed=rate, alpha=0.05)[0] for rate in rates]
    assert sum(report.verdict == "fail" for report in reports) <= 2


@pytest.mark.parametrize("kind", [SamplerSettings, RandomnessSettings])
def test_a_live_view_makes_one_slow_call_at_a_time_and_says_why_it_is_slow(monkeypatch, kind):
    clock = SimpleNamespace(perf_counter=itertools.count(step=2).__next__)
    monkeypatch.setattr(live, "time", clock)
    job = start_job(kind.from_values({"device": "cpu"}))
    for _ in range(20):
        job.advance()
    assert job.draws == 20
    assert "Each call takes 2 s" in job.snapshot().report.reason
