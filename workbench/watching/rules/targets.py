"""Finds a target network that feeds the loss and never moves, while its twin learns.

Other frozen twins are told from it by what becomes of their output. A target's is discounted and
added to a reward. A reference model or a teacher scores the learner's own samples, and an
opponent's output is only drawn from.
"""

import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from workbench.core.checks import Check
from workbench.watching.backends.torch.models import Models
from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.backends.torch.tensors import WeightSample, dense, measurable
from workbench.watching.backends.torch.update import Update, is_weight
from workbench.watching.events import (
    AfterStep,
    BeforeStep,
    Finish,
    Operations,
    Review,
    TargetNetwork,
    TracedUpdate,
    on,
)
from workbench.watching.rule import Rule
from workbench.watching.sites import Site

STALE = Check(
    code="target.stale",
    severities=("warning",),
    commands=("watch", "train"),
    summary="A target network is never updated.",
    explanation="""
        A network that feeds the loss did not move, or only in part, over 20 steps or more in which
        its twin did. The finding blames the copy, or else the network's use.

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

Use = Literal["target", "reference", "unknown"]

MIN_STEPS = 20
STEPS_APART = 64
MAX_PAIRS = 64
_MAX_LOOKS = 4
# A copy differs from its original by less than this share.
_COPY = 0.3


@dataclass
class _Pair:
    """A network that may be a target network, and its twin."""

    models: Models
    module: weakref.ref[nn.Module]
    names: tuple[str, str]
    samples: dict[str, tuple[WeightSample, WeightSample]]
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


class StaleTargets(Rule):
    """Pairs each frozen network in a loss with its learning twin, and samples both's weights."""

    checks = (STALE,)

    def setup(self) -> None:
        self._pairs: list[_Pair] = []
        self._considered: weakref.WeakSet[nn.Module] = weakref.WeakSet()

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
            target, twin = pair.module(), pair.twin()
            if target is None or twin is None or pair.healthy or pair.use != "unknown":
                continue
            if pair.looks < _MAX_LOOKS and any(part in used for part in target.modules()):
                pair.use, pair.looks = _use_of(update, target, twin), pair.looks + 1
                if pair.use != "unknown":
                    self.emit(TargetNetwork(pair.memories, pair.use))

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

    @on(AfterStep)
    def review(self, event: AfterStep) -> None:
        if self.clock.step % STEPS_APART == 0:
            for pair in self._pairs:
                # Dropped while its twin still learns: the script makes a new copy each time.
                pair.healthy |= pair.module() is None
            self._judge()

    @on(Review)
    @on(Finish)
    def finish(self, event: Finish | Review) -> None:
        self._judge()

    def _judge(self) -> None:
        for pair in self._pairs:
            steps = self.clock.step - pair.since
            if steps < MIN_STEPS or not pair.samples:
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
        for earlier in self._pairs:
            replaced = earlier.module()
            gone = replaced is None or not any(part in used for part in replaced.modules())
            if gone and earlier.used_at.key == site.key and earlier.since < self.clock.step:
                earlier.healthy = True
                return
        theirs = dict(twin.named_parameters())
        own = [(name, weight) for name, weight in target.named_parameters() if measurable(weight)]
        samples = {name: (WeightSample(weight), WeightSample(theirs[name])) for name, weight in own}
        names = str(models.name(target)), str(models.name(twin))
        pair = _Pair(
            models, weakref.ref(target), names, samples, site, self.clock.step, weakref.ref(twin)
        )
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
            if apart or _distance(module, twin) < _COPY:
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


# Those after which a value is still a value.
_KEEPS_VALUES = {"max", "amax", "min", "amin", "minimum", "maximum", "gather", "index", "sum"}
_KEEPS_VALUES |= {"mean", "logsumexp", "where", "masked_fill", "cat", "stack", "clamp", "mul"}
_KEEPS_VALUES |= {"index_put", "copy"}
_MAX_ELEMENTS = 1 << 22


def _use_of(update: Update, frozen: nn.Module, twin: nn.Module) -> Use:
    own, twins = (_entries_of(update, module) for module in (frozen, twin))
    inside = {entry.index for entry in own}
    derived, learned = _derived(update, own), _derived(update, twins)
    outputs = [e for e in own if not _is_weight(update, e.outputs[0])]
    if _is_bootstrapped(update, outputs, inside, derived, learned):
        return "target"
    only_drawn_from = update.entries[-1].index not in derived
    if only_drawn_from or _scores_choices(update, derived) or _has_same_rows(update, own, twins):
        return "reference"
    if _is_compared(update, own, twins):
        return "reference"
    return "unknown"


def _is_compared(update: Update, own: list[Entry], twins: list[Entry]) -> bool:
    """Whether its features are taken from its twin's, as for a bonus by random distillation, or
    its log-probabilities, as in a KL estimate.
    """
    sides = [{entry.index for entry in entries} for entries in (own, twins)]
    derived = _derived(update, own)
    for entry in update.entries:
        if entry.op.name in ("sub", "mse_loss") and len(entry.inputs) == 2:
            makers = {maker.index for read in entry.inputs if (maker := update.computed_by(read))}
            if all(makers & side for side in sides) and entry.inputs[0].shape[-1:] > (1,):
                return True
            is_gap = entry.index in derived and entry.outputs[0].requires_grad
            if is_gap and any(reader.op.name == "exp" for reader in update.readers(entry)):
                return True
    return False


def _entries_of(update: Update, module: nn.Module) -> list[Entry]:
    parts = set(module.modules())
    return [entry for entry in update.entries if entry.site.module in parts and entry.outputs]


def _derived(update: Update, entries: list[Entry]) -> set[int]:
    """Their indices, and those of all that is computed from them without a random draw."""
    found = {entry.index for entry in entries}
    for entry in update.entries:
        draws = entry.op.draws and "attention" not in entry.op.name
        if not draws and any(update.comes_from(read, entry, found) for read in entry.inputs):
            found.add(entry.index)
    return found


def _is_bootstrapped(
    update: Update, outputs: list[Entry], inside: set[int], derived: set[int], learned: set[int]
) -> bool:
    """Whether an output is multiplied by a discount, and then added to something else."""
    waiting, seen = [(entry, False) for entry in outputs], set()
    while waiting:
        entry, discounted = waiting.pop()
        for reader in update.readers(entry):
            if (reader.index, discounted) in seen or reader.index in inside:
                continue
            seen.add((reader.index, discounted))
            name, operands = reader.op.name, reader.args[:2]
            others = [
                value
                for value in operands
                if not (torch.is_tensor(value) and update.comes_from(value, reader, derived))
            ]
            if name in ("add", "sub") and others:
                if discounted:
                    return True
                # An entropy bonus may come between. A comparison with the learner ends the search.
                tensors = filter(torch.is_tensor, others)
                if not any(update.comes_from(other, reader, learned) for other in tensors):
                    waiting += [(reader, False)] * (name == "sub" and others[0] is operands[1])
            elif name in _KEEPS_VALUES or (
                name in ("add", "sub") and not _is_normalised(update, reader)
            ):
                discounts = name == "mul" and any(map(_is_discount, others))
                waiting.append((reader, discounted or discounts))
    return False


def _is_discount(factor: Any) -> bool:
    """A number such as 0.99, perhaps with zeros where episodes ended."""
    if not (type(factor) is float or measurable(factor)):
        return False
    values = torch.as_tensor(factor)
    values = values[values != 0]
    return len(values) > 0 and bool(((values > 0.5) & (values < 1)).all())


def _is_normalised(update: Update, entry: Entry) -> bool:
    """Whether it turns logits into log-probabilities."""
    if entry.op.name == "sub" and len(entry.inputs) == 2:
        total = update.computed_by(entry.inputs[1])
        while total and total.op.name in ("stack", "cat"):  # computed row by row
            total = update.computed_by(total.inputs[0])
        return total is not None and total.op.name == "logsumexp"
    if entry.op.name == "log":
        return any(e.op.name == "_softmax" for e in update.tape.ancestry(entry.inputs[0])[-4:])
    return entry.op.name in ("_log_softmax", "log_softmax")


def _scores_choices(update: Update, derived: set[int]) -> bool:
    """Whether log-probabilities are taken from it, and used as such."""
    return any(
        any(reader.op.name != "exp" for reader in update.readers(entry))
        for entry in update.entries
        if entry.index in derived and _is_normalised(update, entry)
        if not entry.outputs[0].requires_grad
    )


def _has_same_rows(update: Update, own: list[Entry], twins: list[Entry]) -> bool:
    """Whether one of the two was given only samples that the other was, in whatever batches."""
    learning = [entry for entry in twins if entry.outputs[0].requires_grad]
    frozen, learner = _given(update, own, own), _given(update, learning, twins)
    if {_identity(t) for t in frozen} & {_identity(t) for t in learner}:
        return True
    mine, theirs = _rows(frozen), _rows(learner)
    return bool(mine and theirs) and (mine <= theirs or theirs <= mine)


def _given(update: Update, entries: list[Entry], module: list[Entry]) -> list[torch.Tensor]:
    """The data that those entries of a module read from outside it."""
    inside = {entry.index for entry in module if not entry.op.view}

    def is_data(tensor: torch.Tensor) -> bool:
        made_inside = any(entry.index in inside for entry in update.tape.behind_views(tensor))
        return (
            dense(tensor) and tensor.dim() > 0 and not (made_inside or _is_weight(update, tensor))
        )

    read = (tensor for entry in entries if not entry.op.view for tensor in entry.inputs)
    return list({id(tensor): tensor for tensor in read if is_data(tensor)}.values())


def _is_weight(update: Update, tensor: torch.Tensor) -> bool:
    """Also if it is a view of one, such as a linear layer's transpose."""
    views = (entry for entry in update.tape.behind_views(tensor) if entry.op.view)
    return is_weight(tensor) or any(is_weight(entry.inputs[0]) for entry in views)


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return memory_of(tensor), tensor.storage_offset(), tensor.shape


def _rows(tensors: list[torch.Tensor]) -> Counter[bytes]:
    usable = [t for t in tensors if 0 < t.numel() <= _MAX_ELEMENTS and t.untyped_storage().nbytes()]
    tables = (t.detach().cpu().double().reshape(len(t) if t.dim() > 1 else 1, -1) for t in usable)
    return Counter(row.tobytes() for table in tables for row in table.numpy())
