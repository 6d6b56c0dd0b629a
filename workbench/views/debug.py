"""The Debug tab: one section for each way of bringing your own work."""

from collections.abc import Callable
from typing import Any, Protocol

import panel as pn
import panel_material_ui as pmui

from workbench.engine.pool import Engine
from workbench.runs.record import Record
from workbench.views.env_section import EnvSection
from workbench.views.file_section import FileSection
from workbench.views.sharing.buttons import record_of_view
from workbench.views.stack import Stack
from workbench.views.watched import WatchedSection


class View(Protocol):
    def refresh(self) -> None: ...
    def close(self) -> None: ...
    def __panel__(self) -> Any: ...


SECTIONS: dict[str, Callable[[Engine], View]] = {
    "Watched scripts": WatchedSection,
    "Files": FileSection,
    "Environments": EnvSection,
}


class DebugView:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._opened: dict[str, View] = {}
        self._choice = pmui.RadioButtonGroup(
            options=list(SECTIONS), size="small", margin=(4, 10, 6, 10), width=480
        )
        self._holder = Stack()

    @property
    def linked(self) -> dict[str, Any]:
        section = self._opened.get(str(self._choice.value))
        return {"section": self._choice, **getattr(section, "linked", {})}

    def record(self) -> Record | None:
        return record_of_view(self._opened.get(str(self._choice.value)))

    def refresh(self) -> None:
        name = str(self._choice.value)
        if name not in self._opened:
            self._opened[name] = SECTIONS[name](self._engine)
        self._opened[name].refresh()
        self._holder.show(self._opened[name])

    def close(self) -> None:
        for section in self._opened.values():
            section.close()

    def __panel__(self) -> pn.viewable.Viewable:
        return pn.Column(self._choice, self._holder, sizing_mode="stretch_width")
