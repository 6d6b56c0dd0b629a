"""A few worker processes that take turns over every tab's jobs."""

import atexit
import itertools
import logging
import threading
import time
from dataclasses import dataclass, field

from workbench.engine.handle import JobHandle
from workbench.engine.messages import Problem, Reply, Request
from workbench.engine.process import WorkerDiedError, WorkerProcess
from workbench.settings.base import Settings, usable_cores

MAX_WORKERS = 4
_PATROL_SECONDS = 0.25
_GOODBYE_SECONDS = 3

log = logging.getLogger(__name__)


@dataclass
class _Slot:
    """One worker, the jobs that live in it, and the thread that talks to it."""

    jobs: list[JobHandle] = field(default_factory=list)
    worker: WorkerProcess | None = None
    busy: bool = False
    private: bool = False
    """It serves one job, which runs the user's code, and ends with it."""
    thread: threading.Thread | None = None


class Engine:
    def __init__(self, workers: int | None = None) -> None:
        self._changed = threading.Condition()
        self._slots: list[_Slot] = []
        self._numbers = itertools.count()
        self._owner: JobHandle | None = None
        self._closing = self._has_run = False
        for _ in range(workers or min(max(usable_cores(), 2), MAX_WORKERS)):
            self._open(_Slot())
        atexit.register(self.close)

    def submit(self, settings: Settings, exclusive: bool = False) -> JobHandle:
        """The job starts paused. While an exclusive one runs, all others wait."""
        with self._changed:
            handle = JobHandle(next(self._numbers), self._changed, exclusive)
            shared = [slot for slot in self._slots if not slot.private]
            min(shared, key=lambda slot: len(slot.jobs)).jobs.append(handle)
            handle.configure(settings)
            return handle

    @property
    def worker_pids(self) -> list[int]:
        return [worker.pid for slot in self._slots if (worker := slot.worker)]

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
        unborn = True
        while not self._closing and (slot.jobs or not slot.private):
            # The first worker imports torch while the page is built; the rest, once it is up.
            eager = unborn and (slot is self._slots[0] or self._has_run)
            task = None if eager else self._wait_for_task(slot)
            try:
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
        with self._changed:
            self._slots = [other for other in self._slots if other is not slot]

    def _wait_for_task(self, slot: _Slot) -> tuple[JobHandle, Request] | None:
        with self._changed:
            self._isolate(slot)
            owner = self._choose_owner()
            ready = [job for job in slot.jobs if job.has_work and not job.waiting]
            if owner and any(other.busy for other in self._slots):
                ready = []
            job = min(ready, key=lambda job: job.due, default=None)
            delay = job.due - time.monotonic() if job else _PATROL_SECONDS
            if job is None or delay > 0:
                self._changed.wait(min(delay, _PATROL_SECONDS))
                return None
            slot.busy = True
            return job, job.next_request()

    def _isolate(self, slot: _Slot) -> None:
        for job in [job for job in slot.jobs if job.needs_own_process and not slot.private]:
            # A closed handle with the same number drops what the job leaves behind.
            slot.jobs[slot.jobs.index(job)] = left = JobHandle(job.number, self._changed, False)
            left.close()
            job.leave_worker()
            self._open(_Slot([job], private=True))

    def _choose_owner(self) -> JobHandle | None:
        """The exclusive job that has the machine to itself, if any."""
        jobs = [job for slot in self._slots for job in slot.jobs]
        if not (self._owner and self._owner.wants_to_advance):
            self._owner = next((j for j in jobs if j.exclusive and j.wants_to_advance), None)
        for job in jobs:
            job.waiting = self._owner not in (None, job)
        return self._owner

    def _finish(self, slot: _Slot, job: JobHandle, request: Request, reply: Reply) -> None:
        with self._changed:
            job.take_reply(request, reply)
            if request.drop:
                slot.jobs.remove(job)
            slot.busy = False
            self._has_run |= request.advance
            self._changed.notify_all()

    def _bury(self, slot: _Slot, task: tuple[JobHandle, Request] | None) -> None:
        assert slot.worker
        death = slot.worker.stop(1)
        if not self._closing:
            log.warning("Worker %d died (%s); a new one takes over.", slot.worker.pid, death.how)
        with self._changed:
            slot.worker, slot.busy = None, False
            slot.jobs = [job for job in slot.jobs if not job.closed]
            for job in slot.jobs:
                job.lose_worker(death, task[1] if task and task[0] is job else None)
            self._changed.notify_all()


_shared: list[Engine] = []
_shared_lock = threading.Lock()


def shared_engine() -> Engine:
    """The one engine of this server process."""
    with _shared_lock:
        if not _shared:
            _shared.append(Engine())
        return _shared[0]
