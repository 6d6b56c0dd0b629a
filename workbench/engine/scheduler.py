"""A few worker processes that take turns over every tab's jobs."""

import atexit
import itertools
import logging
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from workbench.core.settings import Settings, usable_cores
from workbench.engine.handle import JobHandle
from workbench.engine.messages import Problem, Progress, Reply, Request
from workbench.engine.process import WorkerDiedError, WorkerProcess
from workbench.engine.quota import Account, Claims, Quotas
from workbench.engine.turns import Lane, Turns, lane_of, payer_of
from workbench.engine.unattended import overdue

MAX_WORKERS = 4
MAX_OWN_WORKERS = 8
SNAPSHOTS_PER_SECOND = 80
"""Of all live jobs together. The page's one thread must draw them, and still answer controls."""
_ACTIVE_SECONDS = 2
_PATROL_SECONDS = 0.25
_GOODBYE_SECONDS = 3
_HANG_SECONDS = 2

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Slot:
    """One worker, the jobs that live in it, and the thread that talks to it."""

    lanes: tuple[Lane, ...]
    jobs: list[JobHandle] = field(default_factory=list)
    turns: Turns = field(default_factory=Turns)
    worker: WorkerProcess | None = None
    busy: bool = False
    thread: threading.Thread | None = None
    abandoned: WorkerProcess | None = None
    """The last worker that was killed on purpose, whose death is no news."""

    @property
    def temporary(self) -> bool:
        """Whether the worker ends with its last job."""
        return self.lanes[0] in ("files", "own")

    def active(self) -> list[JobHandle]:
        since = time.monotonic() - _ACTIVE_SECONDS
        return [job for job in self.jobs if job.asked_at > since or job.wants_to_advance]


class Scheduler:
    """Places each job in a worker, and runs one thread for each worker to serve its jobs."""

    def __init__(self, workers: int | None) -> None:
        self.quotas = Quotas()
        self._changed = threading.Condition()
        self._slots: list[_Slot] = []
        self._numbers = itertools.count()
        self._owner: JobHandle | None = None
        self._closing = self._has_run = False
        count = workers or min(max(usable_cores(), 2), MAX_WORKERS)
        for number in range(count):
            lane: Lane = "long" if number % 2 else "live"
            self._open(_Slot((lane,) if count > 1 else ("live", "long")))
        atexit.register(self.close)

    def submit(
        self, account: Account, settings: Settings, exclusive: bool, resume: Path | None = None
    ) -> JobHandle:
        with self._changed:
            job = JobHandle(next(self._numbers), self._changed, account, exclusive)
            job.configure(settings, resume)
            self._shared_slot("live").jobs.append(job)
            self._place(job, next(slot for slot in self._slots if job in slot.jobs))
            return job

    @property
    def worker_pids(self) -> list[int]:
        return [worker.pid for slot in self._slots if (worker := slot.worker)]

    @property
    def jobs(self) -> list[JobHandle]:
        return [job for slot in self._slots for job in slot.jobs]

    def close_jobs(self, account: Account) -> None:
        with self._changed:
            for job in self.jobs:
                if job.account is account and not job.is_kept:
                    job.close()

    def kept_jobs(self) -> list[JobHandle]:
        with self._changed:
            return [job for job in self.jobs if job.is_kept and not (job.closed or job.is_over)]

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        deadline = time.monotonic() + _GOODBYE_SECONDS + 1
        for slot in list(self._slots):
            thread = slot.thread
            assert thread
            thread.join(max(0, deadline - time.monotonic()))
            if worker := slot.worker:
                worker.kill()
                thread.join(1)

    def _open(self, slot: _Slot) -> None:
        slot.thread = threading.Thread(target=self._serve, args=(slot,), daemon=True)
        self._slots = [*self._slots, slot]
        slot.thread.start()

    def _serve(self, slot: _Slot) -> None:
        unborn = not slot.temporary
        while not self._closing and not self._retire(slot):
            # The first worker imports torch while the page is built; the rest, once it is up.
            eager = unborn and (slot is self._slots[0] or self._has_run)
            task = None if eager else self._wait_for_task(slot)
            try:
                if task and task[1].drop and slot.worker is None:
                    self._finish(slot, *task, None)
                    continue
                if slot.worker is None and (task or eager):
                    unborn = False
                    slot.worker = WorkerProcess()
                if slot.worker and not slot.worker.alive:
                    raise WorkerDiedError
                if slot.worker and task:
                    self._finish(slot, *task, slot.worker.ask(task[1]))
            except WorkerDiedError:
                self._bury(slot, task)
            except OSError as error:
                if task:
                    self._finish(slot, *task, Problem(f"No worker process could start: {error}"))
        if slot.worker:
            slot.worker.stop(_GOODBYE_SECONDS)
            slot.worker = None

    def _retire(self, slot: _Slot) -> bool:
        with self._changed:
            if slot.temporary and not slot.jobs:
                self._slots = [other for other in self._slots if other is not slot]
                self._changed.notify_all()
            return slot not in self._slots

    def _wait_for_task(self, slot: _Slot) -> tuple[JobHandle, Request] | None:
        with self._changed:
            for job in overdue(self.jobs, time.monotonic()):
                job.close()
            self._end_abandoned_workers()
            for job in list(slot.jobs):
                self._place(job, slot)
            owner = self._choose_owner()
            ready = [job for job in slot.jobs if job.has_work and not job.is_held]
            if owner and any(other.busy for other in self._slots):
                ready = []
            now = time.monotonic()
            if not (due := [job for job in ready if job.due <= now]):
                self._changed.wait(min([_PATROL_SECONDS, *(job.due - now for job in ready)]))
                return None
            job, slot.busy = slot.turns.choose(due), True
            job.rivals = sum(other is not job for other in slot.active())
            request = replace(job.next_request(), share=1 / (1 + job.rivals))
            if "own" in slot.lanes:
                request = replace(request, records_files=not job.follows_files)
            if job.account.guest:
                allowance = self.quotas.allowance(job.account, self._claims(job), job.saved_in)
                request = replace(request, allowance=allowance)
            return job, request

    def _end_abandoned_workers(self) -> None:
        """Kills a worker that hangs in code which has been replaced, so the new need not wait."""
        since = time.monotonic() - _HANG_SECONDS
        for slot in self._slots:
            is_unwanted = all(job.is_abandoned and job.asked_at < since for job in slot.jobs)
            if "own" in slot.lanes and slot.busy and slot.worker and is_unwanted:
                slot.abandoned = slot.worker
                slot.worker.kill()

    def runs_of(self, account: Account) -> set[Path]:
        """The runs that a guest has made, in this tab or another of the same browser."""
        with self._changed:
            return self.quotas.runs_of(account.browser)

    def _claims(self, asking: JobHandle) -> Claims:
        return [(job.account, job.memory) for job in self.jobs if job is not asking]

    def _place(self, job: JobHandle, slot: _Slot) -> None:
        """Moves it to the kind of worker that its new settings need, or queues it."""
        job.queued = False
        if job.closed:
            return
        if job.wanted is None:
            # The process of a job that is over only keeps a cache, so it gives way.
            if "own" in slot.lanes and job.is_over and self._wants_an_own_worker():
                self._move(job, slot, self._shared_slot("long"))
            return
        lane = lane_of(job.wanted, job.account)
        if lane == "own" and lane not in slot.lanes:
            job.queued = sum("own" in other.lanes for other in self._slots) >= MAX_OWN_WORKERS
            if not job.queued:
                self._move(job, slot, _Slot(("own",)))
        elif lane == "own" and job.needs_a_new_process:
            self._move(job, slot, _Slot(("own",)))
        elif lane not in slot.lanes:
            self._move(job, slot, self._shared_slot(lane))
        elif job.needs_memory:
            job.queued = job.needs_memory > self.quotas.memory_now(job.account, self._claims(job))

    def _wants_an_own_worker(self) -> bool:
        return any(job.queued and not job.needs_memory for job in self.jobs)

    def _shared_slot(self, lane: Lane) -> _Slot:
        suited = [slot for slot in self._slots if lane in slot.lanes]
        return min(suited, key=lambda s: (len(s.active()), len(s.jobs)), default=_Slot((lane,)))

    def _move(self, job: JobHandle, old: _Slot, new: _Slot) -> None:
        old.jobs.remove(job)
        if job.leave_worker():
            # A closed handle with the same number drops what the job leaves behind.
            old.jobs.append(JobHandle(job.number, self._changed, job.account, False))
            old.jobs[-1].close()
        new.jobs.append(job)
        if new.thread is None:
            self._open(new)
        self._changed.notify_all()

    def _choose_owner(self) -> JobHandle | None:
        """The exclusive job that has the machine to itself, if any."""
        jobs = self.jobs
        if not (self._owner and self._owner.wants_to_advance):
            self._owner = next((j for j in jobs if j.exclusive and j.wants_to_advance), None)
        for job in jobs:
            job.waiting = self._owner not in (None, job)
        return self._owner

    def _finish(self, slot: _Slot, job: JobHandle, request: Request, reply: Reply) -> None:
        with self._changed:
            slot.turns.charge(payer_of(job), time.monotonic() - job.asked_at, slot.active())
            if isinstance(reply, Progress) and reply.period:
                live = sum(len(other.active()) for other in self._slots if "live" in other.lanes)
                reply = replace(reply, period=max(reply.period, live / SNAPSHOTS_PER_SECOND))
            if reply and reply.saved_in and job.account.guest:
                self.quotas.record(job.account, reply.saved_in, reply.disk, reply.cpu_seconds)
            job.take_reply(request, reply)
            if request.drop:
                slot.jobs.remove(job)
            slot.busy = False
            self._has_run |= request.advance
            self._changed.notify_all()

    def _bury(self, slot: _Slot, task: tuple[JobHandle, Request] | None) -> None:
        assert slot.worker
        death = slot.worker.stop(1)
        if not self._closing and slot.worker is not slot.abandoned:
            log.warning("Worker %d died (%s); a new one takes over.", slot.worker.pid, death.how)
        with self._changed:
            slot.worker, slot.busy = None, False
            slot.jobs = [job for job in slot.jobs if not job.closed]
            for job in slot.jobs:
                job.lose_worker(death, task[1] if task and task[0] is job else None)
            self._changed.notify_all()
