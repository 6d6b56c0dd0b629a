"""How the search with chosen uniforms calls a sampler, whatever it is written in."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.auditing.subjects.numbers import Chosen, Replaced
from workbench.core.findings import Finding


class Outputs(NamedTuple):
    """What a call returned. Those of several calls have one more axis, in front."""

    actions: NDArray[Any]
    log_probs: NDArray[Any] | None


Judge = Callable[[Outputs], NDArray[np.bool_]]
"""Says for each environment and agent whether its result is wrong."""


class Trial(NamedTuple):
    """One call of the sampler."""

    result: Outputs | Finding
    """A finding if the call went wrong before it returned."""
    numbers: int
    """How many random numbers it drew of those that can be chosen."""
    replaced: Replaced | None


class Trials(ABC):
    """Calls of one sampler, in each of which one random number may be replaced."""

    why_none: str
    """Says which numbers can be chosen, for a sampler that draws none of them."""
    calls_are_slow = False
    """Whether a call takes long for each row, so that few rows are best."""

    @abstractmethod
    def load(self, inputs: list[torch.Tensor], shape: tuple[int, ...]) -> None:
        """Sets the inputs of the calls that follow, and the shape that their actions must have."""

    @abstractmethod
    def call(self, chosen: Chosen | None = None) -> Trial: ...

    def screen(self, cases: list[Chosen], wrong: Judge) -> list[Chosen]:
        """Leaves out the cases that do no harm, if that is quicker than a call for each."""
        return cases
