"""Finds a learning rate that is negative, or 0 for most of the run."""

import math
import weakref
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from workbench.core.common_checks import GROWTH
from workbench.core.findings import Severity
from workbench.watching.assignments import where_key_is_set
from workbench.watching.backends.torch.optimisers import OptimiserRecord
from workbench.watching.backends.torch.tracing import Tracing
from workbench.watching.events import (
    BeforeStep,
    Finish,
    OptimiserDropped,
    OptimiserMade,
    Review,
    SchedulerMade,
    TorchLoaded,
    on,
)
from workbench.watching.rule import Rule
from workbench.watching.rules.optimiser.checks import RATE
from workbench.watching.sites import Site, site_at

MIN_STEPS = 16
NEGLIGIBLE = 1e-6
OVERSHOOT = 0.1
_STEPS_APART = 64


@dataclass
class _Rates:
    """What one group's rates have been."""

    steps: int = 0
    zeros: int = 0
    negatives: int = 0
    highest: float = 0.0
    lowest: float = 0.0
    forward: float = 0.0
    backward: float = 0.0
    """The sums of the positive rates, and of the negative ones' sizes."""
    zero_at: Site | None = None
    negative_at: Site | None = None
    latest: float = math.nan

    @property
    def mostly_zero(self) -> bool:
        return self.zeros >= MIN_STEPS and 2 * self.zeros > self.steps

    @property
    def climbs(self) -> bool:
        return self.backward > OVERSHOOT * self.forward


class LearningRates(Rule):
    """Reads each group's rate at each step that is looked at closely."""

    checks = (RATE,)
    _tracing: Tracing

    def setup(self) -> None:
        self._rates: dict[OptimiserRecord, dict[int, _Rates]] = {}
        self._seen_at: dict[OptimiserRecord, int] = {}
        self._made: weakref.WeakKeyDictionary[Any, tuple[Site, list[Any]]]
        self._made = weakref.WeakKeyDictionary()
        """Each optimiser's line, and the rates that it started with."""
        self._schedulers: weakref.WeakKeyDictionary[Any, Site] = weakref.WeakKeyDictionary()

    @on(TorchLoaded)
    def see_torch(self, event: TorchLoaded) -> None:
        self._tracing = event.tracing

    @on(OptimiserMade)
    def see_optimiser(self, event: OptimiserMade) -> None:
        groups = getattr(event.optimiser, "param_groups", ())
        self._made[event.optimiser] = event.site, [_rate_of(group) for group in groups]

    @on(SchedulerMade)
    def see_scheduler(self, event: SchedulerMade) -> None:
        self._schedulers[event.scheduler] = event.site

    @on(BeforeStep)
    def see_step(self, event: BeforeStep) -> None:
        record = event.record
        groups = self._rates.setdefault(record, {})
        due = self._count_rested(record) or record.steps % _STEPS_APART == 0
        self._seen_at[record] = record.steps
        for index, group in enumerate(event.optimiser.param_groups):
            rates = groups.get(index) or groups.setdefault(index, _Rates())
            rate = group.get("lr")
            if type(rate) is not float:  # One on a GPU is read only now and then.
                waits = torch.is_tensor(rate) and not rate.is_cpu and not due
                rate = rates.latest if waits else _rate_of(group)
            rates.steps, rates.latest = rates.steps + 1, rate
            if rate > NEGLIGIBLE * rates.highest:
                rates.highest, rates.forward = max(rates.highest, rate), rates.forward + rate
            elif rate < -NEGLIGIBLE * rates.highest:
                climbed = rates.climbs
                rates.negatives, rates.backward = rates.negatives + 1, rates.backward - rate
                rates.lowest = min(rates.lowest, rate)
                rates.negative_at = rates.negative_at or self._setter(event, index, rate)
                due |= rates.climbs != climbed
            elif group["params"] and not math.isnan(rate):
                rates.zeros += 1
                if rates.zeros >= MIN_STEPS and rates.zero_at is None:
                    rates.zero_at, due = self._setter(event, index, rate), True
        if record.steps == MIN_STEPS - 1:
            self.mark_checked()
        if due:
            self._judge(record, ended=False)

    def _count_rested(self, record: OptimiserRecord) -> bool:
        """Adds the steps that had no event, if any. The hooks rest only at a positive rate, and
        only while that has not fallen a millionfold.
        """
        rested = record.steps - self._seen_at.get(record, record.steps) - 1
        for rates in self._rates[record].values() if rested > 0 else ():
            self._seen_at[record] = record.steps - 1
            rates.steps += rested
            if rates.latest > NEGLIGIBLE * rates.highest:
                rates.forward += rested * rates.latest
            else:
                rates.zeros += rested
        return rested > 0

    @on(OptimiserDropped)
    def forget(self, event: OptimiserDropped) -> None:
        if event.record in self._rates:
            self._judge(event.record, ended=True)
            del self._rates[event.record], self._seen_at[event.record]

    @on(Review)
    @on(Finish)
    def finish(self, event: Finish | Review) -> None:
        for record in list(self._rates):
            self._judge(record, ended=True)

    def _setter(self, event: BeforeStep, index: int, rate: float) -> Site:
        """The line that set a group's rate; failing that, the step's."""
        made_at, first = self._made.get(event.optimiser, (None, []))
        if made_at and first[index : index + 1] == [rate]:
            return made_at
        for scheduler, site in reversed(list(self._schedulers.items())):
            if scheduler.optimizer is event.optimiser and rate in _rates_set_by(scheduler):
                formulas = getattr(scheduler, "lr_lambdas", [])[index : index + 1]
                return next(filter(None, map(_last_line, formulas)), site)
        name = self._tracing.models.variable(event.optimiser)
        return where_key_is_set("lr", name) or event.record.site

    def _judge(self, record: OptimiserRecord, ended: bool) -> None:
        self._count_rested(record)
        groups = self._rates[record]
        for index, rates in groups.items():
            whose = f" of group {index}" * (len(groups) > 1)
            start = f"The learning rate{whose} at {record.site.label} was"
            severity: Severity
            if rates.negative_at and (rates.climbs or not rates.mostly_zero):
                severity, site = "error" if rates.climbs else "note", rates.negative_at
                message = (
                    f"{start} negative, down to {rates.lowest:.3g}, at {rates.negatives:,} of "
                    f"{rates.steps:,} steps. Those steps climb the loss."
                )
            elif rates.zero_at and rates.mostly_zero:
                whole = all(other.mostly_zero for other in groups.values())
                severity, site = "error" if ended and whole else "warning", rates.zero_at
                fallen = f", or under a millionth of its highest ({rates.highest:.3g}),"
                message = (
                    f"{start} 0{fallen * bool(rates.highest)} at {rates.zeros:,} of "
                    f"{rates.steps:,} steps. Those steps learn nothing."
                )
            else:
                continue
            fix = "Keep it above 0: see that a schedule's length is in the units that it counts."
            evidence = {"steps": rates.steps, "zero": rates.zeros, "negative": rates.negatives}
            # One line often sets the rates of several optimisers.
            earlier = self.findings.get(RATE, site.key)
            if not (earlier and earlier.severity == "error" and severity != "error"):
                follows = (GROWTH,) * rates.climbs
                first = earlier.where.step if earlier else None
                self.report(RATE, severity, message, fix, site, evidence, site.key, first, follows)
            return
        for rates in groups.values():
            others = (other for each in list(self._rates.values()) for other in each.values())
            site_in_doubt = rates.zero_at
            if site_in_doubt and not any(
                o.zero_at == site_in_doubt and o.mostly_zero for o in others
            ):
                self.findings.withdraw(RATE, site_in_doubt.key)


def _rate_of(group: dict[str, Any]) -> float:
    """NaN for an optimiser that has none."""
    rate: Any = group.get("lr")
    readable = isinstance(rate, Real) or (torch.is_tensor(rate) and rate.numel() == 1)
    return float(rate) if readable else math.nan


def _rates_set_by(scheduler: Any) -> list[float]:
    try:
        return list(map(float, scheduler.get_last_lr()))
    except AttributeError:  # A subclass with a `step` of its own may keep no record.
        return [_rate_of(group) for group in scheduler.optimizer.param_groups]


def _last_line(function: Any) -> Site | None:
    """Where one of the user's own functions gives its result."""
    if code := getattr(function, "__code__", None):
        site = site_at(code.co_filename, max(line or 0 for *_, line in code.co_lines()))
        return site if site.own else None
    return None
