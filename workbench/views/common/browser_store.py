"""Small values that the browser keeps, so that they outlast a reload and a restart of the server.

A view calls `browser_store()`, waits in its `refresh` until the store is `loaded`, and then uses
`get` and `put`. What `get` returns is the visitor's input: check it as you would a link.
"""

import json
import weakref
from typing import Any

import panel as pn
from bokeh.models import CustomJS, Spacer

from workbench.views.common.assets import ASSETS

MAX_STORED_KEYS, MAX_STORED_CHARACTERS = 500, 2_000_000
"""Of all values together, as JSON. That much fits into one message from the browser."""

_SCRIPT = (ASSETS / "store.js").read_text(encoding="utf-8")
_stores: "weakref.WeakValueDictionary[int, BrowserStore]" = weakref.WeakValueDictionary()
"""By the `id` of the page's document, which must not be kept alive."""


class BrowserStore:
    """One page's copy of the browser's localStorage, whose values are anything that JSON holds.

    Each key is written on its own, and only by `put`, so two tabs do not wipe each other's values.
    What another tab puts arrives here too.
    """

    def __init__(self) -> None:
        self.loaded = False
        """Whether the browser has given its values, which it does just after the page loads."""
        self.works = True
        """False if the browser's storage is blocked or full. Values then last until a reload."""
        self.changes = 0
        """Rises whenever a value, or `works`, may have changed."""
        self._texts: dict[str, str] = {}
        self._unsent: dict[str, str | None] = {}
        self._writes = Spacer(name="writes", tags=[0, []], visible=False)
        self._stored = Spacer(name="stored")
        self._stored.on_change("tags", self._receive)
        arguments = {"stored": self._stored, "limit": MAX_STORED_CHARACTERS}
        self._script = CustomJS(args=arguments, code=_SCRIPT)
        self._writes.js_on_change("tags", self._script)

    def serve(self, document: Any) -> None:
        """Makes this the store that the views of `document` find."""
        _stores[id(document)] = self
        document.js_on_event("document_ready", self._script)

    def get(self, key: str) -> Any:
        """Returns the value under `key`, or None if there is none or it is damaged."""
        try:
            return json.loads(self._texts.get(key, "null"))
        except (ValueError, RecursionError):
            return None

    def put(self, key: str, value: Any) -> None:
        """Keeps `value` under `key`. None removes it. An unchanged value costs no message."""
        text = None if value is None else json.dumps(value)
        if text != self._texts.get(key):
            if self._keep(key, text):
                self._unsent[key] = text
            else:
                self.works = False

    def send(self) -> None:
        """Sends what has been put. Call it once for each message, which holds one change only."""
        if self.loaded and self._unsent:
            self._writes.tags = [self._writes.tags[0] + 1, [*map(list, self._unsent.items())]]
            self._unsent = {}

    def _keep(self, key: str, text: str | None) -> bool:
        """Changes the copy, and says whether there was room."""
        self.changes += 1
        texts = {name: kept for name, kept in self._texts.items() if name != key}
        if text is not None:
            texts[key] = text
        size = sum(map(len, [*texts, *texts.values()]))
        if fits := len(texts) <= MAX_STORED_KEYS and size <= MAX_STORED_CHARACTERS:
            self._texts = texts
        return fits

    def _receive(self, attr: str, old: Any, new: Any) -> None:
        match new:
            case [bool(works), list(entries)]:
                self.loaded, self.works, self.changes = True, works, self.changes + 1
                for entry in entries[:MAX_STORED_KEYS]:
                    match entry:
                        case [str(key), str() | None as text] if key not in self._unsent:
                            self._keep(key, text)

    def __panel__(self) -> pn.viewable.Viewable:
        return pn.pane.Bokeh(self._writes, margin=0)


def browser_store() -> BrowserStore:
    """Returns the store of the page that is being served. Outside a page, it is a new one."""
    return _stores.get(id(pn.state.curdoc)) or BrowserStore()
