"""Puts a profile's reads and uploads into words and a table."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from workbench.reporting.results import MAX_ROWS, Table
from workbench.reporting.words import counted, printable

UNITS = {"step": "environment step", "update": "update", "rollout": "rollout"}


def often(each: float, every: str) -> str:
    """Says how often something happens, as in "twice for each update"."""
    times = "once" if each == 1 else "twice" if each == 2 else f"{round(each, 2):,g} times"
    return f"{times} for each {UNITS[every]}"


def extent(seen: Mapping[str, Any]) -> str:
    """Says how much was looked at closely."""
    return f"{counted(seen['steps'], 'step')} and {counted(seen['updates'], 'update')}"


def tables(data: Mapping[str, Any]) -> dict[str, Table]:
    """Lists every read and upload by its line, whether or not it is a finding."""
    if not (seen := data.get("slowness")):
        return {}
    found = {}
    for kind in ("reads", "uploads"):
        rows = [_row(row) for row in seen[kind][:MAX_ROWS]]
        if more := len(seen[kind]) - len(rows):
            rows.append([f"… and {more:,} more", "", ""])
        if rows:
            title = kind if seen["accelerator"] else f"{kind}, if it ran on a GPU"
            found[title] = Table([f"in {extent(seen)}", "for each"], rows)
    return found


def _row(row: Mapping[str, Any]) -> list[str]:
    place = f"{PurePath(row['file'] or '?').name}:{row['line']}"
    place += f" → {PurePath(row['library']).name}" if row.get("library") else ""
    name = printable(f"{place}  {row['what']}{' (needed)' * row['needed']}")
    rate = f"{row['every']}: {row['each']:,g}" if row["every"] in UNITS else ""
    return [name, f"{row['count']:,}", rate]
