"""The job behind `workbench audit`, `workbench.audit` and the page's Audit button."""

from collections.abc import Callable
from typing import Any

from workbench.auditing.probes import Probes
from workbench.auditing.settings import AuditSettings
from workbench.auditing.subjects.base import Subject
from workbench.auditing.subjects.opening import choose_device_for, open_subject
from workbench.auditing.subjects.recording import audit_recording
from workbench.auditing.tokens.probes import TokenProbes
from workbench.core.files import user_path
from workbench.core.job import Job
from workbench.core.snapshots import AuditSnapshot, Focus
from workbench.samplers.loading import refuse_a_kernel


def probes_for(subject: Subject, settings: AuditSettings, isolated: bool) -> Probes:
    return (TokenProbes if settings.samples_tokens else Probes)(subject, settings, isolated)


class AuditJob(Job):
    """Runs the probes on a sampler, a slice at a time. A snapshot holds the report so far."""

    def __init__(self, settings: AuditSettings, function: Callable[..., Any] | None = None) -> None:
        self._settings, self._choice = settings, choose_device_for(settings)
        self._name = settings.subject_name
        if function is not None:
            self._name = getattr(function, "__qualname__", type(function).__name__)
            refuse_a_kernel(function, self._name)
        self._subject = open_subject(settings, self._choice, function)
        self._probes = probes_for(self._subject, settings, isolated=function is None)
        self._steps = self._probes.run()

    def advance(self) -> None:
        effort, evidence = self._probes.effort, self._probes.evidence
        with effort.working():
            self.finished = next(self._steps, "end") == "end"
        evidence.draws, evidence.remarks = effort.drawn, self._subject.remarks()

    def snapshot(self, focus: Focus = (0, 0)) -> AuditSnapshot:
        probes, hardware = self._probes, self._subject.hardware
        data = {
            "seconds": probes.effort.seconds,
            "draws_per_second": probes.counting_rate,
            "alpha": self._settings.alpha,
            "seed": self._settings.seed,
            "hardware": hardware,
        }
        judged = self.finished or probes.if_killed is not None
        return AuditSnapshot(
            device=hardware,
            why_not_gpu=self._choice.why_not_gpu,
            report=probes.evidence.report(self._name, self._choice.backend.kind, judged, data),
            summary=probes.stage,
            progress=1.0 if self.finished else min(probes.effort.progress, 0.99),
            if_killed=probes.if_killed,
        )

    def close(self) -> None:
        self._subject.close()


class RecordingJob(Job):
    """Audits a file of draws, all at once."""

    finished = True

    def __init__(self, settings: AuditSettings) -> None:
        self._report = audit_recording(user_path(settings.own), settings.alpha)

    def advance(self) -> None:
        """Nothing is left to do."""

    def snapshot(self, focus: Focus = (0, 0)) -> AuditSnapshot:
        return AuditSnapshot("recorded draws", "", self._report, "", 1.0)


def audit_job(settings: AuditSettings) -> Job:
    return RecordingJob(settings) if settings.names_a_recording else AuditJob(settings)
