"""Bringing a file: anyone may upload one, and a trusted visitor may name one on the server."""

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.views.form import CONTROL, FULL_WIDTH
from workbench.views.text import Text
from workbench.views.visitors import may_run_code

MAX_UPLOAD_BYTES = 100_000_000
MAX_KEPT_BYTES = 5 * MAX_UPLOAD_BYTES


class FileChoice:
    """Calls `chosen` with the file's path and what to call it."""

    def __init__(self, noun: str, chosen: Callable[[Path, str], None]) -> None:
        self._chosen, self._trusted = chosen, may_run_code()
        self._kept: list[tuple[tempfile.TemporaryDirectory[str], int]] = []
        self._problem = Text("hint")
        self._upload = pmui.FileInput(
            label=f"Upload a {noun}",
            uploaded_label="Upload another",
            max_file_size=MAX_UPLOAD_BYTES,
            variant="outlined",
            size="small",
            **FULL_WIDTH,
        )
        self._path = pmui.TextInput(label=f"Path of a {noun} or folder on the server", **CONTROL)
        self._upload.param.watch(self._uploaded, "value")
        self._path.param.watch(self._named, "value")
        if document := pn.state.curdoc:
            document.on_session_destroyed(lambda _: self._forget(0))

    def save(self, name: str, content: bytes) -> None:
        if len(content) > MAX_UPLOAD_BYTES:
            self._problem.show(f"That is over the limit of {MAX_UPLOAD_BYTES:,} bytes.")
            return
        self._problem.show("")
        self._forget(MAX_KEPT_BYTES - len(content))
        folder = tempfile.TemporaryDirectory(prefix="workbench-upload-")
        self._kept.append((folder, max(len(content), MAX_UPLOAD_BYTES // 20)))
        path = Path(
            folder.name, re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-100:].strip(".") or "file"
        )
        path.write_bytes(content)
        self._chosen(path, name[-200:].replace("/", "_"))

    def _forget(self, room: int) -> None:
        while sum(size for _, size in self._kept) > room:
            self._kept.pop(0)[0].cleanup()

    def _uploaded(self, event: Any) -> None:
        if isinstance(event.new, bytes):
            self.save(str(self._upload.filename), event.new)
            self._upload.clear()

    def _named(self, event: Any) -> None:
        given = str(event.new).strip().strip("\"'")
        self._problem.show("")
        if given and not self._trusted:
            self._problem.show("Only a trusted visitor may name a path. Upload the file instead.")
        elif given:
            path = Path(os.path.expanduser(given)).absolute()  # noqa: PTH111
            self._chosen(path, path.name or given)

    def __panel__(self) -> pn.viewable.Viewable:
        controls = [self._upload, *([self._path] if self._trusted else []), self._problem]
        return pn.Column(*controls, sizing_mode="stretch_width")
