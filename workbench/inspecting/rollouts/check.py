"""The rollout check: named arrays in, a report out."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from workbench.core.arrays import as_array
from workbench.core.checks import Check
from workbench.core.common_checks import INF, NAN
from workbench.core.errors import InputError
from workbench.core.findings import Finding, Report, Where, by_severity
from workbench.formats.contents import words_of
from workbench.inspecting.reset_rows import in_rollout
from workbench.inspecting.rollouts.arrays import (
    FACTORS,
    NAMES,
    Ends,
    Floats,
    Rollout,
    by_role,
    read_rollout,
)
from workbench.inspecting.rollouts.boundaries import BOUNDARY, DONES, size_of_effect
from workbench.inspecting.rollouts.formulas import RETURNS, Subject, looks_standardised, rounding_of
from workbench.inspecting.rollouts.judgement import Judgement, judge
from workbench.inspecting.rollouts.layouts import (
    Folding,
    Transposition,
    likely_foldings,
    may_be_envs_first,
    stated_foldings,
    states_envs_first,
    sums_along_second_axis,
)
from workbench.inspecting.rollouts.recurrence import sum_backwards
from workbench.inspecting.rollouts.tokens import (
    Masking,
    group_size,
    is_token_mask,
    mask_in,
    one_for_each_sequence,
    padding_in,
)

Reshaping = Folding | Transposition
_Record = TypeVar("_Record", Rollout, Ends)

FORMULA = Check(
    code="rollout.formula",
    severities=("note",),
    commands=("inspect",),
    summary="The right formula that the returns follow, or a stored γ or λ that was not used.",
    explanation="""
        A sound rollout gets this note, with its γ and λ. Those that were not given are fitted, and
        a fit cannot fail: γ and λ that are swapped make a valid GAE with other settings. So compare
        them with yours, or give them. An argument wins over a stored value, and the note says so if
        they differ.
    """,
    bad="workbench.check_rollout(rollout, gamma=0.9)  # the rollout stores gamma = 0.99",
    good="workbench.check_rollout(rollout)",
)

CODES = (RETURNS.code, BOUNDARY.code)
_CONVENTIONS = {
    "ended": "dones[t] says that step t ended its episode, as in Gymnasium and rsl_rl",
    "starts": "dones[t] says that step t starts a new episode, as in CleanRL",
}


def check_rollout(arrays: Mapping[str, Any], stated: Mapping[str, Any] | None = None) -> Report:
    """Checks arrays by their names, and ignores unknown ones. Unusable ones raise `InputError`."""
    return judge_rollout(arrays, "rollout", stated)[0]


def judge_rollout(
    arrays: Mapping[str, Any], target: str, stated: Mapping[str, Any] | None = None
) -> tuple[Report, Judgement | None]:
    """Returns the report, and the judgement that a plot can show.

    `stated` has the γ and λ that were asked for, which win over any among the arrays.
    """
    report = Report("inspect", target, "cpu", checked=[NAN.code, INF.code])
    found = by_role(arrays)
    factors, unused = choose_factors(arrays, stated or {})
    found |= {name: np.array(value) for name, value in factors.items()}
    mask = mask_in(arrays, found["rewards"].shape)
    if mask is not None or (mask := padding_in(found)) is not None:
        found["mask"] = mask
    shapes: list[Reshaping] = [*stated_foldings(found)]
    if states_envs_first(found):
        shapes = [Transposition(stated=True)]
    nonfinite = _first_nonfinite(found)
    if not (shapes or nonfinite) and may_be_envs_first(found) and sums_along_second_axis(found):
        shapes = [Transposition(stated=False)]
    rollout = read_rollout(shapes[0].applied(found) if shapes else found)
    if nonfinite:
        report.findings.append(nonfinite)
        report.not_checked = dict.fromkeys(CODES, "the rollout holds non-finite values")
        return report, None
    with np.errstate(all="ignore"):
        judgements, folding = _judge_in_shape(found, rollout, shapes)
        if not all(j.is_clean for j in judgements) and _judge_outcomes(report, found):
            return report, None
    main = next((judgement for judgement in judgements if judgement.errors), judgements[0])
    for judgement in sorted(judgements, key=lambda judgement: judgement is not main):
        seen = {(finding.code, finding.severity) for finding in report.findings}
        report.findings += [f for f in judgement.findings if (f.code, f.severity) not in seen]
    report.findings = by_severity(report.findings)
    _describe(report, main)
    if report.findings:
        first = report.findings[0]
        size, figures = _size_of_effect(main) if first.code == BOUNDARY.code else ("", {})
        words = filter(None, (first.message, size, folding and str(folding), main.reading))
        evidence = first.evidence | figures
        report.findings[0] = replace(first, message=" ".join(words), evidence=evidence)
    if main.is_clean:
        judged = main.subject.rollout
        values = judged.values if judged.has_values else None
        resets = in_rollout(judged.rewards, values, main.subject.theirs, main.ends.ended)
        report.findings = by_severity([*report.findings, *resets])
    report.findings += unused
    return report, main


def _size_of_effect(judgement: Judgement) -> tuple[str, dict[str, float]]:
    """Compares the user's numbers with a sum that treats each end rightly."""
    subject, using, ends = judgement.subject, judgement.parameters, judgement.ends
    rollout, theirs = subject.rollout, subject.advantages(using)
    finals = np.where(np.isnan(rollout.final_values), rollout.values, rollout.final_values)
    ahead = np.where(ends.truncated, finals, np.where(ends.ended, 0, rollout.next_values))
    errors = using.reward_scale * rollout.rewards + using.gamma * ahead - rollout.values
    errors[-1] = np.where(np.isnan(ahead[-1]), theirs[-1], errors[-1])
    right = sum_backwards(errors, using.gamma * using.gae_lambda * ~ends.ended)
    added = rollout.values * (subject.name == "returns")
    return size_of_effect(theirs + added, right + added)


def _judge_in_shape(
    found: dict[str, Floats], rollout: Rollout, stated: list[Reshaping]
) -> tuple[list[Judgement], Reshaping | None]:
    """Judges the arrays as given, unless they follow the formula only in another shape."""
    first = _judge_with_mask(rollout)
    errors = [error for judgement in first for error in judgement.errors]
    if not all(judgement.is_clean for judgement in first):
        shapes: list[Reshaping] = []
        if errors:
            shapes += stated[1:] or likely_foldings(found, errors)
        if not stated and may_be_envs_first(found):
            shapes.append(Transposition(stated=False))
        for folding in shapes:
            others = _judge_with_mask(read_rollout(folding.applied(found)))
            if all(other.conclusive for other in others) and _misfit(others) < _misfit(first):
                return others, folding
    return first, stated[0] if stated else None


def _misfit(judgements: list[Judgement]) -> tuple[bool, ...]:
    """Ranks judgements: a fault at the ends beats one everywhere, and a known one an unknown."""
    findings = [finding for judgement in judgements for finding in judgement.findings]
    mistakes = {finding.evidence.get("formula") for finding in findings}
    return (
        not all(judgement.ends_checked for judgement in judgements),
        "none" in mistakes,
        "unflagged-ends" in mistakes and any(finding.severity != "note" for finding in findings),
        any(judgement.errors for judgement in judgements),
        "unflagged-ends" in mistakes,
    )


def _judge_with_mask(rollout: Rollout) -> list[Judgement]:
    """Judges every step, unless the arrays make more sense without the masked ones."""
    if rollout.mask is None or not is_token_mask(rollout.mask):
        return _judge_each(rollout)
    masked = Masking(rollout, rollout.mask).judged(_judge_each)
    mistakes = {error.evidence["formula"]: error for j in masked for error in j.errors}
    if not all(judgement.is_clean for judgement in masked):
        plain = _judge_each(rollout)
        if all(judgement.is_clean for judgement in plain):
            has_ends = any(ends.ended.any() for ends in rollout.readings)
            if (leak := mistakes.get("padding-leaks")) and not has_ends:
                # The padding may begin with a value to bootstrap from.
                plain[0].findings.append(replace(leak, severity="warning"))
            return plain
        if not ("mask-cuts" in mistakes or _misfit(masked) <= _misfit(plain)):
            return plain
    for judgement in masked:
        judgement.reading = f"Masked steps were left out. {judgement.reading}".strip()
    return masked


def _judge_outcomes(report: Report, found: dict[str, Floats]) -> bool:
    """Reports on advantages that are no sum over time, if they are such, and says whether so."""
    if (outcomes := one_for_each_sequence(found)) is None:
        return False
    if size := group_size(*outcomes):
        message = (
            f"The advantages are each sequence's reward less the mean of its group of {size}, "
            "perhaps scaled, as in GRPO."
        )
        facts = {"formula": "group-relative", "group_size": size}
        report.findings.append(FORMULA.note(message, evidence=facts))
        report.checked.append(RETURNS.code)
        report.data["rollout"] = facts
    elif found["rewards"].ndim > 1:
        report.reason = (
            "Each sequence has one advantage for all its steps, and its baseline is not the mean "
            "reward of its neighbours in the batch. No other such formula is known."
        )
        report.not_checked = dict.fromkeys(CODES, report.reason)
    return bool(size or report.reason)


def _first_nonfinite(found: dict[str, Floats]) -> Finding | None:
    # Inputs come first: the others inherit from them.
    for role in ("rewards", "values", "last_values", "next_values", "advantages", "returns"):
        if role in found and (bad := ~np.isfinite(found[role])).any():
            places = np.argwhere(bad)
            # A sum runs backwards, so its latest bad step is the source.
            index = tuple(places[-1 if role in ("advantages", "returns") else 0].tolist())
            value = found[role][index]
            return (NAN if np.isnan(value) else INF).error(
                f"{role} is {value} at {list(index)}; {len(places):,} of {bad.size:,} values "
                "are not finite.",
                "Mend it there: the backward sum spreads it to every earlier step.",
                Where(index=index),
                {"array": role, "count": len(places)},
            )
    return None


def _judge_each(rollout: Rollout) -> list[Judgement]:
    advantages, returns = rollout.advantages, rollout.returns
    if advantages is None or returns is None:
        if returns is not None:
            return [_judge_returns(rollout, returns, alone=True)]
        assert advantages is not None
        return [_judge_advantages(rollout, advantages)]
    if not rollout.has_values:
        if looks_standardised(advantages):
            return [_judge_returns(rollout, returns, alone=True)]
        rollout = replace(rollout, values=returns - advantages, has_values=True)
        following = np.vstack([rollout.values[1:], rollout.next_values[-1:]])
        rollout = replace(rollout, next_values=following)
    relative, absolute = rounding_of(returns)
    slack = relative * (np.abs(returns) + np.abs(rollout.values) + np.abs(advantages)) + absolute
    plain = returns - rollout.values
    if not (np.abs(plain - advantages) <= slack).all():
        if looks_standardised(advantages) and _rescales(advantages, plain, slack):
            judgement = judge(Subject(rollout, "returns", returns, False))
            judgement.then_standardised = True
            return [judgement]
        return [_judge_advantages(rollout, advantages), _judge_returns(rollout, returns, False)]
    first = _judge_advantages(rollout, advantages)
    if first.subject.standardised and not first.errors:
        first.findings.append(
            RETURNS.error(
                "The returns are wrong: they were made from advantages that had been standardised.",
                "Compute returns = advantages + values first, and standardise afterwards.",
                evidence={"formula": "standardised-returns", "array": "returns"},
            )
        )
        first.formula = "standardised-returns"
    return [first]


def _rescales(scaled: Floats, plain: Floats, slack: Floats) -> bool:
    restored = (scaled - scaled.mean()) * (plain.std() / scaled.std()) + plain.mean()
    return bool((np.abs(restored - plain) <= slack + slack.mean()).all())


def _judge_advantages(rollout: Rollout, advantages: Floats) -> Judgement:
    if advantages.shape[1] > 1 and looks_standardised(advantages, axis=0):
        # Each environment has a scale of its own, so one environment is judged.
        rollout = _one_env(rollout, int(rollout.readings[0].ended.sum(0).argmax()))
        assert rollout.advantages is not None
        advantages = rollout.advantages
    return _judge_plain_or_standardised(rollout, "advantages", advantages)


def _judge_returns(rollout: Rollout, returns: Floats, alone: bool) -> Judgement:
    """The critic's targets may be plain discounted returns, whichever λ the advantages use."""
    judgement = _judge_plain_or_standardised(rollout, "returns", returns)
    if judgement.formula != "misplaced" or rollout.gae_lambda is None:
        return judgement
    plain = _judge_plain_or_standardised(replace(rollout, gae_lambda=1.0), "returns", returns)
    if plain.formula != "gae":
        return judgement
    if alone and rollout.has_values:
        message = f"The returns are plain discounted sums: λ = {rollout.gae_lambda:g} has no part."
        fix = "If λ-returns were meant, use returns = advantages + values."
        plain.findings.append(RETURNS.warning(message, fix))
    return plain


def _judge_plain_or_standardised(rollout: Rollout, name: str, theirs: Floats) -> Judgement:
    standardised = looks_standardised(theirs)
    judgement = judge(Subject(rollout, name, theirs, standardised))
    if standardised and abs(judgement.parameters.spread - 1) < 0.05:
        plain = judge(Subject(rollout, name, theirs, False))  # It may only look so.
        return judgement if plain.errors else plain
    return judgement


def _one_env(rollout: Rollout, env: int) -> Rollout:
    def column(record: _Record) -> _Record:
        fields = vars(record).items()
        cut: dict[str, Any] = {n: a[:, [env]] for n, a in fields if isinstance(a, np.ndarray)}
        return replace(record, **cut)

    return replace(column(rollout), readings=tuple(map(column, rollout.readings)))


def _describe(report: Report, judgement: Judgement) -> None:
    subject, using, ends = judgement.subject, judgement.parameters, judgement.ends
    rollout = subject.rollout
    if not judgement.conclusive:
        why = "too few steps to fit γ and λ; give gamma and gae_lambda, or a longer rollout"
        report.reason = f"The rollout has {why}."
        report.not_checked = dict.fromkeys(CODES, why)
        return
    report.checked.append(RETURNS.code)
    if not judgement.ends_checked:
        report.not_checked[BOUNDARY.code] = "the formula is wrong between the ends too"
    elif not ends.ended.any():
        report.not_checked[BOUNDARY.code] = "no episode is flagged as ending in this rollout"
    elif judgement.unchecked_ends:
        report.not_checked[BOUNDARY.code] = (
            f"{judgement.unchecked_ends:,} ends bootstrap from a value that was not given; "
            "add final_values"
        )
    else:
        report.checked.append(BOUNDARY.code)
    fitted = [name for name in FACTORS if getattr(rollout, name) is None]
    follows = judgement.ends_checked
    gamma, lam = (round(value, 5) + 0.0 if follows else None for value in using[:2])
    convention = ends.convention if follows and ends.ended.any() else None
    report.data["rollout"] = facts = {
        "formula": judgement.formula,
        "gamma": gamma,
        "gae_lambda": lam,
        "fitted": fitted,
        "standardised": subject.standardised or judgement.then_standardised,
        "dones": convention,
    }
    if judgement.errors or not follows:
        return
    special = {1.0: "discounted sums (λ = 1)", 0.0: "one-step TD (λ = 0)"}
    name = special.get(round(using.gae_lambda, 4), f"GAE with λ = {using.gae_lambda:.4g}")
    message = f"The {subject.name} follow {name} and γ = {using.gamma:.4g}"
    message += ", standardised afterwards." if subject.standardised else "."
    fix = ""
    if fitted and rollout.has_values:
        message += f" Fitted, not given: {', '.join(fitted)}."
        fix = "If these are not your settings, γ or λ is misplaced. Give both to have that checked."
    report.findings.append(FORMULA.note(message, fix, evidence=facts))
    if convention:
        message = f"`dones` has two conventions. This one fits: {_CONVENTIONS[convention]}."
        fix = "If yours is the other, the flags are used one step off."
        evidence = {"convention": convention}
        report.findings.append(DONES.note(message, fix, evidence=evidence))


# Which γ and λ to judge by


def choose_factors(
    stored: Mapping[str, Any], stated: Mapping[str, Any]
) -> tuple[dict[str, float], list[Finding]]:
    """Returns γ and λ where they are known, and a note on each stored value that is not used."""
    chosen: dict[str, tuple[float, str]] = {}
    notes = []
    for source in (stated, stored):
        matches = {n: m for n in source if (m := NAMES.match_last(n)) and source[n] is not None}
        for name in sorted(matches, key=matches.__getitem__):
            if (factor := matches[name].role) not in FACTORS:
                continue
            if "discount" in words_of(name)[-1:] and _is_per_step(source[name]):
                continue
            try:
                value = _fraction(name, source[name])
            except InputError as error:
                if source is stated or (name == factor and factor not in chosen):
                    raise
                notes.append(_note(f"The stored {name} is not used: {error}", name))
                continue
            label = f"the {'given' if source is stated else 'stored'} {name} = {value:.6g}"
            used, its_label = chosen.setdefault(factor, (value, label))
            if not math.isclose(used, value, abs_tol=1e-6):
                notes.append(_note(f"The rollout is judged by {its_label}, not {label}.", name))
    return {factor: value for factor, (value, _) in chosen.items()}, notes


def _is_per_step(discount: Any) -> bool:
    """dm_env's `discount` is 1 at each step, and 0 where an episode terminates."""
    return not isinstance(discount, str) and as_array(discount).size > 1


def _fraction(name: str, value: Any) -> float:
    try:
        distinct = np.unique(as_array(value).astype(np.float64)).tolist()
    except (TypeError, ValueError):
        raise InputError(f"{name} must be one number from 0 to 1, not {value!r:.40}.") from None
    if len(distinct) != 1 or not 0 <= distinct[0] <= 1:
        raise InputError(f"{name} must be one number from 0 to 1, not {distinct[:5]}.")
    return float(distinct[0])


def _note(message: str, name: str) -> Finding:
    return FORMULA.note(message, evidence={"unused": name})
