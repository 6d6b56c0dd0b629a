"""The editor's text, which all views of a page share and the browser keeps."""

from workbench.samplers.catalogue import example_source
from workbench.views.common.browser_store import BrowserStore

TEXT_KEY = "kernel-text"
"""editor.js writes this one at each key, so that it also keeps what no server was there to hear."""
_COMPILED_KEY, _EARLIER_KEY = "kernel-compiled", "kernel-earlier"


class Draft:
    """The text in the editor, and the text that was last compiled."""

    def __init__(self) -> None:
        self.text = self.compiled = example_source()
        self.earlier = ""
        """The text that a link, the example or another browser tab has displaced."""
        self.is_restored = False
        self._was_typed_in = False
        self._stored: object = None
        self._kept = "", ""

    def type(self, text: str) -> None:
        self.text, self._was_typed_in = text, True

    def replace(self, text: str) -> None:
        if text != self.text:
            self.earlier = self.earlier if self.text == example_source() else self.text
            self.text = text

    def take_from_link(self, source: str) -> None:
        """Shows a link's kernel. That of a reload is the compiled one, and leaves later edits."""
        if source != self.compiled:
            self.replace(source)
            self.compiled = source

    def follow(self, store: BrowserStore) -> None:
        """Restores what the browser has kept, once it has loaded, and keeps that up to date."""
        if not store.loaded:
            return
        if not self.is_restored:
            self._restore(store)
        if (stored := store.get(TEXT_KEY)) != self._stored:  # Another browser tab has written it.
            self._stored = stored
            self.earlier = self.text if self._was_typed_in else self.earlier
        if (kept := (self.compiled, self.earlier)) != self._kept:
            self._kept = kept
            store.put(_COMPILED_KEY, self.compiled)
            store.put(_EARLIER_KEY, self.earlier or None)

    def _restore(self, store: BrowserStore) -> None:
        self.is_restored, self._stored = True, store.get(TEXT_KEY)
        linked = self.compiled if self.compiled != example_source() else None
        text, compiled, earlier = map(store.get, (TEXT_KEY, _COMPILED_KEY, _EARLIER_KEY))
        self.text = text if isinstance(text, str) else example_source()
        self.compiled = compiled if isinstance(compiled, str) else example_source()
        self.earlier = earlier if isinstance(earlier, str) else ""
        self._kept = self.compiled, self.earlier
        if linked:
            self.take_from_link(linked)
