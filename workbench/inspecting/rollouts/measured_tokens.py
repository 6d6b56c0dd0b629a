"""Which formula the targets or weights of a running script's token batch follow.

There is no environment to log, so the rewards and values are chosen among the script's own arrays.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, ClassVar

import numpy as np

from workbench.core.findings import Where
from workbench.inspecting.rollouts.arrays import Flags, Floats
from workbench.inspecting.rollouts.boundaries import moved
from workbench.inspecting.rollouts.joins import STOPS, UNCLEAR, UNSEEN, Joins, Treatment, Way
from workbench.inspecting.rollouts.measured import Explanation, explain_table
from workbench.inspecting.rollouts.recurrence import Table, fit_recurrence, sum_backwards

CARRIES = "carries"
_MOST_SEQUENCES = 64
_MOST_SEARCHES = 2
# Tokens, their rewards and their values are often a place apart by design.
_MAY_BE_ALIGNMENT = (
    "rewards-",
    "values-early",
    "values-late",
    "flags-early",
    "flags-late",
    "misordered",
)


@dataclass(frozen=True)
class TokenExplanation:
    """An explanation, with arrays as [sequences, tokens], and the candidates that it rests on."""

    explanation: Explanation
    rewards: int
    values: int | None


def explain_tokens(
    theirs: Floats,
    mask: Flags,
    are_targets: bool,
    rewards: Sequence[Floats],
    values: Sequence[Floats] = (),
) -> TokenExplanation | None:
    """Returns what `theirs` are, or None if they follow nothing that is known.

    All arrays are [sequences, tokens], and `mask` flags the tokens that are trained. `rewards` and
    `values` are candidates, the likeliest first, with their padding as the script left it. A
    mistake is named only if no pair of them makes the script right.
    """
    found: list[TokenExplanation] = []
    searches = 0
    critics: list[tuple[int | None, Floats | None]] = [*enumerate(values)]
    for (v, value), (r, reward) in product(critics or [(None, None)], enumerate(rewards)):
        table = _table(theirs, mask, are_targets, reward, value)
        with np.errstate(all="ignore"):
            if _holds_values(table):
                continue
            fit = fit_recurrence(table, table.inner)
            searches += fit is None
            if fit is None and searches > _MOST_SEARCHES:
                continue
            one = explain_table(table, TokenJoins)
        if one is None or one.formula.startswith(_MAY_BE_ALIGNMENT):
            continue
        # If nothing is carried from token to token, the supposed rewards may be the result itself.
        if fit and abs(fit.trace) < 0.3 and (one.findings or not fit.on_next):
            continue
        found.append(TokenExplanation(_transposed(one, len(theirs)), r, v))
        if not one.findings and one.terminations == STOPS:
            return found[-1]
    return max(found, key=lambda each: len(each.explanation.findings), default=None)


def _table(
    theirs: Floats, mask: Flags, are_targets: bool, rewards: Floats, values: Floats | None
) -> Table:
    """Masked tokens count as rows that only reset, and a token before a gap as a time limit."""
    theirs, rewards, values = (
        np.asarray(array, np.float64)[:_MOST_SEQUENCES].T
        for array in (theirs, rewards, np.zeros(mask.shape) if values is None else values)
    )
    real = mask[:_MOST_SEQUENCES].T
    goes_on = moved(np.logical_or.accumulate(real[::-1])[::-1], -1)
    ahead = np.vstack([values[1:], 0 * values[:1]])
    return Table(
        *(np.where(real, theirs, np.nan), rewards, values, ahead, ahead),
        *(real & ~goes_on, real & goes_on & ~moved(real, -1), ~real, are_targets),
    )


def _holds_values(table: Table) -> bool:
    """Whether the supposed rewards move with the values, as TD errors and advantages do."""
    rewards, values = table.rewards[table.inner], table.values[table.inner]
    change = table.ahead[table.inner] - values
    return len(values) > 2 and any(
        abs(np.corrcoef(rewards, v)[0, 1]) > 0.8 for v in (values, change)
    )


def _transposed(found: Explanation, sequences: int) -> Explanation:
    rest = ((0, sequences - found.offending.shape[1]), (0, 0))
    return replace(
        found,
        recomputed=np.pad(found.recomputed.T, rest, constant_values=np.nan),
        offending=np.pad(found.offending.T, rest),
        findings=[
            replace(f, where=Where(index=(f.where.index or ())[::-1])) for f in found.findings
        ],
    )


class TokenJoins(Joins):
    """Judges each sequence's last token, and the tokens before masked ones such as tool output."""

    end_words: ClassVar[dict[tuple[str, str], str]] = {
        ("terminations", STOPS): "0 after a sequence's last token",
        ("terminations", UNCLEAR): "the last tokens not understood",
        ("terminations", "crosses"): "takes from the padding",
        ("time_limits", STOPS): "cut at masked tokens",
        ("time_limits", CARRIES): "carried across masked tokens",
    }

    @cached_property
    def _through(self) -> Floats:
        """The advantages of a sum that takes no notice of the mask, in the results' units."""
        table, fit = self.table, self.recurrence
        on_reward = fit.on_reward or self._unit
        errors = on_reward * table.rewards + self._worth(table.ahead)
        errors -= self.value_scale * table.values
        sums = sum_backwards(errors, np.full(errors.shape, fit.trace))
        return np.vstack([sums[1:], 0 * sums[:1]])

    def _particulars(self, at: Any) -> list[Floats]:
        return [*super()._particulars(at), self._through.ravel()[at]]

    @cached_property
    def terminations(self) -> Treatment:
        table = self.table
        steps, stop = table.terminated & ~self._zeroed, [Way(STOPS, self._nothing)]
        padding = moved(np.logical_or.accumulate(table.terminated), 1)
        # A token may be masked for other reasons. The score, on the last real one, marks the end.
        score = np.abs(table.rewards * table.terminated).max(0)
        beyond = np.abs(table.rewards * padding).max(0)
        is_end = score > 3 * beyond
        # What is left on the first padded place alone may be a bootstrap.
        deep = padding & moved(padding, 1)
        is_filled = (table.values[deep] != 0).any() or (table.rewards[deep] != 0).any()
        if not is_filled or (beyond > score).mean() > 0.2:
            return self._best(steps, stop, [])
        value, carry = self._worth(table.ahead), self.recurrence.trace * self._through
        leaks = [Way("padding-leaks", amount) for amount in (value + carry, value, carry)]
        return self._best(steps & is_end, stop, leaks, 2)

    @cached_property
    def time_limits(self) -> Treatment:
        table = self.table
        if not table.truncated.any():
            return Treatment(UNSEEN, table.truncated)
        places = np.where(
            table.resets, len(table.resets) - 1, np.arange(len(table.resets))[:, None]
        )
        following = np.roll(np.minimum.accumulate(places[::-1])[::-1], -1, axis=0)
        advantages = table.theirs - self._subtracted * table.values
        skipped = self._worth(table.values) + self.recurrence.trace * advantages
        right = [
            Way(CARRIES, np.take_along_axis(skipped, following, axis=0), cuts=False),
            Way(CARRIES, self._worth(table.ahead) + self.recurrence.trace * self._through),
        ]
        # Answers that are packed into one row each have a score, and do end there.
        paid = [np.abs(table.rewards[ends]).mean() for ends in (table.truncated, table.terminated)]
        wrong = [Way("mask-cuts", self._nothing)] if paid[0] < 0.3 * paid[1] else []
        return self._best(table.truncated, right, wrong, 2)

    def recomputed(self, table: Table) -> Floats:
        """Returns the right results, with the masked tokens skipped."""
        if not self.time_limits.is_mistake:
            return super().recomputed(table)
        order = np.argsort(table.resets, axis=0, kind="stable")
        arrays = {name: a for name in table.__match_args__ if np.ndim(a := getattr(table, name))}
        packed = {name: np.take_along_axis(a, order, axis=0) for name, a in arrays.items()}
        packed["truncated"] = np.zeros_like(table.truncated)
        result = np.empty_like(table.theirs)
        np.put_along_axis(result, order, super().recomputed(replace(table, **packed)), axis=0)  # type: ignore[arg-type]
        return result
