"""HDF5, as D4RL, Minari and simulations write it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.formats.contents import Contents, Source, optional_library
from workbench.formats.elements import Element
from workbench.formats.limits import (
    MAX_IN_MEMORY_BYTES,
    MAX_NAMES,
    MAX_NESTING,
    require_at_most,
    require_unpackable,
)
from workbench.formats.stored import Array, Stored, in_memory

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SLAB_BYTES = 64 << 20


def open_hdf5(source: Source) -> Any:
    """None for any other file."""
    if not any(source.head.startswith(_SIGNATURE, at) for at in (0, 512, 1024, 2048)):
        return None
    h5py = optional_library("h5py", "HDF5")
    # Unlocked, so that a file which a run is still writing can be read.
    return source.resources.enter_context(h5py.File(source.path, "r", locking=False))


def read_hdf5(source: Source) -> Contents | None:
    if (file := open_hdf5(source)) is None:
        return None
    h5py = optional_library("h5py", "HDF5")
    contents, slab = Contents("HDF5"), _Slab()

    def visit(name: str, node: Any) -> None:
        require_at_most(name.count("/"), MAX_NESTING, "it is nested at least {} levels deep")
        require_at_most(len(contents.arrays), MAX_NAMES, "it holds at least {} arrays")
        for key in node.attrs:
            if node.attrs.get_id(key).shape == () and node.attrs.get_id(key).dtype.kind == "f":
                number = in_memory(np.asarray(node.attrs[key]), from_text=True)
                contents.arrays[f"{name}/{key}".lstrip("/")] = number
        if not isinstance(node, h5py.Dataset) or node.shape is None:
            return
        if node.is_virtual or node.external:  # An upload must not read the server's files.
            contents.note("file.skipped", f"{name} is kept in other files, and was not read.")
            return
        chunk_bytes = math.prod(node.chunks or ()) * node.dtype.itemsize
        require_at_most(chunk_bytes, MAX_IN_MEMORY_BYTES, "one chunk has {} bytes")
        for field in node.dtype.names or [None]:
            label = f"{name}/{field}" if field else name
            contents.arrays[label] = _stored(node, field, slab)

    visit("", file)
    file.visititems(visit)
    require_unpackable(sum(a.size * a.element.width for a in contents.arrays.values()), source.size)
    return contents


class _Slab:
    """The last rows read. It spans whole chunks, or each would be unpacked many times."""

    owner: object = None
    start = 0
    values: Array = np.empty(0)


def _stored(dataset: Any, field: str | None, slab: _Slab) -> Stored:
    shape, dtype = dataset.shape, dataset.dtype[field] if field else dataset.dtype
    view = dataset.fields(field) if field else dataset
    size = math.prod(shape)
    span = dataset.chunks[0] * math.prod(shape[1:]) if dataset.chunks else 1
    span = max(1, min(span, _SLAB_BYTES // max(dtype.itemsize, 1)))

    def read(start: int, stop: int) -> Array:
        if slab.owner is not read or not slab.start <= start <= stop <= slab.start + len(
            slab.values
        ):
            first, last = start - start % span, min(size, -(-stop // span) * span)
            parts = [np.ravel(view[box]) for box in _boxes(shape, first, last)]
            slab.owner, slab.start = read, first
            slab.values = (
                parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, dtype), *parts])
            )
        return slab.values[start - slab.start : stop - slab.start]

    return Stored(shape, Element.of(dtype), read)


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices of the few boxes that together are the flat range from start to stop."""
    if not shape:
        yield ()
        return
    inner = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, inner)
        if within == 0 and stop - start >= inner:
            yield (slice(row, stop // inner),)
            start = stop // inner * inner
        else:
            end = min(inner, stop - row * inner)
            yield from ((row, *box) for box in _boxes(shape[1:], within, end))
            start = row * inner + end
