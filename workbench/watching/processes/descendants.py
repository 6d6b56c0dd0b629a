"""What Linux tells of the processes beneath one. Elsewhere there seem to be none."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from workbench.watching.processes.journal import status_of

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "busybox", "fish", "tcsh")


def children_of(pid: int) -> list[int]:
    found: list[int] = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            found += map(int, _read(pid, f"task/{thread.name}/children").split())
    return found


def beneath(pid: int, without: Collection[int] = ()) -> Iterator[tuple[int, int]]:
    """Gives each descendant with its parent, but for those `without` and theirs."""
    for child in children_of(pid):
        if child not in without:
            yield child, pid
            yield from beneath(child, without)


def runs_torch(pid: int, parent: int) -> bool:
    """Whether it has loaded torch itself, and did not merely get it by being forked."""
    if "python" not in _program(pid) or _read(pid, "cmdline") == _read(parent, "cmdline"):
        return False
    return b"libtorch_python" in _read(pid, "maps")


def command_of(pid: int) -> list[str]:
    return os.fsdecode(_read(pid, "cmdline")).rstrip("\0").split("\0")


def is_shell(pid: int) -> bool:
    return _program(pid) in _SHELLS


def catches(pid: int, number: int) -> bool:
    """Whether it has a handler for the signal."""
    mask = _read(pid, "status").partition(b"SigCgt:")[2].split()[:1] or [b"0"]
    return bool(int(mask[0], 16) >> (number - 1) & 1)


def seconds_used(pid: int) -> float:
    """Gives a live process's CPU time."""
    return sum(map(int, status_of(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def wait_for_end(pids: Collection[int], seconds: float) -> list[int]:
    """Waits at most so long, and returns those that are still alive."""
    deadline = time.monotonic() + seconds
    while (alive := [pid for pid in pids if status_of(pid)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return alive


def _program(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/exe").readlink().name
    except OSError:
        return ""


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""
