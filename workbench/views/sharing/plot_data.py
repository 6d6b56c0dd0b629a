"""The numbers behind any plots, as one table."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

HEADINGS = ("plot", "series", "row", "column", "value")


def rows_of(plots: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """One value a row, since a plot's series differ in their columns and lengths."""
    yield HEADINGS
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


def has_data(plot: Any) -> bool:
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
