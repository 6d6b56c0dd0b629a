"""The hook at each backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from workbench.core.common_checks import INF, NAN
from workbench.watching.arrays import kind_of
from workbench.watching.backends.numpy_warnings import NumpyWarnings
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.backward import BackwardTrace, nodes_of
from workbench.watching.backends.torch.glances import Glances
from workbench.watching.backends.torch.optimisers import gradient_of, kind_of_tensor
from workbench.watching.backends.torch.recorder import Recorder
from workbench.watching.backends.torch.tensors import (
    all_finite,
    dense,
    in_backward,
    measurable,
    unobserved,
    values_of,
)
from workbench.watching.backends.torch.tracing import Tracing
from workbench.watching.backends.torch.update import Update
from workbench.watching.context import Context
from workbench.watching.coverage import UNREADABLE
from workbench.watching.events import (
    AfterBackward,
    AfterTracedBackward,
    Backward,
    Measurement,
    Tick,
    TracedUpdate,
)
from workbench.watching.incidents import Incidents, Sink
from workbench.watching.origins import Explanation, Kind, Origin, Stage, Taint
from workbench.watching.sites import Site, here

# A scaler halves its scale at each skipped step. Below 1, overflow is no longer the reason.
_PASSES_WITHOUT_STEP = 16
# The rules get each of a line's first updates. One that was computed from more operations, as a
# minibatch from its whole rollout, counts as several.
_EVERY_UPDATE_UNTIL, _ENTRIES_PER_UPDATE = 40, 1000
# After that, this many operations run between two updates that the rules get, per one in them.
_OPS_PER_EXAMINED = 4


class BackwardHook:
    """Checks each loss for NaN, and emits `Backward` and, in a traced window, `TracedUpdate`."""

    def __init__(
        self,
        context: Context,
        incidents: Incidents,
        warnings: NumpyWarnings,
        tracing: Tracing,
        recorder: Recorder,
        glances: Glances,
    ) -> None:
        self._findings, self._clock, self._emit = (
            context.findings,
            context.clock,
            context.events.emit,
        )
        self._incidents, self._warnings = incidents, warnings
        self._tracing, self._recorder = tracing, recorder
        self._guard = self._findings.guard("checking a loss")
        self._examined: dict[str, tuple[float, int]] = {}
        """By line: how many updates the rules have had, and the operation at which one is due."""
        self.devices: set[str] = set()
        self._glances, glances.on_late_loss = glances, self._see_late_loss
        self._attentive, self._deferred = context.attention.on_updates, context.deferred
        self._can_rest = not private.lacks(private.Feature.TRACING)
        self.came_late = False
        """Whether the latest loss was read only after its backward pass."""
        self.traced: tuple[Update | None, BackwardTrace | None] = None, None
        self._has_scaler = False
        self._unscaled: tuple[Any, Any] | None = None
        self._passes_since_step = 0
        if not private.lacks(private.Feature.BACKWARD):
            context.patches.wrap(torch.autograd, private.RUN_BACKWARD, self._backward)
        context.patches.wrap(torch.amp.GradScaler, "scale", self._scale)

    @property
    def value(self) -> float:
        """Of the latest loss."""
        return self._glances.loss

    @property
    def site(self) -> Site:
        return self._glances.loss_site

    def after_step(self) -> None:
        self._passes_since_step, self.traced = 0, (None, None)
        self._tracing.last_gradient_taint = None
        self._tracing.hindsight.forget()

    def _scale(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        with self._guard:
            self._unscaled = scaled, outputs
            self._has_scaler |= scaler.is_enabled()
            stuck = self._passes_since_step >= _PASSES_WITHOUT_STEP
            if stuck and not self._incidents and scaler.is_enabled() and scaler.get_scale() < 1:
                self._always_skipped()
        return scaled

    def _always_skipped(self) -> None:
        taint = self._tracing.last_gradient_taint or self.unlocated("backward", "nan", self.site)
        what = "the gradient at every step, so the scaler skips them all"
        kind = self._tracing.last_gradient_kind
        self._incidents.reached(Sink.GRADIENT, self.site, kind, taint, what=what)

    def _backward(self, original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        accumulates = kwargs.get("accumulate_grad", True)
        if capture := self._tracing.tracer.capture:
            return capture.backward(partial(original, roots, *args, **kwargs), roots, accumulates)
        if self._can_rest and self._is_usual(roots, accumulates):
            return original(roots, *args, **kwargs)
        seen, trace, site = False, None, Site()
        with self._guard:
            if seen := not in_backward() and self._is_readable(roots, accumulates):
                trace = self._before_backward(roots, accumulates, site := here())
        if not seen:
            return original(roots, *args, **kwargs)
        try:
            gradients = original(roots, *args, **kwargs)
        except BaseException as error:
            with self._guard:
                self._see_anomaly(error, trace)
                self._tracing.resume()
            raise
        finally:
            if trace:
                with self._guard:
                    trace.close()
        with self._guard:
            if trace:
                self._tracing.after_backward(trace, None if accumulates else gradients)
                with unobserved():
                    self._emit(AfterTracedBackward(self.traced[0], trace, accumulates))
            if accumulates:
                self._emit(AfterBackward(roots, site))
            if accumulates and kind_of(self.value):
                self._see_whether_it_shows(roots)
            self._tracing.schedule.on_update(trace is not None)
            self._passes_since_step += 1
            self._tracing.resume()
        self._emit(Tick(trains=True))
        return gradients

    def _is_usual(self, roots: Any, accumulates: bool) -> bool:
        try:
            if not self._tracing.schedule.may_rest(private.next_node_number()) or self._attentive:
                return False
            loss = roots[0] if len(roots) == 1 else None
            if self._unscaled and self._unscaled[0] is loss:
                loss = self._unscaled[1]
            if not self._glances.at_loss(loss, accumulates):
                return False
        except Exception:  # The guard is entered only now, since this runs at every update.
            with self._guard:
                raise
            return False
        self._unscaled = None
        self._passes_since_step += 1
        return True

    def _is_readable(self, roots: Any, accumulates: bool) -> bool:
        if not roots or self._tracing.blind():
            return False
        with unobserved():
            hidden = [root for root in roots if not measurable(values_of(root))]
        # The compiler differentiates made-up tensors, but never accumulates their gradients.
        if accumulates and hidden and isinstance(hidden[0], torch.Tensor) and hidden[0].numel():
            why = f"a loss of type {kind_of_tensor(hidden[0])} cannot be read"
            self._findings.not_checked.setdefault(UNREADABLE.code, why)
        return not hidden

    def _see_whether_it_shows(self, roots: Any) -> None:
        """Scripts and scalers skip a non-finite loss by its gradients."""
        if not (self._incidents.weights_ruined or self._incidents.skips.unnoticed):
            leaves = [node.variable for node in nodes_of(roots) if hasattr(node, "variable")]
            with unobserved():
                gradients = [g for leaf in leaves if (g := gradient_of(leaf)) is not None]
                self._incidents.skips.unnoticed = bool(gradients) and all_finite(gradients)

    def _see_anomaly(self, error: BaseException, trace: BackwardTrace | None) -> None:
        """With `detect_anomaly` on, torch raises at the first NaN, so no optimiser sees it."""
        if "returned nan values" in str(error):
            with unobserved():
                taint = trace and trace.taint_to(None)
            taint = taint or self.unlocated("backward", "nan", self.site)
            follows = bool(kind_of(self.value))
            self._incidents.reached(Sink.GRADIENT, self.site, "nan", taint, follows, "a gradient")

    def _before_backward(self, roots: Any, accumulates: bool, site: Site) -> BackwardTrace | None:
        loss, scaled = roots[0], self._has_scaler
        if self._unscaled and self._unscaled[0] is loss:
            loss, scaled = self._unscaled[1], False
        self._unscaled = None
        if self._deferred:
            with unobserved():
                self._deferred.flush()
        traced, self.came_late = self._tracing.pause(), False
        update, value = None, None
        rollout_steps, tape = self._tracing.schedule.steps_since_update, self._tracing.tracer.tape
        with unobserved():
            self.devices.add(loss.device.type)
            if (values := values_of(loss)) is not None and values.numel() == 1:
                value = self._see_loss(values, site, accumulates)
            self._emit(Backward(value, site, accumulates, scaled, rollout_steps, tape))
            if traced and dense(loss):
                update = self._update_if_due(loss, site, rollout_steps)
            if update and update.entries:  # An untraced loss has none.
                self._emit(TracedUpdate(update))
        trace = (
            BackwardTrace(self._tracing.tracer, roots, self._clock.step, site) if traced else None
        )
        self.traced = update, trace
        return trace

    def _update_if_due(self, loss: torch.Tensor, site: Site, rollout_steps: int) -> Update | None:
        times, due_at = self._examined.get(site.label, (0, 0))
        if self._tracing.wants_rollout:
            times = 0
        tracer = self._tracing.tracer
        long_rollout = rollout_steps and tracer.count >= due_at - _OPS_PER_EXAMINED * 50
        if times >= _EVERY_UPDATE_UNTIL and tracer.count < due_at and not long_rollout:
            return None
        update = Update(tracer.tape, self._tracing.models, loss, site, rollout_steps)
        due_at = tracer.count + _OPS_PER_EXAMINED * len(update.entries)
        self._examined[site.label] = (
            times + max(1, len(update.entries) / _ENTRIES_PER_UPDATE),
            due_at,
        )
        return update

    def _see_late_loss(self, value: float, site: Site, accumulates: bool) -> None:
        self._see_loss(torch.tensor(value), site, accumulates)
        self.came_late = True
        self._emit(Backward(value, site, accumulates, False, 0, self._tracing.tracer.tape))

    def _see_loss(self, loss: torch.Tensor, site: Site, accumulates: bool) -> float:
        value: float = loss.item()
        kind = kind_of(value)
        self._glances.learn_loss(value, site, accumulates)
        if kind or self._incidents:
            self._incidents.skips.see(site.key, kind is None)
        self._findings.checked |= {NAN.code, INF.code}
        if accumulates:
            self._emit(Measurement(f"loss@{site.label}", self._clock.step, value))
        if kind:
            self._recorder.recent.append((self._clock.step, value, None, site, 0))
            taint = self._tracing.taint_of(loss, kind) or self.unlocated("forward", kind, site)
            self._incidents.reached(Sink.LOSS, site, kind, taint)
        return value

    def unlocated(self, stage: Stage, kind: Kind, site: Site, **evidence: Any) -> Taint:
        """A taint with no line, which is all that the hooks know outside a traced window."""
        if in_compiled_code := self._tracing.hindsight.origin(stage, kind):
            return in_compiled_code
        why = {
            "forward": "This was outside a traced window, so the operation is not known.",
            "backward": "The loss was finite. This was outside a traced window, so the "
            "operation is not known.",
        }[stage]
        if warning := self._warnings.recent(kind):
            why += f" {warning.explain().why[:-1]}, at {warning.site.label}."
        explanation = Explanation(why, "", evidence)
        return Taint(Origin(stage, kind, self._clock.step, site, None, lambda: explanation, False))
