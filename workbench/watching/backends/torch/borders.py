"""Sees a thread enter and leave the code that dynamo controls, where the watcher must keep low."""

import sys
import traceback
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch

from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.hidden import Hidden, HiddenCode
from workbench.watching.backends.torch.tracing import Tracing
from workbench.watching.context import Context
from workbench.watching.events import AfterTracedBackward, on

_UNTRACED = "this torch cannot trace what a compiled function runs outside its graphs"


class Borders:
    """Wraps the functions that turn dynamo on and off. They run a dozen times at each compiled
    call, so the wrappers are there only while the tracer or a hook on all modules is.
    """

    def __init__(
        self, context: Context, tracing: Tracing, hidden: HiddenCode, parts: private.DynamoParts
    ) -> None:
        self._tracer, self._hooks, self._hidden = tracing.tracer, tracing.module_hooks, hidden
        self._frames, self._patches = vars(parts.frames), context.patches
        self._originals = {name: self._frames[name] for name in parts.switches}
        self._wrappers = {name: self._wrapped(each) for name, each in self._originals.items()}
        self._switched: set[int] = set()
        """The threads in which the tracer is on, or has been since they entered compiled code."""
        self._aside: deque[list[float]] = deque(maxlen=1024)
        """The spans of autograd's numbers during which the tracer had to stand aside."""
        self._tracer.on_switch = self._hooks.on_add = self._follow
        self._follow()
        context.patches.later(lambda: self._frames.update(self._originals))
        if private.ANY_GLOBAL_HOOK in vars(modules := torch.nn.modules.module):
            context.patches.wrap(modules, private.ANY_GLOBAL_HOOK, self._without_ours)
        context.events.subscribe(self)

    def _follow(self) -> None:
        if self._patches.active:
            self._switched.add(get_ident())
            self._frames.update(self._wrappers)

    def _wrapped(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def switch(compiler: Any) -> Any:
            before = original(compiler)
            if (compiler is None) != (before is None):
                self._cross(inside=compiler is not None)
            elif get_ident() in self._switched:
                private.restore_mode_keys()  # A compiled function restores the keys of its start.
                if private.COMPILES_UNDER_MODES and not (self._tracer.stacked or self._hooks.all):
                    self._rest()
            return before

        return switch

    def _cross(self, inside: bool) -> None:
        if private.is_compiling():
            return
        self._hooks.hide(inside)
        if not private.COMPILES_UNDER_MODES:
            self._tracer.stand_aside(inside)
            if inside:
                self._aside.append([private.next_node_number(), float("inf")])
            elif self._aside:
                self._aside[-1][1] = private.next_node_number()

    def _rest(self) -> None:
        """Takes the wrappers off, unless some compiled function has yet to restore its keys."""
        frames = traceback.walk_stack(sys._getframe())
        if sum(frame.f_globals is self._frames for frame, _ in frames) <= 1:
            self._switched.discard(get_ident())
            if not self._switched and self._hooks.is_idle:
                self._frames.update(self._originals)

    def _without_ours(self, original: Callable[[], bool]) -> bool:
        """A compiled module warns of any hook on all modules."""
        if not self._hooks.all:
            return bool(original())
        was_hidden = self._hooks.hide(True)
        try:
            return bool(original())
        finally:
            self._hooks.hide(was_hidden)

    @on(AfterTracedBackward)
    def _see_what_was_missed(self, event: AfterTracedBackward) -> None:
        spans = [(first, last) for first, last in self._aside if first < last]
        numbers = (private.node_number(flow.node) for flow in event.trace.flows) if spans else ()
        if any(first <= number < last for number in numbers for first, last in spans):
            self._hidden.give_up(Hidden(None, _UNTRACED))
