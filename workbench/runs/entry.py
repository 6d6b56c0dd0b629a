"""What a list of runs says about one of them. It is read without the run's curves."""

import functools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any

from workbench.core.credentials import mask, mask_arguments
from workbench.core.errors import InputError, require_known_format
from workbench.core.findings import REPORT_FORMAT
from workbench.reporting.results import ODD_DATA
from workbench.reporting.run_keys import run_key
from workbench.reporting.summary import SEVERITIES, Tone
from workbench.reporting.words import printable
from workbench.runs.folder import (
    FINDINGS,
    MANIFEST,
    METRICS,
    NAME,
    REPORT,
    SCRIPT_COMMANDS,
    STATUS,
    is_abandoned,
    latest_start,
    read_document,
)
from workbench.runs.follower import RunFollower
from workbench.runs.lines import LineReader, last_records
from workbench.runs.verdict import rejudged

RUNNING, PAUSED, SILENT, DAMAGED = "running", "paused", "silent", "damaged"
MAX_NAME_CHARACTERS = 200
_SILENT_SECONDS = 30
_STARTED = re.compile(r"\d{8}-\d{6}-(?=.)")
_OPTION = re.compile(r"--?[^\W\d][^=\s]*")
_ASSIGNMENT = re.compile(r"([-+~]*[^\W\d][^=\s]*)=(.*)", re.DOTALL)
_mask = functools.lru_cache(4096)(mask)  # It is slow, and most runs have the same texts.


@dataclass(frozen=True)
class RunEntry:
    """One run, as lists and menus show it."""

    folder: Path
    key: str
    """What links call it."""
    name: str
    """The name that the user gave it, or else its folder's without the time."""
    tag: str
    """What tells it from other runs of that name. It is empty if none is needed."""
    started: float
    last_start: int
    """When it was started or last resumed, in nanoseconds. The newest run has the greatest."""
    is_renamed: bool = False
    command: str = ""
    """`train`, `watch` or `profile`, or empty if the manifest is damaged."""
    script: str = ""
    """The script, or the preset."""
    settings: dict[str, str] = field(default_factory=dict)
    """For a script, these are its arguments."""
    conditions: dict[str, str] = field(default_factory=dict)
    """The device, the libraries' versions and the watcher's options."""
    state: str = DAMAGED
    verdict: str = "unknown"
    tone: Tone = "open"
    remark: str = ""
    """The codes of its errors and warnings, or what is damaged."""
    last_return: float | None = None
    """The final return once it has finished, and until then the latest."""

    @property
    def label(self) -> str:
        return f"{self.name} · {self.tag}" if self.tag else self.name

    @property
    def digest(self) -> str:
        """Stands for its runs folder, and is quicker to get than that."""
        return self.key.rpartition("~")[2]

    @property
    def is_script(self) -> bool:
        return self.command in SCRIPT_COMMANDS

    @property
    def is_live(self) -> bool:
        return self.state in (RUNNING, SILENT)

    @property
    def can_resume(self) -> bool:
        return self.command == "train" and self.state in (PAUSED, "stopped", "interrupted")


def time_tag(started: float) -> str:
    when = datetime.fromtimestamp(started)
    return f"{when.day} {when:%b %H:%M:%S}"


def has_time_in_name(name: str) -> bool:
    """Whether a folder is named as the workbench names a new run."""
    return bool(_STARTED.match(name))


def experiment_of(name: str) -> str:
    """Returns the part of a folder's name that all runs of one script or environment share."""
    return re.sub(r"(-seed\d+)?(-\d+)?$", "", _STARTED.sub("", name, count=1), count=1)


def read_entry(folder: Path) -> RunEntry | None:
    """Gives None if the folder has no manifest. A damaged run gets an entry that says so."""
    try:
        modified = (folder / MANIFEST).stat().st_mtime_ns
    except (OSError, ValueError):
        return None
    given, timed = _given_name(folder), _STARTED.match(folder.name)
    name = given or printable(folder.name[timed.end() if timed else 0 :])
    entry = RunEntry(folder, run_key(folder), name, "", modified / 1e9, modified, bool(given))
    try:
        run = RunFollower(folder)
        entry = replace(entry, **_start_of(run))
        entry = replace(entry, **_outcome_of(run))
    except InputError as error:
        entry = replace(entry, remark=str(error).replace(f"{folder}{os.sep}", ""))
    except (*ODD_DATA, OSError):
        entry = replace(entry, remark="Its files hold unexpected values.")
    return replace(entry, tag=time_tag(entry.started)) if timed and not given else entry


def _given_name(folder: Path) -> str:
    with suppress(InputError):
        if isinstance(name := read_document(folder / NAME).get("name"), str):
            return printable(name[:MAX_NAME_CHARACTERS])
    return ""


def _start_of(run: RunFollower) -> dict[str, Any]:
    latest, command = latest_start(run.manifest), str(run.manifest.get("command"))
    settings = dict(latest["settings"])
    versions = latest.get("versions", {})
    conditions = {f"{name} version": version for name, version in versions.items()}
    if command in SCRIPT_COMMANDS:
        script = str(settings.pop("target", ""))
        arguments = mask_arguments([str(word) for word in settings.pop("arguments", [])])
        conditions, settings = settings | conditions, named_arguments(arguments, script)
    else:
        script = str(settings.pop("preset", ""))
        conditions["ran on"] = latest.get("device")
    facts: dict[str, Any] = {"command": command, "script": _mask(script)}
    facts |= {"settings": _texts(settings), "conditions": _texts(conditions)}
    with suppress(*ODD_DATA):
        started = datetime.fromisoformat(run.manifest["started"]).astimezone()
        return facts | {"started": started.timestamp()}
    return facts


def _outcome_of(run: RunFollower) -> dict[str, Any]:
    """Reads the stored verdict. A whole `Report` would take ten times as long to make."""
    is_script = run.manifest.get("command") in SCRIPT_COMMANDS
    path = run.folder / (REPORT if is_script else STATUS)
    stored = read_document(path) if path.exists() else {}
    if is_script and stored:
        require_known_format(stored["format"], REPORT_FORMAT, path)
        facts, findings = stored["data"], stored["findings"]
    else:
        facts, findings = stored, (lines := LineReader(run.folder / FINDINGS)).read()
        if lines.damaged:  # One of them may have been an error.
            raise InputError(f"{run.folder / FINDINGS} is damaged.")
    state = str(facts.get("state", RUNNING))
    if state == RUNNING and is_abandoned(run.folder, idle := run.seconds_idle):
        state = "interrupted"
    elif state == RUNNING and stored and idle > _SILENT_SECONDS:
        state = SILENT
    serious = [found for found in findings if found["severity"] != "note"]
    serious.sort(key=lambda found: SEVERITIES.index(found["severity"]))
    is_conclusive = state == "finished" and (
        not is_script or rejudged(stored | {"findings": []})["verdict"] == "pass"
    )
    tone, verdict = _verdict(serious[0]["severity"] if serious else "", state, is_conclusive)
    codes = ", ".join(dict.fromkeys(found["code"] for found in serious))
    outcome = {"state": state, "verdict": verdict, "tone": tone, "remark": codes}
    return outcome | {"last_return": _last_return(run.folder, facts, is_script)}


def _verdict(worst: str, state: str, is_conclusive: bool) -> tuple[Tone, str]:
    """Says `pass` only of a finished run in which enough was seen, and nothing was found."""
    if worst == "error":
        return "fail", "fail"
    if is_conclusive:
        return ("warn", "warning") if worst else ("pass", "pass")
    verdict = "not yet known" if state in (RUNNING, PAUSED, SILENT) else "inconclusive"
    return "warn" if worst else "open", verdict


def _last_return(folder: Path, facts: dict[str, Any], is_script: bool) -> float | None:
    with suppress(*ODD_DATA):
        if is_script:
            return float(facts["return"].get("last", facts["return"]["mean"]))
        if facts.get("state") == "finished":
            return float(facts["final_return"])
        for record in last_records(folder / METRICS):
            if "return" in record:
                return float(record["return"])
    return None


def named_arguments(arguments: Sequence[str], script: str) -> dict[str, str]:
    """Reads a command line as settings, so that two runs' can be compared in any order.

    `--lr 0.1` and `--lr=0.1` both give `--lr`, and a flag without a value has an empty one.
    """
    at = arguments.index(script) if script in arguments else -1
    starter = [word for word in arguments[: max(at, 0)] if word not in ("--", "-m")]
    named: dict[str, list[str]] = {"started by": starter} if starter else {}
    option = "arguments"
    for word in arguments[at + 1 :]:
        takes_it = option != "arguments" and not named[option] and not word.startswith("-")
        if _OPTION.fullmatch(word):
            option = word
            named.setdefault(option, [])
        elif not takes_it and (assigned := _ASSIGNMENT.fullmatch(word)):
            option = "arguments"
            named.setdefault(assigned[1], []).append(assigned[2])
        else:
            named.setdefault(option, []).append(word)
    return {name: " ".join(values) for name, values in named.items()}


def _texts(values: dict[str, Any]) -> dict[str, str]:
    """Gives the values that are set, as text. Format 1 stored credentials as they were given."""
    return {
        name: str(value).lower() if isinstance(value, int | float) else _mask(str(value))
        for name, value in values.items()
        if value not in (None, []) and (value != "" or name.startswith("-"))
    }


def without_paths(entry: RunEntry) -> RunEntry:
    """Gives what a guest may know of a run: no path, and none of a script's arguments."""
    public = {name: text for name, text in entry.settings.items() if not re.search(r"[/\\]", text)}
    return replace(
        entry,
        script=PurePath(entry.script).name,
        settings={} if entry.is_script else public,
        remark="" if entry.state == DAMAGED else entry.remark,
    )
