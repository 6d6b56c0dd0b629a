"""The lessons' own experiments. A learner picks among lines of code, and never writes one."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import param

from workbench.core.settings import Settings
from workbench.core.snapshots import Array, Snapshot
from workbench.inspecting.snapshots import RolloutPicture

TIMED_ROWS = (1, 100, 10_000, 250_000)


def _choice(label: str, doc: str, options: dict[str, str]) -> Any:
    """`options` maps each name to its words. The first is the default."""
    objects = {words: name for name, words in options.items()}
    return param.Selector(default=next(iter(options)), objects=objects, label=label, doc=doc)


class LabSettings(Settings):
    job = "workbench.lessons.job:LabJob"
    measures: ClassVar[dict[str, str]]
    """What it measures, each with a sentence."""
    codes: ClassVar[tuple[str, ...]] = ()


class StopwatchLab(LabSettings):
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


class BroadcastLab(LabSettings):
    measures: ClassVar = {
        "explained": "The share of the returns' variance that the trained critic explains.",
        "last_loss": "What the script would print at its last step.",
    }
    codes = ("shape.broadcast",)
    loss = _choice("Loss", "The line under test.", LOSSES)


DISTANCES = {
    "root": "squared.sqrt()",
    "replaced": "squared.sqrt().nan_to_num()",
    "after": "squared.sqrt() + 1e-8",
    "selected": "torch.where(squared > 0, squared.sqrt(), 0)",
    "inside": "(squared + 1e-8).sqrt()",
    "norm": "miss.norm(dim=-1)",
}


class NanLab(LabSettings):
    measures: ClassVar = {
        "steps": "Optimiser steps before the script ended, of 30.",
        "bad_losses": "How many of its losses were NaN or infinite.",
    }
    codes = ("value.nan", "value.inf")
    distance = _choice("Distance", "The line under test.", DISTANCES)


_TYPES = {"float32": "float32", "float64": "float64", "int32": "int32"}


class BytesLab(LabSettings):
    measures: ClassVar = {
        "nonfinite": "How many of the values that were read are NaN or infinite.",
        "right": "The share of the values that were read as they were written.",
    }
    codes = ("bytes.dtype", "bytes.order", "value.nan", "value.inf")
    written = _choice(
        "The solver writes", "Its type.", {"float64": "float64", "float32": "float32"}
    )
    read = _choice("The agent reads", "The type that it takes the same bytes for.", _TYPES)
    order = _choice(
        "Byte order", "The solver's. The agent's is little.", {"little": "little", "big": "big"}
    )


class SquashingLab(LabSettings):
    measures: ClassVar = {
        "area": "Under the claimed density, from −1 to 1. A density's is 1.",
        "largest_gap": "Between the claimed density and the draws' own, in any bin.",
    }
    codes = ("sampler.log-prob",)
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


class ReturnsLab(LabSettings):
    measures: ClassVar = {
        "wrong": "The share of the advantages that differ from the right ones.",
        "bias": "The mean of the advantages less that of the right ones.",
    }
    codes = ("rollout.boundary", "rollout.returns")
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


class LogsLab(LabSettings):
    measures: ClassVar = {
        "effective_episodes": "The logs' episodes, weighted by how well they follow the policy.",
        "error": "How far the weighted doubly robust estimate is from the true return.",
    }
    codes = ("ope.support", "ope.few-episodes")
    random_share = param.Number(
        0.0, bounds=(0, 1), label="Random share of the logs", doc="The other actions are optimal."
    )
    episodes = param.Integer(500, bounds=(10, 2000), label="Episodes", doc="In the logs.")


@dataclass(frozen=True)
class Trace:
    label: str
    x: Array
    y: Array
    style: Literal["line", "dots"] = "line"


@dataclass(frozen=True)
class Chart:
    """A lab always gives the same charts, with the same traces."""

    title: str
    x: str
    y: str
    explain: str
    traces: tuple[Trace, ...]
    log_axes: str = ""


@dataclass(frozen=True)
class LabSnapshot(Snapshot):
    measures: dict[str, float] = field(default_factory=dict)
    charts: tuple[Chart, ...] = ()
    listing: str = ""
    rollout: RolloutPicture | None = None
