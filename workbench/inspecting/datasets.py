"""What a dataset holds, and the rows that nothing should learn from."""

import math
from typing import Any

import numpy as np

from workbench.core.checks import Check
from workbench.core.common_checks import INF, NAN
from workbench.core.findings import Finding, Where, by_severity
from workbench.formats.datasets.dataset import Dataset
from workbench.formats.datasets.episodes import BROKEN, ORDER, TIME_LIMIT, same_states
from workbench.formats.stored import BLOCK_BYTES, Array
from workbench.inspecting import reset_rows
from workbench.inspecting.reset_rows import FEWEST_ENDS, MOST_COMPARED, RESET_ROWS

ACTION = Check(
    code="dataset.action",
    severities=("error",),
    commands=("inspect", "train"),
    summary="An action is out of range, or illegal by its mask.",
    explanation="""
        Discrete actions are indices from 0. Their number is `action_count`, or the width of the
        masks or probabilities. An illegal action usually means that the mask is the next state's.
    """,
    bad="actions[t], masks[t] = action, next_info['action_mask']",
    good="actions[t], masks[t] = action, info['action_mask']",
    unchecked="The actions are continuous.",
)

PROBABILITY = Check(
    code="dataset.probability",
    severities=("error", "warning"),
    commands=("inspect", "train"),
    summary="A logged probability is impossible, or does not fit the actions.",
    explanation="""
        Weighted estimates divide by it. One outside (0, 1] is an error. It is a warning if an
        action was taken more often than its probabilities allow, by 5 standard errors, as when they
        are logged before masking, exploration or an argmax. Training goes on without them.
    """,
    bad="probs[t] = policy[action]  # but the action was ε-greedy",
    good="probs[t] = (1 - epsilon) * policy[action] + epsilon / action_count",
    unchecked="The actions are continuous, or no probabilities were logged.",
)

ALIASED = Check(
    code="dataset.aliased",
    severities=("error", "warning"),
    commands=("inspect", "train"),
    summary="Each next observation equals the one before it.",
    explanation="""
        The environment overwrites its observation in place, so both names hold one array and no
        action seems to have an effect. It is an error in a dataset whose observations do change
        from row to row. `workbench.SAC` warns of it after four such steps.
    """,
    bad="obs, (next_obs, *_) = env.state, env.step(action)",
    good="obs, (next_obs, *_) = env.state.copy(), env.step(action)",
    unchecked="Fewer than 20 rows lead to another.",
)

COVERAGE = Check(
    code="dataset.coverage",
    severities=("warning",),
    commands=("inspect", "train"),
    summary="An action is never taken.",
    explanation="""
        Its value can only be guessed, and Q-learning tends to guess high. An action that every mask
        forbids does not count. Actions that are numbered from 1 get this too.
    """,
    bad='workbench.record_dataset("catch", stay_left)',
    good='workbench.record_dataset("catch", stay_left, epsilon=0.2)',
    unchecked="The actions are continuous or invalid, or so few rows may miss one by chance.",
)

DISCOUNT = Check(
    code="dataset.discount",
    severities=("error",),
    commands=("inspect", "train"),
    summary="A discount or a time difference is out of range.",
    explanation="""
        A row's discount is from 0 to 1, and its time difference is finite and 0 or more. Anything
        else makes values grow without bound.
    """,
    bad="time_diffs = times[:-1] - times[1:]",
    good="time_diffs = times[1:] - times[:-1]",
)

DROPPED = Check(
    code="dataset.dropped",
    severities=("note",),
    commands=("inspect", "train"),
    summary="Some rows form no transition, and were left out.",
    explanation="""
        The finding counts them for each reason. Without next observations, the row at a time limit
        leads nowhere, and its reward is lost with it. A shard's record may hold one observation, or
        span two episodes.
    """,
    bad='np.savez("logs.npz", **steps)  # observations, actions, rewards and flags',
    good='np.savez("logs.npz", **steps, next_observations=next_observations)',
)

ROW_CODES = (
    ACTION.code,
    PROBABILITY.code,
    BROKEN.code,
    ALIASED.code,
    COVERAGE.code,
    RESET_ROWS.code,
)
"""The checks that need whole transitions."""
CODES = (NAN.code, INF.code, *ROW_CODES)
TRIES = (0, 1, 3, 10, 30, 100)
"""Pairs of a state and an action are counted by how often they were tried: from each of these."""
_BINS, _LEAST_INNER_ROWS = 21, 20


def state_numbers(states: Array) -> Array:
    """Numbers the distinct states from 0. They are told apart by a 64-bit hash."""
    flat = np.ascontiguousarray(states).reshape(len(states), -1).view(np.uint8)
    mixers = np.random.default_rng(0).integers(2**64, size=flat.shape[1], dtype=np.uint64)
    blocks = np.array_split(flat, math.ceil(flat.nbytes * 8 / BLOCK_BYTES))
    return np.unique(np.concatenate([block @ mixers for block in blocks]), return_inverse=True)[1]


def states_repeat(numbers: Array) -> bool:
    """Whether they repeat enough for a table: under 1 visit in 4 is a state's only one."""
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
        "broken": sum(f.evidence["count"] for f in dataset.notes if f.code == BROKEN.code),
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
    """Returns the findings, errors first. Rows are numbered as in the file."""
    found = [*_nonfinite(dataset), *_aliased(dataset), *_ranges(dataset), *_reset_rows(dataset)]
    notes = list(dataset.notes)
    if any(finding.code == ALIASED.code for finding in found):
        notes = [note for note in notes if note.code != BROKEN.code]
    elif dataset.ordered:
        notes += _resets_at_time_limits(dataset)
    elif not any(note.code == BROKEN.code for note in notes):
        notes.append(_UNORDERED)
    if dataset.action_count:
        wrong = _actions(dataset, dataset.action_count)
        found += [*wrong, *_probabilities(dataset, judge_sums=not wrong)]
        found += [] if wrong else _unused_actions(dataset, dataset.action_count)
    for reason, count in dataset.dropped.items():
        message = f"Left out {count:,} {'row' if count == 1 else 'rows'} where {reason}."
        notes.append(DROPPED.note(message, evidence={"count": count}))
    return by_severity([*found, *notes])


def not_checked(dataset: Dataset, findings: list[Finding]) -> dict[str, str]:
    """By code, why `check_dataset`, which gave these findings, could not look for that fault."""
    found, inner = {finding.code for finding in findings}, np.count_nonzero(~dataset.ended[:-1])
    skipped = {}
    if not dataset.ordered:
        skipped[BROKEN.code] = "the rows are not in order"
    elif not inner or ALIASED.code in found:
        skipped[BROKEN.code] = "no row leads to another"
    if inner < _LEAST_INNER_ROWS:
        skipped[ALIASED.code] = "too few rows lead to another"
    if dataset.episodes < FEWEST_ENDS:
        skipped[RESET_ROWS.code] = "too few episodes end"
    if not dataset.action_count:
        codes = (ACTION.code, PROBABILITY.code, COVERAGE.code)
        return skipped | dict.fromkeys(codes, "the actions are continuous")
    if dataset.probabilities is None:
        skipped[PROBABILITY.code] = "there are no action probabilities"
    if ACTION.code in found:
        skipped[COVERAGE.code] = "some actions are invalid"
    elif _may_miss_an_action(dataset, dataset.action_count):
        skipped[COVERAGE.code] = "so few rows may miss an action by chance"
    return {code: why for code, why in skipped.items() if code not in found}


_UNORDERED = ORDER.note(
    "Most rows do not lead to the following one, so the episodes cannot be told apart. That does "
    "for training and for per-step estimates, but not for returns.",
    "If it was not shuffled on purpose, look at how the next observation is stored.",
)


def _rows(dataset: Dataset, bad: Array, check: Check, what: str, fix: str) -> list[Finding]:
    """Returns an error if any row is `bad`. `what` describes the first."""
    if not bad.any():
        return []
    count, row = int(bad.sum()), int(dataset.source_rows[bad.argmax()])
    more = f" Likewise in {count - 1:,} more of {len(dataset):,} rows." * (count > 1)
    message = f"In row {row:,}, {what}.{more}"
    return [check.error(message, fix, Where(index=(row,)), {"count": count})]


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
            *_rows(dataset, np.isnan(values), NAN, f"{name} is NaN", fix),
            *_rows(dataset, np.isinf(values), INF, f"{name} is infinite", fix),
        )
    ]


def _zero_if_finite(values: Array) -> Array:
    """For each row: NaN if it has one, else infinity if it has one, else 0."""
    flat = values.reshape(len(values), -1)
    blocks = np.array_split(flat, math.ceil(flat.nbytes / BLOCK_BYTES))
    peaks = np.concatenate([np.abs(block.astype(np.float64)).max(1) for block in blocks])
    return np.where(np.isfinite(peaks), 0, peaks)


def _aliased(dataset: Dataset) -> list[Finding]:
    """Reports observations that no step changes, though they change between steps."""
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
    return [ALIASED.error(message, fix)]


def _resets_at_time_limits(dataset: Dataset) -> list[Finding]:
    """Reports time limits whose next observation is from after the reset.

    Terminal rows must show that resets are stored too. Otherwise it may be one run in pieces.
    """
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
    return [TIME_LIMIT.warning(message, fix, Where(index=(row,)))]


def _reset_rows(dataset: Dataset) -> list[Finding]:
    """Reports unpaid rows that lead from an episode's final observation to the next one's first."""
    unpaid = (dataset.rewards == 0) & ~dataset.ended
    if min(unpaid.sum(), dataset.episodes) < FEWEST_ENDS:
        return []
    ends, rows = _rows_after_ends(dataset)
    if unpaid[rows].sum() < max(FEWEST_ENDS, 0.9 * len(rows)):
        return []
    ends, rows = ends[unpaid[rows]], rows[unpaid[rows]]
    share = (unpaid.sum() - len(rows)) / max(1, np.count_nonzero(~dataset.ended) - len(rows))
    most = max(FEWEST_ENDS, min(MOST_COMPARED, BLOCK_BYTES // dataset.states[0].nbytes))
    places = dataset.at[ends], dataset.at[rows], dataset.next_at[rows]
    before, own, after = (dataset.states[at[:most]] for at in places)
    if not reset_rows.only_reset(before, own, after, share):
        return []
    return [reset_rows.in_dataset(len(rows), len(dataset), int(dataset.source_rows[rows].min()))]


def _rows_after_ends(dataset: Dataset) -> tuple[Array, Array]:
    """Returns rows that end an episode, and the row that its environment stored after each."""
    if dataset.ordered:
        # Where the file's order goes back, another environment begins.
        ends = np.flatnonzero(dataset.ended[:-1] & (np.diff(dataset.source_rows) > 0))
        is_final = dataset.terminated & (dataset.at != dataset.next_at)
        if is_final.any() or not (dataset.terminated.any() or dataset.dropped):
            # Final observations were logged, and a reset starts from one.
            ends = ends[same_states(dataset.states, dataset.next_at[ends], dataset.at[ends + 1])]
        return ends, ends + 1
    numbers = state_numbers(dataset.states)
    # Where states repeat, a time limit falls on an ordinary one.
    ends = np.flatnonzero(
        dataset.terminated if states_repeat(numbers[dataset.at]) else dataset.ended
    )
    end_at = np.full(numbers.max() + 1, -1)
    end_at[numbers[dataset.next_at[ends]]] = ends
    before = end_at[numbers[dataset.at]]
    rows = np.flatnonzero((before >= 0) & ~dataset.ended)
    return (before[rows], rows) if len(rows) >= len(ends) / 4 else (ends[:0], rows[:0])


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
            found += _rows(dataset, bad, DISCOUNT, what, fix)
    return found


def _actions(dataset: Dataset, count: int) -> list[Finding]:
    actions = dataset.actions
    outside = (actions < 0) | (actions >= count)
    what = f"the action is {actions[outside.argmax()]}, but the actions are 0 to {count - 1}"
    found = _rows(dataset, outside, ACTION, what, "Log each action's index, from 0.")
    if dataset.masks is not None:
        illegal = ~outside & ~dataset.masks[np.arange(len(actions)), actions.clip(0, count - 1)]
        what = f"the logged action, {actions[illegal.argmax()]}, is illegal by that row's mask"
        fix = "Log the mask of the state in which the action was taken, true where it is legal."
        found += _rows(dataset, illegal, ACTION, what, fix)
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
        return _rows(dataset, bad, PROBABILITY, what, fix)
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
    return [PROBABILITY.warning(message, fix, evidence={"action": action})]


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
    return [COVERAGE.warning(message, fix)]
