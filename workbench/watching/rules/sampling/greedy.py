"""Gathers the evidence that the actions of a policy gradient were never drawn."""

from itertools import pairwise
from typing import Any

import numpy as np

from workbench.watching.learning.blame import Blame, nearest
from workbench.watching.learning.graph import Floats, called_in, is_square, numbers
from workbench.watching.learning.reading import Reading
from workbench.watching.learning.trail import Statement
from workbench.watching.rules.sampling.pairs import Pairs
from workbench.watching.sites import Site

SURPRISE = 11.6
"""In nats: draws have under one chance in 100,000 of ever reaching it."""
_FEWEST_MEANS, _STEPS = 8, 16

Found = tuple[str, Site, bool]
"""A message, a line, and whether that is the very line that chose the actions."""


class Greed:
    """Counts by the line that scores the actions. One that was not greedy clears it for good."""

    def __init__(self) -> None:
        self._counts: dict[Any, tuple[int, float]] = {}
        self._cleared: set[Any] = set()

    @property
    def has_seen_draws(self) -> bool:
        return bool(self._cleared)

    def _add(self, key: Any, rows: int, surprise: float) -> tuple[int, float]:
        before = self._counts.get(key, (0, 0.0))
        self._counts[key] = before[0] + rows, before[1] + surprise
        return self._counts[key]

    def of_means(self, reading: Reading) -> Found | None:
        """A Gaussian's draw is never its mean. Some of the actions may have been clipped."""
        found = None
        for weighting in reading.weightings:
            start, key = weighting.start, weighting.start.site.key
            if key in self._cleared or not is_square(start):
                continue
            # A KL divergence has such a square too, but no weights of both signs.
            is_score = weighting.weights.min() < 0 < weighting.weights.max()
            is_score |= called_in(start) == "log_prob"
            if not is_score or (squares := numbers(start.outputs[0])) is None:
                continue
            if (squares < 1e-12).mean() < 0.5:
                self._cleared.update(() if key in self._counts else [key])
            elif (count := self._add(key, len(squares), 0)[0]) >= _FEWEST_MEANS:
                message = (
                    "The actions that the policy gradient weights are the Gaussian's own mean, not "
                    f"draws from it ({count:,} were compared). At its mean a log-density has no "
                    "slope, so the mean learns nothing."
                )
                found = message, start.site, False
        return found

    def of_choices(self, pairs: Pairs) -> Found | None:
        key, makers = pairs.choice.entry.site.key, pairs.makers()
        if key in self._cleared or not makers:
            return None
        if any(draw.how not in ("argmax", "outside") for draw in makers):
            self._cleared.add(key)
            return None
        rows = np.arange(len(pairs.rows))
        if not pairs.choice.trained.any():  # Equal answers tie, so no gradient tells the padding.
            is_padded = len(np.unique(pairs.actions[~pairs.paired])) <= 1
            if not is_padded or pairs.choice.output.shape[-1] <= 4:
                return None
            rows = rows[pairs.paired]
        rows = rows[: pairs.most_tables]
        table = pairs.log_probs(rows)
        best = table >= table.max(1, keepdims=True) - (0.1 if pairs.is_coarse else 1e-6)
        if not best[np.arange(len(rows)), pairs.actions[rows, 0].astype(int)].all():
            self._cleared.update(() if self._counts.get(key, (0, 0))[1] > SURPRISE else [key])
            return None
        surprises = -np.log((np.exp(table) * best).sum(1))
        count, surprise = self._add(key, len(rows), float(surprises.sum()))
        if not surprise > SURPRISE:
            return None
        message = (
            f"All {count:,} actions that were compared in the policy gradient are the policy's "
            f"likeliest, although it gives them only {np.exp(-surprise / count):.0%} on average. "
            "They were chosen, not drawn, so no other action is ever tried."
        )
        return message, makers[-1].site, makers[-1].how == "argmax"


def line_that_chose(means: Floats, blame: Blame) -> Site | None:
    """Finds among the statements before each step the one that made its action.

    A step may be given a squashed or scaled form, so any of the scored `means` is sought first.
    """
    means, votes = np.sort(means), []
    for (start, _), (end, step) in pairwise(blame.marks):
        span, action = blame.statements[start:end][-60:], blame.flat(step.action)
        made = (v for each in reversed(span) if not each.stores for v in blame.written(each))
        alike = (v for v in made if len(v) == len(action))
        mean = next((v for v in alike if v.any() and (nearest(means, v, 1e-7) >= 0).any()), None)
        if site := _maker(blame, action if mean is None else mean, span):
            votes.append(site)
        if len(votes) == _STEPS:
            break
    return max(votes, key=votes.count) if votes else None


def _maker(blame: Blame, action: Floats, span: list[Statement]) -> Site | None:
    def is_action(value: Any) -> bool:
        flat = blame.flat(value)
        return flat.shape == action.shape and np.allclose(flat, action)

    def has_it_as_argmax(value: Any) -> bool:
        flat = blame.flat(value)
        if len(flat) < 2 * len(action) or len(flat) % len(action):
            return False
        return bool((flat.reshape(len(action), -1).argmax(1) == action).all())

    places = [p for p, each in enumerate(span) if any(map(is_action, each.writes.values()))]
    if not (len(action) and places):
        return None
    if not (action % 1).any():
        choosers = (p for p in places if any(map(has_it_as_argmax, span[p].reads.values())))
        return next((span[place].site for place in choosers), None)
    # The first computes the mean. Handing that back from a call is not yet taking it as the action.
    for place in places[1:]:
        before, own, after = (span[min(p, len(span) - 1)] for p in (place - 1, place, place + 1))
        hands_back = after.depth < own.depth and any(map(is_action, own.reads.values()))
        if not (own.stores or hands_back or before.depth > own.depth):
            return own.site
    return span[places[0]].site
