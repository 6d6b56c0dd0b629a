"""Checks an on-policy update's actions, returns and advantages against the rollout in the log."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.inspecting.rollouts.boundaries import BOUNDARY
from workbench.inspecting.rollouts.formulas import RETURNS
from workbench.inspecting.rollouts.measured import Explanation, Measured, explain
from workbench.watching.backends.torch.tensors import unobserved
from workbench.watching.events import EnvStep, Finish, on
from workbench.watching.learning import alignment, returns_blame
from workbench.watching.learning.accusing import (
    Fault,
    LearningRule,
    beside_the_log,
    correlation,
    points,
)
from workbench.watching.learning.alignment import Misfit
from workbench.watching.learning.blame import nearest
from workbench.watching.learning.bootstrap import take_apart
from workbench.watching.learning.graph import Floats, numbers
from workbench.watching.learning.keys import Keys
from workbench.watching.learning.log import Indices, Pairs
from workbench.watching.learning.reader import OPENING_READINGS, CriticUnderstood, UpdateRead
from workbench.watching.learning.reading import Choice, is_reworked, raw_forms
from workbench.watching.learning.rollout import Kind, Rollout
from workbench.watching.rules.learning.checks import DIRECTION, MISALIGNED, TARGET, UNREAL
from workbench.watching.rules.ratio.rule import RATIO

_ALWAYS_JUDGED = 8
_POOLED_STEPS = 400
_NAMES = {"targets": "critic's targets", "weights": "advantages"}
_SAME_INDEX = "Store, flatten and index all the parts of a transition alike."
_NOT_UNDERSTOOD = (
    "the returns and advantages follow no known formula of the logged rewards; the script may have "
    "rewards or an estimator of its own"
)


class Rollouts(LearningRule):
    """Gathers each rollout's rows from its minibatches, and judges them once it has them all."""

    checks = (RETURNS, BOUNDARY, MISALIGNED)

    def setup(self) -> None:
        self._rollout: Rollout | None = None
        self._latest: UpdateRead | None = None
        self._made_at = -1
        """The count of environment steps when the present rollout ended."""
        self._readings = self._judged = 0
        self._actions: dict[int, float] = {}
        """By position in the log: the action that was trained, over the latest rollouts."""
        self._choice: Choice | None = None
        self._earlier: dict[Any, list[Measured]] = {}
        self._said: dict[str, Explanation] = {}

    @on(UpdateRead)
    def see_update(self, update: UpdateRead) -> None:
        if update.rows is None or not update.rows.any_found or self.clock.rollout_step is None:
            return
        if self._made_at != self.clock.env_steps:
            self._made_at, self._readings = self.clock.env_steps, 0
        elif self._readings < 0:
            return
        self._readings += 1
        self._gather(update)
        if rollout := self._rollout:
            self._latest = update
            if not rollout.values and self.clock.step <= self.clock.rollout_step + 1:
                rollout.read_values(update.calls.made_at(self.clock.rollout_step))
            kinds = {kind for kind, _ in rollout.columns}
            is_whole = all(np.isfinite(c.theirs).all() for c in rollout.columns.values())
            if (is_whole and len(kinds) == 2) or self._readings >= OPENING_READINGS:
                self._judge()

    @on(EnvStep)
    def see_step(self, step: EnvStep) -> None:
        if self._rollout:
            with unobserved():
                self._judge()

    @on(Finish)
    def finish(self, event: Finish) -> None:
        if self._rollout:
            self._judge()

    def _cells(self, update: UpdateRead, keys: Keys | None) -> Indices | None:
        if keys is None or self.clock.rollout_step is None:
            return None
        pairs = update.log.find(keys).states
        self._rollout = self._rollout or Rollout.around(update.log, self.clock.rollout_step, pairs)
        return self._rollout.cells_of(pairs) if self._rollout else None

    def _gather(self, update: UpdateRead) -> None:
        reading, graph, rows = update.reading, update.reading.graph, update.rows
        assert rows is not None
        parts: dict[Any, list[tuple[Any, Any, Any, Any]]] = {}
        for regression in reading.regressions:
            prediction, target = regression.prediction, regression.target
            bootstrap = take_apart(graph, regression)
            is_one_step = (
                bootstrap and rows.keys(bootstrap.value) is not None and bootstrap.discount
            )
            if target.numel() == prediction.numel() and not is_one_step:
                key = "targets", graph.heads(prediction, regression.entry)
                theirs = numbers(target)
                parts.setdefault(key, []).append(
                    (rows.keys(prediction), theirs, regression.entry.site, target)
                )
        for weighting in reading.weightings:
            held, factor = weighting.path[-1].read, weighting.factor
            shape, site = weighting.entry.outputs[0].shape, weighting.entry.site
            keys = rows.keys(held, shape)
            if isinstance(factor, torch.Tensor):
                raw = raw_forms(graph, factor)[-1]
                form = numbers(raw.reshape(factor.shape).expand(shape))
            else:
                raw, form = factor, numbers(factor)
            if form is None or keys is None or len(form) != len(keys):
                continue
            parts.setdefault(("weights", "raw"), []).append((keys, form, site, raw))
            if not weighting.ratio and self._readings == 1:
                parts.setdefault(("weights", "gradient"), []).append(
                    (keys, weighting.weights, site, raw)
                )
        for key, found in parts.items():
            found = [part for part in found if part[0] is not None and part[1] is not None]
            found = [
                part
                for part in found
                if part[2].key == found[0][2].key and (len(found) > 2 or part is found[0])
            ]
            if (
                found
                and (cells := self._cells(update, np.concatenate([part[0] for part in found])))
                is not None
            ):
                assert self._rollout is not None
                self._rollout.fill(
                    key, cells, np.concatenate([part[1] for part in found]), *found[0][2:]
                )
        chosen = [choice for choice in reading.choices if choice.weighting]
        chosen = [choice for choice in chosen if choice.entry.site.key == chosen[0].entry.site.key]
        keyed = [
            (c, keys)
            for c in chosen
            if (keys := rows.row_keys(c.output, len(c.trained))) is not None
        ]
        if (
            keyed
            and (cells := self._cells(update, np.concatenate([keys for _, keys in keyed])))
            is not None
        ):
            assert self._rollout is not None
            self._choice = keyed[0][0]
            known = (cells >= 0) & np.concatenate([choice.trained for choice, _ in keyed])
            actions = np.concatenate([choice.actions[:, 0] for choice, _ in keyed])[known][:2048]
            places = self._rollout.places.ravel()[cells[known][:2048]].tolist()
            self._actions = dict(zip(places, actions.tolist(), strict=True)) | self._actions

    def _judge(self) -> None:
        rollout, update = self._rollout, self._latest
        self._rollout, self._latest, self._readings = None, None, -1
        if rollout is None or update is None or rollout.at.min() < 0:
            return
        self._judged += 1
        is_news = np.isin(rollout.ends, self._unseen_ends()).any()
        is_small = rollout.places.size < _POOLED_STEPS and self._judged <= 8 * _ALWAYS_JUDGED
        if self._judged <= _ALWAYS_JUDGED or is_news or is_small or self.is_suspicious:
            with np.errstate(all="ignore"):
                self._compare(rollout, update)
        self._choice = None

    def _unseen_ends(self) -> list[int]:
        said = next(iter(self._said.values()), None)
        kinds = (said.terminations, said.time_limits) if said else ()
        return [end for end, how in enumerate(kinds, 1) if how == "unseen"]

    def _compare(self, rollout: Rollout, update: UpdateRead) -> None:
        blame = update.blame()
        explained = {kind: self._explain(rollout, kind) for kind in ("weights", "targets")}  # type: ignore[arg-type]
        if fault := self._misaligned_actions(rollout, update, explained):
            self.accuse(fault, blame)
            return
        faults: dict[Any, Fault] = {}
        for kind, found in explained.items():
            if found:
                key, explanation, head = found
                for fault in self._slips(rollout, key, explanation, head, explained):
                    faults.setdefault((fault.check.code, fault.key), fault)
                self._tell(rollout, key, explanation)
            elif fault := self._out_of_place(rollout, kind, explained):  # type: ignore[arg-type]
                faults[fault.check.code, fault.key] = fault
        for fault in faults.values():
            self.accuse(fault, blame)
        if RETURNS.code in self.findings.checked:
            self.findings.not_checked.pop(RETURNS.code, None)
        elif rollout.columns and len(rollout.places) > 4:
            self.findings.not_checked[RETURNS.code] = _NOT_UNDERSTOOD

    def _explain(self, rollout: Rollout, kind: Kind) -> tuple[Any, Explanation, int | None] | None:
        critics = [heads for its_kind, heads in rollout.columns if its_kind == "targets"]
        tried: list[Floats] = []
        for key, column in rollout.columns.items():
            if key[0] != kind or any(
                abs(correlation(column.theirs.ravel(), t)) > 0.999999 for t in tried
            ):
                continue
            tried.append(column.theirs.ravel())
            own = key[1] if kind == "targets" else critics[0] if critics else ()
            heads = [head for head in rollout.values if head in own] or list(rollout.values)[:2]
            for head in heads or [None]:
                measured = rollout.measured(kind, column.theirs, head)
                if found := self._explain_with_earlier((key, head), measured):
                    return key, found, head
        return None

    def _explain_with_earlier(self, key: Any, measured: Measured) -> Explanation | None:
        """A rollout of a few steps says too little alone, so earlier ones join it as environments."""
        steps, count = measured.theirs.shape
        earlier = [each for each in self._earlier.get(key, []) if len(each.theirs) == steps]
        if measured.theirs.size < _POOLED_STEPS // 2:
            self._earlier[key] = [measured, *earlier][: _POOLED_STEPS // measured.theirs.size]
        if earlier and steps > 1:
            arrays = {
                name: np.hstack([getattr(each, name) for each in (measured, *earlier)])
                for name, value in vars(measured).items()
                if isinstance(value, np.ndarray)
            }
            known = all(each.ends_known for each in (measured, *earlier))
            if found := explain(replace(measured, **arrays, ends_known=known)):  # type: ignore[arg-type]
                return replace(
                    found,
                    recomputed=found.recomputed[:, :count],
                    offending=found.offending[:, :count],
                )
        return explain(measured)

    def _tell(self, rollout: Rollout, key: Any, found: Explanation) -> None:
        kind, column = key[0], rollout.columns[key]
        self.mark_checked(RETURNS)
        if "stops" in (found.terminations, found.time_limits) or found.time_limits == "bootstraps":
            self.mark_checked(BOUNDARY)
        if kind == "targets" and not found.findings and found.reward_scale:
            self.emit(CriticUnderstood(key[1], int(np.sign(found.reward_scale))))
        before = self._said.get(kind)
        if before and _worth(before) > _worth(found):
            return
        self._said[kind] = found
        weights = self._said.get("weights")
        if kind == "targets" and weights and _is_normalised(found, weights):
            words = "Targets = advantages + values, under a normaliser."
            found = replace(weights, words=words, recomputed=found.recomputed)
        ends, table = rollout.ends.T.ravel(), (column.theirs.T.ravel(), found.recomputed.T.ravel())
        self.understanding.say(
            "target" if kind == "targets" else "advantages",
            found.words,
            gamma=found.gamma,
            gae_lambda=found.gae_lambda,
            reward_scale=found.reward_scale,
            terminations=found.terminations,
            time_limits=found.time_limits,
            plot=points(ends, script=table[0], recomputed=table[1]),
        )

    def _slips(
        self, rollout: Rollout, key: Any, found: Explanation, head: int | None, explained: Any
    ) -> list[Fault]:
        kind, column, faults = key[0], rollout.columns[key], []
        other = explained["weights" if kind == "targets" else "targets"]
        for finding in found.findings:
            slip = finding.evidence["formula"]
            if slip == "negated" and kind == "weights":
                continue  # The loss may negate them again, so that is for the rule on direction.
            is_shared = bool(other and slip in (f.evidence["formula"] for f in other[1].findings))
            wrong = found.offending & np.isfinite(column.theirs)
            evidence = finding.evidence | beside_the_log(
                rollout.log,
                rollout.at[wrong],
                kind[:-1],
                column.theirs[wrong],
                found.recomputed[wrong],
            )
            fault = Fault(
                RETURNS,
                slip,
                finding.message,
                finding.fix,
                column.site,
                severity=finding.severity,
                evidence=evidence,
            )
            fault.check = BOUNDARY if finding.code == BOUNDARY.code else RETURNS
            fault.explains = DIRECTION, RETURNS, BOUNDARY
            if slip == "truncation-as-termination":
                fault.key, fault.explains = "time limits", ()
            values = rollout.values[head][0] if head is not None else None
            if slip == "misordered":
                fault.check, fault.key, fault.explains = MISALIGNED, "rollout", (DIRECTION, RATIO)
                truth = found.recomputed
                fault.locate = partial(returns_blame.of_order, rollout, column.batch, truth)
            else:
                is_alone = bool(other and not is_shared and kind == "targets")
                fault.locate = partial(
                    returns_blame.of_slip,
                    rollout,
                    slip,
                    kind,
                    column.theirs,
                    values,
                    found,
                    is_alone,
                )
            faults.append(fault)
        return faults

    def _out_of_place(self, rollout: Rollout, kind: Kind, explained: Any) -> Fault | None:
        """Whether they are the right numbers at other rows, as the other kind shows."""
        other = explained["weights" if kind == "targets" else "targets"]
        column = next((c for key, c in rollout.columns.items() if key[0] == kind), None)
        if not column or not other or other[1].findings or other[2] is None:
            return None
        values, known = rollout.values[other[2]][0], np.isfinite(column.theirs)
        right = other[1].recomputed + (values if kind == "targets" else -values)
        theirs = column.theirs[known]
        if len(np.unique(theirs)) < 16 or correlation(column.theirs.ravel(), right.ravel()) > 0.98:
            return None
        pool = right[np.isfinite(right)]
        forms = [pool, *((pool - pool.mean()) / pool.std(ddof=ddof) for ddof in (0, 1))]
        for form in forms:
            slack = 3e-6 * np.abs(form).max()
            hits, by_chance = (
                (nearest(np.sort(form), theirs + by, slack) >= 0).mean() for by in (0, 9 * slack)
            )
            if hits >= 0.8 + by_chance:
                wrong = known & ~np.isclose(column.theirs, right, atol=1e-4)
                message = (
                    f"The {_NAMES[kind]} are those of other rows, in {wrong.sum():,} of {known.sum():,} rows. They "
                    f"agree with the rows' own by a correlation of {correlation(column.theirs.ravel(), right.ravel()):.2f}."
                )
                evidence = beside_the_log(
                    rollout.log, rollout.at[wrong], kind[:-1], column.theirs[wrong], right[wrong]
                )
                locate = partial(returns_blame.of_order, rollout, column.batch, right)
                return Fault(
                    MISALIGNED,
                    "other-rows",
                    message,
                    _SAME_INDEX,
                    column.site,
                    locate,
                    evidence=evidence,
                    explains=(DIRECTION,),
                    key="rollout",
                )
        return None

    def _misaligned_actions(
        self, rollout: Rollout, update: UpdateRead, explained: Any
    ) -> Fault | None:
        log, choice = rollout.log, self._choice
        self._actions = {p: a for p, a in sorted(self._actions.items())[-2048:] if p >= log.dropped}
        if choice is None or not self._actions:
            return None
        at, actions = (
            np.array(list(self._actions)) - log.dropped,
            np.array(list(self._actions.values())),
        )
        pairs = alignment.real(log, Pairs(len(at), np.arange(len(at)), at))
        if choice.is_discrete:
            misfit = alignment.discrete_misfit(log, pairs, actions, choice.output.shape[-1])
        else:
            misfit = alignment.continuous_misfit(log, pairs, actions)
        if misfit is True:
            self.mark_checked(MISALIGNED)
        if not isinstance(misfit, Misfit) or is_reworked(
            update.reading.graph, choice.given, choice.entry
        ):
            return None
        sound = [found for found in explained.values() if found and not found[1].findings]
        is_computed = choice.given is None or update.reading.graph.from_network(
            choice.given, choice.entry
        )
        if is_computed and not sound:  # Some methods draw new actions, and weigh them by a critic.
            return None
        has_returns = len(rollout.places) > 4 and any(
            found and found[1].findings for found in explained.values()
        )
        is_lost = (
            not any(explained.values())
            and len(rollout.places) > 4
            and misfit.slip not in ("noiseless", "not-played")
        )
        traced = update.rows.of(choice.output) if update.rows else None
        evidence = misfit.evidence(log, pairs, "action")
        fault = Fault(
            MISALIGNED,
            misfit.slip,
            "",
            _SAME_INDEX,
            choice.entry.site,
            evidence=evidence,
            key="rollout",
        )
        fault.explains = RETURNS, BOUNDARY, DIRECTION, RATIO, TARGET, UNREAL
        if traced and not sound and (has_returns or is_lost):
            whose = {-1: "the one that the step returned", 1: "that of the step before"}.get(
                misfit.offset, "another row's"
            )
            fault.message = f"The observation is {whose}, so it does not go with the row's action, in {misfit.extent}."
            fault.used_at = update.calls.caller_of(traced.source.layer)
            truth = log.transitions["shown"][rollout.at, 0].astype(float)
            fault.locate = partial(
                returns_blame.of_observations, rollout, traced.source.tensor, truth, misfit.offset
            )
            return fault
        fault.message = (
            f"The policy is trained on another action than the one taken, in {misfit.extent}"
        )
        fault.message += "." if misfit.slip == "other-action" else f": it is {misfit.words}."
        if misfit.offset:
            fault.message += " So the stored actions and observations are one step apart."
        if not is_computed:
            truth = log.transitions["action"][rollout.at, 0].astype(float)
            fault.locate = partial(returns_blame.of_actions, rollout, choice.given, truth, misfit)
        return fault


def _is_normalised(targets: Explanation, weights: Explanation) -> bool:
    """A normaliser that has moved between values and targets leaves only the product γλ certain."""
    if None in (targets.gamma, targets.gae_lambda, weights.gamma, weights.gae_lambda):
        return False
    traces = [each.gamma * each.gae_lambda for each in (targets, weights)]  # type: ignore[operator]
    return abs(traces[0] - traces[1]) < 1e-3 and abs(targets.gamma - weights.gamma) > 5e-4  # type: ignore[operator]


def _worth(found: Explanation) -> tuple[bool, int]:
    """A description that shows a fault, or more kinds of ends, is not replaced by a lesser one."""
    known = (found.gamma, found.gae_lambda, found.reward_scale)
    seen = sum(how != "unseen" for how in (found.terminations, found.time_limits))
    return bool(found.findings), seen + sum(figure is not None for figure in known)
