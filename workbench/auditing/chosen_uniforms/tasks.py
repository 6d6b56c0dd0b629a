"""The inputs with which uniforms are chosen, and what may not come of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.auditing.rows import hard_rows, tile
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.subjects.base import Shape, Subject
from workbench.auditing.subjects.continuous import ContinuousSubject
from workbench.auditing.subjects.kernel.faults import show_row
from workbench.auditing.subjects.numbers import WORDS
from workbench.auditing.subjects.trials import Outputs, Trial
from workbench.auditing.tokens.rows import possible_tokens
from workbench.core.findings import Finding, Where
from workbench.samplers.checks import IMPOSSIBLE_ACTION, LOG_PROB, OUT_OF_RANGE

_MOST_BOUNDARIES = 12
_MOST_CANDIDATES, _CANDIDATE_ENTRIES = 256, 2**20


class Task(ABC):
    """One input for the sampler, of which the results can be judged one by one."""

    shape: tuple[int, ...]
    """That of the actions."""
    row: Floats | None = None
    """The probabilities that every thread is given, if the sampler is categorical."""

    @abstractmethod
    def inputs(self) -> list[torch.Tensor]: ...

    @abstractmethod
    def wrong(self, outputs: Outputs) -> NDArray[np.bool_]:
        """Says for each environment and agent whether its result is wrong."""

    @abstractmethod
    def describe(self, outputs: Outputs, env: int, agent: int) -> Finding:
        """Says what is wrong with this thread's result."""

    def boundary_words(self) -> list[int]:
        """Returns the words inside the range at which the result changes."""
        return []

    def excuses(self, trial: Trial) -> bool:
        """Whether sound samplers go wrong in this way too."""
        return False

    def in_context(self, what: str) -> tuple[str, dict[str, Any]]:
        """Starts a sentence with the input and `what`. Also returns the input as evidence."""
        return f"When {what}", {}


class _Row(Task):
    row: Floats

    def __init__(self, subject: Subject, row: Floats, shape: Shape) -> None:
        self._subject, self.row, self.shape = subject, row, shape[:2]
        self._possible, self._fewest = np.flatnonzero(row), int(np.count_nonzero(row))
        if subject.settings.samples_tokens:
            self._possible, self._fewest = possible_tokens(subject, row)

    def inputs(self) -> list[torch.Tensor]:
        return self._subject.inputs(tile(self.row[None], *self.shape))

    def wrong(self, outputs: Outputs) -> NDArray[np.bool_]:
        return ~np.isin(outputs.actions, self._possible)

    def describe(self, outputs: Outputs, env: int, agent: int) -> Finding:
        action, last = outputs.actions[env, agent].item(), len(self.row) - 1
        inside = action in range(last + 1)
        check = IMPOSSIBLE_ACTION if inside else OUT_OF_RANGE
        why = "is masked or has probability 0" if inside else f"lies outside 0 to {last}"
        why = "the filters cut" if inside and self.row[int(action)] else why
        message = f"Environment {env}, agent {agent} draws action {action}, which {why}."
        return check.error(message, "", Where(index=(env, agent)), {"action": action})

    def boundary_words(self) -> list[int]:
        row = self.row
        sums = row.astype(np.float32).cumsum(dtype=np.float32)
        beside_a_zero = (row == 0) | (np.roll(row, -1) == 0)
        edges = sums[np.argsort(~beside_a_zero, kind="stable")[:_MOST_BOUNDARIES]]
        edges = np.stack([edges, edges / sums[-1], 1 - edges], 1).ravel()
        # Neighbours among float32s, among 24-bit fractions, and among words.
        units = np.stack(
            [np.spacing(edges).astype(float), *np.full((2, len(edges)), [[2**-24], [2**-32]])]
        )
        near = edges.astype(float) + np.array([0, -1, 1, -2, 2])[:, None, None] * units
        words = np.clip(np.rint(near * WORDS), 0, WORDS - 1).astype(np.int64)
        return list(dict.fromkeys(words.ravel().tolist()))

    def excuses(self, trial: Trial) -> bool:
        """With noise for each action, a uniform of 0 sends one to −∞. A lone action then ties."""
        for_each_action = trial.numbers >= 2 * np.prod(self.shape)
        is_zero = trial.replaced is not None and trial.replaced.value == 0
        return bool(self._fewest == 1 and for_each_action and is_zero)

    def in_context(self, what: str) -> tuple[str, dict[str, Any]]:
        row = self.row.tolist()
        return f"Given the row {show_row(row)}, when {what}", {"row": row}


class _Noise(Task):
    def __init__(self, subject: ContinuousSubject, shape: Shape) -> None:
        self._subject, self.shape = subject, shape

    def inputs(self) -> list[torch.Tensor]:
        return self._subject.parameters(self.shape)

    def wrong(self, outputs: Outputs) -> NDArray[np.bool_]:
        wrong, log_probs = self._strays(outputs.actions), outputs.log_probs
        if log_probs is None or log_probs.size != wrong.size:
            return wrong
        return np.asarray(wrong | ~np.isfinite(log_probs.reshape(wrong.shape)))

    def describe(self, outputs: Outputs, env: int, agent: int) -> Finding:
        action, where = outputs.actions[env, agent], Where(index=(env, agent))
        message = f"Environment {env}, agent {agent} draws the action {show_row(action.tolist())}"
        if self._strays(action):
            return OUT_OF_RANGE.error(f"{message}.", "", where)
        return LOG_PROB.error(f"{message}, with a log-probability that is not finite.", "", where)

    def _strays(self, actions: Floats) -> NDArray[np.bool_]:
        allowed = self._subject.allowed(torch.tensor(actions, dtype=torch.float64))
        return np.asarray(~allowed.all(-1).numpy())


def tasks_for(subject: Subject, shape: Shape) -> list[Task]:
    if isinstance(subject, ContinuousSubject):
        return [_Noise(subject, shape)]
    return [_Row(subject, row, shape) for row in _rows(shape[2])]


def _rows(width: int) -> Iterator[Floats]:
    """Yields rows with zeros in each place, and rows whose float32 sum just misses 1."""
    yield from hard_rows(width)[[2, 0, 1, 4]]
    count = min(_MOST_CANDIDATES, _CANDIDATE_ENTRIES // width)
    weights = np.random.default_rng(4).uniform(0.1, 1, (3, count, width)).astype(np.float32)
    weights[0, :, -1] = weights[2, :, 0] = 0  # A search that finds nothing ends on either.
    for candidates in weights / weights.sum(-1, keepdims=True):  # in float32, as a softmax is
        sums = candidates.cumsum(-1, dtype=np.float32)[:, -1]
        sums = sums + candidates.sum(-1, dtype=np.float64)  # It must miss when added either way.
        yield from candidates[[sums.argmin(), sums.argmax()]].astype(np.float64)
