"""Puts the `data` of each command's report into sentences and tables."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from workbench.reporting.words import counted, figure, printable, span

MAX_ROWS, MAX_CELL = 60, 200
ODD_DATA = (KeyError, TypeError, ValueError, AttributeError, IndexError, ArithmeticError)
"""What reading a stored report may raise, since its data and evidence can be of any shape."""
CHANGED_SETTINGS = "settings that differ"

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
_SIDES = ("before", "after")
_KINDS = {
    "series": ("count", "nonfinite", "last", "last_step"),
    "arrays": ("shape", "dtype", "min", "max", "nan", "inf"),
    "features": ("type", "lengths"),
}


class Table(NamedTuple):
    """Rows of text. A row's first cell is its name, and `headings` are those of the others."""

    headings: list[str]
    rows: list[list[str]]


def facts(report: Mapping[str, Any]) -> str:
    """Says what the command looked at, and how much of it."""
    data, device = report["data"], report["device"]
    match report["command"]:
        case "compare":
            return _comparison_facts(data)
        case "bench":
            return "\n".join([*filter(None, [data.get("answer")]), *data.get("notes", ())])
        case "audit" if "draws" in data:
            words = f"{counted(data['draws'], 'draw')}."
        case "check-env" if "steps" in data:
            words = _environment_facts(data, device)
        case "watch":
            words = _watch_facts(data, device)
        case _:
            words = _file_facts(data) if "format" in data else ""
    if "read_as" in data:
        words += f" Read as: {printable(str(data['read_as']))[: MAX_CELL * 2]}."
    if "dataset" in data:
        words = f"{words} {dataset_summary(data['dataset'])} {support_summary(data)}".strip()
    return words and f"{printable(str(report['target']))}: {words}"


def tables(report: Mapping[str, Any]) -> dict[str, Table]:
    """Gives the report's tables by title."""
    data = report["data"]
    if report["command"] == "compare":
        return _comparison_tables(data)
    return dataset_tables(data) | {kind: _contents_table(data, kind) for kind in _kinds(data)}


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else printable(str(value))[:MAX_CELL]


def _value(value: Any) -> str:
    """A stored report has the text "nan" or "inf" in the place of such a number."""
    return figure(value) if str(value) in ("nan", "inf", "-inf") else _cell(value)


def _watch_facts(data: dict[str, Any], device: str) -> str:
    ranks = f"{len(data['ranks'])} ranks; the first took " if "ranks" in data else ""
    steps = counted(data.get("steps", 0), "optimiser step")
    env_steps = counted(data.get("env_steps", 0), "environment step")
    many = len(data.get("processes", ())) > len(data.get("ranks", ())) + 1
    processes = f" in {len(data['processes']):,} processes" if many else ""
    return f"Watched {ranks}{steps} and {env_steps}{processes} on {device}."


def _environment_facts(data: dict[str, Any], device: str) -> str:
    envs = f" of {data['num_envs']:,} environments" * (data["num_envs"] > 1)
    rate = data.get("steps_per_second")
    how = "emulated" if rate is None else f"at {rate:,.0f} steps a second"
    words = f"{data['steps']:,} steps{envs}, {how} on {device}."
    if "first_step_seconds" in data:
        reset, step = (1000 * data[f"first_{call}_seconds"] for call in ("reset", "step"))
        words += (
            f" Timed apart: the first reset, {reset:,.1f} ms, and the first step, {step:,.1f} ms."
        )
    if data.get("partial_resets") is False:
        words += " Partial resets were not checked."
    if against := data.get("against"):
        source = ", each from the environment's state" * against["state_copied"]
        words += f" {against['transitions']:,} transitions agree with the reference{source}."
    return words


# Files


def _file_facts(data: dict[str, Any]) -> str:
    counts = {"records": data.get("records"), "files": len(data.get("files", ()))}
    counts |= {kind: len(data[kind]) for kind in _kinds(data)}
    parts = [
        f"{count:,} {noun[:-1] if count == 1 and noun != 'series' else noun}"
        for noun, count in counts.items()
        if count
    ]
    return ", ".join([data["format"], *parts]) + "."


def _contents_table(data: dict[str, Any], kind: str) -> Table:
    entries, keys = list(data[kind].items()), _KINDS[kind]
    rows = [
        [_cell(name), *(_value(entry[key]) for key in keys)] for name, entry in entries[:MAX_ROWS]
    ]
    if len(rows) < len(entries):
        rows.append([f"… and {len(entries) - len(rows):,} more", *[""] * len(keys)])
    return Table([key.replace("_", " ") for key in keys], rows)


def tables_in_full(data: dict[str, Any]) -> dict[str, Table]:
    """Gives a file's tables for export. Those of its contents have every row, unrounded."""
    return {kind: _whole_table(data, kind) for kind in _kinds(data)} | dataset_tables(data)


def contents_in_full(data: dict[str, Any]) -> Iterator[list[Any]]:
    """Yields the headings and the rows of each of those tables."""
    for title, (headings, rows) in tables_in_full(data).items():
        yield from ([title, *headings], *rows)


def _whole_table(data: dict[str, Any], kind: str) -> Table:
    keys = list(_KINDS[kind])
    return Table(keys, [[name, *(each[key] for key in keys)] for name, each in data[kind].items()])


def _kinds(data: dict[str, Any]) -> list[str]:
    """Lists what the file holds. A table's one array is left out, since it repeats the series."""
    repeats = data.get("series") and len(data.get("arrays", ())) == 1 and "files" not in data
    return [kind for kind in _KINDS if data.get(kind) and not (repeats and kind == "arrays")]


# Datasets, and estimates from them


def dataset_summary(dataset: dict[str, Any]) -> str:
    returns, dropped = dataset["returns"], sum(dataset["dropped"].values())
    episodes = counted(dataset["episodes"], "episode")
    words = f"{counted(dataset['transitions'], 'transition')} in {episodes}"
    words += f", with a mean return of {figure(returns['mean'], 4)}" if returns else ""
    return words + f"; {counted(dropped, 'row')} left out" * bool(dropped) + "."


def support_summary(data: dict[str, Any]) -> str:
    support = data.get("support", {})
    sizes = [
        f"{size:,.0f} of {support[noun]:,} {noun}"
        for noun in ("episodes", "transitions")
        if (size := support.get(f"effective_{noun}")) is not None and math.isfinite(float(size))
    ]
    return f"Effective sample size: {', '.join(sizes)}." if sizes else ""


def dataset_tables(data: dict[str, Any], overview: bool = True) -> dict[str, Table]:
    found: dict[str, Table] = {}
    if overview and "dataset" in data:
        rows = _dataset_rows(data["dataset"])
        found["dataset"] = Table([""], [list(row) for row in rows.items()])
    if "estimates" in data:
        guessed = data["support"]["probabilities"] == "estimated"
        label = " (estimated behaviour)" * guessed
        found[f"estimates{label}"] = _estimate_table(data, data.get("true", {}))
        for name, metric in data["metrics"].items():
            found[f"metric {_cell(name)}{label}"] = _estimate_table(metric, {})
    return found


def _dataset_rows(dataset: dict[str, Any]) -> dict[str, str]:
    rows = {"episodes": f"{dataset['terminated']:,} terminated, {dataset['truncated']:,} truncated"}
    for name in ("lengths", "returns", "rewards"):
        if spread := dataset[name]:
            rows[name] = (
                f"{span(spread['min'], spread['max'], 4)}, mean {figure(spread['mean'], 4)}"
            )
    rows["observation"] = str(dataset["observation_shape"])
    counts = dataset.get("action_counts", [])
    shares = [f"{a}: {count / dataset['transitions']:.1%}" for a, count in enumerate(counts[:12])]
    rows["actions"] = ", ".join(shares) + ", …" * (len(counts) > 12) or "continuous"
    if "coverage" in dataset:
        rows["coverage"] = coverage_summary(dataset["coverage"])
    rows["action probabilities"] = "logged" if dataset["probabilities"] else "not logged"
    rows["broken transitions"] = f"{dataset['broken']:,}" if dataset["ordered"] else "not in order"
    return rows


def coverage_summary(coverage: dict[str, Any]) -> str:
    states = counted(coverage["states"], "state")
    pairs = f"{coverage['tried']:,} of {coverage['pairs']:,} pairs of a state and an action"
    return f"{pairs} are tried, in {states}"


def why_no_interval(name: str, estimate: dict[str, Any]) -> str | None:
    """Says why an estimate has no interval, or returns None if it has one.

    An older run may have stored an interval for a model's estimate, which does not hold.
    """
    return "model only" if name in _MODEL_ONLY else estimate.get("no_interval")


def interval_text(name: str, estimate: dict[str, Any], digits: int) -> str:
    """Gives an estimate's interval, or why it has none."""
    if why := why_no_interval(name, estimate):
        return f"no interval: {_cell(why)}"
    return span(estimate["low"], estimate["high"], digits) or "no interval"


def _estimate_table(data: dict[str, Any], true: dict[str, Any]) -> Table:
    rows = [
        [
            ESTIMATORS[name],
            each["per"],
            figure(each["value"], 4),
            interval_text(name, each, 4),
            *(
                [figure(true[each["per"]]["value"], 4) if each["per"] in true else ""]
                if true
                else []
            ),
            figure(data["logged"][each["per"]], 4),
        ]
        for name, each in data["estimates"].items()
    ]
    return Table(["per", "value", "90% interval", *["true"] * bool(true), "logged"], rows)


# Comparisons


def side_name(runs: list[str]) -> str:
    return runs[0] + (f" and {len(runs) - 1} more" if len(runs) > 1 else "")


def _comparison_facts(data: dict[str, Any]) -> str:
    returns = data["curves"].get("return", {})
    ends = [f"{figure(end['mean'], 4)} {side}" for side, end in returns.items() if end]
    sentences = [f"The return ends at {' and '.join(ends)}."] if ends else []
    sentences += [f"{s.title()}: {printable(side_name(data[s]))}" for s in _SIDES]
    return "\n".join(sentences)


def _comparison_tables(data: dict[str, Any]) -> dict[str, Table]:
    def rows(pairs: dict[str, Any], text: Callable[[Any], str]) -> list[list[str]]:
        return [[_cell(name), *(text(pair[s]) for s in _SIDES)] for name, pair in pairs.items()]

    changed, ends = rows(data["settings"], printable), rows(data["curves"], _ending)
    titled = {CHANGED_SETTINGS: changed, "last values": ends}
    return {title: Table([*_SIDES], body) for title, body in titled.items() if body}


def _ending(end: dict[str, Any] | None) -> str:
    if end is None:
        return ""
    mean, ends = figure(end["mean"], 4), span(end["lowest"], end["highest"], 4)
    spread = f" ({ends})" if ends and end["runs"] > 1 else ""
    nonfinite = f", without {end['nonfinite']:,} NaN or ∞" if end["nonfinite"] else ""
    return f"{mean}{spread}{nonfinite}"
