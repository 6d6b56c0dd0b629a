"""What a dataset holds, and the rows that nothing should learn from."""

import math
from typing import Any

import numpy as np

from workbench.core.findings import Finding, Where, by_severity
from workbench.formats.datasets.dataset import Dataset
from workbench.formats.datasets.order import same_states
from workbench.formats.stored import BLOCK_BYTES, Array

CODES = (
    *("value.nan", "value.inf", "dataset.action", "dataset.probability", "dataset.broken"),
    *("dataset.aliased", "dataset.coverage"),
)
TRIES = (0, 1, 3, 10, 30, 100)
"""Pairs of a state and an action are counted by how often they were tried: from each of these."""
_BINS, _LEAST_INNER_ROWS = 21, 20


def state_numbers(states: Array) -> Array:
    """Equal states get equal numbers, counted from 0. They are told apart by a 64-bit hash."""
    flat = np.ascontiguousarray(states).reshape(len(states), -1).view(np.uint8)
    mixers = np.random.default_rng(0).integers(2**64, size=flat.shape[1], dtype=np.uint64)
    blocks = np.array_split(flat, math.ceil(flat.nbytes * 8 / BLOCK_BYTES))
    return np.unique(np.concatenate([block @ mixers for block in blocks]), return_inverse=True)[1]


def states_repeat(numbers: Array) -> bool:
    """Often enough for a table: fewer than 1 visit in 4 is a state's only one."""
    return bool((np.bincount(numbers) == 1).sum() < len(numbers) / 4)


def outcomes_are_fixed(dataset: Dataset) -> bool:
    """Whether pairs of a state and an action repeat, each with one reward and one next state."""
    numbers = state_numbers(dataset.states)
    pairs = state_numbers(np.c_[numbers[dataset.at], dataset.actions])
    outcomes = np.c_[dataset.rewards, np.where(dataset.terminated, -1, numbers[dataset.next_at])]
    first = np.unique(pairs, return_index=True)[1]
    return states_repeat(pairs) and bool((outcomes == outcomes[first][pairs]).all())


def describe_dataset(dataset: Dataset) -> dict[str, Any]:
    count, returns = dataset.action_count, dataset.returns
    facts: dict[str, Any] = {
        "format": dataset.format,
        "transitions": len(dataset),
        "episodes": dataset.episodes,
        "terminated": int(dataset.terminated.sum()),
        "truncated": int(dataset.truncated.sum()),
        "ordered": dataset.ordered,
        "dropped": dataset.dropped,
        "broken": sum(f.evidence["count"] for f in dataset.notes if f.code == "dataset.broken"),
        "observation_shape": list(dataset.states.shape[1:]),
        "action_count": count,
        "probabilities": dataset.probabilities is not None,
        "metrics": list(dataset.metrics),
        "rewards": _spread(dataset.rewards),
        "returns": None if returns is None else _spread(returns),
        "lengths": None if returns is None else _spread(dataset.lengths),
    }
    if count:
        valid = (dataset.actions >= 0) & (dataset.actions < count)
        numbers = state_numbers(dataset.states)[dataset.at]
        facts["action_counts"] = np.bincount(dataset.actions[valid], minlength=count).tolist()
        if states_repeat(numbers):
            visited, first = np.unique(numbers, return_index=True)
            legal = len(visited) * count if dataset.masks is None else dataset.masks[first].sum()
            visits = np.unique((numbers * count + dataset.actions)[valid], return_counts=True)[1]
            tries = np.bincount(np.searchsorted(TRIES, visits, "right") - 1, minlength=len(TRIES))
            tries[0] = max(0, legal - len(visits))
            facts["coverage"] = {
                "states": len(visited),
                "pairs": int(legal),
                "tried": len(visits),
                "tries": tries.tolist(),
            }
    return facts


def _spread(values: Array) -> dict[str, Any] | None:
    finite = values[np.abs(values) < 1e150].astype(np.float64)
    if not len(finite):
        return None
    low, high = float(finite.min()), float(finite.max())
    room = (
        max(high - low, 1e-6 * abs(high)) / (2 * _BINS - 2) if high > low else max(0.5, abs(high))
    )
    counts, edges = np.histogram(finite, _BINS, (low - room, high + room))
    histogram = {"counts": counts.tolist(), "edges": edges.tolist()}
    return {"mean": float(finite.mean()), "min": low, "max": high, "histogram": histogram}


def check_dataset(dataset: Dataset) -> list[Finding]:
    """Errors first. Rows are numbered as in the file."""
    found = [*_nonfinite(dataset), *_aliased(dataset), *_ranges(dataset)]
    notes = list(dataset.notes)
    if any(finding.code == "dataset.aliased" for finding in found):
        notes = [note for note in notes if note.code != "dataset.broken"]
    elif dataset.ordered:
        notes += _resets_at_time_limits(dataset)
    elif not any(note.code == "dataset.broken" for note in notes):
        notes.append(_UNORDERED)
    if dataset.action_count:
        wrong = _actions(dataset, dataset.action_count)
        found += [*wrong, *_probabilities(dataset, judge_sums=not wrong)]
        found += [] if wrong else _unused_actions(dataset, dataset.action_count)
    for reason, count in dataset.dropped.items():
        message = f"Left out {count:,} {'row' if count == 1 else 'rows'} where {reason}."
        notes.append(Finding("dataset.dropped", "note", message, evidence={"count": count}))
    return by_severity([*found, *notes])


def not_checked(dataset: Dataset, findings: list[Finding]) -> dict[str, str]:
    """By code, why `check_dataset`, which gave these findings, could not look for that fault."""
    found, inner = {finding.code for finding in findings}, np.count_nonzero(~dataset.ended[:-1])
    skipped = {}
    if not dataset.ordered:
        skipped["dataset.broken"] = "the rows are not in order"
    elif not inner or "dataset.aliased" in found:
        skipped["dataset.broken"] = "no row leads to another"
    if inner < _LEAST_INNER_ROWS:
        skipped["dataset.aliased"] = "too few rows lead to another"
    if not dataset.action_count:
        codes = ("dataset.action", "dataset.probability", "dataset.coverage")
        return skipped | dict.fromkeys(codes, "the actions are continuous")
    if dataset.probabilities is None:
        skipped["dataset.probability"] = "there are no action probabilities"
    if "dataset.action" in found:
        skipped["dataset.coverage"] = "some actions are invalid"
    elif _may_miss_an_action(dataset, dataset.action_count):
        skipped["dataset.coverage"] = "so few rows may miss an action by chance"
    return {code: why for code, why in skipped.items() if code not in found}


_UNORDERED = Finding(
    "dataset.order",
    "note",
    "Most rows do not lead to the following one, so the episodes cannot be told apart. That does "
    "for training and for per-step estimates, but not for returns.",
    "If it was not shuffled on purpose, look at how the next observation is stored.",
)


def _rows(dataset: Dataset, bad: Array, code: str, what: str, fix: str) -> list[Finding]:
    """`what` describes the first bad row."""
    count, row = int(bad.sum()), int(dataset.source_rows[bad.argmax()])
    more = f" Likewise in {count - 1:,} more of {len(dataset):,} rows." * (count > 1)
    message = f"In row {row:,}, {what}.{more}"
    return [Finding(code, "error", message, fix, Where(index=(row,)), {"count": count})] * (
        count > 0
    )


def _nonfinite(dataset: Dataset) -> list[Finding]:
    columns = {"the reward": dataset.rewards, "the action": dataset.actions}
    columns |= {f"the metric {name}": values for name, values in dataset.metrics.items()}
    sums = {name: _zero_if_finite(values) for name, values in columns.items()}
    states = _zero_if_finite(dataset.states)
    sums["the observation"] = states[dataset.at]
    if not sums["the observation"].any():  # A terminal row's next one is never used.
        sums["the next observation"] = np.where(dataset.terminated, 0, states[dataset.next_at])
    fix = "Mend the code that logged it, or leave those episodes out."
    return [
        finding
        for name, values in sums.items()
        for finding in (
            *_rows(dataset, np.isnan(values), "value.nan", f"{name} is NaN", fix),
            *_rows(dataset, np.isinf(values), "value.inf", f"{name} is infinite", fix),
        )
    ]


def _zero_if_finite(values: Array) -> Array:
    """For each row: NaN if it has one, else infinity if it has one, else 0."""
    flat = values.reshape(len(values), -1)
    blocks = np.array_split(flat, math.ceil(flat.nbytes / BLOCK_BYTES))
    peaks = np.concatenate([np.abs(block.astype(np.float64)).max(1) for block in blocks])
    return np.where(np.isfinite(peaks), 0, peaks)


def _aliased(dataset: Dataset) -> list[Finding]:
    """No step changes the observation, and yet it changes between the steps of an episode."""
    inner = np.flatnonzero(~dataset.ended[:-1])[:10_000]
    states, at = dataset.states, dataset.at
    if (
        len(inner) < _LEAST_INNER_ROWS
        or not same_states(states, at[inner], dataset.next_at[inner]).all()
    ):
        return []
    if same_states(states, at[inner], at[inner + 1]).mean() > 0.5:
        return []
    message = "Each next observation equals its own row's observation, so no action has an effect."
    fix = "Copy an observation before stepping: the environment may overwrite it in place."
    return [Finding("dataset.aliased", "error", message, fix)]


def _resets_at_time_limits(dataset: Dataset) -> list[Finding]:
    """Terminal rows show that resets are stored. Without them, it may be one run in pieces."""
    states, at, next_at = dataset.states, dataset.at, dataset.next_at
    for flags in (dataset.terminated, dataset.truncated):
        rows = np.flatnonzero(flags[:-1])
        if len(rows) < 5 or same_states(states, next_at[rows], at[rows]).all():
            return []
        if (stored := same_states(states, next_at[rows], at[rows + 1])).mean() < 0.95:
            return []
    row = int(dataset.source_rows[rows[stored.argmax()]])
    message = (
        f"At {stored.sum():,} time limits, the first in row {row:,}, the next observation is the "
        "following episode's first. Values there are bootstrapped from the wrong state."
    )
    fix = "Log the observation from before the reset, which a vector environment puts in `info`."
    return [Finding("dataset.time-limit", "warning", message, fix, Where(index=(row,)))]


def _ranges(dataset: Dataset) -> list[Finding]:
    found = []
    for name, values, most in (
        ("discount", dataset.discounts, 1),
        ("time difference", dataset.time_diffs, np.finfo(float).max),
    ):
        if values is not None:
            bad = ~((values >= 0) & (values <= most))
            what = f"the {name} is {values[bad.argmax()]:g}"
            fix = "A discount is from 0 to 1, and a time difference is 0 or more."
            found += _rows(dataset, bad, "dataset.discount", what, fix)
    return found


def _actions(dataset: Dataset, count: int) -> list[Finding]:
    actions = dataset.actions
    outside = (actions < 0) | (actions >= count)
    what = f"the action is {actions[outside.argmax()]}, but the actions are 0 to {count - 1}"
    found = _rows(dataset, outside, "dataset.action", what, "Log each action's index, from 0.")
    if dataset.masks is not None:
        illegal = ~outside & ~dataset.masks[np.arange(len(actions)), actions.clip(0, count - 1)]
        what = f"the logged action, {actions[illegal.argmax()]}, is illegal by that row's mask"
        fix = "Log the mask of the state in which the action was taken, true where it is legal."
        found += _rows(dataset, illegal, "dataset.action", what, fix)
    return found


def _probabilities(dataset: Dataset, judge_sums: bool) -> list[Finding]:
    if (logged := dataset.probabilities) is None:
        return []
    bad = ~((logged > 0) & (logged <= 1 + 1e-5))
    if bad.any():
        first = logged[bad.argmax()]
        what = f"the logged action's probability is {first:g}"
        what += ", yet it was taken" if first == 0 else ""
        fix = "Log the probability of the action that was taken, exploration included."
        if (logged <= 0).all() and logged.any():
            fix = "These look like logarithms. Name them `log_probs`."
        elif ((logged > 1) & (logged < 2.72)).all():
            fix = "If these are probabilities under the name of logarithms, name them `probs`."
        return _rows(dataset, bad, "dataset.probability", what, fix)
    if not judge_sums:
        return []
    # Weighted by 1 / probability, an action counts at most once a row, whatever the policy was.
    with np.errstate(over="ignore", invalid="ignore"):
        sums, squares = (np.bincount(dataset.actions, logged**-power) for power in (1.0, 2.0))
        excess = np.nan_to_num((sums - len(logged)) / np.sqrt(squares + 1))
    if excess[action := int(excess.argmax())] < 5:
        return []
    times = sums[action] / len(logged)
    message = f"Action {action} was taken {times:.3g} times as often as its probabilities allow."
    fix = "Log the behaviour policy's probability, after any masking, exploration or argmax."
    return [Finding("dataset.probability", "warning", message, fix, evidence={"action": action})]


def _never_taken(dataset: Dataset, count: int) -> Array:
    unused: Array = np.bincount(dataset.actions, minlength=count) == 0
    unused &= True if dataset.masks is None else dataset.masks.any(0)
    return unused


def _may_miss_an_action(dataset: Dataset, count: int) -> bool:
    """Whether an action is never taken, in a log so short that chance could be the cause."""
    short = len(dataset) < 20 * (len(np.unique(dataset.actions)) + 1)
    return short and bool(_never_taken(dataset, count).any())


def _unused_actions(dataset: Dataset, count: int) -> list[Finding]:
    unused = _never_taken(dataset, count)
    if not unused.any() or _may_miss_an_action(dataset, count):
        return []
    listed = ", ".join(map(str, np.flatnonzero(unused)[:10])) + ", …" * int(unused.sum() > 10)
    message = f"Of the {count:,} actions, these are never taken: {listed}."
    fix = "Their values can only be guessed. Log with some exploration, or mask them."
    if count > 2 and unused[-2] and 0 < (dataset.actions == count - 1).sum() < len(dataset) / 100:
        row = dataset.source_rows[dataset.actions.argmax()]
        fix = (
            f"Is the rare action {count - 1}, first in row {row:,}, a fault? It sets their number."
        )
    elif unused[0] and not unused[1:].any():
        fix += " If they are numbered from 1, subtract 1."
    return [Finding("dataset.coverage", "warning", message, fix)]
