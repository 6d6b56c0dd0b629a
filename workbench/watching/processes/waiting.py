"""Loads the watcher only when a process imports a library of interest, or fails.

Until then, a Python of the run has paid for one line in the journal and one more finder of modules.
"""

from __future__ import annotations

import atexit
import os
import sys

from . import journal
from .inheritance import Inheritance, hide_hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

# With those that import torch on the way: one that is half imported cannot be hooked.
_LIBRARIES = {
    *("torch", "gymnasium", "gym", "pettingzoo", "envpool", "pufferlib", "stable_baselines3"),
    *("torchrl", "skrl", "lightning", "pytorch_lightning", "transformers"),
    *("lightning_fabric", "rsl_rl", "tensorboardX", "wandb"),
}

RESIDENT = "resident"
"""A file of the run's, which names the module that is loaded in the watcher's place, if any."""

_current: _Waiter | None = None


def begin(ticket: str) -> None:
    """Joins the run that the ticket names, in place of any that this process was forked from."""
    global _current
    parent, depth, folder = ticket.split(":", 2)
    if _current and _current.folder == folder:
        return
    if _current:
        _current.leave()
    hide_hook()
    if journal.note(folder, "started", journal.birth(os.getpid())):
        replaces_parent = int(parent) == os.getpid()
        _current = waiter = _Waiter(folder, int(depth) - replaces_parent)
        is_command = not waiter.depth and (replaces_parent or int(parent) == os.getppid())
        is_command |= not waiter.depth and bool(waiter.resident)  # It may import no library.
        if is_command or not _LIBRARIES.isdisjoint(sys.modules):
            waiter.wake()


class _Waiter:
    """The first finder of modules, until it has woken the watcher."""

    def __init__(self, folder: str, depth: int) -> None:
        self.folder, self.depth = folder, depth
        self._pid = os.getpid()
        self._inheritance = Inheritance(folder, depth + 1)
        self._lifetime: Any = None
        self.resident = ""
        if os.path.exists(path := os.path.join(folder, RESIDENT)):
            with open(path, encoding="utf-8") as file:
                self.resident = file.read()
        sys.meta_path.insert(0, self)
        # Registered first, so it runs last: after the script's threads and its own exit handlers.
        atexit.register(self._at_exit)

    def leave(self) -> None:
        self._stop_waiting()
        self._inheritance.end()

    def _stop_waiting(self) -> bool:
        """Returns whether it still was."""
        if waiting := self in sys.meta_path:
            # A new list, since an import may be going through the present one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        return waiting

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "workbench":  # If it is ours, only its `log` and `watch` need a session.
            from .loading import ask_others, is_ours

            if not is_ours(ask_others(self, name, path, target)):
                self.wake(privately=True)
        elif name.partition(".")[0] in _LIBRARIES or name == "workbench.watching.api":
            self.wake()
        if self in sys.meta_path:
            return None
        finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
        return next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)

    def wake(self, privately: bool = False) -> None:
        if not self._stop_waiting():
            return
        try:
            from .loading import load

            self._lifetime = load(self.resident or "watching.processes.lifetime", privately)
            self._lifetime.begin(self.folder, self.depth + (os.getpid() != self._pid))
        except Exception as error:
            why = f"the watcher could not start there ({type(error).__name__}: {error})"
            journal.note(self.folder, "broken", why[:500])

    def _at_exit(self) -> None:
        if hasattr(sys, "last_value"):  # It has failed, and its line may explain the run's failure.
            self.wake()
        if self._lifetime:
            self._lifetime.end()
