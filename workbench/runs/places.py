"""The runs folders that this user has written to, so that the page finds runs wherever they are.

Each folder has a file of its own in the user's state folder, so writers at the same moment need no
lock and lose no entry. This runs inside watched scripts, and so cannot use `platformdirs`.
"""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from workbench.core.errors import writing
from workbench.core.files import replace_file, user_path
from workbench.reporting.run_keys import folder_digest

_SUFFIX = ".path"


def notes_folder() -> Path:
    """Gives the folder that holds one note for each runs folder."""
    if chosen := os.environ.get("WORKBENCH_STATE"):
        return user_path(chosen) / "runs-folders"
    states = os.environ.get("XDG_STATE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.local/state"
    return user_path(states) / "workbench/runs-folders"


def note_folder(root: Path) -> None:
    """Adds a runs folder to the list. Raises InputError if the list cannot be written."""
    root = Path(os.path.realpath(root))
    note = _note_of(root)
    with writing(note.parent):
        if note.is_relative_to("~"):
            raise FileNotFoundError(0, "This user has no home folder")
        if _read(note) != root:
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            replace_file(note, os.fsencode(root), durable=False)


def forget_folder(root: Path) -> None:
    """Takes a folder off the list, under any name that leads to it. Its runs stay on disk."""
    with writing(notes_folder()):
        for note, noted in _notes().items():
            if Path(os.path.realpath(noted)) == root:
                note.unlink(missing_ok=True)


def noted_folders() -> list[Path]:
    """Lists the folders, each once however many symbolic links lead to it.

    One that has gone stays, since its disk may come back, unless it was a temporary one: each
    session of pytest has such a folder.
    """
    roots, temporary = set(), os.path.realpath(tempfile.gettempdir())
    for note, noted in _notes().items():
        if noted.is_relative_to(temporary) and not os.path.lexists(noted):
            with suppress(OSError):
                note.unlink()
        else:
            roots.add(Path(os.path.realpath(noted)))
    return sorted(roots)


def _note_of(root: Path) -> Path:
    return notes_folder() / f"{folder_digest(root)}{_SUFFIX}"


def _notes() -> dict[Path, Path]:
    try:
        notes = list(notes_folder().glob(f"*{_SUFFIX}"))
    except OSError:
        return {}
    return {note: noted for note in notes if (noted := _read(note))}


def _read(note: Path) -> Path | None:
    """Gives the folder that a note names, or None if the note is missing or damaged."""
    try:
        content = note.read_bytes()
    except OSError:
        return None
    noted = Path(os.fsdecode(content))
    return noted if noted.is_absolute() and b"\0" not in content else None
