import numpy as np
import pytest

from workbench.auditing.statistics.frequencies import Frequencies

EXPECTED_PROBS = np.tile([0.2, 0.0, 0.5, 0.3], (64, 64, 1))


def frequencies(actual=EXPECTED_PROBS, draws=100_000):
    counts = np.random.default_rng(0).multinomial(draws, actual)
    return Frequencies(counts, np.zeros((64, 64), dtype=np.int64), EXPECTED_PROBS, draws)


@pytest.mark.parametrize("draws", [0, 1, 10, 100_000, 10**11])
def test_thousands_of_healthy_threads_pass(draws):
    assert frequencies(draws=draws).findings() == []


def test_one_biased_thread_among_thousands_is_named():
    actual = EXPECTED_PROBS.copy()
    actual[40, 7] = [0.215, 0, 0.49, 0.295]
    (finding,) = frequencies(actual).findings()
    assert (finding.code, finding.where.index) == ("sampler.bias", (40, 7, 0))
    assert finding.evidence["threads"] == 1


def test_one_impossible_action_fails():
    seen = frequencies()
    seen.counts[3, 5, 1] += 1
    (finding,) = seen.findings()
    assert (finding.code, finding.where.index) == ("sampler.impossible-action", (3, 5, 1))


def test_a_bias_that_also_fills_the_zeros_is_named_as_their_cause():
    expected_probs = np.array([[[0.5, 0, 0.5], [0.8, 0.1, 0.1]]])
    seen = Frequencies(
        np.full((1, 2, 3), 1000), np.zeros((1, 2), dtype=np.int64), expected_probs, 3000
    )
    assert [finding.code for finding in seen.findings()] == ["sampler.bias"]


def test_one_stray_fails():
    seen = frequencies()
    seen.strays[9, 2] = 1
    (finding,) = seen.findings()
    assert (finding.code, finding.where.index) == ("sampler.out-of-range", (9, 2))


def test_threads_that_share_a_stream_are_not_called_biased():
    seen = frequencies()
    seen.counts[:] = seen.counts[0, 0]
    assert seen.findings() == []


def test_the_widest_band_covers_every_difference():
    seen = frequencies()
    assert np.abs(seen.counts / seen.draws - EXPECTED_PROBS).max() < seen.widest_band() < 0.012
    assert frequencies(draws=1).widest_band() == pytest.approx(0.8)
