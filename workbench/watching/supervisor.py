"""Runs a command with the start-up hook, and completes its report however it ends."""

import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from workbench.core.errors import InputError
from workbench.core.findings import Report
from workbench.core.signals import die_with_parent
from workbench.reporting.text import Line
from workbench.runs.folder import REPORT, STATUS
from workbench.runs.origin import write_origin
from workbench.runs.verdict import mark_inconclusive
from workbench.runs.writer import RunWriter
from workbench.watching.announcing import say
from workbench.watching.commands import Command, require_command
from workbench.watching.coverage import why_no_training
from workbench.watching.folders import discard_run, open_run
from workbench.watching.options import Options
from workbench.watching.processes import descendants
from workbench.watching.processes.accounts import mark_failed, mark_interrupted, mark_unreported
from workbench.watching.processes.family import POLL_SECONDS, Family, too_old
from workbench.watching.processes.inheritance import PATH, TICKET, hooked, ticket_for
from workbench.watching.ranks.group import RankGroup
from workbench.watching.signals import Relay, relaying_signals
from workbench.watching.sources import SourceCopies
from workbench.watching.stopping import PATIENCE_SECONDS

_ENDING_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_WARNING_SECONDS = 30.0
"""A longer run is told of a process that is not watched, without waiting for its end."""
_BUSY_SHARE = 0.05
"""Of a core. A process that the command left behind is waited for while it uses more."""


class Outcome(NamedTuple):
    report: Report
    """In a distributed job, this rank's own."""
    group: RankGroup | None
    seeds: dict[str, Any]
    """For a replay."""


def run_watched(
    root: Path, options: Options, output_to_stderr: bool, meanwhile: Callable[[], object] = bool
) -> Outcome:
    """`meanwhile` is called once the command has been started."""
    command = require_command(options.arguments)
    writer, group = open_run(root, command.subject, options)
    with closing(writer), closing(Family(writer, command.subject, options, group)) as family:
        run = group.folder if group and not group.rank else writer.folder
        try:
            report = supervise(command, family, run, output_to_stderr, meanwhile)
        except InputError:
            if not group:
                discard_run(writer.folder)
            raise
        if group:
            with suppress(InputError):
                family.tell_other_ranks(group, report)
        return Outcome(report, group, family.seeds() if not group else {})


def supervise(
    command: Command,
    family: Family,
    run: Path,
    output_to_stderr: bool,
    meanwhile: Callable[[], object],
) -> Report:
    """Runs the command to its end, and gives the family's report. `run` gets its sources."""
    program, *arguments = command.words
    write_origin(run, [os.path.abspath(shutil.which(program) or program), *arguments])  # noqa: PTH100
    sources = SourceCopies(run, family.meeting, command.subject, arguments)
    family.publish()
    with relaying_signals() as relay:
        process = _start(command, family, output_to_stderr)
        relay.script = process
        meanwhile()
        status, interruption = _wait(process, family, relay, sources)
    if family.options.group:  # The launcher ends all ranks when one fails, but this one may tell.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    report = _completed(family, command, status, interruption)
    sources.finish(report)
    return report


def _start(command: Command, family: Family, output_to_stderr: bool) -> subprocess.Popen[bytes]:
    words = list(command.words)
    if Path(words[0]).name == "env":  # Its own PYTHONPATH would replace the one with the hook.
        for position, word in enumerate(words[1:], 1):
            name, is_variable, value = word.partition("=")
            if not (is_variable or word.startswith("-")):
                break
            words[position] = f"{PATH}={hooked(value)}" if name == PATH else word
    hook = {TICKET: ticket_for(str(family.meeting), 0), PATH: hooked(os.environ.get(PATH))}
    try:
        return subprocess.Popen(
            words,
            env=os.environ | hook,
            stdout=sys.stderr if output_to_stderr else None,
            close_fds=False,
            preexec_fn=die_with_parent if sys.platform == "linux" else None,
        )
    except OSError as error:
        hint = "Its first line must name an interpreter that exists, as `#!/bin/sh` does."
        raise InputError(f"Cannot run {words[0]}: {error.strerror}. {hint}") from error


def _wait(
    process: subprocess.Popen[bytes], family: Family, relay: Relay, sources: SourceCopies
) -> tuple[int, int]:
    """Returns the command's exit status, and the signal that interrupted it, or 0."""
    warn_at = time.monotonic() + _WARNING_SECONDS
    while True:
        try:
            status = process.wait(POLL_SECONDS)
            break
        except subprocess.TimeoutExpired:
            family.poll()
            sources.poll()
        if time.monotonic() > warn_at and (why := family.why_unwatched()):
            warn_at = math.inf
            say([Line(f"Warning: {why}")])
        if why := family.why_end_now():
            say([Line(why)])
            _end_all(process, family)
            status = process.wait()
            return (0, 0) if family.ends_as_planned else (status, signal.SIGINT)
    _wait_for_the_rest(family, relay)
    # A shell gives 128 more than the signal, and a launcher whatever it likes.
    if -status in relay.received | _ENDING_SIGNALS or status - 128 in relay.received:
        return status, abs(status) % 128
    return status, max(relay.received & _ENDING_SIGNALS, default=0) if status else 0


def _end_all(process: subprocess.Popen[bytes], family: Family) -> None:
    """As Ctrl-C would, so that `finally` blocks run; and then by force."""
    pids = {process.pid, *family.alive(), *(pid for pid, _ in descendants.beneath(process.pid))}
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal.SIGINT)
    for pid in descendants.wait_for_end(pids, PATIENCE_SECONDS):
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    process.kill()


def _wait_for_the_rest(family: Family, relay: Relay) -> None:
    """Waits for Pythons that the command has left at work, unless a further signal comes."""
    signals, relay.script = relay.count, None
    while alive := family.alive():
        started, used = time.monotonic(), {pid: descendants.seconds_used(pid) for pid in alive}
        relay.others = alive = descendants.wait_for_end(alive, 4 * POLL_SECONDS)
        enough = _BUSY_SHARE * (time.monotonic() - started)
        busy = any(descendants.seconds_used(pid) - used[pid] > enough for pid in alive)
        if relay.count > signals or not busy or family.why_end_now():
            return
        family.poll()


def _completed(family: Family, command: Command, status: int, interruption: int) -> Report:
    report = family.conclude(status, interruption)
    if family.is_lost:
        mark_unreported(report)
    elif not (family.has_accounts or interruption):
        _require_python(family, command, status)
    if report.command == "watch" and not (report.reason or report.checked):
        mark_inconclusive(report, why_no_training(report.data, {}))
    if report.data["state"] == "finished" and interruption:
        mark_interrupted(report, interruption)
    elif report.data["state"] == "finished" and status:
        mark_failed(report, status, "The command")
    return report


def _require_python(family: Family, command: Command, status: int) -> None:
    """For a command of which no process has told anything."""
    if why := family.why_unwatched():
        raise InputError(why)
    if old := family.heard.get("old"):
        raise InputError(too_old([*old.values()][-1]))
    if "started" not in family.heard:
        ended = f" and ended with status {status}" * bool(status)
        raise InputError(
            f"{command.words[0]} started no Python that could be watched{ended}. The watcher "
            "comes through PYTHONPATH, so a Python is missed if the command replaces that "
            "variable, runs it in a container or on another machine, or gives it -I, -E or -S."
        )


def store_report(report: Report) -> None:
    """Once, when nothing more will be added to it."""
    with closing(RunWriter(Path(report.data["run"]))) as writer:
        writer.write_document(REPORT, report.to_dict())
        status = {"state": report.data["state"], "step": report.data.get("steps", 0)}
        writer.write_document(STATUS, status)
        writer.write_findings(report.findings)
