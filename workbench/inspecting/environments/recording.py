"""Driving an environment while a bounded part of what it does is kept."""

import time
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import numpy as np

from workbench.inspecting.environments.autoreset import fewest_ends
from workbench.inspecting.environments.driver import Driver, for_all, map_arrays
from workbench.inspecting.environments.trace import Floats, Trace, Trials

Result = TypeVar("Result")
Work = Generator[float, None, Result]
"""Yields the share of its work that is done, after each call of the environment."""

_MAX_COPIES, _MAX_COMPONENTS, _MAX_CELLS = 64, 256, 4_000_000
_TRIAL_STEPS, _FEWEST_TRIALS, _TRIAL_SECONDS = 6, 40, 30


class Recorder:
    def __init__(self, driver: Driver, steps: int) -> None:
        self.driver, self._steps = driver, steps
        self._columns: Any = None
        self._copies = 0

    def _part(self, rows: Floats) -> Floats:
        if self._columns is None:
            count = rows.shape[1]
            chosen = np.random.default_rng(0).permutation(count)[:_MAX_COMPONENTS]
            self._columns = np.sort(chosen)
            room = _MAX_CELLS // (self._steps * max(len(chosen), 1))
            self._copies = min(self.driver.copies, _MAX_COPIES, max(room, 2))
        return rows[: self._copies, self._columns]

    def run(
        self,
        seed: int,
        steps: int,
        spoil: Callable[[int, Any], Any] | None = None,
        at_most: int = 0,
    ) -> Work[Trace]:
        """Random actions, which the seed decides. `spoil` may replace a step's actions.

        While too few episodes have ended, it goes on for up to `at_most` steps in all.
        """
        driver, rows = self.driver, []
        driver.seed_actions(seed)
        driver.observer.step = 0
        before, was_reset = self._part(driver.reset(seed)), True
        kept = slice(self._copies)
        ends = 0
        for number in range(max(steps, at_most)):
            actions = driver.random_actions()
            step = driver.step(spoil(number, actions) if spoil else actions)
            after = self._part(step.obs)
            others = (step.has_final, step.reward, step.terminated, step.truncated)
            rows.append(
                (before, after, self._part(step.final), *(a[kept] for a in others), was_reset)
            )
            was_reset = driver.mode == "disabled" and bool(step.ended.any())
            before = self._part(driver.reset()) if was_reset else after
            yield min(1, (number + 1) / steps)
            # An end counts once the step after it has been seen.
            if number + 1 >= steps and ends >= fewest_ends(self._copies):
                break
            ends += int(step.ended[kept].sum())
        columns: list[Any] = [np.array(column) for column in zip(*rows, strict=True)]
        names = [driver.observer.component(int(column)) for column in self._columns]
        return Trace(*columns, components=names)  # type: ignore[misc]

    def trials(self, seed: int) -> Work[Trials]:
        driver, rng = self.driver, np.random.default_rng(seed)
        rows: list[tuple[Floats, ...]] = []
        count = int(np.clip(400 // driver.copies, _FEWEST_TRIALS, 200))
        actions = [driver.random_actions() for _ in range(_TRIAL_STEPS)]
        actions = [map_arrays(for_all, each) for each in actions] if driver.is_vector else actions
        deadline, weights = time.monotonic() + _TRIAL_SECONDS, None
        while len(rows) < count and (len(rows) < 8 or time.monotonic() < deadline):
            # Far apart: Gymnasium seeds copy i with seed + i.
            start = driver.reset(int(rng.integers(2**30)))
            driver.observer.step = 0
            weights = rng.uniform(1, 2, start.shape[1]) if weights is None else weights
            steps, path, alive = [], np.zeros(driver.copies), np.ones(driver.copies, bool)
            for action in actions if driver.is_vector else actions[:1]:
                steps.append(step := driver.step(driver.legal.allowed(action)))
                path = np.where(
                    alive, 1.5 * path + (_capped(step.final) * weights).sum(1) + step.reward, path
                )
                alive &= ~step.ended
                if driver.mode == "disabled" and step.ended.any():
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


def first_difference(one: Trace, other: Trace) -> tuple[int, int, str, float, float] | None:
    """Step, copy, field and both values, over the steps that both runs have."""
    steps, found = min(len(one.reward), len(other.reward)), []
    for order, name in enumerate(("before", "after", "reward", "terminated", "truncated")):
        a, b = (getattr(trace, name)[:steps].astype(float) for trace in (one, other))
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        if differs.any():
            index = np.unravel_index(differs.argmax(), differs.shape)
            field = one.components[index[2]] if len(index) > 2 else name
            found.append(
                (int(index[0]), order, int(index[1]), field, float(a[index]), float(b[index]))
            )
    if not found:
        return None
    step, _, copy, field, first, second = min(found)
    return step, copy, field, first, second
