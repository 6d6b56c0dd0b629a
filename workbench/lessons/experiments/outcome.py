"""What an experiment gives: a report, measures, and descriptions of its figures."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.core.findings import Report
from workbench.core.snapshots import Array, Snapshot
from workbench.inspecting.snapshots import RolloutPicture
from workbench.reporting.results import Table


@dataclass(frozen=True)
class Trace:
    """One series of a chart."""

    label: str
    x: Array
    y: Array
    style: Literal["line", "dots"] = "line"


@dataclass(frozen=True)
class Chart:
    """The description of one plot. An experiment always gives the same ones, with new values."""

    title: str
    x: str
    y: str
    explain: str
    traces: tuple[Trace, ...]
    log_axes: str = ""
    height: int = 250


@dataclass(frozen=True)
class Outcome:
    """The result of one run of an experiment. The page draws whichever figures it has."""

    report: Report
    summary: str
    measures: dict[str, float]
    charts: tuple[Chart, ...] = ()
    listing: str = ""
    rollout: RolloutPicture | None = None
    has_estimates: bool = False
    """Whether the report's data holds off-policy estimates."""
    tables: dict[str, Table] = field(default_factory=dict)
    """By title."""


@dataclass(frozen=True)
class ExperimentSnapshot(Snapshot):
    """An experiment's snapshot, which has an outcome once it has run."""

    outcome: Outcome | None = None
