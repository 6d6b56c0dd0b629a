"""Starts the job that timing's settings call for."""

from pkgutil import resolve_name

from workbench.core.job import Job
from workbench.timing.settings import TimingSettings


def timing_job(settings: TimingSettings) -> Job:
    """Each is imported only if it is needed, since the supervisor does without torch."""
    name = "job:TimingJob"
    if settings.names_server_files:
        name = "contest.supervisor:SupervisedContest"
    elif settings.has_a_subject:
        name = "contest.job:ContestJob"
    job: Job = resolve_name(f"workbench.timing.{name}")(settings)
    return job
