"""Finds the statement that made a wrong value, by looking for the value itself."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch

from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.backends.torch.tensors import dense
from workbench.watching.learning.graph import Floats, numbers
from workbench.watching.learning.steps import Step
from workbench.watching.learning.trail import Statement, Trail
from workbench.watching.sites import Site

_LARGEST = 4_000_000
_SOUGHT = 64
_FEWEST_STEPS = 5
_NOTHING = np.zeros(0)


class Blame:
    """Searches the trail if that has covered this update, and otherwise the tape."""

    def __init__(self, entries: list[Entry], trail: Trail) -> None:
        self._entries, self._trail = entries, trail
        self.has_trail = trail.is_on and len(trail.marks) >= _FEWEST_STEPS
        self._flat: dict[int, Floats] = {}

    @cached_property
    def statements(self) -> list[Statement]:
        if self.has_trail:
            return list(self._trail.statements)
        found = []
        for _, run in groupby(self._entries, lambda entry: entry.site.key):
            statement = Statement(Site())
            for entry in run:
                statement.site = entry.site
                reads = {
                    memory_of(t): t for t in entry.inputs if memory_of(t) not in statement.writes
                }
                statement.reads = reads | statement.reads
                statement.writes |= {memory_of(tensor): tensor for tensor in entry.outputs}
            found.append(statement)
        return found

    @cached_property
    def after_last_step(self) -> int:
        return self.marks[-1][0] if self.marks else 0

    @cached_property
    def marks(self) -> list[tuple[int, Step]]:
        """The latest environment steps, each with the place of the statement that follows it."""
        first = self._trail.count - len(self.statements)
        marks = self._trail.marks if self.has_trail else ()
        return [(count - first, step) for count, step in marks if count >= first]

    def flat(self, value: Any) -> Floats:
        if id(value) not in self._flat:
            self._flat[id(value)] = flatten(value)
        return self._flat[id(value)]

    def written(self, statement: Statement) -> Iterator[Floats]:
        return map(self.flat, statement.writes.values())

    def first_equal(self, batch: Any) -> int | None:
        """The first statement since the last step that wrote just these numbers, in this order."""
        wanted = flatten(batch)
        if len(wanted) < 2 or wanted.min() == wanted.max():
            return None
        for place in range(self.after_last_step, len(self.statements)):
            if any(_is_equal(each, wanted) for each in self.written(self.statements[place])):
                return place
        return None

    def first_holding(
        self, values: Floats, slack: float, among: Callable[[Statement], bool] = bool
    ) -> int | None:
        """An execution of the first statement that wrote most of these numbers, in any order.

        With several rows of numbers, each column is one quantity in several forms, any of which
        will do.
        """
        forms = np.atleast_2d(values)
        forms = forms[:, np.isfinite(forms[0]) & (np.abs(forms) > 50 * slack).any(0)]
        distinct = np.unique(np.nansum(forms, 0), return_index=True)[1]
        forms = forms[:, distinct[:: len(distinct) // _SOUGHT + 1]]
        # A form that is mostly one number, such as a bare reward, is found all over.
        forms = forms[[3 * len(np.unique(form.round(6))) >= len(form) for form in forms]]
        by_site: dict[Any, list[int]] = {}
        for place, statement in enumerate(self.statements if forms.size else ()):
            if statement.writes and among(statement):
                by_site.setdefault(statement.site.key, []).append(place)
        found, never = [], len(self.statements)
        for places in by_site.values():
            written = [(p, each) for p in places for each in self.written(self.statements[p])]
            pool = np.concatenate([each for _, each in written])
            owners = np.repeat([p for p, _ in written], [len(each) for _, each in written])
            order = np.argsort(pool, kind="stable")
            for form in forms:
                hits, by_chance = (nearest(pool[order], form + by, slack) for by in (0, 7 * slack))
                if (hits >= 0).mean() >= 0.4 + (by_chance >= 0).mean():
                    found.append(np.where(hits >= 0, owners[order[hits]], never))
        if not found:
            return None
        # In a loop, one statement may only copy what another has just made.
        holders = found[np.bincount(np.argmin(found, 0)).argmax()]
        return int(np.sort(holders)[(holders < never).sum() // 2])

    def writer(self, identity: Any, before: int) -> int | None:
        """The last statement to write what the one at `before` read."""
        places = self._writers.get(identity, [])
        if not (at := bisect_left(places, before)):
            return None
        maker, read = self.statements[places[at - 1]], self.statements[before].reads[identity]
        # An array that has been freed leaves its identity to another.
        is_same = np.array_equal(self.flat(maker.writes[identity]), self.flat(read))
        return places[at - 1] if is_same or maker.stores or not self.has_trail else None

    @cached_property
    def _writers(self) -> dict[Any, list[int]]:
        writers: dict[Any, list[int]] = {}
        for place, statement in enumerate(self.statements):
            for identity in statement.writes:
                writers.setdefault(identity, []).append(place)
        return writers

    def ancestors(self, place: int, hops: int) -> set[int]:
        """It, and the statements whose results it read, so many times over."""
        found = latest = {place}
        for _ in range(hops):
            writers = (self.writer(key, p) for p in latest for key in self.statements[p].reads)
            latest = {writer for writer in writers if writer is not None} - found
            found = found | latest
        return found

    def source_of(self, place: int, is_wanted: Callable[[Any], bool]) -> int | None:
        """The statement that wrote something of that kind which this one read."""
        reads = self.statements[place].reads.items()
        writers = (self.writer(identity, place) for identity, value in reads if is_wanted(value))
        return max((writer for writer in writers if writer is not None), default=None)

    def site(self, place: int | None) -> Site | None:
        return None if place is None else self.statements[place].site

    def where_apart(self, batch: torch.Tensor, is_earlier: bool) -> Site | None:
        """Of two equal batches, the statement that made the earlier or the later."""
        wanted, places = flatten(batch), []
        for place in range(self.after_last_step, len(self.statements)):
            statement = self.statements[place]
            is_copy = any(_is_equal(self.flat(v), wanted) for v in statement.reads.values())
            if not is_copy and any(_is_equal(each, wanted) for each in self.written(statement)):
                places.append(place)
        return self.site(places[0 if is_earlier else -1]) if places else None


def is_flags(value: Any) -> bool:
    """Whether it holds only 0 and 1, and is no counter that happens to."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return False
    flat = flatten(value)
    return bool(len(flat) and ((flat == 0) | (flat == 1)).all())


def nearest(ordered: Floats, values: Floats, slack: float) -> Any:
    """For each value, the place of one in `ordered` that is within `slack` of it, or −1."""
    if not len(ordered):
        return np.full(len(values), -1)
    places = np.searchsorted(ordered, values - slack).clip(max=len(ordered) - 1)
    return np.where(np.abs(ordered[places] - values) <= slack, places, -1)


def _is_equal(one: Floats, other: Floats) -> bool:
    return one.shape == other.shape and np.allclose(one, other, rtol=1e-5, atol=1e-7)


def flatten(value: Any) -> Floats:
    """All its numbers; none if it is too large, or is not made of numbers."""
    if isinstance(value, torch.Tensor):
        flat = numbers(value) if dense(value) and value.numel() <= _LARGEST else None
        return _NOTHING if flat is None else flat
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.asarray(value)
        usable = array.dtype.kind in "biuf" and array.size <= _LARGEST
        return array.astype(float).ravel() if usable else _NOTHING
    if isinstance(value, Sequence) and not isinstance(value, str) and 0 < len(value) <= 8192:
        parts = [_NOTHING if isinstance(part, Sequence) else flatten(part) for part in value]
        return np.concatenate(parts)
    return _NOTHING
