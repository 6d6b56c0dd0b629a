"""How closely one array of advantages or returns follows a formula, and with which γ and λ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.inspecting.rollouts.arrays import Flags, Floats, Rollout
from workbench.inspecting.rollouts.formulas import Formula, Parameters, Steps

_FITTED_STEPS = 1500
_ROUNDS = 12
_FLOAT32_SLACK = 1e-5


@dataclass(frozen=True)
class Fit:
    formula: Formula
    parameters: Parameters
    share: float
    """Of the steps tried, those that follow the formula."""


class Subject:
    """The user's advantages or returns."""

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
        steps = Steps(self.rollout, self.theirs, self.name == "returns", chosen)
        free = [*free, *(("spread", "offset") if self.standardised else ())]
        widest = max(1.0, min(len(self.theirs), 1000) * self._typical)
        collapses = self.standardised and formula.name != "gae"
        narrowest = collapses * 10 * self._relative * self._typical

        def miss(using: Parameters) -> Floats:
            steps.using = using
            return formula.miss(steps, using.gamma, using.gamma * using.gae_lambda)

        def share(using: Parameters) -> float:
            close = np.abs(miss(using)) <= self.tolerance(using, (steps.time, steps.copy))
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
            using = _descend(miss, start if restart else using, free, judged, kept_share)
            if (reached := share(using)) > best.share:
                best = Fit(formula, using, reached)
            if best.share == 1 or judged.sum() <= 4 * len(free):
                break
        return best


def _descend(
    miss: Callable[[Parameters], Floats],
    using: Parameters,
    free: Sequence[str],
    judged: Flags,
    kept_share: float,
) -> Parameters:
    """Gauss-Newton, on the share of the steps that fit best."""
    for _ in range(_ROUNDS):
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
    """The relative and absolute error to allow, from how coarsely the numbers were stored."""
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
    """Centred or scaled to a deviation of 1, with or without Bessel's correction."""
    count = array.size if axis is None else array.shape[axis]
    if count < 2:
        return False
    deviation = array.std(axis)
    centred = np.abs(array.mean(axis)) < 1e-3 * deviation
    scaled = (deviation < 1.001) & (deviation > 0.999 * np.sqrt(1 - 1 / count))
    return bool(np.all(centred) or np.all(scaled))
