"""The job behind `workbench check-env`, and the page's check of an environment."""

from workbench.auditing.opening import seed_global_generators
from workbench.engine.jobs.base import Job
from workbench.inspecting.env.check import EnvCheck
from workbench.settings.inspection import EnvSettings
from workbench.settings.snapshots import AuditSnapshot, Focus


class EnvJob(Job):
    def __init__(self, settings: EnvSettings) -> None:
        seed_global_generators(settings.seed)
        self._check = EnvCheck(settings)

    def advance(self) -> None:
        self._check.advance()
        self.finished = self._check.finished

    def snapshot(self, focus: Focus = (0, 0)) -> AuditSnapshot:
        report = self._check.report()
        return AuditSnapshot(report.device, "", report, self._check.stage, self._check.progress)
