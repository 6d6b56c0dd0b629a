"""Reading HDF5 arrays whose header repeats that of one which h5py has read.

HDF5 takes about 90 µs to open and read an array, however small. If two headers differ only in the
address of the values, the second array needs no more than that address. Anything else is left to
h5py: newer headers, attributes, filters, and several chunks.
"""

import os
import struct
from typing import IO, NamedTuple

import numpy as np

from workbench.formats.stored import Array

# By version: where the sizes of addresses stand, and the base address, which the end's follows.
_SUPERBLOCKS = {
    b"\x89HDF\r\n\x1a\n%c" % version: places
    for version, places in enumerate([(13, 24), (13, 28), (9, 12), (9, 12)])
}
_PREFIX = struct.Struct("<B7xI4x")  # An object header's version, and its messages' size
_MESSAGE = struct.Struct("<HH4x")  # type, size
_LAYOUT = 8
_PLAIN = {0, 1, 3, 4, 5, _LAYOUT}  # Padding, the shape, the type and two of fill values
_CONTIGUOUS, _CHUNKED = b"\3\1", b"\3\2"
_ONLY_LEAF = b"TREE\1\0\1\0" + b"\xff" * 16  # of chunks, with one entry and no siblings
_MOST_HEADER_BYTES, _MOST_ARRAY_BYTES, _MOST_KNOWN = 1024, 1 << 16, 10_000


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    size: int
    leaf: bytes
    """What the index of its one chunk starts with. Empty if it is contiguous."""
    bound: bytes
    """What follows the chunk's address there."""


class Twins:
    """Learns nothing unless the file has 8-byte addresses, from its start to its very end."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._end = file, os.fstat(file.fileno()).st_size
        file.seek(0)
        head = file.read(64)
        sizes, base = _SUPERBLOCKS.get(head[:9], (0, 0))
        bounds = head[base : base + 8], head[base + 16 : base + 24]
        whole = bounds == (bytes(8), self._end.to_bytes(8, "little"))
        self._is_plain = whole and head[sizes : sizes + 2] == b"\x08\x08"
        self._places: dict[str, int] = {}
        self._forms: dict[tuple[bytes, bytes], _Form] = {}

    def learn(self, name: str, address: int, values: Array) -> None:
        """`values` are what h5py read there, without converting them."""
        small = 0 < values.nbytes <= _MOST_ARRAY_BYTES
        if not (self._is_plain and small and len(self._forms) < _MOST_KNOWN):
            return
        header = self._header(address)
        if not (start := _layout_in(header)):
            return
        place, leaf, bound = start + 2, b"", b""
        if header.startswith(_CHUNKED, start):
            place, axes = start + 3, values.ndim + 1
            chunk = struct.pack(f"<{axes}I", *values.shape, values.itemsize)
            if not header.startswith(chunk, place + 8):
                return
            leaf = _ONLY_LEAF + struct.pack("<I", values.nbytes) + bytes(4 + 8 * axes)
            index = int.from_bytes(header[place : place + 8], "little")
            if not (bound := self._bytes(index + len(leaf) + 8, 8 + 8 * axes)):
                return
        elif not header.startswith(_CONTIGUOUS, start):
            return
        self._places[name] = place
        form = _Form(values.shape, values.dtype, values.nbytes, leaf, bound)
        self._forms[header[:place], header[place + 8 :]] = form

    def read(self, name: str, address: int) -> Array | None:
        if (place := self._places.get(name)) is None:
            return None
        header = self._header(address)
        if (form := self._forms.get((header[:place], header[place + 8 :]))) is None:
            return None
        address = int.from_bytes(header[place : place + 8], "little")
        if form.leaf:
            node = self._bytes(address, len(form.leaf) + 8 + len(form.bound))
            if not (node.startswith(form.leaf) and node.endswith(form.bound)):
                return None
            address = int.from_bytes(node[len(form.leaf) :][:8], "little")
        content = self._bytes(address, form.size)
        return np.ndarray(form.shape, form.dtype, content) if content else None

    def _header(self, address: int) -> bytes:
        if not (prefix := self._bytes(address, _PREFIX.size)):
            return b""
        version, size = _PREFIX.unpack(prefix)
        plain = version == 1 and size <= _MOST_HEADER_BYTES
        return prefix + self._file.read(size) if plain else b""

    def _bytes(self, address: int, count: int) -> bytes:
        """Empty unless all are there. An array that was never written has no valid address."""
        if address + count > self._end:
            return b""
        self._file.seek(address)
        content = self._file.read(count)
        return content if len(content) == count else b""


def _layout_in(header: bytes) -> int:
    """Where the layout message's content starts, or 0 if the header is not plain."""
    at, found = _PREFIX.size, 0
    while at + _MESSAGE.size <= len(header):
        kind, size = _MESSAGE.unpack_from(header, at)
        if kind not in _PLAIN:
            return 0
        found = at + _MESSAGE.size if kind == _LAYOUT else found
        at += _MESSAGE.size + size
    return found
