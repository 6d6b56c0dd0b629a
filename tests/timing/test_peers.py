"""The heavy peers do the same work as ours, so timing them is fair."""

import numpy as np
import pytest

from workbench.timing import peers
from workbench.timing.job import TimingJob
from workbench.timing.settings import BenchSettings


def needs_peers(test):
    return pytest.mark.peers(pytest.mark.skipif(bool(peers.missing()), reason="no peers")(test))


@needs_peers
def test_jax_draws_afresh_from_the_table():
    row = np.array([0.1, 0, 0.6, 0.3], np.float32)
    calls = peers.samplers(np.tile(row, (20_000, 1)), seed=0)
    assert len(calls) == 2
    for call in calls.values():
        first, second = np.asarray(call()), np.asarray(call())
        np.testing.assert_allclose(np.bincount(first) / len(first), row, atol=0.015)
        assert (first != second).mean() > 0.4


@needs_peers
def test_the_cartpoles_move_as_they_are_pushed():
    pushes = np.tile([0, 1], (3, 8))
    calls = peers.cartpoles(pushes, seed=0)
    for call, observed in (
        (calls[peers.GYMNAX], np.asarray),
        (calls[peers.ENVPOOL], lambda r: r[0]),
    ):
        speeds = [observed(call())[:, 1] for _ in range(2)]
        np.testing.assert_allclose(speeds[1] - speeds[0], 0.39 * pushes[0] - 0.195, atol=0.01)


def test_missing_peers_are_left_out_and_named(monkeypatch):
    monkeypatch.setattr(peers, "_installed", lambda name: False)
    small = {"max_elements": 64, "rounds": 3, "audit": False, "ppo_seeds": 0, "device": "cpu"}
    job = TimingJob(BenchSettings.from_values(small))
    while not job.finished:
        job.advance()
    snapshot = job.snapshot()
    assert [t.contender for t in snapshot.results[-1].timings] == ["workbench", "Gymnasium"]
    assert "jax, gymnax, envpool" in snapshot.report.not_checked["timing.peers"]
    assert "pip install envpool gymnax jax" in snapshot.report.not_checked["timing.peers"]
