"""The hooks on the rest of a training loop: clearing, clipping, loading, and making optimisers."""

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils import clip_grad
from torch.optim.lr_scheduler import LRScheduler

from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.graph import read_graph
from workbench.watching.backends.torch.tensors import unobserved
from workbench.watching.backends.torch.tracing import Tracing
from workbench.watching.context import Context
from workbench.watching.events import (
    AfterBackward,
    AfterPass,
    Backward,
    BeforePass,
    BeforeStep,
    Cleared,
    Clipping,
    LoopLeft,
    OptimiserMade,
    Replaying,
    SchedulerMade,
    StateLoaded,
    on,
)
from workbench.watching.sites import here

# The loop is followed for this many backward passes and steps, or else until one of the limits.
PASSES, STEPS = 48, 24
MAX_PASSES, MAX_NODES = 256, 500_000
MAX_STARTS = 24
_STEPS_UNCLEARED = 16
_MODAL_LAYERS = (
    *(torch.nn.Dropout, torch.nn.Dropout1d, torch.nn.Dropout2d),
    *(torch.nn.BatchNorm1d, torch.nn.BatchNorm2d),
)


class LoopHooks:
    """Emits the loop's events. Those that cost time come only for a while after something new:
    a line's first backward pass, an optimiser's first step, or `zero_grad` no longer being called.
    """

    def __init__(self, context: Context, tracing: Tracing) -> None:
        self._clock, self._emit, self._blind = context.clock, context.events.emit, tracing.blind
        self._guard = context.findings.guard("following the training loop")
        self._set_to_train = tracing.models.set_to_train
        self._cleared_at = math.inf
        """The optimiser step of the latest `zero_grad`."""
        self._lines: set[Any] = set()
        self._following, self._attention = False, context.attention
        self._starts = self._passes = self._nodes = self._first_step = 0
        self._learner: threading.Thread | None = None
        wrap = context.patches.wrap
        wrap(torch.optim.Optimizer, "__init__", self._announcing(OptimiserMade))
        wrap(LRScheduler, "__init__", self._announcing(SchedulerMade))
        wrap(torch.nn.Module, "load_state_dict", self._load)
        wrap(torch.nn.Module, "train", self._train)
        for owner in (torch.optim.Optimizer, torch.nn.Module):
            wrap(owner, "zero_grad", self._clear)
        for module in (torch.nn.utils, clip_grad):
            wrap(module, "clip_grad_value_", self._clip)
        if place := private.clip_by_norm():
            wrap(*place, self._clip)
        context.events.subscribe(self)

    def _tell(self, event: object) -> None:
        if not self._blind():
            with unobserved():
                self._emit(event)

    def _announcing(self, event: type) -> Callable[..., None]:
        def construct(
            original: Callable[..., None], made: Any, /, *args: Any, **kwargs: Any
        ) -> None:
            original(made, *args, **kwargs)
            with self._guard:
                self._tell(event(made, here()))

        return construct

    def _load(self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        with self._guard:
            given = dict(zip(("state_dict", "strict", "assign"), args, strict=False)) | kwargs
            self._tell(StateLoaded(module, given["state_dict"], bool(given.get("assign"))))
        return result

    def _train(self, original: Callable[..., Any], module: Any, /, mode: bool = True) -> Any:
        if mode and isinstance(module, _MODAL_LAYERS):
            with self._guard:
                self._set_to_train[module] = here()
        return original(module, mode)

    def _clear(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._cleared_at = self._clock.step
        if self._following and self._is_alone():
            with self._guard:
                self._tell(Cleared())

    def _clip(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._following and self._is_alone() and (args or "parameters" in kwargs):
            args = args or (kwargs.pop("parameters"),)
            if isinstance(args[0], Iterator):
                args = (list(args[0]), *args[1:])
            with self._guard:
                weights = [args[0]] if torch.is_tensor(args[0]) else list(args[0])
                limit = (
                    args[1] if len(args) > 1 else kwargs.get("clip_value", kwargs.get("max_norm"))
                )
                if isinstance(limit, int | float):
                    self._tell(Clipping(weights, limit))
        return original(*args, **kwargs)

    def _is_alone(self) -> bool:
        """Two threads' loops cannot be told apart, and reading another's gradients can crash."""
        me = threading.current_thread()
        if self._learner is not me and self._learner and self._learner.is_alive():
            self._give_up()
            return False
        self._learner = me
        return True

    def _start(self) -> None:
        if self._starts < MAX_STARTS:
            self._starts += 1
            self._following, self._first_step = True, self._clock.step
            self._attention.ask(self, updates=True)
            self._passes = self._nodes = 0

    @on(Replaying)
    def _give_up(self, event: Replaying | None = None) -> None:
        self._starts = MAX_STARTS
        if self._following:
            self._following = False
            self._attention.ask(self)
            self._emit(LoopLeft())

    @on(BeforeStep)
    def _see_step(self, event: BeforeStep) -> None:
        has_stopped_clearing = self._clock.step > self._cleared_at + _STEPS_UNCLEARED
        if self._is_alone() and (has_stopped_clearing or not event.record.steps):
            self._cleared_at = math.inf
            self._start()

    @on(Backward)
    def _before_backward(self, event: Backward) -> None:
        if not (event.accumulates and self._is_alone()):
            return
        if self._starts < MAX_STARTS and event.site.key not in self._lines:
            self._lines.add(event.site.key)
            self._start()
        if self._following:
            enough = self._passes >= PASSES and self._clock.step - self._first_step >= STEPS
            self._following = not enough and self._passes < MAX_PASSES and self._nodes < MAX_NODES
            self._attention.ask(self, updates=self._following)
            self._emit(BeforePass() if self._following else LoopLeft())

    @on(AfterBackward)
    def _after_backward(self, event: AfterBackward) -> None:
        if self._following:
            graph, leaves = read_graph(event.roots)
            self._passes, self._nodes = self._passes + 1, self._nodes + graph.size
            self._tell(AfterPass(graph, leaves, event.site))
