"""Small helpers for the text of messages."""

import math
import re
from typing import SupportsFloat


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def figure(value: SupportsFloat | str | None, digits: int = 3) -> str:
    """Writes a number with that many significant digits, or all before an ordinary one's point.

    It takes what a stored report may hold in a number's place: null, "nan" and "inf".
    """
    if value is None:
        return "unknown"
    if not math.isfinite(number := float(value)):
        return "NaN" if math.isnan(number) else "∞" if number > 0 else "-∞"
    is_whole = 10 ** (digits - 1) - 0.5 <= abs(number) < 1e12
    return f"{number:,.0f}" if is_whole else f"{number:.{digits}g}"


def span(low: float | str | None, high: float | str | None, digits: int = 3) -> str:
    """Writes an interval, or returns "" if it lacks an end."""
    ends = figure(low, digits), figure(high, digits)
    return " to ".join(ends) if all(end[-1].isdigit() for end in ends) else ""


def printable(text: str) -> str:
    """Replaces the characters that would steer a terminal, or fail to encode."""
    return re.sub(r"[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", "\ufffd", text)


def first_sentence(text: str) -> str:
    return re.split(r"(?<=\.)\s+", text, maxsplit=1)[0]
