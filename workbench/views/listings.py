"""What is in the folder of runs. All tabs share one look at it, as it may hold thousands."""

import time
from collections.abc import Callable
from pathlib import Path

from workbench.engine.pool import Engine
from workbench.formats.log_places import log_folders
from workbench.runs.folder import list_runs

_REST = 20  # times as long as a look took


class _Listing:
    def __init__(self, look: Callable[[Path], list[Path]], seconds: float) -> None:
        self._look, self._seconds = look, seconds
        self._root: Path | None = None
        self._found: list[Path] = []
        self._until = 0.0

    def __call__(self, root: Path, engine: Engine) -> list[Path]:
        """Those that the visitor whose `engine` it is may see."""
        if root != self._root or time.monotonic() >= self._until:
            began = time.thread_time()
            self._root, self._found = root, self._look(root)
            rest = max(self._seconds, _REST * (time.thread_time() - began))
            self._until = time.monotonic() + rest
        return engine.visible(root, self._found)


runs_in = _Listing(list_runs, 0.4)
logs_in = _Listing(log_folders, 2.0)
