"""Which job serves which settings. Only workers import this: it brings in torch."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from workbench.engine.jobs.base import Job
from workbench.settings.audit import AuditSettings
from workbench.settings.base import Settings
from workbench.settings.inspection import BrowseSettings, EnvSettings, FollowSettings
from workbench.settings.labs import LabSettings
from workbench.settings.offline import OfflineSettings
from workbench.settings.runs import RunSettings
from workbench.settings.sampling import RandomnessSettings, SamplerSettings
from workbench.settings.timing import TimingSettings

# Named rather than imported, so that the first view does not wait for the others' libraries.
_JOBS: dict[type[Settings], tuple[str, str]] = {
    SamplerSettings: ("sampler", "SamplerJob"),
    RandomnessSettings: ("randomness", "RandomnessJob"),
    AuditSettings: ("audit", "audit_job"),
    BrowseSettings: ("inspection", "BrowseJob"),
    FollowSettings: ("inspection", "FollowJob"),
    EnvSettings: ("environment", "EnvJob"),
    TimingSettings: ("timing", "TimingJob"),
    OfflineSettings: ("offline", "OfflineJob"),
    LabSettings: ("lab", "LabJob"),
    RunSettings: ("training", "TrainingJob"),
}


def start_job(settings: Settings, saved_in: Path | None = None) -> Job:
    module, name = next(_JOBS[kind] for kind in type(settings).mro() if kind in _JOBS)
    job: Callable[..., Job] = getattr(import_module(f"workbench.engine.jobs.{module}"), name)
    return job(settings, resume=saved_in) if saved_in else job(settings)
