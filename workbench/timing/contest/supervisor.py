"""Runs a contest of the user's code in a second process, so that it survives a crash or a hang."""

import json
import sys
from dataclasses import replace

from workbench.core.errors import InputError, SettingError
from workbench.core.job import Job
from workbench.core.snapshots import Focus
from workbench.engine.isolation import death_finding
from workbench.engine.messages import Problem, Request
from workbench.engine.process import WorkerDiedError, WorkerProcess
from workbench.timing.contest.standing import ContestSnapshot, Standing
from workbench.timing.settings import ContestSettings, TimingSettings


class SupervisedContest(Job):
    """Passes on what a `ContestJob` sends. If its process ends, another times the rivals alone."""

    def __init__(self, settings: TimingSettings) -> None:
        shared = {name: getattr(settings, name) for name in TimingSettings.fields()}
        self._settings = ContestSettings.from_values(shared)
        self._standing = Standing(settings.target, settings.short_name, settings.subject_kind)
        self._at_death: Standing | None = None
        self._cause = ""
        self._worker = WorkerProcess()
        try:
            self._ask(self._settings)
        except BaseException:
            self.close()
            raise

    def advance(self) -> None:
        if not self.finished:
            self._ask(None)

    def snapshot(self, focus: Focus = (0, 0)) -> ContestSnapshot:
        return self._standing.snapshot()

    def close(self) -> None:
        self._worker.stop(1)

    def _ask(self, settings: ContestSettings | None) -> None:
        """Starts the job with `settings`, or else advances it."""
        limit = self._settings.time_limit
        request = Request(0, settings=settings, advance=not settings, time_limit=limit)
        try:
            reply = self._worker.ask(replace(request, records_files=True))
        except WorkerDiedError:
            self._withdraw_the_subject()
            return
        assert reply
        for path in reply.files.stamps:
            sys.audit("workbench.include", path)  # They are this job's inputs too.
        if isinstance(reply, Problem):
            raise (
                SettingError(reply.setting, reply.message)
                if reply.setting
                else InputError(reply.message)
            )
        assert isinstance(reply.snapshot, ContestSnapshot)
        self._take(reply.snapshot.standing)

    def _take(self, latest: Standing) -> None:
        self._standing, self.finished = latest, latest.finished
        if before := self._at_death:
            alone = [replace(result, untimed=self._cause) for result in latest.results]
            self._standing = replace(
                before,
                results=[*before.results, *alone],
                findings=list(before.findings),
                left=latest.left,
                doing=latest.doing,
                finished=latest.finished,
            )
            self._standing.add(*latest.findings)

    def _withdraw_the_subject(self) -> None:
        death, standing = self._worker.stop(1), self._standing
        if self._at_death:
            raise InputError(f"The timing of the others ended its process too ({death.how}).")
        doing = standing.doing or "Loading"
        found = death_finding(death, self._settings.time_limit, f"{doing}: it")
        standing.findings = [found, *(f for f in standing.findings if f.code != found.code)]
        self._at_death, self._cause = standing, "it hung" if death.hung else "it crashed"
        self._cause += f" at {doing.removeprefix('Sample ')}" * doing.startswith("Sample")
        self.finished = standing.finished = not standing.left
        if standing.left:
            self._worker = WorkerProcess()
            self._ask(self._settings.changed({"sizes": json.dumps(standing.left)}))
