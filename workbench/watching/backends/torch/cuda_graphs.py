"""Follows CUDA graphs: each capture is written down, and each replay is checked by that."""

import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch.autograd import Function

from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.apart import Generators
from workbench.watching.backends.torch.capture import Capture
from workbench.watching.backends.torch.glances import Glances
from workbench.watching.backends.torch.hidden import Hidden, HiddenCode
from workbench.watching.backends.torch.optimisers import gradient_of
from workbench.watching.backends.torch.program import (
    Program,
    Slot,
    places_of,
    slots_in,
    standing_at,
)
from workbench.watching.backends.torch.shadow import Shadow, untraced
from workbench.watching.backends.torch.steps import StepHooks
from workbench.watching.backends.torch.tape import memory_of
from workbench.watching.backends.torch.tensors import (
    all_finite,
    capturing_threads,
    sizes,
    unobserved,
)
from workbench.watching.backends.torch.tracing import Tracing
from workbench.watching.context import Context
from workbench.watching.coverage import CUDA_GRAPH
from workbench.watching.events import CallsHidden, NeverCleared, Replaying, Tick

_UNCLEARED_REPLAYS = 8
_EARLIER = "it was captured before the watch began"
_HALF = "its forward and backward passes are captured apart, and not by make_graphed_callables"

_captures: weakref.WeakKeyDictionary[Any, Capture | None] = weakref.WeakKeyDictionary()
"""By graph, for later watches too. None for one that is checked as part of a compiled or graphed
function.
"""


@dataclass(eq=False)
class _Replayed:
    """What one watch knows of a graph."""

    capture: Capture | None
    code: Hidden
    results: list[Any] = field(default_factory=list)
    """Weak references to the tensors that the script has kept, in the order of the last outputs."""
    has_run: bool = False
    uncleared: int = 0
    """How many replays have begun with the last one's gradients."""


class CudaGraphs:
    """Wraps `torch.cuda.CUDAGraph`, which all ways of capturing a graph go through."""

    def __init__(
        self,
        context: Context,
        tracing: Tracing,
        hidden: HiddenCode,
        steps: StepHooks,
        glances: Glances,
    ) -> None:
        self._emit, self._patches, self._attention = (
            context.events.emit,
            context.patches,
            context.attention,
        )
        self._tracing, self._tracer, self._hidden = tracing, tracing.tracer, hidden
        self._steps, self._glances = steps, glances
        self._guard = context.findings.guard("following a CUDA graph")
        self._known: weakref.WeakKeyDictionary[Any, _Replayed] = weakref.WeakKeyDictionary()
        self._begun: list[Any] | None = None
        """The graphs that `make_graphed_callables` has captured so far."""
        wrap = context.patches.wrap
        wrap(torch.cuda.CUDAGraph, "capture_begin", self._begin)
        wrap(torch.cuda.CUDAGraph, "capture_end", self._end)
        wrap(torch.cuda.CUDAGraph, "replay", self._replay)
        for module in (torch.cuda, torch.cuda.graphs):
            wrap(module, "make_graphed_callables", self._make_callables)
        context.patches.later(self._known.clear)
        context.patches.later(capturing_threads.clear)

    def _begin(
        self, original: Callable[..., None], graph: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        if _is_for_the_compiler():
            _captures[graph] = None
            original(graph, *args, **kwargs)
            return
        with self._guard:
            self._tracing.pause()
        try:
            original(graph, *args, **kwargs)
            with self._guard:
                capturing_threads.add(get_ident())
                self._known.pop(graph, None)
                _captures[graph] = self._tracer.capture = Capture(self._tracer)
                self._tracer.switch(True)
                if not self._tracer.recording:
                    self._tracer.capture.why_not = "its operations could not be traced"
                if self._begun is not None:
                    self._begun.append(graph)
        finally:
            with self._guard:
                self._tracing.resume()

    def _end(self, original: Callable[..., None], graph: Any, /, *args: Any, **kwargs: Any) -> None:
        if (capture := self._tracer.capture) is None or capture is not _captures.get(graph):
            original(graph, *args, **kwargs)
            return
        with self._guard:
            self._tracer.switch(False)
            self._tracer.capture = None
            capture.end()
        try:
            original(graph, *args, **kwargs)
        finally:
            capturing_threads.discard(get_ident())
            with self._guard:
                self._tracing.resume()

    def _replay(self, original: Callable[[Any], None], graph: Any) -> None:
        known = self._known.get(graph)
        if known is None and _captures.get(graph, True) is not None:
            with self._guard:
                known = self._meet(graph)
        if known is None:
            original(graph)
            return
        capture, run = known.capture, partial(self._run, known, partial(original, graph))
        with self._guard:
            if capture and (capture.losses or capture.steps):
                self._emit(Replaying())
                self._see_clearing(known, capture)
            is_traced = self._shadow(known)
            self._hidden.give_up(known.code)
        steps = {o: n for each, n in capture.steps.items() if (o := each())} if capture else {}
        if steps and capture and capture.losses:
            self._steps.around_replay(steps, partial(run, is_traced))
        else:  # Any gradients are there already.
            self._steps.around(list(steps), partial(run, is_traced))
        if capture and capture.losses:
            with self._guard:
                self._tracing.resume()
            if self._attention.tick_is_due():
                self._emit(Tick(trains=True))

    def _meet(self, graph: Any) -> _Replayed | None:
        """At a graph's first replay, the tensors that the script has kept are its results."""
        capture = _captures.get(graph)
        if capture is None and _is_for_the_compiler():
            _captures[graph] = None
            return None
        why_not = capture.why_not if capture else _EARLIER
        if capture and capture.learns and not capture.losses and _is_in_a_function():
            why_not = why_not or _HALF
        known = self._known[graph] = _Replayed(capture, Hidden(None, why_not, check=CUDA_GRAPH))
        if capture and not why_not:
            kept = capture.results()
            known.results = [weakref.ref(tensor) for tensor, _ in kept]
            outputs = [*(slot for slot, _, _ in capture.losses), *(slot for _, slot in kept)]
            known.code = _described(capture, outputs)
            known.code.shadow.draws_alike = False  # type: ignore[union-attr]
        return known

    def _shadow(self, known: _Replayed) -> bool:
        """In a traced window, runs the program before the replay changes the weights.

        Returns whether the hooks have had its losses.
        """
        code, capture, hooks = known.code, known.capture, self._tracing.module_hooks
        if capture is None or code.shadow is None or not code.shadow.program.steps:
            return False
        if capture.losses:
            self._hidden.wake(code, ())
        code.is_small = True
        if not self._tracer.recording or (call := self._hidden.prepare(code, ())) is None:
            if code.has_modules and not capture.losses and hooks.calls("after"):
                self._emit(CallsHidden())
            return False
        with self._hidden.trying(code):
            shadow, count = code.shadow, len(capture.losses)
            outputs, sites = call.run(_module_of)
            places = slots_in(shadow.program.outputs[count:])
            for kept, result, slot in zip(known.results, outputs[count:], places, strict=True):
                is_same = not self._tracer.tape.is_made_up(result)
                if (real := kept()) is not None and slot in sites and is_same:
                    call.note_copy(real, result.detach(), sites[slot])
            with unobserved():  # Only the real loss can tell whether it is finite.
                if not all_finite(losses := outputs[:count]):
                    return False
            call.seal(list(losses))
            for loss, (_, _, site) in zip(losses, capture.losses, strict=True):
                standing_at(places_of(site), partial(loss.backward, retain_graph=True))
            return True
        return False

    def _run(self, known: _Replayed, replay: Callable[[], None], is_traced: bool) -> None:
        shadow, capture = known.code.shadow, known.capture
        draws = shadow and (shadow.effects is None or shadow.effects.draws)
        generators = Generators() if draws else None
        with untraced(self._tracer, self._tracing.module_hooks):
            replay()
        if capture is None:
            return
        with self._guard, unobserved():
            if shadow:
                records = partial(self._steps.records_of, list(capture.steps))
                self._tracing.hindsight.remember_replay(
                    shadow, generators, len(capture.losses), records
                )
            for _, loss, site in () if is_traced else capture.losses:
                self._tracing.schedule.on_update(traced=False)
                self._glances.at_replayed_loss(loss, site)

    def _see_clearing(self, known: _Replayed, capture: Capture) -> None:
        """The script may yet clear the gradients between replays, so the first few are read."""
        if not (weights := list(capture.uncleared.values())):
            return
        with unobserved():
            is_left = any(sizes([g for w in weights if (g := gradient_of(w)) is not None]))
        known.uncleared += is_left
        if known.uncleared == _UNCLEARED_REPLAYS:
            self._emit(NeverCleared(weights, capture.step_site))
        if known.uncleared == _UNCLEARED_REPLAYS or (known.has_run and not is_left):
            capture.uncleared = {}
        known.has_run = True

    def _make_callables(
        self,
        original: Callable[..., Any],
        callables: Any,
        sample_args: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Each one's forward graph is captured first, and its backward graph after all of those."""
        begun: list[Any] = []
        self._begun = begun
        try:
            graphed = original(callables, sample_args, *args, **kwargs)
        finally:
            self._begun = None
        with self._guard:
            is_one = not isinstance(callables, tuple)
            results, samples = ((graphed,), (sample_args,)) if is_one else (graphed, sample_args)
            captures = [_captures[graph] for graph in begun]
            _captures.update(dict.fromkeys(begun))
            found = tuple(map(self._shadowed, results, samples, captures))
            return found[0] if is_one else found
        return graphed

    def _shadowed(self, graphed: Any, sample: Any, capture: Any) -> Any:
        is_module = isinstance(graphed, torch.nn.Module)
        real = graphed.forward if is_module else graphed
        mode = is_module and graphed.training
        function = _Graphed(self._hidden, real, private.leaves_of(sample)[0], capture)

        def call(*args: Any) -> Any:
            if not self._patches.active or (is_module and graphed.training != mode):
                return real(*args)
            return function.call(args)

        if is_module:
            self._patches.replace(
                graphed, "forward", lambda *a, **k: real(*a, **k) if k else call(*a)
            )
        return graphed if is_module else call


class _Graphed:
    """A function from `make_graphed_callables`, which is treated like a compiled one."""

    def __init__(
        self, hidden: HiddenCode, real: Callable[..., Any], sample: list[Any], capture: Capture
    ) -> None:
        self._hidden, self._real, self._sample, self._capture = hidden, real, sample, capture
        self._code: Hidden | None = None

    def call(self, args: Sequence[Any]) -> Any:
        if self._code is None:
            result = self._real(*args)
            self._code = Hidden(None, self._capture.why_not, check=CUDA_GRAPH)
            with self._hidden.trying(self._code):
                if not self._capture.why_not:
                    self._code = self._describe(private.leaves_of(result)[0])
            return result
        shapes = []

        def flat(*given: Any) -> Any:
            outputs, shape = private.leaves_of(self._real(*args))
            shapes.append(shape)
            return outputs

        outputs = self._hidden.call(
            self._code, flat, private.leaves_of(args)[0], lambda: _module_of
        )
        return private.from_leaves(outputs, shapes[0])

    def _describe(self, outputs: list[Any]) -> Hidden:
        """Its results are on the memory of tensors that the capture made."""
        made = {
            _place(tensor): slot for tensor, slot in reversed(list(self._capture.slots.items()))
        }
        code = _described(self._capture, [made[_place(output)] for output in outputs])
        program = code.shadow.program  # type: ignore[union-attr]
        held = {id(tensor): slot for slot, tensor in program.constants.items()}
        program.arguments = [held.get(id(given), -1 - i) for i, given in enumerate(self._sample)]
        return code


def _described(capture: Capture, outputs: list[Slot]) -> Hidden:
    whole = capture.program
    program = Program(whole.size, [], whole.constants, whole.steps, outputs)
    has_modules = any(step.modules for step in program.steps.values())
    return Hidden(Shadow(program, capture.settings), has_modules=has_modules, check=CUDA_GRAPH)


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return memory_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _module_of(reference: Any) -> Any:
    return reference and reference()


def _is_for_the_compiler() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(f.f_globals.get("__name__", "").startswith(private.COMPILERS) for f, _ in frames)


def _is_in_a_function() -> bool:
    """Whether this runs in the `forward` of a function of autograd's."""
    apply = inspect.getattr_static(Function, "apply").__func__.__code__
    return any(frame.f_code is apply for frame, _ in traceback.walk_stack(sys._getframe()))
