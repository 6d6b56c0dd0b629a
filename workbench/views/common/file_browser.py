"""A path on the server that a trusted visitor may type, paste or browse to."""

import asyncio
import itertools
import os
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import panel as pn
import panel_material_ui as pmui
import param
from panel.custom import JSComponent

from workbench.core.files import user_path
from workbench.views.common.assets import ASSETS
from workbench.views.common.form import CONTROL, FULL_WIDTH
from workbench.views.common.text import Text
from workbench.views.visitors import may_run_code

MAX_LISTED = 200
MAX_SCANNED = 100_000
QUOTES = "\"'`“”\u2018\u2019"


def typed_path(text: str) -> Path | None:
    """Returns the absolute path that was typed or pasted, or None if the text is empty.

    It takes off what copying adds: quotes, `file://`, and a shell's backslashes before spaces.
    Links are not resolved, since an environment's Python is one.
    """
    text = text.strip().strip(QUOTES).replace("\0", "")
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    if os.sep == "/":
        text = text.replace("\\ ", " ")
    return Path(os.path.abspath(user_path(text))) if text else None  # noqa: PTH100


def list_folder(folder: Path, suffixes: tuple[str, ...], part: str, every: bool) -> dict[str, Any]:
    """Lists a folder's files with those suffixes, and its folders, whose names hold `part`.

    `every` adds hidden entries and files of other kinds. `remark` says what was left out, or why
    there is nothing.
    """
    found: list[tuple[bool, str]] = []
    remarks = []
    try:
        with os.scandir(folder) as entries:
            for entry in itertools.islice(entries, MAX_SCANNED):
                name = entry.name
                is_hidden = name.startswith(".") or name == "__pycache__"
                if name.isprintable() and part.lower() in name.lower() and (every or not is_hidden):
                    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
                    if is_folder or every or name.lower().endswith(suffixes or ""):
                        found.append((is_folder, name))
            if next(entries, None):
                remarks.append(f"Only {MAX_SCANNED:,} entries were read. Type the path of another.")
    except OSError as error:
        remarks.append(f"This folder cannot be read: {error.strerror}.")
    found.sort(key=lambda each: (each[0], each[1].casefold()))
    if len(found) > MAX_LISTED:
        remarks.append(f"These are {MAX_LISTED} of {len(found):,}. Filter by name to see others.")
    if not (found or remarks):
        kinds = "files" if every or not suffixes else f"{' or '.join(suffixes)} files"
        remarks.append("No name matches." if part else f"There are no {kinds} or folders here.")
    return {
        "folder": str(folder),
        "parent": str(folder.parent),
        "entries": [
            {"name": name, "path": str(folder / name), "is_folder": is_folder}
            for is_folder, name in found[:MAX_LISTED]
        ],
        "remark": " ".join(remarks),
    }


class FolderList(JSComponent):
    """Draws a `list_folder`, and sends a message for each folder or file that is asked for."""

    listing = param.Dict({})

    _esm = (ASSETS / "folder.js").read_text(encoding="utf-8")


class FileBrowser:
    """A field for a path, and a button that opens a list of files with those suffixes, or of all.

    Watch `field`, or put it in a link; a file that is picked from the list is written into it.
    A guest sees the reason in its place, gets no listing, and has no `path`.
    """

    def __init__(self, label: str, suffixes: tuple[str, ...] = (), description: str = "") -> None:
        self._suffixes, self._trusted = suffixes, may_run_code()
        self._folder = Path.cwd()
        self._requests = 0
        self.field = pmui.TextInput(label=label, description=description, **CONTROL)
        self.field.param.watch(self._typed, "value")
        self._button = pmui.Button(
            label="Browse…", variant="outlined", size="small", on_click=self._toggle, **FULL_WIDTH
        )
        self._list = FolderList(sizing_mode="stretch_width", margin=(0, 4, 7, 4))  # type: ignore[no-untyped-call]
        self._list.on_msg(self._receive)
        self._holder = pn.Column(sizing_mode="stretch_width")

    @property
    def path(self) -> Path | None:
        """The path in the field, which need not exist."""
        return typed_path(self.field.value) if self._trusted else None

    def open(self) -> None:
        """Shows the list, at the field's folder if there is one."""
        places = [path, *path.parents] if (path := self.path) else []
        self._folder = next(filter(os.path.isdir, places), self._folder)
        self._button.label, self._holder.objects = "Close the list of files", [self._list]
        pn.state.execute(self._show_folder)

    def close(self) -> None:
        self._button.label, self._holder.objects = "Browse…", []

    def _toggle(self, _: object) -> None:
        (self.close if self._holder.objects else self.open)()

    def _typed(self, _: object) -> None:
        if path := self.path:
            (self.open if os.path.isdir(path) else self.close)()  # noqa: PTH112

    async def _receive(self, event: Any) -> None:
        asked = event.data
        if not (self._trusted and isinstance(asked, dict)):
            return
        if "file" in asked:
            self.close()
            self.field.value = str(asked["file"])
        else:
            self._folder = user_path(str(asked.get("folder"))).absolute()
            await self._show_folder(str(asked.get("part", "")), bool(asked.get("every")))

    async def _show_folder(self, part: str = "", every: bool = False) -> None:
        """Reads the folder in another thread, since it may be huge or on a slow network."""
        if self._trusted:
            self._requests = request = self._requests + 1
            listed = await asyncio.to_thread(list_folder, self._folder, self._suffixes, part, every)
            if request == self._requests:
                self._list.listing = listed

    def __panel__(self) -> pn.viewable.Viewable:
        if not self._trusted:
            return Text(
                "hint", "Only a trusted visitor may choose a file on the server."
            ).__panel__()
        return pn.Column(self.field, self._button, self._holder, sizing_mode="stretch_width")
