"""The measurements that a benchmark sends to the page and the terminal."""

from dataclasses import dataclass

from workbench.core.snapshots import Snapshot, duration


@dataclass(frozen=True)
class Timing:
    """Seconds per call: the median and quartiles over the rounds."""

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
    """`sweeps` gives this case's position in each plot that shows it. Ours is the first timing."""

    work: str
    sweeps: dict[str, int]
    timings: tuple[Timing, ...]


@dataclass(frozen=True)
class Comparison:
    work: str
    ours: Timing
    theirs: Timing
    goal: float | None

    @property
    def ratio(self) -> float:
        return self.theirs.median / self.ours.median

    @property
    def rival(self) -> str:
        elsewhere = self.theirs.device != self.ours.device
        return self.theirs.contender + (f" on {self.theirs.device.split()[0]}" if elsewhere else "")

    @property
    def outcome(self) -> str:
        if self.goal is None:
            return ""
        return f"{self.goal:g}×, {'met' if self.ratio >= self.goal else 'missed'}"


@dataclass(frozen=True)
class TimingSnapshot(Snapshot):
    progress: float
    threads: int
    results: tuple[CaseResult, ...]
    comparisons: tuple[Comparison, ...]
