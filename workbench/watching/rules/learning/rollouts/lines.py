"""Finds the line of a wrong return or advantage, and of an array that is out of order."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from workbench.inspecting.rollouts.measured import Explanation
from workbench.watching.learning.alignment import Misfit, are_among
from workbench.watching.learning.blame import Blame, flatten, is_flags, nearest
from workbench.watching.learning.graph import Floats
from workbench.watching.learning.steps import End
from workbench.watching.learning.stores import Stores
from workbench.watching.learning.trail import loop_around
from workbench.watching.rules.learning.rollouts.table import Column, Explained, Rollout
from workbench.watching.sites import Site

_IN_THE_MASK = (
    "flags-early",
    "flags-late",
    "flags-inverted",
    "flags-ignored",
    "false-ends",
    "sum-crosses",
    "terminal-bootstrap",
    "truncation-as-termination",
)
_IN_THE_LAST_VALUE = ("terminal-bootstrap", "truncation-as-termination")
_IN_THE_LOOP = ("forwards", "last-zero")
_IN_THE_START = ("no-bootstrap", "own-bootstrap", "first-bootstrap")


def of_targets(slip: str, own: Explained, blame: Blame) -> Site | None:
    """For targets that are the advantages, or are made of standardised ones."""
    theirs = own.column.theirs
    slack = _slack(theirs)
    if slip == "standardised-returns":
        return blame.site(blame.first_holding(theirs.ravel(), slack))
    # If the right targets are there too, the loss takes the wrong array.
    copies = [
        (place, copy) for place, copy in _holders(blame, theirs) if _is_copy(blame, place, copy)
    ]
    has_right = blame.first_holding(own.found.recomputed.ravel(), 10 * slack) is not None
    return blame.site(copies[-1][0] if copies and not has_right else None)


def of_slip(rollout: Rollout, slip: str, own: Explained, blame: Blame) -> Site | None:
    """The script's own numbers give its intermediate results. The first line to hold
    one made it.
    """
    kind, theirs, values, found = own.kind, own.column.theirs, own.values, own.found
    slack, is_local = _slack(theirs), found.offending.any() and slip not in _IN_THE_LOOP
    wrong = found.offending if is_local else np.isfinite(theirs)
    shift = 0 * theirs if values is None else -values if kind == "targets" else values
    total = blame.first_holding(np.stack([theirs.ravel(), (theirs + shift).ravel()]), slack)
    if slip == "flags-inverted" and 3 * len(np.unique(theirs)) < theirs.size:
        # Equal rewards leave one number everywhere but at the ends.
        total = blame.first_holding(theirs[rollout.ends != End.NONE], slack) or total
    if total is None:
        return _own_change(rollout, blame) if own.column.site.library else None
    if kind == "weights" and (undo := _unstandardiser(blame, total, theirs)):
        theirs, found = undo(theirs), replace(found, recomputed=undo(found.recomputed))
        slack = _slack(theirs)
        earlier = blame.first_holding(np.stack([theirs.ravel(), (theirs + shift).ravel()]), slack)
        total = total if earlier is None else earlier
    if slip in _IN_THE_LOOP:
        return loop_around(blame.statements[total].site)
    if slip == "reversed":
        return blame.site(_unreversed(blame, total))
    if slip.startswith("rewards-"):
        return Stores(blame).of("reward") or blame.site(total)
    shift *= kind == "targets"
    error = _wrong_error(
        blame, total, found, theirs + shift, found.recomputed + shift, wrong, slack
    )
    place = total if error is None else error
    if values is not None and is_local and slip not in _IN_THE_START:
        paid = rollout.log.transitions["reward"][rollout.at] * (found.reward_scale or 1)
        tables = theirs + shift, found.recomputed + shift
        place = _one_step_target(blame, place, found, tables, values, paid, slack)
    if slip == "truncation-as-termination" and (site := Stores(blame).that_ends_at_time_limits()):
        return site
    # A script may sum each episode by itself, and be given only its last value.
    has_flags = any(map(_is_mask, blame.statements[place].reads.values()))
    if slip in _IN_THE_LAST_VALUE and not has_flags and (site := Stores(blame).that_handles_ends()):
        return site
    if slip in _IN_THE_MASK:
        place = _mask_maker(blame, place, total if slip == "sum-crosses" else None)
    elif slip in _IN_THE_START:
        place = _value_maker(blame, rollout, place, values, slip) or place
    elif slip == "value-crosses" and values is not None:
        place = _stored_bootstrap(blame, rollout, found, values, slack) or place
    return blame.site(place)


def _unstandardiser(blame: Blame, place: int, theirs: Floats) -> Callable[[Floats], Any] | None:
    """If that statement only standardises an array that it reads, returns what undoes this."""
    known = theirs[np.isfinite(theirs)]
    for raw in map(blame.flat, blame.statements[place].reads.values()):
        if len(raw) < len(known) or len(raw) < 4 or not raw.std() > 0:
            continue
        for spread in (raw.std(), raw.std(ddof=1)):
            if (nearest(np.sort(raw - raw.mean()) / spread, known, _slack(theirs)) >= 0).all():
                return partial(np.polyval, [spread, raw.mean()])
    return None


def _unreversed(blame: Blame, total: int) -> int:
    """Numbers are as a rule put at a list's front, while arrays are appended and stacked in
    reverse.
    """
    statements = blame.statements
    store = next((p for p in range(total, len(statements))[:4] if statements[p].stores), total)
    lists = statements[store].writes.keys() & statements[store].reads.keys()
    if not any(getattr(value, "ndim", 0) for value in statements[store].writes.values()):
        return store
    readers = (p for p in range(store, len(statements)) if lists & statements[p].reads.keys())
    return next((p for p in readers if statements[p].site != statements[store].site), store)


def _own_change(rollout: Rollout, blame: Blame) -> Site | None:
    """A library has made the sum, but a function of the user's may have changed an array first."""
    for statement in blame.statements[blame.after_last_step :] if blame.has_trail else ():
        if statement.depth and any(len(v) == rollout.places.size for v in blame.written(statement)):
            return statement.site
    return None


def _wrong_error(
    blame: Blame,
    total: int,
    found: Explanation,
    advantages: Floats,
    right: Floats,
    wrong: Any,
    slack: float,
) -> int | None:
    """The line of δ, if that is wrong already. The sum may or may not have run on past it."""
    feeding = {blame.statements[place].site.key for place in blame.ancestors(total, 3)}
    places, sound_forms = [], _errors(right, found)
    for form in _errors(advantages, found):
        is_new = np.all([~(np.abs(form - sound) <= 20 * slack) for sound in sound_forms], 0)
        places.append(
            blame.first_holding(form[wrong & is_new], 2 * slack, lambda s: s.site.key in feeding)
        )
    return next(
        (p for p in places[::-1] if p is not None and blame.site(p) != blame.site(total)), None
    )


def _one_step_target(
    blame: Blame,
    place: int,
    found: Explanation,
    tables: tuple[Floats, Floats],
    values: Floats,
    paid: Floats,
    slack: float,
) -> int:
    """An earlier statement that holds δ + V, if that is wrong already; otherwise `place`.

    `tables` are the script's advantages and the right ones. A bare reward is held by many lines.
    """
    for own, right in zip(*(_errors(table, found) for table in tables), strict=True):
        is_new = found.offending & (np.abs(own - right) > 20 * slack)
        is_new &= np.abs(own + values - paid) > 20 * slack
        earlier = blame.first_holding((own + values)[is_new], 2 * slack)
        if earlier is not None and earlier < place and blame.site(earlier) != blame.site(place):
            return earlier
    return place


def _errors(advantages: Floats, found: Explanation) -> list[Floats]:
    """What δ is where the sum stops, and where it runs on."""
    trace = (found.gamma or 0) * (found.gae_lambda or 0)
    return [advantages, advantages - trace * np.vstack([advantages[1:], 0 * advantages[:1]])]


def _is_mask(value: Any) -> bool:
    """Flags, perhaps times a discount. Rewards that are all 1 are none."""
    flat = flatten(value)
    levels = np.unique(flat)
    is_scaled = flat.size > 2 and len(levels) == 2 and levels[0] == 0 and levels[1] < 1
    return bool(is_scaled or (is_flags(value) and (flat.size < 32 or levels[0] == 0)))


def _mask_maker(blame: Blame, place: int, of_sum: int | None) -> int:
    """The statement that computes the mask that this one uses, if it does nothing else.

    `of_sum` is given if only the sum's mask is wrong, so that one which δ shares is not.
    """
    maker = blame.source_of(place, _is_mask)
    if maker is None or maker <= blame.after_last_step:
        return place
    statement = blame.statements[maker]
    if statement.loops or statement.stores:
        return place
    users = {
        s.site.key
        for s in blame.statements[maker + 1 : place + 1]
        if s.reads.keys() & statement.writes.keys()
    }
    is_simple = len(statement.writes) == 1 or not blame.has_trail
    is_stacked = (
        any(isinstance(value, list) for value in statement.reads.values())
        and len(blame.flat(next(iter(statement.writes.values())))) > 1
    )
    return maker if is_simple and not is_stacked and (of_sum is None or len(users) == 1) else place


def _value_maker(
    blame: Blame, rollout: Rollout, place: int, values: Floats | None, slip: str
) -> int | None:
    """The statement that gives the value after the last step."""
    start = (
        np.zeros(rollout.places.shape[1])
        if slip == "no-bootstrap" or values is None
        else values[0 if slip == "first-bootstrap" else -1]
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
    if found is None and len(blame.marks) > 1:  # It may have been stored in a larger array.
        runs = Counter(each.site.key for each in blame.statements[blame.marks[-2][0] : place])
        for at in range(blame.after_last_step, place):
            statement = blame.statements[at]
            if runs[statement.site.key] == 1 and any(map(is_start, statement.writes.values())):
                found = at
                break
    return found if slip != "no-bootstrap" else None


def _stored_bootstrap(
    blame: Blame, rollout: Rollout, found: Explanation, values: Floats, slack: float
) -> int | None:
    """The statement that stores a time limit's bootstrap, by itself or added to the reward."""
    limits = rollout.ends == End.TRUNCATED
    following = np.vstack([values[1:], values[:1] * np.nan])[limits]
    rewards = rollout.log.transitions["reward"][rollout.at][limits] * (found.reward_scale or 1)
    folded = rewards + (found.gamma or 0) * following
    if (
        place := blame.first_holding(folded, slack, lambda s: s.stores)
    ) and place < blame.after_last_step:
        return place
    first = blame.first_holding(following, slack, lambda s: s.stores)
    site = blame.site(first)
    # One statement stores each state's own value, and rightly.
    again = blame.first_holding(following, slack, lambda s: s.stores and s.site != site)
    return first if again is not None and again < blame.after_last_step else None


def _slack(theirs: Floats) -> float:
    return 4e-6 * float(np.nanmax(np.abs(theirs)))


def _holders(blame: Blame, theirs: Floats) -> Iterator[tuple[int, Any]]:
    """The statements since the last step that write the whole array, in any order, each with it."""
    for place in range(blame.after_last_step, len(blame.statements)):
        for value in blame.statements[place].writes.values():
            flat = blame.flat(value)
            if len(flat) == theirs.size and are_among(theirs.ravel()[:256], flat, 0.9, 4e-6):
                yield place, value


def _is_copy(blame: Blame, place: int, written: Any) -> bool:
    """Whether the statement only passes an array on, in the same shape."""
    statement, flat = blame.statements[place], blame.flat(written)
    return len(statement.writes) == 1 and any(
        np.array_equal(blame.flat(read), flat) and np.shape(read) == np.shape(written)
        for read in statement.reads.values()
    )


def of_numbers(rollout: Rollout, column: Column, blame: Blame) -> Site | None:
    """The statement that reorders the whole array unlike the observations, or else
    picks its rows.
    """
    holders = [(place, blame.flat(value)) for place, value in _holders(blame, column.theirs)]
    holders = [each for each in holders if each[0] != blame.first_equal(column.batch)] or holders
    turned = [place for (_, old), (place, new) in pairwise(holders) if not np.allclose(old, new)]
    observed = _orders(
        rollout, rollout.log.transitions["shown"][rollout.at, 0].astype(float), blame
    )
    are_turned = bool(observed) and observed[-1][1] != "steps"
    if holders and bool(turned) != are_turned:
        return blame.site(turned[0] if turned else holders[-1][0])
    return blame.site(blame.first_equal(column.batch))


def _orders(rollout: Rollout, truth: Floats, blame: Blame) -> list[tuple[int, str]]:
    """The statements since the last step that write the whole array, each with its order."""
    return [
        (place, order)
        for place in range(blame.after_last_step, len(blame.statements))
        for flat in blame.written(blame.statements[place])
        if (order := rollout.order_of(flat, truth))
    ]


def _of_order(rollout: Rollout, batch: Any, own: str, other: str, blame: Blame) -> Site | None:
    """The statement that flattens one column of the log unlike the other, or else
    picks its rows.
    """
    rows = rollout.log.transitions[rollout.at]
    orders, others = (
        _orders(rollout, rows[name][..., 0].astype(float), blame) for name in (own, other)
    )
    if orders and orders[-1][1] != (others[-1][1] if others else "steps"):
        return blame.site(
            next((place for place, order in orders if order != "steps"), orders[-1][0])
        )
    return blame.site(blame.first_equal(batch))


def of_actions(rollout: Rollout, batch: Any, misfit: Misfit, blame: Blame) -> Site | None:
    stores = Stores(blame)
    if misfit.slip == "not-played":
        return stores.step()
    if misfit.offset and (site := stores.that_loses("state", "next")):
        return site
    if misfit.slip != "other-rows" and not stores.has("action"):
        return stores.that_loses("action") or stores.step()
    return _of_order(rollout, batch, "action", "shown", blame)


def of_observations(rollout: Rollout, batch: Any, offset: int, blame: Blame) -> Site | None:
    stores = Stores(blame)
    if offset and (site := stores.that_loses("state", "next") or stores.of("state")):
        return site
    return _of_order(rollout, batch, "shown", "action", blame)
