"""NumPy's .npy and .npz, among them Stable-Baselines3's evaluations.npz."""

import io
import mmap
import warnings
import zipfile
from typing import IO, Any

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
from workbench.formats.readers import pickles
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
            name, start = unused_name(source.path.stem, contents.arrays), file.tell()
            if element.storage.hasobject:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                    mapped.seek(start)
                    _add_objects(contents, name, mapped, source.size - start)
                    length = mapped.tell() - start
            else:
                stored = in_file(source.path, start, shape, element, column_major)
                contents.arrays |= by_field(name, stored)
                length = stored.size * element.width
            require_at_most(len(contents.arrays), MAX_NAMES, "it holds at least {} arrays")
            end = file.seek(start + length)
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
    if not any(name.endswith(".npy") for name in archive.namelist()):
        names = ", ".join(archive.namelist()[:8]) or "nothing"
        raise ForeignError(
            f"it is a zip archive without arrays. Unpack it first; it holds {names}."
        )
    contents = Contents("NumPy archive")
    for member in archive.infolist():
        if member.filename.endswith(".npy"):
            _add_member(contents, source.resources.enter_context(archive.open(member)), member)
        elif not member.is_dir():
            contents.unread[member.filename] = "no .npy file"
    contents.series = _evaluations(contents.arrays)
    return contents


def open_archive(source: Source) -> zipfile.ZipFile:
    try:
        archive = source.resources.enter_context(zipfile.ZipFile(source.path))
    except zipfile.BadZipFile as error:
        raise InputError(
            "it starts as a zip archive (.npz, .pt or .xlsx), but is cut off or corrupt."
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
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That Python 2 wrote it.
            shape, column_major, dtype = npy.read_array_header_2_0(whole, len(header))
    except MemoryError:  # How Python's parser says that brackets are nested too deeply.
        raise InputError(f"{name} has a corrupt header.") from None
    require_at_most(len(shape), MAX_AXES, "an array has {} axes")
    require_at_most(dtype.itemsize, MAX_IN_MEMORY_BYTES, "one element takes {} bytes")
    return shape, Element.of(dtype), column_major


def _add_objects(contents: Contents, name: str, file: Any, size: int) -> None:
    """Adds the numbers in an array of objects, which is a pickle of at most `size` bytes."""
    require_at_most(size, MAX_IN_MEMORY_BYTES, "its pickled objects have {} bytes")
    pickles.add_arrays(contents, {name: pickles.load(file)}, name, size)


def _add_member(contents: Contents, file: IO[bytes], member: zipfile.ZipInfo) -> None:
    name = unused_name(member.filename.removesuffix(".npy"), contents.arrays)
    shape, element, column_major = _header(file, member.filename)
    offset = file.tell()
    if element.storage.hasobject:
        if member.file_size > MAX_IN_MEMORY_BYTES:
            contents.unread[name] = f"pickled objects of over {MAX_IN_MEMORY_BYTES:,} bytes"
        else:
            _add_objects(contents, name, io.BytesIO(file.read()), member.file_size)
        return
    require_present(shape, element, member.file_size - offset)

    def read(start: int, stop: int) -> Array:
        if file.tell() != offset + start * element.width:
            file.seek(offset + start * element.width)
        content = file.read((stop - start) * element.width)
        require_present((stop - start,), element, len(content))
        return np.asarray(np.ndarray(stop - start, element.storage, content))

    contents.arrays |= by_field(name, Stored(shape, element, read, column_major))


def _evaluations(arrays: dict[str, Stored]) -> dict[str, Series] | None:
    """Turns Stable-Baselines3's row of episodes for each evaluation into a series of means."""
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
