"""Buttons that save one file for each click.

Panel's own download button saves whenever its data changes in any copy of it that the browser has
drawn, so a click may give two files, or none if the file is the same as the last.
"""

import base64
import gzip
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import panel as pn
import panel_material_ui as pmui
from bokeh.models import CustomJS, Spacer

File = tuple[str, bytes]
"""A name and the content."""
Making = Callable[[], File]
"""The slow part of making a file. It runs in another thread, so it must not touch the page."""
Capture = Callable[[bool], Making | None]
"""Takes from the page what a file needs. If told that it may wait, None asks for another try."""

_TURN_MILLISECONDS = 200
_PATIENCE_SECONDS = 30
_MOST_CLICKS = 4
_SAVE = """
const [name, packed] = cb_obj.tags
if (!name) return
const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0))
const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))
const types = {csv: "text/csv", html: "text/html", json: "application/json"}
const type = types[name.split(".").at(-1)] ?? "text/plain"
new Response(stream, {headers: {"Content-Type": type}}).blob().then((file) => {
  const href = URL.createObjectURL(file)
  Object.assign(document.createElement("a"), {href, download: name}).click()
  setTimeout(() => URL.revokeObjectURL(href), 60000)
})
"""

_threads = ThreadPoolExecutor(4, "downloads")


class Saver:
    """Makes buttons, and sends their files to the browser. It must be in the page beside them.

    Clicks are served one after another, with a rest between, so that nobody keeps the server busy.
    """

    def __init__(self) -> None:
        self._carrier = Spacer(name="download", visible=False)
        self._carrier.js_on_change("tags", CustomJS(code=_SAVE))
        self._pane = pn.pane.Bokeh(self._carrier, margin=0, visible=False)
        self._clicks: deque[tuple[Any, Capture, float]] = deque()
        self._making: Future[list[str]] | None = None
        self._is_serving = False

    def button(self, label: str, capture: Capture, **look: Any) -> Any:
        def click(_: object) -> None:
            if len(self._clicks) < _MOST_CLICKS:
                self._clicks.append((button, capture, time.monotonic() + _PATIENCE_SECONDS))
                button.icon = "hourglass_top"
            if not self._is_serving:
                self._is_serving = True
                self._serve_soon()

        button = pmui.Button(
            label=label, icon="download", variant="outlined", size="small", on_click=click, **look
        )
        return button

    def _serve_soon(self) -> None:
        if document := self._carrier.document:
            document.add_timeout_callback(self._serve, _TURN_MILLISECONDS)

    def _serve(self) -> None:
        self._carrier.tags = []
        self._is_serving = bool(self._clicks)
        if not self._is_serving:
            return
        self._serve_soon()
        click = button, capture, deadline = self._clicks.popleft()
        making, self._making = self._making, None
        try:  # A click that raises is not tried again.
            if making and making.done():
                self._carrier.tags = making.result()
                return
            if not making and (make := capture(time.monotonic() < deadline)):
                making = _threads.submit(_packed, make)
            self._making = making
            self._clicks.appendleft(click)
        finally:
            if all(button is not waiting for waiting, _, _ in self._clicks):
                button.icon = "download"

    def __panel__(self) -> pn.viewable.Viewable:
        return self._pane


def _packed(make: Making) -> list[str]:
    name, content = make()
    return [name, base64.b64encode(gzip.compress(content, 1)).decode()]
