"""Finds a policy that has stopped exploring before it solved its task.

Whether it is solved is told from the returns. They are the environment's; a script without one,
such as a bandit, shows its rewards only as the weights of its log-probabilities.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributions import Categorical

from workbench.core.common_checks import COLLAPSE
from workbench.inspecting.logs.thresholds import ENTROPY_OF_UNIFORM
from workbench.watching.backends.torch.tape import CONVERSIONS, Entry
from workbench.watching.backends.torch.tensors import capturing, measurable
from workbench.watching.backends.torch.update import Update
from workbench.watching.context import Clock
from workbench.watching.events import (
    AfterStep,
    Draw,
    EpisodeEnd,
    Finish,
    Measurement,
    Operations,
    Review,
    TracedUpdate,
    on,
)
from workbench.watching.rule import Rule
from workbench.watching.sites import Site, is_repeated

DEVIATION_SHARE, DEVIATION_FLOOR = 0.01, 1e-4
LOOKS = 8
_STEPS_APART = 64
_STEPS_TO_SOLVE = 256
"""After so many, the returns should show whether the task was solved."""
_MAX_DRAWS_APART = 499
_MAX_SITES = 100


@dataclass
class _Spread:
    widest: float = 0.0
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=LOOKS))


class _Collapse(NamedTuple):
    step: int
    site: Site
    words: str
    evidence: dict[str, Any]


class Collapse(Rule):
    """Measures the entropy or the deviation of the distributions that actions are drawn from."""

    checks = (COLLAPSE,)
    unchecked = "too few actions were drawn by torch.distributions or torch.multinomial"

    def setup(self) -> None:
        self._look_at = 0
        self._spreads: dict[Any, _Spread] = {}
        self._collapse: _Collapse | None = None
        self._progress = Progress(self.clock)

    @on(Draw)
    def see_draw(self, draw: Draw) -> None:
        if draw.number >= self._look_at:
            self._look_at = draw.number + min(1 + draw.number // 32, _MAX_DRAWS_APART)
            law = draw.distribution
            if isinstance(law, Categorical):
                self._see_probabilities(law.probs, draw.site)
            elif measurable(law.scale) and not capturing():
                deviation = law.scale.float().log().mean().exp()
                self.deferred.read(deviation, partial(self._see_deviation, draw.site))

    @on(Operations)
    def see_bare_draws(self, event: Operations) -> None:
        """Those that use no distribution object, or one in compiled code."""
        draws = (entry for entry in event.entries if entry.op.name == "multinomial")
        bare = [e for e in draws if e.site.through is None or is_repeated(e.site)]
        for entry in bare[-LOOKS:]:
            if entry.inputs[0].requires_grad or entry.args[1] == 1:  # not prioritised replay
                self._see_probabilities(entry.inputs[0], entry.site)

    @on(EpisodeEnd)
    def see_returns(self, end: EpisodeEnd) -> None:
        self._progress.see_returns(end.returns)

    @on(TracedUpdate)
    def see_rewards(self, event: TracedUpdate) -> None:
        if self._spreads:
            self._progress.see(event.update)

    @on(AfterStep)
    def judge_again(self, event: AfterStep) -> None:
        if self.clock.step % _STEPS_APART == 0:
            self._judge()

    @on(Review)
    @on(Finish)
    def finish(self, event: Finish | Review) -> None:
        self._judge()

    def _see_probabilities(self, probs: torch.Tensor, site: Site) -> None:
        if not measurable(probs) or probs.shape[-1] < 2 or capturing():
            return
        probs = probs.float() / probs.sum(-1, keepdim=True)
        entropy = torch.special.entr(probs).sum(-1).mean()
        figures = torch.stack([entropy, (probs > 0).sum(-1).float().log().mean()])
        self.deferred.read(figures, partial(self._see_entropy, site))

    def _see_entropy(self, site: Site, figures: Any) -> None:
        entropy, legal = figures.tolist()
        if not math.isfinite(entropy):
            return
        spread = self._note(site, "entropy", entropy)
        # Probabilities that underflow to 0 look masked, so the most that were ever legal count.
        spread.widest = max(spread.widest, legal, math.log(2))
        mean = sum(spread.recent) / LOOKS
        if len(spread.recent) == LOOKS and mean < ENTROPY_OF_UNIFORM * spread.widest:
            words = f"entropy is {mean:.2g} nats, of at most {spread.widest:.2g}"
            self._collapsed(site, words, {"entropy": mean, "uniform_entropy": spread.widest})

    def _see_deviation(self, site: Site, figure: Any) -> None:
        if math.isfinite(deviation := figure.item()):
            spread = self._note(site, "deviation", deviation)
            spread.widest = max(spread.widest, deviation)
            limit = max(DEVIATION_FLOOR, DEVIATION_SHARE * spread.widest)
            if len(spread.recent) == LOOKS and max(spread.recent) < limit:
                words = f"standard deviation is {deviation:.2g}, and was {spread.widest:.2g}"
                self._collapsed(site, words, {"deviation": deviation, "widest": spread.widest})

    def _note(self, site: Site, what: str, value: float) -> _Spread:
        key = what, site.key if len(self._spreads) < _MAX_SITES else None
        spread = self._spreads.setdefault(key, _Spread())
        spread.recent.append(value)
        if len(spread.recent) == LOOKS:
            self.mark_checked()
        self.emit(Measurement(f"{what}@{site.label}", self.clock.step, value))
        return spread

    def _collapsed(self, site: Site, words: str, evidence: dict[str, Any]) -> None:
        if self._collapse is None:
            self._collapse = _Collapse(self.clock.step, site, words, evidence)
            self._judge()

    def _judge(self) -> None:
        """A policy may stop exploring once its task is solved, which later returns can change."""
        if self._collapse is None:
            return
        step, site, words, evidence = self._collapse
        standing = self._progress.standing(step)
        if standing.solved:
            self.findings.withdraw(COLLAPSE)
            return
        message = (
            f"The policy has stopped exploring: at optimiser step {step:,} its {words}. "
            f"{standing.words}"
        )
        fix = (
            "Unless the task is solved: add an entropy bonus, lower the learning rate, "
            "normalise the advantages, or bound the logits or the log-deviation."
        )
        self.report(COLLAPSE, "warning", message, fix, site, evidence, step=step)
        self.findings.hold_back(COLLAPSE, None, self.clock.step < step + _STEPS_TO_SOLVE)


STANDARD_ERRORS = 3.5
"""By how many the return must have risen."""
_FEWEST, _RECENT = 3, 32
_KEPT_BATCHES, _KEPT_OF_A_BATCH = 2048, 256
# Early returns that beat the recent ones by this share of the rise show that a better policy was
# passed by, if at their rate this many would have come again.
_MARGIN, _MISSED = 0.1, 10
_LOG_PROBABILITIES = {"_log_softmax", "logsumexp", "log", "pow", "nll_loss_forward"}
_SELECTIONS = {"index", "index_select", "repeat", *CONVERSIONS}


class Standing(NamedTuple):
    solved: bool
    words: str
    """What the returns did, in a sentence."""


class _Returns:
    """Batches of returns with their optimiser steps. Of a long run, only every nth is kept."""

    def __init__(self) -> None:
        self.batches: list[tuple[int, Any]] = []
        self._offered, self._every = 0, 1

    def add(self, step: int, values: Any) -> None:
        self._offered += 1
        if self._offered % self._every == 0:
            values = np.array(values, float, ndmin=1)
            values = values[np.isfinite(values)][:: 1 + values.size // (_KEPT_OF_A_BATCH + 1)]
            self.batches += [(step, values)] * (len(values) > 0)
        if len(self.batches) > _KEPT_BATCHES:
            del self.batches[2 * _RECENT :: 2]
            self._every *= 2


class Progress:
    """Tells whether a policy has solved its task, from the returns that it has earned so far."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._episodes, self._rewards = _Returns(), _Returns()

    def see_returns(self, returns: float | Sequence[float]) -> None:
        self._episodes.add(self._clock.step, returns)

    def see(self, update: Update) -> None:
        if len(self._episodes.batches) < _RECENT and (rewards := _rewards(update)) is not None:
            self._rewards.add(self._clock.step, rewards.detach().flatten().cpu().double().numpy())

    def standing(self, collapsed_at: int) -> Standing:
        """Compares the latest returns with those before the optimiser step `collapsed_at`."""
        for kind, batches in (
            ("return", self._episodes.batches),
            ("reward", self._rewards.batches),
        ):
            if len(batches) >= 2 and sum(len(values) for _, values in batches) >= 2 * _FEWEST:
                return _standing(kind, batches, collapsed_at)
        return Standing(False, "Too few returns were seen to tell whether the task is solved.")


def _standing(kind: str, batches: list[tuple[int, Any]], collapsed_at: int) -> Standing:
    if all(len(v) > 2 and abs(v.mean()) <= 1e-4 * v.std() + 1e-7 for _, v in batches):
        return _standing_of_advantages([values for _, values in batches])
    values = np.concatenate([values for _, values in batches])
    before = sum(len(values) for step, values in batches if step < collapsed_at)
    before = int(np.clip(before, _FEWEST, len(values) - _FEWEST))
    since = len(values) - before
    earlier, recent = values[:before], values[-max(min(since, _RECENT), since // 2) :]
    # Learning may be quick or slow, so the start is taken at several lengths.
    starts = [earlier[: max(_FEWEST, before // parts)] for parts in (64, 16, 4, 1)]
    start = max(
        starts, key=lambda start: _rise(start, recent) if len(start) >= min(8, before) else -np.inf
    )
    rise, top = recent.mean() - start.mean(), recent.max()
    stays_at_top = rise > 0 and recent.min() >= values.max() - 1e-6 * abs(top)
    course = f"The mean {kind} went from {start.mean():.3g} to {recent.mean():.3g}"
    if not stays_at_top and not _rise(start, recent) > STANDARD_ERRORS:
        return Standing(False, f"{course}, which is no clear rise.")
    margin = _MARGIN * rise + recent.std() * (len(recent) < _RECENT)
    bars = np.quantile(recent, [0.9, 0.98, 1]) + margin
    if any(_passes_more_often(each, recent, bar) for each in starts for bar in bars):
        return Standing(
            False, f"{course}, but it no longer reaches the {earlier.max():.3g} it did."
        )
    best = max(np.array_split(values, max(1, len(values) // len(recent))), key=np.mean)
    if best.mean() - recent.mean() > 0.25 * rise and _rise(recent, best) > STANDARD_ERRORS:
        return Standing(False, f"{course}, but it has fallen from {best.mean():.3g}.")
    return Standing(True, f"{course}.")


def _standing_of_advantages(batches: list[Any]) -> Standing:
    """They are centred, so they show only whether the last few other choices did any better."""
    last = [values for values in batches if values.std() > 1e-6][-8:]
    if len(last) >= _FEWEST and all(np.median(v) >= v.max() - 1e-6 * v.std() for v in last):
        return Standing(True, "Its usual choice was the best of each batch.")
    return Standing(False, "Only advantages were seen, which do not show the task to be solved.")


def _passes_more_often(early: Any, recent: Any, bar: float) -> bool:
    count, by_chance = (early > bar).sum(), (recent > bar).mean() * len(early)
    beyond_chance = count >= _FEWEST + 2 * by_chance + STANDARD_ERRORS * np.sqrt(by_chance)
    return bool(beyond_chance and count / len(early) * len(recent) >= _MISSED)


def _rise(start: Any, end: Any) -> float:
    """In standard errors. A few equal values are no proof that the start had no spread."""
    spread = max(start.var(), end.var()) / len(start) + end.var() / len(end)
    return float((end.mean() - start.mean()) / (np.sqrt(spread) + 1e-9 * abs(end.mean()) + 1e-300))


def _rewards(update: Update) -> torch.Tensor | None:
    """What the update weights its log-probabilities with, before a baseline or a scale."""
    found, scored = None, set[int]()
    path = update.differentiated(update.loss)
    for entry in path:
        reads = any(update.comes_from(read, entry, scored) for read in entry.inputs)
        if reads or entry.op.name in _LOG_PROBABILITIES:
            scored.add(entry.index)
        if entry.op.name == "mul" and reads and not entry.site.through:
            for weight in (t for t in entry.inputs if measurable(t) and not t.requires_grad):
                rewards, centred = _behind_baseline(update, weight, entry)
                if centred:
                    return rewards
                found = rewards if found is None else found
    return _pathwise_rewards(update) if found is None else found


def _behind_baseline(
    update: Update, weight: torch.Tensor, product: Entry
) -> tuple[torch.Tensor, bool]:
    """The reward from which a baseline was taken, and true; or else the weight as it is."""
    tensor = weight
    while (entry := update.tape.maker(tensor)) and entry.inputs and entry.inputs[0] is not tensor:
        name, first = entry.op.name, entry.inputs[0]
        if name == "sub" and measurable(first) and first.numel() == tensor.numel():
            return first, True
        if name == "neg" and entry.site.key == product.site.key:  # the sign of the loss
            weight = first
        elif not (entry.op.view or name in _SELECTIONS or name == "div"):
            break
        tensor = first
    return weight, False


def _pathwise_rewards(update: Update) -> torch.Tensor | None:
    """Minus the losses of the samples, if the loss is only their mean and has a draw in it."""
    entry, sign = update.computed_by(update.loss), -1
    if entry and entry.op.name == "neg":
        entry, sign = update.computed_by(entry.inputs[0]), 1
    if entry is None or entry.op.name not in ("mean", "sum") or not measurable(entry.inputs[0]):
        return None
    draws = (update.draw_of(read) for each in update.entries for read in each.inputs)
    drawn = any(draw and draw.op.name.startswith(("normal", "randn")) for draw in draws)
    return sign * entry.inputs[0] if drawn else None
