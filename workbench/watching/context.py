"""What every part of the watcher is given: the time, the findings, the events and the patches."""

import ctypes
from dataclasses import dataclass, field

from workbench.watching.attention import Attention
from workbench.watching.deferred import Deferred
from workbench.watching.events import Events
from workbench.watching.findings import Findings
from workbench.watching.options import Options
from workbench.watching.patches import Patches
from workbench.watching.understanding import Understanding


class Clock(ctypes.Structure):
    """The time of a watched run, counted in steps. Only the back ends advance it.

    Its two counts can lie in a mapped file, where they outlast a process that exits from C.
    """

    _fields_ = (("step", ctypes.c_int64), ("env_steps", ctypes.c_int64))
    step: int
    """Optimiser steps that have been completed, over all optimisers."""
    env_steps: int
    """Calls of an environment's `step`, however many environments each one steps."""
    rollout_step: int | None = None
    """The optimiser step at which an environment last stepped."""

    @property
    def oldest_recent_step(self) -> int:
        """Values from this optimiser step on may still be in the current batch."""
        step = self.step - 1
        return step if self.rollout_step is None else min(step, self.rollout_step)


@dataclass
class Context:
    """The shared state of one watched run. It holds no hook and no rule, so none can reach another
    through it.
    """

    options: Options
    clock: Clock = field(default_factory=Clock)
    is_child: bool = False
    """Whether another Python of the run started this process."""

    def __post_init__(self) -> None:
        self.findings = Findings(self.options.ignore)
        self.events = Events(self.findings.guard)
        self.patches = Patches(self.findings.guard)
        self.understanding = Understanding()
        self.attention = Attention()
        self.deferred = Deferred(self.findings.guard)
