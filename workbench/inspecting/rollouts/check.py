"""The rollout check: named arrays in, a report out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from workbench.core.findings import Finding, Report, Where
from workbench.inspecting.rollouts.arrays import Ends, Floats, Rollout, by_role, read_rollout
from workbench.inspecting.rollouts.factors import choose_factors
from workbench.inspecting.rollouts.fitting import Subject, looks_standardised, rounding_of
from workbench.inspecting.rollouts.flattened import Folding, likely_foldings, stated_foldings
from workbench.inspecting.rollouts.judgement import Judgement, judge
from workbench.inspecting.rollouts.tokens import (
    Masking,
    group_size,
    is_token_mask,
    mask_in,
    one_for_each_sequence,
    padding_in,
)
from workbench.inspecting.rollouts.transposed import (
    Transposition,
    may_be_copies_first,
    states_copies_first,
    sums_along_second_axis,
)

Reshaping = Folding | Transposition
_Record = TypeVar("_Record", Rollout, Ends)

CODES = ("rollout.returns", "rollout.boundary")
_CONVENTIONS = {
    "ended": "dones[t] says that step t ended its episode, as in Gymnasium and rsl_rl",
    "starts": "dones[t] says that step t starts a new episode, as in CleanRL",
}


def check_rollout(arrays: Mapping[str, Any], stated: Mapping[str, Any] | None = None) -> Report:
    """Names that it does not know are ignored. Unusable arrays raise `InputError`."""
    return judge_rollout(arrays, "rollout", stated)[0]


def judge_rollout(
    arrays: Mapping[str, Any], target: str, stated: Mapping[str, Any] | None = None
) -> tuple[Report, Judgement | None]:
    """`stated` has the γ and λ that were asked for, which win over any among the arrays."""
    report = Report("inspect", target, "cpu", checked=["value.nan", "value.inf"])
    found = by_role(arrays)
    factors, unused = choose_factors(arrays, stated or {})
    found |= {name: np.array(value) for name, value in factors.items()}
    mask = mask_in(arrays, found["rewards"].shape)
    if mask is not None or (mask := padding_in(found)) is not None:
        found["mask"] = mask
    shapes: list[Reshaping] = [*stated_foldings(found)]
    if states_copies_first(found):
        shapes = [Transposition(stated=True)]
    nonfinite = _first_nonfinite(found)
    if not (shapes or nonfinite) and may_be_copies_first(found) and sums_along_second_axis(found):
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
    report.findings.sort(key=lambda finding: ("error", "warning", "note").index(finding.severity))
    _describe(report, main)
    if report.findings:
        first = report.findings[0]
        words = filter(None, (first.message, folding and str(folding), main.reading))
        report.findings[0] = replace(first, message=" ".join(words))
    report.findings += unused
    return report, main


def _judge_in_shape(
    found: dict[str, Floats], rollout: Rollout, stated: list[Reshaping]
) -> tuple[list[Judgement], Reshaping | None]:
    """As given, unless the arrays follow the formula only in another shape."""
    first = _judge_with_mask(rollout)
    errors = [error for judgement in first for error in judgement.errors]
    if not all(judgement.is_clean for judgement in first):
        shapes: list[Reshaping] = []
        if errors:
            shapes += stated[1:] or likely_foldings(found, errors)
        if not stated and may_be_copies_first(found):
            shapes.append(Transposition(stated=False))
        for folding in shapes:
            others = _judge_with_mask(read_rollout(folding.applied(found)))
            if all(other.conclusive for other in others) and _misfit(others) < _misfit(first):
                return others, folding
    return first, stated[0] if stated else None


def _misfit(judgements: list[Judgement]) -> tuple[bool, ...]:
    """A slip at the ends is nearer than one everywhere, and a known slip nearer than none."""
    findings = [finding for judgement in judgements for finding in judgement.findings]
    slips = {finding.evidence.get("formula") for finding in findings}
    return (
        not all(judgement.ends_checked for judgement in judgements),
        "none" in slips,
        "unflagged-ends" in slips and any(finding.severity != "note" for finding in findings),
        any(judgement.errors for judgement in judgements),
        "unflagged-ends" in slips,
    )


def _judge_with_mask(rollout: Rollout) -> list[Judgement]:
    """At every step, unless the arrays make more sense without the masked ones."""
    if rollout.mask is None or not is_token_mask(rollout.mask):
        return _judge_each(rollout)
    masked = Masking(rollout, rollout.mask).judged(_judge_each)
    slips = {error.evidence["formula"]: error for j in masked for error in j.errors}
    if not all(judgement.is_clean for judgement in masked):
        plain = _judge_each(rollout)
        if all(judgement.is_clean for judgement in plain):
            has_ends = any(ends.ended.any() for ends in rollout.readings)
            if (leak := slips.get("padding-leaks")) and not has_ends:
                # The padding may begin with a value to bootstrap from.
                plain[0].findings.append(replace(leak, severity="warning"))
            return plain
        if not ("mask-cuts" in slips or _misfit(masked) <= _misfit(plain)):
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
        report.findings.append(Finding("rollout.formula", "note", message, evidence=facts))
        report.checked.append("rollout.returns")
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
            return Finding(
                "value.nan" if np.isnan(value) else "value.inf",
                "error",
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
            Finding(
                "rollout.returns",
                "error",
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
        # Each copy has a scale of its own, so one copy is judged.
        rollout = _one_copy(rollout, int(rollout.readings[0].ended.sum(0).argmax()))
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
        plain.findings.append(Finding("rollout.returns", "warning", message, fix))
    return plain


def _judge_plain_or_standardised(rollout: Rollout, name: str, theirs: Floats) -> Judgement:
    standardised = looks_standardised(theirs)
    judgement = judge(Subject(rollout, name, theirs, standardised))
    if standardised and abs(judgement.parameters.spread - 1) < 0.05:
        plain = judge(Subject(rollout, name, theirs, False))  # It may only look so.
        return judgement if plain.errors else plain
    return judgement


def _one_copy(rollout: Rollout, copy: int) -> Rollout:
    def column(record: _Record) -> _Record:
        fields = vars(record).items()
        cut: dict[str, Any] = {n: a[:, [copy]] for n, a in fields if isinstance(a, np.ndarray)}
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
    report.checked.append("rollout.returns")
    if not judgement.ends_checked:
        report.not_checked["rollout.boundary"] = "the formula is wrong between the ends too"
    elif not ends.ended.any():
        report.not_checked["rollout.boundary"] = "no episode is flagged as ending in this rollout"
    elif judgement.unchecked_ends:
        report.not_checked["rollout.boundary"] = (
            f"{judgement.unchecked_ends:,} ends bootstrap from a value that was not given; "
            "add final_values"
        )
    else:
        report.checked.append("rollout.boundary")
    fitted = [name for name in ("gamma", "gae_lambda") if getattr(rollout, name) is None]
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
    report.findings.append(Finding("rollout.formula", "note", message, fix, evidence=facts))
    if convention:
        message = f"`dones` has two conventions. This one fits: {_CONVENTIONS[convention]}."
        fix = "If yours is the other, the flags are used one step off."
        evidence = {"convention": convention}
        report.findings.append(Finding("rollout.dones", "note", message, fix, evidence=evidence))
