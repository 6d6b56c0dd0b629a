"""Finds observations, actions or advantages that are stored or picked out of step with the rest."""

from dataclasses import replace
from functools import partial

import numpy as np

from workbench.inspecting.rollouts.boundaries import BOUNDARY
from workbench.inspecting.rollouts.formulas import RETURNS
from workbench.watching.learning import alignment
from workbench.watching.learning.accusing import Fault, beside_the_log, correlation
from workbench.watching.learning.alignment import Misfit
from workbench.watching.learning.graph import Graph
from workbench.watching.learning.log import Pairs
from workbench.watching.learning.reading import Choice, is_reworked
from workbench.watching.rules.learning.checks import DIRECTION, MISALIGNED, TARGET, UNREAL
from workbench.watching.rules.learning.rollouts import lines
from workbench.watching.rules.learning.rollouts.table import Column, Explained, Kind, Rollout
from workbench.watching.rules.ratio.rule import RATIO
from workbench.watching.sites import Site

_NAMES = {"targets": "critic's targets", "weights": "advantages"}
_OBSERVATIONS = {
    -1: "the one that the step returned",
    0: "another row's",
    1: "that of the step before",
}
_FIX = "Store, flatten and index all the parts of a transition alike."
_SHORTEST = 5


def of_actions(
    rollout: Rollout, trained: dict[int, float], explained: list[Explained]
) -> Fault | bool:
    """Without a fault, returns whether the actions were seen to be those that were taken.

    `trained` has them by their position in the log, from this rollout and the latest before it.
    """
    log, (choice, update) = rollout.log, rollout.columns["actions", None].batch
    at, actions = np.array(list(trained), np.intp) - log.dropped, np.array(list(trained.values()))
    pairs = alignment.real(log, Pairs(len(at), np.arange(len(at)), at))
    if choice.is_discrete:
        misfit = alignment.discrete_misfit(log, pairs, actions, choice.output.shape[-1])
    else:
        misfit = alignment.continuous_misfit(log, pairs, actions)
    if not isinstance(misfit, Misfit):
        return misfit
    graph, is_sound = update.reading.graph, any(not each.found.findings for each in explained)
    is_computed = choice.given is None or graph.from_network(choice.given, choice.entry)
    # Some methods draw new actions, and weigh them by a critic and not by what happened.
    is_short = len(rollout.places) < _SHORTEST
    if is_reworked(graph, choice.given, choice.entry) or (
        is_computed and not (is_sound or is_short)
    ):
        return False
    fault = Fault(MISALIGNED, misfit.slip, "", _FIX, choice.entry.site, key="rollout")
    fault.evidence = misfit.evidence(log, pairs, "action")
    fault.explains = RETURNS, BOUNDARY, DIRECTION, RATIO, TARGET, UNREAL
    sliced = _sliced_at(graph, choice, len(rollout.places)) if misfit.offset else None
    # If the returns do not go with the observations either, those are the odd ones.
    traced = update.rows.of(choice.output)
    if traced and not (is_sound or is_short or misfit.slip in ("noiseless", "not-played")):
        fault.message = (
            f"The observation is {_OBSERVATIONS[misfit.offset]}, so it does not go with the row's "
            f"action, in {misfit.extent}."
        )
        fault.used_at = update.calls.caller_of(traced.source.layer, None, choice.entry.site)
        fault.locate = partial(lines.of_observations, rollout, traced.source.tensor, misfit.offset)
        return replace(fault, used_at=sliced, locate=None) if sliced else fault
    fault.message = (
        f"The policy is trained on another action than the one taken, in {misfit.extent}"
    )
    fault.message += "." if misfit.slip == "other-action" else f": it is {misfit.words}."
    fault.message += " The stored actions and observations are a step apart." * bool(misfit.offset)
    fault.locate = None if is_computed else partial(lines.of_actions, rollout, choice.given, misfit)
    return replace(fault, used_at=sliced, locate=None) if sliced else fault


def _sliced_at(graph: Graph, choice: Choice, steps: int) -> Site | None:
    """Where an array with a row for the step after the last is cut down to the rollout's length."""
    tensors = [choice.output] if choice.given is None else [choice.given, choice.output]
    for entry in (e for t in tensors for e in reversed(graph.behind(t, past_layers=True))):
        if entry.op.name == "slice" and len(entry.args) > 1:
            sizes = (side.shape[entry.args[1]] for side in (entry.inputs[0], entry.outputs[0]))
            if tuple(sizes) == (steps + 1, steps):
                return entry.site
    return None


def out_of_place(rollout: Rollout, kind: Kind, column: Column, other: Explained) -> Fault | None:
    """Whether they are the right numbers at other rows, as the array of the other kind shows."""
    if other.found.findings or other.values is None:
        return None
    right = other.found.recomputed + (other.values if kind == "targets" else -other.values)
    known, agreement = np.isfinite(column.theirs), correlation(column.theirs.ravel(), right.ravel())
    pool = right[np.isfinite(right)]
    if agreement > 0.98 or len(pool) < 2:
        return None
    forms = [pool, *((pool - pool.mean()) / pool.std(ddof=ddof) for ddof in (0, 1))]
    if not any(alignment.are_among(column.theirs, form, 0.8, 3e-6) for form in forms):
        return None
    wrong = known & ~np.isclose(column.theirs, right, atol=1e-4)
    message = (
        f"The {_NAMES[kind]} are those of other rows, in {wrong.sum():,} of {known.sum():,} rows. "
        f"Their correlation with the rows' own is {agreement:.2f}."
    )
    fault = Fault(MISALIGNED, "other-rows", message, _FIX, column.site, key="rollout")
    fault.locate, fault.explains = partial(lines.of_numbers, rollout, column), (DIRECTION,)
    rows = column.theirs[wrong], right[wrong]
    fault.evidence = beside_the_log(rollout.log, rollout.at[wrong], kind[:-1], *rows)
    return fault
