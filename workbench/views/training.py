"""The Training view. Its curves come from run folders, and from other programs' logs."""

import time
from typing import Any

import panel as pn
from bokeh.models import LegendItem

from workbench.engine.pool import Engine
from workbench.findings import Report
from workbench.runs.folder import REPORT
from workbench.runs.follower import RunFollower
from workbench.settings.snapshots import TrainingSnapshot
from workbench.settings.training import SOLVED_RETURN, TrainSettings
from workbench.views.curve_choice import NO_CURVE, OUR_CURVES, CurveChoice
from workbench.views.curves import CurvePlot
from workbench.views.episode import CartPoleAnimation
from workbench.views.followed_logs import Followed, LogFollower
from workbench.views.job_view import JobView, Verdict
from workbench.views.plots import add_legend, plot_row
from workbench.views.report_pane import headline_of
from workbench.views.run_picker import RunPicker
from workbench.views.text import Text
from workbench.views.watched import progress_of, verdict_of_watched

_POLL_SECONDS = 0.18
_IDLE_SECONDS = 15
_SETTING_ROWS = (
    ("total_steps", "learning_rate"),
    ("num_envs", "rollout_steps"),
    ("epochs", "minibatches"),
    ("gamma", "gae_lambda"),
    ("clip", "entropy_coef"),
    ("value_coef", "max_grad_norm"),
    ("reward_scale", "hidden"),
    ("eval_episodes", "threads"),
    ("anneal",),
)


class TrainingView(JobView):
    question = "Is the agent learning?"
    settings_type = TrainSettings
    runs_unasked = False

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._runs = RunPicker(engine)
        self._return = CurvePlot(OUR_CURVES[0], height=180)
        add_legend(self._return.plot, {"": self._return.line}, side="right")
        self._curves = [CurvePlot(curve, height=148) for curve in OUR_CURVES[1:]]
        self._choice = CurveChoice()
        self._animation = CartPoleAnimation()
        self._stage = pn.Column(self._animation)
        self._episode: object = None
        self._polled_at = 0.0

    def controls(self) -> list[Any]:
        hint = Text(
            "hint",
            "Changing a setting saves the run and prepares a new one. Explained variance falls "
            "once the pole stays up: returns are then all alike, with nothing left to explain.",
        )
        settings = (self.pair(*names) for names in _SETTING_ROWS)
        return [*self._runs.controls, self._choice.control, *settings, hint]

    def figures(self) -> list[Any]:
        plots = [curve.plot for curve in self._curves]
        top = pn.Row(plot_row(self._return.plot), self._stage, sizing_mode="stretch_width")
        return [top, plot_row(*plots[:4]), plot_row(*plots[4:])]

    def progress(self, snapshot: TrainingSnapshot) -> str:
        return f"{snapshot.summary} in this tab"

    def draw(self, snapshot: TrainingSnapshot) -> None:
        """The snapshot only names the folder, which `refresh` follows."""

    def refresh(self) -> None:
        if time.monotonic() - self._polled_at >= _POLL_SECONDS:
            self._polled_at = time.monotonic()
            self._follow_runs()
        super().refresh()

    def verdict(self, snapshot: TrainingSnapshot) -> Verdict:
        run = self._runs.shown
        if run is None and self._runs.problem:
            return "warn", "That run cannot be shown.", self._runs.problem
        if run is None:
            return "open", "Press Run to train.", "Runs started in a terminal appear here too."
        if isinstance(run, LogFollower):
            return _describe_log(run)
        if run.manifest.get("command") == "watch":
            return _describe_watched(run)
        tone, headline, detail = _describe(run)
        whose = "Your run" if run.folder == snapshot.run else "Not this tab's run, but"
        source = f"{whose} {run.folder.name}, on {run.manifest.get('device')}."
        if run.damaged_lines:
            source += f" {run.damaged_lines:,} damaged lines of its metrics were skipped."
        return tone, headline, f"{detail}\n{source} {self._runs.problem}"

    def close(self) -> None:
        self._runs.logs.close()
        super().close()

    def _follow_runs(self) -> None:
        own = getattr(self.job.status.snapshot, "run", None)
        shown_changed, earlier_changed = self._runs.poll(own)
        run, earlier = self._runs.shown, self._runs.earlier
        for plot, curve in zip(
            (self._return, *self._curves), self._choice.curves(run), strict=True
        ):
            switched = curve != plot.curve
            if switched:
                plot.switch_to(curve)
                plot.plot.visible = curve != NO_CURVE or plot is self._return
            if switched or shown_changed or earlier_changed:
                plot.display(run, earlier, redo=switched or earlier_changed)
        if shown_changed or earlier_changed:
            self._name_curves(run, earlier)
        self._stage.visible = run is None or run.manifest.get("command") == "train"
        episode = run.episode if isinstance(run, RunFollower) else None
        if episode is not self._episode:
            self._episode = episode
            self._animation.display(episode or {})

    def _name_curves(self, run: Followed | None, earlier: list[Followed]) -> None:
        legend = self._return.plot.legend[0]
        names = [run.name if run else "", *(other.name for other in earlier)]
        if names != [item.name for item in legend.items]:
            drawn_by = [(self._return.line, None), *((self._return.overlays, i) for i in range(9))]
            legend.items = [
                LegendItem(label={"value": name}, name=name, renderers=[renderer], index=index)
                for name, (renderer, index) in zip(names, drawn_by, strict=False)
            ]


def _describe_log(log: LogFollower) -> Verdict:
    if log.problem:
        return "warn", "That log cannot be shown.", log.problem
    if log.report is None:
        return "open", "Reading the log.", log.name
    tone, headline = headline_of(log.report)
    lines = [finding.message for finding in log.report.findings[:3]]
    growing = (
        "It is growing." if log.seconds_idle < _IDLE_SECONDS else "It is followed if it grows."
    )
    return tone, headline, "\n".join([f"{log.name}: {len(log.series):,} series. {growing}", *lines])


def _describe_watched(run: RunFollower) -> Verdict:
    try:
        report = Report.from_dict(run.document(REPORT))
    except (KeyError, TypeError):
        return "open", "A watched script is starting.", run.folder.name
    tone, headline, _ = verdict_of_watched(report)
    return tone, headline, f"The Debug tab has the details.\n{progress_of(run, report)}"


def _describe(run: RunFollower) -> Verdict:
    status = run.status
    if run.findings and status.get("state") == "failed":
        finding = run.findings[-1]
        return (
            "fail",
            f"Fail ({finding.get('code')}).",
            f"{finding.get('message')} {finding.get('fix')}",
        )
    before, after = status.get("initial_return"), status.get("final_return")
    if isinstance(before, int | float) and isinstance(after, int | float):
        solved = after >= SOLVED_RETURN
        detail = f"Fresh episodes returned {before:.0f} before training and {after:.0f} after."
        goal = f" The goal is {SOLVED_RETURN}."
        return (
            ("pass", "Solved.", detail + goal) if solved else ("warn", "Not solved.", detail + goal)
        )
    last = run.series["return"].last if "return" in run.series else None
    detail = (
        f"Return {last[1]:.0f} at step {last[0]:,.0f}." if last else "No episode has ended yet."
    )
    if status.get("state") == "stopped" or run.seconds_idle > _IDLE_SECONDS:
        return "open", "Not running.", f"{detail} `workbench train --resume RUN` carries a run on."
    return "open", "Learning.", detail
