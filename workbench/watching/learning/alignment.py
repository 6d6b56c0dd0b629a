"""Whether the actions and rewards in a batch are those of the transitions that its rows are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.watching.learning.accusing import beside_the_log, correlation
from workbench.watching.learning.blame import nearest
from workbench.watching.learning.graph import Floats
from workbench.watching.learning.log import Flags, Indices, Log, Pairs
from workbench.watching.learning.steps import End

FEWEST_ROWS = 24
_FEWEST_WRONG = 10
_OFFSETS = {-1: "of the step before", 1: "of the step after"}


@dataclass
class Misfit:
    """One part of the rows is not what the log has for them."""

    slip: str
    whose: str
    """Where it is from, as in "of the step before"."""
    wrong: Flags
    judged: int
    theirs: Floats
    logged: Floats
    offset: int = 0

    @property
    def extent(self) -> str:
        return f"{self.wrong.sum():,} of {self.judged:,} rows"

    @property
    def words(self) -> str:
        return f"that {self.whose}" if self.whose.startswith("of ") else self.whose

    def evidence(self, log: Log, pairs: Pairs, what: str) -> dict[str, Any]:
        wrong = self.wrong
        rows = beside_the_log(log, pairs.one()[wrong], what, self.theirs[wrong], self.logged[wrong])
        return rows | {"wrong": int(wrong.sum()), "judged": self.judged}


def logged(log: Log, pairs: Pairs, column: Callable[[Indices], Any], by: int = 0) -> Floats:
    """For each row, the logged number `by` steps later; NaN unless all its transitions agree."""
    at = log.step_from(pairs.at, by)
    return pairs.agreed(np.where(at >= 0, column(at), np.nan))


def agreeing(log: Log, pairs: Pairs, actions: Floats) -> Pairs:
    """Those transitions whose action is the row's, exactly."""
    return pairs.where(np.isclose(log.transitions["action"][pairs.at, 0], actions[pairs.rows]))


def real(log: Log, pairs: Pairs) -> Pairs:
    return pairs.where(log.ends(pairs.at) != End.RESET)


def discrete_misfit(log: Log, pairs: Pairs, columns: Floats, width: int) -> Misfit | bool:
    """Compares the trained columns with the actions taken. True if they fit; False if unclear."""
    judged = pairs.found & np.isfinite(columns)
    if judged.sum() < FEWEST_ROWS:
        return False
    wrong = judged & ~agreeing(log, pairs, columns).found
    if wrong.sum() <= 0.02 * judged.sum():
        return True
    table = log.transitions["action"]
    taken = logged(log, pairs, lambda at: table[at, 0])
    # The script may look its actions up in a table, or have a head for each part of one.
    for part in np.flatnonzero(np.isfinite(table[pairs.at[0]])):
        its = logged(log, pairs, lambda at, part=part: table[at, part])  # type: ignore[misc]
        known = judged & np.isfinite(its)
        if known.sum() >= FEWEST_ROWS and _is_lookup(columns[known], its[known]):
            return True
    seen = table[pairs.at]
    is_index = np.isin(seen[:, 0], np.arange(width)).all() and np.isnan(seen[:, 1]).all()
    if not is_index or wrong.sum() < max(_FEWEST_WRONG, 0.1 * judged.sum()):
        return False
    for offset, whose in _OFFSETS.items():
        other = logged(log, pairs, lambda at: table[at, 0], offset)
        telling = wrong & np.isfinite(other)
        known = judged & np.isfinite(other)
        if telling.sum() >= _FEWEST_WRONG and (other == columns)[known].mean() >= 0.88:
            return Misfit("shifted", whose, wrong, int(judged.sum()), columns, taken, offset)
    return Misfit("other-action", "another one", wrong, int(judged.sum()), columns, taken)


def _is_lookup(columns: Floats, actions: Floats) -> bool:
    """Whether each column always stands for the same action, and not all for one."""
    meanings = np.unique(np.stack([columns, actions], 1), axis=0)
    return len(meanings) == len(np.unique(columns)) and len(np.unique(actions)) > 1


def is_monotone(one: Floats, other: Floats) -> bool:
    """Whether one never falls as the other rises, as after a scale, a clip or a tanh."""
    known = np.isfinite(one) & np.isfinite(other)
    if known.sum() < FEWEST_ROWS // 2 or min(len(np.unique(x[known])) for x in (one, other)) < 8:
        return False
    ordered = other[known][np.lexsort((other[known], one[known]))]
    return bool((np.diff(ordered) >= -1e-5 * np.abs(ordered).max()).mean() >= 0.93)


def continuous_misfit(log: Log, pairs: Pairs, actions: Floats) -> Misfit | bool:
    """Compares the first number of each trained action with that of the action taken."""
    table = log.transitions["action"]
    taken = logged(log, pairs, lambda at: table[at, 0])
    judged = np.isfinite(taken) & np.isfinite(actions)
    if len(np.unique(taken[judged])) < FEWEST_ROWS:
        return False
    if is_monotone(taken, actions) or is_monotone(taken, -actions):
        return True
    wrong = judged & ~np.isclose(taken, actions, atol=1e-6)
    count = int(judged.sum())
    if wrong.sum() < 0.5 * count:
        return False
    for offset, whose in _OFFSETS.items():
        if is_monotone(logged(log, pairs, lambda at: table[at, 0], offset), actions):
            return Misfit("shifted", whose, wrong, count, actions, taken, offset)
    scale = np.nanmax(np.abs(taken)) / max(np.nanmax(np.abs(actions)), 1e-9)
    for factor in {1.0, round(float(scale), 1)}:
        if are_among(actions[wrong] * factor, table[:, 0]):
            return Misfit("other-rows", "of other rows", wrong, count, actions, taken)
    for answers in log.transitions["answers"].T:
        answer = logged(log, pairs, answers.__getitem__)
        if is_monotone(answer, np.where(judged, actions, np.nan)):
            whose = "the network's output, without the noise that was added to it"
            return Misfit("noiseless", whose, wrong, count, actions, taken)
        if (
            is_monotone(answer, np.where(judged, taken, np.nan))
            and abs(correlation(taken, actions)) < 0.99
        ):
            whose = "a draw that was not played: the environment got the network's output itself"
            return Misfit("not-played", whose, wrong, count, actions, taken)
    return False


def computed_afresh(log: Log, pairs: Pairs, actions: Floats) -> Misfit | bool:
    """For actions that a network has just given. It may only be encoding those that were taken."""
    taken = logged(log, pairs, lambda at: log.transitions["action"][at, 0])
    judged = np.isfinite(taken) & np.isfinite(actions)
    if judged.sum() < FEWEST_ROWS or abs(correlation(taken, actions)) > 0.99:
        return False
    return Misfit("computed", "what a network gives now", judged, int(judged.sum()), actions, taken)


def are_among(values: Floats, pool: Any, least: float = 0.5, rounding: float = 2e-7) -> bool:
    """Whether that share of them is in the pool, beyond chance. A clip may have
    changed the rest.
    """
    values = np.unique(values[np.isfinite(values)])
    if len(values) < _FEWEST_WRONG:
        return False
    ordered, slack = np.sort(pool[np.isfinite(pool)].astype(float)), rounding * np.abs(values).max()
    hits, by_chance = ((nearest(ordered, values + by, slack) >= 0).mean() for by in (0, 9 * slack))
    return bool(hits >= least + by_chance)


@dataclass(frozen=True)
class RewardForm:
    """How the script's rewards follow from the logged ones."""

    scale: float | None
    """None if they only rise and fall together, or if all rewards were 0."""
    words: str
    sign: int


def affine_fit(logged_rewards: Floats, theirs: Floats) -> tuple[float, float] | None:
    """The factor and the offset that give nearly all of theirs, to rounding error."""
    known = np.isfinite(logged_rewards) & np.isfinite(theirs)
    x, y = logged_rewards[known], theirs[known]
    if len(x) < 4 or not x.any():
        return None
    slack = 1e-4 * np.abs(y).max() + 1e-7
    paid = x != 0
    fits = [(float(np.median(y[paid] / x[paid])), 0.0)]
    if len(np.unique(x)) > 1:
        fits.append(tuple(np.polyfit(x, y, 1).tolist()))
    for scale, offset in fits:
        missed = np.abs(scale * x + offset - y) > slack
        if scale and missed.mean() <= 0.02 and missed[paid].mean() <= 0.02:
            return scale, offset * (abs(offset) > slack)
    return None


def reward_form(log: Log, pairs: Pairs, theirs: Floats) -> RewardForm | Misfit | None:
    """None if they are the script's own, as with a bonus, a running normaliser or relabelling."""
    rewards = log.transitions["reward"]
    paid = logged(log, pairs, rewards.__getitem__)
    judged = np.isfinite(paid) & np.isfinite(theirs)
    if judged.any() and not paid[judged].any() and not theirs[judged].any():
        return RewardForm(None, "reward", 1)
    if fit := affine_fit(paid, theirs):
        added = f" {'+' if fit[1] > 0 else '−'} {abs(fit[1]):.4g}" if fit[1] else ""
        return RewardForm(fit[0], f"{fit[0]:.4g} × reward{added}", int(np.sign(fit[0])))
    for form, words in (
        (paid.clip(-1, 1), "reward clipped to ±1"),
        (np.sign(paid), "sign(reward)"),
    ):
        if affine_fit(form, theirs) == (1, 0):
            return RewardForm(1.0, words, 1)
    wrong, count = judged & ~np.isclose(paid, theirs, rtol=1e-4, atol=1e-7), int(judged.sum())
    if count < FEWEST_ROWS:
        return None
    for offset, whose in _OFFSETS.items():
        other = logged(log, pairs, rewards.__getitem__, offset)
        # What a script stores across an episode's end tells nothing.
        edge = logged(log, pairs, log.ends, min(offset, 0)) != End.NONE
        if (judged & ~edge & (other != paid) & np.isfinite(other)).sum() >= 6 and affine_fit(
            np.where(edge, np.nan, other), theirs
        ):
            return Misfit("shifted", whose, wrong, count, theirs, paid, offset)
    if wrong.sum() >= 0.5 * count and are_among(theirs[wrong], rewards, 0.85):
        return Misfit("other-rows", "of other rows", wrong, count, theirs, paid)
    if abs(agreement := correlation(paid, theirs)) > 0.8:
        sign = int(np.sign(agreement))
        return RewardForm(None, f"a {'cost' if sign < 0 else 'reward'} of the script's own", sign)
    return None
