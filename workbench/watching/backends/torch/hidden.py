"""Decides, at each call of code whose operations the tracer cannot see, how to see them anyway."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.nn.utils import clip_grad

from workbench.core.checks import Check
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.apart import Generators, Settings
from workbench.watching.backends.torch.hindsight import KEPT_BYTES
from workbench.watching.backends.torch.program import Program, Step, UnrepeatableError, standing_at
from workbench.watching.backends.torch.schedule import WINDOW_UPDATES
from workbench.watching.backends.torch.shadow import Pass, Shadow, untraced
from workbench.watching.backends.torch.steps import StepHooks
from workbench.watching.backends.torch.tape import memory_of, tensors_in
from workbench.watching.backends.torch.tensors import capturing, dense, in_backward, unobserved
from workbench.watching.backends.torch.tracing import Tracing
from workbench.watching.context import Context
from workbench.watching.coverage import COMPILED, note_hidden
from workbench.watching.events import CallsHidden, Clipping
from workbench.watching.sites import here

# So many graphs with gradients open a traced window at their first call.
_MOST_OPENINGS = 16

Modules = Callable[[], Callable[[Any], Any]]
"""Makes the function that finds a step's module, for the call that is under way."""


@dataclass(eq=False, slots=True)
class Hidden:
    """One compiled or captured graph."""

    shadow: Shadow | None
    why_not: str = ""
    """Why it has no shadow."""
    optimisers: list[Any] = field(default_factory=list)
    """Weak references to those that step inside it, without their hooks."""
    is_small: bool | None = None
    """Whether its calls can be remembered. None until it has been called."""
    has_modules: bool = False
    clip: Step | None = None
    """The step in which torch's `clip_grad_norm_` divides its limit by the norm."""
    check: Check = COMPILED
    """Under which the report lists it, if it has no shadow."""


def _divides_limit(step: Step) -> bool:
    is_in_clipping = any(file == clip_grad.__file__ for file, _, _ in step.places)
    return is_in_clipping and step.run is operator.truediv and type(step.args[0]) is float


class HiddenCode:
    """Gives a graph its shadow in traced windows, and between them only remembers its arguments."""

    def __init__(self, context: Context, tracing: Tracing, steps: StepHooks) -> None:
        self._findings, self._emit = context.findings, context.events.emit
        self._tracing, self._tracer, self._steps = tracing, tracing.tracer, steps
        self._hooks = tracing.module_hooks
        self._guard = context.findings.guard("repeating compiled code")
        self.hindsight = tracing.hindsight
        self._openings = 0

    @property
    def is_in_step(self) -> bool:
        """An optimiser's own operations are not traced: its step is judged by the result."""
        return self._steps.is_under_way

    def describe(self, program: Program | str) -> Hidden:
        """Call it where the graph runs. A text says why there is no program."""
        if isinstance(program, str):
            return Hidden(None, program)
        has_modules = any(step.modules for step in program.steps.values())
        clip = next(filter(_divides_limit, program.steps.values()), None)
        return Hidden(Shadow(program, Settings.now()), has_modules=has_modules, clip=clip)

    def give_up(self, code: Hidden) -> None:
        """Reports, once, that it has no shadow."""
        if code.shadow is None and code.why_not and not in_backward():
            note_hidden(self._findings, code.check, code.why_not, here())
            code.why_not = ""

    def call(
        self, code: Hidden, real: Callable[..., Any], args: Sequence[Any], modules: Modules
    ) -> Any:
        """Runs the real code, whose results and exceptions are the script's."""
        tracer, shadow = self._tracer, code.shadow
        if not code.is_small or tracer.owner or tracer.capture or self._hooks.all:
            if (capture := tracer.capture) and capture.is_here:
                return capture.compiled(code, real, args, modules)
            if self._steps.is_under_way:
                return real(*args)
            if code.optimisers:
                stepping = [optimiser for each in code.optimisers if (optimiser := each())]
                return self._steps.around(stepping, partial(real, *args))
            with self._guard:
                self.wake(code, args)
            if tracer.recording and not private.in_functorch() and not capturing():
                return self._trace(code, real, args, modules)
        draws = shadow and shadow.effects and shadow.effects.draws
        generators = Generators() if draws and not capturing() else None
        try:
            outputs = real(*args)
        except RuntimeError as error:
            self._explain(code, args, modules, error)
            raise
        try:
            if not code.is_small or self._hooks.all:
                self._see_call(code, args, outputs, traced=False)
            if code.is_small and shadow:
                self.hindsight.remember(shadow, args, generators, outputs)
        except Exception:  # The guard is entered only now, since this runs at every call.
            with self._guard:
                raise
        return outputs

    def wake(self, code: Hidden, args: Sequence[Any]) -> None:
        """New code that learns is traced at once, and so is any that a window has waited for."""
        if in_backward() or not torch.is_grad_enabled():
            return
        for hook in self._hooks.calls("before"):
            hook(None, args)
        is_new = code.is_small is None and code.shadow is not None
        if is_new and self._openings < _MOST_OPENINGS and not self._tracer.recording:
            self._openings += 1
            self._tracing.prolong(WINDOW_UPDATES)
            self._tracing.resume()

    def _see_call(self, code: Hidden, args: Sequence[Any], outputs: Any, traced: bool) -> None:
        if code.is_small is None:
            data = [t for t in tensors_in((*args, outputs)) if type(t) is torch.Tensor and dense(t)]
            code.is_small = sum(tensor.nbytes for tensor in data) <= KEPT_BYTES
        self.give_up(code)
        is_missed = code.has_modules and not traced and self._hooks.calls("after")
        if is_missed and not any(output.requires_grad for output in tensors_in([outputs])):
            self._emit(CallsHidden())

    def _trace(
        self, code: Hidden, real: Callable[..., Any], args: Sequence[Any], modules: Modules
    ) -> Any:
        if clip := code.clip:
            with self._guard, unobserved():
                given = set(map(id, args))
                weights = [w for w in list(self._tracing.models.stepped) if id(w.grad) in given]
                standing_at(clip.places, partial(self._emit, Clipping(weights, clip.args[0])))
        tracer, call = self._tracer, self.prepare(code, args)
        try:
            with untraced(tracer, self._hooks):
                outputs = real(*args)
        except RuntimeError as error:
            self._explain(code, args, modules, error)
            raise
        linked = None
        with self.trying(code):
            linked = call.follow(outputs, modules()) if call else None
        with self._guard:
            self._see_call(code, args, outputs, traced=linked is not None)
            if linked is None:  # With CUDA graphs, Inductor raises if its buffers are kept alive.
                given = set(map(memory_of, tensors_in(args)))
                tracer.tape.borrow([t for t in tensors_in([outputs]) if memory_of(t) not in given])
        return outputs if linked is None else linked

    def prepare(self, code: Hidden, args: Sequence[Any]) -> Pass | None:
        with self.trying(code):
            if shadow := code.shadow:
                inputs = shadow.program.inputs(args)
                with untraced(self._tracer, self._hooks):
                    is_affordable = shadow.can_afford(inputs)
                return Pass(shadow, inputs, self._tracer, self._hooks) if is_affordable else None
        return None

    @contextmanager
    def trying(self, code: Hidden) -> Iterator[None]:
        """A graph whose shadow fails, if only for lack of memory, gets no other."""
        try:
            yield
        except Exception as error:
            said = f"it fails when it runs eagerly ({str(error).partition(chr(10))[0][:200]})"
            code.shadow = None
            code.why_not = str(error) if isinstance(error, UnrepeatableError) else said
            code.is_small = False

    def _explain(
        self, code: Hidden, args: Sequence[Any], modules: Modules, error: Exception
    ) -> None:
        """The real code has failed. If the shadow does too, the tracer knows at which operation."""
        tracer = self._tracer
        with self._guard:
            if code.shadow is None or in_backward():
                return
            self._tracing.prolong(1)
            self._tracing.resume()
            tracer.failure = None
            if tracer.recording and (call := self.prepare(code, args)):
                with suppress(Exception):
                    call.run(modules())
            if failure := tracer.failure:
                tracer.failure = error, failure[1]
