"""What a training run needs from an algorithm."""

from abc import ABC, abstractmethod
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from workbench.core.errors import InputError
from workbench.core.findings import Finding
from workbench.cuda.devices import choose_device
from workbench.learn.ranks import current_ranks
from workbench.learn.settings import RunSettings


class InvalidRunError(Exception):
    """Training met an invalid value and must stop, without saving its present state."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class Learner(ABC):
    """A learning algorithm, as a `TrainingRun` drives it.

    The constructor refuses unusable settings, and any method may raise InvalidRunError.
    """

    checked: tuple[str, ...] = ()
    """The codes that it looks for, beyond those of every run."""
    spans_ranks = False
    """Whether it can train under `torchrun`."""

    def __init__(self, settings: RunSettings) -> None:
        self.settings, self.ranks = settings, current_ranks()
        if self.ranks.size > 1 and not self.spans_ranks:
            raise InputError(f"{settings.preset} trains in one process. Start it without torchrun.")
        self.backend, self.why_not_gpu = choose_device(settings.device)
        self.step = 0
        """Counts up to `settings.total_steps`."""

    @property
    @abstractmethod
    def mean_return(self) -> float | None:
        """The mean return of recent episodes, if any has ended."""

    @property
    @abstractmethod
    def weights(self) -> list[torch.Tensor]: ...

    @abstractmethod
    def iterate(self) -> dict[str, float]:
        """Trains for a short while, advances `step`, and returns the metrics."""

    @abstractmethod
    def evaluate(self) -> float | None:
        """The mean return of fresh episodes, or None if there is no environment to play them in.

        Training goes on as if this had not been called.
        """

    @abstractmethod
    def documents(self) -> dict[str, dict[str, Any]]:
        """The JSON documents that the page draws, by file name. Written at each checkpoint."""

    def files(self, final: bool) -> dict[str, bytes]:
        """Returns the other files that should be written now, by name."""
        return {}

    def findings(self) -> list[Finding]:
        """All findings so far. The run records each code once, and trains on."""
        return []

    def not_checked(self) -> dict[str, str]:
        """The codes in `checked` that could not be checked so far, each with the reason."""
        return {}

    def results(self) -> dict[str, Any]:
        """The entries that it adds to the run's status and to the report's data."""
        return {}

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All that the next iteration depends on, with `step`, as tensors and plain values."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @staticmethod
    @abstractmethod
    def saved_policy(state: dict[str, Any], role: str | None) -> nn.Module:
        """The policy in a `state_dict`, for `workbench.load_policy`."""

    def close(self) -> None:  # noqa: B027
        """Closes its environments."""


def learner_type(preset: type[RunSettings]) -> type[Learner]:
    """Imports the learner that a preset names."""
    kind: type[Learner] = resolve_name(preset.learner)
    return kind
