"""What inspections send to the page. Each has a bounded size, however large the file is."""

from dataclasses import dataclass
from typing import NamedTuple

from workbench.core.findings import Report
from workbench.core.snapshots import Array, Snapshot

MAX_DRAWN_SERIES = 500
MAX_SAVED_CELLS = 100_000
MAX_SAVED_POINTS = 1_000_000
"""Of the curves in one CSV file. A spreadsheet has 1,048,576 rows."""


class SliceAxis(NamedTuple):
    """The rows or the columns of a slice: the array's axis, and the indices taken along it."""

    name: str
    indices: range


@dataclass(frozen=True)
class SlicePicture:
    """A slice of an array, pooled into blocks where it has more cells than a plot has pixels."""

    array: str
    selection: str
    parts: tuple[str, ...]
    """The selection, with one part for each of the array's axes."""
    fixed: dict[int, tuple[int, int]]
    """For each axis that the slice holds fixed, its index and its length."""
    caption: str
    can_be_mended: bool
    rows: SliceAxis
    columns: SliceAxis
    block: tuple[int, int]
    cells: Array
    """The mean of each block's finite values. A block without any is NaN or infinite."""
    nan: Array
    """The row and column, as indices of the array, of the middle of blocks that hold a NaN."""
    inf: Array
    corner: list[list[str]]
    edges: Array
    counts: Array
    values: Array | None
    """All of the slice, for a CSV file, unless it has more than `MAX_SAVED_CELLS`."""


@dataclass(frozen=True)
class RolloutPicture:
    """One environment's advantages or returns, beside the right ones."""

    name: str
    env: int
    steps: Array
    theirs: Array
    right: Array
    terminated: Array
    truncated: Array


@dataclass(frozen=True)
class Thinned:
    """A series as its plot needs it: the extremes of each stretch, and its non-finite points."""

    finite: Array
    nonfinite: int
    marked: list[tuple[float, float, int]]
    count: int
    """How many points the whole series has."""

    def points(self) -> Array:
        return self.finite

    def marks(self) -> list[tuple[float, float, int]]:
        return self.marked


@dataclass(frozen=True)
class BrowseSnapshot(Snapshot):
    slice: SlicePicture | None
    rollout: RolloutPicture | None
    series: dict[str, Thinned]


@dataclass(frozen=True)
class PointsSnapshot(Snapshot):
    """The steps and values of some series of a log, unthinned."""

    points: dict[str, tuple[Array, Array]]


@dataclass(frozen=True)
class LogPicture:
    """A followed log's curves and findings. Its `version` changes whenever they do."""

    version: int
    modified: float
    problem: str
    report: Report | None
    series: dict[str, Thinned]


@dataclass(frozen=True)
class FollowSnapshot(Snapshot):
    logs: dict[str, LogPicture]
