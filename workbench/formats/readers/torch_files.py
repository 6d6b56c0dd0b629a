"""What `torch.save` writes, and Stable-Baselines3's archives of such files. No code is run."""

import io
import os
import pickle
import re
import warnings
from pathlib import Path
from typing import IO, Any

import numpy as np

from workbench.core.errors import InputError
from workbench.formats.contents import NO_VALUES, TEXT, Contents, ForeignError, Source, leaves
from workbench.formats.elements import FLOAT8, Element
from workbench.formats.limits import (
    MAX_AXES,
    MAX_IN_MEMORY_BYTES,
    MAX_NAMES,
    MAX_TEXT_BYTES,
    require_at_most,
    require_unpackable,
)
from workbench.formats.readers.numpy_files import open_archive
from workbench.formats.stored import Array, Stored, in_file, in_memory

Mapping = tuple[int, int, int]

_OLD_FORMAT = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_RESAVE = (
    "Save a dictionary of plain tensors instead, as in torch.save(model.state_dict(), path) "
    "or np.savez(path, **arrays)."
)


def read_torch(source: Source) -> Contents | None:
    contents, mapped = Contents("PyTorch file"), False
    if _OLD_FORMAT in source.head[:32]:
        require_at_most(source.size, MAX_IN_MEMORY_BYTES, "in torch's old format, it has {} bytes")
        with _Bounded(io.FileIO(source.path)) as file:
            saved = _load(file, mapped)
    elif source.head.startswith(b"PK"):
        archive = open_archive(source)
        members = archive.infolist()
        nested = [m for m in members if m.filename.endswith(".pth")]
        if pickles := [m for m in members if m.filename.endswith("/data.pkl")]:
            require_at_most(pickles[0].file_size, MAX_TEXT_BYTES, "its index has {} bytes")
            mapped = all(m.file_size == m.compress_size for m in members)
            if not mapped:
                _require_fits(members)
            saved = _load(source.path, mapped)
            mapped &= all(
                archive.read(m) == b"little" for m in members if "byteorder" in m.filename
            )
        elif nested:
            _require_fits(nested)
            saved = {m.filename[:-4]: _load(io.BytesIO(archive.read(m)), False) for m in nested}
            others = (m.filename for m in members if m not in nested and not m.is_dir())
            contents.unread = dict.fromkeys(others, "no tensors")
        else:
            return None
    else:
        if re.match(rb"\x80[\2-\5][\x95}\]c(]", source.head) and _ends_as_pickle(source):
            raise ForeignError(f"it is a pickle, and loading one could run code. {_RESAVE}")
        return None
    mappings = _mappings(source.path) if mapped else []
    for name, leaf in leaves(saved, _is_list_of_numbers).items():
        if stored := _stored(leaf, source.path, mappings):
            contents.arrays[name or source.path.stem] = stored
        elif not (leaf is None or (_is_list_of_numbers(leaf) and not leaf)):
            contents.unread[name or source.path.stem] = _why_unread(leaf)
        require_at_most(len(contents.arrays), MAX_NAMES, "it holds at least {} arrays")
    require_unpackable(sum(array.size for array in contents.arrays.values()), 4 * source.size)
    return contents


def _why_unread(leaf: Any) -> str:
    if isinstance(leaf, str | bytes):
        return TEXT
    if isinstance(leaf, _Array):
        return "a NumPy array of objects, text or records"
    return NO_VALUES if getattr(leaf, "is_meta", False) else f"of type {type(leaf).__name__}"


def _require_fits(members: list[Any]) -> None:
    unpacked = sum(member.file_size for member in members)
    require_at_most(unpacked, MAX_IN_MEMORY_BYTES, "its compressed tensors unpack to {} bytes")


def _ends_as_pickle(source: Source) -> bool:
    with source.path.open("rb") as file:
        file.seek(-1, io.SEEK_END)
        return file.read() == b"."


class _Bounded(io.BufferedReader):
    """A read allocates all that it asks for, and a damaged pickle may ask for gigabytes."""

    def read(self, count: int | None = -1, /) -> bytes:
        return super().read(count and min(count, os.fstat(self.fileno()).st_size))


class _Dtype:
    """Stands in for NumPy's own unpickling, which can be made to forge pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: object) -> None:
        self.array: Array | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, element, column_major, content = state
        if element.dtype.kind in "biufc":
            flat = np.frombuffer(content, element.dtype)
            self.array = flat.reshape(shape, order="F" if column_major else "C")


def _scalar(element: _Dtype, content: bytes) -> Any:
    """Returns a NumPy scalar's number, or empty text in place of any other value."""
    return np.frombuffer(content, element.dtype)[0] if element.dtype.kind in "biufc" else ""


def _no_bytes() -> bytes:
    """How an empty NumPy array's content is pickled."""
    return b""


def _load(file: Path | IO[bytes], mapped: bool) -> Any:
    import torch  # Only now, for it takes a second.

    stand_ins: list[Any] = [(_Dtype, "numpy.dtype"), (_Array, "numpy.ndarray")]
    stand_ins += [(_no_bytes, "builtins.bytes")]
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        stand_ins += [(_Array, f"{module}._reconstruct"), (_scalar, f"{module}.scalar")]
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        what = f"needs {needed[1]}" if needed else "is corrupt, or needs Python's own unpickler"
        refusal = ForeignError if needed else InputError
        raise refusal(f"it {what}, and loading that could run code. {_RESAVE}") from error
    except RuntimeError as error:
        if "TorchScript" not in str(error):
            raise
        raise ForeignError(f"it is a TorchScript program, which is code. {_RESAVE}") from error


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list | tuple) and all(
        isinstance(n, int | float | np.number) for n in node
    )


def _stored(leaf: Any, path: Path, mappings: list[Mapping]) -> Stored | None:
    import torch

    if isinstance(leaf, _Array):
        return None if leaf.array is None else in_memory(leaf.array)
    if not torch.is_tensor(leaf):
        if not (isinstance(leaf, int | float | np.generic) or _is_list_of_numbers(leaf)):
            return None
        array = np.asarray(leaf)
        return in_memory(array, from_text=True) if array.size and array.dtype != object else None
    tensor, name = leaf.detach(), str(leaf.dtype).removeprefix("torch.")
    if tensor.is_meta:
        return None
    if tensor.layout != torch.strided or tensor.is_nested:
        # Not coalesced: that would trust the file's indices.
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    require_at_most(tensor.ndim, MAX_AXES, "a tensor has {} axes")
    require_unpackable(tensor.numel(), 4 * path.stat().st_size)  # A stride may be 0.
    if tensor.is_quantized:
        tensor, element = tensor.dequantize(), Element(name, np.dtype(np.float32))
    elif name in FLOAT8:
        tensor, element = tensor.view(torch.uint8), Element(name, np.dtype(np.uint8))
    elif name == "complex32":
        tensor, element = tensor.to(torch.complex64), Element(name, np.dtype(np.complex64))
    elif name in (*np.sctypeDict, "bfloat16"):
        element = Element.named(name)
    else:  # Several numbers to a byte.
        return in_file(path, 0, tuple(tensor.shape), Element(name, np.dtype("V0")))
    if name == "bfloat16":
        tensor = tensor.view(torch.uint16)
    array = tensor.resolve_conj().resolve_neg().numpy()
    column_major = array.flags.f_contiguous and not array.flags.c_contiguous
    shape, array = tuple(tensor.shape), array.T if column_major else array
    for start, end, offset in mappings:
        if array.flags.c_contiguous and start <= array.ctypes.data < end:
            return in_file(path, offset + array.ctypes.data - start, shape, element, column_major)
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    return Stored(shape, element, lambda start, stop: np.asarray(flat[start:stop]), column_major)


def _mappings(path: Path) -> list[Mapping]:
    """Where the file lies in memory. Tensors are read from it, or its pages would pile up there."""
    try:
        table = Path("/proc/self/maps").read_text(errors="replace")
    except OSError:
        return []
    line = rf"(?m)^(\w+)-(\w+) \S+ (\w+) \S+ \d+ +{re.escape(str(path.resolve()))}$"
    return [(int(a, 16), int(b, 16), int(c, 16)) for a, b, c in re.findall(line, table)]
