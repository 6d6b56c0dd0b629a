"""Limits how many guests' tabs are served at once. The others wait in a queue."""

import functools
import os
from collections import Counter
from dataclasses import dataclass

from workbench.core.errors import InputError

DEFAULT_CAPACITY = 60
GUARANTEED_TABS = 3
"""An address never has to give up one of this many tabs to somebody else."""


@dataclass(frozen=True, eq=False)
class Ticket:
    """One browser tab's claim to be served."""

    address: str


class GuestQueue:
    """Admits up to `capacity` tabs, and shares those places fairly between addresses."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._admitted: list[Ticket] = []
        self._waiting: list[Ticket] = []

    def turns_away(self, address: str) -> bool:
        """Whether to refuse another tab. An address's first few are taken even by a full queue."""
        held = sum(ticket.address == address for ticket in (*self._admitted, *self._waiting))
        return held >= GUARANTEED_TABS and len(self._waiting) >= max(
            self.capacity, DEFAULT_CAPACITY
        )

    def join(self, address: str) -> Ticket:
        self._waiting.append(ticket := Ticket(address))
        self._settle()
        return ticket

    def leave(self, ticket: Ticket) -> None:
        (self._waiting if ticket in self._waiting else self._admitted).remove(ticket)
        self._settle()

    def place_of(self, ticket: Ticket) -> int:
        """Returns the tab's place in the queue, from 1, or 0 if it is admitted."""
        return self._waiting.index(ticket) + 1 if ticket in self._waiting else 0

    def _settle(self) -> None:
        """Admits waiting tabs, first those of the addresses with the fewest admitted."""
        while self._waiting:
            held = Counter(ticket.address for ticket in self._admitted)
            self._waiting.sort(key=lambda ticket: held[ticket.address])
            if len(self._admitted) >= self.capacity:
                address, most = held.most_common(1)[0]
                if most <= max(GUARANTEED_TABS, held[self._waiting[0].address] + 1):
                    return
                newest = next(t for t in reversed(self._admitted) if t.address == address)
                self._admitted.remove(newest)
                self._waiting.append(newest)
            self._admitted.append(self._waiting.pop(0))


@functools.cache
def shared_queue() -> GuestQueue:
    text = os.environ.get("WORKBENCH_SEATS", "").strip() or str(DEFAULT_CAPACITY)
    if not (text.isdecimal() and int(text) > 0):
        raise InputError(f"WORKBENCH_SEATS must be a whole number above 0, not {text!r}.")
    return GuestQueue(int(text))
