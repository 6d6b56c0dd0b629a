"""Finds a state, a next state, an action or a reward that is not the row's own."""

from functools import partial
from typing import Any

import numpy as np

from workbench.watching.backends.torch.tape import memory_of
from workbench.watching.learning import alignment
from workbench.watching.learning.accusing import Fault, beside_the_log, correlation
from workbench.watching.learning.alignment import FEWEST_ROWS, Misfit, RewardForm, logged
from workbench.watching.learning.blame import Blame
from workbench.watching.learning.graph import PICKS
from workbench.watching.learning.keys import UNKNOWN
from workbench.watching.learning.log import Pairs
from workbench.watching.learning.reading import is_reworked
from workbench.watching.learning.steps import End
from workbench.watching.learning.stores import Part, Stores
from workbench.watching.rules.learning.checks import DIRECTION, MISALIGNED, TARGET, UNREAL
from workbench.watching.rules.learning.critics.batch import SAME_INDEX, Batch, Side
from workbench.watching.sites import Site

_NAMES = {"state": "state", "next": "next state"}
_OTHER: dict[Side, Side] = {"state": "next", "next": "state"}
_WORDS = {
    "present-state": (
        "The target bootstraps from the present state, not the next one",
        "Bootstrap from the next observation.",
    ),
    "next-as-state": (
        "The state is the observation that the step returned",
        "Store the observation that the action was chosen from.",
    ),
    "swapped": (
        "The state and the next state are swapped",
        "Train on the observation before the step, and bootstrap from the one after it.",
    ),
    "other-state": ("The state is another transition's", SAME_INDEX),
    "other-next": ("The next state is not the one that the action led to", SAME_INDEX),
}


def of_states(batch: Batch) -> Fault | None:
    """If one of the two is wrong, the batch is matched by the other from here on."""
    if batch.states_disagree:
        return _disagreement(batch)
    return _overwritten(batch) or _raw(batch)


def _disagreement(batch: Batch) -> Fault:
    log, swapped = batch.log, batch.state.nexts & batch.next.states
    next_is_right = _agreement(batch, batch.arrivals) > _agreement(batch, batch.here) + 0.1
    side: Side = "state" if next_is_right else "next"
    batch.first = batch.last = batch.arrivals if next_is_right else batch.here
    if batch.states_are_same:
        slip = "next-as-state" if next_is_right else "present-state"
    elif swapped.found.sum() >= 0.8 * batch.both.sum():
        slip, side, batch.first, batch.last = "swapped", "state", swapped, swapped
    else:
        slip = f"other-{side}"
    wrong = batch.both & ~batch.consistent.found
    its = (batch.state if side == "state" else batch.next).states.one()[wrong]
    at = batch.first.one()[wrong]
    right = at if side == "state" else log.step_from(at, 1)
    known, shown = (its >= 0) & (right >= 0), log.transitions["shown"]
    words, fix = _WORDS[slip]
    message = f"{words}, in {wrong.sum():,} of {batch.both.sum():,} rows."
    check = TARGET if slip == "present-state" else MISALIGNED
    fault = Fault(check, slip, message, fix, batch.use_of(side), key="states")
    fault.locate, fault.explains = partial(_line_of_state, batch, side, slip), (DIRECTION,)
    rows = shown[its[known]], shown[right[known]]
    fault.evidence = beside_the_log(log, at[known], _NAMES[side], *rows)
    return fault


def _agreement(batch: Batch, pairs: Pairs) -> float:
    """How well the rows' actions, rewards and ends fit these transitions."""
    log, rows = batch.log, batch.rows
    taken = logged(log, pairs, lambda at: log.transitions["action"][at, 0])
    ended = logged(log, pairs, lambda at: log.ends(at) == End.TERMINATED)
    parts = (taken, rows.actions), (batch.paid(pairs), rows.rewards), (ended, rows.factors)
    return sum(abs(correlation(*part)) for part in parts)


def _line_of_state(batch: Batch, side: Side, slip: str, blame: Blame) -> Site | None:
    source, other = batch.source(side), batch.source(_OTHER[side])
    if slip == "swapped":
        return Stores(blame).of("state")
    if source and other and memory_of(source.tensor) == memory_of(other.tensor):
        return _slice_of(batch, side)
    if stored := Stores(blame).that_loses(side, _OTHER[side] if batch.states_are_same else None):
        return stored
    if source and batch.states_are_same:
        return blame.where_apart(source.tensor, is_earlier=side == "state")
    return blame.site(blame.first_equal(source.tensor)) if source else None


def _slice_of(batch: Batch, side: Side) -> Site | None:
    """Where one side is cut out of a sequence that has both."""
    regression, bootstrap = batch.latest.regression, batch.latest.bootstrap
    if not (regression and bootstrap):
        return None
    tensors = {"state": regression.prediction, "next": bootstrap.value}
    own, other = (batch.graph.behind(tensors[s], past_layers=True) for s in (side, _OTHER[side]))
    shared = {entry.index for entry in other}
    slices = (entry for entry in own if entry.op.name == "slice" and entry.index not in shared)
    cuts = [entry for entry in slices if entry.outputs[0].numel() < entry.inputs[0].numel()]
    return cuts[-1].site if cuts else None


def _overwritten(batch: Batch) -> Fault | None:
    latest = batch.latest
    nexts = latest.nexts[latest.nexts != UNKNOWN]
    distinct, states = len(np.unique(nexts)), len(np.unique(latest.states))
    environments = max((stream.count for stream in batch.log.streams[-8:]), default=0)
    if not 0 < distinct <= environments or min(states, len(nexts)) < 8 * distinct:
        return None
    if not (batch.last.at.size == 0 or batch.consistent.found.mean() < 0.1):
        return None  # Every step may really lead to one state, as in a bandit.
    message = (
        f"This batch's {states:,} different states have only {distinct:,} next observation"
        f"{'s' * (distinct > 1)} between them. What was stored without a copy has been overwritten."
    )
    fix, site = "Store a copy of the observation.", batch.use_of("next")
    return Fault(UNREAL, "overwritten", message, fix, site, lambda blame: Stores(blame).of("next"))


def _raw(batch: Batch) -> Fault | None:
    """The script may normalise the state that it stores, and forget the next one."""
    rows = batch.consistent.found
    if rows.sum() < FEWEST_ROWS:
        return None
    raw = [found.as_returned[rows].mean() for found in (batch.state, batch.next)]
    if min(raw) > 0 or max(raw) < 0.8:
        return None
    side: Side = "state" if raw[0] else "next"
    message = (
        f"The {_NAMES[side]} is the environment's raw observation, while the "
        f"{_NAMES[_OTHER[side]]} is in the form that the policy is given, in all "
        f"{rows.sum():,} rows."
    )
    fix = "Pass both through the same normaliser before they are stored."
    fault = Fault(MISALIGNED, "raw", message, fix, batch.use_of(side), key="states")
    fault.locate = lambda blame: Stores(blame).of(side)
    return fault


def of_actions(batch: Batch) -> Fault | bool:
    """Without a fault, returns whether they were seen to be those that were taken."""
    log, pairs, rows, latest = batch.log, batch.first, batch.rows, batch.latest
    tensor, entry = latest.action or (None, latest.choice.entry if latest.choice else None)
    is_computed = entry is not None and (tensor is None or batch.graph.from_network(tensor, entry))
    if rows.columns:
        misfit = alignment.discrete_misfit(log, pairs, rows.actions, rows.columns)
    else:
        misfit = alignment.continuous_misfit(log, pairs, rows.actions)
        if misfit is False and is_computed and latest.bootstrap:
            misfit = alignment.computed_afresh(log, pairs, rows.actions)
    if not isinstance(misfit, Misfit):
        return misfit
    # Without a reward in its target, a critic may be meant to learn actions that were not taken.
    is_bound = np.isfinite(rows.factors).any() or misfit.offset
    if not is_bound or is_reworked(batch.graph, tensor, entry):
        return False
    message = f"The value of another action than the one taken is trained, in {misfit.extent}"
    message += "." if misfit.slip == "other-action" else f": it is {misfit.words}."
    fix = "Train the value of the action that the environment was given."
    site = latest.choice.entry.site if latest.choice else batch.use_of("state")
    fault = Fault(MISALIGNED, misfit.slip, message, fix, site, key="actions")
    if batch.steps > 1:
        fault.locate = lambda blame: Stores(blame).of_packed_row()
    elif not is_computed:
        fault.locate = partial(line_of_part, batch, "action", tensor)
    fault.evidence = misfit.evidence(log, pairs, "action")
    return fault


def of_rewards(batch: Batch) -> Fault | RewardForm | None:
    """None if they are the script's own, as with a bonus."""
    log, pairs, bootstrap = batch.log, batch.first, batch.latest.bootstrap
    if batch.steps > 1:
        gamma, ahead = batch.discount ** (1 / batch.steps), range(batch.steps)
        total = sum(gamma**k * batch.paid(pairs, k) for k in ahead)
        is_whole = sum(logged(log, pairs, log.ends, k) for k in ahead) == End.NONE
        if fit := alignment.affine_fit(np.where(is_whole, total, np.nan), batch.rows.rewards):
            words = f"{fit[0]:.4g} × the {batch.steps}-step return"
            return RewardForm(fit[0], words, int(np.sign(fit[0])))
        return None
    form = alignment.reward_form(log, pairs, batch.rows.rewards)
    if not isinstance(form, Misfit):
        return form
    if bootstrap is None:
        return None
    message = f"The reward is not the row's own, in {form.extent}: it is {form.words}."
    fault = Fault(MISALIGNED, form.slip, message, SAME_INDEX, bootstrap.total.site, key="rewards")
    fault.locate = partial(line_of_part, batch, "reward", bootstrap.reward)
    fault.evidence = form.evidence(log, pairs, "reward")
    return fault


def line_of_part(batch: Batch, part: Part, tensor: Any, blame: Blame) -> Site | None:
    """The statement that stores it wrongly, or else the one that draws this batch of it."""
    stores, drawn = Stores(blame), blame.first_equal(tensor)
    # Rows that are stored whole, and taken apart by one statement, cannot be drawn out of step.
    is_unpacked = drawn is not None and len(blame.statements[drawn].writes) > 2
    packed = stores.of_packed_row() if is_unpacked else None
    return stores.that_loses(part) or packed or _picked_at(batch, tensor) or blame.site(drawn)


def _picked_at(batch: Batch, tensor: Any) -> Site | None:
    maker = batch.graph.maker(tensor)
    return maker.site if maker and maker.op.name in PICKS else None
