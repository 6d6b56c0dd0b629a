"""Finds a target network that feeds the loss and never moves, while its twin learns.

It may be a module, or bare tensors that are given to a function. Other frozen twins are told from
it by their use.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from workbench.core.checks import Check
from workbench.watching.backends.torch.models import Models
from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.backends.torch.tensors import WeightSample, measurable
from workbench.watching.backends.torch.update import Update
from workbench.watching.events import (
    AfterStep,
    BeforeStep,
    Finish,
    Operations,
    OptimiserMade,
    Review,
    TargetNetwork,
    TracedUpdate,
    on,
)
from workbench.watching.rule import Rule
from workbench.watching.rules.frozen.functional import COPY, BareNetwork, BareSample, BareTwins
from workbench.watching.rules.frozen.uses import Use, use_of
from workbench.watching.sites import Site

STALE = Check(
    code="target.stale",
    severities=("warning",),
    commands=("watch", "train"),
    summary="A target network is never updated.",
    explanation="""
        A network that feeds the loss did not move, or only in part, over 20 steps or more in which
        its twin did. The finding blames the copy, or else the network's use. Since a first copy may
        yet come, it is printed only at the end, or after 4,096 steps.

        It may be a module, or tensors that are kept in any other way: TorchRL's target parameters,
        a TensorDict, a dictionary for `functional_call`, a stacked ensemble, or a list.

        A frozen twin whose output is discounted and added to something is a target network. Any
        other is left alone if log-probabilities are taken from it (GRPO's or RLHF's reference), if
        it is given the learner's own samples in batches of any size (a teacher or a prior), if its
        features are compared with its twin's (random distillation), or if it is only drawn from
        (an opponent).
    """,
    bad="target.load_state_dict(target.state_dict())",
    good="target.load_state_dict(online.state_dict())",
    unchecked="no target network was seen beside a learning twin for long enough",
    matters_with="q-function",
)

MIN_STEPS = 20
STEPS_APART = 64
LONGEST_PERIOD = 4096
"""Until so many steps have passed, the first copy may well be yet to come."""
MAX_PAIRS = 64
_MAX_LOOKS = 4
# Bare tensors that the script has dropped are noticed within so many steps.
_STEPS_TO_DROP = 4


@dataclass
class _Pair:
    """A network that may be a target network, and its twin."""

    models: Models
    names: tuple[str, str]
    samples: dict[str, tuple[WeightSample, WeightSample]]
    """By parameter name: the target's, and its twin's."""
    used_at: Site
    since: int
    modules: tuple[weakref.ref[nn.Module], weakref.ref[nn.Module]] | None = None
    """The two of them, unless the target is bare tensors."""
    twin_weight: weakref.ref[Any] | None = None
    """Of bare tensors. The next job of a sweep has the same names, but other weights."""
    use: Use = "unknown"
    looks: int = 0
    """The updates in which its use was examined."""
    written_at: Site | None = None
    healthy: bool = False
    is_paused: bool = False
    """Whether an optimiser has been made since its twin last stepped."""
    in_doubt: list[BareSample] = field(default_factory=list)
    """Its bare tensors that have not been seen to move."""
    memories: set[int] = field(default_factory=set)

    def module(self) -> nn.Module | None:
        return self.modules[0]() if self.modules else None


class StaleTargets(Rule):
    """Pairs each frozen network in a loss with its learning twin, and samples both's weights."""

    checks = (STALE,)

    def setup(self) -> None:
        self._pairs: list[_Pair] = []
        self._considered: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._bare = BareTwins()

    @on(BeforeStep)
    def reconsider(self, event: BeforeStep) -> None:
        """With each new optimiser, more networks are known to learn."""
        if not event.record.steps:
            self._considered.clear()

    @on(TracedUpdate)
    def see_update(self, event: TracedUpdate) -> None:
        update = event.update
        used = {entry.site.module: entry.site for entry in update.entries if entry.site.module}
        self._find_pairs(update.models, used)
        for pair in self._pairs:
            target, twin = pair.module(), pair.modules and pair.modules[1]()
            if target is None or twin is None or pair.healthy or pair.use != "unknown":
                continue
            if pair.looks < _MAX_LOOKS and any(part in used for part in target.modules()):
                own, twins = (_entries_of(update, module) for module in (target, twin))
                self._see_use(pair, use_of(update, own, twins, set()))
        if self.clock.step:
            settled = (
                pair for pair in self._pairs if pair.healthy or pair.modules or not _is_open(pair)
            )
            known = {memory for pair in settled for memory in pair.memories}
            for network in self._bare.find(update, known):
                self._see_bare(update.models, network)

    def _see_use(self, pair: _Pair, use: Use) -> None:
        pair.use, pair.looks = use, pair.looks + 1
        if use != "unknown":
            self.emit(TargetNetwork(pair.memories, use))

    def _see_bare(self, models: Models, network: BareNetwork) -> None:
        """A script may put new tensors in the place of old ones, so they are known by name."""
        twins = {id(twin): twin for _, twin in network.weights.values()}
        alike = (p for p in self._pairs if p.names == network.names and not p.modules)
        pair = next((p for p in alike if p.twin_weight and id(p.twin_weight()) in twins), None)
        if pair is None:
            if len(self._pairs) >= MAX_PAIRS:
                return
            pair = _Pair(models, network.names, {}, network.site, self.clock.step)
            pair.twin_weight = weakref.ref(next(iter(twins.values())))
            self._pairs.append(pair)
        if pair.healthy:
            return
        for name, (weight, twin) in network.weights.items():
            if name not in pair.samples:
                pair.samples[name] = (sample := BareSample(weight)), WeightSample(twin)
                pair.in_doubt.append(sample)
            elif isinstance(own := pair.samples[name][0], BareSample):
                own.follow(weight)
        weights = [own.weight for own, _ in pair.samples.values()]
        pair.memories = set(map(memory_of, weights))
        self.emit(TargetNetwork(pair.memories, pair.use, weights))
        if _is_open(pair):
            self._see_use(pair, network.use)

    def _find_pairs(self, models: Models, used: dict[nn.Module, Site]) -> None:
        fresh = [module for module in used if module not in self._considered]
        if not self.clock.step or not fresh:
            return
        self._considered.update(fresh)
        for module in fresh:
            models.name(module)  # searches again, if this one is new
        modules = [module for root in models.roots for module in root.modules()]
        learning = [m for m in modules if _learns(models, m)]
        for root in models.roots:
            for target, twin in _twins(models, root, learning, used, True):
                if len(self._pairs) < MAX_PAIRS and all(
                    p.module() is not target for p in self._pairs
                ):
                    self._adopt(models, target, twin, used)

    @on(Operations)
    def see_writes(self, event: Operations) -> None:
        doubtful = [pair for pair in self._pairs if not pair.healthy]
        for entry in event.entries if doubtful else ():
            for pair in doubtful if entry.op.writes else ():
                if any(memory_of(output) in pair.memories for output in entry.outputs):
                    pair.written_at = entry.site

    @on(OptimiserMade)
    def see_next_job(self, event: OptimiserMade) -> None:
        """In a sweep, the verdicts so far must stand once their job's networks are dropped."""
        self._judge()
        for pair in self._pairs:
            pair.is_paused = True

    @on(AfterStep)
    def review(self, event: AfterStep) -> None:
        if paused := [pair for pair in self._pairs if pair.is_paused and pair.samples]:
            stepped = set(map(id, event.record.weights))
            for pair in paused:
                pair.is_paused = stepped.isdisjoint(id(t.weight) for _, t in pair.samples.values())
        if self.clock.step % _STEPS_TO_DROP:
            return
        for pair in (pair for pair in self._pairs if not pair.is_paused):
            pair.in_doubt = [each for each in pair.in_doubt if each.is_in_doubt()]
            # Dropped while its twin still learns: the script makes a new copy each time.
            pair.healthy |= bool(pair.modules) and pair.module() is None
        if self.clock.step % STEPS_APART == 0:
            self._judge()

    @on(Review)
    @on(Finish)
    def finish(self, event: Finish | Review) -> None:
        self._judge()

    def _judge(self) -> None:
        for pair in self._pairs:
            steps = self.clock.step - pair.since
            if steps < MIN_STEPS or pair.is_paused or not pair.samples:
                continue
            self.mark_checked()
            pair.healthy |= any(
                own.weight in pair.models.learning for own, _ in pair.samples.values()
            )
            moved = [name for name, (own, _) in pair.samples.items() if own.moved(steps)]
            stale = [
                n for n, (_, twin) in pair.samples.items() if n not in moved and twin.moved(steps)
            ]
            excused = pair.use == "reference" and not moved and not pair.written_at
            if stale and not pair.healthy and not excused:
                self._warn(pair, stale, moved, steps)
            else:
                self.findings.withdraw(STALE, id(pair))
            if pair.healthy or len(moved) == len(pair.samples):
                pair.healthy, pair.samples = True, {}

    def _adopt(self, models: Models, target: nn.Module, twin: nn.Module, used: Any) -> None:
        site = next(used[part] for part in target.modules() if part in used)
        for earlier in (pair for pair in self._pairs if pair.modules and pair.modules[1]() is twin):
            replaced = earlier.module()
            gone = replaced is None or not any(part in used for part in replaced.modules())
            if gone and earlier.used_at.key == site.key and earlier.since < self.clock.step:
                earlier.healthy = True
                return
        theirs = dict(twin.named_parameters())
        own = [(name, weight) for name, weight in target.named_parameters() if measurable(weight)]
        samples = {name: (WeightSample(weight), WeightSample(theirs[name])) for name, weight in own}
        names = str(models.name(target)), str(models.name(twin))
        modules = weakref.ref(target), weakref.ref(twin)
        pair = _Pair(models, names, samples, site, self.clock.step, modules)
        pair.memories = {memory_of(weight) for _, weight in own}
        self._pairs.append(pair)
        self.emit(TargetNetwork(pair.memories))

    def _warn(self, pair: _Pair, stale: list[str], moved: list[str], steps: int) -> None:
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
        self.report(STALE, "warning", message, fix, site, evidence, key=id(pair))
        may_come = steps < LONGEST_PERIOD and not (moved or pair.written_at)
        self.findings.hold_back(STALE, id(pair), may_come)


def _is_open(pair: _Pair) -> bool:
    """Whether its use is still to be found out."""
    return pair.use == "unknown" and pair.looks < _MAX_LOOKS


def _entries_of(update: Update, module: nn.Module) -> list[Entry]:
    parts = set(module.modules())
    return [entry for entry in update.entries if entry.site.module in parts and entry.outputs]


def _twins(
    models: Models, module: nn.Module, learning: list[nn.Module], used: Any, root: bool
) -> Iterator[tuple[nn.Module, nn.Module]]:
    """The largest parts of `module` that do not learn, and that have a twin."""
    layout = _layout(module)
    if layout and not _learns(models, module):
        alike = [other for other in learning if _layout(other) == layout]
        if alike and any(part in used for part in module.modules()):
            twin = min(alike, key=lambda other: _distance(module, other))
            # A frozen layer, or a network that ought to learn, may merely have its shape.
            apart = (root or any(module.children())) and not any(
                weight in models.stepped for weight in module.parameters()
            )
            if apart or _distance(module, twin) < COPY:
                yield module, twin
                return
    for child in module.children():
        yield from _twins(models, child, learning, used, False)


def _learns(models: Models, module: nn.Module) -> bool:
    return any(weight in models.learning for weight in module.parameters())


def _layout(module: nn.Module) -> list[tuple[str, Any]]:
    return [(name, w.shape) for name, w in module.named_parameters() if measurable(w)]


def _distance(one: nn.Module, other: nn.Module) -> float:
    """Of their first parameters, in proportion."""
    mine, theirs = (next(filter(measurable, module.parameters())) for module in (one, other))
    return float((mine - theirs.to(mine)).norm() / mine.norm().clamp_min(1e-12))
