"""What changed between two runs, two sets of seeds, or two reports."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.core.errors import InputError
from workbench.core.findings import Finding, Report
from workbench.reporting.results import side_name
from workbench.runs.folder import SCRIPT_COMMANDS
from workbench.runs.record import Record
from workbench.runs.series import ThinnedSeries, aligned

BANDS = "A line is the mean over a side's runs, and its band spans the lowest to the highest."

_GRID = 200
_UNSET = "(none)"

Side = list[Record]


class Band(NamedTuple):
    """One curve's mean and extremes over a side's runs, at the steps that they all have."""

    steps: NDArray[np.float64]
    mean: NDArray[np.float64]
    lowest: NDArray[np.float64]
    highest: NDArray[np.float64]
    runs: int
    nonfinite: int
    """How many of the runs' points were NaN or infinite, and so are not in it."""


@dataclass
class Comparison:
    """Two sides of runs, and the findings that came, went or stayed from one to the other."""

    before: Side
    after: Side

    def __post_init__(self) -> None:
        kinds = sorted({str(record.report.command) for record in (*self.before, *self.after)})
        if len(kinds) > 1 and set(kinds) != {"train", "watch"}:
            raise InputError(
                f"Results of {' and '.join(kinds)} cannot be compared with each other."
            )
        old, new = _findings(self.before), _findings(self.after)
        self.came = [found for key, found in new.items() if key not in old]
        self.stayed = [found for key, found in new.items() if key in old]
        gone = [found for key, found in old.items() if key not in new]
        ran_before = {code for record in self.before for code in record.report.checked}
        self.went: list[Finding] = []
        self.unchecked: list[Finding] = []
        """Earlier findings that are absent, but that a later run could not have shown."""
        for found in gone:
            shown = all(_could_show(run.report, found, ran_before) for run in self.after)
            (self.went if shown else self.unchecked).append(found)

    @property
    def differences(self) -> dict[str, tuple[str, str]]:
        old, new = _conditions(self.before), _conditions(self.after)
        pairs = {name: (old.get(name, _UNSET), new.get(name, _UNSET)) for name in old | new}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    @cached_property
    def bands(self) -> dict[str, tuple[Band | None, Band | None]]:
        before, after = ([*map(self.series_of, side)] for side in (self.before, self.after))
        names = dict.fromkeys(name for run in (*before, *after) for name in run)
        pairs = {name: (_band(before, name), _band(after, name)) for name in names}
        return {name: pair for name, pair in pairs.items() if any(pair)}

    def series_of(self, run: Record) -> dict[str, ThinnedSeries]:
        """Gives a run's series under the later side's names, since an edit moves their lines."""
        names = aligned(run.series, self.after[0].series)
        return {name: run.series[own] for name, own in names.items()}

    def report(self) -> Report:
        """Makes a report whose findings are those that came, so that a new error fails it.

        It cannot pass on a watched run that nobody checked, or while an inconclusive run leaves
        an earlier finding open. The curves of a stopped training run are still worth comparing.
        """

        def last(band: Band | None) -> dict[str, Any] | None:
            if band is None:
                return None
            keys = ("step", "mean", "lowest", "highest")
            ends = {key: float(column[-1]) for key, column in zip(keys, band[:4], strict=True)}
            return ends | {"runs": band.runs, "nonfinite": band.nonfinite}

        def sides(before: Any, after: Any) -> dict[str, Any]:
            return {"before": before, "after": after}

        data = sides(*([record.name for record in side] for side in (self.before, self.after)))
        for change in ("came", "went", "stayed", "unchecked"):
            data[change] = [asdict(found) for found in getattr(self, change)]
        data["settings"] = {name: sides(*pair) for name, pair in self.differences.items()}
        data["curves"] = {name: sides(*map(last, pair)) for name, pair in self.bands.items()}
        device = str(self.after[0].report.device)
        target = f"{side_name(data['before'])} → {side_name(data['after'])}"
        report = Report("compare", target, device, list(self.came), data=data)
        judged = (
            run for run in self.after if self.unchecked or run.report.command in SCRIPT_COMMANDS
        )
        if unsure := next((run for run in judged if run.report.verdict == "inconclusive"), None):
            report.reason = f"{unsure.name} is inconclusive. {unsure.report.reason}"
        return report


def _could_show(report: Report, found: Finding, ran_before: set[str]) -> bool:
    """Whether that run would have the finding, if its fault were still there."""
    # A profile makes its checks early, and Ctrl-C is a usual way to end one.
    ended = ("finished", "interrupted") if report.command == "profile" else ("finished",)
    if not report.conclusive or report.data.get("state", "finished") not in ended:
        return False
    step, steps = found.evidence.get("optimizer_step"), report.data.get("steps")
    if isinstance(step, int) and isinstance(steps, int) and steps <= step:
        return False
    dropped = report.checked and found.code in ran_before and found.code not in report.checked
    return not (dropped or found.code in report.not_checked)


def apart_from_seed(settings: Mapping[str, Any]) -> str:
    """Gives a key that is equal for all seeds of one experiment."""
    return str(sorted((name, str(value)) for name, value in settings.items() if name != "seed"))


def split_by_settings(records: list[Record]) -> tuple[Side, Side]:
    """Sorts runs into two sides. Those that differ only in their seed go together."""
    groups: dict[str, Side] = {}
    for record in records:
        groups.setdefault(apart_from_seed(record.settings), []).append(record)
    if len(groups) != 2:
        raise InputError(
            f"Apart from seeds, these {len(records)} have {len(groups)} sets of settings, not two. "
            "Give two arguments: each may be a folder of runs, or a pattern in quotes."
        )
    before, after = groups.values()
    return before, after


def _findings(side: Side) -> dict[Any, Finding]:
    """Keys a side's findings by code and subject, since lines move and counts change."""
    seen: dict[Any, tuple[Finding, set[int]]] = {}
    for number, record in enumerate(side):
        for found in record.report.findings:
            about = [str(found.evidence.get(key)) for key in ("source", "array", "series")]
            seen.setdefault((found.code, found.severity, *about), (found, set()))[1].add(number)
    if len(side) == 1:
        return {key: found for key, (found, _) in seen.items()}
    return {
        key: replace(found, message=f"In {len(runs)} of {len(side)} runs: {found.message}")
        for key, (found, runs) in seen.items()
    }


def _conditions(side: Side) -> dict[str, str]:
    values: dict[str, dict[str, None]] = {}
    for record in side:
        versions = {f"version of {name}": version for name, version in record.versions.items()}
        known = {"target": record.report.target, "ran on": record.report.device}
        known |= record.settings | versions
        if isinstance(words := known.get("arguments"), list):
            known["arguments"] = shlex.join(map(str, words)).removeprefix("-- ")
        for name, value in known.items():
            values.setdefault(name, {})[_UNSET if value in (None, "", []) else str(value)] = None
    return {
        name: ", ".join(sorted(seen, key=lambda v: (len(v), v))) for name, seen in values.items()
    }


def _band(side: list[dict[str, ThinnedSeries]], name: str) -> Band | None:
    series = [run[name] for run in side if name in run]
    curves, nonfinite = (each.points() for each in series), sum(each.nonfinite for each in series)
    arrays = [np.array(points, dtype=np.float64).T for points in curves if points]
    if not arrays:
        return None
    first, last = max(x[0] for x, _ in arrays), min(x[-1] for x, _ in arrays)
    if first > last:
        return None
    steps = np.unique(np.concatenate([x[(x >= first) & (x <= last)] for x, _ in arrays]))
    if len(steps) > _GRID and len(arrays) > 1:
        steps = np.linspace(first, last, _GRID)
    values = np.array([np.interp(steps, x, y) for x, y in arrays])
    return Band(steps, values.mean(0), values.min(0), values.max(0), len(arrays), nonfinite)
