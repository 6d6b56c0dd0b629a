"""Fortran's unformatted sequential files: each record lies between two copies of its length."""

import struct
from typing import BinaryIO, NamedTuple

import numpy as np

from workbench.core.common_checks import CUT_OFF
from workbench.core.errors import InputError
from workbench.formats.contents import Contents, Source
from workbench.formats.elements import Element
from workbench.formats.limits import MAX_NAMES, require_at_most
from workbench.formats.stored import Array, Stored

MAX_RECORDS = 2_000_000
_LISTED_RECORDS = 100
_MARKERS = tuple(map(struct.Struct, ("<q", ">q", "<i", ">i")))


class Extent(NamedTuple):
    """Where one record's bytes lie in the file."""

    start: int
    length: int
    piece: int
    """A record of over 2 GB lies in pieces of this length, each between markers of its own."""


def read_fortran(source: Source) -> Contents | None:
    with source.path.open("rb") as file:
        for marker in _MARKERS:
            records, problem = _walk(file, source.size, marker)
            # One short record may be chance, in a file of small integers.
            convincing = len(records) > 2 or sum(record.length for record in records) >= 32
            first = source.head[: marker.size]
            constant = source.head.startswith(first * 3)
            if records and records[0].length and not constant and (convincing or not problem):
                break
        else:
            return None
    if problem == "corrupt":
        raise InputError(f"it holds Fortran records, but record {len(records)} is corrupt.")
    contents = Contents("Fortran records", data={"records": len(records)})
    contents.data["byte_order"] = "big" if marker.format[0] == ">" else "little"
    if problem:
        message = f"The last record is cut off; {len(records):,} are kept."
        contents.notes.append(CUT_OFF.note(message))
    groups: dict[str, list[Extent]] = {}
    for number, record in enumerate(records):
        many = len(records) > _LISTED_RECORDS
        name = f"records of {record.length} bytes" if many else f"record {number}"
        groups.setdefault(name, []).append(record)
    require_at_most(len(groups), MAX_NAMES, "it holds records of {} lengths")
    contents.untyped = {
        name: _stacked(source, group, marker.size) for name, group in groups.items()
    }
    return contents


def _walk(file: BinaryIO, size: int, marker: struct.Struct) -> tuple[list[Extent], str]:
    records: list[Extent] = []
    at = pieces = 0
    begun = None
    while at < size:
        if at + marker.size > size:
            return records, "cut off"
        file.seek(at)
        (before,) = marker.unpack(file.read(marker.size))
        if at + (length := abs(before)) + 2 * marker.size > size:
            return records, "cut off"
        file.seek(at + marker.size + length)
        # The first marker is negative if more pieces follow, and the second if others came before.
        (after,) = marker.unpack(file.read(marker.size))
        uneven = begun and (length > begun.piece or 0 > before != -begun.piece)
        if after != (-length if begun else length) or uneven or not (length or records):
            return records, "corrupt"
        start, so_far, piece = begun or (at + marker.size, 0, length)
        begun = Extent(start, so_far + length, piece)
        if before >= 0:
            records.append(begun)
            begun = None
        require_at_most(pieces := pieces + 1, MAX_RECORDS, "it holds at least {} records")
        at += length + 2 * marker.size
    return records, "cut off" if begun else ""


def _stacked(source: Source, records: list[Extent], marker_bytes: int) -> Stored:
    length = records[0].length

    def read(start: int, stop: int) -> Array:
        parts = []
        with source.path.open("rb") as file:
            while start < stop:
                number, within = divmod(start, length)
                first, _, piece = records[number]
                file.seek(first + within + within // piece * 2 * marker_bytes)
                wanted = min(stop - start, length - within, piece - within % piece)
                parts.append(file.read(wanted))
                start += wanted
        return np.frombuffer(b"".join(parts), np.uint8)

    shape = (len(records), length) if len(records) > 1 else (length,)
    return Stored(shape, Element.named("uint8"), read)
