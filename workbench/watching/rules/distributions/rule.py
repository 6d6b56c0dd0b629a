"""Decides when each search of the tape runs, and reports what they find."""

from collections import Counter, deque
from collections.abc import Callable, Hashable
from weakref import WeakKeyDictionary

import numpy as np

from workbench.core.checks import Check
from workbench.core.common_checks import COLLAPSE
from workbench.watching.backends.torch.optimisers import OptimiserRecord
from workbench.watching.backends.torch.tape import Entry, Tape
from workbench.watching.backends.torch.tensors import unobserved
from workbench.watching.events import Backward, EnvStep, Gradients, Operations, TracedUpdate, on
from workbench.watching.learning import accusing
from workbench.watching.learning.blame import Blame
from workbench.watching.learning.reader import StepsLogged
from workbench.watching.learning.trail import Trail
from workbench.watching.rules.distributions import (
    divergence,
    divisor,
    noise,
    normalising,
    paths,
    scores,
    squashing,
)
from workbench.watching.rules.distributions.checks import (
    DENSITY,
    DETACHED,
    DIVISOR,
    KL,
    NOISE,
    Fault,
    Verdicts,
)
from workbench.watching.rules.distributions.flow import AHEAD, Flow
from workbench.watching.rules.gradients import MISSING
from workbench.watching.rules.optimiser.checks import PARAMETERS
from workbench.watching.rules.ratio.rule import RATIO
from workbench.watching.rules.saturation import SATURATED

_Search = Callable[[Flow, Entry], Verdicts]
# Each search, with its check and the operators that it starts from.
_SEARCHES: list[tuple[Check, _Search, set[str]]] = [
    (DENSITY, normalising.follow_normaliser, {*normalising.SOFTMAXES, "sub", "div"}),
    (DENSITY, normalising.judge_binary_logits, {"sigmoid", "binary_cross_entropy_with_logits"}),
    (DENSITY, squashing.judge_scored_point, {"tanh"}),
    (NOISE, noise.follow_noise, noise.DRAWS),
    (KL, divergence.judge_gaussian_kl, {"pow", "square", "mul"}),
    (KL, divergence.judge_sampled_kl, {"exp"}),
    (KL, divergence.judge_categorical_kl, {"sub"}),
]
_STARTS = {name for _, _, names in _SEARCHES for name in names}
_CONSEQUENCES = {
    "axis": (RATIO, MISSING, COLLAPSE),
    **dict.fromkeys(("logits", "gaussian", "joint"), (RATIO,)),
    "probabilities": (RATIO, COLLAPSE),
    "squashing": (RATIO, SATURATED, COLLAPSE),
    "entropy": (COLLAPSE,),
    "detached": (MISSING, PARAMETERS, SATURATED, COLLAPSE),
}
_LOOKS = 2
_MAX_PLACE_IN_LINE = 32


class Distributions(accusing.LearningRule):
    """Searches from each line twice, and then rests until the run is four times as long."""

    checks = (DENSITY, DETACHED, NOISE, KL, DIVISOR)

    def setup(self) -> None:
        self._looks: Counter[Hashable] = Counter()
        self._period = 0
        self._waiting: deque[int] = deque()
        """The indices of entries to search from, once what follows them is on the tape too."""
        self._last_steps: WeakKeyDictionary[OptimiserRecord, int] = WeakKeyDictionary()
        """By optimiser: how many operations had been traced at its last step."""
        self._tape: Tape | None = None
        self._trail: Trail | None = None
        self._numpy_noise = noise.NoiseOutsideTorch()
        self._first_shared: dict[Hashable, tuple[int, int]] = {}
        """By draw: when it was first seen to be shared. One that is not repeated is a constant."""

    def _is_due(self, key: Hashable) -> bool:
        if (period := self.clock.step.bit_length() // 2) != self._period:
            self._period, self._looks = period, Counter()
        self._looks[key] += 1
        return self._looks[key] <= _LOOKS

    @on(Operations)
    def see_operations(self, event: Operations) -> None:
        self._tape, line, place = event.tape, None, 0
        for entry in event.entries:
            if entry.op.name in _STARTS and entry.outputs:
                here = entry.site.key
                line, place = here, min(place + 1, _MAX_PLACE_IN_LINE) if here == line else 0
                if self._is_due((here, place, entry.outputs[0].requires_grad)):
                    self._waiting.append(entry.index)
        self._search(event.tape, event.entries[-1].index - AHEAD)

    @on(Backward)
    def see_backward(self, event: Backward) -> None:
        if self._waiting:
            self._search(event.tape, self._waiting[-1])

    def _search(self, tape: Tape, until: int) -> None:
        flow = Flow(tape)
        while self._waiting and self._waiting[0] <= until:
            if entry := flow.at(self._waiting.popleft()):
                for check, search, names in _SEARCHES:
                    if entry.op.name in names:
                        self._record(check, search(flow, entry))

    @on(StepsLogged)
    def see_trail(self, event: StepsLogged) -> None:
        self._trail = event.trail

    @on(EnvStep)
    def see_actions(self, step: EnvStep) -> None:
        if self._tape is None or not self._tape.entries or type(step.action) is not np.ndarray:
            return
        is_batch = step.action.ndim == 2 and len(step.action) > 1 and step.action.dtype.kind == "f"
        seeks_line = self.is_suspicious and self._trail is not None and self._trail.is_on
        if is_batch and (seeks_line or self._is_due(EnvStep)):
            with unobserved():
                self._record(
                    NOISE, self._numpy_noise.judge(Flow(self._tape), step.action, step.site)
                )

    @on(TracedUpdate)
    def see_update(self, event: TracedUpdate) -> None:
        update, flow = event.update, Flow(event.update.tape)
        if self._is_due(update.site.key):
            self._record(DENSITY, normalising.follow_odd_axes(flow, update))
            self._record(DENSITY, squashing.judge_entropy_terms(flow, update))
            self._record(DENSITY, scores.judge_joint_densities(flow, update))
            self._record(DENSITY, scores.judge_gaussian_terms(flow, update))
            self._record(DENSITY, scores.judge_weighted_picks(flow, update))
        self._record(DIVISOR, divisor.judge_divisors(flow, update))  # Scores tie only at times.

    @on(Gradients)
    def see_step(self, event: Gradients) -> None:
        record, update = event.record, event.update
        since, self._last_steps[record] = self._last_steps.get(record, 0), event.operations
        if update and self._is_due((update.site.key, id(record))):
            verdicts = paths.judge_terms(Flow(update.tape), update, record.weights, since)
            self._record(DETACHED, verdicts)

    def _record(self, check: Check, verdicts: Verdicts) -> None:
        for fault in verdicts:
            self.findings.checked.add(check.code)
            if fault:
                self._report(check, fault)

    def _report(self, check: Check, fault: Fault) -> None:
        key, severity = (fault.slip, (fault.cause or fault.site).key), fault.severity
        now = self.clock.step, self.clock.env_steps
        if check is NOISE and self._first_shared.setdefault(key, now) == now:
            return
        if fault.slip == "joint" and self._has_wrong_ratio():
            severity = "error"  # The rollout scored the action otherwise, so it cannot be meant.
        known = self.findings.get(check, key)
        if fault.locate and self._trail:
            told = fault.slip, fault.message, fault.fix, fault.site, fault.locate, severity
            self.accuse(
                accusing.Fault(check, *told, fault.evidence, (), key), Blame([], self._trail)
            )
        elif known is None or (known.severity, severity) == ("warning", "error"):
            evidence, follow = (
                {"slip": fault.slip} | fault.evidence,
                _CONSEQUENCES.get(fault.slip, ()),
            )
            words = fault.message, fault.fix
            self.report(check, severity, *words, fault.site, evidence, key, explains=follow)

    def _has_wrong_ratio(self) -> bool:
        return any(f.code == RATIO.code and f.severity == "error" for f in self.findings.in_order())
