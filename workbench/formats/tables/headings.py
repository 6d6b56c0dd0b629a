"""What the name of a column or a series says about it."""

import re
from collections.abc import Iterable

from workbench.formats.contents import words_of

LOSSES = {"loss", "losses", "surrogate", "objective"}

# The best first: environment steps compare across runs, and iterations do not.
_STEP_NAMES = (
    "total timesteps",
    "timesteps total",
    "num env steps sampled lifetime",
    "num env steps sampled",
    "global step",
    "total env interacts",
    "total steps",
    "env steps",
    "env step",
    "timesteps",
    "timestep",
    "time step",
    "step",
    "steps",
    "frames",
    "frame",
    "training iteration",
    "iteration",
    "iterations",
    "iter",
    "update",
    "epoch",
    "episode",
)


def metric_name(name: str) -> str:
    """Returns the name as it was logged. W&B exports a metric as `RUN - metric`."""
    return name.rpartition(" - ")[2]


def leaf_words(name: str) -> list[str]:
    """Returns the words of a metric without its group, and without W&B's `__MIN` or `__MAX`."""
    return words_of(re.sub(r"__M(IN|AX)$", "", metric_name(name)).rpartition("/")[2])


def step_name(names: list[str]) -> str | None:
    """Returns the name that counts the steps of a whole table, not only of one of its runs."""
    shared = (name for name in reversed(names) if name == metric_name(name))
    by_words = {" ".join(leaf_words(name)): name for name in shared}
    return next((by_words[words] for words in _STEP_NAMES if words in by_words), None)


def has_loss(names: Iterable[str]) -> bool:
    return any(LOSSES.intersection(words_of(metric_name(name))) for name in names)
