"""The jobs behind the Sampler and Randomness views."""

import pickle

import numpy as np
import pytest

from workbench.auditing.live import History, pool
from workbench.core.errors import SettingError
from workbench.core.job import start_job
from workbench.samplers.settings import TARGET_PRESETS, RandomnessSettings, SamplerSettings


def run_to(draws, kind, **values):
    job = start_job(kind.from_values({"device": "cpu", **values}))
    while job.draws < draws:
        job.advance()
    return job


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
    ],
)
def test_a_refusal_names_its_setting(kind, values, setting, message):
    with pytest.raises(SettingError, match=message) as caught:
        start_job(kind.from_values(values))
    assert caught.value.setting == setting
