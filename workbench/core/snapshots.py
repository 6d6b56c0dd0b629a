"""What jobs send to the page. Each has a bounded size, however large or old the job is."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from workbench.core.findings import Report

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
class AuditSnapshot(Snapshot):
    progress: float


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    unit, scale = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * scale:.{0 if seconds * scale >= 100 else 1}f} {unit}"
