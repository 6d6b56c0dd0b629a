"""The two commands of ours that the page runs a script under, and their options."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple


class Option(NamedTuple):
    """An option of a command. Its name in a run's settings is also its flag's, and a link's."""

    label: str
    help: str
    parse: Callable[[str], Any]
    """Turns a field's text into the setting. Its ValueError says what the field takes."""
    is_folded: bool = True
    """Whether it is under More settings."""


class Tool(NamedTuple):
    """A command that runs a script, and the page's words for it."""

    name: str
    """The command, which is also the verb."""
    menu: str
    """The label of the menu of its runs."""
    options: dict[str, Option]


def switch(text: str) -> bool:
    return text == "true"


def codes(text: str) -> list[str]:
    """The command itself checks them."""
    return text.replace(",", " ").split()


def _step(text: str) -> int | None:
    if not re.fullmatch("[0-9]{0,15}", text):
        raise ValueError("a whole number, such as 1000")
    return int(text) if text else None


def _seconds(text: str) -> float | None:
    if text and not (re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,6}", text) and float(text)):
        raise ValueError("a number above 0, such as 20")
    return float(text) if text else None


def spelt(value: Any) -> str:
    """Gives a setting as its field has it."""
    if value is None or isinstance(value, bool):
        return "true" * bool(value)
    if isinstance(value, list):
        return " ".join(map(str, value))
    return f"{value:.6f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)


_IGNORE = Option("Codes to ignore", "Their findings become notes. Put spaces between them.", codes)
WATCH = Tool(
    "watch",
    "Watched run",
    {
        "keep_going": Option(
            "Keep going", "Do not stop when an optimiser's step spoils the weights.", switch
        ),
        "trace_from": Option(
            "Trace from step",
            "Traces every operation from this optimiser step on, which is slower.",
            _step,
        ),
        "ignore": _IGNORE,
    },
)
PROFILE = Tool(
    "profile",
    "Show profile",
    {
        "seconds": Option(
            "Seconds of training",
            "Ends the script after so long, such as 20. If empty, it runs to its end or to Stop.",
            _seconds,
            is_folded=False,
        ),
        "ignore": _IGNORE,
    },
)
