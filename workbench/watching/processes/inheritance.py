"""Hands the start-up hook on to child processes, and notes how they end.

The hook's two variables are kept in the process's real environment, which children inherit, but
not in `os.environ`, which the script reads. A child with an environment of its own gets them added.
"""

from __future__ import annotations

import os
import sys

from . import journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

TICKET, PATH = "WORKBENCH_WATCH_TICKET", "PYTHONPATH"
HOOK = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")

# The functions beneath all ways to start a program, and the position of the environment in each.
_STARTERS = (
    ("_posixsubprocess", "fork_exec", 5),
    ("subprocess", "_fork_exec", 5),
    ("_winapi", "CreateProcess", 6),
    ("os", "execve", 2),
    ("os", "posix_spawn", 2),
    ("os", "posix_spawnp", 2),
    ("os", "system", 1),
)
_SIGKILL = 9


def ticket_for(folder: str, depth: int) -> str:
    """Tells a child who started it, how many Pythons of the run are above it, and where it is."""
    return f"{os.getpid()}:{depth}:{folder}"


def hooked(path: str | None) -> str:
    """Puts the hook at the front of a value of PYTHONPATH."""
    return f"{HOOK}{os.pathsep}{path}" if path else HOOK


def with_hook(variables: Mapping[Any, Any], ticket: str) -> dict[str, str]:
    """Adds the hook to an environment, unless that has one for another run."""
    plain = {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}
    return plain if TICKET in plain else plain | {TICKET: ticket, PATH: hooked(plain.get(PATH))}


def hide_hook() -> None:
    """Takes out of `os.environ` what this process inherited."""
    os.environ.pop(TICKET, None)
    entries = os.environ.get(PATH, "").split(os.pathsep)
    if HOOK in entries:
        del os.environ[PATH]
        if others := [entry for entry in entries if entry != HOOK]:
            os.environ[PATH] = os.pathsep.join(others)


class Inheritance:
    """Gives the hook to every program that this process starts, until `end`."""

    def __init__(self, folder: str, depth: int, on_start: Callable[[], object] = bool) -> None:
        """`depth` is that of its children. `on_start` is called before each is started."""
        self._folder, self._on_start = folder, on_start
        self.ticket = ticket_for(folder, depth)
        self._replaced: list[tuple[Any, str, Any, Any]] = []
        os.putenv(TICKET, self.ticket)
        os.putenv(PATH, hooked(os.environ.get(PATH)))
        __import__("_winapi" if sys.platform == "win32" else "_posixsubprocess")
        for module, name, position in _STARTERS:
            self._wrap(module, name, self._starter(position))
        self._wrap("os", "putenv", self._putenv)
        self._wrap("os", "unsetenv", self._unsetenv)
        self._wrap("os", "waitpid", self._waitpid)
        self._wrap("os", "kill", self._kill)

    def end(self) -> None:
        replaced, self._replaced = self._replaced, []
        for module, name, original, ours in replaced:
            if getattr(module, name) is ours:
                setattr(module, name, original)
        for name in (TICKET, PATH):
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)

    def _wrap(self, module_name: str, name: str, around: Callable[..., Any]) -> None:
        module = sys.modules.get(module_name)
        if (original := getattr(module, name, None)) is None:
            return

        def ours(*args: Any, **kwargs: Any) -> Any:
            if self._replaced:
                return around(original, *args, **kwargs)
            return original(*args, **kwargs)

        # Pickle finds a function by these.
        ours.__module__, ours.__name__, ours.__qualname__ = module_name, name, name
        self._replaced.append((module, name, original, ours))
        setattr(module, name, ours)

    def _starter(self, position: int) -> Callable[..., Any]:
        def start(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            given = list(args)
            try:
                self._on_start()
                if len(given) > position and given[position] is not None:
                    given[position] = self._passed_on(given[position])
            except Exception:  # The function itself will say what is wrong with its arguments.
                pass
            return original(*given, **kwargs)

        return start

    def _passed_on(self, variables: Any) -> Any:
        if not isinstance(variables, list):
            return with_hook(variables, self.ticket)
        named = with_hook(dict(entry.split(b"=", 1) for entry in variables), self.ticket)
        return [os.fsencode(f"{name}={value}") for name, value in named.items()]

    def _putenv(self, original: Callable[..., None], name: Any, value: Any) -> None:
        original(name, hooked(os.fsdecode(value)) if name in (PATH, PATH.encode()) else value)

    def _unsetenv(self, original: Callable[..., None], name: Any) -> None:
        original(name)
        if name in (PATH, PATH.encode()):
            os.putenv(PATH, "")

    def _waitpid(self, original: Callable[..., tuple[int, int]], *args: Any) -> tuple[int, int]:
        """A process that exits from C, or is killed, cannot tell its own status."""
        pid, status = original(*args)
        if pid and sys.platform != "win32":
            if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                journal.note(self._folder, "ended", os.waitstatus_to_exitcode(status), pid)
        return pid, status

    def _kill(self, original: Callable[..., None], pid: int, number: int) -> None:
        if number == _SIGKILL and pid != os.getpid():
            journal.note(self._folder, "killed", pid=pid)
        original(pid, number)
