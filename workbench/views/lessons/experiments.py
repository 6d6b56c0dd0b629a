"""The view of each experiment that a lesson can name. A lesson shows its figures, not all of it."""

from typing import Any, ClassVar

import panel as pn

from workbench.auditing.settings import AuditSettings
from workbench.core.errors import InputError
from workbench.core.snapshots import AuditSnapshot
from workbench.engine.pool import Engine
from workbench.learn.on_policy.settings import TrainSettings
from workbench.learn.settings import TrainingSnapshot
from workbench.lessons.experiments import settings as labs
from workbench.lessons.experiments.settings import LabSnapshot
from workbench.reporting.html import finding_cards
from workbench.runs.follower import RunFollower
from workbench.samplers.catalogue import GALLERY
from workbench.views.curves import CurvePlot
from workbench.views.estimate_plots import EstimatePlot
from workbench.views.job_view import JobView
from workbench.views.lessons.charts import ChartPlot
from workbench.views.plots import plot_row
from workbench.views.randomness import RandomnessView
from workbench.views.rollout_plot import RolloutPlot
from workbench.views.sampler import SamplerView
from workbench.views.scenes.base import ON_POLICY_CURVES
from workbench.views.text import Text, Verdict

_CURVES = ("return", "entropy", "kl", "clip_fraction")


class Experiment(JobView):
    question = ""

    def measures(self, snapshot: Any) -> dict[str, float]:
        """Those that `settings/lessons.py` lists, once they are known."""
        return {"draws": snapshot.draws}

    def controls(self) -> list[Any]:
        return []

    def difference(self) -> str:
        """The line in which the chosen sampler differs from a correct one."""
        broken = GALLERY.get(getattr(self.form.asked, "sampler", ""))
        return f"− {broken.right}\n+ {broken.wrong}" if broken else ""


class Sampling(SamplerView, Experiment):
    def measures(self, snapshot: Any) -> dict[str, float]:
        if not snapshot.draws:
            return {}
        error, gap = snapshot.errors[-1], snapshot.softmax_gap
        return {"draws": snapshot.draws, "error": error, "softmax_gap": gap}


class Streams(RandomnessView, Experiment):
    pass


class Auditing(Experiment):
    settings_type = AuditSettings

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._findings = Text("findings")

    def figures(self) -> list[Any]:
        return [self._findings]

    def draw(self, snapshot: AuditSnapshot) -> None:
        self._findings.show_elements(*finding_cards(snapshot.report.summary()))

    def progress(self, snapshot: AuditSnapshot) -> str:
        return f"{snapshot.progress:.0%}"

    def verdict(self, snapshot: AuditSnapshot) -> Verdict:
        if snapshot.progress < 1:
            return "open", "Auditing.", snapshot.summary
        summary = snapshot.report.summary()
        return summary.tone, summary.headline, summary.reason

    def measures(self, snapshot: AuditSnapshot) -> dict[str, float]:
        return {"all_draws": snapshot.report.data["draws"]} if snapshot.progress == 1 else {}


class Training(Experiment):
    settings_type = TrainSettings

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._plots = [
            CurvePlot(curve, 185) for curve in ON_POLICY_CURVES if curve.metric in _CURVES
        ]
        self._run: RunFollower | None = None
        self._earlier: list[RunFollower] = []

    def figures(self) -> list[Any]:
        plots = [curve.plot for curve in self._plots]
        hint = Text("hint", "Blue is this run, and orange your run before it.")
        return [plot_row(*plots[:2]), plot_row(*plots[2:]), hint]

    def draw(self, snapshot: TrainingSnapshot) -> None:
        if snapshot.run and snapshot.run != (self._run and self._run.folder):
            self._earlier = [self._run] if self._run else self._earlier
            try:
                self._run = RunFollower(snapshot.run)
            except InputError:  # Somebody has removed the folder.
                self._run = None
        if self._run and self._run.poll():
            for curve in self._plots:
                curve.display(self._run, self._earlier, redo=True)

    def progress(self, snapshot: TrainingSnapshot) -> str:
        return snapshot.summary

    def verdict(self, snapshot: TrainingSnapshot) -> Verdict:
        report = snapshot.report
        if report.verdict == "fail":
            return "fail", report.summary().headline, report.findings[0].message
        if not report.conclusive:
            return "open", "Learning.", ""
        before, after = report.data["initial_return"], report.data["final_return"]
        return (
            "open",
            "Trained.",
            f"Fresh episodes returned {before:.3g} before and {after:.3g} after.",
        )

    def measures(self, snapshot: TrainingSnapshot) -> dict[str, float]:
        if not (snapshot.report.conclusive and self._run):
            return {}
        seen = {name: [y for _, y in curve.points()] for name, curve in self._run.series.items()}
        found = {
            "final_return": snapshot.report.data["final_return"],
            "largest_kl": max(seen.get("kl", []), default=None),
            "largest_clip_fraction": max(seen.get("clip_fraction", []), default=None),
            "least_entropy": min(seen.get("entropy", []), default=None),
        }
        return {name: value for name, value in found.items() if value is not None}


class Lab(Experiment):
    chart_height: ClassVar[int] = 250

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._listing, self._findings = Text("code"), Text("findings")
        self._charts: list[ChartPlot] = []
        self._holder = pn.Column(sizing_mode="stretch_width")

    def figures(self) -> list[Any]:
        return [self._listing, self._holder, self._findings]

    def draw(self, snapshot: LabSnapshot) -> None:
        """The last result stays until the next one is there."""
        if snapshot.measures:
            self._listing.show(snapshot.listing)
            self._findings.show_elements(*finding_cards(snapshot.report.summary()))
            self.draw_plots(snapshot)

    def draw_plots(self, snapshot: LabSnapshot) -> None:
        if not self._charts:
            self._charts = [ChartPlot(chart, self.chart_height) for chart in snapshot.charts]
            self._holder.objects = [plot_row(*(chart.plot for chart in self._charts))]
        for plot, chart in zip(self._charts, snapshot.charts, strict=True):
            plot.display(chart)

    def progress(self, snapshot: LabSnapshot) -> str:
        return ""

    def verdict(self, snapshot: LabSnapshot) -> Verdict:
        if not snapshot.measures:
            return "open", "Measuring.", ""
        if not snapshot.report.checked:
            return "open", "Measured.", snapshot.summary
        summary = snapshot.report.summary()
        return summary.tone, summary.headline, f"{summary.reason} {snapshot.summary}".strip()

    def measures(self, snapshot: LabSnapshot) -> dict[str, float]:
        return snapshot.measures


class Stopwatch(Lab):
    settings_type, chart_height = labs.StopwatchLab, 330


class Broadcast(Lab):
    settings_type, chart_height = labs.BroadcastLab, 200


class Nan(Lab):
    settings_type, chart_height = labs.NanLab, 170


class Bytes(Lab):
    settings_type = labs.BytesLab


class Squashing(Lab):
    settings_type = labs.SquashingLab


class Returns(Lab):
    settings_type = labs.ReturnsLab

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._rollout = RolloutPlot()
        self._holder.objects = [self._rollout]

    def draw_plots(self, snapshot: LabSnapshot) -> None:
        if snapshot.rollout:
            self._rollout.display(snapshot.rollout)


class Logs(Lab):
    settings_type = labs.LogsLab

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._estimates = EstimatePlot("episode", self.chart_height)
        self._holder.objects = [plot_row(self._estimates.plot)]

    def draw_plots(self, snapshot: LabSnapshot) -> None:
        self._estimates.display(snapshot.report.data)


_LIVE = (Sampling, Streams, Auditing, Training)
_VIEWS: tuple[type[Experiment], ...] = (
    *_LIVE,
    Stopwatch,
    Broadcast,
    Nan,
    Bytes,
    Squashing,
    Returns,
    Logs,
)
VIEW_OF = {view.settings_type: view for view in _VIEWS}
