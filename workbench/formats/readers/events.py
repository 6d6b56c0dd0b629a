"""TensorBoard's event files, from any writer."""

import re
from array import array
from collections import defaultdict
from typing import Any

import numpy as np

from workbench.core.common_checks import CUT_OFF
from workbench.formats.contents import SETTINGS, TEXT, Contents, Series, Source, optional_library
from workbench.formats.elements import Element
from workbench.formats.limits import MAX_NAMES, require_at_most
from workbench.formats.readers.tfrecord import RecordReader, is_tfrecord

# TensorFlow's numbers for its types, with the field that holds a value not stored as bytes.
_TYPES = {
    1: ("float32", "float_val"),
    2: ("float64", "double_val"),
    3: ("int32", "int_val"),
    4: ("uint8", "int_val"),
    5: ("int16", "int_val"),
    6: ("int8", "int_val"),
    9: ("int64", "int64_val"),
    10: ("bool", "bool_val"),
    14: ("bfloat16", "half_val"),
    17: ("uint16", "int_val"),
    19: ("float16", "half_val"),
    22: ("uint32", "uint32_val"),
    23: ("uint64", "uint64_val"),
}
_NOT_SCALARS = {"text": TEXT, "hparams": SETTINGS, "histo": "histogram", "histograms": "histogram"}


class _Events:
    def __init__(self, source: Source) -> None:
        self.head = source.head[:64]
        self.records = RecordReader(source.path)
        self.points: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self.plugins: dict[str, str] = {}
        self.unread: dict[str, str] = {}

    def catch_up(self) -> None:
        event = optional_library("tensorboard.compat.proto.event_pb2", "event files").Event
        parse, points = event.FromString, self.points
        for record in self.records:
            parsed = parse(record)
            for value in parsed.summary.value:
                number = value.simple_value
                if not number and not value.HasField("simple_value"):
                    # TensorFlow names a tag's plugin only beside its first value.
                    if plugin := value.metadata.plugin_data.plugin_name:
                        self.plugins[value.tag] = plugin
                    is_scalar = self.plugins.get(value.tag, "scalars") == "scalars"
                    number = _scalar(value.tensor) if is_scalar else None
                if number is not None:
                    points[value.tag].extend((parsed.step, number))
                else:
                    kind = self.plugins.get(value.tag) or value.WhichOneof("value")
                    self.unread[value.tag] = _NOT_SCALARS.get(kind, "no scalar")
            if len(points) > MAX_NAMES:
                require_at_most(len(points), MAX_NAMES, "it holds at least {} series")


def read_events(source: Source) -> Contents | None:
    # An event starts with its time, step or summary, where a tf.Example starts with its features.
    if not (
        is_tfrecord(source) and re.match(rb"(?s).{12}(\x09|\x10|\x2a|\x1a.brain|$)", source.head)
    ):
        return None
    events = source.memory.get(source.path)
    if not (
        events and source.head.startswith(events.head) and source.size >= events.records.offset
    ):
        events = source.memory[source.path] = _Events(source)
    events.catch_up()
    series = {tag: Series(*np.array(flat).reshape(-1, 2).T) for tag, flat in events.points.items()}
    count = events.records.count
    contents = Contents("TensorBoard events", series=series, is_log=True, data={"records": count})
    contents.unread = dict(events.unread)
    if events.records.cut_off:
        contents.notes.append(CUT_OFF.note(f"The last record is cut off; {count:,} are kept."))
    return contents


def _scalar(tensor: Any) -> float | None:
    """TensorFlow 2 and torch's `new_style` write a scalar as a tensor of one element."""
    if tensor.dtype not in _TYPES or any(axis.size != 1 for axis in tensor.tensor_shape.dim):
        return None
    name, field = _TYPES[tensor.dtype]
    listed = getattr(tensor, field)
    if listed and field != "half_val":
        return float(listed[0])
    element = Element.named(name)
    content = (listed[0] & 0xFFFF).to_bytes(2, "little") if listed else tensor.tensor_content
    return float(element.values(element.from_bytes(content[:8].ljust(8, b"\0")))[0])
