"""The stages of `workbench check-env`, and the job that runs them a slice at a time.

To add a check, write a function that takes the `Inspection`, and list it in `STAGES`.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.auditing.subjects.base import MisbehavedError
from workbench.auditing.subjects.hosted.host import host_for
from workbench.core.checks import Check
from workbench.core.common_checks import CRASH, INF, NAN, RACE
from workbench.core.errors import InputError
from workbench.core.findings import Finding, Report
from workbench.core.job import Job
from workbench.core.snapshots import AuditSnapshot, Focus, InvalidInput
from workbench.cuda.seeds import seed_global_generators
from workbench.envs.checks import (
    ALIASED,
    AUTORESET,
    DIFFERS,
    DUPLICATE,
    EMPTY_MASK,
    PARTIAL_RESET,
    RESET,
    SPACE,
)
from workbench.envs.foreign import ForeignEnv
from workbench.envs.kernel.base import KernelEnv
from workbench.envs.kernel.races import find_race
from workbench.envs.translations import ApiError
from workbench.inspecting.environments.autoreset import check_autoreset
from workbench.inspecting.environments.comparison import compare_with_reference
from workbench.inspecting.environments.duplicates import check_duplicates
from workbench.inspecting.environments.emulation import (
    check_part_of_a_block,
    check_written,
    launches_kernels,
    with_emulation,
)
from workbench.inspecting.environments.partial_resets import check_partial_resets
from workbench.inspecting.environments.recording import Inspection, Work, record_run, record_trials
from workbench.inspecting.environments.resets import (
    check_leftovers,
    check_planted_nan,
    check_replay,
)
from workbench.inspecting.settings import EnvSettings
from workbench.samplers.loading import describe, users_line

_SLICE_SECONDS = 0.2
_TIMEOUT = 5  # seconds for one block of an emulated kernel
_CAREFUL_STEPS = 100  # in which its launches are also searched for races
_CALLERS = (ForeignEnv.__module__, compare_with_reference.__module__)
_FEWER = "stepping three environments fewer"
_STOPPED = "the check stopped before it came to this"


class Stage(NamedTuple):
    """One part of the check. It may use whatever the earlier ones left in the `Inspection`."""

    doing: str
    """Words that can follow "While"."""
    run: Callable[[Inspection], Work[None] | None]
    """A generator if it steps the environment, so that the job can pause between steps."""
    checks: tuple[Check, ...] = ()
    """These count as checked once it has finished, unless it skipped them."""
    share: float = 0.0
    """Its part of the progress bar."""
    applies: Callable[[Inspection], bool] = lambda _: True
    invalid_input: InvalidInput | None = None
    """What it does to the environment on purpose, which excuses a crash."""


def _check_races(inspection: Inspection) -> None:
    if race := find_race(inspection.checked.env):
        inspection.findings.append(race)


def _can_reset(inspection: Inspection) -> bool:
    return inspection.checked.foreign.can_reset


STAGES = (
    Stage("stepping", record_run, (NAN, INF, SPACE, ALIASED), 0.5),
    Stage("looking for unwritten results", check_written, applies=launches_kernels),
    Stage("replaying the seed", check_replay, (RESET,), 0.15, _can_reset),
    Stage("resetting", record_trials, share=0.1, applies=_can_reset),
    Stage("judging its autoreset", check_autoreset, (AUTORESET,), applies=_can_reset),
    Stage("looking for state that survives", check_leftovers),
    Stage("looking for shared randomness", check_duplicates, (DUPLICATE,), applies=_can_reset),
    Stage(
        "resetting some environments",
        check_partial_resets,
        share=0.05,
        applies=lambda inspection: _can_reset(inspection) and inspection.checked.num_envs > 1,
    ),
    Stage(
        "looking for races",
        _check_races,
        (RACE,),
        applies=lambda inspection: isinstance(inspection.checked.env, KernelEnv),
    ),
    Stage(
        "comparing",
        compare_with_reference,
        (DIFFERS,),
        0.1,
        applies=lambda inspection: bool(inspection.make_reference),
    ),
    Stage(
        _FEWER,
        check_part_of_a_block,
        applies=lambda inspection: inspection.owns_env and launches_kernels(inspection),
    ),
    Stage(
        "planting a NaN",
        check_planted_nan,
        share=0.1,
        applies=lambda inspection: (
            inspection.owns_env
            and _can_reset(inspection)
            and not inspection.has_error(RESET, NAN, INF)
        ),
        invalid_input=InvalidInput("Once a NaN was planted in it"),
    ),
)


class EnvCheck:
    """The whole check of one environment. Call `advance` until it has finished."""

    def __init__(self, settings: EnvSettings, subject: Any = None, against: Any = None) -> None:
        """`subject` and `against` are objects that stand in for the names in the settings."""
        subject = settings.own if subject is None else subject
        against = settings.against if against is None else against
        self._name, self._host = settings.own, host_for(settings.device, _TIMEOUT, _CALLERS)
        self.stage, self.progress, self.finished = "starting", 0.0, False
        self.invalid_input: InvalidInput | None = None
        self._unmade: Finding | None = None
        """What stopped a kernel before there was an environment."""
        try:
            self._inspection = self._open(settings, subject, against)
        except MisbehavedError as error:
            self._unmade, self.finished = error.finding, True
            return
        stages = [stage for stage in STAGES if stage.applies(self._inspection)]
        self._codes = [check.code for stage in stages for check in stage.checks]
        self._done: set[str] = set()
        self._work = self._run_stages()

    def advance(self) -> None:
        """Works for a moment. It returns before each stage, so that a hang is blamed on that."""
        if self.finished:
            return
        inspection = self._inspection
        try:
            with self._hosting():
                if self._work_for_a_slice():
                    return
        except MisbehavedError as error:
            inspection.findings.append(self._placed(error.finding))
        except ApiError as error:
            fix = "Make what reset() and step() return agree with Gymnasium's API and the spaces."
            inspection.findings.append(SPACE.error(str(error), fix))
            inspection.not_checked.pop(SPACE.code, None)
        except (Exception, SystemExit) as error:
            if isinstance(error, InputError) and not users_line(error).file:
                raise
            where = replace(users_line(error), step=inspection.checked.observer.step)
            message = f"While {self.stage}, at step {where.step:,}, it raised {describe(error)}."
            fix = "Every action came from its action space. Mend that line, or narrow the space."
            inspection.findings.append(CRASH.error(message, fix, where))
        self.finished, self.progress = True, 1.0
        if inspection.owns_env:
            with contextlib.suppress(Exception), self._hosting():
                inspection.checked.close()
        if self._host:
            self._host.close()

    def report(self) -> Report:
        unmade = self._unmade and Report("check-env", self._name, "cpu", [self._unmade])
        report = unmade or self._report_of_the_stages()
        return (
            with_emulation(report, self._host, not self._has_ended_early) if self._host else report
        )

    @property
    def _has_ended_early(self) -> bool:
        return bool(self._unmade) or not self._done >= set(self._codes)

    def _open(self, settings: EnvSettings, subject: Any, against: Any) -> Inspection:
        if not self._host:
            return Inspection(settings, subject, against, self._host)
        for code in (subject, getattr(subject, "unwrapped", None), against):
            self._host.adopt(code)
        return self._host.run(lambda: Inspection(settings, subject, against, self._host))

    def _hosting(self) -> contextlib.AbstractContextManager[None]:
        return self._host.running() if self._host else contextlib.nullcontext()

    def _work_for_a_slice(self) -> bool:
        """Returns whether any work is left."""
        stage, deadline = self.stage, time.monotonic() + _SLICE_SECONDS
        for progress in self._work:
            self.progress = progress
            if self._host:
                self._host.careful = self._inspection.checked.foreign.steps < _CAREFUL_STEPS
            if time.monotonic() >= deadline or self.stage != stage:
                return True
        return False

    def _placed(self, fault: Finding) -> Finding:
        """Says when a kernel stopped. Input that is invalid on purpose makes that a warning."""
        if self.stage == _FEWER:
            return replace(fault, message=f"While {_FEWER}: {fault.message}")
        step = self._inspection.checked.observer.step
        fault = replace(fault, where=replace(fault.where, step=step))
        if self.invalid_input and fault.severity == "error":
            message = f"{self.invalid_input.context}: {fault.message}"
            return replace(fault, severity="warning", message=message)
        return fault

    def _report_of_the_stages(self) -> Report:
        inspection, foreign = self._inspection, self._inspection.checked.foreign
        findings = inspection.all_findings()
        # A check that found something has run, even if it did not get to its end.
        ran = self._done | {finding.code for finding in findings}
        not_checked = {code: _STOPPED for code in self._codes if code not in ran}
        not_checked |= inspection.not_checked
        codes = self._codes + [EMPTY_MASK.code] * foreign.mask_reader.found
        codes += [PARTIAL_RESET.code] * inspection.data.get("partial_resets", False)
        judged = self.finished or self.invalid_input is not None
        return Report(
            "check-env",
            self._name,
            "cpu" if foreign.device is None else foreign.device.type,
            findings,
            [code for code in codes if code not in not_checked],
            not_checked,
            dict(inspection.data),
            inspection.reason if judged else "The check has not finished.",
        )

    def _run_stages(self) -> Iterator[float]:
        """Yields the progress, before each stage and after each call of the environment."""
        inspection, progress = self._inspection, 0.0
        for stage in STAGES:
            if stage.applies(inspection):
                self.stage, self.invalid_input = stage.doing, stage.invalid_input
                if stage.invalid_input:
                    inspection.stop_observing()
                yield progress
                for done in stage.run(inspection) or ():
                    yield progress + done * stage.share
                self._done |= {check.code for check in stage.checks}
            progress += stage.share


class EnvJob(Job):
    """The job behind `workbench check-env`, and behind the page's check of an environment."""

    def __init__(self, settings: EnvSettings) -> None:
        seed_global_generators(settings.seed)
        self._check = EnvCheck(settings)

    def advance(self) -> None:
        self._check.advance()
        self.finished = self._check.finished

    def snapshot(self, focus: Focus = (0, 0)) -> AuditSnapshot:
        check, report = self._check, self._check.report()
        return AuditSnapshot(
            report.device, "", report, check.stage, check.progress, if_killed=check.invalid_input
        )
