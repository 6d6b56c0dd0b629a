"""Makes cuRAND return the numbers that chance takes 10⁸ draws to find.

One 32-bit word is replaced in a launch, before cuRAND turns it into a uniform. So whatever is
found here can happen in a real run.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from workbench.auditing.rows import hard_rows, tile
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.subjects.base import Shape
from workbench.auditing.subjects.kernel.faults import KernelFaultError, show_row
from workbench.auditing.subjects.kernel.sampler import KernelSampler
from workbench.auditing.subjects.kernel.session import Array
from workbench.core.findings import Finding, Where
from workbench.samplers.checks import IMPOSSIBLE_ACTION, OUT_OF_RANGE

Case = tuple[int, int]
"""Which of a launch's random numbers, and the word in its place."""

_WORDS = 2**32
_ENDS = [_WORDS - 1, 0, _WORDS - 256, 1, 256]
_CONTROL_LAUNCHES, _REPEATS = 16, 8
_MOST_CALLS, _MOST_BOUNDARIES, _MOST_SUSPECTS = 32, 12, 4
_DRAWS_PER_ROW = 2**20
_FIX = (
    "Scale the uniform by the row's own sum, compare without an epsilon, and fall back on the "
    "last action that has some probability. curand_uniform can return exactly 1."
)


class ChosenUniforms:
    """Searches for a random number on which an emulated kernel goes wrong.

    `arrays` turns a table of probabilities into the kernel's inputs.
    """

    def __init__(
        self, sampler: KernelSampler, arrays: Callable[[Floats], dict[str, Array]], shape: Shape
    ) -> None:
        self._sampler, self._arrays, self._shape = sampler, arrays, shape
        self.cases_tried, self.saw_curand = 0, False

    def search(self) -> Finding | None:
        for row in _rows(self._shape[2]):
            inputs = self._arrays(tile(row[None], *self._shape[:2]))
            if finding := self._search_row(row, inputs):
                return finding
        return None

    def _search_row(self, row: Floats, inputs: dict[str, Array]) -> Finding | None:
        control = self._sampler.experiment(inputs).draw(_CONTROL_LAUNCHES)
        self.saw_curand |= control.outcome.numbers_drawn > 0
        if _invalid(control.actions, row).any():
            return None  # It needs no help to go wrong, and the statistics will say how.
        threads = control.actions[0].size
        cases = _cases(row, control.outcome.numbers_drawn, threads)
        cases = cases[: max(len(_ENDS), _DRAWS_PER_ROW // (threads * len(row)))]
        self.cases_tried += len(cases)
        with self._sampler.ignoring_warnings():
            for launch in self._suspects(row, inputs, cases) if cases else []:
                replays = (self._replay(row, inputs, cases[launch]) for _ in range(_REPEATS))
                faults = filter(None, replays)
                # Twice, so that a fault which came by chance is not blamed on this number.
                if next(faults, None) and (again := next(faults, None)):
                    return again
        return None

    def _suspects(self, row: Floats, inputs: dict[str, Array], cases: list[Case]) -> list[int]:
        try:
            drawn = self._sampler.experiment(inputs).draw(len(cases), cases)
        except KernelFaultError as error:
            return [error.launch]
        launches = np.flatnonzero(_invalid(drawn.actions, row).any((1, 2)))
        return [int(launch) for launch in launches[:_MOST_SUSPECTS]]

    def _replay(self, row: Floats, inputs: dict[str, Array], case: Case) -> Finding | None:
        session = self._sampler.experiment(inputs)
        try:
            finding = _judge(session.draw(1, [case]).actions[0], row)
        except KernelFaultError as error:
            finding = error.finding
        events = session.last_events
        # After such an operation, what the CPU did says nothing about a GPU.
        if not finding or "chosen" not in events or events.keys() & {"cast", "shift"}:
            return None
        function, value = events["chosen"]["function"], events["chosen"]["value"]
        is_word = "uniform" not in function
        shown = f"{case[1]:#x}" if is_word else value if "double" in function else np.float32(value)
        proof = f"Given the row {show_row(row.tolist())}, when {function} returns {shown!s}:"
        evidence = {
            **finding.evidence,
            "row": row.tolist(),
            "uniform": case[1] / _WORDS if is_word else value,
            "word": case[1],
            "call": case[0],
        }
        place = (
            finding.where if finding.where.file else session.reporters[0].locate(events["chosen"])
        )
        where = replace(finding.where, file=place.file, line=place.line)
        message = f"{proof} {finding.message[0].lower()}{finding.message[1:]}"
        return replace(finding, message=message, fix=_FIX, where=where, evidence=evidence)


def _invalid(actions: Array, row: Floats) -> Array:
    return ~np.isin(actions, np.flatnonzero(row))


def _judge(actions: Array, row: Floats) -> Finding | None:
    for env, agent in np.argwhere(_invalid(actions, row)).tolist():
        action = actions[env, agent].item()
        inside = action in range(len(row))
        check = IMPOSSIBLE_ACTION if inside else OUT_OF_RANGE
        why = "is masked or has probability 0" if inside else f"lies outside 0 to {len(row) - 1}"
        message = f"Environment {env}, agent {agent} draws action {action}, which {why}."
        return check.error(message, "", Where(index=(env, agent)), {"action": action})
    return None


def _rows(width: int) -> Iterator[Floats]:
    """Yields rows with zeros in each place, and rows whose float32 sum just misses 1."""
    yield from hard_rows(width)[[2, 0, 1, 4]]
    weights = np.random.default_rng(4).uniform(0.1, 1, (2, 256, width))
    weights[0, :, -1] = 0
    for candidates in (weights / weights.sum(-1, keepdims=True)).astype(np.float32):
        sums = candidates.cumsum(-1, dtype=np.float32)[:, -1]
        yield from candidates[[sums.argmin(), sums.argmax()]].astype(np.float64)


def _cases(row: Floats, numbers: int, threads: int) -> list[Case]:
    """Lists the ends of the range for each draw of a row, and the boundaries for its first two."""
    each = range(min(-(-numbers // threads), _MOST_CALLS))
    # Threads that wait for each other take their numbers in turns.
    calls = sorted({*each, *(call * threads for call in each)})
    ends = [(call, word) for call in calls for word in _ENDS]
    return ends + [(call, word) for call in each[:2] for word in _boundary_words(row)]


def _boundary_words(row: Floats) -> list[int]:
    sums = row.astype(np.float32).cumsum(dtype=np.float32)
    beside_a_zero = (row == 0) | (np.roll(row, -1) == 0)
    edges = sums[np.argsort(~beside_a_zero, kind="stable")[:_MOST_BOUNDARIES]]
    edges = np.concatenate([edges, edges / sums[-1], 1 - edges])
    # Neighbours among float32s, among 24-bit fractions, and among words.
    units = np.stack(
        [np.spacing(edges).astype(float), *np.full((2, len(edges)), [[2**-24], [2**-32]])]
    )
    near = edges.astype(float) + np.array([0, -1, 1, -2, 2])[:, None, None] * units
    words = np.clip(np.rint(near * _WORDS), 0, _WORDS - 1).astype(np.int64)
    return list(dict.fromkeys(words.ravel().tolist()))
