"""One critic's latest rows, and the logged transitions that they are."""

from dataclasses import replace
from typing import Literal

import numpy as np

from workbench.watching.learning import alignment
from workbench.watching.learning.alignment import FEWEST_ROWS, logged
from workbench.watching.learning.graph import Floats
from workbench.watching.learning.keys import UNKNOWN
from workbench.watching.learning.log import Pairs
from workbench.watching.learning.reader import UpdateRead
from workbench.watching.learning.rows import Source
from workbench.watching.learning.samples import Sample
from workbench.watching.learning.steps import End
from workbench.watching.sites import Site

Side = Literal["state", "next"]

SAME_INDEX = "Store and index all the parts of a transition alike."
_MOST_STEPS_AHEAD = 10


class Batch:
    """`rows` has the numbers of several updates, and `latest` the tensors of the last."""

    def __init__(self, update: UpdateRead, latest: Sample, rows: Sample) -> None:
        self.update, self.log, self.graph = update, update.log, update.reading.graph
        self.latest, self.rows = latest, rows
        self.state = self.log.find(rows.states)
        self.here = alignment.real(self.log, self.state.states)
        """The transitions that start from each row's state."""
        if latest.bootstrap is None:
            self.rows = self._fitted_outside_torch()
        self.next = self.log.find(self.rows.nexts)
        self.arrivals = self.next.nexts | self.next.returned | self.next.restarts
        """The transitions that each row's next state came after."""
        self.both = self.here.found & self.next.anywhere
        self.consistent = self.here & self.arrivals
        self.steps = 1
        """How far ahead the next state is."""
        self.first = self.last = self.here.where(self.here.at < 0)
        """Each row's transition, or for an n-step target its first and its last."""
        self.states_disagree = False
        """Whether the state and the next state are logged, and plainly do not go together."""
        self._match()

    def paid(self, pairs: Pairs, by: int = 0) -> Floats:
        return logged(self.log, pairs, self.log.transitions["reward"].__getitem__, by)

    @property
    def discount(self) -> float:
        """Over all the target's steps."""
        factors, bootstrap = self.rows.factors, self.latest.bootstrap
        if (factors > 0).any():
            return float(np.median(factors[factors > 0]))
        return (bootstrap and bootstrap.discount) or 0.0

    @property
    def states_are_same(self) -> bool:
        return bool((self.rows.states == self.rows.nexts)[self.both].mean() >= 0.9)

    def recomputed(self) -> Floats:
        """The targets by the logged ends, with the script's own rewards, γ and values."""
        ends, rows = self.last.agreed(self.log.ends(self.last.at)), self.rows
        factors = np.where((ends == End.EITHER) | (self.steps > 1), rows.factors, self.discount)
        factors = np.where(ends == End.TERMINATED, 0, factors)
        targets = rows.rewards + np.where(factors == 0, 0, factors * rows.values)
        return np.where(np.isnan(ends), np.nan, targets)

    def source(self, side: Side) -> Source | None:
        """The batch of observations that the value, or the bootstrap, was computed from."""
        latest, rows = self.latest, self.update.rows
        if side == "state":
            tensor = latest.regression.prediction if latest.regression else None
        else:
            tensor = latest.bootstrap.value if latest.bootstrap else None
        return traced.source if rows and (traced := rows.of(tensor)) else None

    def use_of(self, side: Side) -> Site:
        if source := self.source(side):
            calls, other = self.update.calls, self.source("next" if side == "state" else "state")
            site, *others = (
                calls.caller_of(each.layer, each.joined_at, self.latest.site)
                for each in filter(None, (source, other))
            )
            if other and others[0].key == site.key:
                return calls.line_apart(source.layer, other.layer) or site
            return site
        return (
            self.latest.value_site
            if side == "next" and self.latest.value_site.own
            else self.latest.site
        )

    def _fitted_outside_torch(self) -> Sample:
        """A target made in NumPy or of Python's numbers counts if one γ gives nearly all of it."""
        rows, paid = self.rows, self.paid(self.here)
        rest, rounding = rows.targets - paid, 1e-5 * (np.abs(rows.targets) + np.abs(paid))
        stops = np.abs(rest) <= rounding
        goes_on = (np.abs(rest) > 100 * rounding) & np.isfinite(rest / rows.values)
        gamma = np.median((rest / rows.values)[goes_on]) if goes_on.sum() >= 2 else np.nan
        fits = ~stops & (np.abs(rest - gamma * rows.values) <= rounding)
        needed = max(0.9 * np.isfinite(rest).sum(), FEWEST_ROWS // 2)
        if not 0.3 < gamma <= 1.0001 or (fits | stops).sum() < needed:
            return replace(rows, nexts=np.full_like(rows.nexts, UNKNOWN))
        factors = np.where(stops, 0, np.where(fits, gamma, np.nan))
        nexts = np.where(stops, UNKNOWN, rows.nexts)
        return replace(rows, rewards=paid, factors=factors, nexts=nexts)

    def _match(self) -> None:
        here, located, agreeing = self.here, self.both.sum(), self.consistent.found.sum()
        # Without a next state, a row goes by its state. But one that the tape shows and the log
        # lacks may be a model's, with an action and an end of its own.
        alone = (self.rows.nexts[here.rows] == UNKNOWN) & (self.latest.bootstrap is None)
        if located < FEWEST_ROWS // 2:
            self.first = self.last = here.where(alone)
        elif self._is_one_step(agreeing / located):
            # A final observation may have been normalised, dropped or replaced.
            lost = ~self.next.anywhere[here.rows] & (self.log.ends(here.at) != End.NONE)
            lost &= agreeing >= 0.9 * located
            self.first = self.last = self.consistent | here.where(alone | lost)
        elif self.states_are_same or not self._match_steps_ahead():
            # Where states are few, relabelled or mirrored rows may each meet some logged state.
            is_plain = agreeing <= (0.3 if self.both.mean() >= 0.7 else 0.05) * located
            is_plain = (is_plain or self.states_are_same) and not self._has_several_discounts()
            self.states_disagree = bool(
                located >= FEWEST_ROWS and is_plain and not self._is_far_ahead()
            )

    def _is_one_step(self, agreeing: float) -> bool:
        """Where states repeat, many rows of an n-step target look like single steps by chance."""
        repeat = len(self.here.at) > 1.5 * self.here.found.sum()
        is_enough = agreeing >= (0.97 if repeat else 0.6)
        return is_enough and not self._never_moves() and not self._has_several_discounts()

    def _has_several_discounts(self) -> bool:
        """An n-step window is shorter before a time limit."""
        factors = self.rows.factors[self.rows.factors > 0]
        return len(factors) > 0 and bool(factors.max() > 1.001 * factors.min())

    def _never_moves(self) -> bool:
        """In a grid world most states can follow themselves, by a wall, but not all rows do."""
        if self.both.sum() < FEWEST_ROWS or (self.rows.states != self.rows.nexts)[self.both].any():
            return False
        return len((self.here & self.next.returned).at) < 0.6 * len(self.here.at)

    def _match_steps_ahead(self) -> bool:
        moved, reached, starts = self.here, self.consistent, self.consistent
        counts = [self.consistent.found.sum()]
        for ahead in range(1, _MOST_STEPS_AHEAD):
            moved = moved.moved(self.log, 1)
            arrived = moved & self.arrivals
            counts.append(arrived.found.sum())
            reached, starts = reached | arrived, starts | arrived.moved(self.log, -ahead)
        steps = int(np.argmax(counts)) + 1
        if steps == 1 or max(counts) < 0.5 * self.both.sum():
            return False
        # Two steps ahead with one step's reward is an index that is off by one.
        paid = self.paid(self.here)
        fit = alignment.affine_fit(paid, self.rows.rewards)
        if steps == 2 and fit and (fit == (1, 0) or np.nanstd(paid) > 0):
            return False
        self.steps, self.first, self.last = steps, starts, reached
        return True

    def _is_far_ahead(self) -> bool:
        rows = self.log.transitions
        first, last = self.here.one()[self.both], self.arrivals.one()[self.both]
        is_same = (rows["env"][first] == rows["env"][last]) & (last >= 0)
        gaps = (rows["time"][last] - rows["time"][first])[is_same]
        counts = np.unique(gaps[gaps >= _MOST_STEPS_AHEAD], return_counts=True)[1]
        return bool(counts.max(initial=0) >= 0.4 * self.both.sum())
