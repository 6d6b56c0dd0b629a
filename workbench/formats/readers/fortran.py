"""Fortran's unformatted sequential files: each record lies between two copies of its length."""

import struct
from typing import BinaryIO

import numpy as np

from workbench.errors import InputError
from workbench.formats.contents import Contents, Source
from workbench.formats.elements import Element
from workbench.formats.limits import MAX_NAMES, require_at_most
from workbench.formats.stored import Array, Stored

MAX_RECORDS = 2_000_000
_LISTED_RECORDS = 100
_MARKERS = tuple(map(struct.Struct, ("<q", ">q", "<i", ">i")))

Extent = tuple[int, int]


def read_fortran(source: Source) -> Contents | None:
    with source.path.open("rb") as file:
        for marker in _MARKERS:
            records, problem = _walk(file, source.size, marker)
            # One short record may be chance, in a file of small integers.
            convincing = len(records) > 2 or sum(length for _, length in records) >= 32
            first = source.head[: marker.size]
            constant = source.head.startswith(first * 3)
            if records and records[0][1] and not constant and (convincing or not problem):
                break
        else:
            return None
    if problem == "corrupt":
        raise InputError(f"it holds Fortran records, but record {len(records)} is corrupt.")
    contents = Contents("Fortran records", data={"records": len(records)})
    contents.data["byte_order"] = "big" if marker.format[0] == ">" else "little"
    if problem:
        contents.note("file.cut-off", f"The last record is cut off; {len(records):,} are kept.")
    groups: dict[str, list[Extent]] = {}
    for number, record in enumerate(records):
        many = len(records) > _LISTED_RECORDS
        name = f"records of {record[1]} bytes" if many else f"record {number}"
        groups.setdefault(name, []).append(record)
    require_at_most(len(groups), MAX_NAMES, "it holds records of {} lengths")
    contents.untyped = {name: _stacked(source, group) for name, group in groups.items()}
    return contents


def _walk(file: BinaryIO, size: int, marker: struct.Struct) -> tuple[list[Extent], str]:
    records: list[Extent] = []
    at = 0
    while at < size:
        if at + marker.size > size:
            return records, "cut off"
        file.seek(at)
        # A negative length marks a piece of a record of over 2 GB.
        length = abs(marker.unpack(file.read(marker.size))[0])
        if at + length + 2 * marker.size > size:
            return records, "cut off"
        file.seek(at + marker.size + length)
        if abs(marker.unpack(file.read(marker.size))[0]) != length or not (length or records):
            return records, "corrupt"
        records.append((at + marker.size, length))
        require_at_most(len(records), MAX_RECORDS, "it holds at least {} records")
        at += length + 2 * marker.size
    return records, ""


def _stacked(source: Source, records: list[Extent]) -> Stored:
    length = records[0][1]

    def read(start: int, stop: int) -> Array:
        pieces = []
        with source.path.open("rb") as file:
            while start < stop:
                number, within = divmod(start, length)
                file.seek(records[number][0] + within)
                wanted = min(stop - start, length - within)
                pieces.append(file.read(wanted))
                start += wanted
        return np.frombuffer(b"".join(pieces), np.uint8)

    shape = (len(records), length) if len(records) > 1 else (length,)
    return Stored(shape, Element.named("uint8"), read)
