"""The cache of built kernels, shared by every process of one user."""

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from workbench.cuda.signature import KERNEL_FOLDER
from workbench.errors import DeviceError
from workbench.files import replace_file


def cache_folder() -> Path:
    return Path(os.environ.get("WORKBENCH_CACHE") or platformdirs.user_cache_dir("rl-workbench"))


def cached_build(
    name: str, suffix: str, source: str, toolchain: str, build: Callable[[], bytes]
) -> Path:
    """The file that `build` makes from `source`. `toolchain` is all else that it depends on.

    A file's name ends with the digest of its content, so a damaged one is never loaded.
    """
    stem = f"{name}-{_digest((source + toolchain + _headers()).encode())}"
    folder = cache_folder() / "kernels"
    for path in folder.glob(f"{stem}-*{suffix}"):
        if _is_intact(path):
            return path
    content = build()
    file_name = f"{stem}-{_digest(content)}{suffix}"
    try:
        return _store(folder / file_name, content, source)
    except OSError:
        pass  # A read-only or full cache costs only a rebuild next time.
    try:
        return _store(_spare_folder() / file_name, content, source)
    except OSError as error:
        raise DeviceError(
            f"Cannot store a built kernel in {folder} or in the temporary folder: "
            f"{error.strerror}. Set WORKBENCH_CACHE to a folder with free space."
        ) from error


def _store(path: Path, content: bytes, source: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path.with_suffix(".cu"), source.encode())  # for debuggers and profilers
    replace_file(path, content)
    return path


def _is_intact(path: Path) -> bool:
    try:
        return path.stem.endswith(_digest(path.read_bytes()))
    except OSError:
        return False


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


@functools.cache
def _headers() -> str:
    return "".join(path.read_text("utf-8") for path in sorted(KERNEL_FOLDER.glob("*.cuh")))


@functools.cache
def _spare_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="workbench-kernels-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
