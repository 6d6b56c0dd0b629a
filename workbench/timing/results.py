"""The measurements that a benchmark sends to the page and the terminal."""

from dataclasses import dataclass

from workbench.core.snapshots import Snapshot, duration


@dataclass(frozen=True)
class Timing:
    """One contender's seconds per call: the median and the quartiles over the rounds."""

    contender: str
    device: str
    median: float
    low: float
    high: float
    first_call: float

    @property
    def quartiles(self) -> str:
        return f"{duration(self.low)} – {duration(self.high)}"


@dataclass(frozen=True)
class CaseResult:
    """The timings of one piece of work, ours first, and its position in each plot."""

    work: str
    sweeps: dict[str, int]
    timings: tuple[Timing, ...]


@dataclass(frozen=True)
class Comparison:
    """Our timing of one piece of work, beside a rival's."""

    work: str
    ours: Timing
    theirs: Timing

    @property
    def ratio(self) -> float:
        return self.theirs.median / self.ours.median

    @property
    def rival(self) -> str:
        elsewhere = self.theirs.device != self.ours.device
        return self.theirs.contender + (f" on {self.theirs.device.split()[0]}" if elsewhere else "")

    @property
    def speed(self) -> str:
        """How many times faster or slower ours is."""
        return f"{self.ratio:.1f}× faster" if self.ratio >= 1 else f"{1 / self.ratio:.1f}× slower"


@dataclass(frozen=True)
class TimingSnapshot(Snapshot):
    """The timings so far. `progress` runs from 0 to 1."""

    progress: float
    threads: int
    results: tuple[CaseResult, ...]
    comparisons: tuple[Comparison, ...]
