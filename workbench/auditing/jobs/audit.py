"""The job behind `workbench audit`, `workbench.audit` and the page's Audit button."""

from collections.abc import Callable
from typing import Any

from workbench.auditing.audit import Audit
from workbench.auditing.opening import choose_device_for, open_subject
from workbench.auditing.recorded import audit_recording
from workbench.auditing.settings import AuditSettings
from workbench.core.files import user_path
from workbench.core.job import Job
from workbench.core.snapshots import AuditSnapshot, Focus


class AuditJob(Job):
    def __init__(self, settings: AuditSettings, function: Callable[..., Any] | None = None) -> None:
        self._choice = choose_device_for(settings)
        name = settings.target_name
        if function is not None:
            name = getattr(function, "__qualname__", type(function).__name__)
        self._subject = open_subject(settings, self._choice, function)
        self._audit = Audit(self._subject, settings, name, isolated=function is None)

    def advance(self) -> None:
        self._audit.advance()
        self.finished = self._audit.finished

    def snapshot(self, focus: Focus = (0, 0)) -> AuditSnapshot:
        audit, where = self._audit, (self._subject.hardware, self._choice.why_not_gpu)
        return AuditSnapshot(
            *where, audit.report(), audit.stage, audit.progress, if_killed=audit.invalid_input
        )

    def close(self) -> None:
        self._subject.close()


class RecordingJob(Job):
    finished = True

    def __init__(self, settings: AuditSettings) -> None:
        self._report = audit_recording(user_path(settings.own), settings.alpha)

    def advance(self) -> None:
        """It was all done at once."""

    def snapshot(self, focus: Focus = (0, 0)) -> AuditSnapshot:
        return AuditSnapshot("recorded draws", "", self._report, "", 1.0)


def audit_job(settings: AuditSettings) -> Job:
    return RecordingJob(settings) if settings.names_a_recording else AuditJob(settings)
