"""A view's grip on its job. Every method returns at once; the answer comes through `status`.

A result belongs to the inputs that were last asked for. After other inputs, accepted or refused,
`status` no longer has it, and the job behind it never advances again.
"""

import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from workbench.core.errors import SettingError
from workbench.core.settings import Settings
from workbench.core.snapshots import Focus, Snapshot
from workbench.engine.input_files import ChangedFiles, InputFiles
from workbench.engine.isolation import after_death, death_finding
from workbench.engine.messages import Problem, Progress, Reply, Request
from workbench.engine.process import Death
from workbench.engine.quota import Account, admit

MAX_DEATHS = 3
DEATH_MEMORY_SECONDS = 60

State = (
    Literal["starting", "waiting", "queued", "running", "pausing", "paused", "finished", "failed"]
    | Literal["stopped", "interrupted", "elsewhere"]  # Of a run that no job of this server has
)


@dataclass(frozen=True)
class Status:
    """What a view needs to know about its job at one moment."""

    state: State
    snapshot: Snapshot | None
    """None unless it is of the settings that were last asked for."""
    settings: Settings | None
    """Those of the snapshot."""
    problem: Problem | None
    notice: str
    rivals: int = 0
    """The jobs with which it takes turns, if it would otherwise run flat out."""
    changed_files: tuple[str, ...] = ()
    """The files that have changed since the snapshot, or the problem, was made from them."""
    attempt: int = 0
    """Counts the job's fresh starts."""

    @property
    def is_under_way(self) -> bool:
        """Whether a current result is still to come."""
        return self.state not in ("finished", "failed") and not self.changed_files

    def says_the_same_as(self, other: "Status | None") -> bool:
        """Whether there is nothing new to draw. `==` would compare two snapshots' arrays."""
        return (
            other is not None
            and other.snapshot is self.snapshot
            and (other.state, other.problem) == (self.state, self.problem)
            and other.changed_files == self.changed_files
        )


class JobHandle:
    """The server's side of one job: what its view has asked for, and the newest reply.

    Views call the first group of methods. The scheduler calls the rest, to learn which request to
    send to a worker next and to hand over its reply.
    """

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
        self.is_kept = False
        """Set for a training run: it outlives its tab, and is saved whenever it pauses."""
        self.left_at: float | None = None
        """When the last tab stopped showing it, unless one has come back."""
        self._changed = changed
        self._asked: Settings | None = None
        """The newest settings, even if they were refused."""
        self._wanted: Settings | None = None
        """Those that are yet to be sent to a worker."""
        self._current = False
        """Whether `_progress` is of `_asked`."""
        self._superseded = False
        """Whether other settings were asked for after the last request was sent."""
        self._objection: Problem | None = None
        self._files, self._reload = ChangedFiles(), False
        self._is_disposable = False
        """Of the settings that were last sent to a worker."""
        self._resume: Path | None = None
        self._progress: Progress | None = None
        self._problem: Problem | None = None
        self._notice = ""
        self._in_worker = False
        self._running = False
        self._steps = self._attempt = 0
        self._focus: Focus = (0, 0)
        self._focus_moved = False
        self._unseen = False
        self._starting = self._worked_since_pause = False
        self._deaths: list[float] = []

    @property
    def status(self) -> Status:
        """The job's state now. Reading it lets a paced job go on, so hidden views use no CPU."""
        with self._changed:
            if self._unseen:
                self._unseen = False
                self._changed.notify_all()
            self._check_files()
            progress = self._progress if self._current and not self._objection else None
            return Status(
                self._state(),
                progress.snapshot if progress else None,
                self._asked if progress else None,
                self._objection or self._problem,
                self._notice,
                0 if progress and progress.period else self.rivals,
                () if self._objection or self._superseded else self._files.paths,
                self._attempt,
            )

    @property
    def asked(self) -> Settings | None:
        return self._asked

    def configure(self, settings: Settings, resume: Path | None = None) -> None:
        """Starts with `settings`, afresh or from a saved run. If they are refused, nothing runs."""
        with self._changed:
            self._files.check(at_once=True)
            self._reload |= bool(self._files.paths) or _may_name_other_code(self._asked, settings)
            self._asked, self._wanted, self._resume, self._problem = settings, None, resume, None
            self._current, self._superseded, self._attempt = False, True, self._attempt + 1
            self._steps, self._notice, self.needs_memory = 0, "", 0
            self._running &= not self.pauses_on_restart
            try:
                self._asked = self._wanted = admit(self.account, settings)
            except SettingError as error:
                self._problem = Problem(error.problem, error.setting, refused=True)
            self._wake()

    def hold(self, objection: Problem | None) -> None:
        """Stops the job and hides its result while the view has an input that it cannot pass on.

        With None the job goes on from where it was, so a typing error costs no training run.
        """
        with self._changed:
            if objection != self._objection:
                self._objection, self._steps = objection, 0
                self._wake()

    def reset(self) -> None:
        """Tries the newest settings again, and reads their files again."""
        with self._changed:
            if self._asked and not self._objection:
                self._reload = True
                self.configure(self._asked)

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
            self._steps += not self._objection
            self._wake()

    def look_at(self, focus: Focus) -> None:
        with self._changed:
            self._focus, self._focus_moved = focus, True
            self._wake()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._wake()

    def set_attended(self, attended: bool) -> None:
        """Says whether any tab shows this kept job. If none does, `unattended` bounds it."""
        with self._changed:
            self.left_at = None if attended else time.monotonic()

    # The rest is for the engine, which calls it holding the lock.

    @property
    def wants_to_advance(self) -> bool:
        asked = (self._running and not self._unseen) or self._steps > 0
        stopped = self.is_over or self._objection or self._is_obsolete
        return asked and not (stopped or self.closed or self.queued)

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
    def follows_files(self) -> bool:
        return bool(self._asked and self._asked.follows_files)

    @property
    def needs_a_new_process(self) -> bool:
        """Whether its worker holds modules of the user's that must be loaded again."""
        return self._reload and self._files.files.ran_code

    @property
    def is_abandoned(self) -> bool:
        """Whether nobody waits for the request in flight, and its process is of no further use."""
        return self._is_disposable and (self.closed or (self._superseded and self._reload))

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
        return bool(self.closed or self._wanted or self._wants_a_slice or self._owes_a_pause)

    def next_request(self) -> Request:
        self.asked_at = self.due = time.monotonic()
        self._focus_moved = self._superseded = False
        if self.closed:
            return Request(self.number, drop=True)
        if self._wanted:
            settings, self._wanted, self._starting = self._wanted, None, True
            self._reload, self._is_disposable = False, settings.is_disposable
            self._files.follow(InputFiles())
            return Request(
                self.number, self._focus, settings, self._resume, time_limit=settings.time_limit
            )
        advance, pause = self.wants_to_advance, self._owes_a_pause
        self._steps, self._worked_since_pause = max(0, self._steps - 1), True
        assert self._asked
        limit = self._asked.time_limit
        return Request(self.number, self._focus, advance=advance, pause=pause, time_limit=limit)

    def take_reply(self, request: Request, reply: Reply) -> None:
        self._starting, self.needs_memory = False, 0
        self._worked_since_pause = not request.pause
        if reply:
            self._files.follow(reply.files)
        if isinstance(reply, Progress):
            self._progress, self._in_worker = reply, True
            self._current = not self._superseded
            self._unseen = request.advance and reply.period > 0
            if request.advance and self.due and not self._steps:
                self.due = self.asked_at + reply.period
        elif isinstance(reply, Problem) and reply.needs_memory:
            if not self._superseded:
                self._wanted, self.needs_memory = request.settings, reply.needs_memory
        elif isinstance(reply, Problem):
            self._in_worker = False
            if not self._superseded:
                self._problem = reply
        if self.is_over:
            self._steps = 0  # It stays `_running`, so that the next settings run at once.

    def lose_worker(self, death: Death, request: Request | None) -> None:
        """`request` is this job's own, if the worker died over it."""
        finished = bool(self._progress and self._progress.finished)
        was_in_worker, self._in_worker, self._starting = self._in_worker, False, False
        if not (was_in_worker or request):
            return
        if request and self._asked and self._asked.names_server_files:
            if not self._superseded:
                self._blame(self._asked, request, death)
            return
        self._notice = f"The worker process died ({death.how}) and was replaced."
        now = time.monotonic()
        self._deaths = [when for when in self._deaths if now - when < DEATH_MEMORY_SECONDS]
        self._deaths += [now] if request else []
        if self._superseded:
            return
        if len(self._deaths) >= MAX_DEATHS:
            self._deaths, self._running, self._steps = [], False, 0
            self._problem = Problem(f"This job lost {MAX_DEATHS} workers in a minute, and stopped.")
        elif request and request.settings:
            self._wanted = request.settings
        elif self._wanted is None and not finished:
            self._wanted = self._asked
            self._resume = self._progress.saved_in if self._progress else None
            self._notice += (
                " The run resumed from its checkpoint."
                if self._resume
                else " The job started again."
            )

    def leave_worker(self) -> bool:
        """Says whether it leaves a job behind."""
        was_in_worker, self._in_worker = self._in_worker, False
        if self._wanted:
            self._files.follow(InputFiles())
        return was_in_worker

    def _blame(self, settings: Settings, request: Request, death: Death) -> None:
        """The user's code ended its process. Running it again would only do the same."""
        self._steps = 0
        if settings.reports_a_crash:
            last = self._progress.snapshot if self._progress and not request.settings else None
            self._progress = Progress(after_death(settings, last, death), True, 0, None)
            self._current = True
        else:
            self._progress = None
            self._problem = Problem(str(death_finding(death, settings.time_limit)))

    def _check_files(self, at_once: bool = False) -> None:
        before = self._files.paths
        self._files.check(at_once)
        if self._files.paths != before:
            self._changed.notify_all()

    @property
    def _is_obsolete(self) -> bool:
        """Whether its files have changed. A training run under way is worth finishing even so."""
        return bool(self._files.paths) and not (self._wanted or self._starting or self.saved_in)

    @property
    def _wants_a_slice(self) -> bool:
        return self._in_worker and self._current and (self._focus_moved or self.wants_to_advance)

    @property
    def _owes_a_pause(self) -> bool:
        """Whether its run has come to rest, and is yet to be saved as paused."""
        has_a_run = self.is_kept and self.saved_in and not (self._starting or self.is_over)
        return bool(has_a_run and self._worked_since_pause and not self.wants_to_advance)

    @property
    def is_over(self) -> bool:
        if self._wanted or self._starting:
            return False
        finished = bool(self._progress and self._progress.finished)
        return finished or not (self._in_worker and self._current)

    def _restart_if_over(self) -> None:
        self._check_files(at_once=True)
        if self.is_over or self._is_obsolete:
            self.reset()

    def _wake(self) -> None:
        self.due, self._unseen = 0.0, False
        self._changed.notify_all()

    def _state(self) -> State:
        if self._objection or self._problem:
            return "failed"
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
        if self._running and not self._is_obsolete:
            return "running"
        return "pausing" if self._owes_a_pause or (self.is_kept and self._steps) else "paused"


def _may_name_other_code(before: Settings | None, after: Settings) -> bool:
    """Whether a text has changed that could name a file or a module."""
    return any(
        isinstance(value, str) and value != getattr(before, name, None)
        for name, value in after.values().items()
        if name not in after.plain_text
    )
