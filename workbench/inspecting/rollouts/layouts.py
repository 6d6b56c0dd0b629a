"""Rollouts in another layout than [steps, environments], and how they are put back in it.

They may have been flattened for minibatches, or saved as [environments, steps], as language models'
[batch, tokens] are.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from workbench.core.findings import Finding
from workbench.inspecting.rollouts.arrays import Floats
from workbench.inspecting.rollouts.formulas import RETURNS

_FEWEST_STEPS = 4
_SAMPLED = 1000
_TRIED = 3


class Folding(NamedTuple):
    """A folding is one way to give flat arrays their two axes back."""

    steps: int
    num_envs: int
    order: Literal["C", "F"]

    def applied(self, found: dict[str, Floats]) -> dict[str, Floats]:
        sizes = (self.steps * self.num_envs, (self.steps + 1) * self.num_envs)
        return {
            role: array.reshape(-1, self.num_envs, order=self.order)
            if array.size in sizes
            else array
            for role, array in found.items()
        }

    def __str__(self) -> str:
        order = "step by step" if self.order == "C" else "environment by environment"
        shape = f"{self.steps} steps of {self.num_envs} environments"
        return f"The flat arrays were read as {shape}, {order}."


def stated_foldings(found: dict[str, Floats]) -> list[Folding]:
    """Returns both orders, if an array with an entry for each environment gives their number."""
    size = _flat_size(found)
    rows = ("last_values", "next_values", "last_dones")
    for num_envs in (found[role].size for role in rows if role in found):
        if 1 < num_envs < size and size % num_envs == 0:
            return [
                Folding(size // num_envs, num_envs, "C"),
                Folding(size // num_envs, num_envs, "F"),
            ]
    return []


def likely_foldings(found: dict[str, Floats], errors: list[Finding]) -> list[Folding]:
    """Returns the shapes that may explain why the arrays fit no formula as one environment."""
    size = _flat_size(found)
    kinds = {(error.code, error.evidence["formula"]) for error in errors}
    if not size or kinds != {(RETURNS.code, "none")}:
        return []
    step = errors[0].where.step
    if step is None:
        counts = [n for n in _divisors(size) if 1 < n <= size // _FEWEST_STEPS]
        counts.sort(key=lambda num_envs: miss_at_stride(found, num_envs))
        return [Folding(size // num_envs, num_envs, "C") for num_envs in counts[:_TRIED]]
    # Environment by environment, only the seams miss: all of them but those where an episode ends.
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
    """Returns how badly a result follows from the step that lies `stride` entries later.

    Whatever γ and λ are, a result is linear in its own step and the next one.
    """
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


# Environments first

_CLEARLY_SMOOTHER = 0.7
_ROWS = ("last_values", "last_dones", "next_values", "dones")


class Transposition(NamedTuple):
    """A transposition turns [environments, steps] into [steps, environments]."""

    stated: bool
    """The arrays' shapes leave no doubt of it."""

    def applied(self, found: dict[str, Floats]) -> dict[str, Floats]:
        return {
            role: a.swapaxes(0, 1) if a.ndim > 1 and not _is_row(role, found) else a
            for role, a in found.items()
        }

    def __str__(self) -> str:
        doubt = " If their first axis is time, the sum runs along the wrong one."
        return "The arrays were read as [envs, steps]." + doubt * (not self.stated)


def _is_row(role: str, found: dict[str, Floats]) -> bool:
    """Whether it has one entry for each environment, and none for each step."""
    return role in _ROWS and found[role].size < _steps(found).size


def _steps(found: dict[str, Floats]) -> Floats:
    return min((found[r] for r in ("rewards", "advantages", "returns") if r in found), key=np.size)


def states_envs_first(found: dict[str, Floats]) -> bool:
    """Whether an array has one more column, for the bootstrap, or one entry for each row."""
    shape = _steps(found).shape
    if len(shape) < 2 or shape[1] < 2:
        return False
    extra = (shape[0], shape[1] + 1, *shape[2:])
    sizes = {found[role].size for role in found if _is_row(role, found)}
    num_envs = math.prod(shape) // shape[1]
    by_rows = (
        shape[0] != shape[1] and num_envs in sizes and (num_envs > 1 or "last_values" in found)
    )
    return by_rows or any(array.shape == extra for array in found.values())


def sums_along_second_axis(found: dict[str, Floats]) -> bool:
    """Whether each result follows from its neighbour there, and not from that on the first axis."""
    shape = found["rewards"].shape
    if found["rewards"].size < 100 or min(shape[:2]) < 4:
        return False
    if any(
        found[role].shape != shape for role in found.keys() & {"values", "advantages", "returns"}
    ):
        return False
    first, second = (miss_at_stride(found, math.prod(shape[axis:])) for axis in (1, 2))
    return first > 1e-9 + 100 * second


def may_be_envs_first(found: dict[str, Floats]) -> bool:
    """Whether the second axis may be time.

    A right sum along it is also the mistake `wrong-axis`, and is called that only if the inputs
    show that the first axis is time.
    """
    shape = found["rewards"].shape
    if len(shape) < 2 or shape[1] < 2:
        return False
    for role, array in found.items():
        if _is_row(role, found):
            if array.size > 1 and shape[0] != shape[1]:  # It says how many environments there are.
                return False
        elif array.size > 1 and array.shape[:2] != shape[:2]:
            return False
    inputs = found.get("values", found["rewards"])
    if "mask" in found or shape[0] < 4 or (inputs == 0).mean() > 0.5:
        return True
    # Along time, neighbours are closer than steps far apart. Environments come in no order.
    near = [np.abs(np.diff(inputs, axis=axis)).mean() for axis in (0, 1)]
    far = [np.abs(inputs - np.roll(inputs, shape[a] // 2, a)).mean() for a in (0, 1)]
    in_order = [a < _CLEARLY_SMOOTHER * b for a, b in zip(near, far, strict=True)]
    return not (in_order[0] and not in_order[1] and near[0] < near[1])
