"""The job behind `workbench check-env`, and the page's check of an environment."""

from workbench.core.job import Job
from workbench.core.snapshots import AuditSnapshot, Focus
from workbench.cuda.seeds import seed_global_generators
from workbench.inspecting.environments.check import EnvCheck
from workbench.inspecting.settings import EnvSettings


class EnvJob(Job):
    def __init__(self, settings: EnvSettings) -> None:
        seed_global_generators(settings.seed)
        self._check = EnvCheck(settings)

    def advance(self) -> None:
        self._check.advance()
        self.finished = self._check.finished

    def snapshot(self, focus: Focus = (0, 0)) -> AuditSnapshot:
        check, report = self._check, self._check.report()
        return AuditSnapshot(
            report.device, "", report, check.stage, check.progress, if_killed=check.invalid_input
        )
