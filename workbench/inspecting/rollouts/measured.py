"""Which formula a running script's targets or weights follow, from numbers that `watch` measured.

Unlike a saved rollout, nothing here is given or named: γ, λ and every scale are fitted, and many
steps are unknown. A script may also use rewards or estimators that the log does not show. So a
mistake is named only when the steps follow it to rounding error, and anything else is None.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from workbench.core.findings import Finding, Severity, Where, by_severity
from workbench.inspecting.rollouts.arrays import Flags, Floats
from workbench.inspecting.rollouts.boundaries import BOUNDARY, moved, size_of_effect, wording
from workbench.inspecting.rollouts.formulas import RETURNS, Parameters
from workbench.inspecting.rollouts.joins import BOOTSTRAPS, STOPS, UNCLEAR, UNSEEN, Joins
from workbench.inspecting.rollouts.judgement import USUAL
from workbench.inspecting.rollouts.recurrence import (
    ENOUGH_TO_ACCUSE,
    Recurrence,
    Table,
    count_distinct,
    fit_recurrence,
    is_rounding,
    sum_backwards,
    times,
)
from workbench.inspecting.rollouts.slips import (
    Slip,
    fixed_bootstrap,
    in_factors,
    in_formula,
    is_valid,
    rearrangements,
)

_MOST_STEPS = 32_768
_WINDOWS = (2, 3, 4, 5, 6, 8, 10, 16, 20)
_AT_LAST_STEP = ("no-bootstrap", "own-bootstrap", "first-bootstrap", "sum-not-reset", "last-zero")


@dataclass(frozen=True)
class Measured:
    """One rollout from the environment's own log, as [steps, environments] arrays in time order."""

    rewards: Floats
    terminated: Flags
    truncated: Flags
    resets: Flags
    """Rows that only reset. The script may train on them or not; they are never judged."""
    theirs: Floats
    """The script's numbers, perhaps standardised, with NaN where they are unknown."""
    kind: Literal["targets", "weights"]
    """What the critic is pulled towards, or what multiplies the log-probability."""
    values: Floats | None = None
    """The critic's raw output at each step's observation, with NaN where it is unknown."""
    next_values: Floats | None = None
    """The same at the observation that the step returned."""
    final_values: Floats | None = None
    """The same at a time limit's final observation."""
    ends_known: bool = True
    """False if the environment has one `done` flag, which is then in `terminated`."""


@dataclass(frozen=True)
class Explanation:
    """What the script's numbers are. A figure is None where the rollout does not show it."""

    formula: str
    """`gae` if they are right, or else the name of the first finding's mistake."""
    gamma: float | None
    gae_lambda: float | None
    reward_scale: float | None
    """In the critic's units if values are used, or else in those of the script's numbers."""
    uses_values: bool
    standardised: bool
    terminations: str
    """`stops`, `bootstraps`, `crosses`, `unclear` or `unseen`."""
    time_limits: str
    words: str
    recomputed: Floats
    """What the right formula gives, in the units of the script's numbers; NaN where unknown."""
    offending: Flags
    findings: list[Finding] = field(default_factory=list)
    value_sign: int = 1
    """−1 if the values are added and not subtracted, which is right only for a critic of costs."""


def explain(measured: Measured) -> Explanation | None:
    """Returns what the script's numbers are, or None if they follow nothing that is known."""
    shape = np.shape(measured.theirs)
    if shape[0] < 2:
        return None
    # Of many environments, take those that show most ends.
    known = np.isfinite(measured.theirs)
    shown = known.mean(0) + (known & np.logical_or(measured.truncated, measured.terminated)).any(0)
    envs = np.sort(np.argsort(-shown, kind="stable")[: max(4, _MOST_STEPS // shape[0])])
    with np.errstate(all="ignore"):
        found = explain_table(_table(measured, envs))
    if found is None or len(envs) == shape[1]:
        return found
    recomputed, offending = np.full(shape, np.nan), np.zeros(shape, dtype=bool)
    recomputed[:, envs], offending[:, envs] = found.recomputed, found.offending
    findings = [
        replace(f, where=Where(index=(f.where.index[0], int(envs[f.where.index[1]]))))
        for f in found.findings
        if f.where.index
    ]
    return replace(found, recomputed=recomputed, offending=offending, findings=findings)


def _table(measured: Measured, envs: Any) -> Table:
    def floats(array: Floats | None) -> Floats:
        if array is None:
            return np.full((len(measured.theirs), len(envs)), np.nan)
        taken = np.asarray(array)[:, envs].astype(np.float64)
        return np.where(np.isfinite(taken), taken, np.nan)

    flags = measured.terminated, measured.truncated, measured.resets
    terminated, truncated, resets = (np.asarray(each)[:, envs] != 0 for each in flags)
    values, returned = floats(measured.values), floats(measured.next_values)
    # The next row begins with what a step returned, unless a reset came between.
    goes_on = (~(terminated | truncated) | moved(resets, -1))[:-1]
    np.copyto(values[1:], returned[:-1], where=goes_on & np.isnan(values[1:]))
    np.copyto(returned[:-1], values[1:], where=goes_on & np.isnan(returned[:-1]))
    finals = floats(measured.final_values)
    is_final = goes_on | (np.abs(returned[:-1] - values[1:]) > 1e-5 * (1 + np.abs(values[1:])))
    np.copyto(finals[:-1], returned[:-1], where=is_final & np.isnan(finals[:-1]))
    table = Table(
        *(floats(measured.theirs), floats(measured.rewards), values, returned, finals),
        *(terminated, truncated, resets, measured.kind == "targets", measured.ends_known),
    )
    return table if np.isfinite(values).any() else table.without_values()


def explain_table(table: Table, judge: type[Joins] = Joins) -> Explanation | None:
    """Tries the right formula on each form of the rewards, and only then the wrong ones."""
    variants = list(_variants(table))
    unexplained = []
    for variant, paid in variants:
        if (fit := _any_recurrence(variant)) is None:
            continue
        joins, broken = judge(variant, fit), fit.broken(variant)
        if not broken.any() and (found := _by_recurrence(joins, broken, paid)):
            return found
        if not broken.any() and fit.doubt(joins.value_scale) > 0.01:
            return None  # The right formula may hold with other factors.
        unexplained.append((joins, broken, paid))
    if any(is_valid(joins) and not broken.any() for joins, broken, _ in unexplained):
        return None
    if found := _windows(table):
        return found
    for variant, paid in variants:
        if found := _by_rearranging(variant, paid, judge):
            return found
    for joins, broken, paid in unexplained:
        if broken.any() and (found := _by_recurrence(joins, broken, paid)):
            return found
    for variant, _ in variants:
        if slip := in_formula(variant):
            return _wrong(variant, slip)
    for joins, broken, _ in unexplained:
        if not (broken & joins.table.far).any() and (slip := in_factors(joins)):
            return None if is_valid(joins) else _wrong(joins.table, slip)
    for variant, _ in () if unexplained else variants:
        if slip := fixed_bootstrap(variant):
            return _wrong(variant, slip)
    return None


def _variants(table: Table) -> Iterator[tuple[Table, str]]:
    """Yields the table with each form of the rewards that differs, and the words for that form."""
    yield table, "reward"
    clipped, signs = table.rewards.clip(-1, 1), np.sign(table.rewards)
    if (np.abs(table.rewards) > 1).any():
        yield replace(table, rewards=clipped), "reward clipped to ±1"
    if (np.abs(signs - clipped) > 0).any():
        yield replace(table, rewards=signs), "the reward's sign"
    if np.isnan(table.values).mean() > 0.2:
        yield table.without_values(), "reward"


def _any_recurrence(table: Table) -> Recurrence | None:
    return (
        fit_recurrence(table, table.inner)
        or fit_recurrence(table, table.far)
        or fit_recurrence(table, table.far, robust=True)
    )


def _by_recurrence(joins: Joins, broken: Flags, paid: str) -> Explanation | None:
    """Explains numbers that follow a recurrence at all inner steps but the `broken` ones."""
    table, fit = joins.table, joins.recurrence
    can_accuse = fit.spare >= ENOUGH_TO_ACCUSE
    if can_accuse and not broken.any() and (meant := joins.inverted()):
        scale = abs(joins.value_scale)
        using = Parameters(meant[0], meant[1] / meant[0], 1, 0, fit.on_reward or scale or 1, scale)
        return _wrong(table, Slip("flags-inverted", "", "", using))
    if not is_valid(joins) or (abs(joins.gamma) < 1e-3 and joins.terminations.fits_nothing):
        return None
    size = np.nanmax(np.abs(table.theirs))
    if abs(fit.on_reward * np.nanstd(table.rewards)) <= 10 * fit.noise:
        is_level = abs(fit.trace - 1) < 1e-4 and abs(fit.constant) <= 1e-5 * size
        # If only last steps are paid, whole returns are ordinary ones, whose ends can be judged.
        is_level &= not (fit.only_reward == 0 and joins.terminations.name == STOPS)
        if is_level and not broken.any() and (found := _whole_episodes(joins, paid)):
            return found
        if fit.only_reward is None or not (fit.trace or fit.on_next):
            return None  # They are made of other rewards than the environment's.
    if not broken.any() and (slip := in_factors(joins)):
        return _wrong(table, slip)
    ends = (joins.terminations, joins.time_limits, joins.last_step)
    mistakes = {each.name: each.steps for each in ends if each.is_mistake and can_accuse}
    if broken.any():
        cuts = joins.cuts(broken)
        crossing = joins.terminations.is_mistake and can_accuse
        if cuts.name == STOPS and cuts.score >= 2 and (crossing or _are_others_ends(table, broken)):
            mistakes = {"false-ends": broken}
        elif can_accuse and cuts.score >= 3 and (when := _beside_ends(table, broken)):
            mistakes = {f"flags-{when}": broken | table.ended}  # The sum's own mask is off by one.
        elif not (crossing and not (broken & table.far).any()):
            if cuts.name == UNCLEAR or cuts.score < 2:
                return None
            # The script has ends of its own, such as a lost life or the end of a segment.
            known = np.where(broken, np.nan, table.rewards)
            return _described(joins, paid, joins.recomputed(replace(table, rewards=known)), [])
    terminations, limits, _ = ends
    if {terminations.name, limits.name} <= mistakes.keys() - {
        "truncation-as-termination",
        "mask-cuts",
    }:
        del mistakes[limits.name]  # One mask serves both.
        mistakes[terminations.name] = terminations.steps | limits.steps
    if "flags-ignored" in mistakes and _stops_at_resets(table):
        mistakes["flags-late"] = mistakes.pop("flags-ignored")
    recomputed = joins.recomputed(table)
    findings = [
        _at_ends(table, name, steps, recomputed, _severity(name, joins))
        for name, steps in mistakes.items()
    ]
    found = _described(joins, paid, recomputed, findings)
    return replace(found, offending=np.any([found.offending, *mistakes.values()], axis=0))


def _stops_at_resets(table: Table) -> bool:
    """Whether the targets are cut at the unpaid steps that only reset, one after each end."""
    cut = table.theirs[table.resets & np.isfinite(table.theirs)]
    return table.are_targets and len(cut) > 1 and bool(np.abs(cut).max() < 1e-5)


def _beside_ends(table: Table, cuts: Flags) -> str | None:
    """Says if the sum is only ever cut one step `early` or `late`, beyond chance."""
    for by, when in ((-1, "early"), (1, "late")):
        beside = moved(table.ended, by)
        if beside[cuts].all() and beside.mean() ** cuts.sum() < 1e-3:
            return when
    return None


def _are_others_ends(table: Table, cuts: Flags) -> bool:
    """Whether the sum is cut only when another environment ends, beyond chance."""
    when, ends = cuts.any(1), np.c_[table.ended, table.ended.any(1)]
    chances = ends.mean(0) ** when.sum() * ends.shape[1]
    return bool((ends[when].all(0) & (chances < 1e-3)).any())


def _severity(mistake: str, joins: Joins) -> Severity:
    table = joins.table
    may_be_meant = {
        "truncation-as-termination": True,
        "own-bootstrap": True,
        "reward-masked": True,
        # Plain returns over a long rollout are often left unfinished.
        "no-bootstrap": len(table.theirs) > 64 and joins.gamma - joins.recurrence.trace < 1e-4,
        # A weight of exactly 0 only leaves the step out.
        "last-zero": not np.nan_to_num(table.theirs[-1]).any(),
    }
    return "warning" if may_be_meant.get(mistake) else "error"


def _by_rearranging(table: Table, paid: str, judge: type[Joins]) -> Explanation | None:
    for slip, other in rearrangements(table):
        fit = fit_recurrence(other, other.inner)
        if fit is None or fit.spare < ENOUGH_TO_ACCUSE or fit.broken(other).any():
            continue
        joins, of_flags = judge(other, fit), slip.name.startswith("flags")
        if not is_valid(joins) or joins.gamma < 0.3 or joins.value_scale < 0:
            continue
        if fit.only_reward is None and fit.on_reward * np.nanstd(other.rewards) < 100 * fit.noise:
            continue
        # A factor on one or two unusual rewards would excuse any odd step.
        fitted = other.rewards[other.inner & np.isfinite(other.theirs + other.terms.sum(-1))]
        if slip.name.startswith("rewards") and (fitted != np.median(fitted)).sum() < 3:
            continue
        if slip.name.startswith("values") and not (fit.on_next or fit.on_own):
            continue
        ends = joins.terminations, joins.time_limits
        stop = (STOPS, "truncation-as-termination")
        # With equal rewards, the step before an end always has the same return, as a cut one has.
        crosses = (
            np.isfinite(other.theirs + other.terms[..., 0])[table.ended & other.inner].sum() > 1
        )
        cuts = [each for each in ends if each.name in stop and each.score >= 2]
        if of_flags and not any(crosses or not each.is_free for each in cuts):
            continue
        if joins.terminations.fits_nothing:
            continue
        if slip.name == "misordered" and not (fit.on_reward or fit.on_next):
            continue  # Plain returns of equal rewards follow their recurrence in any row.
        recomputed = joins.recomputed(table)
        if of_flags:
            steps = (table.ended | other.ended) & np.isfinite(table.theirs)
            finding = _at_ends(table, slip.name, steps, recomputed, "error")
        else:
            steps = _differing(table, recomputed)
            finding = _between_ends(table, slip, steps, recomputed)
        found = _described(joins, paid, recomputed, [finding])
        ended = {"terminations": "crosses", "time_limits": UNCLEAR} if of_flags else {}
        return replace(found, offending=steps, words=_wrong_words(table, finding), **ended)  # type: ignore[arg-type]
    return None


def _whole_episodes(joins: Joins, paid: str) -> Explanation | None:
    """Explains weights that are their episode's whole return, perhaps less the values."""
    table = joins.table
    baseline = times(joins.recurrence.on_own, table.values)
    returns, starts = table.theirs - baseline, ~moved(table.inner, 1) & ~table.resets
    first = np.maximum.accumulate(np.where(starts, np.arange(len(starts))[:, None], 0))
    is_whole = sum_backwards(table.ended * 1.0, table.inner * 1.0) > 0
    for gamma in () if table.are_targets else (1.0, 0.99, 0.98, 0.95, 0.9, 0.995, 0.999):
        totals = np.take_along_axis(sum_backwards(table.rewards, gamma * table.inner), first, 0)
        # The first episode may have begun before the rollout.
        for usable in (is_whole, is_whole & (first > 0)):
            steps = usable & np.isfinite(returns + totals) & ~table.resets
            if not steps.any():
                continue
            x, y = totals[steps], returns[steps]
            scale, offset = np.polyfit(x, y, 1) if count_distinct(x) >= 3 else (1.0, 0.0)
            if x.any() and scale and is_rounding(y - scale * x - offset, 3 * np.abs(y).max(), y):
                words = f"Weights = each episode's whole return with γ = {gamma:g}, of {paid}"
                uses_values = bool(joins.recurrence.on_own)
                return Explanation(
                    *("gae", gamma, 1.0, float(scale), uses_values),
                    bool(abs(scale - 1) > 1e-4 or abs(offset) > 1e-4 * np.abs(y).max()),
                    STOPS if table.terminated.any() else UNSEEN,
                    STOPS if table.truncated.any() else UNSEEN,
                    words + ", less the values" * uses_values + ".",
                    np.where(usable & ~table.resets, scale * totals + offset + baseline, np.nan),
                    np.zeros_like(steps),
                )
    return None


def _windows(table: Table) -> Explanation | None:
    """Explains returns over a fixed number of steps, where that many lie ahead in the episode."""
    room = sum_backwards(table.inner, table.inner)
    for length in _WINDOWS:
        steps, envs = np.nonzero((room >= length) & np.isfinite(table.theirs))
        rewards = [table.rewards[steps + ahead, envs] for ahead in range(length)]
        values = table.values[steps + length, envs], table.values[steps, envs]
        terms = np.stack([*values, *rewards, np.ones(len(steps))], axis=1)
        known = np.flatnonzero(np.isfinite(terms).all(1))[:300]
        terms, theirs = terms[known], table.theirs[steps, envs][known]
        if count_distinct(theirs) < length + 3 + ENOUGH_TO_ACCUSE:
            continue
        factors = np.linalg.lstsq(terms, theirs, rcond=1e-10)[0]
        size = float((np.abs(terms) @ np.abs(factors)).mean())
        scale = 1 if table.are_targets else -factors[1]
        gamma = float((factors[0] / scale) ** (1 / length))
        is_right = 0.5 < gamma < 1.001 and scale > 0 and abs(factors[1]) * table.are_targets < 0.01
        paid = factors[2:-1][np.ptp(terms[:, 2:-1], axis=0) > 0]
        is_right &= np.allclose(paid[1:], gamma * paid[:-1], 0.01)
        if is_right and is_rounding(theirs - terms @ factors, size, theirs):
            recomputed = np.full(table.theirs.shape, np.nan)
            recomputed[steps[known], envs[known]] = terms @ factors
            what = (
                "Targets = {}-step returns" if table.are_targets else "Weights = {}-step advantages"
            )
            return Explanation(
                *(
                    "gae",
                    round(gamma, 3),
                    None,
                    float(f"{paid[0] / scale:.3g}") if len(paid) else None,
                ),
                *(True, bool(abs(scale - 1) > 1e-3), UNCLEAR, UNCLEAR),
                f"{what.format(length)} with γ = {gamma:.3g}; ends not judged.",
                *(recomputed, np.zeros_like(table.ended)),
            )
    return None


# Putting it into words


def _name(table: Table) -> str:
    return "critic's targets" if table.are_targets else "advantages"


def _described(joins: Joins, paid: str, recomputed: Floats, findings: list[Finding]) -> Explanation:
    table, fit, scale = joins.table, joins.recurrence, joins.value_scale
    uses_values = bool(fit.on_next or fit.on_own)
    is_sure = fit.doubt(scale) < 0.02 and joins.gamma < 1.001
    gamma = round(float(np.clip(joins.gamma, 0, 1)), 4) if is_sure else None
    lam = round(float(np.clip(fit.trace / joins.gamma, 0, 1)), 3) if gamma else None
    unit = abs(scale) if uses_values else 1
    reward_scale = None if joins.on_reward is None else float(f"{joins.on_reward / unit:.4g}")
    is_centred = abs(joins.level or 0) > 1e-3 * np.nanstd(table.theirs)
    standardised = bool(is_centred or abs(unit - 1) > 1e-3)
    if not uses_values:
        what = "discounted returns"
    elif lam == 0:
        what = "TD errors" if fit.on_own else "one-step TD targets"
    elif lam == 1 and fit.on_own:
        what = "discounted returns less the values"
    else:
        what = "GAE advantages" if fit.on_own else "GAE returns"
    words = f"{'Targets' if table.are_targets else 'Weights'} = {what}"
    if gamma is not None:
        words += f" with γ = {gamma:.4g}" + f" and λ = {lam}" * what.startswith("GAE")
    if reward_scale not in (None, 1) and (uses_values or not standardised):
        paid = f"{reward_scale:.3g} × {paid}"
    words += f", of {paid}" * (paid != "reward") + ", scaled or centred" * standardised
    words += ", with the values' sign reversed" * (scale < 0)
    ways = {
        "truncation-as-termination": STOPS,
        "mask-cuts": STOPS,
        "reward-masked": STOPS,
        "value-masked": STOPS,
        "terminal-bootstrap": BOOTSTRAPS,
    }
    ends = {
        kind: ways.get(found.name, "crosses") if found.is_mistake else found.name
        for kind, found in (
            ("terminations", joins.terminations),
            ("time_limits", joins.time_limits),
        )
    }
    words = "; ".join(
        [words, *(joins.end_words[pair] for pair in ends.items() if pair in joins.end_words)]
    )
    findings = by_severity(findings)
    return Explanation(
        findings[0].evidence["formula"] if findings else "gae",
        *(gamma, lam, reward_scale, uses_values, standardised),
        *(ends["terminations"], ends["time_limits"], f"{words}.", recomputed),
        np.zeros_like(table.ended),
        findings,
        -1 if scale < 0 else 1,
    )


def _wrong(table: Table, slip: Slip) -> Explanation:
    """Explains a mistake that spoils every step, so that the ends cannot be judged."""
    using = slip.using
    recomputed, standardised = _right(table, using)
    steps = _differing(table, recomputed)
    if slip.name == "flags-inverted":
        finding = _at_ends(table, slip.name, steps, recomputed, "error")
    else:
        finding = _between_ends(table, slip, steps, recomputed)
    is_guessed = using[:2] == USUAL[:2]
    return Explanation(
        slip.name,
        None if is_guessed else round(using.gamma, 4),
        None if is_guessed else round(using.gae_lambda, 3),
        *(None, bool(using.value_scale), standardised, UNCLEAR, UNCLEAR),
        *(_wrong_words(table, finding), recomputed, steps, [finding]),
    )


def _right(table: Table, using: Parameters) -> tuple[Floats, bool]:
    """Returns the right formula's results, and whether they were standardised like the script's."""
    values = times(using.value_scale, table.values)
    finals = np.where(np.isnan(table.final_values), table.values, table.final_values)
    ahead = np.where(table.truncated, finals, table.ahead)
    ahead[-1] = np.where(np.isnan(ahead[-1]), table.values[-1], ahead[-1])
    ahead = np.where(table.terminated, 0, times(using.gamma * using.value_scale, ahead))
    deltas = using.reward_scale * table.rewards + ahead - values
    right = sum_backwards(deltas, using.gamma * using.gae_lambda * table.inner)
    right = np.where(table.resets, np.nan, right + values if table.are_targets else right)
    both = np.isfinite(right + table.theirs)
    theirs, ours = table.theirs[both], right[both]
    if table.are_targets or not both.any() or abs(theirs.mean()) > 0.4 or not ours.std():
        return right, False
    if not 0.7 < theirs.std() < 1.4:
        return right, False
    return (right - ours.mean()) * theirs.std() / ours.std() + theirs.mean(), True


def _differing(table: Table, recomputed: Floats) -> Flags:
    return np.asarray(np.abs(table.theirs - recomputed) > 1e-4 * np.nanmax(np.abs(table.theirs)))


def _wrong_words(table: Table, finding: Finding) -> str:
    kind = "Targets" if table.are_targets else "Weights"
    return f"{kind} follow a wrong formula ({finding.code})."


def _at_ends(
    table: Table, mistake: str, steps: Flags, recomputed: Floats, severity: Severity
) -> Finding:
    only_limits = not (steps & ~table.truncated).any()
    message, fix = wording(mistake, _name(table), only_limits, "the next observation's value")
    check = RETURNS if mistake in _AT_LAST_STEP else BOUNDARY
    finding = check.finding(severity, f"{message}.", fix)
    return _sized(finding, table, mistake, steps, recomputed)


def _between_ends(table: Table, slip: Slip, steps: Flags, recomputed: Floats) -> Finding:
    verdict = "are wrong" if slip.severity == "error" else "look wrong"
    finding = RETURNS.finding(
        slip.severity, f"The {_name(table)} {verdict}: {slip.words}.", slip.fix
    )
    return _sized(finding, table, slip.name, steps, recomputed)


def _sized(
    finding: Finding, table: Table, mistake: str, steps: Flags, recomputed: Floats
) -> Finding:
    words, figures = size_of_effect(table.theirs, recomputed)
    words = words or f"This happens at {steps.sum():,} of {steps.size:,} steps."
    array = "returns" if table.are_targets else "advantages"
    first = np.unravel_index(steps.argmax(), steps.shape)
    return replace(
        finding,
        message=f"{finding.message} {words}".strip(),
        where=Where(index=(int(first[0]), int(first[1]))),
        evidence={"formula": mistake, "array": array, "steps": int(steps.sum()), **figures},
    )
