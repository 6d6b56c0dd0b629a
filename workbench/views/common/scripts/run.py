"""What is known of one script's run: its report, the command that made it, and how that ended."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from workbench.core.credentials import MASK
from workbench.core.findings import Report
from workbench.launching.launch import Launch
from workbench.reporting.results import ODD_DATA
from workbench.runs.folder import ORIGIN, REPORT, SOURCES, is_written_here
from workbench.runs.follower import RunFollower
from workbench.runs.origin import Origin, read_origin
from workbench.runs.sources import Source, sources_in
from workbench.runs.verdict import RUNNING
from workbench.views.common.scripts.command import ScriptCommand
from workbench.views.common.scripts.tools import Tool
from workbench.views.common.text import Verdict

_IDLE_SECONDS = 60


class ScriptRun:
    """A run's folder, with what the page needs to stop it and to repeat it."""

    def __init__(self, tool: Tool, follower: RunFollower) -> None:
        self.tool, self.folder, self.follower = tool, follower.folder, follower
        self._origin: Origin | None = None
        self._notes: dict[str, Any] = {}
        self._read: tuple[object, Report | None] = None, None
        self._copies: tuple[object, dict[str, Source]] = None, {}

    @property
    def origin(self) -> Origin | None:
        """It is written a moment after the folder appears."""
        self._origin = self._origin or read_origin(self.folder)
        return self._origin

    @property
    def launch(self) -> Launch | None:
        return Launch.of_run(self.folder, origin.launch) if (origin := self.origin) else None

    @property
    def notes(self) -> dict[str, Any]:
        """What the page noted when it started the run."""
        if not self._notes and (launch := self.launch):
            self._notes = launch.notes()
        return self._notes

    @property
    def script(self) -> str:
        """Names what ran, in the same way for all of a script's runs."""
        target = str(self.follower.manifest["settings"].get("target"))
        return os.path.normpath(Path(origin.folder if (origin := self.origin) else "", target))

    @property
    def command(self) -> ScriptCommand | None:
        """The command, with its credentials masked, if the run has kept it."""
        with suppress(*ODD_DATA):
            if origin := self.origin:
                settings = self.follower.manifest["settings"]
                return ScriptCommand.from_stored(
                    self.tool, self.notes or settings | origin._asdict()
                )
        return None

    @property
    def sources(self) -> dict[str, Source]:
        """The run's copies of the user's files, its script first."""
        if (stored := self.follower.document(SOURCES)) is not self._copies[0]:
            self._copies = stored, sources_in(stored)
        return self._copies[1]

    @property
    def is_running(self) -> bool:
        return self.follower.status.get("state") == "running"

    @property
    def _is_own(self) -> bool:
        """Whether this user made it on this machine. Any other could name any command."""
        with suppress(OSError, AttributeError):
            is_mine = (self.folder / ORIGIN).stat().st_uid == os.getuid()
            return is_mine and is_written_here(self.folder)
        return False

    def why_not_again(self) -> str:
        """Says why the page does not repeat the command, or gives nothing if it may."""
        if not self.follower.manifest["settings"].get("arguments"):
            return "It was watched by `workbench.watch()`, inside a program."
        if not (command := self.command):
            return "It has not kept its working folder and its interpreter."
        if "ranks" in self.follower.manifest["settings"]:
            return "Its ranks were started by a launcher outside `workbench watch`."
        if not self._is_own:
            return "It was made by another user, or on another machine."
        if not command.is_a_script and any(MASK in word for word in command.words):
            return "Its command held a credential, which is never stored."
        return ""

    def report(self) -> Report | None:
        """Gives the same object until the report changes."""
        stored = self.follower.document(REPORT)
        ending = launch.ending() if (launch := self.launch) else None
        is_cut_short = bool(launch and (ending.was_stopped if ending else launch.is_stopping))
        if self._read[0] != (stored, is_cut_short):
            report = Report.from_dict(stored) if stored else None
            if report and is_cut_short and report.data.get("state") == "finished":
                # The script has caught the signal, and ended as if it were done.
                report = replace(report, data=report.data | {"state": "interrupted"})
            self._read = (stored, is_cut_short), report
        return self._read[1]


def progress_of(run: RunFollower, report: Report, state: str = "") -> str:
    state = state or str(report.data.get("state"))
    if state == "running" and run.seconds_idle > _IDLE_SECONDS:
        state = "silent for over a minute"
    steps, env_steps = (int(report.data.get(name, 0)) for name in ("steps", "env_steps"))
    counts = f"{steps:,} optimiser steps · {env_steps:,} environment steps"
    return f"{report.target} · {state} · {counts} · {report.device}"


def as_seen_live(text: str) -> str:
    """Rewords what a running script's report says to somebody who may read it much later."""
    return text.replace(RUNNING.reason, "Its final checks come when it ends, or is stopped.")


def verdict_without_a_run(launch: Launch) -> Verdict:
    """No run is kept of a command in which nothing could be seen."""
    if (ending := launch.ending()) is None:
        return "open", "Stopping." if launch.is_stopping else "Starting.", ""
    if ending.was_stopped:
        return "open", "Stopped before it began.", "Press Start."
    _, said, why = f"\n{launch.output()}".rpartition("\nError: ")
    if "started no Python" in why:
        why = f"{why.partition('. The watcher')[0]}. Choose a Python as the Interpreter."
    return "warn", "Not run.", why if said else "It ended before anything was seen. See Output."


def advice_on(report: Report, python: str) -> str:
    """Explains a failure that comes from how the page has started the script, with `python`."""
    for found in report.findings:
        kind, _, words = str(found.evidence.get("error")).partition(": ")
        if kind == "ModuleNotFoundError":
            return (
                f"{words} in {python}. Choose another Interpreter, or install it there. "
                "If the module is your own, check its name and the Working folder."
            )
        if kind in ("EOFError", "BdbQuit") and ("reading a line" in words or not words):
            name = PurePath(report.target).name
            return (
                "The script asked for typed input, and the page gives it none. Pass that as "
                f"Arguments, or run `workbench {report.command} {name}` in a terminal."
            )
        if found.evidence.get("exit_status") == 2:
            return "Status 2 usually means wrong Arguments. Output has the script's own message."
    return ""
