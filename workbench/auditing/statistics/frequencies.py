"""Judges whether actions are drawn as often as they should be, and their log-probabilities.

`Frequencies` tests each thread alone. `Pooled` adds up threads, which finds a smaller bias and its
likely cause. `check_tail` judges the rare actions.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from workbench.auditing.statistics.count_bounds import count_limit, count_surprise, frequency_band
from workbench.auditing.statistics.sequential import (
    ALPHA,
    CONCLUSIVE_BIAS,
    MARGIN,
    ROUNDING,
    Floats,
)
from workbench.core.findings import Finding, Where
from workbench.samplers.checks import BIAS, IMPOSSIBLE_ACTION, OUT_OF_RANGE, TAIL

_BIAS_FIX = "Compare the seen and target rows in the evidence; check how the uniform is mapped."

_ROW_FIX = "Check that the sampler is given probabilities, not logits, and reads its own row."

_STUCK_FIX = (
    "No thread has ever changed its action. Look for an argmax, a generator that is seeded again "
    "in each call, or a state that is not stored."
)

TAIL_FIX = (
    "Keep the noise and the sums in float32 or better, and do not clamp or cut small probabilities."
)


@dataclass
class Frequencies:
    """Each thread's counts, beside the probabilities that it was given.

    `counts` and `expected_probs` are [envs, agents, K]; `strays` counts draws outside 0..K-1.
    Every count is tested alone, so dependence between threads cannot pass for bias.
    """

    counts: NDArray[np.int64]
    strays: NDArray[np.int64]
    expected_probs: Floats
    draws: int
    alpha: float = ALPHA
    tolerance: float = ROUNDING

    @property
    def alpha_per_count(self) -> float:
        return self.alpha / self.expected_probs.size

    @cached_property
    def deviations(self) -> Floats:
        """Each count's distance from its target, in units of what chance allows: 1 is the edge."""
        surprise = count_surprise(self.counts, self.draws, self.expected_probs, self.tolerance)
        scaled = np.sqrt(surprise / count_limit(self.draws, self.alpha_per_count))
        return np.where((self.expected_probs == 0) & (self.counts > 0), np.inf, scaled)

    def widest_band(self) -> float:
        """The largest difference from a target that chance could still hide."""
        thousandths = np.ceil(
            1000 * np.minimum(self.expected_probs, 1 - self.expected_probs)
        ).astype(np.intp)
        present = np.flatnonzero(np.bincount(thousandths.ravel())) / 1000
        low, high = frequency_band(present, self.draws, self.alpha_per_count)
        return float(np.maximum(high - present, present - low).max())

    def findings(self) -> list[Finding]:
        """Returns at most one finding: a stray or impossible action upsets the other counts too."""
        # Bias in rows that have no zero is not the work of an impossible action, but its cause.
        spreads = (self.deviations[(self.expected_probs > 0).all(-1)] >= 1).any()
        finding = self._out_of_range() or (None if spreads else self._impossible()) or self.bias()
        return [finding] if finding else []

    def invalid(self) -> Finding | None:
        return self._out_of_range() or self._impossible()

    def _out_of_range(self) -> Finding | None:
        if not self.strays.any():
            return None
        env, agent = worst_index(self.strays)
        last = self.expected_probs.shape[-1] - 1
        return OUT_OF_RANGE.error(
            f"{int(self.strays.sum()):,} draws lie outside 0 to {last}, "
            f"most of them from environment {env}, agent {agent}.",
            "Count actions from 0, and stop the search at the last one even if the uniform "
            "exceeds the row's sum.",
            Where(index=(env, agent)),
            {"count": int(self.strays.sum())},
        )

    def _impossible(self) -> Finding | None:
        hits = self.counts * (self.expected_probs == 0)
        if not hits.any():
            return None
        env, agent, action = worst_index(hits)
        return IMPOSSIBLE_ACTION.error(
            f"Environment {env}, agent {agent} drew action {action}, which is masked or has "
            f"probability 0. All threads together made {int(hits.sum()):,} such draws in "
            f"{self.draws * self.strays.size:,}.",
            "Look for a mask that is not applied, an added epsilon, or a search that passes the "
            "row's sum (scale the uniform by that sum).",
            Where(index=(env, agent, action)),
            {"count": int(hits.sum()), "row": self.expected_probs[env, agent, :32].tolist()},
        )

    def bias(self) -> Finding | None:
        possible = np.where(self.expected_probs > 0, self.deviations, 0)
        if possible.max() < 1:
            return None
        env, agent, action = at = worst_index(possible)
        seen, wanted = float(self.counts[at] / self.draws), float(self.expected_probs[at])
        threads = int((self.deviations.max(-1) >= 1).sum())
        is_stuck = bool((self.counts.max(-1) == self.draws).all())
        return BIAS.error(
            f"Environment {env}, agent {agent} drew action {action} with frequency {seen:.4g}; "
            f"its target is {wanted:.4g}. {threads:,} of {self.strays.size:,} threads lie "
            "outside the band that chance allows.",
            _STUCK_FIX if is_stuck else _ROW_FIX,
            Where(index=at),
            {"seen": seen, "target": wanted, "draws": self.draws, "threads": threads},
        )


def worst_index(values: NDArray[Any]) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(values.argmax(), values.shape))


@dataclass(frozen=True)
class Pooled:
    """The summed counts of groups of threads, [groups, K], beside the mean of each group's rows.

    Pooling assumes independent threads, so the audit puts a fault in the streams first.
    """

    counts: NDArray[np.int64]
    expected_probs: Floats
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
        """Each count's distance from what is expected, where 1 is the edge of chance.

        Impossible actions get 0, because they have their own check.
        """
        surprise = count_surprise(self.counts, self.trials, self.expected_probs, self.tolerance)
        limit = count_limit(self.trials, self.alpha / self.expected_probs.size)
        return np.where(self.expected_probs > 0, surprise / limit, 0)

    def smallest_bias(self, trials: int | None = None) -> float:
        """Returns the bias in any one probability that would be caught 19 times in 20.

        That is in a group with so many trials, by default the one that has fewest.
        """
        trials = int(self.trials.min()) if trials is None else trials
        hardest = self.expected_probs.flat[np.abs(self.expected_probs - 0.5).argmin()]
        low, high = frequency_band(hardest, trials, self.alpha / self.expected_probs.size)
        spread = MARGIN * math.sqrt(hardest * (1 - hardest) / max(trials, 1))
        return min(1.0, float(max(high - hardest, hardest - low)) + spread + self.tolerance)

    def trials_to_conclude(self) -> int:
        """Returns the trials with which a group's `smallest_bias` is small enough for a pass."""
        trials, room = 10**5, CONCLUSIVE_BIAS - self.tolerance
        for _ in range(3):  # The bound falls a little more slowly than the square root.
            trials = math.ceil(trials * ((self.smallest_bias(trials) - self.tolerance) / room) ** 2)
        return trials

    def finding(self, name_cause: bool = True) -> Finding | None:
        if self.deviations.max() < 1:
            return None
        group, action = at = worst_index(self.deviations)
        cause, words, fix = (name_cause and self._cause()) or (None, "", _BIAS_FIX)
        shown = slice(max(0, action - 8), action + 8)
        return BIAS.error(
            f"Action {action} is drawn with frequency {self.seen[at]:.5g} where its target is "
            f"{self.expected_probs[at]:.5g}, over {int(self.trials[group, 0]):,} draws.{words}",
            fix,
            evidence={
                "cause": cause,
                "largest": float(
                    np.abs(self.seen - self.expected_probs)[self.deviations >= 1].max()
                ),
                "seen": self.seen[group, shown].tolist(),
                "target": self.expected_probs[group, shown].tolist(),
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
        noise = 2 * self.expected_probs.size
        explained = (
            left <= max(noise, 0.001 * misfit(self.expected_probs))
            and misfit(self.expected_probs) > 4 * left
        )
        return (cause, f" The frequencies fit {words}.", fix) if explained else None

    def _guesses(self) -> Iterator[tuple[Floats, str, str, str]]:
        p = self.expected_probs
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
    expected_probs: Floats,
    alpha: float,
    tolerance: float = ROUNDING,
) -> Pooled:
    """Pools arrays [threads, K] by `groups`, which numbers each thread's group from 0."""
    members = [groups == group for group in range(int(groups.max()) + 1)]
    pooled = np.array([counts[member].sum(0) for member in members])
    return Pooled(
        pooled, np.array([expected_probs[member].mean(0) for member in members]), alpha, tolerance
    )


def check_tail(pooled: Pooled) -> Finding | None:
    """Judges rows in which every action but the likeliest is equally rare."""
    rare = pooled.expected_probs < pooled.expected_probs.max(1, keepdims=True)
    share = pooled.alpha / 3
    both = [
        np.stack([(x * rare).sum(1), (x * ~rare).sum(1)], 1)
        for x in (pooled.counts, pooled.expected_probs)
    ]
    mass = Pooled(both[0], both[1], share, pooled.tolerance)
    if mass.deviations.max() >= 1:
        row = int(mass.deviations.max(1).argmax())
        seen, wanted = float(mass.seen[row, 0]), float(mass.expected_probs[row, 0])
        each = pooled.expected_probs[row].min()
        message = (
            f"Rare actions are drawn too {'seldom' if seen < wanted else 'often'}: "
            f"{int(rare[row].sum()):,} actions of probability {each:.2g} "
            f"should together get {wanted:.4g} of the draws, and get {seen:.4g}."
        )
        return TAIL.error(message, TAIL_FIX, evidence={"seen": seen, "target": wanted})
    for counts in (row[is_rare] for row, is_rare in zip(pooled.counts, rare, strict=True)):
        if unreached := check_reach(counts, len(counts), share / len(rare)):
            return unreached
    if uneven := Pooled(pooled.counts, pooled.expected_probs, share, pooled.tolerance).finding(
        False
    ):
        return TAIL.error(f"Rare actions are uneven. {uneven.message}", TAIL_FIX)
    return None


def check_reach(counts: NDArray[np.int64], actions: int, alpha: float) -> Finding | None:
    """Judges how many were ever drawn, of at least so many equally rare actions."""
    draws, distinct = int(counts.sum()), int((counts > 0).sum())
    if distinct >= actions or _log_chance_of_so_few(actions, draws, distinct) >= math.log(alpha):
        return None
    message = (
        f"{draws:,} draws of {actions:,} equally rare actions reached only {distinct:,} "
        "of them: the noise, or a sum, is too coarse to reach the rest."
    )
    return TAIL.error(message, TAIL_FIX, evidence={"reached": distinct})


def could_judge_tail(pooled: Pooled) -> bool:
    """Whether `check_tail` would have noticed if no rare action had ever been drawn."""
    mass = 1 - pooled.expected_probs.max(1, keepdims=True)
    limit = count_limit(pooled.trials, pooled.alpha / 3 / (2 * mass.size))
    return bool((count_surprise(0, pooled.trials, mass, pooled.tolerance) >= limit).any())


def _log_chance_of_so_few(actions: int, draws: int, distinct: int) -> float:
    """Bounds the chance of reaching so few actions, for all numbers of draws at once."""
    if not draws:
        return 0.0
    # The logarithm of C(actions, distinct).
    ways: float = -scipy.special.betaln(actions - distinct + 1, distinct + 1) - math.log1p(actions)
    return ways + draws * math.log(distinct / actions) + math.log(draws * (draws + 1))
