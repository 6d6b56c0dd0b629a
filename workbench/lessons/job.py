"""The job behind the lessons' own experiments. Each is done in one slice."""

from dataclasses import replace
from importlib import import_module

import torch

from workbench.core.findings import Report
from workbench.core.job import Job
from workbench.core.snapshots import Focus
from workbench.cuda.devices import choose_device
from workbench.lessons.experiments import settings as labs
from workbench.lessons.experiments.settings import LabSettings, LabSnapshot

_LABS: dict[type[LabSettings], tuple[str, str]] = {
    labs.StopwatchLab: ("stopwatch", "run"),
    labs.BroadcastLab: ("scripts", "run_broadcast"),
    labs.NanLab: ("scripts", "run_nan"),
    labs.BytesLab: ("misreading", "run"),
    labs.SquashingLab: ("squashing", "run"),
    labs.ReturnsLab: ("returns", "run"),
    labs.LogsLab: ("logs", "run"),
}


class LabJob(Job):
    def __init__(self, settings: LabSettings) -> None:
        self._settings = settings
        self._target, why_not_gpu = choose_device(settings.device)
        waiting = Report("lesson", "", self._target.kind, reason="The experiment has not run.")
        self._snapshot = LabSnapshot(self._target.label, why_not_gpu, waiting, "")

    def advance(self) -> None:
        module, name = _LABS[type(self._settings)]
        run = getattr(import_module(f"workbench.lessons.experiments.{module}"), name)
        # Other students' jobs share this process, and its generators.
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            outcome = run(self._settings, self._target)
        self._snapshot, self.finished = replace(self._snapshot, **vars(outcome)), True

    def snapshot(self, focus: Focus = (0, 0)) -> LabSnapshot:
        return self._snapshot
