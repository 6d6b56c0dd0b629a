"""Judging one array of advantages or returns: first its formula, then its ends."""

from dataclasses import dataclass, field, replace

import numpy as np

from workbench.core.findings import Finding, Severity
from workbench.inspecting.rollouts.arrays import FACTORS, Ends, Flags, Floats, Rollout
from workbench.inspecting.rollouts.boundaries import BOUNDARY, Boundaries, moved
from workbench.inspecting.rollouts.formulas import (
    GAE,
    RETURNS,
    RIGHT,
    WRONG,
    Fit,
    Formula,
    Parameters,
    Subject,
    gae_through,
    misplacement,
)

USUAL = Parameters(0.99, 0.95)
_MOST = 0.75
_STANDS_OUT = 4  # Standard errors.
_FEWEST_STEPS = 8
_ARRIVALS = (
    "Row t was read as holding the reward{} that came with its observation. If it holds those of "
    "its action, they are used one step early."
)


@dataclass
class Judgement:
    """A judgement says which formula one array follows, and what is wrong with it."""

    subject: Subject
    ends: Ends
    formula: str
    parameters: Parameters
    findings: list[Finding] = field(default_factory=list)
    ends_checked: bool = True
    unchecked_ends: int = 0
    conclusive: bool = True
    then_standardised: bool = False
    """The returns were judged, and the advantages are returns − values, standardised."""
    reading: str = ""
    """A sentence on how the rows were read, if not as one step each."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def is_clean(self) -> bool:
        """Whether every step follows the formula, with no end that the flags do not show."""
        mistakes = {finding.evidence.get("formula") for finding in self.findings}
        return self.ends_checked and not self.errors and "unflagged-ends" not in mistakes


def judge(subject: Subject) -> Judgement:
    """Judges under the reading of the flags, and the alignment of the rewards, that fits best."""
    first = _under_best_reading(subject, name_formula=False)
    if first.is_clean or not first.conclusive:
        return first
    if len(subject.theirs) > 3 and (realigned := _realigned(subject, bool(first.errors))):
        # Equal rewards fit in any row, and moving them only hides the last step.
        is_vacuous = realigned.formula == "rewards-early" and not np.ptp(subject.rollout.rewards)
        if not is_vacuous:
            return realigned
    if not first.errors:
        return first
    if all(finding.code == BOUNDARY.code for finding in first.errors):
        return first
    named = _under_best_reading(subject, name_formula=True)
    if named.formula == "none" and shows_arrivals(subject.rollout):
        other = Subject(
            as_arrivals(subject.rollout), subject.name, subject.theirs, subject.standardised
        )
        if (arrived := _under_best_reading(other, name_formula=True)).formula != "none":
            arrived.reading = _ARRIVALS.format(" and the flags")
            return arrived
    return named


def _realigned(subject: Subject, is_wrong: bool) -> Judgement | None:
    """Tries the rewards one step off: by a mistake, or as they are stored beside an observation."""
    stored = subject.rollout

    def fitting(rollout: Rollout) -> Judgement | None:
        other = Subject(rollout, subject.name, subject.theirs, subject.standardised)
        judgement = _under_best_reading(other, name_formula=False)
        fits = judgement.is_clean or (is_wrong and judgement.conclusive and not judgement.errors)
        return judgement if fits else None

    def blamed(judgement: Judgement, when: str, paid: str, severity: Severity) -> Judgement:
        words = f"the rewards arrive one step {when}, so step t is paid {paid}"
        fix = "Store each reward at the index of the action that earned it."
        fix += " If row t holds the reward that came with its observation, all is well." * (
            severity != "error"
        )
        findings = [_wrong(subject, f"rewards-{when}", words, fix, severity)]
        return replace(judgement, subject=subject, formula=f"rewards-{when}", findings=findings)

    if is_wrong and (late := fitting(replace(stored, rewards=shifted(stored.rewards, 1)))):
        return blamed(late, "late", "r[t-1]", "error")
    alone = fitting(replace(stored, rewards=shifted(stored.rewards, -1)))
    if not (early := alone or fitting(as_arrivals(stored))):
        return None
    # Rewards that are all alike fit in any row, and say nothing for flags that are a step off.
    flags_too = not alone and not fitting(flags_a_step_earlier(stored))
    severity = severity_of_early_rewards(stored, early.ends, flags_too)
    if severity != "note":
        return blamed(early, "early", "r[t+1]", severity) if alone and is_wrong else None
    early.reading = _ARRIVALS.format("" if alone else " and the flags")
    return early


def _under_best_reading(subject: Subject, name_formula: bool) -> Judgement:
    judgements = []
    for ends in subject.rollout.readings:
        judgements.append(_judge(subject, ends, name_formula))
        if not judgements[-1].errors:
            break
    return min(judgements, key=lambda j: (not j.ends_checked, sum(map(_badness, j.errors))))


def _badness(finding: Finding) -> float:
    named = finding.evidence["formula"] not in ("none", "flags-early", "flags-late", "false-ends")
    return 1 if named else 1.5


def _judge(subject: Subject, ends: Ends, name_formula: bool) -> Judgement:
    rollout = subject.rollout
    gamma, lam = rollout.gamma, rollout.gae_lambda
    lam = 1.0 if lam is None and not rollout.has_values else lam
    stated = Parameters(
        USUAL.gamma if gamma is None else gamma, USUAL.gae_lambda if lam is None else lam
    )
    free = [name for name, given in zip(FACTORS, (gamma, lam), strict=True) if given is None]
    inner = _inner_steps(ends)
    if inner.sum() <= len(free) + 2 * subject.standardised:
        if free or subject.standardised:
            return Judgement(subject, ends, "none", stated, ends_checked=False, conclusive=False)
        return _with_ends(subject, ends, stated, [])
    if inverted := _inverted(subject, ends, inner, stated, free):
        return inverted
    if free or subject.standardised:
        # A critic that is nearly constant leaves γ open, until the ends are fitted too.
        whole = _fit_bounded(subject, _through_ends(subject.rollout, ends), None, stated, free)
        if whole.share == 1:
            return _with_ends(subject, ends, whole.parameters, [])
    fit = _fit_bounded(subject, GAE, inner, stated, free)
    if fit.share == 1:
        return _with_ends(subject, ends, fit.parameters, [])
    loose = subject.fit(GAE, inner, stated, FACTORS)
    rivals = [loose]
    if name_formula:
        rivals += [subject.fit(formula, inner, stated, FACTORS) for formula in WRONG]
        rivals.append(subject.fit(GAE, inner, stated, [*free, "reward_scale"]))
    best = max(rivals, key=lambda rival: rival.share)
    if fit.share >= _MOST and fit.share >= best.share - 0.01 * (best.share < 1):
        return _with_ends(subject, ends, fit.parameters, [])
    if best.share < _MOST or best.parameters.reward_scale <= 0:
        words = f"they fit no known formula, and miss the right one at {1 - fit.share:.0%} of steps"
        fix = f"Compare with {RIGHT}. Save the arrays just as the sum saw them."
        # Two arrays alone may be no rollout at all, but one number for each episode.
        sure = rollout.has_values or ends.complete or rollout.gamma is not None or not name_formula
        findings = [_wrong(subject, "none", words, fix, "error" if sure else "warning")]
        return Judgement(subject, ends, "none", stated, findings, ends_checked=False)
    if best.formula is not GAE:
        findings = [_wrong(subject, best.formula.name, best.formula.words, best.formula.fix)]
        return Judgement(subject, ends, best.formula.name, stated, findings, ends_checked=False)
    return _with_ends(subject, ends, best.parameters, [_other_factors(subject, best.parameters)])


def _inverted(
    subject: Subject, ends: Ends, inner: Flags, stated: Parameters, free: list[str]
) -> Judgement | None:
    """Tries the mask the wrong way round. Inside an episode that looks like γ = 0."""
    rollout = subject.rollout
    if not 0 < ends.ended.mean() < 0.5 or subject.fit(GAE, inner, Parameters(0, 0), []).share < 1:
        return None
    steps = np.ones_like(inner)
    steps[-1] = False
    for mask in (ends.ended, ends.terminated):
        formula = gae_through(np.where(mask, rollout.next_values, 0), mask)
        fit = subject.fit(formula, steps, stated, free)
        if fit.share == 1 and subject.fit(GAE, steps, Parameters(0, 0), []).share < 1:
            finding = Boundaries(subject, fit.parameters, ends).named(~mask, "flags-inverted")
            return Judgement(subject, ends, "gae", fit.parameters, [finding])
    return None


def _inner_steps(ends: Ends) -> Flags:
    """Flags the steps on which every way to treat an end agrees, if there are enough."""
    inner = ~ends.ended
    inner[-1] = False
    far = inner & ~moved(ends.ended, 1) & ~moved(ends.ended, -1)
    return far if far.sum() >= _FEWEST_STEPS else inner


def _through_ends(rollout: Rollout, ends: Ends) -> Formula:
    bootstraps = np.where(ends.ended, 0, rollout.next_values)
    bootstraps[ends.truncated] = rollout.final_values[ends.truncated]
    carries = ~ends.ended
    carries[-1] = False
    if not ends.last_known:
        bootstraps[-1] = np.nan
    return gae_through(bootstraps, carries)


def _fit_bounded(
    subject: Subject, formula: Formula, among: Flags | None, start: Parameters, free: list[str]
) -> Fit:
    """If γ or λ leaves 0…1, it is held at the bound and the rest is fitted again."""
    steps = np.ones_like(subject.theirs, dtype=bool) if among is None else among
    fit = subject.fit(formula, steps, start, free)
    for name in free:
        value = getattr(fit.parameters, name)
        if not 0 <= value <= 1:
            held = fit.parameters._replace(**{name: float(value > 1)})
            return _fit_bounded(subject, formula, among, held, [n for n in free if n != name])
    return fit


def _with_ends(
    subject: Subject, ends: Ends, using: Parameters, findings: list[Finding]
) -> Judgement:
    boundaries = Boundaries(subject, using, ends)
    formula = findings[0].evidence["formula"] if findings else "gae"
    findings = [*findings, *boundaries.findings()]
    return Judgement(subject, ends, formula, using, findings, True, boundaries.unchecked_ends)


def _other_factors(subject: Subject, found: Parameters) -> Finding:
    if found.reward_scale != 1:
        words = f"they are right for rewards {found.reward_scale:.4g} times those given"
        fix = "If the rewards are scaled on purpose, save them scaled."
        return _wrong(subject, "scaled-rewards", words, fix, "warning")
    gamma, lam = subject.rollout.gamma, subject.rollout.gae_lambda
    on_value, on_trace = found.gamma, found.gamma * found.gae_lambda
    mistake = None
    if gamma is not None and lam is not None:
        mistake = misplacement(gamma, lam, on_value, on_trace)
    given = [f"{n} = {v:.4g}" for n, v in (("γ", gamma), ("λ", lam)) if v is not None]
    against = f"not the given {' and '.join(given)}" if given else "but neither may leave 0…1"
    words = f"they follow γ = {found.gamma:.4g} and λ = {found.gae_lambda:.4g}, {against}"
    if not subject.rollout.has_values:
        words = f"each step is discounted by {on_trace:.4g}, {against}"
    finding = _wrong(
        subject, "misplaced", f"{mistake}: {words}" if mistake else words, f"Use {RIGHT}."
    )
    finding.evidence.update(gamma=found.gamma, gae_lambda=found.gae_lambda)
    return finding


def _wrong(
    subject: Subject, formula: str, words: str, fix: str, severity: Severity = "error"
) -> Finding:
    verdict = "are wrong" if severity == "error" else "differ"
    message = f"The {subject.name} {verdict}: {words}."
    evidence = {"formula": formula, "array": subject.name}
    return RETURNS.finding(severity, message, fix, evidence=evidence)


# Rows that hold what came with their observation, as dm_env's and Dreamer's do
#
# Step t is then paid r[t+1] by design. In any other rollout that is a mistake, so the rewards and
# the flags themselves must tell which it is.


def shifted(array: Floats, by: int) -> Floats:
    """Returns the array `by` steps later, with NaN in the row that this leaves."""
    result = np.roll(array, by, axis=0)
    result[0 if by == 1 else -1] = np.nan
    return result


def flags_a_step_earlier(rollout: Rollout) -> Rollout:
    """Gives each step the flags of the row after it."""
    readings = tuple(
        Ends(
            moved(e.terminated, -1), moved(e.truncated, -1), moved(e.either, -1), False, e.complete
        )
        for e in rollout.readings
        if e.convention != "starts"
    )
    return replace(rollout, readings=readings, final_values=shifted(rollout.final_values, -1))


def as_arrivals(rollout: Rollout) -> Rollout:
    """Gives each step the reward and the flags of the row after it."""
    rollout, rewards = flags_a_step_earlier(rollout), shifted(rollout.rewards, -1)
    # A final observation may have a row of its own. That is no step, and a start is paid nothing.
    finals = moved(rollout.readings[0].ended, 1)
    if not np.nan_to_num(rewards[finals]).any():
        rewards[finals] = np.nan
    return replace(rollout, rewards=rewards)


def shows_arrivals(rollout: Rollout) -> bool:
    """Whether the rewards have one row too many, or none is paid at the first observation."""
    return rollout.has_extra_rewards or _is_unpaid(rollout.rewards, 0)


def _is_unpaid(rewards: Floats, rows: int | Flags) -> bool:
    """Whether these rows are all 0, beyond chance."""
    unpaid = float((rewards[np.isfinite(rewards)] == 0).mean())
    return not rewards[rows].any() and unpaid ** rewards[rows].size < 0.05


def severity_of_early_rewards(rollout: Rollout, ends: Ends, flags_too: bool) -> Severity:
    """Says whether paying r[t+1] is the layout (a note), a mistake (an error), or may be either.

    `ends` are those that the sum stops at, and `flags_too` that they are stored a row later.
    """
    rewards, ended = rollout.rewards, ends.ended
    known = np.isfinite(rewards)
    if shows_arrivals(rollout) or _is_unpaid(rewards, moved(ended, 2)):
        return "note"
    # An episode's last reward often stands out, and shows which row it is stored in.
    own, next_row = (_stands_out(rewards, flags & known) for flags in (ended, moved(ended, 1)))
    if next_row > max(own, _STANDS_OUT) and rewards[moved(ended, 1)].any():
        return "note"
    if own > _STANDS_OUT:
        return "error"
    if not ended.any():
        return "warning"
    # CleanRL and Stable-Baselines3 keep flags of starts, and one more row of them, beside plain
    # rewards. Stored with its observation, that row would have a reward too.
    if ends.from_starts and not ends.last_known:
        return "warning" if rollout.library_folds_time_limits else "note"
    return "note" if flags_too else "error"


def _stands_out(rewards: Floats, rows: Flags) -> float:
    if not rows.any():
        return 0.0
    distance = abs(rewards[rows].mean() - np.nanmean(rewards))
    sizes = abs(np.abs(rewards[rows]).mean() - np.nanmean(np.abs(rewards)))
    return float(max(distance, sizes) * np.sqrt(rows.sum()) / (np.nanstd(rewards) + 1e-12))
