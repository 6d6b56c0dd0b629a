"""Judges a sampler by the actions that it drew from a policy whose probabilities kept changing.

Each statistic is a sum of bounded terms whose mean, given all earlier draws, is 0 for a correct
sampler. Bennett's exponential of such a sum is a supermartingale, so Ville's inequality lets it be
watched for a whole run. "Inside a training run" in docs/audit.md has the details.
"""

import math
from typing import NamedTuple

import numpy as np

from workbench.auditing.statistics.sequential import ALPHA, Floats
from workbench.core.findings import Finding
from workbench.samplers.checks import BIAS, CORRELATED, DUPLICATE, FROZEN, SERIAL, SHIFTED, TAIL

BANDS = (1.0, 0.49, 2**-2, 2**-3, 2**-4, 2**-7, 2**-10)
"""Actions are counted again among the rows where their probability is at most each of these."""
_RARE = 2**-7
_LAGS = (1, 2, 3, 4)
_ROUNDING = 1e-5  # of an expected count, from float32
_RATES = np.outer([-1, 1], 2.0 ** np.arange(-16, 2)).reshape(-1, 1)


class Pairing(NamedTuple):
    """Two draws that should be independent, by how far apart they are."""

    steps: int
    envs: int
    threads: int

    @property
    def words(self) -> str:
        if self.envs:
            return "the same agent in neighbouring environments"
        if not self.steps:
            return "neighbouring threads"
        later = f"{self.steps} step{'s' * (self.steps > 1)} apart"
        return f"neighbouring threads, {later}," if self.threads else f"one thread, {later},"


PAIRINGS = (
    Pairing(0, 1, 0),
    Pairing(0, 0, 1),
    Pairing(1, 0, 0),
    *(Pairing(lag, 0, side) for lag in _LAGS for side in (-1, 1)),
)


class DrawSums(NamedTuple):
    """The running sums over one group of action heads, from which `Judgement` is made."""

    counts: Floats
    """[2, bands, actions]: drawn, and expected."""
    pairs: Floats
    """[2, pairings]: products of the two draws' centred ranks, and their variance."""


def _log_evidence(deviation: Floats, variance: Floats, rates: Floats) -> Floats:
    """Returns the log of Bennett's supermartingale for terms within ±1, averaged over rates.

    A count may take the rates with their signs, as Poisson's law does.
    """
    exponents = _RATES * deviation - (np.expm1(rates) - rates) * variance
    return np.asarray(np.logaddexp.reduce(exponents, axis=0) - math.log(len(_RATES)))


class Judgement:
    """The evidence that sums of draws hold against their sampler.

    `shares` counts the run's judgements, which share one chance of a false alarm.
    """

    def __init__(self, sums: DrawSums, shares: int) -> None:
        totals = sums.counts.sum(-1, keepdims=True)
        self._drawn, self._expected = np.concatenate([sums.counts, totals], -1)
        excess, slack = self._drawn - self._expected, _ROUNDING * self._expected
        counted = excess - np.clip(excess, -slack, slack)
        limit = math.log(2 * shares / ALPHA)
        evidence = _log_evidence(counted.ravel(), self._expected.ravel(), _RATES)
        self._of_counts = evidence.reshape(excess.shape) / (limit + math.log(excess.size))
        self._products, self._variances = sums.pairs
        evidence = _log_evidence(4 * self._products, 16 * self._variances, np.abs(_RATES))
        self._of_pairs = evidence / (limit + math.log(len(PAIRINGS)))
        self.draws = int(totals[0, 0, 0])

    @property
    def alarm(self) -> float:
        """The strongest evidence, as a share of its limit: at 1, chance is ruled out."""
        return max(0.0, float(self._of_counts.max()), float(self._of_pairs.max()))

    def finding(self, subject: str) -> Finding | None:
        """Returns only the likelier cause. A fault shows in the other sums too, but more weakly."""
        if self.alarm < 1:
            return None
        dependent = self._of_pairs.max() > self._of_counts.max()
        return self._dependence(subject) if dependent else self._bias(subject)

    def _dependence(self, subject: str) -> Finding:
        scores = np.abs(self._products) / np.sqrt(self._variances + 1e-9)
        # The first of those that are about as strong: with one agent, environments are threads.
        number = int((scores > 0.8 * scores.max()).argmax())
        pairing = PAIRINGS[number]
        strength = float(self._products[number] / math.sqrt(self._variances[number] * self.draws))
        same = strength > 0.5
        if not pairing.steps:
            check = DUPLICATE if same else CORRELATED
            fix = "Give each thread a stream of its own, from its index in the whole grid."
        elif pairing.threads:
            check, fix = SHIFTED, "Give each thread its own subsequence, not an offset."
        else:
            check = FROZEN if same else SERIAL
            fix = "Advance the generator at every draw, and store its state afterwards."
        message = (
            f"In {subject}, the draws of {pairing.words} have a correlation of {strength:.2f}, "
            f"where {self.draws:,} independent draws would have none."
        )
        return check.error(message, fix, evidence={"correlation": strength})

    def _bias(self, subject: str) -> Finding:
        band, action = np.unravel_index(self._of_counts.argmax(), self._of_counts.shape)
        drawn, expected = self._drawn[band, action], self._expected[band, action]
        which = "actions were" if action == self._drawn.shape[1] - 1 else f"action {action} was"
        when = f" with a probability of at most {BANDS[band]:.2g}" * bool(band)
        only_rare = not (self._of_counts[np.array(BANDS) > _RARE] >= 1).any()
        return (TAIL if only_rare else BIAS).error(
            f"In {subject}, {which} drawn {drawn:,.0f} times{when}, where the policy's own "
            f"probabilities give {expected:,.1f}.",
            "The update assumes those probabilities, so its gradient is wrong. "
            "`workbench audit` on the sampler looks for the cause.",
            evidence={"drawn": drawn, "expected": expected, "draws": self.draws},
        )
