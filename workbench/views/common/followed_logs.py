"""Follows other programs' logs as if they were runs."""

import time
import weakref
from pathlib import Path
from typing import Any

import panel as pn

from workbench.engine.handle import JobHandle
from workbench.engine.pool import Engine
from workbench.formats.log_places import log_folders
from workbench.inspecting.settings import FollowSettings
from workbench.inspecting.snapshots import FollowSnapshot, LogPicture
from workbench.runs.folder import runs_folder
from workbench.runs.follower import RunFollower
from workbench.views.common.uploads import is_upload, title_of
from workbench.views.common.visible_runs import KeptFresh

LISTED_LOGS = 200

_opened: weakref.WeakKeyDictionary[Any, dict[Path, dict[str, Path]]] = weakref.WeakKeyDictionary()
_IN_RUNS_FOLDER = KeptFresh(lambda: log_folders(runs_folder()), 2.0)


def open_in_training(path: Path, name: str) -> None:
    """Offers each folder of logs below `path` in this browser tab's Training view."""
    folders = log_folders(path)[:LISTED_LOGS] or [path]
    named = {Path(name, folder.relative_to(path)).as_posix(): folder for folder in folders}
    _opened.setdefault(pn.state.curdoc, {})[path] = named


def open_paths(lines: str) -> None:
    """Opens the logs that a link names, one in each line."""
    for path in map(Path, lines.splitlines()[:LISTED_LOGS]):
        open_in_training(path, title_of(path, path.name))


class LogFollower:
    """Another program's log, as a worker last read it, in the form of a `RunFollower`."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.label, self.folder = name, name, folder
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
        self._named: list[Path] = []
        self._found: dict[str, Path] = {}
        self._followers: dict[str, LogFollower] = {}
        self._job: JobHandle | None = None
        self._paths = ""

    def newly_opened(self) -> str | None:
        """Gives the key of the log that was opened since the last call, if one was."""
        name = None
        for source, named in _opened.pop(pn.state.curdoc, {}).items():
            if not (is_upload(source) or source in self._named):
                self._named.append(source)
            self._own |= {f"{name} (log)": path for name, path in named.items()}
            name = f"{next(iter(named))} (log)"
        return name and _key(name)

    def named_paths(self) -> str:
        """Gives the paths that this tab has opened, for its link, while one of them is drawn."""
        drawn = [log.folder for log in self._followers.values()]
        is_needed = any(log.is_relative_to(path) for log in drawn for path in self._named)
        return "\n".join(map(str, self._named)) * is_needed

    def labels(self) -> dict[str, str]:
        """Gives each log's name, by its key."""
        folders = self._engine.visible(self._root, _IN_RUNS_FOLDER.latest() or [])[:LISTED_LOGS]
        above = self._root.parent
        self._found = {f"{path.relative_to(above).as_posix()} (log)": path for path in folders}
        return {_key(name): name for name in self._own | self._found}

    def follow(self, keys: list[str]) -> dict[str, LogFollower]:
        known, before = self._found | self._own, self._followers
        self._followers = {
            key: before[key]
            if key in before and before[key].folder == folder
            else LogFollower(name, folder)
            for name, folder in known.items()
            if (key := _key(name)) in keys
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


def _key(name: str) -> str:
    """Gives what a link calls a log. A comma there would separate two."""
    return name.replace(",", "%2C")
