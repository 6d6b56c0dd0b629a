"""Finds a quantity that is still finite, but climbs by orders of magnitude."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from workbench.core.common_checks import GROWTH
from workbench.inspecting.logs.thresholds import GROWTH_FLOOR_UNDER_WATCH, GROWTH_UNDER_WATCH
from workbench.watching.arrays import is_array, leaves
from workbench.watching.events import Alarm, Backward, EnvStep, Gradients, on
from workbench.watching.rule import Rule
from workbench.watching.sites import Site, here

# A jump to a new level, as when the first reward is found, is no explosion.
CLIMBS, CLIMB = 4, 2.0
_MAX_QUANTITIES = 1000


@dataclass
class _History:
    start: float
    start_step: int
    highest: float
    climbs: int = 0
    looks: int = 0


class Growth(Rule):
    """Follows the size of each loss, gradient, observation and reward."""

    checks = (GROWTH,)
    unchecked = "too few finite losses were seen"

    def setup(self) -> None:
        self._histories: dict[tuple[str, Any], _History] = {}
        self._warned: dict[str, float] = {}
        self._look_at = 0

    @on(EnvStep)
    def see_step(self, step: EnvStep) -> None:
        count = self.clock.env_steps
        if count < self._look_at:
            return
        self._look_at = count + (4 if count < 1000 else 64)
        for part, value in (("observation", step.next_observation), ("reward", step.reward)):
            for name, array in leaves(value, part):
                if isinstance(array, float):
                    self._see(f"the {name}", array)
                elif is_array(array) and "float" in str(array.dtype) and 0 not in array.shape:
                    largest = abs(array).max()
                    self.deferred.read(largest, partial(self._see_array, name, step.site))

    def _see_array(self, name: str, site: Site, largest: Any) -> None:
        self._see(f"the {name}", largest.item(), blamed=site)

    @on(Backward)
    def see_loss(self, backward: Backward) -> None:
        # Without accumulating, it is a penalty's or a solver's by-product.
        trains = backward.accumulates or not self.clock.step
        if backward.loss is not None and trains and not backward.scaled:
            self._see("the loss", backward.loss, backward.site)

    @on(Gradients)
    def see_gradients(self, gradients: Gradients) -> None:
        self._see("the gradient", gradients.record.gradient_norm, gradients.record.site)

    def _see(
        self, what: str, value: float, site: Site | None = None, blamed: Site | None = None
    ) -> None:
        """A quantity is known by `what` and `site`. Without that, any line may show it."""
        size, key = abs(value), (what, site.label if site else None)
        if not math.isfinite(size) or len(self._histories) > _MAX_QUANTITIES:
            return
        history = self._histories.get(key)
        if history is None:
            self._histories[key] = _History(size, self.clock.step, max(size, 1.0))
            return
        history.looks += 1
        if history.looks == CLIMBS:
            self.mark_checked()
        if size > CLIMB * history.highest:
            history.highest = size
            history.climbs += 1
            limit = max(GROWTH_FLOOR_UNDER_WATCH, GROWTH_UNDER_WATCH * history.start)
            if history.climbs >= CLIMBS and size >= limit:
                self._warn(what, history, site or blamed or here())

    def _warn(self, what: str, history: _History, site: Site) -> None:
        """Gives one finding, for whatever exploded first: the rest follows from it."""
        self._warned[what] = history.highest
        if known := self.findings.get(GROWTH):
            known.evidence["highest"] = dict(self._warned)
            return
        message = (
            f"{what.capitalize()} is exploding: from {history.start:.3g} at optimiser step "
            f"{history.start_step:,} to {history.highest:.3g} at step {self.clock.step:,}."
        )
        fix = (
            "Lower the learning rate, clip gradients, scale rewards and observations, and see "
            "that the discount is below 1 and that bootstrapped targets are detached."
        )
        evidence = {"quantity": what, "start": history.start, "highest": dict(self._warned)}
        self.report(GROWTH, "warning", message, fix, site, evidence)
        self.emit(Alarm())
