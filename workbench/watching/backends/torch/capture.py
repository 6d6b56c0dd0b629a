"""Writes down a CUDA graph's forward operations while it is captured. No value is read."""

import operator
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from threading import get_ident
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.apart import Settings
from workbench.watching.backends.torch.backward import nodes_of
from workbench.watching.backends.torch.hidden import Hidden, Modules
from workbench.watching.backends.torch.optimisers import weights_of
from workbench.watching.backends.torch.program import (
    Program,
    Slot,
    Step,
    UnrepeatableError,
    places_of,
    replaced,
    require_pure,
)
from workbench.watching.backends.torch.tape import OPS, op_of, tensors_in
from workbench.watching.backends.torch.tensors import dense, node_of, unobserved
from workbench.watching.backends.torch.tracer import Tracer
from workbench.watching.sites import Site, here, site_of

MOST_STEPS = 200_000


class Capture:
    """A graph's program, its losses and its optimisers.

    The backward passes, the steps and whatever reads a gradient are left out of the program. It
    holds no tensor that the capture made but the losses, so the graph's memory is as unwatched.
    """

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._thread = tracer, get_ident()
        self.program, self.settings = Program(), Settings.now()
        self.why_not = ""
        """Why the program is not to be run."""
        self.losses: list[tuple[Slot, torch.Tensor, Site]] = []
        self.steps: Counter[Any] = Counter()
        """By a weak reference to each optimiser."""
        self.uncleared: dict[int, torch.Tensor] = {}
        """By id: weights whose gradients it adds to and steps on, but does not clear."""
        self.step_site = Site()
        self.learns = False
        """Whether it computes something that has a gradient."""
        self.slots = WeakIdKeyDictionary()
        """Of the tensors that it has made."""
        self._held: dict[int, Slot] = {}
        self._makers: weakref.WeakKeyDictionary[Any, Slot] = weakref.WeakKeyDictionary()
        self._outside: weakref.WeakSet[Any] = weakref.WeakSet()
        self._left_out: weakref.WeakSet[Any] = weakref.WeakSet()
        self._blank: weakref.WeakSet[Any] = weakref.WeakSet()
        self._cleared: weakref.WeakSet[Any] = weakref.WeakSet()
        self._compiled = WeakIdKeyDictionary()
        self._added_to: dict[int, torch.Tensor] = {}
        self._settings, self._depth, self._awaits_step = self.settings, 0, False
        self._module: tuple[tuple[str, Any], ...] = ()

    @property
    def is_here(self) -> bool:
        """Whether this is the thread that captures."""
        return self._thread == get_ident()

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """A failure only costs the graph its program."""
        try:
            yield
        except Exception as error:
            is_known = isinstance(error, UnrepeatableError)
            self.why_not = self.why_not or (str(error) if is_known else f"of {error!r}")

    def operation(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        with self._noting():
            self._note(func, args, kwargs, result, site_of(sys._getframe(2), private.MODULE_CALL))
        return result

    def _note(self, func: Any, args: Any, kwargs: Any, result: Any, site: Site) -> None:
        op, given = OPS.get(id(func)) or op_of(func), tensors_in((*args, *kwargs.values()))
        targets = tensors_in([kwargs["out"]] if "out" in kwargs else args[:1]) if op.writes else []
        self._may_clear(targets)
        if self.why_not or getattr(func, "namespace", "") == "profiler":
            return
        if any(memory in self._left_out for memory in _memories(given)):
            self._left_out.update(_memories(targets or tensors_in([result])))
            return
        require_pure(func)
        self._blank.difference_update(_memories(targets))
        if op.reads and not op.view and any(m in self._blank for m in _memories(given)):
            raise UnrepeatableError("it reads memory that a kernel outside torch must have filled")
        self.learns |= (
            torch.is_grad_enabled() and op.name != "detach" and any(t.requires_grad for t in given)
        )
        if site.module is None:
            self._module = ()
        elif not self._module or self._module[0][1]() is not site.module:
            self._module = ((str(self.program.size), weakref.ref(site.module)),)
        step = Step(
            op.run, self._slots_for(args), self._slots_for(kwargs), places_of(site), self._module
        )
        slot = self._add(step)
        if op.blank:
            self._blank.update(_memories(tensors_in([result])))
        if isinstance(result, list | tuple):
            for i, part in enumerate(result):
                item = replace(step, run=operator.getitem, args=(slot, i), kwargs={})
                self._made(part, self._add(item))
        elif not op.writes:
            self._made(result, slot)

    def _may_clear(self, tensors: list[torch.Tensor]) -> None:
        """Between a backward pass and its step, a write into a gradient only clips or scales it."""
        if not self._awaits_step:
            self._cleared.update(_memories(tensors))

    def _add(self, step: Step) -> Slot:
        if (settings := Settings.now()) != self._settings:
            self._settings = settings
            self.program.add(Step(settings.apply, (), {}))
        if self.program.size > MOST_STEPS:
            raise UnrepeatableError(f"it has more than {MOST_STEPS:,} operations")
        return self.program.add(step)

    def _made(self, value: Any, slot: Slot) -> None:
        if dense(value) and id(value) not in self._held:
            self.slots[value] = slot
            memory = value.untyped_storage()
            if memory not in self._makers and memory not in self._outside:
                self._makers[memory] = slot

    def _slots_for(self, arguments: Any) -> Any:
        return replaced(arguments, torch.Tensor, self._slot)

    def _slot(self, tensor: torch.Tensor) -> Slot:
        if not dense(tensor):
            raise UnrepeatableError(
                f"it is given a {type(tensor).__name__} that is no ordinary tensor"
            )
        node = node_of(tensor)
        if isinstance(node, BackwardCFunction) and tensor not in self._compiled:
            raise UnrepeatableError(f"it has a gradient of its own, {node.name()}")  # type: ignore[attr-defined]
        if slot := self.slots.get(tensor) or self._held.get(id(tensor)):
            return slot
        if maker := self._makers.get(tensor.untyped_storage()):  # as `.data` and `randn` give
            place = tensor.shape, tensor.stride(), tensor.storage_offset()
            self.slots[tensor] = slot = self._add(
                Step(_alias, (maker, *map(tuple, place[:2]), place[2]), {})
            )
            return slot
        self._outside.add(tensor.untyped_storage())
        slot = self._held[id(tensor)] = self.program.hold(tensor)
        return slot

    def compiled(
        self, code: Hidden, real: Callable[..., Any], args: Sequence[Any], modules: Modules
    ) -> Any:
        """Compiled kernels pass no mode, so their graph's own steps stand in for them."""
        stepping = [] if self._depth else [o for each in code.optimisers if (o := each())]
        for optimiser in stepping:
            self.begin_step(optimiser)
        with self._unrecorded():
            outputs = real(*args)
        with self._noting():
            given = tensors_in(args)
            self._may_clear([] if self._depth else given)
            if self._depth or any(memory in self._left_out for memory in _memories(given)):
                self._left_out.update(set(_memories(tensors_in([outputs]))) - set(_memories(given)))
            elif code.shadow is None:
                raise UnrepeatableError(code.why_not or "it has compiled code that is hidden")
            elif not self.why_not:
                self._include(code.shadow, args, outputs, modules())
        for _ in stepping:
            self.end_step()
        return outputs

    def _include(
        self, shadow: Any, args: Any, outputs: Any, module_of: Callable[[Any], Any]
    ) -> None:
        inputs = shadow.program.inputs(args)
        slots = {slot: self._slots_for(value) for slot, value in inputs.items()}
        start = self.program.size

        def moved(arguments: Any) -> Any:
            return replaced(arguments, Slot, lambda slot: slots[slot.index])

        self._settings = shadow.settings
        self.program.add(Step(shadow.settings.apply, (), {}))
        for slot, step in shadow.program.steps.items():
            found = ((f"{start}:{key}", module_of(path)) for key, path in step.modules)
            modules = tuple((key, weakref.ref(m)) for key, m in found if m is not None)
            places = step.places or places_of(here())
            slots[slot] = self.program.add(
                Step(step.run, moved(step.args), moved(step.kwargs), places, modules)
            )
        self.program.add(Step(shadow.settings.apply, (), {}))
        for output, slot in zip(outputs, moved(shadow.program.outputs), strict=True):
            if dense(output) and type(slot) is Slot:
                self._compiled[output] = True
                self.learns |= output.requires_grad
                self._made(output, slot)

    @contextmanager
    def _unrecorded(self) -> Iterator[None]:
        was_on = self._tracer.recording
        if was_on:
            self._tracer.switch(False)
        try:
            yield
        finally:
            if was_on:
                self._tracer.switch(True)

    def backward(self, run: Callable[[], Any], roots: Any, accumulates: bool) -> Any:
        if not self._tracer.recording:  # in another thread, or inside a backward pass
            return run()
        leaves: list[torch.Tensor] = []
        with self._noting(), unobserved():
            if accumulates:
                leaves = [node.variable for node in nodes_of(roots) if hasattr(node, "variable")]
                self._see_loss(roots, leaves)
        with self._unrecorded():
            gradients = run()
        with self._noting():
            made = [leaf.grad for leaf in leaves] if accumulates else gradients
            self._left_out.update(_memories(made))
        return gradients

    def _see_loss(self, roots: Any, leaves: list[torch.Tensor]) -> None:
        self._awaits_step = True
        for weight in leaves:  # A gradient that an earlier pass of this graph made is left out.
            if any(memory not in self._left_out for memory in _memories([weight.grad])):
                self._added_to[id(weight)] = weight
        if len(roots) != 1 or roots[0].numel() != 1 or not dense(loss := roots[0]):
            raise UnrepeatableError("its backward pass starts from more than one number")
        self.losses.append((self.slots.get(loss), loss.detach(), here()._replace(module=None)))
        if loss not in self.slots:
            raise UnrepeatableError("its loss is computed outside it, or from gradients")
        if any(map(private.has_gradient_hooks, leaves)):
            raise UnrepeatableError("its weights have hooks, which would run twice")

    def begin_step(self, optimiser: Any) -> None:
        self._depth += 1
        if self._depth == 1:  # A wrapper's step may call another's.
            self._tracer.switch(False)
            with self._noting():
                self.steps[weakref.ref(optimiser)] += 1
                self.step_site = here()._replace(module=None)
                own = (weight for weight in weights_of(optimiser) if id(weight) in self._added_to)
                self.uncleared |= {id(weight): weight for weight in own}

    def end_step(self) -> None:
        self._depth, self._awaits_step = self._depth - 1, False
        if not self._depth:
            self._tracer.switch(True)

    def end(self) -> None:
        with self._noting():
            for key, weight in list(self.uncleared.items()):
                if all(memory in self._cleared for memory in _memories([weight.grad])):
                    del self.uncleared[key]
        del self._tracer  # The graph may outlive the watch.

    def results(self) -> list[tuple[torch.Tensor, Slot]]:
        """The tensors without a gradient that each replay fills, and that are still there."""
        made = [(tensor, slot) for tensor, slot in self.slots.items() if not tensor.requires_grad]
        return [pair for pair in made if pair[0].untyped_storage() in self._makers]


def _memories(tensors: Any) -> list[Any]:
    return [tensor.untyped_storage() for tensor in tensors if dense(tensor)]


def _alias(tensor: torch.Tensor, *place: Any) -> torch.Tensor:
    is_same = (tensor.shape, tensor.stride(), tensor.storage_offset()) == place
    return tensor.detach() if is_same else tensor.detach().as_strided(*place)
