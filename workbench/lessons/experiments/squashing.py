"""Squashes our Gaussian's draws, and audits the log-probability that the learner chose."""

import math

import numpy as np
import torch

from workbench.auditing.settings import AuditSettings
from workbench.auditing.subjects.opening import open_subject
from workbench.core.findings import Report
from workbench.cuda.backend import Backend
from workbench.cuda.devices import Choice
from workbench.lessons.experiments.outcome import Chart, Outcome, Trace
from workbench.lessons.experiments.settings import SquashingSettings
from workbench.samplers.checks import LOG_PROB
from workbench.samplers.gaussian import GaussianSampler

_DRAWS, _BINS, _POINTS_PER_BIN = 400_000, 40, 100
_SLOPE_TIMES = {"unsquashed": 0, "of-action": 0, "added": 1, "corrected": -1, "twice": -2}


def _log_prob(
    formula: str, u: torch.Tensor, mean: torch.Tensor, log_std: torch.Tensor
) -> torch.Tensor:
    at = u.tanh() if formula == "of-action" else u
    gaussian = -0.5 * ((at - mean) / log_std.exp()) ** 2 - log_std - 0.5 * math.log(math.tau)
    # log(1 − tanh(u)²), in a form that stays finite where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - u - torch.nn.functional.softplus(-2 * u))
    return (gaussian + _SLOPE_TIMES[formula] * log_slope).sum(-1)


def run(settings: SquashingSettings, backend: Backend) -> Outcome:
    sampler = GaussianSampler(settings.seed, backend.name)

    def policy(mean: torch.Tensor, log_std: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        u = sampler.sample(mean, log_std)[0]
        return u.tanh(), _log_prob(settings.log_prob, u, mean, log_std)

    audited = AuditSettings.from_values(
        {"own": "a function", "kind": "tanh", "seed": settings.seed}
    )
    finding = open_subject(audited, Choice(backend, ""), policy).check_log_probs(8, 64, 0)
    report = Report("lesson", "policy", backend.kind, [finding] if finding else [], [LOG_PROB.code])

    mean, log_std = torch.tensor(settings.mean), torch.tensor(settings.log_std)
    actions = policy(mean.expand(_DRAWS, 1).to(backend.device), log_std.to(backend.device))[0]
    seen, edges = np.histogram(actions.cpu().numpy(), _BINS, (-1, 1), density=True)
    count = _BINS * _POINTS_PER_BIN
    grid = (torch.arange(count, dtype=torch.float64)[:, None] + 0.5) * 2 / count - 1
    claimed = _log_prob(settings.log_prob, grid.atanh(), mean, log_std).exp().numpy()
    by_bin, middles = claimed.reshape(_BINS, -1).mean(1), (edges[:-1] + edges[1:]) / 2
    measures = {"area": float(2 * by_bin.mean()), "largest_gap": float(np.abs(by_bin - seen).max())}
    traces = (
        Trace("the draws", middles, seen, "dots"),
        Trace("exp(log-probability)", middles, by_bin),
    )
    explain = "If the log-probability is right, the line runs through the dots."
    return Outcome(report, "", measures, (Chart("Density", "action", "density", explain, traces),))
