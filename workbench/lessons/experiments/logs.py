"""Records Catch with one policy, and judges another from those logs alone."""

import torch

from workbench.cuda.backend import Backend
from workbench.envs.catch import optimal_actions
from workbench.learn.offline.evaluation import evaluate_offline
from workbench.learn.offline.recording import record_dataset
from workbench.lessons.experiments.outcome import Outcome
from workbench.lessons.experiments.settings import LogsSettings
from workbench.reporting.results import interval_text

_RANDOM_SHARE = 0.4
_TRUE_EPISODES = 4000


def _new_policy(boards: torch.Tensor) -> torch.Tensor:
    best = torch.nn.functional.one_hot(optimal_actions(boards), 3)
    return (1 - _RANDOM_SHARE) * best + _RANDOM_SHARE / 3


def run(settings: LogsSettings, backend: Backend) -> Outcome:
    logs = record_dataset(
        "catch",
        optimal_actions,
        episodes=settings.episodes,
        epsilon=settings.random_share,
        seed=settings.seed,
    )
    report = evaluate_offline(
        _new_policy,
        logs,
        env="catch",
        episodes=_TRUE_EPISODES,
        seed=settings.seed,
        device=backend.name,
    )
    estimate, true = report.data["estimates"]["weighted_dr"], report.data["true"]["episode"]
    measures = {
        "effective_episodes": report.data["support"]["effective_episodes"],
        "error": abs(estimate["value"] - true["value"]),
    }
    summary = (
        f"From the logs: {estimate['value']:.2f} ({interval_text('weighted_dr', estimate, 2)}). "
        f"From playing {_TRUE_EPISODES:,} episodes: {true['value']:.2f}."
    )
    return Outcome(report, summary, measures, has_estimates=True)
