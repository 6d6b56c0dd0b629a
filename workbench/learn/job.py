"""The job behind the Training view and `workbench train`."""

from pathlib import Path

from workbench.core.common_checks import INF, NAN
from workbench.core.findings import Report
from workbench.core.job import Job
from workbench.core.settings import usable_cores
from workbench.core.snapshots import Focus
from workbench.cuda.cpu import cpu_threads
from workbench.learn.checks import UNSOLVED
from workbench.learn.learner import learner_type
from workbench.learn.ranks import RankLostError
from workbench.learn.settings import RunSettings, TrainingSnapshot
from workbench.learn.training_run import TrainingRun
from workbench.runs.folder import runs_folder


class TrainingJob(Job):
    """Builds the preset's learner, and advances its run by one iteration at a time."""

    def __init__(
        self, settings: RunSettings, resume: Path | None = None, root: Path | None = None
    ) -> None:
        self._threads = min(settings.threads, usable_cores())
        with cpu_threads(self._threads):
            self._learner = learner_type(type(settings))(settings)
        self._root = runs_folder(root)
        # A new run gets its folder only once it starts, so that trying settings leaves no litter.
        self._run = TrainingRun.resume(self._learner, resume) if resume else None

    @property
    def saved_in(self) -> Path | None:
        return self._run.folder if self._run else None

    def advance(self) -> None:
        if self._run is None:
            self._run = TrainingRun.create(self._learner, self._root)
        with cpu_threads(self._threads):
            self._run.advance()
        self.finished = self._run.state != "running"

    def stop_signal(self, mine: int) -> int:
        """Returns the signal that any rank has received, or 0, so that all stop together."""
        assert self._run
        try:
            return max(self._learner.ranks.gather(mine))
        except RankLostError as error:
            self._run.lose_rank(error)
            self.finished = True
            return 0

    def snapshot(self, focus: Focus = (0, 0)) -> TrainingSnapshot:
        learner, run = self._learner, self._run
        judged = run and run.final_return is not None and learner.settings.goal is not None
        codes = [NAN.code, INF.code, *[UNSOLVED.code] * bool(judged), *learner.checked]
        skipped = learner.not_checked()
        report = Report(
            "train",
            learner.settings.subject,
            learner.target.kind,
            list(run.findings) if run else [],
            checked=[code for code in codes if code not in skipped],
            not_checked=skipped,
            data={"run": str(run.folder), **run.results()} if run else {},
            reason="" if self.finished else "Training has not finished.",
        )
        return TrainingSnapshot(
            device=learner.target.label,
            why_not_gpu=learner.why_not_gpu,
            report=report,
            summary=f"{learner.step:,} of {learner.settings.total_steps:,} steps",
            run=self.saved_in,
            step=learner.step,
            total_steps=learner.settings.total_steps,
            mean_return=learner.mean_return,
        )

    def close(self) -> None:
        try:
            if self._run:
                self._run.close()
        finally:
            self._learner.close()
