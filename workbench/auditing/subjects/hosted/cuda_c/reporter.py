"""Words the emulator's events for someone who launches the kernel from their own host code."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from workbench.auditing.subjects.hosted.cuda_c.arguments import Argument, Parameter
from workbench.auditing.subjects.hosted.launch import KernelLaunch
from workbench.auditing.subjects.kernel.faults import Event, FaultReporter
from workbench.auditing.subjects.kernel.stream_causes import Advice
from workbench.core.findings import Where

STREAM_ADVICE = Advice(
    unseeded="Launch a kernel that calls curand_init for every thread's state, before the first "
    "draw and whenever there are more threads.",
    reseeded="Seed once and keep the states between calls, or pass a new seed or offset each time.",
    offset="",
)
_ENLARGE = "Check the index, and size the array for the largest launch."
_OPT_IN = "opt in to more with the kernel's attribute max_dynamic_shared_size_bytes"


class Pointer(NamedTuple):
    """A pointer parameter in one launch."""

    parameter: Parameter
    argument: Argument
    slot: int
    offset: int
    """In bytes, from the start of its allocation."""


@dataclass(frozen=True)
class HostReporter(FaultReporter):
    """Names arrays by the parameters that point into them."""

    program: Path
    launch: KernelLaunch
    call: Where
    """The line that launched it."""
    pointers: list[Pointer]
    draws: bool
    """Whether it drew from cuRAND."""
    fixes: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("outside-shared", "index", "local-overflow", "global-overflow"), _ENLARGE),
        "outside": "Check the index and the array's size. Whole blocks may have threads to spare, "
        "which must return first; and a row ends at K − 1 even if the uniform exceeds its sum.",
        "outside-dynamic": "Check the index, and that the launch's shared memory counts bytes, "
        "not elements.",
        "null": "Set the pointer first. If a set-up kernel does that, launch it before this one, "
        "for every thread.",
        "pointer": "Look for a pointer that was never set, or one to the host's own memory.",
        "shared-limit": f"Use a smaller array. Or make it extern __shared__, and {_OPT_IN}.",
        "opt-in-limit": "Use less. The limit is that of the largest cards.",
        "heap-full": "Allocate less, free what each launch allocates, or raise the heap's limit.",
    }

    def locate(self, event: Event) -> Where:
        where = super().locate(event)
        return where if where.file else self.call

    def pointer_in(self, event: Event) -> Pointer | None:
        """Returns the parameter that points to the event's element, or nearest before it."""
        same, reached = self._pointers_into(event), self._bytes(event, "index")
        before = [each for each in same if each.offset <= reached]
        return max(before or same[:1], key=lambda each: each.offset, default=None)

    def _pointers_into(self, event: Event) -> list[Pointer]:
        return [each for each in self.pointers if f"#{each.slot}" == event.get("name")]

    def _bytes(self, event: Event, key: str) -> int:
        """The emulator counts from the start of an allocation, in its first pointer's elements."""
        units = (each.parameter.element_bytes for each in self._pointers_into(event))
        return int(event.get(key, 0)) * next(units, 0)

    def _holds_states(self, event: Event) -> bool:
        pointer = self.pointer_in(event)
        return self.draws and pointer is not None and pointer.parameter.type.kind == "V"

    def _context(self, event: Event) -> tuple[Event, dict[str, Any]]:
        facts: Event = {"shape": self.launch.size}
        evidence: dict[str, Any] = {
            "grid": list(self.geometry.grid),
            "block": list(self.geometry.block),
        }
        if pointer := self.pointer_in(event):
            element = pointer.parameter.element_bytes
            for key in event.keys() & {"index", "length"}:
                facts[key] = (self._bytes(event, key) - pointer.offset) // element
            facts["name"] = evidence["argument"] = pointer.parameter.name
        elif event.get("name", "").startswith("#"):
            facts["name"] = evidence["argument"] = "(an array behind a pointer)"
        return facts, evidence
