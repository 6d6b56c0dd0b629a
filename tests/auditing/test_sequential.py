"""The bounds must hold however often, and however long, they are watched."""

import numpy as np
import pytest
from scipy import stats

from workbench.auditing.statistics.count_bounds import count_limit, count_surprise, frequency_band
from workbench.auditing.statistics.sequential import sum_limit


@pytest.mark.parametrize("p", [0.5, 0.03, 0.0005])
def test_the_exact_chance_of_ever_leaving_the_band_is_below_alpha(p):
    alpha, inside = 0.05, np.ones(1)
    for draws in range(1, 4000):
        inside = np.convolve(inside, [1 - p, p])
        inside[count_surprise(np.arange(draws + 1), draws, p) >= count_limit(draws, alpha)] = 0
    assert 0 < 1 - inside.sum() < alpha


def test_far_more_than_an_hour_of_watching_keeps_the_promise_where_a_fixed_test_does_not():
    random, alpha, runs = np.random.default_rng(0), 0.05, 2000
    counts, draws = np.zeros(runs), 0
    sequential, fixed = np.zeros(runs, bool), np.zeros(runs, bool)
    while draws < 1e12:
        more = 1 + draws // 100
        counts, draws = counts + random.binomial(more, 0.3, runs), draws + more
        sequential |= count_surprise(counts, draws, 0.3) >= count_limit(draws, alpha)
        fixed |= np.abs(counts - 0.3 * draws) > stats.norm.isf(alpha / 2) * np.sqrt(0.21 * draws)
    assert sequential.mean() <= alpha
    assert fixed.mean() > 0.5


def test_sums_stay_within_their_limit():
    random, alpha = np.random.default_rng(0), 0.05
    sums, variance, crossed = np.zeros(4000), 0, np.zeros(4000, bool)
    while variance < 1e12:
        more = 1 + variance // 100
        sums, variance = sums + random.normal(0, more**0.5, 4000), variance + more
        crossed |= np.abs(sums) >= sum_limit(variance, alpha)
    assert alpha / 3 < crossed.mean() <= alpha


def test_the_drawn_band_is_the_tested_one():
    expected_probs, draws, alpha = np.array([0.5, 0.01, 0.9]), 10_000, 0.001
    for edge in frequency_band(expected_probs, draws, alpha):
        surprise = count_surprise(edge * draws, draws, expected_probs)
        np.testing.assert_allclose(surprise, count_limit(draws, alpha), rtol=1e-6)
    assert np.array(frequency_band([0, 1], draws, alpha)).tolist() == [[0, 1], [0, 1]]


def test_float32_rounding_is_never_bias():
    assert count_surprise(0, 10**14, 1e-9) == 0
    assert count_surprise(10**14 * float(np.float32(0.1)), 10**14, 0.1) == 0
