"""value.growth: a quantity that is still finite, but climbs by orders of magnitude."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workbench.core.findings import Finding
from workbench.inspecting.logs.thresholds import GROWTH_FLOOR_UNDER_WATCH, GROWTH_UNDER_WATCH
from workbench.watching.arrays import is_array, leaves
from workbench.watching.findings import Findings
from workbench.watching.sites import Site, here

# A jump to a new level, as when the first reward is found, is no explosion.
CLIMBS, CLIMB = 4, 2.0
_MAX_QUANTITIES = 1000


@dataclass
class _Record:
    start: float
    start_step: int
    highest: float
    climbs: int = 0
    looks: int = 0


class Growth:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._records: dict[tuple[str, Any], _Record] = {}
        self._warned: dict[str, float] = {}
        self.on_warning: Callable[[], None] = lambda: None

    def see_environment(self, parts: dict[str, Any]) -> None:
        for part, value in parts.items():
            for name, array in leaves(value, part):
                if isinstance(array, float):
                    self.see(f"the {name}", None, array)
                elif is_array(array) and "float" in str(array.dtype) and 0 not in array.shape:
                    self.see(f"the {name}", None, float(abs(array).max().item()))

    def see(self, what: str, key: Any, value: float, site: Site | None = None) -> None:
        size, step = abs(value), self._clock.step
        if not math.isfinite(size) or len(self._records) > _MAX_QUANTITIES:
            return
        record = self._records.get((what, key))
        if record is None:
            self._records[what, key] = _Record(size, step, max(size, 1.0))
            return
        record.looks += 1
        if record.looks == CLIMBS:
            self._findings.checked.add("value.growth")
        if size > CLIMB * record.highest:
            record.highest = size
            record.climbs += 1
            limit = max(GROWTH_FLOOR_UNDER_WATCH, GROWTH_UNDER_WATCH * record.start)
            if record.climbs >= CLIMBS and size >= limit:
                self._warn(what, record, site or here())

    def _warn(self, what: str, record: _Record, site: Site) -> None:
        """One finding, for whatever exploded first: the rest follows from it."""
        self._warned[what] = record.highest
        known = self._findings.get("value.growth", None)
        if known:
            known.evidence["highest"] = dict(self._warned)
            return
        step = self._clock.step
        message = (
            f"{what.capitalize()} is exploding: from {record.start:.3g} at optimiser step "
            f"{record.start_step:,} to {record.highest:.3g} at step {step:,}."
        )
        fix = (
            "Lower the learning rate, clip gradients, scale rewards and observations, and see "
            "that the discount is below 1 and that bootstrapped targets are detached."
        )
        evidence = {"quantity": what, "start": record.start, "highest": dict(self._warned)}
        where = site.where(step)
        self._findings.put(
            None,
            Finding("value.growth", "warning", message, fix, where, evidence | site.describe()),
        )
        self.on_warning()
