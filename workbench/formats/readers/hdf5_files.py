"""HDF5, as D4RL, Minari and simulations write it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.core.common_checks import SKIPPED
from workbench.core.errors import InputError
from workbench.formats.contents import SETTINGS, TEXT, Contents, Source, optional_library
from workbench.formats.elements import Element
from workbench.formats.limits import (
    MAX_IN_MEMORY_BYTES,
    MAX_NAMES,
    MAX_NESTING,
    require_at_most,
    require_unpackable,
)
from workbench.formats.stored import Array, Stored, by_field, in_memory

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SLAB_BYTES = 64 << 20
_MOST_LINKS = 5 * MAX_NAMES


def open_hdf5(source: Source) -> Any:
    """Returns the open h5py file, or None if it is not HDF5."""
    if not _is_hdf5(source):
        return None
    h5py = optional_library("h5py", "HDF5")
    try:  # Unlocked, so that a file which a run is still writing can be read.
        file = h5py.File(source.path, "r", locking=False)
    except OSError as error:
        if "already open for write" not in str(error):
            raise
        try:
            file = h5py.File(source.path, "r", locking=False, swmr=True)
        except OSError:
            raise InputError(
                "it is still being written, or its writer never closed it. If that has ended, "
                "mend a copy with: h5clear -s FILE"
            ) from None
    return source.resources.enter_context(file)


def _is_hdf5(source: Source) -> bool:
    """Whether it has the signature, perhaps after a user block of 512 bytes or a power of 2."""
    with source.path.open("rb", buffering=0) as file:
        for start in (0, *(1 << power for power in range(9, source.size.bit_length()))):
            file.seek(start)
            if file.read(len(_SIGNATURE)) == _SIGNATURE:
                return True
    return False


def why_unreadable(dataset: Any) -> str:
    """Says why an `h5py.h5d.DatasetID` must not be read, or returns nothing."""
    h5py, layout = optional_library("h5py", "HDF5"), dataset.get_create_plist()
    # An upload must not read the server's files.
    if layout.get_external_count() or layout.get_layout() == h5py.h5d.VIRTUAL:
        return "is kept in other files, and was not read."
    if layout.get_layout() != h5py.h5d.CHUNKED:
        return ""
    chunk_bytes = math.prod(layout.get_chunk()) * dataset.get_type().get_size()
    require_at_most(chunk_bytes, MAX_IN_MEMORY_BYTES, "one chunk has {} bytes")
    for code, *_ in map(layout.get_filter, range(layout.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            return (
                f"is compressed with a plugin (filter {code}), and was not read. Use gzip or lzf."
            )
    return ""


def as_text(name: str | bytes) -> str:
    """Decodes a name, which h5py gives as bytes if it is not UTF-8."""
    return name if isinstance(name, str) else name.decode("latin-1")


def read_hdf5(source: Source) -> Contents | None:
    if (file := open_hdf5(source)) is None:
        return None
    h5py = optional_library("h5py", "HDF5")
    contents, slab, links = Contents("HDF5"), _Slab(), []

    def listed(name: bytes, link: Any) -> bool | None:
        links.append((name, link.type))
        return len(links) > _MOST_LINKS or name.count(b"/") >= MAX_NESTING or None  # True ends it.

    file.id.links.visit(listed, info=True)
    require_at_most(len(links), _MOST_LINKS, "it holds at least {} arrays and groups")
    own = (path for path, kind in links if kind == h5py.h5l.TYPE_HARD)
    kinds = (
        [h5py.h5o.get_info(file.id, path).type for path in own] if len(links) > MAX_NAMES else []
    )
    require_at_most(kinds.count(h5py.h5o.TYPE_DATASET), MAX_NAMES, "it holds {} arrays")
    for path, kind in [(b"/", h5py.h5l.TYPE_HARD), *links]:
        name = as_text(path).strip("/")
        require_at_most(name.count("/") + 1, MAX_NESTING, "it is nested at least {} levels deep")
        if kind == h5py.h5l.TYPE_EXTERNAL:
            message = f"{name} is a link to another file, and was not read."
            contents.notes.append(SKIPPED.note(message))
        if kind != h5py.h5l.TYPE_HARD:  # A soft link's target has a name of its own.
            continue
        node = file[path]
        _take_attributes(contents, name, node.attrs)
        if isinstance(node, h5py.Dataset) and node.shape is not None:
            if problem := why_unreadable(node.id):
                contents.notes.append(SKIPPED.note(f"{name} {problem}"))
            else:
                contents.arrays |= _arrays(name, node, slab)
                texts = (field for field in node.dtype.names or () if node.dtype[field].hasobject)
                contents.unread |= {f"{name}/{field}": "of varying length" for field in texts}
        require_at_most(len(contents.arrays), MAX_NAMES, "it holds at least {} arrays")
    require_unpackable(sum(a.size * a.element.width for a in contents.arrays.values()), source.size)
    return contents


def _take_attributes(contents: Contents, owner: str, attributes: Any) -> None:
    h5t = optional_library("h5py", "HDF5").h5t
    for key in attributes:
        attribute, name = attributes.get_id(key), f"{owner}/{as_text(key)}".lstrip("/")
        kind = attribute.get_type().get_class()
        if kind == h5t.FLOAT and attribute.shape is not None:
            contents.arrays[name] = in_memory(np.asarray(attributes[key]), from_text=True)
        elif kind == h5t.INTEGER and attribute.shape == ():
            contents.settings[name], contents.unread[name] = attributes[key], SETTINGS
        else:
            contents.unread[name] = TEXT if kind == h5t.STRING else SETTINGS


class _Slab:
    """Keeps the rows last read. They span whole chunks, or each would be unpacked many times."""

    owner: object = None
    start = 0
    values: Array = np.empty(0)


def _arrays(name: str, dataset: Any, slab: _Slab) -> dict[str, Stored]:
    shape, dtype = dataset.shape, dataset.dtype
    require_at_most(dtype.itemsize, MAX_IN_MEMORY_BYTES, "one element takes {} bytes")
    if dtype.hasobject and dtype.names:  # Its texts are left where they are.
        dtype = np.dtype([(n, dtype[n]) for n in dtype.names if not dtype[n].hasobject])
        view = dataset.fields(list(dtype.names or ()))
    else:
        view = dataset
    # An element that is itself an array is read as a record of one field.
    record = np.dtype([("own", dtype)]) if dtype.shape and not dtype.hasobject else dtype
    size = math.prod(shape)
    span = dataset.chunks[0] * math.prod(shape[1:]) if dataset.chunks else 1
    span = max(1, min(span, _SLAB_BYTES // max(dtype.itemsize, 1)))

    def read(start: int, stop: int) -> Array:
        held = slab.owner is read and slab.start <= start <= stop <= slab.start + len(slab.values)
        if not held:
            first, last = start - start % span, min(size, -(-stop // span) * span)
            parts = [np.ravel(view[box]) for box in _boxes(shape, first, last)]
            parts = [part.view(record) for part in parts] if dtype.shape else parts
            slab.owner, slab.start = read, first
            slab.values = (
                parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, record), *parts])
            )
        return slab.values[start - slab.start : stop - slab.start]

    fields = by_field("", Stored(shape, Element.of(record), read))
    return {
        name + (key.removeprefix("/own") if dtype.shape else key): a for key, a in fields.items()
    }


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
