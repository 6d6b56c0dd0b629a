"""A lesson's goals: reading them, making sure that a learner could meet them, and judging them."""

import itertools
import math
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import param

from workbench.core.errors import InputError, SettingError, suggest
from workbench.core.findings import Report
from workbench.core.settings import Settings, setting_name
from workbench.lessons.experiments.settings import Experiment

COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_COMPARISON = re.compile(r"(?s)(.+?)\s*(<=|>=|!=|==?|<|>)\s*(.+)")


class Condition(NamedTuple):
    """One part of a goal.

    `name` is a measure, a setting, "finding" (of the code `value`) or "clean".
    """

    name: str
    comparison: str = ""
    value: Any = None

    def holds(self, report: Report, facts: Mapping[str, Any]) -> bool:
        serious = [finding.code for finding in report.findings if finding.severity != "note"]
        if self.name == "clean":
            return report.conclusive and not serious
        if self.name == "finding":
            return self.value in serious
        return self.accepts(facts.get(self.name))

    def accepts(self, found: Any) -> bool:
        return found is not None and bool(COMPARISONS[self.comparison](found, self.value))


def read_goal(
    conditions: Iterable[str],
    experiment: Experiment,
    settings: Settings,
    controls: Mapping[str, list[Any]],
) -> tuple[Condition, ...]:
    """Parses a goal, and refuses one that the lesson's controls could never meet."""
    goal = tuple(_condition(words, experiment, settings) for words in conditions)
    names = [condition.name for condition in goal]
    if not goal:
        raise InputError("it is empty. For a step that is only read, leave the line out.")
    if "clean" in names and "finding" in names:
        raise InputError("`clean` and a finding cannot hold at once.")
    if "clean" in names and not experiment.codes:
        raise InputError("`clean` would always hold, since this experiment runs no checks.")
    if "draws" in experiment.measures:
        counts = [each.comparison for each in goal if each.name == "draws"]
        if {*counts} - {">", ">="}:
            raise InputError("draws rises in leaps, so compare it with >= or >.")
    for name in dict.fromkeys(each.name for each in goal if each.comparison):
        tests = [each for each in goal if each.name == name]
        if name in experiment.measures:
            _require_one(_around(tests), tests, f"no value of {name} meets it.")
        else:
            values, why = _within_reach(name, tests, settings, controls)
            _require_one(values, tests, why)
    return goal


def _condition(words: str, experiment: Experiment, settings: Settings) -> Condition:
    first, _, code = words.lower().partition(" ")
    if words.lower() == "clean":
        return Condition("clean")
    if first == "finding":
        if (code := code.strip()) not in experiment.codes:
            hint = suggest(code, experiment.codes) if experiment.codes else ""
            raise InputError(f"this experiment never finds {code!r}. {hint}".strip())
        return Condition("finding", value=code)
    parts = _COMPARISON.fullmatch(words.replace("≤", "<=").replace("≥", ">=").replace("≠", "!="))
    if not parts:
        raise InputError(
            f"{words!r} is not `clean`, `finding CODE`, or a test by {' '.join(COMPARISONS)}."
        )
    name, sign, value = setting_name(parts[1]), parts[2].replace("==", "="), parts[3]
    if name in experiment.measures:
        return Condition(name, sign, _number(name, value))
    if name not in settings.fields():
        hint = suggest(name, [*experiment.measures, *settings.fields()])
        raise InputError(f"{name!r} is no measure or setting. {hint}")
    wanted = getattr(settings.changed({name: value}), name)
    if sign not in ("=", "!=") and type(wanted) not in (int, float):
        raise SettingError(name, "it is no number, so compare it with = or !=.")
    return Condition(name, sign, wanted)


def _number(name: str, text: str) -> float:
    in_thousands = re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text)
    try:
        number = float(text.replace(",", "" if in_thousands else "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{name} is compared with {text!r}, which is no number.")
    return number


def _within_reach(
    name: str, tests: list[Condition], settings: Settings, controls: Mapping[str, list[Any]]
) -> tuple[list[Any], str]:
    """Returns values that represent all that the learner can give a setting, and a refusal."""
    field, start = settings.fields()[name], getattr(settings, name)
    if name not in controls:
        return [start], f"{name} stays {start}, since it is not among the controls."
    why = f"the control {name} has no value that meets it."
    if isinstance(field, param.Selector):
        return controls[name] or list(field.objects), why
    if isinstance(field, param.Boolean):
        return [False, True], why
    if isinstance(field, param.Number):
        bounds: Any = field.bounds
        return [start, *(v for v in _around(tests) if bounds[0] <= v <= bounds[1])], why
    return [start, *(test.value for test in tests), object()], why


def _around(tests: list[Condition]) -> list[float]:
    """Returns the numbers that the tests name, and one from each interval that those bound."""
    named = sorted({test.value for test in tests if test.value is not None}) or [0]
    between = [(low + high) / 2 for low, high in itertools.pairwise(named)]
    outside = math.nextafter(named[0], -math.inf), math.nextafter(named[-1], math.inf)
    return [*named, *between, *outside]


def _require_one(values: list[Any], tests: list[Condition], why: str) -> None:
    if not any(all(test.accepts(value) for test in tests) for value in values):
        raise InputError(why)
