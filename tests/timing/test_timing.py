"""Timings are fair, and are reported without being judged."""

import itertools
import json
import time

import numpy as np
import pytest

from workbench.core.errors import SettingError
from workbench.core.findings import Finding, Report
from workbench.core.job import start_job
from workbench.cuda.devices import cpu_backend
from workbench.samplers.categorical import Sampler
from workbench.timing import race
from workbench.timing.cases import READING, Contender, list_cases, measure
from workbench.timing.results import Comparison, Timing
from workbench.timing.settings import TimingSettings


def finish(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


class FakeClock:
    """A call costs what it says, and the first one of each much more."""

    label = "fake"

    def __init__(self):
        self.calls = []

    def seconds(self, work):
        before = len(self.calls)
        work()
        name = self.calls[-1]
        return (len(self.calls) - before) * {"a": 0.001, "b": 0.003}[name] + 7 * (
            name not in self.calls[:before]
        )


def test_contenders_are_interleaved_and_the_first_call_is_kept_apart():
    clock = FakeClock()
    contenders = [Contender(n, clock, lambda n=n: clock.calls.append(n)) for n in "ab"]
    a, b = finish(measure(contenders, rounds=4))
    assert (a.median, a.high, b.median) == pytest.approx((0.001, 0.001, 0.003))
    assert (a.first_call, b.first_call) == pytest.approx((7.001, 7.003))
    assert "".join(name for name, _ in itertools.groupby(clock.calls)) == "ab" + "ababa"


def test_every_timed_sampler_does_the_same_work():
    case = next(
        c for c in list_cases(TimingSettings(), cpu_backend()) if c.work == "Sample 10000×5"
    )
    for contender in (c for c in case.contenders() if c.name != READING):
        shares = np.bincount(np.asarray(contender.call()).ravel(), minlength=5)[:5] / 10_000
        np.testing.assert_allclose(shares, 0.2, atol=0.02, err_msg=contender.name)


def test_the_race_runs_both_learners_to_the_same_line(monkeypatch):
    monkeypatch.setattr(race, "SOLVED_RETURN", 25)
    ours, theirs = finish(race.race([0], cpu_backend()))
    assert (ours.contender, theirs.contender) == ("workbench", "Stable-Baselines3")
    assert min(ours.median, theirs.median) > 0
    monkeypatch.setattr(race, "SOLVED_RETURN", 501)
    with pytest.raises(race.UnsolvedError, match="did not reach 501 on seed 3"):
        finish(race._time_to_solve(itertools.islice(race._ours(3, cpu_backend()), 3), "ours", 3))


def test_too_large_a_sweep_is_refused_by_its_setting():
    with pytest.raises(SettingError, match=r"would need about .* limit") as caught:
        start_job(TimingSettings.from_values({"max_elements": 10**12}))
    assert caught.value.setting == "max_elements"


@pytest.mark.parametrize(("theirs", "words"), [(3.0, "3.0× faster"), (0.25, "4.0× slower")])
def test_a_comparison_says_which_way_it_went(theirs, words):
    timings = (Timing("", "CPU", seconds, seconds, seconds, seconds) for seconds in (1.0, theirs))
    assert Comparison("work", *timings).speed == words


def test_being_slower_than_a_rival_is_no_finding(monkeypatch):
    sample = Sampler.sample

    def slowly(self, probs):
        time.sleep(0.005)
        return sample(self, probs)

    monkeypatch.setattr(Sampler, "sample", slowly)
    job = start_job(TimingSettings(device="cpu", max_elements=30, rounds=3, cartpole=False))
    while not job.finished:
        job.advance()
    report = job.snapshot().report
    (comparison,) = report.data["comparisons"]
    assert comparison.keys() == {"work", "against", "ratio"}
    assert comparison["ratio"] < 1
    assert {finding.code for finding in report.findings} <= {"timing.busy"}


def test_a_stored_report_with_speed_goals_still_opens(cli, tmp_path):
    message = "Sample 2×5×3: 8.0× Categorical, short of the goal of 10×."
    missed = Finding("timing.slow", "warning", message)
    report = Report("bench", "built-in kernels", "cpu", [missed], ["timing.slow", "timing.busy"])
    row = {"work": "Sample 2×5×3", "against": "Categorical", "ratio": 8.0, "goal": 10}
    report.data = {"comparisons": [row], "results": []}
    (tmp_path / "old.json").write_text(json.dumps(report.to_dict()))
    done = cli("report", "old.json", "--out", "old.html")
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "old.html").read_text()
    assert "timing.slow" in page
    assert "short of the goal of 10" in page
