"""Judges what `Slowness` saw: which of it the user can avoid, and how. It needs no torch."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from workbench.core.checks import Check
from workbench.core.findings import Finding, Report, Severity, Where
from workbench.reporting.slowness import UNITS, extent, often
from workbench.reporting.words import counted, figure
from workbench.timing.profile.slowness import advice
from workbench.timing.profile.slowness.checks import (
    CHECKS,
    HOST_READ,
    RECOMPILE,
    TIMER,
    TINY_OPERATIONS,
    UPLOAD,
)
from workbench.timing.profile.slowness.counts import LOOP, SELDOM, STEP, UPDATE
from workbench.watching.comments import with_comments
from workbench.watching.findings import MAX_PER_CODE, in_order
from workbench.watching.sites import context_of

Row = dict[str, Any]

_FEWEST_STEPS = 4
_LONG_LOOP, _LOOP_OF_UPLOADS, _SURELY_CONSTANT = 32, 4, 16
_MANY_TINY = {STEP: 50, UPDATE: 200}
_LOOP_OF_TINY = {STEP: 50, UPDATE: 500}
_TOO_MANY_TINY = 200
_REPEATS = 3
_KEPT_OPERATIONS = 20


def judge(report: Report, seen: Row | None, ignored: Collection[str] = ()) -> None:
    """Adds findings, what was and was not checked, and `data["slowness"]` to the report.

    `seen` is the result of `Slowness`, or None if there is none.
    """
    if not seen or "fault" in seen:
        why = seen["fault"] if seen else "no process of the script was seen to use torch"
        report.not_checked |= dict.fromkeys((check.code for check in CHECKS), why)
        return
    found = [_recompiles(seen)]
    if _saw_enough(seen):
        found += [_reads(seen), _uploads(seen), _tiny_operations(seen), _timers(seen)]
    kept = (f for each in found for f in in_order(list(map(_placed, each)), ())[:MAX_PER_CODE])
    findings = in_order(list(kept), ignored)
    report.findings += findings
    gaps = _gaps(seen, has_updated=bool(report.data.get("steps")))
    report.not_checked |= {check.code: why for check, why in gaps.items()}
    report.checked += [check.code for check in CHECKS if check not in gaps]
    keys = ("accelerator", "environment", "steps", "updates", "reads", "uploads", "recompiles")
    report.data["slowness"] = {key: seen[key] for key in keys}
    report.data["slowness"]["operations"] = seen["operations"][:_KEPT_OPERATIONS]


def _saw_enough(seen: Row) -> bool:
    return bool(seen["calls"] and (seen["steps"] >= _FEWEST_STEPS or seen["updates"]))


def _gaps(seen: Row, has_updated: bool) -> dict[Check, str]:
    gaps = {RECOMPILE: seen["misses_recompiles"]} if seen["misses_recompiles"] else {}
    in_windows = (HOST_READ, UPLOAD, TINY_OPERATIONS, TIMER)
    if not _saw_enough(seen):
        why = "the profiler did not get to look closely at torch's calls in a few steps or updates"
        return gaps | dict.fromkeys(in_windows, why)
    if seen["steps"] < _FEWEST_STEPS:
        why = "no environment was seen to step beside the updates, so only they were judged"
        gaps |= dict.fromkeys(in_windows[:3], why)
    if has_updated and not seen["updates"]:
        gaps |= dict.fromkeys(in_windows, "no update was looked at closely, only steps")
    if seen["misses_compiled"]:
        why = "this torch hides what a compiled function runs between its graphs"
        gaps |= dict.fromkeys(in_windows[:3], f"{why}; the rest was judged")
    if seen["misses_clocks"]:
        gaps[TIMER] = "another profiler had Python's hook, so clocks were not seen"
    elif readings := seen["unjudged_readings"]:
        places = ", ".join(dict.fromkeys(map(_label, readings[:4])))
        gaps[TIMER] = f"a clock is read at {places}, and its timer's end was not seen"
    return gaps


def _placed(finding: Finding) -> Finding:
    return with_comments(replace(finding, evidence=finding.evidence | context_of(finding.where)))


def _label(row: Row) -> str:
    return f"{PurePath(row['file'] or '?').name}:{row['line']}"


def _where(row: Row) -> Where:
    return Where(row["file"], row["line"])


def _grouped(rows: Iterable[Row], key: Callable[[Row], Any]) -> list[list[Row]]:
    """Puts together the rows that share a line and a key, with the most frequent first."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["file"], row["line"], row["every"], key(row)].append(row)
    return sorted(groups.values(), key=lambda group: -_total(group, "count"))


def _total(rows: Iterable[Row], key: str) -> Any:
    return sum(row[key] for row in rows)


def _is_own(row: Row) -> bool:
    """Whether the user's line asked for it, and not a library or torch beneath that."""
    return not (row.get("library") or row["cause"] or row["in_library"])


def _cost(seen: Row, rows: list[Row], on_gpu: str) -> str:
    """Only a GPU's own measurement may speak of a gain."""
    if not seen["accelerator"]:
        return "This run was on a CPU, so no gain is estimated."
    every = rows[0]["every"]
    each = 1e6 * sum(row["seconds"] * row["each"] / row["count"] for row in rows)
    return f"These calls took {figure(each)} µs for each {UNITS[every]}. {on_gpu}" if each else ""


def _crossing(
    check: Check, severity: Severity, seen: Row, rows: list[Row], does: str, fix: str
) -> Finding:
    """A finding about the reads or the uploads of one line."""
    first, each, count = rows[0], _total(rows, "each"), _total(rows, "count")
    every, whats = first["every"], list(dict.fromkeys(row["what"] for row in rows))
    libraries = list(dict.fromkeys(row["library"] for row in rows if row.get("library")))
    cost = _cost(seen, rows, advice.WAITS_GAIN_LITTLE)
    message = (
        f"{'A library beneath this line' if libraries else 'This line'} {does} "
        f"{often(each, every)}, for {', '.join(whats)} "
        f"({count:,} in all, in {extent(seen)}). {cost}"
    )
    evidence = {"count": count, f"per_{every}": each, "operations": whats}
    evidence |= {"on_gpu": bool(seen["accelerator"]), "source": first["source"]}
    evidence |= {"library": ", ".join(libraries[:4])} if libraries else {}
    return check.finding(severity, message.strip(), fix, _where(first), evidence)


def _is_frequent(row: Row) -> bool:
    if row["every"] == STEP:
        return not (row["needed"] and row["each"] < 1.5)
    return bool(row["every"] != SELDOM and row["each"] >= LOOP)


def _is_costly(rows: list[Row]) -> bool:
    """Whether it is at every step, or in a loop that is too long to be logging."""
    return bool(rows[0]["every"] == STEP or _total(rows, "each") >= _LONG_LOOP)


def _reads(seen: Row) -> Iterator[Finding]:
    does = "waits for the GPU" if seen["accelerator"] else "would wait for a GPU"
    is_timed = bool(seen["timers"] or seen["unjudged_readings"])
    frequent = (
        r for r in seen["reads"] if _is_frequent(r) and not (is_timed and r["cause"] == "wait")
    )
    for rows in _grouped(frequent, _is_own):
        is_guess = all(row["may_be_on_host"] for row in rows)
        is_loud = _is_own(rows[0]) and _is_costly(rows) and not is_guess
        fix = advice.for_reads(rows, has_host_environment=seen["environment"] == "host")
        fix = f"{advice.MAY_BE_ON_HOST} {fix}" if is_guess else fix
        yield _crossing(HOST_READ, "warning" if is_loud else "note", seen, rows, does, fix)


def _uploads(seen: Row) -> Iterator[Finding]:
    does = "uploads to the GPU" if seen["accelerator"] else "would upload to a GPU"
    for rows in _grouped(filter(_is_frequent, seen["uploads"]), _is_own):
        is_constant = all(r["constant"] and r["count"] >= _SURELY_CONSTANT for r in rows)
        is_loop = any(r["each"] >= _LOOP_OF_UPLOADS * r["shapes"] for r in rows)
        is_on_host = seen["environment"] == "host"
        is_avoidable = is_constant or is_loop or (rows[0]["every"] == STEP and not is_on_host)
        # Sampling a replay buffer uploads its indices once for each array.
        is_usual = all(row["what"] == advice.INDICES for row in rows) and not is_constant
        is_loud = (
            _is_own(rows[0]) and _is_costly(rows) and is_avoidable and not (is_usual and is_on_host)
        )
        fix = advice.for_uploads(rows, is_constant, is_loop, is_on_host)
        yield _crossing(UPLOAD, "warning" if is_loud else "note", seen, rows, does, fix)


def _tiny_operations(seen: Row) -> Iterator[Finding]:
    for every in (STEP, UPDATE):
        rows = [row for row in seen["operations"] if row["every"] == every]
        if (each := _total(rows, "each")) < _MANY_TINY[every]:
            continue
        lines = _grouped(rows, lambda row: None)
        own = [row for row in rows if _is_own(row)]
        busiest = next(iter(_grouped(own, lambda row: None)), [])
        # A sum over a rollout is a loop too, but has only a few operations for each step.
        is_loop = _total(busiest, "each") >= _LOOP_OF_TINY[every]
        is_loop &= every == STEP or _total(busiest, "count") >= _LOOP_OF_TINY[STEP] * seen["steps"]
        is_loud = is_loop or (every == STEP and _total(own, "each") >= _TOO_MANY_TINY)
        top = busiest if is_loop else lines[0]
        verb = "launches" if seen["accelerator"] else "would launch on a GPU"
        cost = _cost(seen, rows, advice.GRAPHS_GAIN_WHEN_IDLE)
        message = (
            f"Each {UNITS[every]} {verb} {each:,.0f} tiny operations, "
            f"{_total(top, 'each'):,.0f} of them from this line. {cost}"
        )
        waits = any(
            r["every"] == every and not r["needed"] for r in seen["reads"] + seen["uploads"]
        )
        fix = advice.for_operations(every, is_loop, bool(own), waits, seen["environment"] == "host")
        listed = [{"line": _label(line[0]), "each": _total(line, "each")} for line in lines[:5]]
        evidence = {"count": _total(rows, "count"), f"per_{every}": each, "lines": listed}
        evidence |= {"on_gpu": bool(seen["accelerator"]), "source": top[0]["source"]}
        severity: Severity = "warning" if is_loud else "note"
        yield TINY_OPERATIONS.finding(severity, message.strip(), fix, _where(top[0]), evidence)


def _recompiles(seen: Row) -> Iterator[Finding]:
    for row in seen["recompiles"]:
        caller = row["called_at"]
        called = f", called at {_label(caller)}," * (_where(caller) not in (_where(row), Where()))
        message = (
            f"`{row['function']}`{called} was compiled again {counted(row['count'], 'time')}, "
            f"which took {row['seconds']:.1f} s. "
            + "Then torch gave up, and runs it eagerly for any new case. " * row["gave_up"]
            + f"Torch's reason: {row['reason']}"
        )
        severity: Severity = "warning" if row["gave_up"] or row["repeats"] >= _REPEATS else "note"
        evidence = {key: row[key] for key in ("count", "reason", "seconds", "gave_up", "source")}
        fix = advice.for_recompile(row["reason"], row["repeats"] > 1 or row["gave_up"])
        yield RECOMPILE.finding(severity, message, fix, _where(row), evidence)


def _timers(seen: Row) -> Iterator[Finding]:
    for row in seen["timers"]:
        if 2 * row["early"] < row["count"]:
            continue
        # Where a timer holds all of a loop's work and waits, what one run misses the next one gets.
        evens_out = row["spans_iteration"] and (row["waits"] or not row["waits_elsewhere"])
        is_loud = 4 * row["pending"] >= row["launches"] and not evens_out
        last = f", the last at {_label(row['last_work'])}" if row["last_work"] else ""
        verb = "may still be running" if seen["accelerator"] else "might still be running on a GPU"
        message = (
            f"The timer from {_label(row['start'])} stops here without waiting for the device "
            f"(seen {counted(row['early'], 'time')}). "
            f"{counted(round(row['pending'] / row['early']), 'operation')} inside it {verb}{last}."
        )
        message += " Over many iterations its errors even out." * bool(evens_out)
        message += " This run was on a CPU, where its time is right." * (not seen["accelerator"])
        evidence = {"count": row["early"], "start": row["start"], "source": row["source"]}
        evidence["on_gpu"] = bool(seen["accelerator"])
        severity: Severity = "warning" if is_loud else "note"
        yield TIMER.finding(severity, message, advice.FOR_TIMER, _where(row), evidence)
