"""Remembers how generators were seeded and used, to trace a fault in the streams to its line."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.core.findings import Finding, Where
from workbench.samplers.checks import DUPLICATE, FROZEN

_REMEMBERED = 8
_CREATE_ONCE = "Create the states once, and pass the same device array to every launch."


class _Seeding(NamedTuple):
    where: Where
    how: str
    """Its seed and first subsequence, in words; nothing if a kernel did it."""


class _Use(NamedTuple):
    where: Where
    """The launch's line."""
    name: str
    states: NDArray[Any]
    first_state: bytes
    """As it was before the launch."""
    seeding: _Seeding | None
    """What seeded any states since the launch before, or in this one."""


class SeedingLog:
    """The last launches that were given states, and the seedings between them."""

    def __init__(self) -> None:
        self._uses: deque[_Use] = deque(maxlen=_REMEMBERED)
        self._last: _Seeding | None = None
        self._is_fresh = False

    def seeded(self, where: Where, how: str = "") -> None:
        self._last, self._is_fresh = _Seeding(where, how), True

    def used(self, where: Where, name: str, states: NDArray[Any], first_state: bytes) -> None:
        seeding, self._is_fresh = self._last if self._is_fresh else None, False
        self._uses.append(_Use(where, name, states, first_state, seeding))

    def explain(self, finding: Finding) -> Finding:
        for place, cause, fix in self._causes(finding.code) if self._uses else ():
            where = replace(finding.where, file=place.file, line=place.line)
            message = f"{finding.message} {cause}"
            return replace(finding, message=message, fix=fix or finding.fix, where=where)
        return finding

    def _causes(self, code: str) -> Iterator[tuple[Where, str, str]]:
        """Yields possible causes, the likeliest first: the place, what it means, and the fix."""
        *earlier, use = self._uses
        before = next((each for each in reversed(earlier) if each.where == use.where), None)
        reseeding = use.seeding if before and before.seeding else None
        words = np.ascontiguousarray(use.states).view(np.uint8).reshape(use.states.size, -1)
        if not self._last and len(np.unique(words, axis=0)) < len(words):
            fix = "Make them with create_xoroshiro128p_states."
            yield use.where, f"This launch is given {use.name}, which nothing has seeded.", fix
        if code == FROZEN.code and reseeding:
            cause = f"Each call seeds the states again here{reseeding.how}."
            yield reseeding.where, cause, _CREATE_ONCE
        if code == FROZEN.code and before and before.first_state == use.first_state:
            cause = f"Each launch here starts from the same {use.name}: what it draws is not kept."
            yield use.where, cause, _CREATE_ONCE
        if code == DUPLICATE.code and self._last and not self._last.how:
            fix = "Make the states with create_xoroshiro128p_states, or give each its own seed."
            yield self._last.where, "The states are seeded here.", fix
        if code != FROZEN.code and reseeding:
            yield reseeding.where, "Each call seeds the states here.", _CREATE_ONCE
        if code != FROZEN.code and self._last:
            yield self._last.where, f"The states are seeded here{self._last.how}.", ""
