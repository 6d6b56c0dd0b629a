"""The job behind the Offline view: a training run that shows its dataset before it starts."""

from dataclasses import replace

from workbench.checks.offline.evaluation import doubts_about
from workbench.engine.jobs.training import TrainingJob
from workbench.findings import by_severity
from workbench.learn.offline.dqn import DQN
from workbench.settings.offline import OfflineSnapshot
from workbench.settings.snapshots import Focus


class OfflineJob(TrainingJob):
    _agent: DQN

    def snapshot(self, focus: Focus = (0, 0)) -> OfflineSnapshot:
        plain, results = super().snapshot(focus), self._agent.results()
        # The run records doubts about its last policy only. The page shows them as they stand.
        known = [*plain.report.findings, *self._agent.findings(), *doubts_about(results)]
        findings = by_severity([*{found.message: found for found in known}.values()])
        shown = replace(plain, report=replace(plain.report, findings=findings))
        return OfflineSnapshot(**vars(shown), results=results, history=self._agent.history)
