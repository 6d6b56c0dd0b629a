"""Judges the log-probabilities that a sampler of tokens returns."""

import numpy as np

from workbench.auditing.log_probs.judging import Mistake, check_log_probs, general_mistakes
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.subjects.base import Scored, Subject
from workbench.auditing.tokens.filters import Filters, Ranks
from workbench.auditing.tokens.tally import Tally
from workbench.core.findings import Finding

_LEAST_DRAWS = 16
_FIX = "Take log_softmax of the logits after the temperature, with the filters or without."


def check_token_log_probs(
    subject: Subject, tally: Tally, orders: list[Filters], envs: int, agents: int
) -> Finding | None:
    """Accepts those of the truncated row, and those of the tempered one before truncation."""
    for first in range(0, _LEAST_DRAWS, envs * agents):
        if not (scored := subject.score(tally.inputs(envs, agents, first))):
            return None
        rows = tally.rows_of(envs, agents, first)
        ranks = tally.ranks[rows, scored.actions.clip(0, tally.width - 1)]
        if finding := _judge(scored, (rows, ranks), tally, orders):
            return finding
    return None


def _judge(
    scored: Scored, drawn: tuple[Ranks, Ranks], tally: Tally, orders: list[Filters]
) -> Finding | None:
    """`drawn` has each thread's row, and the rank of its token."""
    rows, heat = tally.rows, orders[0].temperature
    targets = [tally.targets[order] for order in orders]

    def with_temperature(temperature: float) -> list[Floats]:
        return [source.log_probs(temperature)[drawn] for source in (*targets, rows)]

    # Where the cut-off is open, so is the sum to divide by.
    is_known = np.all([t.is_certain & (np.arange(tally.width) < t.most) for t in targets], 0)[drawn]
    right = [np.where(is_known, values, np.nan) for values in with_temperature(heat)]
    mistakes = [
        *(
            Mistake("temperature", "the temperature is missing", v, _FIX)
            for v in with_temperature(1)
        ),
        *(mistake for values in right for mistake in general_mistakes(values)),
        Mistake("unnormalised", "the tempered logit itself", rows.logits[drawn] / heat, _FIX),
    ]
    weights = rows.weights(heat)
    slack = (weights.high[drawn][is_known] - weights.low[drawn][is_known]).max(initial=0)
    tolerance = 1e-3 + rows.sum_error + slack + 16 * scored.precision
    return check_log_probs(scored.log_probs, right, mistakes, tolerance)
