"""What one process has told of itself, and how that is completed if it ended without warning."""

import signal
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workbench.core.findings import Finding, Report, by_severity
from workbench.core.frames import users_last_line
from workbench.runs.lines import LineReader, LineWriter
from workbench.runs.verdict import KILLED, UNFINISHED, Doubt, mark_inconclusive, why_unfinished
from workbench.watching.findings import FAULT, exit_finding
from workbench.watching.processes.member import CRASH_TRACE, REMAINS
from workbench.watching.processes.remains import Remains
from workbench.watching.sites import site_at

_UNREPORTED = Doubt(
    UNFINISHED.code,
    "The script's process ended without its last steps and its final checks being reported. Make "
    "room for the run's folder, and run it again.",
)


@dataclass
class Account:
    """One process's own report, with what is needed to join it to the others'."""

    report: Report
    key: str = ""
    pid: int = 0
    number: int = 0
    name: str = ""
    depth: int = 0
    is_main: bool = False
    has_block: bool = False
    """Whether it has the `with` block, and so is the host."""
    learns: bool = False
    """Whether it has made a network or an optimiser."""
    is_doubted: bool = False
    """Whether a part of its training is known to have gone unseen."""
    time: float = 0.0
    place: list[Any] | None = None
    """In a distributed job: the job's name, this rank, and the number of ranks."""
    draws: dict[str, Any] | None = None
    if_ended: dict[str, Any] | None = None
    """The `findings` and the `doubt` of its final report, had it ended when this was written."""
    failed_tasks: list[dict[str, Any]] = field(default_factory=list)
    """Findings of exceptions that it handed to the process that gave it the task."""
    folder: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    metrics: list[Any] | None = None
    """The file of its curves, and how long that was."""

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Account":
        """Makes a copy that may be changed."""
        report = stored["report"]
        report = Report.from_dict(report.to_dict() if isinstance(report, Report) else report)
        report.data = dict(report.data)
        copied: dict[str, Any] = {**stored, "report": report}
        return cls(**copied)

    @property
    def state(self) -> str:
        return str(self.report.data["state"])

    @property
    def trains(self) -> bool:
        return bool(self.report.data.get("steps") or self.report.data.get("backward_passes"))

    @property
    def label(self) -> str:
        return f"Process {self.number} ({self.name})"

    def describe(self) -> dict[str, Any]:
        return {"process": self.number, "pid": self.pid, "name": self.name}

    def remains(self, meeting: Path) -> Remains:
        return Remains.read(meeting / f"{self.key}{REMAINS}")

    def counts(self, meeting: Path) -> dict[str, int]:
        """Gives its steps as they are now, which may be more than it has told of."""
        clock = self.remains(meeting).clock
        latest = {"steps": clock.step, "env_steps": clock.env_steps}
        return {name: max(count, self.report.data[name]) for name, count in latest.items()}

    def settle(self, meeting: Path, status: int | None, interruption: int = 0) -> None:
        """Completes it once the run is over, by its process's exit `status` if that is known.

        `interruption` is the signal that ended the whole run, if one did.
        """
        report, data = self.report, self.report.data
        if self.state == "running":
            data |= self.counts(meeting)
            remains = self.remains(meeting)
            self._complete_curves(remains.points())
            if interruption not in (0, signal.SIGINT):
                mark_interrupted(report, interruption)
                return
            self._take_foreseen_end()
            if remains.head.is_behind and not status:
                mark_unreported(report)
            if (status or 0) < 0:
                mark_inconclusive(report, KILLED)
        if self.state == "finished" and not interruption:
            trace = ""
            with suppress(OSError):
                trace = (meeting / f"{self.key}{CRASH_TRACE}").read_text(errors="replace")[:20_000]
            if status is None and trace:  # A shell has seen the status, and faulthandler the crash.
                status = -(signal.SIGABRT if "Aborted" in trace[:50] else signal.SIGSEGV)
            if status:
                mark_failed(report, status, trace=trace)

    def _take_foreseen_end(self) -> None:
        report = self.report
        report.data["state"], report.reason = "finished", ""
        report.not_checked.pop(UNFINISHED.code, None)
        if self.if_ended:
            report.findings = [Finding.from_dict(found) for found in self.if_ended["findings"]]
            if self.if_ended["doubt"]:
                mark_inconclusive(report, Doubt(*self.if_ended["doubt"]))

    def _complete_curves(self, kept: list[dict[str, float]]) -> None:
        """Writes the points that it had only kept, and counts all since its last account."""
        if not self.metrics:
            return
        path, size = Path(self.metrics[0]), self.metrics[1]
        with suppress(OSError), closing(LineWriter(path, shared=True)) as writer:
            writer.append(*kept)
        series = {name: {"count": 0, "nonfinite": 0} for point in kept for name in point}
        series.pop("step", None)
        series |= {name: dict(each) for name, each in self.report.data["series"].items()}
        reader = LineReader(path, size)
        while records := reader.read():
            for record in records:
                for name in record.keys() & series.keys():
                    value = record[name]  # One that is not finite is stored as a word.
                    series[name]["count"] += 1
                    series[name]["nonfinite"] += isinstance(value, str)
                    series[name] |= {"last": value, "last_step": record["step"]}
        self.report.data["series"] = series


def mark_unreported(report: Report) -> None:
    words = "The final report was not written: the disk is full, or the folder is gone."
    if not any(found.message == words for found in report.findings):
        report.findings.append(FAULT.warning(words))
    mark_inconclusive(report, _UNREPORTED)


def mark_interrupted(report: Report, number: int) -> None:
    report.data |= {"state": "interrupted", "exit_status": 128 + number}
    if doubt := why_unfinished(report):
        mark_inconclusive(report, doubt)


def mark_failed(
    report: Report, status: int, whose: str = "The script's process", trace: str = ""
) -> None:
    """For a process of which only the status is known, and perhaps `faulthandler`'s trace."""
    if status >= 0:
        finding = exit_finding(status, f"{whose} ended with status {status}.")
    else:
        name = signal.strsignal(-status) or "unknown"
        finding = exit_finding(status, f"{whose} was ended by signal {-status} ({name}).")
    if status in (-9, 128 + 9):
        finding = replace(finding, fix="The system does this when memory runs out.")
    elif status < 0:
        finding.evidence["traceback"] = trace
        if own := users_last_line(trace):
            finding.evidence.update(site_at(*own).describe())
            finding = replace(finding, where=site_at(*own).where(report.data.get("steps")))
    report.data |= {"state": "failed", "exit_status": status}
    report.findings = by_severity([*report.findings, finding])
