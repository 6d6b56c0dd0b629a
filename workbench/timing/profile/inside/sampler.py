"""A thread that looks at the stacks of the timed threads, some hundred times a second."""

import ctypes
import random
import sys
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from time import perf_counter, sleep, thread_time
from types import FrameType

from workbench.core.frames import is_instrument
from workbench.timing.profile.inside.stacks import Stacks, role_of
from workbench.timing.profile.inside.track import Track
from workbench.timing.profile.records import BACKWARD, RESETTING, Role

_SHARE_OF_TIME, _PAUSE_PER_DELAY = 0.02, 8
_USUAL_MOST = 0.0002
"""Seconds for a sample. A longer one has met new code, which says nothing of the next."""
_SHORTEST_PAUSE, _LONGEST_PAUSE, _SAMPLES_PER_RUN = 0.001, 0.01, 1000
_PROMPT_SWITCH = 25e-6
"""Python's switch interval while the sampler sleeps. With the usual 5 ms it would get its turn only
where the script lets go of the interpreter, and so never see a line of pure Python. With much
less it would spin during native calls that keep the interpreter.
"""
_PR_SET_TIMERSLACK = 29


class Sampler:
    """Gives each track the stacks at which its thread was found, with the time between samples."""

    def __init__(
        self,
        tracks: dict[int, Track],
        stacks: Stacks,
        on_new_stack: Callable[[Track, FrameType], None],
        guard: AbstractContextManager[object],
    ) -> None:
        """`tracks` is by thread. `on_new_stack` is told of each stack outside an environment's
        call, once before the thread's first update and once after it.
        """
        self._tracks, self._stacks, self._on_new_stack = tracks, stacks, on_new_stack
        self._guard = guard
        self._outside: set[tuple[int, bool]] = set()
        self._positions: dict[int, tuple[int, int]] = {}
        self._usual_switch, self._our_switch = sys.getswitchinterval(), 0.0
        self._cost = 0.0
        """For how long one sample keeps the interpreter, smoothed."""
        self._delay = 0.0
        """How late it wakes, smoothed. On a busy machine the script then waits for it too."""
        self._is_wanted = False
        self._sampling = allocate_lock()

    def start(self) -> None:
        """The thread is not one of `threading`'s, which a script may list and join."""
        if not self._is_wanted:
            self._is_wanted = True
            start_new_thread(self._run, ())

    def stop(self, was_forked: bool = False) -> None:
        self._is_wanted = False
        if not was_forked:  # Waits for a sample that is being taken.
            with self._sampling:
                pass
        self._restore_switch()

    def _run(self) -> None:
        with suppress(OSError, AttributeError, TypeError):  # Linux adds 50 µs to each short wait.
            ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1))
        jitter, last = random.Random(0), perf_counter()
        with self._guard:
            while True:
                pause = self._pause(last) * jitter.uniform(0.5, 1.5)  # Never in step with a loop.
                sleep(pause)
                self._restore_switch()
                woke, used = perf_counter(), thread_time()
                late = min(woke - last - pause, _LONGEST_PAUSE / _PAUSE_PER_DELAY)
                self._delay += (late - self._delay) / 16
                with self._sampling:
                    if not self._is_wanted:
                        return
                    if self._sample(woke - last):
                        sys.setswitchinterval(_PROMPT_SWITCH)
                        self._our_switch = sys.getswitchinterval()
                self._cost += (min(thread_time() - used, _USUAL_MOST) - self._cost) / 16
                last = perf_counter()

    def _restore_switch(self) -> None:
        if (interval := sys.getswitchinterval()) == self._our_switch:
            sys.setswitchinterval(self._usual_switch)
        else:
            self._usual_switch = interval

    def _pause(self, now: float) -> float:
        age = now - min((track.started for track in list(self._tracks.values())), default=now)
        pause = age / _SAMPLES_PER_RUN if age >= 0 else _LONGEST_PAUSE / 2
        least = max(_SHORTEST_PAUSE, self._cost / _SHARE_OF_TIME, self._delay * _PAUSE_PER_DELAY)
        return max(min(pause, _LONGEST_PAUSE), least)

    def _sample(self, seconds: float) -> bool:
        """Returns whether at most one thread is at work. Several must keep their usual turns."""
        frames = {
            thread: frame
            for thread, frame in sys._current_frames().items()
            if frame.f_code is not Sampler._sample.__code__
        }
        before, self._positions = (
            self._positions,
            {t: (id(f), f.f_lasti) for t, f in frames.items()},
        )
        moved = {thread for thread, at in self._positions.items() if before.get(thread) != at}
        for thread, frame in frames.items():
            if (track := self._tracks.get(thread)) and not is_instrument(frame.f_code.co_filename):
                state, sampled = track.state, track.sampled
                if state == BACKWARD and len(frames) > len(self._tracks):
                    frame = next(filter(_compiles, frames.values()), frame)
                stack = self._stacks.number(frame)
                if sys._current_frames().get(thread) is not frames[thread]:
                    continue  # It ran meanwhile, so the stack may join the parts of two moments.
                # A thread that has not moved is in a long call, which the sampler does not hold up.
                sampled.append((stack, seconds, self._cost * (thread in moved)))
                if state > RESETTING and (stack, not track.updates) not in self._outside:
                    self._outside.add((stack, not track.updates))
                    self._on_new_stack(track, frame)
        return len(moved) <= 1 and len(frames.keys() & self._tracks.keys()) <= 1


def _compiles(frame: FrameType | None) -> bool:
    """A GPU's backward pass runs, and is compiled, in a thread of torch's."""
    while frame and role_of(frame) is not Role.COMPILES:
        frame = frame.f_back
    return frame is not None
