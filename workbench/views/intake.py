"""What the server takes from a browser, whose messages anybody can write."""

import functools
from typing import Any

from bokeh.protocol.exceptions import ProtocolError
from bokeh.protocol.receiver import Receiver

MAX_MESSAGE_BYTES = 10_000_000
"""The longest paste, at four bytes to a character, fits. An upload comes in smaller pieces."""
_MOST_BUFFERS = 16

SET_BY_VISITORS = ("value", "value_input", "value_throttled", "active", "clicks", "dark_theme")
"""Of a Material component. Panel would also take the path of the logo, and send that file."""
_ACCEPTED = (*SET_BY_VISITORS, "disabled", "tags")  # For `put_back`, and to answer a ping.

_consume = Receiver.consume


@functools.cache
def restrict_browsers() -> None:
    Receiver.consume = _consume_what_is_allowed


def put_back(event: Any) -> None:
    """A slow browser may undo the second of two quick changes to `disabled`, and says so."""
    if getattr(event, "attr", None) == "disabled" and event.setter is not None:
        event.model.disabled = not event.new


async def _consume_what_is_allowed(receiver: Any, frame: str | bytes) -> Any:
    """Tornado limits a frame, but Bokeh gathers as many as a message says that it has."""
    if isinstance(frame, bytes) and receiver._partial:
        buffers = receiver._partial.buffers
        size = len(frame) + sum(len(buffer.data) for buffer in buffers)
        if size > MAX_MESSAGE_BYTES or len(buffers) >= _MOST_BUFFERS:
            raise ProtocolError("The message is over the limit on size.")
    message = await _consume(receiver, frame)
    if message and message.msgtype == "PUSH-DOC":
        raise ProtocolError("A browser may not replace the page.")
    if message and message.msgtype == "PATCH-DOC":
        message.content["events"] = list(filter(_is_input, message.content["events"]))
    return message


def _is_input(event: dict[str, Any]) -> bool:
    """The theme's colours for each plot are not, so a download has none of them."""
    return event["kind"] == "MessageSent" or (
        event["kind"] == "ModelChanged" and event["attr"] in _ACCEPTED
    )
