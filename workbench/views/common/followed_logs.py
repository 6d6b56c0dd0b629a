"""Lists the runs folder, and follows other programs' logs as if they were runs."""

import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import panel as pn

from workbench.engine.handle import JobHandle
from workbench.engine.pool import Engine
from workbench.formats.log_places import log_folders
from workbench.inspecting.settings import FollowSettings
from workbench.inspecting.snapshots import FollowSnapshot, LogPicture
from workbench.runs.folder import list_runs
from workbench.runs.follower import RunFollower

_REST = 20  # times as long as a look took


LISTED_LOGS = 200

_opened: weakref.WeakKeyDictionary[Any, list[dict[str, Path]]] = weakref.WeakKeyDictionary()


class _Listing:
    """A cached look at the runs folder. All tabs share it, as the folder may hold thousands."""

    def __init__(self, look: Callable[[Path], list[Path]], seconds: float) -> None:
        self._look, self._seconds = look, seconds
        self._root: Path | None = None
        self._found: list[Path] = []
        self._until = 0.0

    def __call__(self, root: Path, engine: Engine) -> list[Path]:
        """Returns the folders that the visitor of `engine` may see."""
        if root != self._root or time.monotonic() >= self._until:
            began = time.thread_time()
            self._root, self._found = root, self._look(root)
            rest = max(self._seconds, _REST * (time.thread_time() - began))
            self._until = time.monotonic() + rest
        return engine.visible(root, self._found)


runs_in = _Listing(list_runs, 0.4)
logs_in = _Listing(log_folders, 2.0)


def open_in_training(path: Path, name: str) -> None:
    """Offers each folder of logs below `path` in this browser tab's Training view."""
    folders = log_folders(path)[:LISTED_LOGS] or [path]
    named = {Path(name, folder.relative_to(path)).as_posix(): folder for folder in folders}
    _opened.setdefault(pn.state.curdoc, []).append(named)


class LogFollower:
    """Another program's log, as a worker last read it, in the form of a `RunFollower`."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.manifest = {"command": "log"}
        self._changed = False
        self._show(LogPicture(-1, 0, "", None, {}))

    @property
    def seconds_idle(self) -> float:
        return time.time() - self._picture.modified

    def take(self, picture: LogPicture) -> None:
        if picture.version != self._picture.version:
            self._show(picture)

    def poll(self) -> bool:
        changed, self._changed = self._changed, False
        return changed

    def _show(self, picture: LogPicture) -> None:
        self._picture, self._changed = picture, True
        self.series, self.report, self.problem = picture.series, picture.report, picture.problem


Followed = RunFollower | LogFollower


class FollowedLogs:
    """The logs that a tab can show: those that it opened, and those among the runs."""

    def __init__(self, engine: Engine, root: Path) -> None:
        self._engine, self._root = engine, root
        self._own: dict[str, Path] = {}
        self._found: dict[str, Path] = {}
        self._followers: dict[str, LogFollower] = {}
        self._job: JobHandle | None = None
        self._paths = ""

    def newly_opened(self) -> str | None:
        name = None
        for named in _opened.pop(pn.state.curdoc, []):
            self._own |= {f"{name} (log)": path for name, path in named.items()}
            name = f"{next(iter(named))} (log)"
        return name

    def names(self) -> list[str]:
        above, folders = self._root.parent, logs_in(self._root, self._engine)[:LISTED_LOGS]
        self._found = {f"{path.relative_to(above).as_posix()} (log)": path for path in folders}
        return list(self._own | self._found)

    def follow(self, names: list[str]) -> dict[str, LogFollower]:
        known, before = self._found | self._own, self._followers
        self._followers = {
            name: before[name]
            if name in before and before[name].folder == known[name]
            else LogFollower(name, known[name])
            for name in names
            if name in known
        }
        paths = "\n".join(sorted(str(log.folder) for log in self._followers.values()))
        if paths != self._paths:
            self._ask(paths)
        status = self._job.status if self._job else None
        for log in self._followers.values():
            if status and status.problem:
                log.take(LogPicture(-2, 0, status.problem.message, None, {}))
            elif status and isinstance(status.snapshot, FollowSnapshot):
                log.take(status.snapshot.logs.get(str(log.folder), LogPicture(-1, 0, "", None, {})))
        return self._followers

    def close(self) -> None:
        self._ask("")

    def _ask(self, paths: str) -> None:
        self._paths, settings = paths, FollowSettings.from_values({"paths": paths})
        if not paths:
            if self._job:
                self._job.close()
            self._job = None
            return
        if self._job:
            self._job.configure(settings)
        self._job = self._job or self._engine.submit(settings)
        self._job.run()
