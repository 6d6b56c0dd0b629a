"""Compares each action's scoring distribution with the one that drew it, and finds greedy ones."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.core.checks import Check
from workbench.core.common_checks import COLLAPSE
from workbench.core.findings import Severity
from workbench.watching.backends.torch.tape import memory_of
from workbench.watching.backends.torch.tensors import measurable
from workbench.watching.events import Operations, on
from workbench.watching.learning.accusing import Fault, LearningRule
from workbench.watching.learning.graph import numbers
from workbench.watching.learning.reader import UpdateRead
from workbench.watching.learning.reading import Choice
from workbench.watching.rules.distributions.checks import DENSITY
from workbench.watching.rules.learning.checks import UNREAL
from workbench.watching.rules.ratio.rule import RATIO
from workbench.watching.rules.sampling import lines, slips, stored
from workbench.watching.rules.sampling.checks import DRAWS, GREEDY, SCORING
from workbench.watching.rules.sampling.draws import Drawn
from workbench.watching.rules.sampling.greedy import Greed, line_that_chose
from workbench.watching.rules.sampling.origins import dropout_behind, is_dropout, origin_of
from workbench.watching.rules.sampling.pairs import Pairs, Rollout
from workbench.watching.rules.sampling.slips import FEWEST_ROWS, Row, Slip
from workbench.watching.sites import Site

_MOST_CHOICES = 32
# It rests after so many rows have been compared with so many draws, or so many rollouts.
_MOST_COMPARISONS, _MOST_ROLLOUTS = 12_000_000, 96
_FEWEST_COMPARISONS = 80_000
"""A single row costs about as much as these."""
_KEPT_ROWS = 32


class Scoring(LearningRule):
    """Keeps the draws of each traced rollout until the update that scores them."""

    checks = (SCORING, GREEDY)

    def setup(self) -> None:
        self._rollout = Rollout(-1)
        self._rollouts = self._comparisons = self._last_draw = 0
        self._has_dropout = False
        self._dropouts: dict[Any, Site | None] = {}
        """By the line of a draw of this rollout: the dropout in the pass before it."""
        self._rows: dict[Any, list[Row]] = {}
        """By the line that scores: a few rows, for updates that have only one each."""
        self._greed = Greed()

    @property
    def _rests(self) -> bool:
        is_spent = self._rollouts > _MOST_ROLLOUTS or self._comparisons > _MOST_COMPARISONS
        return is_spent and not self.is_suspicious

    @on(Operations)
    def see_operations(self, event: Operations) -> None:
        for entry in () if self._rests else event.entries:
            if entry.op.draws and is_dropout(entry):
                self._has_dropout = True
            elif entry.op.draws and "attention" not in entry.op.name:
                self._last_draw = entry.index

    @on(Drawn)
    def keep(self, drawn: Drawn) -> None:
        if self._rollout.step != self.clock.step:
            self._rollout, self._dropouts = Rollout(self.clock.step), {}
            self._rollouts += 1
        if self._rests or self._rollout.is_full:
            return
        if self._has_dropout and drawn.site.key not in self._dropouts:
            found = dropout_behind(drawn.tape, drawn.origin.layer)
            self._dropouts[drawn.site.key] = found.site._replace(module=None) if found else None
        self._rollout.add(drawn, self._dropouts.get(drawn.site.key))

    @on(UpdateRead)
    def see_update(self, update: UpdateRead) -> None:
        if fault := self._greed.of_means(update.reading):
            self._accuse_greed(fault, update)
        if self._rests:
            self._rollout = Rollout(-1)
        for pairs in self._pairs_in(update):
            self._comparisons += max(pairs.near.size, _FEWEST_COMPARISONS)
            slip = self._slip_of(update, pairs) if pairs.choice.weighting else None
            if slip:
                self._report(update, pairs, slip)
            elif pairs.choice.is_discrete and (fault := self._greed.of_choices(pairs)):
                self._accuse_greed(fault, update)
        if self._greed.has_seen_draws:
            self.mark_checked(GREEDY)

    def _pairs_in(self, update: UpdateRead) -> Iterator[Pairs]:
        graph = update.reading.graph
        choices = [choice for choice in update.reading.choices if choice.of_policy]
        for choice in choices[:_MOST_CHOICES] if self._rollout.draws else ():
            if not (choice.weighting or not choice.trained.any()) or not _is_whole(update, choice):
                continue
            origin = origin_of(graph.tape, choice.output, choice.entry)
            if not origin or origin.features.shape[:-1].numel() != len(choice.actions):
                continue
            draws = [
                draw
                for draw in self._rollout.draws.get(origin.version(), ())
                if (draw.how != "gaussian") == choice.is_discrete
                and draw.actions.shape[1] == choice.actions.shape[1]
            ]
            if draws and len((pairs := Pairs(graph, choice, origin, draws)).rows):
                yield pairs

    def _slip_of(self, update: UpdateRead, pairs: Pairs) -> Slip | None:
        has_environment, key = bool(self.clock.env_steps), pairs.choice.entry.site.key
        if 2 * pairs.seen.sum() < len(pairs.rows) and (site := self._dropout_of(update, pairs)):
            enabled_at = update.reading.graph.update.models.line_that_enabled(site)
            return slips.dropout(pairs, site)._replace(site=enabled_at)
        is_discrete = pairs.choice.is_discrete
        if pairs.paired.sum() < 0.98 * pairs.seen.sum() and is_discrete:
            self._rows.pop(key, None)  # These are not the draws that are trained on.
            is_text = not has_environment and pairs.choice.trained.any()
            return slips.shift(pairs) or slips.padding(pairs) if is_text else None
        if not is_discrete and (changed := stored.changed_form(pairs)):
            # A ratio of 1 shows that the rollout scored the clipped action too, so that is meant.
            is_biased = self._ratio_severity() or (has_environment and not _has_ratio(pairs))
            return changed if changed.name != "clipped" or is_biased else None
        rows = slips.discrete_rows(pairs) if is_discrete else slips.gaussian_rows(pairs)
        earlier = self._rows.pop(key, [])
        rows = earlier + rows if len(rows) < FEWEST_ROWS else rows
        if not is_discrete or pairs.choice.output.shape[-1] < 1024 or len(rows) < FEWEST_ROWS:
            self._rows[key] = rows[-_KEPT_ROWS:]
        if len(rows) < FEWEST_ROWS:
            return None
        if is_discrete:
            slip = slips.temperature(pairs, rows, has_environment)
            slip = slip or slips.mask(pairs, rows, has_environment)
            if not (slip or slips.differ(rows, pairs.is_coarse)):
                self.mark_checked(SCORING)
            is_meant = slip and not self._ratio_severity() and _is_corrected(update, rows)
            return None if is_meant else slip
        self.mark_checked(SCORING)
        slip = slips.deviation(pairs, rows)
        is_meant = slip and slip.name == "deviation" and not self._ratio_severity()
        return None if is_meant and _has_ratio(pairs) else slip

    def _dropout_of(self, update: UpdateRead, pairs: Pairs) -> Site | None:
        """Not if one pass both drew and scored, or if the rows may be other people's."""
        layer, weighting = pairs.origin.layer, pairs.choice.weighting
        if not self._has_dropout or self._ratio_severity():  # That finding names dropout itself.
            return None
        if weighting is None or layer.index < max(self._last_draw, pairs.graph.fresh_from):
            return None
        is_logged = update.rows is not None and update.rows.of(pairs.choice.output) is not None
        if not (is_logged or weighting.weights.min() < 0 < weighting.weights.max()):
            return None
        found = dropout_behind(pairs.graph.tape, layer)
        return found.site if found else pairs.draws[0].dropout

    def _ratio_severity(self) -> str | None:
        found = (f.severity for f in self.findings.in_order() if f.code == RATIO.code)
        return next((severity for severity in found if severity != "note"), None)

    def _report(self, update: UpdateRead, pairs: Pairs, slip: Slip) -> None:
        check = UNREAL if slip.name == "padding" else SCORING
        self.mark_checked(check)
        is_explained = any(f.code == DENSITY.code for f in self.findings.in_order())
        if is_explained or (self.findings.get(check, slip.name) and not slip.locate):
            return
        severity: Severity = "error" if self._ratio_severity() == "error" else slip.severity
        evidence = {"slip": slip.name, **slip.evidence}
        evidence["drawn_at"] = (pairs.makers() or pairs.draws)[0].site.describe()
        evidence["scored_at"] = pairs.choice.entry.site.describe()
        site = lines.line_of(slip, update, pairs)
        follow: tuple[Check, ...] = (RATIO, GREEDY, COLLAPSE, DRAWS) if check is SCORING else ()
        ratio = pairs.choice.weighting and pairs.choice.weighting.ratio
        key = ratio.entry.site.key if ratio and check is SCORING else ()
        message, known = slip.message, self.findings.get(RATIO, key)
        if known and known.severity != "note" and not self.findings.get(check, slip.name):
            # It keeps its code, and gains its cause and line.
            if "slip" in known.evidence and not slip.locate:
                return
            check, follow = RATIO, follow[1:]
            message = f"{known.message.partition('. ')[0]}. {message}"
            evidence |= {"largest_log_ratio": known.evidence.get("largest_log_ratio")}
        locate = slip.locate if self.clock.env_steps else None
        fault = Fault(check, slip.name, message, slip.fix, site, locate, severity, evidence, follow)
        fault.key = key if check is RATIO else slip.name
        self.accuse(fault, update.blame())

    def _accuse_greed(self, found: tuple[str, Site, bool], update: UpdateRead) -> None:
        message, site, is_exact = found
        fix = "Draw the actions that are trained on. Keep the greedy choice for evaluation."
        locate = None
        if self.clock.env_steps and not is_exact:
            gaussians = [choice for choice in update.reading.choices if not choice.is_discrete]
            means = np.concatenate([[], *(choice.actions.ravel() for choice in gaussians)])
            locate = partial(line_that_chose, means)
            site = (lines.acting_call(update, gaussians[0]) if gaussians else None) or site
        fault = Fault(GREEDY, "greedy", message, fix, site, locate)
        fault.explains = RATIO, COLLAPSE, DRAWS
        self.accuse(fault, update.blame())


def _is_whole(update: UpdateRead, choice: Choice) -> bool:
    """Whether the table is the distribution. Bare logits are if their own logsumexp is taken."""
    if not choice.is_discrete:
        return True
    if not measurable(table := choice.output):
        return False
    first = table.detach()[(0,) * (table.dim() - 1)].float()
    if min(abs(first.sum() - 1), abs(first.exp().sum() - 1)) < 0.02:
        return True
    sums = (e for e in update.reading.graph.differentiated if e.op.name == "logsumexp")
    return any(memory_of(entry.args[0]) == memory_of(table) for entry in sums)


def _has_ratio(pairs: Pairs) -> bool:
    return bool(pairs.choice.weighting and pairs.choice.weighting.ratio)


def _is_corrected(update: UpdateRead, rows: list[Row]) -> bool:
    """Whether the loss is given the drawing probabilities, as an importance weight needs them."""
    drawn = np.array([row.drawn[row.action] for row in rows])
    slack = 0.05 * np.abs(drawn - [row.scored[row.action] for row in rows]) + 1e-6
    for entry in update.reading.graph.update.entries:
        for read in entry.inputs if entry.op.name in ("sub", "div") else ():
            if read.requires_grad or read.numel() > 1 << 16 or (given := numbers(read)) is None:
                continue
            if entry.op.name == "div":
                given = torch.from_numpy(given).log().numpy()
            # It must hold these, and not merely so many numbers that some are near.
            near, by_chance = (
                (np.abs(given - (drawn + off * slack)[:, None]) <= 0.02 * slack[:, None] + 2e-6)
                .any(1)
                .mean()
                for off in (0, 5)
            )
            if near >= 0.9 and by_chance < near:
                return True
    return False
