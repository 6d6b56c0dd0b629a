"""`workbench.watch` and `workbench.log`."""

import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError, InputTypeError, TrainingStoppedError
from workbench.core.findings import Report
from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.core.scratch import ScratchFolder
from workbench.reporting.evidence import cell_in
from workbench.reporting.text import terminal_lines
from workbench.runs.folder import runs_folder
from workbench.watching import session
from workbench.watching.announcing import announced, say
from workbench.watching.coverage import require_codes
from workbench.watching.events import Tick
from workbench.watching.folders import new_run, open_run
from workbench.watching.options import Options
from workbench.watching.processes.block import Block
from workbench.watching.ranks import gathering
from workbench.watching.scalars import NOT_A_NUMBER, as_scalar, flattened
from workbench.watching.sites import forget_labels, here

# Seconds for which a rank waits for the others at the end of its block.
_AFTER_FINISHING, _AFTER_FAILING = 30.0, 3.0


@contextmanager
def watch(
    *,
    keep_going: bool = False,
    trace: bool = False,
    trace_from: int | None = None,
    ignore: Iterable[str] = (),
    runs: str | Path | None = None,
    verbose: bool = False,
) -> Iterator[Report]:
    """Watches the training inside the block. The report that it gives is complete afterwards.

    Raises TrainingStoppedError if an optimiser's step, in any thread, spoiled the weights.
    Inside another watch, it joins that one. Under torchrun, the report is of all ranks.
    """
    if session.current:
        block_options(trace_from=trace_from)
        yield session.current.report
        return
    options = block_options(keep_going, trace, trace_from, ignore)
    forget_labels()
    place = here().describe()
    subject = cell_in(place) or place["file"] or "python"
    with watched_block(subject, options, Path(runs) if runs else None, verbose) as report:
        yield report


def block_options(
    keep_going: bool = False,
    trace: bool = False,
    trace_from: int | None = None,
    ignore: Iterable[str] = (),
    announces: bool = True,
) -> Options:
    """Checks the arguments of `watch`."""
    if trace_from is not None and (type(trace_from) is not int or trace_from < 0):
        raise InputError(f"trace_from is an optimiser step, 0 or more, not {trace_from!r}.")
    codes = require_codes(ignore)
    return Options(keep_going, 0 if trace else trace_from, ignore=codes, announces=announces)


@contextmanager
def watched_block(
    subject: str, options: Options, runs: Path | None, verbose: bool
) -> Iterator[Report]:
    """Makes a run of the block, for `watch` and for a test."""
    writer, group = open_run(runs_folder(runs), subject, options)
    block = Block(writer, subject, options, group)
    watching, report = block.session, block.session.report
    try:
        yield report
    except BaseException as error:
        trace_before = error.__traceback__
        watching.ended_by(error)
        error.__traceback__ = trace_before
        if not block.finish():
            raise
    finally:
        was_stopped, speaks = block.finish(), not block.is_forked
        if group and speaks:
            patience = _AFTER_FINISHING if watching.state == "finished" else _AFTER_FAILING
            with watching.context.findings.guard("gathering the ranks"):
                common, last = gathering.leave(group, report, options.ignore, patience)
                vars(report).update(vars(common))
                # When a rank fails, the launcher may end the others before they can speak.
                speaks = last or any(rank["state"] == "running" for rank in report.data["ranks"])
        if speaks and options.announces:
            with watching.context.findings.guard("printing the report"):
                say(terminal_lines(report.summary(), verbose, announced(Path(report.data["run"]))))
    if was_stopped:
        raise TrainingStoppedError(report)


def log(values: Mapping[str, Any], step: int | None = None) -> None:
    """Adds a point to each named curve of the watched run; unwatched, it does nothing.

    Without `step`, it takes `values["step"]`, or else the number of optimiser steps so far.
    """
    if not isinstance(values, Mapping):
        raise InputTypeError(f"log takes a dictionary of numbers, not a {type(values).__name__}.")
    watching = session.current
    if watching is None:
        return
    numbers = {}
    for name, value in flattened(values):
        try:
            numbers[name] = as_scalar(value)
        except NOT_A_NUMBER:
            # Hours of training are not worth one curve.
            warnings.warn(f"workbench.log skipped {name!r}: it is not one number.", stacklevel=2)
    given: Any = numbers.pop("step", watching.context.clock.step) if step is None else step
    try:
        at = int(given)
    except NOT_A_NUMBER:
        raise InputTypeError(f"log's step is a whole number, not {given!r}.") from None
    watching.curves.add(at, numbers)
    watching.context.events.emit(Tick(trains=True))


@contextmanager
def watch_briefly() -> Iterator[Report]:
    """Watches a few steps of one of our own runs, which has a folder and a report already.

    The report is complete once the block ends. Inside another watch it stays empty.
    """
    if session.current:
        yield Report("watch", "window", "cpu")
        return
    # The launcher of the `workbench` command looks like a user's script, and would get the blame.
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}
    callers = [file for file in files if FRAME_KINDS[file] is FrameKind.USER]
    options = Options(keep_going=True, announces=False)
    with ScratchFolder("window") as folder:
        writer = new_run(Path(folder), "window", options)
        block = Block(writer, "window", options)
        watching = block.session
        FRAME_KINDS.update(dict.fromkeys(callers, FrameKind.INTERNAL))
        try:
            yield watching.report
        except Exception as error:
            watching.ended_by(error)
            raise
        finally:
            block.finish()
            FRAME_KINDS.update(dict.fromkeys(callers, FrameKind.USER))
