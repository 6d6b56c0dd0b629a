"""Rollouts of sequences: a mask over prompts, padding and tool output, or one reward for each."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.arrays import as_array
from workbench.core.findings import Finding, Where
from workbench.formats.names import Vocabulary
from workbench.inspecting.rollouts.arrays import Ends, Flags, Floats, Rollout
from workbench.inspecting.rollouts.boundaries import BOUNDARY, wording
from workbench.inspecting.rollouts.judgement import Judgement

_MASKS = Vocabulary("token_masks")


def mask_rank(name: str) -> int | None:
    """Ranks the name of a mask that is 1 at the steps that count. Of two, the lower wins."""
    match = _MASKS.match_last(name)
    return None if match is None else match.rank


def mask_in(arrays: Mapping[str, Any], shape: tuple[int, ...]) -> Floats | None:
    """Returns the best mask of the rewards' shape that leaves out some steps, and keeps some."""
    ranks = {
        n: rank for n, a in arrays.items() if a is not None and (rank := mask_rank(n)) is not None
    }
    for name in sorted(ranks, key=ranks.__getitem__):
        mask = as_array(arrays[name])
        if mask.shape == shape and mask.dtype.kind in "biuf" and {*np.unique(mask)} == {0, 1}:
            return np.asarray(mask, np.float64)
    return None


def padding_in(found: Mapping[str, Floats]) -> Floats | None:
    """Returns the mask that was not saved, if values, rewards and advantages are 0 together."""
    arrays = [found[role] for role in ("values", "rewards", "advantages") if role in found]
    zeros: list[Flags] = [array == 0 for array in arrays if array.shape == found["rewards"].shape]
    if len(zeros) < 3 or not 0 < zeros[0].mean() < 1:
        return None
    return np.asarray(~zeros[0], float) if (zeros[1] & zeros[2])[zeros[0]].all() else None


def is_token_mask(mask: Flags) -> bool:
    """Whether it leaves out runs of steps. A mask of 1 − done has single zeros."""
    runs = ~mask[1:] & ~mask[:-1]
    return bool(runs.sum() >= 0.3 * (~mask[1:-1]).sum())


class Masking:
    """Moves each sequence's unmasked steps together, so that it can be judged as any rollout."""

    def __init__(self, rollout: Rollout, mask: Flags) -> None:
        self._rollout, self._mask = rollout, mask
        self._order = np.argsort(~mask, axis=0, kind="stable")
        self._kept = self._packed(mask)
        self._last = self._kept & ~np.vstack([self._kept[1:], np.zeros_like(mask[:1])])

    def judged(self, judge: Callable[[Rollout], list[Judgement]]) -> list[Judgement]:
        """Credit may skip the masked steps, or be discounted through them, but not stop there."""
        skipping = judge(self._without_masked(self._rollout.rewards))
        faults = [judgement for judgement in skipping if judgement.errors]
        if faults and faults[-1].subject.theirs.shape == self._mask.shape:
            through = judge(self._without_masked(self._rewards_through(faults[-1])))
            if not any(judgement.errors for judgement in through):
                return through
        for judgement in faults:
            judgement.findings = [self._named(finding) for finding in judgement.findings]
        return skipping

    def _packed(self, array: Any) -> Any:
        return np.take_along_axis(array, self._order, axis=0)

    def _without_masked(self, rewards: Floats) -> Rollout:
        rollout, kept = self._rollout, self._kept

        def packed(array: Floats | None) -> Any:
            return None if array is None else np.where(kept, self._packed(array), 0)

        # A sequence that fills its row may have been cut short, and bootstrap.
        full = self._last & self._mask[-1]
        values, finals = packed(rollout.values), self._packed(rollout.final_values)
        return replace(
            rollout,
            rewards=np.where(kept, self._packed(rewards), np.nan),
            values=values,
            next_values=np.vstack([values[1:], 0 * values[:1]]),
            final_values=np.where(full & np.isnan(finals), rollout.next_values[-1], finals),
            advantages=packed(rollout.advantages),
            returns=packed(rollout.returns),
            readings=tuple(self._ends(ends, full) for ends in rollout.readings),
        )

    def _ends(self, ends: Ends, full: Flags) -> Ends:
        so_far = self._packed(ends.ended.cumsum(0))
        before = so_far - self._packed(ends.ended)
        flagged = self._packed(ends.ended) & self._kept
        # An end that is flagged at a masked step belongs to the last step before it.
        hidden = np.vstack([before[1:] > so_far[:-1], np.zeros_like(full[:1])])
        return Ends(
            self._packed(ends.terminated) | ~self._kept | (self._last & ~full & ~flagged),
            self._packed(ends.truncated) & self._kept,
            self._packed(ends.either) | ((hidden | full) & ~flagged),
            convention=ends.convention,
        )

    def _rewards_through(self, judgement: Judgement) -> Floats:
        """Returns rewards that include what a step gains when the sum runs through the mask."""
        rollout, mask, using = self._rollout, self._mask, judgement.parameters
        advantages = np.zeros(mask.shape)
        np.put_along_axis(advantages, self._order, judgement.subject.advantages(using), axis=0)
        # Padding begins after the last reward, which TRL puts one step past the last token.
        live = np.logical_or.accumulate((mask | (rollout.rewards != 0))[::-1])[::-1]
        rewards, goes_on = rollout.rewards.copy(), ~rollout.readings[0].ended
        through = skipping = np.zeros(mask.shape[1])
        for t in reversed(range(len(mask))):
            through, skipping, value = (
                through * goes_on[t],
                skipping * goes_on[t],
                rollout.values[t],
            )
            own = np.where(mask[t], advantages[t], rewards[t] + through - value)
            rewards[t] += through - skipping
            through = live[t] * using.gamma * (value + using.gae_lambda * own)
            skipping = np.where(mask[t], through, skipping)
        return np.asarray(rewards)

    def _named(self, finding: Finding) -> Finding:
        """Blames the mask for a fault that lies just before masked steps."""
        if not finding.where.index or finding.code != BOUNDARY.code:
            return finding
        at, sequence = finding.where.index
        step, name = int(self._order[at, sequence]), finding.evidence["array"]
        if step + 1 == len(self._mask) or self._mask[step + 1, sequence]:
            return finding
        if self._last[at, sequence]:
            mistake = "padding-leaks"
        elif finding.evidence["formula"] == "false-ends":
            mistake = "mask-cuts"
        else:
            return finding
        count, (words, fix) = finding.evidence["steps"], wording(mistake, name)
        place = f"{count:,} in all, the first at step {step} of environment {sequence}"
        return replace(
            finding,
            message=f"{words} ({place}).",
            fix=fix,
            where=Where(step=step, index=(step, sequence)),
            evidence=finding.evidence | {"formula": mistake},
        )


def one_for_each_sequence(found: Mapping[str, Floats]) -> tuple[Floats, Floats] | None:
    """Returns each sequence's reward and advantage, if all its tokens share that, as in GRPO."""
    rewards, advantages = found["rewards"], found.get("advantages")
    if advantages is None or "values" in found or rewards.shape != advantages.shape:
        return None
    if rewards.ndim == 1:
        return rewards, advantages
    mask = found["mask"] != 0 if "mask" in found else advantages != 0
    if rewards.ndim > 2 or mask.sum(1).max() < 2:
        return None
    shared = np.where(mask.any(1), advantages[np.arange(len(mask)), mask.argmax(1)], 0)
    return (
        (rewards.sum(1), shared) if np.allclose(advantages * mask, shared[:, None] * mask) else None
    )


def group_size(rewards: Floats, advantages: Floats) -> int | None:
    """Returns the size of the groups of neighbours whose mean reward is the baseline, if any is."""
    for size in (n for n in range(2, min(len(rewards), 4096) + 1) if len(rewards) % n == 0):
        centred, theirs = rewards.reshape(-1, size), advantages.reshape(-1, size)
        centred = centred - centred.mean(1, keepdims=True)
        scales = (centred * theirs).sum(1) / np.maximum((centred**2).sum(1), 1e-30)
        tied = np.ptp(centred, axis=1) == 0
        close = np.allclose(theirs, scales[:, None] * centred, 0.02, 1e-3 * np.abs(theirs).max())
        if close and (tied | (scales > 0)).all() and not tied.all():
            return size
    return None
