"""Puts the rows of an on-policy update back in the order in which they happened."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from workbench.inspecting.rollouts.measured import Explanation, Measured
from workbench.watching.learning.accusing import correlation
from workbench.watching.learning.calls import Call, settle
from workbench.watching.learning.graph import Floats, numbers
from workbench.watching.learning.keys import Keys
from workbench.watching.learning.log import Indices, Log, Pairs
from workbench.watching.learning.steps import End
from workbench.watching.sites import Site

Kind = Literal["targets", "weights"]
Name = tuple[Literal["targets", "weights", "actions"], Any]
"""Of one of the script's arrays: what it is, and which critic's or in which form."""


@dataclass
class Column:
    """One of the script's arrays, as far as its minibatches have shown it."""

    theirs: Floats
    site: Site
    """Where the loss uses it."""
    batch: Any = None
    """Its latest minibatch."""


@dataclass
class Explained:
    """An array whose formula is known."""

    kind: Kind
    column: Column
    found: Explanation
    values: Floats | None
    heads: frozenset[int]
    """The critic's."""


class Rollout:
    """The transitions between two updates, as a table [steps, environments], with the script's
    numbers for them.
    """

    def __init__(self, log: Log, at: Indices) -> None:
        self.log, self.places = log, at + log.dropped
        """Each one's position in the log, counted from the run's start."""
        self.columns: dict[Name, Column] = {}
        self.values: dict[int, list[Floats]] = {}
        """By head: its values of the states, of what each step returned, and of the next states."""

    @classmethod
    def around(cls, log: Log, step: int, trained: Pairs) -> "Rollout | None":
        """The transitions made at that optimiser step, if the trained rows are among them."""
        rows = log.transitions
        recent = trained.where(rows["update"][trained.at] == step)
        if not recent.found.any() or recent.found.sum() < 0.9 * trained.found.sum():
            return None
        at = np.flatnonzero(rows["update"] == step)
        tables = []
        for number in np.unique(rows["stream"][recent.at])[:64]:  # Others are only evaluated on.
            own, count = at[rows["stream"][at] == number], log.streams[number].count
            tables.append(own[len(own) % count :].reshape(-1, count))
        length = len(max(tables, key=np.size))
        return cls(log, np.hstack([table for table in tables if len(table) == length]))

    @property
    def at(self) -> Indices:
        return self.places - self.log.dropped

    @property
    def is_whole(self) -> bool:
        """Whether every row's target and weight are known."""
        columns = [self.first_column("targets"), self.first_column("weights")]
        return all(column and np.isfinite(column.theirs).all() for column in columns)

    def first_column(self, kind: Kind) -> Column | None:
        return next((column for name, column in self.columns.items() if name[0] == kind), None)

    def cells_of(self, pairs: Pairs, picked: Indices | None) -> Indices:
        """For each row, its place in the flattened table; −1 if it has none, or several.

        Equal observations are told apart if the batch is the whole rollout in order, or if
        `picked` says which rows of the whole it is.
        """
        pairs, cells = self._inside(pairs)
        agreed = pairs.agreed(cells)
        picked = np.arange(pairs.count) if picked is None else picked
        if np.isnan(agreed).any() and len(picked) == pairs.count:
            for order in self._orders():
                guess = order[picked.clip(max=len(order) - 1)]
                if (
                    picked.max() < len(order)
                    and pairs.where(guess[pairs.rows] == cells).found.all()
                ):
                    return np.asarray(guess, np.intp)
        return np.asarray(np.nan_to_num(agreed, nan=-1), np.intp)

    def cells_by_value(self, pairs: Pairs, values: Floats, whole: Floats) -> Indices | None:
        """As `cells_of`, if `whole` is the array that these values were picked from."""
        pairs, cells = self._inside(pairs)
        for order in (order for order in self._orders() if len(order) == len(whole)):
            table = np.full(self.places.size, np.nan)
            table[order] = whole
            fits = np.isclose(table[cells], values[pairs.rows], 1e-6, 0)
            if pairs.where(fits).found.all():
                return Pairs(pairs.count, pairs.rows[fits], cells[fits]).one()
        return None

    def _inside(self, pairs: Pairs) -> tuple[Pairs, Indices]:
        """Those of the pairs that are in this rollout, and their places in the flattened table."""
        at = self.at.ravel()
        order = np.argsort(at)
        nearest = order[np.searchsorted(at[order], pairs.at).clip(max=len(at) - 1)]
        inside = at[nearest] == pairs.at
        return pairs.where(inside), nearest[inside]

    def _orders(self) -> list[Indices]:
        """The ways to flatten the table. A script may leave out the rows that only reset."""
        table, real = np.arange(self.places.size).reshape(self.places.shape), self.ends != End.RESET
        return [table.ravel(), table.T.ravel(), table[real], table.T[real.T]]

    def fill(self, key: Name, cells: Indices, values: Floats, site: Site, batch: Any) -> None:
        """The first value for a row stays: a later epoch's may be recomputed."""
        column = self.columns.setdefault(key, Column(np.full(self.places.shape, np.nan), site))
        column.batch, flat = batch, column.theirs.reshape(-1)
        new = (cells >= 0) & np.isnan(flat[cells]) & np.isfinite(values)
        flat[cells[new]] = values[new]

    def read_values(self, calls: list[Call]) -> None:
        """Finds what each network with a single output said of the rollout's observations."""
        heads: dict[int, list[Call]] = {}
        for call in calls:
            for head, output in call.outputs.items():
                if output.numel() == call.rows:
                    heads.setdefault(head, []).append(call)
        settle(calls)
        for head, its in list(heads.items())[:4]:
            keys: Keys = np.concatenate([call.keys for call in its])
            said = numbers(torch.cat([call.outputs[head].reshape(-1).float() for call in its]))
            keys, first = np.unique(keys, return_index=True)
            found = self.log.find(keys)
            tables = []
            for pairs in (found.states, found.returned, found.nexts):
                whole = np.full(len(self.log.transitions), np.nan)
                whole[pairs.at] = said[first][pairs.rows]  # type: ignore[index]
                tables.append(whole[self.at])
            if np.isfinite(tables[0]).any():
                self.values[head] = tables

    @property
    def ends(self) -> Any:
        return self.log.ends(self.at)

    def measured(self, kind: Kind, theirs: Floats, head: int | None) -> Measured:
        rows, ends = self.log.transitions[self.at], self.ends
        # A script may reset in the middle of an episode, and nothing says what it then means.
        broken = np.vstack([~rows["continues"][1:], np.zeros_like(ends[:1], bool)]) & (
            ends == End.NONE
        )
        either = (ends == End.EITHER) | broken
        is_told = bool(np.isin(ends, (End.TERMINATED, End.TRUNCATED)).any())
        values, next_values, final_values = [None] * 3 if head is None else self.values[head]
        return Measured(
            rows["reward"].astype(float),
            (ends == End.TERMINATED) | either,
            ends == End.TRUNCATED,
            ends == End.RESET,
            np.where(broken | (either & is_told), np.nan, theirs),
            kind,
            values,
            next_values,
            final_values,
            ends_known=is_told or not either.any(),
        )

    def order_of(self, flat: Floats, truth: Floats) -> str | None:
        """Whether an array of the whole rollout is flattened by `steps` or by `environments`."""
        if len(flat) % truth.size or not len(flat):
            return None
        first = flat.reshape(truth.size, -1)[:, 0]
        fits = {
            "steps": correlation(first, truth.ravel()),
            "environments": correlation(first, truth.T.ravel()),
        }
        best = max(fits, key=fits.__getitem__)
        return best if fits[best] > 0.9 else None
