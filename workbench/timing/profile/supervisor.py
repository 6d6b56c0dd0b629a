"""Runs a command under the profiler, as `watch` does, and keeps its run folder up to date."""

import json
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from time import perf_counter
from typing import Any

from workbench.core.errors import InputError, suggest
from workbench.core.findings import Report, by_severity
from workbench.reporting.profiled import APART, PHASES
from workbench.runs.verdict import RUNNING, UNSEEN, Doubt, mark_inconclusive
from workbench.runs.writer import RunWriter
from workbench.timing.profile.checks import UNSTEADY
from workbench.timing.profile.figures import NOTHING_SEEN, Figures
from workbench.timing.profile.logs import Logs
from workbench.timing.profile.records import STOPPING
from workbench.timing.profile.slowness.checks import CHECKS
from workbench.timing.profile.slowness.findings import judge
from workbench.timing.profile.trace import TRACE, Trace
from workbench.watching.commands import require_command
from workbench.watching.findings import SCRIPT_ERROR, Findings
from workbench.watching.folders import discard_run, new_script_run
from workbench.watching.options import Options
from workbench.watching.processes.accounts import mark_unreported
from workbench.watching.processes.family import Family
from workbench.watching.processes.waiting import RESIDENT
from workbench.watching.supervisor import supervise

_SESSION = "timing.profile.inside.session"
_PUBLISH_SECONDS = 1.0
_SHORTEST_WAIT, _WAIT_FACTOR = 30.0, 10
"""With a limit, a script in which no training is seen gets this long, or this many times that."""


def require_codes(codes: Iterable[str]) -> list[str]:
    """Returns the codes, if each is of a check of the profile's that can be ignored."""
    known = [check.code for check in CHECKS]
    for code in codes:
        if code not in known:
            raise InputError(f"{code!r} is no check that can be ignored. {suggest(code, known)}")
    return list(codes)


def run_profiled(
    root: Path,
    options: Options,
    seconds: float | None,
    output_to_stderr: bool,
    meanwhile: Callable[[], object] = bool,
) -> Report:
    """Ends the script after `seconds` of training. Of the options, arguments and ignore count."""
    command = require_command(options.arguments, "profile")
    settings = {"seconds": seconds, "ignore": options.ignore}
    writer = new_script_run(root, "profile", command.subject, options.arguments, settings)
    with closing(writer), closing(Profiled(writer, command.subject, options, seconds)) as family:
        try:
            return supervise(command, family, writer.folder, output_to_stderr, meanwhile)
        except InputError:
            discard_run(writer.folder)
            raise


class Profiled(Family):
    """The processes of a profile. They write logs, where those of a watch write accounts."""

    ends_as_planned = True

    def __init__(
        self, writer: RunWriter, subject: str, options: Options, limit: float | None
    ) -> None:
        super().__init__(writer, subject, options)
        (self.meeting / RESIDENT).write_text(_SESSION, encoding="utf-8")
        self._logs, self._limit = Logs(self.meeting), limit
        self._started = self._published = perf_counter()
        self._is_stopping = False

    def _read(self) -> bool:
        """Reads seldom, since it may share a core with the script."""
        self._read_journal()
        return perf_counter() - self._published > _PUBLISH_SECONDS and self._logs.read()

    @property
    def has_accounts(self) -> bool:
        return bool(self._logs.threads)

    def why_end_now(self) -> str:
        if self._limit is None:
            return ""
        began = [each.slices[0].end for each in self._logs.threads]
        patience = max(_SHORTEST_WAIT, _WAIT_FACTOR * self._limit)
        if perf_counter() < (min(began) + self._limit if began else self._started + patience):
            return ""
        self._is_stopping = True
        with suppress(OSError):
            (self.meeting / STOPPING).touch()
        if not began:
            return f"No training was seen in {patience:g} s, so the script is ended."
        return f"It has trained for {self._limit:g} s, so the script is ended."

    def blank_report(self) -> Report:
        data: dict[str, Any] = {"run": str(self.writer.folder), "state": "finished"}
        data |= {"exit_status": 0, "seconds": perf_counter() - self._started}
        data |= {"steps": 0, "env_steps": 0, "phases": dict.fromkeys(PHASES, 0.0)}
        data |= {"steady_seconds": 0.0, "apart": dict.fromkeys(APART, 0.0)}
        data |= {"unit": "environment steps", "steps_per_second": 0.0}
        data |= {"timeline": [], "lines": [], "workers": [], "notes": []}
        return Report(
            "profile", self._subject, "cpu", data=data | {"device_phases": {}, "trace": ""}
        )

    def _so_far(self, with_trace: bool = False) -> Report:
        report, faults = self.blank_report(), Findings(())
        report.findings = list({(f.code, f.message): f for f in self._logs.findings}.values())
        with faults.guard("adding up the profile"):  # The script would end with this process.
            if self._logs.threads:
                figures = Figures(self._logs)
                figures.fill(report, self._started)
                judge(report, figures.lead.thread.process.slowness, self.options.ignore)
                self._write_versions(figures.lead.thread.process.versions)
                if with_trace:
                    self._write_trace(figures, report)
        if not (report.reason or report.data["steady_seconds"]):
            mark_inconclusive(report, Doubt(UNSTEADY.code, NOTHING_SEEN))
        report.findings = by_severity(report.findings + faults.in_order())
        return report

    def publish(self, own: dict[str, Any] | None = None) -> Report:
        report = self._so_far()
        report.data["state"], self._published = "running", perf_counter()
        mark_inconclusive(report, RUNNING)
        self._write(report)
        return report

    def conclude(self, status: int = 0, interruption: int = 0) -> Report:
        self._read_journal()
        self._logs.read()
        report = self._so_far(with_trace=True)
        if interruption or self._is_stopping:  # Workers that end first break their parent's pipes.
            report.findings = [f for f in report.findings if f.code != SCRIPT_ERROR.code]
        elif any(found.code == SCRIPT_ERROR.code for found in report.findings):
            report.data |= {"state": "failed", "exit_status": status or 1}
        if why := self.why_unwatched():
            mark_inconclusive(report, Doubt(UNSEEN.code, why))
        if self._logs.is_damaged:
            mark_unreported(report)
        with suppress(InputError):  # Storing the report will say that nothing can be written.
            self._write_curves(report)
        return report

    def _write_curves(self, report: Report) -> None:
        """Makes curves of the timeline, for whatever shows, exports or compares a run's curves."""
        self.writer.add_points(
            [
                {"step": period["step"], "steps_per_second": period["steps_per_second"]}
                | {f"share/{name}": s / sum(phases.values()) for name, s in phases.items()}
                for period in report.data["timeline"]
                for phases in [period["phases"]]
            ]
        )

    def _write_trace(self, figures: Figures, report: Report) -> None:
        traced = [each for each in (figures.lead, *figures.actors) if each.thread.trace][:4]
        traced.sort(key=lambda each: not each.thread.trace["file"])
        if traced:
            trace = Trace(traced[0])
            self.writer.write_file(TRACE, json.dumps(trace.document(traced[1:])).encode())
            report.data |= {"trace": TRACE, "device_phases": trace.device_phases()}
