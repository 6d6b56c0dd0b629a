"""What lessons and mysteries share: their choices, their buttons, and their place in the store."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import panel_material_ui as pmui
import param
from panel.custom import JSComponent

from workbench.lessons.parser import UNDECIDED_CHOICE
from workbench.lessons.progress import UNDECIDED
from workbench.views.common.assets import ASSETS
from workbench.views.common.browser_store import browser_store


class Action(NamedTuple):
    """What a button says and does."""

    label: str
    act: Callable[[], None]
    enabled: bool = True


Actions = Mapping[str, Action]
"""By the button's place: `back`, `onward` or `anew`."""


class StepButtons(JSComponent):
    """The buttons that move a learner on. Each screen takes one press.

    A press names the turn in which it was made, so one that was on its way is dropped.
    """

    offer = param.Dict({"turn": 0, "buttons": {}})

    _esm = (ASSETS / "step_buttons.js").read_text(encoding="utf-8")

    def __init__(self) -> None:
        super().__init__(sizing_mode="stretch_width", margin=(6, 8))  # type: ignore[no-untyped-call]
        self._turn, self._pressed = 0, ""
        self.on_msg(self._receive)

    def act(self, actions: Actions) -> None:
        """Acts on a press. Plots made in the press's own handler could arrive after their data."""
        if pressed := self._pressed:
            self._turn, self._pressed = self._turn + 1, ""
            if pressed in actions and actions[pressed].enabled:
                actions[pressed].act()

    def display(self, actions: Actions) -> None:
        buttons = {place: [action.label, action.enabled] for place, action in actions.items()}
        if (offer := {"turn": self._turn, "buttons": buttons}) != self.offer:
            self.offer = offer

    def _receive(self, event: Any) -> None:
        match event.data:
            case {"turn": self._turn, "pressed": str(pressed)} if not self._pressed:
                self._pressed = pressed


def choices_of(labels: list[str]) -> Any:
    """Returns radio buttons whose value is the number of a label, or `UNDECIDED`."""
    small = {"& .MuiTypography-root": {"fontSize": 14}, "& .MuiRadio-root": {"padding": "4px 8px"}}
    return pmui.RadioBoxGroup(
        options={UNDECIDED_CHOICE: UNDECIDED} | {label: at for at, label in enumerate(labels)},
        value=UNDECIDED,
        inline=False,
        margin=(2, 12),
        sx=small,
        sizing_mode="stretch_width",
    )


def key_of(name: str) -> str:
    """Returns the key under which the browser keeps a lesson or a mystery."""
    return f"lessons/{name}"


class Bookmark:
    """What the browser keeps of one lesson or mystery, which several of its tabs may have open."""

    def __init__(self, name: str) -> None:
        self._store, self._key = browser_store(), key_of(name)
        self._seen: Any = None
        self._own: Any = None
        self._follows = False

    def news(self) -> Any:
        """Returns the stored value once, when it has loaded or another tab has changed it."""
        before, self._seen = self._seen, self._store.get(self._key)
        is_new = self._seen != before
        self._follows = is_new and self._own is not None
        return self._seen if is_new else None

    def keep(self, value: Any) -> None:
        """Stores this tab's changes. Following another tab is none, or the two would never rest."""
        if self._store.loaded and value != self._own:
            self._own = value
            if not self._follows:
                self._store.put(self._key, value)
                self._seen = self._store.get(self._key)
