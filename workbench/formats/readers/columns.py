"""Named columns of numbers, from CSV or JSON, as a log or as an array."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workbench.formats.contents import Contents, Series, words_of
from workbench.formats.stored import in_memory

# The best first: environment steps compare across runs, and iterations do not.
_STEP_NAMES = (
    "total timesteps",
    "timesteps total",
    "num env steps sampled lifetime",
    "num env steps sampled",
    "global step",
    "total env interacts",
    "total steps",
    "env steps",
    "env step",
    "timesteps",
    "timestep",
    "time step",
    "step",
    "steps",
    "frames",
    "frame",
    "training iteration",
    "iteration",
    "iterations",
    "iter",
    "update",
    "epoch",
    "episode",
)


@dataclass(frozen=True)
class Column:
    values: NDArray[np.float64]
    present: NDArray[np.bool_]
    """An empty cell is no point at all, while a written NaN is one."""


def step_name(names: list[str]) -> str | None:
    by_words = {" ".join(words_of(name.rpartition("/")[2])): name for name in reversed(names)}
    return next((by_words[words] for words in _STEP_NAMES if words in by_words), None)


def from_columns(
    kind: str, name: str, columns: dict[str, Column], steps: NDArray[np.float64] | None = None
) -> Contents:
    """Without a column of steps the rows are counted, and it may as well be an array."""
    rows = len(next(iter(columns.values())).values) if columns else 0
    if steps is None and (clock := step_name(list(columns))):
        values = columns[clock].values
        last_known = np.maximum.accumulate(np.where(np.isfinite(values), np.arange(rows), 0))
        steps = values[last_known]
    contents = Contents(kind, is_log=steps is not None or not rows)
    steps = np.arange(rows, dtype=float) if steps is None else steps
    steps = np.where(np.isfinite(steps), steps, 0)
    contents.series = {
        label: Series(steps[column.present], column.values[column.present])
        for label, column in columns.items()
        if column.present.any()
    }
    if contents.series:
        matrix = np.stack([columns[label].values for label in contents.series], axis=1)
        contents.arrays[name] = in_memory(matrix, columns=tuple(contents.series), from_text=True)
    return contents
