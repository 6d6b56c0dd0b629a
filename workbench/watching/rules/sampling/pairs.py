"""Keeps a rollout's draws, and pairs them with the rows that an update scores."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.watching.backends.torch.tape import memory_of
from workbench.watching.backends.torch.tensors import dense
from workbench.watching.learning.graph import Floats, Graph
from workbench.watching.learning.log import Flags, Indices
from workbench.watching.learning.reading import Choice
from workbench.watching.rules.sampling.draws import Drawn, How
from workbench.watching.rules.sampling.origins import FEATURES, Origin, Treatment
from workbench.watching.sites import Site

KEPT_ROWS, KEPT_NUMBERS = 8192, 4_000_000
"""Of one rollout: the rows whose features and actions are kept, and the probabilities."""
_ROWS_OF_A_DRAW, _NUMBERS_OF_A_DRAW = 256, 1 << 16
_SCORED_ROWS, _SCORED_NUMBERS = 512, 1 << 20
_CANDIDATES = 4
# Two passes over one row give features this close, as a share of their size.
_NEAR, _NEAR_IF_COARSE = 1e-4, 2e-2


@dataclass(eq=False)
class Kept:
    """Copies of the first rows of one `Drawn`, on its device."""

    how: How
    site: Site
    treatment: Treatment
    dropout: Site | None
    is_coarse: bool
    features: torch.Tensor
    actions: torch.Tensor
    index: int
    """The last layer's place on the tape."""
    mean: torch.Tensor | None = None
    table: torch.Tensor | None = None
    first: int = 0
    """The row at which `table` starts. Of a large vocabulary it has only a few."""

    def row(self, number: int) -> Floats | None:
        if self.table is None or not 0 <= number - self.first < len(self.table):
            return None
        return np.asarray(self.table[number - self.first].cpu().double().numpy())


@dataclass
class Rollout:
    """The draws since the last optimiser step, by the version of the weights that made them."""

    step: int
    draws: dict[bytes, list[Kept]] = field(default_factory=dict)
    _versions: dict[int, bytes] = field(default_factory=dict)
    _rows: int = 0
    _numbers: int = 0

    @property
    def is_full(self) -> bool:
        return self._rows >= KEPT_ROWS

    def add(self, drawn: Drawn, dropout: Site | None) -> None:
        origin, rows = drawn.origin, min(len(drawn.actions), _ROWS_OF_A_DRAW)
        if (memory := memory_of(origin.weight)) not in self._versions:
            self._versions[memory] = origin.version()
        same = self.draws.setdefault(self._versions[memory], [])
        features = origin.features.reshape(-1, FEATURES)[:rows].clone()
        made = drawn.how, drawn.site._replace(module=None), origin.treatment(), dropout
        actions = drawn.actions[:rows].detach().clone()
        kept = Kept(*made, origin.is_coarse, features, actions, origin.layer.index)
        if drawn.mean is not None:
            kept.mean = drawn.mean[:rows].detach().clone()
        if drawn.table is not None and self._numbers < KEPT_NUMBERS:
            count = min(rows, max(2, _NUMBERS_OF_A_DRAW // drawn.table.shape[1]))
            kept.first = len(same) * count % (rows - count + 1)
            kept.table = drawn.table[kept.first : kept.first + count].detach().clone()
            self._numbers += kept.table.numel()
        self._rows += rows
        same.append(kept)


class Pairs:
    """Some of the rows of one `Choice`, against the draws that the same weights made."""

    def __init__(self, graph: Graph, choice: Choice, origin: Origin, draws: list[Kept]) -> None:
        self.graph, self.choice, self.origin, self.draws = graph, choice, origin, draws
        self.is_coarse = origin.is_coarse or any(draw.is_coarse for draw in draws)
        self.all_actions, counted = choice.actions, choice.trained
        given = choice.given
        is_idle = choice.is_discrete and not counted.any()  # All advantages are 0.
        if is_idle and given is not None and dense(given) and given.numel() == len(counted):
            self.all_actions, counted = given.reshape(-1, 1).cpu().double().numpy(), ~counted
        self.counted = counted
        self.rows = np.flatnonzero(counted)[:_SCORED_ROWS]
        self.actions = self.all_actions[self.rows]
        self._owners = np.repeat(np.arange(len(draws)), [len(draw.actions) for draw in draws])
        self._drawn = torch.cat([draw.actions.double().cpu() for draw in draws]).numpy()
        mine = origin.features.reshape(-1, FEATURES).cpu()[self.rows].double()
        theirs = torch.cat([draw.features.cpu() for draw in draws]).double()
        self._distances = torch.cdist(mine, theirs).numpy()
        near = _NEAR_IF_COARSE if self.is_coarse else _NEAR
        self.near = self._distances <= near * mine.norm(dim=1, keepdim=True).numpy()
        """[rows, drawn rows]: whether the layer had the same input."""

    @cached_property
    def seen(self) -> Flags:
        """The rows at whose input something was drawn."""
        return np.asarray(self.near.any(1))

    @cached_property
    def own(self) -> Flags:
        """[rows, drawn rows]: whether the input and the action are both the same."""
        return self.matches(self.actions)

    @cached_property
    def paired(self) -> Flags:
        return np.asarray(self.own.any(1))

    def matches(self, actions: Floats) -> Flags:
        rows, theirs = np.nonzero(self.near)
        found = np.zeros(self.near.shape, bool)
        found[rows, theirs] = np.isclose(actions[rows], self._drawn[theirs], 1e-6, 1e-6).all(1)
        return found

    def share_drawn(self, actions: Floats, among: Flags) -> float:
        """Of those rows, had they these actions. One draw cannot account for two rows."""
        kinds = np.stack([self.near.argmax(1), actions[:, 0]], 1)[among]
        _, kind, counts = np.unique(kinds, axis=0, return_inverse=True, return_counts=True)
        return float(np.minimum(1, self.matches(actions)[among].sum(1) / counts[kind]).mean())

    def sole_draws(self) -> tuple[Indices, Floats, Floats]:
        """The rows at whose input one Gaussian draw was made, with that draw and its mean."""
        rows = np.flatnonzero(self.near.sum(1) == 1)
        means = torch.cat([draw.mean.cpu() for draw in self.draws if draw.mean is not None])
        theirs = self.near[rows].argmax(1)
        return rows, self._drawn[theirs], means.double().numpy()[theirs]

    def makers(self) -> list[Kept]:
        """The draws that some row is paired with."""
        return [self.draws[owner] for owner in np.unique(self._owners[self.own.any(0)])]

    def candidates(self, row: int) -> list[tuple[Kept, Floats]]:
        """The nearest draws that the row may be, each with its probabilities or deviations."""
        places = np.flatnonzero(self.own[row])
        found = []
        for place in places[np.argsort(self._distances[row, places], kind="stable")]:
            draw = self.draws[owner := self._owners[place]]
            if (table := draw.row(place - np.searchsorted(self._owners, owner))) is not None:
                found.append((draw, table))
            if len(found) == _CANDIDATES:
                break
        return found

    @cached_property
    def treatment(self) -> Treatment:
        return self.origin.treatment()

    @property
    def most_tables(self) -> int:
        """How many rows of the scored table are worth reading."""
        return max(8, _SCORED_NUMBERS // self.choice.output.shape[-1])

    def log_probs(self, rows: Indices) -> NDArray[np.float64]:
        """The scoring distribution at some of `self.rows`."""
        table = self.choice.output.detach()
        at = torch.from_numpy(self.rows[rows]).to(table.device)
        picked = (
            table[torch.unravel_index(at, table.shape[:-1])] if table.dim() > 1 else table[None]
        )
        picked = picked[: len(rows)].cpu().double()
        return np.asarray((picked.log() if self.treatment.are_probs else picked).log_softmax(-1))
