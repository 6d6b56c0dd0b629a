"""Logged transitions in memory, whichever file they came from."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from workbench.core.files import user_path
from workbench.core.findings import Finding
from workbench.formats.stored import Array

MAX_ACTIONS = 65_536
MAX_METRICS = 32

_PER_ROW = (
    *("at", "next_at", "actions", "rewards", "terminated", "truncated", "source_rows"),
    *("probabilities", "masks", "next_masks", "next_actions", "discounts", "time_diffs"),
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dataset:
    """One row for each transition. Rows point into `states`, so that an observation which is also
    the last row's next one is held once, and sorting or dropping rows copies none.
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
    """The episode's last row, though not its end: values are bootstrapped from here."""
    source_rows: Array
    """Where each row is in its file."""
    action_count: int | None
    """None if the actions are continuous."""
    probabilities: Array | None = None
    """With which the behaviour policy took each logged action."""
    masks: Array | None = None
    next_masks: Array | None = None
    next_actions: Array | None = None
    discounts: Array | None = None
    time_diffs: Array | None = None
    metrics: dict[str, Array] = field(default_factory=dict)
    ordered: bool = True
    """Each episode's rows are together, and in order."""
    dropped: dict[str, int] = field(default_factory=dict)
    """By reason, the file's rows that are not here."""
    notes: tuple[Finding, ...] = ()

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
        """Of the episodes. If their order is lost, each row stands alone."""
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
        from workbench.formats.datasets.saving import save  # It reads this module.

        return save(self, user_path(path), shards)
