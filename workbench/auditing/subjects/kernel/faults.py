"""Turns what happened in a launch into findings that name the line, thread and argument."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.subjects.base import MisbehavedError
from workbench.auditing.subjects.kernel.arguments import Argument, LaunchShape
from workbench.auditing.subjects.numbers import Replaced
from workbench.core.checks import Check
from workbench.core.common_checks import CRASH, HANG, RACE
from workbench.core.findings import Finding, Severity, Where
from workbench.cuda.machine import NULL_PAGE, Geometry, Machine
from workbench.samplers.checks import (
    BARRIER,
    CHANGES_INPUT,
    DUPLICATE,
    LIMIT,
    OUT_OF_BOUNDS,
    UNDEFINED,
    UNWRITTEN_OUTPUT,
)

Event = dict[str, Any]

_SHARED, _DYNAMIC_SHARED, _HEAP, _GLOBALS = range(3, 7)  # Region::Kind in runtime/regions.h
_WARP = 32

_OUTSIDE = "{who} {does} {element}, but {name} has {length:,} elements, for {shape}."
_ENLARGE = "Check the index, and size the array for the launch: -D NAME={{k}} or {{agents}}."
_RACE = (
    "{who} {does} {element}, which thread {other} {other_does} on line {other_line}, with nothing "
    "to put the two in order."
)
_HEAP_FULL = (
    "{who} asks new or malloc for {bytes:,} bytes, and gets a null pointer: the device heap "
    "holds {megabytes} MB, and {used:,} bytes are in use."
)
_ALLOCATE_LESS = "Allocate less, free what each launch allocates, or pass a scratch argument."
_UNDEFINED = "C++ leaves that undefined: a GPU clamps, and the emulation does not."

# For each kind of event, the check and the templates of the message and the fix.
FAULTS = {
    "outside": (
        OUT_OF_BOUNDS,
        _OUTSIDE,
        "Check the index: a row starts at thread × K, and ends at K − 1 even if the uniform "
        "exceeds the row's sum.",
    ),
    "outside-spare": (
        OUT_OF_BOUNDS,
        _OUTSIDE + " Whole blocks make {launched:,} threads, and only {threads:,} have work.",
        "Test the thread's index before any access: if (i >= threads) return;",
    ),
    "outside-shared": (
        OUT_OF_BOUNDS,
        "{who} {does} the __shared__ {element}, but it has {length:,} elements, for {shape}.",
        _ENLARGE,
    ),
    "shared-spent": (
        OUT_OF_BOUNDS,
        "{who} {does} the extern __shared__ {element}, outside the {length:,} elements that a "
        "block has by default, for {shape}.",
        "Check the index, use a smaller block, or opt in to more than 48 KB with --shared.",
    ),
    "outside-dynamic": (
        OUT_OF_BOUNDS,
        "{who} {does} the extern __shared__ {element}, but the launch gives it {length:,} "
        "elements, for {shape}.",
        "Check the index, and that --shared counts bytes, not elements.",
    ),
    "outside-heap": (
        OUT_OF_BOUNDS,
        "{who} {does} outside a block from new or malloc, or in one that was freed.",
        "Check the size that was allocated, and the index.",
    ),
    "index": (
        OUT_OF_BOUNDS,
        "{who} uses index {index:,} of an array that has {length:,} elements, for {shape}.",
        _ENLARGE,
    ),
    "local-overflow": (
        OUT_OF_BOUNDS,
        "{who} runs past the end of a local array, for {shape}.",
        _ENLARGE,
    ),
    "global-overflow": (
        OUT_OF_BOUNDS,
        "{who} runs past the end of a __device__ array, for {shape}.",
        _ENLARGE,
    ),
    "guard-zone": (
        OUT_OF_BOUNDS,
        "{kernel} wrote {element}, but {name} has {length:,} elements, for {shape}.",
        "Test the thread's index before any access, and check the row's length.",
    ),
    "unwritten": (
        UNWRITTEN_OUTPUT,
        "A launch of {kernel} left {count:,} of the {length:,} elements of {name} unwritten, first "
        "{element}: thread {index} (environment {env}, agent {agent}), whose row is {row}.",
        "Write a result on every path, also when a search finds nothing; and index by the "
        "block as well as the thread.",
    ),
    "nothing-written": (
        UNWRITTEN_OUTPUT,
        "A launch of {kernel} wrote none of the {length:,} elements of {name}, for {shape}, "
        "from thread 0 on.",
        "Look for an early return, and check the order of --args.",
    ),
    "barrier": (
        BARRIER,
        "Only {arrived} of a block's {of} threads reach this __syncthreads(). {who} {instead}.",
        "Move it out of the branch or the loop that only some threads take, and return after it.",
    ),
    "warp-barrier": (
        BARRIER,
        "This warp operation waits for a lane of its mask that never comes. {who} {instead}.",
        "Every lane in the mask must make the same call, with the same mask.",
    ),
    "not-in-mask": (
        BARRIER,
        "{who} is lane {lane}, and calls a warp operation whose mask, {mask:#x}, leaves it out.",
        "Every lane that makes the call must be in its mask.",
    ),
    "race-shared": (
        RACE,
        _RACE,
        "Put __syncthreads() between the two. To update in place: read, synchronise, then write.",
    ),
    "race": (
        RACE,
        _RACE,
        "Give each thread its own elements, by the block as well as the thread, or use an atomic.",
    ),
    "race-state": (
        DUPLICATE,
        "Threads share one generator state. " + _RACE + " On a GPU they draw the same numbers.",
        "Give each thread its own state: index it by blockIdx.x * blockDim.x + threadIdx.x.",
    ),
    "changes-input": (
        CHANGES_INPUT,
        "{who} overwrites {name}, so the caller's own values are wrong afterwards.",
        "Write to a scratch argument or to a local array.",
    ),
    "null": (
        CRASH,
        "{who} {does} through a null pointer.",
        "Set the pointer first. If a set-up kernel does that, name it with --init, and check "
        "that it covers every thread.",
    ),
    "pointer": (
        CRASH,
        "{who} {does} at address {address:#x}, which belongs to no array.",
        "Look for a pointer that was never set, or that outlived the variable it pointed to.",
    ),
    "freed": (
        CRASH,
        "{who} {does} through a pointer to an array that has been freed.",
        "Keep a reference to the array in Python for as long as a kernel uses its address.",
    ),
    "heap-full": (CRASH, _HEAP_FULL + " Then: {then}", _ALLOCATE_LESS),
    "bad-free": (
        CRASH,
        "{who} frees a block twice, or one that new or malloc did not return.",
        "Free each block once.",
    ),
    "stack": (
        CRASH,
        "{who} needs more than the 512 KB of local memory that a GPU gives a thread.",
        "Look for a huge local array, or recursion that does not end.",
    ),
    "shared-limit": (
        CRASH,
        "{kernel} needs {bytes:,} bytes of shared memory, for {shape}; a block has 49,152.",
        "Use a smaller array, or a scratch argument. Or make it extern __shared__, and opt in to "
        "more with --shared.",
    ),
    "opt-in-limit": (
        CRASH,
        "{kernel} needs {bytes:,} bytes of shared memory, for {shape}; a block can opt in to at "
        "most {limit:,}.",
        "Lower --shared. The limit is the card's, or without one that of the largest cards.",
    ),
    "no-memory": (
        CRASH,
        "{kernel} needs {bytes:,} more bytes, beyond the emulator's limit of 4 GB.",
        "Use smaller arrays.",
    ),
    "assert": (CRASH, "{who} fails an assertion, for {shape}.", "Check its condition."),
    "trap": (CRASH, "{who} calls __trap(), for {shape}.", "Check what leads there."),
    "division": (CRASH, "{who} divides an integer by zero.", "Check the divisor."),
    "no-return": (
        CRASH,
        "{who} reaches the end of this function without returning a value.",
        "Return one on every path, also when a search finds nothing.",
    ),
    "signal": (
        CRASH,
        "{who} crashes ({name}).",
        "Look for a vector load from a misaligned address, or a write past a local array.",
    ),
    "gpu": (
        CRASH,
        "{kernel} failed on the GPU: {name}.",
        "Run it under compute-sanitizer to find the line.",
    ),
    "gpu-refused": (
        CRASH,
        "The GPU cannot launch {kernel} with {block_size:,} threads in a block: {name}.",
        "Use a smaller block, fewer registers, or smaller local arrays.",
    ),
    "hang": (
        HANG,
        "{who} is still running after {seconds:g} s, and was stopped.",
        "Look for a loop that may never end. If it is only slow, raise the timeout.",
    ),
}

LAYOUTS = {
    "block": "It writes one for each block. If a block works on one row, launch it so: "
    "--grid {threads} --block {k}, or a block of your own size.",
    "warp": "It writes one for each warp. If a warp works on one row, launch it so: "
    "--grid {threads} --block 32.",
    "size": "It writes the first {written:,}, which is the value of '{name}', as {role}. If that "
    "is the number of rows, give it the role threads.",
}

# A kernel that is written for smaller launches than the audit's fails in one of these ways.
OVERFLOWS = ("outside-shared", "index", "local-overflow", "global-overflow", "heap-full")
REFUSALS = (
    "assert",
    "trap",
    "nothing-written",
    "shared-limit",
    "opt-in-limit",
    "shared-spent",
    "stack",
    "gpu-refused",
)

WARNINGS = {
    "spare-threads": (
        BARRIER,
        "{who} has no work, and ends before this __syncthreads(). Current GPUs do not wait for "
        "threads that have ended, but it is easy to break.",
        "Let such threads skip the work, not the barrier.",
    ),
    "absent-lane": (
        UNDEFINED,
        "{who} shuffles from lane {lane}, which takes no part. A GPU gives it any value; the "
        "emulation gives it its own.",
        "Make sure that the value is not used, or keep whole warps running.",
    ),
    "unset-shared": (
        UNDEFINED,
        "{who} reads the __shared__ {element}, which its block has not written. On a GPU it holds "
        "whatever was there before.",
        "Set it first, and synchronise.",
    ),
    "heap-full": (LIMIT, _HEAP_FULL, _ALLOCATE_LESS),
    "cast": (
        UNDEFINED,
        "{who} converts a float to an integer type that cannot hold it. " + _UNDEFINED,
        "Clamp it first, or use __float2uint_rz and its kin.",
    ),
    "shift": (
        UNDEFINED,
        "{who} shifts by the whole width of the type, or more. " + _UNDEFINED,
        "Mask the count, or shift a wider type.",
    ),
}


class KernelFaultError(MisbehavedError):
    """A launch of the user's kernel went wrong."""

    def __init__(self, finding: Finding, kind: str, launch: int) -> None:
        super().__init__(finding)
        self.kind = kind
        """A key of FAULTS."""
        self.launch = launch
        """Which launch failed, counted from the first that was asked for."""


@dataclass(frozen=True)
class FaultReporter(ABC):
    """Words the events of one kernel's launch as findings."""

    machine: Machine
    kernel: str
    geometry: Geometry
    fixes: ClassVar[Mapping[str, str]] = {}
    """For some kinds of fault, a fix in place of that in FAULTS."""

    def fault(self, event: Event, timeout: float) -> KernelFaultError:
        kind, facts = event["kind"], dict[str, Any](seconds=timeout)
        if kind == "outside":
            beyond = self.number(event) >= self.geometry.working_threads > 0
            kinds = {_SHARED: "outside-shared", _HEAP: "outside-heap"}
            given = self.geometry.shared_bytes is not None
            kinds[_DYNAMIC_SHARED] = "outside-dynamic" if given else "shared-spent"
            kind = kinds.get(event["region"], "outside-spare" if beyond else kind)
        elif kind == "pointer" and event["address"] < NULL_PAGE:
            kind = "null"
        elif kind == "barrier":
            other = self.machine.locate([event["other_at"]] if event["other_at"] else [])
            facts["instead"] = f"waits on line {other.line}" if other.line else "ends without it"
            kind = "warp-barrier" if event["warp"] else kind
        return self._error(kind, event | facts)

    def race(self, event: Event) -> KernelFaultError:
        other = self.machine.locate([event["other_at"]])
        shares = event["generator"] or self._holds_states(event)
        in_shared = event["region"] in (_SHARED, _DYNAMIC_SHARED)
        kind = "race-shared" if in_shared else "race-state" if shares else "race"
        facts = {"other_line": other.line, "other_does": "reads" if event["writes"] else "writes"}
        return self._error(kind, event | facts)

    def heap_exhausted(self, event: Event, consequence: KernelFaultError) -> KernelFaultError:
        return self._error("heap-full", event | {"then": consequence.finding.located_message})

    def warning(self, event: Event) -> Finding | None:
        if event["kind"] not in WARNINGS:
            return None
        # A rotation by 0 shifts by the whole width, and comes out the same either way.
        severity: Severity = "note" if event["kind"] == "shift" else "warning"
        return self._finding(WARNINGS[event["kind"]], severity, event)

    def replaced(self, events: Mapping[str, Event], word: int) -> Replaced | None:
        """Returns what cuRAND made of a chosen word, if a launch with these events drew it."""
        # After such an operation, what the CPU did says nothing about a GPU.
        if not (event := events.get("chosen")) or events.keys() & {"cast", "shift"}:
            return None
        value = float(event["value"]) if "uniform" in event["function"] else word
        return Replaced(event["function"], value, self.locate(event))

    def locate(self, event: Event) -> Where:
        calls = [event["at"]] if "at" in event else []
        return self.machine.locate(calls + event.get("calls", []))

    def number(self, event: Event) -> int:
        """The thread's place in the launch, counting through the blocks."""
        sizes = (*self.geometry.block, *self.geometry.grid)
        return int(np.ravel_multi_index(event["thread"] + event["block"], sizes, order="F"))

    @abstractmethod
    def _holds_states(self, event: Event) -> bool:
        """Whether the array of this event is one of generators' states."""

    @abstractmethod
    def _context(self, event: Event) -> tuple[Event, dict[str, Any]]:
        """Returns what the launcher knows: facts for the wording, `shape` among them; evidence."""

    def _error(self, kind: str, event: Event) -> KernelFaultError:
        check, message, fix = FAULTS[kind]
        finding = self._finding((check, message, self.fixes.get(kind, fix)), "error", event)
        if kind in ("assert", "trap"):  # The audit takes that for a refusal, as in a function.
            finding.evidence["exception"] = "AssertionError"
        return KernelFaultError(finding, kind, event.get("round", 0))

    def _finding(
        self, wording: tuple[Check, str, str], severity: Severity, event: Event
    ) -> Finding:
        check, message, fix = wording
        known, evidence = self._context(event)
        event, evidence = event | known, {"kernel": self.kernel} | evidence
        where = replace(self.locate(event), index=event.get("agent_index"))
        who = f"A thread of {self.kernel}"
        if "thread" in event:
            number = self.number(event)
            evidence |= {"thread": number, "blockIdx": event["block"], "threadIdx": event["thread"]}
            block, thread = show_index(event["block"]), show_index(event["thread"])
            who = f"Thread {number} of {self.kernel} (blockIdx {block}, threadIdx {thread})"
        name = event.get("name", "")
        array = {_HEAP: "memory from new or malloc", _GLOBALS: "a __device__ variable"}.get(
            event.get("region", 0)
        )
        evidence |= {key: event[key] for key in ("index", "length", "count", "row") if key in event}
        facts = event | {
            "who": who,
            "kernel": self.kernel,
            "name": name,
            "element": array or f"{name}[{event.get('index')}]",
            "does": "writes" if event.get("writes") else "reads",
            "launched": self.geometry.threads,
            "block_size": math.prod(self.geometry.block),
            "row": show_row(event.get("row", [])),
        }
        return check.finding(
            severity, message.format(**facts), fix.format(**facts), where, evidence
        )


@dataclass(frozen=True)
class RoleReporter(FaultReporter):
    """Words the events of a kernel that the audit launches itself, at one shape."""

    place: Where
    """Where the kernel is defined."""
    arguments: list[Argument]
    shape: LaunchShape

    def unwritten(
        self, role: str, unwritten: NDArray[np.bool_], given: NDArray[Any] | None
    ) -> KernelFaultError:
        """Reports the first element that `unwritten`, [launches, elements], marks."""
        launch, index = (int(n) for n in np.unravel_index(unwritten.argmax(), unwritten.shape))
        count, length = int(unwritten[launch].sum()), unwritten.shape[1]
        env, agent = divmod(index * self.shape.threads // length, self.shape.agents)
        row = [] if given is None else given[env, agent, :32].tolist()
        event = {"name": role, "index": index, "length": length, "count": count, "round": launch}
        event |= {"env": env, "agent": agent, "row": row}
        error = self._error("nothing-written" if count == length else "unwritten", event)
        where = replace(self.place, index=(env, agent))
        evidence = {**error.finding.evidence, "thread": env * self.shape.agents + agent}
        finding = replace(error.finding, where=where, evidence=evidence)
        if index and index + count == length == self.shape.threads:
            finding = self._with_layout(finding, written=index)
        return KernelFaultError(finding, error.kind, launch)

    def _with_layout(self, finding: Finding, written: int) -> Finding:
        """Adds a hint if the place where the writing stops shows that the launch is wrong."""
        geometry, hints = self.geometry, []
        if geometry.working_threads and written == math.prod(geometry.grid):
            hints.append(LAYOUTS["block"])
        elif geometry.working_threads and written * _WARP == geometry.threads:
            hints.append(LAYOUTS["warp"])
        sizes = self.shape._asdict()
        hints += [
            LAYOUTS["size"].format(name=argument.name, role=argument.role, written=written)
            for argument in self.arguments
            if sizes.get(argument.role) == written
        ]
        return replace(finding, fix=" Otherwise: ".join([*hints, finding.fix]))

    def changed_input(self, role: str, event: Event) -> KernelFaultError:
        return self._error("changes-input", event | {"name": role})

    def _holds_states(self, event: Event) -> bool:
        return bool(event["name"].startswith("state"))  # the role

    def _context(self, event: Event) -> tuple[Event, dict[str, Any]]:
        facts: Event = {"shape": self.shape, "threads": self.shape.threads}
        evidence: dict[str, Any] = {"shape": list(self.shape)}
        for argument in self.arguments:
            if argument.key == event.get("name") and event.get("region", 0) < _SHARED:
                facts["name"] = argument.name
                evidence |= {"argument": argument.name, "role": argument.role}
        if "thread" in event and (number := self.number(event)) < self.geometry.working_threads:
            facts["agent_index"] = divmod(number, self.shape.agents)
        return facts, evidence


@contextmanager
def dropping_new(warnings: dict[str, Finding]) -> Iterator[None]:
    """Drops the warnings of the launches inside, which no user would make."""
    before = dict(warnings)
    try:
        yield
    finally:
        warnings.clear()
        warnings.update(before)


def show_row(row: list[float]) -> str:
    shown = ", ".join(str(np.float32(value)) for value in row[:8])
    return f"({shown}{', …' if len(row) > 8 else ''})"


def show_index(triple: list[int]) -> str:
    return str(tuple(triple)) if any(triple[1:]) else str(triple[0])
