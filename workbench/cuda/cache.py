"""The cache of built kernels, shared by every process of one user."""

import atexit
import functools
import hashlib
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from workbench.core.errors import DeviceError, WriteError
from workbench.core.files import PARTIALS, replace_file, user_path
from workbench.core.scratch import ScratchFolder, remove_abandoned
from workbench.cuda.signature import KERNEL_FOLDER

MAX_BYTES = 500_000_000
MAX_FILES = 10_000
_OURS = re.compile(r".+(-[0-9a-f]{20}){2}\.\w+")


def cache_folder() -> Path:
    if chosen := os.environ.get("WORKBENCH_CACHE"):
        return user_path(chosen).absolute()
    with suppress(RuntimeError):
        if (usual := Path(platformdirs.user_cache_dir("rl-workbench"))).is_absolute():
            return usual
    return Path(_spare_folder().name)  # This user has no home.


def cached_build(
    name: str, suffix: str, source: str, toolchain: str, build: Callable[[], bytes]
) -> Path:
    """The file that `build` makes from `source`. `toolchain` is all else that it depends on.

    A file's name ends with the digest of its content, so a damaged one is never loaded.
    """
    stem = f"{name}-{_digest(_encoded(source + toolchain + _headers()))}"
    folder = cache_folder() / "kernels"
    spares = [Path(_spare_folder().name)] if _spare_folder.cache_info().currsize else []
    for place in (folder, *spares):
        if path := _find(place, f"{stem}-*{suffix}"):
            return path
    content = build()
    file_name = f"{stem}-{_digest(content)}{suffix}"
    with suppress(OSError):  # A read-only or full cache costs only a rebuild next time.
        return _store(folder / file_name, content, source)
    try:
        return _store(Path(_spare_folder().name, file_name), content, source)
    except (OSError, WriteError) as error:
        raise DeviceError(
            f"Cannot store a built kernel in {folder} or in the temporary folder: "
            f"{getattr(error, 'strerror', 'no room')}. "
            "Set WORKBENCH_CACHE to a folder with free space."
        ) from error


def _find(folder: Path, pattern: str) -> Path | None:
    with suppress(OSError):
        for path in folder.glob(pattern):
            if _is_intact(path):
                with suppress(OSError):  # Many disks do not note by themselves when a file is read.
                    os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
                return path
    return None


def _store(path: Path, content: bytes, source: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    text = _encoded(source)
    _make_room(path.parent, len(content) + len(text))
    replace_file(path, content)
    with suppress(OSError):
        replace_file(path.with_suffix(".cu"), text, durable=False)  # for debuggers and profilers
    return path


def _make_room(folder: Path, needed: int) -> None:
    """Makes room for two more files, by deleting those of ours that were unused for longest."""
    remove_abandoned(folder, PARTIALS)
    files = []
    for entry in list(os.scandir(folder)):
        if _OURS.fullmatch(entry.name):
            with suppress(OSError):  # Another process may be doing the same.
                files.append((entry.stat().st_atime_ns, entry.stat().st_size, entry.name))
    for count, (_, size, name) in enumerate(sorted(files, reverse=True), start=3):
        needed += size
        if needed > MAX_BYTES or count > MAX_FILES:
            with suppress(OSError):
                (folder / name).unlink()


def _is_intact(path: Path) -> bool:
    try:
        return path.stem.endswith(_digest(path.read_bytes()))
    except OSError:
        return False


def _encoded(text: str) -> bytes:
    """Encodes text whose paths need not be valid Unicode."""
    return text.encode(errors="backslashreplace")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


@functools.cache
def _headers() -> str:
    return "".join(path.read_text("utf-8") for path in sorted(KERNEL_FOLDER.glob("*.cuh")))


@functools.cache
def _spare_folder() -> ScratchFolder:
    folder = ScratchFolder("kernels")
    atexit.register(folder.cleanup)
    return folder
