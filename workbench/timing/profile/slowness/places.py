"""Where each tensor is, or would be if the script ran on a GPU.

On a GPU a tensor says so itself. On a CPU it follows from how the tensor was made in this window.
"""

import weakref
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch

from workbench.timing.profile.slowness.counts import ONLY_WEIGHTS
from workbench.watching.sites import Site


class Place(IntEnum):
    """An operation's result has the highest of its operands' places."""

    LOOSE = 0
    """On the host, but it does not keep a result there: a scalar, or indices."""
    UNKNOWN = 1
    """Made before the window, or by compiled code. It is taken to be on the device."""
    HOST = 2
    UPLOADED = 3
    """On the device, and made from the host's data alone."""
    DEVICE = 4


@dataclass
class Source:
    """The call that brought data to the host, or made a tensor of the host's data."""

    site: Site
    what: str
    copied_in: int | None = None
    """The segment in which it came from the device, if it did."""
    is_counted: bool = False

    @property
    def is_copy(self) -> bool:
        """On a CPU, a copy from the device is the original itself."""
        return self.copied_in is not None


class Mark(NamedTuple):
    """What is known of a tensor."""

    place: Place
    segment: int = -1
    """The latest segment of the loop in which a network or an uploaded batch had a part in it."""
    source: Source | None = None

    @property
    def on_device(self) -> bool:
        return self.place not in (Place.LOOSE, Place.HOST)


LOOSE = Mark(Place.LOOSE)


class Places:
    """The marks of the tensors that have been seen in this window."""

    def __init__(self) -> None:
        self.device = ""
        """The type of the accelerator, once a tensor has been seen on one."""
        self.unknown = Mark(Place.UNKNOWN)
        self._marks: dict[int, tuple[weakref.ref[torch.Tensor], Mark]] = {}

    def of(self, tensor: torch.Tensor) -> Mark:
        if self.device and tensor.is_cpu:
            return LOOSE
        if (found := self._marks.get(id(tensor))) and found[0]() is tensor:
            return self.unknown if self.device and not found[1].on_device else found[1]
        if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            return Mark(Place.DEVICE, ONLY_WEIGHTS if tensor.is_leaf else self.unknown.segment)
        return self.unknown

    def mark(self, tensor: torch.Tensor, mark: Mark) -> None:
        if not isinstance(tensor, torch.nn.Parameter):
            self._marks[id(tensor)] = weakref.ref(tensor), mark

    def forget(self) -> None:
        self._marks.clear()
        self.unknown = Mark(Place.UNKNOWN)
