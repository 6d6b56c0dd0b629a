"""One launch of a kernel by the user's host code, and how its findings name a thread."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.auditing.subjects.kernel.faults import KernelFaultError, show_index
from workbench.core.checks import Check
from workbench.core.findings import Finding, Severity, Where
from workbench.core.snapshots import counted
from workbench.cuda.machine import Triple


@dataclass(frozen=True)
class KernelLaunch:
    """A kernel and its grid. Threads are numbered through the blocks, with x running fastest."""

    kernel: str
    place: Where
    """Where the kernel is defined."""
    grid: Triple
    block: Triple | None
    """None for Triton, whose grid is of programs, and has no threads."""

    @property
    def threads(self) -> int:
        return math.prod(self.grid) * math.prod(self.block or ())

    @property
    def size(self) -> str:
        blocks, threads = math.prod(self.grid), math.prod(self.block or ())
        if not self.block:
            return counted(blocks, "program")
        return f"{counted(blocks, 'block')} of {counted(threads, 'thread')}"

    def finding(
        self,
        check: Check,
        severity: Severity,
        what: str,
        fix: str,
        where: Where,
        thread: int,
        **evidence: Any,
    ) -> Finding:
        """Says that this thread, or Triton's program, did `what`, as in "reads probs[9]."."""
        sizes = (*(self.block or (1, 1, 1)), *self.grid)
        place = [int(n) for n in np.unravel_index(thread, sizes, order="F")]
        inside, block = place[:3], place[3:]
        evidence |= {"kernel": self.kernel, "thread": thread}
        if self.block:
            indices = f"blockIdx {show_index(block)}, threadIdx {show_index(inside)}"
            who = f"Thread {thread} of {self.kernel} ({indices})"
            evidence |= {"blockIdx": block, "threadIdx": inside}
        else:
            who = f"Program {show_index(block)} of {self.kernel}"
            evidence |= {"program_id": block}
        return check.finding(severity, f"{who} {what}", fix, where, evidence)

    def fault(
        self, kind: str, check: Check, what: str, fix: str, where: Where, thread: int, **facts: Any
    ) -> KernelFaultError:
        """Returns an error for `Host.stop`.

        `kind` is the nearest key of `FAULTS`. With one of its `OVERFLOWS` or `REFUSALS`, the audit
        tries a smaller shape before it blames the kernel.
        """
        finding = self.finding(check, "error", what, fix, where, thread, **facts)
        return KernelFaultError(finding, kind, 0)
