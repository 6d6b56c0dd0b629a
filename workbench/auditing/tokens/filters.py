"""The distribution that a temperature, top-k, top-p and min-p define.

Every filter keeps the likeliest tokens, so all is worked out by rank. Ties at a cut-off may go
either way, and a sampler may round as its input's type does. So the target is a range: of how many
tokens are kept, and of the share of the draws that any span of ranks gets.
"""

import itertools
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.statistics.sequential import ROUNDING, Floats
from workbench.samplers.settings import MAX_VOCABULARY, DrawSettings

Ranks = NDArray[np.intp]
"""Counted from 0, the likeliest token first."""

_SUM_ROUNDING = 2.0**-25  # what each term can add to the error of a float32 sum below 1
_MOST_SLACK = 30


class Slip(Enum):
    """A wrong way to apply the filters, which no choice of their numbers describes."""

    LATE_TEMPERATURE = auto()
    EARLY_MIN_P = auto()
    ABSOLUTE_MIN_P = auto()
    SHORT_NUCLEUS = auto()
    LONG_NUCLEUS = auto()
    UNSCALED_NUCLEUS = auto()
    UNSCALED_DRAW = auto()


@dataclass(frozen=True)
class Filters:
    """One way to temper and truncate a row. The defaults do nothing."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    before_top_p: tuple[str, ...] = ()
    """The filters whose result top-p renormalises. Nothing else about the order matters."""
    slip: Slip | None = None

    @classmethod
    def declared(cls, settings: DrawSettings) -> "Filters":
        if settings.temperature == 0:
            return cls(top_k=1)
        top_k = settings.top_k or 0
        top_k = top_k if 0 < top_k < MAX_VOCABULARY else 0
        return cls(settings.temperature or 1.0, top_k, settings.top_p or 1.0, settings.min_p or 0.0)

    def orders(self) -> list["Filters"]:
        """Returns each sound order of the truncations that can give another result."""
        others = self._others() if self.top_p < 1 else []
        firsts = (itertools.combinations(others, n) for n in range(len(others), -1, -1))
        return [replace(self, before_top_p=first) for first in itertools.chain(*firsts)]

    @property
    def truncates(self) -> bool:
        return bool(self.order)

    @property
    def order(self) -> list[str]:
        later = [name for name in self._others() if name not in self.before_top_p]
        return [*self.before_top_p, *["top-p"] * (self.top_p < 1), *later]

    def __str__(self) -> str:
        values = {"top-k": f"{self.top_k:,}", "top-p": self.top_p, "min-p": self.min_p}
        steps = [f"{name} {values[name]}" for name in self.order]
        if self.temperature != 1 or not steps:
            steps.insert(0, f"temperature {self.temperature:g}")
        return ", then ".join(steps)

    def _others(self) -> list[str]:
        return ["top-k"] * (self.top_k > 0) + ["min-p"] * (self.min_p > 0)


class Weights(NamedTuple):
    """Tempered logits less the largest, [rows, K], as low and as high as rounding can make them."""

    low: Floats
    high: Floats
    low_sums: Floats
    """[rows, K + 1]: the sum of the exponentials before each rank."""
    high_sums: Floats

    def through_ties(self, kept: Ranks) -> Ranks:
        """Returns how many tokens are kept if all that tie with the last one are."""
        return _count((self.high >= _at(self.low, kept - 1)) & (self.high > -np.inf))

    def above_ties(self, kept: Ranks) -> Ranks:
        """Returns how many of the kept tokens do not tie with the first that is cut."""
        width = self.low.shape[1]
        cut = np.where(kept < width, _at(self.high, np.minimum(kept, width - 1)), -np.inf)
        return _count(self.low > cut)


class Ranked:
    """Rows of logits [rows, K] in falling order, as a sampler got them in a type of that `eps`."""

    def __init__(self, logits: Floats, eps: float) -> None:
        self.logits, self.eps = logits, max(eps, float(np.finfo(np.float32).eps))
        self.sum_error = ROUNDING + _SUM_ROUNDING * logits.shape[1]
        self._weights: dict[float, Weights] = {}

    def log_probs(self, temperature: float) -> Floats:
        scaled = (self.logits - self.logits[:, :1]) / temperature
        return np.asarray(scaled - np.log(np.exp(scaled).sum(1, keepdims=True)))

    def weights(self, temperature: float) -> Weights:
        if temperature not in self._weights:
            # Half an epsilon of each value that a sampler may hold on its way: a logarithm, the
            # quotient, a log-softmax before and after it, and a few probabilities.
            held = (2 * np.abs(self.logits) - self.log_probs(1)) / temperature
            slack = np.minimum(self.eps / 2 * (held - self.log_probs(temperature) + 3), _MOST_SLACK)
            scaled = (self.logits - self.logits[:, :1]) / temperature
            ends = (scaled - slack, scaled + slack)
            sums = (np.pad(np.exp(end).cumsum(1), ((0, 0), (1, 0))) for end in ends)
            self._weights[temperature] = Weights(*ends, *sums)
        return self._weights[temperature]


class Target:
    """What a sampler with these filters may do with the rows. Each count is [rows, 1].

    It keeps from `least` to `most` tokens. The first `sure` are among them, however ties go.
    """

    def __init__(self, rows: Ranked, filters: Filters) -> None:
        self.rows, self.filters = rows, filters
        self._weights = rows.weights(filters.temperature)
        judged = rows.weights(1) if filters.slip is Slip.LATE_TEMPERATURE else self._weights
        possible = _count(rows.logits > -np.inf)
        kept = {"": (possible, possible)}
        if filters.top_k:
            top = np.minimum(possible, filters.top_k)
            kept["top-k"] = top, judged.through_ties(top)
        if filters.min_p:
            kept["min-p"] = self._min_p(judged)
        self._given = np.min([kept[n] for n in ("", *filters.before_top_p) if n in kept], 0)
        if filters.top_p < 1:
            kept["top-p"] = self._top_p(judged, *self._given)
        least, most = np.min(list(kept.values()), 0)
        self.emptied: NDArray[np.bool_] = least == 0
        """Whether a slip may have removed every token, after which anything can be drawn."""
        self.least: Ranks = np.maximum(least, 1)
        self.most = judged.through_ties(np.maximum(most, 1))
        self.sure = judged.above_ties(self.least)

    @property
    def is_certain(self) -> NDArray[np.bool_]:
        return np.asarray(self.sure == self.most)

    def shares(self, starts: Ranks, ends: Ranks) -> tuple[Floats, Floats]:
        """Returns the least and the most probability [rows, spans] of each span of ranks."""
        lows, highs = self._weights.low_sums, self._weights.high_sums
        low = _at(lows, np.minimum(ends, self.sure)) - _at(lows, np.minimum(starts, self.sure))
        high = _at(highs, np.minimum(ends, self.most)) - _at(highs, np.minimum(starts, self.most))
        unscaled = self.filters.slip is Slip.UNSCALED_DRAW
        least, most = self._given if unscaled else (self.least, self.most)
        rest_low = np.maximum(_at(lows, self.sure) - low, _at(lows, least) - high)
        return _share(low, _at(highs, most) - high), _share(high, rest_low)

    def log_probs(self, temperature: float) -> Floats:
        """Returns those of the truncated rows, if the fewest tokens are kept."""
        whole = self.rows.log_probs(temperature)
        return np.asarray(whole - np.log(_at(np.exp(whole).cumsum(1), self.least - 1)))

    def _min_p(self, weights: Weights) -> tuple[Ranks, Ranks]:
        slip, limit = self.filters.slip, np.log(self.filters.min_p)
        weights = self.rows.weights(1) if slip is Slip.EARLY_MIN_P else weights
        low, high = weights.low[:, :1], weights.high[:, :1]
        if is_absolute := slip is Slip.ABSOLUTE_MIN_P:
            low, high = np.log(weights.low_sums[:, -1:]), np.log(weights.high_sums[:, -1:])
        least = np.maximum(_count(weights.low > high + limit), 0 if is_absolute else 1)
        return least, _count(weights.high >= low + limit)

    def _top_p(self, weights: Weights, least: Ranks, most: Ranks) -> tuple[Ranks, Ranks]:
        """Of `least` to `most` tokens, keeps each whose likelier ones have less than top-p."""
        slip, lows, highs = self.filters.slip, weights.low_sums, weights.high_sums
        before_low, before_high = lows[:, :-1], highs[:, :-1]
        rest_low, rest_high = _at(lows, least) - before_low, _at(highs, most) - before_high
        if slip is Slip.UNSCALED_NUCLEUS:  # What was cut counts as if it came first.
            before_low = before_low + lows[:, -1:] - _at(lows, most)
            before_high = before_high + highs[:, -1:] - _at(highs, least)
        top_p, slack = self.filters.top_p, 1.25 * self.rows.eps + self.rows.sum_error
        fewest = _count(_share(before_high, rest_low) < top_p - slack)
        at_most = _count(_share(before_low, rest_high) <= top_p + slack)
        if slip is Slip.UNSCALED_NUCLEUS:
            return fewest, at_most
        more = (slip is Slip.LONG_NUCLEUS) - (slip is Slip.SHORT_NUCLEUS)
        return np.maximum(np.maximum(fewest, 1) + more, 1), at_most + more


def _count(passes: NDArray[np.bool_]) -> Ranks:
    return np.asarray(passes.sum(1, keepdims=True))


def _at(values: Floats, ranks: Ranks) -> Floats:
    return np.take_along_axis(values, ranks, 1)


def _share(own: Floats, rest: Floats) -> Floats:
    return np.asarray(own / np.maximum(own + np.maximum(rest, 0), 1e-300))
