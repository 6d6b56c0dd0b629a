"""The job behind the Training view and `workbench train`."""

from pathlib import Path

from workbench.core.findings import Report
from workbench.core.job import Job
from workbench.core.settings import usable_cores
from workbench.core.snapshots import Focus
from workbench.cuda.cpu import cpu_threads
from workbench.learn.ranks import RankLostError
from workbench.learn.registry import learner_type
from workbench.learn.settings import RunSettings, TrainingSnapshot
from workbench.learn.training_run import TrainingRun
from workbench.runs.folder import runs_folder
from workbench.watching.stretch import watched_stretch


class TrainingJob(Job):
    def __init__(
        self, settings: RunSettings, resume: Path | None = None, root: Path | None = None
    ) -> None:
        self._threads = min(settings.threads, usable_cores())
        with cpu_threads(self._threads):
            self._agent = learner_type(type(settings))(settings)
        self._agent.watcher = watched_stretch
        self._root = runs_folder(root)
        # A new run gets its folder only once it starts, so that trying settings leaves no litter.
        self._run = TrainingRun.resume(self._agent, resume) if resume else None

    @property
    def saved_in(self) -> Path | None:
        return self._run.folder if self._run else None

    def advance(self) -> None:
        if self._run is None:
            self._run = TrainingRun.create(self._agent, self._root)
        with cpu_threads(self._threads):
            self._run.advance()
        self.finished = self._run.state != "running"

    def stop_signal(self, mine: int) -> int:
        """The signal that any rank has received, or 0. So all stop after the same update."""
        assert self._run
        try:
            return max(self._agent.ranks.gather(mine))
        except RankLostError as error:
            self._run.lose_rank(error)
            self.finished = True
            return 0

    def snapshot(self, focus: Focus = (0, 0)) -> TrainingSnapshot:
        agent, run = self._agent, self._run
        judged = run and run.final_return is not None and agent.settings.goal is not None
        codes = ["value.nan", "value.inf", *["train.unsolved"] * bool(judged), *agent.checked]
        skipped = agent.not_checked()
        report = Report(
            "train",
            agent.settings.subject,
            agent.target.kind,
            list(run.findings) if run else [],
            checked=[code for code in codes if code not in skipped],
            not_checked=skipped,
            data={"run": str(run.folder), **run.results()} if run else {},
            reason="" if self.finished else "Training has not finished.",
        )
        return TrainingSnapshot(
            device=agent.target.label,
            why_not_gpu=agent.why_not_gpu,
            report=report,
            summary=f"{agent.step:,} of {agent.settings.total_steps:,} steps",
            run=self.saved_in,
            step=agent.step,
            total_steps=agent.settings.total_steps,
            mean_return=agent.mean_return,
        )

    def close(self) -> None:
        try:
            if self._run:
                self._run.close()
        finally:
            self._agent.close()
