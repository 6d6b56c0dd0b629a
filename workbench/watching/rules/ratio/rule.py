"""Finds a probability ratio that is not 1, although no weight has changed since the rollout."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from workbench.core.checks import Check
from workbench.core.findings import Severity
from workbench.watching.backends.torch.optimisers import OptimiserRecord
from workbench.watching.backends.torch.tape import Entry
from workbench.watching.backends.torch.tensors import measurable, sizes
from workbench.watching.backends.torch.update import Update, is_copy, is_weight
from workbench.watching.events import (
    AfterTracedBackward,
    Gradients,
    Operations,
    OptimiserDropped,
    RandomOperation,
    TorchLoaded,
    TracedUpdate,
    on,
)
from workbench.watching.rule import Rule
from workbench.watching.rules.ratio.counting import Counting
from workbench.watching.rules.ratio.designs import Design, explain, jitters_in
from workbench.watching.rules.ratio.finding import (
    Pass,
    ProbabilityRatio,
    pass_behind,
    ratios_in,
)
from workbench.watching.rules.ratio.normalisers import Normaliser, Normalisers, same_state
from workbench.watching.rules.ratio.rescoring import BATCH_NORMS, Changes, Rescoring
from workbench.watching.sites import Site

RATIO = Check(
    code="ppo.ratio",
    severities=("error", "warning", "note"),
    commands=("watch",),
    summary="The probability ratio is not 1 before any weight has changed.",
    explanation="""
        The rollout and the update then do not score the same action under the same distribution:
        a mask, a clip, dropout or a temperature differs, or the stored values are stale. It must be
        off by 0.02 nats for one sample that moves the loss, or by 5·10⁻⁵ for the median (3·10⁻³
        with TF32). In a library, or with dropout, the finding blames your line that causes it.

        The ratio may be computed in pieces: by rows or chunks, masked, summed or averaged over a
        sequence, or through a custom autograd function. While gradients accumulate, each loss
        before the first step is judged.

        It is an error when the ratio is clipped about 1, and the rollout is seen to have run the
        same weights or a copy. Otherwise it is a warning. It is judged again at the policy's first
        update after later rollouts; a script without an environment has a rollout when torch
        samples new actions. If it was right at first and then differs:

        - A clipped ratio is a warning: old values or an old copy of the policy are stale, or the
          actor lags.
        - If it is exactly 1 for a tenth of the second rollout's batch or more, samples are
          replayed. That is a note, and the ratio is listed as not checked.
        - One that is not clipped about 1, as V-trace's weights, is listed as not checked.

        A running observation normaliser (skrl, rl_games) and noise added to the mean (RPO) move the
        ratio on purpose. So it is computed again, with the rollout's statistics and without noise:

        - If it is then 1, there is a note, with `evidence.normaliser` or `evidence.jitter`.
        - If not, the error gives the figures that are left.
        - It cannot be known if the statistics moved at each step of a rollout of over 128 steps (64
          in NumPy), if the rollout had such noise too, or if the pass is too large for the tape.
          That is a note, and the ratio is listed as not checked.

        A normaliser is a shift or scale per feature on the way into a layer; any elementwise
        function may follow it. One that works in NumPy is found among the script's variables, as a
        mean and a variance or deviation, if torch draws the actions and only a clamp, symlog, tanh
        or asinh follows it. Statistics of the batch alone are an error, and so are a rollout's that
        never follow the update's.
    """,
    bad="""
        acting = Categorical(logits=policy(obs).masked_fill(~legal, -1e9))
        learning = Categorical(logits=policy(obs))
    """,
    good="""
        acting = Categorical(logits=policy(obs).masked_fill(~legal, -1e9))
        learning = Categorical(logits=policy(obs).masked_fill(~legal, -1e9))
    """,
    unchecked="no probability ratio was seen at the first update after a rollout",
    matters_with="ratio",
)

# In nats, beyond rounding: for any one sample, and for the median sample.
ANY_SAMPLE, MEDIAN_SAMPLE = 0.02, 5e-5
_MEDIAN_WITH_TF32 = 3e-3
_NOISY = {"bernoulli": "dropout", "native_dropout": "dropout", "rrelu_with_noise": "RReLU"}
_DENSITIES = {"_log_softmax", "_softmax", "logsumexp", "log", "pow", "nll_loss_forward", "log1p"}
_ACTION_DRAWS = {"multinomial", "normal", "bernoulli"}
_HALVES = (torch.float16, torch.bfloat16)
_FIRST_UPDATES = 64
# A batch in which this share has a ratio of exactly 1 mixes the last rollout with older ones.
_FRESH_SHARE = 0.1
_OFF_POLICY = "later updates use samples of older weights, whose ratio need not be 1"


class _Opening(NamedTuple):
    """The first loss after a rollout. More may follow before a step, as gradients accumulate."""

    time: tuple[int, int]
    sizes: list[float]
    """Of the weights, which show an update that is written by hand."""
    severity: Severity


class Ratio(Rule):
    """Finds the ratio in each traced update, and judges it at the first update after a rollout."""

    checks = (RATIO,)

    def setup(self) -> None:
        self._normalisers = Normalisers(self.clock)
        self._last_steps: dict[OptimiserRecord, tuple[int, int]] = {}
        """By optimiser: the environment's steps and the traced operations before its last step."""
        self._first_states: dict[Any, tuple[int, Changes]] = {}
        """By ratio: its index on the tape, and the statistics of its first rollout."""
        self._in_variables: set[Any] = set()
        """The ratios whose normaliser works outside the tape."""
        self._first_draws: dict[Any, int] = {}
        self._draws_in_rollouts: dict[Any, bool] = {}
        self._first_uses: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._half_precision: Site | None = None
        self._dropout: Site | None = None
        self._matches: dict[Any, int] = {}
        """By ratio: after how many rollouts it was 1, or differed by design."""
        self._off_policy: set[Any] = set()
        """The ratios that are no longer judged."""
        self._openings: dict[Any, _Opening] = {}
        self._updates = 0
        self._waiting: list[Callable[[], None]] = []

    @on(TorchLoaded)
    def see_torch(self, event: TorchLoaded) -> None:
        self._forward_of = event.tracing.tracer.forward_of

    @on(Gradients)
    def see_step(self, event: Gradients) -> None:
        self._last_steps[event.record] = self.clock.env_steps, event.operations

    @on(OptimiserDropped)
    def forget(self, event: OptimiserDropped) -> None:
        self._last_steps.pop(event.record, None)

    @on(RandomOperation)
    def see_draw(self, event: RandomOperation) -> None:
        entry = event.entry
        self._first_draws.setdefault(entry.site.key, entry.index)
        self._normalisers.see_draw(entry)

    @on(Operations)
    def see_operations(self, event: Operations) -> None:
        """Notes what the first rollout ran, which may be off the tape by the first update."""
        if self._matches or self._updates < _FIRST_UPDATES:
            self._normalisers.see_entries(event.tape, event.entries)
        for entry in event.entries if self._updates < _FIRST_UPDATES and not self._matches else ():
            for value in entry.args:
                if type(value) is torch.nn.Parameter and not entry.op.writes:
                    if entry.op.name != "detach" and value not in self._first_uses:
                        self._first_uses[value] = entry.index
                    if entry.outputs and entry.outputs[0].dtype in _HALVES:
                        self._half_precision = entry.site
            if entry.op.name in _NOISY and entry.site.through:
                self._dropout = entry.site

    @on(TracedUpdate)
    def see_update(self, event: TracedUpdate) -> None:
        update = event.update
        self._updates += 1
        for ratio in ratios_in(update):
            key = ratio.entry.site.key
            known = self.findings.get(RATIO, key)
            if (known and known.severity != "note") or key in self._off_policy:
                continue
            behind = pass_behind(update, ratio, self._forward_of)
            if not behind.entries:
                continue
            if key in self._first_states:
                self._see_whether_left_behind(update, ratio, behind.entries)
            if severity := self._is_due(update, ratio, behind):
                counting = Counting(update, ratio)
                judge = partial(self._judge, update, ratio, behind.entries, severity, counting)
                self._waiting.append(judge)

    def _is_due(self, update: Update, ratio: ProbabilityRatio, behind: Pass) -> Severity | None:
        """The severity of a fault, if the ratio must be 1 in this loss."""
        key, time = ratio.entry.site.key, (self.clock.step, self.clock.env_steps)
        readable = list(filter(measurable, behind.weights))
        opening = self._openings.pop(key, None)
        if opening and opening.time == time and readable and opening.sizes == sizes(readable):
            self._openings[key], self._matches[key] = opening, 0
            return opening.severity
        if key in self._matches and not self._follows_rollout(update, ratio, behind.weights):
            return None
        severity = self._severity(update, ratio, behind, key)
        # A later rollout's batches may be replayed, so only its first loss is judged.
        if not self._matches.setdefault(key, 0) and severity:
            self._openings[key] = _Opening(time, sizes(readable), severity)
        return severity

    @on(AfterTracedBackward)
    def judge_waiting(self, event: AfterTracedBackward) -> None:
        waiting, self._waiting = self._waiting, []
        for judge in waiting:
            judge()
        if self._matches:
            self._normalisers.reads_left = math.inf if self._in_variables else 0

    def _last_step(self, weights: list[torch.Tensor]) -> tuple[int, int] | None:
        ids = set(map(id, weights))
        steps = list(self._last_steps.items())
        own = (step for record, step in steps if not ids.isdisjoint(map(id, record.weights)))
        return max(own, default=None)

    def _is_rescored(self, update: Update, ratio: ProbabilityRatio, behind: Pass) -> bool:
        """Whether all these weights gave the old values since their last step. Without an
        environment, that shows the first rollout of a model that was trained in another way before.
        """
        step = None if self.clock.env_steps else self._last_step(behind.weights)
        if step is None:
            return False
        ids = set(map(id, behind.weights))
        entries = (e for side in ratio.old for e in update.tape.ancestry(side) if not e.op.writes)
        reads = [(e.index, id(t)) for e in entries for t in e.inputs if id(t) in ids]
        return {each for _, each in reads} == ids and min(reads)[0] >= step[1]

    def _follows_rollout(
        self, update: Update, ratio: ProbabilityRatio, weights: list[torch.Tensor]
    ) -> bool:
        """Whether the policy has acted since its weights last changed. A critic may have learnt in
        between. Without an environment, the actions that are scored must be drawn since then.
        """
        if update.rollout_steps:
            return True
        if (step := self._last_step(weights)) is None:
            return False
        env_steps, operations = step
        if self.clock.env_steps:
            return self.clock.env_steps > env_steps
        tape = update.tape
        for entry in tape.ancestry(ratio.new[0]):
            if entry.op.name in _ACTION_DRAWS and any(
                is_weight(read)
                for given in entry.inputs
                for earlier in tape.ancestry(given, entry.index)
                for read in earlier.inputs
            ):
                return entry.index >= operations  # It is the oldest draw.
        return False

    def _judge(
        self,
        update: Update,
        ratio: ProbabilityRatio,
        path: list[Entry],
        severity: Severity,
        counting: Counting,
    ) -> None:
        """Only samples that move the loss count: padding is masked out after the ratio."""
        key, counted = ratio.entry.site.key, counting.counted()
        known = self.findings.get(RATIO, key)
        if (known and known.severity != "note") or key in self._off_policy:
            return
        rescoring = Rescoring(update, [piece.value for piece in ratio.pieces], counted)
        gap = rescoring.gap
        if not len(gap) or gap.isnan().any():
            self._matches[key] += 1
            return
        differs = partial(_differs, ratio=ratio, path=path)
        if not differs(gap):
            self._matches[key] += 1
            if not self._off_policy:
                self.mark_checked()
            return
        steps = update.rollout_steps
        on_tape = self._normalisers.on_tape(update.tape, path, steps)
        guesses = self._normalisers.in_variables(update.tape, path, steps)
        jitters = jitters_in(update, rescoring.entries, partial(self._drew_before, path[0].index))
        design = explain(rescoring, on_tape, guesses, jitters, differs)
        if design.outcome == "explains" or (
            design.outcome == "may explain" and not self._random_layer(update, path)
        ):
            self._excuse(update, ratio, gap, design)
            return
        if (
            known
            and "normaliser" in known.evidence
            and not self._normalisers.saw(update.tape, path, steps)
        ):
            return  # Too little of this later rollout was traced to say.
        if self._matches[key] and not ratio.clipped:
            self._stop_judging(key)  # An importance weight allows for an actor that lags.
            return
        if self._matches[key] == 1 and not known and _is_partly_fresh(ratio, gap, counted):
            self._stop_judging(key)
            self._note_replay(ratio, gap)
            return
        if not ratio.clipped:
            severity = "warning"  # as in an importance weight
        self.mark_checked()
        self.findings.not_checked.pop(RATIO.code, None)
        self._report(update, ratio, path, design, severity)

    def _stop_judging(self, key: Any) -> None:
        self._off_policy.add(key)
        if not any(f.code == RATIO.code and f.severity != "note" for f in self.findings.in_order()):
            self.findings.checked.discard(RATIO.code)
            self.findings.not_checked[RATIO.code] = _OFF_POLICY

    def _note_replay(self, ratio: ProbabilityRatio, gap: torch.Tensor) -> None:
        site = ratio.entry.site
        message = (
            "After a later rollout the probability ratio starts at 1 for only some samples. The "
            "others seem to be replayed from an earlier rollout."
        )
        fix = "Nothing, if that is meant. Otherwise empty the buffer after each update."
        evidence = {"largest_log_ratio": float(gap[gap.abs().argmax()]), "samples": len(gap)}
        self.report(RATIO, "note", message, fix, site, evidence | {"partly": True}, site.key)

    def _drew_before(self, index: int, draw: Entry) -> bool:
        """Whether a line that draws in the pass starting at that index had done so before it.
        The first answer stands, since by a later rollout it has drawn in the earlier updates.
        """
        first = self._first_draws.get(draw.site.key, index)
        return self._draws_in_rollouts.setdefault(draw.site.key, first < index < draw.index)

    def _excuse(
        self, update: Update, ratio: ProbabilityRatio, gap: torch.Tensor, design: Design
    ) -> None:
        """Notes the normaliser or the jitter that accounts for the difference."""
        key, normaliser = ratio.entry.site.key, design.normaliser
        self._matches[key] += 1
        if design.outcome == "explains":
            if not self._off_policy:
                self.mark_checked()
                self.findings.not_checked.pop(RATIO.code, None)
            proof = "With that undone, the ratio is 1."
        else:
            proof = "That may be all, but the rollout could not be scored again to prove it."
            if RATIO.code not in self.findings.checked:
                self.findings.not_checked[RATIO.code] = (
                    "a moving normaliser or added noise could hide another fault; "
                    "turn it off for one run"
                )
        if self.findings.get(RATIO, key):
            return
        if normaliser and normaliser.variables:
            self._in_variables.add(key)
        elif normaliser and len(normaliser.states) == 1:
            self._first_states[key] = ratio.entry.index, normaliser.states[0]
        message = (
            f"The probability ratio starts at {float(gap.min().exp()):.4g} to "
            f"{float(gap.max().exp()):.4g}, not at 1: {_describe(update, design)}. {proof}"
        )
        fix = "Nothing, if that is meant."
        if normaliser:
            fix += " For a ratio of exactly 1, update the statistics after the last epoch."
        site = (
            normaliser.site
            if normaliser
            else design.jitter.site
            if design.jitter
            else ratio.entry.site
        )
        evidence: dict[str, Any] = {"largest_log_ratio": float(gap[gap.abs().argmax()])}
        evidence |= {"samples": len(gap), "ratio": ratio.entry.site.describe()}
        evidence |= {"normaliser": _name(update, normaliser)} if normaliser else {}
        evidence |= {"jitter": design.jitter.site.describe()} if design.jitter else {}
        self.report(RATIO, "note", message, fix, site, evidence, key)

    def _see_whether_left_behind(
        self, update: Update, ratio: ProbabilityRatio, path: list[Entry]
    ) -> None:
        """By the next rollout a running normaliser has moved on, and a forgotten one has not."""
        key = ratio.entry.site.key
        normaliser = self._normalisers.on_tape(update.tape, path, 0)
        noted_at, first = self._first_states[key]
        if normaliser is None or normaliser.since < noted_at:
            return
        if all(same_state(state, first) for state in normaliser.states):
            message = (
                "The probability ratio does not start at 1, because the rollouts keep their first "
                f"statistics, and the update uses other ones {_name(update, normaliser)}."
            )
            fix = "Give both passes one normaliser, or copy its statistics with the weights."
            evidence = {"ratio": ratio.entry.site.describe()}
            severity: Severity = "error" if ratio.clipped else "warning"
            self.report(RATIO, severity, message, fix, normaliser.site, evidence, key)
        del self._first_states[key]

    def _severity(
        self, update: Update, ratio: ProbabilityRatio, behind: Pass, key: Any
    ) -> Severity | None:
        """How sure it is that the old values came from these very weights."""
        path, weights = behind
        if not ratio.clipped and not any(entry.op.name in _DENSITIES for entry in path):
            return None
        if key in self._matches:  # An actor may be meant to lag from the second rollout on.
            return "warning" if self._matches[key] else None
        if ratio.clipped and weights and self._is_rescored(update, ratio, behind):
            return "error"
        untouched = self._updates == 1 or (
            self.clock.step and not any(weight in update.models.stepped for weight in weights)
        )
        if not weights or not (untouched or (update.rollout_steps and ratio.clipped)):
            return None
        if self._ran_before(weights, path[0].index):
            return "error"
        return "warning" if ratio.clipped and untouched else None

    def _ran_before(self, weights: list[torch.Tensor], index: int) -> bool:
        """These weights, or a copy of them as in `policy_old`."""
        earlier = [weight for weight, first in self._first_uses.items() if first < index]
        if any(weight is used for weight in weights for used in earlier):
            return True
        largest = max(weights, key=torch.Tensor.numel)
        return is_weight(largest) and any(is_copy(used, largest) for used in earlier)

    def _report(
        self,
        update: Update,
        ratio: ProbabilityRatio,
        path: list[Entry],
        design: Design,
        severity: Severity,
    ) -> None:
        gap, undone = design.gap, design.outcome == "does not explain" and _describe(update, design)
        rounding = _rounding(ratio, torch.finfo(torch.float32).eps)
        moved = gap[gap.abs() > max(MEDIAN_SAMPLE, rounding)]
        cause, fix, source = self._cause(update, ratio, path, gap, moved)
        worst = int(gap.abs().argmax())
        later = self._matches[ratio.entry.site.key]
        when = "At the first update after a rollout" if later else "Before any weight has changed"
        message = (
            f"{when}, the probability ratio should be 1, but {len(moved):,} "
            f"of the {len(gap):,} in the loss differ, from "
            f"{float(gap.min().exp()):.4g} to {float(gap.max().exp()):.4g}. {cause}"
        )
        if undone:
            message += f" These figures allow for the fact that {undone}."
        if severity == "warning":
            message += " If these samples are meant to come from another policy, ignore this."
        site = ratio.entry.site
        if source and source.own and (site.library or self._random_layer(update, path)):
            site = source
        evidence: dict[str, Any] = {"largest_log_ratio": float(gap[worst]), "differing": len(moved)}
        evidence |= {"samples": len(gap)}
        evidence |= {"cause": source.describe()} if source else {}
        self.report(RATIO, severity, message, fix, site, evidence, ratio.entry.site.key)

    def _random_layer(self, update: Update, path: list[Entry]) -> tuple[str, str, Site] | None:
        """One that gives the same observation another output at each pass."""
        enabled = update.models.line_that_enabled
        noise = [e for entry in path for t in entry.inputs for e in update.tape.ancestry(t)[-3:]]
        dropout = next((e.site for e in (*path, *noise) if e.op.name in _NOISY), self._dropout)
        if dropout:
            words = f"Dropout at {dropout.label} gives each pass another network."
            fix = "Remove it from the policy, or call .eval() for both passes."
            return words, fix, enabled(dropout)
        if norm := next((entry.site for entry in path if entry.op.name in BATCH_NORMS), None):
            words = f"Batch normalisation at {norm.label} depends on the rest of the batch."
            return words, "Use layer normalisation, or .eval() for both passes.", enabled(norm)
        return None

    def _cause(
        self, update: Update, ratio: ProbabilityRatio, path: list[Entry], gap: Any, moved: Any
    ) -> tuple[str, str, Site | None]:
        if layer := self._random_layer(update, path):
            return layer
        if self._matches[ratio.entry.site.key] == 1:
            words = "It was right after the first rollout, so the old values seem to be stale."
            fix = (
                "Store new log-probabilities with each rollout. If a copy of the policy acts or "
                "scores, give it the new weights after each update."
            )
            return words, fix, None
        half = next((e.site for e in path if e.outputs[0].dtype in _HALVES), self._half_precision)
        if half and float(gap.abs().max()) < 0.5:
            words = f"One pass seems to run in half precision ({half.label}), and not the other."
            return words, "Use one precision for both, or recompute the old values first.", half
        if len(moved) and ((moved > 0).all() or (moved < 0).all()) and _is_discrete(path):
            words = "All differ in one direction, as when only one pass masks illegal actions."
            return words, "Store the mask with the rollout, and apply it in the update too.", None
        if len(moved) < 0.9 * len(gap) and not _is_discrete(path):
            words = "Only some differ, as when the stored action was clipped after it was scored."
            return (
                words,
                "Store the action as it was drawn; clip only the environment's copy.",
                None,
            )
        words = "The two passes do not score the same action under the same distribution."
        fix = (
            "See that masks, clipping, squashing, temperature and observation statistics are "
            "the same in both, and that stored values line up with their observations."
        )
        return words, fix, None


def _describe(update: Update, design: Design) -> str:
    causes = []
    if design.normaliser:
        causes.append(f"the normaliser {_name(update, design.normaliser)} moved after acting")
    if design.jitter:
        causes.append(f"{design.jitter.site.label} adds noise to the policy's output")
    return ", and ".join(causes)


def _name(update: Update, normaliser: Normaliser) -> str:
    site = normaliser.site
    if normaliser.variables:
        return f"in {' and '.join(normaliser.variables)}"
    module = f"{update.models.name(site.module)} " if site.module is not None else ""
    return f"{module}at {site.label}"


def _is_partly_fresh(ratio: ProbabilityRatio, gap: torch.Tensor, counted: torch.Tensor) -> bool:
    """An action that is forced has a ratio of 1 under any weights, so it proves nothing."""
    if len(old := ratio.old_values()) == len(counted):
        certain = 0 if ratio.entry.op.name == "exp" else 1
        gap = gap[(old[counted] - certain).abs() > ANY_SAMPLE]
    fresh = gap.abs() <= _rounding(ratio, torch.finfo(torch.float32).eps)
    return bool(fresh.float().mean() >= _FRESH_SHARE)


def _is_discrete(path: list[Entry]) -> bool:
    return any(
        entry.op.name in ("_log_softmax", "_softmax", "logsumexp", "gather") for entry in path
    )


def _rounding(ratio: ProbabilityRatio, epsilon: float) -> float:
    return 16 * epsilon * max(1.0, float(ratio.old_values().nan_to_num(0, 0, 0).abs().max()))


def uses_tf32(operations: set[str]) -> bool:
    """On a GPU. cuDNN's convolutions and recurrent layers do so unless told not to."""
    backends: Any = torch.backends
    convolves = any("conv" in name for name in operations)
    recurs = bool(operations & {"_cudnn_rnn", "lstm", "gru"})
    if not hasattr(backends.cudnn, "conv"):  # Before torch 2.9, cuDNN has one switch for both.
        by_cudnn = (convolves or recurs) and backends.cudnn.allow_tf32
        return bool(by_cudnn or backends.cuda.matmul.allow_tf32)
    used = [backends.cuda.matmul]
    used += [backends.cudnn.conv] * convolves + [backends.cudnn.rnn] * recurs
    return any(backend.fp32_precision == "tf32" for backend in used)


def _differs(gap: torch.Tensor, ratio: ProbabilityRatio, path: list[Entry]) -> bool:
    coarse = max(torch.finfo(side.dtype).eps for side in (*ratio.new, *ratio.old))
    tf32 = ratio.new[0].is_cuda and uses_tf32({entry.op.name for entry in path})
    typical = _MEDIAN_WITH_TF32 if tf32 else MEDIAN_SAMPLE
    fine = _rounding(ratio, torch.finfo(torch.float32).eps)
    gaps = gap.abs()
    return bool(
        gaps.max() > ANY_SAMPLE + _rounding(ratio, coarse) or gaps.median() > typical + fine
    )
