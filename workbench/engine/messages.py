"""What the server and a worker say to each other: one request, then one reply."""

from dataclasses import dataclass
from pathlib import Path

from workbench.settings.base import Settings
from workbench.settings.snapshots import Focus, Snapshot


@dataclass(frozen=True)
class Request:
    """With no flag and no settings, it asks for a snapshot alone."""

    job: int
    focus: Focus = (0, 0)
    settings: Settings | None = None
    """Replaces the job, unless they are refused."""
    saved_in: Path | None = None
    advance: bool = False
    drop: bool = False
    time_limit: float = 300


@dataclass(frozen=True)
class Progress:
    snapshot: Snapshot
    finished: bool
    period: float
    saved_in: Path | None


@dataclass(frozen=True)
class Problem:
    message: str
    setting: str | None = None


Reply = Progress | Problem | None
