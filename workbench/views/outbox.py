"""Sends all that one refresh changes as one message, which is what lets a class share a core.

Bokeh would make a message of each change, list the whole page for each, and write two more frames
for every array. This uses its private parts: the held events, and a session's connections.
"""

import base64
import gzip
from collections.abc import Callable
from typing import Any

from bokeh.core.serialization import Serializer
from bokeh.document.events import ColumnDataChangedEvent, DocumentPatchedEvent, ModelChangedEvent
from bokeh.protocol.messages.patch_doc import patch_doc
from panel.io.state import set_curdoc

_INLINE_BYTES = 4096


class _SmallArraysInline(Serializer):  # type: ignore[misc]
    def _encode_bytes(self, content: bytes | memoryview) -> Any:
        if memoryview(content).nbytes > _INLINE_BYTES:
            return super()._encode_bytes(content)
        packed = gzip.compress(content, compresslevel=0, mtime=0)  # The browser expects gzip.
        return {"type": "bytes", "data": base64.b64encode(packed).decode()}


async def in_one_message(document: Any, change: Callable[[bool], None]) -> None:
    """`change` is told whether a browser is connected.

    Not pn.io.hold, which does not wait for its writes: a stalled socket would fill memory.
    """
    callbacks = document.callbacks
    connections = list(document.session_context.session._subscribed_connections)
    with set_curdoc(document):
        document.hold("combine")
        try:
            change(bool(connections))
            held = callbacks._held_events
            patches = [event for event in held if isinstance(event, DocumentPatchedEvent)]
            callbacks._held_events = [e for e in held if not isinstance(e, DocumentPatchedEvent)]
            message = _message(document, patches) if patches and connections else None
            for event in patches:  # The models' own listeners, which `unhold` would have called.
                if event.callback_invoker:
                    event.callback_invoker()
        finally:
            document.unhold()
    for connection in connections if message else ():
        await connection._socket.send_message(message)


def _message(document: Any, events: list[Any]) -> Any:
    if document.models._new_models or not all(map(_is_plain_data, events)):
        return patch_doc.create(events)
    serializer = _SmallArraysInline(references={event.model for event in events})
    message = patch_doc(patch_doc.create_header(), {}, {"events": serializer.encode(events)})
    message.add_buffers(*serializer.buffers)
    return message


def _is_plain_data(event: Any) -> bool:
    """It names no model but its own."""
    if isinstance(event, ModelChangedEvent) and event.attr != "data":
        values = event.new if isinstance(event.new, list | tuple) else [event.new]
        return all(isinstance(value, str | int | float | None) for value in values)
    return isinstance(event, ModelChangedEvent | ColumnDataChangedEvent)
