"""Makes a watched run's folder."""

import itertools
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.core.credentials import mask_arguments
from workbench.runs.writer import RunWriter
from workbench.watching.options import Options
from workbench.watching.ranks.group import RankGroup, place_in_job

_turns = itertools.count()


def new_run(root: Path, subject: str, options: Options) -> RunWriter:
    settings: dict[str, Any] = {
        "keep_going": options.keep_going,
        "trace_from": options.trace_from,
        "ignore": options.ignore,
    }
    if place := place_in_job():
        settings["ranks"] = place[1]
    return new_script_run(root, "watch", subject, options.arguments, settings)


def new_script_run(
    root: Path, command: str, subject: str, arguments: list[str], settings: dict[str, Any]
) -> RunWriter:
    """Makes the run of a command that runs a script. `settings` are that command's own."""
    name = re.sub(r"[^\w.-]+", "_", Path(subject).name.removesuffix(".py"))[:60].rstrip("_")
    common = {"seed": None, "target": subject, "arguments": mask_arguments(arguments)}
    device = "the script's own device"
    return RunWriter.create(root, command, name, common | settings, device, not arguments)


def open_run(root: Path, subject: str, options: Options) -> tuple[RunWriter, RankGroup | None]:
    """A new run or, in a distributed job, this rank's part of the common one."""
    group = RankGroup.join(root, next(_turns), lambda: new_run(root, subject, options))
    return RunWriter(group.own_folder) if group else new_run(root, subject, options), group


def discard_run(folder: Path) -> None:
    """Removes a run in which nothing could be watched, and the folder of runs if it is the only."""
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.parent.rmdir()
