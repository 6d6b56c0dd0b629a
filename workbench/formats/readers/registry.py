"""Recognising a file from its content, and reading it."""

import gzip
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

from workbench.core.common_checks import CUT_OFF
from workbench.core.errors import InputError
from workbench.core.scratch import ScratchFolder
from workbench.formats.contents import Contents, Source
from workbench.formats.limits import MAX_FILE_BYTES, MAX_NAMES, require_at_most, require_unpackable
from workbench.formats.readers.events import read_events
from workbench.formats.readers.examples import read_examples
from workbench.formats.readers.fortran import read_fortran
from workbench.formats.readers.gdb import read_gdb
from workbench.formats.readers.hdf5_files import read_hdf5
from workbench.formats.readers.json_files import read_json
from workbench.formats.readers.numpy_files import read_npy, read_npz
from workbench.formats.readers.raw import read_raw
from workbench.formats.readers.safetensors_files import read_safetensors
from workbench.formats.readers.table_files import read_csv
from workbench.formats.readers.torch_files import read_torch

Reader = Callable[[Source], Contents | None]
"""Returns None for a file that is not of its format."""

Kind = Literal["tensors", "logs", "records"]

# With what each may hold, for those who look for one kind. Those with a signature come first.
READERS: dict[Reader, tuple[Kind, ...]] = {
    read_npy: ("tensors",),
    read_torch: ("tensors",),
    read_npz: ("tensors", "logs"),
    read_hdf5: ("tensors",),
    read_safetensors: ("tensors",),
    read_events: ("logs",),
    read_examples: ("records",),
    read_gdb: (),
    read_json: ("logs",),
    read_csv: ("logs",),
    read_fortran: (),
    read_raw: (),
}

MAX_GZIP_RATIO = 200
_ANY_RATIO_BYTES = 256_000_000


def read_file(source: Source, *kinds: Kind) -> Contents | None:
    """None if it is of no format that holds one of these kinds. Without any, all are tried."""
    if not source.path.is_file():
        raise InputError("it is not a regular file. Save its output to a file first.")
    if not source.size:
        raise InputError("it is empty (0 bytes).")
    require_at_most(source.size, MAX_FILE_BYTES, "it has {} bytes")
    cut_off = False
    if source.head.startswith(b"\x1f\x8b\x08"):
        source, cut_off = _unpacked(source)
    readers = (read for read, holds in READERS.items() if not kinds or {*kinds} & {*holds})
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
