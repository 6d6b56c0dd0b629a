"""The sentinels at the loss and the optimiser, which also turn close tracing on and off."""

import math
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import optimizer as optimizers
from torch.utils.weak import WeakIdKeyDictionary

from workbench.watching.arrays import kind_of, nonfinite
from workbench.watching.births import Account, Birth, Kind, Stage, Trail
from workbench.watching.optimisers import Optimised, gradient_of, step_account
from workbench.watching.options import Stop
from workbench.watching.patches import compiling
from workbench.watching.recorder import Recorder
from workbench.watching.rules.all import Rules
from workbench.watching.rules.update import Update
from workbench.watching.sites import Site, calling_frames, here
from workbench.watching.tracing.backward import BackwardTrace
from workbench.watching.tracing.measure import all_finite, capturing, measurable, sizes, unobserved
from workbench.watching.tracing.tracing import Tracing

if TYPE_CHECKING:
    from workbench.watching.session import Session

# A scaler halves its scale at each skipped step. Below 1, overflow is no longer the reason.
_PASSES_WITHOUT_STEP = 16


class _Depth(threading.local):
    backward = 0
    stepping: Any = None


class Training:
    def __init__(self, session: "Session") -> None:
        self._session, self._ledger, self._incidents = session, session.ledger, session.incidents
        self._guard = self._ledger.guard("checking a loss or an optimiser step")
        self.tracing = Tracing(session)
        self.recorder = Recorder(session.writer, self.tracing.models)
        self._optimised: weakref.WeakKeyDictionary[Any, Optimised] = weakref.WeakKeyDictionary()
        self._stepped: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.rules = Rules(session, self.tracing, self._stepped.__contains__)
        self.devices: set[str] = set()
        self._depth = _Depth()
        self._loss: tuple[float, Site] = 0.0, Site()
        self._unscaled: tuple[Any, Any] | None = None
        self._traced: tuple[Update | None, BackwardTrace | None] = None, None
        self._passes_since_step = 0

        patches = session.patches
        patches.wrap(torch.autograd, "_engine_run_backward", self._backward)
        patches.wrap(torch.amp.GradScaler, "scale", self._scale)
        patches.later(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        patches.later(optimizers.register_optimizer_step_post_hook(self._after_step).remove)
        self._incidents.on_first.append(self._save_fault)

    def _save_fault(self, birth: Birth) -> None:
        with self._ledger.guard("saving the flight recorder"), unobserved():
            frames = self._session.crash_frames or calling_frames()
            self.recorder.save_fault(birth, frames, list(self._optimised.values()))

    def _scale(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        with self._guard:
            self._unscaled = scaled, outputs
            stuck = self._passes_since_step >= _PASSES_WITHOUT_STEP
            if stuck and not self._incidents and scaler.is_enabled() and scaler.get_scale() < 1:
                self._always_skipped()
        return scaled

    def _always_skipped(self) -> None:
        trail = self.tracing.last_gradient_trail or self._unlocated(
            "backward", "nan", self._loss[1]
        )
        what = "the gradient at every step, so the scaler skips them all"
        self._incidents.reached(what, self._loss[1], trail.birth.kind, trail)

    def _backward(self, original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        transformed = torch._C._are_functorch_transforms_active()
        if self._depth.backward or transformed or not all(map(measurable, roots)) or self._blind():
            return original(roots, *args, **kwargs)
        accumulates = kwargs.get("accumulate_grad", True)
        trace = None
        with self._guard:
            trace = self._before_backward(roots, accumulates)
        self._depth.backward += 1
        try:
            gradients = original(roots, *args, **kwargs)
        except BaseException:
            self.tracing.resume()
            raise
        finally:
            self._depth.backward -= 1
            if trace:
                trace.close()
        with self._guard:
            if trace:
                self.tracing.after_backward(trace, None if accumulates else gradients)
            self.tracing.schedule.on_update(trace is not None)
            self._passes_since_step += 1
            self.tracing.resume()
        self._session.tick()
        return gradients

    def _blind(self) -> bool:
        if capturing():
            self._ledger.not_checked["watch.cuda-graph"] = "a CUDA graph replays without Python"
        return "watch.cuda-graph" in self._ledger.not_checked and capturing()

    def _before_backward(self, roots: Any, accumulates: bool) -> BackwardTrace | None:
        site, loss = here(), roots[0]
        if self._unscaled and self._unscaled[0] is loss:
            loss = self._unscaled[1]
        self._unscaled = None
        traced = self.tracing.pause()
        update = None
        with unobserved():
            self.devices.add(loss.device.type)
            if loss.numel() == 1:
                self._see_loss(loss, site, accumulates)
            if traced:
                after_rollout = self.tracing.schedule.steps_since_update > 0
                update = self.rules.see_update(loss, site, after_rollout)
        trace = (
            BackwardTrace(self.tracing.tracer, roots, self._ledger.step, site) if traced else None
        )
        self._traced = update, trace
        return trace

    def _see_loss(self, loss: torch.Tensor, site: Site, accumulates: bool) -> None:
        value = loss.item()
        self._loss = value, site
        self._ledger.checked |= {"value.nan", "value.inf"}
        if accumulates:
            self._session.metrics.sample(f"loss@{site.label}", self._ledger.step, value)
        self._session.growth.see("the loss", site.label, value, site)
        if kind := kind_of(value):
            self.recorder.recent.append(
                {"step": self._ledger.step, "loss": value, "at": site.label}
            )
            trail = self.tracing.trail_of(loss, kind) or self._unlocated("forward", kind, site)
            self._incidents.reached("the loss", site, kind, trail)

    def _unlocated(self, stage: Stage, kind: Kind, site: Site, **evidence: Any) -> Trail:
        """All that the sentinels know, outside a traced stretch."""
        why = {
            "forward": "This was outside a traced stretch, so the operation is not known.",
            "backward": "The loss was finite. This was outside a traced stretch, so the "
            "operation is not known.",
        }[stage]
        if warning := self._session.warnings.recent(kind):
            why += f" {warning.account().why[:-1]}, at {warning.site.label}."
        account = Account(why, "", evidence)
        return Trail(Birth(stage, kind, self._ledger.step, site, None, lambda: account, False))

    def _before_step(self, optimiser: Any, args: Any, kwargs: Any) -> None:
        if compiling() or self._depth.stepping is optimiser or self._blind():
            return
        stop = False
        with self._guard:
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            skipped = getattr(optimiser, "found_inf", None)  # A fused step skips by itself.
            self.tracing.pause(keep_on=closure is not None)
            with unobserved():
                if skipped is not None and skipped.item():
                    self.tracing.resume()
                    return
                self._depth.stepping = optimiser
                stop = self._see_gradients(optimiser, judged=closure is None)
        if stop:
            self._stop()

    def _see_gradients(self, optimiser: Any, judged: bool) -> bool:
        """Returns whether to stop. With a closure, the gradients are yet to be computed."""
        optimised = self._optimised.get(optimiser) or self._meet(optimiser)
        optimised.look_at_gradients(optimiser)
        if not self._incidents.weights_ruined:
            optimised.back_up()
        if not judged:
            return False
        step, norm, label = self._ledger.step, optimised.gradient_norm, optimised.site.label
        kind = kind_of(norm)
        self._session.metrics.sample(f"grad_norm@{label}", step, norm)
        self._session.growth.see("the gradient", label, norm, optimised.site)
        statistics = {"step": step, "loss": self._loss[0], "grad_norm": norm, "at": label}
        self.recorder.recent.append(statistics | {"env_steps": self._ledger.env_steps})
        self.recorder.see_layers(optimised, step, bool(kind) and not self._incidents.weights_ruined)
        if kind is None:
            self.rules.see_step(optimised, self._loss[0], *self._traced)
        elif not self._incidents.weights_ruined:
            self._gradient_spoiled(optimised, kind)
        return kind is not None and not self._session.options.keep_going

    def _meet(self, optimiser: Any) -> Optimised:
        optimised = self._optimised[optimiser] = Optimised(here())
        weakref.finalize(optimiser, self.rules.forget, optimised).atexit = False
        for group in optimiser.param_groups:
            self._stepped.update(dict.fromkeys(group["params"], True))
        self.rules.targets.reconsider()
        return optimised

    def _gradient_spoiled(self, optimised: Optimised, kind: Kind) -> None:
        pairs = zip(optimised.weights, optimised.gradient_sizes, strict=True)
        spoiled = [weight for weight, size in pairs if size and not math.isfinite(size)]
        trails = [self.tracing.trail_of(gradient_of(weight), kind) for weight in spoiled]
        names = [self.tracing.models.name(weight) for weight in spoiled[:20]]
        trail = next(filter(None, trails), None) or self.tracing.last_gradient_trail
        trail = trail or self._unlocated("backward", kind, self._loss[1], parameters=names)
        more = f" and {len(spoiled) - 1:,} more" if len(spoiled) > 1 else ""
        what = f"the gradient of {names[0]}{more}"
        self._incidents.reached(what, optimised.site, kind, trail, follows=kind_of(self._loss[0]))

    def _after_step(self, optimiser: Any, args: Any, kwargs: Any) -> None:
        if compiling() or self._depth.stepping is not optimiser:
            return
        self._depth.stepping = None
        stop = False
        with self._guard:
            self.tracing.pause()
            with unobserved():
                stop = self._see_weights(optimiser, self._optimised[optimiser])
        if stop:
            self._stop()
        with self._guard:
            self._ledger.step += 1
            self._passes_since_step, self._traced = 0, (None, None)
            self.tracing.last_gradient_trail = None
            self.rules.after_step()
            self.tracing.resume()
        self._session.tick()

    def _see_weights(self, optimiser: Any, optimised: Optimised) -> bool:
        optimised.steps += 1
        if self._incidents.weights_ruined or all_finite(optimised.weights):
            return False
        found = zip(optimised.weights, sizes(optimised.weights), strict=True)
        weight = next((w for w, size in found if not math.isfinite(size)), None)
        before = optimised.backed_up().get(id(weight))
        # An infinite weight that was so before the step is a mask, or a bound.
        if weight is None or (
            before is not None and nonfinite(before) == nonfinite(weight) == "inf"
        ):
            return False
        kind, name = nonfinite(weight) or "nan", self.tracing.models.name(weight)
        inherited = nonfinite(gradient_of(weight))
        if inherited:
            trail = self.tracing.last_gradient_trail or self._unlocated(
                "backward", kind, self._loss[1]
            )
        else:
            account = step_account(optimiser, weight, name, kind)
            op = f"{type(optimiser).__name__}.step"
            trail = Trail(Birth("optimizer", kind, self._ledger.step, here(), op, lambda: account))
        self._incidents.reached(f"the weights ({name})", here(), kind, trail, follows=inherited)
        if not self._session.options.keep_going and optimised.take_back():
            return True
        self._incidents.weights_ruined = True
        return not self._session.options.keep_going

    def _stop(self) -> None:
        self._depth.stepping = None
        self._incidents.stopped()
        raise Stop
