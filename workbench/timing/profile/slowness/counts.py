"""Counts events by line, and tells those of each environment step from those of each update.

A *segment* is the part of the loop between two steps, of an environment or an optimiser.
"""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any

from workbench.watching.sites import Site

READ, UPLOAD, OPERATION = "reads", "uploads", "operations"
STEP, UPDATE, ROLLOUT, SELDOM = "step", "update", "rollout", "seldom"
"""How often a line does something. `ROLLOUT` is a loop that runs once between two rollouts."""
ONLY_WEIGHTS = -2
"""In the place of a segment: the tensor was computed from weights or their gradients alone."""

_MOST_LINES = 2000
LOOP = 12
"""So many events in a row at one line are a loop, as over a rollout's steps."""


@dataclass
class Tally:
    """The events of one kind at one line."""

    site: Site
    what: str
    cause: str
    """Why torch itself did it, if the line did not ask for it."""
    count: int = 0
    seconds: float = 0.0
    steps: Counter[int] = field(default_factory=Counter)
    """How often it happened between one environment step and the next."""
    updates: Counter[int] = field(default_factory=Counter)
    segments: Counter[int] = field(default_factory=Counter)
    """The segments in which a network had a part in its tensors."""
    windows: set[int] = field(default_factory=set)
    likeliest: int = 0
    """How often it was the likeliest to be the read of an action, or an observation's upload."""
    matches: int = 0
    """How often it then had the very same numbers."""
    guesses: int = 0
    """How often nothing showed that its tensor would be on the device."""
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    values: set[Any] = field(default_factory=set)
    """Of an upload: up to two different samples of its data."""


class Counts:
    """All windows' tallies, and the steps that they are measured against."""

    def __init__(self) -> None:
        self.steps = self._host_steps = self.segment = 0
        self._window_steps: list[int] = []
        self.updates = 0
        """The steps of the busiest optimiser, since one update may step several."""
        self._by_optimiser: Counter[int] = Counter()
        self._learning: set[int] = set()
        """The segments that ended with an optimiser's step."""
        self.tallies: dict[tuple[Any, ...], Tally] = {}

    @property
    def windows(self) -> int:
        return len(self._window_steps)

    def open_window(self) -> None:
        self._window_steps.append(0)

    def see_env_step(self, is_on_host: bool) -> None:
        self.steps += 1
        self._window_steps[-1] += 1
        self._host_steps += is_on_host
        self.segment += 1

    def see_optimiser_step(self, optimiser: object) -> None:
        self._by_optimiser[id(optimiser)] += 1
        self.updates = max(self.updates, self._by_optimiser[id(optimiser)])
        self._learning.add(self.segment)
        self.segment += 1

    def add(
        self, kind: str, site: Site, what: str, cause: str, segment: int, seconds: float
    ) -> Tally:
        key = kind, site.own, site.library, what, cause
        if (tally := self.tallies.get(key)) is None:
            tally = Tally(site, what, cause)
            if len(self.tallies) < _MOST_LINES:
                self.tallies[key] = tally
        tally.count += 1
        tally.seconds += seconds
        tally.windows.add(window := len(self._window_steps))
        tally.steps[window + self.steps] += 1
        tally.updates[window + self.updates] += 1
        tally.segments[segment] += 1
        return tally

    def result(self) -> dict[str, Any]:
        is_on_host = 2 * self._host_steps > self.steps
        found: dict[str, Any] = {"steps": self.steps, "updates": self.updates}
        found["environment"] = ("host" if is_on_host else "device") if self.steps else None
        for kind in (READ, UPLOAD, OPERATION):
            tallies = [tally for key, tally in list(self.tallies.items()) if key[0] == kind]
            tallies.sort(key=lambda tally: -tally.count)
            found[kind] = [
                self._row(tally, kind, is_on_host and _is_needed(tally, tallies))
                for tally in tallies
            ]
        return found

    def _row(self, tally: Tally, kind: str, is_needed: bool) -> dict[str, Any]:
        # One window may be of a random start or an evaluation, which has lines of its own. But
        # operations are added up over all lines, so they need one measure.
        own_steps = sum(self._window_steps[each - 1] for each in tally.windows)
        steps = self.steps if kind == OPERATION else own_steps
        every = STEP if is_needed else self._cadence(tally, steps)
        return tally.site.describe() | {
            "what": tally.what,
            "cause": tally.cause,
            "in_library": tally.site.own is None,
            "count": tally.count,
            "every": every,
            "each": self._rate(tally, every, steps),
            "needed": is_needed,
            "may_be_on_host": tally.guesses == tally.count,
            "shapes": len(tally.shapes),
            "constant": len(tally.values) == 1 and None not in tally.values,
            "seconds": tally.seconds,
        }

    def _cadence(self, tally: Tally, all_steps: int) -> str:
        """Where each step has its update, the tensors' past says which of them it belongs to."""
        learning = sum(tally.segments[each] for each in (*self._learning, ONLY_WEIGHTS))
        steps, updates = len(tally.steps), len(tally.updates)
        is_of_updates = 2 * learning > tally.count and 2 * updates >= steps
        if steps > 2 and 2 * steps > all_steps > 0 and not is_of_updates:
            return STEP
        if 0 < self.updates <= 2 * updates and (updates > self.windows or updates >= self.updates):
            return UPDATE
        return ROLLOUT if tally.count >= LOOP * updates else SELDOM

    def _rate(self, tally: Tally, every: str, steps: int) -> float | None:
        """A window's ends cut some steps short, and the same line may also serve the update. So of
        a line that runs each time, the usual count is taken and not the mean.
        """
        if every == SELDOM:
            return None
        counts, turns = (tally.steps, steps) if every == STEP else (tally.updates, self.updates)
        if every == ROLLOUT or len(counts) >= turns - self.windows:
            return median_low(counts.values())
        return round(tally.count / turns, 2)


def _is_needed(tally: Tally, others: list[Tally]) -> bool:
    """Whether no other line of its windows has a better claim to serve the environment."""
    rivals = (each for each in others if each.windows & tally.windows)
    return tally.likeliest > 0 and tally is max(rivals, key=lambda t: (t.matches, t.likeliest))
