"""Finds what makes reinforcement learning slow on a GPU.

`Slowness` runs inside the script and returns plain data. `findings.judge` puts that in a report.
"""

import math
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

from workbench.watching.findings import RAISE_VARIABLE
from workbench.watching.patches import Patches


class Slowness:
    """Looks at every call of torch in the close windows, and at the compiler all the time.

    Make it as soon as the script has imported torch, or early recompilations are missed. A window
    follows the one thread that starts it, which must also stop it. Nothing here raises: after a
    failure it looks no further, and its result says so.
    """

    def __init__(self) -> None:
        self._fault = ""
        self._thread: int | None = None
        """The one that the open window follows."""
        self._patches = Patches(self._guard)
        with self._guard("starting"):
            # These import torch, which the command that reads the result need not have.
            from workbench.timing.profile.slowness.calls import Calls
            from workbench.timing.profile.slowness.hooks import Hooks
            from workbench.timing.profile.slowness.recompiles import Recompiles

            self._recompiles = Recompiles(self._patches, self._guard)
            self._calls = Calls()
            self._hooks = Hooks(self._calls, self._patches, self._guard)
            os.register_at_fork(after_in_child=self.stop)

    def start(self, training_began: float = math.inf) -> None:
        """Opens a window, in which the script runs several times slower.

        `training_began` is the `perf_counter` of the first step. A clock that was read since then,
        but outside the windows, may have started a timer; one read before it starts a meter.
        """
        if self._thread is None and not self._fault:
            self._thread = get_ident()
            with self._guard("opening a window"):
                self._calls.open_window(training_began)
                self._hooks.put_on()

    def stop(self) -> None:
        if self._thread == get_ident():
            self._thread = None
            with self._guard("closing a window"):
                self._hooks.take_off()
                self._calls.forget()

    def see_env_step(self, action: Any, result: Any) -> None:
        """Call it after the outermost `step` of an environment, with its argument and result."""
        if self._thread == get_ident() and not self._fault:
            with self._guard("looking at an environment's step"), self._hooks.unseen():
                self._calls.see_env_step(action, result)

    def see_optimiser_step(self, optimiser: Any) -> None:
        if self._thread == get_ident() and not self._fault:
            with self._guard("looking at an optimiser's step"), self._hooks.unseen():
                self._calls.see_optimiser_step(optimiser)

    def result(self) -> dict[str, Any]:
        """What has been seen so far, as data for JSON. It may be asked for at any time."""
        seen: dict[str, Any] = {}
        if not self._fault:
            with self._guard("adding up"):
                seen = self._calls.result() | self._recompiles.result() | self._hooks.result()
        return {"fault": self._fault} if self._fault else seen

    def close(self) -> None:
        """Takes every hook out."""
        self.stop()
        self._patches.undo()

    @contextmanager
    def _guard(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if os.environ.get(RAISE_VARIABLE):
                raise
            cause = traceback.format_exception_only(error)[-1].strip()[:300]
            self._fault = self._fault or f"the profiler failed while {part} ({cause})"
