"""Runs a script under watch in a process of its own, and gathers its report however it ends."""

import importlib.machinery
import importlib.util
import json
import os
import pkgutil
import shlex
import signal
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError, suggest
from workbench.core.findings import Finding, Report, by_severity
from workbench.core.frames import users_last_line
from workbench.core.signals import die_with_parent
from workbench.runs.folder import REPORT, STATUS, read_document
from workbench.runs.verdict import KILLED, UNFINISHED, Doubt, mark_inconclusive, why_unfinished
from workbench.runs.writer import RunWriter
from workbench.watching.findings import FAULT, exit_finding
from workbench.watching.folders import CRASH_TRACE, OPTIONS, open_run
from workbench.watching.options import Options
from workbench.watching.ranks.group import RankGroup
from workbench.watching.signals import relaying_signals
from workbench.watching.sites import site_at

# The script's folder joins the path only afterwards, so that nothing there can shadow our imports.
_LAUNCH = (
    "import sys; sys.path[:] = *filter(None, sys.path), sys.argv[2]; "
    "from workbench.watching.launch import main, Path; sys.path.pop(); "
    "main(Path(sys.argv[1]), sys.argv[3:])"
)
_NO_FINAL_REPORT = (
    "The final report was not written: the script left through C's exit() or replaced its "
    "process, the disk is full, or the folder is gone."
)
_UNREPORTED = Doubt(
    UNFINISHED.code,
    "The script's process ended without its last steps and its final checks being reported. If a "
    "library ends the process, put `with workbench.watch():` around the training and run it with "
    "python.",
)


def run_watched(
    root: Path, options: Options, output_to_stderr: bool
) -> tuple[Report, RankGroup | None]:
    """In a distributed job, the report is this rank's own."""
    subject = require_script(options.arguments)
    writer, group = open_run(root, subject, options)
    folder = writer.folder
    if group:
        options = replace(options, group=(str(group.folder), group.rank, group.size))
    # The arguments may hold a credential, so they are never written down.
    stored_options = asdict(replace(options, arguments=[]))
    writer.write_file(OPTIONS, json.dumps(stored_options).encode(), durable=False)
    writer.close()
    home = str(Path(__file__).parents[2])
    with relaying_signals() as relay:
        process = subprocess.Popen(
            [sys.executable, "-c", _LAUNCH, str(folder), home, *options.arguments],
            stdout=sys.stderr if output_to_stderr else None,
            close_fds=False,
            preexec_fn=die_with_parent if sys.platform == "linux" else None,
        )
        status = relay.wait(process)
    if group:  # The launcher ends all ranks when one fails, but this one may have to report that.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        if group:
            stored = group.summary(group.rank).get("report")
        else:
            stored = read_document(folder / REPORT) if (folder / REPORT).is_file() else None
        return _completed(stored, folder, subject, status, relay.received), group
    finally:
        for name in (OPTIONS, CRASH_TRACE):
            (folder / name).unlink(missing_ok=True)


def _completed(
    stored: dict[str, Any] | None, folder: Path, subject: str, status: int, received: set[int]
) -> Report:
    if stored:
        report = Report.from_dict(stored)
    else:
        report = Report("watch", subject, "cpu", data={"run": str(folder), "state": "running"})
    data = report.data
    if data["state"] not in ("running", "finished") or (data["state"], status) == ("finished", 0):
        return report
    if data["state"] == "running":
        mark_inconclusive(report, KILLED if status else _UNREPORTED)
    if (data["state"], status) == ("running", 0):
        report.findings.append(FAULT.warning(_NO_FINAL_REPORT))
        data["state"] = "finished"
    elif -status in received or -status in (signal.SIGINT, signal.SIGTERM):
        data |= {"state": "interrupted", "exit_status": 128 - status}
        if doubt := why_unfinished(report):
            mark_inconclusive(report, doubt)
    else:
        data |= {"state": "failed", "exit_status": status}
        report.findings = by_severity([*report.findings, _death(folder, status, data.get("steps"))])
    return report


def store_report(report: Report) -> None:
    """Once, when nothing more will be added to it."""
    writer = RunWriter(Path(report.data["run"]))
    try:
        writer.write_document(REPORT, report.to_dict())
        status = {"state": report.data["state"], "step": report.data.get("steps", 0)}
        writer.write_document(STATUS, status)
        writer.write_findings(report.findings)
    finally:
        writer.close()


def _death(folder: Path, status: int, step: int | None) -> Finding:
    if status >= 0:
        return exit_finding(status, f"The script's process ended with status {status}.")
    name = signal.strsignal(-status) or "unknown"
    finding = exit_finding(status, f"The script's process was ended by signal {-status} ({name}).")
    if -status == signal.SIGKILL:
        return replace(finding, fix="The system does this when memory runs out.")
    path = folder / CRASH_TRACE
    trace = path.read_text(errors="replace")[:20_000] if path.is_file() else ""
    own = users_last_line(trace)
    evidence = finding.evidence | {"traceback": trace} | (site_at(*own).describe() if own else {})
    where = site_at(*own).where(step) if own else finding.where
    return replace(finding, where=where, evidence=evidence)


_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch")


def require_script(arguments: list[str]) -> str:
    """`arguments` are what would follow `python`. Returns the script or the module."""
    _refuse_launcher(arguments)
    if arguments[0] == "-m":
        _require_module(arguments[1])
        return arguments[1]
    script = Path(arguments[0])
    if script.is_dir() and not (script / "__main__.py").is_file():
        raise InputError(f"{script} is a folder without a __main__.py. Name a script in it.")
    if not script.exists():
        names = [file.name for file in sorted(script.parent.glob("*.py"))[:30]]
        hint = suggest(script.name, names) if names else ""
        raise InputError(f"There is no file {script}. {hint}")
    if script.suffix == ".ipynb":
        raise InputError(f"{script} is a notebook. Inside it, use `with workbench.watch():`.")
    if not os.access(script, os.R_OK):
        raise InputError(f"Cannot read {script}: permission denied.")
    return arguments[0]


def _refuse_launcher(arguments: list[str]) -> None:
    """Watching it would see none of the training, which happens in its children."""
    if arguments[0] == "-m" and arguments[1] in _LAUNCHERS:
        rest = arguments[2:]
    elif Path(arguments[0]).name == "torchrun":
        rest = arguments[1:]
    else:
        return
    starts = (
        i for i, word in enumerate(rest) if word in ("-m", "--module") or word.endswith(".py")
    )
    at = next(starts, len(rest))
    script = [word.replace("--module", "-m") for word in rest[at : at + 1]] or ["my_script.py"]
    command = ["torchrun", *rest[:at], "-m", "workbench", "watch", *script, *rest[at + 1 :]]
    raise InputError(f"Put the launcher first, so that each rank is watched: {shlex.join(command)}")


def _require_module(name: str) -> None:
    """Without importing its packages, which would run their code."""
    folders = [str(Path.cwd())]
    for depth, part in enumerate(name.split(".")):
        spec = importlib.machinery.PathFinder.find_spec(part, folders) if part else None
        if spec is None and depth == 0 and part:
            spec = importlib.util.find_spec(part)
        if spec is None:
            names = [module.name for module in pkgutil.iter_modules(folders)][:30]
            hint = suggest(part, names) if names else ""
            raise InputError(f"There is no module {name!r}. {hint}")
        folders = list(spec.submodule_search_locations or [])
