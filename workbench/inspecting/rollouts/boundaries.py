"""What the user's numbers do where an episode, or the rollout, ends."""

from functools import cached_property

import numpy as np

from workbench.core.checks import Check
from workbench.core.findings import Finding, Severity, Where
from workbench.inspecting.rollouts.arrays import Ends, Flags, Floats
from workbench.inspecting.rollouts.formulas import RETURNS, Parameters, Subject

BOUNDARY = Check(
    code="rollout.boundary",
    severities=("error", "warning"),
    commands=("inspect", "watch"),
    summary="Credit crosses an episode's end, or stops at a time limit.",
    explanation="""
        A terminal step takes nothing from the step after it. A time limit takes the value of its
        final observation, or of its last state, and nothing else. A bootstrap that is folded into
        the reward passes, as Stable-Baselines3 and rsl_rl make it.

        `evidence.formula` names the mistake. Errors: `flags-early`, `flags-late`, `flags-ignored`,
        `flags-inverted`, `value-crosses`, `sum-crosses`, `terminal-bootstrap`, `false-ends`,
        `value-masked`, `mask-cuts`, `padding-leaks`. Warnings: `truncation-as-termination`,
        `reward-masked`, `unflagged-ends`.
    """,
    bad="advantages[t] = delta + gamma * lam * advantages[t + 1]",
    good="advantages[t] = delta + gamma * lam * (1 - ended[t]) * advantages[t + 1]",
    unchecked="""
        No episode ends in the rollout, the formula is wrong between the ends too, or a time limit
        bootstraps from a value that was not given.
    """,
)

DONES = Check(
    code="rollout.dones",
    severities=("note",),
    commands=("inspect",),
    summary="The end flags are ambiguous or incomplete, and were read as fits best.",
    explanation="""
        A bare `dones[t]` says that step t ended its episode in Gymnasium and rsl_rl, and that it
        starts one in CleanRL. The note says which fits. If yours is the other, the flags are used
        one step off. It also names steps where the sum is cut though no given array flags an end.
    """,
    bad="workbench.check_rollout(rollout, dones=dones)",
    good="workbench.check_rollout(rollout, terminated=terminated, truncated=truncated)",
)

_MASK_BOTH = "Multiply both γ·V[t+1] and γλ·A[t+1] by 1 − ended[t]."
_BOOTSTRAP = (
    "At a time limit use δ = r + γ·V(final observation) − V[t], and carry nothing over from "
    "the next episode."
)
_OWN_FLAG = (
    "Mask step t with the flag that step t itself returned. Flags stored with the next observation "
    "mark starts, and need index t+1."
)
_SHIFTED = (
    "The end flags are used one step {when}: the {{name}} are cut at the step beside each "
    "episode's last, so credit crosses the real end"
)
_CROSSES = "Credit crosses {end}: "
_AT_LAST = "At the rollout's last step the {name} "
_FROM_LAST = "Start the backward loop from the value of the observation after the last step."
_MISTAKES = {
    "flags-early": (_SHIFTED.format(when="early"), _OWN_FLAG),
    "flags-late": (_SHIFTED.format(when="late"), _OWN_FLAG),
    "flags-inverted": (
        "The end mask is inverted: the {name} are cut at every step inside an episode, and go on "
        "only across its end",
        _MASK_BOTH,
    ),
    "false-ends": (
        "The {name} are cut where no episode ended",
        "Check that the mask is built from this rollout's flags, for each environment.",
    ),
    "flags-ignored": (_CROSSES + "its flag is ignored", ""),
    "value-crosses": (
        _CROSSES + "it bootstraps from the value of the next episode's first observation",
        "",
    ),
    "sum-crosses": (_CROSSES + "the sum runs on into the next episode's advantages", ""),
    "terminal-bootstrap": (_CROSSES + "a termination is bootstrapped", ""),
    "truncation-as-termination": (
        "Truncation is treated as termination: credit stops at a time limit, so the critic "
        "learns that the state there is worth nothing",
        f"{_BOOTSTRAP} If the time limit is part of the task, this is right as it is.",
    ),
    "no-bootstrap": (
        _AT_LAST + "take nothing from {last}, as if every episode ended",
        _FROM_LAST,
    ),
    "own-bootstrap": (_AT_LAST + "bootstrap from that step's own value, not {last}", _FROM_LAST),
    "first-bootstrap": (
        _AT_LAST + "bootstrap from the value of the rollout's first state, not {last}",
        _FROM_LAST,
    ),
    "sum-not-reset": (
        _AT_LAST + "take in the sum that another rollout or environment left behind",
        "Set the running sum to 0 before each backward loop.",
    ),
    "value-masked": (
        "The end mask is on the wrong term: at a termination the {name} lose the step's own −V[t]",
        f"{_MASK_BOTH} Leave r[t] and V[t] unmasked.",
    ),
    "reward-masked": (
        "The reward of an episode's last step is left out of the {name}",
        f"{_MASK_BOTH} Leave r[t] unmasked.",
    ),
    "last-zero": (
        "The advantage of the rollout's last step is always 0, whatever its action earned",
        f"{_FROM_LAST} Or leave that step out of the loss.",
    ),
    "padding-leaks": (
        "The {name} take something from the padding after the last step",
        "Set the values and rewards to 0 in the padding before the sum is made.",
    ),
    "mask-cuts": (
        "The {name} are cut at masked steps, so later rewards do not reach earlier steps",
        "Carry the sum across masked steps, and apply the mask only to the result.",
    ),
}


def wording(
    mistake: str, name: str, only_limits: bool = False, last: str = "last_values"
) -> tuple[str, str]:
    """Returns the message and the fix for a mistake at the ends of the array called `name`."""
    message, fix = _MISTAKES[mistake]
    end, usual = ("a time limit", _BOOTSTRAP) if only_limits else ("an episode's end", _MASK_BOTH)
    return message.format(name=name, end=end, last=last), fix or usual


def size_of_effect(theirs: Floats, right: Floats) -> tuple[str, dict[str, float]]:
    """Returns a sentence and figures on how far the user's numbers are from the right ones."""
    known = np.isfinite(theirs + right)
    errors = np.abs(theirs - right)[known]
    typical = float(np.abs(right[known]).mean()) if known.any() else 0.0
    if not (wrong := errors > 1e-4 * typical).any():
        return "", {}
    mean, largest = float(errors[wrong].mean()), float(errors.max())
    words = (
        f"{wrong.sum():,} of {len(errors):,} are off, by {mean:.3g} on average and up to "
        f"{largest:.3g}, where the right ones average {typical:.3g} in size."
    )
    return words, {"mean_error": mean, "largest_error": largest, "typical_size": typical}


def moved(flags: Flags, by: int) -> Flags:
    """Returns the flags `by` steps later."""
    result = np.roll(flags, by, axis=0)
    result[slice(by) if by > 0 else slice(by, None)] = False
    return result


class Boundaries:
    """Sorts every step by what it took from the step after it, then compares with the flags."""

    def __init__(self, subject: Subject, using: Parameters, ends: Ends) -> None:
        self._name, self._rollout, self._ends = subject.name, subject.rollout, ends
        self._gamma, self._tolerance = using.gamma, subject.tolerance(using)
        rollout, advantages = subject.rollout, subject.advantages(using)
        self._rewards = rollout.rewards * using.reward_scale
        self._taken = advantages - self._rewards + rollout.values
        trace = using.gamma * using.gae_lambda
        self._value = using.gamma * rollout.next_values
        self._carry = trace * np.vstack([advantages[1:], np.zeros_like(advantages[:1])])
        self._continues = self._took(self._value + self._carry)
        self._stops = self._took(0.0)
        self._judged = np.isfinite(self._taken)
        self._judged[-1] &= ends.last_known
        self.unchecked_ends = 0
        """Time limits that bootstrap from a value that was not given."""

    def _took(self, amount: Floats | float) -> Flags:
        return np.abs(self._taken - amount) <= self._tolerance

    @cached_property
    def _bootstraps(self) -> Flags:
        finals, values = self._rollout.final_values, self._rollout.values
        return self._took(self._gamma * finals) | self._took(self._gamma * values)

    def findings(self) -> list[Finding]:
        ends = self._ends
        broken = self._judged & ~ends.ended & ~self._continues
        broken[-1] = False
        if broken.any() and (shift := self._shifted(broken)):
            return [shift]
        found = [self._inside(broken), self._at_ends(), self._time_limits(), self._last_step()]
        return [finding for finding in found if finding]

    def _shifted(self, broken: Flags) -> Finding | None:
        ended = self._ends.ended
        for by, when in ((-1, "early"), (1, "late")):
            unexplained = broken & ~moved(ended, by)
            unexplained[0] = False  # Its flag may lie before the rollout.
            if (broken & moved(ended, by)).any() and not unexplained.any():
                return self.named(broken, f"flags-{when}")
        return None

    def _inside(self, broken: Flags) -> Finding | None:
        if not broken.any():
            return None
        cut = (self._stops | self._bootstraps)[broken]
        if not self._ends.complete and cut.all():
            message = f"The {self._name} are cut where no end is flagged, as if an episode ended"
            fix = "Give both `terminated` and `truncated` to have these steps checked."
            return self._finding(broken, message, fix, "unflagged-ends", "note", DONES)
        if not self._ends.complete and self._ends.ended.any() and broken.mean() < 0.1:
            message = f"Some {self._name} do not follow from the step after; ends may be unflagged"
            fix = "Give both `terminated` and `truncated` to have these steps checked."
            return self._finding(broken, message, fix, "unflagged-ends", "warning")
        if cut.all():
            return self.named(broken, "false-ends")
        message = f"Some {self._name} fit no known formula, though the rest follow the right one"
        fix = "Look for code that changes rewards, values or the result after the sum is made."
        return self._finding(broken, message, fix, "none", check=RETURNS)

    def _at_ends(self) -> Finding | None:
        ends, finals = self._ends, self._gamma * self._rollout.final_values
        odd = self._judged & ends.ended & ~self._stops
        if not odd.any():
            return None
        odd &= ends.terminated | ~self._bootstraps
        if self._next_row_is_final():
            odd &= ends.terminated | ~self._took(self._value)
        only_limits = not (odd & ~ends.truncated).any()
        end, fix = ("a time limit", _BOOTSTRAP) if only_limits else ("an episode's end", _MASK_BOTH)
        leaks = {
            "flags-ignored": self._continues,
            "value-crosses": self._took(self._value),
            "sum-crosses": self._took(self._carry) | self._took(finals + self._carry),
            "terminal-bootstrap": self._bootstraps,
        }
        unknown = odd & ~ends.terminated & np.isnan(finals)
        for name, fits in leaks.items():
            # Most of them: an unknown final value may match one of these by chance.
            for group in (odd, odd & ends.terminated):
                if 2 * (fits & group)[:-1].sum() > group[:-1].sum():
                    return self._finding(group, *wording(name, self._name, only_limits), name)
        self.unchecked_ends = int(unknown.sum())
        if (odd & ~unknown).any():
            message = f"At {end} the {self._name} take something from beyond it"
            return self._finding(odd & ~unknown, message, fix, "none")
        return None

    def _next_row_is_final(self) -> bool:
        """With next-step autoreset the row after an end holds its final observation, unrewarded."""
        after = self._rollout.rewards[moved(self._ends.ended, 1)]
        return bool(np.isnan(self._rollout.final_values).all() and not np.nan_to_num(after).any())

    def _time_limits(self) -> Finding | None:
        stopped = self._judged & self._ends.truncated & self._stops
        if not stopped.any():
            return None
        finals = self._rollout.final_values
        due = self._gamma * np.where(np.isnan(finals), self._rollout.values, finals)
        stopped &= np.abs(due) > self._tolerance
        if not stopped.any() or self._folded(stopped, due):
            return None
        return self.named(stopped, "truncation-as-termination", "warning")

    def _folded(self, limits: Flags, due: Floats) -> bool:
        """Whether the rewards at time limits look ordinary only once the bootstrap is taken out."""
        rewards = self._rollout.rewards
        ordinary = rewards[~self._ends.truncated & np.isfinite(rewards)]
        if not ordinary.size:
            return self._rollout.library_folds_time_limits
        raw = rewards[limits] - ordinary.mean()
        log_odds = (raw**2 - (raw - due[limits]) ** 2).sum() / (2 * ordinary.var() + 1e-12)
        return bool(log_odds > (-20 if self._rollout.library_folds_time_limits else 6))

    def _last_step(self) -> Finding | None:
        odd = np.zeros_like(self._judged)
        odd[-1] = np.isfinite(self._value[-1] + self._taken[-1]) & ~self._ends.ended[-1]
        odd &= ~self._continues
        if not (self._ends.last_known and self._ends.complete):
            # Any environment may have ended there unflagged, though hardly all at once.
            odd &= ~self._stops | (odd[-1].all() and odd[-1].size > 1 and self._ends.ended.any())
        if not odd.any():
            return None
        if self._stops[odd].all():
            return self.named(odd, "no-bootstrap", check=RETURNS)
        if self._took(self._gamma * self._rollout.values)[odd].all():
            return self.named(odd, "own-bootstrap", "warning", RETURNS)
        if self._took(self._rollout.values - self._rewards)[odd].all():
            return self.named(odd, "last-zero", check=RETURNS)
        message = _AT_LAST.format(name=self._name) + "do not follow from last_values"
        return self._finding(odd, message, _FROM_LAST, "none", check=RETURNS)

    def named(
        self, steps: Flags, mistake: str, severity: Severity = "error", check: Check = BOUNDARY
    ) -> Finding:
        """Returns the finding for a known mistake at these steps."""
        return self._finding(steps, *wording(mistake, self._name), mistake, severity, check)

    def _finding(
        self,
        steps: Flags,
        message: str,
        fix: str,
        formula: str,
        severity: Severity = "error",
        check: Check = BOUNDARY,
    ) -> Finding:
        t, n = np.argwhere(steps)[0].tolist()
        count = int(steps.sum())
        place = f"{count:,} steps, the first" if count > 1 else "1 step,"
        return check.finding(
            severity,
            f"{message} ({place} at step {t} of environment {n}).",
            fix,
            Where(step=t, index=(t, n)),
            {"formula": formula, "array": self._name, "steps": count},
        )
