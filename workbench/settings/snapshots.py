"""What jobs send to the page. Each has a bounded size, however large or old the job is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from workbench.findings import Report

Array = NDArray[Any]
Focus = tuple[int, int]
"""The environment and agent that the viewer is looking at."""


@dataclass(frozen=True)
class Snapshot:
    device: str
    why_not_gpu: str
    report: Report
    summary: str


@dataclass(frozen=True)
class Bars:
    """One thread's frequencies. Each bar covers `actions_per_bar` neighbouring actions."""

    actions_per_bar: int
    counts: Array
    seen: Array
    target: Array
    low: Array
    high: Array


@dataclass(frozen=True)
class PooledMap:
    """A matrix shrunk by keeping the largest magnitude of each block, and where that was."""

    shape: tuple[int, int]
    block: tuple[int, int]
    values: Array
    rows: Array
    columns: Array


@dataclass(frozen=True)
class SamplerSnapshot(Snapshot):
    shape: tuple[int, int, int]
    draws: int
    focus: Focus
    bars: Bars
    deviations: PooledMap
    error_draws: Array
    errors: Array
    error_at_one_draw: float
    softmax_gap: float
    """The most that a softmax would change a probability of the target."""
    edges: tuple[Array, Array, str] | None
    """For a continuous sampler: the bars' edges as values and as noise, and the values' name."""


@dataclass(frozen=True)
class AuditSnapshot(Snapshot):
    progress: float


@dataclass(frozen=True)
class RandomnessSnapshot(Snapshot):
    shape: tuple[int, int, int]
    draws: int
    raster: Array
    means: Array
    mean_bound: float
    uniformity: Array
    correlations: PooledMap
    correlation_bound: float
    lag_means: Array
    lag_extremes: Array
    lag_bound: float
    spread_draws: Array
    spreads: Array
    numpy_spreads: Array
    expected_spread: float


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    unit, scale = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * scale:.{0 if seconds * scale >= 100 else 1}f} {unit}"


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


@dataclass(frozen=True)
class TrainingSnapshot(Snapshot):
    """The curves are not here: the page follows the run's folder."""

    run: Path | None
    step: int
    total_steps: int
    mean_return: float | None
