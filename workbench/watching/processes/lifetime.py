"""Starts the session of a process that a run has reached, and ends it however Python ends."""

import atexit
import ctypes
import faulthandler
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import CodeType, FrameType, ModuleType, TracebackType
from typing import Any, NoReturn

from workbench.core.credentials import mask_arguments
from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.watching import session
from workbench.watching.backends.environments.discovery import PICKLERS
from workbench.watching.commands import claim_program
from workbench.watching.crash import Failure
from workbench.watching.events import MayEnd
from workbench.watching.patches import Patches
from workbench.watching.processes import inheritance, journal
from workbench.watching.processes.member import ORDERS, Member

# Where pools wrap up a task's exception, to raise it again in the process that gave the task.
_HANDOVERS = {
    "multiprocessing.pool": "ExceptionWithTraceback",
    "concurrent.futures.process": "_ExceptionWithTraceback",
    "ray.exceptions": "RayTaskError",
}
_HYDRA = "hydra._internal.callbacks"


def begin(meeting: str, depth: int, forked: bool = False, job: str = "") -> None:
    if session.current or not Path(meeting, ORDERS).exists():
        return
    journal.note(meeting, "watching", journal.birth(os.getpid()))
    member = Member(Path(meeting), depth)
    member.job = job
    options = replace(member.options, seeds=_seeds_to_replay(member, forked))
    if not forked:
        claim_program(member.options.arguments)
    watching = session.Session(member, options)
    _Endings(watching, member)
    patches = watching.context.patches
    patches.when_imported(_HYDRA, partial(_on_hydra, watching))
    for name in PICKLERS if depth else ():
        patches.when_imported(name, partial(_on_pickler, patches))


def end() -> None:
    if watching := session.current:
        error = getattr(sys, "last_value", None)  # The script may have its own `excepthook`.
        if error and error.__traceback__ and not error.__traceback__.tb_frame.f_back:
            _record(watching, error)
        report = watching.finish()
        if not watching.is_stored:  # A full disk: the run will not get these findings.
            print(*report.findings, sep="\n", file=sys.stderr)


def _record(watching: session.Session, error: BaseException) -> None:
    if watching is session.current and watching.state == "running":
        watching.ended_by(error)


def _seeds_to_replay(member: Member, forked: bool) -> dict[str, Any] | None:
    """A process stands for the one of the first run that got its session in the same turn."""
    if not member.options.seeds:
        return None
    turns = [pid for kind, pid, _ in journal.read(str(member.meeting))[0] if kind == "watching"]
    turn = len(turns) - 1 - turns[::-1].index(os.getpid())
    seeds = member.options.seeds.get(str(turn), {})
    inherited = ("torch", "torch_cuda", "numpy") if forked else ()
    return {name: value for name, value in seeds.items() if name not in inherited} or None


def _on_hydra(watching: session.Session, module: ModuleType) -> None:
    """Each job of a sweep gets a session of its own, as if it were a process."""

    def start_job(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        member = watching.member
        with watching.context.findings.guard("starting Hydra's next job"):
            overrides = " ".join(mask_arguments(list(kwargs["config"].hydra.overrides.task)))
            if watching.context.clock.step and watching.state == "running":
                watching.finish()
                if member.traces_crashes:
                    faulthandler.disable()
                begin(str(member.meeting), member.depth, job=overrides)
            else:
                member.job = overrides
        return original(*args, **kwargs)

    if "on_job_start" in vars(module.Callbacks):
        watching.context.patches.wrap(module.Callbacks, "on_job_start", start_job)


def _on_pickler(patches: Patches, module: ModuleType) -> None:
    if "_make_function" in vars(module):
        patches.wrap(module, "_make_function", _with_file)


def _with_file(original: Callable[..., Any], code: CodeType, /, *args: Any) -> Any:
    """Gives a function that was sent by value the name of its file, which cloudpickle drops."""

    def named(inner: Any) -> Any:
        if not isinstance(inner, CodeType):
            return inner
        return inner.replace(co_filename=file, co_consts=tuple(map(named, inner.co_consts)))

    file: Any = args[0].get("__file__") if args and isinstance(args[0], dict) else None
    is_nameless = isinstance(file, str) and code.co_filename == "<dynamic-code>"
    return original(named(code) if is_nameless else code, *args)


class _Endings:
    """Tells the session of the exception or the exit that ends its process."""

    def __init__(self, watching: session.Session, member: Member) -> None:
        self._watching, self._member = watching, member
        patches = watching.context.patches
        patches.wrap(sys, "excepthook", self._uncaught)
        patches.wrap(traceback, "print_exc", self._printed)
        patches.wrap(sys, "exit", self._exit)
        patches.wrap(sys.modules["_sitebuiltins"].Quitter, "__call__", self._exit)
        patches.wrap(os, "_exit", self._exit_at_once)
        os._exit.__module__ = "os"  # Pickle looks for it there.
        patches.wrap(ctypes.CDLL, "__getitem__", self._look_up)
        for name in _HANDOVERS:
            patches.when_imported(name, self._on_pool)

    def _look_up(self, original: Callable[..., Any], library: Any, name: Any) -> Any:
        if name in ("exit", "_exit", "_Exit", "quick_exit"):
            self._watching.context.events.emit(MayEnd())
        return original(library, name)

    def _uncaught(self, original: Callable[..., Any], *args: Any) -> None:
        error: Any = args[1] if len(args) == 3 else None
        last: Any = getattr(sys, "last_value", False)
        if error is last:  # Python itself is calling.
            _record(self._watching, error)
            with suppress(Exception):
                args = args[0], error, Failure(error).as_python_shows_it().__traceback__
        original(*args)

    def _printed(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A child of `multiprocessing` prints its own exception."""
        _, error, trace = sys.exc_info()
        if error and trace and _starts_child(trace.tb_frame):
            _record(self._watching, error)
        original(*args, **kwargs)

    def _on_pool(self, module: ModuleType) -> None:
        def wrap_up(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if self._member.depth and isinstance(error := sys.exc_info()[1], Exception):
                self._watching.task_failed(error)
            original(*args, **kwargs)

        if owner := getattr(module, _HANDOVERS[module.__name__], None):
            self._watching.context.patches.wrap(owner, "__init__", wrap_up)

    def _exit(self, original: Callable[..., NoReturn], *args: Any, **kwargs: Any) -> NoReturn:
        """No hook is given a SystemExit, so one that is not for 0 gets a `_Witness`."""
        handled = sys.exc_info()[1]
        try:
            original(*args, **kwargs)
        except SystemExit as leaving:
            with self._watching.context.findings.guard("noting an exit"):
                if leaving.code and (error := self._cause(leaving, handled, sys._getframe(2))):
                    vars(leaving)["_workbench"] = _Witness(self._watching, error, leaving.code)
            raise

    def _cause(
        self, leaving: SystemExit, handled: BaseException | None, caller: FrameType
    ) -> BaseException | None:
        """Hydra and `mp.spawn` exit on the user's exception, and Ray to end an idle worker."""
        if FRAME_KINDS[caller.f_code.co_filename] is not FrameKind.USER:
            if isinstance(handled, Exception) and Failure(handled).site.own:
                return handled
            if self._member.depth:
                return None
        trace = None
        for frame, line in traceback.walk_stack(caller):
            trace = TracebackType(trace, frame, frame.f_lasti, line)
        return SystemExit(leaving.code).with_traceback(trace)

    def _exit_at_once(self, original: Callable[[int], NoReturn], status: int) -> NoReturn:
        """Forked children end this way, as do simulators that hang on a normal exit."""
        try:
            if status:
                _record(self._watching, SystemExit(status))
            end()
        finally:
            original(status)


class _Witness:
    """Dies with its SystemExit. If that was not caught on its way, it has ended the script."""

    def __init__(self, watching: session.Session, error: BaseException, code: object) -> None:
        self._ending = watching, error, code if isinstance(code, int) else 1

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()

    def __del__(self) -> None:
        with suppress(Exception):
            (watching, error, status), caller = self._ending, sys._getframe().f_back
            if (caller is None or _starts_child(caller)) and watching.state == "running":
                watching.ended_by(error, status)


def _starts_child(frame: FrameType) -> bool:
    place = frame.f_globals.get("__name__"), frame.f_code.co_name
    return place == ("multiprocessing.process", "_bootstrap")


def _after_fork() -> None:
    """Takes the parent's hooks out, and gives the child a session of its own."""
    if (parent := session.current) is None:
        return
    session.current = None
    parent.context.patches.undo()
    if parent.member.traces_crashes:
        faulthandler.disable()
    caller = sys._getframe().f_back
    if caller and Path(caller.f_code.co_filename).name == Path(inheritance.__file__).name:
        return  # It runs a `preexec_fn`, and then another program.
    meeting = str(parent.member.meeting)
    try:
        begin(meeting, parent.member.depth + 1, forked=True)
        if parent.member.host:
            atexit.register(end)
    except Exception as error:
        journal.note(meeting, "broken", f"the watcher could not start there ({error})"[:500])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
