"""Finding the episodes among rows, from their flags and from whether each leads to the next."""

import math
from dataclasses import replace

import numpy as np

from workbench.core.findings import Finding, Where
from workbench.formats.datasets.dataset import Dataset
from workbench.formats.stored import BLOCK_BYTES, Array

# With more breaks than this between rows that no flag separates, the order means nothing.
_MOST_BROKEN = 0.25
_MOST_COPIES = 65_536


def same_states(states: Array, first: Array, second: Array) -> Array:
    """For each pair of places. They may differ by float32's rounding, and NaN equals NaN."""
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
    """`starts` flags first rows. Rows that were `sorted_` by episode and step stay as they are."""
    starts = np.zeros(len(dataset), bool) if starts is None else starts
    breaks, share = _breaks(dataset, starts)
    if misplaced := _misplaced_flags(dataset, breaks):
        return replace(dataset, ordered=False).noting(misplaced)
    if share > _MOST_BROKEN and not sorted_:
        if not (copies := _interleaved_copies(dataset)):
            return replace(dataset, ordered=False)
        order = np.argsort(np.arange(len(dataset)) % copies, kind="stable")
        message = f"Its rows take turns among {copies:,} environments, and were sorted into them."
        dataset = dataset.take(order).noting(Finding("dataset.order", "note", message))
        starts = starts[order] | (order < copies)
        breaks, share = _breaks(dataset, starts)
    cut = _before(starts) | (breaks & (share <= _MOST_BROKEN))
    dataset = replace(dataset, truncated=(dataset.truncated | cut) & ~dataset.terminated)
    return dataset.noting(_broken(dataset, breaks)) if breaks.any() else dataset


def _before(starts: Array) -> Array:
    return np.append(starts[1:], True)


def _breaks(dataset: Dataset, starts: Array) -> tuple[Array, float]:
    inner = np.flatnonzero(~(dataset.ended | _before(starts)))
    breaks = np.zeros(len(dataset), bool)
    breaks[inner] = ~same_states(dataset.states, dataset.next_at[inner], dataset.at[inner + 1])
    # A few breaks in a short log are no sign of shuffling.
    return breaks, float(breaks.sum() / max(len(inner), 8))


def _misplaced_flags(dataset: Dataset, breaks: Array) -> Finding | None:
    """Nearly every break has a flag right beside it, and most flags have a break."""
    ended = dataset.ended
    if min(breaks.sum(), (~(breaks | ended)).sum()) < 8:
        return None
    for shift, when in ((-1, "late, on the next episode's first row"), (1, "early")):
        beside = np.roll(ended, shift)
        if beside[breaks].mean() > 0.9 and breaks[beside & ~ended].mean() > 0.7:
            count, row = int(breaks.sum()), int(dataset.source_rows[breaks.argmax()])
            return Finding(
                "dataset.broken",
                "warning",
                f"The flags that end episodes are one row {when}: the observations jump "
                f"{count:,} times, first after row {row:,}.",
                "Flag the row whose action ended the episode.",
                Where(index=(row,)),
                {"count": count},
            )
    return None


def _interleaved_copies(dataset: Dataset) -> int:
    """A vector environment's steps, flattened: row i leads to row i + copies."""
    states, inner = dataset.states, np.flatnonzero(~dataset.ended[: len(dataset) // 2])
    strides = np.arange(2, min(len(dataset) // 2, _MOST_COPIES) + 1)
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
    return Finding(
        "dataset.broken",
        "warning",
        f"In {count:,} of {len(dataset):,} transitions, the first at row {row:,}, the next "
        "observation is not where the following row starts, though no flag ends the episode.",
        "If those are time limits, log them as `truncated`. Otherwise rows are missing, or the "
        "observations were stored out of step.",
        Where(index=(row,)),
        {"count": count},
    )
