"""Bringing a file: anyone may upload one, and a trusted visitor may name one on the server."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.errors import InputError
from workbench.core.files import user_path
from workbench.core.snapshots import counted
from workbench.engine.quota import MB, require_free_disk, uploads_folder
from workbench.views.common.form import CONTROL, FULL_WIDTH
from workbench.views.common.linked import Linked
from workbench.views.common.text import Text
from workbench.views.common.uploads import Upload, give_again, title_of, uploads_among
from workbench.views.private_api import ChunkInput
from workbench.views.visitors import may_run_code

MAX_UPLOAD_BYTES = 100 * MB
MAX_GUEST_UPLOAD_BYTES = 20 * MB
_KEPT_UPLOADS = 3  # of the largest size
_MOST_KEPT = 100
MOST_AT_ONCE = 20


class FileChoice:
    """The controls for bringing a file: an upload button and, for the host, a path.

    It calls `chosen` with the file's path and its title. When a file is refused or taken back, it
    calls `withdrawn` with the reason, since the file before it is no longer the visitor's choice.
    With `several`, one upload may bring many files, within the same limit on size.
    """

    def __init__(
        self,
        noun: str,
        chosen: Callable[[Path, str], None],
        withdrawn: Callable[[str], None] = lambda _: None,
        several: bool = False,
    ) -> None:
        self._withdrawn, self._is_named = withdrawn, False
        self._most = MOST_AT_ONCE if several else 1
        self._chosen, self._trusted = chosen, may_run_code()
        self._limit = MAX_UPLOAD_BYTES if self._trusted else MAX_GUEST_UPLOAD_BYTES
        self._too_large = f"That is over the limit of {self._limit // MB} MB."
        self._kept: list[Upload] = []
        self._arriving: list[Upload] = []
        self._uploaded = ""
        """The name of the upload that is chosen, or that a link has asked for again."""
        self._refused = self._is_filling = False
        self._problem = Text("hint")
        self._upload = ChunkInput(
            self._receive,
            label=f"Upload a {noun}",
            uploaded_label="Upload another",
            multiple=several,
            max_file_size=self._limit,
            chunk_size=MB,
            variant="outlined",
            size="small",
            **FULL_WIDTH,
        )
        self._path = pmui.TextInput(label=f"Path of a {noun} or folder on the server", **CONTROL)
        self._path.param.watch(self._named, "value")
        self.linked = {
            "upload": Linked(lambda: self._uploaded, self._ask_again),
            "path": Linked(self._typed_path, self._type_path, needs_trust=True),
        }
        if document := pn.state.curdoc:
            document.on_session_destroyed(lambda _: self._kept.clear())

    def save(self, title: str, content: bytes) -> None:
        """Takes pasted text as a file."""
        self._begin()
        self._append(title, content, is_first=True)
        if arrived := self._end():
            self._uploaded = title
            self._chosen(arrived[0].path, title)

    def show(self, path: Path | None) -> None:
        """Shows that this file, or none, is in use. It calls neither function."""
        uploads = uploads_among([str(path)])
        self._kept += [upload for upload in uploads if upload not in self._kept]
        self._uploaded = uploads[0].name if uploads else ""
        self._is_filling, self._is_named = True, bool(path and not uploads and self._trusted)
        self._path.value = str(path) if self._is_named else ""
        self._is_filling = False
        self._problem.show("")

    def _receive(self, message: dict[str, Any]) -> str:
        """Returns what the button is to show, once that is known."""
        status = message.get("status")
        if status == "initializing":
            self._begin()
        elif status == "upload_event":
            self._append(str(message["name"]), message["data"], message.get("chunk") == 1)
        elif status == "error":  # The browser has checked the size too, to save sending it.
            why = str(message.get("error"))[:300]  # Its sizes say MB, but count 1,048,576 bytes.
            self._refuse(self._too_large if "exceeds maximum" in why else f"{why}.")
            return "error"
        elif status == "finished":
            for upload in (arrived := self._end()):
                self._uploaded = upload.name
                self._chosen(upload.path, title_of(upload.path, upload.name))
            return "finished" if arrived else "error"
        return ""

    def _begin(self) -> None:
        self._arriving, self._refused = [], False
        self.show(None)

    def _append(self, name: str, piece: bytes, is_first: bool) -> None:
        if self._refused:
            return
        try:
            if not self._trusted:
                require_free_disk(uploads_folder())
            if is_first or not self._arriving:
                self._begin_a_file(name)
            if sum(upload.size for upload in self._arriving) + len(piece) > self._limit:
                raise InputError(self._too_large)
            with self._arriving[-1].path.open("ab") as file:
                file.write(piece)
        except (InputError, OSError) as error:
            self._refuse(str(error))

    def _begin_a_file(self, name: str) -> None:
        if len(self._arriving) == self._most:
            raise InputError(f"Give at most {counted(self._most, 'file')} at a time.")
        room, least = (_KEPT_UPLOADS - 1) * self._limit, _KEPT_UPLOADS * self._limit // _MOST_KEPT
        while sum(max(upload.size, least) for upload in self._kept) > room:
            del self._kept[0]
        self._arriving.append(Upload(name))

    def _end(self) -> list[Upload]:
        arrived, self._arriving = self._arriving, []
        self._kept += arrived
        if not (arrived or self._refused):
            self._refuse("That file is empty.")
        return arrived

    def _refuse(self, why: str) -> None:
        self._arriving, self._refused, self._uploaded = [], True, ""
        self._problem.show(why)
        self._withdrawn(why)

    def _ask_again(self, name: str) -> None:
        self._refuse(give_again(name))
        self._uploaded = name[:200]

    def _typed_path(self) -> str:
        return str(self._path.value).strip().strip("\"'")

    def _type_path(self, text: str) -> None:
        self._path.value = text

    def _named(self, _: object) -> None:
        if self._is_filling:
            return
        given, self._uploaded = self._typed_path(), ""
        self._problem.show("")
        if given and not self._trusted:
            self._refuse("Only a trusted visitor may name a path. Upload the file instead.")
        elif given:
            path = user_path(given).absolute()
            self._chosen(path, title_of(path, path.name or given))
        elif self._is_named:
            self._withdrawn("No file is chosen.")
        self._is_named = bool(given)

    def __panel__(self) -> pn.viewable.Viewable:
        controls = [self._upload, *([self._path] if self._trusted else []), self._problem]
        return pn.Column(*controls, sizing_mode="stretch_width")
