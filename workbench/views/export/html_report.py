"""One HTML file with everything in it: styles, plots, their data, and the code that draws them."""

import base64
import io
import json
import zipfile
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cached_property
from html import escape, unescape
from typing import Any

import panel as pn
from bokeh.embed.util import OutputDocumentFor
from bokeh.models import GridBox, Plot, Row
from bokeh.resources import Resources
from bokeh.themes import Theme
from panel.custom import JSComponent
from panel.layout.base import ListLike
from panel.models.markup import HTML

from workbench import __version__
from workbench.core.credentials import mask, masked
from workbench.core.files import strict_json
from workbench.core.findings import Report
from workbench.engine.pool import Engine
from workbench.formats.text import printable
from workbench.learn.presets import settings_from
from workbench.reporting.html import Element, element, prose, scoped_style, table
from workbench.reporting.results import ODD_DATA
from workbench.runs.record import Record
from workbench.samplers.catalogue import CUDA, LANGUAGES
from workbench.views.common.plot_data import Series, declared_series
from workbench.views.common.validity import WITHHELD
from workbench.views.export.csv_file import CsvFile, csv_file
from workbench.views.export.reading_off import plot_series, tables_in

_UNZIPPED_BYTES = 2_000_000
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

    def __init__(self, title: str, device: str = "", engine: Engine | None = None) -> None:
        """`device` is that of the plots' data. `engine` reads the thinned curves of logs whole."""
        self.title, self._device, self._engine = title, device, engine
        self.series: list[Series] = []
        """The data of all plots and tables that `add_figures` has copied."""
        self.plots: list[Any] = []
        self._roots: list[Any] = []  # Plots, and grids of them
        self._parts: list[Element | None] = [element("h1", "", title)]

    @property
    def has_findings(self) -> bool:
        return any('<div class="findings">' in part.html for part in self._parts if part)

    @property
    def has_data(self) -> bool:
        return any(len(column.values) for each in self.series for column in each.columns)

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
            language = LANGUAGES.get(str(settings.get("language")), LANGUAGES[CUDA])
            heading = f"The kernel's text ({language.editor_file})"
            self.add_section(heading, element("div", "code", mask(str(source))))
        self.add_section("Settings", listed({**settings, "source": ""}))
        self.add_section("Versions", listed(versions))

    def add_json(self, report: Report) -> None:
        text = element("div", "code", strict_json(report.to_dict(), indent=1))
        self.add(element("details", "", element("summary", "", "The whole report, as JSON"), text))

    def csv(self) -> CsvFile:
        return csv_file(self.series, self._device, self._engine)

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
        page = f"{top}<body>{body.html}{self.scripts}</body></html>\n"
        return page.encode(errors="replace")

    def _copied(self, thing: Any, reads_data: bool = True) -> Element | None:
        thing = thing.__panel__() if hasattr(thing, "__panel__") else thing
        if not getattr(thing, "visible", True) or WITHHELD in getattr(thing, "css_classes", ()):
            return None
        if reads_data and (declared := declared_series(thing)) is not None:
            self.series += declared
            reads_data = False
            if isinstance(thing, JSComponent):  # Only its script could draw it.
                return _as_table(declared)
        if isinstance(thing, HTML):  # Only `Text` makes these, and it has escaped what they say.
            self.series += tables_in(unescape(thing.text)) if reads_data else ()
            return Element(unescape(thing.text)) if thing.text else None
        if isinstance(thing, pn.pane.Bokeh):
            return self._copied(thing.object, reads_data)
        if isinstance(thing, Plot | Row) and thing not in self._roots:
            plots = _plots_of(thing)
            if any(map(_has_data, plots)):
                self.plots += plots
                self._roots.append(thing)
                self.series += (each for plot in plots if reads_data for each in plot_series(plot))
                return Element(f'<div class="plot" id="plot-{len(self._roots)}"></div>')
        if not isinstance(thing, ListLike) or _is_side_bar(thing):
            return None
        parts = [copy for part in thing.objects if (copy := self._copied(part, reads_data))]
        return element("div", "row" * isinstance(thing, pn.Row), *parts) if parts else None

    def _data_link(self) -> list[Element]:
        if not self.plots:
            return []
        (content, shortfall), name, kind = self.csv(), "plots.csv", "text/csv"
        if len(content) > _UNZIPPED_BYTES:
            with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr(name, content)
            content, name, kind = packed.getvalue(), "plots.zip", "application/zip"
        link = (
            f'<a download="{name}" href="data:{kind};base64,{base64.b64encode(content).decode()}">'
        )
        return [
            element(
                "p", "", Element(f"{link}Download the plots' data as CSV</a> "), prose(shortfall)
            )
        ]

    @cached_property
    def scripts(self) -> str:
        """The code and the data of the plots, as they are when this is first read."""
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


def device_of_report(report: Report) -> str:
    """Names the hardware that made a report's numbers. It does not matter to those of a file."""
    return "" if report.command == "inspect" else str(report.data.get("hardware") or report.device)


def _as_table(rows: list[Series]) -> Element | None:
    cells = [{column.name: column.values[0] for column in row.columns} for row in rows]
    headings = list(dict.fromkeys(name for row in cells for name in row))
    body = (
        [row.name, *("" if (cell := own.get(name)) is None else cell for name in headings)]
        for row, own in zip(rows, cells, strict=True)
    )
    return element("div", "wide", table(rows[0].title, ["name", *headings], body)) if rows else None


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


def _has_data(plot: Any) -> bool:
    drawn = (each for each in plot.renderers if each.visible and hasattr(each, "data_source"))
    return any(len(values) for each in drawn for values in each.data_source.data.values())
