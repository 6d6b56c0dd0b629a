"""`env.partial-reset`: resetting some environments of a vector must start those, and only those.

Each trial plays one seed three times: straight through, with a partial reset in mid-episode, and
with that reset after other actions. The first two must agree in the environments that were left
alone, and the last two in those that were reset.

A reset draws random numbers, which would change the others' noise. So the generators are put back
before each step. Where that is impossible, only a difference that is too large for noise counts.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from workbench.core.common_checks import INF, NAN
from workbench.core.findings import Severity, Where
from workbench.envs.checks import PARTIAL_RESET
from workbench.envs.foreign import layer_that_resets_some
from workbench.envs.masks import Flags
from workbench.inspecting.environments.generators import Generators
from workbench.inspecting.environments.recording import (
    MAX_REPEATED_STEPS,
    CheckedEnv,
    Inspection,
    Step,
    Work,
)
from workbench.inspecting.environments.traces import Floats
from workbench.samplers.loading import describe

_TRIALS, _STEPS_BEFORE, _STEPS_AFTER, _STARTS = 4, 5, 6, 16
_SEEDS_APART = 100_003  # Gymnasium seeds environment i with seed + i.
_ONLY_THOSE = "Index every write of a reset with the environments that it was asked for."
_ALL_OF_IT = "Do all that a full reset does, for just those environments."


class _CannotCheckError(Exception):
    """Its message says why, in words that can follow a code."""


class _Sign(NamedTuple):
    """One trial's evidence of a fault."""

    kind: str
    message: str
    env: int
    severity: Severity = "error"


@dataclass
class _Run:
    """One play of a seed. Times count from the moment of the partial reset."""

    first: Floats
    last: Floats
    """The observations just before that moment."""
    ages: Any
    """Steps since each environment's start; −1 if it has ended and waits for a reset."""
    largest_move: Floats
    """Of each component in one ordinary step."""
    now: Floats | None = None
    """What the partial reset returned."""
    drew: bool = False
    """Whether it drew from a generator that was found."""
    steps: list[Step] = field(default_factory=list)
    states: dict[Any, list[Any]] = field(default_factory=dict)
    """Of the generators, at the "start", and before and after the "reset" and each step."""
    limits: Any = None
    """The step at which each environment was truncated; −1 if it was not, or terminated first."""


def check_partial_resets(inspection: Inspection) -> Work[None]:
    inspection.data["partial_resets"] = False
    if not inspection.trace.components:
        return
    test = _Test(inspection)
    try:
        with np.errstate(all="ignore"):
            is_offered = test.is_offered()
        if not is_offered:
            if inspection.checked.autoreset == "disabled":
                raise _CannotCheckError("it does not reset by itself, and only resets as a whole")
            return
        if inspection.has_error(NAN, INF):
            raise _CannotCheckError("its values are not all finite")
        try:
            sign = yield from test.run()
        except Exception:
            if test.restarts_ended:
                raise
            test.restarts_ended = True
            sign = yield from test.run()
    except _CannotCheckError as reason:
        inspection.skip(PARTIAL_RESET, str(reason))
        return
    finally:
        test.close()
    inspection.data["partial_resets"] = True
    if sign:
        fix = _ALL_OF_IT if sign.kind.startswith("stale") else _ONLY_THOSE
        where = Where(index=(sign.env,))
        finding = PARTIAL_RESET.finding(
            sign.severity, sign.message, fix, where, {"kind": sign.kind}
        )
        inspection.findings.append(finding)


class _Test:
    """The trials of one environment, made on its outermost layer that takes a partial reset."""

    def __init__(self, inspection: Inspection) -> None:
        self._inspection = inspection
        self._made: CheckedEnv | None = None
        self._checked = CheckedEnv(layer_that_resets_some(inspection.checked.env))
        foreign, trace = self._checked.foreign, inspection.trace
        self._needs_twins = inspection.owns_env and foreign.seeds_once
        episode = trace.ended.size // max(1, trace.ended.sum())
        self._before = int(np.clip(episode // 2, 1, _STEPS_BEFORE))
        may_truncate = trace.truncated.any() or self._checked.autoreset == "disabled"
        self._longest = min(len(trace.reward), MAX_REPEATED_STEPS) if may_truncate else 0
        self._is_unsure = self._is_random = False
        self.restarts_ended = foreign.holds_singles or foreign.autoreset != "disabled"
        """If not, ended environments are stepped on, so that no other partial reset interferes."""

    def close(self) -> None:
        if self._made is not None:
            self._made.close()

    def is_offered(self) -> bool:
        """Gymnasium's `options` may just be ignored, which resets every environment."""
        checked, foreign = self._checked, self._checked.foreign
        if not foreign.can_reset_some:
            return False
        for trial in range(_TRIALS):
            checked.seed_actions(trial)
            checked.reset(trial)
            step, which = checked.step(checked.random_actions()), self._chosen(trial)
            try:
                now = self._reset_some(which)
            except _CannotCheckError:
                if foreign.has_read_mask:
                    raise
                return False
            if now is None or foreign.has_read_mask:
                break
            if not np.array_equal(_differs(now, step.obs).any(1), which):
                return False
        return True

    def run(self) -> Work[_Sign | None]:
        """A fault must show in all trials but one. Only the first waits for the time limits."""
        fixed, are_unique = self._survey_starts()
        seen: set[bytes] = set()
        signs: list[_Sign] = []
        for trial in range(_TRIALS):
            seed, which = self._inspection.seed + _SEEDS_APART * trial, self._chosen(trial)
            steps = max(_STEPS_AFTER, 0 if trial else self._longest)
            straight = yield from self._play(seed, seed, None, steps)
            reset = yield from self._play(seed, seed, which, steps, straight.states)
            if _differs(straight.last, reset.last).any():
                raise _CannotCheckError("a run cannot be repeated, to compare it with and without")
            other = yield from self._play(seed, seed + 1, which, _STEPS_AFTER, reset.states)
            with np.errstate(all="ignore"):
                signs += self._disturbed(straight, reset, ~which)
                signs += self._stale(reset, other, which, fixed)
            signs += yield from self._misreported(seed, reset, which)
            if are_unique:
                signs += _repeated(reset, which, set() if self._needs_twins else seen)
            if not trial and (clock := _clock(straight, reset, which)):
                signs += [clock] * _TRIALS
        counts = Counter(sign.kind for sign in signs)
        proven = [sign for sign in signs if counts[sign.kind] >= _TRIALS - 1]
        if not proven and self._is_unsure:
            raise _CannotCheckError("its environments share a generator that cannot be held still")
        return min(proven, key=lambda sign: sign.severity != "error", default=None)

    def _survey_starts(self) -> tuple[Floats, bool]:
        """Returns the values that every full reset gives, with NaN for the other components, and
        whether no two starts were alike.
        """
        first = self._checked.reset(0)
        varies, distinct = np.zeros(first.shape, bool), set()
        for number in range(1, _STARTS + 1):
            starts = self._checked.reset(_SEEDS_APART * number)
            varies |= starts != first
            distinct |= {hash(row.tobytes()) for row in starts}
        self._is_random = bool(varies.any())
        fixed = np.where((varies | (first != first[0])).any(0), np.nan, first[0])
        return fixed, len(distinct) == _STARTS * len(first)

    def _chosen(self, trial: int) -> Flags:
        """Never the first, which an index that is taken for a mask, or the reverse, would hit."""
        count = self._checked.num_envs
        which = np.zeros(count, bool)
        rng = np.random.default_rng(trial)
        which[rng.choice(np.arange(1, count), max(1, count // 3), replace=False)] = True
        return which

    def _reset_some(self, which: Flags) -> Floats | None:
        try:
            return self._checked.reset_some(which)
        except Exception as error:
            raise _CannotCheckError(f"a partial reset raised {describe(error)}") from error

    def _play(
        self, seed: int, history: int, which: Flags | None, steps: int, held: Any = None
    ) -> Work[_Run]:
        """`history` seeds the first actions, and `held` has the generators' states to go by."""
        if self._needs_twins:
            self.close()
            self._made = CheckedEnv(self._inspection.make())
            self._checked = CheckedEnv(layer_that_resets_some(self._made.env))
        checked, held = self._checked, held or {}
        states: dict[Any, list[Any]] = {}

        def hold(moment: Any) -> None:
            if len(held.get(moment, ())) == len(generators):
                generators.restore(held[moment])
            states[moment] = generators.states()

        if not checked.foreign.can_seed:
            generators = Generators(checked.env)
            hold("start")
        run = yield from self._begin(seed, history)
        generators, run.states = Generators(checked.env), states  # A seed may have made new ones.
        hold("reset")
        if which is not None:
            run.now = self._reset_some(which)
            run.states["reset", "after"] = generators.states()
            run.drew = run.states["reset", "after"] != run.states["reset"]
        checked.seed_actions(seed + 2)
        goes_on, run.limits = np.ones(checked.num_envs, bool), np.full(checked.num_envs, -1)
        for number in range(steps):
            if number < _STEPS_AFTER:
                hold(number)
            step = checked.step(checked.random_actions())
            if number < _STEPS_AFTER:
                run.steps.append(step)
                run.states[number, "after"] = generators.states()
            run.limits[goes_on & step.truncated & ~step.terminated] = number
            goes_on &= ~step.ended
            if not goes_on.any():
                break
            self._restart_ended(step)
            yield 0.5
        return run

    def _begin(self, seed: int, history: int) -> Work[_Run]:
        checked = self._checked
        checked.seed_actions(history)
        first = last = checked.reset(seed)
        ages, largest = np.zeros(checked.num_envs, int), np.zeros(last.shape[1])
        for _ in range(self._before):
            step = checked.step(checked.random_actions())
            with np.errstate(all="ignore"):
                moves = np.abs(step.obs - last)[~step.ended & (ages >= 0)]
            largest = np.fmax(largest, np.nan_to_num(moves).max(0, initial=0))
            waits = checked.autoreset == "next-step" or not self.restarts_ended
            is_over = step.ended | ((ages < 0) & (not self.restarts_ended))
            ages = np.where(is_over, -waits, ages + 1)
            last = self._restart_ended(step)
            yield 0.5
        return _Run(first, last, ages, largest)

    def _restart_ended(self, step: Step) -> Floats:
        if not (self._checked.autoreset == "disabled" and self.restarts_ended and step.ended.any()):
            return step.obs
        fresh = self._reset_some(step.ended)
        return step.obs if fresh is None else np.where(step.ended[:, None], fresh, step.obs)

    def _has_hidden_generator(self, reset: _Run) -> bool:
        return self._is_random and not reset.drew

    def _disturbed(self, straight: _Run, reset: _Run, others: Flags) -> list[_Sign]:
        found = self._first_difference(straight, reset, others & (reset.ages >= 0))
        if not found:
            return []
        words, env, is_explained, is_leap = found
        if not is_leap and (is_explained or self._has_hidden_generator(reset)):
            self._is_unsure |= not is_explained
            return []
        message = f"Resetting some environments changes the others: {words} without that reset."
        return [_Sign("disturbed", message, env)]

    def _stale(self, reset: _Run, other: _Run, which: Flags, fixed: Floats) -> list[_Sign]:
        """`fixed` has the components in which all starts agree, and NaN for the others."""
        if reset.now is None or other.now is None or self._inspection.has_curriculum:
            return []
        env, name = int(which.argmax()), self._checked.observer.component
        opening = "An environment does not start afresh when only some are reset:"
        kept = ((reset.now == reset.last) & (other.now == other.last))[which].all(0)
        kept &= _differs(reset.last, other.last)[which].any(0)
        unlike = (_differs(reset.now, fixed) & ~np.isnan(fixed))[which].mean(0) > 0.5
        signs = [
            _Sign(
                f"stale {name(column)}",
                f"{opening} {name(column)} of environment {env} is {reset.now[env, column]:.6g}, "
                + ("as it was before." if kept[column] else f"and not {fixed[column]:.6g}."),
                env,
            )
            for column in np.flatnonzero(kept | unlike)[:64].tolist()
        ]
        rows = which & (reset.ages == other.ages)
        words = "after one history, and {:.6g} after another"
        if (differs := _differs(reset.now, other.now) & rows[:, None]).any():
            if not self._has_hidden_generator(reset):
                env, column = np.argwhere(differs)[0].tolist()
                values = reset.now[env, column], other.now[env, column]
                message = f"{name(column)} of environment {env} starts at {values[0]:.6g}"
                signs.append(_Sign("stale", f"{opening} {message} {words.format(values[1])}.", env))
        elif (found := self._first_difference(other, reset, rows)) and not found[2]:
            signs.append(_Sign("stale", f"{opening} {found[0]} after another history.", found[1]))
        return signs

    def _misreported(self, seed: int, reset: _Run, which: Flags) -> Work[list[_Sign]]:
        """Judges what the reset itself returned for the others. Fresh noise there is fine."""
        if reset.now is None or not (changed := _differs(reset.now, reset.last)[~which]).any():
            return []
        shifted = reset.states | {"reset": reset.states["reset", "after"]}
        again = yield from self._play(seed, seed, which, 0, shifted)
        with np.errstate(all="ignore"):
            leaps = (np.abs(reset.now - reset.last) > 4 * reset.largest_move)[~which] & changed
        is_noise = _differs(again.now, reset.now)[~which].any(0) | self._has_hidden_generator(reset)
        if not (changed := leaps if leaps.any() else changed & ~is_noise).any():
            return []
        row, column = np.argwhere(changed)[0].tolist()
        env = int(np.flatnonzero(~which)[row])
        message = (
            "Resetting some environments changes what is returned for the others: "
            f"{self._checked.observer.component(column)} of environment {env} goes from "
            f"{reset.last[env, column]:.6g} to {reset.now[env, column]:.6g}."
        )
        return [_Sign("misreported", message, env, "error" if leaps.any() else "warning")]

    def _first_difference(
        self, one: _Run, other: _Run, rows: Flags
    ) -> tuple[str, int, bool, bool] | None:
        """Until each episode's end. Returns words, the environment, whether the two runs drew
        different amounts of random numbers, and whether the difference is too large for noise.
        """
        is_explained = False
        for number, (a, b) in enumerate(zip(one.steps, other.steps, strict=False)):
            is_explained |= one.states[number, "after"] != other.states[number, "after"]
            shown = ~(a.ended | b.ended)[:, None] | (self._checked.autoreset != "same-step")
            first, second = (
                np.column_stack([np.where(shown, step.obs, 0), step.reward, step.ended])
                for step in (a, b)
            )
            if (differs := _differs(first, second) & rows[:, None]).any():
                moves = np.append(one.largest_move, [np.inf, np.inf])
                leaps = differs & (np.abs(first - second) > 4 * moves) & (moves > 0) & (not number)
                env, column = np.argwhere(leaps if leaps.any() else differs)[0].tolist()
                name = {len(moves) - 2: "the reward", len(moves) - 1: "the end flag"}.get(column)
                words = (
                    f"{number + 1} step{'s' * bool(number)} later, "
                    f"{name or self._checked.observer.component(column)} of environment {env} is "
                    f"{second[env, column]:.6g}, but {first[env, column]:.6g}"
                )
                return words, env, is_explained, bool(leaps.any())
            rows = rows & ~a.ended
        return None


def _repeated(reset: _Run, which: Flags, seen: set[bytes]) -> list[_Sign]:
    """Finds a start that is no new draw. `seen` gains those of this trial."""
    if reset.now is None:
        return []
    seen |= {row.tobytes() for row in reset.first}
    repeats = []
    for env in np.flatnonzero(which).tolist():
        repeats += [env] * (reset.now[env].tobytes() in seen)
        seen.add(reset.now[env].tobytes())
    message = (
        "When only some are reset, environment {} gets a start that has been drawn before, though "
        "full resets never repeat one."
    )
    return [_Sign("stale start", message.format(env), env) for env in repeats[:1]]


def _clock(straight: _Run, reset: _Run, which: Flags) -> _Sign | None:
    """Compares when the time limits fall, which is all that shows of a hidden step counter."""
    known = (straight.limits >= 0) & (reset.limits >= 0) & (reset.ages > 0)
    delays = reset.limits - straight.limits
    if (rows := known & ~which).any() and (delays == reset.ages)[rows].all():
        env = int(rows.argmax())
        message = (
            "Resetting some environments restarts the step counters of the others: the time limit "
            f"of environment {env} comes {delays[env]:,} steps late."
        )
        return _Sign("clock", message, env)
    if (rows := known & which).any() and not delays[rows].any():
        env = int(rows.argmax())
        message = (
            "An environment keeps its step counter when only some are reset: the time limit of "
            f"environment {env} comes when it would have without that reset."
        )
        return _Sign("stale clock", message, env)
    return None


def _differs(one: Any, other: Any) -> Any:
    """Beyond rounding, which may depend on how many environments are computed together."""
    return ~np.isclose(one, other, 1e-5, 1e-7, equal_nan=True)
