"""Guards the files that a command writes, which may replace only an earlier output of ours.

A slip such as `inspect --json *.json` would otherwise destroy the user's data.
"""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from workbench.core.errors import InputError, writing
from workbench.core.files import is_stream, saving, user_path
from workbench.runs.folder import MANIFEST, REPORT

_HEAD_BYTES = 64_000
_KINDS = {
    "--json": ("JSON report", rb'\{\s*"format": \d+,\s*"command": "[\w-]+",\s*"target": '),
    "--html": (
        "HTML report",
        rb'<!DOCTYPE html>\n<html lang="en"><head>.*?</title><style>\.workbench-report ',
    ),
    "--csv": ("table of curves", rb'\xef\xbb\xbf"series","step","value"\r\n'),
}
_KINDS["--out"] = _KINDS["--html"]
"""For each option, what it writes, and how every such file begins."""


def require_harmless(outputs: Mapping[str, str], inputs: Iterable[str]) -> None:
    """Refuses outputs, given by option, that would replace an input, each other or other data."""
    places: dict[str, str] = {}
    read = [user_path(name) for word in inputs for name in (word, *glob.glob(word))]  # noqa: PTH207
    for flag, name in outputs.items():
        with writing(name):
            if name == "-" or is_stream(Path(name)):
                continue
        if (first := places.setdefault(os.path.realpath(name), flag)) != flag:
            raise InputError(f"{first} and {flag} both name {name}. Give each a file of its own.")
        if any(_is_same_file(Path(name), other) for other in read):
            raise InputError(f"{flag} {name} would replace this command's input. Choose another.")
        _require_replaceable(flag, Path(name))


def write_output(flag: str, name: str, content: bytes) -> None:
    """Checks the path again and writes it. A watched script may have made that file meanwhile."""
    _require_replaceable(flag, Path(name))
    with saving(Path(name)) as file:
        file.write(content)


def _require_replaceable(flag: str, path: Path) -> None:
    with writing(path):
        if is_stream(path) or not path.exists():
            return
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    kind, beginning = _KINDS[flag]
    real = path.resolve()
    if real.name == REPORT and real.with_name(MANIFEST).exists():
        raise InputError(f"{flag} {path} would replace a part of that run. Choose another file.")
    if head and not re.match(beginning, head, re.DOTALL):
        raise InputError(
            f"{flag} {path} would replace a file that is no {kind} of the workbench. "
            f"{flag} takes the name of the file to write: choose another, or remove that one."
        )


def _is_same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except (OSError, ValueError):
        return False
