"""TFRecord files other than logs: their record count, and the features of each tf.Example."""

import functools
import math
from typing import Any

from workbench.findings import Finding, Where
from workbench.formats.contents import Contents, Source, optional_library
from workbench.formats.limits import MAX_NAMES, require_at_most
from workbench.formats.readers.tfrecord import RecordReader, is_tfrecord

_LISTS = {"bytes_list": "TYPE_BYTES", "float_list": "TYPE_FLOAT", "int64_list": "TYPE_INT64"}


def read_examples(source: Source) -> Contents | None:
    if not is_tfrecord(source):
        return None
    parse, records = _example_type().FromString, RecordReader(source.path)
    undecodable = optional_library("google.protobuf.message", "TFRecord files").DecodeError
    features: dict[str, dict[str, Any]] = {}
    contents, others, flagged = Contents("TFRecord"), 0, set()
    for number, record in enumerate(records):
        try:
            entries = parse(record).features.entries
        except undecodable:
            entries = []
        others += not entries
        for entry in entries:
            kind = next((kind for kind in _LISTS if entry.feature.HasField(kind)), "float_list")
            values = getattr(entry.feature, kind).values
            seen = features.setdefault(entry.name, {"type": kind, "lengths": [len(values)] * 2})
            seen["lengths"] = [
                min(seen["lengths"][0], len(values)),
                max(seen["lengths"][1], len(values)),
            ]
            if (
                kind == "float_list"
                and entry.name not in flagged
                and not math.isfinite(sum(values))
            ):
                flagged.add(entry.name)
                contents.notes.append(_nonfinite(entry.name, number, values))
        require_at_most(len(features), MAX_NAMES, "it holds at least {} features")
    contents.data = {"records": records.count, "features": dict(sorted(features.items()))}
    if others:
        contents.note("file.skipped", f"{others:,} records are not tf.Example, and only counted.")
    if records.cut_off:
        contents.note("file.cut-off", f"The last record is cut off; {records.count:,} are kept.")
    return contents


def _nonfinite(name: str, record: int, values: Any) -> Finding:
    at, value = next((at, value) for at, value in enumerate(values) if not math.isfinite(value))
    return Finding(
        "value.nan" if math.isnan(value) else "value.inf",
        "warning" if value == -math.inf else "error",  # It may be a masked logit.
        f"{name} is {value}, first at element {at} of record {record:,}.",
        "Look at the code that wrote this record.",
        Where(index=(record, at)),
        {"array": name},
    )


@functools.cache
def _example_type() -> Any:
    """tf.Example's wire format, declared here so as not to need TensorFlow."""
    descriptors, pools, factory = (
        optional_library(f"google.protobuf.{name}", "TFRecord files")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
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
    declare("Features", True, entries=".Entry")
    declare("Example", False, features=".Features")
    pool = pools.DescriptorPool()
    pool.Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
