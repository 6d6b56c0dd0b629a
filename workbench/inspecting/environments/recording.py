"""Stepping an environment under check, and what the checks share of it."""

import time
from collections.abc import Callable, Generator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector.utils import batch_space

from workbench.auditing.subjects.hosted.host import Host
from workbench.core.checks import Check
from workbench.core.findings import Finding, by_severity
from workbench.envs.checks import ALIASED, AUTORESET, DUPLICATE, EMPTY_MASK, RESET, SPACE
from workbench.envs.conventions import Autoreset
from workbench.envs.foreign import ForeignEnv
from workbench.envs.masks import Flags, allowed_actions, merged_masks
from workbench.envs.opening import factory_for, named_factory
from workbench.envs.roles import map_leaves
from workbench.formats.stored import Array
from workbench.inspecting.environments.outputs import Observer
from workbench.inspecting.environments.traces import (
    Floats,
    Trace,
    Trials,
    fewest_ends,
    finite_readings,
    with_finite_readings,
)
from workbench.inspecting.settings import EnvSettings

Result = TypeVar("Result")
Work = Generator[float, None, Result]
"""Yields the share of its work that is done, after each call of the environment."""

_MAX_ENVS, _MAX_COMPONENTS, _MAX_CELLS = 64, 256, 4_000_000
_TRIAL_STEPS, _FEWEST_TRIALS, _TRIAL_SECONDS = 6, 40, 30
_TRIAL_ROWS = 400
MAX_REPEATED_STEPS = 1100  # past the usual time limit of 1,000
_NO_ARRAYS = "its observations hold no arrays"


@dataclass(frozen=True)
class Step:
    """The result of one step, with a row for each environment."""

    obs: Floats
    reward: Floats
    terminated: Flags
    truncated: Flags
    final: Floats
    """The final observation in `info` where `has_final`, and else `obs`."""
    has_final: Flags

    @property
    def ended(self) -> Flags:
        return self.terminated | self.truncated


class CheckedEnv:
    """An environment that is given random actions, and whose results all pass an `Observer`."""

    def __init__(self, env: Any) -> None:
        self.foreign = foreign = ForeignEnv(env, strict_masks=False)
        foreign.freeze_normalisers()
        self.env, self.num_envs, self.is_vector = env, foreign.num_envs, foreign.is_vector
        self.autoreset, self.observer = foreign.autoreset, Observer(foreign)
        self._actions = deepcopy(foreign.action_space)
        if self.is_vector:
            self._actions = batch_space(self._actions, self.num_envs)
        self._masks: Flags | None = None
        self._just_ended = np.zeros(self.num_envs, bool)

    def seed_actions(self, seed: int) -> None:
        self._actions.seed(seed)

    def random_actions(self) -> Any:
        """Draws actions that the mask allows. For a vector, they have a leading axis."""
        return self.allowed(self._actions.sample())

    def allowed(self, actions: Any) -> Any:
        if self._masks is None:
            return actions
        return allowed_actions(self.foreign.action_space, actions, self._masks)

    def reset(self, seed: int | None = None) -> Floats:
        obs, self._masks = self.foreign.reset(seed)
        self._just_ended = none = np.zeros(self.num_envs, bool)
        self.observer.look_back("reset()")
        rows = self.observer.observation(obs, None, none)
        self.observer.masks(self._masks, none, None)
        return rows

    def reset_some(self, which: Flags) -> Floats | None:
        """Returns the observations of all environments, if the call gives any."""
        obs, masks = self.foreign.reset_some(which)
        self._masks = merged_masks(which, masks, self._masks)
        self._just_ended = self._just_ended & ~which
        return None if obs is None else self.observer.observation(obs, None, ~which)

    def step(self, actions: Any) -> Step:
        raw, observer = self.foreign.step(actions), self.observer
        ended = raw.terminated | raw.truncated
        observer.look_back("step()")
        # A vector may show the next episode's start at an end, or a step later.
        restarted = (self._just_ended | ended) & self.is_vector
        rows = observer.observation(raw.obs, observer.step, ~restarted)
        final, has_final = rows.copy(), np.zeros(self.num_envs, bool)
        for index, obs in raw.final_obs:
            which = ended if index is None else [index]
            final[which] = observer.final(obs, ended if index is None else None)
            has_final[which] = True
        for returned in raw.returned:
            observer.reward_or_flag(returned)
        observer.masks(raw.masks, ended, observer.step)
        observer.step += 1
        self._masks, self._just_ended = raw.masks, ended
        return Step(rows, raw.rewards.sum(1), raw.terminated, raw.truncated, final, has_final)

    def close(self) -> None:
        self.foreign.close()


class Recorder:
    """Steps an environment, and keeps a bounded part of what it does."""

    def __init__(self, checked: CheckedEnv, steps: int) -> None:
        self.checked, self._steps = checked, steps
        self._columns: Any = None
        self._kept_envs = 0

    def _part(self, rows: Floats) -> Floats:
        if self._columns is None:
            count = rows.shape[1]
            chosen = np.random.default_rng(0).permutation(count)[:_MAX_COMPONENTS]
            self._columns = np.sort(chosen)
            room = _MAX_CELLS // (self._steps * max(len(chosen), 1))
            self._kept_envs = min(self.checked.num_envs, _MAX_ENVS, max(room, 2))
        return rows[: self._kept_envs, self._columns]

    def run(
        self,
        seed: int,
        steps: int,
        spoil: Callable[[int, Any], Any] | None = None,
        at_most: int = 0,
    ) -> Work[Trace]:
        """Plays random actions, which the seed decides. `spoil` may replace a step's actions.

        While too few episodes have ended, it goes on for up to `at_most` steps in all.
        """
        checked, rows = self.checked, []
        checked.seed_actions(seed)
        checked.observer.step = 0
        before, was_reset = self._part(checked.reset(seed)), True
        kept = slice(self._kept_envs)
        ends = 0
        for number in range(max(steps, at_most)):
            actions = checked.random_actions()
            step = checked.step(spoil(number, actions) if spoil else actions)
            after = self._part(step.obs)
            others = (step.has_final, step.reward, step.terminated, step.truncated)
            rows.append(
                (before, after, self._part(step.final), *(a[kept] for a in others), was_reset)
            )
            was_reset = checked.autoreset == "disabled" and bool(step.ended.any())
            before = self._part(checked.reset()) if was_reset else after
            yield min(1, (number + 1) / steps)
            # An end counts once the step after it has been seen.
            if number + 1 >= steps and ends >= fewest_ends(self._kept_envs):
                break
            ends += int(step.ended[kept].sum())
        columns: list[Any] = [np.array(column) for column in zip(*rows, strict=True)]
        names = [checked.observer.component(int(column)) for column in self._columns]
        return Trace(*columns, components=names)  # type: ignore[misc]

    def trials(self, seed: int) -> Work[Trials]:
        """Resets with many seeds, and gives all environments the same few actions after each."""
        checked, rng = self.checked, np.random.default_rng(seed)
        rows: list[tuple[Floats, ...]] = []
        count = int(np.clip(_TRIAL_ROWS // checked.num_envs, _FEWEST_TRIALS, 200))
        actions = [checked.random_actions() for _ in range(_TRIAL_STEPS)]
        actions = (
            [map_leaves(_same_for_all, each) for each in actions] if checked.is_vector else actions
        )
        deadline, weights = time.monotonic() + _TRIAL_SECONDS, None
        while len(rows) < count and (len(rows) < 8 or time.monotonic() < deadline):
            # Far apart: Gymnasium seeds environment i with seed + i.
            start = checked.reset(int(rng.integers(2**30)))
            checked.observer.step = 0
            weights = rng.uniform(1, 2, start.shape[1]) if weights is None else weights
            steps, path, alive = [], np.zeros(checked.num_envs), np.ones(checked.num_envs, bool)
            for action in actions if checked.is_vector else actions[:1]:
                steps.append(step := checked.step(checked.allowed(action)))
                path = np.where(
                    alive, 1.5 * path + (_capped(step.final) * weights).sum(1) + step.reward, path
                )
                alive &= ~step.ended
                if checked.autoreset == "disabled" and step.ended.any():
                    break
            first = steps[0]
            moves = self._part(_capped(first.final) - _capped(start))
            rows.append(
                (self._part(start), first.reward, moves, (_capped(start) * weights).sum(1), path)
            )
            yield len(rows) / count
        return Trials(*(np.array(column) for column in zip(*rows, strict=True)))


def _capped(rows: Floats) -> Floats:
    """A range sensor's +∞ would swallow every other number of a sum."""
    return np.where(rows == np.inf, -1.0, rows)


def _same_for_all(actions: Array) -> Array:
    """Gives every environment the first one's action."""
    return np.repeat(actions[:1], len(actions), axis=0)


class Inspection:
    """What the stages of one check share: the environment, its records, and the results so far."""

    trace: Trace
    """The first run. Once there are trials too, a range sensor's +∞ is −1 in both."""
    trials: Trials

    def __init__(
        self, settings: EnvSettings, subject: Any, against: Any, host: Host | None
    ) -> None:
        self.host = host
        """What stands in for a GPU, if there is none."""
        subject = named_factory(subject) if isinstance(subject, str) else subject
        self.factory = partial(factory_for, subject, device=settings.device)
        """Takes a number of environments."""
        self.make = self.factory(settings.num_envs)
        self.checked = checked = CheckedEnv(self.make())
        self.owns_env = checked.env is not subject
        self.make_reference = against and factory_for(against, checked.num_envs, settings.device)
        self.seed, self.steps = settings.seed % 2**30, settings.steps
        self.recorder = Recorder(checked, self.steps)
        self.autoreset: Autoreset | None = None
        """How its episodes really start, if enough of them ended and new ones followed."""
        self.has_curriculum = self.state_survives = False
        self.findings: list[Finding] = []
        """Those of the stages. `all_findings` adds the observer's."""
        self.not_checked: dict[str, str] = {}
        self.data: dict[str, Any] = {"num_envs": checked.num_envs}
        self.reason = ""
        """Why the verdict is inconclusive, if it is."""
        self._observed: list[Finding] | None = None

    def all_findings(self) -> list[Finding]:
        observed = self._observed
        observed = self.checked.observer.all_findings() if observed is None else observed
        return by_severity([*observed, *self.findings])

    def has_error(self, *checks: Check) -> bool:
        codes = [check.code for check in checks]
        return any(f.code in codes and f.severity == "error" for f in self.all_findings())

    def skip(self, check: Check, why: str) -> None:
        self.not_checked[check.code] = why

    def stop_observing(self) -> None:
        """Ignores what the observer finds from now on, since the input will be invalid."""
        self._observed = self.checked.observer.all_findings()


def record_run(inspection: Inspection) -> Work[None]:
    """Plays and times the first run, in which the observer does most of its judging."""
    foreign, recorder = inspection.checked.foreign, inspection.recorder
    run = recorder.run(inspection.seed, inspection.steps, at_most=MAX_REPEATED_STEPS)
    inspection.trace = trace = yield from run
    steps, seconds = foreign.steps - 1, foreign.seconds
    steps, seconds = (steps, seconds) if steps else (1, foreign.first_seconds["step"])
    inspection.data |= {
        "steps": len(trace.reward),
        "episodes": int(trace.ended.sum()),
        "steps_per_second": steps * foreign.num_envs / max(seconds, 1e-9),
        "first_reset_seconds": foreign.first_seconds["reset"],
        "first_step_seconds": foreign.first_seconds["step"],
    }
    if not foreign.can_reset:
        for check in (RESET, AUTORESET, DUPLICATE):
            inspection.skip(check, "it cannot be reset, so its starts are not known")
    if foreign.observation_space is None:
        inspection.skip(SPACE, "it declares no observation_space")
    if foreign.mask_reader.problem:
        inspection.skip(EMPTY_MASK, foreign.mask_reader.problem.rstrip("."))
    if not trace.components:
        inspection.reason = "Its observations hold no arrays, so little could be checked."
        for check in (SPACE, ALIASED, AUTORESET, DUPLICATE):
            inspection.skip(check, _NO_ARRAYS)


def record_trials(inspection: Inspection) -> Work[None]:
    trials = yield from inspection.recorder.trials(inspection.seed)
    sensors = inspection.checked.observer.sensor_components()
    starts = finite_readings(trials.starts, inspection.trace.components, sensors)
    inspection.trace = with_finite_readings(inspection.trace, sensors)
    inspection.trials = replace(trials, starts=starts)
