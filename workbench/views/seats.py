"""How many guests' tabs are served at once. The others queue."""

import functools
import os
from collections import Counter
from dataclasses import dataclass

from workbench.core.errors import InputError

DEFAULT_SEATS = 60
SAFE_SEATS = 3
"""An address never loses one of its first few to somebody else."""


@dataclass(frozen=True, eq=False)
class Ticket:
    address: str


class Seats:
    def __init__(self, count: int) -> None:
        self.count = count
        self._seated: list[Ticket] = []
        self._queue: list[Ticket] = []

    def turns_away(self, address: str) -> bool:
        """A full queue still takes an address's first few, or one could shut out the rest."""
        held = sum(ticket.address == address for ticket in (*self._seated, *self._queue))
        return held >= SAFE_SEATS and len(self._queue) >= max(self.count, DEFAULT_SEATS)

    def join(self, address: str) -> Ticket:
        self._queue.append(ticket := Ticket(address))
        self._settle()
        return ticket

    def leave(self, ticket: Ticket) -> None:
        (self._queue if ticket in self._queue else self._seated).remove(ticket)
        self._settle()

    def place_in_queue(self, ticket: Ticket) -> int:
        """From 1; or 0, if it has a seat."""
        return self._queue.index(ticket) + 1 if ticket in self._queue else 0

    def _settle(self) -> None:
        """Those with the fewest seats come first, so that nobody can take them all."""
        while self._queue:
            held = Counter(ticket.address for ticket in self._seated)
            self._queue.sort(key=lambda ticket: held[ticket.address])
            if len(self._seated) >= self.count:
                address, most = held.most_common(1)[0]
                if most <= max(SAFE_SEATS, held[self._queue[0].address] + 1):
                    return
                newest = next(t for t in reversed(self._seated) if t.address == address)
                self._seated.remove(newest)
                self._queue.append(newest)
            self._seated.append(self._queue.pop(0))


@functools.cache
def shared_seats() -> Seats:
    text = os.environ.get("WORKBENCH_SEATS", "").strip() or str(DEFAULT_SEATS)
    if not (text.isdecimal() and int(text) > 0):
        raise InputError(f"WORKBENCH_SEATS must be a whole number above 0, not {text!r}.")
    return Seats(int(text))
