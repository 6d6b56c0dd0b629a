"""Turning bytes into text. Apart from the ends of lines, every character stays as it was typed."""

import re
from pathlib import Path

from workbench.core.errors import InputError

_CONTROL = re.compile(r"[\0-\x08\x0e-\x19\x1c-\x1f]")
# Escapes, and what Windows-1252 makes of the bytes from 127 on.
_RARE = re.compile(r"[\x1a\x1b\x7f-\u02dc\u2013-\u2122]")
_HALF_A_CHARACTER = re.compile(rb"[\xc2-\xf4][\x80-\xbf]{0,2}\Z")


def decode(content: bytes) -> str:
    """Decodes by the byte order mark, or else as UTF-8, or else as Windows-1252 or Latin-1."""
    from charset_normalizer import from_bytes

    # These options switch off the guessing from letters, which takes short files for Chinese.
    matches = from_bytes(
        content,
        cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"],
        preemptive_behaviour=False,
        steps=1,
        chunk_size=1,
        threshold=float("inf"),
    )
    return str(matches.best())


def read_text(path: Path, limit: int, drop_nuls: bool = False) -> str:
    """Reads a file of at most `limit` bytes, and ends each of its lines with \\n."""
    try:
        with path.open("rb") as file:
            too_large = path.stat().st_size > limit
            content = b"" if too_large else file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if too_large or len(content) > limit:
        raise InputError(f"{path} is larger than the limit of {limit:,} bytes.")
    text = decode(content)
    text = text.replace("\0", "") if drop_nuls else text
    if "\0" in text:
        raise InputError(f"{path} is not a text file, or is UTF-16 without a byte order mark.")
    return with_newlines(text)


def with_newlines(text: str) -> str:
    """Replaces the line ends of Windows and old Macs, and drops the mark that ends a DOS file."""
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def looks_like_text(head: bytes) -> bool:
    """Tells text from numbers in binary, which nearly always hold control characters."""
    text = decode(_HALF_A_CHARACTER.sub(b"", head) or head)
    lines = text.rstrip("\0")  # A crash leaves NULs at the end, and an export may leave a few.
    if "\n" in lines and lines.count("\0") <= len(lines) / 50:
        text = lines.replace("\0", "")
    return not _CONTROL.search(text) and len(_RARE.findall(text)) <= 0.2 * len(text)


def printable(text: str) -> str:
    """Replaces the characters that could steer a terminal, or that cannot be encoded."""
    return re.sub(r"[\0-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)
