"""What a training run needs from an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from workbench.core.errors import InputError
from workbench.core.findings import Finding, Report
from workbench.cuda.devices import choose_device
from workbench.learn.ranks import current_ranks
from workbench.learn.settings import RunSettings


class UnsoundError(Exception):
    """Training must stop, and what it has now must not be saved."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class Learner(ABC):
    """Its constructor refuses unusable settings. Any method may raise UnsoundError."""

    checked: tuple[str, ...] = ()
    """The codes that it looks for, beyond those of every run."""
    spans_ranks = False

    watcher: Callable[[], AbstractContextManager[Report]] | None = None
    """Runs a block under the checks of `workbench watch`. The job lends it."""

    def __init__(self, settings: RunSettings) -> None:
        self.settings, self.ranks = settings, current_ranks()
        if self.ranks.size > 1 and not self.spans_ranks:
            raise InputError(f"{settings.preset} trains in one process. Start it without torchrun.")
        self.target, self.why_not_gpu = choose_device(settings.device)
        self.step = 0
        """Counts up to `settings.total_steps`."""

    @property
    @abstractmethod
    def mean_return(self) -> float | None:
        """Of recent episodes, if any has ended."""

    @property
    @abstractmethod
    def weights(self) -> list[torch.Tensor]: ...

    @abstractmethod
    def iterate(self) -> dict[str, float]:
        """A bounded slice of training, which raises `step`. Returns its metrics."""

    @abstractmethod
    def evaluate(self) -> float | None:
        """The mean return of fresh episodes, or None if there is no environment to play them in.

        Training goes on as if this had not been called.
        """

    @abstractmethod
    def documents(self) -> dict[str, dict[str, Any]]:
        """By file name, what the page shows beside the curves. Written at each checkpoint."""

    def files(self, final: bool) -> dict[str, bytes]:
        """By file name, what has fallen due since the last call."""
        return {}

    def findings(self) -> list[Finding]:
        """All that hold so far. The run records each code once, and trains on."""
        return []

    def not_checked(self) -> dict[str, str]:
        """By code, why one that it looks for could not be checked, so far."""
        return {}

    def results(self) -> dict[str, Any]:
        """Joins the run's status and the report's data."""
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
        """Frees what is not just memory."""
