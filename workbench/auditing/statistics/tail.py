"""Are rare actions drawn as often as they should be, and can each of them be drawn?"""

import math

import numpy as np

from workbench.auditing.statistics.bias import Pooled
from workbench.core.findings import Finding

_FIX = (
    "Keep the noise and the sums in float32 or better, and do not clamp or cut small probabilities."
)


def check_tail(pooled: Pooled) -> Finding | None:
    """In each row, every action but the likeliest is equally rare."""
    rare = pooled.target < pooled.target.max(1, keepdims=True)
    share = pooled.alpha / 3
    both = [
        np.stack([(x * rare).sum(1), (x * ~rare).sum(1)], 1) for x in (pooled.counts, pooled.target)
    ]
    mass = Pooled(both[0], both[1], share, pooled.tolerance)
    if mass.deviations.max() >= 1:
        row = int(mass.deviations.max(1).argmax())
        seen, wanted = float(mass.seen[row, 0]), float(mass.target[row, 0])
        message = (
            f"Rare actions are drawn too {'seldom' if seen < wanted else 'often'}: "
            f"{int(rare[row].sum()):,} actions of probability {pooled.target[row].min():.2g} "
            f"should together get {wanted:.4g} of the draws, and get {seen:.4g}."
        )
        return Finding(
            "sampler.tail", "error", message, _FIX, evidence={"seen": seen, "target": wanted}
        )
    for counts in (row[is_rare] for row, is_rare in zip(pooled.counts, rare, strict=True)):
        actions, draws, distinct = len(counts), int(counts.sum()), int((counts > 0).sum())
        if _log_chance_of_so_few(actions, draws, distinct) < math.log(share / len(rare)):
            message = (
                f"{draws:,} draws of {actions:,} equally rare actions reached only {distinct:,} "
                "of them: the noise is too coarse to reach the rest."
            )
            return Finding("sampler.tail", "error", message, _FIX, evidence={"reached": distinct})
    if uneven := Pooled(pooled.counts, pooled.target, share, pooled.tolerance).finding(False):
        return Finding("sampler.tail", "error", f"Rare actions are uneven. {uneven.message}", _FIX)
    return None


def _log_chance_of_so_few(actions: int, draws: int, distinct: int) -> float:
    """An upper bound, weighted so that it holds for all numbers of draws at once."""
    if not draws:
        return 0.0
    ways = (
        math.lgamma(actions + 1) - math.lgamma(distinct + 1) - math.lgamma(actions - distinct + 1)
    )
    return ways + draws * math.log(distinct / actions) + math.log(draws * (draws + 1))
