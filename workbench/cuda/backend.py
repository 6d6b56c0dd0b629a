"""What the rest of the runtime needs from a place where kernels run."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from workbench.cuda.signature import Kernel

NO_FAULT = -1

Runner = Callable[..., int]
"""Launches with the values of `Kernel.format`. Returns the first fault, if it is known by then."""


class Fault(NamedTuple):
    """The first item that a kernel refused, what it said of it, and that launch's item count."""

    item: int
    evidence: int
    items: int

    @classmethod
    def of_word(cls, word: int, items: int) -> "Fault":
        return cls(word >> 32, word & 0xFFFFFFFF, items)


class Backend(Protocol):
    """A device that runs our kernels: the CPU or one GPU.

    A process has one for each device, so a copy or a pickle holds only its name.
    """

    kind: str
    """Either cpu or cuda."""
    name: str
    """What selects it as a `device` argument."""
    device: torch.device
    """Where its tensors live."""
    label: str
    """Names the hardware beside every figure, such as "CPU (AMD EPYC)"."""

    thread_per_item: bool
    """Whether it needs many small items to be busy."""

    def runner(self, kernel: Kernel, count: int) -> Runner: ...

    def new_mailbox(self) -> torch.Tensor | None:
        """Two host words for faults that become known after the launch returns, if any do."""

    def synchronize(self) -> None: ...

    def seconds(self, work: Callable[[], object]) -> float:
        """How long the device takes over what `work` launches."""

    def free_memory(self) -> int: ...

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


def _named(name: str) -> Backend:
    from workbench.cuda.devices import choose_device  # It reads this module.

    return choose_device(name).backend
