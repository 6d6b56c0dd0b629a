"""Finds frozen twins that are no modules, but bare tensors which a function is given.

They are known by the layers on the tape: such a layer multiplies by a tensor that does not learn,
and that is a copy of one that does, or stands where one of its shape stands in another layer.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.backends.torch.tensors import WeightSample, measurable
from workbench.watching.backends.torch.update import LAYERS, Update, is_weight
from workbench.watching.rules.frozen.uses import Use, stored_as, use_of
from workbench.watching.sites import Site

# A copy differs from its original by less than this share.
COPY = 0.3
_COMPARED_VALUES = 256
# A search of the script's variables that finds nothing counts as several.
_MAX_SEARCHES, _IN_VAIN = 96, 7
_LAYERS = {*LAYERS, "embedding", "native_layer_norm"}


class BareNetwork(NamedTuple):
    """The frozen tensors that one variable holds, as one update used them."""

    names: tuple[str, str]
    """Its own, and its twin's."""
    weights: dict[str, tuple[torch.Tensor, torch.Tensor]]
    """By name: each, and its twin."""
    site: Site
    use: Use


class BareSample(WeightSample):
    """Samples a tensor that the script may update by putting a new one in its place."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._renewals = 0
        super().__init__(_alias_of(weight))

    def follow(self, weight: torch.Tensor) -> None:
        if memory_of(weight) != memory_of(self.weight):
            self.weight, self._renewals = _alias_of(weight), self._renewals + 1

    def is_in_doubt(self) -> bool:
        """Counts it as moved once the script has dropped it, unless the trace has seen it replaced
        time and again: then its values tell. Call it while training goes on.
        """
        if self._renewals < 2 and not self._moved:
            # The sample lets go of the memory for a moment, to see whether anything else holds it.
            alias: Any = self.weight
            place = alias.storage_offset(), alias.shape, alias.stride()
            weak = StorageWeakRef(alias.untyped_storage())
            alias.set_()
            if (memory := private.storage_from_weak(weak.cdata)) is not None:
                alias.set_(memory, *place)
            self._moved = memory is None
        return self._renewals < 2 and not self._moved


def _alias_of(weight: torch.Tensor) -> torch.Tensor:
    """A tensor of our own on the same values."""
    alias = torch.empty(0, dtype=weight.dtype, device=weight.device)
    return alias.set_(
        weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride()
    )


@dataclass
class _Layer:
    """One product with a matrix of weights."""

    entries: list[Entry]
    """The product, and the addition of a bias if that is apart."""
    operands: list[torch.Tensor]
    """Those of all its entries, as they are stored."""
    twins: dict[int, torch.Tensor] = field(default_factory=dict)
    """By the position of a frozen operand."""
    is_copy: bool = False

    def place(self, at: int) -> tuple[Any, ...]:
        return self.entries[0].op.name, at, self.operands[at].shape


class BareTwins:
    """Remembers where the learning weights stand in their layers, and finds their frozen twins."""

    def __init__(self) -> None:
        self._layers: dict[int, list[weakref.ref[torch.Tensor] | None]] = {}
        """By the id of a learning weight: the learning operands of its layer, in order."""
        self._places: dict[int, tuple[Any, ...]] = {}
        self._nameless: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._searches = 0

    def find(self, update: Update, known: set[int]) -> list[BareNetwork]:
        """Those in this update, leaving out the `known` memories."""
        if self._searches >= _MAX_SEARCHES:
            return []
        learning = [weight for weight in list(update.models.learning) if measurable(weight)]
        own = {memory_of(weight): weight for weight in learning}
        shapes: dict[torch.Size, list[torch.Tensor]] = {}
        for weight in learning:
            shapes.setdefault(weight.shape, []).append(weight)
        layers = [_layer_of(update, entry) for entry in update.entries if entry.op.name in _LAYERS]
        learners = [layer for layer in layers if self._learns(update, layer, own)]
        frozen = [
            layer
            for layer in layers
            if not any(
                memory_of(each) in own or memory_of(each) in known for each in layer.operands
            )
            if self._pair(update, layer, shapes)
        ]
        if not frozen:
            return []
        self._searches += 1
        return [
            network
            for group in _connected(update, frozen)
            for network in self._networks(update, group, learners)
        ]

    def _learns(self, update: Update, layer: _Layer, own: dict[int, torch.Tensor]) -> bool:
        learning = [each if each in update.models.learning else None for each in layer.operands]
        for at, weight in enumerate(learning):
            if weight is not None:
                self._places[id(weight)] = layer.place(at)
                self._layers[id(weight)] = [None if w is None else weakref.ref(w) for w in learning]
        return any(memory_of(each) in own for each in layer.operands)

    def _pair(
        self, update: Update, layer: _Layer, shapes: dict[torch.Size, list[torch.Tensor]]
    ) -> bool:
        """Gives the layer's likeliest matrix its twin, and its biases those beside that twin."""
        options = []
        is_norm = "norm" in layer.entries[0].op.name
        for at, operand in enumerate(layer.operands[: len(layer.entries[0].inputs)]):
            if operand.shape in shapes and operand.dim() > 1 - is_norm:
                for twin in shapes[operand.shape] if _is_bare(update, layer, operand) else ():
                    distance = _distance(operand, twin)
                    if distance < COPY or self._places.get(id(twin)) == layer.place(at):
                        options.append((distance, at, twin))
        if not options:
            return False
        distance, at, twin = min(options, key=lambda option: option[0])
        layer.twins[at], layer.is_copy = twin, distance < COPY
        if self._places.get(id(twin)) == layer.place(at):
            beside = (reference() if reference else None for reference in self._layers[id(twin)])
            for at, (operand, other) in enumerate(zip(layer.operands, beside, strict=False)):
                alike = other is not None and operand.shape == other.shape
                if other is not None and alike and _is_bare(update, layer, operand):
                    layer.twins[at] = other
        return True

    def _networks(
        self, update: Update, group: list[_Layer], learners: list[_Layer]
    ) -> Iterator[BareNetwork]:
        """Layers that feed each other have one use, but may be several networks, as a target actor
        and a target critic are.
        """
        pairs = [(layer.operands[at], twin) for layer in group for at, twin in layer.twins.items()]
        theirs = {memory_of(twin) for _, twin in pairs}
        twins = [each for each in learners if theirs & set(map(memory_of, each.operands))]
        inside = _between(update, group)
        weights = theirs | {memory_of(weight) for weight, _ in pairs}
        use = use_of(update, inside, _between(update, twins), weights)
        # A frozen encoder, or a fixed projection, may merely have the shape of a learning layer.
        pairs = [
            (layer.operands[at], twin)
            for layer in group
            if layer.is_copy or (use == "target" and not _feeds(update, layer, learners))
            for at, twin in layer.twins.items()
        ]
        if not pairs:
            return
        site = _site_of(update, group, twins, inside)
        places = update.models.places([tensor for pair in pairs for tensor in pair])
        self._searches += _IN_VAIN * (None in places)
        found: dict[str, BareNetwork] = {}
        for (weight, twin), place, twins_place in zip(
            pairs, places[::2], places[1::2], strict=True
        ):
            # Only a second sight shows that a tensor without a name is kept at all.
            if place is None and weight.untyped_storage() not in self._nameless:
                self._nameless.add(weight.untyped_storage())
                continue
            original = str(update.models.name(twin))
            name = (place.key or place.holder) if place else f"the copy of {original}"
            holder = place.holder if place and place.key else ""
            if holder not in found:
                learner = twins_place.holder if twins_place and twins_place.key else ""
                if not learner and is_weight(twin):
                    learner = _module_of(update, [other for _, other in pairs])
                names = holder or f"The network with {name}", learner or f"the one with {original}"
                found[holder] = BareNetwork(names, {}, site, use)
            found[holder].weights[name] = weight, twin
        yield from found.values()


def _layer_of(update: Update, product: Entry) -> _Layer:
    entries, operands = [product], [stored_as(update, each, product) for each in product.inputs]
    if len(operands) == 2:
        readers = update.readers(product)
        if len(readers) == 1 and readers[0].op.name == "add":
            entries += readers
            added = (stored_as(update, each, readers[0]) for each in readers[0].inputs)
            operands += [each for each in added if update.computed_by(each) is not product]
    return _Layer(entries, operands)


def _is_bare(update: Update, layer: _Layer, operand: torch.Tensor) -> bool:
    """Not if a frozen module ran it as its own parameter, or a forward pass computed it."""
    maker, module = update.tape.maker(operand), layer.entries[0].site.module
    if not measurable(operand) or (maker and maker.site.module is not None):
        return False
    if is_weight(operand) and module is not None:
        own = list(module.parameters())
        if any(each is operand for each in own):
            return any(each in update.models.learning for each in own)
    return operand.is_leaf


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    """In proportion, over some of their values."""
    step = one.numel() // _COMPARED_VALUES | 1
    mine, theirs = (each.flatten()[::step].float() for each in (one, other))
    return float((mine - theirs.to(mine)).norm() / mine.norm().clamp_min(1e-12))


def _downstream(update: Update, layers: list[_Layer]) -> dict[int, set[int]]:
    """By an entry's index: the numbers of the layers that it is computed from, without a draw and
    without being stored on the way.
    """
    found = {layer.entries[0].index: {number} for number, layer in enumerate(layers)}
    for entry in update.entries:
        if not entry.op.moves and not (entry.op.draws and "attention" not in entry.op.name):
            for maker in map(update.tape.maker, entry.inputs):
                if maker and maker.index in found:
                    found[entry.index] = found.get(entry.index, set()) | found[maker.index]
    return found


def _connected(update: Update, layers: list[_Layer]) -> list[list[_Layer]]:
    """The groups of layers that feed each other or share a weight."""
    downstream = _downstream(update, layers)
    groups: list[set[int]] = []
    users: dict[int, set[int]] = {}
    for number, layer in enumerate(layers):
        group = set(downstream[layer.entries[0].index])
        for at in layer.twins:
            group |= users.setdefault(id(layer.operands[at]), {number})
        touched = [other for other in groups if other & group]
        groups = [other for other in groups if not other & group] + [group.union(*touched)]
    return [[layers[number] for number in sorted(group)] for group in groups]


def _between(update: Update, layers: list[_Layer]) -> list[Entry]:
    """The layers' own operations, and those that lead from one to another."""
    downstream = _downstream(update, layers)
    needed = {entry.index for layer in layers for entry in layer.entries}
    for entry in reversed(update.entries):
        if entry.index in needed:
            makers = filter(None, map(update.tape.maker, entry.inputs))
            needed.update(maker.index for maker in makers if maker.index in downstream)
    return [entry for entry in update.entries if entry.index in needed and entry.outputs]


def _feeds(update: Update, layer: _Layer, learners: list[_Layer]) -> bool:
    downstream = _downstream(update, [layer])
    return any(each.entries[0].index in downstream for each in learners)


def _site_of(update: Update, group: list[_Layer], twins: list[_Layer], inside: list[Entry]) -> Site:
    """Where it is run. The user's function that also runs the learner says little, so then it is
    the line that takes that function's result.
    """
    shared = {entry.site.own for layer in twins for entry in layer.entries}
    first, last = group[0].entries[0].site, inside[-1]
    site = first
    while not first.library and site.own in shared and (readers := update.readers(last)):
        last = readers[0]
        site = last.site
    return Site(*(first if site.own in shared else site).key)


def _module_of(update: Update, weights: list[torch.Tensor]) -> str:
    """The name of the smallest module that has all these parameters."""
    paths = [str(update.models.name(weight)).split(".")[:-1] for weight in weights]
    common = []
    for parts in zip(*paths, strict=False):
        if len(set(parts)) > 1:
            break
        common.append(parts[0])
    return ".".join(common)
