"""Finding the episodes among rows, from their flags and from whether each leads to the next."""

import math
from dataclasses import replace

import numpy as np

from workbench.core.checks import Check
from workbench.core.findings import Finding, Where
from workbench.formats.datasets.dataset import Dataset
from workbench.formats.stored import BLOCK_BYTES, Array

# With more breaks than this between rows that no flag separates, the order means nothing.
_MOST_BROKEN = 0.25
_MOST_ENVS = 65_536

BROKEN = Check(
    code="dataset.broken",
    severities=("warning",),
    commands=("inspect", "train"),
    summary="A row does not lead to the next, and no flag says why.",
    explanation="""
        Within an episode, a row's next observation is the following row's observation, up to
        float32's rounding. Where it is not, a time limit was not flagged, rows are missing, or the
        observations were stored out of step. The episode is cut there. If nearly every such break
        has a flag right beside it, the finding says that the flags are one row early or late.
    """,
    bad="rows.append({**transition, 'terminated': terminated})",
    good="rows.append({**transition, 'terminated': terminated, 'truncated': truncated})",
    unchecked="The rows are shuffled, or no row leads to another.",
)

ORDER = Check(
    code="dataset.order",
    severities=("note",),
    commands=("inspect", "train"),
    summary="The rows were sorted, or are shuffled.",
    explanation="""
        Rows that take turns among several environments are sorted back into them. If over a quarter
        of the rows do not lead to the next in any such order, the dataset counts as shuffled: it
        still trains and gives the per-step estimates, but has no returns.
    """,
    bad="np.savez('logs.npz', **{name: array[shuffled] for name, array in arrays.items()})",
    good="np.savez('logs.npz', **arrays)",
)

TIME_LIMIT = Check(
    code="dataset.time-limit",
    severities=("warning", "note"),
    commands=("inspect", "train"),
    summary="Time limits look like ends, or lost their next observation.",
    explanation="""
        A value is bootstrapped at a time limit, from the observation that the step led to.

        It is a warning if that observation is the following episode's first, at 95% of five or
        more time limits, as a vector environment's reset leaves it. It is a note if time limits
        cannot be told from ends: the arrays have neither time-outs nor next observations, or a
        shard's last step has a discount above 0.
    """,
    bad="next_observations[t] = obs  # from after the reset",
    good="next_observations[t] = info['final_obs'] if truncated else obs",
)


def same_states(states: Array, first: Array, second: Array) -> Array:
    """Compares the states at pairs of indices, up to float32's rounding. NaN equals NaN."""
    same = np.equal(first, second)
    flat, unsure = states.reshape(len(states), -1), np.flatnonzero(~same)
    for rows in np.array_split(unsure, math.ceil(len(unsure) * flat[0].nbytes / BLOCK_BYTES) or 1):
        left, right = flat[first[rows]], flat[second[rows]]
        same[rows] = equal = (left == right).all(1)
        if states.dtype.kind == "f":
            close = np.isclose(left[~equal], right[~equal], 2e-7, 0, equal_nan=True)
            same[rows[~equal]] = close.all(1)
    return same


def in_episodes(dataset: Dataset, starts: Array | None = None, sorted_: bool = False) -> Dataset:
    """Returns the dataset with each episode's rows together, and its last row flagged.

    `starts` flags first rows. Rows that were `sorted_` by episode and step stay as they are.
    """
    starts = np.zeros(len(dataset), bool) if starts is None else starts
    breaks, share = _breaks(dataset, starts)
    if misplaced := _misplaced_flags(dataset, breaks):
        return replace(dataset, ordered=False).noting(misplaced)
    if share > _MOST_BROKEN and not sorted_:
        if not (num_envs := _interleaved_envs(dataset)):
            return replace(dataset, ordered=False)
        order = np.argsort(np.arange(len(dataset)) % num_envs, kind="stable")
        message = f"Its rows take turns among {num_envs:,} environments, and were sorted into them."
        dataset = dataset.take(order).noting(ORDER.note(message))
        starts = starts[order] | (order < num_envs)
        breaks, share = _breaks(dataset, starts)
    cut = _before(starts) | (breaks & (share <= _MOST_BROKEN))
    dataset = replace(dataset, truncated=(dataset.truncated | cut) & ~dataset.terminated)
    return dataset.noting(_broken(dataset, breaks)) if breaks.any() else dataset


def _before(starts: Array) -> Array:
    return np.append(starts[1:], True)


def _breaks(dataset: Dataset, starts: Array) -> tuple[Array, float]:
    """Flags the rows that neither end an episode nor lead to the next, and gives their share."""
    inner = np.flatnonzero(~(dataset.ended | _before(starts)))
    breaks = np.zeros(len(dataset), bool)
    breaks[inner] = ~same_states(dataset.states, dataset.next_at[inner], dataset.at[inner + 1])
    # A few breaks in a short log are no sign of shuffling.
    return breaks, float(breaks.sum() / max(len(inner), 8))


def _misplaced_flags(dataset: Dataset, breaks: Array) -> Finding | None:
    """Reports flags that are a row off: nearly every break has one beside it, and the reverse."""
    ended = dataset.ended
    if min(breaks.sum(), (~(breaks | ended)).sum()) < 8:
        return None
    for shift, when in ((-1, "late, on the next episode's first row"), (1, "early")):
        beside = np.roll(ended, shift)
        if beside[breaks].mean() > 0.9 and breaks[beside & ~ended].mean() > 0.7:
            count, row = int(breaks.sum()), int(dataset.source_rows[breaks.argmax()])
            return BROKEN.warning(
                f"The flags that end episodes are one row {when}: the observations jump "
                f"{count:,} times, first after row {row:,}.",
                "Flag the row whose action ended the episode.",
                Where(index=(row,)),
                {"count": count},
            )
    return None


def _interleaved_envs(dataset: Dataset) -> int:
    """Returns `num_envs` if row i leads to row i + num_envs, and otherwise 0."""
    states, inner = dataset.states, np.flatnonzero(~dataset.ended[: len(dataset) // 2])
    strides = np.arange(2, min(len(dataset) // 2, _MOST_ENVS) + 1)
    if len(inner) < 16:
        return 0
    for row in inner[np.linspace(0, len(inner) - 1, 16).astype(int)]:
        following = np.full(len(strides), dataset.next_at[row])
        strides = strides[same_states(states, following, dataset.at[row + strides])]
    for stride in strides[:8]:
        if same_states(states, dataset.next_at[inner], dataset.at[inner + stride]).mean() > 0.9:
            return int(stride)
    return 0


def _broken(dataset: Dataset, breaks: Array) -> Finding:
    count, row = int(breaks.sum()), int(dataset.source_rows[breaks.argmax()])
    return BROKEN.warning(
        f"In {count:,} of {len(dataset):,} transitions, the first at row {row:,}, the next "
        "observation is not where the following row starts, though no flag ends the episode.",
        "If those are time limits, log them as `truncated`. Otherwise rows are missing, or the "
        "observations were stored out of step.",
        Where(index=(row,)),
        {"count": count},
    )
