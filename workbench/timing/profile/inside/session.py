"""The profiler in one process. The start-up hook calls `begin` and `end`."""

import json
import linecache
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from time import monotonic_ns
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from workbench.core.credentials import mask
from workbench.runs.writer import versions
from workbench.timing.profile.inside.environments import Environments
from workbench.timing.profile.inside.sampler import Sampler
from workbench.timing.profile.inside.stacks import Stacks
from workbench.timing.profile.inside.track import Track
from workbench.timing.profile.inside.windows import Windows
from workbench.timing.profile.records import LOG, STARTING, STEPPING, STEPS_ENVIRONMENTS, STOPPING
from workbench.watching.commands import claim_program
from workbench.watching.context import Context
from workbench.watching.crash import Failure
from workbench.watching.options import Options
from workbench.watching.processes import journal
from workbench.watching.processes.member import ORDERS, process_name
from workbench.watching.ranks.group import place_in_job
from workbench.watching.sources import LoadedModules

if TYPE_CHECKING:
    from workbench.timing.profile.inside.updates import Updates

_current: "Session | None" = None


class _Here(threading.local):
    """A thread gets its track when it first passes a hook."""

    def __init__(self, new_track: Callable[[], Track]) -> None:
        self.track = new_track()
        self.is_optimising = False


class Session:
    """Puts the hooks in, starts the sampler, and writes what they measure to this process's log."""

    def __init__(self, meeting: Path, depth: int) -> None:
        """`meeting` is the run's folder of working files, and `depth` counts the Pythons above."""
        self._meeting, self._depth = meeting, depth
        self._key = f"{os.getpid()}-{monotonic_ns()}"
        self.context = Context(Options(), is_child=bool(depth))
        self.patches, self.stacks = self.context.patches, Stacks()
        self.set_compiler: Callable[[Any], Any] = lambda compiler: None
        self.has_optimiser = False
        self._has_told = self._has_claimed = False
        self._is_idle = False
        """Whether it is only a worker of an environment that another process times."""
        self._tracks: dict[int, Track] = {}
        self._numbers: dict[Track, int] = {}
        self._environment_codes: set[CodeType] = set()
        self._modules, self._writing = LoadedModules(meeting), threading.RLock()
        self._updates: Updates | None = None
        self.here = _Here(self._new_track)
        self.windows = Windows(self)
        self._environments = Environments(self)
        guard = self.context.findings.guard("sampling stacks")
        self.sampler = Sampler(self._tracks, self.stacks, self._environments.see_stack, guard)
        self.patches.wrap(sys, "excepthook", self._uncaught)
        self.patches.wrap(threading, "excepthook", self._thread_failed)
        self.patches.wrap(os, "_exit", _exit_at_once)
        os._exit.__module__ = "os"  # Pickle looks for it there.
        self.patches.when_imported("torch", self._on_torch)
        if not depth:
            self.sampler.start()

    def _on_torch(self, torch: ModuleType) -> None:
        from workbench.timing.profile.inside.updates import Updates

        self._updates = Updates(self)
        self.windows.see_torch()

    def _new_track(self) -> Track:
        track = Track(self.stacks, self._see_slice)
        if ended := self._tracks.get(threading.get_ident()):  # This thread has got its id.
            ended.finish(is_alive=False)
        self._tracks[threading.get_ident()], self._numbers[track] = track, len(self._numbers)
        return track

    @contextmanager
    def apart(self, part: str) -> Iterator[None]:
        """For the profiler's own work, which must neither fail the script nor be compiled."""
        compiler = self.set_compiler(None)
        try:
            with self.context.findings.guard(part):
                yield
        finally:
            self.set_compiler(compiler)

    # What the parts ask and tell

    @property
    def only_counts(self) -> bool:
        return self._environments.only_counts

    @property
    def is_capturing(self) -> bool:
        return bool(self._updates and self._updates.is_capturing)

    def learns_elsewhere(self, track: Track) -> bool:
        """Whether another thread learns, and has no environment of its own."""
        others = (other for other in list(self._numbers) if other is not track)
        return any(other.updates and not other.env_steps for other in others)

    def see_optimiser(self) -> None:
        """By now a script has usually defined its environment."""
        with self.apart("looking for environments"):
            if not self.has_optimiser:
                self.has_optimiser, self._is_idle = True, False
                self._environments.discovery.search()
                self.sampler.start()

    def see_environment(self, code: CodeType) -> None:
        if code not in self._environment_codes:
            self._environment_codes.add(code)
            self.write(environment=[os.path.abspath(code.co_filename), code.co_firstlineno])  # noqa: PTH100

    def _see_slice(self, track: Track, piece: dict[str, Any]) -> None:
        with self.apart("writing the profile"):
            if self._depth and not (self.has_optimiser or self._is_idle or track.updates):
                self._is_idle = (self._meeting / STEPS_ENVIRONMENTS).exists()
            if self._is_idle:
                self.sampler.stop()
                return
            is_learner = self.has_optimiser or not self._depth
            if track.state == STEPPING and is_learner and not self._has_claimed:
                self._claim_environments()
            self.write(track, slice=piece)
            if _current is self:
                self.sampler.start()
                self._modules.tell()
                self.windows.consider(track)
                self._environments.adapt(track, piece)

    def _claim_environments(self) -> None:
        self._has_claimed = True
        with suppress(OSError):
            (self._meeting / STEPS_ENVIRONMENTS).touch()

    def path(self, ending: str) -> Path:
        return self._meeting / f"{self._key}{ending}"

    def write(self, track: Track | None = None, **record: Any) -> None:
        """Appends a record, with any new stacks. A process that outlives its run writes nothing."""
        if self._is_idle:
            return
        with self._writing, suppress(OSError), self.path(LOG).open("a", encoding="utf-8") as log:
            if not self._has_told:
                self._has_told = True
                place = place_in_job()
                tag = f"rank {place[0]}" if place else f"pid {os.getpid()}"
                record["process"] = {
                    "name": f"{process_name()[:40]} ({tag})",
                    "versions": versions(),
                }
                record["program"] = mask("".join(linecache.getlines("<string>")))
            if track:
                record["thread"] = self._numbers[track], track.thread.name
            log.write(json.dumps(self.stacks.take_new() | record) + "\n")

    # The end

    def _uncaught(self, original: Callable[..., Any], *args: Any) -> None:
        with self.apart("explaining the script's failure"):
            error = args[1]
            if isinstance(error, KeyboardInterrupt) and (self._meeting / STOPPING).exists():
                return
            args = args[0], error, Failure(error).as_python_shows_it().__traceback__
        original(*args)

    def _thread_failed(self, original: Callable[[Any], object], ended: Any) -> None:
        """A learner's thread that dies leaves the script's exit status at 0."""
        original(ended)
        track = self._tracks.get(threading.get_ident())
        if isinstance(ended.exc_value, Exception) and track and track.updates:
            self._record_failure(ended.exc_value)

    def _record_failure(self, error: BaseException) -> None:
        with self.apart("explaining the script's failure"):
            self.write(finding=asdict(Failure(error).finding(1)))

    def finish(self) -> None:
        self.sampler.stop()
        error = getattr(sys, "last_value", None)
        trace = error.__traceback__ if isinstance(error, Exception) else None
        if not self._depth or any(track.state != STARTING for track in self._numbers):
            if error and trace and not trace.tb_frame.f_back:  # Else a test runner has left it.
                self._record_failure(error)
            with self.apart("finishing"):
                self.windows.finish(self.here.track)
                for track in list(self._tracks.values()):
                    track.finish(is_alive=track.thread.is_alive())
                if self._updates:
                    self._updates.note_device()
                self._modules.tell()
        self.patches.undo()
        for found in self.context.findings.in_order():
            self.write(finding=asdict(found))


def begin(meeting: str, depth: int, forked: bool = False) -> None:
    global _current
    with suppress(FileNotFoundError):  # The run is over.
        orders = json.loads(Path(meeting, ORDERS).read_text(encoding="utf-8"))
        journal.note(meeting, "watching", journal.birth(os.getpid()))
        if not forked:
            claim_program(orders["options"]["arguments"])
        _current = Session(Path(meeting), depth)


def end() -> None:
    global _current
    if session := _current:
        _current = None
        session.finish()


def _exit_at_once(original: Callable[[int], NoReturn], status: int) -> NoReturn:
    """Forked children end this way, as do simulators that hang on a normal exit."""
    try:
        end()
    finally:
        original(status)


def _after_fork() -> None:
    """Takes the parent's hooks out, and gives the child a session of its own."""
    global _current
    if parent := _current:
        _current, parent._is_idle = None, True
        parent.sampler.stop(was_forked=True)
        parent.patches.undo()
        with suppress(Exception):
            begin(str(parent._meeting), parent._depth + 1, forked=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
