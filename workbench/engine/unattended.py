"""The bounds on training runs that no tab shows. docs/teaching.md has the same table.

A run that goes over one is saved and stopped, and its link resumes it. Until then, all such runs
together get the time of one tab (see `turns`), and a guest's stays within the guest's quotas.
"""

from collections import Counter
from collections.abc import Sequence

from workbench.engine.handle import JobHandle

RUNNING_SECONDS = 24 * 3600.0
RETURN_SECONDS = 120.0
"""The time that a reload is given. After it, a paused run leaves its worker."""
HOSTS_RUNS = 4
"""Half of the workers for the host's own code."""
BROWSERS_RUNS = 2
"""Of one guest: a reload may leave one in Training and one in Offline."""
GUESTS_RUNS = 60


def overdue(jobs: Sequence[JobHandle], now: float) -> list[JobHandle]:
    """Returns the jobs to stop. Of too many, the paused go first, and then the longest left."""
    away = {job: now - job.left_at for job in jobs if job.left_at is not None and not job.closed}
    lacks_memory = any(job.queued and job.needs_memory for job in jobs if job not in away)
    kept: Counter[tuple[bool, str | None]] = Counter()
    stopped = []
    for job in sorted(away, key=lambda job: (not job.wants_to_advance, away[job])):
        guest = job.account.guest
        gives_way = not job.wants_to_advance or (guest and lacks_memory)
        limits: dict[tuple[bool, str | None], int] = {(guest, None): HOSTS_RUNS}
        if guest:
            limits = {(guest, None): GUESTS_RUNS, (guest, job.account.browser): BROWSERS_RUNS}
        if (
            job.is_over
            or away[job] > (RETURN_SECONDS if gives_way else RUNNING_SECONDS)
            or any(kept[group] >= most for group, most in limits.items())
        ):
            stopped.append(job)
        else:
            kept.update(list(limits))
    return stopped
