"""Finds the line of a wrong return or advantage, and of an array that is out of order."""

from typing import Any

import numpy as np

from workbench.inspecting.rollouts.measured import Explanation
from workbench.watching.learning.blame import Blame, is_flags, nearest
from workbench.watching.learning.graph import Floats
from workbench.watching.learning.rollout import Kind, Rollout
from workbench.watching.sites import Site

_IN_THE_MASK = (
    "flags-early",
    "flags-late",
    "flags-inverted",
    "flags-ignored",
    "false-ends",
    "truncation-as-termination",
)
_IN_THE_LOOP = ("forwards", "last-zero")
_IN_THE_START = ("no-bootstrap", "own-bootstrap")


def of_slip(
    rollout: Rollout,
    slip: str,
    kind: Kind,
    theirs: Floats,
    values: Floats | None,
    found: Explanation,
    in_targets_alone: bool,
    blame: Blame,
) -> Site | None:
    """The script's own numbers give its intermediate results. The first line to hold one made it."""
    slack = 4e-6 * np.nanmax(np.abs(theirs))
    wrong = (
        found.offending
        if found.offending.any() and slip not in _IN_THE_LOOP
        else np.isfinite(theirs)
    )
    if in_targets_alone and slip != "truncation-as-termination":
        return blame.site(
            _last_whole_copy(blame, theirs, slack) or blame.first_holding(theirs[wrong], slack)
        )
    advantages, right = theirs, found.recomputed
    if kind == "targets" and values is not None:
        advantages, right = theirs - values, right - values
    sums = [blame.first_holding(form[wrong], slack) for form in (advantages, theirs)]
    total = next((place for place in sums if place is not None), None)
    if total is None:
        return None
    if slip in _IN_THE_LOOP:
        return blame.site(blame.loop_around(total) or total)
    if slip == "reversed":
        later = range(total, min(total + 4, len(blame.statements)))
        return blame.site(next((p for p in later if blame.statements[p].stores), total))
    if slip.startswith("rewards-"):
        return blame.store("reward") or blame.site(total)
    error = _first_wrong_error(blame, found, advantages, right, wrong, slack)
    place = total if error is None else error
    if slip in _IN_THE_MASK:
        place = _mask_maker(blame, place, rollout.places.size)
    elif slip in _IN_THE_START:
        place = _value_maker(blame, rollout, place, values, slip) or place
    elif slip == "value-crosses" and values is not None:
        place = _folded_in(blame, rollout, found, values, wrong, slack) or place
    return blame.site(place)


def _first_wrong_error(
    blame: Blame, found: Explanation, advantages: Floats, right: Floats, wrong: Any, slack: float
) -> int | None:
    """The line of δ, if that is wrong already. The sum may or may not have run on past it."""
    trace = (found.gamma or 0) * (found.gae_lambda or 0)

    def errors(table: Floats) -> list[Floats]:
        return [table, table - trace * np.vstack([table[1:], 0 * table[:1]])]

    places = []
    for form in errors(advantages):
        is_new = np.all([~(np.abs(form - sound) <= 20 * slack) for sound in errors(right)], 0)
        places.append(blame.first_holding(form[wrong & is_new], 2 * slack))
    return min((place for place in places if place is not None), default=None)


def _mask_maker(blame: Blame, place: int, size: int) -> int:
    """Follows a step's mask back to the statement that takes it from the rollout's flags."""

    def is_one_steps(value: Any) -> bool:
        return is_flags(value) and len(blame.flat(value)) < size

    maker = blame.source_of(place, is_one_steps)
    return (
        maker
        if maker is not None and not blame.statements[maker].loops and place - maker < 8
        else place
    )


def _value_maker(
    blame: Blame, rollout: Rollout, place: int, values: Floats | None, slip: str
) -> int | None:
    """The statement that gives the value after the last step."""
    start = (
        np.zeros(rollout.places.shape[1])
        if slip == "no-bootstrap" or values is None
        else values[-1]
    )

    def is_start(value: Any) -> bool:
        flat = blame.flat(value)
        return (
            not isinstance(value, int)
            and flat.shape == start.shape
            and np.allclose(flat, start, atol=1e-6)
        )

    found = None
    while (maker := blame.source_of(place, is_start)) is not None and maker > place - 64 * (
        1 + (found is None)
    ):
        found = place = maker
        if blame.statements[maker].stores:
            break
    return found if slip != "no-bootstrap" else None


def _folded_in(
    blame: Blame, rollout: Rollout, found: Explanation, values: Floats, wrong: Any, slack: float
) -> int | None:
    """The statement that adds a time limit's bootstrap to the reward, if there is one."""
    rewards = rollout.log.transitions["reward"][rollout.at] * (found.reward_scale or 1)
    folded = (rewards + (found.gamma or 0) * np.vstack([values[1:], values[:1] * np.nan]))[wrong]
    place = blame.first_holding(folded, slack)
    return place if place is not None and place < blame.after_last_step else None


def _last_whole_copy(blame: Blame, theirs: Floats, slack: float) -> int | None:
    """The last statement that passes the whole array on, other than to flatten it."""
    known = theirs[np.isfinite(theirs)][:64]

    def shapes(values: Any) -> list[Any]:
        whole = [v for v in values if len(blame.flat(v)) == theirs.size]
        return [
            np.shape(v)
            for v in whole
            if (nearest(np.sort(blame.flat(v)), known, slack) >= 0).mean() > 0.9
        ]

    for place in reversed(range(blame.after_last_step, len(blame.statements))):
        statement = blame.statements[place]
        if len(statement.writes) == 1 and (written := shapes(statement.writes.values())):
            read = shapes(statement.reads.values())
            if not read or written[0] in read:
                return place
    return None


def _orders(rollout: Rollout, truth: Floats, blame: Blame) -> list[tuple[int, str]]:
    """The statements since the last step that write the whole array, each with its order."""
    return [
        (place, order)
        for place in range(blame.after_last_step, len(blame.statements))
        for flat in blame.written(blame.statements[place])
        if (order := rollout.order_of(flat, truth))
    ]


def of_order(
    rollout: Rollout, batch: Any, truth: Floats, blame: Blame, against: Floats | None = None
) -> Site | None:
    """The statement that flattens an array unlike the observations, or else that picks its rows."""
    against = (
        rollout.log.transitions["shown"][rollout.at, 0].astype(float)
        if against is None
        else against
    )
    own, others = _orders(rollout, truth, blame), _orders(rollout, against, blame)
    usual = others[-1][1] if others else "steps"
    if own and own[-1][1] != usual:
        return blame.site(next((place for place, order in own if order != "steps"), own[-1][0]))
    return blame.site(blame.first_equal(batch))


def of_actions(rollout: Rollout, batch: Any, truth: Floats, slip: str, blame: Blame) -> Site | None:
    if slip == "not-played":
        return blame.step_line()
    is_stored_right = not blame.has_trail or blame.is_stored("action")
    if not is_stored_right:
        return blame.wrong_store("action") or blame.step_line()
    return of_order(rollout, batch, truth, blame)


def of_observations(
    rollout: Rollout, batch: Any, truth: Floats, offset: int, blame: Blame
) -> Site | None:
    if offset and (stored := blame.wrong_store("state", "next") or blame.store("state")):
        return stored
    taken = rollout.log.transitions["action"][rollout.at, 0].astype(float)
    return of_order(rollout, batch, truth, blame, taken)
