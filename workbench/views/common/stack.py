"""Parts that take turns in one place."""

from typing import Any

import panel as pn


class Stack:
    """Shows some of its parts at a time.

    The others are hidden, not removed: a plot that comes back keeps its old limits for good.
    """

    def __init__(self) -> None:
        self._layout = pn.Column(sizing_mode="stretch_width")
        self._holders: dict[Any, pn.Column] = {}

    def show(self, *parts: Any) -> None:
        """Shows only these parts, in the order in which each was first shown."""
        for part in parts:
            if part not in self._holders:
                self._holders[part] = pn.Column(part, sizing_mode="stretch_width")
                self._layout.append(self._holders[part])
        for part, holder in self._holders.items():
            holder.visible = part in parts

    def forget(self, part: Any) -> None:
        if part in self._holders:
            self._layout.remove(self._holders.pop(part))

    def __panel__(self) -> pn.viewable.Viewable:
        return self._layout
