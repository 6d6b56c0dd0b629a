"""Gathers each rollout's rows from its minibatches, and judges them once it has them all."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from workbench.inspecting.rollouts.boundaries import BOUNDARY
from workbench.inspecting.rollouts.formulas import RETURNS
from workbench.inspecting.rollouts.measured import Explanation, Measured, explain
from workbench.watching.events import on
from workbench.watching.learning.accusing import (
    Fault,
    LearningRule,
    beside_the_log,
    correlation,
    points,
)
from workbench.watching.learning.reader import (
    OPENING_READINGS,
    CriticUnderstood,
    UpdateRead,
    UpdatesEnded,
)
from workbench.watching.learning.steps import End
from workbench.watching.rules.learning.checks import DIRECTION, MISALIGNED
from workbench.watching.rules.learning.rollouts import alignment, lines
from workbench.watching.rules.learning.rollouts.gathering import gather
from workbench.watching.rules.learning.rollouts.table import Explained, Kind, Rollout
from workbench.watching.rules.ratio.rule import RATIO

_ALWAYS_JUDGED, _JUDGED_IF_SMALL = 8, 64
_POOLED_STEPS, _POOLED_ACTIONS = 400, 2048
_KINDS: tuple[Kind, Kind] = ("weights", "targets")
_NOT_UNDERSTOOD = (
    "follow no known formula of the logged rewards; the script may have rewards or an estimator of "
    "its own"
)

_NO_ENDS = "no end of an episode was understood in the rollouts that were read"


class Rollouts(LearningRule):
    """Has the rollout checker name the formula of the critic's targets and the policy's weights."""

    checks = (RETURNS, BOUNDARY, MISALIGNED)
    unchecked = "no rollout was seen whose rewards give the targets or the advantages"

    def setup(self) -> None:
        self._rollout: Rollout | None = None
        self._latest: UpdateRead | None = None
        self._ended_at = self._judged_at = -1
        """Counts of environment steps: when the present rollout ended, and the last judged one."""
        self._readings = self._judged = 0
        self._actions: dict[int, float] = {}
        """By position in the log: the action that was trained, over the latest rollouts."""
        self._earlier: dict[Any, list[Measured]] = {}
        self._said: dict[Kind, Explanation] = {}

    @on(UpdateRead)
    def see_update(self, update: UpdateRead) -> None:
        step, now = self.clock.rollout_step, self.clock.env_steps
        if step is None or now == self._judged_at or not (update.rows and update.rows.any_found):
            return
        self._readings = self._readings * (self._ended_at == now) + 1
        self._ended_at = now
        if rollout := gather(update, self._rollout, step):
            self._rollout, self._latest = rollout, update
            if not rollout.values and self.clock.step <= step + 1:
                rollout.read_values(update.calls.made_at(step))
            if rollout.is_whole or self._readings >= OPENING_READINGS:
                self._judge()

    @on(UpdatesEnded)
    def see_end(self, event: UpdatesEnded) -> None:
        self._judge()

    def _judge(self) -> None:
        rollout, update = self._rollout, self._latest
        self._rollout, self._latest, self._judged_at = None, None, self._ended_at
        if rollout is None or update is None or rollout.at.min() < 0:
            return
        self._judged += 1
        self._note_actions(rollout)
        is_small = rollout.places.size < _POOLED_STEPS
        is_due = self._judged <= (_JUDGED_IF_SMALL if is_small else _ALWAYS_JUDGED)
        if is_due or self.is_suspicious or self._has_new_ends(rollout) or len(rollout.places) == 1:
            blame = update.blame()
            with np.errstate(all="ignore"):
                for fault in self._faults(rollout):
                    self.accuse(fault, blame)

    def _note_actions(self, rollout: Rollout) -> None:
        if column := rollout.columns.get(("actions", None)):
            known = np.isfinite(column.theirs)
            new = rollout.places[known][:_POOLED_ACTIONS], column.theirs[known][:_POOLED_ACTIONS]
            self._actions |= zip(new[0].tolist(), new[1].tolist(), strict=True)
        latest = list(self._actions.items())[-_POOLED_ACTIONS:]
        self._actions = {place: action for place, action in latest if place >= rollout.log.dropped}

    def _has_new_ends(self, rollout: Rollout) -> bool:
        said = next(iter(self._said.values()), None)
        seen = {End.TERMINATED: said.terminations, End.TRUNCATED: said.time_limits} if said else {}
        return any(how == "unseen" and end in rollout.ends for end, how in seen.items())

    def _faults(self, rollout: Rollout) -> list[Fault]:
        explained = {kind: each for kind in _KINDS if (each := self._explain(rollout, kind))}
        if self._actions and ("actions", None) in rollout.columns:
            actions = alignment.of_actions(rollout, self._actions, list(explained.values()))
            if isinstance(actions, Fault):
                return [actions]
            if actions:
                self.mark_checked(MISALIGNED)
        faults: dict[Any, Fault] = {}
        # Targets come first: the weights may have the same slip, seen less surely.
        for kind, other_kind in (_KINDS[::-1], _KINDS):
            column, other = rollout.first_column(kind), explained.get(other_kind)
            found: Any = ()
            if own := explained.get(kind):
                found = _slips(rollout, own)
            elif column and other:
                found = filter(None, [alignment.out_of_place(rollout, kind, column, other)])
            for fault in found:
                faults.setdefault((fault.check.code, fault.key), fault)
        for kind in _KINDS:
            self._tell(rollout, kind, explained.get(kind))
        return list(faults.values())

    def _explain(self, rollout: Rollout, kind: Kind) -> Explained | None:
        critics = [heads for its_kind, heads in rollout.columns if its_kind == "targets"]
        tried: list[Any] = []
        for (its_kind, form), column in rollout.columns.items():
            flat = column.theirs.ravel()
            if its_kind != kind or any(abs(correlation(flat, each)) > 0.999999 for each in tried):
                continue
            tried.append(flat)
            own: frozenset[int] = form if kind == "targets" else next(iter(critics), frozenset())
            heads: list[int | None] = [head for head in rollout.values if head in own]
            heads = heads or list(islice(rollout.values or [None], 2))
            for head in heads:
                measured = rollout.measured(kind, column.theirs, head)
                if found := self._explain_with_earlier((kind, form, head), measured):
                    return Explained(kind, column, found, measured.values, own)
        return None

    def _explain_with_earlier(self, key: Any, measured: Measured) -> Explanation | None:
        """A few steps say too little alone, so earlier rollouts join them as more environments."""
        steps, count = measured.theirs.shape
        earlier = [each for each in self._earlier.get(key, []) if len(each.theirs) == steps]
        if steps > 1 and measured.theirs.size < _POOLED_STEPS // 2:
            self._earlier[key] = [measured, *earlier][: _POOLED_STEPS // measured.theirs.size]
        if earlier:
            pooled: dict[str, Any] = {
                name: np.hstack([getattr(each, name) for each in (measured, *earlier)])
                for name, value in vars(measured).items()
                if isinstance(value, np.ndarray)
            }
            pooled["ends_known"] = all(each.ends_known for each in (measured, *earlier))
            if found := explain(replace(measured, **pooled)):
                own = found.recomputed[:, :count], found.offending[:, :count]
                return replace(found, recomputed=own[0], offending=own[1])
        return explain(measured)

    def _tell(self, rollout: Rollout, kind: Kind, explained: Explained | None) -> None:
        topic: Any = "target" if kind == "targets" else "advantages"
        if explained is None:
            if rollout.first_column(kind) and len(rollout.places) > 4:
                if not self.understanding.get(topic):
                    self.understanding.say(topic, f"The {kind} {_NOT_UNDERSTOOD}.")
                if not self._said:
                    self.findings.not_checked[RETURNS.code] = f"the returns {_NOT_UNDERSTOOD}"
            return
        found = explained.found
        self.mark_checked(RETURNS)
        self.findings.not_checked.pop(RETURNS.code, None)
        if {found.terminations, found.time_limits} & {"stops", "bootstraps"}:
            self.mark_checked(BOUNDARY)
        if BOUNDARY.code in self.findings.checked:
            self.findings.not_checked.pop(BOUNDARY.code, None)
        else:
            self.findings.not_checked[BOUNDARY.code] = _NO_ENDS
        if kind == "targets" and not found.findings and found.reward_scale:
            self.emit(CriticUnderstood(explained.heads, int(np.sign(found.reward_scale))))
        if kind in self._said and _worth(self._said[kind]) > _worth(found):
            return
        self._said[kind] = found
        theirs, recomputed = explained.column.theirs.T.ravel(), found.recomputed.T.ravel()
        if (weights := self._said.get("weights")) and _is_normalised(found, weights):
            found = replace(weights, words="Targets = advantages + values, under a normaliser.")
        self.understanding.say(
            topic,
            found.words,
            gamma=found.gamma,
            gae_lambda=found.gae_lambda,
            reward_scale=found.reward_scale,
            terminations=found.terminations,
            time_limits=found.time_limits,
            plot=points(rollout.ends.T.ravel(), script=theirs, recomputed=recomputed),
        )


def _slips(rollout: Rollout, own: Explained) -> Iterator[Fault]:
    column, found = own.column, own.found
    wrong = found.offending & np.isfinite(column.theirs)
    rows = column.theirs[wrong], found.recomputed[wrong]
    for finding in found.findings:
        slip = finding.evidence["formula"]
        if slip == "negated" and own.kind == "weights":
            continue  # The loss may negate them again, so that is for the rule on direction.
        check = BOUNDARY if finding.code == BOUNDARY.code else RETURNS
        fault = Fault(check, slip, finding.message, finding.fix, column.site)
        fault.severity, fault.explains = finding.severity, (DIRECTION, RETURNS, BOUNDARY)
        shown = beside_the_log(rollout.log, rollout.at[wrong], own.kind[:-1], *rows)
        fault.evidence, fault.locate = (
            finding.evidence | shown,
            partial(lines.of_slip, rollout, slip, own),
        )
        if slip == "truncation-as-termination":
            fault.key, fault.explains = "time limits", ()
        elif slip == "misordered":
            fault.check, fault.key, fault.explains = MISALIGNED, "rollout", (DIRECTION, RATIO)
            fault.locate = partial(lines.of_numbers, rollout, column)
        elif slip in ("no-values-added", "standardised-returns"):
            fault.locate = partial(lines.of_targets, slip, own)
        yield fault


def _is_normalised(targets: Explanation, weights: Explanation) -> bool:
    """A normaliser that moves between values and targets leaves only the product γλ certain."""
    one, other = (np.array([e.gamma, e.gae_lambda], float) for e in (targets, weights))
    return bool(abs(one.prod() - other.prod()) < 1e-3 and abs(one[0] - other[0]) > 5e-4)


def _worth(found: Explanation) -> tuple[bool, int]:
    """A description that shows a fault, or more kinds of ends, is not replaced by a lesser one."""
    known = (found.gamma, found.gae_lambda, found.reward_scale)
    seen = sum(how not in ("unseen", "unclear") for how in (found.terminations, found.time_limits))
    return bool(found.findings), seen + sum(figure is not None for figure in known)
