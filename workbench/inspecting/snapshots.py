"""What inspections send to the page. Each has a bounded size, however large the file is."""

from dataclasses import dataclass

from workbench.core.findings import Report
from workbench.core.snapshots import Array, Snapshot

MAX_DRAWN_SERIES = 500


@dataclass(frozen=True)
class SlicePicture:
    array: str
    selection: str
    caption: str
    can_be_mended: bool
    shape: tuple[int, int]
    block: tuple[int, int]
    cells: Array
    """The mean of each block's finite values."""
    nan: Array
    """Row and column of each block that holds a NaN."""
    inf: Array
    corner: list[list[str]]
    edges: Array
    counts: Array


@dataclass(frozen=True)
class RolloutPicture:
    name: str
    copy: int
    steps: Array
    theirs: Array
    right: Array
    terminated: Array
    truncated: Array


@dataclass(frozen=True)
class BrowseSnapshot(Snapshot):
    slice: SlicePicture | None
    rollout: RolloutPicture | None


@dataclass(frozen=True)
class Thinned:
    """A series as its plot needs it: the extremes of each stretch, and its non-finite points."""

    finite: Array
    nonfinite: int
    marked: list[tuple[float, float, int]]

    def points(self) -> Array:
        return self.finite

    def marks(self) -> list[tuple[float, float, int]]:
        return self.marked


@dataclass(frozen=True)
class LogPicture:
    version: int
    modified: float
    problem: str
    report: Report | None
    series: dict[str, Thinned]


@dataclass(frozen=True)
class FollowSnapshot(Snapshot):
    logs: dict[str, LogPicture]
