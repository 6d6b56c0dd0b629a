"""Runs a script under watch in a process of its own, and gathers its report however it ends."""

import json
import signal
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from workbench.core.findings import Finding, Report, by_severity
from workbench.core.frames import users_last_line
from workbench.core.signals import die_with_parent, relaying_signals
from workbench.runs.folder import REPORT, STATUS, read_document
from workbench.runs.verdict import KILLED, UNFINISHED, Doubt, mark_inconclusive, why_unfinished
from workbench.runs.writer import RunWriter
from workbench.watching.folders import LAST_WORDS, ORDERS, open_run
from workbench.watching.ledger import exit_finding
from workbench.watching.options import Options
from workbench.watching.ranks.team import Team
from workbench.watching.sites import site_at
from workbench.watching.target import require_target

# The script's folder joins the path only afterwards, so that nothing there can shadow our imports.
_LAUNCH = (
    "import sys; sys.path.append(sys.argv[2]); "
    "from workbench.watching.launch import main, Path; sys.path.pop(); "
    "main(Path(sys.argv[1]), sys.argv[3:])"
)
_NO_FINAL_REPORT = (
    "The final report was not written: the script left through C's exit() or replaced its "
    "process, the disk is full, or the folder is gone."
)
_UNREPORTED = Doubt(
    UNFINISHED,
    "The script's process ended without its last steps and its final checks being reported. If a "
    "library ends the process, put `with workbench.watch():` around the training and run it with "
    "python.",
)


def run_watched(root: Path, options: Options, output_to_stderr: bool) -> tuple[Report, Team | None]:
    """In a distributed job, the report is this rank's own."""
    target = require_target(options.arguments)
    writer, team = open_run(root, target, options)
    folder = writer.folder
    if team:
        options = replace(options, team=(str(team.folder), team.rank, team.size))
    # The arguments may hold a credential, so they are never written down.
    orders = asdict(replace(options, arguments=[]))
    writer.write_file(ORDERS, json.dumps(orders).encode(), durable=False)
    writer.close()
    home = str(Path(__file__).parents[2])
    with relaying_signals() as relay:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _LAUNCH, str(folder), home, *options.arguments],
            stdout=sys.stderr if output_to_stderr else None,
            close_fds=False,
            preexec_fn=die_with_parent if sys.platform == "linux" else None,
        )
        status = relay.wait(process)
    if team:  # The launcher ends all ranks when one fails, but this one may have to report that.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        if team:
            stored = team.account(team.rank).get("report")
        else:
            stored = read_document(folder / REPORT) if (folder / REPORT).is_file() else None
        return _completed(stored, folder, target, status, relay.received), team
    finally:
        for name in (ORDERS, LAST_WORDS):
            (folder / name).unlink(missing_ok=True)


def _completed(
    stored: dict[str, Any] | None, folder: Path, target: str, status: int, received: set[int]
) -> Report:
    if stored:
        report = Report.from_dict(stored)
    else:
        report = Report("watch", target, "cpu", data={"run": str(folder), "state": "running"})
    data = report.data
    if data["state"] not in ("running", "finished") or (data["state"], status) == ("finished", 0):
        return report
    if data["state"] == "running":
        mark_inconclusive(report, KILLED if status else _UNREPORTED)
    if (data["state"], status) == ("running", 0):
        report.findings.append(Finding("watch.fault", "warning", _NO_FINAL_REPORT))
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
    path = folder / LAST_WORDS
    trace = path.read_text(errors="replace")[:20_000] if path.is_file() else ""
    own = users_last_line(trace)
    evidence = finding.evidence | {"traceback": trace} | (site_at(*own).describe() if own else {})
    where = site_at(*own).where(step) if own else finding.where
    return replace(finding, where=where, evidence=evidence)
