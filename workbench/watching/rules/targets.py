"""target.stale: a network that feeds the loss and never moves, while its twin learns."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from workbench.findings import Finding
from workbench.watching.ledger import Ledger
from workbench.watching.models import Models
from workbench.watching.rules.update import Update, is_weight
from workbench.watching.sites import Site
from workbench.watching.tracing.measure import measurable
from workbench.watching.tracing.tape import Entry, memory_of

MIN_STEPS = 20
STEPS_APART = 64
MAX_PAIRS = 64
_SAMPLE = 4096


class _Probe:
    """Tells whether a weight has moved by more than rounding, from a sample of it."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight, self._moved = weight, False
        self._start = self._sample().clone()

    def _sample(self) -> torch.Tensor:
        return self.weight.flatten()[:: max(1, self.weight.numel() // _SAMPLE)].float().cpu()

    def moved(self, steps: int) -> bool:
        # Averaging a weight with itself can shift it by a rounding error each time.
        drift = min(1.2e-7 * steps, 1e-3) * self._start.norm()
        self._moved = self._moved or not (self._sample() - self._start).norm() <= drift
        return self._moved


@dataclass
class _Pair:
    module: weakref.ref[nn.Module]
    names: tuple[str, str]
    probes: dict[str, tuple[_Probe, _Probe]]
    """By parameter name: the target's, and its twin's."""
    used_at: Site
    since: int
    teacher: bool
    """It is given the learner's own inputs, as a reference policy or a distillation target is."""
    written_at: Site | None = None
    healthy: bool = False
    memories: set[int] = field(default_factory=set)


class Targets:
    def __init__(
        self, ledger: Ledger, models: Models, stepped: Callable[[torch.Tensor], bool]
    ) -> None:
        self._ledger, self._models, self._stepped = ledger, models, stepped
        self._pairs: list[_Pair] = []
        self._considered: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def reconsider(self) -> None:
        """Another optimiser has stepped, so more networks are known to learn."""
        self._considered.clear()

    def see(self, update: Update) -> None:
        used = {entry.site.module: entry.site for entry in update.entries if entry.site.module}
        fresh = [module for module in used if module not in self._considered]
        if not self._ledger.step or not fresh:
            return
        self._considered.update(fresh)
        for module in fresh:
            self._models.name(module)  # searches again, if this one is new
        modules = [module for root in self._models.roots for module in root.modules()]
        learning = [m for m in modules if any(map(self._stepped, m.parameters()))]
        for root in self._models.roots:
            for target, twin in self._twins(root, learning, used, True):
                if len(self._pairs) < MAX_PAIRS and all(
                    p.module() is not target for p in self._pairs
                ):
                    self._adopt(update, target, twin, used)

    def see_entries(self, entries: list[Entry]) -> None:
        doubtful = [pair for pair in self._pairs if not pair.healthy]
        for entry in entries if doubtful else ():
            for pair in doubtful if entry.op.writes else ():
                if any(memory_of(output) in pair.memories for output in entry.outputs):
                    pair.written_at = entry.site

    def on_step(self) -> None:
        if self._ledger.step % STEPS_APART == 0:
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
            pair.healthy |= any(self._stepped(own.weight) for own, _ in pair.probes.values())
            moved = [name for name, (own, _) in pair.probes.items() if own.moved(steps)]
            stale = [
                n for n, (_, twin) in pair.probes.items() if n not in moved and twin.moved(steps)
            ]
            excused = pair.teacher and not moved and not pair.written_at
            if stale and not pair.healthy and not excused:
                self._ledger.put(id(pair), self._finding(pair, stale, moved, steps))
            else:
                self._ledger.withdraw("target.stale", id(pair))
            if pair.healthy or len(moved) == len(pair.probes):
                pair.healthy, pair.probes = True, {}

    def _twins(
        self, module: nn.Module, learning: list[nn.Module], used: Any, root: bool
    ) -> Iterator[tuple[nn.Module, nn.Module]]:
        """The largest parts of `module` that no optimiser steps, and that have a twin."""
        layout = _layout(module)
        if layout and not any(map(self._stepped, module.parameters())):
            alike = [other for other in learning if _layout(other) == layout]
            if alike and any(part in used for part in module.modules()):
                twin = min(alike, key=lambda other: _distance(module, other))
                # A frozen layer often has the shape of a learning one, but is no copy of it.
                if root or any(module.children()) or _distance(module, twin) < 0.3:
                    yield module, twin
                    return
        for child in module.children():
            yield from self._twins(child, learning, used, False)

    def _adopt(self, update: Update, target: nn.Module, twin: nn.Module, used: Any) -> None:
        site = next(used[part] for part in target.modules() if part in used)
        for earlier in self._pairs:
            replaced = earlier.module()
            gone = replaced is None or not any(part in used for part in replaced.modules())
            if gone and earlier.used_at.key == site.key and earlier.since < self._ledger.step:
                earlier.healthy = True
                return
        theirs = dict(twin.named_parameters())
        own = [(name, weight) for name, weight in target.named_parameters() if measurable(weight)]
        probes = {name: (_Probe(weight), _Probe(theirs[name])) for name, weight in own}
        names = str(self._models.name(target)), str(self._models.name(twin))
        teacher = bool(_fed(update, target, False) & _fed(update, twin, True))
        pair = _Pair(weakref.ref(target), names, probes, site, self._ledger.step, teacher)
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


def _fed(update: Update, module: nn.Module, with_gradients: bool) -> set[Any]:
    """The data that its layers were given."""
    parts = set(module.modules())
    return {
        (memory_of(tensor), tensor.storage_offset(), tensor.shape)
        for entry in update.entries
        if entry.site.module in parts and entry.outputs and not entry.op.view
        if not with_gradients or entry.outputs[0].requires_grad
        for tensor in entry.inputs
        if not is_weight(tensor) and measurable(tensor)
    }
