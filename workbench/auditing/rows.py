"""The rows that the audit asks a sampler to draw from."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from workbench.auditing.statistics.sequential import Floats

_GRID = 2**23
# In standard deviations: a continuous sampler's body, and then its tails.
BODY_EDGES = [-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2]
TAIL_EDGES = [-4.5, -4, -3.5, -3, -2.5, 2.5, 3, 3.5, 4, 4.5]


def exact(weights: Floats) -> Floats:
    """Rounds rows to sum to exactly 1 in float32, in any order, so rounding excuses nothing."""
    units = np.floor(weights / weights.sum(-1, keepdims=True) * _GRID)
    largest = np.arange(weights.shape[-1]) == weights.argmax(-1)[..., None]
    return np.asarray((units + largest * (_GRID - units.sum(-1, keepdims=True))) / _GRID)


def hard_rows(width: int) -> Floats:
    """Returns rows with a zero first, in the middle and last; a lopsided and a nearly even one."""
    rows = np.random.default_rng(1).uniform(0.2, 1, (5, width))
    rows[[0, 1, 2], [0, width // 2, width - 1]] = 0
    rows[3] *= np.geomspace(1, 0.02, width)
    return exact(rows)


def short_rows(width: int) -> Floats:
    """Returns rows that sum to 0.999, as (.333, .333, .333, 0) does."""
    rows = np.ones((2, width))
    rows[0, -1] = 0
    return np.asarray(0.999 * rows / rows.sum(-1, keepdims=True))


def own_rows(count: int, width: int) -> Floats:
    """Returns a different row for each of `count` threads."""
    return exact(np.random.default_rng(2).random((count, width)) ** 3 + 0.02)


def rare_rows(width: int) -> Floats:
    """Returns two rows of equally rare actions, which share a quarter and a 64th of the mass."""
    rare = 2.0 ** -np.ceil(np.log2(width)) * np.array([[1 / 4], [1 / 64]])
    rows = np.tile(rare, width)
    rows[[0, 1], [0, -1]] = 1 - rare[:, 0] * (width - 1)
    return rows


def one_hot_rows(count: int, width: int) -> Floats:
    hot = np.random.default_rng(3).integers(width, size=count)
    hot[:2] = [0, width - 1][:count]
    return np.asarray(np.arange(width) == hot[:, None], dtype=np.float64)


def uniform_row(width: int) -> Floats:
    return np.full((1, width), 1 / width)


class EvenRow(NamedTuple):
    """A row [1, K] from which `width` actions are drawn equally often, for testing streams."""

    probs: Floats
    width: int
    symbols: torch.Tensor | None = None
    """If those are not all K: a number below `width` for each action. They have one each."""

    def as_symbols(self, draw: Callable[[int], torch.Tensor]) -> Callable[[int], torch.Tensor]:
        if (symbols := self.symbols) is None:
            return draw

        def renumbered(rounds: int) -> torch.Tensor:
            actions = draw(rounds)
            inside = actions.clamp(0, len(symbols) - 1)
            return torch.where(actions == inside, symbols[inside.long()], -1)

        return renumbered


def normal_row(edges: Floats | list[float]) -> Floats:
    """Returns the standard normal's probability of each bin between the edges."""
    below = torch.special.ndtr(torch.tensor(sorted(edges), dtype=torch.float64)).numpy()
    return np.asarray(np.diff(below, prepend=0, append=1)[None])


def tile(rows: Floats, envs: int, agents: int) -> Floats:
    """Repeats the rows to [envs, agents, K], so that thread i gets row i modulo their number."""
    return rows[np.arange(envs * agents) % len(rows)].reshape(envs, agents, -1)


def invalid_tables(
    envs: int, agents: int, width: int, logits: bool
) -> Iterator[tuple[str, Floats]]:
    """Yields named tables whose last row is no distribution."""
    negative = np.zeros(width)
    negative[:2] = -0.25, 1.25
    rows = {"NaN": np.full(width, np.nan), "negative": negative, "all-zero": np.zeros(width)}
    for name, row in rows.items():
        if name == "negative" and logits:
            continue
        probs = tile(uniform_row(width), envs, agents)
        probs[-1, -1] = row
        yield name, probs
