"""Which runs the host has chosen to show to guests of the page.

The list lies in the runs folder, not in the runs, so a run that is copied elsewhere is private.
"""

from contextlib import suppress
from pathlib import Path

from workbench.core.errors import InputError, writing
from workbench.core.files import replace_file, strict_json
from workbench.runs.folder import read_document

SHARED = ".shared.json"


def shared_folders(root: Path) -> set[Path]:
    """Runs, and folders of other programs' logs. A list that cannot be read shares nothing."""
    with suppress(InputError):
        if isinstance(names := read_document(root / SHARED).get("shared"), list):
            return {root / name for name in names if isinstance(name, str) and name}
    return set()


def set_shared(root: Path, folder: Path, shared: bool) -> None:
    """`folder` lies inside `root`."""
    folders = shared_folders(root) | {folder} if shared else shared_folders(root) - {folder}
    names = sorted(each.relative_to(root).as_posix() for each in folders)
    with writing(root):
        replace_file(root / SHARED, strict_json({"shared": names}, indent=1).encode())
