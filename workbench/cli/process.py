"""What the machine can do to any command: a narrow encoding, a full disk, too little memory."""

import codecs
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from workbench.errors import WorkbenchError, WriteError, is_out_of_room

_NO_MEMORY = re.compile("can't allocate memory|out of memory|std::bad_alloc")


@contextmanager
def plain_failures() -> Iterator[None]:
    codecs.register_error("workbench", _spell_somehow)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="workbench")
    try:
        yield
    except OSError as error:
        if not is_out_of_room(error):
            raise
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits, and change the exit status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise WriteError(
            f"Cannot write {error.filename or 'the output'}: {error.strerror}."
        ) from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, WorkbenchError) or not (
            isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))
        ):
            raise
        raise WorkbenchError("Memory ran out. Ask for a smaller size, or free some.") from None


def _spell_somehow(error: UnicodeError) -> tuple[str | bytes, int]:
    """A file's name gets its own bytes back. Any other character becomes an escape."""
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.backslashreplace_errors(error)
