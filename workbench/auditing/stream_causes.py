"""Traces a fault in a kernel's random streams to the line that causes it."""

from dataclasses import replace

from workbench.core.findings import Finding
from workbench.samplers.kernel.session import Session

_SAMPLER, _SET_UP = range(2)


def trace_stream_fault(finding: Finding, session: Session | None) -> Finding:
    """The statistics found the fault; the emulator saw how cuRAND was used."""
    if session is None or not finding.code.startswith("stream.") or finding.where.file:
        return finding
    for (entry, kind), cause, fix in _causes(finding.code, session):
        place = session.scenes[entry].locate(session.seen[entry, kind])
        where = replace(finding.where, file=place.file, line=place.line)
        message = f"{finding.message} {cause}".strip()
        if kind == "unseeded" and finding.code == "stream.serial":
            # Zeros give a slow ramp. Named as memory, it would be folded into the bias it causes.
            message = f"{cause} All threads that are not seeded draw the same numbers."
            return Finding("stream.duplicate", "error", message, fix, where)
        return replace(finding, message=message, fix=fix or finding.fix, where=where)
    return finding


def _causes(code: str, session: Session) -> list[tuple[tuple[int, str], str, str]]:
    """The likeliest first: the event, what it means, and the fix."""
    seen, causes = session.seen, []
    reseeds = (_SAMPLER, "seeding") in seen
    if (_SAMPLER, "unseeded") in seen:
        fix = "Call curand_init for every thread's state, in a kernel named by --init."
        causes.append(((_SAMPLER, "unseeded"), "This line draws from a state of all zeros.", fix))
    if code == "stream.frozen" and reseeds:
        fix = (
            "Seed once, in a set-up kernel, or add a step to the offset. If the host passes a "
            "new seed to each launch, give that parameter the role step."
        )
        causes.append(((_SAMPLER, "seeding"), "Each launch seeds the generator again here.", fix))
    if code == "stream.frozen" and seen.get((_SAMPLER, "draw"), {}).get("local"):
        fix = "Store the copy back after the last draw, on every path; or draw through a pointer."
        causes.append(((_SAMPLER, "draw"), "This line advances a local copy of the state.", fix))
    for entry in (_SAMPLER, _SET_UP):
        if code != "stream.frozen" and (event := seen.get((entry, "same-seeding"))):
            offsets = event["other_offset"], event["offset"]
            cause = (
                f"Threads {event['other']} and {session.scenes[entry].number(event)} both call "
                f"curand_init here with seed {event['seed']} and subsequence {event['subsequence']}"
                + ("." if offsets[0] == offsets[1] else ", at offsets {} and {}.".format(*offsets))
            )
            fix = "Use the thread's place in the whole launch as the subsequence: "
            causes.append(
                ((entry, "same-seeding"), cause, fix + "blockIdx.x * blockDim.x + threadIdx.x.")
            )
    if code in ("stream.serial", "stream.shifted") and reseeds:
        fix = "Advance the offset by as many numbers as a launch draws, and keep the subsequence."
        if any(argument.role == "step" for argument in session.plan.calls[_SAMPLER].arguments):
            fix += " If the host does that, give the parameter the role offset, in place of step."
        causes.append(((_SAMPLER, "seeding"), "Each launch seeds the generator here.", fix))
    if code != "stream.frozen" and (_SET_UP, "seeding") in seen:
        causes.append(((_SET_UP, "seeding"), "The streams are seeded here.", ""))
    return causes
