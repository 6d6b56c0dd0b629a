"""`workbench.audit`, and running an audit to its end from a command."""

import os
from collections.abc import Callable
from typing import Any

from workbench.auditing.job import AuditJob, audit_job
from workbench.auditing.settings import AuditSettings
from workbench.core.findings import Report
from workbench.core.job import Job
from workbench.cuda.seeds import seeded
from workbench.engine.isolation import run_isolated


def audit(target: Callable[..., Any] | str | os.PathLike[str], **options: Any) -> Report:
    """Audits a function, or whatever `workbench audit` takes. The options are that command's.

    A function runs in this process. The global generators of Python, NumPy and torch are
    seeded for the audit, and put back afterwards.
    """
    if isinstance(options.get("shape"), tuple | list):
        options["shape"] = ",".join(map(str, options["shape"]))
    if "dtype" in options:
        options["dtype"] = str(options["dtype"]).removeprefix("torch.")
    if "device" in options:
        options["device"] = str(options["device"]).removesuffix(":0")
    if callable(target):
        settings = AuditSettings.from_values({**options, "own": "a function"})
        with seeded(settings.seed):
            return _finish(AuditJob(settings, target))
    settings = AuditSettings.of_subject(os.fspath(target), options)
    if settings.names_server_files and not settings.names_a_recording:
        return run_isolated(settings).report
    return _finish(audit_job(settings))


def _finish(job: Job) -> Report:
    while not job.finished:
        job.advance()
    return job.snapshot().report
