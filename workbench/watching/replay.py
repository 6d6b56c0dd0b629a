"""Runs a script again, traced, to find the line of a value that only a hook saw."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.core.checks import Check
from workbench.core.common_checks import INF, NAN
from workbench.core.findings import Finding, Report
from workbench.watching.options import Options
from workbench.watching.supervisor import run_watched

REPLAY = Check(
    code="watch.replay",
    severities=("warning",),
    commands=("watch",),
    summary="The replay did not reproduce the fault.",
    explanation="""
        `--replay` runs the script again from its recorded seeds. This run depends on more than
        those: the clock, files, other processes, or a GPU's order of sums. `--trace` finds the line
        whenever the fault comes.
    """,
    bad="torch.manual_seed(int(time.time()))",
    good="torch.manual_seed(args.seed)",
)

_MARGIN_STEPS = 50


def unlocated(report: Report) -> Finding | None:
    return next((found for found in report.findings if "trace_from" in found.evidence), None)


def replay(report: Report, seeds: dict[str, Any], options: Options, output_to_stderr: bool) -> None:
    """Puts what the second run found into `report`."""
    first = unlocated(report)
    if first is None:
        return
    folder = Path(report.data["run"])
    step = _first_seen(first)[0]
    learners = sum(bool(each["steps"]) for each in report.data.get("processes", ()))
    last_step = step + _MARGIN_STEPS if learners < 2 else None  # Another job may come first.
    # A value can be older than the first start, as in a replay buffer.
    for start in dict.fromkeys((first.evidence["trace_from"], 0)):
        again = replace(options, trace_from=start, seeds=seeds, stop_after=last_step)
        again = replace(again, announces=False)
        second = run_watched(folder / "replays", again, output_to_stderr).report
        found = next((f for f in second.findings if f.code in (NAN.code, INF.code)), None)
        same = found is not None and _first_seen(found) == _first_seen(first)
        if not same or (found and found.evidence["located"]):
            break
    report.data["replay"] = {"run": second.data["run"], "trace_from": start, "reproduced": same}
    position = report.findings.index(first)
    if found and same:
        report.findings[position] = replace(found, evidence=found.evidence | {"replayed": True})
    else:
        report.findings.append(_not_reproduced(second, found, step))
        if found and found.evidence["located"]:
            report.findings.insert(position + 1, found)


def _first_seen(finding: Finding) -> tuple[int, int | None]:
    """When a hook first saw it. That does not depend on tracing."""
    seen = finding.evidence["consequences"][0]
    return seen["step"], seen["env_step"]


def _not_reproduced(second: Report, found: Finding | None, step: int) -> Finding:
    if found:
        outcome = f"a non-finite value came at optimiser step {_first_seen(found)[0]:,} instead"
    else:
        outcome = f"it ran {second.data.get('steps', 0):,} optimiser steps and stayed finite"
    message = f"The replay did not reproduce the fault of optimiser step {step:,}: {outcome}."
    fix = (
        "The run depends on more than its recorded seeds: the clock, files, other processes or "
        "a GPU's order of sums. Use --trace to catch the fault whenever it comes."
    )
    return REPLAY.warning(message, fix)
