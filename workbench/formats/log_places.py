"""Finding folders of logs quickly, from names alone. Reading them goes by content."""

import os
from pathlib import Path

from workbench.runs.folder import MANIFEST

_LOG_NAMES = ("tfevents", ".csv", ".jsonl", "result.json", "evaluations.npz")
_MAX_FOLDERS, _MAX_DEPTH = 1000, 5


def is_named_like_a_log(name: str) -> bool:
    return any(part in name.lower() for part in _LOG_NAMES)


def log_folders(root: Path) -> list[Path]:
    """Those below `root` that hold a log themselves, our own runs aside."""
    found = []
    for count, (folder, folders, names) in enumerate(os.walk(root)):
        is_ours = MANIFEST in names
        deep = len(Path(folder).relative_to(root).parts) >= _MAX_DEPTH
        folders[:] = [] if is_ours or deep else sorted(n for n in folders if not n.startswith("."))
        if not is_ours and any(map(is_named_like_a_log, names)):
            found.append(Path(folder))
        if count >= _MAX_FOLDERS:
            break
    return found
