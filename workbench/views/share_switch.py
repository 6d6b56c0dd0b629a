"""The host's switch that shows a run to guests."""

from pathlib import Path
from typing import Any

import panel_material_ui as pmui

from workbench.core.errors import InputError
from workbench.engine.pool import Engine
from workbench.runs.folder import set_shared, shared_folders
from workbench.views.text import Text


class ShareSwitch:
    def __init__(self, engine: Engine, root: Path) -> None:
        self._root, self._guest = root, engine.guest
        self._folder: Path | None = None
        self._switch = pmui.Switch(label="Share with guests", size="small", margin=(2, 4))
        self._switch.param.watch(self._choose, "value")
        self._problem = Text("hint")
        self.controls: list[Any] = [] if engine.guest else [self._switch, self._problem]

    def follow(self, folder: Path | None) -> None:
        """Stands for that run from now on. Only what lies in the runs folder can be shared."""
        if self._guest:
            return
        folder = folder if folder and folder.is_relative_to(self._root) else None
        self._folder = None  # So that setting the switch changes nothing on disk.
        self._switch.param.update(value=folder in shared_folders(self._root), disabled=not folder)
        self._folder = folder

    def _choose(self, event: Any) -> None:
        if self._folder:
            try:
                set_shared(self._root, self._folder, event.new)
                self._problem.show("")
            except InputError as error:
                self._problem.show(str(error))
