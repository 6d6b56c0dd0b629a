"""The runs that one visitor may see, from a listing that all tabs share."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from workbench.engine.pool import Engine
from workbench.runs.entry import RunEntry, without_paths
from workbench.runs.folder import runs_folder
from workbench.runs.index import Listing, RunIndex, find_by_key

_Found = TypeVar("_Found")
_REST, _LONGEST_REST_SECONDS = 15, 3.0  # times as long as a look took, and at most
_WAIT_SECONDS = 0.1
_GUEST_SECONDS = 0.5


class KeptFresh(Generic[_Found]):
    """The latest result of a look at the disk, which a thread repeats while tabs ask for it.

    A folder may hold thousands of runs, or lie on a slow disk, and no tab should wait for that.
    """

    def __init__(self, look: Callable[[], _Found], seconds: float) -> None:
        self._look, self._seconds = look, seconds
        self._found: dict[Path, _Found] = {}
        """The result, by the process's own runs folder at the time."""
        self._thread: threading.Thread | None = None
        self._due = 0.0
        self._changed_at = 0.0

    def latest(self) -> _Found | None:
        """Gives None until the first look has ended. An outdated result is briefly waited for."""
        root, overdue = runs_folder(), time.monotonic() - self._due
        is_due = overdue >= 0 or bool(self._found and root not in self._found)
        if is_due and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._look_again, args=[root], daemon=True)
            self._thread.start()
            if overdue > _LONGEST_REST_SECONDS or root not in self._found:
                self._thread.join(_WAIT_SECONDS)
        return self._found.get(root)

    def outdate(self) -> None:
        """Makes the next call look again, since this process has changed something."""
        self._due, self._changed_at = 0.0, time.monotonic()

    def _look_again(self, root: Path) -> None:
        began, used = time.monotonic(), time.thread_time()
        try:
            self._found = {root: self._look()}
        finally:
            rest = min(_REST * (time.thread_time() - used), _LONGEST_REST_SECONDS)
            if self._changed_at < began:
                self._due = time.monotonic() + max(self._seconds, rest)


ALL_RUNS = KeptFresh(RunIndex().look, 0.4)


class VisibleRuns:
    """Every followed run for a trusted visitor. A guest gets their own and the shared ones."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.listing: Listing | None = None
        """None until the folders have been read. It is the same object until something changes."""
        self._filtered_at = 0.0

    def poll(self) -> list[RunEntry]:
        """Brings `listing` up to date, and returns its runs, newest first."""
        listing = ALL_RUNS.latest()
        if not (listing and self._engine.guest):
            self.listing = listing
        elif time.monotonic() - self._filtered_at >= _GUEST_SECONDS:
            self._filtered_at, public = time.monotonic(), self._for_a_guest(listing.entries)
            if not self.listing or public != self.listing.entries:
                self.listing = Listing(public)
        return self.listing.entries if self.listing else []

    def find(self, key: str) -> RunEntry | None:
        """Gives the run that a link names, even one that is too new to be listed."""
        if self.listing and key in self.listing.by_key:
            return self.listing.by_key[key]
        found = [entry] if (entry := find_by_key(key)) else []
        for entry in self._for_a_guest(found) if self._engine.guest else found:
            return self.listing.by_key.get(entry.key, entry) if self.listing else entry
        return None

    def _for_a_guest(self, entries: list[RunEntry]) -> list[RunEntry]:
        by_root: dict[str, list[Path]] = {}
        for entry in entries:
            by_root.setdefault(entry.digest, []).append(entry.folder)
        visible = self._engine.visible
        allowed = {run for runs in by_root.values() for run in visible(runs[0].parent, runs)}
        return [without_paths(entry) for entry in entries if entry.folder in allowed]
