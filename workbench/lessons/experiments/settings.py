"""The experiments that a lesson can name. A learner picks among lines of code, and writes none."""

from typing import Any, ClassVar, NamedTuple

import param

from workbench.auditing.settings import AuditSettings
from workbench.core.common_checks import BROADCAST, INF, NAN
from workbench.core.settings import Settings
from workbench.inspecting.arrays.check import DTYPE, ORDER
from workbench.inspecting.rollouts.boundaries import BOUNDARY
from workbench.inspecting.rollouts.formulas import RETURNS
from workbench.learn.checks import UNSOLVED
from workbench.learn.offline.checks import FEW_EPISODES, SUPPORT
from workbench.learn.ppo.settings import TrainSettings
from workbench.samplers.catalogue import GALLERY
from workbench.samplers.checks import BIAS, IMPOSSIBLE_ACTION, LOG_PROB, OUT_OF_RANGE
from workbench.samplers.settings import RandomnessSettings, SamplerSettings
from workbench.watching.rules.learning.checks import MISALIGNED, TARGET

TIMED_ROWS = (1, 100, 10_000, 250_000)


def _choice(label: str, doc: str, options: dict[str, str]) -> Any:
    """Returns a menu. `options` maps each name to its words, and the first is the default."""
    objects = {words: name for name, words in options.items()}
    return param.Selector(default=next(iter(options)), objects=objects, label=label, doc=doc)


class ExperimentSettings(Settings):
    """The settings of a small program that is written for a lesson.

    A subclass in this module is all that a lesson's header needs to name it.
    """

    job = "workbench.lessons.experiments.job:ExperimentJob"
    experiment: ClassVar[str]
    """Its name in a lesson's header."""
    runner: ClassVar[str]
    """The function that runs it, from the settings and a device to an `Outcome`.

    It is named rather than imported, because the web server must not import torch.
    """
    measures: ClassVar[dict[str, str]]
    """What it measures, each with a sentence."""
    codes: ClassVar[tuple[str, ...]] = ()
    """The findings that a goal may ask for."""


class StopwatchSettings(ExperimentSettings):
    experiment = "stopwatch"
    runner = "workbench.lessons.experiments.stopwatch:run"
    measures: ClassVar = {
        "claimed_speed_up": "The rival's time over ours, by the stopwatch as you have set it.",
        "honest_speed_up": "The same, warmed up, waited for, like for like, as a median.",
        "finished": "The share of the calls that had finished when the stopwatch stopped.",
        "first_call": "Our first call's time, as a multiple of a warm one's.",
        "overhead": "The time of a call with one row, as a share of a call with these rows.",
    }
    rows = _choice("Rows", "Drawn by each call.", {str(n): f"{n:,}" for n in TIMED_ROWS})
    warm_up = param.Boolean(False, label="Warm up", doc="Calls each once before the clock starts.")
    wait = param.Boolean(
        True, label="Synchronise", doc="Waits for the device before the clock stops."
    )
    like_for_like = param.Boolean(
        False, label="Like for like", doc="Off, the rival also does a softmax and validates."
    )


LOSSES = {
    "squeeze": "(values.squeeze(-1) - returns).pow(2).mean()",
    "column": "(values - returns[:, None]).pow(2).mean()",
    "plain": "(values - returns).pow(2).mean()",
    "library": "mse_loss(values, returns)",
}


class BroadcastSettings(ExperimentSettings):
    experiment = "broadcast"
    runner = "workbench.lessons.experiments.scripts:run_broadcast"
    measures: ClassVar = {
        "explained": "The share of the returns' variance that the trained critic explains.",
        "last_loss": "What the script would print at its last step.",
    }
    codes = (BROADCAST.code,)
    loss = _choice("Loss", "The line under test.", LOSSES)


DISTANCES = {
    "root": "squared.sqrt()",
    "replaced": "squared.sqrt().nan_to_num()",
    "after": "squared.sqrt() + 1e-8",
    "selected": "torch.where(squared > 0, squared.sqrt(), 0)",
    "inside": "(squared + 1e-8).sqrt()",
    "norm": "miss.norm(dim=-1)",
}


class NanSettings(ExperimentSettings):
    experiment = "nan"
    runner = "workbench.lessons.experiments.scripts:run_nan"
    measures: ClassVar = {
        "steps": "Optimiser steps before the script ended, of 30.",
        "bad_losses": "How many of its losses were NaN or infinite.",
    }
    codes = (NAN.code, INF.code)
    distance = _choice("Distance", "The line under test.", DISTANCES)


_TYPES = {"float32": "float32", "float64": "float64", "int32": "int32"}


class BytesSettings(ExperimentSettings):
    experiment = "bytes"
    runner = "workbench.lessons.experiments.misreading:run"
    measures: ClassVar = {
        "nonfinite": "How many of the values that were read are NaN or infinite.",
        "right": "The share of the values that were read as they were written.",
    }
    codes = (DTYPE.code, ORDER.code, NAN.code, INF.code)
    written = _choice(
        "The solver writes", "Its type.", {"float64": "float64", "float32": "float32"}
    )
    read = _choice("The agent reads", "The type that it takes the same bytes for.", _TYPES)
    order = _choice(
        "Byte order", "The solver's. The agent's is little.", {"little": "little", "big": "big"}
    )


class SquashingSettings(ExperimentSettings):
    experiment = "squashing"
    runner = "workbench.lessons.experiments.squashing:run"
    measures: ClassVar = {
        "area": "Under the claimed density, from −1 to 1. A density's is 1.",
        "largest_gap": "Between the claimed density and the draws' own, in any bin.",
    }
    codes = (LOG_PROB.code,)
    log_prob = _choice(
        "Log-probability",
        "What is returned with action = tanh(u).",
        {
            "unsquashed": "log N(u)",
            "of-action": "log N(action)",
            "added": "log N(u) + log(1 − action²)",
            "corrected": "log N(u) − log(1 − action²)",
            "twice": "log N(u) − 2 log(1 − action²)",
        },
    )
    mean = param.Number(0.3, bounds=(-1, 1), label="Mean", doc="Of u, before the squash.")
    log_std = param.Number(-0.2, bounds=(-2, 0), label="Log std", doc="Of u.")


class ReturnsSettings(ExperimentSettings):
    experiment = "returns"
    runner = "workbench.lessons.experiments.returns:run"
    measures: ClassVar = {
        "wrong": "The share of the advantages that differ from the right ones.",
        "bias": "The mean of the advantages less that of the right ones.",
    }
    codes = (BOUNDARY.code, RETURNS.code)
    at_a_fall = _choice(
        "When the pole falls",
        "The episode is terminated.",
        {"stop": "nothing more is earned", "carry": "go on into the next episode"},
    )
    at_the_limit = _choice(
        "At the time limit",
        "The episode is truncated.",
        {
            "bootstrap": "add the last state's value",
            "stop": "nothing more is earned",
            "carry": "go on into the next episode",
        },
    )


class LogsSettings(ExperimentSettings):
    experiment = "logs"
    runner = "workbench.lessons.experiments.logs:run"
    measures: ClassVar = {
        "effective_episodes": "The logs' episodes, weighted by how well they follow the policy.",
        "error": "How far the weighted doubly robust estimate is from the true return.",
    }
    codes = (SUPPORT.code, FEW_EPISODES.code)
    random_share = param.Number(
        0.0, bounds=(0, 1), label="Random share of the logs", doc="The other actions are optimal."
    )
    episodes = param.Integer(500, bounds=(10, 2000), label="Episodes", doc="In the logs.")


TARGETS = {
    "masked": "r + γ * ~ended * best(s2)",
    "unmasked": "r + γ * best(s2)",
    "inverted": "r + γ * ended * best(s2)",
    "present": "r + γ * ~ended * best(s)",
    "timed-out": "r + γ * ~(ended | cut) * best(s2)",
}
ORDERS = {
    "stored-first": "step, store, move on, choose",
    "moved-first": "step, move on, store, choose",
    "chosen-first": "step, choose, store, move on",
}


class CorridorSettings(ExperimentSettings):
    experiment = "corridor"
    runner = "workbench.lessons.experiments.corridor:run"
    measures: ClassVar = {
        "error": "The mean gap between the learnt values and the true ones, which lie in 0 to 1.",
        "preference": "How much more right is worth than left, on average. Truly, it is 0.29.",
        "last_loss": "What the script would print at its last step.",
    }
    codes = (TARGET.code, MISALIGNED.code)
    target = _choice("Target", "What the value of the action is trained towards.", TARGETS)
    order = _choice("Order", "Of the four lines that gather the data.", ORDERS)
    show_buffer = param.Boolean(
        False, label="Show the buffer", doc="Lists its first rows beside what happened."
    )


class Experiment(NamedTuple):
    """What a lesson can run: its settings, what it measures, and the codes that it can find."""

    settings_type: type[Settings]
    measures: dict[str, str]
    codes: tuple[str, ...]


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
        (BIAS.code, IMPOSSIBLE_ACTION.code, OUT_OF_RANGE.code),
    ),
    "randomness": Experiment(
        RandomnessSettings,
        _DRAWS,
        (BIAS.code, *(code for code in _AUDITED if code.startswith("stream."))),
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
        (UNSOLVED.code, NAN.code, INF.code),
    ),
    **{
        kind.experiment: Experiment(kind, kind.measures, kind.codes)
        for kind in ExperimentSettings.__subclasses__()
    },
}
