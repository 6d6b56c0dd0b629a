"""Finds the statement that made a wrong value, by looking for the value itself."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby, islice, pairwise
from typing import Any, Literal

import numpy as np
import torch

from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.backends.torch.tensors import dense
from workbench.watching.learning.graph import Floats, numbers
from workbench.watching.learning.steps import Step
from workbench.watching.learning.trail import Statement, Trail
from workbench.watching.sites import Site

Part = Literal["state", "action", "reward", "next", "end"]

_LARGEST = 4_000_000
_SOUGHT = 64
_STEPS_LOOKED_AT = 24
_NOTHING = np.zeros(0)


class Blame:
    """Searches the trail if that has covered this update, and otherwise the tape."""

    def __init__(self, entries: list[Entry], trail: Trail) -> None:
        self._entries, self._trail = entries, trail
        self.has_trail = trail.is_on and len(trail.marks) >= 2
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
        first = self._trail.count - len(self.statements)
        return max(0, self._trail.marks[-1][0] - first) if self.has_trail else 0

    def flat(self, value: Any) -> Floats:
        if id(value) not in self._flat:
            self._flat[id(value)] = _flat(value)
        return self._flat[id(value)]

    def written(self, statement: Statement) -> Iterator[Floats]:
        return map(self.flat, statement.writes.values())

    def first_equal(self, batch: Any) -> int | None:
        """The first statement since the last step that wrote just these numbers, in this order."""
        wanted = _flat(batch)
        if len(wanted) < 2 or wanted.min() == wanted.max():
            return None
        for place in range(self.after_last_step, len(self.statements)):
            if any(_is_equal(each, wanted) for each in self.written(self.statements[place])):
                return place
        return None

    def first_holding(self, values: Floats, slack: float) -> int | None:
        """An execution of the first statement that wrote most of these numbers, in any order."""
        values = np.unique(values[np.isfinite(values) & (np.abs(values) > 50 * slack)])
        values = values[np.linspace(0, len(values) - 1, min(len(values), _SOUGHT)).astype(int)]
        if not len(values):
            return None
        by_site: dict[Any, list[int]] = {}
        for place, statement in enumerate(self.statements):
            if statement.writes:
                by_site.setdefault(statement.site.key, []).append(place)
        found = []
        for places in by_site.values():
            written = [(p, each) for p in places for each in self.written(self.statements[p])]
            pool = np.concatenate([each for _, each in written])
            owners = np.repeat([p for p, _ in written], [len(each) for _, each in written])
            order = np.argsort(pool)
            hits, by_chance = (nearest(pool[order], values + by, slack) for by in (0, 7 * slack))
            if (hits >= 0).mean() >= 0.4 + (by_chance >= 0).mean():
                holders = owners[order[hits[hits >= 0]]]
                found.append((places[0], int(holders.min()), holders))
        if not found:
            return None
        # In a loop, one statement may only copy what another made in the round before.
        return min(found, key=lambda each: np.median(each[2]))[1]

    def writer(self, identity: Any, before: int) -> int | None:
        earlier = range(before - 1, -1, -1)
        return next((place for place in earlier if identity in self.statements[place].writes), None)

    def source_of(self, place: int, is_wanted: Callable[[Any], bool]) -> int | None:
        """The statement that wrote something of that kind which this one read."""
        reads = self.statements[place].reads.items()
        writers = (self.writer(identity, place) for identity, value in reads if is_wanted(value))
        return max((writer for writer in writers if writer is not None), default=None)

    def loop_around(self, place: int) -> int | None:
        """The head of the loop that the statement runs in."""
        depth = self.statements[place].depth
        heads = (p for p in range(place, max(-1, place - 32), -1) if self.statements[p].loops)
        return next((p for p in heads if self.statements[p].depth == depth), None)

    def site(self, place: int | None) -> Site | None:
        return None if place is None else self.statements[place].site

    # Where transitions are stored

    def _after_steps(self) -> Iterator[tuple[dict[Part, Floats], list[Statement]]]:
        """The latest transitions, each with the statements between it and the next."""
        first, marks = self._trail.count - len(self.statements), list(self._trail.marks)
        ends = [count for count, _ in marks[1:]] + [self._trail.count]
        spans = reversed(list(zip(marks, ends, strict=True))) if self.has_trail else ()
        for (start, step), end in islice(spans, _STEPS_LOOKED_AT):
            if start >= first:
                yield _parts_of(step), self.statements[start - first : end - first][:400]

    def before_steps(self) -> Iterator[tuple[Floats, list[Statement]]]:
        """The latest actions, each with the statements between it and the step before."""
        first, marks = self._trail.count - len(self.statements), list(self._trail.marks)
        for (start, _), (end, step) in pairwise(marks[-_STEPS_LOOKED_AT:] if self.has_trail else ()):
            if start >= first:
                yield _flat(step.action), self.statements[start - first : end - first][-60:]

    def _has(self, values: Any, part: Floats) -> bool:
        """Whether one of them is that part of the transition, or one environment's share of it."""
        for value in map(self.flat, values):
            if len(value) and len(part) and not len(part) % len(value):
                rows = part.reshape(-1, len(value))
                if np.isclose(rows, value, rtol=1e-5, atol=1e-7).all(1).any():
                    return True
        return False

    def _whole_store(self, parts: dict[Part, Floats], span: list[Statement]) -> int | None:
        """The statement that hands over an observation and more, as to a replay buffer."""
        for place, statement in enumerate(span):
            arrays = [
                v for v in statement.reads.values() if len(self.flat(v)) > 1
            ] or statement.reads.values()
            observed = any(self._has(arrays, parts[name]) for name in ("state", "next"))
            paid = self._has(statement.reads.values(), parts["reward"])
            acted = self._has(statement.reads.values(), parts["action"])
            if (
                statement.stores
                and len(statement.reads) >= 3
                and (observed + paid + acted >= 2)
                and (paid or statement.slot is None)
            ):
                return place
        return None

    def store(self, part: Part) -> Site | None:
        """The statement that stores whole transitions, or else that part of them."""
        for parts, span in self._after_steps():
            if (whole := self._whole_store(parts, span)) is not None:
                return span[whole].site
        names: tuple[Part, ...] = ("state", "next") if part in ("state", "next") else (part,)
        for parts, span in self._after_steps():
            for statement in span:
                if statement.stores and any(
                    self._has(statement.writes.values(), parts[n]) for n in names
                ):
                    return statement.site
        return None

    def wrong_store(self, part: Part, instead: Part | None = None) -> Site | None:
        """The statement that fails to store that part of each transition, if one is seen to.

        `instead` is the part that turns up in its place.
        """
        votes: list[Site | None] = []
        for parts, span in self._after_steps():
            if (whole := self._whole_store(parts, span)) is None or not len(parts[part]):
                continue
            if not self._has(span[whole].reads.values(), parts[part]):
                votes.append(span[whole].site)
                continue
            inner = [s for s in span[whole + 1 :][:40] if s.stores and s.depth > span[whole].depth]
            right = [s for s in inner if self._has(s.writes.values(), parts[part])]
            twice = [s for s in inner if instead and self._has(s.writes.values(), parts[instead])]
            slots = [s.slot for s in inner if s.slot is not None]
            odd = [s for s in right if s.slot is not None and 2 * slots.count(s.slot) < len(slots)]
            if not right and len(twice) > 1:
                votes.append(twice[0 if part == "state" else -1].site)
            else:
                votes.append(odd[0].site if odd else None)
        blamed = [site for site in votes if site]
        return (
            max(blamed, key=blamed.count) if 6 * len(blamed) >= len(votes) > 0 and blamed else None
        )

    def end_flag_maker(self) -> Site | None:
        """What makes the flag that is stored, if it serves nothing else; or else what stores it."""
        for parts, span in self._after_steps():
            if (whole := self._whole_store(parts, span)) is None:
                continue
            for maker in reversed(span[:whole]):
                flags = [key for key, value in maker.writes.items() if is_flags(value)]
                stored = [key for key in flags if key in span[whole].reads]
                if stored and len(maker.writes) == 1:
                    readers = [s for s in span if stored[0] in s.reads and s.depth == maker.depth]
                    if len({s.site.key for s in readers}) == 1:
                        return maker.site
            return span[whole].site
        return None

    def after_step(self, is_wanted: Callable[[dict[Part, Floats], Statement], bool]) -> Site | None:
        found = (s for parts, span in self._after_steps() for s in span if is_wanted(parts, s))
        return next((statement.site for statement in found), None)

    def step_line(self) -> Site | None:
        """The statement that calls the environment's `step`."""
        return next((span[0].site for _, span in self._after_steps() if span), None)

    def is_stored(self, part: Part) -> bool:
        """Whether some statement, before or after each step, puts that part of it away."""
        first, found = self._trail.count - len(self.statements), []
        for count, step in list(self._trail.marks)[-_STEPS_LOOKED_AT:]:
            near = self.statements[max(0, count - first - 30) : max(0, count - first + 30)]
            stored = (v for s in near if s.stores for v in (*s.reads.values(), *s.writes.values()))
            found.append(self._has(stored, _parts_of(step)[part]))
        return bool(np.mean(found) > 0.9)

    def reads(self, statement: Statement, part: Floats) -> bool:
        return self._has(statement.reads.values(), part)

    def last_to_write(self, part: Part) -> Site | None:
        """The last statement to make that part before it is stored, other than the step itself."""
        for parts, span in self._after_steps():
            if whole := self._whole_store(parts, span):
                stored = span[whole].reads
                for maker in reversed(span[1:whole]):
                    made = [value for key, value in maker.writes.items() if key in stored]
                    if self._has(made, parts[part]):
                        return maker.site
        return None

    def where_apart(self, one: torch.Tensor, other: torch.Tensor) -> Site | None:
        """Of two equal batches, the statement that made the later, unless they are one tensor."""
        if memory_of(one) == memory_of(other):
            return None
        wanted, places = _flat(one), []
        for place in range(self.after_last_step, len(self.statements)):
            statement = self.statements[place]
            is_copy = any(_is_equal(self.flat(v), wanted) for v in statement.reads.values())
            if not is_copy and any(_is_equal(each, wanted) for each in self.written(statement)):
                places.append(place)
        return self.site(places[-1]) if places else None


def is_flags(value: Any) -> bool:
    """Whether it holds only 0 and 1, and is no counter that happens to."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return False
    flat = _flat(value)
    return bool(len(flat) and ((flat == 0) | (flat == 1)).all())


def nearest(ordered: Floats, values: Floats, slack: float) -> Any:
    """For each value, the place of one in `ordered` that is within `slack` of it, or −1."""
    if not len(ordered):
        return np.full(len(values), -1)
    places = np.searchsorted(ordered, values - slack).clip(max=len(ordered) - 1)
    return np.where(np.abs(ordered[places] - values) <= slack, places, -1)


def _is_equal(one: Floats, other: Floats) -> bool:
    return one.shape == other.shape and np.allclose(one, other, rtol=1e-5, atol=1e-7)


def _parts_of(step: Step) -> dict[Part, Floats]:
    given = step.observation, step.action, step.reward, step.returned, step.terminated
    names: Sequence[Part] = ("state", "action", "reward", "next", "end")
    return dict(zip(names, map(_flat, given), strict=True))


def _flat(value: Any) -> Floats:
    """All its numbers; none if it is too large, or is not made of numbers."""
    if isinstance(value, torch.Tensor):
        flat = numbers(value) if dense(value) and value.numel() <= _LARGEST else None
        return _NOTHING if flat is None else flat
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.asarray(value)
        usable = array.dtype.kind in "biuf" and array.size <= _LARGEST
        return array.astype(float).ravel() if usable else _NOTHING
    if isinstance(value, Sequence) and not isinstance(value, str) and 0 < len(value) <= 8192:
        parts = [_NOTHING if isinstance(part, Sequence) else _flat(part) for part in value]
        return np.concatenate(parts)
    return _NOTHING
