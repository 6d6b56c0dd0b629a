"""An agent together with its run folder: metrics, checkpoints, evaluation and resuming."""

import math
import time
from pathlib import Path
from typing import Any

import torch

from workbench.errors import InputError, RowError, SettingError
from workbench.findings import Finding, Where
from workbench.learn.checkpoint import checkpoint_bytes, read_checkpoint
from workbench.learn.evaluation import mean_return, record_episode
from workbench.learn.ppo import PPO
from workbench.runs.folder import CHECKPOINT, EPISODE, STATUS, read_manifest
from workbench.runs.writer import RunWriter
from workbench.settings.training import CHANGEABLE_ON_RESUME, SOLVED_RETURN, TrainSettings


def resumed_settings(run: Path, changes: dict[str, Any]) -> TrainSettings:
    manifest = read_manifest(run)
    saved = TrainSettings.from_values([manifest, *manifest.get("resumes", [])][-1]["settings"])
    settings = saved.changed(changes)
    _require_same_run(saved.values(), settings)
    return settings


def _require_same_run(saved: dict[str, Any], settings: TrainSettings) -> None:
    for name, value in saved.items():
        if name not in CHANGEABLE_ON_RESUME and getattr(settings, name, value) != value:
            raise SettingError(
                name,
                f"the run was saved with {value}, so it cannot resume with "
                f"{getattr(settings, name)}. These may change: {', '.join(CHANGEABLE_ON_RESUME)}.",
            )


class TrainingRun:
    def __init__(self, agent: PPO, writer: RunWriter) -> None:
        self.agent, self.folder, self._writer = agent, writer.folder, writer
        self.state = "running"
        self.findings: list[Finding] = []
        self.seconds = 0.0
        self.initial_return: float | None = None
        self.final_return: float | None = None
        self._saved_at = time.monotonic()
        self._between_updates = True

    @classmethod
    def create(cls, agent: PPO, root: Path) -> "TrainingRun":
        settings = agent.settings
        name = f"{settings.env}-seed{settings.seed}"
        return cls(
            agent, RunWriter.create(root, "train", name, settings.values(), agent.target.label)
        )

    @classmethod
    def resume(cls, agent: PPO, folder: Path) -> "TrainingRun":
        run = cls(agent, RunWriter(folder))
        try:
            if (folder / CHECKPOINT).exists():  # Else it died before its first: start it again.
                run._restore(read_checkpoint(folder))
            run._writer.note_resume(agent.step, agent.settings.values(), agent.target.label)
        except BaseException:
            run._writer.close()
            raise
        return run

    def advance(self) -> None:
        """One update; before the first and after the last, an evaluation."""
        settings = self.agent.settings
        try:
            if self.initial_return is None:
                self.initial_return = mean_return(self.agent, settings.eval_episodes)
                self._save()
            if self.agent.step < settings.total_steps:
                self._update()
            else:
                self.final_return = mean_return(self.agent, settings.eval_episodes)
                self.state = "finished"
                if self.final_return < SOLVED_RETURN:
                    message = f"The return is {self.final_return:.0f}; {SOLVED_RETURN} solves it."
                    self._note(Finding("train.unsolved", "warning", message))
                self._save()
        except RowError as error:
            self._fail("value.nan", f"The policy's output is unusable. {error}")

    def close(self) -> None:
        try:
            if self.state == "running":
                self.state = "stopped"
                if self._between_updates:
                    self._save()
                else:
                    self._write_status()
        finally:
            self._writer.close()

    def _update(self) -> None:
        agent = self.agent
        self._between_updates = False
        start = time.perf_counter()
        metrics = agent.iterate()
        elapsed = time.perf_counter() - start
        self.seconds += elapsed
        self._writer.log(
            agent.step, metrics | {"steps_per_second": agent.settings.batch_size / elapsed}
        )
        metrics["a weight"] = float(torch.nn.utils.get_total_norm(agent.weights, math.inf))
        bad = {name: value for name, value in metrics.items() if not math.isfinite(value)}
        if bad:
            code = "value.nan" if any(map(math.isnan, bad.values())) else "value.inf"
            listed = ", ".join(f"{name} is {value}" for name, value in bad.items())
            self._fail(code, f"Training diverged at step {agent.step:,}: {listed}.")
            return
        self._between_updates = True
        if time.monotonic() - self._saved_at >= agent.settings.checkpoint_seconds:
            self._save()

    def _fail(self, code: str, message: str) -> None:
        """Nothing is saved, so the checkpoint keeps the last sound weights."""
        fix = "Lower learning_rate or reward_scale, and start a new run."
        self._note(Finding(code, "error", message, fix, Where(step=self.agent.step)))
        self.state = "failed"
        self._write_status()

    def _note(self, finding: Finding) -> None:
        self.findings.append(finding)
        self._writer.add_finding(finding)

    def _save(self) -> None:
        agent = self.agent
        episode = {"env": agent.settings.env, "step": agent.step, "frames": record_episode(agent)}
        checkpoint = {
            "settings": agent.settings.values(),
            "agent": agent.state_dict(),
            "seconds": self.seconds,
            "initial_return": self.initial_return,
        }
        self._writer.write_file(CHECKPOINT, checkpoint_bytes(checkpoint))
        self._writer.write_document(EPISODE, episode)
        self._write_status()
        self._saved_at = time.monotonic()

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        _require_same_run(checkpoint["settings"], self.agent.settings)
        total, step = self.agent.settings.total_steps, checkpoint["agent"].get("step", 0)
        if total < min(step, checkpoint["settings"]["total_steps"]):
            raise SettingError("total_steps", f"the run is already at step {step:,}.")
        try:
            self.agent.load_state_dict(checkpoint["agent"])
            self.seconds, self.initial_return = checkpoint["seconds"], checkpoint["initial_return"]
        except (KeyError, RuntimeError, TypeError) as error:
            raise InputError(f"{self.folder / CHECKPOINT} does not fit its run: {error}") from error

    def results(self) -> dict[str, Any]:
        return {
            "state": self.state,
            "step": self.agent.step,
            "total_steps": self.agent.settings.total_steps,
            "seconds": self.seconds,
            "initial_return": self.initial_return,
            "final_return": self.final_return,
        }

    def _write_status(self) -> None:
        self._writer.write_document(STATUS, self.results())
