"""Searches for a random number on which a sampler goes wrong, and proves that it is to blame."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Generator
from dataclasses import replace

import numpy as np

from workbench.auditing.chosen_uniforms.tasks import Task, tasks_for
from workbench.auditing.chosen_uniforms.wording import proof
from workbench.auditing.effort import SLICE_SECONDS, Steps
from workbench.auditing.evidence import Evidence
from workbench.auditing.settings import AuditSettings
from workbench.auditing.subjects.base import MisbehavedError, Shape, Subject
from workbench.auditing.subjects.numbers import WORDS, Chosen
from workbench.auditing.subjects.trials import Trial, Trials
from workbench.core.common_checks import HANG
from workbench.core.findings import Finding
from workbench.samplers.checks import CHOSEN_UNIFORMS

_ENDS = [WORDS - 1, 0]
_NEAR_ENDS = [WORDS - 256, 1, 256]
_STAGES, _MOST_NUMBERS = 4, 32
_FEW_THREADS = (2, 2)
_CONTROL_CALLS, _REPEATS = 16, 8
_COMMON = 1 / 128  # A fault that is this frequent needs no help, and the statistics will say how.
_LEAST_CALLS, _DRAWS_PER_CALL = 32, 4096
_SHARE, _LEAST_SECONDS = 0.05, 3
_WIDEST_REACH = 28  # bits

_Finds = Generator[None, None, Finding | None]


def try_chosen_uniforms(
    subject: Subject, shape: Shape, settings: AuditSettings, evidence: Evidence
) -> Steps:
    """Makes the search, if the subject allows one, and records its outcome."""
    with subject.trials() as trials:
        if not trials:
            return
        tasks = tasks_for(subject, shape)
        if trials.calls_are_slow and not settings.fixed_shape:
            tiny = tasks_for(subject, (*_FEW_THREADS, shape[2]))
            trials.load(tiny[0].inputs(), tiny[0].shape)
            tasks = tasks if _faults(tiny[0], trials.call()) else tiny
        search = _Search(trials, settings)
        evidence.rare = yield from search.run(tasks)
    if search.cases_tried:
        evidence.add([CHOSEN_UNIFORMS])
    else:
        why = "it goes wrong without them." if search.fails_unaided else trials.why_none
        evidence.skip(why, CHOSEN_UNIFORMS)


class _Search:
    """Tries the likeliest cases first, since a slow sampler has time for only a few.

    A *place* is where a call goes wrong: a thread, or for the whole call a finding's code.
    """

    def __init__(self, trials: Trials, settings: AuditSettings) -> None:
        self._trials, self._settings = trials, settings
        self._calls, self._seconds = 0, 0.0
        self._first: dict[Task, Trial] = {}
        """An ordinary call, from before any number was chosen."""
        self._controls: dict[Task, Counter[object]] = {}
        self.fails_unaided: set[Task] = set()
        self.cases_tried = 0

    def run(self, tasks: list[Task]) -> _Finds:
        """Returns the first fault. Raises MisbehavedError if the sampler does not get over it."""
        for stage, task in itertools.product(range(_STAGES), tasks):
            if self._is_spent(task):
                break
            if finding := (yield from self._search(task, stage)):
                return finding
        return None

    def _search(self, task: Task, stage: int) -> _Finds:
        self._trials.load(task.inputs(), task.shape)
        if not stage:
            yield from self._begin(task)
        cases = _cases(task, self._first[task].numbers, stage)
        if not cases or task in self.fails_unaided:
            return None
        suspects = self._trials.screen(cases, task.wrong)
        self.cases_tried += len(cases) - len(suspects)
        for case in suspects:
            if self._is_spent(task) or task in self.fails_unaided:
                break
            trial = yield from self._call(case)
            self.cases_tried += trial.replaced is not None
            if _provoked(task, trial) and (finding := (yield from self._prove(task, case, trial))):
                return finding
        return None

    def _begin(self, task: Task) -> Steps:
        trial = self._first[task] = yield from self._call()
        if isinstance(trial.result, Finding) and trial.result.code == HANG.code:
            raise MisbehavedError(trial.result)
        if isinstance(trial.result, Finding) or task.wrong(trial.result).mean() > 1 / 4:
            self.fails_unaided.add(task)

    def _prove(self, task: Task, case: Chosen, trial: Trial) -> _Finds:
        """Returns the finding if the same place goes wrong again, and seldom does unaided."""
        if HANG.code in _faults(task, trial):  # Each takes long, so once more must do.
            again = _provoked(task, (yield from self._call(case)))
            return proof(task, case, trial, HANG.code) if HANG.code in again else None
        if task not in self._controls:
            yield from self._control(task, case, trial)
        unaided, seen = self._controls[task], Counter[object]()
        needed = _REPEATS - 2 if unaided else 2  # It may also depend on the call's other numbers.
        for left in reversed(range(_REPEATS)):
            trial = yield from self._call(case)
            seen.update(place for place in _provoked(task, trial) if unaided[place] < 3)
            place, times = max(seen.items(), key=lambda item: item[1], default=(None, 0))
            if times + left < needed or task in self.fails_unaided:
                break
            if times >= needed:
                below = yield from self._reach(task, case, place, -1)
                above = yield from self._reach(task, case, place, 1)
                if (chance := (below + above - 1) / WORDS) < _COMMON:
                    return proof(task, case, trial, place, chance)
                self.fails_unaided.add(task)
        return None

    def _control(self, task: Task, case: Chosen, trial: Trial) -> Steps:
        """Counts the faults of ordinary calls. `trial` has just gone wrong with `case`."""
        unaided = self._controls[task] = Counter()
        for _ in range(_CONTROL_CALLS):
            unaided.update(_faults(task, (yield from self._call())))
        for place in _provoked(task, trial):
            if unaided[place] == _CONTROL_CALLS and not _faults(task, self._first[task]):
                finding = proof(task, case, trial, place)  # A state holds a NaN, or a GPU is lost.
                message = f"{finding.message} Every later call goes wrong too."
                raise MisbehavedError(replace(finding, message=message))
        if unaided.total() > 4 * _COMMON * _CONTROL_CALLS * math.prod(task.shape[:2]):
            self.fails_unaided.add(task)

    def _reach(
        self, task: Task, case: Chosen, place: object, direction: int
    ) -> Generator[None, None, int]:
        """Returns how many words in a row do the same harm, rounded down to a power of two."""
        harmful, harmless = 0, _WIDEST_REACH
        while harmless - harmful > 1:
            bits = (harmful + harmless) // 2
            near = Chosen(case.number, case.word + direction * (2**bits - 1))
            if 0 <= near.word < WORDS and place in _provoked(task, (yield from self._call(near))):
                harmful = bits
            else:
                harmless = bits
        return 1 << harmful

    def _call(self, chosen: Chosen | None = None) -> Generator[None, None, Trial]:
        before, start = self._seconds, time.perf_counter()
        trial = self._trials.call(chosen)
        self._calls, self._seconds = self._calls + 1, before + time.perf_counter() - start
        if self._seconds // SLICE_SECONDS > before // SLICE_SECONDS:
            yield
        return trial

    def _is_spent(self, task: Task) -> bool:
        """With `draws`, the clock decides nothing."""
        settings, is_early = self._settings, self._calls < _LEAST_CALLS
        if settings.draws:
            cost = max(_DRAWS_PER_CALL, math.prod(task.shape) / _SHARE)
            return not is_early and bool(self._calls * cost > settings.draws)
        return bool(self._seconds > max(_SHARE * settings.seconds, _LEAST_SECONDS * is_early))


def _cases(task: Task, numbers: int, stage: int) -> list[Chosen]:
    """Lists the cases of one stage, for a call that draws this many numbers.

    The ends come before the boundaries, and a thread's first number before its later ones.
    """
    threads = math.prod(task.shape[:2])
    each = range(min(-(-numbers // threads), _MOST_NUMBERS))
    # A thread's numbers come in a row, or in turns with the other threads'.
    own = [*dict.fromkeys(number for nth in each for number in (nth, nth * threads))]
    boundaries = task.boundary_words() if stage > 1 else []
    stages = [
        [(own[:1], _ENDS)],
        [(own[1:3], _ENDS), (own[:1], _NEAR_ENDS)],
        [(own[3:], _ENDS), (own[:1], boundaries)],
        [(own[1:], _NEAR_ENDS), (own[1:3], boundaries)],
    ]
    return [Chosen(n, word) for some, words in stages[stage] for n in some for word in words]


def _faults(task: Task, trial: Trial) -> list[object]:
    """Returns the places where the call went wrong."""
    if isinstance(trial.result, Finding):
        return [trial.result.code]
    return [tuple(thread) for thread in np.argwhere(task.wrong(trial.result)).tolist()]


def _provoked(task: Task, trial: Trial) -> list[object]:
    """Returns those faults that the chosen number can be blamed for."""
    is_ours = isinstance(trial.result, Finding) and trial.result.severity != "error"
    return _faults(task, trial) if trial.replaced and not (is_ours or task.excuses(trial)) else []
