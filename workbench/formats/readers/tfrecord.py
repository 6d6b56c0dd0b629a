"""TFRecord's framing: length, its checksum, data, its checksum."""

import gzip
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c

from workbench.core.errors import InputError
from workbench.formats.contents import Source
from workbench.formats.limits import MAX_IN_MEMORY_BYTES, require_at_most

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_CHUNK_BYTES = 8 << 20
_GZIP = b"\x1f\x8b\x08"


def _checksum(data: bytes) -> int:
    """Returns the CRC-32C, rotated and offset as TFRecord stores it."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def framed(record: bytes) -> bytes:
    header = _HEADER.pack(len(record), _checksum(len(record).to_bytes(8, "little")))
    return header + record + _FOOTER.pack(_checksum(record))


def is_tfrecord(source: Source) -> bool:
    head = source.head
    if head.startswith(_GZIP):
        try:
            head = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head, 64)
        except zlib.error:
            return False
    if len(head) < _HEADER.size or any(head[4:8]) or not any(head[:4]):
        return False
    if head[21:23] == b"\x1a\x0d" and head[23:34] == b"brain.Event":
        return True  # So that a damaged first length is called corrupt.
    return bool(_checksum(head[:8]) == _HEADER.unpack_from(head)[1])


class RecordReader:
    """Iterates over a plain or gzip file's whole records. A later pass gives only the new ones."""

    def __init__(self, path: Path, most_bytes: int = MAX_IN_MEMORY_BYTES) -> None:
        self._path, self._most_bytes = path, most_bytes
        self.offset = 0
        self.count = 0
        self.cut_off = False
        self._gzip_error: Exception | None = None

    def __iter__(self) -> Iterator[bytes]:
        known: dict[bytes, int] = {}  # A log has few distinct headers.
        with self._path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(3).startswith(_GZIP) else raw
            file.seek(self.offset)
            buffer, at = b"", 0
            while chunk := self._read(file, max(_CHUNK_BYTES, len(buffer) - at)):
                buffer, at = buffer[at:] + chunk, 0
                while len(header := buffer[at : at + 12]) == 12:
                    if (length := known.get(header)) is None:
                        length, checksum = _HEADER.unpack(header)
                        if not any(header) and not any(buffer[at:]):  # As a crash leaves them.
                            self.cut_off = True
                            return
                        if _checksum(header[:8]) != checksum:
                            raise self._corrupt()
                        require_at_most(length, self._most_bytes, "a record has {} bytes")
                        known[header] = length
                    end = at + 12 + length
                    if end + 4 > len(buffer):
                        break
                    record = buffer[at + 12 : end]
                    if _checksum(record) != _FOOTER.unpack_from(buffer, end)[0]:
                        raise self._corrupt()
                    at = end + 4
                    self.offset += length + 16
                    self.count += 1
                    yield record
            self.cut_off = at < len(buffer) or isinstance(self._gzip_error, EOFError)
            if self._gzip_error and not isinstance(self._gzip_error, EOFError):
                raise InputError(
                    f"it is corrupt: it cannot be unpacked from record {self.count:,} on "
                    f"({self._gzip_error})."
                )

    def _read(self, file: Any, count: int) -> bytes:
        """Reads in pieces, so that the records before any damage to the compression still count."""
        pieces = []
        try:
            while count > 0 and not self._gzip_error and (piece := file.read1(count)):
                pieces.append(piece)
                count -= len(piece)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self._gzip_error = error
        return b"".join(pieces)

    def _corrupt(self) -> InputError:
        return InputError(
            f"it is corrupt: record {self.count:,}, at byte {self.offset:,}, fails its checksum. "
            f"Its first {self.offset:,} bytes are sound."
        )
