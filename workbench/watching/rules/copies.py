"""Finds a target network that is copied or averaged onto its learner: the wrong way round.

The learner then moves between its steps, straight towards a twin that is run and never moves. A
checkpoint, a running average or a slow copy that is loaded into it has moved, or is never run.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from workbench.core.checks import Check
from workbench.core.findings import Severity
from workbench.watching.assignments import where_called_with
from workbench.watching.backends.torch.models import Models
from workbench.watching.backends.torch.optimisers import OptimiserRecord
from workbench.watching.backends.torch.tape import memory_of
from workbench.watching.backends.torch.tensors import measurable
from workbench.watching.backends.torch.update import is_weight
from workbench.watching.events import (
    AfterStep,
    Alarm,
    BeforeStep,
    Finish,
    Operations,
    OptimiserDropped,
    Review,
    StateLoaded,
    TargetNetwork,
    TorchLoaded,
    on,
)
from workbench.watching.rule import Rule
from workbench.watching.rules.sampling.draws import Drawn
from workbench.watching.rules.targets import STALE
from workbench.watching.sites import Site

COPY = Check(
    code="target.copy",
    severities=("error", "warning"),
    commands=("watch",),
    summary="A target network is copied onto its learner.",
    explanation="""
        Between two of its steps, the learner moved straight towards a twin that has never moved
        itself, which undoes what it had learned. The finding blames the copy or the average.

        It is an error if the twin feeds the loss, and a warning if it only acts. A reset to weights
        that are never run, a pull towards a reference policy, and loading a checkpoint or a running
        average are left alone. Any copy is seen in an optimiser's first 2,000 steps, and one by
        `load_state_dict` in its first 20,000.
    """,
    bad="online.load_state_dict(target.state_dict())",
    good="target.load_state_dict(online.state_dict())",
    unchecked="no frozen twin of a learning network was run",
)

CLOSE_STEPS, MAX_STEPS = 2000, 20_000
_PROBES, _VALUES = 4, 64
_STEPS_APART = 64
_MAX_LOOKS = 8


@dataclass(eq=False)
class _Frozen:
    """A weight that is run, and that has never been seen to move."""

    weight: weakref.ref[torch.Tensor]
    shape: torch.Size
    start: Any
    pulls: int = 0


@dataclass
class _Learner:
    """A few of an optimiser's weights that have frozen twins, and their values after its step."""

    probes: list[torch.Tensor] = field(default_factory=list)
    after: torch.Tensor | None = None
    steps: int = 0


class ReversedCopies(Rule):
    """Compares a few values of the learner across the gap between two steps, for as long as a
    weight of the same shape stays frozen.
    """

    checks = (COPY,)
    _models: Models

    def setup(self) -> None:
        self._frozen: dict[int, _Frozen] = {}
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._new: list[int] = []
        """The ids of the weights first seen in a forward pass since the last step."""
        self._learners: dict[OptimiserRecord, _Learner] = {}
        self._uses: dict[int, str] = {}
        """By a weight's memory, for those of networks that feed a loss."""
        self._networks: dict[int, set[int]] = {}
        """By the same: the memories of all of that network's weights."""
        self._acting: set[int] = set()
        """The memories of the weights of the last layers that actions were drawn from."""
        self._written: dict[int, Site] = {}
        """By the id of a probe: the line that has written it since its step."""
        self._sound: set[Any] = set()
        """The lines that have written into a target network, as they should."""
        self._accused: _Frozen | None = None
        self._is_located = False

    @on(TorchLoaded)
    def see_torch(self, event: TorchLoaded) -> None:
        self._models = event.tracing.models

    @on(TargetNetwork)
    def see_target(self, event: TargetNetwork) -> None:
        self._uses.update(dict.fromkeys(event.memories, event.use))
        self._networks.update(dict.fromkeys(event.memories, event.memories))
        self._note(event.bare)
        self.mark_checked()

    def _note(self, weights: Iterable[torch.Tensor]) -> None:
        for weight in weights:
            if id(weight) not in self._seen and weight.dim() > 1 and measurable(weight):
                self._seen[id(weight)] = weight
                self._new.append(id(weight))

    @on(Drawn)
    def see_draw(self, drawn: Drawn) -> None:
        self._acting.add(memory_of(drawn.origin.weight))

    @on(Operations)
    def see_operations(self, event: Operations) -> None:
        probes = {memory_of(w): w for each in list(self._learners.values()) for w in each.probes}
        for entry in event.entries:
            if entry.site.module is not None and not entry.op.writes:
                self._note(filter(is_weight, entry.args))
            elif probes and entry.outputs and not entry.op.view:
                # An operation that only computes counts too: its result may be given to `.data`.
                for memory in map(memory_of, entry.outputs):
                    if memory in probes:
                        self._written[id(probes[memory])] = Site(*entry.site.key)
                    elif memory in self._uses:
                        self._sound.add(entry.site.key)

    @on(StateLoaded)
    def see_loading(self, event: StateLoaded) -> None:
        if probes := {id(w) for each in list(self._learners.values()) for w in each.probes}:
            loaded = probes.intersection(map(id, event.module.parameters()))
            self._written.update(dict.fromkeys(loaded, event.site) if loaded else {})
            if loaded:
                self.attention.ask(self, updates=True)

    @on(AfterStep)
    def after_step(self, event: AfterStep) -> None:
        record = event.record
        while self._new:
            if (weight := self._seen.get(self._new.pop())) is not None and measurable(weight):
                frozen = _Frozen(weakref.ref(weight), weight.shape, _start_of(weight))
                self._frozen[id(weight)] = frozen
        if not self._frozen or record.steps > MAX_STEPS:
            self._learners.pop(record, None)
            self._ask_attention()
            return
        learner = self._learners.setdefault(record, _Learner())
        has_rested, learner.steps = record.steps > learner.steps + 1, record.steps
        if has_rested or record.steps % (1 if record.steps < 16 else _STEPS_APART) == 0:
            self._drop_moved()
            shapes = {frozen.shape for frozen in self._frozen.values()}
            alike = [w for w in record.weights if w.shape in shapes and measurable(w)]
            alike = [weight for weight in alike if weight.device == alike[0].device]
            learner.probes = alike[:: -(-len(alike) // _PROBES) or 1]
        learner.after = _values(learner.probes)
        for weight in learner.probes:
            self._written.pop(id(weight), None)
        self._ask_attention()

    def _ask_attention(self) -> None:
        learners = [each for each in list(self._learners.values()) if each.probes]
        is_early = any(each.steps < CLOSE_STEPS for each in learners)
        self.attention.ask(self, updates=is_early or bool(learners and self._accused))

    @on(BeforeStep)
    def before_step(self, event: BeforeStep) -> None:
        learner = self._learners.get(event.record)
        now = _values(learner.probes) if learner else None
        if learner is None or learner.after is None or now is None:
            return
        if learner.steps != event.record.steps and not self._written:
            return  # Its own steps have moved it since.
        if now.device != learner.after.device or torch.equal(now, learner.after):
            return
        lengths = [min(_VALUES, weight.numel()) for weight in learner.probes]
        rows = (values.cpu().double().split(lengths) for values in (learner.after, now))
        for weight, old, new in zip(learner.probes, *rows, strict=True):
            for frozen in list(self._frozen.values()):
                alike = frozen.shape == weight.shape
                if alike and (share := _pull(old.numpy(), new.numpy(), frozen.start)):
                    frozen.pulls += 1
                    self._judge(event.record, weight, frozen, share)

    @on(OptimiserDropped)
    def forget(self, event: OptimiserDropped) -> None:
        self._learners.pop(event.record, None)
        self._ask_attention()

    @on(Review)
    def foresee(self, event: Review) -> None:
        self._drop_moved()

    @on(Finish)
    def finish(self, event: Finish) -> None:
        self._drop_moved(ended=True)

    def _is_frozen(self, frozen: _Frozen) -> bool:
        weight = frozen.weight()
        if weight is None or weight in self._models.stepped or not measurable(weight):
            return False
        return np.array_equal(_start_of(weight), frozen.start)

    def _drop_moved(self, ended: bool = False) -> None:
        """One that is gone while training goes on has been replaced by a newer copy."""
        for key, frozen in list(self._frozen.items()):
            if not self._is_frozen(frozen):
                del self._frozen[key]
                if frozen is self._accused and not (ended and frozen.weight() is None):
                    self.findings.withdraw(COPY)
                    self._accused, self._is_located = None, False

    def _judge(
        self, record: OptimiserRecord, weight: torch.Tensor, frozen: _Frozen, share: float
    ) -> None:
        twin, site = frozen.weight(), self._written.get(id(weight))
        if twin is None or not self._is_frozen(frozen) or frozen.pulls > _MAX_LOOKS:
            return
        use, whole = self._uses.get(memory_of(twin)), share > 0.999
        if use == "reference" and whole and self._networks[memory_of(twin)] & self._acting:
            use = None  # An actor's log-probabilities feed the loss too, in importance weights.
        needed = 1 if use == "target" and whole else 2 if use else 3
        if use == "reference" or frozen.pulls < needed:
            return
        if self._is_located and (site is None or frozen is not self._accused):
            return
        if site is None and self._accused is None:
            self.emit(Alarm())  # The next copy may then be traced.
        elif site and site.key in self._sound:  # It is a helper, and one of its calls is wrong.
            site = where_called_with(site, self._models.aliases(twin)) or site
        self._accused, self._is_located = frozen, site is not None
        learner, target = self._models.name(weight), self._models.name(twin)
        how = "is overwritten with" if whole else f"is moved {share:.2%} of the way to"
        message = (
            f"Between optimiser steps, {learner} {how} {target}, which has not moved in "
            f"{record.steps:,} steps. That undoes what was learned."
        )
        fix = "Copy the other way: from the network that the optimiser trains, into its twin."
        severity: Severity = "error" if use else "warning"
        evidence = {"learner": learner, "target": target, "share": share}
        first = earlier.where.step if (earlier := self.findings.get(COPY)) else None
        self.report(
            COPY, severity, message, fix, site or record.site, evidence, None, first, (STALE,)
        )


def _values(weights: list[torch.Tensor]) -> torch.Tensor | None:
    return torch.cat([weight.flatten()[:_VALUES] for weight in weights]) if weights else None


def _start_of(weight: torch.Tensor) -> Any:
    return weight.detach().flatten()[:_VALUES].to("cpu", torch.float64, copy=True).numpy()


def _pull(old: Any, new: Any, goal: Any) -> float:
    """The share of the way to the goal that the values went, or 0 if they went elsewhere."""
    gap, move = goal - old, new - old
    if not (gap.any() and np.isfinite(gap + move).all()):
        return 0.0
    share = float(move @ gap / (gap @ gap))
    straight = np.linalg.norm(move - share * gap) < 0.1 * np.linalg.norm(move)
    return share if straight and 0 < share < 1.001 else 0.0
