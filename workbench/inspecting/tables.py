"""A report's data in words and tables, for the terminal and the page alike."""

import csv
import io
from typing import Any

from workbench.findings import Report
from workbench.formats.exports import as_text_cell
from workbench.formats.text import printable

MAX_ROWS = 60

Table = tuple[list[str], list[list[str]]]

_KINDS = {
    "series": ("count", "nonfinite", "last", "last_step"),
    "arrays": ("shape", "dtype", "min", "max", "nan", "inf"),
    "features": ("type", "lengths"),
}


def summary(data: dict[str, Any]) -> str:
    counts = {"records": data.get("records"), "files": len(data.get("files", ()))}
    counts |= {kind: len(data[kind]) for kind in _kinds(data)}
    parts = [
        f"{count:,} {noun[:-1] if count == 1 and noun != 'series' else noun}"
        for noun, count in counts.items()
        if count
    ]
    return ", ".join([data["format"], *parts]) + "."


def env_summary(report: Report) -> str:
    data = report.data
    copies = f" of {data['num_envs']:,} copies" * (data["num_envs"] > 1)
    words = (
        f"{data['steps']:,} steps{copies}, at {data['steps_per_second']:,.0f} steps a second on "
        f"{report.device}."
    )
    if against := data.get("against"):
        source = ", each from the environment's state" * against["state_copied"]
        words += f" {against['transitions']:,} transitions agree with the reference{source}."
    return words


def tables(data: dict[str, Any]) -> dict[str, Table]:
    found = {}
    for kind in _kinds(data):
        entries = list(data[kind].items())
        rows = [
            [_cell(name), *(_cell(facts[key]) for key in _KINDS[kind])]
            for name, facts in entries[:MAX_ROWS]
        ]
        if len(rows) < len(entries):
            rows.append([f"… and {len(entries) - len(rows):,} more", *[""] * len(_KINDS[kind])])
        found[kind] = [key.replace("_", " ") for key in _KINDS[kind]], rows
    return found


def as_csv(data: dict[str, Any]) -> str:
    """Every row, in full. A name that a spreadsheet would run as a formula gets a ' in front."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    for kind in _kinds(data):
        writer.writerow([kind, *_KINDS[kind]])
        for name, facts in data[kind].items():
            writer.writerow([as_text_cell(name), *(facts[key] for key in _KINDS[kind])])
    return text.getvalue()


def _kinds(data: dict[str, Any]) -> list[str]:
    """A table's one array would only repeat its series."""
    repeats = data.get("series") and len(data.get("arrays", ())) == 1
    return [kind for kind in _KINDS if data.get(kind) and not (repeats and kind == "arrays")]


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else printable(str(value))[:200]
