"""TFRecord files other than logs: their record count, and the features of each tf.Example."""

import functools
import math
from typing import Any

import numpy as np

from workbench.core.common_checks import CUT_OFF, INF, NAN, SKIPPED
from workbench.core.findings import Finding, Where
from workbench.formats.contents import Contents, Source, optional_library
from workbench.formats.limits import MAX_NAMES, require_at_most
from workbench.formats.readers.tfrecord import RecordReader, is_tfrecord
from workbench.formats.stored import Array

_LISTS = {"bytes_list": "TYPE_BYTES", "float_list": "TYPE_FLOAT", "int64_list": "TYPE_INT64"}
_MOST_REMEMBERED = 20_000


def read_examples(source: Source) -> Contents | None:
    if not is_tfrecord(source):
        return None
    reader, records = FeatureReader(), RecordReader(source.path)
    contents, others, flagged = Contents("TFRecord"), 0, set()
    for number, record in enumerate(records):
        features = reader.read(record)
        others += not features
        for name, values in features.items():
            if name not in flagged and values.dtype.kind == "f" and not np.isfinite(values).all():
                flagged.add(name)
                contents.notes.append(_nonfinite(name, number, values.tolist()))
    contents.data = {"records": records.count, "features": reader.seen()}
    kinds = ((name, facts["type"]) for name, facts in reader.seen().items())
    contents.unread = {name: "bytes" for name, kind in kinds if kind == "bytes_list"}
    if reader.has_sequences:
        contents.unread["feature_lists"] = "of a tf.SequenceExample"
    if others:
        message = f"{others:,} records are not tf.Example, and only counted."
        contents.notes.append(SKIPPED.note(message))
    if records.cut_off:
        message = f"The last record is cut off; {records.count:,} are kept."
        contents.notes.append(CUT_OFF.note(message))
    return contents


class FeatureReader:
    """Decodes tf.Example records. Most features repeat byte for byte, so they are cached."""

    def __init__(self) -> None:
        self._example, self._entry = (_message(name).FromString for name in ("Example", "Entry"))
        self._undecodable = optional_library(
            "google.protobuf.message", "TFRecord files"
        ).DecodeError
        self._known: dict[bytes, tuple[str, Array]] = {}
        self._seen: dict[str, dict[str, Any]] = {}
        self.has_sequences = False

    def read(self, record: bytes) -> dict[str, Array]:
        """Returns the features, if it is a tf.Example. Of bytes, only the count is kept."""
        known = self._known.get
        try:
            example = self._example(record)
            self.has_sequences |= bool(example.feature_lists)
            entries = example.features.entries
            return dict([known(entry) or self._decode(entry) for entry in entries])
        except self._undecodable:
            return {}

    def seen(self) -> dict[str, dict[str, Any]]:
        """Each feature's type, and its least and greatest length."""
        return dict(sorted(self._seen.items()))

    def _decode(self, content: bytes) -> tuple[str, Array]:
        entry = self._entry(content)
        name, feature = entry.name, entry.feature
        kind = next((kind for kind in _LISTS if feature.HasField(kind)), "float_list")
        listed = getattr(feature, kind)
        count = len(listed.values)
        values: Array
        if kind == "float_list":
            listed.DiscardUnknownFields()
            packed = listed.SerializeToString()  # Packed, however they came: the floats end it.
            values = np.frombuffer(packed, "<f4", count, len(packed) - 4 * count)
        else:
            values = (
                np.array(listed.values, np.int64) if kind == "int64_list" else np.zeros(count, bool)
            )
        lengths = self._seen.setdefault(name, {"type": kind, "lengths": [count] * 2})["lengths"]
        lengths[:] = min(lengths[0], count), max(lengths[1], count)
        require_at_most(len(self._seen), MAX_NAMES, "it holds at least {} features")
        if len(self._known) < _MOST_REMEMBERED and len(content) < 512:
            self._known[content] = name, values
        return name, values


def example_bytes(features: dict[str, Array]) -> bytes:
    example, entry_type = _message("Example")(), _message("Entry")
    for name, values in features.items():
        entry = entry_type(name=name)
        listed = entry.feature.float_list if values.dtype.kind == "f" else entry.feature.int64_list
        listed.SetInParent()
        listed.values.extend(np.ravel(values + 0).tolist())  # Adding makes flags whole numbers.
        example.features.entries.append(entry.SerializeToString())
    return bytes(example.SerializeToString())


def _nonfinite(name: str, record: int, values: Any) -> Finding:
    at, value = next((at, value) for at, value in enumerate(values) if not math.isfinite(value))
    return (NAN if math.isnan(value) else INF).finding(
        "warning" if value == -math.inf else "error",  # It may be a masked logit.
        f"{name} is {value}, first at element {at} of record {record:,}.",
        "Look at the code that wrote this record.",
        Where(index=(record, at)),
        {"array": name},
    )


@functools.cache
def _message(name: str) -> Any:
    factory = optional_library("google.protobuf.message_factory", "TFRecord files")
    return factory.GetMessageClass(_declarations().FindMessageTypeByName(name))


@functools.cache
def _declarations() -> Any:
    """tf.Example's wire format, declared here so as not to need TensorFlow."""
    descriptors, pools = (
        optional_library(f"google.protobuf.{name}", "TFRecord files")
        for name in ("descriptor_pb2", "descriptor_pool")
    )
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")

    def declare(name: str, repeated: bool, /, **fields: str) -> None:
        message = file.message_type.add(name=name)
        for number, (field, kind) in enumerate(fields.items(), start=1):
            typed = {"type" if kind.startswith("TYPE_") else "type_name": kind}
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            message.field.add(name=field, number=number, label=label, **typed)

    for name, kind in _LISTS.items():
        declare(name, True, values=kind)
    declare("Feature", False, **{name: f".{name}" for name in _LISTS})
    declare("Entry", False, name="TYPE_STRING", feature=".Feature")
    declare("Features", True, entries="TYPE_BYTES")  # Each is an Entry, left for later.
    declare("Example", False, features=".Features", feature_lists="TYPE_BYTES")
    pool = pools.DescriptorPool()
    pool.Add(file)
    return pool
