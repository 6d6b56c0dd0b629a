"""Finds a loss whose backward passes go on after its optimiser has stopped stepping."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.watching.backends.torch.optimisers import OptimiserRecord
from workbench.watching.backends.torch.tensors import samples_of
from workbench.watching.events import (
    AfterPass,
    BeforeStep,
    Finish,
    LoopLeft,
    OptimiserDropped,
    PassesCounted,
    Review,
    on,
)
from workbench.watching.rule import Rule
from workbench.watching.rules.optimiser.checks import LOOP
from workbench.watching.sites import Site

FEWEST_PASSES = 256
_FEWEST_STEPS = 8
_PATIENCE = 4
"""A stall must also be so many times as long as any that has ended, as accumulations do."""


@dataclass
class _Line:
    """A line that calls `backward`, with the optimisers that step on its gradients."""

    site: Site
    optimisers: set[OptimiserRecord] = field(default_factory=set)
    steps: int = 0
    """Theirs, added up, when the line's passes were last counted."""
    stalled: int = 0
    """How many passes there have been since then."""
    longest: int = 0
    weights: list[Any] = field(default_factory=list)
    """Samples of their weights, from when the stall was first seen."""


class StalledOptimiser(Rule):
    """Compares the count of each line's backward passes with that of its optimisers' steps."""

    checks = ()  # Its finding is one of the loop's, whose own rule says whether that was checked.

    def setup(self) -> None:
        self._lines: dict[Any, _Line] = {}
        self._latest: tuple[Site, set[int]] | None = None

    @on(AfterPass)
    def see_pass(self, event: AfterPass) -> None:
        self._latest = event.site, set(map(id, event.leaves))

    @on(LoopLeft)
    def leave(self, event: LoopLeft) -> None:
        self._latest = None

    @on(BeforeStep)
    def see_step(self, event: BeforeStep) -> None:
        if self._latest and not self._latest[1].isdisjoint(map(id, event.record.weights)):
            site = self._latest[0]
            self._lines.setdefault(site.key, _Line(site)).optimisers.add(event.record)

    @on(OptimiserDropped)
    def forget(self, event: OptimiserDropped) -> None:
        for key, line in list(self._lines.items()):
            if event.record in line.optimisers:
                self._has_stepped(line)
                del self._lines[key]

    @on(PassesCounted)
    def count(self, event: PassesCounted) -> None:
        line = self._lines.get(event.site.key)
        if line is None or self._has_stepped(line) or line.steps < _FEWEST_STEPS:
            return
        line.stalled += event.passes
        weights = samples_of([weight for each in line.optimisers for weight in each.weights])
        line.weights = line.weights or weights
        if not all(map(np.array_equal, weights, line.weights)):  # They are now updated by hand.
            self.findings.withdraw(LOOP, self._key(line))
            del self._lines[line.site.key]
        elif line.stalled >= max(FEWEST_PASSES, _PATIENCE * line.longest):
            place = min(each.site.label for each in line.optimisers)
            message = (
                f"The optimiser at {place} has stopped stepping: {line.stalled:,} backward passes "
                "of this loss have come since its last step, and the weights have not moved."
            )
            fix = "Look at the condition around step(). If learning is over, skip backward() too."
            self.report(LOOP, "warning", message, fix, line.site, key=self._key(line))

    @on(Review)
    @on(Finish)
    def finish(self, event: Finish | Review) -> None:
        for line in self._lines.values():
            if line.stalled:
                self._has_stepped(line)

    def _has_stepped(self, line: _Line) -> bool:
        """Whether its optimisers have, since this was last asked. If so, its stall is over."""
        before, line.steps = line.steps, sum(each.steps for each in line.optimisers)
        if line.steps == before:
            return False
        line.longest, line.stalled, line.weights = max(line.longest, line.stalled), 0, []
        self.findings.withdraw(LOOP, self._key(line))
        return True

    def _key(self, line: _Line) -> Any:
        return "stalled", line.site.key
