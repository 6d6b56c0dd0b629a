"""What a lab gives."""

from dataclasses import dataclass

from workbench.findings import Report
from workbench.settings.labs import Chart
from workbench.settings.pictures import RolloutPicture


@dataclass
class Outcome:
    report: Report
    summary: str
    measures: dict[str, float]
    charts: tuple[Chart, ...] = ()
    listing: str = ""
    rollout: RolloutPicture | None = None
