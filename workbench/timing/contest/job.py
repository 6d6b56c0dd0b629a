"""The job that times a subject beside its rivals, size by size, in one process."""

import json
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

from workbench.auditing.subjects.base import MisbehavedError
from workbench.auditing.subjects.hosted.host import Host, host_for
from workbench.auditing.subjects.opening import choose_device_for
from workbench.core.common_checks import CRASH
from workbench.core.errors import InputError, SettingError
from workbench.core.snapshots import Focus, duration
from workbench.cuda.backend import Backend
from workbench.cuda.memory import require_memory
from workbench.cuda.seeds import seed_global_generators
from workbench.envs.opening import named_factory
from workbench.samplers.checks import BAD_OUTPUT, CHANGES_INPUT
from workbench.samplers.loading import describe, describe_with_line, load_function, users_line
from workbench.timing.cases import Contender, measure
from workbench.timing.contest.entrant import Entrant, UntimedError
from workbench.timing.contest.environments import EnvEntrant, env_rivals, makes_an_environment
from workbench.timing.contest.samplers import SamplerEntrant, sampler_rivals
from workbench.timing.contest.standing import ContestSnapshot, Size, Standing
from workbench.timing.job import BUSY, SlicedTiming
from workbench.timing.results import Timing
from workbench.timing.settings import ContestSettings, TimingSettings

SLOW_SECONDS = 0.1
"""After calls this long, larger sizes are left out."""
LONGEST_CALL_SECONDS = 2.0

_BYTES_PER_NUMBER = 64
_MISDEEDS = {
    CHANGES_INPUT.code: "it changes its input",
    BAD_OUTPUT.code: "it did not return one action for each row",
}


class ContestJob(SlicedTiming):
    """Audits the subject briefly, and times it. Where it fails, its rivals are timed alone."""

    def __init__(self, settings: TimingSettings) -> None:
        super().__init__(settings)
        choice = choose_device_for(settings)
        self._backend, self._slow = choice.backend, list[tuple[Size, str]]()
        self._standing = standing = Standing(
            settings.target,
            settings.short_name,
            settings.subject_kind,
            hardware=choice.backend.label,
            device=choice.backend.kind,
            why_not_gpu=choice.why_not_gpu,
            threads=self._threads,
            checked=[BUSY.code],
        )
        self._entrant: Entrant | None = None
        if isinstance(settings, ContestSettings) and settings.sizes:
            standing.left = [tuple(size) for size in json.loads(settings.sizes)]
            standing.kind = "environment" if len(standing.left[0]) == 1 else standing.kind
            return
        host = host_for(settings.device, settings.kernel_timeout)
        factory, function = _load_in(host, settings) if host else _load(settings)
        if factory:
            self._entrant, standing.kind = (
                _env_entrant(settings, self._backend, factory),
                "environment",
            )
        else:
            self._entrant = SamplerEntrant(settings, choice, function, host)
        standing.left = list(self._entrant.sizes)
        needed = _BYTES_PER_NUMBER * max(map(math.prod, standing.left))
        setting = "shape" if settings.shape else "max_elements"
        require_memory(self._backend, needed, "The largest input", setting)

    def snapshot(self, focus: Focus = (0, 0)) -> ContestSnapshot:
        findings = [*self._standing.findings, *self._busy()]
        return replace(self._standing, findings=findings, finished=self.finished).snapshot()

    def close(self) -> None:
        if self._entrant:
            self._entrant.close()

    def _run(self) -> Iterator[None]:
        standing = self._standing
        if self._entrant:
            standing.doing = "A quick audit" * (standing.kind != "environment")
            self._end_the_slice()
            yield
            yield from self._entrant.qualify(standing)
        self._forget_the_load()  # An emulated kernel's process would count as another program.
        while standing.left:
            size = standing.left[0]
            case = standing.case(size)
            standing.doing = case.work
            self._end_the_slice()  # What is known so far is then safe, should this size crash.
            yield
            make = env_rivals if standing.kind == "environment" else sampler_rivals
            rivals = make(size, self._settings, self._backend)
            try:
                case = replace(case, timings=(yield from self._beside(rivals, size)))
            except (Exception, SystemExit) as error:  # If it was a rival's, it is raised again.
                timings = yield from measure(rivals, self._settings.rounds)
                case = replace(case, timings=timings, untimed=self._outcome(error, case.work))
            standing.results.append(case)
            del standing.left[0]
        standing.doing = ""

    def _beside(
        self, rivals: list[Contender], size: Size
    ) -> Generator[None, None, tuple[Timing, ...]]:
        if not (entrant := self._entrant):
            raise UntimedError("it was withdrawn")
        for slow, why in self._slow:
            if all(own >= other for own, other in zip(size, slow, strict=True)):
                raise UntimedError(why)
        try:
            contender, first_call = entrant.enter(size, self._standing.label)
            yield
            if (seconds := contender.per_call(1)) > LONGEST_CALL_SECONDS:
                raise UntimedError(self._note_as_slow(size, seconds))
            yield
            own, *others = yield from measure([contender, *rivals], self._settings.rounds)
        except (Exception, SystemExit):
            entrant.close()
            raise
        entrant.leave()
        if own.median > SLOW_SECONDS:
            self._note_as_slow(size, own.median)
        return replace(own, first_call=first_call), *others

    def _note_as_slow(self, size: Size, seconds: float) -> str:
        shape = "×".join(map(str, size)) + " environments" * (len(size) == 1)
        self._slow.append((size, f"too slow, with {duration(seconds)} for a call at {shape}"))
        return self._slow[-1][1]

    def _outcome(self, error: BaseException, work: str) -> str:
        """Records what kept the subject from being timed, and returns it in a few words."""
        if isinstance(error, UntimedError):
            self._standing.add(*filter(None, [error.finding]))
            return str(error)
        if isinstance(error, MisbehavedError):
            self._standing.add(found := error.finding)
            raised = error.__cause__ and _raised(error.__cause__)
            return _MISDEEDS.get(found.code) or raised or f"it failed ({found.code})"
        why = _raised(error)
        self._standing.add(CRASH.error(f"{work}: {why}.", where=users_line(error)))
        return why


def _raised(error: BaseException) -> str:
    return f"it raised {describe(error)}".rstrip(".")


def _load(settings: TimingSettings) -> tuple[Any, Callable[..., Any] | None]:
    """Returns the user's factory of environments, or else their function, if they name either."""
    seed_global_generators(settings.seed)
    if settings.names_a_recording and not settings.env:
        raise SettingError("own", "A file of draws cannot be timed. Name the sampler that made it.")
    try:
        if settings.env:
            return named_factory(settings.env.strip()), None
        if not settings.own or settings.is_plain_cuda:
            return None, None
        found = load_function(settings.own, accepts=makes_an_environment)
    except InputError as error:
        raise SettingError("env" if settings.env else "own", str(error)) from error
    return (found, None) if makes_an_environment(found) else (None, found)


def _load_in(host: Host, settings: TimingSettings) -> tuple[Any, Callable[..., Any] | None]:
    setting = "env" if settings.env else "own"
    try:
        factory, function = host.run(lambda: _load(settings))
    except MisbehavedError as error:
        raise SettingError(setting, str(error)) from error
    if factory and host.poses:
        problem = "It is written for a GPU, and cannot be timed without one. check-env emulates it."
        raise SettingError(setting, problem)
    return factory, function


def _env_entrant(settings: TimingSettings, backend: Backend, factory: Any) -> Entrant:
    try:
        return EnvEntrant(settings, backend, factory)
    except (Exception, SystemExit) as error:
        is_ours = isinstance(error, InputError)
        why = str(error) if is_ours else f"Its first reset raised {describe_with_line(error)}."
        raise SettingError("env" if settings.env else "own", why) from error
