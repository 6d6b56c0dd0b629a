"""One HTML file with everything in it: styles, plots, their data, and the code that draws them."""

import base64
import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from html import escape, unescape
from typing import Any

import panel as pn
from bokeh.embed.util import OutputDocumentFor
from bokeh.models import Plot
from bokeh.resources import Resources
from bokeh.themes import Theme
from panel.layout.base import ListLike
from panel.models.markup import HTML

from workbench import __version__
from workbench.core.credentials import mask, masked
from workbench.formats.exports import csv_bytes
from workbench.formats.text import printable
from workbench.views.assets import ASSETS
from workbench.views.sharing.plot_data import has_data, rows_of
from workbench.views.text import Element, element
from workbench.views.validity import WITHHELD

_STYLE_FILES = ("text.css", "help.css", "sheet.css")
# Whatever a report holds, opening it fetches nothing.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; "
    "img-src data: blob:"
)
_DRAW = """
const sheet = JSON.parse(document.getElementById("plots").textContent)
const root_ids = sheet.roots.map((root) => root.id)
const roots = Object.fromEntries(root_ids.map((id, at) => [id, `plot-${at + 1}`]))
Bokeh.embed.embed_items({sheet}, [{docid: "sheet", roots, root_ids}])
"""


def style() -> str:
    """Nested under one class, so that it leaves a notebook's own page alone."""
    rules = "".join((ASSETS / name).read_text(encoding="utf-8") for name in _STYLE_FILES)
    return f"<style>.workbench-report {{ {rules.replace(':host', '&')} }}</style>"


class Sheet:
    def __init__(self, title: str) -> None:
        self.title = title
        self.plots: list[Any] = []
        self._parts: list[Element | None] = [element("h1", "", title)]

    @property
    def has_cards(self) -> bool:
        return any('<div class="card ' in part.html for part in self._parts if part)

    def add(self, *parts: Element | None) -> None:
        self._parts += parts

    def add_section(self, heading: str, *parts: Element | None) -> None:
        if any(parts):
            self.add(element("h2", "", heading), *parts)

    def add_figures(self, figures: Iterable[Any]) -> None:
        """Plots, texts and layouts of them, as a view has them. Controls are left out."""
        self.add(*map(self._copied, figures))

    def add_provenance(
        self, command: str, settings: Mapping[str, Any], versions: Mapping[str, Any], link: str = ""
    ) -> None:
        def listed(values: Mapping[str, Any]) -> Element | None:
            pairs = [
                (name, value)
                for name, value in masked(dict(values)).items()
                if value not in (None, "", [])
            ]
            cells = [
                element("div", "", element("dt", "", n), element("dd", "", str(v)))
                for n, v in pairs
            ]
            return element("dl", "", *cells) if cells else None

        ways = [element("div", "code", mask(command)) if command else None]
        if link:
            ways += [
                element("p", "", "In the page, add to its address:"),
                element("div", "code", mask(link)),
            ]
        self.add_section("To reproduce it", *ways)
        self.add_section("Settings", listed(settings))
        self.add_section("Versions", listed(versions))

    def csv(self) -> bytes:
        return csv_bytes(rows_of(self.plots))

    def html(self) -> bytes:
        made = (
            f"Made by workbench {__version__} on {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}."
        )
        body = element(
            "main", "workbench-report", *self._parts, *self._data_link(), element("p", "hint", made)
        )
        head = (
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
            '<link rel="icon" href="data:,">'
            f"<title>{escape(printable(self.title))}</title>{style()}"
        )
        top = f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head>'
        page = f"{top}<body>{body.html}{self._scripts()}</body></html>\n"
        return page.encode(errors="replace")

    def _copied(self, thing: Any) -> Element | None:
        thing = thing.__panel__() if hasattr(thing, "__panel__") else thing
        if not getattr(thing, "visible", True) or WITHHELD in getattr(thing, "css_classes", ()):
            return None
        if isinstance(thing, HTML):  # Only `Text` makes these, and it has escaped what they say.
            return Element(unescape(thing.text)) if thing.text else None
        if isinstance(thing, pn.pane.Bokeh):
            return self._copied(thing.object)
        if isinstance(thing, Plot) and has_data(thing) and thing not in self.plots:
            self.plots.append(thing)
            return Element(f'<div class="plot" id="plot-{len(self.plots)}"></div>')
        if not isinstance(thing, ListLike) or is_side_bar(thing):
            return None
        parts = list(filter(None, map(self._copied, thing.objects)))
        return element("div", "row" * isinstance(thing, pn.Row), *parts) if parts else None

    def _data_link(self) -> list[Element]:
        if not self.plots:
            return []
        content = base64.b64encode(self.csv()).decode()
        link = f'<a download="plots.csv" href="data:text/csv;base64,{content}">'
        return [Element(f"<p>{link}Download the plots' data as CSV</a></p>")]

    def _scripts(self) -> str:
        if not self.plots:
            return ""
        # A passing document, so that a live page keeps its plots. No theme, since ours is white.
        with OutputDocumentFor(self.plots, Theme(json={}), always_new=True) as document:
            data = json.dumps(document.to_json(deferred=False)).replace("<", "\\u003c")
        # Only Bokeh's own code: its tags would also link to Panel's.
        codes = Resources(mode="inline", components=["bokeh"]).js_raw
        library = "".join(f"<script>{code}</script>" for code in codes)
        stored = f'<script id="plots" type="application/json">{data}</script>'
        return f"{library}{stored}<script>{_DRAW}</script>"


def is_side_bar(layout: Any) -> bool:
    """The column of controls is the only one with a fixed width."""
    return isinstance(layout, pn.Column) and layout.width is not None
