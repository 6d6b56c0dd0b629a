"""A lesson, the experiments that one can run, and the goals that it can set."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.auditing.settings import AuditSettings
from workbench.core.findings import Report
from workbench.core.settings import Settings
from workbench.learn.ppo.settings import TrainSettings
from workbench.lessons.experiments import settings as labs
from workbench.samplers.catalogue import GALLERY
from workbench.samplers.settings import RandomnessSettings, SamplerSettings

MYSTERY = "mystery"
COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Experiment(NamedTuple):
    settings_type: type[Settings]
    measures: dict[str, str]
    codes: tuple[str, ...]


def _lab(kind: type[labs.LabSettings]) -> Experiment:
    return Experiment(kind, kind.measures, kind.codes)


_AUDITED = tuple(dict.fromkeys(broken.code for broken in GALLERY.values()))
_DRAWS = {"draws": "How many actions each thread has drawn."}

EXPERIMENTS = {
    "sampler": Experiment(
        SamplerSettings,
        {
            **_DRAWS,
            "error": "The root of the mean squared gap between frequencies and targets.",
            "softmax_gap": "The most that a softmax would change a probability of the target.",
        },
        ("sampler.bias", "sampler.impossible-action", "sampler.out-of-range"),
    ),
    "randomness": Experiment(
        RandomnessSettings,
        _DRAWS,
        ("sampler.bias", *(code for code in _AUDITED if code.startswith("stream."))),
    ),
    "audit": Experiment(AuditSettings, {"all_draws": "Over all threads and probes."}, _AUDITED),
    "training": Experiment(
        TrainSettings,
        {
            "final_return": "The mean of fresh episodes, after training.",
            "largest_kl": "The furthest that one update moved the policy, in nats.",
            "largest_clip_fraction": "The largest share of a batch that left the clip range.",
            "least_entropy": "The lowest that the policy's entropy fell, in nats.",
        },
        ("train.unsolved", "value.nan", "value.inf"),
    ),
    "stopwatch": _lab(labs.StopwatchLab),
    "broadcast": _lab(labs.BroadcastLab),
    "nan": _lab(labs.NanLab),
    "bytes": _lab(labs.BytesLab),
    "squashing": _lab(labs.SquashingLab),
    "returns": _lab(labs.ReturnsLab),
    "logs": _lab(labs.LogsLab),
}


class Condition(NamedTuple):
    """`name` is a measure, a setting, "finding" (of the code `value`) or "clean"."""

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


@dataclass(frozen=True)
class Step:
    heading: str
    text: str
    """In Markdown. The prediction's is its explanation, which waits for the goal."""
    goal: tuple[Condition, ...]


@dataclass(frozen=True)
class Lesson:
    name: str
    title: str
    experiment: str
    settings: Settings
    controls: dict[str, list[Any]]
    """Each shown setting, with the options that it is narrowed to, if any."""
    introduction: str
    question: str
    choices: tuple[str, ...]
    answer: int
    steps: tuple[Step, ...]
    """The first is the prediction's."""
