"""Writing files so that a reader, or a crash, never meets half of one."""

import errno
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from workbench.core.errors import writing
from workbench.core.locks import hold
from workbench.core.scratch import remove_abandoned

PARTIALS = f".*.{'[0-9a-f]' * 32}.partial"
"""Matches every `partial_beside`."""


def user_path(given: str | os.PathLike[str]) -> Path:
    """A typed path with ~ expanded. `Path.expanduser` would raise where no such home is known."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


def partial_beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex}.partial")


def replace_file(path: Path, content: bytes, durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write(content)


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Opens a temporary file that replaces `path` once it is whole.

    `durable` waits for the disk, which is not needed for what will be rewritten in a moment.
    """
    partial = partial_beside(path)
    try:
        with partial.open("wb") as file:
            hold(file.fileno())
            with suppress(OSError):
                shutil.copymode(path, partial)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        try:
            partial.replace(path)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            shutil.copyfile(partial, path)  # The file itself is mounted, as into a container.
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def saving(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that the user has named. If writing fails, an earlier one stays as it was."""
    with writing(path):
        if is_stream(path):
            with path.open("wb") as file:
                yield file
            return
        real = Path(os.path.realpath(path))
        real.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(real.parent, PARTIALS)
        with replacing(real) as file:
            yield file


def is_stream(path: Path) -> bool:
    """A device, a pipe or an open descriptor: it can be written to, but not replaced."""
    descriptor = path.absolute().parent in (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
    return path.exists() and (descriptor or not path.is_file())


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON that any parser accepts: non-finite numbers become "nan", "inf" and "-inf"."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except (ValueError, TypeError):  # Most documents are plain already, and converting is slow.
        return json.dumps(_plain(value), indent=indent, allow_nan=False)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
