"""A learner together with its run folder: metrics, checkpoints, evaluation and resuming."""

import json
import math
import re
import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from workbench.core.errors import InputError, RowError, SettingError, WorkbenchError
from workbench.core.files import strict_json
from workbench.core.findings import Finding, Where
from workbench.learn.checkpoint import checkpoint_bytes, read_checkpoint
from workbench.learn.learner import Learner, UnsoundError
from workbench.learn.presets import settings_from, stored_settings
from workbench.learn.ranks import RankLostError
from workbench.learn.settings import RunSettings
from workbench.runs.folder import CHECKPOINT, STATUS, latest_start, read_manifest
from workbench.runs.writer import IdleWriter, RunWriter

_DIVERGED_FIX = "Lower the learning rate or the scale of the rewards, and start a new run."


def saved_settings(run: Path) -> RunSettings:
    manifest = read_manifest(run)
    if manifest.get("command") != "train":
        raise InputError(f"{run} was not made by `workbench train`, so it has no checkpoint.")
    return stored_settings(latest_start(manifest)["settings"], run)


def resumed_settings(run: Path, changes: dict[str, Any]) -> RunSettings:
    saved = saved_settings(run)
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


class TrainingRun:
    """Every rank has one, and all do alike. Only the first one's writer writes."""

    def __init__(self, agent: Learner, writer: RunWriter) -> None:
        self.agent, self.folder, self._writer = agent, writer.folder, writer
        self.state = "running"
        self.findings: list[Finding] = []
        self.seconds = 0.0
        self.initial_return: float | None = None
        self.final_return: float | None = None
        self._saved_at = time.monotonic()
        self._between_updates = True

    @classmethod
    def create(cls, agent: Learner, root: Path) -> "TrainingRun":
        settings = agent.settings
        subject = re.sub(r"[^\w.-]+", "-", re.split(r"[/\\]", settings.subject)[-1])[:60]
        name = f"{subject}-seed{settings.seed}"
        if not agent.ranks.leads:
            return cls(agent, IdleWriter(agent.ranks.gather(root)[0]))
        writer = RunWriter.create(root, "train", name, settings.stored(), agent.target.label)
        agent.ranks.gather(writer.folder)
        return cls(agent, writer)

    @classmethod
    def resume(cls, agent: Learner, folder: Path) -> "TrainingRun":
        writer = RunWriter(folder) if agent.ranks.leads else IdleWriter(folder)
        run = cls(agent, writer)
        try:
            if (folder / CHECKPOINT).exists():  # Else it died before its first: start it again.
                run._restore(read_checkpoint(folder / CHECKPOINT))
            writer.note_resume(agent.step, agent.settings.stored(), agent.target.label)
            writer.write_findings(run.findings)
            run._write_status()
        except BaseException:
            writer.close()
            raise
        return run

    def advance(self) -> None:
        """One update; before the first and after the last, an evaluation."""
        self._between_updates = False
        try:
            if self.initial_return is None and self.agent.step == 0:
                self.initial_return = self.agent.evaluate()
                self._save()
            if self.agent.step < self.agent.settings.total_steps:
                self._update()
            else:
                self._finish()
            self._between_updates = True
        except RankLostError as error:
            self.lose_rank(error)
        except UnsoundError as error:
            self._fail(error.finding)
        except RowError as error:
            self._diverged("value.nan", f"The policy's output is unusable. {error}")

    def lose_rank(self, error: RankLostError) -> None:
        message = (
            f"Another rank has died or stopped answering, so rank {self.agent.ranks.rank} ends "
            f"at step {self.agent.step:,} ({error})."
        )
        fix = (
            "The last checkpoint is sound, and resumes on any number of ranks: "
            f"workbench train --resume {shlex.quote(str(self.folder))}"
        )
        self._fail(Finding("rank.lost", "error", message, fix, Where(step=self.agent.step)))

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
        agent = self.agent
        before, start = agent.step, time.perf_counter()
        metrics = agent.iterate()
        elapsed = time.perf_counter() - start
        self.seconds += elapsed
        speed = (agent.step - before) / elapsed
        self._writer.log(agent.step, metrics | {"steps_per_second": speed})
        self._note_new_findings()
        metrics["a weight"] = float(torch.nn.utils.get_total_norm(agent.weights, math.inf))
        bad = {name: value for name, value in metrics.items() if not math.isfinite(value)}
        if bad:
            code = "value.nan" if any(map(math.isnan, bad.values())) else "value.inf"
            listed = ", ".join(f"{name} is {value}" for name, value in bad.items())
            self._diverged(code, f"Training diverged at step {agent.step:,}: {listed}.")
            return
        self._write_due_files(final=False)
        due = time.monotonic() - self._saved_at >= agent.settings.checkpoint_seconds
        if agent.ranks.gather(due)[0]:
            self._save()

    def _finish(self) -> None:
        self.final_return, goal = self.agent.evaluate(), self.agent.settings.goal
        self.state = "finished"
        lasting = list(self.findings)  # The verdict on the result would not hold for a longer run.
        self._note_new_findings()
        if goal is not None and self.final_return is not None and self.final_return < goal:
            message = f"The return is {self.final_return:.4g}; the goal is {goal:g}."
            self._note(Finding("train.unsolved", "warning", message))
        self._write_due_files(final=True)
        self._save(lasting)

    def _diverged(self, code: str, message: str) -> None:
        self._fail(Finding(code, "error", message, _DIVERGED_FIX, Where(step=self.agent.step)))

    def _fail(self, finding: Finding) -> None:
        """Nothing is saved, so the checkpoint keeps the last sound weights."""
        self._note_new_findings()
        self._note(finding)
        self.state = "failed"
        self._write_status()

    def _note_new_findings(self) -> None:
        for finding in self.agent.findings():
            if all(finding.code != known.code for known in self.findings):
                self._note(finding)

    def _note(self, finding: Finding) -> None:
        self.findings.append(finding)
        self._writer.write_findings(self.findings)

    def _write_due_files(self, final: bool) -> None:
        for name, content in self.agent.files(final).items():
            self._writer.write_file(name, content)

    def _save(self, findings: list[Finding] | None = None) -> None:
        agent, kept = self.agent, self.findings if findings is None else findings
        checkpoint = {
            "settings": agent.settings.stored(),
            "agent": agent.state_dict(),
            "seconds": self.seconds,
            "initial_return": self.initial_return,
            "findings": strict_json([asdict(finding) for finding in kept]),
        }
        documents = agent.documents()
        self._writer.write_file(CHECKPOINT, checkpoint_bytes(checkpoint))
        for name, document in documents.items():
            self._writer.write_document(name, document, passing=self.state == "running")
        self._write_status()
        self._saved_at = time.monotonic()

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        _require_same_run(checkpoint["settings"], self.agent.settings)
        total, step = self.agent.settings.total_steps, checkpoint["agent"].get("step", 0)
        if total < min(step, checkpoint["settings"].get("total_steps", step)):
            raise SettingError("total_steps", f"the run is already at step {step:,}.")
        try:
            self.agent.load_state_dict(checkpoint["agent"])
            self.seconds, self.initial_return = checkpoint["seconds"], checkpoint["initial_return"]
            self.findings = [Finding.from_dict(each) for each in json.loads(checkpoint["findings"])]
        except WorkbenchError:
            raise
        except (LookupError, RuntimeError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{self.folder / CHECKPOINT} does not fit its run: {error}") from error

    def results(self) -> dict[str, Any]:
        return {
            "state": self.state,
            "step": self.agent.step,
            "total_steps": self.agent.settings.total_steps,
            "seconds": self.seconds,
            "initial_return": self.initial_return,
            "final_return": self.final_return,
            "goal": self.agent.settings.goal,
            **self.agent.results(),
        }

    def _write_status(self) -> None:
        self._writer.write_document(STATUS, self.results())
