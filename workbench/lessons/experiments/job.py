"""The job behind the lessons' own experiments."""

from dataclasses import replace
from pkgutil import resolve_name

import torch

from workbench.core.findings import Report
from workbench.core.job import Job
from workbench.core.snapshots import Focus
from workbench.cuda.devices import choose_device
from workbench.lessons.experiments.outcome import ExperimentSnapshot
from workbench.lessons.experiments.settings import ExperimentSettings


class ExperimentJob(Job):
    """Calls the function that its settings name, in one slice."""

    def __init__(self, settings: ExperimentSettings) -> None:
        self._settings = settings
        self._backend, why_not_gpu = choose_device(settings.device)
        waiting = Report("lesson", "", self._backend.kind, reason="The experiment has not run.")
        self._snapshot = ExperimentSnapshot(self._backend.label, why_not_gpu, waiting, "")

    def advance(self) -> None:
        run = resolve_name(self._settings.runner)
        # Other students' jobs share this process, and its generators.
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            outcome = run(self._settings, self._backend)
        self._snapshot = replace(
            self._snapshot, report=outcome.report, summary=outcome.summary, outcome=outcome
        )
        self.finished = True

    def snapshot(self, focus: Focus = (0, 0)) -> ExperimentSnapshot:
        return self._snapshot
