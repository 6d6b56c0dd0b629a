import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest

from workbench.auditing.live import History, pool
from workbench.core.errors import SettingError
from workbench.core.job import start_job
from workbench.cuda.devices import cpu_target
from workbench.engine import worker
from workbench.engine.messages import Request
from workbench.learn.ppo.settings import TrainSettings
from workbench.samplers.settings import TARGET_PRESETS, RandomnessSettings, SamplerSettings
from workbench.timing import race
from workbench.timing.cases import READING, Contender, list_cases, measure
from workbench.timing.settings import TimingSettings


def run_to(draws, kind, **values):
    job = start_job(kind.from_values({"device": "cpu", **values}))
    while job.draws < draws:
        job.advance()
    return job


def finish(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


@pytest.mark.parametrize("kind", [SamplerSettings, RandomnessSettings, TrainSettings])
def test_a_worker_keeps_nothing_of_a_job_that_was_replaced_or_dropped(kind):
    jobs, remains = {}, []
    for seed in range(2):
        settings = kind(seed=seed, device="cpu")
        worker._answer(jobs, Request(0, settings=settings))
        snapshot = worker._answer(jobs, Request(0, advance=True)).snapshot
        parts = [settings, snapshot, jobs[0].job, *vars(jobs[0].job).values()]
        remains += [weakref.ref(part) for part in parts if is_the_jobs_own(part)]
    worker._answer(jobs, Request(0, drop=True))
    del settings, snapshot, parts
    gc.collect()
    assert len(remains) >= 8
    assert [part() for part in remains if part() is not None] == []


def is_the_jobs_own(part):
    """All jobs share the compiled kernels and their device."""
    home = type(part).__module__
    ours = home.startswith("workbench.") and not home.startswith("workbench.cuda")
    return (ours and hasattr(part, "__weakref__")) or isinstance(part, np.ndarray)


def test_the_default_table_passes_once_there_are_enough_draws():
    assert run_to(100, SamplerSettings).snapshot().report.verdict == "inconclusive"
    snapshot = run_to(100_000, SamplerSettings).snapshot((1, 2))
    assert snapshot.report.verdict == "pass"
    assert snapshot.bars.expected_probs.tolist() == [0.5, 0.5, 0]
    assert snapshot.bars.counts[2] == 0
    assert (snapshot.bars.low <= snapshot.bars.seen).all()
    assert (snapshot.bars.seen <= snapshot.bars.high).all()
    ratios = snapshot.errors * np.sqrt(snapshot.error_draws) / snapshot.error_at_one_draw
    assert 0.6 < np.median(ratios) < 1.5


@pytest.mark.parametrize("preset", TARGET_PRESETS.values(), ids=range(len(TARGET_PRESETS)))
@pytest.mark.parametrize("sampler", ["workbench", "shared-stream"])
def test_histograms_cannot_tell_a_shared_stream_from_a_healthy_one(preset, sampler):
    job = run_to(300, SamplerSettings, sampler=sampler, **preset)
    assert job.snapshot().report.findings == []


@pytest.mark.parametrize("seed", range(5))
def test_the_randomness_job_can(seed):
    broken = run_to(200, RandomnessSettings, sampler="shared-stream", seed=seed).snapshot()
    (finding,) = broken.report.findings
    assert finding.code == "stream.duplicate"
    assert finding.evidence == {"distinct_streams": 8, "threads": 64}
    assert np.array_equal(broken.raster[:8], broken.raster[8:16])
    assert run_to(30_000, RandomnessSettings, seed=seed).snapshot().report.verdict == "pass"


def test_the_spread_of_ours_and_numpys_meets_the_theory():
    snapshot = run_to(10_000, RandomnessSettings, agents=5).snapshot()
    assert snapshot.expected_spread == pytest.approx(1.0)  # 1.25 × 4/5
    assert [snapshot.spreads[-1], snapshot.numpy_spreads[-1]] == pytest.approx([1, 1], abs=0.01)


def test_snapshots_stay_small_however_large_the_job():
    jobs = [
        run_to(2, SamplerSettings, envs=300, agents=2000),
        run_to(2, SamplerSettings, table="1 " * 65_536),
        run_to(2, RandomnessSettings, envs=2, agents=1500),
    ]
    assert all(len(pickle.dumps(job.snapshot((10**6, 10**6)))) < 500_000 for job in jobs)


def test_history_stays_short_and_ends_at_the_newest():
    history = History(2)
    for draws in range(1, 200_000):
        history.add(draws, -draws)
    assert history.columns().shape[1] < 250
    assert history.columns()[:, -1].tolist() == [199_999, -199_999]


def test_pooling_keeps_a_single_bad_cell_and_its_place():
    matrix = np.random.default_rng(0).random((1000, 333))
    matrix[999, 170] = -9
    pooled = pool(matrix, 48)
    at = np.unravel_index(pooled.values.argmin(), pooled.values.shape)
    assert (pooled.values[at], pooled.rows[at], pooled.columns[at]) == (-9, 999, 170)
    assert max(pooled.values.shape) <= 48


@pytest.mark.parametrize(
    ("kind", "values", "setting", "message"),
    [
        (SamplerSettings, {"envs": 10**9, "agents": 10**6}, "envs", "would need about .* limit"),
        (SamplerSettings, {"agents": 2**21}, "agents", "this view's limit is 8,388,608"),
        (SamplerSettings, {"table": "1 " * 65_537}, "table", "the limit is 65,536"),
        (SamplerSettings, {"table": "(1, -1)"}, "table", "the probability -1"),
        (RandomnessSettings, {"agents": 10**6}, "agents", "would need about .* limit"),
        (RandomnessSettings, {"envs": 513}, "envs", "this view's limit is 4,096"),
        (TimingSettings, {"max_elements": 10**12}, "max_elements", "would need about .* limit"),
    ],
)
def test_a_refusal_names_its_setting(kind, values, setting, message):
    with pytest.raises(SettingError, match=message) as caught:
        start_job(kind.from_values(values))
    assert caught.value.setting == setting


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
    case = next(c for c in list_cases(TimingSettings(), cpu_target()) if c.work == "Sample 10000×5")
    for contender in (c for c in case.contenders() if c.name != READING):
        shares = np.bincount(np.asarray(contender.call()).ravel(), minlength=5)[:5] / 10_000
        np.testing.assert_allclose(shares, 0.2, atol=0.02, err_msg=contender.name)


def test_the_race_runs_both_learners_to_the_same_line(monkeypatch):
    monkeypatch.setattr(race, "SOLVED_RETURN", 25)
    ours, theirs = finish(race.race([0], cpu_target()))
    assert (ours.contender, theirs.contender) == ("workbench", "Stable-Baselines3")
    assert min(ours.median, theirs.median) > 0
    monkeypatch.setattr(race, "SOLVED_RETURN", 501)
    with pytest.raises(race.UnsolvedError, match="did not reach 501 on seed 3"):
        finish(race._time_to_solve(itertools.islice(race._ours(3, cpu_target()), 3), "ours", 3))
