"""Every use of a private part of Bokeh, Panel or panel-material-ui, each with its reason.

pyproject.toml pins the releases that have these parts, and tests/views/test_private_api.py fails
on one that lacks any. Elsewhere in the views, the only such name is `_esm`, which Panel documents
as the way to give a component its script.
"""

import base64
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import panel as pn
import panel_material_ui as pmui
from bokeh.core.serialization import Serializer
from bokeh.document.events import ColumnDataChangedEvent, DocumentPatchedEvent, ModelChangedEvent
from bokeh.protocol.exceptions import ProtocolError
from bokeh.protocol.messages.patch_doc import patch_doc
from bokeh.protocol.receiver import Receiver
from panel.io.state import set_curdoc
from panel.reactive import Syncable

from workbench.views.common.assets import ASSETS

# The message filter

MAX_MESSAGE_BYTES = 10_000_000
"""The longest paste, at four bytes to a character, fits. An upload comes in smaller pieces."""
_MOST_BUFFERS = 16
_INPUTS = ("value", "value_input", "value_throttled", "active", "clicks", "dark_theme")
_ACCEPTED = (*_INPUTS, "disabled", "tags")  # For `restore_disabled`, and for the heartbeat.

_consume = Receiver.consume


@functools.cache
def install_message_filter() -> None:
    """Makes the server accept only a control's input from a browser, in messages of limited size.

    Anybody can write these messages, and Bokeh has no hook between the socket and the document.
    Unfiltered, a visitor could set the path of the logo, and Panel would send them that file.
    """
    Receiver.consume = _filtered_consume


async def _filtered_consume(receiver: Any, frame: str | bytes) -> Any:
    # Tornado limits a frame, but Bokeh gathers as many as a message says that it has.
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
    """Also drops the colours that the theme gives each plot, so that downloads stay white."""
    return event["kind"] == "MessageSent" or (
        event["kind"] == "ModelChanged" and event["attr"] in _ACCEPTED
    )


def restore_disabled(event: Any) -> None:
    """Reverts a browser's change to `disabled`: a slow one may undo the second of two of ours."""
    if getattr(event, "attr", None) == "disabled" and event.setter is not None:
        event.model.disabled = not event.new


# Clicks and messages


@functools.cache
def lock_deferred_events() -> None:
    """Makes every click and message hold the document's lock, which changing a Bokeh model needs.

    One that arrives within 50 ms of a changed control is deferred, and Panel then runs both
    handlers without the lock. Its public `with_lock` cannot be applied to that method from outside.
    """
    Syncable._event_coroutine = pn.io.with_lock(Syncable._event_coroutine)  # type: ignore[method-assign]


# Batched updates

_INLINE_BYTES = 32_000
"""Up to this size, arrays cost less as text in the message than as two frames each."""


async def send_as_one_message(document: Any, change: Callable[[], None]) -> None:
    """Calls `change`, and sends all that it does to the document as one message.

    This needs a session's sockets, which are private. The public `Document.hold` sends a message
    for each change, and two more frames for each array. `pn.io.hold` does not wait for its writes,
    so a stalled socket would fill memory.
    """
    session, patches = document.session_context.session, []

    def gather(event: Any) -> None:
        if isinstance(event, DocumentPatchedEvent):
            patches.append(event)
        else:
            event.dispatch(session)

    document.remove_on_change(session)
    document.on_change(gather)
    document.hold("combine")
    try:
        with set_curdoc(document):
            change()
    finally:
        document.unhold()
        document.remove_on_change(gather)
        document.on_change_dispatch_to(session)
    if patches and session.connection_count:
        message = _patch_message(document, patches)
        for connection in list(session._subscribed_connections):
            await connection._socket.send_message(message)


def _patch_message(document: Any, events: list[Any]) -> Any:
    """Does what `patch_doc.create` does, but with small arrays inside the message."""
    deferred = any(_array_bytes(event) > _INLINE_BYTES for event in events)
    known, changed = document.models.synced_references, {getattr(e, "model", None) for e in events}
    if changed <= known and all(map(_is_plain_data, events)):
        known = changed  # A serializer would list every model of the page, for every update.
    serializer = Serializer(references=known, deferred=deferred)
    message = patch_doc(patch_doc.create_header(), {}, {"events": serializer.encode(events)})
    message.add_buffers(*serializer.buffers)
    document.models.flush_synced(lambda model: not serializer.has_ref(model))
    return message


def _is_plain_data(event: Any) -> bool:
    """Whether the event names no model but the one that it changes."""
    if isinstance(event, ModelChangedEvent) and event.attr != "data":
        values = event.new if isinstance(event.new, list | tuple) else [event.new]
        return all(isinstance(value, str | int | float | None) for value in values)
    return isinstance(event, ModelChangedEvent | ColumnDataChangedEvent)


def _array_bytes(event: Any) -> int:
    if not isinstance(event, ColumnDataChangedEvent):
        return 0
    columns = event.model.data.values()
    parts = (part for each in columns for part in (each if isinstance(each, list) else [each]))
    return sum(getattr(part, "nbytes", 0) for part in parts)


# Uploads


class ChunkInput(pmui.FileInput):  # type: ignore[misc]
    """An upload button that hands each piece to `receive` as it comes.

    Its parent's handler, which has no public switch, gathers any number of pieces in memory.
    `receive` returns the status that the button is to show, once that is known.
    """

    def __init__(self, receive: Callable[[dict[str, Any]], str], **params: Any) -> None:
        super().__init__(**params)
        self._receive = receive

    def _handle_msg(self, message: dict[str, Any]) -> None:
        if status := self._receive(message):
            self._send_msg({"status": status, "error": "It was not uploaded."})


# Scripts in the browser


def bokeh_script_url() -> str:
    """Returns assets/page/bokeh.js as a data URL, since `panel serve` has no route to our files.

    The script wraps four private methods of BokehJS, and gives the reason for each.
    """
    style, script = ((ASSETS / name).read_text("utf-8") for name in ("page.css", "bokeh.js"))
    script = f"const PAGE_STYLE = {json.dumps(style)}\n{script}"
    return f"data:text/javascript;base64,{base64.b64encode(script.encode()).decode()}"


def ace_url() -> str:
    """Returns the URL of the Ace editor among Panel's files, whose layout is not documented.

    With Panel's own CodeEditor, every visitor would load its half megabyte with the first tab.
    """
    files = Path(pn.__file__).parent / "dist"
    ace = next(files.glob("bundled/aceplot/*/*/ace.js")).relative_to(files)
    return f"{pn.state.rel_path or '.'}/static/extensions/panel/{ace.as_posix()}"
