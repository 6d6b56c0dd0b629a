"""Turns what the machine noticed into findings that name the line, the thread and the argument."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.core.findings import Finding, Severity, Where
from workbench.cuda.machine import Geometry, Machine
from workbench.samplers.calling import MisbehavedError
from workbench.samplers.kernel.roles import Argument
from workbench.samplers.kernel.sizes import Shape
from workbench.samplers.kernel.wording import FAULTS, LAYOUTS, WARNINGS

Event = dict[str, Any]

_SHARED, _DYNAMIC_SHARED, _HEAP, _GLOBALS = range(3, 7)  # Region::Kind in runtime/regions.h
_NULL_PAGE = 2**21
_WARP = 32


class KernelFaultError(MisbehavedError):
    def __init__(self, finding: Finding, kind: str, launch: int) -> None:
        super().__init__(finding)
        self.kind = kind
        """A key of wording.FAULTS."""
        self.launch = launch
        """Counted from the first that was asked for."""


@dataclass(frozen=True)
class Scene:
    machine: Machine
    kernel: str
    place: Where
    """Of the kernel's definition."""
    arguments: list[Argument]
    shape: Shape
    geometry: Geometry

    def fault(self, event: Event, patience: float) -> KernelFaultError:
        kind, facts = event["kind"], dict[str, Any](seconds=patience)
        if kind == "outside":
            beyond = self.number(event) >= self.geometry.working_threads > 0
            kinds = {_SHARED: "outside-shared", _HEAP: "outside-heap"}
            given = self.geometry.shared_bytes is not None
            kinds[_DYNAMIC_SHARED] = "outside-dynamic" if given else "shared-spent"
            kind = kinds.get(event["region"], "outside-spare" if beyond else kind)
        elif kind == "pointer" and event["address"] < _NULL_PAGE:
            kind = "null"
        elif kind == "barrier":
            other = self.machine.locate([event["other_at"]] if event["other_at"] else [])
            facts["instead"] = f"waits on line {other.line}" if other.line else "ends without it"
            kind = "warp-barrier" if event["warp"] else kind
        return self._error(kind, event | facts)

    def race(self, event: Event) -> KernelFaultError:
        other = self.machine.locate([event["other_at"]])
        shares = event["generator"] or event["name"].startswith("state")
        in_shared = event["region"] in (_SHARED, _DYNAMIC_SHARED)
        kind = "race-shared" if in_shared else "race-state" if shares else "race"
        facts = {"other_line": other.line, "other_does": "reads" if event["writes"] else "writes"}
        return self._error(kind, event | facts)

    def unwritten(
        self, role: str, unwritten: NDArray[np.bool_], given: NDArray[Any] | None
    ) -> KernelFaultError:
        """`unwritten` is [launches, elements]."""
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
        """Where the writing stops may show that the launch is wrong, and not the kernel."""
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

    def starved(self, event: Event, consequence: KernelFaultError) -> KernelFaultError:
        return self._error("heap-full", event | {"then": consequence.finding.located_message})

    def warning(self, event: Event) -> Finding | None:
        if event["kind"] not in WARNINGS:
            return None
        # A rotation by 0 shifts by the whole width, and comes out the same either way.
        severity: Severity = "note" if event["kind"] == "shift" else "warning"
        return self._finding(WARNINGS[event["kind"]], severity, event)

    def locate(self, event: Event) -> Where:
        calls = [event["at"]] if "at" in event else []
        return self.machine.locate(calls + event.get("calls", []))

    def number(self, event: Event) -> int:
        """The thread's place in the launch, counting through the blocks."""
        sizes = (*self.geometry.block, *self.geometry.grid)
        return int(np.ravel_multi_index(event["thread"] + event["block"], sizes, order="F"))

    def _error(self, kind: str, event: Event) -> KernelFaultError:
        finding = self._finding(FAULTS[kind], "error", event)
        if kind in ("assert", "trap"):  # The audit takes that for a refusal, as in a function.
            finding.evidence["exception"] = "AssertionError"
        return KernelFaultError(finding, kind, event.get("round", 0))

    def _finding(self, wording: tuple[str, str, str], severity: Severity, event: Event) -> Finding:
        code, message, fix = wording
        evidence: dict[str, Any] = {"kernel": self.kernel, "shape": list(self.shape)}
        where, who = self.locate(event), f"A thread of {self.kernel}"
        if "thread" in event:
            number = self.number(event)
            evidence |= {"thread": number, "blockIdx": event["block"], "threadIdx": event["thread"]}
            block, thread = _index(event["block"]), _index(event["thread"])
            who = f"Thread {number} of {self.kernel} (blockIdx {block}, threadIdx {thread})"
            if number < self.geometry.working_threads:
                where = replace(where, index=divmod(number, self.shape.agents))
        name = event.get("name", "")
        array = {_HEAP: "memory from new or malloc", _GLOBALS: "a __device__ variable"}.get(
            event.get("region", 0)
        )
        for argument in self.arguments:
            if argument.key == name and event.get("region", 0) < _SHARED:
                name = argument.name
                evidence |= {"argument": name, "role": argument.role}
        evidence |= {key: event[key] for key in ("index", "length", "count", "row") if key in event}
        facts = event | {
            "who": who,
            "kernel": self.kernel,
            "name": name,
            "element": array or f"{name}[{event.get('index')}]",
            "does": "writes" if event.get("writes") else "reads",
            "shape": self.shape,
            "threads": self.shape.threads,
            "launched": self.geometry.threads,
            "block_size": math.prod(self.geometry.block),
            "row": show_row(event.get("row", [])),
        }
        return Finding(
            code, severity, message.format(**facts), fix.format(**facts), where, evidence
        )


def show_row(row: list[float]) -> str:
    shown = ", ".join(str(np.float32(value)) for value in row[:8])
    return f"({shown}{', …' if len(row) > 8 else ''})"


def _index(triple: list[int]) -> str:
    return str(tuple(triple)) if any(triple[1:]) else str(triple[0])
