"""Mistakes that measured targets or weights follow between the ends of episodes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from workbench.core.findings import Severity
from workbench.inspecting.rollouts.arrays import Flags, Floats
from workbench.inspecting.rollouts.boundaries import moved
from workbench.inspecting.rollouts.formulas import (
    RIGHT,
    WRONG,
    Formula,
    Parameters,
    Steps,
    descend,
    misplacement,
)
from workbench.inspecting.rollouts.joins import BOOTSTRAPS, Joins, is_discount
from workbench.inspecting.rollouts.judgement import USUAL, shifted
from workbench.inspecting.rollouts.recurrence import (
    ENOUGH_TO_ACCUSE,
    Table,
    count_distinct,
    is_rounding,
    some_of,
    sum_backwards,
)

_LINEAR = ("same-value", "no-baseline", "no-values-added", "negated")
"""These obey the right recurrence with other factors, so `in_factors` names them."""
_USUAL_GAMMAS = (0.99, 0.98, 0.995, 0.999, 0.997, 0.97, 0.95, 0.9)
_OWN_INDEX = "Store each reward at the index of the action that earned it."


@dataclass(frozen=True)
class Slip:
    """A mistake that was fitted, with the γ, λ and scales that the right formula would have."""

    name: str
    words: str
    fix: str
    using: Parameters = USUAL
    severity: Severity = "error"


def _known(name: str, using: Parameters, severity: Severity = "error", nth: int = 0) -> Slip:
    formula = [formula for formula in WRONG if formula.name == name][nth]
    return Slip(name, formula.words, formula.fix, using, severity)


def _using(gamma: float, trace: float, on_reward: float | None, on_values: float) -> Parameters:
    gamma = gamma if 0 < gamma < 1.001 else USUAL.gamma
    lam = min(trace / gamma, 1) if 0 <= trace < gamma + 1e-3 else USUAL.gae_lambda
    scale = abs(on_values)
    return Parameters(gamma, lam, reward_scale=abs(on_reward or scale or 1), value_scale=scale)


def is_valid(joins: Joins) -> bool:
    """Whether some γ and λ from 0 to 1 give the fitted factors."""
    fit, gamma = joins.recurrence, joins.gamma
    if fit.on_own and joins.table.are_targets:
        return False
    slack = 1e-3 + min(fit.doubt(joins.value_scale), 0.01)
    # In returns, a γ above 1 may only be the units of a normalised critic.
    return -slack <= fit.trace <= min(gamma, 1) + slack and (gamma <= 1 + slack or not fit.on_own)


def in_factors(joins: Joins) -> Slip | None:
    """Names the mistake that the factors of the recurrence show, if they are sure enough."""
    fit, table, scale = joins.recurrence, joins.table, joins.value_scale
    gamma, trace, doubt = joins.gamma, fit.trace, fit.doubt(scale)
    if fit.spare < ENOUGH_TO_ACCUSE:
        return None
    if slip := _in_delta(joins):
        return slip
    if fit.on_own and table.are_targets:
        return _in_targets(joins) if fit.doubt(1) < 0.01 else None
    if doubt > 0.01:
        return None
    using = _using(gamma, trace, joins.on_reward, scale)
    if is_valid(joins):
        if scale < 0:  # With rewards that keep their sign, the critic may predict a cost.
            return _known("negated", using) if (joins.on_reward or 0) < 0 else None
        if fit.on_next and not fit.on_own and not table.are_targets:
            return _known("no-baseline", using, "warning")
        return _in_settings(joins, using, doubt) if doubt < 2e-4 else None
    if fit.on_own and not fit.on_next and 0.3 < trace <= 1 and abs(scale - 1) > 1e-3:
        on_reward = joins.on_reward if fit.only_reward is None else None
        return _known("same-value", _using(USUAL.gamma, trace, on_reward, on_reward or 1))
    # Two players who alternate negate both factors. Scaled returns less values give any γ above 1.
    if gamma <= trace + 1e-3 <= 2e-3 or 0 <= trace <= 1 < gamma:
        return None
    if not (fit.on_next or fit.on_own or fit.on_reward) or max(abs(gamma), abs(trace)) > 1.2:
        return None
    bootstraps = joins.time_limits, joins.last_step
    is_plain = any(each.name == BOOTSTRAPS and each.level == 0 for each in bootstraps)
    if not fit.on_own and fit.on_next and not is_plain:
        return None  # Nothing confirms the units of the values, on which γ depends.
    words = "the sum decays more slowly than γ allows" if trace > gamma >= 0 else "a sign is wrong"
    return _misplaced(words, gamma, trace, using, "error")


def _in_delta(joins: Joins) -> Slip | None:
    """Finds a δ whose two values have the factors that a slip makes from a usual γ and λ."""
    fit, are_targets = joins.recurrence, joins.table.are_targets
    own, ahead, trace = fit.on_own - are_targets, fit.on_next + fit.trace * are_targets, fit.trace
    unit = 1 if are_targets else max(abs(own), abs(ahead))
    if not (unit and fit.on_own) or (near := 1e-5 + fit.doubt(unit)) > 2e-3:
        return None
    if fit.only_reward is None and fit.on_reward <= 0:
        return None
    found = own / unit, ahead / unit
    for gamma in _USUAL_GAMMAS:
        lam = round(trace / gamma, 2)
        if not 0 <= lam <= 1 or abs(trace - gamma * lam) > near or near > (1 - gamma) / 10:
            continue
        using = _using(gamma, gamma * lam, fit.on_reward, unit)
        forms = {"γ·V[t] − V[t+1]": (gamma, -1.0), "V[t+1] − γ·V[t]": (-gamma, 1.0)}
        forms["γ·V[t+1] + V[t]"] = 1, gamma
        if are_targets:  # In weights, these are valid factors of other settings.
            forms |= {"γ·(V[t+1] − V[t])": (-gamma, gamma), "γ·V[t+1]": (0, gamma)}
            if np.allclose(found, (-3, gamma + 2 * trace), 0, near):
                words = "the values are subtracted from the advantages, not added"
                return Slip("values-subtracted", words, "Use returns = advantages + values.", using)
        for form, factors in forms.items():
            if np.allclose(found, factors, 0, near):
                return Slip("wrong-delta", f"they sum δ[t] = r[t] + {form}", f"Use {RIGHT}.", using)
    return None


def _misplaced(
    words: str, gamma: float, trace: float, using: Parameters, severity: Severity
) -> Slip:
    words += f": V[t+1] is multiplied by {round(gamma, 5) + 0:.4g}, and A[t+1] by {trace:.4g}"
    return Slip("misplaced", words, f"Use {RIGHT}.", using, severity)


def _in_settings(joins: Joins, using: Parameters, doubt: float) -> Slip | None:
    """Finds valid factors that nobody would choose, but that a slip makes from usual ones."""
    fit, gamma, trace = joins.recurrence, joins.gamma, joins.recurrence.trace

    def is_round(number: float, digits: int) -> bool:
        return abs(number - round(number, digits)) < max(doubt, 4e-6)

    factor = joins.on_reward or 0
    if not joins.level and (fit.on_own == 0 or abs(factor - joins.value_scale) < doubt):
        unit = using._replace(reward_scale=1, value_scale=float(bool(using.value_scale)))
        if abs(trace - 1) < doubt and is_discount(factor, 1e-5):
            return _known("discount-once", unit._replace(gamma=factor), nth=1)
        if 0.5 < trace < 0.9995 and abs(factor - trace) < 1e-5:
            return _known("discounted-present", unit, nth=bool(fit.on_own))
    is_discounted = abs(factor - gamma * joins.value_scale) < doubt * joins.value_scale
    if fit.on_next and is_discounted and gamma > 0.94 and is_discount(gamma, doubt):
        words = "the step's own reward is discounted too: δ[t] = γ·(r[t] + V[t+1]) − V[t]"
        unscaled = using._replace(reward_scale=using.value_scale)
        return Slip("discounted-present", words, f"Use {RIGHT}.", unscaled, "warning")
    if not (fit.on_next and 0.5 < trace < 0.99):
        return None
    if abs(gamma - 1) < doubt and not is_round(2 * trace, 2):
        for meant in _USUAL_GAMMAS:
            if trace < meant + doubt and is_round(lam := trace / meant, 2):
                words = misplacement(meant, lam, 1, trace) or "γ is missing from δ"
                return _misplaced(words, 1, trace, _with(using, meant, lam), "error")
    if is_discount(gamma, doubt) and is_round(trace, 2) and not is_round(trace / gamma, 3):
        words = misplacement(gamma, trace, gamma, trace) or "γ is missing from the sum"
        return _misplaced(words, gamma, trace, _with(using, gamma, trace), "warning")
    return None


def _with(using: Parameters, gamma: float, lam: float) -> Parameters:
    return using._replace(gamma=gamma, gae_lambda=lam)


def _in_targets(joins: Joins) -> Slip | None:
    """Names the mistake that leaves a step's own value in its target."""
    fit, table = joins.recurrence, joins.table
    trace, near = fit.trace, 1e-4 + fit.doubt(1)
    on_reward = fit.on_reward or None
    if abs(fit.on_next + trace) < near and 0.5 < fit.on_own < 1 + near and trace >= 0:
        return _known("same-value", _using(fit.on_own, trace, on_reward, 1))

    def oddness(array: Floats) -> float:
        known = array[np.isfinite(array)]
        return float((abs(known.mean()) + abs(known.std() - 1)) * np.sqrt(len(known)))

    def right(on_next: float, scale: float) -> Parameters | None:
        gamma = on_next / scale if scale else -1
        if not (gamma > 0.3 and -near < trace < gamma + 2e-3 < 1.004):
            return None
        return _using(gamma, trace, on_reward and on_reward / scale, 1)

    alone = right(fit.on_next, -fit.on_own) if fit.on_own < 0 else None
    if alone and abs(fit.on_own + 1) < near:
        return _known("no-values-added", alone)
    if added := right(fit.on_next + trace, 1 - fit.on_own):
        if abs(fit.on_own - 2) < near:
            return _known("negated", added)
        rival = oddness(table.theirs) if alone else np.inf
        if fit.on_own < 1 and oddness(table.theirs - table.values) < min(4, rival):
            words = "they were made from advantages that had been standardised"
            fix = "Compute returns = advantages + values first, and standardise afterwards."
            return Slip("standardised-returns", words, fix, added)
    return _known("no-values-added", alone) if alone else None


# Formulas that reach other steps than the next


def in_formula(table: Table) -> Slip | None:
    """Returns the wrong formula that every step away from the ends follows, if there is one."""
    far = table.far.copy()
    far[-2:] = False
    chosen = some_of(far & np.isfinite(table.theirs), 1000)
    sources = table.rewards, table.values, table.ahead, table.theirs
    for formula in WRONG if len(chosen) else ():
        if formula.name in (*_LINEAR, "discounted-present"):
            continue
        probe = Steps(sources, table.are_targets, chosen)
        usable = chosen[np.isfinite(formula.miss(probe, 1, 1))][:200]
        steps = Steps(sources, table.are_targets, usable)
        from_start = formula.name == "discount-from-start"
        for age in (steps.time, _ages(table).ravel()[usable])[: 1 + from_start]:
            steps.age = age
            if using := _fitted(formula, steps, table.theirs.ravel()[usable], table.are_targets):
                # The policy gradient of the discounted return does weight step t by γ to the t.
                severity: Severity = "warning" if from_start and not table.are_targets else "error"
                return Slip(formula.name, formula.words, formula.fix, using, severity)
    return None


def _fitted(formula: Formula, steps: Steps, theirs: Floats, are_targets: bool) -> Parameters | None:
    if count_distinct(theirs) < ENOUGH_TO_ACCUSE + 3:
        return None

    def miss(using: Parameters) -> Floats:
        steps.using = using._replace(offset=0.0)
        return formula.miss(steps, using.gamma, using.gamma * using.gae_lambda) - using.offset

    every, scales = np.ones(len(theirs), dtype=bool), ["reward_scale", "value_scale", "offset"]
    using = descend(miss, USUAL, scales, every, 1, rounds=1)
    using = descend(miss, using, [*scales, "gamma", "gae_lambda"], every, 1)
    missed = miss(using)
    size = 2 * (np.abs(theirs) + np.abs(steps.r()) + np.abs(steps.v())).mean()
    if not (np.isfinite(missed).all() and is_rounding(missed, size / 4, theirs)):
        return None

    def matters(**changes: float) -> bool:
        return not is_rounding(miss(using._replace(**changes)), size, theirs)

    rewards_vary = bool(np.ptp(steps.r()))
    has_values = matters(value_scale=0)
    gamma, trace = using.gamma, using.gamma * using.gae_lambda
    has_trace = matters(gae_lambda=using.gae_lambda * 0.9)
    has_gamma = matters(gamma=gamma * 0.9, gae_lambda=using.gae_lambda / 0.9)
    gamma, trace = (gamma if has_gamma else trace), (trace if has_trace else gamma)
    if count_distinct(theirs) < ENOUGH_TO_ACCUSE + 3 + rewards_vary + 2 * has_values:
        return None
    is_sound = 0.3 < trace <= gamma + 1e-3 <= 1.002 and (has_gamma or has_trace)
    shows_sign = rewards_vary or formula.name == "discount-from-start"
    if not is_sound or (shows_sign and using.reward_scale <= 0):
        return None
    if has_values and using.value_scale <= 0:
        return None
    if formula.words.endswith("dropped") and abs(trace - gamma) < 1e-3:
        return None  # That is the two-step return.
    on_values = 1 if are_targets else using.value_scale * has_values
    return _using(gamma, trace, using.reward_scale if shows_sign else None, on_values)


def fixed_bootstrap(table: Table) -> Slip | None:
    """Finds a δ in which one number for each environment stands where γ·V[t+1] belongs."""
    rows = np.concatenate([table.theirs[..., None], table.terms[..., :4]], axis=-1)
    known = table.inner & np.isfinite(rows.sum(-1))
    used = known.sum(0) > 1
    if not (known := known & used).any():
        return None
    means = np.where(known[..., None], rows, 0).sum(0) / known.sum(0)[:, None]
    theirs, terms = (centred := (rows - means)[known])[:, 0], centred[:, 1:]
    if count_distinct(*rows[known].T) < used.sum() + 4 + ENOUGH_TO_ACCUSE:
        return None
    factors = np.linalg.lstsq(terms, theirs, rcond=1e-7)[0]
    size = float((np.abs(rows[known]) @ np.abs(np.r_[1, factors])).mean())
    if not is_rounding(theirs - terms @ factors, size, rows[known][:, 0]):
        return None
    trace, on_reward, on_next, on_own = factors.tolist()
    own, ahead = on_own - table.are_targets, on_next + trace * table.are_targets
    if own > -0.01 or abs(ahead / own) > 2e-3 or (table.are_targets and abs(on_own) > 2e-3):
        return None
    if not 0.3 < trace < 1:
        # With nothing carried, only its likeness to the last values shows what the number is.
        left, last = means[:, 0] - means[:, 1:] @ factors, table.values[-1]
        used &= np.isfinite(last)
        if (
            abs(trace) > 2e-3
            or used.sum() < 6
            or not np.corrcoef(left[used], last[used])[0, 1] > 0.8
        ):
            return None
    words = "every step bootstraps from the same value, not from the step after it"
    fix = "In the backward loop, move the next value and the running sum along at each step."
    paid = on_reward if np.ptp(table.rewards[known]) else None
    return Slip("fixed-bootstrap", words, fix, _using(USUAL.gamma, trace, paid, own))


def _ages(table: Table) -> Floats:
    """Returns how many steps of its episode lie before each step, within the rollout."""
    time = np.arange(len(table.theirs))[:, None]
    starts = moved(table.ended | table.resets, 1)
    return np.asarray(time - np.maximum.accumulate(np.where(starts, time, 0)))


# Arrays that are out of step with each other


def rearrangements(table: Table) -> Iterator[tuple[Slip, Table]]:
    """Yields mistakes of order, each with the table on which the right formula then holds."""
    theirs, (steps, num_envs) = table.theirs, table.theirs.shape

    inside = theirs.copy()
    inside[[0, -1]] = np.nan  # Their flags may lie outside the rollout.

    def flags(by: int) -> Iterator[Flags]:
        return (moved(kind, by) for kind in (table.terminated, table.truncated))

    for by, when in ((1, "late"), (-1, "early")) if table.ended.any() else ():
        terminated, truncated = flags(by)
        other = replace(table, theirs=inside, terminated=terminated, truncated=truncated)
        yield Slip(f"flags-{when}", "", ""), other
    for by, when, paid in ((1, "late", "r[t-1]"), (-1, "early", "r[t+1]")):
        words = f"the rewards arrive one step {when}, so step t is paid {paid}"
        other = replace(table, rewards=shifted(table.rewards, by))
        yield Slip(f"rewards-{when}", words, _OWN_INDEX), other
    yield from _other_inputs(table)
    words = "they are in reverse order, so the first step has the last one's"
    backwards = Slip("reversed", words, "A list that a backward loop appends to must be reversed.")
    time, edges = np.arange(steps)[:, None], table.ended | table.resets
    ends = np.minimum.accumulate(np.where(edges, time, steps - 1)[::-1])[::-1]
    # The values may have been added after the advantages were listed.
    for added in (0, table.values) if table.are_targets and table.values.any() else (0,):
        yield backwards, replace(table, theirs=(theirs - added)[::-1] + added)
        mirrored = np.take_along_axis(theirs - added, ends - _ages(table).astype(int), axis=0)
        yield backwards, replace(table, theirs=mirrored + added)
    fix = "Index, shift and flatten them exactly as the observations."
    for by, whose in ((1, "next"), (-1, "previous")):
        words = f"each step has the {whose} step's"
        yield Slip("misordered", words, fix), replace(table, theirs=shifted(theirs, by))
    words = "they were flattened in another order than the observations, so each has another step's"
    for other_order in (theirs.reshape(num_envs, steps).T, theirs.T.reshape(steps, num_envs)):
        yield Slip("misordered", words, fix), replace(table, theirs=other_order)


def _other_inputs(table: Table) -> Iterator[tuple[Slip, Table]]:
    """Yields the tables whose rewards or values are not each step's own."""
    rewards, (steps, num_envs) = table.rewards, table.rewards.shape
    fix = "Store each reward as it is, at its own step and environment."
    if num_envs > 1 and np.ptp(rewards):
        slip = Slip("rewards-of-others", "steps are paid another environment's rewards", fix)
        for other in (rewards[:, :1], rewards[:, -1:], rewards.reshape(num_envs, steps).T):
            yield slip, replace(table, rewards=np.broadcast_to(other, rewards.shape))
    words = "each step is paid the episode's total so far, not its own reward"
    totals = sum_backwards(rewards[::-1], moved(table.inner, 1)[::-1])[::-1]
    is_first = _ages(table) == np.arange(steps)[:, None]  # It may have begun before the rollout.
    for other in (totals, np.where(is_first, np.nan, totals)):
        yield Slip("rewards-summed", words, fix), replace(table, rewards=other)
    fix = "Store each value at the index of the observation that it was computed from."
    for by, when, used in ((1, "late", "V[t-1]"), (-1, "early", "V[t+1]")):
        if table.values.any():
            words = f"the values arrive one step {when}, so {used} stands where V[t] belongs"
            values, returned = shifted(table.values, by), shifted(table.next_values, by)
            other_table = replace(table, values=values, next_values=returned)
            yield Slip(f"values-{when}", words, fix), other_table
