"""What the settings of every training run have. Each preset is a subclass."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import param

from workbench.core.settings import Settings
from workbench.core.snapshots import Snapshot


class RunSettings(Settings):
    """The settings of a training run, whatever its algorithm."""

    job = "workbench.learn.job:TrainingJob"
    saves_a_run = True
    preset: ClassVar[str]
    learner: ClassVar[str]
    """The `Learner` that trains it, as "module:name". Like `job`, it is named, not imported."""
    featured: ClassVar[tuple[str, ...]] = ()
    """The settings that the page shows first. The rest are folded away."""
    # The others decide what a checkpoint's tensors mean.
    changeable_on_resume: ClassVar[tuple[str, ...]] = (
        "total_steps",
        "device",
        "threads",
        "eval_episodes",
        "checkpoint_seconds",
    )

    total_steps = param.Integer(
        400_000, bounds=(1, 10**12), label="Total steps", doc="Summed over all environments."
    )
    threads = param.Integer(
        1, bounds=(1, 1024), label="CPU threads", doc="More pay off only for large batches."
    )
    eval_episodes = param.Integer(
        100, bounds=(1, 100_000), label="Eval episodes", doc="Played before and after."
    )
    checkpoint_seconds = param.Number(
        1.0, bounds=(0, 86_400), label="Checkpoint every (s)", doc="0 saves after every update."
    )

    @property
    def subject(self) -> str:
        """The name of the task, which names the run's folder and its report's target."""
        return self.preset

    @property
    def goal(self) -> float | None:
        """The return that a finished run must reach to avoid a warning, if one is known."""
        return None

    def command_words(self) -> list[str]:
        return ["train", self.preset, *self.as_assignments()]

    def stored(self) -> dict[str, Any]:
        """Returns the values from which `settings_from` rebuilds these settings."""
        return {"preset": self.preset, **self.values()}


@dataclass(frozen=True)
class TrainingSnapshot(Snapshot):
    """A run's progress. The page reads the curves from the run's folder instead."""

    run: Path | None
    step: int
    total_steps: int
    mean_return: float | None
