"""Runs the user's code in a process of its own, and turns that process's death into a finding."""

from collections.abc import Callable
from dataclasses import replace

from workbench.core.common_checks import CRASH, HANG
from workbench.core.errors import InputError
from workbench.core.findings import Finding
from workbench.core.settings import Settings
from workbench.core.snapshots import AuditSnapshot, Snapshot
from workbench.engine.messages import Problem, Progress, Request
from workbench.engine.process import Death, WorkerDiedError, WorkerProcess


def run_isolated(
    settings: Settings, show: Callable[[float, str], None] = lambda *_: None
) -> Snapshot:
    """Runs a job to its end in a new worker. `show` gets its progress after each slice."""
    worker, last = WorkerProcess(), None
    request = Request(0, settings=settings, time_limit=settings.time_limit)
    try:
        while True:
            reply = worker.ask(request)
            if isinstance(reply, Problem):
                named = reply.setting not in (None, "device", *settings.not_flags)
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


def death_finding(death: Death, time_limit: float, opening: str = "It") -> Finding:
    if death.hung:
        message = f"{opening} did not return within {time_limit:g} s, and was stopped."
        fix = "Look for a loop that may never end. If it is only slow, raise the timeout."
        return HANG.error(message, fix, death.where)
    fix = "Look for native code that reads or writes outside an array, or too much memory in use."
    return CRASH.error(f"{opening} ended its process ({death.how}).", fix, death.where)


def after_death(settings: Settings, last: Snapshot | None, death: Death) -> AuditSnapshot:
    """The report so far, with the worker's death as one more finding."""
    if last is None:
        last = Snapshot("", "", settings.empty_report(), "")
    findings = last.report.findings
    if cause := last.if_killed:
        found = death_finding(death, settings.time_limit, f"{cause.context}, it")
        code, fix = cause.code or found.code, cause.fix or found.fix
        findings = [*findings, replace(found, code=code, severity="warning", fix=fix)]
    else:
        findings = [death_finding(death, settings.time_limit), *findings]
    report = replace(last.report, findings=findings)
    return AuditSnapshot(last.device, last.why_not_gpu, report, "", 1.0)
