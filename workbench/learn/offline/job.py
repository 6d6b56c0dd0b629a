"""The job behind the Offline view: a training run that shows its dataset before it starts."""

from dataclasses import replace
from pathlib import Path

from workbench.core.findings import by_severity
from workbench.core.snapshots import Focus
from workbench.learn.job import TrainingJob
from workbench.learn.offline.dqn import DQN
from workbench.learn.offline.evaluation import doubts_about
from workbench.learn.offline.settings import OfflineSettings, OfflineSnapshot


class OfflineJob(TrainingJob):
    _agent: DQN

    def __init__(self, settings: OfflineSettings, resume: Path | None = None) -> None:
        super().__init__(settings, resume)
        if not self._agent.history:  # So that the view opens on the untrained policy's estimates.
            self._agent.evaluate()

    def snapshot(self, focus: Focus = (0, 0)) -> OfflineSnapshot:
        plain, results = super().snapshot(focus), self._agent.results()
        # The run records doubts about its last policy only. The page shows them as they stand.
        doubts = doubts_about(results) if plain.step else []
        known = [*plain.report.findings, *self._agent.findings(), *doubts]
        findings = by_severity([*{found.message: found for found in known}.values()])
        shown = replace(plain, report=replace(plain.report, findings=findings))
        return OfflineSnapshot(**vars(shown), results=results, history=self._agent.history)
