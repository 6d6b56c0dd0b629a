"""A training run: the job behind the Training view and `workbench train`, and its run folder."""

import json
import math
import re
import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parameters_to_vector

from workbench.core.checks import Check
from workbench.core.common_checks import INF, NAN
from workbench.core.errors import InputError, RowError, SettingError, WorkbenchError
from workbench.core.files import strict_json
from workbench.core.findings import Finding, Report, Where
from workbench.core.job import Job
from workbench.core.settings import usable_cores
from workbench.core.snapshots import Focus
from workbench.cuda.cpu import cpu_threads
from workbench.learn.checkpoint import checkpoint_bytes, read_checkpoint
from workbench.learn.checks import RANK_LOST, UNSOLVED
from workbench.learn.learner import InvalidRunError, Learner, learner_type
from workbench.learn.presets import settings_from, settings_of_run
from workbench.learn.ranks import RankLostError
from workbench.learn.settings import RunSettings, TrainingSnapshot
from workbench.reporting.words import figure
from workbench.runs.folder import CHECKPOINT, STATUS, runs_folder
from workbench.runs.writer import IdleWriter, RunWriter

_DIVERGED_FIX = "Lower the learning rate or the scale of the rewards, and start a new run."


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

    def pause(self) -> None:
        if self._run:
            self._run.pause()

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
            learner.backend.kind,
            list(run.findings) if run else [],
            checked=[code for code in codes if code not in skipped],
            not_checked=skipped,
            data={"run": str(run.folder), **run.results()} if run else {},
            reason="" if self.finished else "Training has not finished.",
        )
        return TrainingSnapshot(
            device=learner.backend.label,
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


class TrainingRun:
    """Drives a learner, and records it in a run folder. Every rank has one; only rank 0 writes."""

    def __init__(self, learner: Learner, writer: RunWriter) -> None:
        self.learner, self.folder, self._writer = learner, writer.folder, writer
        self.state = "running"
        self.findings: list[Finding] = []
        self.seconds = 0.0
        self.initial_return: float | None = None
        self.final_return: float | None = None
        self._saved_at = time.monotonic()
        self._between_updates = True

    @classmethod
    def create(cls, learner: Learner, root: Path) -> "TrainingRun":
        settings = learner.settings
        subject = re.sub(r"[^\w.-]+", "-", re.split(r"[/\\]", settings.subject)[-1])[:60]
        name = f"{subject}-seed{settings.seed}"
        if not learner.ranks.leads:
            return cls(learner, IdleWriter(learner.ranks.gather(root)[0]))
        writer = RunWriter.create(root, "train", name, settings.stored(), learner.backend.label)
        learner.ranks.gather(writer.folder)
        return cls(learner, writer)

    @classmethod
    def resume(cls, learner: Learner, folder: Path) -> "TrainingRun":
        writer = RunWriter(folder) if learner.ranks.leads else IdleWriter(folder)
        run = cls(learner, writer)
        try:
            if (folder / CHECKPOINT).exists():  # Else it died before its first: start it again.
                run._restore(read_checkpoint(folder / CHECKPOINT))
            writer.note_resume(learner.step, learner.settings.stored(), learner.backend.label)
            writer.write_findings(run.findings)
            run._write_status()
        except BaseException:
            writer.close()
            raise
        return run

    def advance(self) -> None:
        """Makes one update. The policy is evaluated before the first and after the last."""
        self._between_updates = False
        try:
            if self.state == "paused":
                self.state = "running"
                self._write_status()
            if self.initial_return is None and self.learner.step == 0:
                self.initial_return = self.learner.evaluate()
                self._save()
            if self.learner.step < self.learner.settings.total_steps:
                self._update()
            else:
                self._finish()
            self._between_updates = True
        except RankLostError as error:
            self.lose_rank(error)
        except InvalidRunError as error:
            self._fail(error.finding)
        except RowError as error:
            self._diverged(NAN, f"The policy's output is unusable. {error}")

    def pause(self) -> None:
        """Saves the run as paused. It keeps that state if its process ends meanwhile."""
        if self.state == "running":
            self.state = "paused"
            self._save()

    def lose_rank(self, error: RankLostError) -> None:
        message = (
            f"Another rank has died or stopped answering, so rank {self.learner.ranks.rank} ends "
            f"at step {self.learner.step:,} ({error})."
        )
        fix = (
            "The last checkpoint is valid, and resumes on any number of ranks: "
            f"workbench train --resume {shlex.quote(str(self.folder))}"
        )
        self._fail(RANK_LOST.error(message, fix, Where(step=self.learner.step)))

    def close(self) -> None:
        try:
            if self.state == "running":
                self.state = "stopped"
                if self._between_updates:
                    self._save()
                else:
                    self._write_status()
        except RankLostError as error:
            self.lose_rank(error)
        finally:
            self._writer.close()

    def _update(self) -> None:
        learner = self.learner
        before, start = learner.step, time.perf_counter()
        metrics = learner.iterate()
        elapsed = time.perf_counter() - start
        self.seconds += elapsed
        speed = (learner.step - before) / elapsed
        self._writer.log(learner.step, metrics | {"steps_per_second": speed})
        self._note_new_findings()
        with torch.no_grad():
            metrics["a weight"] = float(parameters_to_vector(learner.weights).abs().max())
        bad = {name: value for name, value in metrics.items() if not math.isfinite(value)}
        if bad:
            check = NAN if any(map(math.isnan, bad.values())) else INF
            listed = ", ".join(f"{name} is {value}" for name, value in bad.items())
            self._diverged(check, f"Training diverged at step {learner.step:,}: {listed}.")
            return
        self._write_due_files(final=False)
        due = time.monotonic() - self._saved_at >= learner.settings.checkpoint_seconds
        if learner.ranks.gather(due)[0]:
            self._save()

    def _finish(self) -> None:
        self.final_return, goal = self.learner.evaluate(), self.learner.settings.goal
        self.state = "finished"
        lasting = list(self.findings)  # The checkpoint omits findings that a longer run may undo.
        self._note_new_findings()
        if goal is not None and self.final_return is not None and self.final_return < goal:
            message = f"The return is {figure(self.final_return, 4)}; the goal is {goal:g}."
            self._note(UNSOLVED.warning(message))
        self._write_due_files(final=True)
        self._save(lasting)

    def _diverged(self, check: Check, message: str) -> None:
        self._fail(check.error(message, _DIVERGED_FIX, Where(step=self.learner.step)))

    def _fail(self, finding: Finding) -> None:
        """Ends the run without saving, so that the checkpoint keeps the last valid weights."""
        self._note_new_findings()
        self._note(finding)
        self.state = "failed"
        self._write_status()

    def _note_new_findings(self) -> None:
        for finding in self.learner.findings():
            if all(finding.code != known.code for known in self.findings):
                self._note(finding)

    def _note(self, finding: Finding) -> None:
        self.findings.append(finding)
        self._writer.write_findings(self.findings)

    def _write_due_files(self, final: bool) -> None:
        for name, content in self.learner.files(final).items():
            self._writer.write_file(name, content)

    def _save(self, findings: list[Finding] | None = None) -> None:
        learner, kept = self.learner, self.findings if findings is None else findings
        checkpoint = {
            "settings": learner.settings.stored(),
            "agent": learner.state_dict(),
            "seconds": self.seconds,
            "initial_return": self.initial_return,
            "findings": strict_json([asdict(finding) for finding in kept]),
        }
        documents = learner.documents()
        self._writer.write_file(CHECKPOINT, checkpoint_bytes(checkpoint))
        for name, document in documents.items():
            self._writer.write_document(name, document, passing=self.state == "running")
        self._write_status()
        self._saved_at = time.monotonic()

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        _require_same_run(checkpoint["settings"], self.learner.settings)
        total, step = self.learner.settings.total_steps, checkpoint["agent"].get("step", 0)
        if total < min(step, checkpoint["settings"].get("total_steps", step)):
            raise SettingError("total_steps", f"the run is already at step {step:,}.")
        try:
            self.learner.load_state_dict(checkpoint["agent"])
            self.seconds, self.initial_return = checkpoint["seconds"], checkpoint["initial_return"]
            self.findings = [Finding.from_dict(each) for each in json.loads(checkpoint["findings"])]
        except WorkbenchError:
            raise
        except (LookupError, RuntimeError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{self.folder / CHECKPOINT} does not fit its run: {error}") from error

    def results(self) -> dict[str, Any]:
        return {
            "state": self.state,
            "step": self.learner.step,
            "total_steps": self.learner.settings.total_steps,
            "seconds": self.seconds,
            "initial_return": self.initial_return,
            "final_return": self.final_return,
            "goal": self.learner.settings.goal,
            **self.learner.results(),
        }

    def _write_status(self) -> None:
        self._writer.write_document(STATUS, self.results())


def resumed_settings(run: Path, changes: dict[str, Any]) -> RunSettings:
    """A saved run's settings with `changes`, which must not alter what its checkpoint means."""
    saved = settings_of_run(run)
    _require_same("preset", saved.preset, changes.get("preset", saved.preset), saved)
    settings = settings_from(saved.stored() | changes)
    _require_same_run(saved.stored(), settings)
    return settings


def _require_same_run(saved: dict[str, Any], settings: RunSettings) -> None:
    for name, value in saved.items():
        if name not in settings.changeable_on_resume:
            _require_same(name, value, getattr(settings, name, value), settings)


def _require_same(name: str, saved: Any, asked: Any, settings: RunSettings) -> None:
    if saved != asked:
        raise SettingError(
            name,
            f"the run was saved with {saved}, so it cannot resume with {asked}. "
            f"These may change: {', '.join(settings.changeable_on_resume)}.",
        )
