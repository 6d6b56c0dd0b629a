"""What an episode leaves behind for the next: state, a step counter, or a NaN."""

import numpy as np

from workbench.core.findings import Finding, Where
from workbench.inspecting.environments.trace import (
    Floats,
    Mode,
    Restarts,
    Trace,
    Trials,
    correlations,
)

ASSIGN = "In a reset, assign every part of the state afresh. Multiplying by 0 keeps a NaN."


def surviving_nan(again: Restarts, components: list[str]) -> Finding | None:
    kept = ~np.isfinite(again.starts) & ~np.isfinite(again.lasts).all(-1, keepdims=True)
    if not kept.any():
        return None
    at, component = np.argwhere(kept)[0]
    return Finding(
        "env.reset",
        "error",
        f"A non-finite value survives a reset: {components[component]} of copy "
        f"{again.copies[at]} is still {again.starts[at, component]} in the next episode.",
        ASSIGN,
        Where(step=int(again.steps[at]), index=(int(again.copies[at]),)),
    )


def surviving_state(
    trace: Trace, trials: Trials, again: Restarts, has_curriculum: bool
) -> Finding | None:
    """A curriculum moves starts and ends together, so with one only an exact copy counts."""
    sound = np.isfinite(again.starts).all(-1) & np.isfinite(again.lasts).all(-1)
    if sound.sum() < 5:
        return None
    # Each copy may have an origin of its own.
    origins = trials.starts.mean(0)[again.copies[sound]]
    starts, lasts = again.starts[sound] - origins, again.lasts[sound] - origins
    moves = (trace.after != trace.before)[trace.ordinary].any(0)
    # An outlier sways one measure, and ties the other. A few episodes prove only an exact copy.
    linear = np.abs(correlations(starts, lasts))
    strength = np.minimum(linear, np.abs(correlations(_ranks(starts), _ranks(lasts))))
    exact = (strength > 0.999) & (linear > 1 - 1e-6)
    follows = exact | ((strength > 0.3) & (strength * np.sqrt(len(starts)) > 5.5))
    # A copy that always starts alike has another fault, and its episodes end alike too.
    each = np.unique(again.copies[sound], return_index=True, return_inverse=True)
    follows &= (starts != starts[each[1][each[2]]]).any(0) | (len(each[0]) == len(starts))
    rich = np.array([len(np.unique(column)) >= 4 for column in again.lasts[sound].T])
    drifts = (trials.starts == trials.starts[0]).all((0, 1)) & (
        (np.abs(starts) > 1e-6).mean(0) > 0.5
    )
    survives = follows & rich & exact if has_curriculum else (follows & rich) | drifts
    kept = np.flatnonzero(moves & survives)
    if not len(kept):
        return None
    names = ", ".join(trace.components[component] for component in kept[:4])
    return Finding(
        "env.reset",
        "error",
        f"State survives a reset: {names} at an episode's start depends on the episode before.",
        ASSIGN,
        Where(step=int(again.steps[0]), index=(int(again.copies[0]),)),
        {"components": kept[:20].tolist()},
    )


def _ranks(rows: Floats) -> Floats:
    return np.column_stack([np.searchsorted(np.sort(c), c) for c in rows.T]).astype(np.float64)


def surviving_clock(trace: Trace, mode: Mode) -> Finding | None:
    """Time limits that come at regular times, wherever the episodes began."""
    lengths, gaps, first = [], [], None
    for copy in range(trace.ended.shape[1]):
        began = limited = 0
        for step in np.flatnonzero(trace.ended[:, copy]).tolist():
            if trace.truncated[step, copy]:
                lengths.append(step + 1 - began)
                gaps.append(step + 1 - limited)
                limited, first = step + 1, first or (step, copy)
            began = step + 1 + (mode == "next-step")
    regular = len(set(gaps)) <= 3 and len(set(lengths)) >= len(set(gaps)) + 2
    if not (first and regular):
        return None
    return Finding(
        "env.reset",
        "error",
        f"The step counter survives a reset: time limits fall at fixed times, after "
        f"{min(lengths):,} to {max(lengths):,} steps of an episode.",
        "Set each copy's counter to 0 whenever that copy resets, also after a termination.",
        Where(step=first[0], index=(first[1],)),
    )
