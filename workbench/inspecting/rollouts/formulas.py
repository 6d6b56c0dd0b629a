"""The right formula and the known wrong ones, and how closely the user's numbers follow each.

Each is written for one step away from the ends of episodes, in terms of the user's own numbers at
the steps beside it. So it is tested without a loop, and one wrong step does not spoil the steps
before it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.core.checks import Check
from workbench.inspecting.rollouts.arrays import Flags, Floats, Rollout

RETURNS = Check(
    code="rollout.returns",
    severities=("error", "warning"),
    commands=("inspect", "watch"),
    summary="Returns or advantages follow a wrong formula, or none.",
    explanation="""
        Each step is compared with A[t] = δ[t] + γλ·A[t+1], within 10⁻⁵ of the sizes of its reward,
        values and result. Standardised results pass, and so do rounded ones.

        `evidence.formula` names the mistake. Errors: `discount-once`, `discount-from-start`,
        `discounted-present`, `misplaced` (γ or λ), `wrong-axis`, `forwards`, `rewards-late`,
        `rewards-early`, `same-value`, `no-baseline`, `no-values-added`, `negated`, `no-bootstrap`,
        `standardised-returns`, or `none` that is known. Warnings: `scaled-rewards`,
        `own-bootstrap`, and a mistake that the arrays leave in doubt.

        `watch` measures the numbers, and fits γ, λ and every scale. It names only a mistake that
        all the steps follow, never `none`. It also knows `reversed`, `misordered`, `last-zero`,
        `wrong-delta`, `values-subtracted`, `values-late`, `values-early`, `rewards-of-others`,
        `rewards-summed`, `first-bootstrap`, `fixed-bootstrap` and `sum-not-reset`.
    """,
    bad="returns[t] = rewards[t] + gamma * rewards[t + 1 :].sum(0)",
    good="returns[t] = rewards[t] + gamma * (1 - dones[t]) * returns[t + 1]",
    unchecked="No rollout was seen, it holds a NaN, or it has too few steps to fit γ and λ.",
    matters_with="returns",
)


class Parameters(NamedTuple):
    """The numbers that a formula is fitted with."""

    gamma: float
    gae_lambda: float
    spread: float = 1.0
    """With `offset`, it undoes a standardisation."""
    offset: float = 0.0
    reward_scale: float = 1.0
    value_scale: float = 1.0


class Steps:
    """Some steps of a rollout. `dt` and `dn` move along its two axes; outside it is NaN.

    `sources` are the rewards, the values, the next values and the user's results.
    """

    def __init__(
        self, sources: Sequence[Floats], are_returns: bool, chosen: NDArray[np.intp]
    ) -> None:
        self._sources = sources
        self._are_returns = are_returns
        self._near: dict[tuple[int, int], Floats] = {}
        self.time, self.env = np.divmod(chosen, sources[0].shape[1])
        self.age = self.time
        """How many steps lie between the start, of the rollout or the episode, and each step."""
        self.using = Parameters(1, 1)

    def _at(self, dt: int, dn: int) -> Floats:
        if (dt, dn) not in self._near:
            steps, num_envs = self._sources[0].shape
            t, n = self.time + dt, self.env + dn
            inside = (t >= 0) & (t < steps) & (n >= 0) & (n < num_envs)
            taken = np.stack([source[t % steps, n % num_envs] for source in self._sources])
            self._near[dt, dn] = np.where(inside, taken, np.nan)
        return self._near[dt, dn]

    def r(self, dt: int = 0) -> Floats:
        return np.asarray(self._at(dt, 0)[0] * self.using.reward_scale)

    def v(self, dt: int = 0, dn: int = 0) -> Floats:
        return np.asarray(self._at(dt, dn)[1] * self.using.value_scale)

    def a(self, dt: int = 0, dn: int = 0) -> Floats:
        plain: Floats = self._at(dt, dn)[3] * self.using.spread + self.using.offset
        return plain - self.v(dt, dn) if self._are_returns else plain

    def g(self, dt: int = 0) -> Floats:
        return self.a(dt) + self.v(dt)

    def delta(self, dt: int = 0) -> Floats:
        on_next = self.using.gamma * self.using.value_scale
        return np.asarray(self.r(dt) + on_next * self._at(dt, 0)[2] - self.v(dt))


@dataclass(frozen=True)
class Formula:
    """A formula is one way to compute advantages, right or wrong, with the words to report it."""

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
        carried = np.where(carries[s.time, s.env], s.a(1), 0)
        return s.a() - s.r() - gamma * bootstraps[s.time, s.env] + s.v() - trace * carried

    return Formula("gae", RIGHT, "", miss)


_COMPOUND = "Discount inside the backward loop, so that it compounds: G[t] = r[t] + γ·G[t+1]."
_TIME_AXIS = (
    "Loop backwards over the time axis, for all environments at once. If the arrays are "
    "[envs, steps] by design, transpose them or give last_values."
)
_BACKWARDS = "Run the loop from the last step to the first."
_USE_RIGHT = f"Use {RIGHT}."
_ONCE = "the discount is applied once, not once for each step: "
_ACROSS = "they are summed along the wrong axis, across environments and not over time"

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
        lambda s, g, b: s.g() - abs(g) ** s.age * s.r() - s.g(1),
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
    """Names the mistake that puts these two factors on V[t+1] and on A[t+1]."""
    mistakes = {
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
    return next(
        (words for words, pair in mistakes.items() if np.allclose(pair, found, 0, 2e-4)), None
    )


# Fitting

_FITTED_STEPS = 1500
_ROUNDS = 12
_FLOAT32_SLACK = 1e-5


@dataclass(frozen=True)
class Fit:
    """How well a formula describes the user's numbers, and with which parameters."""

    formula: Formula
    parameters: Parameters
    share: float
    """Of the steps tried, those that follow the formula."""


class Subject:
    """The subject is the array that is judged: the user's advantages or returns."""

    def __init__(self, rollout: Rollout, name: str, theirs: Floats, standardised: bool) -> None:
        self.rollout, self.name, self.theirs = rollout, name, theirs
        self.standardised = standardised
        self._relative, self._absolute = rounding_of(theirs)
        size = np.abs(rollout.rewards) + np.abs(rollout.values)
        self._size = np.nan_to_num(size + np.nan_to_num(np.abs(rollout.next_values)))
        self._typical = float(self._size.mean())
        self._size += self._typical
        own = np.abs(theirs)
        self._own_size = own + np.vstack([own[1:], own[-1:]]) + own.mean()

    def advantages(self, using: Parameters) -> Floats:
        plain: Floats = self.theirs * using.spread + using.offset
        return plain - self.rollout.values if self.name == "returns" else plain

    def tolerance(self, using: Parameters, at: Any = ...) -> Floats:
        spread = abs(using.spread)
        size: Floats = self._size[at] + spread * self._own_size[at] + abs(using.offset)
        return self._relative * size + self._absolute * max(spread, 1)

    def fit(self, formula: Formula, among: Flags, start: Parameters, free: Sequence[str]) -> Fit:
        """Moves the `free` parameters, in a way that a few odd steps do not disturb."""
        chosen = np.flatnonzero(among)
        if len(chosen) > _FITTED_STEPS:
            chosen = np.random.default_rng(0).choice(chosen, _FITTED_STEPS, replace=False)
        sources = self.rollout.rewards, self.rollout.values, self.rollout.next_values, self.theirs
        steps = Steps(sources, self.name == "returns", chosen)
        free = [*free, *(("spread", "offset") if self.standardised else ())]
        widest = max(1.0, min(len(self.theirs), 1000) * self._typical)
        collapses = self.standardised and formula.name != "gae"
        narrowest = collapses * 10 * self._relative * self._typical

        def miss(using: Parameters) -> Floats:
            steps.using = using
            return formula.miss(steps, using.gamma, using.gamma * using.gae_lambda)

        def share(using: Parameters) -> float:
            close = np.abs(miss(using)) <= self.tolerance(using, (steps.time, steps.env))
            # A fit that ran away would excuse anything.
            sane = narrowest < using.spread <= widest and abs(using.offset) <= widest
            return float(close[judged].mean()) if sane else 0.0

        judged = np.isfinite(miss(start))
        if judged.sum() <= len(free):
            return Fit(formula, start, 0.0)
        best = Fit(formula, start, share(start))
        if best.share == 1 and not self.standardised:
            return best
        using = start
        # On all steps, then on the best of those; last from the start, if the odd ones are huge.
        for restart, kept_share in ((False, 1.0), (False, 0.7), (True, 0.7)) if free else ():
            using = descend(miss, start if restart else using, free, judged, kept_share)
            if (reached := share(using)) > best.share:
                best = Fit(formula, using, reached)
            if best.share == 1 or judged.sum() <= 4 * len(free):
                break
        return best


def descend(
    miss: Callable[[Parameters], Floats],
    using: Parameters,
    free: Sequence[str],
    judged: Flags,
    kept_share: float,
    rounds: int = _ROUNDS,
) -> Parameters:
    """Runs Gauss-Newton on the share of the steps that fit best."""
    for _ in range(rounds):
        missed = miss(using)
        sizes = np.sort(np.abs(missed[judged]))
        kept = judged & (np.abs(missed) <= sizes[int(kept_share * (len(sizes) - 1))])
        nudged = (using._replace(**{name: getattr(using, name) + 1e-6}) for name in free)
        slopes = np.stack([(miss(other) - missed) / 1e-6 for other in nudged], 1)[kept]
        if not (np.isfinite(slopes).all() and kept.any()):
            break
        moves = np.linalg.lstsq(slopes, -missed[kept], rcond=1e-9)[0]
        moved = zip(free, moves.tolist(), strict=True)
        using = using._replace(**{name: getattr(using, name) + by for name, by in moved})
        if np.abs(moves).max() < 1e-7:
            break
    return using


def rounding_of(array: Floats) -> tuple[float, float]:
    """Returns the relative and absolute error to allow, from how coarsely numbers were stored."""
    sample = array.ravel()[:: max(1, array.size // 2000)]
    sample = np.unique(sample[sample != np.round(sample)])
    if len(sample) < 8:
        return _FLOAT32_SLACK, 0.0
    mantissas = np.frexp(sample)[0]
    for bits in (8, 11):  # bfloat16 and float16
        if (mantissas * 2**bits % 1 == 0).all():
            return 2.0**-bits, 0.0
    for decimals in range(2, 7):
        scaled = sample * 10**decimals
        if (np.abs(scaled - np.round(scaled)) < 0.01).all():
            return _FLOAT32_SLACK, 3 * 10.0**-decimals
    return _FLOAT32_SLACK, 0.0


def looks_standardised(array: Floats, axis: int | None = None) -> bool:
    """Whether it is centred or scaled to a deviation of 1, with or without Bessel's correction."""
    count = array.size if axis is None else array.shape[axis]
    if count < 2:
        return False
    deviation = array.std(axis)
    centred = np.abs(array.mean(axis)) < 1e-3 * deviation
    scaled = (deviation < 1.001) & (deviation > 0.999 * np.sqrt(1 - 1 / count))
    return bool(np.all(centred) or np.all(scaled))
