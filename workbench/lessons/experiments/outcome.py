"""What a lab gives."""

from dataclasses import dataclass

from workbench.core.findings import Report
from workbench.inspecting.snapshots import RolloutPicture
from workbench.lessons.experiments.settings import Chart


@dataclass
class Outcome:
    report: Report
    summary: str
    measures: dict[str, float]
    charts: tuple[Chart, ...] = ()
    listing: str = ""
    rollout: RolloutPicture | None = None
