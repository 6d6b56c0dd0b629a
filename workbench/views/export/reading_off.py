"""Reads the series of a plot or a table off the page, with the names that its reader sees."""

import re
from collections.abc import Iterator
from html import unescape
from typing import Any

import numpy as np
from bokeh.models import HoverTool

from workbench.views.common.plot_data import (
    Column,
    Series,
    as_number,
    declared_series,
    table_series,
    title_of,
)

_HEIGHTS = ("y", "bottom", "y0", "top", "y1")


def plot_series(plot: Any) -> Iterator[Series]:
    """Yields what the legend names, or without one all that is drawn, and then any overlays."""
    drawn = [each for each in plot.renderers if each.visible and hasattr(each, "glyph")]
    declared = {each: own for each in drawn if (own := declared_series(each)) is not None}
    named = {
        renderer: str(getattr(item.label, "value", item.label))
        for legend in plot.legend
        for item in legend.items
        for renderer in item.renderers
    }
    if not named:
        named = {r: r.name or title_of(plot) for r in drawn if r not in declared and _heights(r)}
    title, x_unit, unit = title_of(plot), plot.xaxis[0].axis_label, plot.yaxis[0].axis_label
    saved = {field for renderer in drawn for field in _heights(renderer)}
    for renderer, name in named.items():
        data, fields = renderer.data_source.data, _heights(renderer)
        x, edges = _places(renderer, x_unit)
        ends = [f"{name}, low", f"{name}, high"] if len(fields) == 2 else [name]
        columns = [Column(end, unit, data[field]) for end, field in zip(ends, fields, strict=False)]
        columns = [*columns, *edges] or [Column(name, x_unit, x)]  # An upright line has no height.
        for label, field in _hovered(plot, renderer):
            if field not in saved and data.get(field, x) is not x:
                saved.add(field)
                columns.append(Column(label, label, data[field]))
        if ticks := plot.xaxis[0].major_label_overrides:
            x = [as_number(str(ticks.get(place, place))) for place in x]
        yield Series(title, name, columns, x, x_unit)
    for series in declared.values():
        yield from series


def _fields(renderer: Any, *properties: str) -> list[str]:
    """Returns the columns of the source from which those properties of its glyph come."""
    specs = (getattr(renderer.glyph, name, None) for name in properties)
    fields = (getattr(spec, "field", spec) for spec in specs)
    return [f for f in fields if isinstance(f, str) and f in renderer.data_source.data]


def _heights(renderer: Any) -> list[str]:
    return _fields(renderer, *_HEIGHTS)


def _places(renderer: Any, unit: str) -> tuple[Any, list[Column]]:
    """Returns the positions along the plot and, for a histogram's bins, their edges."""
    data = renderer.data_source.data
    if fields := _fields(renderer, "x", "x0") or ["x"] * ("x" in data):
        return data[fields[0]], []
    if len(edges := [np.asarray(data[f]) for f in _fields(renderer, "left", "right")]) != 2:
        return (), []
    return sum(edges) / 2, [Column("from", unit, edges[0]), Column("to", unit, edges[1])]


def _hovered(plot: Any, renderer: Any) -> Iterator[tuple[str, str]]:
    """Yields the label and the column of each number that the pointer reveals."""
    for tool in plot.tools:
        if isinstance(tool, HoverTool) and renderer in list(tool.renderers):
            for label, tip in tool.tooltips:
                if found := re.fullmatch(r"@(\w+)(\{.*\})?", tip):
                    yield label, found[1]


def tables_in(html: str) -> Iterator[Series]:
    """Yields the rows of each table that `reporting.html.table` made with a title and headings."""
    html = re.sub(r'<span class="help".*?</span></span>', "", html, flags=re.DOTALL)
    for table in _inside("table", html):
        (title,), rows = map(_text, _inside("caption", table) or [""]), _inside("tr", table)
        headings = list(map(_text, _inside("th", table)))
        if title and headings and title != "Not checked":
            cells = (list(map(_text, _inside("td", row))) for row in rows[1:])
            body = ([name, *map(as_number, rest)] for name, *rest in cells)
            yield from table_series(title, [name or title for name in headings[1:]], body)


def _inside(tag: str, html: str) -> list[str]:
    """Text between tags is escaped, and our tables are not nested, so a pattern is enough."""
    return re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", html, re.DOTALL)


def _text(html: str) -> str:
    return unescape(re.sub(r"<[^>]*>", "", html))
