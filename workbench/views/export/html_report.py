"""One HTML file with everything in it: styles, plots, their data, and the code that draws them."""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from html import escape, unescape
from typing import Any

import numpy as np
import panel as pn
from bokeh.embed.util import OutputDocumentFor
from bokeh.models import GridBox, Plot, Row
from bokeh.resources import Resources
from bokeh.themes import Theme
from panel.layout.base import ListLike
from panel.models.markup import HTML

from workbench import __version__
from workbench.core.credentials import mask, masked
from workbench.core.files import strict_json
from workbench.core.findings import Report
from workbench.formats.exports import csv_bytes
from workbench.formats.text import printable
from workbench.learn.presets import settings_from
from workbench.reporting.html import Element, element, scoped_style
from workbench.reporting.results import ODD_DATA
from workbench.runs.record import Record
from workbench.samplers.catalogue import EDITOR_FILE
from workbench.views.common.validity import WITHHELD

_CSV_HEADINGS = ("plot", "series", "row", "column", "value")
# Whatever a report holds, opening it fetches nothing.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; "
    "img-src data: blob:"
)
_DRAW = """
const plots = JSON.parse(document.getElementById("plots").textContent)
const root_ids = plots.roots.map((root) => root.id)
const roots = Object.fromEntries(root_ids.map((id, at) => [id, `plot-${at + 1}`]))
Bokeh.embed.embed_items({plots}, [{docid: "plots", roots, root_ids}])
"""


class HtmlReport:
    """An HTML file that is put together from texts and plots. It opens offline."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.plots: list[Any] = []
        self._roots: list[Any] = []  # Plots, and grids of them
        self._parts: list[Element | None] = [element("h1", "", title)]

    @property
    def has_findings(self) -> bool:
        return any('<div class="findings">' in part.html for part in self._parts if part)

    def add(self, *parts: Element | None) -> None:
        self._parts += parts

    def add_section(self, heading: str, *parts: Element | None) -> None:
        if any(parts):
            self.add(element("h2", "", heading), *parts)

    def add_figures(self, figures: Iterable[Any]) -> None:
        """Copies plots, texts and layouts of them, as a view has them. Controls are left out."""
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
        if source := settings.get("source"):
            heading = f"The kernel's text ({EDITOR_FILE})"
            self.add_section(heading, element("div", "code", mask(str(source))))
        self.add_section("Settings", listed({**settings, "source": ""}))
        self.add_section("Versions", listed(versions))

    def add_json(self, report: Report) -> None:
        text = element("div", "code", strict_json(report.to_dict(), indent=1))
        self.add(element("details", "", element("summary", "", "The whole report, as JSON"), text))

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
            f"<title>{escape(printable(self.title))}</title>{scoped_style()}"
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
        if isinstance(thing, Plot | Row) and thing not in self._roots:
            plots = _plots_of(thing)
            if any(map(_has_data, plots)):
                self.plots += plots
                self._roots.append(thing)
                return Element(f'<div class="plot" id="plot-{len(self._roots)}"></div>')
        if not isinstance(thing, ListLike) or _is_side_bar(thing):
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
        # A temporary document, so that a live page keeps its plots. No theme, since ours is white.
        with OutputDocumentFor(self._roots, Theme(json={}), always_new=True) as document:
            data = json.dumps(document.to_json(deferred=False)).replace("<", "\\u003c")
        # Only Bokeh's own code: its tags would also link to Panel's.
        codes = Resources(mode="inline", components=["bokeh"]).js_raw
        library = "".join(f"<script>{code}</script>" for code in codes)
        stored = f'<script id="plots" type="application/json">{data}</script>'
        return f"{library}{stored}<script>{_DRAW}</script>"


def command_of(record: Record) -> str:
    """Returns the command that repeats a record, or "" if there is none."""
    if record.command or record.report.command != "train" or not record.settings:
        return record.command
    try:
        return settings_from(record.settings).command_line()
    except ODD_DATA:  # They are another version's settings. They are still listed.
        return ""


def _plots_of(root: Any) -> list[Any]:
    """Returns a single plot, or the plots of a row that holds a grid and its toolbar."""
    if isinstance(root, Plot):
        return [root]
    return [
        cell[0] for grid in root.children if isinstance(grid, GridBox) for cell in grid.children
    ]


def _is_side_bar(layout: Any) -> bool:
    """Whether this is the column of controls, the only one with a fixed width."""
    return isinstance(layout, pn.Column) and layout.width is not None


def rows_of(plots: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """Yields the plots' numbers, one to a row, since series differ in their columns and lengths."""
    yield _CSV_HEADINGS
    for plot in plots:
        title = next(iter(plot.title.tags), plot.title.text)
        labels: dict[Any, list[str]] = {}
        for item in (item for legend in plot.legend for item in legend.items):
            for renderer in item.renderers:
                labels.setdefault(renderer.data_source, []).append(_label(item))
        for number, source in enumerate(_sources(plot), 1):
            series = ", ".join(filter(None, labels.get(source, []))) or str(number)
            for column, values in source.data.items():
                for row, name, value in _cells(column, values):
                    yield title, series, row, name, value


def _has_data(plot: Any) -> bool:
    return any(len(values) for source in _sources(plot) for values in source.data.values())


def _sources(plot: Any) -> Iterable[Any]:
    drawn = (each for each in plot.renderers if each.visible and hasattr(each, "data_source"))
    return dict.fromkeys(renderer.data_source for renderer in drawn)


def _label(item: Any) -> str:
    label = item.label
    return str(
        label.get("value", "") if isinstance(label, dict) else getattr(label, "value", label)
    )


def _cells(column: str, values: Any) -> Iterator[tuple[int, str, Any]]:
    for position, value in enumerate(values.tolist() if isinstance(values, np.ndarray) else values):
        if not isinstance(value, list | tuple | np.ndarray):
            yield position, column, value.item() if isinstance(value, np.generic) else value
        elif np.ndim(value) == 2:  # a heat map
            for row, line in enumerate(np.asarray(value).tolist()):
                yield from ((row, f"{column}[{at}]", cell) for at, cell in enumerate(line))
        else:  # one of several lines
            line = np.asarray(value).tolist()
            yield from ((row, f"{column}[{position}]", cell) for row, cell in enumerate(line))
