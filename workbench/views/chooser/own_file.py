"""Choosing the user's file, and a function or kernel in it."""

import os
import re
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.auditing.subjects.listing import Listing, list_functions, list_kernels
from workbench.core.errors import WorkbenchError
from workbench.engine.input_files import stamp_of
from workbench.views.chooser.choice import FILE, Choice
from workbench.views.common.file_browser import QUOTES, FileBrowser, typed_path
from workbench.views.common.form import CONTROL

_CUDA = (".cu", ".cuh")
_CODE = (".py", *_CUDA)
_HELP = (
    "A Python or CUDA file on the server, or a file of recorded draws. "
    "You may also type file.py:function, file.cu:kernel or module:function."
)

_readers = ThreadPoolExecutor(2, "listing")
"""A kernel's file goes through the preprocessor, for which the page's one thread cannot wait."""


def split_subject(text: str) -> tuple[str, str]:
    """Splits `file.py:function` into its file and its name. Any other text has no name."""
    found = re.fullmatch(rf"(?is)(.*\.(?:py|cuh?)[{QUOTES}]?):([^/]*?)[{QUOTES}]?", text.strip())
    return (found[1].strip(QUOTES), found[2].strip()) if found else (text, "")


class OwnFile:
    """A file browser, and a menu of what the file defines, which follows the file as it changes."""

    def __init__(self, choice: Choice) -> None:
        self._choice = choice
        self._browser = FileBrowser("File", _CODE, _HELP)
        self._browser.field.param.watch(self._file_given, "value")
        self._menu = pmui.Select(label="Function", **CONTROL)
        self._menu.param.watch(self._function_picked, "value")
        self._menu_holder = pn.Column(sizing_mode="stretch_width")
        self._layout = pn.Column(self._browser, self._menu_holder, sizing_mode="stretch_width")
        self._reading: Future[Listing] | None = None
        self._read_from: tuple[object, ...] = ()
        self._listing, self._problem = Listing({}), ""
        self._offered: tuple[object, ...] = ()
        self._is_showing = False

    @property
    def path(self) -> Path | None:
        return typed_path(self._choice.file)

    def subject(self) -> tuple[str, str]:
        """Returns the setting `own`, and what is still missing before it can run, if anything."""
        path, function = self.path, self._choice.function
        if path is None:
            return "", "Choose your file: press Browse, or type its path."
        if os.path.isdir(path):  # noqa: PTH112
            return "", "That is a folder. Choose a file in it."
        if not _has_suffix(path, _CODE):
            if os.path.isfile(path):  # noqa: PTH113
                return str(path), ""
            if ":" in self._choice.file:  # module:function
                return self._choice.file.strip(), ""
        if function:
            return f"{path}:{function}", ""
        if not os.path.isfile(path):  # noqa: PTH113
            return str(path), f"There is no file {path}."
        if self._reading:
            return str(path), f"Reading {path.name}."
        if self._problem:  # A kernel's job says the same, and follows the header that is to blame.
            return str(path), "" if _has_suffix(path, _CUDA) else self._problem
        return str(path), f"Choose a {self._noun} of {path.name}, in the menu below the file."

    def refresh(self) -> None:
        self._follow_the_file()
        choice, labels = self._choice, self._listing.labels
        choice.function = choice.function or self._listing.obvious
        self._is_showing = True
        self._browser.field.value = choice.file
        if (offered := (labels, choice.function)) != self._offered:
            self._offered = offered
            # What was typed need not be listed: a template's arguments, say, or a deeper attribute.
            unlisted = {choice.function: choice.function or f"Choose a {self._noun}…"}
            entries = labels if choice.function in labels else unlisted | labels
            options = {label: name for name, label in entries.items()}
            self._menu.param.update(
                label=self._noun.title(), options=options, value=choice.function
            )
            self._menu.param.trigger("value")  # The browser knows the value by its label.
            self._menu_holder.objects = [self._menu] if labels or choice.function else []
        self._is_showing = False

    def read_again(self) -> None:
        """Lists the file anew, as is needed when one of its headers has changed."""
        self._read_from = self._read_from[:1]

    @property
    def _noun(self) -> str:
        return "kernel" if _has_suffix(self.path, _CUDA) else "function"

    def _follow_the_file(self) -> None:
        path, options = self.path, self._choice.options[FILE]
        is_code = path and _has_suffix(path, _CODE) and os.path.isfile(path)  # noqa: PTH113
        flags = options.get("include", ""), options.get("define", "")
        if (source := (path, is_code and stamp_of(str(path)), flags)) != self._read_from:
            if source[:1] != self._read_from[:1]:
                self._listing = Listing({})
            self._read_from, self._reading, self._problem = source, None, ""
            if path and is_code and _has_suffix(path, _CUDA):
                self._reading = _readers.submit(list_kernels, path, *flags)
            elif path and is_code:
                self._reading = _readers.submit(list_functions, path)
        if self._reading and self._reading.done():
            reading, self._reading = self._reading, None
            try:
                self._listing = reading.result()
            except (WorkbenchError, OSError) as error:
                self._problem = str(error)

    def _file_given(self, event: Any) -> None:
        if not self._is_showing:
            self._choice.file, self._choice.function = split_subject(event.new)

    def _function_picked(self, event: Any) -> None:
        if not self._is_showing:
            self._choice.function = event.new

    def __panel__(self) -> pn.viewable.Viewable:
        return self._layout


def _has_suffix(path: Path | None, suffixes: tuple[str, ...]) -> bool:
    return path is not None and path.suffix.lower() in suffixes
