"""Counts the random numbers of one call of a sampler, so that one of them can be replaced."""

from dataclasses import dataclass
from typing import NamedTuple

from workbench.core.findings import Where

WORDS = 2**32
MARGIN = 2**-28
"""How near an exponential comes to 0, and a float64 uniform to 1. Anything nearer is too rare to
matter, and would accuse every sampler that adds 1e-10 inside a logarithm."""


class Chosen(NamedTuple):
    """Which of a call's random numbers to replace, counted from 0, and the 32 bits to use.

    A generator takes the word for the highest bits of its own output. Where it has more bits, the
    rest are all 1 after the greatest word, and else 0. It then converts them as it always does, so
    that the result is one that it can really give.
    """

    number: int
    word: int


class Replaced(NamedTuple):
    """What the user's code got because of the chosen word."""

    function: str
    """The generator's name in its library, such as `tl.rand`."""
    value: float | int
    """An int if it is random bits, and no uniform."""
    where: Where
    """The user's line that drew it."""
    bits: int = 32
    """How many random bits decide the value, where that is more than a word's."""


@dataclass
class RandomNumbers:
    """Shared by all generators. Each adds what it draws to `drawn`, at least while `counting`."""

    counting: bool = False
    drawn: int = 0
    chosen: Chosen | None = None
    replaced: Replaced | None = None

    def take(self, count: int) -> Chosen | None:
        """Counts that many numbers. Returns the chosen one, counted from the first of them."""
        first, self.drawn = self.drawn, self.drawn + count
        if self.chosen and first <= self.chosen.number < self.drawn:
            return Chosen(self.chosen.number - first, self.chosen.word)
        return None
