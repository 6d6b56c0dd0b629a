"""What `torch.save` writes, and Stable-Baselines3's archives of such files. No code is run."""

import io
import mmap
import re
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.errors import InputError
from workbench.formats.contents import Contents, ForeignError, Source
from workbench.formats.limits import MAX_IN_MEMORY_BYTES, MAX_TEXT_BYTES, require_at_most
from workbench.formats.readers import pickles
from workbench.formats.readers.numpy_files import open_archive
from workbench.formats.stored import Array

_OLD_FORMAT = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_INDEX = "/data.pkl"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # A zip member's signature, and two lengths that follow


def read_torch(source: Source) -> Contents | None:
    contents = Contents("PyTorch file")
    if _OLD_FORMAT in source.head[:32]:
        require_at_most(source.size, MAX_IN_MEMORY_BYTES, "in torch's old format, it has {} bytes")
        saved = _load_bytes(source.path.read_bytes(), contents)
    elif source.head.startswith(b"PK"):
        archive = open_archive(source)
        members = [member for member in archive.infolist() if not member.is_dir()]
        nested = [member for member in members if member.filename.endswith(".pth")]
        if any(member.filename.endswith(_INDEX) for member in members):
            with source.path.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            saved = _load_zip(archive, np.frombuffer(mapped, np.uint8), source.path, contents)
        elif nested:
            _require_fits(nested)
            saved = {m.filename[:-4]: _load_bytes(archive.read(m), contents) for m in nested}
            contents.unread |= {m.filename: "no tensors" for m in members if m not in nested}
        else:
            return None
    elif re.match(rb"\x80[\2-\5][\x95}\]c(]", source.head) and _ends_as_pickle(source):
        raise ForeignError(
            "it is a pickle, and loading one could run code. Save it with torch.save instead, or "
            "its arrays with np.savez(path, **arrays)."
        )
    else:
        return None
    pickles.add_arrays(contents, saved, source.path.stem, source.size)
    return contents


def _load_bytes(content: bytes, contents: Contents) -> Any:
    """Loads a whole file of either format from memory."""
    file, array = io.BytesIO(content), np.frombuffer(content, np.uint8)
    if _OLD_FORMAT in content[:32]:
        return pickles.load_old_torch(file, array)
    return _load_zip(zipfile.ZipFile(file), array, None, contents)


def _load_zip(
    archive: zipfile.ZipFile, content: Array, path: Path | None, contents: Contents
) -> Any:
    """Loads the pickle `ROOT/data.pkl`, whose storages are the members `ROOT/data/KEY`.

    `content` is all the archive's bytes, and `path` its file, if it is one.
    """
    members = {member.filename: member for member in archive.infolist()}
    if not (indices := [name for name in members if name.endswith(_INDEX)]):
        raise InputError("it is corrupt: a file of tensors in it has no data.pkl.")
    root = min(indices, key=len).removesuffix(_INDEX)
    _require_fits([m for m in members.values() if m.compress_type != zipfile.ZIP_STORED])
    require_at_most(members[root + _INDEX].file_size, MAX_TEXT_BYTES, "its index has {} bytes")
    if f"{root}/constants.pkl" in members:
        contents.unread["code and constants"] = "of a TorchScript program"
    storages: dict[str, pickles.Storage] = {}
    saved = pickles.load(io.BytesIO(archive.read(root + _INDEX)), storages)
    big_endian = f"{root}/byteorder" in members and archive.read(f"{root}/byteorder") == b"big"
    for key, storage in storages.items():
        if (member := members.get(f"{root}/data/{key}")) is None:
            raise InputError("it is corrupt: a tensor's values are missing.")
        storage.big_endian = big_endian
        if member.compress_type == zipfile.ZIP_STORED:
            start = _start_of(member, content)
            storage.content = content[start : start + member.file_size]
            storage.place = (path, start) if path else None
        else:
            storage.content = np.frombuffer(archive.read(member), np.uint8)
    return saved


def _start_of(member: zipfile.ZipInfo, content: Array) -> int:
    """Returns where a member's bytes begin. zipfile would only read them from their start."""
    header = content[max(member.header_offset, 0) :][: _LOCAL_HEADER.size].tobytes()
    signature, *lengths = _LOCAL_HEADER.unpack(header.ljust(_LOCAL_HEADER.size))
    if signature != b"PK\3\4":
        raise InputError(f"it is corrupt: {member.filename} is not where its directory says.")
    return member.header_offset + _LOCAL_HEADER.size + int(sum(lengths))


def _require_fits(members: list[zipfile.ZipInfo]) -> None:
    unpacked = sum(member.file_size for member in members)
    require_at_most(unpacked, MAX_IN_MEMORY_BYTES, "its compressed tensors unpack to {} bytes")


def _ends_as_pickle(source: Source) -> bool:
    with source.path.open("rb") as file:
        file.seek(-1, io.SEEK_END)
        return file.read() == b"."
