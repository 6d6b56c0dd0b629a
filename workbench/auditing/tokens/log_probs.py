"""Judges the log-probabilities that a sampler of tokens returns."""

from collections.abc import Callable

import numpy as np
import torch

from workbench.auditing.statistics.frequencies import check_log_probs
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.subjects.base import Subject, whole_actions
from workbench.auditing.tokens.filters import Filters
from workbench.auditing.tokens.tally import Tally
from workbench.core.findings import Finding

_LEAST_DRAWS = 16


def check_token_log_probs(
    subject: Subject, tally: Tally, orders: list[Filters], envs: int, agents: int
) -> Finding | None:
    """Accepts those of the truncated row, and those of the tempered one before truncation."""
    for first in range(0, _LEAST_DRAWS, envs * agents):
        actions, returned = subject.bind_call(tally.inputs(envs, agents, first), (envs, agents))()
        subject.gives_log_probs = returned is not None
        if returned is None:
            return None
        if returned.numel() != envs * agents:
            shape = list(returned.shape)
            raise subject.bad_output(f"log_probs of shape {shape}; expected {[envs, agents]}")
        rows = (first + np.arange(envs * agents).reshape(envs, agents)) % len(tally.tokens)
        tokens = whole_actions(actions, tally.width).clamp(0, tally.width - 1).cpu().numpy()
        at = rows, tally.ranks[rows, tokens]
        if finding := _judge(returned.reshape(envs, agents), tally, orders, lambda x, at=at: x[at]):
            return finding
    return None


def _judge(
    returned: torch.Tensor, tally: Tally, orders: list[Filters], drawn: Callable[[Floats], Floats]
) -> Finding | None:
    """`drawn` takes each thread's own value from an array [rows, K] by rank."""
    rows, heat = tally.rows, orders[0].temperature
    targets = [tally.targets[order] for order in orders]
    # Where the cut-off is open, so is the sum to divide by.
    is_known = np.all([t.is_certain & (np.arange(tally.width) < t.most) for t in targets], 0)
    truncated = [drawn(np.where(is_known, target.log_probs(heat), np.nan)) for target in targets]
    right = [*truncated, drawn(rows.log_probs(heat))]
    untempered = [drawn(rows.log_probs(1)), *(drawn(target.log_probs(1)) for target in targets)]
    mistakes = [("the temperature is missing", values) for values in untempered]
    for values in right:
        mistakes += [
            ("the probability itself, not its logarithm", np.exp(values)),
            ("the sign is reversed", -values),
            ("the logarithm is to base 2", values / np.log(2)),
        ]
    mistakes.append(("the tempered logit, not normalised", drawn(rows.logits) / heat))
    weights, is_judged = rows.weights(heat), ~np.isnan(right[0])
    slack = (drawn(weights.high)[is_judged] - drawn(weights.low)[is_judged]).max(initial=0)
    precision = torch.finfo(returned.dtype).eps if returned.is_floating_point() else 0
    tolerance = 1e-3 + rows.sum_error + slack + 16 * precision
    return check_log_probs(returned.double().cpu().numpy(), right, mistakes, tolerance)
