"""The base of every view whose job works on the chosen sampler."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from workbench.core.settings import Settings
from workbench.engine.handle import Status
from workbench.engine.pool import Engine
from workbench.runs.record import Record
from workbench.samplers.settings import OPTIONS
from workbench.views.chooser.controls import Chooser
from workbench.views.chooser.saves import Saves
from workbench.views.common.job_view import JobView
from workbench.views.common.text import Verdict
from workbench.views.common.validity import is_current
from workbench.views.export.buttons import job_record

SUBJECT = "subject"
"""The chooser's name in a link."""
_IN_A_LINK = (SUBJECT, "sampler", "own", "source", "language", *OPTIONS)


def with_subject_of(state: dict[str, str], other: dict[str, str]) -> dict[str, str]:
    """Returns a link's state with the sampler, and its options, of another."""
    rest = {name: text for name, text in state.items() if name not in _IN_A_LINK}
    return rest | {name: text for name, text in other.items() if name in _IN_A_LINK}


class SubjectView(JobView):
    """A view with the chooser, which runs again when the user's code is saved.

    A subclass has settings with the fields of `DrawSettings`, and puts `chooser` in its controls.
    """

    resumes_after_reload = True

    def __init__(
        self, engine: Engine, settings: Settings | None = None, exclusive: bool = False
    ) -> None:
        super().__init__(engine, settings, exclusive)
        self._saves, self._was_started = Saves(), False

    @cached_property
    def chooser(self) -> Chooser:
        """Made on first use, since lessons and reports take only a view's figures."""
        self.linked[SUBJECT] = chooser = Chooser(self.form, self.compile_and_run)
        return chooser

    def banners(self) -> list[Any]:
        return [self.chooser.editor]

    def statuses(self) -> list[Status]:
        """Returns the status of each of the view's jobs on the chosen sampler."""
        return [self.job.status]

    def run(self) -> None:
        self.take_what_is_on_screen()
        super().run()

    def step(self) -> None:
        self.take_what_is_on_screen()
        super().step()

    def reset(self) -> None:
        self.take_what_is_on_screen()
        self.chooser.read_again()
        super().reset()

    def compile_and_run(self) -> None:
        self.reset()
        self.job.run()

    def run_saved_code(self) -> None:
        """Starts again after a save. A job that waits to be asked runs only if it had been."""
        self.reset()
        if self.runs_unasked or self._was_started:
            self.job.run()

    def write_the_choice(self) -> bool:
        """Brings the form up to the choice, and says whether that changed the subject."""
        return self.chooser.write_form()

    def follow_the_choice(self) -> None:
        """Gives the job the chosen sampler, as it is on disk now."""
        before = self.job.status
        if before.state in ("running", "finished"):
            self._was_started = True
        elif before.state == "paused" and not before.changed_files:
            self._was_started = False
        if self.write_the_choice():
            self._was_started = False
            self._saves = Saves(self.chooser.file)
            # Whatever stopped the sampler before it is no reason to keep this one waiting.
            if self.runs_unasked and before.state in ("finished", "failed"):
                self.job.run()
        if self.chooser.file != self._saves.file:
            self._saves = Saves(self.chooser.file)
        if self._saves.is_complete(p for status in self.statuses() for p in status.changed_files):
            self.run_saved_code()

    def refresh(self) -> None:
        self.follow_the_choice()
        super().refresh()
        shots = [status.snapshot for status in self.statuses() if is_current(status)]
        findings = [found for shot in shots if shot for found in shot.report.findings]
        self.chooser.display(self.job.status.problem, findings)

    def verdict_now(self, status: Status) -> Verdict:
        if self.chooser.refusal_of_text(status.problem) and not status.changed_files:
            return "warn", "Not run.", "The reason is under the editor."
        return super().verdict_now(status)

    def record(self) -> Record | None:
        """The job's report, with the editor's text even if that has not run."""
        record, text = self.result(), self.chooser.text
        if record and text:
            return replace(record, settings={**record.settings, "source": text})
        return record

    def result(self) -> Record | None:
        return job_record(self.job.status)

    def take_what_is_on_screen(self) -> None:
        """Passes the choice, and any uncompiled text, to the job before a button acts on it."""
        self.chooser.take_typed_text()
        self.write_the_choice()
