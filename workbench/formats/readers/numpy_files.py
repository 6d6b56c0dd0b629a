"""NumPy's .npy and .npz, among them Stable-Baselines3's evaluations.npz."""

import zipfile
from dataclasses import replace
from typing import IO

import numpy as np
from numpy.lib import format as npy

from workbench.errors import InputError
from workbench.formats.contents import Contents, Series, Source, unused_name
from workbench.formats.elements import Element
from workbench.formats.limits import (
    MAX_IN_MEMORY_BYTES,
    MAX_NAMES,
    require_at_most,
    require_unpackable,
)
from workbench.formats.stored import Array, Stored, in_file, require_present


def read_npy(source: Source) -> Contents | None:
    if not source.head.startswith(npy.MAGIC_PREFIX):
        return None
    with source.path.open("rb") as file:
        shape, element, column_major = _header(file, "it")
        stored = in_file(source.path, file.tell(), shape, element, column_major)
    return Contents("NumPy array", _by_field(source.path.stem, stored))


def read_npz(source: Source) -> Contents | None:
    if not source.head.startswith(b"PK"):
        return None
    archive = open_archive(source)
    contents = Contents("NumPy archive")
    for member in archive.infolist():
        if member.filename.endswith(".npy"):
            name = unused_name(member.filename.removesuffix(".npy"), contents.arrays)
            contents.arrays |= _by_field(name, _member(source, archive, member))
    if not contents.arrays:
        names = ", ".join(archive.namelist()[:8]) or "nothing"
        raise InputError(f"it is a zip archive without arrays. Unpack it first; it holds {names}.")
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
    old = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
    shape, column_major, dtype = read(file)
    if dtype.hasobject:
        raise InputError(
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
        length = (stop - start) * element.width
        return np.frombuffer(file.read(length), element.storage, stop - start)

    return Stored(shape, element, read, column_major)


def _by_field(name: str, stored: Stored) -> dict[str, Stored]:
    """Each field of a structured array is an array of its own."""
    fields = stored.element.storage.fields
    if not fields or (stored.column_major and any(f[0].shape for f in fields.values())):
        return {name: stored}
    found: dict[str, Stored] = {}
    for field, (dtype, *_) in fields.items():
        each = dtype.itemsize // max(dtype.base.itemsize, 1)

        def read(start: int, stop: int, field: str = field, each: int = each) -> Array:
            records = stored.read(start // each, -(-stop // each))
            return records[field].ravel()[start % each :][: stop - start]

        part = replace(
            stored, shape=stored.shape + dtype.shape, element=Element.of(dtype.base), read=read
        )
        found |= _by_field(f"{name}/{field}", part)
    return found


def _evaluations(arrays: dict[str, Stored]) -> dict[str, Series] | None:
    """A row of episodes for each evaluation becomes a series of their means."""
    steps = arrays.get("timesteps")
    if steps is None or "results" not in arrays or len(steps.shape) != 1:
        return None
    return {
        name: Series(
            steps.whole().astype(float), array.whole().reshape(steps.size, -1).mean(1, dtype=float)
        )
        for name, array in arrays.items()
        if array is not steps and array.shape[:1] == steps.shape and array.element.is_numeric
        if 0 < array.size < 10**7
    }
