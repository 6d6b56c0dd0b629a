"""Traces a fault in the streams to its line, from how the emulator saw cuRAND used."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from workbench.auditing.subjects.kernel.faults import Event, FaultReporter
from workbench.core.findings import Finding
from workbench.samplers.checks import DUPLICATE, FROZEN, SERIAL, SHIFTED


class Observed(NamedTuple):
    """A kernel, and an event of each kind from its launches."""

    reporter: FaultReporter
    events: Mapping[str, Event]
    is_repeated: bool
    """Whether it is launched for every draw, as a set-up kernel should not be."""


class Advice(NamedTuple):
    """The fixes that depend on who launches the kernels: the audit, or host code."""

    unseeded: str
    reseeded: str
    offset: str
    """Follows the advice to advance the offset."""


def trace_stream_fault(finding: Finding, kernels: Sequence[Observed], advice: Advice) -> Finding:
    """Adds the likeliest cause, and its line. The kernel that draws comes first in `kernels`."""
    for kernel, kind, cause, fix in _causes(finding.code, kernels, advice):
        place = kernel.reporter.locate(kernel.events[kind])
        where = replace(finding.where, file=place.file, line=place.line)
        message = f"{finding.message} {cause}".strip()
        if kind == "unseeded" and finding.code == SERIAL.code:
            # Zeros give a slow ramp. Named as memory, it would be folded into the bias it causes.
            message = f"{cause} All threads that are not seeded draw the same numbers."
            return DUPLICATE.error(message, fix, where)
        return replace(finding, message=message, fix=fix or finding.fix, where=where)
    return finding


def _causes(
    code: str, kernels: Sequence[Observed], advice: Advice
) -> Iterator[tuple[Observed, str, str, str]]:
    """Yields possible causes, the likeliest first: the kernel, its event, the cause and the fix."""
    repeated = [kernel for kernel in kernels if kernel.is_repeated]
    reseeding = [kernel for kernel in repeated if "seeding" in kernel.events]
    for kernel in repeated:
        if event := kernel.events.get("unseeded"):
            state = "of all zeros" if event["zeros"] else "that was never written"
            yield kernel, "unseeded", f"This line draws from a state {state}.", advice.unseeded
    if code == FROZEN.code:
        for kernel in reseeding:
            yield kernel, "seeding", "Each launch seeds the generator again here.", advice.reseeded
        fix = "Store the copy back after the last draw, on every path; or draw through a pointer."
        for kernel in repeated:
            if kernel.events.get("draw", {}).get("local"):
                yield kernel, "draw", "This line advances a local copy of the state.", fix
        return
    for kernel in kernels:
        if event := kernel.events.get("same-seeding"):
            offsets = event["other_offset"], event["offset"]
            cause = (
                f"Threads {event['other']} and {kernel.reporter.number(event)} both call "
                f"curand_init here with seed {event['seed']} and subsequence {event['subsequence']}"
                + ("." if offsets[0] == offsets[1] else ", at offsets {} and {}.".format(*offsets))
            )
            fix = "Use the thread's place in the whole launch as the subsequence: "
            yield kernel, "same-seeding", cause, fix + "blockIdx.x * blockDim.x + threadIdx.x."
    fix = "Advance the offset by as many numbers as a launch draws, and keep the subsequence."
    for kernel in reseeding if code in (SERIAL.code, SHIFTED.code) else []:
        yield kernel, "seeding", "Each launch seeds the generator here.", fix + advice.offset
    for kernel in kernels:
        if "seeding" in kernel.events and not kernel.is_repeated:
            yield kernel, "seeding", "The streams are seeded here.", ""
