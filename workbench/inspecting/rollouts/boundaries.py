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
        `value-crosses`, `sum-crosses`, `terminal-bootstrap`, `false-ends`, `mask-cuts`,
        `padding-leaks`. Warnings: `truncation-as-termination`, `unflagged-ends`.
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
        self._taken = advantages - rollout.rewards * using.reward_scale + rollout.values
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
                return self._finding(
                    broken,
                    f"The end flags are used one step {when}: the {self._name} are cut at the "
                    "step beside each episode's last, so credit crosses the real end",
                    "Mask step t with the flag that step t itself returned. Flags stored with "
                    "the next observation mark starts, and need index t+1.",
                    f"flags-{when}",
                )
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
            message = f"The {self._name} are cut where no episode ended"
            fix = "Check that the mask is built from this rollout's flags, for each environment."
            return self._finding(broken, message, fix, "false-ends")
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
            "flags-ignored": (self._continues, "its flag is ignored"),
            "value-crosses": (
                self._took(self._value),
                "it bootstraps from the value of the next episode's first observation",
            ),
            "sum-crosses": (
                self._took(self._carry) | self._took(finals + self._carry),
                "the sum runs on into the next episode's advantages",
            ),
            "terminal-bootstrap": (self._bootstraps, "a termination is bootstrapped"),
        }
        unknown = odd & ~ends.terminated & np.isnan(finals)
        for name, (fits, how) in leaks.items():
            # Most of them: an unknown final value may match one of these by chance.
            for group in (odd, odd & ends.terminated):
                if 2 * (fits & group)[:-1].sum() > group[:-1].sum():
                    return self._finding(group, f"Credit crosses {end}: {how}", fix, name)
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
        return self._finding(
            stopped,
            "Truncation is treated as termination: credit stops at a time limit, so the critic "
            "learns that the state there is worth nothing",
            f"{_BOOTSTRAP} If the time limit is part of the task, this is right as it is.",
            "truncation-as-termination",
            "warning",
        )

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
        how, name = "do not follow from last_values", "none"
        if self._stops[odd].all():
            how, name = "take nothing from last_values, as if every episode ended", "no-bootstrap"
        elif self._took(self._gamma * self._rollout.values)[odd].all():
            how, name = "bootstrap from that step's own value, not last_values", "own-bootstrap"
        return self._finding(
            odd,
            f"At the rollout's last step the {self._name} {how}",
            "Start the backward loop from the value of the observation after the last step.",
            name,
            "warning" if name == "own-bootstrap" else "error",
            RETURNS,
        )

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
