"""What jobs send to the page. Each has a bounded size, however large or old the job is."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from workbench.core.findings import Report

Array = NDArray[Any]
Focus = tuple[int, int]
"""The environment and agent that the viewer is looking at."""


@dataclass(frozen=True)
class InvalidInput:
    """Says that a job's next slice gives the user's code invalid input, on purpose.

    The report is complete by then, so a crash or a hang in that slice is only a warning.
    """

    context: str
    """How the warning begins, such as "Given an invalid row"."""
    code: str = ""
    """The warning's code, if it is not that of the crash or the hang."""
    fix: str = ""


@dataclass(frozen=True)
class Snapshot:
    """A job's result so far: its report, a one-line summary, and the device that it runs on."""

    device: str
    why_not_gpu: str
    report: Report
    summary: str
    if_killed: InvalidInput | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class AuditSnapshot(Snapshot):
    """The snapshot of an audit, or of a check of an environment. `progress` runs from 0 to 1."""

    progress: float


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    unit, scale = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * scale:.{0 if seconds * scale >= 100 else 1}f} {unit}"
