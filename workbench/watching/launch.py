"""Runs in the script's process: puts the hooks in, then runs the script as Python would."""

import atexit
import builtins
import faulthandler
import importlib.machinery
import json
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from workbench.core import frames
from workbench.runs.writer import RunWriter
from workbench.watching import session
from workbench.watching.crash import Failure
from workbench.watching.folders import CRASH_TRACE, OPTIONS
from workbench.watching.options import Options, Stop
from workbench.watching.ranks.group import RankGroup
from workbench.watching.stopping import STOPPED


def main(folder: Path, arguments: list[str]) -> None:
    stored = json.loads((folder / OPTIONS).read_text(encoding="utf-8"))
    options = Options(**stored | {"arguments": arguments})
    if not faulthandler.is_enabled():
        faulthandler.enable(os.open(folder / CRASH_TRACE, os.O_WRONLY | os.O_CREAT, 0o644))
    subject = arguments[1] if arguments[0] == "-m" else arguments[0]
    group = RankGroup(Path(options.group[0]), *options.group[1:]) if options.group else None
    watching = session.Session(RunWriter(folder), subject, options, group)
    # Registered first, so it runs last: after the script's threads, and its own exit handlers.
    atexit.register(_finish, watching)
    watching.context.patches.wrap(os, "_exit", _exit_at_once)
    sys.orig_argv[1:] = arguments
    try:
        _run(arguments)
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        if session.current is watching:
            watching.ended_by(error)
        _leave(error)


def _run(arguments: list[str]) -> None:
    launcher, main = sys.modules["__main__"], ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"], sys.modules["__workbench_launcher__"] = main, launcher
    as_python_would = not os.environ.get("PYTHONSAFEPATH")
    if arguments[0] == "-m":
        sys.argv[:] = ["-m", *arguments[2:]]
        sys.path[:0] = [str(Path.cwd())] * as_python_would
        frames.claim_package(arguments[1].partition(".")[0])
        runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]
        return
    sys.argv[:] = arguments
    script = Path(arguments[0]).absolute()
    if script.is_dir() or script.suffix in (".zip", ".pyz"):
        sys.path.insert(0, str(script))
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    sys.path[:0] = [str(script.resolve().parent)] * as_python_would
    frames.FRAME_KINDS[str(script)] = frames.FrameKind.USER
    loader = importlib.machinery.SourceFileLoader("__main__", str(script))
    vars(main).update(__file__=str(script), __cached__=None, __loader__=loader)
    exec(compile(script.read_bytes(), str(script), "exec", dont_inherit=True), vars(main))


def _leave(error: BaseException) -> NoReturn:
    if isinstance(error, SystemExit):
        raise error
    if isinstance(error, Stop):
        sys.exit(STOPPED)
    shown = Failure(error).as_python_shows_it()
    try:
        sys.excepthook(type(shown), shown, shown.__traceback__)
    except Exception:
        traceback.print_exc()
    sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


def _finish(watching: session.Session) -> None:
    report = watching.finish()
    if not watching.is_stored:  # A full disk: the supervisor will not get these findings.
        print(*report.findings, sep="\n", file=sys.stderr)


def _exit_at_once(original: Callable[[int], NoReturn], status: int) -> NoReturn:
    """Simulators that hang on a normal exit are often left this way."""
    if watching := session.current:
        watching.ended_by(SystemExit(status))
        _finish(watching)
    original(status)
