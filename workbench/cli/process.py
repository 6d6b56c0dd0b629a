"""Handles what can befall any command: a narrow encoding, a full disk or too little memory."""

import codecs
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from workbench.core.errors import WorkbenchError, shortage_behind


@contextmanager
def plain_failures() -> Iterator[None]:
    """Makes any text printable, and turns a lack of disk or memory into one message."""
    codecs.register_error("workbench", _spell_somehow)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="workbench")
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:
        if (shortage := shortage_behind(error)) is None:
            raise
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits, and change the exit status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise shortage from error


def _spell_somehow(error: UnicodeError) -> tuple[str | bytes, int]:
    """Prints an undecodable file name as its own bytes, and any other character as an escape."""
    assert isinstance(error, UnicodeEncodeError)
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.lookup_error("backslashreplace")(error)
