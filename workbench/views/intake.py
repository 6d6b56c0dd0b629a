"""What the server takes from a browser, whose messages anybody can write."""

import functools
from typing import Any

from bokeh.protocol.exceptions import ProtocolError
from bokeh.protocol.receiver import Receiver
from panel_material_ui.base import MaterialComponent

MAX_MESSAGE_BYTES = 10_000_000
"""The longest paste, at four bytes to a character, fits. An upload comes in smaller pieces."""
_MOST_BUFFERS = 16

SET_BY_VISITORS = ("value", "value_input", "value_throttled", "active", "clicks", "dark_theme")
"""Panel would take any other too: a menu's options, or the path of the logo, which it opens."""


@functools.cache
def restrict_browsers() -> None:
    offered, consume = MaterialComponent._linked_properties.fget, Receiver.consume

    def linked(component: Any) -> tuple[str, ...]:
        return tuple(name for name in offered(component) if name in SET_BY_VISITORS)

    async def consume_within_limits(receiver: Any, frame: str | bytes) -> Any:
        """Tornado limits a frame, but Bokeh gathers as many as a message says that it has."""
        buffers = receiver._partial.buffers if receiver._partial else []
        if isinstance(frame, bytes):
            size = len(frame) + sum(len(buffer.data) for buffer in buffers)
            if size > MAX_MESSAGE_BYTES or len(buffers) >= _MOST_BUFFERS:
                raise ProtocolError("The message is over the limit on size.")
        return await consume(receiver, frame)

    MaterialComponent._linked_properties = property(linked)
    Receiver.consume = consume_within_limits
