"""Naming the file in whatever goes wrong while it is read."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from workbench.core.errors import InputError

# These report a damaged file by nearly any type of error, and document few of them.
_LIBRARIES = (
    *("zipfile", "gzip", "zlib", "numpy.lib._format_impl", "numpy.lib.format"),
    *("h5py", "safetensors", "google.protobuf", "PIL", "pyarrow", "openpyxl"),
)


class UnforeseenError(InputError):
    """Our own code failed on a file. That is a mistake of ours, whatever the file holds."""


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turns any error into an `InputError` that names the file, with the first as its cause."""
    try:
        yield
    except InputError as error:
        named = str(error).startswith((name, "Cannot read"))
        raise InputError(str(error) if named else f"{name}: {error}") from error
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or brief(error)}.") from error
    except MemoryError as error:
        raise InputError(f"{name}: it needs more memory than is free.") from error
    except Exception as error:
        calls = [
            (f.f_globals.get("__name__", ""), n) for f, n in traceback.walk_tb(error.__traceback__)
        ]
        if any(
            module.startswith(_LIBRARIES) for module, _ in [*calls, (type(error).__module__, 0)]
        ):
            raise InputError(f"{name}: it is corrupt or cut off ({brief(error)}).") from error
        module, line = [call for call in calls if call[0].startswith("workbench.")][-1]
        raise UnforeseenError(
            f"{name}: it may be corrupt, but reading it met a bug in the workbench "
            f"({type(error).__name__} in {module}, line {line}: {brief(error)})."
        ) from error


def brief(error: Exception) -> str:
    return " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
