"""Tells non-finite losses that the script or its scaler drops from those that end its learning."""

from dataclasses import dataclass
from typing import Any

MOST_IN_A_ROW = 16


@dataclass
class _Tally:
    """Of one line's backward passes, from its first non-finite loss on."""

    spoiled: int = 0
    sound: int = 0
    in_a_row: int = 0


class Skips:
    def __init__(self) -> None:
        self._tallies: dict[Any, _Tally] = {}
        self.unnoticed = False
        """Such a loss had finite gradients, so nothing will have skipped its update."""

    def see(self, line: Any, finite: bool) -> None:
        tally = self._tallies.get(line) if finite else self._tallies.setdefault(line, _Tally())
        if tally:
            tally.sound += finite
            tally.spoiled += not finite
            tally.in_a_row = 0 if finite else tally.in_a_row + 1

    @property
    def count(self) -> int:
        return sum(tally.spoiled for tally in self._tallies.values())

    @property
    def harmless(self) -> bool:
        """Each such line recovered, and gives a finite loss at least as often as not."""
        return not self.unnoticed and all(
            tally.sound >= tally.spoiled and tally.in_a_row < MOST_IN_A_ROW
            for tally in self._tallies.values()
        )
