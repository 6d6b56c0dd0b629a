"""Rollouts whose row holds what came with its observation, as dm_env's and Dreamer's do.

Step t is then paid r[t+1] by design. In any other rollout that is a slip, so the rewards and the
flags themselves must tell which it is.
"""

from dataclasses import replace

import numpy as np

from workbench.core.findings import Severity
from workbench.inspecting.rollouts.arrays import Ends, Flags, Floats, Rollout
from workbench.inspecting.rollouts.boundaries import moved

_STANDS_OUT = 4  # Standard errors.


def shifted(array: Floats, by: int) -> Floats:
    """Returns the array `by` steps later, with NaN in the row that this leaves."""
    result = np.roll(array, by, axis=0)
    result[0 if by == 1 else -1] = np.nan
    return result


def flags_a_step_earlier(rollout: Rollout) -> Rollout:
    """Gives each step the flags of the row after it."""
    readings = tuple(
        Ends(
            moved(e.terminated, -1), moved(e.truncated, -1), moved(e.either, -1), False, e.complete
        )
        for e in rollout.readings
        if e.convention != "starts"
    )
    return replace(rollout, readings=readings, final_values=shifted(rollout.final_values, -1))


def as_arrivals(rollout: Rollout) -> Rollout:
    """Gives each step the reward and the flags of the row after it."""
    rollout, rewards = flags_a_step_earlier(rollout), shifted(rollout.rewards, -1)
    # A final observation may have a row of its own. That is no step, and a start is paid nothing.
    finals = moved(rollout.readings[0].ended, 1)
    if not np.nan_to_num(rewards[finals]).any():
        rewards[finals] = np.nan
    return replace(rollout, rewards=rewards)


def shows_arrivals(rollout: Rollout) -> bool:
    """Whether the rewards have one row too many, or none is paid at the first observation."""
    return rollout.has_extra_rewards or _is_unpaid(rollout.rewards, 0)


def _is_unpaid(rewards: Floats, rows: int | Flags) -> bool:
    """Whether these rows are all 0, beyond chance."""
    unpaid = float((rewards[np.isfinite(rewards)] == 0).mean())
    return not rewards[rows].any() and unpaid ** rewards[rows].size < 0.05


def severity_of_early_rewards(rollout: Rollout, ends: Ends, flags_too: bool) -> Severity:
    """Says whether paying r[t+1] is the layout (a note), a slip (an error), or may be either.

    `ends` are those that the sum stops at, and `flags_too` that they are stored a row later.
    """
    rewards, ended = rollout.rewards, ends.ended
    known = np.isfinite(rewards)
    if shows_arrivals(rollout) or _is_unpaid(rewards, moved(ended, 2)):
        return "note"
    # An episode's last reward often stands out, and shows which row it is stored in.
    own, next_row = (_stands_out(rewards, flags & known) for flags in (ended, moved(ended, 1)))
    if next_row > max(own, _STANDS_OUT) and rewards[moved(ended, 1)].any():
        return "note"
    if own > _STANDS_OUT:
        return "error"
    if not ended.any():
        return "warning"
    # CleanRL and Stable-Baselines3 keep flags of starts, and one more row of them, beside plain
    # rewards. Stored with its observation, that row would have a reward too.
    if ends.from_starts and not ends.last_known:
        return "warning" if rollout.library_folds_time_limits else "note"
    return "note" if flags_too else "error"


def _stands_out(rewards: Floats, rows: Flags) -> float:
    if not rows.any():
        return 0.0
    distance = abs(rewards[rows].mean() - np.nanmean(rewards))
    sizes = abs(np.abs(rewards[rows]).mean() - np.nanmean(np.abs(rewards)))
    return float(max(distance, sizes) * np.sqrt(rows.sum()) / (np.nanstd(rewards) + 1e-12))
