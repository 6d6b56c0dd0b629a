"""Reads the weights and buffers of all networks, now and then and at the run's end.

It finds the NaN that no loss or step meets: in an acting copy, in BatchNorm's statistics, or
written after the last step. What counts is that it appeared during the run, since memory that is
not initialised, a placeholder and a network of an earlier run hold theirs from the start.
"""

import gc
import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from workbench.core.findings import Severity
from workbench.watching.arrays import offending
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.models import all_modules
from workbench.watching.backends.torch.optimisers import OptimiserRecord
from workbench.watching.backends.torch.tape import CONVERSIONS
from workbench.watching.backends.torch.tensors import (
    in_backward,
    measurable,
    sizes,
    unobserved,
    values_of,
)
from workbench.watching.backends.torch.tracing import Tracing
from workbench.watching.context import Context
from workbench.watching.events import Operations, on
from workbench.watching.incidents import Incidents
from workbench.watching.origins import Explanation, Origin, Taint
from workbench.watching.sites import Site, here

MAX_DROPPED_BYTES = 16_000_000
# Looks are an eighth of the run apart, within these steps, or further if there is much to read.
_MIN_GAP, _MAX_GAP = 4, 256
_VALUES_PER_STEP = 10_000_000
_STORING = {*CONVERSIONS, "copy", "clone", "fill", "index_put", "masked_fill", "where"}


@dataclass(eq=False)
class _Owner:
    """A module or an optimiser. Its tensors outlast it, since `main` returns before the end."""

    tensors: Callable[[], list[tuple[Any, Any]]]
    kind: str
    """Its class, for want of a name."""
    name: str | None = None
    is_optimiser: bool = False
    is_norm: bool = False
    """Its buffers are running statistics, by which it normalises in evaluation."""
    finite_at: dict[Any, int | None] = field(default_factory=dict)
    """The latest step at which each tensor had no NaN; None for a placeholder."""
    dropped_at: int | None = None

    @property
    def trained(self) -> bool:
        return self.is_optimiser or self.is_norm


@dataclass(eq=False)
class _Spoiled:
    """A weight or a buffer that was seen to hold NaN."""

    name: str
    taint: Taint
    step: int
    finite_at: int
    appeared: bool
    """Otherwise it may have held NaN from the start, or been reset to a placeholder."""
    matters: bool
    """Otherwise it is a buffer of unknown use, which may only be logged."""
    tensor_id: int = 0
    mended: bool = False
    read: bool = False
    """A forward pass has read it since the latest look."""
    used: bool = False
    """A forward pass read it between two looks that both found NaN."""


class NetworkScan:
    """Follows every module and optimiser, and reports a NaN that appears in their tensors."""

    def __init__(self, context: Context, incidents: Incidents, tracing: Tracing) -> None:
        self._clock, self._incidents, self._tracing = context.clock, incidents, tracing
        self._guard = context.findings.guard("checking the networks")
        self._owners: dict[int, tuple[_Owner, Any]] = {}
        """By the id of the module or optimiser, each with its finaliser."""
        self._dropped: list[_Owner] = []
        """Those dropped since the latest step. Another step shows that they were discarded."""
        self._spoiled: dict[tuple[_Owner, Any], _Spoiled] = {}
        self._searches = self._look_at = self._dropped_bytes = 0
        self._site = Site()
        context.events.subscribe(self)
        context.patches.later(self._let_go)

    def follow_optimiser(self, optimiser: Any, record: OptimiserRecord) -> None:
        """Follows its weights, which may belong to no module."""
        kind = f"{type(optimiser).__name__}.params"
        owner = _Owner(lambda: list(enumerate(record.weights)), kind, is_optimiser=True)
        self._follow(optimiser, owner)

    def after_step(self) -> None:
        """Call it before the step is counted."""
        self._release()
        step = self._clock.step
        if step < self._look_at or in_backward():
            return
        with self._guard, unobserved():
            self._site, models = here(), self._tracing.models
            if self._searches != models.searches:
                self._searches = models.searches
                self._adopt(module for root in models.roots for module in root.modules())
            count = self._look([owner for owner, _ in list(self._owners.values())])
            gap = min(max(step // 8, _MIN_GAP), _MAX_GAP)
            self._look_at = step + max(gap, count // _VALUES_PER_STEP)
            self._judge(ended=False)

    def foresee(self) -> None:
        """Judges the latest reading as if it were the last."""
        if self._spoiled:
            self._judge(ended=True)

    def look_now(self) -> None:
        with self._guard:
            self._look([*(owner for owner, _ in list(self._owners.values())), *self._dropped])

    def finish(self) -> None:
        with self._guard, unobserved():
            self._tracing.tracer.examine()
            self._adopt(all_modules())
            self._look([*(owner for owner, _ in list(self._owners.values())), *self._dropped])
            self._judge(ended=True)

    @on(Operations)
    def _see_operations(self, event: Operations) -> None:
        self._adopt({id(e.site.module): e.site.module for e in event.entries}.values())
        spoiled = {each.tensor_id: each for each in list(self._spoiled.values())}
        for entry in event.entries if spoiled else ():
            computes = not entry.op.writes and any(map(measurable, entry.outputs))
            if computes and entry.site.module is not None:
                for key in spoiled.keys() & map(id, entry.inputs):
                    spoiled[key].read = True

    def _adopt(self, modules: Iterable[nn.Module | None]) -> None:
        for module in modules:
            if module is None or not (
                private.own_parameters(module) or private.own_buffers(module)
            ):
                continue
            if id(module) not in self._owners:
                is_norm = isinstance(module, private.NormLayer)
                owner = _Owner(_tensors_of(module), type(module).__name__, is_norm=is_norm)
                self._follow(module, owner)
            owner = self._owners[id(module)][0]
            owner.name = owner.name or self._tracing.models.known_name(module)

    def _follow(self, thing: Any, owner: _Owner) -> None:
        finaliser = weakref.finalize(thing, self._drop, id(thing))
        finaliser.atexit = False
        self._owners[id(thing)] = owner, finaliser

    def _drop(self, key: int) -> None:
        with self._guard, unobserved():
            owner, _ = self._owners.pop(key)
            owner.dropped_at = self._clock.step
            if not (owner.finite_at or owner.is_optimiser):
                owner.tensors = list  # A passing copy, of which nothing is known.
                return
            self._dropped.append(owner)
            self._dropped_bytes += sum(values.nbytes for *_, values in _readable([owner]))
            if self._dropped_bytes > MAX_DROPPED_BYTES:  # The script may need that memory.
                self._look(self._dropped)
                self._release()

    def _release(self) -> None:
        dropped, self._dropped, self._dropped_bytes = self._dropped, [], 0
        for owner in dropped:
            owner.tensors = list

    def _let_go(self) -> None:
        for _, finaliser in list(self._owners.values()):
            finaliser.detach()
        self._owners, self._dropped, self._spoiled = {}, [], {}

    def _look(self, owners: list[_Owner]) -> int:
        """Returns how many values it read."""
        if self._incidents.harmful or self._tracing.blind():
            return 0
        rows = _readable(owners)
        distinct = {id(tensor): values for _, _, tensor, values in rows}
        found = dict(zip(distinct, sizes(list(distinct.values())), strict=True))
        for owner, key, tensor, values in rows:
            spoiled = self._spoiled.get((owner, key))
            if not math.isnan(found[id(tensor)]):
                if owner.finite_at.get(key, 0) is not None:
                    owner.finite_at[key] = self._clock.step
                if spoiled:
                    spoiled.mended, spoiled.read, spoiled.tensor_id = True, False, 0
            elif spoiled and (spoiled.used or not spoiled.mended):
                spoiled.used |= spoiled.read
                spoiled.tensor_id = id(tensor)
            elif owner.finite_at.get(key, 0) is not None:
                self._see_nan(owner, key, tensor, values)
        return sum(values.numel() for values in distinct.values())

    def _see_nan(self, owner: _Owner, key: Any, tensor: torch.Tensor, values: torch.Tensor) -> None:
        step, models = self._clock.step, self._tracing.models
        taint = self._tracing.tracer.taints.taint_of(values)
        finite_at, written = owner.finite_at.get(key), bool(taint and _is_written(taint))
        computed = bool(taint and _is_made_here(taint.origin)) and not written
        # An optimiser's weights were read at each of its steps.
        appeared = finite_at is not None or computed or owner.is_optimiser
        matters = owner.trained or isinstance(tensor, nn.Parameter)
        if not (matters or appeared):
            owner.finite_at[key] = None
            return
        appeared &= matters or not written
        name = models.known_name(tensor) or f"{owner.name or owner.kind}.{key}"
        if taint is None:
            since = "" if finite_at is None else f" It had none at step {finite_at:,}."
            why = f"It was first seen in {name}.{since}"
            fix = "Look at what loads, copies or edits it, and at the batches that update it."
            explanation = Explanation(why, fix, offending(values, "nan") if appeared else {})
            taint = Taint(
                Origin("network", "nan", step, self._site, None, lambda: explanation, False)
            )
        spoiled = _Spoiled(name, taint, step, finite_at or 0, appeared, matters, id(tensor))
        self._spoiled[owner, key] = spoiled

    def _judge(self, ended: bool) -> None:
        judged = []
        if any(s.appeared and s.step == self._clock.step for s in list(self._spoiled.values())):
            gc.collect()  # Garbage is no network of the script's.
        for (owner, key), spoiled in list(self._spoiled.items()):
            if verdict := self._verdict(owner, spoiled, ended):
                judged.append((*verdict, spoiled))
            elif owner.dropped_at is not None:
                del self._spoiled[owner, key]
        if not judged or self._incidents.harmful:
            self._incidents.withdraw_held()
            return
        severity, remark, first = min(judged, key=lambda row: (row[0] != "error", row[2].step))
        names = list(dict.fromkeys([first.name, *(spoiled.name for *_, spoiled in judged)]))
        self._incidents.held(names, self._site, first.taint, first.finite_at, severity, remark)

    def _verdict(
        self, owner: _Owner, spoiled: _Spoiled, ended: bool
    ) -> tuple[Severity, str] | None:
        dropped = owner.dropped_at is not None
        if spoiled.used:
            sure = spoiled.appeared and (spoiled.matters or (ended and not spoiled.mended))
            return "error" if sure else "warning", "A forward pass then computed with it."
        discarded = dropped and not (ended and owner.dropped_at == self._clock.step)
        if not spoiled.appeared or discarded:
            return None
        if spoiled.mended:
            return ("warning", "It was finite again later.") if spoiled.matters else None
        if not spoiled.matters:
            return "warning", "That does no harm if this buffer is only logged, or not set yet."
        if not ended:
            return "warning", "That is an error if it stays."
        if dropped and not owner.trained and spoiled.step == owner.dropped_at:
            return "warning", "The script has dropped that network, so it may not have mattered."
        return "error", "It was still there when training ended."


def _is_made_here(origin: Origin) -> bool:
    """An operation that made a NaN keeps its tensors; one that merely met it keeps none."""
    return bool(origin.tensors) or origin.stage != "forward"


def _is_written(taint: Taint) -> bool:
    """Whether it is a constant that was stored as it is, like a placeholder."""
    return taint.origin.literal and all(op in _STORING for _, op in taint.hops)


def _tensors_of(module: nn.Module) -> Callable[[], list[tuple[Any, Any]]]:
    """Without a reference to the module, and anew each time: it may replace a buffer."""
    weights, buffers = private.own_parameters(module), private.own_buffers(module)
    return lambda: [*weights.items(), *buffers.items()]


def _readable(owners: list[_Owner]) -> list[tuple[_Owner, Any, torch.Tensor, torch.Tensor]]:
    return [
        (owner, key, tensor, values)
        for owner in owners
        for key, tensor in owner.tensors()
        if measurable(values := values_of(tensor))
    ]
