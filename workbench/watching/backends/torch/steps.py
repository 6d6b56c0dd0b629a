"""The hook at each optimiser step, which takes back a step that spoils the weights.

A non-finite gradient is no reason to stop: the optimiser or one of its hooks may yet skip or
clean it. So the step is allowed, and judged by what it did.
"""

import math
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import optimizer as optimizers

from workbench.core.common_checks import INF, NAN
from workbench.runs.verdict import Doubt
from workbench.watching.arrays import kind_of, nonfinite, offending
from workbench.watching.attention import STRIDE
from workbench.watching.backends.torch.glances import Glances
from workbench.watching.backends.torch.losses import BackwardHook
from workbench.watching.backends.torch.networks import NetworkScan
from workbench.watching.backends.torch.optimisers import (
    Change,
    OptimiserRecord,
    explain_step,
    gradient_of,
    kind_of_tensor,
    weights_of,
)
from workbench.watching.backends.torch.recorder import Recorder
from workbench.watching.backends.torch.tensors import stacked_norms, unobserved
from workbench.watching.backends.torch.tracing import Tracing
from workbench.watching.context import Context
from workbench.watching.coverage import UNREADABLE
from workbench.watching.events import (
    AfterStep,
    BeforeStep,
    Gradients,
    Measurement,
    OptimiserDropped,
    Tick,
)
from workbench.watching.incidents import MOST_IN_A_ROW, Incidents, Sink
from workbench.watching.origins import Explanation, Kind, Origin, Taint
from workbench.watching.sites import Site, here
from workbench.watching.stopping import Stopper


class _BadGradient(NamedTuple):
    """A non-finite gradient, as it came to the optimiser."""

    what: str
    site: Site
    kind: Kind
    taint: Taint
    follows: bool
    """Whether the loss was not finite either."""


@dataclass
class _Step:
    """An optimiser's step that is under way."""

    optimiser: Any
    record: OptimiserRecord
    caller: FrameType
    """Torch's frame that calls the hooks before and after it."""
    has_closure: bool
    bad: _BadGradient | None = None
    is_close: bool = True
    """Whether its gradients are looked at closely, and not only by their norm."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.steps: list[_Step] = []
        """Those under way, outermost first: one optimiser's step may call another's."""
        self.resting: OptimiserRecord | None = None
        """That of the latest step to begin, if it cannot spoil the weights."""


class StepHooks:
    """Checks gradients and weights around each step, and emits the optimisers' events."""

    def __init__(
        self,
        context: Context,
        incidents: Incidents,
        stopper: Stopper,
        tracing: Tracing,
        recorder: Recorder,
        losses: BackwardHook,
        networks: NetworkScan,
        glances: Glances,
    ) -> None:
        self._findings, self._clock, self._emit = (
            context.findings,
            context.clock,
            context.events.emit,
        )
        self._keep_going = context.options.keep_going
        self._incidents, self._stopper, self._networks = incidents, stopper, networks
        self._tracing, self._tracer = tracing, tracing.tracer
        self._recorder, self._losses, self._glances = recorder, losses, glances
        self._attention, self._deferred = context.attention, context.deferred
        self._guard = self._findings.guard("checking an optimiser step")
        self._records: weakref.WeakKeyDictionary[Any, OptimiserRecord] = weakref.WeakKeyDictionary()
        self._skipping: dict[OptimiserRecord, tuple[int, _BadGradient]] = {}
        """How many steps in a row each optimiser has skipped, and why the first."""
        self._thread = _Thread()
        patches = context.patches
        patches.later(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        self._post_hook = optimizers.register_optimizer_step_post_hook(self._after_step)
        patches.later(self._post_hook.remove)
        patches.later(lambda: [record.finaliser.detach() for record in self.records])

    @property
    def records(self) -> list[OptimiserRecord]:
        return list(self._records.values())

    def records_of(self, optimisers: list[Any]) -> list[OptimiserRecord]:
        """Takes weak references."""
        return [record for each in optimisers if (o := each()) and (record := self._records.get(o))]

    @property
    def is_under_way(self) -> bool:
        """Whether this thread is in a step that has no closure."""
        thread = self._thread
        if not thread.steps or thread.steps[-1].has_closure:
            return thread.resting is not None
        frames = traceback.walk_stack(sys._getframe())  # The step may have raised.
        return any(frame is thread.steps[-1].caller for frame, _ in frames)

    def around(self, optimisers: list[Any], run: Callable[[], Any]) -> Any:
        """Checks the steps that `run` takes without calling the optimisers' hooks."""
        if not optimisers:
            return run()
        *others, optimiser = optimisers
        self._before_step(optimiser, (optimiser,), {})
        result = self.around(others, run)
        self._after_step(optimiser, (optimiser,), {})
        return result

    def around_replay(self, counts: dict[Any, int], run: Callable[[], None]) -> None:
        """Checks a replay that makes its own gradients, and steps each optimiser so many times.

        Nothing can be known before it, so the weights are copied then, and read after it.
        """
        self._stopper.follow()
        steps, is_close = [], bool(self._attention.on_updates) or not self._findings.trained
        with self._guard:
            self._tracing.pause()
            with unobserved():
                known = {optimiser: self._records.get(optimiser) for optimiser in counts}
                is_close |= any(not r or r.steps >= r.look_at for r in known.values())
                for optimiser, record in known.items():
                    record = self._look(optimiser) if is_close or not record else record
                    if not self._incidents.weights_ruined:
                        record.back_up(optimiser, in_danger=False)
                    steps.append(_Step(optimiser, record, sys._getframe(), has_closure=True))
        run()
        with self._guard, unobserved():
            is_close |= not self._are_finite([v for step in steps for v in step.record.values])
        try:
            for step in steps:
                self._end_replayed(step, counts[step.optimiser], is_close)
        except BaseException:  # Training is stopped, and one step of several has been taken back.
            with self._guard, unobserved():
                for step in steps:
                    step.record.take_back(step.optimiser)
            raise

    def _are_finite(self, weights: list[torch.Tensor]) -> bool:
        """A replay's one wait, which also brings its losses and the environments' steps."""
        found: list[Any] = []
        if weights:
            self._deferred.read(stacked_norms(weights).sum(), found.append)
        self._deferred.flush()
        return all(map(math.isfinite, found))

    def _end_replayed(self, step: _Step, count: int, is_close: bool) -> None:
        if is_close:
            step.record.look_at = step.record.steps + STRIDE
            self._end(step)
        step.record.steps += count - is_close
        self._clock.step += count - is_close
        self._losses.after_step()

    def finish(self) -> None:
        for bad in self._stuck():
            self._report(bad)

    def foresee(self) -> None:
        for bad in self._stuck():
            self._incidents.foresee(Sink.GRADIENT, bad.site, bad.kind, bad.taint, bad.what)

    def _stuck(self) -> Iterator[_BadGradient]:
        for count, bad in list(self._skipping.values()):
            if count >= MOST_IN_A_ROW:
                what = f"{bad.what} at each of the last {count:,} steps, which were all skipped"
                yield bad._replace(what=what)

    def _report(self, bad: _BadGradient) -> None:
        self._incidents.reached(Sink.GRADIENT, bad.site, bad.kind, bad.taint, bad.follows, bad.what)

    def _before_step(self, optimiser: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        if (capture := self._tracer.capture) and capture.is_here:
            capture.begin_step(optimiser)
            return
        self._stopper.follow()
        thread = self._thread
        thread.resting = None
        if not (self._attention.on_updates or thread.steps or kwargs) and len(args) == 1:
            try:
                if habit := self._glances.at_step(optimiser):
                    if habit.is_safe:
                        thread.resting = habit.record
                    else:
                        with unobserved():
                            step = _Step(optimiser, habit.record, sys._getframe(1), False)
                            self._begin(step, with_gradients=False)
                    return
            except Exception:  # The guard is entered only now, since this runs at every step.
                with self._guard:
                    raise
        with self._guard:
            if self._tracing.blind():
                return
            caller = sys._getframe(1)
            if self._thread.steps and self._is_nested(optimiser, caller):
                return
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            skipped = getattr(optimiser, "found_inf", None)  # A fused step skips by itself.
            self._tracing.pause(keep_on=callable(closure))
            with unobserved():
                self._deferred.flush()
                if skipped is not None and skipped.item():
                    self._tracing.resume()
                    return
                step = _Step(optimiser, self._look(optimiser), caller, callable(closure))
                self._begin(step, with_gradients=not step.has_closure)

    def _is_nested(self, optimiser: Any, caller: FrameType) -> bool:
        """Whether a subclass or a wrapper is stepping these weights, and has the last word."""
        stack, frame = set(), caller.f_back
        while frame is not None:
            stack.add(frame)
            frame = frame.f_back
        steps = self._thread.steps
        steps[:] = [step for step in steps if step.caller in stack]  # The others raised.
        covered = {id(weight) for step in steps for weight in weights_of(step.optimiser)}
        return bool(steps) and covered.issuperset(map(id, weights_of(optimiser)))

    def _begin(self, step: _Step, with_gradients: bool) -> None:
        hooks = self._post_hook.hooks_dict_ref()
        if hooks and next(reversed(hooks)) != self._post_hook.id:
            hooks.move_to_end(self._post_hook.id)  # The script's own may yet mend the weights.
        step.is_close = with_gradients or step.has_closure
        if with_gradients:
            step.bad = self._see_gradients(step.record)
        if not self._incidents.weights_ruined:
            step.record.back_up(step.optimiser, in_danger=step.bad is not None)
        self._thread.steps.append(step)

    def _look(self, optimiser: Any) -> OptimiserRecord:
        record = self._records.get(optimiser) or self._new_record(optimiser)
        record.look_at_gradients(optimiser)
        self._emit(BeforeStep(optimiser, record, self._losses.value))
        return record

    def _new_record(self, optimiser: Any) -> OptimiserRecord:
        record = self._records[optimiser] = OptimiserRecord(here())
        record.finaliser = weakref.finalize(optimiser, self._dropped, record)
        self._tracing.models.stepped.update(dict.fromkeys(weights_of(optimiser), True))
        self._networks.follow_optimiser(optimiser, record)
        return record

    def _dropped(self, record: OptimiserRecord) -> None:
        self._glances.forget(record)
        with unobserved():
            self._emit(OptimiserDropped(record))

    def _emit_gradients(self, record: OptimiserRecord) -> None:
        models, operations = self._tracing.models, self._tracing.tracer.count
        models.see_gradients(record)
        self._emit(Gradients(record, self._losses.value, models, operations, *self._losses.traced))

    def _see_gradients(self, record: OptimiserRecord) -> _BadGradient | None:
        step, norm, label = self._clock.step, record.gradient_norm, record.site.label
        kind = kind_of(norm)
        if record.unreadable is not None:
            self._cannot_read(record.unreadable)
            if not record.has_gradients:
                return None
        self._emit(Measurement(f"grad_norm@{label}", step, norm))
        loss = self._losses.value
        self._recorder.recent.append((step, loss, norm, record.site, self._clock.env_steps))
        if self._losses.came_late and kind_of(loss) and norm and not kind:
            self._incidents.skips.unnoticed = True
        self._recorder.see_layers(record, step, bool(kind) and not self._incidents.weights_ruined)
        if kind is None:
            self._emit_gradients(record)
        return self._describe(record, kind) if kind and not self._incidents.weights_ruined else None

    def _cannot_read(self, tensor: torch.Tensor) -> None:
        if UNREADABLE.code not in self._findings.doubts:
            why = (
                f"Weights or gradients of type {kind_of_tensor(tensor)} cannot be read, so they "
                "were not checked. Run once with ordinary tensors in their place."
            )
            self._findings.doubts[UNREADABLE.code] = Doubt(UNREADABLE.code, why)
            self._findings.not_checked[UNREADABLE.code] = why

    def _describe(self, record: OptimiserRecord, kind: Kind) -> _BadGradient:
        pairs = zip(record.weights, record.gradient_sizes(), strict=True)
        spoiled = [weight for weight, size in pairs if size and not math.isfinite(size)]
        taints = [self._tracing.taint_of(gradient_of(weight), kind) for weight in spoiled]
        names = [self._tracing.models.name(weight) for weight in spoiled[:20]]
        taint = next(filter(None, taints), None) or self._tracing.last_gradient_taint
        taint = taint or self._losses.unlocated(
            "backward", kind, self._losses.site, parameters=names
        )
        more = f" and {len(spoiled) - 1:,} more" if len(spoiled) > 1 else ""
        what = f"the gradient of {names[0]}{more}" if names else "the gradient"
        return _BadGradient(what, record.site, kind, taint, bool(kind_of(self._losses.value)))

    def _after_step(self, optimiser: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        if (capture := self._tracer.capture) and capture.is_here:
            capture.end_step()
            return
        thread = self._thread
        if record := thread.resting:
            thread.resting = None
            self._glances.after_step(record)
            self._losses.after_step()
            if self._attention.tick_is_due():
                self._emit(Tick(trains=True))
            return
        steps, caller = thread.steps, sys._getframe(1)
        step = next((step for step in steps if step.caller is caller), None)
        if step is None:
            return
        steps[:] = [other for other in steps if other is not step]
        self._end(step)

    def _end(self, step: _Step) -> None:
        stop = False
        with self._guard:
            self._tracing.pause()
            with unobserved():
                stop = self._see_weights(step) and not self._keep_going
                step.record.end_step()
                if step.is_close and not (step.bad or step.has_closure):
                    self._glances.learn_step(step.optimiser, step.record)
        if stop:
            with self._guard:
                self._incidents.stopped()
            self._stopper.stop()
        with self._guard:
            self._networks.after_step()
            self._clock.step += 1
            self._losses.after_step()
            with unobserved():
                self._emit(AfterStep(step.record))
            self._tracing.resume()
        self._emit(Tick(trains=True))

    def _see_weights(self, step: _Step) -> bool:
        """Returns whether the step spoiled them."""
        record = step.record
        if step.has_closure:  # Only now are there gradients, unless the step cleared them.
            record.look_at_gradients(step.optimiser)
            if record.gradient_norm or record.unreadable is not None:
                step.bad = self._see_gradients(record)
        record.steps += 1
        if self._incidents.weights_ruined:
            return not math.isfinite(record.gradient_norm)
        in_doubt = step.bad is not None or not self._findings.trained
        applied = not in_doubt or (bool(record.weights) and record.has_moved())
        if applied and not self._findings.trained:
            self._findings.trained = True
            self._findings.checked |= {NAN.code, INF.code}
        for change in sorted(record.changes(), key=lambda change: not change.by_step):
            if self._spoils(step, change):
                self._undo(step, complete=change.by_step)
                return True
        if step.bad:
            self._see_survival(step, step.bad, applied)
        elif self._skipping:
            self._skipping.pop(record, None)
        self._recorder.weights.keep_buffers()
        return False

    def _spoils(self, step: _Step, change: Change) -> bool:
        """Reports the non-finite weight, and returns whether training is lost by it."""
        if step.bad:
            self._report(step.bad)
            if not self._keep_going:
                return True
        kind, name = nonfinite(change.values) or "nan", self._tracing.models.name(change.weight)
        if step.bad:
            taint = step.bad.taint
        elif change.by_step:
            explanation = explain_step(step.optimiser, change, name, kind)
            if explanation is None:
                return False
            op = f"{type(step.optimiser).__name__}.step"
            taint = Taint(
                Origin("optimizer", kind, self._clock.step, here(), op, lambda: explanation)
            )
        else:
            taint = self._tracing.taint_of(change.values, kind) or self._found(change, name)
        what = f"the weights ({name})"
        self._incidents.reached(Sink.WEIGHTS, here(), kind, taint, step.bad is not None, what)
        return change.by_step or step.bad is not None

    def _found(self, change: Change, name: str | None) -> Taint:
        why = f"{name} held it before this step, so other code than the optimiser wrote it."
        fix = "Look at what loads, copies or edits these weights."

        def explain() -> Explanation:
            return Explanation(why, fix, {"parameter": name} | offending(change.values, "nan"))

        return Taint(Origin("optimizer", "nan", self._clock.step, here(), None, explain, False))

    def _undo(self, step: _Step, complete: bool) -> None:
        """Unless `complete`, the weights were spoiled before the step."""
        undone = not self._keep_going and step.record.take_back(step.optimiser)
        self._incidents.weights_ruined = not (undone and complete)
        with self._findings.guard("saving the flight recorder"):
            self._incidents.remark(self._recorder.save_weights(self.records))
            if undone:
                self._recorder.weights.restore_buffers()

    def _see_survival(self, step: _Step, bad: _BadGradient, applied: bool) -> None:
        """The gradient was not finite, yet the weights are: it was skipped, cleaned or stored."""
        record = step.record
        if names := record.spoiled_state(step.optimiser):
            what = f"the optimiser's state ({', '.join(names)})"
            self._report(bad)
            self._incidents.reached(Sink.OPTIMISER, bad.site, bad.kind, bad.taint, True, what)
        count, first = self._skipping.pop(record, (0, bad))
        if not applied:
            self._skipping[record] = count + 1, first
            return
        record.look_at_gradients(step.optimiser)
        if record.has_gradients and math.isfinite(record.gradient_norm):
            self._emit_gradients(record)
