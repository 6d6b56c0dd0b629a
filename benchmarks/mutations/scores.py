"""Counts the outcomes of cases, and words them for the terminal."""

from collections import Counter
from collections.abc import Iterator

from benchmarks.mutations.cases import AREAS
from benchmarks.mutations.runner import (
    ALARM,
    CRASHED,
    EDITED_LINE,
    ELSEWHERE,
    MISSED,
    RIGHT_LINE,
    WATCH_FAULT,
    Result,
)

COLUMNS = {
    "edited line": [EDITED_LINE],
    "a right line": [EDITED_LINE, RIGHT_LINE],
    "elsewhere": [ELSEWHERE],
    "missed": [MISSED],
    "crashed": [CRASHED, WATCH_FAULT],
}


def tally(results: list[Result]) -> dict:
    """The counts of faults by area and outcome, and of alarms on healthy forms."""
    faults = [result for result in results if result.case.area]
    healthy = Counter(result.outcome for result in results if not result.case.area)
    areas = {}
    for area in (*AREAS, "all"):
        counts = Counter(result.outcome for result in faults if area in (result.case.area, "all"))
        if counts:
            columns = {name: sum(counts[key] for key in keys) for name, keys in COLUMNS.items()}
            areas[area] = {"faults": counts.total(), **columns}
    return {
        "areas": areas,
        "several_findings": sum(len(result.findings) > 1 for result in faults),
        "healthy": healthy.total(),
        "alarms": healthy[ALARM],
        "healthy_crashed": healthy[CRASHED] + healthy[WATCH_FAULT],
    }


def tally_lines(counts: dict) -> Iterator[str]:
    """A tally as a table."""
    if counts["areas"]:
        yield f"{'area':<14}{'faults':>7}" + "".join(f"{name:>14}" for name in COLUMNS)
        for area, row in counts["areas"].items():
            cells = [f"{row[name]} {row[name] / row['faults']:>4.0%}" for name in COLUMNS]
            yield f"{area:<14}{row['faults']:>7}" + "".join(f"{cell:>14}" for cell in cells)
        yield f"Faults with more than one finding: {counts['several_findings']}"
    yield (
        f"Healthy forms: {counts['healthy']}; with an alarm: {counts['alarms']}; "
        f"crashed: {counts['healthy_crashed']}"
    )


def result_lines(result: Result, width: int, verbose: bool) -> Iterator[str]:
    """One line for a case, and with `verbose` all that its report said."""
    case = result.case
    parts = [" ".join(f"{code}:{line or '-'}" for code, line in result.blames)]
    if case.line:
        others = sorted(case.also_lines - case.edited_lines)
        parts.append(f"wanted {case.line}" + "".join(f"|{line}" for line in others))
    if result.first_step is not None:
        parts.append(f"step {result.first_step}")
    parts.append(f"{result.seconds:.1f} s")
    yield f"{result.outcome:<13}{case.label:<{width}}  " + ", ".join(filter(None, parts))
    if result.crash:
        yield f"    {result.crash}"
    for finding in result.report.get("findings", []):
        if verbose or finding["code"] == "watch.fault":
            place = f"{finding['code']}:{result.line_of(finding) or '-'}"
            yield f"    {finding['severity']} {place}: {finding['message']}"
    for entry in result.report.get("not_checked", []):
        if verbose or entry["code"] == "watch.fault":
            yield f"    not checked {entry['code']}: {entry['why']}"
    if verbose:
        for topic, understood in result.report.get("data", {}).get("learning", {}).items():
            yield f"    understood {topic}: {understood['words']}"


def result_record(result: Result) -> dict:
    """A case's entry in the JSON file."""
    case = result.case
    return {
        "case": case.label,
        "area": case.area,
        "outcome": result.outcome,
        "line": case.line,
        "right_lines": sorted(case.edited_lines | case.also_lines),
        "blames": result.blames,
        "first_step": result.first_step,
        "seconds": round(result.seconds, 2),
        "crash": result.crash,
        "report": result.report,
    }
