"""Saving a text as a file on the server, for a trusted visitor."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.errors import InputError, WorkbenchError, writing
from workbench.core.files import saving
from workbench.views.common.file_browser import typed_path
from workbench.views.common.form import CONTROL
from workbench.views.common.text import Text
from workbench.views.visitors import may_run_code

_BUTTON: dict[str, Any] = {"size": "small", "margin": (4, 4)}


def save_text(path: Path, text: str, replace: bool) -> bool:
    """Writes the file, and says whether it did. Another text in its place needs `replace`."""
    content = text.encode(errors="replace")
    with writing(path):
        if not path.parent.is_dir():
            raise InputError(f"There is no folder {path.parent}.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file. Add a file's name.")
        if path.exists() and not replace:
            return path.stat().st_size == len(content) and path.read_bytes() == content
    with saving(path) as file:
        file.write(content)
    return True


class SaveAs:
    """A field for a path and its buttons, hidden until opened. It asks before replacing a file."""

    def __init__(self, text: Callable[[], str], name: str) -> None:
        self._text, self._trusted = text, may_run_code()
        self._field = pmui.TextInput(label="Save as", value=os.path.abspath(name), **CONTROL)  # noqa: PTH100
        self._field.param.watch(lambda _: self.open(), "value")
        self._save = pmui.Button(label="Save", on_click=lambda _: self._write(), **_BUTTON)
        self._replace = pmui.Button(
            label="Replace it",
            color="warning",
            on_click=lambda _: self._write(replace=True),
            **_BUTTON,
        )
        self._cancel = pmui.Button(
            label="Cancel", variant="outlined", on_click=lambda _: self._close(), **_BUTTON
        )
        self._in_question: Path | None = None
        self._saved: str | None = None
        self._message = Text("hint")
        self._buttons = pn.Row(sizing_mode="stretch_width")
        self._form = pn.Column(sizing_mode="stretch_width", margin=(0, 4))

    def open(self) -> None:
        self._ask(None, "")
        self._form.objects = [self._field, self._buttons]

    def refresh(self) -> None:
        """Takes back "Saved" once the text is no longer the one that was saved."""
        if self._saved not in (None, self._text()):
            self._ask(None, "")

    def _write(self, replace: bool = False) -> None:
        path, text = typed_path(self._field.value), self._text()
        if not (self._trusted and path):
            self._ask(None, "Type the path of a file.")
            return
        try:
            is_saved = save_text(path, text, replace and path == self._in_question)
        except WorkbenchError as error:
            self._ask(None, f"Not saved. {error}")
            return
        if is_saved:
            self._close(f"Saved as `{path}`.")
            self._saved = text
        else:
            self._ask(path, f"Not saved yet: `{path}` exists, with another text. Replace it?")

    def _ask(self, in_question: Path | None, message: str) -> None:
        self._in_question, self._saved = in_question, None
        self._buttons.objects = [self._save, self._cancel, *[self._replace] * bool(in_question)]
        self._message.show(message)

    def _close(self, message: str = "") -> None:
        self._ask(None, message)
        self._form.objects = []

    def __panel__(self) -> pn.viewable.Viewable:
        return pn.Column(self._form, self._message, sizing_mode="stretch_width")
