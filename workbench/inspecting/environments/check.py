"""The whole check of an environment, a slice at a time."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.errors import InputError
from workbench.core.findings import Finding, Report, Severity, Where, by_severity
from workbench.core.snapshots import InvalidInput
from workbench.envs.kernel.base import KernelEnv
from workbench.envs.kernel.races import find_race
from workbench.envs.opening import factory_for
from workbench.inspecting.environments.autoreset import (
    FEWEST_ENDS,
    autoreset_findings,
    fewest_ends,
    real_mode,
)
from workbench.inspecting.environments.comparison import Comparison
from workbench.inspecting.environments.curriculum import Experiments
from workbench.inspecting.environments.driver import Driver
from workbench.inspecting.environments.duplicates import duplicate_findings
from workbench.inspecting.environments.fields import MalformedError
from workbench.inspecting.environments.leftovers import (
    ASSIGN,
    surviving_clock,
    surviving_nan,
    surviving_state,
)
from workbench.inspecting.environments.poison import nan_after_reset
from workbench.inspecting.environments.recording import Recorder, Result, Work, first_difference
from workbench.inspecting.environments.trace import (
    Mode,
    Trace,
    Trials,
    finite_readings,
    restarts,
    with_finite_readings,
)
from workbench.inspecting.settings import EnvSettings
from workbench.samplers.loading import describe, users_line

_VALUES = ("value.nan", "value.inf")
_CODES = ("env.space", "env.aliased", "env.duplicate", "env.autoreset", "env.reset")
_SLICE_SECONDS = 0.2
_PAST_THE_USUAL_LIMIT = 1100
_NO_ARRAYS = "its observations hold no arrays"
_STOPPED = "the check stopped before it came to this"


class EnvCheck:
    def __init__(self, settings: EnvSettings, target: Any = None, against: Any = None) -> None:
        self._settings, self._findings = settings, list[Finding]()
        options = (settings.num_envs, settings.device)
        self._make = factory_for(settings.own if target is None else target, *options)
        against = settings.against or None if against is None else against
        self._driver = Driver(self._make())
        self._reference = against and factory_for(against, self._driver.copies, settings.device)
        self._observed: list[Finding] | None = None
        """The observer's findings, once it is shown what is invalid on purpose."""
        self._reason = ""
        self._owns_env = self._driver.env is not target
        self._has_curriculum = False
        self._is_kernel = isinstance(self._driver.env, KernelEnv)
        self._codes = (*_VALUES, *_CODES, *["kernel.race"] * self._is_kernel)
        self._not_checked = dict.fromkeys(self._codes, _STOPPED)
        if self._reference:
            self._not_checked["env.differs"] = _STOPPED
        self._data: dict[str, Any] = {"num_envs": self._driver.copies}
        self.stage, self.progress, self.finished = "starting", 0.0, False
        self.invalid_input: InvalidInput | None = None
        self._work = self._stages()

    def advance(self) -> None:
        deadline, stage = time.monotonic() + _SLICE_SECONDS, self.stage
        try:
            while time.monotonic() < deadline and self.stage == stage:
                next(self._work)
            return
        except StopIteration:
            pass
        except MalformedError as error:
            self._findings.append(error.finding)
            self._not_checked.pop("env.space", None)
        except (Exception, SystemExit) as error:
            if isinstance(error, InputError) and not users_line(error).file:
                raise
            where = replace(users_line(error), step=self._driver.observer.step)
            message = f"While {self.stage}, at step {where.step:,}, it raised {describe(error)}."
            fix = "Every action came from its action space. Mend that line, or narrow the space."
            self._findings.append(Finding("kernel.crash", "error", message, fix, where))
        self.finished, self.progress = True, 1.0
        if self._owns_env:
            with contextlib.suppress(Exception):
                self._driver.close()

    def report(self) -> Report:
        observer = self._driver.observer
        observed = observer.all_findings() if self._observed is None else self._observed
        found = by_severity([*observed, *self._findings])
        # A check that found something has run, even if it did not get to its end.
        ran = {finding.code for finding in found}
        judged = self.finished or self.invalid_input is not None
        not_checked = {
            c: why for c, why in self._not_checked.items() if c not in ran or why != _STOPPED
        }
        codes = [
            *self._codes,
            *["env.mask"] * self._driver.legal.seen,
            *["env.differs"] * ("against" in self._data),
        ]
        device = self._driver.device
        return Report(
            "check-env",
            self._settings.own,
            "cpu" if device is None else device.type,
            found,
            [code for code in codes if code not in not_checked],
            not_checked,
            dict(self._data),
            self._reason if judged else "The check has not finished.",
        )

    def _during(self, stage: str, span: tuple[float, float], work: Work[Result]) -> Work[Result]:
        self.stage = stage
        yield span[0]
        try:
            while True:
                self.progress = span[0] + next(work) * (span[1] - span[0])
                yield self.progress
        except StopIteration as stop:
            result: Result = stop.value
            return result

    def _stages(self) -> Iterator[float]:
        driver, seed, steps = self._driver, self._settings.seed % 2**30, self._settings.steps
        recorder = Recorder(driver, steps)
        run = recorder.run(seed, steps, at_most=_PAST_THE_USUAL_LIMIT)
        trace = yield from self._during("stepping", (0, 0.5), run)
        self._data |= {
            "steps": len(trace.reward),
            "episodes": int(trace.ended.sum()),
            "steps_per_second": driver.steps * driver.copies / max(driver.seconds, 1e-9),
        }
        for code in (*_VALUES, "env.aliased", "env.space"):
            del self._not_checked[code]
        if driver.observation_space is None:
            self._not_checked["env.space"] = "it declares no observation_space"
        if not trace.components:
            self._reason = "Its observations hold no arrays, so little could be checked."
            self._not_checked |= dict.fromkeys(("env.space", "env.aliased"), _NO_ARRAYS)
        yield from self._during(
            "replaying the seed", (0.5, 0.7), self._replay(recorder, trace, seed)
        )
        trials = yield from self._during("resetting", (0.7, 0.8), recorder.trials(seed))
        sensors = driver.observer.sensor_components()
        trace = with_finite_readings(trace, sensors)
        trials = replace(trials, starts=finite_readings(trials.starts, trace.components, sensors))
        with np.errstate(all="ignore"):
            mode = self._judge(trace, trials)
        if self._is_kernel:
            race = find_race(driver.env)
            self._findings += [race] if race else []
            del self._not_checked["kernel.race"]
        if self._reference:
            yield from self._during("comparing", (0.8, 0.9), self._compare(seed, steps))
        self._observed = driver.observer.all_findings()  # What follows is invalid on purpose.
        if self._owns_env and not self._has("env.reset", "value.nan", "value.inf"):
            work = nan_after_reset(recorder, trace, mode, seed)
            self.invalid_input = InvalidInput("Once a NaN was planted in it")
            if survivor := (yield from self._during("planting a NaN", (0.9, 1), work)):
                self._findings.append(survivor)

    def _has(self, *codes: str) -> bool:
        return any(f.code in codes and f.severity == "error" for f in self.report().findings)

    def _replay(self, recorder: Recorder, trace: Trace, seed: int) -> Work[None]:
        if not self._driver.can_seed:
            self._not_checked["env.reset"] = "reset() takes no seed, so no run can be repeated"
            return
        steps = min(len(trace.reward), _PAST_THE_USUAL_LIMIT)
        again = yield from recorder.run(seed, steps)
        del self._not_checked["env.reset"]
        if not (difference := first_difference(trace, again)):
            return
        step, copy, field, first, second = difference
        detail = f"at step {step:,}, {field} of copy {copy} was {first:.8g} and then {second:.8g}"
        message = f"A seed does not reproduce a run: with the same actions, {detail}."
        fix = (
            "Pass the seed on, with super().reset(seed=seed), and draw from self.np_random alone, "
            "not from a global generator."
        )
        rounding = math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-9)
        if (env := self._make()) is not self._driver.env:
            fresh = Recorder(Driver(env), len(trace.reward))
            repeats = not first_difference(trace, (yield from fresh.run(seed, step + 1)))
            fresh.driver.close()
            if repeats:
                message = (
                    "State survives a reset, or the seed is ignored: a new environment repeats "
                    f"the first run, but a used one does not; {detail}."
                )
                fix, rounding = f"{ASSIGN} Seed its generator there too.", False
                experiments = Experiments(self._make, trace, seed)
                self._has_curriculum = yield from experiments.is_curriculum(step + 1)
        if self._has_curriculum:
            message = (
                "It changes as it is used, in stages and in one direction, as with a curriculum. "
                f"So a seed repeats a run only in a new environment; {detail}."
            )
            fix = f"If that is meant, save that state with your checkpoints. If not: {ASSIGN}"
        elif rounding:
            fix = "So small a difference is rounding, as from sums in no fixed order on a GPU."
        where = Where(step=step, index=(copy,))
        severity: Severity = "warning" if rounding or self._has_curriculum else "error"
        self._findings.append(Finding("env.reset", severity, message, fix, where, {"field": field}))

    def _judge(self, trace: Trace, trials: Trials) -> Mode | None:
        """Returns how it really resets, if episodes ended and it does."""
        driver, mode, again = self._driver, None, None
        if not trace.components:
            self._not_checked |= dict.fromkeys(("env.autoreset", "env.duplicate"), _NO_ARRAYS)
            return None
        if len(trace.ends[0]) < fewest_ends(trace.ended.shape[1]):
            self._too_few_ends(trace)
        else:
            del self._not_checked["env.autoreset"]
            mode = driver.mode
            if len(trace.ends[0]) >= FEWEST_ENDS and not self._has("value.nan", "value.inf"):
                mode = real_mode(trace, trials, mode)
            stated = driver.states_mode
            self._findings += autoreset_findings(trace, mode, driver.mode, stated, driver.is_vector)
            self._data["autoreset"] = mode if driver.is_vector else None
            mode = None if mode == "disabled" != driver.mode else mode
        if mode:
            again = restarts(trace, mode)
            leftover = surviving_nan(again, trace.components) or surviving_state(
                trace, trials, again, self._has_curriculum
            )
            if leftover := leftover or surviving_clock(trace, mode):
                # It names the part that survives, which a failed replay cannot.
                self._findings = [leftover, *(f for f in self._findings if f.code != "env.reset")]
                self._not_checked.pop("env.reset", None)
                again = None
        # An early stage of a curriculum may have few starts.
        self._findings += duplicate_findings(trials, trace, None if self._has_curriculum else again)
        del self._not_checked["env.duplicate"]
        if not (np.isfinite(trials.start_prints).all() and np.isfinite(trials.starts).all()):
            self._not_checked["env.duplicate"] = "its starts are not all finite"
        return mode

    def _too_few_ends(self, trace: Trace) -> None:
        ends = ("No episode", "Only one episode", "Only two episodes")[len(trace.ends[0])]
        self._reason = (
            f"{ends} ended in {len(trace.reward):,} steps, too few to check what follows an end. "
            "Raise --steps, or give the environment a time limit."
        )
        self._not_checked["env.autoreset"] = self._reason
        if not any(finding.code == "env.reset" for finding in self._findings):
            self._not_checked.setdefault("env.reset", self._reason)

    def _compare(self, seed: int, steps: int) -> Work[None]:
        comparison = Comparison(self._driver, self._reference)
        try:
            with np.errstate(all="ignore"):
                finding = yield from comparison.run(seed, steps)
        finally:
            comparison.close()
        self._findings[:0] = [finding] if finding else []
        del self._not_checked["env.differs"]
        self._data["against"] = {
            "transitions": comparison.transitions,
            "largest_error": comparison.largest_error,
            "state_copied": comparison.shares_state,
        }
