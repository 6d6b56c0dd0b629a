from pathlib import Path

import torch

from workbench.learn.job import TrainingJob, resumed_settings
from workbench.learn.presets import settings_from
from workbench.runs.folder import METRICS
from workbench.runs.lines import LineReader


def job_for(root, **values):
    return TrainingJob(
        settings_from({"device": "cpu", "checkpoint_seconds": 999} | values), root=root
    )


def finish(job, updates=None):
    """Returns the report, once the job is over or has made so many updates."""
    try:
        while not job.finished and updates != 0:
            job.advance()
            updates = updates and updates - 1
    finally:
        job.close()
    return job.snapshot().report


def train(root, **values):
    return finish(job_for(root, **values))


def resume(report, **changes):
    run = Path(report.data["run"])
    return finish(TrainingJob(resumed_settings(run, changes), run))


def codes(report):
    return [finding.code for finding in report.findings if finding.severity == "error"]


def curves(run):
    records = LineReader(Path(run) / METRICS).read()
    return [{k: v for k, v in record.items() if k != "steps_per_second"} for record in records]


def weights(run):
    roles = torch.load(Path(run) / "checkpoint.pt")["agent"]["roles"]
    return torch.cat([w.flatten() for role in roles.values() for w in role["weights"].values()])
