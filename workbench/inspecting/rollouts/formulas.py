"""The right formula and the known wrong ones, away from the ends of episodes.

Each is written for one step, in terms of the user's own numbers at the steps beside it. So it
is tested without a loop, and one wrong step does not spoil the steps before it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.inspecting.rollouts.arrays import Flags, Floats, Rollout


class Parameters(NamedTuple):
    gamma: float
    gae_lambda: float
    spread: float = 1.0
    """With `offset`, it undoes a standardisation."""
    offset: float = 0.0
    reward_scale: float = 1.0


class Steps:
    """Some steps of a rollout. `dt` and `dn` move along time and copies; outside it is NaN."""

    def __init__(
        self, rollout: Rollout, theirs: Floats, are_returns: bool, chosen: NDArray[np.intp]
    ) -> None:
        self._sources = (rollout.rewards, rollout.values, rollout.next_values, theirs)
        self._are_returns = are_returns
        self._near: dict[tuple[int, int], Floats] = {}
        self.time, self.copy = np.divmod(chosen, theirs.shape[1])
        self.using = Parameters(1, 1)

    def _at(self, dt: int, dn: int) -> Floats:
        if (dt, dn) not in self._near:
            steps, copies = self._sources[0].shape
            t, n = self.time + dt, self.copy + dn
            inside = (t >= 0) & (t < steps) & (n >= 0) & (n < copies)
            taken = np.stack([source[t % steps, n % copies] for source in self._sources])
            self._near[dt, dn] = np.where(inside, taken, np.nan)
        return self._near[dt, dn]

    def r(self, dt: int = 0) -> Floats:
        return np.asarray(self._at(dt, 0)[0] * self.using.reward_scale)

    def v(self, dt: int = 0, dn: int = 0) -> Floats:
        return np.asarray(self._at(dt, dn)[1])

    def a(self, dt: int = 0, dn: int = 0) -> Floats:
        plain: Floats = self._at(dt, dn)[3] * self.using.spread + self.using.offset
        return plain - self.v(dt, dn) if self._are_returns else plain

    def g(self, dt: int = 0) -> Floats:
        return self.a(dt) + self.v(dt)

    def delta(self, dt: int = 0) -> Floats:
        return np.asarray(self.r(dt) + self.using.gamma * self._at(dt, 0)[2] - self.v(dt))


@dataclass(frozen=True)
class Formula:
    name: str
    words: str
    fix: str
    miss: Callable[[Steps, float, float], Floats]
    """From the steps, γ and γλ: by how much each step misses this formula."""


RIGHT = "A[t] = δ[t] + γλ·A[t+1], with δ[t] = r[t] + γ·V[t+1] − V[t]"
GAE = Formula("gae", RIGHT, "", lambda s, g, b: s.a() - s.delta() - b * s.a(1))


def gae_through(bootstraps: Floats, carries: Flags) -> Formula:
    """The right formula at every step, given each one's V[t+1] and whether its sum goes on."""

    def miss(s: Steps, gamma: float, trace: float) -> Floats:
        carried = np.where(carries[s.time, s.copy], s.a(1), 0)
        return s.a() - s.r() - gamma * bootstraps[s.time, s.copy] + s.v() - trace * carried

    return Formula("gae", RIGHT, "", miss)


_COMPOUND = "Discount inside the backward loop, so that it compounds: G[t] = r[t] + γ·G[t+1]."
_TIME_AXIS = (
    "Loop backwards over the time axis, for all copies at once. If the arrays are "
    "[copies, steps] by design, transpose them or give last_values."
)
_BACKWARDS = "Run the loop from the last step to the first."
_USE_RIGHT = f"Use {RIGHT}."
_ONCE = "the discount is applied once, not once for each step: "
_ACROSS = "they are summed along the wrong axis, across copies and not over time"

WRONG = (
    Formula(
        "discount-once",
        _ONCE + "G[t] = r[t] + γ·(r[t+1] + r[t+2] + …)",
        _COMPOUND,
        lambda s, g, b: s.g() - s.r() - (g - 1) * s.r(1) - s.g(1),
    ),
    Formula(
        "discount-once",
        _ONCE + "G[t] = γ·(r[t] + r[t+1] + …)",
        _COMPOUND,
        lambda s, g, b: s.g() - g * s.r() - s.g(1),
    ),
    Formula(
        "discount-once",
        _ONCE + "A[t] = δ[t] + γλ·(δ[t+1] + δ[t+2] + …)",
        _USE_RIGHT,
        lambda s, g, b: s.a() - s.delta() - (b - 1) * s.delta(1) - s.a(1),
    ),
    Formula(
        "discount-once",
        _ONCE + "A[t] = γλ·(δ[t] + δ[t+1] + …)",
        _USE_RIGHT,
        lambda s, g, b: s.a() - b * s.delta() - s.a(1),
    ),
    Formula(
        "discount-once",
        _ONCE + "A[t] = δ[t] + γλ·δ[t+1], and later steps are dropped",
        _USE_RIGHT,
        lambda s, g, b: s.a() - s.delta() - b * s.delta(1),
    ),
    Formula(
        "discount-from-start",
        "each reward is discounted from the rollout's start, not from its own step",
        _COMPOUND,
        lambda s, g, b: s.g() - abs(g) ** s.time * s.r() - s.g(1),
    ),
    Formula(
        "discounted-present",
        "the step's own reward is discounted too: G[t] = γ·(r[t] + G[t+1])",
        _COMPOUND,
        lambda s, g, b: s.g() - g * (s.r() + s.g(1)),
    ),
    Formula(
        "discounted-present",
        "γλ also multiplies the step's own δ: A[t] = γλ·(δ[t] + A[t+1])",
        _USE_RIGHT,
        lambda s, g, b: s.a() - b * (s.delta() + s.a(1)),
    ),
    Formula("wrong-axis", _ACROSS, _TIME_AXIS, lambda s, g, b: s.a() - s.delta() - b * s.a(0, 1)),
    Formula(
        "wrong-axis",
        _ACROSS,
        _TIME_AXIS,
        lambda s, g, b: s.a() - s.r() - g * s.v(0, 1) + s.v() - b * s.a(0, 1),
    ),
    Formula(
        "forwards",
        "they are summed forwards in time: A[t] = δ[t] + γλ·A[t−1]",
        _BACKWARDS,
        lambda s, g, b: s.a() - s.delta() - b * s.a(-1),
    ),
    Formula(
        "forwards",
        "they are summed forwards in time: G[t] = r[t] + γ·G[t−1]",
        _BACKWARDS,
        lambda s, g, b: s.g() - s.r() - g * s.g(-1),
    ),
    Formula(
        "same-value",
        "V[t] stands where V[t+1] belongs: δ[t] = r[t] + γ·V[t] − V[t]",
        _USE_RIGHT,
        lambda s, g, b: s.a() - s.r() - (g - 1) * s.v() - b * s.a(1),
    ),
    Formula(
        "no-baseline",
        "the advantages are returns: the values were not subtracted",
        "Use advantages = returns − values.",
        lambda s, g, b: s.a() - s.v() - s.delta() - b * (s.a(1) - s.v(1)),
    ),
    Formula(
        "no-values-added",
        "the returns are advantages: the values were not added",
        "Use returns = advantages + values.",
        lambda s, g, b: s.g() - s.delta() - b * s.g(1),
    ),
    Formula(
        "negated",
        "their sign is reversed",
        _USE_RIGHT,
        lambda s, g, b: s.a() + s.delta() - b * s.a(1),
    ),
)


def misplacement(gamma: float, lam: float, on_value: float, on_trace: float) -> str | None:
    """Names the slip that puts these two factors on V[t+1] and on A[t+1]."""
    slips = {
        "γ and λ are swapped": (lam, gamma * lam),
        "γ is missing from the sum, which decays by λ alone": (gamma, lam),
        "λ is missing from the sum, which decays by γ alone": (gamma, gamma),
        "γ is missing from δ, so V[t+1] is not discounted": (1, gamma * lam),
        "γ is missing altogether": (1, lam),
        "λ also multiplies V[t+1] inside δ": (gamma * lam, gamma * lam),
        "λ multiplies V[t+1] inside δ, and not the sum": (gamma * lam, gamma),
        "the discount is applied once, in δ, and the sum does not decay": (gamma, 1),
        "the discount is applied once, in δ, and later steps are dropped": (gamma, 0),
        "γ is applied twice in the sum": (gamma, gamma * gamma * lam),
        "1 − λ stands where λ belongs": (gamma, gamma * (1 - lam)),
        "V[t+1] is left out of δ": (0, gamma * lam),
    }
    found = (on_value, on_trace)
    return next((words for words, pair in slips.items() if np.allclose(pair, found, 0, 2e-4)), None)
