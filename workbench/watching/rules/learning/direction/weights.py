"""Compares the weight of each row of a policy gradient with how well its action did."""

from collections import Counter, deque
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workbench.watching.events import on
from workbench.watching.learning.accusing import Fault, LearningRule, correlation, points
from workbench.watching.learning.blame import Blame
from workbench.watching.learning.graph import Floats, numbers
from workbench.watching.learning.keys import Keys, equal_pairs
from workbench.watching.learning.log import Indices, Log
from workbench.watching.learning.reader import CriticUnderstood, UpdateRead, UpdatesEnded
from workbench.watching.learning.reading import Weighting, on_first_line
from workbench.watching.learning.steps import End
from workbench.watching.rules.learning.bonuses import BONUS
from workbench.watching.rules.learning.checks import DIRECTION
from workbench.watching.rules.learning.direction import objective
from workbench.watching.rules.learning.direction.signs import Score, line_of_sign
from workbench.watching.sites import Site

_FEWEST_ROWS, _MOST_ROWS, _MOST_CANDIDATES = 12, 4096, 20_000
_HORIZON, _DISCOUNT = 100, 0.97
_FIX = (
    "An optimiser lowers the loss, so the loss is −(log π × advantage), and advantage = return − "
    "value."
)


class _Errors(NamedTuple):
    """One batch of a critic."""

    keys: Keys
    targets: Floats
    advantages: Floats
    """The targets less the values."""
    heads: frozenset[int]


class Weights(LearningRule):
    """Goes by the script's own critic if it has one, else by the logged returns,
    else by a score.
    """

    checks = (DIRECTION,)

    def setup(self) -> None:
        self._critics: dict[int, int] = {}
        """By head: the sign with which it estimates the rewards."""
        self._errors: deque[_Errors] = deque(maxlen=64)
        self._has_critic = False
        self._waiting: UpdateRead | None = None
        """An update of the policy whose rows the critic has yet to be trained on."""
        self._pools: dict[Any, list[Floats]] = {}
        self._votes: Counter[str] = Counter()

    @on(CriticUnderstood)
    def see_critic(self, critic: CriticUnderstood) -> None:
        self._critics |= dict.fromkeys(critic.heads, critic.sign)

    @on(UpdatesEnded)
    def forget_rollout(self, event: UpdatesEnded) -> None:
        self._errors.clear()
        self._waiting = None

    @on(UpdateRead)
    def see_update(self, update: UpdateRead) -> None:
        self._note_errors(update)
        if not update.reading.weightings and self._errors and self._waiting:
            update, self._waiting = self._waiting, None
        elif update.reading.weightings and self._has_critic and not self._errors:
            self._waiting = self._waiting or update
        if not (update.descent and (group := on_first_line(update.reading.weightings))):
            return
        with np.errstate(all="ignore"):
            faults = self._judge(update, group), objective.undetached(update.reading, group[0])
        for fault in filter(None, faults):
            self._votes[fault.slip] += 1
            if self._votes[fault.slip] > max(1, self._votes["sound"] * (fault.slip == "reversed")):
                fault.explains = (BONUS,) * (fault.slip == "reversed")
                self.accuse(fault, update.blame())

    def _note_errors(self, update: UpdateRead) -> None:
        graph, rows = update.reading.graph, update.rows
        for regression in update.reading.regressions:
            prediction = regression.prediction
            traced, keys = (rows.of(prediction), rows.keys(prediction)) if rows else (None, None)
            values, targets = numbers(prediction), numbers(regression.target)
            if not traced or keys is None or values is None or targets is None:
                continue
            if len(targets) == len(values) == traced.keys.numel():  # one value for each state
                self._has_critic, heads = True, graph.heads(prediction, regression.entry)
                self._errors.append(_Errors(keys, targets, targets - values, heads))

    def _judge(self, update: UpdateRead, group: list[Weighting]) -> Fault | None:
        graph, first = update.reading.graph, group[0]
        if fault := objective.upside_down(first) or objective.clip_signs_differ(graph, first):
            return fault
        optimistic = objective.optimistic_clip(graph, first, update.descent)
        verdict: Fault | bool = False
        if update.rows and update.rows.any_found:
            verdict = self._against_log(update, group)
        elif not update.log.streams:
            verdict = self._against_score(update, first, is_clipped=bool(optimistic))
        if verdict is True:
            self._votes["sound"] += 1
            self.mark_checked()
            self.findings.not_checked.pop(DIRECTION.code, None)
        return verdict if isinstance(verdict, Fault) else optimistic

    def _against_log(self, update: UpdateRead, group: list[Weighting]) -> Fault | bool:
        """Without a fault, returns whether the weights were seen to be sound."""
        pool = self._pools.setdefault(group[0].entry.site.key, [])
        pool.append(self._table(update, group))
        if np.isfinite(np.hstack(pool)[0]).sum() < _FEWEST_ROWS:
            del pool[:-_FEWEST_ROWS]
            return False
        weights, truth, scores, returns, ends = np.hstack(pool)
        pool.clear()
        agreement, count = correlation(weights, truth), int(np.isfinite(weights * truth).sum())
        if count < _FEWEST_ROWS or abs(agreement) < (0.7 if self._has_critic else 0.5):
            return False
        name = "advantage by the script's critic" if self._has_critic else "logged return"
        words = (
            f"Each row's weight {'rises' if agreement > 0 else 'falls'} with its {name}: the "
            f"correlation is {agreement:.2f} over {count:,} rows."
        )
        graph, first = update.reading.graph, group[0]
        score = Score.of(graph, first, update.descent)
        is_score_reversed = correlation(scores, truth) < 0 and score.push > 0
        negated = agreement < 0 and is_score_reversed and not self._has_critic
        said = words + " The script negates the rewards, so they are taken for costs." * negated
        plot = points(ends, weight=weights, returns=returns)
        self.understanding.say("direction", said, correlation=round(agreement, 3), plot=plot)
        if agreement > 0 or negated:
            return agreement > 0
        message = f"The policy moves away from its better actions. {words}"
        fault = Fault(DIRECTION, "reversed", message, _FIX, first.entry.site)
        fault.evidence = {"correlation": agreement}
        if is_score_reversed:
            fault.locate = partial(_line_of_advantages, scores)
        else:
            fault.used_at = line_of_sign(graph, first, score)
        return fault

    def _table(self, update: UpdateRead, group: list[Weighting]) -> Floats:
        """Rows of weights, of what they should rise with, of scores, of returns and of ends."""
        rows, log, graph = update.rows, update.log, update.reading.graph
        columns = [
            (keys, each.weights, Score.of(graph, each, update.descent).for_each_weight(each))
            for each in group
            if rows
            and (keys := rows.keys(each.path[-1].read, each.entry.outputs[0].shape)) is not None
        ]
        if not columns:
            return np.zeros((5, 0))
        keys, weights, scores = (
            np.concatenate(part)[:_MOST_ROWS] for part in zip(*columns, strict=True)
        )
        states = log.find(keys).states
        is_recent = log.transitions["update"][states.at] == self.clock.rollout_step
        states = states.where(is_recent & (is_recent.cumsum() <= _MOST_CANDIDATES))
        returns = states.agreed(_returns(log, states.at))
        ends = np.nan_to_num(states.agreed(log.ends(states.at)))
        truth = self._advantages(keys, returns) if self._has_critic else returns
        weights = np.where((weights == 0) | np.isnan(truth), np.nan, weights * update.descent)
        return np.stack([weights, truth, scores, returns, ends])

    def _advantages(self, keys: Keys, returns: Floats) -> Floats:
        """By the script's own critic, if that is seen to estimate the rewards."""
        found = np.full((2, len(keys)), np.nan)
        own = [each for each in self._errors if each.heads == self._errors[0].heads]
        if not own:
            return found[1]  # type: ignore[no-any-return]
        seen, targets, advantages = (np.concatenate([e[part] for e in own]) for part in range(3))
        if np.array_equal(seen[-len(keys) :], keys):
            found = np.stack([targets, advantages])[:, -len(keys) :]
        elif len(np.unique(keys)) > 0.9 * len(keys):
            rows, at = equal_pairs(keys, seen, _MOST_CANDIDATES)
            found[:, rows] = targets[at], advantages[at]
        signs = {self._critics[head] for head in own[0].heads if head in self._critics}
        sign = signs.pop() if len(signs) == 1 else correlation(found[0], returns) > 0.6
        return found[1] * (sign or np.nan)  # type: ignore[no-any-return]

    def _against_score(
        self, update: UpdateRead, first: Weighting, is_clipped: bool
    ) -> Fault | bool:
        """Without an environment, the best guide is the score that the weights were made from.

        `is_clipped` says that the clip's side shows a gain to be meant.
        """
        graph = update.reading.graph
        score = Score.of(graph, first, update.descent)
        values = numbers(score.values)
        if values is None or not score.push or len(np.unique(values)) < 2:
            return False
        way = "likelier" if score.push > 0 else "rarer"
        words = f"The loss makes actions {way} the higher their score is"
        if score.push > 0:
            self.understanding.say("direction", f"{words}.")
            return bool(score.has_baseline or values.min() >= 0)
        is_negated = len(score.steps) > 1 and score.steps[0][0].op.name == "neg"
        is_bounded = values.max() <= 0 or (values.min() >= 0 and values.max() <= 1)
        of_tokens = any(entry.op.name == "embedding" for entry in graph.differentiated)
        if not is_clipped and (
            is_negated or not (of_tokens or (is_bounded and score.has_baseline))
        ):
            self.understanding.say("direction", f"{words}, so that is taken for a cost.")
            self.findings.not_checked[DIRECTION.code] = (
                "without an environment, a cost that is lowered cannot be told from a reward"
            )
            return False
        message = (
            f"{words} (these {len(values):,} run from {values.min():.3g} to {values.max():.3g})."
        )
        self.understanding.say("direction", message)
        fix = f"{_FIX} If the score is a cost, this is right as it is."
        fault = Fault(DIRECTION, "reversed", message, fix, line_of_sign(graph, first, score))
        fault.severity = "error" if is_clipped else "warning"
        return fault


def _returns(log: Log, at: Indices) -> Floats:
    """The discounted rewards from each transition on, as far as its episode and the log go."""
    rows, total = log.transitions, np.zeros(len(at))
    for ahead in range(_HORIZON):
        if not (alive := at >= 0).any():
            break
        total += _DISCOUNT**ahead * rows["reward"][at] * alive
        at = np.where(rows["end"][at] == End.NONE, log.step_from(at, 1), -1)
    return total


def _line_of_advantages(values: Floats, blame: Blame) -> Site | None:
    return blame.site(blame.first_holding(values, 2e-6 * np.nanmax(np.abs(values))))
