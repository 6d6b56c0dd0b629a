"""Weak dependence that follows a pattern, found by pooling all threads.

`symbols` is [draws, envs, agents], and uniform over `width` values if the sampler is healthy.
A biased sampler is not accused here: each test must also hold against what bias explains.
"""

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.statistics.frequencies import worst_index
from workbench.auditing.statistics.sequential import count_limit, count_surprise, sum_limit
from workbench.auditing.statistics.streams import CORRELATED_FIX, LAGS, SERIAL_FIX, scores
from workbench.core.findings import Finding

Symbols = NDArray[np.integer]


def pooled_bound(symbols: Symbols, alpha: float) -> float:
    """The correlation that chance allows, for a pattern that all threads share."""
    return sum_limit(symbols.size, alpha / _patterns(symbols)) / symbols.size


def find_pooled_correlation(symbols: Symbols, width: int, alpha: float) -> Finding | None:
    """Sums x[t, i] x[t + lag, i + offset] over t and i, for every offset at once."""
    x = scores(width).astype(np.float32)[symbols.reshape(len(symbols), -1)]
    draws, threads = x.shape
    lags = min(LAGS, draws - 1)
    padded = (_smooth(draws + lags), _smooth(2 * threads - 1))
    spectrum = np.fft.rfft2(x, padded)
    by_lag = np.fft.ifft(spectrum * spectrum.conj(), axis=0)[: lags + 1]
    offsets = np.arange(1 - threads, threads)
    sums = np.fft.irfft(by_lag, padded[1], axis=1)[:, offsets]
    terms = np.outer(draws - np.arange(lags + 1), threads - np.abs(offsets))
    squares = float(sums[0, threads - 1])
    # What the threads' own means explain: the average over all pairs of different moments.
    totals = np.fft.irfft(np.abs(spectrum[0]) ** 2, padded[1])[offsets]
    from_means = (totals - sums[0]) / max(1, draws * (draws - 1))
    centred = sums - np.outer(draws - np.arange(lags + 1), from_means)
    excess = np.minimum(np.abs(sums), np.abs(centred))
    excess[0, :threads] = 0  # each draw with itself, and the mirror image of the rest
    limit = sum_limit(squares, alpha / _patterns(symbols)) * max(1, squares / x.size) ** 0.5
    lag, column = at = worst_index(excess)
    if excess[at] < limit:
        return None
    value = float(sums[at] / terms[at])
    return _finding(
        lag, int(offsets[column]), f"have correlation {value:+.3g}", {"correlation": value}
    )


def find_pooled_table(symbols: Symbols, width: int, alpha: float) -> Finding | None:
    """Dependence of any form on the last two draws, or on the next agent or environment."""
    series = symbols.reshape(len(symbols), -1).astype(np.uint8)
    pairs = {(lag, 0): (series[:-lag], series[lag:]) for lag in (1, 2)}
    pairs |= {(0, n): (series[:, :-n], series[:, n:]) for n in (1, symbols.shape[2])}
    worst: tuple[float, int, int] = (0.0, 0, 0)
    for (lag, offset), (given, drawn) in pairs.items():
        if not given.size:
            continue
        table = _table(given, drawn, width)
        trials = table.sum(1, keepdims=True)
        # Threads with different biases seem dependent too, but no less so far apart in time.
        distant = _table(given, np.roll(drawn, len(drawn) // 2, 0), width) + 0.5
        against = (1 / width, distant / distant.sum(1, keepdims=True))
        surprise = np.minimum(*(count_surprise(table, trials, p) for p in against))
        share = surprise / count_limit(trials, alpha / len(pairs) / width**2)
        worst = max(worst, (float(share.max()), lag, offset))
    return _finding(*worst[1:], "depend on each other", {}) if worst[0] >= 1 else None


def _table(given: NDArray[np.uint8], drawn: NDArray[np.uint8], width: int) -> NDArray[np.intp]:
    return np.bincount((given * width + drawn).ravel(), minlength=width**2).reshape(width, -1)


def _finding(lag: int, offset: int, relation: str, evidence: dict[str, float]) -> Finding:
    evidence = {**evidence, "lag": lag, "thread_offset": offset}
    if offset == 0:
        message = f"Within each thread, draws that are {lag} apart {relation}."
        return Finding("stream.serial", "error", message, SERIAL_FIX, evidence=evidence)
    later = f", {lag} draws later," if lag else ""
    message = f"The draws of thread i and{later} of thread i{offset:+d} {relation}."
    return Finding("stream.correlated", "error", message, CORRELATED_FIX, evidence=evidence)


def _patterns(symbols: Symbols) -> int:
    return (LAGS + 1) * 2 * int(symbols[0].size)


def _smooth(least: int) -> int:
    """A length that the FFT is quick at."""
    return min(
        factor << max(0, (-(-least // factor) - 1).bit_length()) for factor in (1, 3, 5, 9, 15)
    )
