"""Finds weights that get gradients and never move: no optimiser holds them, or theirs never steps.

A teacher, a reference or a pretrained part may be left like that on purpose. They are told from
the forgotten ones by their place in the loss's graph, and by where their values came from.
"""

import math
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench.core.checks import Check
from workbench.core.findings import Severity
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.graph import Graph
from workbench.watching.backends.torch.models import Models, all_optimisers
from workbench.watching.backends.torch.optimisers import gradient_of, weights_of
from workbench.watching.backends.torch.tensors import samples_of, sizes
from workbench.watching.backends.torch.update import is_weight
from workbench.watching.events import (
    AfterPass,
    AfterStep,
    Backward,
    BeforePass,
    BeforeStep,
    Finish,
    LoopLeft,
    OptimiserMade,
    Review,
    StateLoaded,
    TorchLoaded,
    on,
)
from workbench.watching.rule import Rule
from workbench.watching.rules.gradients import MISSING
from workbench.watching.rules.optimiser.checks import LOOP, PARAMETERS, listed
from workbench.watching.rules.targets import STALE
from workbench.watching.sites import Site, here

PASSES = 8
_MAX_LOSSES, _MAX_SEARCHES = 32, 3
_PASSES_APART = 16


@dataclass(eq=False)
class _Loss:
    """The backward passes of one line that reach the same weights."""

    site: Site
    graph: Graph
    stepper: Any = None
    """A weak reference to the optimiser that stepped next, before any other pass."""
    stepped_at: Site | None = None
    in_vain: bool = False
    """Whether that optimiser holds none of the weights that the pass reached."""


@dataclass
class _Waiting:
    """A weight that gets gradients, and that no optimiser has stepped yet."""

    start: Any
    since: int
    passes: int = 0
    cleared: int = 0
    has_gradient: bool = False
    settled: bool = False
    """Whether it has moved, or has been judged."""
    losses: dict[_Loss, None] = field(default_factory=dict)


class _Standing(NamedTuple):
    """A finding, which holds for as long as these weights stay as they are."""

    check: Check
    key: Any
    weights: list[weakref.ref[torch.Tensor]]


class UntrainedWeights(Rule):
    """Counts the backward passes that reach each weight until an optimiser steps it."""

    checks = (PARAMETERS,)
    _models: Models

    def setup(self) -> None:
        self._waiting: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._loaded: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._optimisers: weakref.WeakKeyDictionary[Any, Site | None] = weakref.WeakKeyDictionary()
        """Each with the line that made it, if that was seen."""
        self._losses: dict[Any, _Loss] = {}
        self._latest: _Loss | None = None
        self._standing: list[_Standing] = []
        self._passes = self._searches = 0

    @on(TorchLoaded)
    def see_torch(self, event: TorchLoaded) -> None:
        self._models = event.tracing.models

    @on(OptimiserMade)
    def see_optimiser(self, event: OptimiserMade) -> None:
        self._optimisers[event.optimiser] = event.site

    @on(StateLoaded)
    def see_loading(self, event: StateLoaded) -> None:
        if event.module not in self._loaded:
            self._loaded.update(dict.fromkeys([event.module, *event.module.parameters()], True))

    @on(BeforeStep)
    def see_step(self, event: BeforeStep) -> None:
        if not event.record.steps:
            self._optimisers.setdefault(event.optimiser, None)
            self._review()
        if loss := self._latest:
            self._latest = None
            loss.stepper, loss.stepped_at = weakref.ref(event.optimiser), here()
            loss.in_vain = not loss.graph.among(map(id, event.record.weights))

    @on(AfterStep)
    def count_step(self, event: AfterStep) -> None:
        if event.record.steps == PASSES:
            self.mark_checked()

    @on(Backward)
    def see_backward(self, event: Backward) -> None:
        self._passes += 1
        if self._standing and self._passes % _PASSES_APART == 0:
            self._review()

    @on(Review)
    @on(Finish)
    def finish(self, event: Finish | Review) -> None:
        self._review()

    @on(LoopLeft)
    def leave(self, event: LoopLeft) -> None:
        self._latest = None

    @on(BeforePass)
    def before_pass(self, event: BeforePass) -> None:
        self._review()
        rows = [(w, s) for w, s in self._waiting.items() if s.has_gradient and not s.settled]
        for (_, state), values in zip(rows, samples_of([w.grad for w, _ in rows]), strict=True):
            if values is None or not values.any():
                state.cleared, state.has_gradient = state.cleared + 1, False

    @on(AfterPass)
    def after_pass(self, event: AfterPass) -> None:
        stepped, waiting = self._models.stepped, self._waiting
        weights = [w for w in event.leaves if w not in stepped and gradient_of(w) is not None]
        weights = [w for w in weights if w not in waiting or not waiting[w].settled]
        self._latest = None
        if not weights:
            return
        gradients = [g for leaf in event.leaves if (g := gradient_of(leaf)) is not None]
        if not 0 < sum(sizes(gradients)) < math.inf:  # A step on these is rightly skipped.
            return
        key = event.site.key, frozenset(id(leaf) for leaf in event.leaves if is_weight(leaf))
        if key not in self._losses and len(self._losses) >= _MAX_LOSSES:
            return
        loss = self._latest = self._losses.setdefault(key, _Loss(event.site, event.graph))
        loss.graph, due = event.graph, False
        for weight, values in zip(weights, samples_of(weights), strict=True):
            state = waiting.setdefault(weight, _Waiting(values, self.clock.step))
            state.passes, state.has_gradient, state.losses[loss] = state.passes + 1, True, None
            state.settled = values is None or not np.array_equal(values, state.start)
            due |= state.passes % PASSES == 1 and state.passes > 1 and not state.settled
        if due:
            self._judge()

    def _still(self, weight: torch.Tensor) -> bool:
        state = self._waiting[weight]
        moved = not np.array_equal(samples_of([weight])[0], state.start)
        return not moved and weight not in self._models.stepped

    def _review(self) -> None:
        for standing in list(self._standing):
            alive = (weight for each in standing.weights if (weight := each()) is not None)
            if not all(map(self._still, alive)):
                self.findings.withdraw(standing.check, standing.key)
                self._standing.remove(standing)

    def _judge(self) -> None:
        ripe = [w for w, state in self._waiting.items() if state.passes > PASSES]
        ripe = [w for w in ripe if not self._waiting[w].settled and self._still(w)]
        held = {id(weight) for each in list(self._optimisers) for weight in weights_of(each)}
        if self._searches < _MAX_SEARCHES and not held.issuperset(map(id, ripe)):
            self._searches += 1
            for optimiser in all_optimisers():
                self._optimisers.setdefault(optimiser, None)
        for optimiser in list(self._optimisers):
            own = set(map(id, weights_of(optimiser)))
            if weights := [weight for weight in ripe if id(weight) in own]:
                self._judge_optimiser(weights)
            ripe, held = [weight for weight in ripe if id(weight) not in own], held | own
        ripe = [w for w in ripe if self.clock.step - self._waiting[w].since >= PASSES // 2]
        for module, weights in self._parts(ripe, held) if ripe else ():
            for weight in weights:
                self._waiting[weight].settled = True
            self._judge_part(module, weights, held)

    def _judge_optimiser(self, weights: list[torch.Tensor]) -> None:
        """Its weights may only be passed through, or their gradients be still accumulating."""
        state = max((self._waiting[weight] for weight in weights), key=lambda s: s.cleared)
        ids = list(map(id, weights))
        own = [loss for loss in state.losses if loss.stepper is None or loss.in_vain]
        own += [loss for loss in state.losses if _has_own_terms(loss.graph, loss.graph.among(ids))]
        own.sort(key=lambda loss: len(loss.graph.bits))
        cleared = state.cleared >= PASSES and bool(own or weights[0] not in self._loaded)
        if not (cleared or (own and self.clock.step - state.since >= 2 * PASSES)):
            return
        loss = (own or list(state.losses))[0]
        names = [self._models.name(weight) for weight in weights]
        message = (
            f"The optimiser of {listed(names)} never steps: {state.passes:,} backward passes have "
            "given them gradients, and they have not moved."
        )
        site = loss.site
        if loss.in_vain and loss.stepped_at:
            message, site = f"{message} This line steps another optimiser.", loss.stepped_at
        fix = f"Call its step() after the backward pass at {loss.site.label}."
        severity: Severity = "error" if own and cleared else "warning"
        self._accuse(LOOP, severity, message, fix, site, weights)

    def _parts(
        self, weights: list[torch.Tensor], held: set[int]
    ) -> Iterator[tuple[nn.Module | None, list[torch.Tensor]]]:
        """Groups weights by the largest module that has none in an optimiser, if there is one."""
        left = {id(weight): weight for weight in weights}
        for weight in weights:
            self._models.name(weight)  # searches again, if this one is new
        for module in (part for root in self._models.roots for part in root.modules()):
            own = list(module.parameters())
            if left.keys() & map(id, own) and held.isdisjoint(map(id, own)):
                found = [left.pop(id(weight)) for weight in own if id(weight) in left]
                if all(self._still(weight) for weight in own if weight in self._waiting):
                    yield module, found
        yield from ((None, [weight]) for weight in left.values())

    def _judge_part(
        self, module: nn.Module | None, weights: list[torch.Tensor], held: set[int]
    ) -> None:
        state, ids = self._waiting[weights[0]], list(map(id, weights))
        losses = list(state.losses)
        # Initialising writes a layer in place, which copying and unpickling do not.
        given = any(w in self._loaded for w in weights) or not any(map(private.version, weights))
        own = [each for each in losses if self._trains_only(each.graph, weights, given, held)]
        loss = (own or losses)[0]
        optimiser, graph = loss.stepper and loss.stepper(), loss.graph
        mine, others = graph.among(ids), graph.among(held)
        compared = any(
            (g := each.graph).compares(g.among(ids), g.among(held)) or g.hidden & g.among(ids)
            for each in losses
        )
        severity: Severity = "error"
        if (own or not compared) and (found := self._holder_of_twin(weights, optimiser)):
            optimiser, instead = found
            why = f"The optimiser holds {listed(list(map(self._models.name, instead)))} instead."
        elif own:
            why = f"A term of the loss at {loss.site.label} trains nothing else."
        elif compared or not others:
            return
        elif (
            _is_lone(graph, mine, weights[0])
            if module is None
            else not given and self._is_layer_of_learner(module, graph, mine, others, held)
        ):
            severity, why = "warning", "The rest of their network learns."
        else:
            return
        names = [self._models.name(weight) for weight in weights]
        message = (
            f"No optimiser holds {listed(names)}: {state.passes:,} backward passes have given them "
            f"gradients, and they have not moved. {why}"
        )
        fix = (
            "Give them to the optimiser or, if they are meant to stay, call requires_grad_(False)."
        )
        optimiser = optimiser or self._nearest_optimiser(losses)
        site = self._optimisers.get(optimiser) if optimiser else None
        self._accuse(PARAMETERS, severity, message, fix, site or loss.site, weights)

    def _trains_only(
        self, graph: Graph, weights: list[torch.Tensor], given: bool, held: set[int]
    ) -> bool:
        """Whether terms of the loss serve these weights, and others like them, alone."""
        mine = graph.among(map(id, weights))
        waiting = (weight for weight, state in self._waiting.items() if state.passes > PASSES)
        # A tensor that is no parameter may be an input, whose gradient is what the script wants.
        free = mine | graph.among(id(w) for w in waiting if is_weight(w) and id(w) not in held)
        terms = [term for term in graph.terms if term.leaves & mine]
        if not terms or any(term.leaves & ~free for term in terms):
            return False
        others = graph.among(held)
        if not others or any(term.fits for term in terms):
            return True
        # A mean of a reference's log-probabilities may be taken from a like term of the learner's.
        like = (term for term in graph.terms if term.leaves & others and not term.fits)
        return not given and all(term.leaves.bit_count() != mine.bit_count() for term in like)

    def _holder_of_twin(
        self, weights: list[torch.Tensor], stepper: Any
    ) -> tuple[Any, list[torch.Tensor]] | None:
        """An optimiser that steps, and what it holds in place of these weights: others of their
        shapes that get no gradient, or just what another optimiser holds.
        """
        wanted = Counter(weight.shape for weight in weights)
        stepping = {
            optimiser: own
            for optimiser in list(self._optimisers)
            if (own := weights_of(optimiser)) and own[0] in self._models.stepped
        }
        for optimiser, own in stepping.items():
            idle = [w for w in own if w.grad is None and w not in self._models.learning]
            idle = [w for w in idle if w.shape in wanted and w not in self._waiting]
            if wanted <= Counter(weight.shape for weight in idle) and len(weights) > 1:
                return optimiser, idle
        lists = [list(map(id, own)) for own in stepping.values()]
        if stepper in stepping and lists.count(list(map(id, stepping[stepper]))) > 1:
            return stepper, stepping[stepper]
        return None

    def _is_layer_of_learner(
        self, module: nn.Module, graph: Graph, mine: int, others: int, held: set[int]
    ) -> bool:
        """A whole network after the learner may be a fixed model that scores its output. It is
        a head if it shares a module with the learner, or fits a value beside another head.
        """
        if not graph.feeds(others, mine) or not any(module.children()):
            return True
        fitted = [term.leaves & others for term in graph.terms if term.fits and term.leaves & mine]
        if any(graph.feeds(trunk, others & ~trunk) for trunk in fitted):
            return True
        return any(
            any(part is module for part in root.modules())
            and not held.isdisjoint(map(id, root.parameters()))
            for root in self._models.roots
        )

    def _nearest_optimiser(self, losses: list[_Loss]) -> Any:
        steppers = [loss.stepper() for loss in [*losses, *self._losses.values()] if loss.stepper]
        return next(filter(None, steppers), None)

    def _accuse(
        self,
        check: Check,
        severity: Severity,
        message: str,
        fix: str,
        site: Site,
        weights: list[torch.Tensor],
    ) -> None:
        for weight in weights:
            self._waiting[weight].settled = True
        key = site.key
        earlier = self.findings.get(check, key)
        if earlier and (earlier.severity == "error" or severity != "error"):
            return
        evidence = {"parameters": [self._models.name(weight) for weight in weights[:100]]}
        # Another optimiser in this one's place has no gradients of its own, or steps on old ones.
        follows = (MISSING, STALE, LOOP) if check is PARAMETERS else (MISSING, STALE)
        self.report(check, severity, message, fix, site, evidence, key, explains=follows)
        self._standing.append(_Standing(check, key, [weakref.ref(w) for w in weights[:4]]))


def _has_own_terms(graph: Graph, leaves: int) -> bool:
    return any(term.leaves and not term.leaves & ~leaves for term in graph.terms)


def _is_lone(graph: Graph, mine: int, weight: torch.Tensor) -> bool:
    """Whether it is a parameter of its own. A plain tensor that feeds a layer is an input."""
    return is_weight(weight) or not graph.feeds(mine, ~mine)
