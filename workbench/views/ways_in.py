"""The first screen's three ways in: my script, my sampler and my files."""

from collections.abc import Callable
from typing import Any, NamedTuple

import param
from panel.custom import JSComponent

from workbench.views.common.assets import ASSETS
from workbench.views.common.destination import Destination


class Way(NamedTuple):
    """Where a button leads."""

    view: str
    settings: dict[str, str]
    """As a link would give them."""
    control: str
    """The start of the label of the control that gets the focus."""
    explanation: str
    runs_code: bool = True


WAYS = {
    "My script": Way(
        "Debug",
        {"section": "Watched scripts"},
        "Script",
        "Run your training script, and find the line where it goes wrong.",
    ),
    "My sampler": Way(
        "Sampler",
        {"subject": "file"},
        "File",
        "Test whether your function or CUDA kernel draws as it should.",
    ),
    "My files": Way(
        "Debug",
        {"section": "Files"},
        "Upload a file",
        "Inspect tensors, a rollout, a dataset or a log.",
        runs_code=False,
    ),
}
_FOR_GUESTS = "Your own code needs the host's link."


class WaysIn(JSComponent):
    """A row of buttons, each of which calls `enter` with where it leads."""

    ways = param.List([])
    remark = param.String("")

    _esm = (ASSETS / "ways.js").read_text(encoding="utf-8")

    def __init__(self, guest: bool, enter: Callable[[Destination], None]) -> None:
        self._offered = {name: way for name, way in WAYS.items() if not (guest and way.runs_code)}
        self._enter = enter
        super().__init__(  # type: ignore[no-untyped-call]
            ways=[[name, way.explanation, way.control] for name, way in self._offered.items()],
            remark=_FOR_GUESTS * guest,
            css_classes=["ways-in"],
            margin=(6, 10, 0, 10),
        )
        self.on_msg(self._receive)

    def _receive(self, event: Any) -> None:
        if way := self._offered.get(str(event.data)):
            self._enter(Destination(way.view, way.settings))
