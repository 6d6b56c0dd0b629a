"""Reading a text file, however it was saved."""

import codecs
import re
from pathlib import Path

from workbench.core.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)

MAX_NUMBER_CHARACTERS = 400
# What str() and repr() make of a scalar that was logged without .item().
WRAPPED_NUMBER = re.compile(
    r"(?i)^(?:(?:tf\.)?tensor\(|array\(|np\.(?:float|u?int)\d*\(|(?=\[))\[{0,4} ?"
    r"([-+]?(?:nan|inf|\d++\.?\d*+(?:e[-+]?\d+)?)) ?(?:\]{1,4}|\]{0,4}(?:, ?[a-z_]+=.{0,200})?\))$"
)


def read_text(path: Path, limit: int, drop_nuls: bool = False) -> str:
    try:
        with path.open("rb") as file:
            too_large = path.stat().st_size > limit
            content = b"" if too_large else file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if too_large or len(content) > limit:
        raise InputError(f"{path} is larger than the limit of {limit:,} bytes.")
    try:
        text = content.decode(_encoding(content))
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    text = text.replace("\0", "") if drop_nuls else text
    if "\0" in text:
        raise InputError(f"{path} is not a text file.")
    return tidy(text)


def looks_like_text(head: bytes) -> bool:
    """From a file's first bytes. Numbers in binary nearly always hold control characters."""
    encoding = _encoding(head)
    text = head.decode(encoding, errors="replace")
    lines = text.rstrip("\0")  # A crash leaves NULs at the end, and an export may leave a few.
    if "\n" in lines and lines.count("\0") <= len(lines) / 50:
        text = lines.replace("\0", "")
    plain = sum(" " <= character <= "~" or character in "\t\r\n" for character in text)
    least = 0.5 if encoding == "utf-8" and "\ufffd" not in text[:-1] else 0.8
    return not re.search(r"[\0-\x08\x0e-\x19\x1c-\x1f]", text) and plain >= least * len(text)


def printable(text: str) -> str:
    """A name from a file must not steer the terminal, or fail to encode."""
    return re.sub(r"[\0-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def tidy(text: str) -> str:
    """Undoes what editors, web pages and other systems do to plain text."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    return text.translate(_PLAIN)


_PLAIN = str.maketrans(
    {"\ufeff": "", "\u200b": "", "\u00a0": " ", "\u202f": " ", "\u2212": "-"}
    | {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"}
)


def _encoding(content: bytes) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    if len(content) >= 2 and content[:2].count(0) == 1:
        return "utf-16-be" if content[0] == 0 else "utf-16-le"
    return "utf-8"
