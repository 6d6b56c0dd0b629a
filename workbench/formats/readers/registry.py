"""Recognising a file from its content, and reading it."""

import gzip
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

from workbench.core.common_checks import CUT_OFF
from workbench.core.errors import InputError
from workbench.core.scratch import ScratchFolder
from workbench.formats.contents import Contents, Source
from workbench.formats.limits import MAX_FILE_BYTES, MAX_NAMES, require_at_most, require_unpackable

Reader = Callable[[Source], Contents | None]
"""Returns None for a file that is not of its format."""

Kind = Literal["tensors", "logs", "records"]

# Each reader as module:function in this package, with the kinds that its files may hold. They are
# tried in this order, so those with a signature come first.
READERS: dict[str, tuple[Kind, ...]] = {
    "numpy_files:read_npy": ("tensors",),
    "parquet_files:read_parquet": ("tensors", "logs"),
    "xlsx_files:read_xlsx": ("tensors", "logs"),
    "torch_files:read_torch": ("tensors",),
    "numpy_files:read_npz": ("tensors", "logs"),
    "hdf5_files:read_hdf5": ("tensors",),
    "safetensors_files:read_safetensors": ("tensors",),
    "events:read_events": ("logs",),
    "examples:read_examples": ("records",),
    "gdb:read_gdb": (),
    "console:read_console": ("logs",),
    "json_files:read_json": ("logs",),
    "table_files:read_csv": ("logs",),
    "fortran:read_fortran": (),
    "raw:read_raw": (),
}

MAX_GZIP_RATIO = 200
_ANY_RATIO_BYTES = 256_000_000


def read_file(source: Source, *kinds: Kind) -> Contents | None:
    """Reads a file with the readers of these kinds, or with all. Returns None if none knows it."""
    if not source.path.is_file():
        raise InputError("it is not a regular file. Save its output to a file first.")
    if not source.size:
        raise InputError("it is empty (0 bytes).")
    require_at_most(source.size, MAX_FILE_BYTES, "it has {} bytes")
    cut_off = False
    if source.head.startswith(b"\x1f\x8b\x08"):
        source, cut_off = _unpacked(source)
    names = (name for name, holds in READERS.items() if not kinds or {*kinds} & {*holds})
    readers: Iterator[Reader] = (resolve_name(f"{__package__}.{name}") for name in names)
    contents = next(filter(None, (read(source) for read in readers)), None)
    require_at_most(len(contents.arrays) if contents else 0, MAX_NAMES, "it holds {} arrays")
    if contents and cut_off and not any(note.code == CUT_OFF.code for note in contents.notes):
        contents.notes.append(CUT_OFF.note("The compressed file is cut off; the rest is kept."))
    return contents


def _unpacked(source: Source) -> tuple[Source, bool]:
    folder = source.resources.enter_context(ScratchFolder("unpacked"))
    path, cut_off = Path(folder) / (source.path.stem or "data"), False
    with source.path.open("rb") as raw, gzip.open(raw) as packed, path.open("wb") as unpacked:
        try:
            while chunk := packed.read1(1 << 20):
                unpacked.write(chunk)
                require_unpackable(unpacked.tell(), source.size)
                if unpacked.tell() > max(_ANY_RATIO_BYTES, MAX_GZIP_RATIO * raw.tell()):
                    raise InputError(
                        f"it unpacks to more than the limit of {MAX_GZIP_RATIO} times its size. "
                        "If that is meant, unpack it first."
                    )
        except EOFError:
            cut_off = True
    if not path.stat().st_size:
        raise InputError("it is a gzip file that is empty or cut off.")
    return replace(source, path=path, memory={}), cut_off
