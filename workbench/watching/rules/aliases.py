"""Finds a target or a reference that is the learner itself, under another name.

A learner may simply have no target network, and old log-probabilities rightly come from the policy
itself. So it takes a sign that a second network was meant: the learner is copied or averaged onto
itself, or the loss holds a distance between two of its own forward passes.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.core.checks import Check
from workbench.watching.assignments import where_alias_is_made, where_views_are_made
from workbench.watching.backends.torch.models import Models
from workbench.watching.backends.torch.optimisers import OptimiserRecord
from workbench.watching.backends.torch.tape import Entry, Tape, tensors_in
from workbench.watching.backends.torch.tensors import WeightSample, measurable
from workbench.watching.backends.torch.update import Update, is_weight
from workbench.watching.events import (
    AfterStep,
    AfterTracedBackward,
    Operations,
    OptimiserDropped,
    StateLoaded,
    TorchLoaded,
    on,
)
from workbench.watching.rule import Rule
from workbench.watching.rules.targets import STALE
from workbench.watching.sites import Site

ALIAS = Check(
    code="target.alias",
    severities=("warning",),
    commands=("watch",),
    summary="A target or a reference is the learner itself.",
    explanation="""
        Either a learning network is copied or averaged onto itself, or the loss holds a distance,
        such as a KL term, between two forward passes of the same weights, which gave the same
        output 3 times while they moved. The finding blames the line that gave the network its
        second name, where there is just one; else the copy or the distance.

        A learner with no target network, a layer that it shares with its target, a ratio to old
        log-probabilities, and a reference made by switching adapters off are left alone.
    """,
    bad="target = online",
    good="target = copy.deepcopy(online)",
    unchecked="too few updates were traced",
)

TIMES = 3
_MAX_UPDATES, _MAX_PER_LINE = 48, 6
_BEFORE_EXP = ("clamp", "sum", "mul", "div", "neg", "mean", "where", "masked_fill")
_FIX = "Make the target or the reference with copy.deepcopy, and copy from the learner into it."


@dataclass
class _Copy:
    """A line that writes weights onto themselves."""

    site: Site
    addresses: set[int] = field(default_factory=set)
    also_others: bool = False
    """Whether it truly copies other weights, so that these may be a layer that both share."""


@dataclass
class _Distance:
    """A difference in the loss whose reference has so far always repeated the learner."""

    sample: WeightSample
    times: int = 0
    seen_until: int = -1
    """The index on the tape of the latest loss that was counted."""


class Aliases(Rule):
    """Looks at what is written into the learner's weights, and at the differences in its loss."""

    checks = (ALIAS,)
    _models: Models

    def setup(self) -> None:
        self._records: set[OptimiserRecord] = set()
        self._copies: dict[Any, _Copy] = {}
        self._judged: set[Any] = set()
        self._distances: dict[Any, _Distance] = {}
        self._updates, self._has_new = 0, False

    @on(TorchLoaded)
    def see_torch(self, event: TorchLoaded) -> None:
        self._models = event.tracing.models

    @on(OptimiserDropped)
    def forget(self, event: OptimiserDropped) -> None:
        self._records.discard(event.record)

    @on(StateLoaded)
    def see_loading(self, event: StateLoaded) -> None:
        addresses = set()
        for name, weight in event.module.named_parameters():
            given = event.state.get(name)
            if not (measurable(weight) and measurable(given) and _same(weight, given)):
                return
            addresses.add(weight.data_ptr())
        if addresses and not event.assigns and not (site := event.site).library:
            self._copies.setdefault(site.key, _Copy(site)).addresses |= addresses
            self._has_new = True

    @on(Operations)
    def see_operations(self, event: Operations) -> None:
        learning = self._weights()
        entries = [e for e in event.entries if e.op.name in ("copy", "lerp", "add")]
        others = set()
        for entry in entries:
            # Before the first step it is not known which weights learn.
            early = not learning and entry.op.name == "copy"
            for i, output in enumerate(entry.outputs if learning or early else ()):
                own = measurable(output) and output.data_ptr() in learning
                if (own or (early and measurable(output))) and _is_own_average(
                    event.tape, entry, i
                ):
                    copy = self._copies.setdefault(entry.site.key, _Copy(Site(*entry.site.key)))
                    copy.addresses.add(output.data_ptr())
                    self._has_new = True
                elif not own:
                    others.update([entry.site.key] * entry.op.writes)
        for key in others & self._copies.keys():
            self._copies[key].also_others = True

    @on(AfterStep)
    def after_step(self, event: AfterStep) -> None:
        self._records.add(event.record)
        if not (self._has_new or event.record.steps == 1):
            return
        self._has_new = False
        for key in self._copies.keys() - self._judged:
            copy, learning = self._copies[key], self._weights()
            if weights := [learning[at] for at in learning if at in copy.addresses]:
                self._judged.add(key)
                if copy.also_others:
                    weights = self._whole_network(copy.addresses)
                if weights:
                    what = f"is copied or averaged onto itself at {copy.site.label}"
                    self._warn(weights[0], f"{what}, so no target lags behind it", copy.site)

    def _weights(self) -> dict[int, torch.Tensor]:
        """Those that are stepped, by their address."""
        weights = (weight for record in list(self._records) for weight in record.weights)
        return {weight.data_ptr(): weight for weight in filter(measurable, weights)}

    def _whole_network(self, addresses: set[int]) -> list[torch.Tensor]:
        """The weights of a network that lies at these addresses, and is part of no other."""
        self._models.search()
        for root in self._models.roots:
            weights: list[torch.Tensor] = list(filter(measurable, root.parameters()))
            if weights and addresses.issuperset(weight.data_ptr() for weight in weights):
                return weights
        return []

    @on(AfterTracedBackward)
    def see_update(self, event: AfterTracedBackward) -> None:
        update = event.update
        if not (update and update.entries and event.accumulates and self.clock.step):
            return
        self._updates += 1
        if self._updates == TIMES:
            self.mark_checked()
        if self._updates > _MAX_UPDATES and not self._distances:
            return
        seen: Counter[Any] = Counter()
        for entry in filter(_is_difference, update.entries):
            seen[entry.site.key] += 1
            key = entry.site.key, seen[entry.site.key]
            if key not in self._judged and key[1] <= _MAX_PER_LINE:
                self._see_difference(update, entry, key)

    def _see_difference(self, update: Update, entry: Entry, key: Any) -> None:
        weight, made_at = _reference_of(update, entry, self._models) or (None, 0)
        if weight is not None:
            distance = self._distances.setdefault(key, _Distance(WeightSample(weight)))
            if made_at > distance.seen_until:  # Several updates may share one reference's output.
                distance.times, distance.seen_until = distance.times + 1, update.entries[-1].index
            if distance.times < TIMES or not distance.sample.moved(distance.times):
                return
            what = (
                f"is on both sides of the distance at {entry.site.label}. While it learned, the "
                f"reference repeated its output {distance.times} times, so it holds nothing back"
            )
            self._warn(weight, what, Site(*entry.site.key))
        self._judged.add(key)
        self._distances.pop(key, None)

    def _warn(self, weight: torch.Tensor, what: str, site: Site) -> None:
        if not self.findings.get(ALIAS):
            name = self._models.name(weight)
            names, views = self._models.aliases(weight), self._models.collections(weight, True)
            made_at = where_alias_is_made(names) or where_views_are_made(views, names)
            message = f"The network with {name} {what}."
            message += " This line gives it a second name, and makes no copy." * bool(made_at)
            evidence = {"parameter": name, "seen_at": site.label}
            self.report(
                ALIAS, "warning", message, _FIX, made_at or site, evidence, explains=(STALE,)
            )


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.data_ptr() == other.data_ptr() and one.stride() == other.stride()


def _is_own_average(tape: Tape, entry: Entry, i: int) -> bool:
    """Whether its `i`th result is a tensor itself, or a sum of positive shares of that tensor."""
    terms = list(_terms(tape, entry, i, 1.0))
    if not all(measurable(t) and share >= 0 and _same(t, terms[0][0]) for t, share in terms):
        return False
    if len(terms) == 1:  # A library may copy weights to an actor that happens to be the learner.
        return terms[0][1] == 1 and _same(terms[0][0], entry.outputs[i]) and not entry.site.library
    return not entry.op.writes or _same(terms[0][0], entry.outputs[i])


def _terms(tape: Tape, entry: Entry, i: int, share: float, depth: int = 3) -> Iterator[Any]:
    """The tensors that a copy, a sum, an interpolation or a scaling adds up, with their shares."""
    args = [arg[i] if isinstance(arg, list | tuple) else arg for arg in entry.args]
    if entry.op.name == "copy":
        operands = [(args[1], 1.0)]
    elif entry.op.name == "mul":
        operands = [(args[0], args[1])]
    elif entry.op.name == "add":
        operands = [(args[0], 1.0), (args[1], entry.kwargs.get("alpha", 1.0))]
    else:
        operands = [(args[0], 0.5), (args[1], 0.5)]  # Any interpolation has positive shares.
    for tensor, factor in operands:
        maker = tape.maker(tensor) if torch.is_tensor(tensor) else None
        if not isinstance(factor, int | float):
            yield None, 0.0
        elif depth and maker and maker.op.name in ("mul", "add", "lerp"):
            place = next((n for n, made in enumerate(maker.outputs) if made is tensor), 0)
            yield from _terms(tape, maker, place, share * factor, depth - 1)
        else:
            yield tensor, share * factor


def _is_difference(entry: Entry) -> bool:
    if entry.op.name not in ("sub", "mse_loss") or entry.op.writes:
        return False
    sides = tensors_in(entry.args[:2])
    return len(sides) == 2 and sides[0].shape == sides[1].shape


def _reference_of(update: Update, entry: Entry, models: Models) -> tuple[torch.Tensor, int] | None:
    """If it is a distance to a reference that only repeats another forward pass of the learner:
    one of the weights, and the index of the reference's last use of any.
    """
    own, reference = sorted(entry.args[:2], key=lambda side: not side.requires_grad)
    if reference.requires_grad or _is_to_old_values(update, entry):
        return None
    ratios = (e for e in update.entries if _is_difference(e) and _is_to_old_values(update, e))
    old = [side for ratio in ratios for side in ratio.args[:2] if not side.requires_grad]
    # After the first step on a rollout, it still repeats the old log-probabilities.
    repeated = next((side for side in (own, *old) if _are_equal(side, reference)), None)
    if repeated is None:
        return None
    first, second = _forward(update, repeated), _forward(update, reference)
    mine = {id(w): w for index in first.keys() - second.keys() for w in first[index]}
    theirs = {id(w) for index in second.keys() - first.keys() or second for w in second[index]}
    weight = next((w for w in mine.values() if measurable(w) and w in models.learning), None)
    if weight is None or mine.keys() != theirs:
        return None
    # A penalty may keep the policy near the one that acted, which is known by its ratio.
    acted = {max(_forward(update, side), default=-1) for side in old}
    frozen = {max(second)} if repeated.requires_grad else {max(first), max(second)}
    return None if frozen <= acted else (weight, max(second))


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    if not (measurable(one) and measurable(other) and one.shape == other.shape and other.any()):
        return False
    return torch.allclose(one, other.to(one), rtol=1e-6, atol=1e-7)


def _forward(update: Update, tensor: torch.Tensor) -> dict[int, list[torch.Tensor]]:
    """The weights that went into a tensor, by the index of the entry that read them."""

    def weighs(read: torch.Tensor) -> bool:
        return is_weight(read) or (read.requires_grad and read in update.models.stepped)

    entries = update.tape.ancestry(tensor)
    return {e.index: read for e in entries if (read := list(filter(weighs, e.inputs)))}


def _is_to_old_values(update: Update, entry: Entry, depth: int = 3) -> bool:
    """Whether the difference becomes an importance ratio, or is a value's clipped change."""
    for reader in update.readers(entry):
        after = {each.op.name for each in update.readers(reader)}
        if reader.op.name == "exp" and after - {"add", "sub"}:
            return True
        if reader.op.name == "clamp" and after == {"add"}:
            return True
        if depth and reader.op.name in _BEFORE_EXP and _is_to_old_values(update, reader, depth - 1):
            return True
    return False
