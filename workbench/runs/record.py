"""All that is known of a finished or running piece of work: a run folder, or a saved report."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.core.credentials import masked
from workbench.core.errors import InputError, require_known_format
from workbench.core.files import user_path
from workbench.core.findings import REPORT_FORMAT, Report
from workbench.reporting.results import ODD_DATA
from workbench.runs.folder import (
    HEALTH,
    MANIFEST,
    METRICS,
    REPORT,
    SCRIPT_COMMANDS,
    STATUS,
    find_run,
    latest_start,
    read_document,
)
from workbench.runs.follower import RunFollower
from workbench.runs.lines import LineReader
from workbench.runs.series import ThinnedSeries
from workbench.runs.verdict import rejudged


@dataclass
class Record:
    """A report, with the settings and versions that made it and, for a run, its curves."""

    name: str
    report: Report
    settings: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, Any] = field(default_factory=dict)
    command: str = ""
    """The command line. It is empty for a training run, whose preset gives the command."""
    folder: Path | None = None
    series: dict[str, ThinnedSeries] = field(default_factory=dict)
    health: dict[str, Any] = field(default_factory=dict)


def open_record(name: str | Path, root: Path) -> Record:
    """A report that `--json` wrote, or a run as `find_run` takes it."""
    path = user_path(name)
    of_a_run = path.suffix != ".json" or path.name in (MANIFEST, REPORT, STATUS)
    if not os.path.isfile(path) or (of_a_run and (path.parent / MANIFEST).is_file()):  # noqa: PTH113
        return read_run(find_run(name, root))
    report = _report_in(read_document(path), path)
    run = Path(str(report.data.get("run")))
    if os.path.isfile(run / MANIFEST):  # noqa: PTH113
        return read_run(run)
    settings, versions = (_mapping(report.data.get(key)) for key in ("settings", "versions"))
    return Record(path.name, report, settings, versions, str(report.data.get("command_line", "")))


def read_run(folder: Path) -> Record:
    run = RunFollower(folder)
    while run.poll():
        pass
    return record_of(run)


def record_of(run: RunFollower) -> Record:
    """As far as it has been followed."""
    latest = latest_start(run.manifest)
    settings = masked(latest["settings"])  # Format 1 stored credentials as they were given.
    report = report_of(run)
    report.data["run"] = str(run.folder)  # It may have moved since it was written.
    if run.damaged_lines:
        report.data["damaged_lines"] = run.damaged_lines
    command = _script_command(report.command, settings) if report.command in SCRIPT_COMMANDS else ""
    versions = _mapping(latest.get("versions"))
    return Record(
        run.name, report, settings, versions, command, run.folder, run.series, run.document(HEALTH)
    )


def report_of(run: RunFollower) -> Report:
    """Gives a script's stored report, or makes one from a run's status and findings."""
    if stored := run.document(REPORT):
        return _report_in(stored, run.folder)
    latest = latest_start(run.manifest)
    settings = latest["settings"]
    # A script's verdict is in its report alone, so without that it is unknown.
    is_script = run.manifest.get("command") in SCRIPT_COMMANDS
    is_judged = run.status.get("state") == "finished" and not is_script
    made = {
        "format": REPORT_FORMAT,
        "command": run.manifest.get("command"),
        "target": masked(settings.get("target") or settings.get("preset") or settings.get("env")),
        "device": latest.get("device"),
        "verdict": "pass" if is_judged else "inconclusive",
        "findings": list(run.findings),
        "checked": [],
        "not_checked": [],
        "data": run.status,
    }
    return _report_in(made, run.folder)


def all_points(folder: Path) -> Iterator[tuple[str, float, float]]:
    """Name, step and value, in the order of the file. Nothing is thinned."""
    reader = LineReader(folder / METRICS)
    while records := reader.read():
        for record in records:
            step = record.pop("step", None)
            for name, value in record.items() if isinstance(step, int | float) else ():
                try:
                    yield name, step, float(value)
                except (TypeError, ValueError, OverflowError):
                    continue


def _report_in(stored: dict[str, Any], path: Path) -> Report:
    version = stored.get("format")
    if isinstance(version, int):
        require_known_format(version, REPORT_FORMAT, path)
    try:
        report = Report.from_dict(rejudged(stored))
        report.data = dict(report.data)
        report.checked = [str(code) for code in report.checked]
        report.not_checked = {str(code): str(why) for code, why in report.not_checked.items()}
        for found in report.findings:
            ("error", "warning", "note").index(found.severity)
            texts = (found.code, found.message, found.fix)
            if not (isinstance(found.evidence, dict) and all(isinstance(t, str) for t in texts)):
                raise TypeError
    except ODD_DATA:
        raise InputError(f"{path} is not a report of the workbench, or is damaged.") from None
    return report


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _script_command(command: str, settings: dict[str, Any]) -> str:
    try:
        if command == "profile":
            words = [f"--seconds={settings['seconds']:g}"] if settings["seconds"] else []
            words += [f"--ignore={code}" for code in settings["ignore"]]
            return shlex.join(["workbench", command, *words, *settings["arguments"]])
        ranks = settings.get("ranks")
        words = ["torchrun", f"--nproc-per-node={ranks}", "-m"] if ranks else []
        if not settings["arguments"]:  # It used `workbench.watch()`.
            return shlex.join([*(words[:2] or ["python"]), settings["target"]])
        words += ["workbench", "watch", *["--keep-going"] * bool(settings["keep_going"])]
        words += [f"--trace-from={settings['trace_from']}"] * (settings["trace_from"] is not None)
        words += [f"--ignore={code}" for code in settings["ignore"]]
        return shlex.join([*words, *settings["arguments"]])
    except ODD_DATA:  # Another version's settings. They are still listed.
        return ""
