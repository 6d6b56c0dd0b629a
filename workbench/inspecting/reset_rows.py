"""Finds stored rows in which the environment only reset, and ignored its action."""

import numpy as np

from workbench.core.checks import Check
from workbench.core.findings import Finding, Where
from workbench.formats.stored import Array

RESET_ROWS = Check(
    code="dataset.reset-rows",
    severities=("error", "warning"),
    commands=("inspect", "train"),
    summary="Steps that only reset an environment are stored as transitions.",
    explanation="""
        A vector environment of Gymnasium 1.x resets in the step after an episode's end. That step
        ignores its action, pays 0, and leads from the final observation to the next episode's
        first. A learner takes it for a way to start afresh.

        Such rows are found by value, also in a shuffled buffer: at least five follow an end, are
        unpaid, and hold the jump that a reset makes. It is an error in a dataset. It is a warning
        in a rollout, whose loss may leave them out; there the values stand in for observations.
    """,
    bad="buffer.add(obs, action, reward, next_obs, terminated)",
    good="buffer.add(*(x[~ended_before] for x in (obs, action, reward, next_obs, terminated)))",
    unchecked="Fewer than five episodes end.",
)

FEWEST_ENDS = 5
MOST_COMPARED = 200


def is_beyond_chance(count: int, unpaid_share: float) -> bool:
    """Whether so many rows would hardly all be unpaid, if that share of the other rows is."""
    return unpaid_share**count < 1e-4


def jump_ratio(before: Array, own: Array, after: Array) -> float:
    """Returns how much farther these rows move than the rows that ended before them.

    The arguments are the observations of those earlier rows, of these rows, and after them.
    """
    before, own, after = (a.reshape(len(a), -1).astype(np.float64) for a in (before, own, after))
    into, out = (np.abs(a - b).sum(1).mean() for a, b in ((before, own), (own, after)))
    return float(out / into) if into else float("inf") if out else 0.0


def only_reset(before: Array, own: Array, after: Array, unpaid_share: float) -> bool:
    """Whether unpaid rows that follow ends hold the reset, which otherwise lies before them."""
    with np.errstate(all="ignore"):
        ratio = jump_ratio(before, own, after)
        spreads = [float(a.astype(np.float64).std(0).sum()) for a in (own, after)]
    # Where distance means little, as between a grid's cells, starts are still fewer than ends.
    has_hint = is_beyond_chance(len(own), unpaid_share) or spreads[1] < spreads[0] / 2
    return ratio > (1.25 if has_hint else 2.5)


def in_dataset(count: int, total: int, row: int) -> Finding:
    return RESET_ROWS.error(
        f"{count:,} of {total:,} rows ({count / total:.1%}), the first row {row:,}, only reset "
        "the environment: each leads from an episode's final observation to the next one's first, "
        "and pays 0 whatever its action.",
        "Store no row for the step after an end, or make the environment reset in the same step.",
        Where(index=(row,)),
        {"count": count},
    )


def in_rollout(rewards: Array, values: Array | None, theirs: Array, ended: Array) -> list[Finding]:
    """Returns a warning if the row after each end only resets, and its result is not masked."""
    steps, envs = np.nonzero(ended[:-2])
    steps += 1
    if len(steps) < FEWEST_ENDS or rewards[steps, envs].any() or ended[steps, envs].any():
        return []
    if not theirs[steps, envs].any():
        return []
    others = np.count_nonzero(rewards == 0) - len(steps)
    # The first real steps may be unpaid more often than the rest.
    unpaid = max(others / (rewards.size - len(steps)), (rewards[steps + 1, envs] == 0).mean())
    ratio = 1.0 if values is None else jump_ratio(*(values[steps + n, envs] for n in (-1, 0, 1)))
    by_jump = ratio > 2.5 and len(steps) >= 2 * FEWEST_ENDS
    if not (by_jump or (is_beyond_chance(len(steps), unpaid) and ratio > 0.5)):
        return []
    step, env = int(steps[0]), int(envs[0])
    message = (
        f"{len(steps):,} of {rewards.size:,} steps ({len(steps) / rewards.size:.1%}), the first "
        f"step {step} of environment {env}, seem only to reset: each follows an end, and pays 0."
    )
    fix = "Leave them out of the loss, since their actions had no effect."
    where = Where(step=step, index=(step, env))
    return [RESET_ROWS.warning(message, fix, where, {"count": len(steps)})]
