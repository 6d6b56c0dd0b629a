"""The script's networks, and the names that it knows them by."""

import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.optimisers import OptimiserRecord
from workbench.watching.backends.torch.tape import memory_of
from workbench.watching.backends.torch.tensors import dense, is_shard
from workbench.watching.holders import Place, held_tensors
from workbench.watching.instances import attributes_of, instances_of, subclasses
from workbench.watching.sites import Site

MAX_SEARCHES = 12


class Models:
    """Finds the script's modules, names them as its variables do, and knows which weights learn."""

    def __init__(self) -> None:
        self.crash_frames: list[FrameType] = []
        """While a crash is explained: its frames, which are no longer on the stack."""
        self.stepped: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """The weights of the optimisers that have taken a step."""
        self.learning: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """Those of them that have had a gradient other than 0."""
        self.set_to_train: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """By dropout or batch-norm layer: the call of `train()` that last switched it on."""
        self._names: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._roots: list[weakref.ref[nn.Module]] = []
        self._held: dict[str, weakref.ref[nn.Module]] = {}
        self.searches = 0

    @property
    def roots(self) -> list[nn.Module]:
        """The modules that are part of no other."""
        return [root for reference in self._roots if (root := reference()) is not None]

    @property
    def networks(self) -> dict[str, nn.Module]:
        """The roots, and the parts that a variable holds, such as a model inside its wrapper."""
        held = {name: part for name, ref in self._held.items() if (part := ref()) is not None}
        return held | {self._names[root]: root for root in self.roots}

    def name(self, thing: Any) -> str | None:
        """The name of a module or a parameter, as in `agent.critic.0.weight`."""
        if thing is None:
            return None
        if thing not in self._names:
            self.search()
        if thing not in self._names and type(thing) is torch.Tensor:
            self.places([thing])
        if thing not in self._names:
            shape = f"a parameter of shape {list(thing.shape)}" if torch.is_tensor(thing) else None
            self._names[thing] = shape or type(thing).__name__
        name: str = self._names[thing]
        return name

    def known_name(self, thing: Any) -> str | None:
        """As `name`, but without a search."""
        name: str | None = self._names.get(thing)
        return name

    def line_that_enabled(self, layer: Site) -> Site:
        """The script's own `train()` call for the layer that ran there, or else that place."""
        call = None if layer.module is None else self.set_to_train.get(layer.module)
        return call if call and call.own and not call.library else layer

    def see_gradients(self, record: OptimiserRecord) -> None:
        """Notes which of an optimiser's weights learn. Once all do, it reads no more."""
        if record.all_learn == len(record.weights):
            return
        for weight, size in zip(record.weights, record.gradient_sizes(), strict=True):
            # One rank's shard of a gradient may be all zeros while the rest is not.
            if size or (size is not None and is_shard(weight)):
                self.learning[weight] = True
        if all(weight in self.learning for weight in record.weights if weight.requires_grad):
            record.all_learn = len(record.weights)

    def variable(self, thing: Any) -> str | None:
        return next((name for name, value in _variables([]) if value is thing), None)

    def aliases(self, weight: torch.Tensor) -> set[str]:
        """All names of the variables and attributes that hold a network with this weight."""
        named = [*_variables([])]
        for root in self.roots:
            named += root.named_modules(remove_duplicate=False)
        return self.collections(weight) | {
            name.rpartition(".")[2]
            for name, value in named
            if issubclass(type(value), nn.Module) and private.CHILDREN in vars(value)
            if any(own is weight for own in value.parameters())
        }

    def collections(self, weight: torch.Tensor, as_view: bool = False) -> set[str]:
        """The names of the dictionaries and lists that hold this weight's memory; with `as_view`,
        only of those that hold it as another tensor.
        """
        return {
            place.holder.rpartition(".")[2]
            for place, tensor in self._kept()
            if place.key and memory_of(tensor) == memory_of(weight)
            if not (as_view and tensor is weight)
        }

    def places(self, tensors: Sequence[torch.Tensor]) -> list[Place | None]:
        """Where the script keeps each tensor, or another on the same values. Those that have no
        name yet get that one.
        """
        found: dict[Any, Place | None] = dict.fromkeys(map(_start_of, tensors))
        missing = len(found)
        for place, tensor in self._kept():
            if found.get(start := _start_of(tensor), place) is None:
                found[start], missing = place, missing - 1
                if not missing:
                    break
        places = [found[_start_of(tensor)] for tensor in tensors]
        for tensor, known in zip(tensors, places, strict=True):
            if known and not isinstance(tensor, nn.Parameter):
                self._names[tensor] = str(known)
        return places

    def _kept(self) -> Iterator[tuple[Place, torch.Tensor]]:
        """A library's networks may be in no variable of the script's."""
        for variables in (_variables([]), [(self._names[root], root) for root in self.roots]):
            yield from (held for held in held_tensors(variables) if dense(held[1]))

    def search(self) -> None:
        """Searches all objects, since a deep copy or a loaded model passes no hook."""
        if self.searches >= MAX_SEARCHES:
            return
        self.searches += 1
        modules = all_modules()
        children = {
            id(child) for module in modules for child in private.own_children(module).values()
        }
        roots = [module for module in modules if id(module) not in children]
        variables: dict[int, str] = {}
        for name, value in _variables(self.crash_frames):
            variables.setdefault(id(value), name)
            if type(value) is nn.Parameter or (type(value) is torch.Tensor and value.requires_grad):
                self._names.setdefault(value, name)
        # The compiler's own graphs hold the script's layers too, under names of their own.
        roots = [r for r in roots if id(r) in variables or not isinstance(r, torch.fx.GraphModule)]
        self._roots = [weakref.ref(root) for root in roots]
        parts = [module for module in modules if id(module) in children and id(module) in variables]
        self._held = {variables[id(part)]: weakref.ref(part) for part in parts}
        taken: Counter[str] = Counter()
        for root in sorted(roots, key=lambda root: id(root) not in variables):
            stem = variables.get(id(root), type(root).__name__)
            taken[stem] += 1
            label = stem if taken[stem] == 1 else f"{stem}#{taken[stem]}"
            for name, part in (*root.named_modules(), *root.named_parameters()):
                self._names[part] = f"{label}.{name}" if name else label


def _start_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return memory_of(tensor), tensor.storage_offset(), tensor.numel()


def all_modules() -> list[nn.Module]:
    """Those of the whole process, garbage included."""
    return [m for m in instances_of(subclasses(nn.Module)) if private.CHILDREN in vars(m)]


def all_optimisers() -> list[torch.optim.Optimizer]:
    """Those of the whole process, garbage included."""
    found = instances_of(subclasses(torch.optim.Optimizer))
    return [optimiser for optimiser in found if "param_groups" in vars(optimiser)]


def _variables(frames: list[FrameType]) -> Iterator[tuple[str, Any]]:
    """The script's variables, outermost first, and then their attributes."""
    frames = [*frames, *(frame for frame, _ in traceback.walk_stack(sys._getframe()))]
    own = [frame for frame in frames if FRAME_KINDS[frame.f_code.co_filename] is FrameKind.USER]
    scopes = [scope for frame in own for scope in (frame.f_locals, frame.f_globals)]
    scopes.append(vars(sys.modules["__main__"]))
    found = [item for scope in reversed(scopes) for item in list(scope.items())]
    yield from ((name, value) for name, value in found if name != "self")
    for name, value in found:
        if not issubclass(type(value), type | type(sys) | nn.Module):
            for attribute, held in list(attributes_of(value).items()):
                yield (attribute if name == "self" else f"{name}.{attribute}"), held
