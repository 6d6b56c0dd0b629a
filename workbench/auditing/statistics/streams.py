"""Under a uniform target, is each thread's stream its own, and free of memory?"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.statistics.frequencies import Frequencies, worst_index
from workbench.auditing.statistics.sequential import ALPHA, Floats, sum_limit
from workbench.core.findings import Finding, Where

CODES = ["stream.frozen", "stream.duplicate", "stream.correlated", "stream.serial", "sampler.bias"]
LAGS = 16
CORRELATED_FIX = (
    "Use a counter-based generator with the thread's index as its stream, not its seed."
)
SERIAL_FIX = "Advance the generator by a whole draw on every call, and reuse none of its bits."
_TESTS = 4  # uniformity, means, pairs and lags share alpha equally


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
    pairs: Floats
    lags: Floats
    draws: int
    alpha: float = ALPHA

    @classmethod
    def of(cls, actions: NDArray[np.integer], width: int, alpha: float) -> "Streams":
        """From a whole stretch of draws, [draws, envs, agents], all within range."""
        x = scores(width).astype(np.float32)[actions.reshape(len(actions), -1)]
        counts = np.stack([(actions == action).sum(0) for action in range(width)], -1)
        lags = np.stack([np.einsum("ti,ti->i", x[n:], x[:-n]) for n in range(1, LAGS + 1)])
        return cls(counts, np.zeros_like(counts[..., 0]), x.T @ x, lags, len(actions), alpha)

    @cached_property
    def uniformity(self) -> Frequencies:
        target = np.full(self.counts.shape, 1 / self.counts.shape[-1])
        return Frequencies(self.counts, self.strays, target, self.draws, self.alpha / _TESTS)

    @cached_property
    def means(self) -> Floats:
        """[envs, agents], in standard deviations of one draw."""
        return self.counts @ scores(self.counts.shape[-1]) / self._n

    @property
    def mean_bound(self) -> float:
        return sum_limit(self.draws, self.alpha / _TESTS / self._threads) / self._n

    @cached_property
    def correlations(self) -> Floats:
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
        """The likeliest cause alone: each of these also upsets the tests after it."""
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
        return Finding(
            "sampler.bias",
            "error",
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
        return Finding(
            "stream.correlated",
            "error",
            f"Threads {self._thread(first)} and {self._thread(second)} (environment, agent) have "
            f"correlation {value:+.3f}; chance allows {self.correlation_bound:.3f}.",
            CORRELATED_FIX,
            Where(index=self._thread(second)),
            {"correlation": value, "other": self._thread(first)},
        )

    def serial(self) -> Finding | None:
        lag, thread = at = worst_index(np.abs(self.autocorrelations))
        value = float(self.autocorrelations[at])
        if not _stands_out(value, self.means.ravel()[thread] ** 2, self.autocorrelation_bound):
            return None
        env, agent = self._thread(thread)
        return Finding(
            "stream.serial",
            "error",
            f"Draws of environment {env}, agent {agent} have correlation {value:+.3f} with those "
            f"{lag + 1} earlier; chance allows {self.autocorrelation_bound:.3f}.",
            SERIAL_FIX,
            Where(index=(env, agent)),
            {"lag": lag + 1, "autocorrelation": value},
        )


def _stands_out(mean_product: float, product_of_means: float, bound: float) -> bool:
    """Bias alone raises a mean product, but not above the product of the means."""
    return min(abs(mean_product), abs(mean_product - product_of_means)) >= bound


def frozen_finding(stuck: NDArray[np.bool_], draws: int) -> Finding:
    env, agent = worst_index(stuck)
    return Finding(
        "stream.frozen",
        "error",
        f"{int(stuck.sum()):,} of {stuck.size:,} threads repeat one action: environment "
        f"{env}, agent {agent} drew the same one {draws:,} times running.",
        "Advance the generator: store its state back, and seed it once, not on every call. "
        "An argmax with no noise looks the same.",
        Where(index=(env, agent)),
        {"frozen_threads": int(stuck.sum()), "threads": stuck.size},
    )


def duplicate_finding(original: NDArray[np.intp]) -> Finding:
    """`original[env, agent]` is the first thread that draws the same."""
    copy = worst_index(original != np.arange(original.size).reshape(original.shape))
    evidence = {"distinct_streams": len(np.unique(original)), "threads": original.size}
    return Finding("stream.duplicate", "error", *_pattern(original), Where(index=copy), evidence)


def _pattern(original: NDArray[np.int64]) -> tuple[str, str]:
    """A message and a fix."""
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
    copy = int((flat != np.arange(flat.size)).argmax())
    return (
        f"{flat.size:,} threads share {distinct:,} streams; for example, threads "
        f"{divmod(int(flat[copy]), agents)} and {divmod(copy, agents)} (environment, agent).",
        f"{own}: number them environment × agents + agent.",
    )
