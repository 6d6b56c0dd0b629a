"""Runs one parser's cases in a forked process, under caps, and sorts what goes wrong."""

import contextlib
import ctypes
import multiprocessing
import os
import random
import resource
import signal
import tempfile
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

import workbench
from benchmarks.fuzz.mutations import Seed
from workbench.core.errors import WorkbenchError
from workbench.formats.blame import UnforeseenError

CASE_SECONDS, CASE_BYTES = 4, 1_500_000_000
_OURS = str(Path(workbench.__file__).parent)


class Parser(NamedTuple):
    seeds: Callable[[], list[Seed]]
    parse: Callable[[Path], object]


class Find(NamedTuple):
    case: int
    kind: str
    detail: str
    content: bytes


@dataclass
class Tally:
    cases: int = 0
    read: int = 0
    """Those that gave a result. The others were refused."""
    seconds: float = 0
    finds: dict[str, Find] = field(default_factory=dict)


class _Progress(ctypes.Structure):
    _fields_ = (("cases", ctypes.c_long), ("read", ctypes.c_long))


class Hang(BaseException):
    """No `Exception`, so that nothing under test can catch it."""


def fuzz(name, parser, seed, cases, seconds):
    context, tally = multiprocessing.get_context("fork"), Tally()
    seeds, progress = parser.seeds(), context.RawValue(_Progress)
    with tempfile.TemporaryDirectory(prefix="fuzz-") as folder:
        path = Path(folder, "case")
        for healthy in seeds:  # Also loads the libraries, before anything is timed.
            path.write_bytes(healthy.content)
            parser.parse(path)

        def work(finds, deadline):
            cap_memory()
            signal.signal(signal.SIGPROF, _hang)
            tempfile.tempdir = folder
            while progress.cases < cases and _cpu_seconds() < deadline:
                chance = random.Random(f"{seed} {name} {progress.cases}")
                path.write_bytes(content := chance.choice(seeds).mutated(chance))
                was_read, problem = _attempt(parser, path)
                if problem:
                    finds.send(Find(progress.cases, *problem, content))
                progress.cases += 1
                progress.read += was_read

        began = _cpu_seconds()
        while progress.cases < cases and tally.seconds < seconds:
            received, finds = context.Pipe(duplex=False)
            worker = context.Process(target=work, args=(finds, seconds - tally.seconds))
            worker.start()
            finds.close()
            with contextlib.suppress(EOFError):
                while find := received.recv():
                    tally.finds.setdefault(find.kind, find)
            worker.join()
            tally.seconds = _cpu_seconds() - began
            if worker.exitcode > 0:
                raise RuntimeError(f"The fuzzer itself failed at case {progress.cases}.")
            if worker.exitcode:
                kind = f"killed by {signal.Signals(-worker.exitcode).name}"
                tally.finds.setdefault(kind, Find(progress.cases, kind, "", path.read_bytes()))
                progress.cases += 1
    tally.cases, tally.read = progress.cases, progress.read
    return tally


def _attempt(parser, path):
    """Whether it gave a result, and the kind and the detail of any find."""
    signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
    # These two end the process: a library's own loop, or a wait, never reaches Python's handler.
    signal.setitimer(signal.ITIMER_VIRTUAL, 2 * CASE_SECONDS)
    signal.setitimer(signal.ITIMER_REAL, 30 * CASE_SECONDS)
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            parser.parse(path)
    except (Exception, Hang) as error:
        return False, problem_in(error)
    finally:
        for timer in (signal.ITIMER_PROF, signal.ITIMER_VIRTUAL, signal.ITIMER_REAL):
            signal.setitimer(timer, 0)
    for warning in said:
        if issubclass(warning.category, RuntimeWarning | UserWarning | SyntaxWarning):
            place = f"{Path(warning.filename).name}:{warning.lineno}"
            return True, (f"{warning.category.__name__} at {place}", str(warning.message)[:160])
    return True, None


def problem_in(error):
    """A message does not excuse what lies behind it, if that is a mistake or all the memory."""
    while isinstance(error, WorkbenchError) and not isinstance(error, UnforeseenError):
        error = error.__cause__
        if not isinstance(error, WorkbenchError | MemoryError):
            return None
    error = error.__cause__ if isinstance(error, UnforeseenError) else error
    frames = traceback.extract_tb(error.__traceback__)
    last = next((f for f in reversed(frames) if f.filename.startswith(_OURS)), frames[-1])
    kind = f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}"
    return kind, ascii(str(error))[:160]


def _hang(*_):
    raise Hang


def cap_memory():
    most = psutil.Process().memory_info().vms + CASE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most, resource.getrlimit(resource.RLIMIT_AS)[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _cpu_seconds():
    return sum(os.times()[:4])
