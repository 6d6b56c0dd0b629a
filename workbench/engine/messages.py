"""What the server and a worker say to each other: one request, then one reply."""

from dataclasses import dataclass, field
from pathlib import Path

from workbench.core.credentials import mask
from workbench.core.settings import Settings
from workbench.core.snapshots import Focus, Snapshot
from workbench.engine.input_files import InputFiles
from workbench.engine.quota import Allowance


@dataclass(frozen=True)
class Request:
    """Tells a worker to start, advance, pause or drop a job, or else only asks for its snapshot."""

    job: int
    focus: Focus = (0, 0)
    settings: Settings | None = None
    """They replace the job. If they are refused, there is none."""
    saved_in: Path | None = None
    advance: bool = False
    pause: bool = False
    drop: bool = False
    time_limit: float = 300
    share: float = 1
    """Of the worker's time, among the jobs that want some."""
    allowance: Allowance | None = None
    """A guest's."""
    records_files: bool = False
    """Whether replies list the user's files that were read. The worker must have no other job."""


@dataclass(frozen=True)
class Progress:
    """A worker's reply while a job is sound: its snapshot, and what it has used."""

    snapshot: Snapshot
    finished: bool
    period: float
    saved_in: Path | None
    disk: int = 0
    memory: int = 0
    """Like `disk`, in bytes, and counted only for guests."""
    cpu_seconds: float = 0
    files: InputFiles = field(default_factory=InputFiles)


@dataclass(frozen=True)
class Problem:
    """A worker's reply when a job is refused or fails, with the setting to blame, if any."""

    message: str
    setting: str | None = None
    saved_in: Path | None = None
    disk: int = 0
    cpu_seconds: float = 0
    needs_memory: int = 0
    """If set, the same settings will do once that much is free."""
    refused: bool = False
    """Whether the job never started, rather than failed on its way."""
    files: InputFiles = field(default_factory=InputFiles)

    def __post_init__(self) -> None:
        vars(self).update(message=mask(self.message))  # It may quote the user's source.


Reply = Progress | Problem | None
