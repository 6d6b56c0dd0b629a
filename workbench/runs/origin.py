"""Where and how a run's command was started, so that the page can repeat it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from workbench.core.credentials import mask_arguments
from workbench.core.errors import InputError
from workbench.core.files import replace_file, strict_json
from workbench.runs.folder import ORIGIN, read_document

LAUNCH_VARIABLE = "WORKBENCH_LAUNCH"
"""Tells a command that the page has started it, and gives the folder of that launch."""
_POINTER = "run"


class Origin(NamedTuple):
    folder: str
    """The working folder."""
    command: list[str]
    """With its program's whole path, and its credentials masked."""
    launch: str
    """The name of its launch, if the page started it."""


def write_origin(run: Path, command: list[str]) -> None:
    """Writes it, and tells any launch of the run. The command's children are not that launch."""
    launch = os.environ.pop(LAUNCH_VARIABLE, "")
    with suppress(OSError):  # The run is of use without it.
        origin = Origin(str(Path.cwd()), mask_arguments(command), Path(launch).name)
        replace_file(run / ORIGIN, strict_json(origin._asdict()).encode(), durable=False)
        if launch:
            replace_file(Path(launch, _POINTER), os.fsencode(run), durable=False)


def read_origin(run: Path) -> Origin | None:
    """Gives None for a `with` block's run, an earlier version's, or a damaged file."""
    with suppress(InputError, KeyError, TypeError):
        stored = read_document(run / ORIGIN)
        if command := [str(word) for word in stored["command"]]:
            return Origin(str(stored["folder"]), command, str(stored["launch"]))
    return None


def run_made_by(launch: Path) -> Path | None:
    """Gives the run that the launch in this folder has made, if that is still there."""
    with suppress(OSError):
        if (run := Path(os.fsdecode((launch / _POINTER).read_bytes()))).is_dir():
            return run
    return None
