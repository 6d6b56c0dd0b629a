"""The log-density of a Gaussian action, perhaps clipped or squashed, and its usual mistakes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy

from workbench.auditing.log_probs.judging import (
    Mistake,
    check_log_probs,
    constant_mistake,
    general_mistakes,
    log_prob_finding,
    offset,
)
from workbench.auditing.statistics.sequential import Floats
from workbench.core.findings import Finding

LOG_ROOT_TAU = 0.5 * math.log(math.tau)
STABLE_TERMS = {"tanh": "2 × (log 2 − u − softplus(−2u))", "softsign": "−2 × log1p(|u|)"}
"""The logarithm of each squash's slope at u."""
_GAUSSIAN_FIX = "Each component has −((u − mean) / σ)² / 2 − log σ − log(2π) / 2. Sum them."
_SCALE_FIX = "Subtract log((high − low) / 2) once for each component, or leave it out."
_INSIDE = 0.99  # Nearer a bound, a float32 action or the usual epsilon hides too much.


def squash(kind: str, u: Floats) -> Floats:
    return np.tanh(u) if kind == "tanh" else u / (1 + np.abs(u))


def _log_slope(kind: str, y: Floats) -> Floats:
    """Returns the logarithm of the squash's slope where it gives y, or NaN too near a bound."""
    y = np.where(np.abs(y) < _INSIDE, y, np.nan)
    return np.log(1 - y**2) if kind == "tanh" else 2 * np.log(1 - np.abs(y))


@dataclass(frozen=True)
class GaussianDraws:
    """One call's actions, each `middle` + `half` × y. All arrays are [envs, agents, D]."""

    y: Floats
    noise: Floats
    """The standard normal that each came from."""
    mean: Floats
    log_std: Floats
    middle: float
    half: float

    def check_plain(self, returned: Floats, is_clipped: bool, tolerance: float) -> Finding | None:
        # A clipped action has the whole tail's probability, not a density.
        clipped = is_clipped & (np.abs(self.y) >= 1 - 1e-6)
        tail = scipy.special.log_ndtr(-np.sign(self.y) * self.noise)
        terms = np.where(clipped, tail, self._normal)
        right = terms.sum(-1)

        def mistakes() -> Iterator[Mistake]:
            yield from self._of_any_gaussian(np.where(clipped, np.nan, 0))
            yield constant_mistake(returned, right)

        finding = check_log_probs(returned, [right], mistakes(), tolerance)
        if finding and (np.abs(returned - right)[~clipped.any(-1)] <= tolerance).all():
            message = "Clipped actions are returned with the density of the unclipped Gaussian."
            fix = "Return the unclipped action, and clip only what the environment is given."
            return log_prob_finding(message, finding.where.index, "clipped", fix)
        return finding

    def check_squashed(self, returned: Floats, kind: str, tolerance: float) -> Finding | None:
        slope, scale = _log_slope(kind, self.y), math.log(self.half)
        # The scaling to [low, high] is a constant, which many leave out on purpose.
        accepted = [(self._normal - slope - constant).sum(-1) for constant in (scale, 0)]

        def mistakes() -> Iterator[Mistake]:
            for constant in (0, scale):
                yield from self._of_the_squash(kind, constant)
                yield from self._of_any_gaussian(-slope - constant)
            yield self._of_the_scale(returned, accepted[1], tolerance)

        return check_log_probs(returned, accepted, mistakes(), tolerance)

    @property
    def _normal(self) -> Floats:
        return -0.5 * self.noise**2 - self.log_std - LOG_ROOT_TAU

    def _of_any_gaussian(self, rest: Floats) -> Iterator[Mistake]:
        """Yields mistakes in the Gaussian's own terms, and in the sum. `rest` is added to each."""
        terms, square, log_std = self._normal + rest, -0.5 * self.noise**2, self.log_std
        yield from general_mistakes(terms.sum(-1))
        yield Mistake("averaged", "it is averaged over components, not summed", terms.mean(-1))
        for at in (0, -1):
            yield Mistake("one-component", "it is one component's, not their sum", terms[..., at])
        std, count = np.exp(log_std), terms.shape[-1]
        variance, deviation = "the variance is used for σ", "σ is used for the variance"
        changes: list[tuple[str, str, Floats | float]] = [
            ("log-std", "the term log σ is left out", log_std),
            ("log-std", "the terms log σ and log(2π) / 2 are left out", log_std + LOG_ROOT_TAU),
            ("log-std", "the term log σ has the wrong sign", 2 * log_std),
            ("log-std", "σ stands where log σ belongs", log_std - std),
            ("two-pi", "the constant log(2π) / 2 is left out", LOG_ROOT_TAU),
            ("two-pi", "the constant log(2π) is not halved", -LOG_ROOT_TAU),
            (
                "two-pi",
                "the constant log(2π) / 2 is counted once, not for each component",
                LOG_ROOT_TAU * (1 - 1 / count),
            ),
            ("variance", variance, square * (std**-2 - 1) - log_std),
            ("variance", f"{variance} in the exponent", square * (std**-2 - 1)),
            ("variance", f"{variance} in the term log σ", -log_std),
            ("variance", deviation, square * (std - 1) + log_std / 2),
            ("variance", f"{deviation} in the exponent", square * (std - 1)),
            ("variance", f"{deviation} in the term log(2πσ²) / 2", log_std / 2),
            ("exponent", "the exponent is not halved", square),
            ("exponent", "the exponent is not divided by σ²", square * (std**2 - 1)),
            ("exponent", "the density is taken at the mean, not at the draw", -square),
        ]
        for cause, words, change in changes:
            yield Mistake(cause, words, (terms + change).sum(-1), _GAUSSIAN_FIX)

    def _of_the_squash(self, kind: str, constant: float) -> Iterator[Mistake]:
        y, normal, std = self.y, self._normal - constant, np.exp(self.log_std)
        u, action, slope = (
            self.mean + std * self.noise,
            self.middle + self.half * y,
            _log_slope(kind, y),
        )
        other = "softsign" if kind == "tanh" else "tanh"
        twice = f"is of an action that is squashed twice, with {kind} applied to it again"
        terms = [
            ("squash-missing", "is missing", 0 * slope),
            ("squash-doubled", "is doubled", 2 * slope),
            ("squash-negated", "has the wrong sign: it is added, not subtracted", -slope),
            ("squash-halved", "is halved", slope / 2),
            ("squash-averaged", "is averaged over components, not summed", slope / y.shape[-1]),
            ("squashed-twice", twice, _log_slope(kind, squash(kind, y))),
            ("squashed-twice", twice, _log_slope(kind, squash(kind, action))),
            ("squash-argument", "is of the raw action, before the squash", _log_slope(kind, u)),
            ("squash-argument", "is of the action after its scaling", _log_slope(kind, action)),
            ("squash-argument", "is of the mean", _log_slope(kind, squash(kind, self.mean))),
            ("squash-formula", f"is {other}'s, not {kind}'s", _log_slope(other, y)),
            ("squash-formula", f"is {other}'s, not {kind}'s", _log_slope(other, squash(other, u))),
            ("squash-formula", "lacks its logarithm", np.exp(slope)),
            ("squash-formula", "is log(1 − y), with y the squashed action", np.log(1 - y)),
        ]
        fix = (
            f"With u the draw before the squash, subtract {STABLE_TERMS[kind]} for each component."
        )
        for cause, words, term in terms:
            yield Mistake(cause, f"the squashing term {words}", (normal - term).sum(-1), fix)
        words = "the Gaussian's density is taken at the squashed action, not at the draw before it"
        for point in (y, action):
            there = normal + 0.5 * (self.noise**2 - ((point - self.mean) / std) ** 2)
            fix_point = f"Take the density at u. {fix}"
            yield Mistake("density-of-action", words, (there - slope).sum(-1), fix_point)
            both = f"{words}, and the squashing term is missing"
            yield Mistake("density-of-action", both, there.sum(-1), fix_point)

    def _of_the_scale(self, returned: Floats, unscaled: Floats, tolerance: float) -> Mistake:
        """Takes a constant for the scaling's, if that is what a slip in it would give."""
        count, scale = self.y.shape[-1], math.log(self.half)
        found = offset(returned, unscaled)
        slips = {
            "is counted once, not for each component": -scale,
            "has the wrong sign": count * scale,
            "is of high − low, not of half that": -count * (scale + math.log(2)),
            "is counted twice": -2 * count * scale,
            "lacks its logarithm": -count * self.half,
        }
        fitting = [words for words, value in slips.items() if abs(found - value) <= tolerance]
        if not (fitting or scale):
            return constant_mistake(returned, unscaled)
        right = 0 - count * scale
        words = f"a constant of {found:+.4g}, where the scale to [low, high] gives {right:.4g}"
        if fitting:
            words = f"{words}. The scale's constant {', or it '.join(fitting)}"
        return Mistake("scale" if fitting else "constant", words, unscaled + found, _SCALE_FIX)
