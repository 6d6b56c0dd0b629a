"""The one way that text reaches the page. Whatever it holds, it stays text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any, Literal, NamedTuple

import panel as pn
from panel.models.markup import HTML

from workbench.views.assets import ASSETS

Tone = Literal["pass", "fail", "warn", "open"]
Verdict = tuple[Tone, str, str]
"""The colour, the headline and the detail."""

HELP_STYLE = (ASSETS / "help.css").read_text(encoding="utf-8")
_STYLE = (ASSETS / "text.css").read_text(encoding="utf-8") + HELP_STYLE


class Element(NamedTuple):
    """A piece of HTML in which all text is escaped."""

    html: str


def element(tag: str, style: str, *children: "Element | str | None") -> Element:
    inside = (
        c.html if isinstance(c, Element) else escape(str(c)) for c in children if c is not None
    )
    return Element(f'<{tag} class="{escape(style)}">{"".join(inside)}</{tag}>')


def prose(text: str) -> Element:
    """Escapes a message, and shows as code what it marks with backticks."""
    return Element(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", escape(str(text))))


def table(
    title: str,
    headings: Sequence[str],
    rows: Iterable[Sequence[Any]],
    explain: Mapping[str, str] | None = None,
) -> Element | None:
    """Returns a table, or None without rows. `explain` maps a heading to its help sentence."""
    body = [element("tr", "", *(element("td", "", prose(cell)) for cell in row)) for row in rows]
    head = [element("th", "", name, help_mark((explain or {}).get(name, ""))) for name in headings]
    top = element("caption", "", title), element("tr", "", *head) if head else None
    return element("table", "", *top, *body) if body else None


def help_mark(sentence: str) -> Element:
    """A question mark that shows `sentence` under the pointer, or when the keyboard reaches it."""
    words = escape(sentence)
    mark = f'<span class="help" tabindex="0" role="note" aria-label="{words}">'
    return Element(f'{mark}?<span role="tooltip">{words}</span></span>' if sentence else "")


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
        words = f"<b>{escape(headline)}</b> {prose(detail).html}"
        self._set(f'<div class="{self._style} {tone}">{words}</div>')

    def show_elements(self, *elements: Element | None) -> None:
        self._set(element("div", self._style, *elements).html if any(elements) else "")

    def _set(self, html: str) -> None:
        html = html and f'<div class="margin">{html}</div>'
        if html != self._html:
            self._html, self._model.text = html, escape(html)

    def __panel__(self) -> pn.viewable.Viewable:
        return self._pane
