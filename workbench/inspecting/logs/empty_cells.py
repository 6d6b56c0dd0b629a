"""Which empty cells of a log are lost values, and which are rows where no value was due.

pandas writes NaN as an empty cell or as null. So do loggers for a metric that was not computed in
that row. The other columns, and the rhythm of the column itself, tell the two apart.
"""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from workbench.formats.contents import Table, words_of
from workbench.formats.tables.headings import LOSSES, leaf_words, metric_name, step_name

Rows = NDArray[np.bool_]

EVALUATION = {"eval", "evaluation", "evaluate", "val", "valid", "validation", "test", "final"}
_PHASES = EVALUATION | {"summary", "warmup", "collect", "rollout", "episode"}
# No arithmetic makes these NaN, so where they are empty, nothing was logged.
_BOOKKEEPING = re.compile(
    r"(.* )?(lr|learning rate|updates?|epochs?|iter(ations?)?|(time)?steps?|time(stamp)?|elapsed"
    r"|runtime|fps)|index|unnamed \d+"
)
_RUN = re.compile(r"(?i).*(?= - )|(?<![a-z])(seed|run|trial)[ _=-]?\d+")
_MOST = 0.75
_LATE, _VERY_LATE = 3, 5
"""Times the longest other wait, for the end and the middle of a column without a rhythm."""


@dataclass(frozen=True)
class Gaps:
    """The values that one column has lost."""

    lost: Rows
    """The rows where a value was due."""
    to_the_end: bool = False
    """Its last values are lost."""
    recoveries: int = 0
    """How many times it came back."""
    certain: bool = True
    """False when only its rhythm says so, or when its key is gone and not null."""
    uneven: bool = False
    """It has other empty cells that nothing explains, too many to tell a lost value among them."""


class EmptyCells:
    """Finds the lost values of a table's columns, from the pattern of its filled cells."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._names = list(table.columns)
        self._found: dict[tuple[bytes, bytes, str], Gaps] = {}

    @cached_property
    def _filled(self) -> Rows:
        """[columns, rows]."""
        return np.array([column.present for column in self._table.columns.values()])

    @cached_property
    def _words(self) -> list[set[str]]:
        return [set(words_of(metric_name(name))) for name in self._names]

    @cached_property
    def _runs(self) -> NDArray[np.str_]:
        return np.array([_run_of(name) for name in self._names])

    @cached_property
    def _bookkeeping(self) -> Rows:
        return np.array([is_bookkeeping(name) for name in self._names])

    @cached_property
    def _phases(self) -> list[Rows]:
        """The rows that a column of text marks as an evaluation, a warm-up or the like."""
        found = []
        for cells in self._table.labels.values():
            texts = {cell for cell in cells.tolist() if isinstance(cell, str)}
            if len(texts) <= 10:
                found += [cells == text for text in texts if _PHASES & set(words_of(text))]
        return found

    def gaps(self, name: str) -> Gaps:
        """Judges a column that has some values."""
        column = self._table.columns[name]
        given = column.present
        if given[given.argmax() :].all():
            return Gaps(np.zeros_like(given))
        omitted = np.zeros_like(given) if column.omitted is None else column.omitted
        key = (given.tobytes(), omitted.tobytes(), _run_of(name))
        if key not in self._found:
            self._found[key] = self._gaps(given, omitted, key[2])
        return self._found[key]

    def _gaps(self, given: Rows, omitted: Rows, run: str) -> Gaps:
        steps, filled, counts = self._table.steps, self._filled, self._bookkeeping
        beside = filled[:, given].mean(1)
        elsewhere = (self._runs != run) & (self._runs != "") & bool(run)
        # Rows of another kind hold what its own rows never do, or lack a count that they all have.
        other = filled[((beside == 0) & ~counts) | elsewhere].any(0)
        other &= ~filled[(beside > 0) & ~counts & ~elsewhere & (self._runs == run) & bool(run)].any(
            0
        )
        other |= ~filled[(beside == 1) & counts].all(0)
        # An evaluation may share its row with the column, and also have one of its own.
        rare = filled[(beside <= 0.5) & ~counts].any(0) & ~filled[(beside > 0.5) & ~counts].any(0)
        rare |= filled[(beside < 0.5) & self._evaluations].any(0)
        for phase in self._phases:
            rare |= phase & (phase[given].mean() < 0.5)
        asked = given | ~(other | rare | omitted | _warm_ups(given, steps))
        if given[given.argmax() :].mean() < _MOST and (other & ~given).mean() > 1 - _MOST:
            # With one metric to a row, a row without any may have been another metric's.
            bare = ~filled[~counts].any(0)
            asked &= ~bare | _overdue(given, steps).lost
        if (gaps := _overdue(given, steps, asked)).lost.any():
            return gaps
        return self._stop(given, elsewhere) or gaps

    @cached_property
    def _evaluations(self) -> Rows:
        return np.array([bool(words & EVALUATION) for words in self._words])

    def _stop(self, given: Rows, elsewhere: Rows) -> Gaps | None:
        """Finds that its rows ceased, while those of metrics that were logged beside it go on."""
        steps, filled, at = self._table.steps, self._filled, np.flatnonzero(given)
        began = filled[:, : at[-1] + 1].any(1)
        losses = np.array([bool(words & LOSSES) for words in self._words]) & ~self._evaluations
        if len(at) < 4 or filled[losses & ~began & ~elsewhere].any():  # The next phase of training.
            return None
        metrics = began & ~self._bookkeeping & ~self._evaluations & ~elsewhere
        going = np.asarray(filled[metrics].any(0))
        going[: at[-1] + 1] = False
        end = len(going) - 1 - going[::-1].argmax()
        late = all(
            clock[end] - clock[at[-1]] > _LATE * np.diff(clock[at]).max()
            for clock in (np.arange(len(steps)), steps)
        )
        return Gaps(going, to_the_end=True, certain=False) if going.any() and late else None


def is_bookkeeping(name: str) -> bool:
    """Whether a column holds a count, a time or a learning rate."""
    words = leaf_words(name)
    named = step_name([metric_name(name)]) or _BOOKKEEPING.fullmatch(" ".join(words))
    return bool(named) and not LOSSES.intersection(words)


def _run_of(name: str) -> str:
    """Returns the run in a name such as `RUN - loss` or `loss_seed2`. Runs differ in length."""
    return found[0] if (found := _RUN.search(name)) else ""


def _warm_ups(given: Rows, steps: NDArray[np.float64]) -> Rows:
    """Returns the rows before the first value of each later run, if the first has such rows too."""
    rows = np.zeros_like(given)
    starts = np.flatnonzero(np.diff(steps) < 0) + 1
    for start, stop in zip(starts, [*starts[1:], len(given)], strict=False):
        rows[start : start + given[start:stop].argmax()] = not given[0]
    return rows


def _overdue(given: Rows, steps: NDArray[np.float64], asked: Rows | None = None) -> Gaps:
    """Finds the turns that a column missed, among the rows that could have held a value."""
    rows = np.arange(len(given)) if asked is None else np.flatnonzero(asked)
    at, lost = np.flatnonzero(given[rows]), np.zeros_like(given)
    # From each value to the next, and from the last to the row after the end.
    waits = np.diff(at, append=len(rows))
    between = waits[:-1]
    period = int(np.median(between)) if len(between) else at[0] + 1
    on_time = (between == period).sum()
    has_rhythm = on_time >= _MOST * len(between) and (on_time != 1 or period == 1)
    if has_rhythm:
        late = waits > period
        late[:-1] = between >= 2 * period
        if _recurs(at[:-1][late[:-1]], between[late[:-1]]):
            late &= waits > between.max()
        late[-1] &= waits[-1] > (2 * period if len(at) == 1 else period)
    else:
        late = _unusually_long(at, steps[rows])
    early = late & _too_soon(steps[rows], at, waits)
    late &= ~early
    for start, wait in zip(at[late], waits[late], strict=True):
        lost[rows[start + period : start + wait : period]] = True
    uneven = bool(period < 2 and (early[:-1].any() or not has_rhythm))
    certain = has_rhythm or (len(between) > 3 and waits[-1] > _VERY_LATE * between.max())
    return Gaps(lost, bool(late[-1]), int(late[:-1].sum()), bool(certain), uneven)


def _too_soon(steps: NDArray[np.float64], at: NDArray[np.intp], waits: NDArray[np.intp]) -> Rows:
    """Finds the waits in which too few steps passed for another update.

    A log may have a row for each episode, and a loss only where the count of steps passed a
    multiple of some interval. Any two neighbouring waits are then longer than that interval.
    """
    passed, between = steps[at + waits - 1] - steps[at], np.diff(steps[at])
    if len(between) < 3 or np.median(between) <= 0:
        return np.zeros(len(at), bool)
    strides = np.diff(steps)
    interval = min((between[1:] + between[:-1]).min(), between.sum() / (len(between) - 1))
    is_uneven = (strides > 0).all() and _unevenness(strides) > 0.1
    return np.asarray((passed == 0) | ((passed < interval) & is_uneven))


def _recurs(starts: NDArray[np.intp], lengths: NDArray[np.intp]) -> bool:
    """Whether the pauses are alike and evenly spaced, as when phases of training take turns."""
    return len(starts) >= 3 and not (np.ptp(lengths) or np.ptp(np.diff(starts)))


def _unusually_long(at: NDArray[np.intp], steps: NDArray[np.float64]) -> Rows:
    """Measures the waits in rows or in steps, whichever makes them more even."""
    places = np.append(at, len(steps) - 1)
    waits = np.diff(places).astype(float)
    in_steps = np.diff(steps[places])
    if (in_steps[:-1] > 0).all() and _unevenness(in_steps[:-1]) < _unevenness(waits[:-1]):
        waits = in_steps
    late = np.zeros(len(at), bool)
    longest, second = np.sort(waits[:-1])[::-1][[0, min(1, len(at) - 2)]]
    late[:-1] = (waits[:-1] > _VERY_LATE * second) & (len(at) > 10)
    late[-1] = waits[-1] > _LATE * longest
    return late & (np.diff(at, append=len(steps)) > 1)


def _unevenness(waits: NDArray[np.float64]) -> float:
    return float(np.abs(np.log(waits / np.median(waits))).mean())
