"""The one way that text reaches the page. Whatever it holds, it stays text."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Literal, NamedTuple

import panel as pn

from workbench.views.assets import ASSETS

Tone = Literal["pass", "fail", "warn", "open"]

_STYLE = (ASSETS / "text.css").read_text(encoding="utf-8")


class Element(NamedTuple):
    """Made only by `element`, so all text in it is escaped."""

    html: str


def element(tag: str, style: str, *children: "Element | str | None") -> Element:
    inside = (
        c.html if isinstance(c, Element) else escape(str(c)) for c in children if c is not None
    )
    return Element(f'<{tag} class="{escape(style)}">{"".join(inside)}</{tag}>')


class Text:
    def __init__(self, style: str, text: str = "") -> None:
        self._style = style
        # The margin is in the stylesheet, so that an empty one takes no room. Hiding it instead
        # throws in the browser if it has not been drawn yet.
        self._pane = pn.pane.HTML(
            stylesheets=[_STYLE], disable_math=True, sizing_mode="stretch_width", margin=0
        )
        self.show(text)

    def show(self, text: str) -> None:
        self._set(text and f'<div class="{self._style}">{escape(text)}</div>')

    def show_verdict(self, tone: Tone, headline: str, detail: str) -> None:
        words = f"<b>{escape(headline)}</b> {escape(detail)}"
        self._set(f'<div class="{self._style} {tone}">{words}</div>')

    def show_elements(self, *elements: Element) -> None:
        self._set(element("div", self._style, *elements).html if elements else "")

    def show_table(
        self, title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]
    ) -> None:
        def line(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(line("td", row) for row in rows)
        top = f'<table class="{self._style}"><caption>{escape(title)}</caption>'
        self._set(body and f"{top}{line('th', headings)}{body}</table>")

    def _set(self, html: str) -> None:
        self._pane.object = html and f'<div class="margin">{html}</div>'

    def __panel__(self) -> pn.viewable.Viewable:
        return self._pane
