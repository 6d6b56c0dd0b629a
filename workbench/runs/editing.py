"""Renaming and deleting runs."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from workbench.core.errors import InputError, writing
from workbench.core.files import partial_beside, replace_file, strict_json
from workbench.core.locks import FileLock
from workbench.reporting.words import printable
from workbench.runs.entry import MAX_NAME_CHARACTERS, read_entry
from workbench.runs.folder import LOCK, METRICS, NAME, set_shared, shared_folders

_LIVE = (
    "It is still being written. End it first: by Pause in Training, by Stop in Debug, or by Ctrl-C "
    "in its terminal."
)
_LOCK_SECONDS = 3  # The job of a paused run needs a turn of its worker to let go.


class Contents(NamedTuple):
    """What deleting a run would remove."""

    names: list[str]
    """The files and folders directly inside it."""
    files: int
    size: int


def rename_run(folder: Path, name: str) -> None:
    """Gives a run a name, or with an empty one takes that away.

    The name is a file of its own and the folder keeps its name, so the run's writer, its links
    and `--resume` notice nothing.
    """
    name = printable(" ".join(name.split()))
    if len(name) > MAX_NAME_CHARACTERS:
        raise InputError(f"A name may have {MAX_NAME_CHARACTERS} characters, not {len(name):,}.")
    with writing(folder):
        if name:
            replace_file(folder / NAME, strict_json({"name": name}).encode(), durable=False)
        else:
            (folder / NAME).unlink(missing_ok=True)


def contents_to_delete(folder: Path) -> Contents | None:
    """Gives None for a symbolic link, of which only the link goes. Raises if it must stay."""
    _require_deletable(folder)
    if folder.is_symlink():
        return None
    sizes = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                sizes.append(Path(parent, name).lstat().st_size)
    return Contents(sorted(each.name for each in folder.glob("[!.]*")), len(sizes), sum(sizes))


def delete_run(folder: Path) -> None:
    """Deletes a run that nobody writes. It follows no symbolic link, outside or inside the run."""
    _require_deletable(folder)
    with writing(folder):
        if folder.is_symlink():
            folder.unlink()
        else:
            shutil.rmtree(_set_aside(folder))
    if folder in shared_folders(folder.parent):  # Or a later folder of that name would be shared.
        set_shared(folder.parent, folder, False)


def _require_deletable(folder: Path) -> None:
    if not (entry := read_entry(folder)):
        raise InputError("It is no longer there.")
    if entry.is_live:
        raise InputError(_LIVE)
    # Other programs have manifests too, so a damaged run needs more to show that it is ours.
    has_our_files = all(os.path.lexists(folder / name) for name in (LOCK, METRICS))
    if not (entry.command == "train" or entry.is_script or has_our_files):
        raise InputError("It may not be a run of the workbench, so delete it yourself.")


def _set_aside(folder: Path) -> Path:
    """Hides the run at once, under its lock, so that nobody resumes or lists half of it."""
    if (folder / LOCK).is_symlink():
        (folder / LOCK).unlink()
    lock = FileLock(folder / LOCK)
    if not lock.acquire(_LOCK_SECONDS):
        raise InputError(_LIVE)
    try:
        return folder.rename(partial_beside(folder))
    finally:
        lock.release()
