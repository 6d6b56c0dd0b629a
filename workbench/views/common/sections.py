"""A tab that has several sections, of which it shows one at a time."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import panel as pn
import panel_material_ui as pmui

from workbench.engine.pool import Engine
from workbench.views.common.stack import Stack
from workbench.views.common.text import Text

SECTION = "section"
"""The choice's name in a link."""


class View(Protocol):
    """What the page needs from each tab, and a tab from each of its sections."""

    def refresh(self) -> None: ...
    def close(self) -> None: ...
    def __panel__(self) -> Any: ...


class Section(NamedTuple):
    """How to build a section, and what it is for."""

    build: Callable[[Engine], View]
    purpose: str


class Sections:
    """Builds each section when it is first chosen. Its link is that of the one in front."""

    sections: ClassVar[dict[str, Section]]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._opened: dict[str, View] = {}
        self._choice = pmui.RadioButtonGroup(
            options=list(self.sections), size="small", margin=(4, 10, 6, 10), width=480
        )
        self._holder, self._purpose = Stack(), Text("hint")

    @property
    def front(self) -> View | None:
        return self._opened.get(str(self._choice.value))

    @property
    def linked(self) -> dict[str, Any]:
        return {SECTION: self._choice, **getattr(self.front, "linked", {})}

    @property
    def form(self) -> Any:
        return getattr(self.front, "form", None)

    @property
    def resumes_after_reload(self) -> bool:
        return getattr(self.front, "resumes_after_reload", False)

    def refresh(self) -> None:
        name = str(self._choice.value)
        if name not in self._opened:
            self._opened[name] = self.sections[name].build(self._engine)
        self._opened[name].refresh()
        self._holder.show(self._opened[name])
        self._purpose.show(self.sections[name].purpose)

    def close(self) -> None:
        for section in self._opened.values():
            section.close()

    def __panel__(self) -> pn.viewable.Viewable:
        top = pn.Row(
            self._choice,
            self._purpose,
            sizing_mode="stretch_width",
            styles={"align-items": "center"},
        )
        return pn.Column(top, self._holder, sizing_mode="stretch_width")


def in_front(view: Any) -> Any:
    """Gives the section that a view shows, or the view itself if it has none."""
    return view.front if isinstance(view, Sections) else view
