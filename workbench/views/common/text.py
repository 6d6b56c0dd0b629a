"""The one way that text reaches the page. Whatever it holds, it stays text."""

from html import escape

import panel as pn
from panel.models.markup import HTML

from workbench.reporting.html import Element, element, prose, stylesheet, verdict_box
from workbench.reporting.summary import Tone

Verdict = tuple[Tone, str, str]
"""The colour, the headline and the detail."""

HELP_STYLE = stylesheet("help")
_STYLE = stylesheet("text", "help")


class Text:
    """A block of text in the page. `style` is one of the classes of text.css."""

    def __init__(self, style: str, text: str = "") -> None:
        self._style = style
        # The bare model, since `pn.pane.HTML` works out all of its properties at each change.
        # The margin is in the stylesheet, so that an empty one takes no room. Hiding it instead
        # throws in the browser if it has not been drawn yet.
        self._model = HTML(
            stylesheets=[_STYLE], disable_math=True, sizing_mode="stretch_width", margin=0
        )
        self._pane = pn.pane.Bokeh(self._model)
        self._html = ""
        self.show(text)

    def show(self, text: str) -> None:
        words = escape(text) if self._style == "code" else prose(text).html
        self._set(text and f'<div class="{self._style}">{words}</div>')

    def show_verdict(self, tone: Tone, headline: str, detail: str) -> None:
        self._set(verdict_box(tone, headline, detail, self._style).html)

    def show_elements(self, *elements: Element | None) -> None:
        self._set(element("div", self._style, *elements).html if any(elements) else "")

    def set_classes(self, *names: str) -> None:
        self._model.css_classes = list(names)

    def _set(self, html: str) -> None:
        html = html and f'<div class="margin">{html}</div>'
        if html != self._html:
            self._html, self._model.text = html, escape(html)

    def __panel__(self) -> pn.viewable.Viewable:
        return self._pane
