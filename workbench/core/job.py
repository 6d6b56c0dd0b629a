"""What a worker, or a command, needs from a job."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

from workbench.core.settings import Settings
from workbench.core.snapshots import Focus, Snapshot


class Job(ABC):
    """A piece of work that advances in short slices, and can give a snapshot between them.

    A command and a view run the same job. Its constructor refuses unusable settings, and leaves no
    trace on disk if the job is never advanced.
    """

    period = 0.0
    """Seconds from the start of one slice to the next in the page. 0 runs flat out."""

    share = 1.0
    """Of its worker's time. A paced job makes its slices that much smaller."""

    finished = False

    @abstractmethod
    def advance(self) -> None: ...

    @abstractmethod
    def snapshot(self, focus: Focus = (0, 0)) -> Snapshot: ...

    @property
    def saved_in(self) -> Path | None:
        """The run folder from which a new process could carry on."""
        return None

    def pause(self) -> None:  # noqa: B027
        """Saves its run, and marks it as paused until the next `advance`."""

    def close(self) -> None:  # noqa: B027
        """Saves what would otherwise be lost."""


def start_job(settings: Settings, saved_in: Path | None = None) -> Job:
    """Starts the job that the settings name, or resumes it from the run folder `saved_in`."""
    job: Callable[..., Job] = resolve_name(settings.job)
    return job(settings, resume=saved_in) if saved_in else job(settings)
