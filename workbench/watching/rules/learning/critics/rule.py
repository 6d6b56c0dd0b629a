"""Pools each critic's latest batches, since ends are rare, and judges the pool."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.watching.events import OptimiserMade, on
from workbench.watching.learning.accusing import Fault, LearningRule, points
from workbench.watching.learning.alignment import RewardForm
from workbench.watching.learning.bootstrap import entropy_in
from workbench.watching.learning.reader import CriticUnderstood, UpdateRead
from workbench.watching.learning.samples import Sample, joined, samples_in
from workbench.watching.rules.learning.checks import MISALIGNED, TARGET
from workbench.watching.rules.learning.critics import formula, parts
from workbench.watching.rules.learning.critics.batch import Batch
from workbench.watching.rules.learning.critics.ends import Ends

_POOLED_ROWS = 1500
_FEWEST_NEW_ROWS = 6
_MOST_POOLS = 8
_END_WORDS = {
    "terminations": ("a termination", "terminations"),
    "time_limits": ("a time limit", "time limits"),
    "ends": ("an end of unknown kind", "ends of unknown kind"),
}


@dataclass
class _Pool:
    """The latest batches of one critic."""

    samples: deque[Sample] = field(default_factory=deque)
    updates: int = 0
    unjudged: int = 0
    ends: dict[str, str] = field(default_factory=dict)
    """What it has been seen to do at each kind of end."""

    def add(self, sample: Sample) -> None:
        while sum(len(each.states) for each in self.samples) > _POOLED_ROWS:
            self.samples.popleft()
        self.samples.append(sample.without_tensors())
        self.updates += 1
        self.unjudged += len(sample.states)


class Critics(LearningRule):
    """Judges a row's states, action, reward and end in turn, and says what the target is."""

    checks = (MISALIGNED, TARGET)

    def setup(self) -> None:
        self._pools: dict[Any, _Pool] = {}
        self._described = -1
        """How many matched rows the description is of."""

    @on(OptimiserMade)
    def see_next_job(self, event: OptimiserMade) -> None:
        """The same lines may now run with another discount, or on another environment."""
        self._pools.clear()

    @on(UpdateRead)
    def see_update(self, update: UpdateRead) -> None:
        for place, sample in enumerate(samples_in(update)):
            key = sample.site.key, place
            if key not in self._pools and len(self._pools) >= _MOST_POOLS:
                continue
            pool = self._pools.setdefault(key, _Pool())
            pool.add(sample)
            if pool.unjudged >= _FEWEST_NEW_ROWS or self.is_suspicious:
                pool.unjudged = 0
                with np.errstate(all="ignore"):
                    faults = self._judge(Batch(update, sample, joined(pool.samples)), pool)
                    # The same evidence is asked of several updates.
                    for fault in faults if pool.updates > 1 else ():
                        self.accuse(fault, update.blame())

    def _judge(self, batch: Batch, pool: _Pool) -> list[Fault]:
        states, actions = parts.of_states(batch), parts.of_actions(batch)
        if actions is True:
            self.mark_checked(MISALIGNED)
        has_target = np.isfinite(batch.rows.factors).any()
        rewards = parts.of_rewards(batch) if has_target else None
        # One part that is out of step makes the others look so.
        faults = [found for found in (states, actions, rewards) if isinstance(found, Fault)][:1]
        is_misaligned = bool(faults)
        if not has_target:
            return faults
        form = rewards if isinstance(rewards, RewardForm) else None
        is_relabelled = form is None and any(stream.parts > 1 for stream in batch.log.streams[-8:])
        if (ends := Ends(batch)).are_enough and not is_relabelled:
            self.mark_checked(TARGET)
            pool.ends |= ends.handling()
            is_sure = ("mask-inverted", "time-limit")  # These show by any transition.
            faults += [f for f in ends.faults() if not is_misaligned or f.slip in is_sure]
        entropy = self._judge_formula(batch, form, faults)
        if batch.last.found.sum() >= min(self._described, _POOLED_ROWS // 2):
            self._described = int(batch.last.found.sum())
            self._describe(batch, form, entropy, pool.ends)
        return faults

    def _judge_formula(self, batch: Batch, form: RewardForm | None, faults: list[Fault]) -> int:
        """Adds to the faults, and returns the sign with which the target counts entropy."""
        bootstrap, rewards = batch.latest.bootstrap, batch.rows.rewards
        # Without an environment, what is never above 0 is a reward: a cost is never below.
        is_penalty = not batch.log.streams and np.nanmin(rewards) < 0 and np.nanmax(rewards) <= 0
        sign = form.sign if form else int(is_penalty)
        least_at = formula.takes_least_at(batch, bootstrap) if bootstrap else None
        self.emit(CriticUnderstood(batch.latest.heads, sign, batch.latest.columns, least_at))
        if bootstrap is None:
            return 0
        entropy = entropy_in(batch.graph, bootstrap)
        found = (
            formula.gradient_flows(batch, bootstrap),
            formula.wrong_entropy(entropy[1]) if entropy and entropy[0] * sign < 0 else None,
            None if batch.states_disagree else formula.chosen_in_present_state(batch, bootstrap),
        )
        faults.extend(filter(None, found))
        return entropy[0] if entropy else 0

    def _describe(
        self, batch: Batch, form: RewardForm | None, entropy: int, ends: dict[str, str]
    ) -> None:
        rows, gamma = batch.rows, batch.discount ** (1 / batch.steps)
        value = "Q′(next)" if rows.columns or batch.latest.action else "V(next)"
        if entropy:
            value = f"({value} {'−' if entropy > 0 else '+'} α · log π)"
        reward = form.words if form else "the script's own reward"
        power = f"^{batch.steps}" * (batch.steps > 1)
        said = [f"Target = {reward} + {gamma:.4g}{power} × {value}"]
        for kind, (one, many) in _END_WORDS.items():
            if kind in ends and (kind != "ends" or len(ends) == 1):
                said.append(f"0 after {one}" if ends[kind] == "stops" else f"bootstraps at {many}")
        words = "; ".join(said) + "."
        unseen = [kind[:-1].replace("_", " ") for kind in list(_END_WORDS)[:2] if kind not in ends]
        if not batch.last.found.any():
            words += " Its rewards and ends could not be compared with any transition."
        elif unseen and "ends" not in ends:
            words += f" No {' or '.join(unseen)} was among the matched rows."
        logged = np.nan_to_num(batch.last.agreed(batch.log.ends(batch.last.at)))
        self.understanding.say(
            "target",
            words,
            gamma=round(gamma, 5),
            steps=batch.steps,
            reward_scale=form and form.scale and float(f"{form.scale:.5g}"),
            terminations=ends.get("terminations", ends.get("ends", "unseen")),
            time_limits=ends.get("time_limits", "unseen"),
            plot=points(logged, script=rows.targets, recomputed=batch.recomputed()),
        )
