"""A view whose job is a training run, which outlives the browser tab and can be opened again.

A run has one job in the server, however many tabs show it, and so one writer. A run without a job
is shown as a `SavedRun`, until Run or Step resumes it.
"""

import weakref
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import panel as pn

from workbench.core.errors import InputError
from workbench.core.settings import Settings
from workbench.engine.handle import JobHandle, Status
from workbench.engine.messages import Problem
from workbench.engine.pool import Engine
from workbench.learn.presets import settings_of_run
from workbench.learn.settings import RunSettings
from workbench.views.common.job_view import JobView
from workbench.views.common.run_choice import why_missing
from workbench.views.common.saved_run import SavedRun
from workbench.views.common.uploads import Upload, uploads_among
from workbench.views.common.visible_runs import VisibleRuns

_views: "weakref.WeakSet[RunView]" = weakref.WeakSet()
_unlinked: "weakref.WeakSet[JobHandle]" = weakref.WeakSet()
"""Jobs that have been started, but whose run no link names yet: it had no folder so far."""
_needed: "weakref.WeakKeyDictionary[JobHandle, list[Upload]]" = weakref.WeakKeyDictionary()
"""Keeps the uploads of each job for as long as the job."""


class RunView(JobView):
    """Swaps its `job` as the visitor opens a run, resumes it, or leaves it for new settings."""

    runs_unasked = False

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.folder: Path | None = None
        """The run that the status line, the settings and the buttons belong to, if one exists."""
        self._engine, self._settings = engine, self.form.asked
        self._objection: Problem | None = None
        self._is_opening = self._is_on_screen = False
        _views.add(self)

    @abstractmethod
    def show_settings(self, settings: RunSettings) -> None:
        """Puts a run's settings into the controls, or raises InputError and changes nothing."""

    def open_run(self, folder: Path, changes: Mapping[str, Any] | None = None) -> None:
        """Makes that run this view's, or raises InputError. Nothing starts or stops."""
        if not self._engine.may_resume(folder):
            raise InputError("Only the host can open a shared run here.")
        settings = settings_of_run(folder).changed(changes or {})
        saved, self._is_opening = SavedRun(folder, settings), True
        try:
            self.show_settings(settings)
        finally:
            self._is_opening = False
        self.folder, self._settings, self._objection = folder, settings, None
        self._take(saved)
        self._follow_job()

    def open_by_key(self, key: str) -> None:
        """Opens the run that a link names."""
        if not (entry := VisibleRuns(self._engine).find(key)):
            raise InputError(why_missing(key, self._engine.guest))
        self.open_run(entry.folder)

    def leave_run(self) -> None:
        """Prepares a new run with the same settings. The present one goes on without this tab."""
        self.folder = None
        self._take(self._engine.submit(self._settings))

    def configure(self, settings: Settings) -> None:
        if self._is_opening:
            return
        self._settings = settings
        if self.folder or self.job.is_kept:
            self.folder = None
            self._take(self._engine.submit(settings), ends_the_last=True)
        else:
            self.job.configure(settings)

    def hold(self, objection: Problem | None) -> None:
        if not self._is_opening:
            self._objection = objection
            self._follow_job()
            self.job.hold(objection)

    def run(self) -> None:
        if self._get_ready():
            self.job.run()

    def step(self) -> None:
        if self._get_ready():
            self.job.step()

    def reset(self) -> None:
        if not (self.folder or self.job.is_kept):
            self.job.reset()
        elif not self._objection:
            self.configure(self._settings)

    def close(self) -> None:
        _views.discard(self)
        self._let_go(self.job, ends_it=False)

    def refresh(self) -> None:
        self._follow_job()
        super().refresh()

    def how_to_go_on(self, status: Status) -> str:
        """Says how this view's run can be carried on, if it rests."""
        if status.state not in ("paused", "stopped", "interrupted"):
            return ""
        if missing := self.missing_files:
            return f"It cannot go on without `{missing[0].name}`, which is no longer on the server."
        if status.state == "paused":
            return "Press Run to go on."
        return "Press Resume to go on from its checkpoint."

    @property
    def is_connected(self) -> bool:
        """Whether its browser tab still has a connection."""
        return self._engine.is_connected

    @property
    def missing_files(self) -> list[Path]:
        """The data of a saved run that has gone with its folder, as an upload does."""
        paths = map(Path, self._settings.data_files if isinstance(self.job, SavedRun) else ())
        return [path for path in paths if not path.parent.is_dir()]

    def _get_ready(self) -> bool:
        """Gets a job that can advance, and says whether there is one."""
        self._follow_job()
        if self._objection:
            return False
        state = self.job.status.state
        if self.folder and state == "finished":
            self.configure(self._settings)
        elif self.folder and (state == "failed" or isinstance(self.job, SavedRun)):
            if state == "elsewhere" or self.missing_files:
                return False
            self._take(self._live_job() or self._engine.resume(self._settings, self.folder))
        if not self.folder:
            _unlinked.add(self.job)
        self.job.is_kept = True
        _needed[self.job] = uploads_among(self._settings.data_files)
        return True

    def _follow_job(self) -> None:
        """Keeps up with what the engine and other tabs have done to the run."""
        if self._is_on_screen and not (self.folder or self.job.is_kept or self._objection):
            self._take_over_a_start()
        if not self.folder and self.job.is_kept:
            self.folder = self.job.saved_in
        if not self.folder:
            return
        _unlinked.discard(self.job)
        try:
            if not self.folder.is_dir():  # It has been deleted.
                self.configure(self._settings)
            elif isinstance(self.job, SavedRun):
                if live := not self._objection and self._live_job():
                    self._take(live)
                else:
                    self.job.refresh()
            # A typing error here must not hold up the run in another tab.
            elif self.job.closed or (self._objection and self._is_shown_elsewhere(self.job)):
                assert isinstance(self._settings, RunSettings)
                self._take(SavedRun(self.folder, self._settings))
        except InputError:  # Its files have been damaged.
            self.leave_run()

    def _take_over_a_start(self) -> None:
        """Comes back to a run that this browser started just before a reload."""
        for job in self._engine.kept_jobs(only_own=True) if _unlinked else ():
            is_lost = job in _unlinked and not self._is_shown_elsewhere(job)
            if is_lost and job.asked and job.asked.values() == self._settings.values():
                self._take(job)
                return

    def _live_job(self) -> JobHandle | None:
        return next((job for job in self._engine.kept_jobs() if job.saved_in == self.folder), None)

    def _is_shown_elsewhere(self, job: JobHandle) -> bool:
        return any(view.is_connected for view in self._others_with(job))

    def _others_with(self, job: JobHandle) -> list["RunView"]:
        return [view for view in _views if view is not self and view.job is job]

    def _take(self, job: JobHandle, ends_the_last: bool = False) -> None:
        last, self.job = self.job, job
        _needed[job] = uploads_among(self._settings.data_files)
        job.pauses_on_restart = True
        job.set_attended(True)
        job.hold(self._objection)
        self._let_go(last, ends_the_last)

    def _let_go(self, job: JobHandle, ends_it: bool) -> None:
        """A run is never ended under another tab that shows it."""
        if not job.is_kept or (ends_it and not self._is_shown_elsewhere(job)):
            job.close()
        elif not self._others_with(job):
            job.hold(None)
            job.set_attended(False)

    def __panel__(self) -> pn.viewable.Viewable:
        self._is_on_screen = True  # So its link has been followed, and its settings are whole.
        return super().__panel__()
