"""A rollout of several copies that was flattened for its minibatches, put back in shape."""

import math
from typing import Literal, NamedTuple

import numpy as np

from workbench.core.findings import Finding
from workbench.inspecting.rollouts.arrays import Floats

_FEWEST_STEPS = 4
_SAMPLED = 1000
_TRIED = 3


class Folding(NamedTuple):
    steps: int
    copies: int
    order: Literal["C", "F"]

    def applied(self, found: dict[str, Floats]) -> dict[str, Floats]:
        sizes = (self.steps * self.copies, (self.steps + 1) * self.copies)
        return {
            role: array.reshape(-1, self.copies, order=self.order) if array.size in sizes else array
            for role, array in found.items()
        }

    def __str__(self) -> str:
        order = "step by step" if self.order == "C" else "copy by copy"
        return f"The flat arrays were read as {self.steps} steps of {self.copies} copies, {order}."


def stated_foldings(found: dict[str, Floats]) -> list[Folding]:
    """Both orders, if an array with one entry for each copy says how many there are."""
    size = _flat_size(found)
    rows = ("last_values", "next_values", "last_dones")
    for copies in (found[role].size for role in rows if role in found):
        if 1 < copies < size and size % copies == 0:
            return [Folding(size // copies, copies, "C"), Folding(size // copies, copies, "F")]
    return []


def likely_foldings(found: dict[str, Floats], errors: list[Finding]) -> list[Folding]:
    """The shapes that may explain why the arrays, taken for one copy, fit no formula."""
    size = _flat_size(found)
    kinds = {(error.code, error.evidence["formula"]) for error in errors}
    if not size or kinds != {("rollout.returns", "none")}:
        return []
    step = errors[0].where.step
    if step is None:
        counts = [n for n in _divisors(size) if 1 < n <= size // _FEWEST_STEPS]
        counts.sort(key=lambda copies: miss_at_stride(found, copies))
        return [Folding(size // copies, copies, "C") for copies in counts[:_TRIED]]
    # Copy by copy, only the seams miss: all of them but those where an episode ends.
    missed = errors[0].evidence["steps"]
    lengths = [n for n in _divisors(math.gcd(step + 1, size)) if n >= _FEWEST_STEPS]
    return [Folding(n, size // n, "F") for n in lengths if missed <= size // n - 1 <= 1.5 * missed]


def _flat_size(found: dict[str, Floats]) -> int:
    rewards = found["rewards"]
    return rewards.size if rewards.shape[:1] == (rewards.size,) else 0


def _divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})


def miss_at_stride(found: dict[str, Floats], stride: int) -> float:
    """Whatever γ and λ are, a result is linear in its own step and its copy's next one."""
    rewards = found["rewards"].ravel()
    theirs = found["advantages" if "advantages" in found else "returns"].ravel()
    values = found.get("values", rewards).ravel()
    counted = np.flatnonzero(found.get("mask", np.ones(len(rewards))).ravel()[:-stride])
    at = np.random.default_rng(0).choice(counted if len(counted) else 1, _SAMPLED)
    terms = [rewards[at], values[at], values[at + stride], theirs[at + stride], np.ones(len(at))]
    table, kept = np.stack(terms, 1), np.ones(len(at), bool)
    for _ in range(3):  # The ends of episodes do not fit, and are left out.
        missed = np.abs(table @ np.linalg.lstsq(table[kept], theirs[at][kept])[0] - theirs[at])
        kept = missed <= np.quantile(missed, 0.7)
    return float(np.median(missed))
