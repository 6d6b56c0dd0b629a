"""Searches for a random number on which a sampler goes wrong, and proves that it is to blame."""

import bisect
import math
import time
from collections import Counter
from dataclasses import replace

import numpy as np

from workbench.auditing.chosen_uniforms.tasks import Task, tasks_for
from workbench.auditing.chosen_uniforms.wording import proof
from workbench.auditing.evidence import Evidence
from workbench.auditing.settings import AuditSettings
from workbench.auditing.subjects.base import MisbehavedError, Shape, Subject
from workbench.auditing.subjects.hosted.numbers import WORDS, Chosen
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
_SHARE, _LEAST_SECONDS = 0.1, 3


def try_chosen_uniforms(
    subject: Subject, shape: Shape, settings: AuditSettings, evidence: Evidence
) -> None:
    """Makes the search, if the subject allows one, and records its outcome."""
    with subject.trials() as trials:
        if not trials:
            return
        tasks = tasks_for(subject, shape)
        if trials.calls_are_slow and not settings.fixed_shape:
            tiny = tasks_for(subject, (*_FEW_THREADS, shape[2]))
            trials.load(tiny[0].inputs(), tiny[0].shape)
            tasks = tasks if _faults(tiny[0], trials.call()) else tiny
        search = Search(trials, settings)
        evidence.rare = search.run(tasks)
    if search.cases_tried:
        evidence.add([CHOSEN_UNIFORMS])
    else:
        why = "it goes wrong without them." if search.fails_unaided else trials.why_none
        evidence.skip(why, CHOSEN_UNIFORMS)


class Search:
    """Tries the likeliest cases first, since a slow sampler has time for only a few."""

    def __init__(self, trials: Trials, settings: AuditSettings) -> None:
        self._trials, self._settings = trials, settings
        self._start, self._calls = time.perf_counter(), 0
        self._numbers: dict[Task, int] = {}
        """How many a call draws; 0 if there is nothing to choose, or no need to."""
        self._at_first: dict[Task, list[object]] = {}
        """What went wrong before any number was chosen."""
        self._controls: dict[Task, Counter[object]] = {}
        self.cases_tried, self.fails_unaided = 0, False

    def run(self, tasks: list[Task]) -> Finding | None:
        """Returns the first fault. Raises MisbehavedError if the sampler does not get over it."""
        for stage in range(_STAGES):
            for task in tasks:
                if self._is_spent(task):
                    return None
                if finding := self._search(task, stage):
                    return finding
        return None

    def _search(self, task: Task, stage: int) -> Finding | None:
        if self._numbers.get(task) == 0:
            return None
        self._trials.load(task.inputs(), task.shape)
        if not stage:
            self._count_numbers(task)
        cases = _cases(task, self._numbers[task], stage)
        suspects = self._trials.screen(cases, task.wrong) if cases else []
        self.cases_tried += len(cases) - len(suspects)
        for case in suspects:
            if self._is_spent(task) or not self._numbers[task]:
                break
            trial = self._call(case)
            self.cases_tried += trial.replaced is not None
            if _provoked(task, trial) and (finding := self._prove(task, case, trial)):
                return finding
        return None

    def _count_numbers(self, task: Task) -> None:
        trial = self._call()
        self._numbers[task], self._at_first[task] = trial.numbers, _faults(task, trial)
        if isinstance(trial.result, Finding) and trial.result.code == HANG.code:
            raise MisbehavedError(trial.result)
        if isinstance(trial.result, Finding) or task.wrong(trial.result).mean() > 1 / 8:
            self._give_up(task)

    def _prove(self, task: Task, case: Chosen, trial: Trial) -> Finding | None:
        """Returns the finding if the same thread goes wrong again, and seldom does unaided."""
        if isinstance(trial.result, Finding) and trial.result.code == HANG.code:
            again = _provoked(task, self._call(case))  # Each takes long, so once must do.
            return proof(task, case, trial, trial.result) if trial.result.code in again else None
        unaided = self._control(task, case, trial)
        if not self._numbers[task]:
            return None
        seen: Counter[object] = Counter()
        needed = _REPEATS - 2 if unaided else 2  # It may also depend on the call's other numbers.
        for left in reversed(range(_REPEATS)):
            trial = self._call(case)
            seen.update(place for place in _provoked(task, trial) if unaided[place] < 3)
            place, times = max(seen.items(), key=lambda item: item[1], default=(None, 0))
            if times >= needed:
                chance = self._chance(task, case, place)
                if chance < _COMMON:
                    return proof(task, case, trial, _describe(task, trial, place), chance)
                self._give_up(task)
            if times + left < needed or not self._numbers[task]:
                break
        return None

    def _control(self, task: Task, case: Chosen, trial: Trial) -> Counter[object]:
        """Counts the faults of ordinary calls. `trial` has just gone wrong with `case`."""
        if task not in self._controls:
            later = (_faults(task, self._call()) for _ in range(_CONTROL_CALLS))
            unaided = self._controls[task] = Counter(place for each in later for place in each)
            for place in _provoked(task, trial):
                # It was sound before. So its state now holds a NaN, or the GPU is lost.
                if unaided[place] == _CONTROL_CALLS and place not in self._at_first[task]:
                    finding = proof(task, case, trial, _describe(task, trial, place))
                    message = f"{finding.message} Every later call goes wrong too."
                    raise MisbehavedError(replace(finding, message=message))
            if unaided.total() > 4 * _COMMON * _CONTROL_CALLS * math.prod(task.shape[:2]):
                self._give_up(task)
        return self._controls[task]

    def _chance(self, task: Task, case: Chosen, place: object) -> float:
        """Returns the share of all words that do the same harm, to within a factor of two."""

        def reach(direction: int) -> int:
            def is_harmless(bits: int) -> bool:
                near = Chosen(case.number, case.word + direction * (2**bits - 1))
                return not 0 <= near.word < WORDS or place not in _provoked(task, self._call(near))

            return int(2 ** bisect.bisect_left(range(1, 28), True, key=is_harmless))

        return (reach(-1) + reach(1) - 1) / WORDS

    def _give_up(self, task: Task) -> None:
        self._numbers[task], self.fails_unaided = 0, True

    def _call(self, chosen: Chosen | None = None) -> Trial:
        self._calls += 1
        return self._trials.call(chosen)

    def _is_spent(self, task: Task) -> bool:
        """With `draws`, the clock decides nothing."""
        settings, is_early = self._settings, self._calls < _LEAST_CALLS
        if settings.draws:
            cost = max(_DRAWS_PER_CALL, math.prod(task.shape) / _SHARE)
            return not is_early and bool(self._calls * cost > settings.draws)
        seconds = max(_SHARE * settings.seconds, _LEAST_SECONDS * is_early)
        return bool(time.perf_counter() - self._start > seconds)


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
    """Returns what went wrong: the code of a failed call, or each thread with a wrong result."""
    if isinstance(trial.result, Finding):
        return [trial.result.code]
    return [tuple(thread) for thread in np.argwhere(task.wrong(trial.result)).tolist()]


def _provoked(task: Task, trial: Trial) -> list[object]:
    """Returns those faults that the chosen number can be blamed for."""
    is_ours = isinstance(trial.result, Finding) and trial.result.severity != "error"
    return _faults(task, trial) if trial.replaced and not (is_ours or task.excuses(trial)) else []


def _describe(task: Task, trial: Trial, place: object) -> Finding:
    if isinstance(trial.result, Finding):
        return trial.result
    assert isinstance(place, tuple)
    return task.describe(trial.result, *place)
