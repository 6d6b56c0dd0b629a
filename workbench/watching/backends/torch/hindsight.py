"""Finds the line of a NaN that compiled code made between traced windows, by repeating it."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import get_ident
from typing import Any, NamedTuple

import torch

from workbench.watching.arrays import nonfinite
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.apart import Generators, apart, under
from workbench.watching.backends.torch.backward import BackwardTrace
from workbench.watching.backends.torch.shadow import Shadow
from workbench.watching.backends.torch.taint import Taints
from workbench.watching.backends.torch.tape import tensors_in
from workbench.watching.backends.torch.tensors import all_finite, measurable, unobserved
from workbench.watching.backends.torch.tracer import Tracer
from workbench.watching.context import Context
from workbench.watching.origins import Kind, Stage, Taint
from workbench.watching.sites import Site

KEPT_CALLS = 32
KEPT_BYTES = 16_000_000
"""A call is remembered if it takes and gives no more than this, besides weights."""


class _Call(NamedTuple):
    shadow: Shadow
    args: Sequence[Any]
    generators: Generators | None
    gradients: dict[int, Any]
    """By output: what its node has received in backward passes, and its place among those.

    None for a loss.
    """
    records: Callable[[], Any]


class Hindsight:
    """Remembers the arguments of compiled code's latest calls, until an optimiser has stepped."""

    def __init__(self, context: Context) -> None:
        self._clock, self._unheard = context.clock, Context(context.options, context.clock)
        """No rule listens to what is repeated here."""
        context.patches.later(self._unheard.patches.undo)
        self._calls: deque[tuple[Any, ...]] = deque(maxlen=KEPT_CALLS)
        self.forget = self._calls.clear
        context.patches.later(self.forget)

    def remember(
        self, shadow: Shadow, args: Sequence[Any], generators: Generators | None, outputs: Any
    ) -> None:
        gradients: dict[int, Any] = {}
        received: dict[Any, list[Any]] = {}
        for i, output in enumerate(outputs) if shadow.settings.gradients else ():
            if (node := getattr(output, "grad_fn", None)) is not None:
                if node not in received:
                    received[node] = []
                    node.register_prehook(received[node].append)
                gradients[i] = received[node], output.output_nr
        self._calls.append((shadow, args, generators, gradients, tuple))  # quicker than a _Call

    def remember_replay(
        self, shadow: Shadow, generators: Generators | None, losses: int, records: Callable[[], Any]
    ) -> None:
        """Its first outputs are so many losses. `records` gives those of the optimisers that it
        steps, which have the weights that it began with.
        """
        self._calls.append(_Call(shadow, (), generators, dict.fromkeys(range(losses)), records))

    def origin_of_action(self, kind: Kind) -> Taint | None:
        return self.origin("forward", kind, latest=2)

    def origin(self, stage: Stage, kind: Kind, latest: int = KEPT_CALLS) -> Taint | None:
        """The first non-finite value that one of those calls made from finite ones and gave out."""
        calls = [_Call(*call) for call in list(self._calls)[-latest:]]
        for call in calls if stage == "forward" else reversed(calls):
            with suppress(Exception):  # The script, or a CUDA graph, may have reused an argument.
                if taint := self._repeat(call, stage, kind):
                    return taint
        return None

    def _repeat(self, call: _Call, stage: Stage, kind: Kind) -> Taint | None:
        taints = Taints(self._clock, lambda kind: None)
        taints.after_gap()
        tracer = Tracer(self._unheard, taints, lambda: None)
        shadow, inputs = call.shadow, call.shadow.program.inputs(call.args)
        with unobserved():
            earlier = {key: old for each in call.records() for key, old in each.backed_up().items()}
            learning = {s: t for s, t in inputs.items() if measurable(t) and t.requires_grad}
            inputs |= {slot: _leaf(t, earlier.get(id(t), t)) for slot, t in learning.items()}
        effects = shadow.rehearsed(inputs)
        with apart(shadow.settings, call.generators or Generators()):
            with under(tracer):
                tracer.owner = get_ident()
                outputs, _ = shadow.trace(
                    tracer, effects.on_copies(inputs), None, lambda path: None
                )
                tracer.examine()
            if stage == "forward":
                found = [_taint_of(output, kind, taints) for output in tensors_in(outputs)]
            else:
                found = [self._backward(call, tracer, inputs, outputs)]
        return next((t for t in found if t and t.origin.located and not t.origin.intended), None)

    def _backward(
        self, call: _Call, tracer: Tracer, inputs: dict[int, Any], outputs: Any
    ) -> Taint | None:
        pairs = [
            (outputs[i], gradient)
            for i, noted in call.gradients.items()
            if outputs[i].requires_grad and (gradient := _received(noted, outputs[i])) is not None
        ]
        roots, gradients = [root for root, _ in pairs], [gradient for _, gradient in pairs]
        if not roots or not all_finite(gradients):
            return None
        trace = BackwardTrace(tracer, roots, self._clock.step, Site())
        private.differentiate(roots, gradients, list(trace.leaves.values()))
        with unobserved():
            return trace.taint_to_any()


def _received(noted: Any, output: torch.Tensor) -> Any:
    if noted is None:
        return torch.ones_like(output)
    received, place = noted
    return received[-1][place] if received else None


def _leaf(like: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """On the same memory as the values, and apart from the script's graph and hooks."""
    is_weight = isinstance(like, torch.nn.Parameter)
    return torch.nn.Parameter(values.detach()) if is_weight else values.detach().requires_grad_()


def _taint_of(output: torch.Tensor, kind: Kind, taints: Taints) -> Taint | None:
    """One number without a gradient is for the log, and infinities among many may be a mask."""
    with unobserved():
        held = nonfinite(output)
    matters = held == kind if output.dim() else held and output.requires_grad
    return taints.taint_of(output) if matters else None
