"""Judges whether each thread's random stream is its own, and free of memory.

`check_streams` runs three kinds of test on a sample of draws: `find_repeats` for runs that recur
exactly, the pooled tests for weak dependence that all threads share, and `Streams` for single
threads and pairs.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.statistics.count_bounds import count_limit, count_surprise
from workbench.auditing.statistics.frequencies import Frequencies, worst_index
from workbench.auditing.statistics.sequential import ALPHA, MARGIN, Floats, sum_limit
from workbench.core.findings import Finding, Where
from workbench.core.snapshots import counted
from workbench.samplers.checks import BIAS, CORRELATED, DUPLICATE, FROZEN, SERIAL, SHIFTED

SYMBOLS = 16
MAX_PAIRED_THREADS = 8192

Actions = NDArray[np.integer]

_MULTIPLIER = 0x9E3779B97F4A7C15
_WINDOW_NATS = 36  # enough that windows seldom agree by chance
_CANDIDATES = 200


LAGS = 16
_CORRELATED_FIX = (
    "Use a counter-based generator with the thread's index as its stream, not its seed."
)
_SERIAL_FIX = "Advance the generator by a whole draw on every call, and reuse none of its bits."
_TESTS = 4  # uniformity, means, pairs and lags share alpha equally


@dataclass(frozen=True)
class StreamVerdict:
    """The likeliest fault in a sample of streams, and the weakest that could have been found."""

    finding: Finding | None
    pooled_correlation: float
    """The weakest that would have been caught, if all threads had it."""
    pair_correlation: float | None
    """The same for a single pair, or None if there were too many threads or too few draws."""


def check_uniform(actions: Actions, width: int, alpha: float) -> StreamVerdict:
    """Judges `actions` [draws, envs, agents] that were drawn from `width` equally likely ones."""
    actions = actions.clip(0, width - 1)
    # A lopsided sampler repeats itself more often, and is not to be accused of that.
    commonest = np.bincount(actions.ravel()).max() / actions.size
    likeliest = np.full(actions.shape[1:], commonest if commonest < 0.9 else 1 / width)
    if width <= SYMBOLS:
        return check_streams(actions, likeliest, actions, width, alpha)
    symbols = to_symbols(actions / width, np.float64(1 / width))
    return check_streams(actions, likeliest, symbols, SYMBOLS, alpha)


def to_symbols(below: Floats, own: Floats | np.float64) -> NDArray[np.uint8]:
    """Turns draws from any rows into uniform symbols.

    A random point within the drawn action's own share of the distribution is uniform.
    """
    uniform = below + own * np.random.default_rng(0x5EED).random(below.shape)
    return np.asarray(uniform * SYMBOLS).clip(0, SYMBOLS - 1).astype(np.uint8)


def check_streams(
    actions: Actions,
    likeliest: Floats,
    symbols: Actions,
    width: int,
    alpha: float,
) -> StreamVerdict:
    """Runs every test, the most specific first, since each fault also upsets the tests after it.

    `symbols` is [draws, envs, agents], like `actions`, and is uniform over `width` values if the
    sampler is healthy. Dependence counts only beyond what a bias explains.
    """
    share = alpha / 4
    pooled = min(1.0, pooled_bound(symbols, share) + MARGIN / math.sqrt(symbols.size))
    repeat = find_repeats(actions, likeliest, share)
    if repeat and repeat.code != DUPLICATE.code:
        return StreamVerdict(repeat, pooled, None)
    pattern = find_pooled_correlation(symbols, width, share)
    # Threads that hardly move can agree with each other by chance.
    sluggish = pattern and pattern.code == SERIAL.code and pattern.evidence["correlation"] > 0.9
    finding = pattern if sluggish else repeat or pattern or find_pooled_table(symbols, width, share)
    # With so few draws, not even two equal threads could pass the bound on a pair.
    if finding or symbols[0].size > MAX_PAIRED_THREADS or len(symbols) < LAGS:
        return StreamVerdict(finding, pooled, None)
    streams = Streams.of(symbols, width, share)
    pair = min(1.0, streams.correlation_bound + MARGIN / math.sqrt(len(symbols)))
    return StreamVerdict(streams.serial() or streams.correlated(), pooled, pair)


def find_repeats(actions: Actions, likeliest: Floats, alpha: float) -> Finding | None:
    """Finds runs of draws that recur: within one thread, or between any two at any shift.

    `actions` is [draws, envs, agents], and `likeliest` is each thread's largest probability. Every
    window of every thread is hashed, so all pairs and shifts cost one sort. A match is then
    checked draw by draw, and counts only if chance could not explain it.
    """
    draws, envs, agents = actions.shape
    series = actions.reshape(draws, -1)
    nats = -np.log(likeliest.ravel())  # the least surprise of guessing one draw
    needed = _nats_to_prove(series.size, alpha)

    stuck = (series == series[0]).all(0) & (nats * (draws - 1) >= math.log(4 * nats.size / alpha))
    if stuck.any():
        return frozen_finding(stuck.reshape(envs, agents), draws)
    varied = np.flatnonzero(nats * draws >= needed)
    if not len(varied):
        return None
    window = 2 ** math.ceil(math.log2(max(2, _WINDOW_NATS / float(np.median(nats[varied])))))
    window = min(window, 2 ** int(math.log2(draws)))
    matches = [
        (first, second, shift)
        for first, second, shift in _candidates(series[:, varied], window, varied)
        if _is_proved(series, first, second, shift, needed / nats[second])
    ]
    if cycles := [(abs(shift), first) for first, second, shift in matches if first == second]:
        return _cycle(*min(cycles), agents)
    if any(shift == 0 for *_, shift in matches):
        original = np.arange(nats.size)
        rows = np.ascontiguousarray(series[:, varied].T)
        whole = rows.view(f"V{rows[0].nbytes}").ravel()
        _, firsts, kinds = np.unique(whole, return_index=True, return_inverse=True)
        original[varied] = varied[firsts[kinds]]
        return duplicate_finding(original.reshape(envs, agents))
    return _shifted(*min(matches, key=lambda m: (abs(m[2]), m[0])), agents) if matches else None


def could_prove_repeats(shape: tuple[int, ...], width: int, alpha: float) -> bool:
    """Whether `check_uniform` can tell a repeated stream from chance in actions of this shape."""
    return (shape[0] - 1) * math.log(width) >= _nats_to_prove(math.prod(shape), alpha / 4)


def _nats_to_prove(draws: int, alpha: float) -> float:
    """Two positions and a length make a match. Four kinds share alpha."""
    return math.log(4 * draws**2 / alpha)


def _candidates(
    series: Actions, window: int, threads: NDArray[np.intp]
) -> set[tuple[int, int, int]]:
    """Some (thread, other thread, shift) whose windows have the same hash."""
    hashes, length = series.astype(np.uint64), 1
    while length < window:
        hashes = hashes[:-length] * np.uint64(pow(_MULTIPLIER, length, 2**64)) + hashes[length:]
        length *= 2
    flat = hashes.T.ravel()
    ordered = np.sort(flat)
    if not (ordered[1:] == ordered[:-1]).any():
        return set()
    order = np.argsort(flat, kind="stable")
    equal = np.flatnonzero(ordered[1:] == ordered[:-1])
    chosen = equal[np.linspace(0, len(equal) - 1, min(len(equal), _CANDIDATES)).astype(int)]
    (first, early), (second, late) = (np.divmod(order[chosen + n], len(hashes)) for n in (0, 1))
    columns = (threads[first], threads[second], late - early)
    return set(zip(*(column.tolist() for column in columns), strict=True))


def _is_proved(series: Actions, first: int, second: int, shift: int, least: float) -> bool:
    """Whether the second thread repeats the first, `shift` draws later, wherever they overlap."""
    overlap = len(series) - abs(shift)
    earlier, later = (first, second) if shift >= 0 else (second, first)
    return overlap >= least and np.array_equal(series[:overlap, earlier], series[-overlap:, later])


def _cycle(period: int, thread: int, agents: int) -> Finding:
    env, agent = divmod(thread, agents)
    return SERIAL.error(
        f"The stream of environment {env}, agent {agent} repeats itself every {period:,} draws.",
        "Use a generator with a long period, and a counter that neither wraps nor is reset.",
        Where(index=(env, agent)),
        {"period": period},
    )


def _shifted(first: int, second: int, shift: int, agents: int) -> Finding:
    one, other = divmod(first, agents), divmod(second, agents)
    return SHIFTED.error(
        f"Thread {other} (environment, agent) draws the same actions as thread {one}, "
        f"{counted(abs(shift), 'draw')} {'later' if shift > 0 else 'earlier'}.",
        "Give each thread its own subsequence or key, not an offset into one stream.",
        Where(index=other),
        {"shift": shift, "other": one},
    )


def pooled_bound(symbols: Actions, alpha: float) -> float:
    """The correlation that chance allows, for a pattern that all threads share."""
    return sum_limit(symbols.size, alpha / _patterns(symbols)) / symbols.size


def find_pooled_correlation(symbols: Actions, width: int, alpha: float) -> Finding | None:
    """Sums x[t, i] x[t + lag, i + offset] over t and i, for every offset at once."""
    x = scores(width).astype(np.float32)[symbols.reshape(len(symbols), -1)]
    draws, threads = x.shape
    lags = min(LAGS, draws - 1)
    padded = (_fft_length(draws + lags), _fft_length(2 * threads - 1))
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
    return _pattern_finding(
        lag, int(offsets[column]), f"have correlation {value:+.3g}", {"correlation": value}
    )


def find_pooled_table(symbols: Actions, width: int, alpha: float) -> Finding | None:
    """Finds dependence of any form on the last two draws, or on the next agent or environment."""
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
    return _pattern_finding(*worst[1:], "depend on each other", {}) if worst[0] >= 1 else None


def _table(given: NDArray[np.uint8], drawn: NDArray[np.uint8], width: int) -> NDArray[np.intp]:
    return np.bincount((given * width + drawn).ravel(), minlength=width**2).reshape(width, -1)


def _pattern_finding(lag: int, offset: int, relation: str, evidence: dict[str, float]) -> Finding:
    evidence = {**evidence, "lag": lag, "thread_offset": offset}
    if offset == 0:
        message = f"Within each thread, draws that are {lag} apart {relation}."
        return SERIAL.error(message, _SERIAL_FIX, evidence=evidence)
    later = f", {lag} draws later," if lag else ""
    message = f"The draws of thread i and{later} of thread i{offset:+d} {relation}."
    return CORRELATED.error(message, _CORRELATED_FIX, evidence=evidence)


def _patterns(symbols: Actions) -> int:
    return (LAGS + 1) * 2 * int(symbols[0].size)


def _fft_length(least: int) -> int:
    """Returns a length that the FFT is quick at. Another would change how the sums round."""
    return min(
        factor << max(0, (-(-least // factor) - 1).bit_length()) for factor in (1, 3, 5, 9, 15)
    )


def scores(actions: int) -> Floats:
    """Each action's value, centred and scaled to variance 1 under a uniform target."""
    return (np.arange(actions) - (actions - 1) / 2) / math.sqrt((actions**2 - 1) / 12)


@dataclass
class Streams:
    """Sums over time of the `scores` x of every thread's draws.

    `pairs[i, j]` sums x_i(t) x_j(t); `lags[l, i]` sums x_i(t) x_i(t - l - 1).
    """

    counts: NDArray[np.int64]
    strays: NDArray[np.int64]
    pairs: NDArray[np.floating[Any]]
    lags: Floats
    draws: int
    alpha: float = ALPHA

    @classmethod
    def of(cls, actions: Actions, width: int, alpha: float) -> "Streams":
        """Sums a whole sample of draws, [draws, envs, agents], all within range."""
        x = scores(width).astype(np.float32)[actions.reshape(len(actions), -1)]
        counts = np.stack([(actions == action).sum(0) for action in range(width)], -1)
        lags = np.stack([np.einsum("ti,ti->i", x[n:], x[:-n]) for n in range(1, LAGS + 1)])
        return cls(counts, np.zeros_like(counts[..., 0]), x.T @ x, lags, len(actions), alpha)

    @cached_property
    def uniformity(self) -> Frequencies:
        even = np.full(self.counts.shape, 1 / self.counts.shape[-1])
        return Frequencies(self.counts, self.strays, even, self.draws, self.alpha / _TESTS)

    @cached_property
    def means(self) -> Floats:
        """[envs, agents], in standard deviations of one draw."""
        return self.counts @ scores(self.counts.shape[-1]) / self._n

    @property
    def mean_bound(self) -> float:
        return sum_limit(self.draws, self.alpha / _TESTS / self._threads) / self._n

    @cached_property
    def correlations(self) -> NDArray[np.floating[Any]]:
        """[threads, threads], with 0 on the diagonal."""
        correlations = self.pairs / self._n
        np.fill_diagonal(correlations, 0)
        return correlations

    @property
    def correlation_bound(self) -> float:
        return self._product_bound(max(1, math.comb(self._threads, 2)))

    @cached_property
    def autocorrelations(self) -> Floats:
        return self.lags / self._n

    @property
    def autocorrelation_bound(self) -> float:
        return self._product_bound(self.lags.size)

    def findings(self) -> list[Finding]:
        """Returns only the likeliest cause: each of these also upsets the tests after it."""
        causes = (
            self.uniformity.invalid,
            self._frozen,
            self.serial,
            self._duplicate,
            self.correlated,
            self._uneven,
        )
        return next(([finding] for cause in causes if (finding := cause())), [])

    @property
    def _n(self) -> int:
        return max(self.draws, 1)

    @property
    def _threads(self) -> int:
        return self.strays.size

    def _product_bound(self, tests: int) -> float:
        # Given one factor, a product's variance is that factor squared; the diagonal sums those.
        squares = self.pairs.diagonal()
        # A biased sampler's other factor may vary more than a healthy one's.
        widened = math.sqrt(max(1, float(squares.mean()) / self._n))
        return widened * sum_limit(float(squares.max()), self.alpha / _TESTS / tests) / self._n

    def _thread(self, flat: int) -> tuple[int, int]:
        return divmod(flat, int(self.counts.shape[1]))

    def _frozen(self) -> Finding | None:
        stuck = (self.counts.max(-1) == self.draws) & (self.uniformity.deviations.max(-1) >= 1)
        return frozen_finding(stuck, self.draws) if stuck.any() else None

    def _duplicate(self) -> Finding | None:
        suspect = self.correlations >= self.correlation_bound
        if not suspect.any():
            return None
        squares = self.pairs.diagonal()
        # One differing draw adds at least this to the summed squared difference.
        step = float(np.diff(scores(self.counts.shape[-1]))[0]) ** 2
        same = squares[:, None] + squares - 2 * self.pairs < step / 2
        if not (same & suspect).any():
            return None
        return duplicate_finding(same.argmax(axis=1).reshape(self.counts.shape[:2]))

    def _uneven(self) -> Finding | None:
        if findings := self.uniformity.findings():
            return findings[0]
        if np.abs(self.means).max() < self.mean_bound:
            return None
        env, agent = at = worst_index(np.abs(self.means))
        return BIAS.error(
            f"Environment {env}, agent {agent} leans towards "
            f"{'high' if self.means[at] > 0 else 'low'} actions under a uniform target.",
            "Check that the uniform covers the whole of 0 to 1 evenly.",
            Where(index=at),
            {"mean_in_deviations": float(self.means[at]), "bound": self.mean_bound},
        )

    def correlated(self) -> Finding | None:
        first, second = at = worst_index(np.abs(self.correlations))
        value, means = float(self.correlations[at]), self.means.ravel()
        if not _stands_out(value, means[first] * means[second], self.correlation_bound):
            return None
        return CORRELATED.error(
            f"Threads {self._thread(first)} and {self._thread(second)} (environment, agent) have "
            f"correlation {value:+.3f}; chance allows {self.correlation_bound:.3f}.",
            _CORRELATED_FIX,
            Where(index=self._thread(second)),
            {"correlation": value, "other": self._thread(first)},
        )

    def serial(self) -> Finding | None:
        lag, thread = at = worst_index(np.abs(self.autocorrelations))
        value = float(self.autocorrelations[at])
        if not _stands_out(value, self.means.ravel()[thread] ** 2, self.autocorrelation_bound):
            return None
        env, agent = self._thread(thread)
        return SERIAL.error(
            f"Draws of environment {env}, agent {agent} have correlation {value:+.3f} with those "
            f"{lag + 1} earlier; chance allows {self.autocorrelation_bound:.3f}.",
            _SERIAL_FIX,
            Where(index=(env, agent)),
            {"lag": lag + 1, "autocorrelation": value},
        )


def _stands_out(mean_product: float, product_of_means: float, bound: float) -> bool:
    """Bias alone raises a mean product, but not above the product of the means."""
    return min(abs(mean_product), abs(mean_product - product_of_means)) >= bound


def frozen_finding(stuck: NDArray[np.bool_], draws: int) -> Finding:
    env, agent = worst_index(stuck)
    return FROZEN.error(
        f"{int(stuck.sum()):,} of {stuck.size:,} threads repeat one action: environment "
        f"{env}, agent {agent} drew the same one {draws:,} times running.",
        "Advance the generator: store its state back, and seed it once, not on every call. "
        "An argmax with no noise looks the same.",
        Where(index=(env, agent)),
        {"frozen_threads": int(stuck.sum()), "threads": stuck.size},
    )


def duplicate_finding(original: NDArray[np.intp]) -> Finding:
    """Reports shared streams. `original[env, agent]` is the first thread that draws the same."""
    twin = worst_index(original != np.arange(original.size).reshape(original.shape))
    evidence = {"distinct_streams": len(np.unique(original)), "threads": original.size}
    return DUPLICATE.error(*_describe_duplicates(original), Where(index=twin), evidence)


def _describe_duplicates(original: NDArray[np.int64]) -> tuple[str, str]:
    """Returns a message that says which threads agree, and the fix for that pattern."""
    envs, agents = original.shape
    flat, distinct = original.ravel(), len(np.unique(original))
    own = "Give each thread its own stream"
    if distinct == 1 and envs > 1 and agents > 1:
        return f"All {flat.size:,} threads draw the same actions.", f"{own}: use its global index."
    if envs > 1 and (original == original[0]).all():
        return (
            f"All {envs:,} environments draw the same actions.",
            f"{own}: include the block (environment) index.",
        )
    if agents > 1 and (original == original[:, :1]).all():
        return (
            f"In each environment, all {agents:,} agents draw the same actions.",
            f"{own}: include the thread (agent) index.",
        )
    if (flat == np.arange(flat.size) % distinct).all():
        return (
            f"Streams repeat with a period of {distinct:,} threads.",
            f"{own}: the stream's index wraps, or is cut to too few bits.",
        )
    twin = int((flat != np.arange(flat.size)).argmax())
    return (
        f"{flat.size:,} threads share {distinct:,} streams; for example, threads "
        f"{divmod(int(flat[twin]), agents)} and {divmod(twin, agents)} (environment, agent).",
        f"{own}: number them environment × agents + agent.",
    )
