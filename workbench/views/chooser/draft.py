"""The editor's text, which all views of a page share and the browser keeps."""

from workbench.samplers.catalogue import CUDA, example_source
from workbench.views.common.browser_store import BrowserStore

TEXT_KEY = "kernel-text"
"""editor.js writes this one at each key, so that it also keeps what no server was there to hear."""
_COMPILED_KEY, _EARLIER_KEY = "kernel-compiled", "kernel-earlier"


class Draft:
    """The editor's text in one language, and the text that was last compiled."""

    def __init__(self, language: str = CUDA) -> None:
        self.language, self.example = language, example_source(language)
        prefix = "" if language == CUDA else f"{language}-"
        self.text_key = prefix + TEXT_KEY
        self._compiled_key, self._earlier_key = prefix + _COMPILED_KEY, prefix + _EARLIER_KEY
        self.text = self.compiled = self.example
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
            self.earlier = self.earlier if self.text == self.example else self.text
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
        if (
            stored := store.get(self.text_key)
        ) != self._stored:  # Another browser tab has written it.
            self._stored = stored
            self.earlier = self.text if self._was_typed_in else self.earlier
        if (kept := (self.compiled, self.earlier)) != self._kept:
            self._kept = kept
            store.put(self._compiled_key, self.compiled)
            store.put(self._earlier_key, self.earlier or None)

    def _restore(self, store: BrowserStore) -> None:
        self.is_restored, self._stored = True, store.get(self.text_key)
        linked = self.compiled if self.compiled != self.example else None
        keys = self.text_key, self._compiled_key, self._earlier_key
        text, compiled, earlier = map(store.get, keys)
        self.text = text if isinstance(text, str) else self.example
        self.compiled = compiled if isinstance(compiled, str) else self.example
        self.earlier = earlier if isinstance(earlier, str) else ""
        self._kept = self.compiled, self.earlier
        if linked:
            self.take_from_link(linked)
