"""Judges a sampler's tallies against every sound order of its filters, and names its mistake.

A sampler fails only if no order fits. Its own is among them, so trying several costs no alpha.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy

from workbench.auditing.statistics.frequencies import TAIL_FIX, worst_index
from workbench.auditing.tokens import mistakes
from workbench.auditing.tokens.filters import Filters
from workbench.auditing.tokens.mistakes import Mistake
from workbench.auditing.tokens.tally import Comparison, Tally
from workbench.core.findings import Finding
from workbench.samplers.checks import BIAS, IMPOSSIBLE_ACTION, OUT_OF_RANGE, TAIL

LEAST_TAIL = 64
"""A tail has at least so many tokens."""

_MOST_CAUSES, _SHOWN_RANKS = 3, 16
_FIX = (
    "Check that the declared options are those in use, that each thread reads its own row, and "
    "that the noise and the sums are float32 or better."
)


class Judge:
    """Keeps the orders of the filters that fit all tallies so far."""

    def __init__(self, declared: Filters) -> None:
        self._declared, self.orders = declared, declared.orders()
        self._tallies: list[Tally] = []

    def check(self, tally: Tally) -> Finding | None:
        if tally not in self._tallies:
            self._tallies.append(tally)
        seen = [tally.compare(order) for order in self.orders]
        if fitting := [each.target.filters for each in seen if each.fits]:
            self.orders = fitting
            return None
        finding = _describe(tally, min(seen, key=lambda each: each.misfit))
        causes = list({mistake.cause: mistake for mistake in self._explanations()}.values())
        if not 0 < len(causes) <= _MOST_CAUSES:
            return finding
        message = f"{finding.message} The draws fit {'; or '.join(c.words for c in causes)}."
        evidence = finding.evidence | {"cause": causes[0].cause}
        return replace(finding, message=message, fix=causes[0].fix, evidence=evidence)

    def not_ruled_out(self) -> list[Mistake]:
        """Returns the usual mistakes that the draws so far fit too."""
        return [*filter(self._fits, mistakes.usual_mistakes(self.orders[0]))]

    def _fits(self, mistake: Mistake) -> bool:
        return all(tally.compare(mistake.filters).fits for tally in self._tallies)

    def _explanations(self) -> list[Mistake]:
        """Returns those that fit, of the most exact kind that has any."""
        orders = self._declared.orders()
        usual = (mistake for order in orders for mistake in mistakes.usual_mistakes(order))
        if fitting := [*filter(self._fits, usual)]:
            return fitting
        if all(_are_places(tally, self.orders) for tally in self._tallies):
            return [mistakes.unsorted(self._declared)]
        return next(([mistake] for mistake in self._looser(orders) if self._fits(mistake)), [])

    def _looser(self, orders: list[Filters]) -> Iterator[Mistake]:
        top_k = max(map(_deepest, self._tallies))
        for order in replace(self._declared, top_k=top_k).orders():
            yield mistakes.other_top_k(order)
        if temperature := _fitted_temperature(self._tallies[0]):
            yield from (mistakes.other_temperature(order, temperature) for order in orders)
        if self._declared.truncates:
            yield from map(mistakes.not_renormalised, orders)


def _describe(tally: Tally, seen: Comparison) -> Finding:
    draws, target = int(tally.trials.sum()), seen.target
    if tally.strays:
        message = f"{tally.strays:,} of {draws:,} draws lie outside 0 to {tally.width - 1:,}."
        fix = "Scale the uniform by the sum of what is kept, and stop the search at its last token."
        return OUT_OF_RANGE.error(message, fix, evidence={"count": tally.strays})
    row = int(seen.cut.argmax()) if seen.cut.any() else worst_index(seen.deviations)[0]
    counts, least, most = tally.by_rank[row], int(target.least[row, 0]), int(target.most[row, 0])
    evidence = {
        "cause": None,
        "vocabulary": tally.width,
        "kept": [least, most],
        "logits": [x for x in tally.rows.logits[row, :_SHOWN_RANKS].tolist() if x > -math.inf],
        "counts": counts[:_SHOWN_RANKS].tolist(),
    }
    kept = f"{most:,}" if least == most else f"{least:,} to {most:,}"
    row_words = f"In a row of {tally.width:,} tokens, of which {kept} should be kept,"
    if seen.cut.any():
        rank, count = most + int(counts[most:].argmax()), int(seen.cut.sum())
        message = (
            f"{row_words} it drew token {tally.tokens[row, rank]:,}, of rank {rank + 1:,}. "
            f"It made {count:,} such draws in {draws:,}."
        )
        return IMPOSSIBLE_ACTION.error(message, _FIX, evidence=evidence | {"count": count})
    at = worst_index(seen.deviations)
    start, end = (int(ends[at[1]]) for ends in tally.spans)
    ranks = f"rank {end:,} gets" if end == start + 1 else f"ranks {start + 1:,} to {end:,} get"
    share = float(seen.counts[at] / tally.trials[row, 0])
    wanted = float(np.clip(share, seen.low[at], seen.high[at]))
    bound = "at least " if share < wanted else "at most "
    message = (
        f"{row_words} {ranks} {share:.4g} of {int(tally.trials[row, 0]):,} draws; "
        f"the target is {bound * bool(seen.high[at] > 1.001 * seen.low[at])}{wanted:.4g}."
    )
    evidence |= {"seen": share, "target": wanted, "largest": abs(share - wanted)}
    check, fix = (TAIL, TAIL_FIX) if least >= LEAST_TAIL else (BIAS, _FIX)
    return check.error(message, fix, evidence=evidence)


def _are_places(tally: Tally, orders: list[Filters]) -> bool:
    """Whether the draws lie where the kept tokens would, if the row were sorted either way."""
    most = np.max([tally.targets[order].most for order in orders], 0)
    beyond, drawn = np.arange(tally.width) >= most, tally.by_token > 0
    is_wrong = (beyond & (tally.by_rank > 0)).any()
    return bool(is_wrong and not ((drawn & beyond).any() and (drawn & beyond[:, ::-1]).any()))


def _deepest(tally: Tally) -> int:
    """Returns the least top-k that keeps every token that was drawn."""
    logits = tally.rows.logits
    last = np.where(tally.by_rank > 0, logits, np.inf).min(1, keepdims=True)
    return int((logits > last).sum(1).max()) + 1


def _fitted_temperature(tally: Tally) -> float | None:
    """Returns the likeliest one among the tokens that were drawn, if any row has several."""
    counts = tally.by_rank * np.isfinite(tally.rows.logits)
    several, drawn = (counts > 0).sum(1) > 1, counts.any(0)
    counts, logits = counts[several][:, drawn], tally.rows.logits[several][:, drawn]

    def misfit(log_temperature: float) -> float:
        scaled = np.where(counts > 0, logits / math.exp(log_temperature), -np.inf)
        return -float(
            (counts * np.where(counts > 0, scipy.special.log_softmax(scaled, 1), 0)).sum()
        )

    if not several.any():
        return None
    return math.exp(scipy.optimize.minimize_scalar(misfit, bounds=(-7, 5), method="bounded").x)
