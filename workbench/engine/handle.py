"""A view's grip on its job. Every method returns at once; the answer comes through `status`."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from workbench.engine.isolation import after_death, death_finding
from workbench.engine.messages import Problem, Progress, Reply, Request
from workbench.engine.process import Death
from workbench.engine.quota import Account, admit
from workbench.errors import SettingError
from workbench.settings.audit import AuditSettings
from workbench.settings.base import Settings
from workbench.settings.snapshots import Focus, Snapshot

MAX_DEATHS = 3
DEATH_MEMORY_SECONDS = 60

State = Literal["starting", "waiting", "queued", "running", "paused", "finished", "failed"]


@dataclass(frozen=True)
class Status:
    state: State
    snapshot: Snapshot | None
    settings: Settings | None
    """The last that were accepted."""
    problem: Problem | None
    notice: str
    rivals: int = 0
    """The jobs with which it takes turns, if it would otherwise run flat out."""


class JobHandle:
    def __init__(
        self, number: int, changed: threading.Condition, account: Account, exclusive: bool
    ) -> None:
        self.number, self.account = number, account
        self.exclusive = exclusive
        self.pauses_on_restart = False
        """Set for long jobs, so that new settings or a reset wait for `run`."""
        self.waiting = self.queued = False
        self.due = self.asked_at = 0.0
        self.needs_memory = self.rivals = 0
        self.closed = False
        self._changed = changed
        self._settings: Settings | None = None
        self._wanted: Settings | None = None
        self._resume: Path | None = None
        self._progress: Progress | None = None
        self._problem: Problem | None = None
        self._notice = ""
        self._in_worker = False
        self._running = False
        self._steps = 0
        self._focus: Focus = (0, 0)
        self._focus_moved = False
        self._unseen = self._moved_out = False
        self._starting = False
        self._deaths: list[float] = []

    @property
    def status(self) -> Status:
        """A paced job works for the eye: it goes on only once its snapshot has been taken."""
        with self._changed:
            if self._unseen:
                self._unseen = False
                self._changed.notify_all()
            progress = self._progress
            snapshot = progress.snapshot if progress else None
            rivals = 0 if progress and progress.period else self.rivals
            return Status(
                self._state(), snapshot, self._settings, self._problem, self._notice, rivals
            )

    def configure(self, settings: Settings) -> None:
        """Starts afresh with `settings`. If they are refused, the job carries on as it was."""
        with self._changed:
            try:
                settings = admit(self.account, settings)
            except SettingError as error:
                self._problem = Problem(error.problem, error.setting)
                return
            self._wanted, self._resume, self._problem = settings, None, None
            self._steps, self._notice, self.needs_memory = 0, "", 0
            self._running &= not self.pauses_on_restart
            self._wake()

    def reset(self) -> None:
        with self._changed:
            if settings := self._wanted or self._settings:
                self.configure(settings)

    def run(self) -> None:
        with self._changed:
            self._restart_if_over()
            self._running = True
            self._wake()

    def pause(self) -> None:
        with self._changed:
            self._running, self._steps = False, 0
            self._wake()

    def step(self) -> None:
        with self._changed:
            self._restart_if_over()
            self._running = False
            self._steps += 1
            self._wake()

    def look_at(self, focus: Focus) -> None:
        with self._changed:
            self._focus, self._focus_moved = focus, True
            self._wake()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._wake()

    # The rest is for the engine, which calls it holding the lock.

    @property
    def wants_to_advance(self) -> bool:
        asked = (self._running and not self._unseen) or self._steps > 0
        return asked and not (self.is_over or self.closed or self.queued)

    @property
    def is_held(self) -> bool:
        return self.waiting or self.queued

    @property
    def answers_a_control(self) -> bool:
        return self.due == 0

    @property
    def wanted(self) -> Settings | None:
        return self._wanted

    @property
    def memory(self) -> int:
        """What a guest's job has claimed. The worker's other jobs cannot have that."""
        return self._progress.memory if self._progress and self._in_worker else 0

    @property
    def saved_in(self) -> Path | None:
        """The folder that its next request writes to, if that exists yet."""
        if self._wanted or self._starting:
            return self._resume
        return self._progress.saved_in if self._progress else None

    @property
    def has_work(self) -> bool:
        return bool(self.closed or self._wanted or (self._in_worker and self._wants_a_slice))

    def next_request(self) -> Request:
        self.asked_at = self.due = time.monotonic()
        self._focus_moved = False
        if self.closed:
            return Request(self.number, drop=True)
        if self._wanted:
            settings, self._wanted, self._starting = self._wanted, None, True
            return Request(
                self.number, self._focus, settings, self._resume, time_limit=settings.time_limit
            )
        advance = self.wants_to_advance
        self._steps = max(0, self._steps - 1)
        assert self._settings
        limit = self._settings.time_limit
        return Request(self.number, self._focus, advance=advance, time_limit=limit)

    def take_reply(self, request: Request, reply: Reply) -> None:
        self._starting, self.needs_memory = False, 0
        if isinstance(reply, Progress):
            self._progress, self._in_worker = reply, True
            self._settings = request.settings or self._settings
            self._unseen, self._moved_out = request.advance and reply.period > 0, False
            if request.advance and self.due and not self._steps:
                self.due = self.asked_at + reply.period
        elif isinstance(reply, Problem) and reply.needs_memory:
            if self._wanted is None:
                self._wanted, self.needs_memory = request.settings, reply.needs_memory
        elif isinstance(reply, Problem):
            self._in_worker &= request.settings is not None
            self._problem = None if self._wanted else reply
            if request.settings and self._moved_out and not self._wanted:
                # The last good job was left behind in another worker, so it starts again.
                self._wanted, self._moved_out = self._settings, False
        if self.is_over:
            self._running, self._steps = False, 0

    def lose_worker(self, death: Death, request: Request | None) -> None:
        """`request` is this job's own, if the worker died over it."""
        finished = bool(self._progress and self._progress.finished)
        was_in_worker, self._in_worker, self._starting = self._in_worker, False, False
        if not (was_in_worker or request):
            return
        culprit = request and (request.settings or self._settings)
        if request and culprit and culprit.names_server_files:
            self._blame(culprit, request, death)
            return
        self._notice = f"The worker process died ({death.how}) and was replaced."
        now = time.monotonic()
        self._deaths = [when for when in self._deaths if now - when < DEATH_MEMORY_SECONDS]
        self._deaths += [now] if request else []
        if len(self._deaths) >= MAX_DEATHS:
            self._deaths, self._running, self._steps = [], False, 0
            self._settings = self._settings or (request.settings if request else None)
            self._problem = Problem(f"This job lost {MAX_DEATHS} workers in a minute, and stopped.")
        elif self._wanted is None and request and request.settings:
            self._wanted = request.settings
        elif self._wanted is None and not finished:
            self._wanted = self._settings
            self._resume = self._progress.saved_in if self._progress else None
            self._notice += (
                " The run resumed from its checkpoint."
                if self._resume
                else " The job started again."
            )

    def leave_worker(self) -> bool:
        """Says whether it leaves a job behind."""
        was_in_worker, self._in_worker = self._in_worker, False
        self._moved_out |= was_in_worker and self._wanted is not None
        return was_in_worker

    def _blame(self, settings: Settings, request: Request, death: Death) -> None:
        """The user's code ended its process. Running it again would only do the same."""
        if self._wanted:
            return
        self._settings, self._running, self._steps = settings, False, 0
        self._moved_out = False
        if isinstance(settings, AuditSettings):
            last = self._progress.snapshot if self._progress and not request.settings else None
            self._progress = Progress(after_death(settings, last, death), True, 0, None)
        else:
            self._progress = None
            self._problem = Problem(str(death_finding(death, settings.time_limit)))

    @property
    def _wants_a_slice(self) -> bool:
        return self._focus_moved or self.wants_to_advance

    @property
    def is_over(self) -> bool:
        if self._wanted or self._starting:
            return False
        return not self._in_worker or bool(self._progress and self._progress.finished)

    def _restart_if_over(self) -> None:
        if self.is_over:
            self.reset()

    def _wake(self) -> None:
        self.due, self._unseen = 0.0, False
        self._changed.notify_all()

    def _state(self) -> State:
        if self.waiting and self.has_work:
            return "waiting"
        if self.queued:
            return "queued"
        if self._wanted or self._starting:
            return "starting"
        if self._progress and self._progress.finished:
            return "finished"
        if not self._in_worker:
            return "failed"
        return "running" if self._running else "paused"
