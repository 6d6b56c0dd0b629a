"""Turns what a launch left in the state into findings that name the line, thread and array."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.auditing.subjects.base import MisbehavedError
from workbench.auditing.subjects.hosted.device import LARGEST_BLOCK, LARGEST_GRID
from workbench.auditing.subjects.hosted.host import not_emulated
from workbench.auditing.subjects.hosted.launch import KernelLaunch
from workbench.auditing.subjects.hosted.numba.arguments import ArrayArgument
from workbench.auditing.subjects.hosted.numba.state import (
    ABSENT_LANE,
    ATOMIC,
    DIVERGED,
    RACES,
    READ,
    SHARED,
    SPARE,
    STATE,
    UNSET,
    WARP,
    WRITE,
    Program,
    Site,
)
from workbench.auditing.subjects.kernel.faults import FAULTS, WARNINGS, KernelFaultError
from workbench.core.common_checks import CRASH, RACE
from workbench.core.findings import Finding, Where
from workbench.cuda.machine import MAX_BLOCK, SHARED_BYTES

_LOCAL_BYTES = 512 << 10
_VERBS = {READ: "reads", WRITE: "writes", ATOMIC: "updates"}
_FIXES = {
    "outside": "Test the thread's index before any access (if i >= n: return), and end a row at "
    "K − 1 even if the uniform exceeds its sum.",
    "outside-shared": "Check the index, and size the array for the launch.",
    "outside-dynamic": "Check the index, and that the launch's fourth number counts bytes, not "
    "elements.",
    "index": "Check the index, and size the array for the longest row.",
    "race-shared": "Put cuda.syncthreads() between the two. To update in place: read, "
    "synchronise, then write.",
    "race-state": "Give each thread its own state: index the states by cuda.grid(1).",
}
"""Where the advice for CUDA C++ does not fit."""


def refused_launch(
    launch: KernelLaunch, program: Program, dynamic_bytes: int, where: Where
) -> KernelFaultError | None:
    """Returns the error if a GPU would not start this launch."""
    block, shared = launch.block or (), program.shared_bytes + dynamic_bytes
    shapes = zip((*launch.grid, *block), (*LARGEST_GRID, *LARGEST_BLOCK), strict=True)
    if math.prod(block) > MAX_BLOCK or not all(1 <= size <= most for size, most in shapes):
        kind, what = "gpu-refused", f"a grid of {launch.grid} and blocks of {block}"
        fix = f"A block has 1 to {MAX_BLOCK:,} threads, and a grid 1 to 65,535 blocks in y and z."
    elif shared > SHARED_BYTES or dynamic_bytes < 0:
        kind, what = "shared-limit", f"{shared:,} bytes of shared memory"
        fix = f"A block has {SHARED_BYTES:,}. Use a smaller array, or a scratch argument."
    elif program.local_bytes > _LOCAL_BYTES:
        kind, what = "stack", f"{program.local_bytes:,} bytes of local arrays"
        fix = f"A thread has {_LOCAL_BYTES:,}. Use a smaller array, or a scratch argument."
    else:
        return None
    message = f"A GPU cannot launch {launch.kernel} with {what}."
    return KernelFaultError(CRASH.error(message, fix, where, {"kernel": launch.kernel}), kind, 0)


@dataclass(frozen=True)
class FaultReporter:
    """Words the events of the launch that has just ended."""

    launch: KernelLaunch
    program: Program
    arrays: list[ArrayArgument]
    timeout: float

    def fault(self) -> MisbehavedError | None:
        if STATE["site"]:
            return self._stop(self.program.sites[STATE["site"]])
        for _, site, notice in self._notices(DIVERGED):
            other = self.program.sites[notice["other_site"]].where.line
            instead = f"waits on line {other}" if other else "ends without it"
            what = "is in the mask of this warp operation, or has another mask, and"
            if site.kind == "barrier":
                came = f"{notice['value']} of its block's {STATE['block_size']} threads"
                what = f"is not among the {came} that reach this cuda.syncthreads(): it"
            return self._error(site.kind, f"{what} {instead}.", site, notice["thread"])
        return next((error for is_sure, error in self._races() if is_sure), None)

    def warnings(self) -> Iterator[tuple[str, Finding]]:
        for kind, site, notice in self._notices(UNSET, ABSENT_LANE, SPARE):
            name = {UNSET: "unset-shared", ABSENT_LANE: "absent-lane", SPARE: "spare-threads"}[kind]
            check, template, fix = WARNINGS[name]
            what = template.format(who="", lane=notice["value"], element=site.name or "array")
            what = what.strip().replace("__syncthreads", "cuda.syncthreads")
            what = what.replace("__shared__", "shared")
            thread = int(notice["thread"])
            yield name, self.launch.finding(check, "warning", what, fix, site.where, thread)
        for is_sure, error in self._races():
            if not is_sure:
                found = error.finding
                yield "race", RACE.warning(found.message, found.fix, found.where, found.evidence)

    def _stop(self, site: Site) -> MisbehavedError:
        thread = STATE["block_number"] * STATE["block_size"] + STATE["thread"]
        if site.kind == "outside":
            return self._outside(site, thread)
        if site.kind == "hang" and STATE["polled"]:
            return not_emulated("a thread that spins until a later one acts", site.where)
        if site.kind == "raise":
            failed = site.name == "AssertionError"
            what = "fails an assertion." if failed else f"raises {site.name or 'an exception'}."
            what += " A GPU reports that only with debug=True, and else just ends the thread."
            return self._error("assert", what, site, thread, exception=site.name or "Exception")
        facts = {"seconds": self.timeout, "lane": STATE["thread"] % WARP, "mask": STATE["index"][0]}
        what = FAULTS[site.kind][1].format(who="", **facts).strip()
        return self._error(site.kind, what, site, thread)

    def _outside(self, site: Site, thread: int) -> KernelFaultError:
        index, shape = (STATE[name][: len(site.axes)].tolist() for name in ("index", "shape"))
        numbered = [axis for axis, is_number in enumerate(site.axes) if is_number]
        axis = next((a for a in numbered if not -shape[a] <= index[a] < shape[a]), numbered[0])
        evidence: dict[str, Any] = {"index": index[axis], "length": shape[axis], "axis": axis}
        address = int(STATE["address"])
        if argument := self._argument(address, site):
            kind, whose = "outside", argument.name
            evidence["argument"] = argument.name
        elif 0 <= (offset := address - SHARED.ctypes.data) <= len(SHARED):
            kind = "outside-shared" if offset < SHARED_BYTES else "outside-dynamic"
            whose = "shared memory"
        else:
            kind, whose = "index", "a local or constant array"
        name = site.name or (argument.name if argument else "an array")
        shown = ", ".join(str(index[a]) if a in numbered else ":" for a in range(len(index)))
        size = f"{shape[0]:,} elements" if len(shape) == 1 else f"the shape {tuple(shape)}"
        owner = "" if name == whose else f" (in {whose})"
        what = f"{_VERBS[site.access]} {name}[{shown}]{owner}, but it has {size}."
        fix = "Create a state for every thread that draws, or test the thread's index first."
        return self._error(kind, what, site, thread, fix if site.generator else "", **evidence)

    def _races(self) -> Iterator[tuple[bool, KernelFaultError]]:
        """Yields whether each race is sure to be wrong, and its error.

        A kernel may mean any writer to win, or look at a value before it updates it atomically.
        """
        for _, site, notice in self._notices(*range(RACES, len(STATE["notices"]))):
            other, address = self.program.sites[notice["other_site"]], int(notice["value"])
            element, evidence = f"the shared {site.name or 'array'}", {}
            kind = "race-shared"
            if argument := self._argument(address, site):
                kind = "race-state" if site.generator or other.generator else "race"
                element, evidence = _element(argument, address), {"argument": argument.name}
            what = (
                f"{_VERBS[site.access]} {element}, which thread {notice['other_thread']} "
                f"{_VERBS[other.access]} on line {other.where.line}, with nothing to put the two "
                "in order."
            )
            if kind == "race-state":
                what += " Threads that share a generator's state draw the same numbers on a GPU."
            is_sure = (site.access == WRITE) != (other.access == WRITE)
            yield is_sure, self._error(kind, what, site, notice["thread"], **evidence)

    def _notices(self, *kinds: int) -> Iterator[tuple[int, Site, Any]]:
        for kind in kinds:
            if (notice := STATE["notices"][kind])["site"]:
                yield kind, self.program.sites[notice["site"]], notice

    def _argument(self, address: int, site: Site) -> ArrayArgument | None:
        """Of arguments that share memory, the one that the line names is meant."""
        around = [each for each in self.arrays if each.start <= address <= each.end]
        return min(around, key=lambda a: (a.name != site.name, address == a.end), default=None)

    def _error(
        self, kind: str, what: str, site: Site, thread: int, fix: str = "", **evidence: Any
    ) -> KernelFaultError:
        check, _, usual_fix = FAULTS[kind]
        fix = fix or _FIXES.get(kind, usual_fix)
        return self.launch.fault(kind, check, what, fix, site.where, int(thread), **evidence)


def _element(argument: ArrayArgument, address: int) -> str:
    values = argument.values
    if not values.flags.c_contiguous or not values.ndim:
        return f"an element of {argument.name}"
    index = np.unravel_index((address - argument.start) // values.itemsize, values.shape)
    return f"{argument.name}[{', '.join(map(str, index))}]"
