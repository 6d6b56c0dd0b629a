"""Choosing which runs and logs a view follows, and which of them guests may see."""

import re
import time
from pathlib import Path
from typing import Any

import panel_material_ui as pmui

from workbench.core.errors import InputError
from workbench.engine.pool import Engine
from workbench.runs.folder import list_runs, read_manifest, runs_folder, set_shared, shared_folders
from workbench.runs.follower import RunFollower
from workbench.views.common.curves import OVERLAY_COLOURS
from workbench.views.common.file_choice import FileChoice
from workbench.views.common.followed_logs import Followed, FollowedLogs, open_in_training, runs_in
from workbench.views.common.form import CONTROL, FULL_WIDTH
from workbench.views.common.text import Text

LISTED_RUNS = 200
DEFAULT_OVERLAYS = 2
_LIST_SECONDS = 1.0
_STARTED = re.compile(r"^(\d{8}-\d{6})-(.*)")
_AUTOMATIC = "Mine, or else the newest"


def label_of(name: str) -> str:
    """Moves a run's start time to the end of its name, which a narrow control cuts off."""
    return _STARTED.sub(r"\2 · \1", name)


def experiment_of(name: str) -> str:
    """Returns the part of a name that all runs of one script or environment share."""
    return re.sub(r"(-seed\d+)?(-\d+)?$", "", _STARTED.sub(r"\2", name), count=1)


def settings_of(run: Path) -> dict[str, Any]:
    try:
        return dict(read_manifest(run)["settings"])
    except InputError:
        return {}


class RunPicker:
    """The controls that choose a run and its overlays, and the followers of those runs."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._root = engine, runs_folder()
        self.logs = FollowedLogs(engine, self._root)
        self._opener = FileChoice("log", open_in_training)
        self._select = pmui.Select(label="Show run", options=[_AUTOMATIC], **CONTROL)
        self._overlay = pmui.MultiChoice(
            label="Overlay earlier runs",
            max_items=len(OVERLAY_COLOURS),
            visual_size="small",
            **FULL_WIDTH,
        )
        self._share = ShareSwitch(engine, self._root)
        self.controls = [self._select, *self._share.controls, self._overlay, self._opener]
        self.runs: list[str] = []
        """The names of those that are run folders, newest first."""
        self._names: list[str] = []
        self._listed_at = -_LIST_SECONDS
        self._suggested: list[str] | None = []
        self._own: Path | None = None
        self._passed_over: set[str] = set()
        self._followers: dict[str, Followed] = {}
        self.shown: Followed | None = None
        self.earlier: list[Followed] = []
        self.problem = ""

    @property
    def is_automatic(self) -> bool:
        return self._select.value not in self._names

    def prefer(self, preset: str) -> None:
        """Stops showing earlier runs of other presets, unless they are chosen."""
        runs = list_runs(self._root)[:LISTED_RUNS]
        self._passed_over = {run.name for run in runs if settings_of(run).get("preset") != preset}

    def poll(self, own: Path | None) -> tuple[bool, bool]:
        """Says whether the shown run, and the earlier ones, changed. `own` is this tab's run."""
        opened = self.logs.newly_opened()
        if opened or own != self._own or time.monotonic() - self._listed_at >= _LIST_SECONDS:
            self._list(own)
        if opened:
            self._select.value = opened
        name: Any = self._select.value
        if name not in self._names:
            fitting = (name for name in self._names if name not in self._passed_over)
            name = own.name if own else next(fitting, None)
        self._suggest_overlays(name)
        others = [other for other in self._overlay.value if other != name][: len(OVERLAY_COLOURS)]
        self._follow([n for n in (name, *others) if n in self._names])

        before = self.shown, self.earlier
        self.shown = self._followers.get(name)
        self._share.follow(self.shown.folder if self.shown else None)
        self.earlier = [self._followers[other] for other in others if other in self._followers]
        shown_grew = bool(self.shown and self.shown.poll())
        earlier_grew = [run.poll() for run in self.earlier]
        shown_changed = shown_grew or self.shown is not before[0]
        return shown_changed, any(earlier_grew) or self.earlier != before[1]

    def _list(self, own: Path | None) -> None:
        if own and own != self._own:
            self._select.value = _AUTOMATIC
        self._listed_at, self._own = time.monotonic(), own
        found = runs_in(self._root, self._engine)
        self.runs = [run.name for run in found[:LISTED_RUNS]]
        if own and own.name not in self.runs and own.is_dir():
            self.runs.insert(0, own.name)
        cut = f"The newest {LISTED_RUNS} of {len(found):,} runs are listed."
        self._select.helper_text = cut * (len(found) > LISTED_RUNS)
        names = self.runs + self.logs.names()
        if names != self._names:
            self._names = names
            labels = {label_of(name): name for name in names}
            self._select.options = {_AUTOMATIC: _AUTOMATIC, **labels}
            self._overlay.options = labels

    def _suggest_overlays(self, shown: str | None) -> None:
        """Overlays the latest similar runs, until the visitor makes a choice of their own."""
        listed = set(self._names)
        if self._suggested is None or set(self._overlay.value) != listed & set(self._suggested):
            self._suggested = None
            return
        alike = [name for name in self._names if experiment_of(name) == experiment_of(shown or "")]
        self._suggested = [name for name in alike if name != shown][:DEFAULT_OVERLAYS]
        self._overlay.value = list(self._suggested)

    def _follow(self, names: list[str]) -> None:
        followers: dict[str, Followed] = {**self.logs.follow(names)}
        self.problem = ""
        for name in set(names) - set(followers):
            try:
                followers[name] = self._followers.get(name) or RunFollower(self._root / name)
            except InputError as error:
                self.problem = str(error)
        self._followers = followers


class ShareSwitch:
    """The host's switch that shows a run to guests."""

    def __init__(self, engine: Engine, root: Path) -> None:
        self._root, self._guest = root, engine.guest
        self._folder: Path | None = None
        self._switch = pmui.Switch(label="Share with guests", size="small", margin=(2, 4))
        self._switch.param.watch(self._choose, "value")
        self._problem = Text("hint")
        self.controls: list[Any] = [] if engine.guest else [self._switch, self._problem]

    def follow(self, folder: Path | None) -> None:
        """Points the switch at this run. Only what lies in the runs folder can be shared."""
        if self._guest:
            return
        folder = folder if folder and folder.is_relative_to(self._root) else None
        self._folder = None  # So that setting the switch changes nothing on disk.
        self._switch.param.update(value=folder in shared_folders(self._root), disabled=not folder)
        self._folder = folder

    def _choose(self, event: Any) -> None:
        if self._folder:
            try:
                set_shared(self._root, self._folder, event.new)
                self._problem.show("")
            except InputError as error:
                self._problem.show(str(error))
