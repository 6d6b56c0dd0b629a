"""`env.reset`: a seed that does not repeat a run, and what an episode leaves behind for the next.

Three stages look for it: a replay of the first run, a search of that run, and a planted NaN.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.core.findings import Finding, Severity, Where
from workbench.envs.checks import RESET
from workbench.envs.conventions import Autoreset, attribute
from workbench.inspecting.environments.recording import (
    MAX_REPEATED_STEPS,
    CheckedEnv,
    Inspection,
    Recorder,
    Work,
)
from workbench.inspecting.environments.traces import (
    Floats,
    Restarts,
    Trace,
    Trials,
    correlations,
    first_difference,
    restarts,
    with_finite_readings,
)

_ASSIGN = "In a reset, assign every part of the state afresh. Multiplying by 0 keeps a NaN."
_MOST_ARRAYS = 4  # that are given a NaN one at a time
_RESETS, _HISTORIES, _STAGES = 24, 3, 3
_LEAST_STEPS = 300  # for a kept step counter to bring a time limit forward
_BRIEF = 10  # steps of an episode that is cut short again and again
_SLIGHT = 0.02
"""Of a component's spread: what a few more steps may do to a curriculum that counts them."""


def check_replay(inspection: Inspection) -> Work[None]:
    """Repeats the first run with its seed, and looks for the cause if that differs."""
    trace, seed = inspection.trace, inspection.seed
    if inspection.checked.foreign.seeds_once:
        yield from _replay_in_a_new_one(inspection)
        return
    if not inspection.checked.foreign.can_seed:
        inspection.skip(RESET, "reset() takes no seed, so no run can be repeated")
        return
    again = yield from inspection.recorder.run(seed, min(len(trace.reward), MAX_REPEATED_STEPS))
    if not (difference := first_difference(trace, again)):
        return
    step, env, field, first, second = difference
    detail = f"at step {step:,}, {field} of environment {env} was {first:.8g} and then {second:.8g}"
    message = f"A seed does not reproduce a run: with the same actions, {detail}."
    fix = (
        "Pass the seed on, with super().reset(seed=seed), and draw from self.np_random alone, "
        "not from a global generator."
    )
    rounding = math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-9)
    if (new := inspection.make()) is not inspection.checked.env:
        fresh = Recorder(CheckedEnv(new), len(trace.reward))
        repeats = not first_difference(trace, (yield from fresh.run(seed, step + 1)))
        fresh.checked.close()
        if repeats:
            message = (
                "State survives a reset, or the seed is ignored: a new environment repeats "
                f"the first run, but a used one does not; {detail}."
            )
            fix, rounding = f"{_ASSIGN} Seed its generator there too.", False
            test = _CurriculumTest(inspection.make, trace, seed)
            inspection.has_curriculum = yield from test.is_curriculum(step + 1)
    if inspection.has_curriculum:
        message = (
            "It changes as it is used, in stages and in one direction, as with a curriculum. "
            f"So a seed repeats a run only in a new environment; {detail}."
        )
        fix = f"If that is meant, save that state with your checkpoints. If not: {_ASSIGN}"
    elif rounding:
        fix = "So small a difference is rounding, as from sums in no fixed order on a GPU."
    where = Where(step=step, index=(env,))
    severity: Severity = "warning" if rounding or inspection.has_curriculum else "error"
    inspection.findings.append(RESET.finding(severity, message, fix, where, {"field": field}))


def _replay_in_a_new_one(inspection: Inspection) -> Work[None]:
    """EnvPool takes its seed when it is made, and the factory may choose another each time."""
    trace, repeats = inspection.trace, False
    if inspection.owns_env:
        fresh = Recorder(CheckedEnv(inspection.make()), inspection.steps)
        steps = min(len(trace.reward), MAX_REPEATED_STEPS)
        repeats = not first_difference(trace, (yield from fresh.run(inspection.seed, steps)))
        fresh.checked.close()
    if not repeats:
        inspection.skip(RESET, "it takes its seed when it is made, and no new one repeated the run")


@np.errstate(all="ignore")
def check_leftovers(inspection: Inspection) -> None:
    """Looks in the first run for a NaN, state or a step counter that outlives its episode."""
    trace, mode = inspection.trace, inspection.autoreset
    if not mode:
        return
    again = restarts(trace, mode)
    if leftover := (
        _surviving_nan(again, trace.components)
        or _surviving_state(trace, inspection.trials, again, inspection.has_curriculum)
        or _surviving_clock(trace, mode)
    ):
        # It replaces the finding of a failed replay, which cannot name the part that survives.
        others = [finding for finding in inspection.findings if finding.code != RESET.code]
        inspection.findings, inspection.state_survives = [leftover, *others], True
        inspection.not_checked.pop(RESET.code, None)


def _surviving_nan(again: Restarts, components: list[str]) -> Finding | None:
    kept = ~np.isfinite(again.starts) & ~np.isfinite(again.lasts).all(-1, keepdims=True)
    if not kept.any():
        return None
    at, component = np.argwhere(kept)[0]
    return RESET.error(
        f"A non-finite value survives a reset: {components[component]} of environment "
        f"{again.envs[at]} is still {again.starts[at, component]} in the next episode.",
        _ASSIGN,
        Where(step=int(again.steps[at]), index=(int(again.envs[at]),)),
    )


def _surviving_state(
    trace: Trace, trials: Trials, again: Restarts, has_curriculum: bool
) -> Finding | None:
    """A curriculum moves starts and ends together, so with one only an exact copy counts."""
    sound = np.isfinite(again.starts).all(-1) & np.isfinite(again.lasts).all(-1)
    if sound.sum() < 5:
        return None
    # Each environment may have an origin of its own.
    origins = trials.starts.mean(0)[again.envs[sound]]
    starts, lasts = again.starts[sound] - origins, again.lasts[sound] - origins
    moves = (trace.after != trace.before)[trace.ordinary].any(0)
    # An outlier sways one measure, and ties the other. A few episodes prove only an exact copy.
    linear = np.abs(correlations(starts, lasts))
    strength = np.minimum(linear, np.abs(correlations(_ranks(starts), _ranks(lasts))))
    exact = (strength > 0.999) & (linear > 1 - 1e-6)
    follows = exact | ((strength > 0.3) & (strength * np.sqrt(len(starts)) > 5.5))
    # An environment that always starts alike has another fault, and its episodes end alike too.
    each = np.unique(again.envs[sound], return_index=True, return_inverse=True)
    follows &= (starts != starts[each[1][each[2]]]).any(0) | (len(each[0]) == len(starts))
    rich = np.array([len(np.unique(column)) >= 4 for column in again.lasts[sound].T])
    drifts = (trials.starts == trials.starts[0]).all((0, 1)) & (
        (np.abs(starts) > 1e-6).mean(0) > 0.5
    )
    survives = follows & rich & exact if has_curriculum else (follows & rich) | drifts
    kept = np.flatnonzero(moves & survives)
    if not len(kept):
        return None
    names = ", ".join(trace.components[component] for component in kept[:4])
    return RESET.error(
        f"State survives a reset: {names} at an episode's start depends on the episode before.",
        _ASSIGN,
        Where(step=int(again.steps[0]), index=(int(again.envs[0]),)),
        {"components": kept[:20].tolist()},
    )


def _ranks(rows: Floats) -> Floats:
    return np.column_stack([np.searchsorted(np.sort(c), c) for c in rows.T]).astype(np.float64)


def _surviving_clock(trace: Trace, mode: Autoreset) -> Finding | None:
    """Finds time limits that come at regular times, wherever the episodes began."""
    lengths, gaps, first = [], [], None
    latest_reset = np.maximum.accumulate(np.arange(len(trace.was_reset)) * trace.was_reset)
    for env in range(trace.ended.shape[1]):
        began = limited = 0
        for step in np.flatnonzero(trace.ended[:, env]).tolist():
            if trace.truncated[step, env]:
                lengths.append(step + 1 - max(began, int(latest_reset[step])))
                gaps.append(step + 1 - limited)
                limited, first = step + 1, first or (step, env)
            began = step + 1 + (mode == "next-step")
    regular = len(set(gaps)) <= 3 and len(set(lengths)) >= len(set(gaps)) + 2
    if not (first and regular):
        return None
    return RESET.error(
        f"The step counter survives a reset: time limits fall at fixed times, after "
        f"{min(lengths):,} to {max(lengths):,} steps of an episode.",
        "Set each environment's counter to 0 whenever it resets, also after a termination.",
        Where(step=first[0], index=(first[1],)),
    )


def check_planted_nan(inspection: Inspection) -> Work[None]:
    """Plants a NaN, as a diverged policy or physics would. The next episode must be finite."""
    recorder, mode, seed = inspection.recorder, inspection.autoreset, inspection.seed
    limits = np.flatnonzero(inspection.trace.truncated.any(1))
    steps = min(int(limits[0]) + 3, MAX_REPEATED_STEPS) if len(limits) else 20
    checked, before = recorder.checked, {}
    sensors = checked.observer.sensor_components()
    changing: dict[str, None] = {}

    def in_action(step: int, actions: Any) -> Any:
        return np.full_like(actions, np.nan) if step == 0 else actions

    def in_state(step: int, actions: Any, only: str | None = None) -> Any:
        """Plants it only in what a step changes, since constants need not be reset."""
        for name, array in _float_arrays(checked).items():
            if step == 0:
                before[name] = array * 1
            elif step == 1 and name in before and before[name].shape == array.shape:
                changed = array != before[name]
                if changed.any() and only in (None, name):
                    array[changed], changing[name] = np.nan, None
        return actions

    takes_floats = np.dtype(checked.foreign.action_space.dtype or object).kind == "f"
    plantings: list[tuple[str, Callable[[int, Any], Any]]] = [("its state", in_state)]
    if takes_floats:
        plantings.insert(0, ("one action", in_action))
    while plantings:
        place, plant = plantings.pop(0)
        try:
            spoilt = yield from recorder.run(seed, steps, plant)
            after = yield from recorder.run(seed, 3)
        except Exception:
            continue  # To refuse a NaN is fine.
        spoilt, after = (with_finite_readings(trace, sensors) for trace in (spoilt, after))
        finding = _surviving_nan(restarts(spoilt, mode), spoilt.components) if mode else None
        if not finding and not np.isfinite(after.after).all():
            part = after.components[np.argwhere(~np.isfinite(after.after))[0][2]]
            message = f"A NaN survives reset(): {part} is not finite in the next episode."
            finding = RESET.error(message, _ASSIGN)
        if finding:
            message = f"{finding.message} The check put that NaN in {place}."
            inspection.findings.append(replace(finding, message=message))
            return
        if plant is in_state and len(limits) and not spoilt.truncated.any() and len(changing) > 1:
            # One of the arrays is its clock, and with a NaN there no episode ends.
            names = list(changing)[:_MOST_ARRAYS]
            plantings += [(f"its {name}", partial(in_state, only=name)) for name in names]


def _float_arrays(checked: CheckedEnv) -> dict[str, Any]:
    """The environment's own attributes; for a vector, those with an entry for each environment."""
    env = attribute(checked.env, "base_env") or checked.env  # TorchRL's name for `unwrapped`
    attributes = getattr(getattr(env, "unwrapped", env), "__dict__", {})
    if isinstance(state := attributes.get("state"), Mapping):
        attributes = {**attributes, **state}
    return {
        name: array
        for name, array in attributes.items()
        if (isinstance(array, np.ndarray) and array.dtype.kind == "f")
        or (torch.is_tensor(array) and array.is_floating_point())
        if not checked.is_vector or checked.num_envs in array.shape
    }


class _CurriculumTest:
    """Experiments on new environments that tell a curriculum from state that a reset forgot.

    Either keeps a seed from repeating a run. A curriculum moves one way, in several stages or after
    many episodes, and an unfinished episode leaves it nothing. It also leaves a task to solve,
    which a supply that has run out does not.
    """

    def __init__(self, make: Callable[[], Any], first: Trace, seed: int) -> None:
        """`first` is the run of a new environment with `seed`."""
        self._make, self._first, self._seed = make, first, seed
        self._open: list[CheckedEnv] = []

    def is_curriculum(self, shows_within: int) -> Work[bool]:
        """A used environment is known to differ from a new one within `shows_within` steps."""
        try:
            return (
                (yield from self._moves_one_way(shows_within))
                and not (yield from self._runs_out(shows_within))
                and (yield from self._forgets_unfinished_episodes(shows_within))
                and (
                    (yield from self._has_stages(shows_within))
                    or (yield from self._takes_many_episodes(shows_within))
                )
            )
        finally:
            self._close()

    def _new(self) -> Recorder:
        self._close()
        self._open.append(CheckedEnv(self._make()))
        return Recorder(self._open[0], len(self._first.reward))

    def _close(self) -> None:
        while self._open:
            self._open.pop().close()

    def _moves_one_way(self, steps: int) -> Work[bool]:
        """A generator that the seed does not reach goes up and down from reset to reset."""
        recorder, runs = self._new(), []
        for _ in range(_RESETS):
            runs.append(_by_env((yield from recorder.run(self._seed, min(steps, 50)))))
        changes = np.diff(runs, axis=0)
        return not (np.minimum((changes > 0).sum(0), (changes < 0).sum(0)) > 2).any()

    def _runs_out(self, steps: int) -> Work[bool]:
        """Fuel that each step burns is a count of steps too. But once it is gone, the actions do
        nothing, or each episode ends at once.
        """
        used = self._new()
        yield from used.run(self._seed, len(self._first.reward))
        yield from used.run(self._seed, steps)
        run = yield from used.run(self._seed, 2 * _BRIEF)
        if run.ended[0].all() and not self._first.ended[0].any():
            return True
        if first_difference(run, (yield from self._with_other_actions(used))):
            return False
        new = yield from self._with_other_actions(self._new())
        return first_difference(self._first, new) is not None

    def _with_other_actions(self, recorder: Recorder) -> Work[Trace]:
        return recorder.run(self._seed, 2 * _BRIEF, lambda *_: recorder.checked.random_actions())

    def _forgets_unfinished_episodes(self, shows_within: int) -> Work[bool]:
        steps = max(shows_within, min(len(self._first.reward), _LEAST_STEPS))
        lengths = {}
        for seed in range(self._seed + 1000, self._seed + 1000 * (_HISTORIES + 1), 1000):
            ended = (yield from self._new().run(seed, steps)).ended.any(1)
            lengths[seed] = int(ended.argmax()) if ended.any() else steps
        longest, common = max(lengths, key=lengths.__getitem__), min(lengths.values())
        if not common:
            return False
        # A curriculum may count the steps, but what happened in them must not matter.
        first = yield from self._after(longest, common, steps)
        for seed in lengths.keys() - {longest}:
            if first_difference(first, (yield from self._after(seed, common, steps))):
                return False
        untouched = yield from self._after(longest, 0, steps)
        touched = yield from self._after(longest, lengths[longest], steps)
        if not self._hardly_differ(untouched, touched):
            return False
        # Nor must it add up over many episodes, as fuel does that shows only when it is gone.
        length, steps = min(common, _BRIEF), max(shows_within, _BRIEF)
        runs = yield from self._after_each(longest, length, steps)
        for seed in lengths.keys() - {longest}:
            others = yield from self._after_each(seed, length, steps)
            if any(map(first_difference, runs, others)):
                return False
        return True

    def _after_each(self, seed: int, length: int, steps: int) -> Work[list[Trace]]:
        """A new environment's runs, each after one more repeat of the same unfinished episode."""
        recorder, runs = self._new(), []
        for _ in range(1 + 2 * len(self._first.reward) // (length + steps)):
            if (yield from recorder.run(seed, length)).ended.any():
                break  # A later stage has let it finish.
            runs.append((yield from recorder.run(self._seed, steps)))
        return runs

    def _after(self, seed: int, length: int, steps: int) -> Work[Trace]:
        """A new environment's run, after so many steps of another."""
        recorder = self._new()
        if length:
            yield from recorder.run(seed, length)
        else:
            recorder.checked.reset(seed)
        return (yield from recorder.run(self._seed, steps))

    def _hardly_differ(self, one: Trace, other: Trace) -> bool:
        if not (difference := first_difference(one, other)):
            return True
        step, env, field, ours, theirs = difference
        if field in ("terminated", "truncated"):
            return False
        if step and other.ended[step - 1 : step + 1, env].any():
            return True  # A later episode starts otherwise: the next stage has come sooner.
        trace = self._first
        seen = (
            trace.reward if field == "reward" else trace.after[..., trace.components.index(field)]
        )
        return bool(abs(ours - theirs) <= _SLIGHT * np.std(seen[np.isfinite(seen)]))

    def _has_stages(self, steps: int) -> Work[bool]:
        """Whether it has three stages or more. A flag that is never cleared makes only two."""
        recorder, total = self._new(), len(self._first.reward)
        runs = [_by_env((yield from recorder.run(self._seed, steps)))]
        for share in (64, 32, 16, 8, 8, 4, 4, 2, 2, 1, 1):
            yield from recorder.run(self._seed + len(runs), max(1, total // share))
            runs.append(_by_env((yield from recorder.run(self._seed, steps))))
            if any(len(np.unique(env, axis=0)) >= _STAGES for env in np.stack(runs, 1)):
                return True
        return False

    def _takes_many_episodes(self, steps: int) -> Work[bool]:
        """Whether the second stage takes several episodes, as a forgotten flag does not."""
        total, ended = len(self._first.reward), self._first.ended
        length = int(np.clip(ended.size // max(1, ended.sum()), 1, total))
        recorder = self._new()
        for seed in range(self._seed + 1, self._seed + 2 + 3 * total // (length + steps)):
            if (yield from self._changes(recorder, seed, length, steps)):
                return not (yield from self._changes(self._new(), seed, length, steps))
        return False

    def _changes(self, recorder: Recorder, seed: int, length: int, steps: int) -> Work[bool]:
        """Whether the first run no longer repeats, after about an episode of another."""
        before = yield from recorder.run(self._seed, steps)
        yield from recorder.run(seed, length)
        after = yield from recorder.run(self._seed, steps)
        return any(first_difference(self._first, run) for run in (before, after))


def _by_env(trace: Trace) -> Any:
    """[envs, numbers]: a run's start and its last step."""
    last = (trace.reward[-1], trace.terminated[-1], trace.truncated[-1])
    return np.nan_to_num(np.column_stack([trace.before[0], trace.after[-1], *last]), posinf=-1)
