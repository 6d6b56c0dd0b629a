"""Bringing a file: anyone may upload one, and a trusted visitor may name one on the server."""

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.errors import InputError
from workbench.engine.quota import MB, require_free_disk, uploads_folder
from workbench.views.common.form import CONTROL, FULL_WIDTH
from workbench.views.common.text import Text
from workbench.views.private_api import ChunkInput
from workbench.views.visitors import may_run_code

MAX_UPLOAD_BYTES = 100 * MB
MAX_GUEST_UPLOAD_BYTES = 20 * MB
_KEPT_UPLOADS = 3  # of the largest size
_MOST_KEPT = 100


class FileChoice:
    """The controls for bringing a file: an upload button and, for the host, a path.

    It calls `chosen` with the file's path and its title. When a file is refused or taken back, it
    calls `withdrawn` with the reason, since the file before it is no longer the visitor's choice.
    """

    def __init__(
        self,
        noun: str,
        chosen: Callable[[Path, str], None],
        withdrawn: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._withdrawn, self._is_named = withdrawn, False
        self._chosen, self._trusted = chosen, may_run_code()
        self._limit = MAX_UPLOAD_BYTES if self._trusted else MAX_GUEST_UPLOAD_BYTES
        self._kept: list[tuple[tempfile.TemporaryDirectory[str], Path]] = []
        self._arriving: tuple[Path, str] | None = None
        self._refused = False
        self._problem = Text("hint")
        self._upload = ChunkInput(
            self._receive,
            label=f"Upload a {noun}",
            uploaded_label="Upload another",
            max_file_size=self._limit,
            chunk_size=MB,
            variant="outlined",
            size="small",
            **FULL_WIDTH,
        )
        self._path = pmui.TextInput(label=f"Path of a {noun} or folder on the server", **CONTROL)
        self._path.param.watch(self._named, "value")
        if document := pn.state.curdoc:
            document.on_session_destroyed(lambda _: self._forget(0))

    def save(self, name: str, content: bytes) -> None:
        self._begin()
        self._append(name, content)
        self._end()

    def _receive(self, message: dict[str, Any]) -> str:
        """Returns what the button is to show, once that is known."""
        status = message.get("status")
        if status == "initializing":
            self._begin()
        elif status == "upload_event":
            self._append(str(message["name"]), message["data"])
        elif status == "error":  # The browser has checked the size too, to save sending it.
            self._refuse(f"{str(message.get('error'))[:300]}.")
        elif status == "finished":
            return "finished" if self._end() else "error"
        return ""

    def _begin(self) -> None:
        self._refuse("")
        self._refused = self._is_named = False
        self._path.value = ""

    def _append(self, name: str, piece: bytes) -> None:
        if self._refused:
            return
        try:
            if not self._trusted:
                require_free_disk(uploads_folder())
            self._arriving = self._arriving or (self._new_file(name), name)
            with self._arriving[0].open("ab") as file:
                if file.tell() + len(piece) > self._limit:
                    raise InputError(f"That is over the limit of {self._limit // MB} MB.")
                file.write(piece)
        except (InputError, OSError) as error:
            self._refuse(str(error))

    def _end(self) -> bool:
        arrived, self._arriving = self._arriving, None
        if arrived:
            self._chosen(arrived[0], arrived[1][-200:].replace("/", "_"))
        elif not self._refused:
            self._refuse("That file is empty.")
        return arrived is not None

    def _refuse(self, why: str) -> None:
        if self._arriving:
            self._kept.pop()[0].cleanup()
        self._arriving, self._refused = None, True
        self._problem.show(why)
        if why:
            self._withdrawn(why)

    def _new_file(self, name: str) -> Path:
        self._forget((_KEPT_UPLOADS - 1) * self._limit)
        folder = tempfile.TemporaryDirectory(dir=uploads_folder())
        safe = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-100:].strip(".") or "file"
        path = Path(folder.name, safe)
        path.touch()
        self._kept.append((folder, path))
        return path

    def _forget(self, room: int) -> None:
        least = _KEPT_UPLOADS * self._limit // _MOST_KEPT
        while sum(max(path.stat().st_size, least) for _, path in self._kept) > room:
            self._kept.pop(0)[0].cleanup()

    def _named(self, event: Any) -> None:
        given = str(event.new).strip().strip("\"'")
        self._problem.show("")
        if given and not self._trusted:
            self._refuse("Only a trusted visitor may name a path. Upload the file instead.")
        elif given:
            path = Path(os.path.expanduser(given)).absolute()  # noqa: PTH111
            self._chosen(path, path.name or given)
        elif self._is_named:
            self._withdrawn("No file is chosen.")
        self._is_named = bool(given)

    def __panel__(self) -> pn.viewable.Viewable:
        controls = [self._upload, *([self._path] if self._trusted else []), self._problem]
        return pn.Column(*controls, sizing_mode="stretch_width")
