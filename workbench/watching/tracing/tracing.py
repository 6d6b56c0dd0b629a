"""Keeps the tracer on its schedule, and answers the sentinels' questions about a value's past."""

import gc
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from workbench.watching import sites
from workbench.watching.arrays import leaves, nonfinite
from workbench.watching.births import Birth, Kind, Trail
from workbench.watching.models import Models
from workbench.watching.optimisers import gradient_of
from workbench.watching.tracing.backward import BackwardTrace
from workbench.watching.tracing.measure import (
    all_finite,
    capturing,
    dense,
    in_backward,
    measurable,
    unobserved,
)
from workbench.watching.tracing.schedule import Mode, Schedule
from workbench.watching.tracing.taint import Taints
from workbench.watching.tracing.tracer import Tracer, restore_mode_keys

if TYPE_CHECKING:
    from workbench.watching.session import Session

_LINE_EVENTS_PER_STRETCH = 2000


class Tracing:
    def __init__(self, session: "Session") -> None:
        self._session, self._ledger = session, session.ledger
        self._guard = self._ledger.guard("switching the trace")
        self.models = Models(lambda: session.crash_frames)
        self.schedule = Schedule(self._ledger, session.options.trace_from)
        self._taints = Taints(self._ledger, self._from_outside)
        self.tracer = Tracer(self._ledger, self._taints)
        self.tracer.on_progress = self._on_progress
        self.last_gradient_trail: Trail | None = None
        self.last_gradient_kind: Kind = "nan"
        self._mode: Mode = "on"
        self.resting = False
        """No environment step can start a stretch before the next update."""
        self._waiting: Any = None
        self._search_at = 1
        sites.on_new_function = session.envs.discovery.see_frame
        session.patches.later(self._end)
        session.patches.wrap(torch.inference_mode, "__exit__", self._leave_inference_mode)
        if session.options.trace_from is not None:
            # The tape's entries grow old, and would set off a full collection every few seconds.
            thresholds = gc.get_threshold()
            gc.set_threshold(*thresholds[:2], 20 * thresholds[2])
            session.patches.later(lambda: gc.set_threshold(*thresholds))
        session.incidents.name_module = self.models.name
        session.incidents.on_first.append(lambda birth: self.alarm())
        session.growth.on_warning = self.alarm

    def _leave_inference_mode(self, original: Callable[..., None], *args: Any) -> None:
        original(*args)
        with self._guard:
            restore_mode_keys()

    def unobserved(self) -> AbstractContextManager[object]:
        return unobserved()

    def blind(self) -> bool:
        """Whether values cannot be read just now: in a CUDA graph's capture, or in `torch.func`."""
        with self._guard:
            if not capturing():
                return torch._C._are_functorch_transforms_active()
            self._ledger.not_checked["watch.cuda-graph"] = "a CUDA graph replays without Python"
        return True

    def alarm(self) -> None:
        self.schedule.alarm(self.tracer.count)
        self.resting = False

    def on_env_step(self) -> None:
        if self.tracer.owner in (None, threading.get_ident()):
            self.resume()

    def pause(self, keep_on: bool = False) -> bool:
        """For a backward pass or an optimiser step. Returns whether it was recording."""
        recording = self.tracer.recording
        if recording:
            self.tracer.examine()
            self.tracer.switch(keep_on)
        return recording

    def resume(self) -> None:
        """Does as the schedule says."""
        tracer = self.tracer
        mode = self.schedule.mode(
            tracer.count, tracer.count_at_last_graph, tracer.count_at_last_own
        )
        stays_off = mode == self._mode == "off" and not tracer.stacked
        self.resting = stays_off and not self.schedule.nearly_due
        if stays_off:
            return
        # A hook may step an optimiser inside a backward pass, which restores the modes as it ends.
        if self._session.patches.active and not in_backward():
            tracer.switch(mode == "on")
            self._enter(mode, tracer.stacked)

    def _enter(self, mode: Mode, stacked: bool) -> None:
        if mode != "on" and self._mode == "on":
            self.tracer.examine()
            self.tracer.forget()
            self._taints.after_gap()
        elif mode == "on" and self._mode == "off":
            lines = self._session.envs.lines
            lines.events_left = max(lines.events_left, _LINE_EVENTS_PER_STRETCH)
        self._mode = mode
        self._wait(mode == "waiting" or (mode == "off" and stacked))

    def _wait(self, waiting: bool) -> None:
        if waiting and self._waiting is None:
            self._waiting = register_module_forward_pre_hook(self._on_forward)
        elif self._waiting is not None and not waiting:
            self._waiting.remove()
            self._waiting = None

    def _on_forward(self, module: Any, inputs: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and (
            torch.is_grad_enabled() or self.tracer.stacked
        ):
            with self._guard:
                if not in_backward():
                    if torch.is_grad_enabled():
                        self.schedule.wake(self.tracer.count)
                    self.resume()

    def _on_progress(self) -> None:
        """Called from inside an operation, now and then."""
        tracer = self.tracer
        if tracer.count >= self._search_at:
            self._search_at = 8 * tracer.count
            self._session.envs.discovery.search()
        mode = self.schedule.mode(
            tracer.count, tracer.count_at_last_graph, tracer.count_at_last_own
        )
        if mode != "on":
            tracer.mute()
            self._enter(mode, stacked=True)

    def _end(self) -> None:
        self.tracer.switch(False)
        self._wait(False)
        self.tracer.forget()
        sites.on_new_function = None

    def _from_outside(self, kind: Kind) -> Birth | None:
        from_env, warned = (
            self._session.incidents.outside_torch,
            self._session.warnings.recent(kind),
        )
        return from_env if from_env and (from_env.kind == kind or not warned) else warned

    def trail_of(self, value: Any, kind: Kind) -> Trail | None:
        """Of a tensor, or of the NumPy array that shares or copied its values."""
        self.tracer.examine()
        for _, leaf in leaves(value, ""):
            if isinstance(leaf, torch.Tensor):
                if trail := self._taints.trail_of(leaf):
                    return trail
            elif trail := self._taints.recently_left():
                return trail
        return None

    def mark(self, value: Any, trail: Trail) -> None:
        for _, leaf in leaves(value, ""):
            if dense(leaf):
                self._taints.mark(leaf, trail)

    def after_backward(self, trace: BackwardTrace, returned: Sequence[Any] | None) -> None:
        """Notes births on the gradients. Whether they matter is seen at the optimiser."""
        with unobserved():
            pairs: list[tuple[torch.Tensor | None, Any]]
            if returned is None:
                pairs = [(leaf, gradient_of(leaf)) for leaf in trace.leaves.values()]
            else:
                pairs = [(None, gradient) for gradient in returned]
            found = [(leaf, gradient) for leaf, gradient in pairs if measurable(gradient)]
            if returned is None and any(leaf.grad is None for leaf in trace.leaves.values()):
                # A hook has taken them, as FSDP does to share them out.
                self.last_gradient_trail = trace.trail_to_any() or self.last_gradient_trail
            if all_finite([gradient for _, gradient in found]):
                return
            for leaf, gradient in found:
                if not gradient.isfinite().all() and (trail := trace.trail_to(leaf)):
                    self._taints.mark(gradient, trail)
                    self.last_gradient_trail = trail
                    self.last_gradient_kind = nonfinite(gradient) or "nan"
