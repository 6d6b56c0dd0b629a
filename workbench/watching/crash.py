"""Turns the script's own failure into a finding, or into the consequence of an earlier one."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from workbench.core.findings import Finding
from workbench.watching.arrays import is_tensor, nonfinite, offending
from workbench.watching.births import Account, Birth, Kind, Trail
from workbench.watching.failure import Failure
from workbench.watching.ledger import exit_finding
from workbench.watching.rules.mismatch import is_about_shapes, mismatch, named_operands

if TYPE_CHECKING:
    from workbench.watching.session import Session

_ABOUT_VALUES = re.compile(
    r"\bnans?\b|\binf\b|infinit|finite|std >= 0|satisfy the constraint|between 0 and 1",
    re.IGNORECASE,
)
_FROM_VALUES = (ValueError, RuntimeError, AssertionError, ArithmeticError)


def record_crash(session: "Session", error: BaseException, status: int) -> None:
    failure, ledger = Failure(error), session.ledger
    session.crash_frames = failure.frames
    ending = {"exit_status": status, "traceback": failure.text}
    with ledger.guard("explaining the script's failure"):
        if is_about_shapes(failure) and (finding := _mismatch(session, failure)):
            ledger.put(None, replace(finding, evidence=finding.evidence | ending))
            return
        if _caused_by_value(session, failure):
            session.incidents.crashed(failure.summary, failure.site, ending)
            return
    words = f"The script failed with {failure.summary}."
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        words = f"The script exited with status {status}."
    evidence, where = ending | failure.site.describe(), failure.site.where(ledger.step)
    ledger.put(None, replace(exit_finding(status, words), where=where, evidence=evidence))


def _failed_entry(session: "Session", failure: Failure) -> Any:
    """The traced operation that raised, if one did."""
    failed = session.training and session.training.tracing.tracer.failure
    if not failed or str(failed[0]) != str(failure.error):
        return None
    return failed[1]


def _mismatch(session: "Session", failure: Failure) -> Finding | None:
    entry, named = _failed_entry(session, failure), named_operands(failure)
    names = {id(value): name for name, value in named}
    values = [value for _, value in named]
    if entry:
        values = entry.inputs[-2:] if entry.op.name in ("addmm", "baddbmm") else entry.inputs
    if not values and not re.search("torch|numpy", failure.text):
        return None
    operands = []
    for value in values:
        if session.training and is_tensor(value):
            from workbench.watching.rules.update import failed_operand

            operands.append(failed_operand(session.training.tracing, value, names.get(id(value))))
        else:
            operands.append({"shape": list(value.shape), "name": names.get(id(value))})
    session.ledger.checked.add("shape.mismatch")
    return mismatch(failure, entry and entry.op.name, operands, session.ledger.step)


def _caused_by_value(session: "Session", failure: Failure) -> bool:
    error, incidents = failure.error, session.incidents
    worded = bool(_ABOUT_VALUES.search(str(error)))
    if incidents and (worded or incidents.weights_ruined) and isinstance(error, _FROM_VALUES):
        return True
    if not isinstance(error, (*_FROM_VALUES, SystemExit)):
        return False
    entry = _failed_entry(session, failure)
    suspects = [("an input", value) for value in entry.inputs] if entry else []
    frames = list(failure.operands())
    suspects += [pair for found in (frames if worded else frames[:1]) for pair in found]
    spoiled = [(kind, name, value) for name, value in suspects if (kind := nonfinite(value))]
    # An infinity is often a mask, so it is suspected only if the error speaks of such things.
    spoiled = [found for found in spoiled if found[0] == "nan" or worded]
    if not spoiled:
        return False
    kind, name, value = min(spoiled, key=lambda found: found[0] != "nan")
    if not incidents:
        incidents.reached(
            "a check that failed", failure.site, kind, _trail(session, failure, name, value, kind)
        )
    return True


def _trail(session: "Session", failure: Failure, name: str, value: Any, kind: Kind) -> Trail:
    trail = session.training and session.training.tracing.trail_of(value, kind)
    outside = session.incidents.outside_torch or session.warnings.recent(kind)
    if trail or outside:
        return trail or Trail(outside)  # type: ignore[arg-type]
    why = f"It was first seen in {name}, outside a traced stretch."
    account = Account(why, "", offending(value, kind))
    step = session.ledger.step
    return Trail(Birth("forward", kind, step, failure.site, None, lambda: account, located=False))
