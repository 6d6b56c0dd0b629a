"""Compares where a target stops bootstrapping with where the episodes really ended."""

from collections.abc import Callable

import numpy as np
import torch

from workbench.watching.learning.accusing import Fault, beside_the_log
from workbench.watching.learning.alignment import FEWEST_ROWS
from workbench.watching.learning.blame import Blame
from workbench.watching.learning.graph import numbers
from workbench.watching.learning.log import Flags
from workbench.watching.learning.steps import End
from workbench.watching.learning.stores import Stores
from workbench.watching.rules.learning.checks import MISALIGNED, TARGET
from workbench.watching.rules.learning.critics.batch import SAME_INDEX, Batch
from workbench.watching.sites import Site

_MASK = "Multiply the bootstrap by 1 − terminated."
_WORDS = {
    "mask-inverted": (
        "The end mask is inverted: the target is the bare reward where the episode goes on",
        _MASK,
    ),
    "mask-missing": ("The end mask is missing: the target bootstraps past a termination", _MASK),
    "other-flags": (
        "The end flags are other rows': some targets stop where the episode goes on, and "
        "bootstrap where it has terminated",
        SAME_INDEX,
    ),
    "next-episode": (
        "The target bootstraps from the next episode's first observation",
        "At a time limit, store the final observation as the next one.",
    ),
    "time-limit": (
        "A time limit counts as an end, so the critic learns that the state there is worth nothing",
        "Mask by `terminated` alone. If the time limit is part of the task, this is right as "
        "it is.",
    ),
}
_KINDS = {"terminations": End.TERMINATED, "time_limits": End.TRUNCATED, "ends": End.EITHER}


class Ends:
    """Sorts a batch's rows by what became of the episode, and by what the target does."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._bootstrap = batch, batch.latest.bootstrap
        pairs, logged = batch.last, batch.log.ends(batch.last.at)
        self._ends, self._at = pairs.agreed(logged), pairs.one()
        # In a grid world one step may have been seen both to go on and to meet the time limit.
        self._unended = pairs.agreed(np.isin(logged, (End.NONE, End.TRUNCATED))) == 1
        self._stops, self._goes_on = batch.rows.factors == 0, batch.rows.factors > 0
        self._mask = self._bootstrap.mask if self._bootstrap else None

    @property
    def are_enough(self) -> bool:
        return self._count(self._unended) >= FEWEST_ROWS // 2

    def handling(self) -> dict[str, str]:
        """For each kind of end that is among the rows: `stops` or `bootstraps`."""
        seen = {name: self._ends == end for name, end in _KINDS.items()}
        if (seen["terminations"] | seen["time_limits"]).any():
            del seen["ends"]  # Those steps terminated just at the time limit.
        return {
            name: "stops" if (rows & self._stops).any() else "bootstraps"
            for name, rows in seen.items()
            if (rows & (self._stops | self._goes_on)).any()
        }

    def faults(self) -> list[Fault]:
        limit = self._ends == End.TRUNCATED
        if found := self._inverted():
            flagged = limit & self._goes_on  # The flag is then set where the target bootstraps.
        else:
            flagged = limit & self._stops & ~(limit & self._goes_on).any()
            found = self._other_flags() or self._missing() or self._next_episode()
            flagged &= (
                (self._ends == End.NONE)[self._stops].mean() < 0.9 if flagged.any() else False
            )
        faults = [found] if found else []
        if flagged.any():
            faults.append(self._fault("time-limit", flagged, self._line_of_limit))
            faults[-1].severity, faults[-1].key = "warning", "time limits"
        return faults

    def _count(self, rows: Flags) -> int:
        """Of different transitions, since a row may be drawn again and again."""
        return len(np.unique(self._at[rows]))

    def _inverted(self) -> Fault | None:
        cut = self._unended & self._stops
        if cut.sum() < max(0.8 * self._unended.sum(), FEWEST_ROWS // 2):
            return None
        carried = (self._ends > End.NONE) & self._goes_on
        # Without an end in sight, only a mask beside a discount tells this from γ = 0.
        if not (carried.any() or (self._bootstrap and self._mask and self._bootstrap.discount)):
            return None
        return self._fault("mask-inverted", cut | carried & ~self._unended, self._line_of_mask)

    def _other_flags(self) -> Fault | None:
        inside, carried = self._ends == End.NONE, (self._ends == End.TERMINATED) & self._goes_on
        cut = inside & self._stops
        is_mixed = self._count(carried) >= 2 and 2 <= self._count(cut) < 0.5 * self._count(inside)
        if not is_mixed or self._batch.steps > 1:
            return None
        fault = self._fault("other-flags", carried | cut, self._line_of_flags)
        fault.check = MISALIGNED
        return fault

    def _missing(self) -> Fault | None:
        ended, is_unmasked = self._ends == End.TERMINATED, self._bootstrap and not self._mask
        if is_unmasked and not ended.any() and self._lengths_differ():
            ended = self._ends == End.EITHER
        if self._count(ended & self._goes_on) < 2 or (ended & self._stops).any():
            return None
        if self._batch.steps > 1:
            return self._fault("mask-missing", ended, lambda blame: Stores(blame).of_packed_row())
        if self._mask:  # There is one, so the flags that it is made of are never set.
            return self._fault("mask-missing", ended, lambda blame: Stores(blame).of_end_flag())
        return self._fault("mask-missing", ended, self._line_of_target)

    def _lengths_differ(self) -> bool:
        """Whether episodes end after different numbers of steps, as no time limit's do."""
        rows, either = self._batch.log.transitions, self._at[self._ends == End.EITHER]
        if not len(either):
            return False
        own = (rows["stream"] == rows["stream"][either[0]]) & (
            rows["env"] == rows["env"][either[0]]
        )
        return len(np.unique(np.diff(rows["time"][own & (rows["end"] != End.NONE)]))) > 2

    def _next_episode(self) -> Fault | None:
        pairs, following = self._batch.last, self._batch.next
        wrong = (pairs & following.restarts).found & ~(pairs & following.nexts).found
        if self._batch.steps > 1 or not (wrong := wrong & self._goes_on).any():
            return None
        return self._fault("next-episode", wrong, lambda b: Stores(b).of_next_observation())

    def _fault(self, slip: str, wrong: Flags, locate: Callable[[Blame], Site | None]) -> Fault:
        batch, (words, fix) = self._batch, _WORDS[slip]
        theirs, right = batch.rows.targets[wrong], batch.recomputed()[wrong]
        message = f"{words} ({wrong.sum():,} of {batch.last.found.sum():,} rows)."
        if slip == "next-episode":
            right = np.full_like(right, np.nan)
        elif np.isfinite(gap := np.abs(right - theirs)).any():
            message += (
                f" Those targets are off by {np.nanmean(gap):.3g} on average: a whole γ × the next "
                "value, which grows as the critic learns."
            )
        site = batch.latest.site
        if self._bootstrap:
            site = (self._mask[1] if self._mask else self._bootstrap.total).site
        evidence = beside_the_log(batch.log, self._at[wrong], "target", theirs, right)
        return Fault(TARGET, slip, message, fix, site, locate, evidence=evidence, key="ends")

    def _line_of_target(self, blame: Blame) -> Site | None:
        """For one that is made outside torch."""
        rows = self._batch.rows
        targets = rows.targets[self._goes_on][-8:]
        if self._bootstrap or not len(targets):
            return None
        return blame.site(blame.first_holding(targets, 2e-6 * np.abs(targets).max()))

    def _line_of_mask(self, blame: Blame) -> Site | None:
        """A line that computes the mask, if that is not the line that applies it."""
        maker = self._batch.graph.maker(self._mask[0]) if self._mask else None
        return maker.site if maker and maker.op.pointwise else self._line_of_target(blame)

    def _line_of_flags(self, blame: Blame) -> Site | None:
        flags = numbers(self._mask[0]) if self._mask else None
        forms = () if flags is None else (flags != 0, flags == 0)
        places = [place for form in forms if (place := blame.first_equal(form)) is not None]
        return Stores(blame).that_loses("end") or blame.site(min(places, default=None))

    def _line_of_limit(self, blame: Blame) -> Site | None:
        mask = self._mask[0] if self._mask else None
        behind = self._batch.graph.behind(mask) if isinstance(mask, torch.Tensor) else []
        merges = (e for e in behind if e.op.name in ("logical_or", "bitwise_or", "maximum"))
        return next((entry.site for entry in merges), None) or Stores(blame).of_end_flag()
