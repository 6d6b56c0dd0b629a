"""Running the user's code in a process of its own, and explaining that process's death."""

from collections.abc import Callable
from dataclasses import replace

from workbench.auditing.settings import LAST_STAGE, AuditSettings
from workbench.core.errors import InputError
from workbench.core.findings import Finding, Report
from workbench.core.snapshots import AuditSnapshot, Snapshot
from workbench.engine.messages import Problem, Progress, Request
from workbench.engine.process import Death, WorkerDiedError, WorkerProcess
from workbench.inspecting.settings import EnvSettings


def run_isolated(
    settings: AuditSettings | EnvSettings, show: Callable[[float, str], None] = lambda *_: None
) -> Snapshot:
    worker, last = WorkerProcess(), None
    request = Request(0, settings=settings, time_limit=settings.time_limit)
    try:
        while True:
            reply = worker.ask(request)
            if isinstance(reply, Problem):
                named = reply.setting not in (None, "own", "source", "device")
                raise InputError(f"{reply.setting}: {reply.message}" if named else reply.message)
            assert isinstance(reply, Progress)
            last = reply.snapshot
            show(getattr(last, "progress", 0), last.summary)
            if reply.finished:
                return last
            request = replace(request, settings=None, advance=True)
    except WorkerDiedError:
        return after_death(settings, last, worker.stop(1))
    finally:
        worker.stop(1)


def death_finding(death: Death, time_limit: float) -> Finding:
    if death.hung:
        message = f"It did not return within {time_limit:g} s, and was stopped."
        fix = "Look for a loop that may never end. If it is only slow, raise the timeout."
        return Finding("kernel.hang", "error", message, fix, death.where)
    fix = "Look for native code that reads or writes outside an array, or too much memory in use."
    return Finding(
        "kernel.crash", "error", f"It ended its process ({death.how}).", fix, death.where
    )


def after_death(
    settings: AuditSettings | EnvSettings, last: Snapshot | None, death: Death
) -> AuditSnapshot:
    """The audit so far, with the death as a finding. On invalid rows it is only a warning."""
    last = last or Snapshot("", "", Report("audit", settings.target_name, "unknown"), "")
    finding, findings = death_finding(death, settings.time_limit), last.report.findings
    if last.summary == LAST_STAGE:
        message = f"Given an invalid row, i{finding.message[1:]}"
        fix = "Check the rows first, and raise an error that names the row."
        findings = [*findings, Finding("sampler.bad-input", "warning", message, fix, finding.where)]
    else:
        findings = [finding, *findings]
    report = replace(last.report, findings=findings)
    return AuditSnapshot(last.device, last.why_not_gpu, report, "", 1.0)
