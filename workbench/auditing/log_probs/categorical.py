"""The usual mistakes in the log-probability of a categorical action."""

from collections.abc import Iterator

import numpy as np
import scipy
from numpy.typing import NDArray

from workbench.auditing.log_probs.judging import (
    Mistake,
    check_log_probs,
    constant_mistake,
    general_mistakes,
)
from workbench.auditing.statistics.sequential import Floats
from workbench.core.findings import Finding

_NORMALISE = "Take log_softmax of the very logits that the action is drawn from."
_LOG_TEMPERATURES = (-4, 4)


def check_categorical(
    returned: Floats, actions: NDArray[np.int_], probs: Floats, unmasked: Floats, tolerance: float
) -> Finding | None:
    """Judges [envs, agents] values. `unmasked` has the rows as given, before any mask."""
    draws = _Draws(actions, probs)
    return check_log_probs(returned, [draws.right], draws.mistakes(returned, unmasked), tolerance)


class _Draws:
    """Actions, and the rows that they were drawn from."""

    def __init__(self, actions: NDArray[np.int_], probs: Floats) -> None:
        self._actions, self._probs = actions, probs
        with np.errstate(divide="ignore"):
            self._logs = np.log(probs)
        own = self._at(self._logs)
        is_drawable = (own > -np.inf) & (actions >= 0) & (actions < probs.shape[-1])
        self.right = np.where(is_drawable, own, np.nan)

    def mistakes(self, returned: Floats, unmasked: Floats) -> Iterator[Mistake]:
        right, logs = self.right, self._logs
        yield from general_mistakes(right)
        yield Mistake("wrong-action", "the likeliest action's, not the drawn one's", logs.max(-1))
        for shift, which in ((1, "next"), (-1, "previous")):
            words = f"the {which} action's, not the drawn one's"
            yield Mistake("wrong-action", words, self._at(np.roll(logs, -shift, -1)))
        yield Mistake("mask", "the mask is not applied to it", np.log(self._at(unmasked)))
        twice = self._at(scipy.special.log_softmax(self._probs, -1))
        yield Mistake("softmax-twice", "softmax is applied twice", twice, _NORMALISE)
        words = "the logit less the largest, which is not normalised"
        yield Mistake("unnormalised", words, right - logs.max(-1), _NORMALISE)
        for axis, what in ((0, "environments"), (1, "agents")):
            words = f"softmax is taken over the {what}, not the actions"
            values = self._at(scipy.special.log_softmax(logs, axis))
            yield Mistake("wrong-axis", words, values, _NORMALISE)
        yield constant_mistake(returned, right)

        def misfit(log_temperature: float) -> float:
            return float(np.nansum((self._tempered(np.exp(log_temperature)) - returned) ** 2))

        best = scipy.optimize.minimize_scalar(misfit, bounds=_LOG_TEMPERATURES, method="bounded")
        temperature = np.exp(best.x)
        words = f"a temperature of {temperature:.3g}"
        fix = "Draw and score with the same temperature, and declare it with --temperature."
        yield Mistake("temperature", words, self._tempered(temperature), fix)
        temperature = np.nansum(right**2) / np.nansum(right * returned)
        if 0 < temperature < np.inf:
            words = f"the logit over a temperature of {temperature:.3g}, which is not normalised"
            yield Mistake("unnormalised", words, right / temperature, _NORMALISE)

    def _tempered(self, temperature: float) -> Floats:
        total = scipy.special.logsumexp(self._logs / temperature, -1)
        return np.asarray(self.right / temperature - total)

    def _at(self, rows: Floats) -> Floats:
        index = self._actions.clip(0, rows.shape[-1] - 1)[..., None]
        return np.take_along_axis(rows, index, -1)[..., 0]
