"""Words the finding for a chosen uniform: the proof, how often it happens, and what to do."""

from dataclasses import replace

import numpy as np

from workbench.auditing.chosen_uniforms.tasks import Task
from workbench.auditing.subjects.numbers import WORDS, Chosen, Replaced
from workbench.auditing.subjects.trials import Trial
from workbench.core.findings import Finding

_NEAR = 2**-7  # to an end of the range, also for 16-bit floats
_AT_ZERO = (
    "Make the search pass over actions of probability 0: take the first sum that is greater "
    "than the uniform, without an epsilon."
)
_AT_THE_TOP = (
    "Scale the uniform by the row's own sum, compare without an epsilon, and fall back on the "
    "last action that has some probability."
)
_GUARD = "If it is noise for each action, keep its logarithms finite, and do not divide by 0."
_AT_A_BOUNDARY = (
    "A uniform can equal one of the row's sums. Let each action own just one end of its interval, "
    "and compare without an epsilon."
)
_FOR_NOISE = (
    "Keep the uniform away from that end before taking a logarithm or an inverse CDF, or use the "
    "library's own normal generator."
)


def proof(
    task: Task, case: Chosen, trial: Trial, place: object, chance: float | None = None
) -> Finding:
    """Reports the trial's fault at that place. `chance` is the share of all words that cause it."""
    assert trial.replaced
    fault = trial.result
    if not isinstance(fault, Finding):
        assert isinstance(place, tuple)
        fault = task.describe(fault, *place)
    function, value, drawn_at, bits = trial.replaced
    start, evidence = task.in_context(f"{function} returns {_show(value)}")
    message = f"{start}: {fault.message[0].lower()}{fault.message[1:]}"
    evidence |= {
        "uniform": case.word / WORDS if isinstance(value, int) else value,
        "word": case.word,
        "call": case.number,
    }
    if chance:
        evidence["chance"] = chance = 2.0**-bits if chance * WORDS == 1 else chance
        message = f"{message.removesuffix('.')}. Such a number comes about {_how_often(chance)}."
    line = fault.where if fault.where.file else drawn_at
    where = replace(fault.where, file=line.file, line=line.line)
    fix = _advice(task, trial.replaced, evidence["uniform"], fault.evidence.get("action"))
    return replace(fault, message=message, fix=fix, where=where, evidence=fault.evidence | evidence)


def _show(value: float) -> str:
    if isinstance(value, int):
        return f"{value:#x}"
    return str(np.float32(value) if float(np.float32(value)) == value else value)


def _how_often(chance: float) -> str:
    return f"once in {float(f'{1 / chance:.2g}'):,.0f}"


def _advice(task: Task, replaced: Replaced, uniform: float, action: float | None) -> str:
    """Fits the advice to the value, since generators differ in which ends they can give."""
    function, value = replaced[:2]
    is_low, is_high = abs(uniform) <= _NEAR, uniform >= 1 - _NEAR
    if isinstance(value, int):
        fact = "A large word rounds up when it is turned into a float32." * is_high
    elif value in (0, 1):
        fact = f"{function} can return exactly {value:g}, which makes 1 − u exactly {1 - value:g}."
    elif is_high and value < 1:
        fact = f"{function} comes so near to 1 that a sum, or a narrower type, can round it up."
    else:
        fact = f"{function} comes so near to 0 that 1 − u can round to 1." * is_low
    if task.row is None:
        return f"{fact} {_FOR_NOISE}".strip()
    if not (is_low or is_high):
        return _AT_A_BOUNDARY
    # The sampler may search with 1 − u, so the action says best which end it has met.
    at_the_start = is_low if action is None else action < np.flatnonzero(task.row)[0]
    # A search that finds nothing may also end on the first action.
    advice = [_AT_ZERO] * bool(at_the_start) + [_AT_THE_TOP] * bool(is_high or not at_the_start)
    return " ".join([*advice, _GUARD, fact]).strip()
