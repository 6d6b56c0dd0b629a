"""What a view submits its jobs to."""

import copy
import threading
from pathlib import Path

from typing_extensions import Self

from workbench.core.errors import InputError
from workbench.core.settings import Settings
from workbench.engine.handle import JobHandle
from workbench.engine.quota import Account
from workbench.engine.scheduler import Scheduler
from workbench.runs.folder import shared_folders


class Engine:
    """The workers, as one account sees them."""

    def __init__(self, workers: int | None = None) -> None:
        self.scheduler = Scheduler(workers)
        self._account = self._host = Account()
        self.is_connected = True
        """Whether the tab's browser is there. Its page lives on for a moment after it has gone."""

    @property
    def guest(self) -> bool:
        """A guest may not run code, and has quotas."""
        return self._account.guest

    @property
    def worker_pids(self) -> list[int]:
        return self.scheduler.worker_pids

    def for_tab(self, guest: bool, address: str = "", browser: str = "") -> Self:
        """The same workers, with turns and quotas of its own."""
        share = copy.copy(self)
        share._account = Account(guest, address, browser)
        return share

    def visible(self, root: Path, folders: list[Path]) -> list[Path]:
        """The run folders that this tab may see. A guest sees their own, and those shared."""
        if not self.guest:
            return folders
        allowed = shared_folders(root) | self.scheduler.runs_of(self._account)
        return [folder for folder in folders if folder in allowed]

    def submit(self, settings: Settings, exclusive: bool = False) -> JobHandle:
        """The job starts paused. While an exclusive one runs, all others wait; a guest has none."""
        return self.scheduler.submit(self._account, settings, exclusive and not self.guest)

    def may_resume(self, run: Path) -> bool:
        """A guest may carry on only their own runs, not those that are shared with them."""
        return not self.guest or run in self.scheduler.runs_of(self._account)

    def resume(self, settings: Settings, run: Path) -> JobHandle:
        """Like `submit`, but the job goes on from the run's checkpoint."""
        if not self.may_resume(run):
            raise InputError("A guest may resume only their own runs.")
        return self.scheduler.submit(self._account, settings, False, run)

    def kept_jobs(self, only_own: bool = False) -> list[JobHandle]:
        """The unfinished training runs that this tab may take over, or only its browser's."""
        jobs, tab = self.scheduler.kept_jobs(), self._account
        if not (only_own or self.guest):
            return jobs
        return [j for j in jobs if (j.account.guest, j.account.browser) == (tab.guest, tab.browser)]

    def close(self) -> None:
        """A tab's engine ends its jobs, but for those kept. The first engine ends the workers."""
        if self._account is self._host:
            self.scheduler.close()
        else:
            self.scheduler.close_jobs(self._account)


_shared: list[Engine] = []
_shared_lock = threading.Lock()


def shared_engine() -> Engine:
    """The one engine of this server process."""
    with _shared_lock:
        if not _shared:
            _shared.append(Engine())
        return _shared[0]
