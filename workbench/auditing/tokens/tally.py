"""Counts a sampler's tokens, and compares the counts with a target by rank."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.auditing.statistics.count_bounds import count_limit, count_surprise
from workbench.auditing.statistics.frequencies import Pooled
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.subjects.base import Draw, Subject
from workbench.auditing.tokens.filters import Filters, Ranks, Slip, Target
from workbench.auditing.tokens.rows import as_given, shuffled

_SINGLE_RANKS, _BINS_PER_DOUBLING = 64, 4


class Comparison(NamedTuple):
    """The counts beside one target. The arrays are [rows, spans], as in `Tally.spans`."""

    target: Target
    counts: NDArray[np.int64]
    low: Floats
    high: Floats
    deviations: Floats
    """How far each count lies from its range, where 1 is the edge of chance."""
    cut: NDArray[np.int64]
    """[rows]: the draws of tokens that the target does not keep."""

    @property
    def misfit(self) -> tuple[int, float]:
        return int(self.cut.sum()), float(self.deviations.max())

    @property
    def fits(self) -> bool:
        if self.target.filters.slip is Slip.UNSCALED_DRAW:  # One token may get any share.
            bins = (self.deviations.shape[1] + 1) // 2
            return bool(np.sort(self.deviations[:, :bins])[:, -2].max() < 1)
        return not self.cut.any() and self.deviations.max() < 1


class Tally:
    """Draws from some rows, each with its tokens shuffled. Threads that share a row are pooled.

    `orders` are the sound ones, and `offset` is added to each row of logits.
    """

    def __init__(
        self,
        subject: Subject,
        logits: Floats,
        orders: list[Filters],
        alpha: float,
        offset: Floats | float = 0,
    ) -> None:
        self._subject = subject
        by_rank, self.rows = as_given(subject, logits, offset)
        count, self.width = logits.shape
        self.tokens = shuffled(count, self.width)
        self.ranks = np.empty_like(self.tokens)
        np.put_along_axis(self.ranks, self.tokens, np.arange(self.width), 1)
        index = torch.tensor(self.ranks, device=subject.backend.device)
        self._given = [tensor.gather(1, index) for tensor in by_rank]
        self._counts = np.zeros((count, self.width + 1), np.int64)
        self.targets = {order: Target(self.rows, order) for order in orders}
        self.edges = _edges(self.width, list(self.targets.values()))
        self.spans = (
            np.append(self.edges[:-1], np.zeros(len(self.edges) - 2, np.intp)),
            np.append(self.edges[1:], self.edges[1:-1]),
        )
        """Where each tested span of ranks starts and ends: every bin, and then all up to it."""
        self._alpha, self.alpha_per_count = alpha, alpha / (count * len(self.spans[0]))

    @property
    def trials(self) -> NDArray[np.int64]:
        return np.asarray(self._counts.sum(1, keepdims=True))

    @property
    def strays(self) -> int:
        """The draws that were no token at all."""
        return int(self._counts[:, -1].sum())

    @property
    def by_token(self) -> NDArray[np.int64]:
        return self._counts[:, :-1]

    @property
    def by_rank(self) -> NDArray[np.int64]:
        return np.take_along_axis(self.by_token, self.tokens, 1)

    def rows_of(self, envs: int, agents: int, first: int) -> NDArray[np.intp]:
        """Returns the row of each thread in a call. They get them in turn, from `first` on."""
        return (first + np.arange(envs * agents).reshape(envs, agents)) % len(self.tokens)

    def inputs(self, envs: int, agents: int, first: int) -> list[torch.Tensor]:
        rows = torch.from_numpy(self.rows_of(envs, agents, first))
        return [tensor[rows] for tensor in self._given]

    def bind(self, envs: int, agents: int) -> tuple[Draw, int]:
        """Returns draws from all rows, and their threads. Few threads take several calls."""
        firsts = range(0, len(self.tokens), envs * agents)
        parts = [self._subject.bind_inputs(self.inputs(envs, agents, first)) for first in firsts]
        threads = len(parts) * envs * agents
        return lambda rounds: torch.cat([draw(rounds) for draw in parts], 1), threads

    def add(self, actions: torch.Tensor) -> None:
        tokens = actions.flatten(1).cpu().numpy()
        tokens = np.where((tokens >= 0) & (tokens < self.width), tokens, self.width)
        np.add.at(self._counts, (np.arange(tokens.shape[1]) % len(self.tokens), tokens), 1)

    def compare(self, filters: Filters) -> Comparison:
        target = self.targets.get(filters) or Target(self.rows, filters)
        before = np.pad(self.by_rank.cumsum(1), ((0, 0), (1, 0)))
        counts, trials = before[:, self.spans[1]] - before[:, self.spans[0]], self.trials
        low, high = target.shares(*self.spans)
        nearest = np.clip(counts / np.maximum(trials, 1), low, high)
        surprise = count_surprise(counts, trials, nearest, self.rows.sum_error)
        deviations = np.where(
            target.emptied, 0, surprise / count_limit(trials, self.alpha_per_count)
        )
        cut = np.where(target.emptied, 0, trials - np.take_along_axis(before, target.most, 1))
        return Comparison(target, counts, low, high, deviations, cut[:, 0])

    def pooled(self, filters: Filters) -> Pooled:
        """Returns the bins with the middle of their ranges, to work out the power."""
        seen, bins = self.compare(filters), len(self.edges) - 1
        middle = (seen.low + seen.high)[:, :bins] / 2
        return Pooled(seen.counts[:, :bins], middle, self._alpha / 2)


def _edges(width: int, targets: list[Target]) -> Ranks:
    """Returns the bins' edges: single ranks at the head and each cut-off, wider ones between."""
    spaced = np.geomspace(1, width, 1 + _BINS_PER_DOUBLING * width.bit_length()).round()
    cuts = [end + np.arange(-1, 2) for target in targets for end in (target.least, target.most)]
    edges = np.concatenate([np.arange(_SINGLE_RANKS + 1), spaced, *cuts], None)
    return np.unique(edges.clip(0, width)).astype(np.intp)
