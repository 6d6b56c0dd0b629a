"""Two training scripts, with one line each for the learner to choose, run under the watcher."""

import contextlib
import linecache
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from workbench.core.findings import Report
from workbench.cuda.backend import Backend
from workbench.lessons.experiments.outcome import Chart, Outcome, Trace
from workbench.lessons.experiments.settings import DISTANCES, LOSSES, BroadcastSettings, NanSettings
from workbench.watching.api import watch_briefly

_FILE = "lesson.py"
_BROADCAST = """\
for step in range(40):
    obs, returns = batch()  # [64, 4] and [64]
    values = critic(obs)  # [64, 1]
    loss = {}
    update(loss)
"""
_NAN = """\
for step in range(30):
    obs, goal, alive = batch(step)  # from step 12 on, one row is padding: alive is 0
    action = Normal(policy(obs), 0.1).rsample()
    miss = (action - goal) * alive
    squared = miss.pow(2).sum(-1)
    distance = {}
    update(distance.mean())
"""
_PADDED_FROM = 12


class _Trainer:
    """A linear network, its data and its optimiser, which a lesson's script trains."""

    def __init__(self, outputs: int, seed: int, backend: Backend) -> None:
        torch.manual_seed(seed)
        self.device = backend.device
        self.network = torch.nn.Linear(4, outputs, device=self.device)
        self.truth = torch.randn(4, outputs, device=self.device)
        self.losses: list[float] = []
        self.gradients: list[float] = []
        self._optimiser = torch.optim.SGD(self.network.parameters(), lr=0.1)

    def batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        obs = torch.randn(64, 4, device=self.device)
        return obs, obs @ self.truth + 3

    def update(self, loss: torch.Tensor) -> None:
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()
        self.losses.append(loss.item())
        self.gradients.append(float(np.linalg.norm(self.network.weight.grad.tolist())))  # type: ignore[union-attr]

    def run(self, source: str, **names: Any) -> Report:
        return replace(run_watched(source, update=self.update, **names), data={})

    def curve(self, label: str, values: list[float]) -> Trace:
        return Trace(label, np.arange(len(values)), np.array(values))


def run_watched(source: str, **names: Any) -> Report:
    """Runs `source` under the watcher. It is ours: the learner only chose a line by name."""
    linecache.cache[_FILE] = len(source), None, source.splitlines(True), _FILE
    with (
        warnings.catch_warnings(),
        contextlib.suppress(ValueError, RuntimeError),  # The report has the crash.
        watch_briefly() as report,
    ):
        warnings.simplefilter("ignore")
        exec(compile(source, _FILE, "exec"), names | {"torch": torch})
    findings = [replace(f, evidence=_without_paths(f.evidence)) for f in report.findings]
    data = {"learning": report.data.get("learning", {})}
    return Report("lesson", _FILE, report.device, findings, report.checked, {}, data, report.reason)


def _without_paths(evidence: dict[str, Any]) -> dict[str, Any]:
    """Drops the tracebacks, which name folders of the server, and the lines of our own helpers."""
    consequences = [item | {"traceback": ""} for item in evidence.get("consequences", [])]
    return evidence | {"traceback": "", "library": "", "consequences": consequences}


def run_broadcast(settings: BroadcastSettings, backend: Backend) -> Outcome:
    trainer, source = _Trainer(1, settings.seed, backend), _BROADCAST.format(LOSSES[settings.loss])

    def batch() -> tuple[torch.Tensor, torch.Tensor]:
        obs, returns = trainer.batch()
        return obs, returns[:, 0]

    loss = torch.nn.functional.mse_loss
    report = trainer.run(source, batch=batch, critic=trainer.network, mse_loss=loss)
    obs, wanted = batch()
    values, returns = trainer.network(obs).detach()[:, 0].cpu().numpy(), wanted.cpu().numpy()
    explained = float(1 - (returns - values).var() / returns.var())
    ends = np.array([returns.min(), returns.max()])
    fit = Trace("the critic", returns, values, "dots"), Trace("perfect", ends, ends)
    losses = (trainer.curve("loss", trainer.losses),)
    charts = (
        Chart(
            "Loss", "step", "loss", "It falls whether or not the critic learns.", losses, height=200
        ),
        Chart(
            "After training",
            "return",
            "value",
            "A good critic's dots lie on the line.",
            fit,
            height=200,
        ),
    )
    measures = {"explained": explained, "last_loss": trainer.losses[-1]}
    return Outcome(report, "", measures, charts, source)


def run_nan(settings: NanSettings, backend: Backend) -> Outcome:
    trainer, source = _Trainer(2, settings.seed, backend), _NAN.format(DISTANCES[settings.distance])

    def batch(step: int) -> tuple[torch.Tensor, ...]:
        alive = torch.ones(64, 1, device=backend.device)
        alive[5] = float(step < _PADDED_FROM)
        return *trainer.batch(), alive

    normal = torch.distributions.Normal
    report = trainer.run(source, batch=batch, policy=trainer.network, Normal=normal)
    bad = np.flatnonzero(~np.isfinite(trainer.gradients))
    traces = (
        trainer.curve("loss", trainer.losses),
        trainer.curve("gradient norm", trainer.gradients),
        Trace("gradient is NaN", bad, np.zeros(len(bad)), "dots"),
    )
    explain = "The loss can be finite at the very step at which its gradient is not."
    measures = {
        "steps": float(len(trainer.losses)),
        "bad_losses": float((~np.isfinite(trainer.losses)).sum()),
    }
    chart = Chart("Until the script ended", "step", "size", explain, traces, height=170)
    return Outcome(report, "", measures, (chart,), source)
