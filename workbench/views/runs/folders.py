"""Says which runs folders are followed, and lets a trusted visitor add or forget one."""

import asyncio
import os
from collections import Counter
from pathlib import Path
from typing import Any

import panel as pn
import param
from panel.custom import JSComponent

from workbench.core.errors import InputError
from workbench.reporting.run_keys import folder_digest
from workbench.reporting.words import counted, printable
from workbench.runs.folder import DEFAULT_FOLDER, MANIFEST, list_runs, runs_folder
from workbench.runs.index import Listing
from workbench.runs.places import forget_folder, note_folder
from workbench.views.common.assets import ASSETS
from workbench.views.common.file_browser import typed_path
from workbench.views.common.visible_runs import ALL_RUNS

STYLE = (ASSETS / "runs.css").read_text(encoding="utf-8")


def follow_folder(text: str) -> Path:
    """Follows the runs folder that was typed, or else the one in that project or above that run."""
    if not (path := typed_path(text)):
        raise InputError("Type the path of a runs folder, or of a project that has one.")
    try:
        os.scandir(path).close()
    except OSError as error:
        raise InputError(f"Cannot read the folder {path}: {error.strerror}.") from error
    above = [path.parent] * os.path.exists(path / MANIFEST)  # noqa: PTH110
    if not (root := next(filter(list_runs, [path / DEFAULT_FOLDER, *above, path]), None)):
        raise InputError(f"There are no runs in {path}, nor in a {DEFAULT_FOLDER} inside it.")
    note_folder(root)
    return root


class FolderBox(JSComponent):
    """Draws the folders, and sends a message to add or forget one."""

    folders = param.List([])
    answer = param.Dict({})

    _esm = (ASSETS / "runs_folders.js").read_text(encoding="utf-8")


class Folders:
    """The followed folders. Only a trusted visitor's page has this."""

    def __init__(self) -> None:
        self._box = FolderBox(stylesheets=[STYLE], sizing_mode="stretch_width", margin=(2, 8))  # type: ignore[no-untyped-call]
        self._box.on_msg(self._receive)
        self._roots: dict[str, Path] = {}

    def display(self, listing: Listing) -> None:
        counts = Counter(entry.digest for entry in listing.entries)
        self._roots = {folder_digest(root): root for root in listing.folders}
        own = runs_folder()
        self._box.folders = [
            {
                "id": digest,
                "path": printable(str(root)),
                "about": listing.folders[root] or counted(counts[digest], "run"),
                "is_own": root == own,
            }
            for digest, root in self._roots.items()
        ]

    async def _receive(self, event: Any) -> None:
        asked = event.data if isinstance(event.data, dict) else {}
        try:
            if root := self._roots.get(str(asked.get("forget"))):
                await asyncio.to_thread(forget_folder, root)
                said = f"{root} is no longer followed. Its runs are still on disk."
            else:
                root = await asyncio.to_thread(follow_folder, str(asked.get("add", "")))
                said = f"{root} is followed."
            self._box.answer = {"text": printable(said), "is_done": True}
        except InputError as error:
            self._box.answer = {"text": printable(str(error)), "is_done": False}
        ALL_RUNS.outdate()

    def __panel__(self) -> pn.viewable.Viewable:
        return self._box
