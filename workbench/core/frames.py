"""Whose code a file is: the user's, or a library's that they should not be sent into."""

import os
import re
import sysconfig
from enum import Enum
from pathlib import Path

RELAYS = ("handle_torch_function", "__torch_function__")
"""torch's functions that only pass a call on, as they do with each under a default device."""
_WORKBENCH = Path(__file__).parents[1]
_INSTRUMENTS = tuple(f"{_WORKBENCH / folder}{os.sep}" for folder in ("watching", "timing/profile"))
_STANDARD = Path(sysconfig.get_path("stdlib"))
_INSTALLED = ("site-packages", "dist-packages")
_ESCAPE = re.compile(r"\\(?:x[89a-f][0-9a-f]|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")


class FrameKind(Enum):
    USER = 1
    LIBRARY = 2
    TORCH = 3
    INTERNAL = 4


_USER, _LIBRARY, _TORCH, _INTERNAL = FrameKind
_own_packages: set[str] = set()


class _FrameKinds(dict[str, FrameKind]):
    def __missing__(self, filename: str) -> FrameKind:
        self[filename] = kind = _kind_of(filename)
        return kind


FRAME_KINDS = _FrameKinds()


def claim_package(name: str) -> None:
    """The package that was run with -m is the user's, even if it is installed."""
    if name not in ("torch", "accelerate", "pytest"):  # These only start the user's code.
        _own_packages.add(name)
        FRAME_KINDS.clear()


def is_instrument(filename: str) -> bool:
    """Whether it is the watcher's or the profiler's, whose frames stand among the script's."""
    return filename.startswith(_INSTRUMENTS)


def _kind_of(filename: str) -> FrameKind:
    path = Path(filename)
    if filename.startswith(("<frozen", "<eval_with_key")) or "torchinductor_" in filename:
        return _INTERNAL
    if filename == "<string>":  # dataclasses' generated methods, and what starts a child process
        return _INTERNAL
    if path.is_relative_to(_WORKBENCH):
        return _INTERNAL if is_instrument(filename) else _LIBRARY
    inside = inside_packages(path)
    if inside is None:
        return _INTERNAL if path.is_relative_to(_STANDARD) else _USER
    if inside.parts[0].removesuffix(".py") in _own_packages:
        return _USER
    return _TORCH if inside.parts[0] == "torch" else _LIBRARY


def users_last_line(trace: str) -> tuple[str, int] | None:
    """The user's innermost file and line in what `faulthandler` wrote, if any."""
    own_thread = trace.partition("Current thread")[2] or trace
    for escaped, line in re.findall(r'(?m)^  File "(.*)", line (\d+)', own_thread):
        # What is not ASCII is written as escapes.
        name = _ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)), escaped)
        if FRAME_KINDS[name] is _USER:
            return name, int(line)
    return None


def inside_packages(path: Path) -> Path | None:
    marks = [i for i, part in enumerate(path.parts[:-1]) if part in _INSTALLED]
    return Path(*path.parts[marks[-1] + 1 :]) if marks else None
