"""NumPy's .npy and .npz, among them Stable-Baselines3's evaluations.npz."""

import io
import warnings
import zipfile
from typing import IO

import numpy as np
from numpy.lib import format as npy

from workbench.core.errors import InputError
from workbench.formats.contents import Contents, ForeignError, Series, Source, unused_name
from workbench.formats.elements import Element
from workbench.formats.limits import (
    MAX_AXES,
    MAX_IN_MEMORY_BYTES,
    MAX_NAMES,
    require_at_most,
    require_unpackable,
)
from workbench.formats.stored import Array, Stored, by_field, in_file, require_present

MAX_HEADER_BYTES = 100_000


def read_npy(source: Source) -> Contents | None:
    if not source.head.startswith(npy.MAGIC_PREFIX):
        return None
    contents = Contents("NumPy array")
    with source.path.open("rb") as file:
        # np.save may be called again and again on one open file.
        while True:
            shape, element, column_major = _header(file, "it")
            stored = in_file(source.path, file.tell(), shape, element, column_major)
            contents.arrays |= by_field(unused_name(source.path.stem, contents.arrays), stored)
            require_at_most(len(contents.arrays), MAX_NAMES, "it holds at least {} arrays")
            end = file.seek(stored.size * element.width, io.SEEK_CUR)
            if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
                break
            file.seek(end)
    if end < source.size:
        contents.unread[f"the last {source.size - end:,} bytes"] = "beyond the array's shape"
    return contents


def read_npz(source: Source) -> Contents | None:
    if not source.head.startswith(b"PK"):
        return None
    archive = open_archive(source)
    contents = Contents("NumPy archive")
    for member in archive.infolist():
        if member.filename.endswith(".npy"):
            name = unused_name(member.filename.removesuffix(".npy"), contents.arrays)
            contents.arrays |= by_field(name, _member(source, archive, member))
        elif not member.is_dir():
            contents.unread[member.filename] = "no .npy file"
    if not contents.arrays:
        names = ", ".join(archive.namelist()[:8]) or "nothing"
        raise ForeignError(
            f"it is a zip archive without arrays. Unpack it first; it holds {names}."
        )
    contents.series = _evaluations(contents.arrays)
    return contents


def open_archive(source: Source) -> zipfile.ZipFile:
    try:
        archive = source.resources.enter_context(zipfile.ZipFile(source.path))
    except zipfile.BadZipFile as error:
        raise InputError(
            "it starts as a zip archive (.npz or .pt), but is cut off or corrupt."
        ) from error
    require_at_most(len(archive.infolist()), MAX_NAMES, "it holds {} members")
    require_unpackable(sum(member.file_size for member in archive.infolist()), source.size)
    return archive


def _header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], Element, bool]:
    major, minor = npy.read_magic(file)
    if major not in (1, 2, 3) or minor:
        raise InputError(f"{name} is corrupt, or in an unknown version {major}.{minor} of .npy.")
    length = int.from_bytes(file.read(2 if major == 1 else 4), "little")
    require_at_most(length, MAX_HEADER_BYTES, "an array's header has {} bytes")
    # NumPy's public reader of headers takes only Latin-1, and version 3 is in UTF-8.
    text = file.read(length).decode("utf-8" if major == 3 else "latin-1", "replace")
    header = text.encode("latin-1", "backslashreplace")
    whole = io.BytesIO(max(length, len(header)).to_bytes(4, "little") + header)
    try:
        with warnings.catch_warnings(action="ignore"):  # That Python 2 wrote it.
            shape, column_major, dtype = npy.read_array_header_2_0(whole, len(header))
    except MemoryError:  # How Python's parser says that brackets are nested too deeply.
        raise InputError(f"{name} has a corrupt header.") from None
    require_at_most(len(shape), MAX_AXES, "an array has {} axes")
    if dtype.hasobject:
        raise ForeignError(
            f"{name} holds pickled Python objects, and loading those could run code. Save plain "
            "arrays instead, one for each name: np.savez(path, **arrays)."
        )
    require_at_most(dtype.itemsize, MAX_IN_MEMORY_BYTES, "one element takes {} bytes")
    return shape, Element.of(dtype), column_major


def _member(source: Source, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Stored:
    file = source.resources.enter_context(archive.open(member))
    shape, element, column_major = _header(file, member.filename)
    offset = file.tell()
    require_present(shape, element, member.file_size - offset)

    def read(start: int, stop: int) -> Array:
        if file.tell() != offset + start * element.width:
            file.seek(offset + start * element.width)
        content = file.read((stop - start) * element.width)
        require_present((stop - start,), element, len(content))
        return np.ndarray(stop - start, element.storage, content)

    return Stored(shape, element, read, column_major)


def _evaluations(arrays: dict[str, Stored]) -> dict[str, Series] | None:
    """A row of episodes for each evaluation becomes a series of their means."""
    steps = arrays.get("timesteps")
    if steps is None or "results" not in arrays or len(steps.shape) != 1:
        return None
    if not steps.element.is_numeric:
        return None
    return {
        name: Series(
            steps.whole().astype(float), array.whole().reshape(steps.size, -1).mean(1, dtype=float)
        )
        for name, array in arrays.items()
        if array is not steps and array.shape[:1] == steps.shape and array.element.is_numeric
        if 0 < array.size < 10**7
    }
