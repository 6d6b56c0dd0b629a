"""A report's data in words and tables, for the terminal and the page alike."""

import csv
import io
import math
from typing import Any

from workbench.core.findings import Report
from workbench.core.snapshots import counted
from workbench.formats.exports import as_text_cell
from workbench.formats.text import printable

MAX_ROWS = 60

Table = tuple[list[str], list[list[str]]]

ESTIMATORS = {
    "dm": "DM",
    "ips": "IPS",
    "dr": "DR",
    "episode_dm": "Episode DM",
    "sequential_dr": "Sequential DR",
    "weighted_dr": "Weighted DR",
    "magic": "MAGIC",
}
_MODEL_ONLY = ("dm", "episode_dm", "magic")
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
    words = ", ".join([data["format"], *parts]) + "."
    return f"{words} {offline_summary(data)}" if "dataset" in data else words


def offline_summary(data: dict[str, Any]) -> str:
    return f"{dataset_summary(data['dataset'])} {support_summary(data)}".strip()


def dataset_summary(facts: dict[str, Any]) -> str:
    returns, dropped = facts["returns"], sum(facts["dropped"].values())
    words = (
        f"{counted(facts['transitions'], 'transition')} in {counted(facts['episodes'], 'episode')}"
    )
    words += f", with a mean return of {returns['mean']:.4g}" if returns else ""
    return words + f"; {counted(dropped, 'row')} left out" * bool(dropped) + "."


def support_summary(data: dict[str, Any]) -> str:
    support = data.get("support", {})
    sizes = [
        f"{size:,.0f} of {support[noun]:,} {noun}"
        for noun in ("episodes", "transitions")
        if (size := support.get(f"effective_{noun}")) is not None
    ]
    return f"Effective sample size: {', '.join(sizes)}." if sizes else ""


def dataset_tables(data: dict[str, Any], facts: bool = True) -> dict[str, Table]:
    found: dict[str, Table] = {}
    if facts and "dataset" in data:
        found["dataset"] = [""], [list(row) for row in _dataset_rows(data["dataset"]).items()]
    if "estimates" in data:
        guessed = data["support"]["probabilities"] == "estimated"
        label = " (estimated behaviour)" * guessed
        found[f"estimates{label}"] = _estimate_table(data, data.get("true", {}))
        for name, metric in data["metrics"].items():
            found[f"metric {_cell(name)}{label}"] = _estimate_table(metric, {})
    return found


def _dataset_rows(facts: dict[str, Any]) -> dict[str, str]:
    rows = {"episodes": f"{facts['terminated']:,} terminated, {facts['truncated']:,} cut short"}
    for name in ("lengths", "returns", "rewards"):
        if spread := facts[name]:
            rows[name] = f"{spread['min']:.4g} to {spread['max']:.4g}, mean {spread['mean']:.4g}"
    rows["observation"] = str(facts["observation_shape"])
    counts = facts.get("action_counts", [])
    shares = [f"{a}: {count / facts['transitions']:.1%}" for a, count in enumerate(counts[:12])]
    rows["actions"] = ", ".join(shares) + ", …" * (len(counts) > 12) or "continuous"
    if "coverage" in facts:
        rows["coverage"] = coverage_summary(facts["coverage"])
    rows["action probabilities"] = "logged" if facts["probabilities"] else "not logged"
    rows["broken transitions"] = f"{facts['broken']:,}" if facts["ordered"] else "not in order"
    return rows


def coverage_summary(coverage: dict[str, Any]) -> str:
    states = counted(coverage["states"], "state")
    pairs = f"{coverage['tried']:,} of {coverage['pairs']:,} pairs of a state and an action"
    return f"{pairs} are tried, in {states}"


def why_no_interval(name: str, estimate: dict[str, Any]) -> str | None:
    """None if it has one. A stored run may give a model's estimate one, which does not hold."""
    return "model only" if name in _MODEL_ONLY else estimate.get("no_interval")


def interval_text(name: str, estimate: dict[str, Any], digits: int) -> str:
    """An estimate's interval, or why it has none. In JSON, a NaN is the string "nan"."""
    low, high, why = (
        float(estimate["low"]),
        float(estimate["high"]),
        why_no_interval(name, estimate),
    )
    if why or not math.isfinite(high - low):
        return f"no interval: {_cell(why)}" if why else "no interval"
    return f"{low:.{digits}g} to {high:.{digits}g}"


def _estimate_table(data: dict[str, Any], true: dict[str, Any]) -> Table:
    rows = [
        [
            ESTIMATORS[name],
            each["per"],
            f"{each['value']:.4g}",
            interval_text(name, each, 4),
            *([f"{true[each['per']]['value']:.4g}" if each["per"] in true else ""] if true else []),
            f"{data['logged'][each['per']]:.4g}",
        ]
        for name, each in data["estimates"].items()
    ]
    return ["per", "value", "90% interval", *["true"] * bool(true), "logged"], rows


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
    found = dataset_tables(data)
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
    repeats = data.get("series") and len(data.get("arrays", ())) == 1 and "files" not in data
    return [kind for kind in _KINDS if data.get(kind) and not (repeats and kind == "arrays")]


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else printable(str(value))[:200]
