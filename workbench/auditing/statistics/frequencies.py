"""Does each thread draw each action as often as its target says?"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.statistics.sequential import (
    ALPHA,
    ROUNDING,
    Floats,
    count_limit,
    count_surprise,
    frequency_band,
)
from workbench.core.findings import Finding, Where

CODES = ["sampler.out-of-range", "sampler.impossible-action", "sampler.bias"]


@dataclass
class Frequencies:
    """`counts` and `target` are [envs, agents, K]; `strays` counts draws outside 0..K-1.

    Every count is tested alone, so dependence between threads cannot pass for bias.
    """

    counts: NDArray[np.int64]
    strays: NDArray[np.int64]
    target: Floats
    draws: int
    alpha: float = ALPHA
    tolerance: float = ROUNDING

    @property
    def alpha_per_count(self) -> float:
        return self.alpha / self.target.size

    @cached_property
    def deviations(self) -> Floats:
        """Each count's distance from its target, in units of what chance allows: 1 is the edge."""
        surprise = count_surprise(self.counts, self.draws, self.target, self.tolerance)
        scaled = np.sqrt(surprise / count_limit(self.draws, self.alpha_per_count))
        return np.where((self.target == 0) & (self.counts > 0), np.inf, scaled)

    def widest_band(self) -> float:
        """The largest difference from a target that chance could still hide."""
        thousandths = np.ceil(1000 * np.minimum(self.target, 1 - self.target)).astype(np.intp)
        present = np.flatnonzero(np.bincount(thousandths.ravel())) / 1000
        low, high = frequency_band(present, self.draws, self.alpha_per_count)
        return float(np.maximum(high - present, present - low).max())

    def findings(self) -> list[Finding]:
        """At most one: a stray or impossible action also upsets the other counts."""
        # Bias in rows that have no zero is not the work of an impossible action, but its cause.
        spreads = (self.deviations[(self.target > 0).all(-1)] >= 1).any()
        finding = self._out_of_range() or (None if spreads else self._impossible()) or self.bias()
        return [finding] if finding else []

    def invalid(self) -> Finding | None:
        return self._out_of_range() or self._impossible()

    def _out_of_range(self) -> Finding | None:
        if not self.strays.any():
            return None
        env, agent = worst_index(self.strays)
        return Finding(
            "sampler.out-of-range",
            "error",
            f"{int(self.strays.sum()):,} draws lie outside 0 to {self.target.shape[-1] - 1}, "
            f"most of them from environment {env}, agent {agent}.",
            "Count actions from 0, and stop the search at the last one even if the uniform "
            "exceeds the row's sum.",
            Where(index=(env, agent)),
            {"count": int(self.strays.sum())},
        )

    def _impossible(self) -> Finding | None:
        hits = self.counts * (self.target == 0)
        if not hits.any():
            return None
        env, agent, action = worst_index(hits)
        return Finding(
            "sampler.impossible-action",
            "error",
            f"Environment {env}, agent {agent} drew action {action}, which is masked or has "
            f"probability 0. All threads together made {int(hits.sum()):,} such draws in "
            f"{self.draws * self.strays.size:,}.",
            "Look for a mask that is not applied, an added epsilon, or a search that passes the "
            "row's sum (scale the uniform by that sum).",
            Where(index=(env, agent, action)),
            {"count": int(hits.sum()), "row": self.target[env, agent, :32].tolist()},
        )

    def bias(self) -> Finding | None:
        possible = np.where(self.target > 0, self.deviations, 0)
        if possible.max() < 1:
            return None
        env, agent, action = at = worst_index(possible)
        seen, wanted = float(self.counts[at] / self.draws), float(self.target[at])
        threads = int((self.deviations.max(-1) >= 1).sum())
        return Finding(
            "sampler.bias",
            "error",
            f"Environment {env}, agent {agent} drew action {action} with frequency {seen:.4g}; "
            f"its target is {wanted:.4g}. {threads:,} of {self.strays.size:,} threads lie "
            "outside the band that chance allows.",
            "Check that the sampler is given probabilities, not logits, and reads its own row.",
            Where(index=at),
            {"seen": seen, "target": wanted, "draws": self.draws, "threads": threads},
        )


def worst_index(values: NDArray[Any]) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(values.argmax(), values.shape))
