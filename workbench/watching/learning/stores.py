"""Finds the statements that put each transition away, from the values that they handle."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal

import numpy as np

from workbench.watching.learning.blame import Blame, is_flags
from workbench.watching.learning.graph import Floats
from workbench.watching.learning.steps import Step, count_of
from workbench.watching.learning.trail import Statement
from workbench.watching.sites import Site

Part = Literal["state", "action", "reward", "next", "end"]

_PARTS: tuple[Part, ...] = ("state", "action", "reward", "next", "end")
_NEIGHBOURS: dict[Part, Part] = {"state": "next", "next": "state"}
_STEPS, _LIMITS, _STATEMENTS = 32, 4, 400


@dataclass
class _Span:
    """One transition, and the statements between it and the next."""

    step: Step
    parts: dict[Part, Floats]
    """Each as [environments, numbers]."""
    statements: list[Statement]
    before: list[Statement]
    whole: int | None = None
    """The statement that hands over the whole transition, as to a replay buffer."""

    @property
    def puts(self) -> list[Statement]:
        """The statements that store its parts, one each."""
        if self.whole is None:
            return [statement for statement in self.statements if statement.stores]
        depth = self.statements[self.whole].depth
        inside = takewhile(lambda s: s.depth > depth, self.statements[self.whole + 1 :])
        return [statement for statement in inside if statement.stores]


class Stores:
    """Answers None to everything unless the trail has covered some environment steps."""

    def __init__(self, blame: Blame) -> None:
        self._blame = blame

    @cached_property
    def _spans(self) -> list[_Span]:
        """Newest first."""
        blame, spans = self._blame, []
        marks = blame.marks
        ends = [place for place, _ in marks[1:]] + [len(blame.statements)]
        limits = [i for i, (_, step) in enumerate(marks) if blame.flat(step.truncated).any()]
        endings = [i for i, (_, step) in enumerate(marks) if blame.flat(step.terminated).any()]
        for i in sorted(
            {*limits[-_LIMITS:], *endings[-_LIMITS:], *range(len(marks))[-_STEPS:]}, reverse=True
        ):
            start, step = marks[i]
            after = blame.statements[start : min(ends[i], start + _STATEMENTS)]
            before = blame.statements[max(0, start - 30) : start]
            spans.append(_Span(step, self._parts_of(step), after, before))
            self._find_whole(spans[-1])
        # What follows only some steps, such as an update, is no store.
        sites = Counter(s.statements[s.whole].site for s in spans if s.whole is not None)
        for span in spans:
            if span.whole is not None and 2 * sites[span.statements[span.whole].site] < len(spans):
                span.whole = None
        return spans

    def _parts_of(self, step: Step) -> dict[Part, Floats]:
        given = step.observation, step.action, step.reward, step.returned, step.terminated
        count = count_of(step.reward)
        flat = (self._blame.flat(value) for value in given)
        tables = (each.reshape(count, -1) if not each.size % count else each[None] for each in flat)
        return dict(zip(_PARTS, tables, strict=True))

    def _envs_in(self, values: Iterable[Any], part: Floats) -> set[int]:
        """The environments whose share of that part is among the values."""
        found: set[int] = set()
        for value in map(self._blame.flat, values):
            if value.size == part.size > 0 and np.allclose(part.ravel(), value, 1e-5, 1e-7):
                found |= set(range(len(part)))
            elif value.size == part.shape[1] > 0:
                found |= set(np.flatnonzero(np.isclose(part, value, 1e-5, 1e-7).all(1)).tolist())
        return found

    def _reads(self, statement: Statement, span: _Span, part: Part) -> bool:
        return bool(self._envs_in(statement.reads.values(), span.parts[part]))

    def _writes(self, statement: Statement, span: _Span, part: Part) -> bool:
        return bool(self._envs_in(statement.writes.values(), span.parts[part]))

    def _find_whole(self, span: _Span) -> None:
        for place, statement in enumerate(span.statements):
            if not statement.stores or len(statement.reads) < 3:
                continue
            is_wide = span.parts["next"].shape[1] > 1
            values = [v for v in statement.reads.values() if self._blame.flat(v).size > is_wide]
            seen = self._envs_in(values, span.parts["state"]) | self._envs_in(
                values, span.parts["next"]
            )
            paid, acted = (self._reads(statement, span, part) for part in ("reward", "action"))
            following = span.statements[place + 1 :]
            inner = takewhile(lambda s, depth=statement.depth: s.depth > depth, following)  # type: ignore[misc]
            # It may be given only normalised and scaled forms, but then fills an array with each.
            is_known = bool(seen) + paid + acted >= 2 or sum(s.slot is not None for s in inner) > 2
            if is_known and (statement.hands_over or len(statement.writes) > 2):
                span.whole = place
                # It may read all environments' arrays, and hand over one row of each.
                handed = [v for each in span.puts or [statement] for v in each.writes.values()]
                own = self._envs_in(handed, span.parts["state"]) | self._envs_in(
                    handed, span.parts["next"]
                )
                if len(own) == 1:
                    span.parts = {
                        name: table[[*own]] if len(table) > 1 else table
                        for name, table in span.parts.items()
                    }
                return

    def of(self, part: Part) -> Site | None:
        """The statement that stores whole transitions, or else that part of them."""
        wholes = [
            span.statements[span.whole].site for span in self._spans if span.whole is not None
        ]
        if wholes:
            return self._beside_whole(part) or wholes[0]
        for name in (part, _NEIGHBOURS.get(part, part)):
            votes = Counter(
                s.site for span in self._spans for s in span.puts if self._writes(s, span, name)
            )
            if votes and 2 * max(votes.values()) > len(self._spans):
                return votes.most_common(1)[0][0]
        return None

    def _beside_whole(self, part: Part) -> Site | None:
        """The statement that stores that part, if the one that stores the others leaves it out."""
        votes = Counter[Site]()
        for span in (span for span in self._spans if span.whole is not None):
            whole = span.statements[span.whole or 0]
            if whole.slot is not None and not self._writes(whole, span, part):
                puts = (s for s in span.statements if s.slot is not None and s.depth == whole.depth)
                votes.update({s.site for s in puts if self._writes(s, span, part)})
        return next((site for site, count in votes.items() if 2 * count > len(self._spans)), None)

    def of_reference(self) -> Site | None:
        """The statement that keeps the very array that the environment returned, and no copy."""
        for span in self._spans[:1]:
            for statement in span.statements[1 : span.whole or 0]:
                if (
                    len(statement.writes) == 1
                    and statement.writes.keys() == statement.reads.keys()
                    and self._keeps(statement, span)
                ):
                    return statement.site
        keeping = [
            statement
            for span in self._spans[:4]
            for statement in span.statements[1:]
            if statement.stores and self._keeps(statement, span)
        ]
        fewest = min(keeping, key=lambda statement: len(statement.writes), default=None)
        return fewest.site if fewest else self.of("state")

    def _keeps(self, statement: Statement, span: _Span) -> bool:
        returned = span.statements[0].writes.items()
        own = {key for key, value in returned if self._envs_in([value], span.parts["next"])}
        return bool(own & statement.reads.keys()) and self._writes(statement, span, "next")

    def of_packed_row(self) -> Site | None:
        """The last statement after a step that packs a whole row, as an n-step
        buffer does later.
        """
        packs = (
            s
            for span in self._spans
            for s in reversed(span.puts)
            if s.hands_over and len(s.writes) > 3
        )
        return next((statement.site for statement in packs), None)

    def that_loses(self, part: Part, instead: Part | None = None) -> Site | None:
        """The statement that fails to store that part of the transitions, if one is seen to.

        `instead` is the part that turns up in its place.
        """
        votes = (self._loser(span, part, instead) for span in self._spans)
        site = self.with_odd_slot() or self._most_voted(votes)
        return site or (
            (self._with_other_actions() or self._of_other_actions()) if part == "action" else None
        )

    def _with_other_actions(self) -> Site | None:
        """The store, if no one of its values is always the action: 0 or 1 may equal a flag."""
        stores = [(s, s.statements[s.whole]) for s in self._spans if s.whole and not s.puts]
        places = Counter(
            place
            for span, store in stores
            for place, value in enumerate(store.reads.values())
            if self._envs_in([value], span.parts["action"])
        )
        return stores[0][1].site if places and max(places.values()) < 0.85 * len(stores) else None

    def _of_other_actions(self) -> Site | None:
        """Of the statements that store one whole number each, that which is often the action, if
        none always is.
        """
        agreeing: dict[tuple[Site, bool], list[bool]] = {}
        for span in self._spans:
            for run in (span.statements, span.before):
                written: dict[Site, list[Floats]] = {}
                for each in (s for s in run if s.stores and len(s.writes) == 1):
                    value = next(iter(each.writes.values()))
                    if type(value) is int or "int" in str(getattr(value, "dtype", "")):
                        written.setdefault(each.site, []).append(self._blame.flat(value))
                for site, values in written.items():
                    action = span.parts["action"].ravel()
                    if len(stored := np.concatenate(values)) == len(action):
                        agreeing.setdefault((site, run is span.before), []).extend(stored == action)
        shares = {key: np.mean(each) for key, each in agreeing.items() if len(each) >= 8}
        best = max(shares, key=shares.__getitem__, default=None)
        return best[0] if best and shares[best] < 0.95 else None

    def with_odd_slot(self) -> Site | None:
        """The statement that stores its part at another index than the others do theirs."""

        def odd_one(span: _Span) -> Site | None:
            slots = [each.slot for each in span.puts if each.slot is not None]
            odd = [
                each for each in span.puts if each.slot is not None and slots.count(each.slot) == 1
            ]
            is_alone = len(odd) == 1 and len(slots) >= 3 and len(set(slots)) == 2
            # Observations and values may rightly have one row more.
            is_due = odd and span.whole is None and odd[0].slot == max(slots)
            return odd[0].site if is_alone and not is_due else None

        return self._most_voted(map(odd_one, self._spans))

    def _most_voted(self, sites: Iterable[Site | None]) -> Site | None:
        votes = Counter(sites)
        blamed = [(count, site) for site, count in votes.items() if site]
        count, site = max(blamed, key=lambda pair: pair[0], default=(0, None))
        return site if 6 * count >= len(self._spans) else None

    def _loser(self, span: _Span, part: Part, instead: Part | None) -> Site | None:
        puts = span.puts
        right = [each for each in puts if self._writes(each, span, part)]
        twice = [each for each in puts if instead and self._writes(each, span, instead)]
        if span.whole is not None:
            whole = span.statements[span.whole]
            # The script may store frame stacks or normalised observations, and never the raw ones.
            if part in ("state", "next") and not any(
                self._reads(whole, span, p) for p in ("state", "next")
            ):
                return None
            # One that stores a single observation finds the next by its index.
            width = span.parts["next"].shape[1]
            handed = whole.writes if whole.slot is not None else whole.reads
            if (
                part == "next"
                and not instead
                and sum(self._blame.flat(v).size >= width for v in handed.values()) < 2
            ):
                return None
            depth = whole.depth
            called = list(takewhile(lambda s: s.depth > depth, span.statements[span.whole + 1 :]))
            if not any(self._reads(each, span, part) for each in called or [whole]):
                is_given = self._reads(whole, span, part) and len(twice) > 1
                if not is_given:
                    return whole.site
        if not right and len(twice) > 1:
            return twice[0 if part == "state" else -1].site
        return None

    def has(self, part: Part) -> bool:
        """Whether some statement, before or after each step, puts that part of it away."""
        found = [
            any(
                s.stores and (self._reads(s, span, part) or self._writes(s, span, part))
                for s in (*span.before, *span.statements[:30])
            )
            for span in self._spans
        ]
        return not found or bool(np.mean(found) > 0.9)

    def of_end_flag(self) -> Site | None:
        """What makes the flag that is stored, if it serves nothing else; or else what stores it."""
        for span in self._spans:
            statements = span.statements
            flagged = (
                p
                for p, s in enumerate(statements)
                if s.stores and any(map(_is_boolean, s.reads.values()))
            )
            place = span.whole if span.whole is not None else next(flagged, None)
            if place is None:
                continue
            for maker in reversed(statements[:place]):
                flags = [key for key, value in maker.writes.items() if is_flags(value)]
                if len(maker.writes) == 1 and flags and flags[0] in statements[place].reads:
                    readers = {
                        s.site for s in statements if flags[0] in s.reads and s.depth == maker.depth
                    }
                    if len(readers) == 1:
                        return maker.site
            return statements[place].site
        return None

    def that_ends_at_time_limits(self) -> Site | None:
        """The statement that stores ends of both kinds as one flag, if none stores them apart; or
        the one that takes 0 for the value at a time limit.
        """
        flat, merged, apart, zeroes = self._blame.flat, Counter[Any](), Counter[Any](), []
        for span in self._spans:
            terminated, truncated = flat(span.step.terminated), flat(span.step.truncated)
            if span.step.is_old_interface or len(truncated) != len(terminated):
                return None
            ended, seen = np.maximum(terminated, truncated), set()
            for statement in span.statements[:60]:
                for number, written in enumerate(self._blame.written(statement)):
                    key = statement.site, number
                    if written.shape != ended.shape or key in seen:
                        continue
                    seen.add(key)
                    if statement.stores:
                        merged[key] += any(np.array_equal(written, f) for f in (ended, 1 - ended))
                        apart[key] += any(
                            np.array_equal(written, f) for f in (terminated, truncated)
                        )
                        apart[key[0], key[1], "not"] += np.array_equal(written, 1 - terminated)
                        merged[key[0], key[1], "same"] += np.array_equal(written, ended)
                    elif (
                        truncated.all()
                        and not written.any()
                        and any(map(_is_boolean, statement.reads.values()))
                    ):
                        zeroes += [statement.site] * (
                            not any(map(_is_boolean, statement.writes.values()))
                        )
        if len(self._spans) in apart.values():
            return None
        always = (
            key[0]
            for key, count in merged.items()
            if count == len(self._spans) and merged[key[0], key[1], "same"] in (0, count)
        )
        return next(always, None) or next(iter(zeroes), None)

    def that_handles_ends(self) -> Site | None:
        """The first statement that runs only after an episode has ended, and asks how it did."""
        flat = self._blame.flat
        ended = [
            s for s in self._spans if flat(s.step.terminated).any() or flat(s.step.truncated).any()
        ]
        others = [span for span in self._spans[1:] if not any(span is each for each in ended)]
        always = {statement.site for span in others[-8:] for statement in span.statements}
        for span in ended[::-1] if others else ():
            own = [s for s in span.statements if s.site not in always]
            if asking := [s for s in own if any(map(_is_boolean, s.reads.values()))]:
                return asking[0].site
        return None

    def of_next_observation(self) -> Site | None:
        """The last statement to make it before it is stored, other than the step; or the store."""
        for span in self._spans:
            stored = span.statements[span.whole].reads if span.whole else {}
            for maker in reversed(span.statements[1 : span.whole or 0]):
                made = [value for key, value in maker.writes.items() if key in stored]
                if self._envs_in(made, span.parts["next"]):
                    return maker.site
        return self.of("next")

    def that_drops_the_observation(self) -> Site | None:
        """The statement that reads the new observation after a step, and assigns another one."""
        for span in self._spans:
            size = span.parts["next"].size
            for statement in span.statements[1:] if size > 1 else ():
                sizes = [len(each) for each in self._blame.written(statement)]
                is_other = (
                    sizes == [size]
                    and not statement.stores
                    and not self._writes(statement, span, "next")
                )
                if (
                    is_other
                    and self._reads(statement, span, "next")
                    and statement.writes.keys() & statement.reads.keys()
                ):
                    return statement.site
        return None

    def step(self) -> Site | None:
        """The statement that calls the environment's `step`."""
        return next((span.statements[0].site for span in self._spans if span.statements), None)


def _is_boolean(value: Any) -> bool:
    return isinstance(value, bool) or "bool" in str(getattr(value, "dtype", ""))
