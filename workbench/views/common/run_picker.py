"""Choosing the run or log whose curves the Training view draws, and those that it overlays."""

import time
from collections.abc import Sequence
from pathlib import Path

from workbench.core.errors import InputError
from workbench.engine.pool import Engine
from workbench.reporting.run_keys import run_key
from workbench.runs.entry import RunEntry, experiment_of
from workbench.runs.folder import runs_folder
from workbench.views.common.curves import OVERLAY_COLOURS, shortened
from workbench.views.common.file_choice import FileChoice
from workbench.views.common.followed_logs import (
    Followed,
    FollowedLogs,
    open_in_training,
    open_paths,
)
from workbench.views.common.linked import Linked
from workbench.views.common.run_choice import RunChoice, RunMenu, follow, labels_of, why_missing
from workbench.views.common.text import Text

DEFAULT_OVERLAYS = 2
MOST_OVERLAYS = len(OVERLAY_COLOURS)
NO_OVERLAY = "none"


class Overlays:
    """The menu of runs to overlay. Its `value`, for links, is their keys with commas between."""

    def __init__(self) -> None:
        self.menu = RunMenu("Overlay earlier runs", self._choose, MOST_OVERLAYS)
        self.chosen: list[str] | None = None
        """None while the latest similar runs are overlaid, as they are at first."""
        self.is_from_a_link = False
        self.suggested: list[str] = []

    @property
    def value(self) -> str:
        if self.chosen is None:
            return ",".join(self.suggested)
        return ",".join(self.chosen) or NO_OVERLAY

    @value.setter
    def value(self, text: str) -> None:
        self._choose([key for key in text.split(",") if key and key != NO_OVERLAY])
        self.is_from_a_link = True

    def _choose(self, keys: list[str]) -> None:
        self.chosen, self.is_from_a_link = list(dict.fromkeys(keys))[:MOST_OVERLAYS], False


class RunPicker:
    """The controls that choose a run and its overlays, and the followers of those runs."""

    def __init__(self, engine: Engine) -> None:
        self._guest, self._root = engine.guest, runs_folder()
        self.logs = FollowedLogs(engine, self._root)
        self.choice = RunChoice(engine, "Show run", "Mine, or else the newest")
        self._overlays, self._left_out = Overlays(), Text("hint")
        logs = Linked(self.logs.named_paths, open_paths, needs_trust=True)
        self.linked = {"logs": logs, "run": self.choice, "overlay": self._overlays}
        self.controls = [*self.choice.controls, self._overlays.menu.control, self._left_out]
        self.controls.append(FileChoice("log", open_in_training, several=True))
        self.own: Path | None = None
        self._preferred = "", 0
        self._labels: list[str] = []
        self.shown: Followed | None = None
        self.earlier: list[Followed] = []

    @property
    def is_automatic(self) -> bool:
        return not self.choice.chosen

    @property
    def siblings(self) -> list[RunEntry]:
        """The listed runs that lie in the same folder as the one that is shown, newest first."""
        shown = self.choice.entry
        return [entry for entry in self.choice.listed if shown and entry.digest == shown.digest]

    def prefer(self, preset: str, keeps_the_choice: bool) -> None:
        """Stops showing earlier runs of other presets."""
        self._preferred = preset, time.time_ns()
        if not keeps_the_choice and self.choice.entry and self._is_passed_over(self.choice.entry):
            self._start_afresh()

    def poll(self, own: Path | None) -> tuple[bool, bool]:
        """Says whether the shown run, and the earlier ones, changed. `own` is this tab's run."""
        if own and own != self.own and run_key(own) != self.choice.chosen:
            self._start_afresh()
        self.own = own
        if opened := self.logs.newly_opened():
            self.choice.value = opened
        logs = self.logs.labels()
        self.choice.poll(self._default, logs)
        before = self.shown, self.earlier, self._labels
        self._follow(logs)
        self._labels = [run.label for run in (self.shown, *self.earlier) if run]
        shown_grew = bool(self.shown and self.shown.poll())
        earlier_grew = [run.poll() for run in self.earlier]
        shown_changed = shown_grew or self.shown is not before[0]
        return shown_changed, any(earlier_grew) or (self.earlier, self._labels) != before[1:]

    def _start_afresh(self) -> None:
        self.choice.value = ""
        if self._overlays.is_from_a_link:
            self._overlays.chosen = None

    def _default(self, keys: list[str]) -> str:
        passed_over = {entry.key for entry in self.choice.listed if self._is_passed_over(entry)}
        fitting = (key for key in keys if key not in passed_over)
        return run_key(self.own) if self.own else next(fitting, "")

    def _is_passed_over(self, entry: RunEntry) -> bool:
        preset, since = self._preferred
        return entry.script != preset and entry.last_start < since

    def _follow(self, logs: dict[str, str]) -> None:
        shown, overlays = self.choice.value, self._overlays
        overlays.suggested = self._alike(logs)[:DEFAULT_OVERLAYS]
        asked = overlays.suggested if overlays.chosen is None else overlays.chosen
        entries = {key: self.choice.runs.find(key) for key in asked if key not in logs}
        keys = [entry.key if (entry := entries.get(key)) else key for key in asked]
        labels = labels_of(self.choice.listed, entries.values()) | logs
        overlays.menu.show(labels, [key for key in keys if key in labels])

        before, self.earlier, left_out = [self.shown, *self.earlier], [], []
        followed_logs = self.logs.follow([shown, *asked])
        self.shown = self.choice.run or followed_logs.get(shown)
        if shown in followed_logs:
            self.choice.share.follow(followed_logs[shown].folder, self._root)
        for key in asked:
            if not (entry := entries.get(key)):
                if key not in followed_logs:
                    left_out.append(why_missing(key, self._guest))
                elif key != shown:
                    self.earlier.append(followed_logs[key])
            elif entry.key != shown:
                try:
                    self.earlier.append(follow(entry, before))
                except InputError as error:
                    left_out.append(str(error))
        self._left_out.show("\n".join(f"Not overlaid: {why}" for why in left_out))

    def _alike(self, logs: dict[str, str]) -> list[str]:
        """Gives the other runs of the shown one's script or environment, newest first."""
        shown, entry = self.choice.value, self.choice.entry
        names = {each.key: each.folder.name for each in self.siblings} if entry else logs
        experiment = experiment_of(entry.folder.name if entry else logs.get(shown, ""))
        return [k for k, name in names.items() if k != shown and experiment_of(name) == experiment]


def legend_labels(runs: Sequence[Followed | None]) -> list[str]:
    """Shortens the runs' labels for a legend, unless two of them would then read alike."""
    labels = [run.label if run else "" for run in runs]
    for most in (18, 40):
        parts = (label.rpartition(" · ") if " · " in label else (label, "", "") for label in labels)
        short = [shortened(name, most) + dot + shortened(tag) for name, dot, tag in parts]
        if len(set(short)) == len(short):
            return short
    return [f"{number}. {label}" for number, label in enumerate(short, 1)]
