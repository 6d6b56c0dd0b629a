"""Small helpers for the text of messages."""

import re


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Replaces the characters that would steer a terminal, or fail to encode."""
    return re.sub(r"[\0-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)
