"""Bokeh and Panel each collect all garbage when a tab closes, and every other tab waits."""

import gc
import time

from tornado.ioloop import IOLoop

_REST_SECONDS = 60
_YOUNG_OBJECTS = 10_000


class _Collector:
    """Stands in for `gc.collect`. One collection serves all who ask within a minute."""

    def __init__(self) -> None:
        self._collect, self._loop = gc.collect, IOLoop.current()
        self._collected_at: float | None = None
        self._is_due = False

    def __call__(self, generation: int = 2) -> int:
        if not self._is_due:
            self._is_due, last = True, self._collected_at
            wait = 0 if last is None else last + _REST_SECONDS - time.monotonic()
            self._loop.add_callback(self._loop.call_later, wait, self._run)
        return 0

    def _run(self) -> None:
        self._is_due, self._collected_at = False, time.monotonic()
        self._collect()


def collect_seldom() -> None:
    """Call it once, on the server's thread."""
    gc.collect()
    gc.freeze()  # There is no garbage among the libraries.
    gc.set_threshold(_YOUNG_OBJECTS)
    gc.collect = _Collector()
