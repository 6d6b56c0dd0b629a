"""Logged transitions in memory, whichever file they came from, and the memory they may take."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from workbench.core.errors import InputError
from workbench.core.files import saving, user_path
from workbench.core.findings import Finding
from workbench.core.memory import free_memory
from workbench.formats.stored import Array

MAX_ACTIONS = 65_536
MAX_METRICS = 32
ROW_BYTES = 64
"""What a row takes apart from its observations: indices, action, reward and flags."""

_PER_ROW = (
    *("at", "next_at", "actions", "rewards", "terminated", "truncated", "source_rows"),
    *("probabilities", "masks", "next_masks", "next_actions", "discounts", "time_diffs"),
)
_SAVED = {
    **{name: name for name in ("observations", "actions", "rewards", "next_observations")},
    **{name: name for name in ("terminated", "truncated", "next_actions", "action_count")},
    **{name: name for name in ("discounts", "time_diffs")},
    "action_probabilities": "probabilities",
    "action_masks": "masks",
    "next_action_masks": "next_masks",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dataset:
    """A dataset holds logged transitions, as arrays with one row for each.

    `at` and `next_at` are indices into `states`. So an observation that is also the previous row's
    next one is held once, and sorting or dropping rows copies none.
    """

    name: str
    format: str
    states: Array
    at: Array
    next_at: Array
    actions: Array
    rewards: Array
    terminated: Array
    truncated: Array
    """Whether the episode was cut short after this row, so that its value is bootstrapped."""
    source_rows: Array
    """Where each row is in its file."""
    action_count: int | None
    """The number of discrete actions, or None if the actions are continuous."""
    probabilities: Array | None = None
    """The behaviour policy's probability of each logged action."""
    masks: Array | None = None
    next_masks: Array | None = None
    next_actions: Array | None = None
    discounts: Array | None = None
    time_diffs: Array | None = None
    metrics: dict[str, Array] = field(default_factory=dict)
    ordered: bool = True
    """Whether each episode's rows are together, and in order."""
    dropped: dict[str, int] = field(default_factory=dict)
    """How many of the file's rows were left out, for each reason."""
    notes: tuple[Finding, ...] = ()
    """What was found while the rows were read and sorted."""

    def __len__(self) -> int:
        return len(self.at)

    def __repr__(self) -> str:
        return f"<Dataset {self.name}: {len(self):,} transitions, {self.episodes:,} episodes>"

    @property
    def observations(self) -> Array:
        return np.take(self.states, self.at, 0)

    @property
    def next_observations(self) -> Array:
        return np.take(self.states, self.next_at, 0)

    @property
    def ended(self) -> Array:
        return np.logical_or(self.terminated, self.truncated)

    @property
    def episodes(self) -> int:
        return int(self.ended.sum())

    @property
    def lengths(self) -> Array:
        """The length of each episode. If the order is lost, each row stands alone."""
        if not self.ordered:
            return np.ones(len(self), np.int64)
        return np.diff(np.flatnonzero(self.ended), prepend=-1)

    @property
    def returns(self) -> Array | None:
        """Each episode's sum of rewards."""
        starts = np.cumsum(self.lengths) - self.lengths
        return np.add.reduceat(self.rewards.astype(np.float64), starts) if self.ordered else None

    @property
    def quantities(self) -> Array:
        """[rows, 1 + metrics]: all that is scored, the reward first."""
        return np.stack([self.rewards, *self.metrics.values()], 1)

    def step_discounts(self, gamma: float, by_time: bool = False) -> Array:
        """What the next state's value is worth to each row: 0 after a terminal one."""
        discounts: Array = np.where(self.terminated, 0.0, 1.0)
        discounts *= gamma**self.time_diffs if by_time and self.time_diffs is not None else gamma
        return discounts if self.discounts is None else discounts * self.discounts

    def following_actions(self) -> Array:
        """The action that was taken next, or -1 where that is not known."""
        if self.next_actions is not None:
            return self.next_actions
        return np.where(self.ended | (not self.ordered), -1, np.roll(self.actions, -1))

    def following_masks(self) -> Array | None:
        """The actions that were legal next: all of them, where that is not known."""
        if self.next_masks is not None or self.masks is None:
            return self.next_masks
        return np.logical_or(np.roll(self.masks, -1, 0), (self.ended | (not self.ordered))[:, None])

    def take(self, rows: Array) -> "Dataset":
        arrays = {name: a[rows] for name in _PER_ROW if (a := getattr(self, name)) is not None}
        return replace(self, metrics={k: a[rows] for k, a in self.metrics.items()}, **arrays)

    def noting(self, finding: Finding) -> "Dataset":
        return replace(self, notes=(*self.notes, finding))

    def save(self, path: str | os.PathLike[str], shards: int | None = None) -> list[Path]:
        """Writes an .npz, or with `shards`, RL Unplugged's files `path-00000-of-0000N`."""
        target = user_path(path)
        if shards is not None:
            from workbench.formats.datasets.unplugged import save_shards  # It imports this module.

            return save_shards(self, target, shards)
        if target.suffix.lower() != ".npz":
            raise InputError(
                f"End {target.name} in .npz, or give shards= for RL Unplugged's format."
            )
        with saving(target) as file:
            write_npz(self, file)
        return [target]


def write_npz(dataset: Dataset, file: IO[bytes]) -> None:
    arrays: dict[str, Any] = {key: getattr(dataset, name) for key, name in _SAVED.items()}
    arrays |= {f"metrics/{name}": values for name, values in dataset.metrics.items()}
    np.savez_compressed(file, **{key: array for key, array in arrays.items() if array is not None})


class TooLargeError(InputError):
    """A dataset that may be sound, but does not fit."""


class Budget:
    """A budget counts the bytes that a dataset takes. Readers spend them before they allocate."""

    def __init__(self, limit: int | None = None) -> None:
        free = free_memory() // 2
        self._limit, self._spent = min(limit or free, free), 0

    def spend(self, count: int) -> None:
        self._spent += count
        if self._spent > self._limit:
            raise TooLargeError(
                f"it needs at least {self._spent / 1e6:,.0f} MB of memory; "
                f"the limit is {self._limit / 1e6:,.0f} MB."
            )
