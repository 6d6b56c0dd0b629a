"""The controls that choose a script, its arguments, its interpreter and its working folder."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.credentials import mask, mask_arguments
from workbench.core.errors import SettingError
from workbench.launching.script import Script, environments_near
from workbench.views.common.file_browser import FileBrowser, typed_path
from workbench.views.common.form import CONTROL

_OURS, _OTHER = "The workbench's own Python", "Another: type its path"
_VISIBLE_LETTERS = 26


def texts_of(script: Script) -> dict[str, str]:
    """Spells a script as `ScriptForm.texts` would."""
    arguments = shlex.join(script.arguments)
    return _spelt(script.file, arguments, script.python, script.folder)


def _spelt(
    file: Path | None, arguments: str, python: Path | None, folder: Path | None
) -> dict[str, str]:
    try:
        arguments = shlex.join(mask_arguments(shlex.split(arguments)))
    except ValueError:
        arguments = mask(arguments)
    return {
        "script": str(file or ""),
        "arguments": arguments,
        "python": str(python or "") * (python != Path(sys.executable)),
        "folder": str(folder or "") * (not file or folder != file.parent),
    }


class ScriptForm:
    """For a trusted visitor. It starts nothing: its owner asks for the `script`."""

    def __init__(self) -> None:
        self._file = FileBrowser("Script", (".py",))
        self._arguments = pmui.TextInput(
            label="Arguments", placeholder='--lr 3e-4 --name "first try"', **CONTROL
        )
        self._menu = pmui.Select(label="Interpreter", options=[_OURS, _OTHER], **CONTROL)
        self._python = pmui.TextInput(label="Path of the interpreter", visible=False, **CONTROL)
        self._folder = pmui.TextInput(label="Working folder", **CONTROL)
        self._fields = {
            "script": self._file.field,
            "arguments": self._arguments,
            "python": self._python,
            "folder": self._folder,
        }
        self.texts: dict[str, str] = {}
        """What is on screen, by field: spelt in one way, without defaults or credentials."""
        self._filled_folder = ""
        self._file.field.param.watch(self._leave_folder, "value")
        self._file.field.param.watch(self._offer_environments, "value")
        for control in (*self._fields.values(), self._menu):
            control.sx = {"& .MuiFormHelperText-root": {"overflowWrap": "anywhere"}}
            control.param.watch(self._changed, "value")
        self._changed()

    def script(self) -> Script:
        """Raises a SettingError, and marks its field, unless the script can be run."""
        try:
            if self._menu.value == _OTHER and not self._interpreter():
                raise SettingError("python", "Type the path of the interpreter, or choose one.")
            folder = typed_path(self._folder.value)
            return Script.checked(
                self._file.path, self._arguments.value, self._interpreter(), folder
            )
        except SettingError as error:
            self._fields[error.setting].param.update(error_state=True, helper_text=error.problem)
            raise

    def fill(self, texts: Mapping[str, str]) -> None:
        """Leaves a field alone if it means the same, since it may hold a credential."""
        for name, field in self._fields.items():
            if name in texts and texts[name] != self.texts[name]:
                field.value = text = texts[name]
                if field is self._python:
                    self._menu.value = (
                        text if text in self._menu.values else _OTHER if text else _OURS
                    )
        self._filled_folder = texts.get("folder", "")

    def _leave_folder(self, _: object) -> None:
        """A working folder that came with another script does not stay for this one."""
        if self._folder.value == self._filled_folder:
            self._folder.value = ""

    def _interpreter(self) -> Path | None:
        if self._menu.value != _OTHER:
            return None if self._menu.value == _OURS else Path(self._menu.value)
        name = self._python.value.strip()
        with suppress(ValueError):
            name = name if os.sep in name else shutil.which(name) or name  # such as `python3.12`
        return typed_path(name)

    def _offer_environments(self, _: object) -> None:
        file, chosen = self._file.path, self._menu.value
        near = environments_near(file) if file else []
        found = {os.path.relpath(p.parents[1], file.parent): str(p) for p in near if file}
        if chosen not in (_OURS, _OTHER, *found.values()):  # The choice stays, as a typed one.
            self._python.value, chosen = chosen, _OTHER
        named = {f"The environment {name}": python for name, python in found.items()}
        self._menu.param.update(
            options={_OURS: _OURS, **named, _OTHER: _OTHER},
            value=chosen,
            helper_text=f"Found near the script: {', '.join(found)}" * bool(found),
        )

    def _changed(self, *_: object) -> None:
        file, folder = self._file.path, typed_path(self._folder.value)
        self.texts = _spelt(file, self._arguments.value, self._interpreter(), folder)
        self._python.visible = self._menu.value == _OTHER
        place = folder or (file and file.parent)
        for field in self._fields.values():
            field.param.update(error_state=False, helper_text="")
        is_cut_off = len(self._file.field.value) > _VISIBLE_LETTERS
        self._file.field.helper_text = f"…/{file.name}" if file and is_cut_off else ""
        self._folder.helper_text = f"It runs in {place or 'the folder of the script'}."

    def __panel__(self) -> pn.viewable.Viewable:
        parts: list[Any] = [self._file, self._arguments, self._menu, self._python, self._folder]
        return pn.Column(*parts, sizing_mode="stretch_width")
