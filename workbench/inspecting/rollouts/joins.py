"""What measured targets or weights do where an episode, or the rollout, ends.

Once the recurrence is known, each such step shows what it took from beyond itself, but only up to a
constant: the results may be centred, the values normalised, and a last reward made a penalty. So
each way to treat a kind of end is scored by the distinct steps that it explains, less the numbers
that had to be fitted for it. A mistake must score higher than every right way.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, ClassVar, NamedTuple

import numpy as np

from workbench.inspecting.rollouts.arrays import Flags, Floats
from workbench.inspecting.rollouts.boundaries import moved
from workbench.inspecting.rollouts.formulas import looks_standardised
from workbench.inspecting.rollouts.judgement import shifted
from workbench.inspecting.rollouts.recurrence import (
    Recurrence,
    Table,
    count_distinct,
    some_of,
    sum_backwards,
    times,
)

STOPS, BOOTSTRAPS, UNSEEN, UNCLEAR = "stops", "bootstraps", "unseen", "unclear"
_JUDGED_STEPS = 200
_BENEFIT = 5
"""A right way may miss by this many tolerances, so that no mistake wins by a hair."""


class Way(NamedTuple):
    """One way to treat an end: its name, and what each step then takes from beyond itself."""

    name: str
    amount: Floats
    cuts: bool = True
    """The sum is cut, so the amount is off by the level that centring leaves."""


@dataclass(frozen=True)
class Treatment:
    """The way that fits one kind of end."""

    name: str
    steps: Flags
    amount: Floats | None = None
    score: int = -1
    level: float | None = None
    on_reward: float | None = None
    """The factor on rewards, if only these steps show it."""
    is_free: bool = False
    """The level was fitted, and is confirmed by nothing else."""
    is_mistake: bool = False

    @property
    def fits_nothing(self) -> bool:
        return self.name == UNCLEAR and self.amount is None


class Joins:
    """Judges the terminations, the time limits and the last step of a rollout."""

    end_words: ClassVar[dict[tuple[str, str], str]] = {
        ("terminations", STOPS): "0 after a termination",
        ("terminations", "crosses"): "credit crosses terminations",
        ("terminations", BOOTSTRAPS): "bootstraps at terminations",
        ("terminations", UNCLEAR): "terminations not understood",
        ("time_limits", STOPS): "0 after a time limit",
        ("time_limits", "crosses"): "credit crosses time limits",
        ("time_limits", BOOTSTRAPS): "bootstraps at time limits",
        ("time_limits", UNCLEAR): "time limits not understood",
    }

    def __init__(self, table: Table, recurrence: Recurrence) -> None:
        self.table, self.recurrence = table, recurrence
        self._taken = table.theirs - recurrence.own_part(table)
        self._known = np.isfinite(self._taken) & ~table.resets
        self._last = np.zeros_like(self._known)
        self._last[-1] = True
        self._nothing = np.zeros_like(self._taken)
        only = recurrence.only_reward
        self._unusual = self._nothing if only is None else table.rewards - only
        self.value_scale = -recurrence.on_own or self._scale_of_bootstraps()
        """The factor that brings the critic's outputs to the units of the results."""
        self._subtracted = 0.0 if recurrence.on_own else self.value_scale
        self.on_value = recurrence.on_next + recurrence.trace * self._subtracted
        self.gamma = self.on_value / self.value_scale if self.value_scale else recurrence.trace

    # The three kinds of end

    @cached_property
    def terminations(self) -> Treatment:
        table = self.table
        steps = table.terminated & ~table.truncated & ~self._zeroed
        wrong = self._leaks
        if table.ends_known:
            sources = table.next_values, table.final_values, table.values
            wrong = [*wrong, *(Way("terminal-bootstrap", self._worth(v)) for v in sources)]
        else:  # Some may be time limits, which the script knows from `info`.
            for way, level in product(self._bootstraps, self._levels(steps)):
                near = np.abs(self._taken - way.amount - level) < np.abs(way.amount) / 1000
                steps = steps & ~near
        found = self._best(steps, [Way(STOPS, self._nothing)], wrong)
        if not found.is_mistake and (found.score <= 0 or found.on_reward is not None):
            masked = self._best(steps, [Way(STOPS, self._nothing)], self._overmasked, 2)
            if masked.is_mistake and not masked.is_free:  # A fitted level may be a penalty.
                return masked
        # Standardising one episode of equal rewards gives the same numbers however it ends.
        is_whole = steps.shape[1] == table.ended.sum() == steps[-1].sum() == 1
        is_plain = self.recurrence.only_reward and not self.value_scale
        if is_whole and is_plain and found.score == 0 and looks_standardised(table.theirs):
            return replace(found, name=STOPS)
        return found

    @cached_property
    def time_limits(self) -> Treatment:
        steps = self.table.truncated & ~self.table.terminated & ~self._zeroed
        return self._bootstrapped(steps, self._bootstraps, "truncation-as-termination", self._leaks)

    @cached_property
    def last_step(self) -> Treatment:
        table = self.table
        if self._zeroed.any():
            return Treatment("last-zero", self._zeroed, is_mistake=True)
        steps = self._last & ~table.ended
        own = Way("own-bootstrap", self._worth(table.values))
        wrong = [own] if np.isfinite(table.next_values[steps & self._known]).all() else []
        right = [Way(BOOTSTRAPS, self._worth(table.next_values))]
        found = self._bootstrapped(steps, right, "no-bootstrap", wrong)
        if found.fits_nothing:
            return self._wrong_start(steps & self._known) or found
        return found

    def _wrong_start(self, steps: Flags) -> Treatment | None:
        """Finds what else the loop began with. The right value need not be known for this."""
        table, tolerance = self.table, self._tolerance(steps)
        worth, due = self._worth(table.values), self._worth(table.next_values)
        ways = []
        # Where states often stay as they are, an earlier value may well be the right one.
        if (np.abs(np.diff(worth, axis=0)) > 20 * tolerance).mean() > 0.6:
            first = np.broadcast_to(worth[0], worth.shape)
            ways += [Way("own-bootstrap", worth), Way("first-bootstrap", first)]
        # Earlier rollouts lie beside this one, as further environments.
        carry, count = self.recurrence.trace * self._advantages[0], steps.shape[1]
        beside = np.pad(carry, count, constant_values=np.nan)
        for by in (-1, *(n for n in range(1, min(count, 65)) if not count % n)):
            ways.append(Way("sum-not-reset", due + beside[count + by : 2 * count + by]))
        for way in ways:
            amounts = np.sort(way.amount[steps & np.isfinite(way.amount)])
            if (np.diff(amounts) > 20 * tolerance).sum() >= 2:
                found = self._score(steps, way, self._levels(steps), 1)
                if found.score >= 3:
                    return replace(found, is_mistake=True)
        return None

    def cuts(self, steps: Flags) -> Treatment:
        """Says whether the sum stops or bootstraps at these steps, where no end is flagged."""
        ways = [Way(STOPS, self._nothing), Way(BOOTSTRAPS, self._worth(self.table.ahead))]
        return self._best(steps, ways, [])

    def inverted(self) -> tuple[float, float] | None:
        """Returns γ and γλ, if terminations take what the other steps lack."""
        table, trace = self.table, self.recurrence.trace
        lacks = np.array([abs(self.gamma) < 1e-3, abs(trace) < 1e-3])
        ends = table.terminated if table.terminated.any() else table.truncated
        if not lacks.any() or ends.mean() > 0.5:
            return None
        advantages = shifted(self._advantages, -1)
        for values in (table.ahead, table.next_values):
            terms = np.stack([times(self.value_scale, values), advantages], axis=-1)[..., lacks]
            steps = ends & self._known & np.isfinite(terms.sum(-1))
            if not steps.any():
                continue
            taken, terms, tolerance = self._taken[steps], terms[steps], self._tolerance(steps)
            unusual = self._unusual[steps]
            plain = np.c_[terms, unusual] if unusual.any() else terms
            centred = np.c_[plain, np.ones(len(terms))]
            paid = np.full((len(terms), 1), self._unit * (self.recurrence.only_reward or 0))
            singles = terms[:, -1:], terms.sum(1, keepdims=True), paid
            for columns, least in ((plain, 2), (centred, 2), *((each, 0) for each in singles)):
                factors, _, rank, _ = np.linalg.lstsq(columns, taken, rcond=1e-5)
                fits = np.abs(taken - columns @ factors).max() <= tolerance
                if least:
                    shown = np.ptp(terms @ factors[: lacks.sum()]) > 20 * tolerance
                    shown &= count_distinct(taken) - rank >= least
                else:  # Equal steps show one number, which must then look like a discount.
                    shown = np.abs(taken).max() > 1e3 * tolerance and is_discount(factors[0])
                if fits and shown:
                    found = np.array([self.gamma, trace])
                    found[lacks] = factors[: lacks.sum()]
                    sure = rank == columns.shape[1] == len(factors) and least and self.value_scale
                    if sure and 0 < found[0] <= 1.001 and 0 <= found[1] <= found[0] + 1e-3:
                        return float(found[0]), float(found[1])
                    return (0.99, 0.99 * 0.95) if self.value_scale else (float(found[1]),) * 2
        return None

    # What follows from them

    @cached_property
    def level(self) -> float | None:
        """What is left at a step that takes nothing. It is 0 unless the results are centred."""
        found = (self.last_step, self.time_limits, self.terminations)
        right = [each for each in found if not each.is_mistake]
        levels = [each.level for each in sorted(right, key=lambda each: each.is_free)]
        return next((level for level in levels if level is not None), None)

    @cached_property
    def on_reward(self) -> float | None:
        """The factor on rewards, in the units of the results; None if nothing shows it."""
        fit, stop = self.recurrence, self.terminations
        if fit.only_reward is None:
            return fit.on_reward
        if not fit.only_reward:
            return stop.on_reward
        plain = fit.constant / fit.only_reward
        if abs(abs(plain) - abs(self._unit)) < 1e-3 * abs(plain):
            return plain
        if fit.trace < 0.05 or self.level is None:
            return plain if self.table.are_targets and plain > 0 else None
        paid = fit.constant - self.level * (1 - fit.trace) / fit.trace
        if stop.level is not None and not stop.is_mistake and self.gamma > 0:
            paid += (self.level - stop.level) * (1 - self.gamma) / self.gamma
        elif paid * fit.only_reward * self._unit < 0:
            return None  # Normalised values have an offset, which may outweigh the reward.
        return paid / fit.only_reward

    def recomputed(self, table: Table) -> Floats:
        """Returns what the recurrence gives on `table`, with each end treated rightly."""
        fit = self.recurrence
        own = fit.own_part(table)
        if fit.only_reward is not None:
            on_reward = self._unit if self.on_reward is None else self.on_reward
            own += on_reward * (table.rewards - fit.only_reward)
        level = self._levels(self._last)[-1] if self.level is None else self.level
        result = own + times(fit.on_next, table.ahead)
        finals = np.where(np.isnan(table.final_values), table.values, table.final_values)
        for steps, found, amount in (
            (self._last, self.last_step, self._worth(table.next_values)),
            (table.truncated, self.time_limits, self._worth(finals)),
            (table.terminated, self.terminations, self._nothing),
        ):
            if found.is_mistake or found.amount is None or table is not self.table:
                result[steps] = (own + amount + level)[steps]
            else:
                result[steps] = (own + found.amount + (found.level or 0))[steps]
        unknown = np.isnan(result)
        result[unknown] = table.theirs[unknown]
        result = sum_backwards(result, fit.trace * (table.inner & ~unknown))
        return np.where(table.resets, np.nan, result)

    # The ways

    @property
    def _unit(self) -> float:
        return self.value_scale or 1.0

    def _worth(self, values: Floats) -> Floats:
        return times(self.on_value, values)

    @cached_property
    def _bootstraps(self) -> list[Way]:
        table = self.table
        return [Way(BOOTSTRAPS, self._worth(v)) for v in (table.final_values, table.values)]

    @cached_property
    def _filled(self) -> Floats:
        """The results, with unknown ones worked out from later ones of the same episode."""
        table, fit = self.table, self.recurrence
        unknown = np.isnan(table.theirs) & ~table.ended & ~self._last
        own = fit.own_part(table) + times(fit.on_next, table.ahead)
        own += self._unit * self._unusual  # The constant holds a reward that a reset is not paid.
        return sum_backwards(np.where(unknown, own, table.theirs), fit.trace * unknown)

    @cached_property
    def _advantages(self) -> Floats:
        return self._filled - times(self._subtracted, self.table.values)

    @cached_property
    def _leaks(self) -> list[Way]:
        """The ways in which credit crosses an end. A script may keep or skip a row that resets."""
        table, ways = self.table, []
        before_reset = moved(table.resets, -1)
        carry = times(self.recurrence.trace, shifted(self._advantages, -1))
        row, returned = self._worth(table.ahead), self._worth(table.next_values)
        first = np.where(before_reset, shifted(row, -1), row)
        for carried in (carry, np.where(before_reset, shifted(carry, -1), carry)):
            ways += [Way("flags-ignored", v + carried, False) for v in (row, first, returned)]
            finals = self._worth(table.final_values)
            ways += [Way("sum-crosses", v + carried, False) for v in (0, finals)]
            if not before_reset.any():
                break
        if before_reset.any():  # Cut a step late, the sum takes in the row that only resets.
            unpaid = times(self.recurrence.trace * self.value_scale, table.ahead)
            ways.append(Way("flags-late", row - unpaid))
        # Plain returns need no values, which may be unknown.
        if not (self.recurrence.on_next or self.recurrence.on_own):
            plain = self.recurrence.trace * shifted(self._filled, -1)
            ways.insert(0, Way("flags-ignored", plain, False))
        return [*ways, Way("value-crosses", first)]

    @cached_property
    def _overmasked(self) -> list[Way]:
        """The ways in which a termination's mask takes away the step's own value or reward."""
        table, fit = self.table, self.recurrence
        own = times(self.value_scale, table.values)
        paid = fit.on_reward * table.rewards + self._unit * self._unusual
        # Of equal rewards, a last one of 0 is a penalty that people choose.
        ways = [Way("reward-masked", -paid)] if not fit.only_reward and paid.any() else []
        if self.value_scale and (fit.on_next or fit.on_own):
            ways += [Way("value-masked", own + v) for v in (0, self._worth(table.ahead))]
            if fit.trace > 0.05:  # Otherwise a weight of 0 only leaves the step out.
                paid = paid + self._unit * (fit.only_reward or 0)
                ways.append(Way("value-masked", own - paid))
        return ways

    @cached_property
    def _zeroed(self) -> Flags:
        """Flags the last steps, if their advantages are 0 whatever happened."""
        table, fit = self.table, self.recurrence
        steps = self._last & self._known
        if not steps.any() or fit.trace < 0.05:
            return np.zeros_like(steps)
        amount = times(self._subtracted, table.values) - fit.own_part(table)
        amount -= self._unit * self._unusual
        due = np.where(table.terminated, 0, self._worth(table.next_values))
        right = [Way(BOOTSTRAPS, due), Way(STOPS, self._nothing)]
        # Centring leaves an advantage of 0 at −M, and a cut sum at −γλ·M.
        levels = [level / fit.trace for level in self._levels(steps)]
        zero = self._score(steps, Way("", amount), levels, 1)
        rivals = (self._score(steps, way, self._levels(steps), _BENEFIT).score for way in right)
        return steps & (zero.score > max(zero.is_free, *rivals))

    def _bootstrapped(
        self, steps: Flags, right: list[Way], stopping: str, wrong: list[Way]
    ) -> Treatment:
        """Judges steps that should bootstrap. Without a critic, they can only stop."""
        steps = steps & self._known
        if not steps.any():
            return Treatment(UNSEEN, steps)
        due, stop = right[0].amount[steps], Way(stopping, self._nothing)
        is_known = bool(np.isfinite(due).all())
        worth = np.nan_to_num(due if is_known else self._worth(self.table.values)[steps])
        if np.abs(worth).max() <= (_BENEFIT if is_known else 100) * self._tolerance(steps):
            word = UNCLEAR if self.table.are_targets or self.value_scale else STOPS
            return self._best(steps, [stop._replace(name=word), *right], wrong, 2)
        found = self._best(steps, right, [stop])
        if found.is_mistake and (is_known or not found.is_free):
            return found
        return self._best(steps, right, wrong, 1 if is_known else 2)

    def _scale_of_bootstraps(self) -> float:
        """Returns the factor on the values in returns, where only a bootstrap shows it."""
        table, fit = self.table, self.recurrence
        usual = float(table.are_targets or bool(fit.on_next))
        values = np.where(table.truncated, table.final_values, table.next_values)
        usable = self._known & ~table.terminated & np.isfinite(values) & (self._unusual == 0)
        for steps in (usable & self._last & ~table.ended, usable & table.truncated):
            if fit.trace > 0.05 and count_distinct(values[steps]) >= 3:
                x, y = values[steps] - values[steps].mean(), self._taken[steps]
                y, tolerance = y - y.mean(), self._tolerance(steps)
                slope = float(x @ y / (x @ x))
                expected = fit.on_next + fit.trace * usual
                if np.abs(y - expected * x).max() <= tolerance:
                    break
                if np.abs(y - slope * x).max() <= tolerance < np.ptp(y) / 20:
                    scale = (slope - fit.on_next) / fit.trace
                    return scale if scale > 0 else usual
        return usual

    # Scoring

    def _levels(self, steps: Flags) -> list[float]:
        """Returns the levels that other steps than these suggest, the best guess last."""
        table, fit, levels = self.table, self.recurrence, [0.0]
        for others, amount in (
            (table.terminated, self._nothing),
            (self._last & ~table.ended, self._worth(table.next_values)),
        ):
            left = (self._taken - amount)[others & self._known & ~steps & (self._unusual == 0)]
            if len(left := left[np.isfinite(left)]) and not (others & steps & ~self._last).any():
                levels.append(float(np.median(left)))
        if fit.trace < 0.9999:  # No constant is added to the rewards, and equal ones are unscaled.
            paid = (fit.only_reward or 0) * self._unit
            levels.append((fit.constant - paid) * fit.trace / (1 - fit.trace))
        return levels

    def _particulars(self, at: Any) -> list[Floats]:
        """Returns the numbers that make the steps at these flat indices differ."""
        return [self.table.theirs.ravel()[at], *self.table.terms.reshape(-1, 5)[at].T]

    def _tolerance(self, steps: Flags) -> float:
        terms = self.table.terms[steps][:_JUDGED_STEPS]
        both = np.vstack([terms, terms * [0, 1, 0, 1, 1]])
        rounding = 1e-6 * np.abs(self.table.theirs[steps]).max()
        return float(self.recurrence.tolerance(both).max() + rounding)

    def _best(self, steps: Flags, right: list[Way], wrong: list[Way], least: int = 1) -> Treatment:
        steps = steps & self._known
        if not steps.any():
            return Treatment(UNSEEN, steps)
        levels = self._levels(steps)
        scored = (self._score(steps, way, levels, _BENEFIT) for way in right)
        best = max(scored, key=lambda found: found.score)
        is_settled = best.score > 0 and not best.is_free and best.on_reward is None
        for way in () if is_settled else wrong:
            found = self._score(steps, way, levels if way.cuts else [0.0], 1)
            if found.is_free and best.score >= 0:
                continue  # Both fit only with numbers that were made to measure.
            if found.score > best.score and found.score >= max(least, 1 + found.is_free):
                best = replace(found, is_mistake=True)
        return best if best.score > 0 else replace(best, name=UNCLEAR)

    def _score(self, steps: Flags, way: Way, levels: list[float], slack: float) -> Treatment:
        """Fits as few numbers as it takes: none, a factor on unusual rewards, a level, or both."""
        left = self._taken - way.amount
        usable = steps & np.isfinite(left)
        if not usable.any():
            return Treatment(UNCLEAR, steps)
        at, tolerance = some_of(usable, _JUDGED_STEPS), slack * self._tolerance(usable)
        left, unusual = left.ravel()[at], self._unusual.ravel()[at]
        count = count_distinct(*self._particulars(at))
        slopes = (self._unit, None) if unusual.any() else (0.0,)
        tries = [*product(levels, slopes), *product([None], slopes)]
        for level, slope in sorted(tries, key=lambda pair: pair.count(None)):
            rest = left - (level or 0) - (slope or 0) * unusual
            free = np.c_[np.full(len(at), level is None), unusual * (slope is None)]
            fitted: Any = np.zeros(2)
            rank = 0
            if None in (level, slope):
                fitted, _, found_rank, _ = np.linalg.lstsq(free, rest, rcond=1e-9)
                rank = int(found_rank)
            if np.abs(rest - free @ fitted).max() <= tolerance:
                is_shown = unusual.any() and rank == (level, slope).count(None)
                return Treatment(
                    way.name,
                    steps,
                    way.amount,
                    count - rank,
                    float((level or 0) + fitted[0]),
                    float((slope or 0) + fitted[1]) if is_shown else None,
                    bool(rank),
                )
        return Treatment(UNCLEAR, steps)


def is_discount(factor: float, doubt: float = 3e-6) -> bool:
    """Whether it is a number that people choose for γ, such as 0.99 or 0.995."""
    return bool(0.899 < factor < 0.9995 and abs(factor - round(factor, 3)) < doubt)
