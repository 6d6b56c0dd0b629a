"""The sentinel at each optimiser step, which stops training before the weights are spoiled."""

import math
import threading
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import optimizer as optimizers

from workbench.watching.arrays import kind_of, nonfinite
from workbench.watching.births import Birth, Kind, Trail
from workbench.watching.losses import LossSentinel
from workbench.watching.optimisers import Optimised, gradient_of, step_account
from workbench.watching.options import Stop
from workbench.watching.ranks.replicas import Replicas
from workbench.watching.recorder import Recorder
from workbench.watching.rules.all import Rules
from workbench.watching.sites import here
from workbench.watching.tracing.measure import unobserved
from workbench.watching.tracing.tracing import Tracing

if TYPE_CHECKING:
    from workbench.watching.session import Session


class _Thread(threading.local):
    stepping: Any = None
    """An optimiser's subclass passes the hooks twice when it calls its parent's step."""
    has_closure = False


class StepSentinel:
    def __init__(
        self,
        session: "Session",
        tracing: Tracing,
        rules: Rules,
        recorder: Recorder,
        losses: LossSentinel,
        replicas: Replicas | None,
    ) -> None:
        self._replicas = replicas
        self._session, self._ledger, self._incidents = session, session.ledger, session.incidents
        self._tracing, self._rules, self._recorder, self._losses = tracing, rules, recorder, losses
        self._guard = self._ledger.guard("checking an optimiser step")
        self.optimised: weakref.WeakKeyDictionary[Any, Optimised] = weakref.WeakKeyDictionary()
        self._thread = _Thread()
        patches = session.patches
        patches.later(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        patches.later(optimizers.register_optimizer_step_post_hook(self._after_step).remove)
        patches.later(lambda: [known.farewell.detach() for known in list(self.optimised.values())])

    def _before_step(self, optimiser: Any, args: Any, kwargs: Any) -> None:
        if (
            torch.compiler.is_dynamo_compiling()
            or self._thread.stepping is optimiser
            or self._tracing.blind()
        ):
            return
        stop = False
        with self._guard:
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            skipped = getattr(optimiser, "found_inf", None)  # A fused step skips by itself.
            self._tracing.pause(keep_on=closure is not None)
            with unobserved():
                if skipped is not None and skipped.item():
                    self._tracing.resume()
                    return
                self._thread.stepping, self._thread.has_closure = optimiser, closure is not None
                optimised = self._look(optimiser)
                stop = closure is None and self._judge_gradients(optimised)
        if stop:
            self._stop()

    def _look(self, optimiser: Any) -> Optimised:
        optimised = self.optimised.get(optimiser) or self._meet(optimiser)
        optimised.look_at_gradients(optimiser)
        if self._replicas:
            with self._ledger.guard("fingerprinting the weights"):
                self._replicas.before_step(optimiser, optimised, self._losses.value)
        return optimised

    def _judge_gradients(self, optimised: Optimised) -> bool:
        """Returns whether to stop."""
        step, norm, label = self._ledger.step, optimised.gradient_norm, optimised.site.label
        kind = kind_of(norm)
        self._session.metrics.sample(f"grad_norm@{label}", step, norm)
        self._session.growth.see("the gradient", label, norm, optimised.site)
        statistics = {"step": step, "loss": self._losses.value, "grad_norm": norm, "at": label}
        self._recorder.recent.append(statistics | {"env_steps": self._ledger.env_steps})
        self._recorder.see_layers(
            optimised, step, bool(kind) and not self._incidents.weights_ruined
        )
        if kind is None:
            self._rules.see_step(optimised, self._losses.value, *self._losses.traced)
        elif not self._incidents.weights_ruined:
            self._gradient_spoiled(optimised, kind)
        return kind is not None and not self._session.options.keep_going

    def _meet(self, optimiser: Any) -> Optimised:
        optimised = self.optimised[optimiser] = Optimised(here())
        optimised.farewell = weakref.finalize(optimiser, self._rules.forget, optimised)
        for group in optimiser.param_groups:
            self._rules.stepped.update(dict.fromkeys(group["params"], True))
        self._rules.targets.reconsider()
        return optimised

    def _gradient_spoiled(self, optimised: Optimised, kind: Kind) -> None:
        pairs = zip(optimised.weights, optimised.gradient_sizes(), strict=True)
        spoiled = [weight for weight, size in pairs if size and not math.isfinite(size)]
        trails = [self._tracing.trail_of(gradient_of(weight), kind) for weight in spoiled]
        names = [self._tracing.models.name(weight) for weight in spoiled[:20]]
        trail = next(filter(None, trails), None) or self._tracing.last_gradient_trail
        trail = trail or self._losses.unlocated(
            "backward", kind, self._losses.site, parameters=names
        )
        more = f" and {len(spoiled) - 1:,} more" if len(spoiled) > 1 else ""
        what = f"the gradient of {names[0]}{more}"
        self._incidents.reached(
            what, optimised.site, kind, trail, follows=kind_of(self._losses.value)
        )

    def _after_step(self, optimiser: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or self._thread.stepping is not optimiser:
            return
        self._thread.stepping = None
        stop = False
        with self._guard:
            self._tracing.pause()
            with unobserved():
                stop = self._see_weights(optimiser, self.optimised[optimiser])
        if stop:
            self._stop()
        with self._guard:
            self._ledger.step += 1
            self._losses.after_step()
            self._rules.after_step()
            self._tracing.resume()
        self._session.tick()

    def _see_weights(self, optimiser: Any, optimised: Optimised) -> bool:
        if self._thread.has_closure:  # Only now are there gradients, unless the step cleared them.
            optimised.look_at_gradients(optimiser)
            if 0 < optimised.gradient_norm < math.inf:
                self._judge_gradients(optimised)
        optimised.steps += 1
        if self._replicas:
            self._replicas.after_step(optimised)
        weight = None if self._incidents.weights_ruined else optimised.look_at_weights()
        if weight is None:
            return False
        kind, name = nonfinite(weight) or "nan", self._tracing.models.name(weight)
        inherited = nonfinite(gradient_of(weight))
        if inherited:
            trail = self._tracing.last_gradient_trail or self._losses.unlocated(
                "backward", kind, self._losses.site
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
        self._thread.stepping = None
        self._incidents.stopped()
        raise Stop
