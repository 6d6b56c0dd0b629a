"""Writing numbers for other programs: spreadsheets, and TensorBoard."""

import csv
import functools
import io
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from workbench.formats.contents import optional_library
from workbench.formats.readers.tfrecord import framed
from workbench.formats.text import printable

_FLOAT32_MAX = 3.4028234e38


@functools.lru_cache(256)  # Names and units come again in every row.
def as_text_cell(text: str) -> str:
    """Puts a ' in front of text that a spreadsheet would run as a formula."""
    return re.sub(r"^(?=\s*[-=+@])", "'", printable(text))


def csv_bytes(rows: Iterable[Sequence[Any]]) -> bytes:
    """Returns a CSV file with a byte order mark, without which Excel misreads UTF-8."""

    def cell(value: Any) -> Any:
        if isinstance(value, float) and not math.isfinite(value):
            value = str(value)
        return as_text_cell(value) if isinstance(value, str) else value

    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(cell, row) for row in rows)
    return text.getvalue().encode("utf-8-sig")


def event_bytes(points: Iterable[tuple[str, float, float]], wall_time: float) -> bytes:
    """Returns a TensorBoard event file of names, steps and values, the last as float32."""
    new_event = optional_library("tensorboard.compat.proto.event_pb2", "event files").Event
    records = [new_event(wall_time=wall_time, file_version="brain.Event:2").SerializeToString()]
    for step, same in itertools.groupby(points, lambda point: point[1]):
        if abs(step) < 2**63:
            event = new_event(wall_time=wall_time, step=int(step))
            for name, _, value in same:
                value = value * math.inf if abs(value) > _FLOAT32_MAX else value
                event.summary.value.add(tag=printable(name), simple_value=value)
            records.append(event.SerializeToString())
    return b"".join(map(framed, records))
