"""target.stale: a network that feeds the loss and never moves, while its twin learns."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from workbench.core.findings import Finding
from workbench.watching.ledger import Ledger
from workbench.watching.models import Models
from workbench.watching.rules.frozen import Use, use_of
from workbench.watching.rules.probe import Probe
from workbench.watching.rules.update import Update
from workbench.watching.sites import Site
from workbench.watching.tracing.measure import measurable
from workbench.watching.tracing.tape import Entry, memory_of

MIN_STEPS = 20
STEPS_APART = 64
MAX_PAIRS = 64
_MAX_LOOKS = 4
# A copy differs from its original by less than this share.
_COPY = 0.3

Test = Callable[[torch.Tensor], bool]


@dataclass
class _Pair:
    module: weakref.ref[nn.Module]
    names: tuple[str, str]
    probes: dict[str, tuple[Probe, Probe]]
    """By parameter name: the target's, and its twin's."""
    used_at: Site
    since: int
    twin: weakref.ref[nn.Module]
    use: Use = "unknown"
    looks: int = 0
    """The updates in which its use was examined."""
    written_at: Site | None = None
    healthy: bool = False
    memories: set[int] = field(default_factory=set)


class Targets:
    def __init__(self, ledger: Ledger, models: Models, stepped: Test, learns: Test) -> None:
        """Of a weight: whether an optimiser steps it, and whether it has had a gradient."""
        self._ledger, self._models, self._stepped, self._learns = ledger, models, stepped, learns
        self._pairs: list[_Pair] = []
        self._considered: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def reconsider(self) -> None:
        """Another optimiser has stepped, so more networks are known to learn."""
        self._considered.clear()

    def see(self, update: Update) -> None:
        used = {entry.site.module: entry.site for entry in update.entries if entry.site.module}
        self._find_pairs(used)
        for pair in self._pairs:
            target, twin = pair.module(), pair.twin()
            if target is None or twin is None or pair.healthy or pair.use != "unknown":
                continue
            if pair.looks < _MAX_LOOKS and any(part in used for part in target.modules()):
                pair.use, pair.looks = use_of(update, target, twin), pair.looks + 1

    def _find_pairs(self, used: dict[nn.Module, Site]) -> None:
        fresh = [module for module in used if module not in self._considered]
        if not self._ledger.step or not fresh:
            return
        self._considered.update(fresh)
        for module in fresh:
            self._models.name(module)  # searches again, if this one is new
        modules = [module for root in self._models.roots for module in root.modules()]
        learning = [m for m in modules if any(map(self._learns, m.parameters()))]
        for root in self._models.roots:
            for target, twin in self._twins(root, learning, used, True):
                if len(self._pairs) < MAX_PAIRS and all(
                    p.module() is not target for p in self._pairs
                ):
                    self._adopt(target, twin, used)

    def see_entries(self, entries: list[Entry]) -> None:
        doubtful = [pair for pair in self._pairs if not pair.healthy]
        for entry in entries if doubtful else ():
            for pair in doubtful if entry.op.writes else ():
                if any(memory_of(output) in pair.memories for output in entry.outputs):
                    pair.written_at = entry.site

    def holds(self, weight: torch.Tensor) -> bool:
        """Whether it belongs to a target network."""
        return any(memory_of(weight) in pair.memories for pair in self._pairs)

    def review(self) -> None:
        for pair in self._pairs:
            # Dropped while its twin still learns: the script makes a new copy each time.
            pair.healthy |= pair.module() is None
        self.judge()

    def judge(self) -> None:
        for pair in self._pairs:
            steps = self._ledger.step - pair.since
            if steps < MIN_STEPS or not pair.probes:
                continue
            self._ledger.checked.add("target.stale")
            pair.healthy |= any(self._learns(own.weight) for own, _ in pair.probes.values())
            moved = [name for name, (own, _) in pair.probes.items() if own.moved(steps)]
            stale = [
                n for n, (_, twin) in pair.probes.items() if n not in moved and twin.moved(steps)
            ]
            excused = pair.use == "reference" and not moved and not pair.written_at
            if stale and not pair.healthy and not excused:
                self._ledger.put(id(pair), self._finding(pair, stale, moved, steps))
            else:
                self._ledger.withdraw("target.stale", id(pair))
            if pair.healthy or len(moved) == len(pair.probes):
                pair.healthy, pair.probes = True, {}

    def _twins(
        self, module: nn.Module, learning: list[nn.Module], used: Any, root: bool
    ) -> Iterator[tuple[nn.Module, nn.Module]]:
        """The largest parts of `module` that do not learn, and that have a twin."""
        layout = _layout(module)
        if layout and not any(map(self._learns, module.parameters())):
            alike = [other for other in learning if _layout(other) == layout]
            if alike and any(part in used for part in module.modules()):
                twin = min(alike, key=lambda other: _distance(module, other))
                # A frozen layer, or a network that ought to learn, may merely have its shape.
                apart = (root or any(module.children())) and not any(
                    map(self._stepped, module.parameters())
                )
                if apart or _distance(module, twin) < _COPY:
                    yield module, twin
                    return
        for child in module.children():
            yield from self._twins(child, learning, used, False)

    def _adopt(self, target: nn.Module, twin: nn.Module, used: Any) -> None:
        site = next(used[part] for part in target.modules() if part in used)
        for earlier in self._pairs:
            replaced = earlier.module()
            gone = replaced is None or not any(part in used for part in replaced.modules())
            if gone and earlier.used_at.key == site.key and earlier.since < self._ledger.step:
                earlier.healthy = True
                return
        theirs = dict(twin.named_parameters())
        own = [(name, weight) for name, weight in target.named_parameters() if measurable(weight)]
        probes = {name: (Probe(weight), Probe(theirs[name])) for name, weight in own}
        names = str(self._models.name(target)), str(self._models.name(twin))
        pair = _Pair(weakref.ref(target), names, probes, site, self._ledger.step, weakref.ref(twin))
        pair.memories = {memory_of(weight) for _, weight in own}
        self._pairs.append(pair)

    def _finding(self, pair: _Pair, stale: list[str], moved: list[str], steps: int) -> Finding:
        target, twin = pair.names
        seen = f"in {steps:,} optimiser steps, while {twin} learned"
        if moved:
            message = f"{target} is only partly copied: {', '.join(stale[:4])} never moved {seen}."
            fix = f"Copy every parameter of {twin}."
        elif pair.written_at:
            message = f"This line writes into {target}, yet it has not moved {seen}."
            fix = f"It seems to be copied from itself: copy from {twin}."
        else:
            message = f"{target} has not moved {seen}."
            fix = f"Copy {twin} into it now and then. If you do, but more rarely, ignore this."
            fix += " So too if it is meant to stay frozen." * (pair.use == "unknown")
        site = pair.written_at or pair.used_at
        evidence = {"target": target, "twin": twin, "steps": steps, "parameters": stale[:100]}
        where = site.where(self._ledger.step)
        return Finding("target.stale", "warning", message, fix, where, evidence | site.describe())


def _layout(module: nn.Module) -> list[tuple[str, Any]]:
    return [(name, w.shape) for name, w in module.named_parameters() if measurable(w)]


def _distance(one: nn.Module, other: nn.Module) -> float:
    """Of their first parameters, in proportion."""
    mine, theirs = (next(filter(measurable, module.parameters())) for module in (one, other))
    return float((mine - theirs.to(mine)).norm() / mine.norm().clamp_min(1e-12))
