"""The control that chooses which run a view shows, and says where that run is kept.

A view lists a `RunChoice` in its `linked`, calls `poll` as it refreshes, and draws `run`.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import panel_material_ui as pmui

from workbench.core.errors import InputError
from workbench.engine.pool import Engine
from workbench.reporting.words import printable
from workbench.runs.entry import RunEntry
from workbench.runs.folder import set_shared, shared_folders
from workbench.runs.follower import RunFollower
from workbench.views.common.form import CONTROL, FULL_WIDTH
from workbench.views.common.text import Text, Verdict
from workbench.views.common.visible_runs import VisibleRuns

LISTED_RUNS = 200
# Runs' labels differ at their ends, so they wrap and are never cut off.
_WRAPS = {"whiteSpace": "normal !important", "overflowWrap": "anywhere"}
_WHOLE_LABELS = {
    "& .MuiSelect-select, & .MuiChip-label": _WRAPS,
    "& .MuiChip-root": {"height": "auto", "minHeight": 24},
}
_AUTOMATIC = " "
_KINDS = {"watch": "watched script", "profile": "profile"}


class RunMenu:
    """A menu of runs by label, whose value is a key or, with `most`, a list of that many.

    `chosen` hears only what the visitor chooses, and not what `show` sets.
    """

    def __init__(self, label: str, chosen: Callable[[Any], None], most: int = 0) -> None:
        self.control: Any = (
            pmui.MultiChoice(
                label=label, max_items=most, visual_size="small", sx=_WHOLE_LABELS, **FULL_WIDTH
            )
            if most
            else pmui.Select(label=label, sx=_WHOLE_LABELS, **CONTROL)
        )
        self._chosen, self._is_showing = chosen, False
        self.control.param.watch(self._changed, "value")

    def _changed(self, event: Any) -> None:
        if not self._is_showing:
            self._chosen(event.new)

    def show(self, labels: Mapping[str, str], value: str | list[str]) -> None:
        """Offers these keys under their labels."""
        options: dict[str, str] = {}
        for key, label in labels.items():
            options[f"{label} ({key})" if label in options else label] = key
        changes: dict[str, Any] = {"value": value}
        if list(options.items()) != list(dict(self.control.options).items()):
            changes["options"] = options
        self._is_showing = True
        try:
            self.control.param.update(changes)
        finally:
            self._is_showing = False


def labels_of(*entries: Iterable[RunEntry | None]) -> dict[str, str]:
    return {entry.key: entry.label for some in entries for entry in some if entry}


def follow(entry: RunEntry, before: Iterable[object] = ()) -> RunFollower:
    """Gives the run's follower, which is one of those `before` if it can be.

    Its error gives the entry's reason, which for a guest names no path.
    """
    known = (run for run in before if isinstance(run, RunFollower) and run.folder == entry.folder)
    try:
        run = next(known, None) or RunFollower(entry.folder)
    except InputError:
        raise InputError(f"{entry.label} cannot be read. {entry.remark}".rstrip()) from None
    run.label = entry.label
    return run


def tab_of(command: str) -> str:
    """Names the tab that has the details of a run of that command."""
    return {"watch": "Debug", "profile": "Timing"}.get(command, "Training")


def why_missing(key: str, guest: bool) -> str:
    """Says that the run which a link or a menu named is not to be had."""
    name = printable(key.rpartition("~")[0] or key)[:100]
    if name.endswith(" (log)"):
        return f"{name} is not open here. If it was an upload, the file must be given again."
    if guest:
        return f"{name} is not yours or shared with you, or it has been deleted."
    return f"{name} was deleted or moved, or its folder is not followed. The Runs tab lists all."


class RunChoice:
    """A menu of runs, of one `command` or of all. Its first option follows the newest.

    `value` is the key of the run that is shown, whether chosen or not, so a link opens that very
    run. Setting it chooses a run, and "" goes back to the first option.
    """

    def __init__(self, engine: Engine, label: str, automatic: str, command: str = "") -> None:
        self._guest, self._automatic, self._command = engine.guest, automatic, command
        self.runs = VisibleRuns(engine)
        self._menu = RunMenu(label, self._choose)
        self._newest = pmui.Button(
            label="Follow the newest run",
            variant="text",
            size="small",
            visible=False,
            on_click=lambda _: self._choose(""),
            **FULL_WIDTH | {"margin": (0, 4)},
        )
        self._where, self.share = Text("hint"), ShareSwitch(engine)
        self.controls = [self._menu.control, self._newest, self._where, *self.share.controls]
        self.chosen = ""
        """The key that the visitor or a link chose, if any."""
        self.is_due = True
        """Whether the choice has changed since the last `poll`, which should then not wait."""
        self.listed: list[RunEntry] = []
        self.entry: RunEntry | None = None
        self.run: RunFollower | None = None
        self.problem: Verdict | None = None
        """What to say in place of the run, if that has gone or is damaged."""
        self._key = ""

    @property
    def value(self) -> str:
        return self.chosen or self._key

    @value.setter
    def value(self, key: str) -> None:
        self._choose(key)

    def poll(
        self,
        default: Callable[[list[str]], str] = lambda keys: keys[0] if keys else "",
        others: Mapping[str, str] | None = None,
    ) -> None:
        """Brings the menu and `run` up to date.

        Unless a run is chosen, `default` picks among the listed keys. `others` are further keys
        and their labels, which are no runs, and which the caller follows itself.
        """
        others, self.is_due = others or {}, False
        found = [entry for entry in self.runs.poll() if self._command in ("", entry.command)]
        self.listed = found[:LISTED_RUNS]
        key = self.chosen or default([*(entry.key for entry in self.listed), *others])
        self.entry = self.runs.find(key) if key and key not in others else None
        self._key = self.entry.key if self.entry else key
        self.chosen = self.chosen and self._key
        self._follow(is_other=key in others)
        labels = {_AUTOMATIC: self._automatic} | labels_of(self.listed, [self.entry]) | {**others}
        labels.setdefault(self.chosen or _AUTOMATIC, "Not found")
        self._menu.show(labels, self.chosen or _AUTOMATIC)
        cut = f"The newest {LISTED_RUNS} of {len(found):,} are listed. The Runs tab has all."
        self._menu.control.helper_text = cut * (len(found) > LISTED_RUNS)
        self._newest.visible = bool(self.chosen and found and self.chosen != found[0].key)
        self._where.show(self._place())
        if key not in others:
            self.share.follow(self.run.folder if self.run else None)

    def _choose(self, key: str) -> None:
        self.chosen, self.is_due = key.strip(), True

    def _follow(self, is_other: bool) -> None:
        before, self.run, self.problem = self.run, None, None
        if self.entry and self.entry.command and self._command not in ("", self.entry.command):
            detail = f"{self.entry.label} is in the {tab_of(self.entry.command)} tab."
            self.problem = "warn", f"That run is no {_KINDS[self._command]}.", detail
        elif self.entry:
            try:
                self.run = follow(self.entry, [before])
            except InputError as error:
                self.problem = "warn", "That run cannot be shown.", str(error)
        elif self._key and not is_other:
            self.problem = "warn", "That run was not found.", why_missing(self._key, self._guest)

    def _place(self) -> str:
        if self._guest or not self.runs.listing:
            return ""
        entry = self.entry
        shown = f"{entry.label} is in {printable(str(entry.folder))}." if entry else ""
        count = len(self.runs.listing.folders)
        followed = f"{count:,} runs folders are followed; the Runs tab says which." * (count > 1)
        return "\n".join(filter(None, [shown, followed]))


class ShareSwitch:
    """The host's switch that shows a run to guests."""

    def __init__(self, engine: Engine) -> None:
        self._guest = engine.guest
        self._shared: tuple[Path, Path] | None = None
        self._switch = pmui.Switch(label="Share with guests", size="small", margin=(2, 4))
        self._switch.param.watch(self._choose, "value")
        self._problem = Text("hint")
        self.controls: list[Any] = [] if engine.guest else [self._switch, self._problem]

    def follow(self, folder: Path | None, root: Path | None = None) -> None:
        """Points the switch at a run, or at a log, which can be shared only if it is in `root`."""
        if self._guest:
            return
        root = root or (folder and folder.parent)
        shared = (root, folder) if root and folder and folder.is_relative_to(root) else None
        self._shared = None  # So that setting the switch changes nothing on disk.
        is_on = bool(shared and folder in shared_folders(shared[0]))
        self._switch.param.update(value=is_on, disabled=not shared)
        self._shared = shared

    def _choose(self, event: Any) -> None:
        if self._shared:
            try:
                set_shared(*self._shared, event.new)
                self._problem.show("")
            except InputError as error:
                self._problem.show(str(error))
