"""Records one window for the trace: torch's profiler, and where the training loop was meanwhile."""

import os
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.timing.profile.inside.track import Track
from workbench.timing.profile.records import CLOCK_RANGE, RESETTING

if TYPE_CHECKING:
    from workbench.timing.profile.inside.session import Session

_MOST_CALLS, _MOST_LINES = 100_000, 5000
_LOG_LEVEL, _SILENT = "KINETO_LOG_LEVEL", "6"
"""Torch's profiler reads this as it first starts. It would print among the script's output."""
_OWN_PROFILER = (
    "The script has a profiler of its own, whose cost is in these figures. Torch allows only one, "
    "so the trace may have the phases without torch's operations."
)


class Tracer:
    """Follows the lines of the functions that call the hooks, since phases begin at such lines."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._may_use_torch = self._is_starting = False
        self._profiler: Any = None
        self._clock = 0.0
        """When the range `CLOCK_RANGE` ended, which ties our times to those of torch's profiler."""
        self._lines: list[tuple[float, int]] = []
        self._followed: set[int] = set()
        self._calls = 0

    def see_torch(self, give_way: Callable[[], None]) -> None:
        """`give_way` ends the window, when the script makes a profiler."""

        def make(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
            if self._may_use_torch and not self._is_starting:
                self._may_use_torch = False
                self._session.write(note=_OWN_PROFILER)
                if self._profiler:
                    give_way()
            original(*args, **kwargs)

        torch, self._may_use_torch = sys.modules["torch"], True
        older = torch.autograd.profiler
        for kind in (torch.profiler.profile, older.profile, older.emit_nvtx, older.emit_itt):
            self._session.patches.wrap(kind, "__init__", make)

    def start(self, track: Track) -> None:
        # Torch's profiler must be set up in the thread that imported it.
        if self._may_use_torch and track.thread is threading.main_thread():
            self._start_profiler()
        track.moves, self._lines, self._calls = [(perf_counter(), track.state)], [], 0
        if sys.gettrace() is None:  # Else a debugger or coverage has it.
            self._followed = self._session.stacks.calling_codes
            for frame in _callers(sys._getframe()):
                frame.f_trace = self._see_line
            self._lines.append((perf_counter(), self._session.stacks.number(sys._getframe())))
            sys.settrace(self._see_call)

    def _start_profiler(self) -> None:
        torch = sys.modules["torch"]
        activities = [torch.profiler.ProfilerActivity.CPU]
        activities += [torch.profiler.ProfilerActivity.CUDA] * torch.cuda.is_initialized()
        self._is_starting = True
        os.putenv(_LOG_LEVEL, os.environ.get(_LOG_LEVEL, _SILENT))
        try:
            profiler = torch.profiler.profile(activities=activities)
            profiler.start()
        finally:
            self._is_starting = False
            if _LOG_LEVEL not in os.environ:
                os.unsetenv(_LOG_LEVEL)
        self._profiler = profiler
        for _ in range(2):  # The first is slow.
            with torch.profiler.record_function(CLOCK_RANGE):
                pass
        self._clock = perf_counter()

    def _see_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._calls += 1
        if self._calls > _MOST_CALLS or len(self._lines) > _MOST_LINES:
            sys.settrace(None)
        is_followed = id(frame.f_code) in self._followed
        return (
            self._see_line if is_followed and self._session.here.track.state > RESETTING else None
        )

    def _see_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if len(self._lines) <= _MOST_LINES:
            at = frame.f_back if event == "return" else frame
            self._lines.append((perf_counter(), self._session.stacks.number(at)))
        return self._see_line

    def stop(self, track: Track) -> None:
        """Writes the `moves` and `lines`, each with its time, and the `file` of torch's trace."""
        if sys.gettrace() == self._see_call:
            sys.settrace(None)
        for frame in _callers(sys._getframe()):
            if frame.f_trace == self._see_line:
                frame.f_trace = None
        moves, track.moves = track.moves, None
        profiler, self._profiler, file = self._profiler, None, ""
        if profiler:
            profiler.stop()
            file = str(self._session.path(".trace.json"))
            profiler.export_chrome_trace(file)
        seen = {"moves": moves, "lines": self._lines, "file": file, "clock": self._clock}
        self._session.write(track, trace=seen)


def _callers(frame: FrameType | None) -> list[FrameType]:
    """The user's and the libraries' frames, innermost first."""
    frames = []
    while frame:
        if FRAME_KINDS[frame.f_code.co_filename] in (FrameKind.USER, FrameKind.LIBRARY):
            frames.append(frame)
        frame = frame.f_back
    return frames
