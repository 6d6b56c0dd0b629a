"""Keeps the tracer on its schedule, and answers the hooks' questions about a value's past."""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from workbench.watching.arrays import leaves, nonfinite
from workbench.watching.backends.numpy_warnings import NumpyWarnings
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.backward import BackwardTrace
from workbench.watching.backends.torch.hindsight import Hindsight
from workbench.watching.backends.torch.models import Models
from workbench.watching.backends.torch.module_hooks import ModuleHooks
from workbench.watching.backends.torch.optimisers import gradient_of
from workbench.watching.backends.torch.schedule import OPENING_UPDATES, Mode, Schedule
from workbench.watching.backends.torch.taint import Taints
from workbench.watching.backends.torch.tensors import (
    all_finite,
    capturing,
    dense,
    in_backward,
    measurable,
    unobserved,
)
from workbench.watching.backends.torch.tracer import Tracer
from workbench.watching.backends.torch.turns import TURN_UPDATES, Turns
from workbench.watching.backends.torch.update import is_weight, operand
from workbench.watching.context import Context
from workbench.watching.events import (
    AfterStep,
    Alarm,
    Backward,
    OptimiserMade,
    Tick,
    WindowOpened,
    on,
)
from workbench.watching.incidents import Incidents
from workbench.watching.origins import Kind, Origin, Taint

_JOBS_APART = 256
"""Updates between two windows that open for a new optimiser."""
_COLLECTIONS_APART = 20
"""Until the hooks first rest, full garbage collections are so many times rarer. The tape's entries
grow old, and would set one off every second."""


class Tracing:
    """Switches the tracer on and off as the schedule says, and looks up a value's taint."""

    def __init__(
        self, context: Context, models: Models, incidents: Incidents, warnings: NumpyWarnings
    ) -> None:
        self._findings, self._patches = context.findings, context.patches
        self._emit, self._incidents, self._warnings = context.events.emit, incidents, warnings
        self._guard = context.findings.guard("switching the trace")
        self.models = models
        self.schedule = Schedule(context.clock, context.options.trace_from)
        self._taints = Taints(context.clock, self._from_outside)
        self.tracer = Tracer(context, self._taints, self._on_progress)
        self.module_hooks, self.hindsight = ModuleHooks(), Hindsight(context)
        self.turns, self._next_job_at = Turns(), OPENING_UPDATES
        self.last_gradient_taint: Taint | None = None
        self.last_gradient_kind: Kind = "nan"
        self.wants_rollout = False
        """Whether the rules need the present update and its like, however many they have had."""
        self._mode: Mode = "on"
        self._resting = False
        """Whether no environment step can open a window before the next update."""
        self._waiting: Any = None
        self._attention, self._deferred = context.attention, context.deferred
        self._has_trace_ahead = context.options.trace_from is not None
        self._thresholds: tuple[int, int, int] | None = None
        self._ask_attention(True)
        self._unsupported = bool(private.lacks(private.Feature.TRACING))
        if self._unsupported:
            return
        context.events.subscribe(self)
        self._patches.later(self._end)
        self._patches.wrap(torch.inference_mode, "__exit__", self._leave_inference_mode)
        young, middle, old = self._thresholds = gc.get_threshold()
        gc.set_threshold(young, middle, _COLLECTIONS_APART * old)

    def _collect_as_usual(self) -> None:
        """Unless the script has set its own thresholds meanwhile."""
        if self._thresholds:
            old, self._thresholds = self._thresholds[2], None
            if (present := gc.get_threshold())[2] == _COLLECTIONS_APART * old:
                gc.set_threshold(*present[:2], old)

    def _leave_inference_mode(self, original: Callable[..., None], *args: Any) -> None:
        original(*args)
        with self._guard:
            private.restore_mode_keys()

    def unobserved(self) -> AbstractContextManager[object]:
        return unobserved()

    def blind(self) -> bool:
        """Whether values cannot be read just now: in a CUDA graph's capture, or in `torch.func`."""
        with self._guard:
            return capturing() or bool(private.in_functorch())
        return True

    @on(Alarm)
    def _open_window(self, event: Alarm) -> None:
        self.schedule.alarm(self.tracer.count)
        self._ask_attention(True)

    def prolong(self, updates: int) -> None:
        """Traces at least so many more updates."""
        self.schedule.prolong(self.tracer.count, updates)
        self._ask_attention(True)

    def trace_soon(self) -> None:
        """Ends the present gap: a window opens once a whole rollout has passed."""
        self.schedule.end_gap()
        self._resting = False

    @on(Tick)
    def _after_env_step(self, tick: Tick) -> None:
        if not (tick.trains or self._resting):
            self.turns.see_acting()
            self.resume()

    @on(Backward)
    def _see_learner(self, event: Backward) -> None:
        if self.turns.see_backward(self.schedule.updates):
            self.prolong(2 * TURN_UPDATES)

    @on(OptimiserMade)
    def _see_next_job(self, event: OptimiserMade) -> None:
        """A sweep may run its jobs one after another in one process."""
        if self.schedule.updates >= self._next_job_at:
            self._next_job_at = self.schedule.updates + _JOBS_APART
            self.prolong(OPENING_UPDATES)
            self._wait(True)

    @on(AfterStep)
    def _hand_on(self, event: AfterStep) -> None:
        if self.turns.see_step():
            self.prolong(2 * TURN_UPDATES)

    def pause(self, keep_on: bool = False) -> bool:
        """Examines what is traced so far, and stops recording. Returns whether it was."""
        recording = self.tracer.recording
        if recording:
            self.tracer.examine()
            self.tracer.switch(keep_on)
        return recording

    def resume(self) -> None:
        """Switches the tracer on or off, as the schedule says."""
        if self._unsupported or self.tracer.capture:
            return
        tracer = self.tracer
        if not self.turns.is_mine:
            self._give_way()
            return
        mode = self._mode_due()
        stays_off = mode == self._mode == "off" and not tracer.stacked
        self._resting = stays_off and not self.schedule.nearly_due
        self._ask_attention(not stays_off)
        if stays_off:
            if not self._attention.on_updates:
                self._collect_as_usual()
            return
        # A hook may step an optimiser inside a backward pass, which restores the modes as it ends.
        if self._patches.active and not in_backward():
            tracer.switch(mode == "on")
            self._enter(mode, tracer.stacked)

    def _give_way(self) -> None:
        """Another thread learns. If a window is due, that opens it at its next forward pass."""
        if not in_backward():
            self.tracer.switch(False)
        if self._mode == "off" and self._mode_due() != "off":
            self._ask_attention(True)
            self._wait(True)

    def _mode_due(self) -> Mode:
        tracer = self.tracer
        marks = tracer.count_at_last_graph, tracer.count_at_last_own
        return self.schedule.mode(tracer.count, tracer.tape.traced_bytes, *marks)

    def _ask_attention(self, traces: bool) -> None:
        self._resting &= not traces
        traces |= self._has_trace_ahead
        self._attention.ask(self, updates=traces, environments=traces or not self._resting)

    def _enter(self, mode: Mode, stacked: bool) -> None:
        if mode != "on" and self._mode == "on":
            self.tracer.mute()
            self.tracer.examine()
            self.tracer.forget()
            self._taints.after_gap()
        elif mode == "on" and self._mode == "off":
            self._emit(WindowOpened())
        self._mode = mode
        looks_out = mode == "on" and not self.turns.is_settled
        self._wait(mode == "waiting" or (mode == "off" and stacked) or looks_out)

    def _wait(self, waiting: bool) -> None:
        if waiting and self._waiting is None:
            self._waiting = self.module_hooks.add(self._on_forward, "before")
        elif self._waiting is not None and not waiting:
            self._waiting.remove()
            self._waiting = None

    def _on_forward(self, module: Any, inputs: Any) -> None:
        with self._guard:
            has_gradients = torch.is_grad_enabled()
            is_new = self.turns.see_forward(has_gradients)
            is_due = self._mode != "on" and (has_gradients or self.tracer.stacked)
            if (is_new or is_due) and not in_backward():
                if has_gradients and self.turns.is_mine:
                    self.schedule.wake(self.tracer.count)
                self.resume()

    def _on_progress(self) -> None:
        """Called from inside an operation, now and then."""
        tracer = self.tracer
        mode = self._mode_due()
        if mode != "on":
            tracer.mute()
            self._enter(mode, stacked=True)

    def _end(self) -> None:
        self.tracer.mute()
        self.tracer.switch(False)
        self._wait(False)
        self.tracer.forget()
        self._collect_as_usual()

    def _from_outside(self, kind: Kind) -> Origin | None:
        self._deferred.flush()  # An environment's step may be waiting to be checked.
        from_env, warned = self._incidents.outside_torch, self._warnings.recent(kind)
        return from_env if from_env and (from_env.kind == kind or not warned) else warned

    def taint_of(self, value: Any, kind: Kind) -> Taint | None:
        """The taint of a tensor, or of the NumPy array that shares or copied its values."""
        self.tracer.examine()
        for _, leaf in leaves(value, ""):
            if isinstance(leaf, torch.Tensor):
                if taint := self._taints.taint_of(leaf):
                    return taint
            elif taint := self._taints.recently_left():
                return taint
        return None

    def describe_operand(self, tensor: torch.Tensor, name: str | None) -> dict[str, Any]:
        """As `operand`, but a weight goes by its name. A linear layer stores it transposed."""
        maker = self.tracer.tape.maker(tensor)
        weight = maker.inputs[0] if maker and maker.op.name == "t" else tensor
        if not is_weight(weight):
            return operand(self.tracer.tape, tensor, name)
        name, shape = str(self.models.name(weight)), list(weight.shape)
        linear = weight is not tensor or (weight.dim() == 2 and name.endswith(".weight"))
        return {"shape": shape, "name": name, "weight": True, "stored_transposed": linear}

    def mark(self, value: Any, taint: Taint) -> None:
        for _, leaf in leaves(value, ""):
            if dense(leaf):
                self._taints.mark(leaf, taint)

    def after_backward(self, trace: BackwardTrace, returned: Sequence[Any] | None) -> None:
        """Notes origins on the gradients. Whether they matter is seen at the optimiser."""
        with unobserved():
            pairs: list[tuple[torch.Tensor | None, Any]]
            if returned is None:
                pairs = [(leaf, gradient_of(leaf)) for leaf in trace.leaves.values()]
            else:
                pairs = [(None, gradient) for gradient in returned]
            found = [(leaf, gradient) for leaf, gradient in pairs if measurable(gradient)]
            if returned is None and any(leaf.grad is None for leaf in trace.leaves.values()):
                # A hook has taken them, as FSDP does to share them out.
                self.last_gradient_taint = trace.taint_to_any() or self.last_gradient_taint
            if all_finite([gradient for _, gradient in found]):
                return
            for leaf, gradient in found:
                if not gradient.isfinite().all() and (taint := trace.taint_to(leaf)):
                    self._taints.mark(gradient, taint)
                    self.last_gradient_taint = taint
                    self.last_gradient_kind = nonfinite(gradient) or "nan"
