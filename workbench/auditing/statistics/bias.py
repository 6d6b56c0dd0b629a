"""Bias found by pooling the threads that share a target, and its likely cause.

Pooling assumes independent threads. The audit reports these only if the stream checks pass.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.statistics.frequencies import worst_index
from workbench.auditing.statistics.sequential import (
    MARGIN,
    ROUNDING,
    Floats,
    count_limit,
    count_surprise,
    frequency_band,
)
from workbench.core.findings import Finding

UNKNOWN_FIX = "Compare the seen and target rows in the evidence; check how the uniform is mapped."


@dataclass(frozen=True)
class Pooled:
    """`counts` and `target` are [groups, K]; a group's target is the mean of its rows."""

    counts: NDArray[np.int64]
    target: Floats
    alpha: float
    tolerance: float = ROUNDING

    @property
    def trials(self) -> NDArray[np.int64]:
        return np.asarray(self.counts.sum(1, keepdims=True))

    @property
    def seen(self) -> Floats:
        return self.counts / np.maximum(self.trials, 1)

    @property
    def deviations(self) -> Floats:
        """1 is the edge of what chance allows. Impossible actions have their own check."""
        surprise = count_surprise(self.counts, self.trials, self.target, self.tolerance)
        limit = count_limit(self.trials, self.alpha / self.target.size)
        return np.where(self.target > 0, surprise / limit, 0)

    def smallest_bias(self) -> float:
        """In any one probability of any group, caught 19 times in 20."""
        trials = int(self.trials.min())
        hardest = self.target.flat[np.abs(self.target - 0.5).argmin()]
        low, high = frequency_band(hardest, trials, self.alpha / self.target.size)
        spread = MARGIN * math.sqrt(hardest * (1 - hardest) / max(trials, 1))
        return min(1.0, float(max(high - hardest, hardest - low)) + spread + self.tolerance)

    def finding(self, name_cause: bool = True) -> Finding | None:
        if self.deviations.max() < 1:
            return None
        group, action = at = worst_index(self.deviations)
        cause, words, fix = (name_cause and self._cause()) or (None, "", UNKNOWN_FIX)
        shown = slice(max(0, action - 8), action + 8)
        return Finding(
            "sampler.bias",
            "error",
            f"Action {action} is drawn with frequency {self.seen[at]:.5g} where its target is "
            f"{self.target[at]:.5g}, over {int(self.trials[group, 0]):,} draws.{words}",
            fix,
            evidence={
                "cause": cause,
                "largest": float(np.abs(self.seen - self.target)[self.deviations >= 1].max()),
                "seen": self.seen[group, shown].tolist(),
                "target": self.target[group, shown].tolist(),
            },
        )

    def _cause(self) -> tuple[str, str, str] | None:
        """The explanation that fits best, if it leaves no more than noise unexplained."""

        def misfit(rows: Floats) -> float:
            return float(count_surprise(self.counts, self.trials, rows.clip(1e-9, 1 - 1e-9)).sum())

        with np.errstate(all="ignore"):
            fits = [
                (misfit(rows / rows.sum(1, keepdims=True)), cause, words, fix)
                for rows, cause, words, fix in self._guesses()
            ]
        left, cause, words, fix = min(fit for fit in fits if not math.isnan(fit[0]))
        noise = 2 * self.target.size
        explained = (
            left <= max(noise, 0.001 * misfit(self.target)) and misfit(self.target) > 4 * left
        )
        return (cause, f" The frequencies fit {words}.", fix) if explained else None

    def _guesses(self) -> Iterator[tuple[Floats, str, str, str]]:
        p = self.target
        words = "softmax applied twice: probabilities treated as logits"
        yield (
            np.exp(p),
            "softmax-twice",
            words,
            "Pass logits where logits are expected, or log(probs).",
        )
        for shift in (1, -1):
            words, fix = (
                f"actions shifted by one ({shift:+d})",
                "Check the index that the search returns.",
            )
            yield np.roll(p, shift, 1), "shifted", words, fix
            yield (
                p @ np.eye(p.shape[1])[(np.arange(p.shape[1]) + shift).clip(0, p.shape[1] - 1)],
                "shifted",
                words,
                fix,
            )
        yield (
            p[:, ::-1],
            "reversed",
            "the actions in reverse order",
            "Check the search's direction.",
        )
        for row in (*p, p.mean(0)):
            fix = "Index the probabilities by both environment and agent."
            yield np.broadcast_to(row, p.shape), "wrong-row", "threads reading another's row", fix
        usable = (p > 0) & (self.counts > 0)
        x, y = (np.log(np.where(usable, values, 1)) for values in (p, self.seen))
        weights = self.counts * usable
        x -= (x * weights).sum(1, keepdims=True) / weights.sum(1, keepdims=True)
        power = float((weights * x * y).sum() / (weights * x * x).sum())
        if power > 0.01:
            words, fix = (
                f"a temperature of {1 / power:.3g}",
                "Remove the scaling of the logits or the noise.",
            )
            yield p**power, "temperature", words, fix
        away = 1 / p.shape[1] - p
        share = float(((self.seen - p) * away).sum() / (away**2).sum())
        if 0 < share < 1:
            words, fix = (
                f"a uniform action in {share:.2%} of draws",
                "Remove the added epsilon or exploration.",
            )
            yield p + share * away, "epsilon", words, fix
        for bits in range(2, 13):
            for offset in (0, 0.5, 1):
                ends = np.ceil(p.cumsum(1) * 2**bits - offset - 1e-9).clip(0)
                words, fix = (
                    f"coarse noise: a uniform of {bits} bits",
                    "Draw the uniform in float32.",
                )
                yield np.diff(ends, prepend=0), "coarse-noise", words, fix


def pool_by(
    groups: NDArray[np.intp],
    counts: NDArray[np.int64],
    target: Floats,
    alpha: float,
    tolerance: float = ROUNDING,
) -> Pooled:
    """`counts` and `target` are [threads, K]; `groups` numbers each thread's group from 0."""
    members = [groups == group for group in range(int(groups.max()) + 1)]
    pooled = np.array([counts[member].sum(0) for member in members])
    return Pooled(
        pooled, np.array([target[member].mean(0) for member in members]), alpha, tolerance
    )
