"""The Training view. Its curves come from run folders, and from other programs' logs."""

import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import panel as pn
import panel_material_ui as pmui
import param
from bokeh.models import LegendItem

from workbench.core.errors import figure
from workbench.core.findings import Report
from workbench.engine.handle import Status
from workbench.engine.pool import Engine
from workbench.inspecting.snapshots import MAX_DRAWN_SERIES
from workbench.learn.ppo.settings import TrainSettings
from workbench.learn.presets import PRESETS
from workbench.learn.settings import RunSettings, TrainingSnapshot
from workbench.runs.folder import REPORT
from workbench.runs.follower import MAX_SERIES, RunFollower
from workbench.runs.record import Record, record_of
from workbench.views.common.curves import NO_CURVE, Curve, CurveChoice, CurvePlot
from workbench.views.common.followed_logs import Followed, LogFollower
from workbench.views.common.form import CONTROL, more_settings
from workbench.views.common.job_view import JobView
from workbench.views.common.plots import add_legend, plot_row, plot_rows
from workbench.views.common.run_picker import RunPicker, legend_labels
from workbench.views.common.stack import Stack
from workbench.views.common.text import Text, Verdict
from workbench.views.common.validity import is_current
from workbench.views.debug.watched_run import progress_of
from workbench.views.export.buttons import job_record
from workbench.views.training.comparison import CompareSwitch, RunComparison
from workbench.views.training.findings import RunFindings
from workbench.views.training.scenes.base import ON_POLICY_CURVES, Scene
from workbench.views.training.scenes.registry import scene_type

_POLL_SECONDS = 0.18
_IDLE_SECONDS = 15
_LEARNING = "Learning."


class TrainingView(JobView):
    """Trains a preset, and draws the curves of its run or of any other run or log."""

    question = "Is the agent learning?"
    settings_type = TrainSettings
    runs_unasked = draws_its_job = False

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._runs, self._guest = RunPicker(engine), engine.guest
        self._preset = pmui.Select(
            label="Preset", value=TrainSettings.preset, options=list(PRESETS), **CONTROL
        )
        self._preset.param.watch(self._choose_preset, "value")
        self._compare = CompareSwitch(engine.guest, self._runs)
        self.linked = {"preset": self._preset, **self._runs.linked, "compare": self._compare}
        self._comparing: RunComparison | None = None
        self._return = CurvePlot(ON_POLICY_CURVES[0], height=180)
        add_legend(self._return.plot, {"": self._return.line}, side="right")
        self._curves = [CurvePlot(curve, height=148) for curve in ON_POLICY_CURVES[1:]]
        self._choice, self._findings = CurveChoice(), RunFindings(engine.guest)
        self._scene = Scene()
        self._beside, self._below = pn.Column(), pn.Column(sizing_mode="stretch_width")
        self._live, self._figures = self._lay_out_curves(), Stack()
        self._figures.show(self._live)
        self._polled_at, self._said = 0.0, ""
        self._own_runs: set[Path] = set()

    def controls(self) -> list[Any]:
        if self._comparing:
            return [self._compare.switch, *self._comparing.controls]
        settings = self.form.asked
        assert isinstance(settings, RunSettings)
        hint = "Changing a setting saves the run and prepares a new one."
        folded = [
            name for name in settings.fields() if name not in (*settings.featured, "seed", "device")
        ]
        return [
            self._compare.switch,
            self._preset,
            *self._rows(settings.featured),
            more_settings(lambda: self._rows(folded)),
            *self._runs.controls,
            self._choice.control,
            Text("hint", f"{hint} {scene_type(settings.preset).hint}"),
        ]

    def banners(self) -> list[Any]:
        return [self._findings.text]

    def figures(self) -> list[Any]:
        return [self._figures]

    def _lay_out_curves(self) -> pn.Column:
        plots = [curve.plot for curve in self._curves]
        top = pn.Row(plot_row(self._return.plot), self._beside, sizing_mode="stretch_width")
        return pn.Column(top, self._below, *plot_rows(plots, 4), sizing_mode="stretch_width")

    def _choose_preset(self, event: Any) -> None:
        self._runs.prefer(event.new)
        self.switch_to(PRESETS[event.new]())

    def _rows(self, names: Sequence[str]) -> list[Any]:
        """Lays out numbers two to a row. The other controls need the whole width."""
        fields, rows = self.form.asked.fields(), []
        for numeric, run in itertools.groupby(names, lambda n: isinstance(fields[n], param.Number)):
            together, size = list(run), 2 if numeric else 1
            rows += [together[i : i + size] for i in range(0, len(together), size)]
        return [self.pair(*row) for row in rows]

    def progress(self, snapshot: TrainingSnapshot) -> str:
        return f"{snapshot.summary} in this tab"

    def draw(self, snapshot: TrainingSnapshot) -> None:
        """Does nothing: the snapshot only names the folder, which `refresh` follows."""

    def refresh(self) -> None:
        if self._runs.choice.is_due or time.monotonic() - self._polled_at >= _POLL_SECONDS:
            self._polled_at = time.monotonic()
            self._follow_runs()
            self._follow_comparison()
        super().refresh()
        is_judged = self._shows_a_choice or is_current(self.job.status)
        is_judged &= not (self._comparing or self._shows_an_earlier_run or self.job.status.problem)
        self._findings.display(self._runs.shown if is_judged else None, self._said)

    def verdict_now(self, status: Status) -> Verdict:
        """Returns the shown run's verdict. Changed files outdate only this tab's own run."""
        if (status.snapshot or self._comparing) and not status.problem and self._shows_a_choice:
            verdict = self.verdict(status.snapshot)
        else:
            verdict = super().verdict_now(status)
        self._said = verdict[2]
        return verdict

    def verdict(self, snapshot: Any) -> Verdict:
        if self._comparing:
            return self._comparing.verdict
        run = self._runs.shown
        if self._runs.choice.problem:
            return self._runs.choice.problem
        if run is None:
            others = "that the host shares" if self._guest else "started in a terminal"
            return "open", "Press Run to train.", f"Runs {others} appear here too."
        if isinstance(run, LogFollower):
            return _describe_log(run)
        if run.manifest.get("command") == "watch":
            return _describe_watched(run)
        tone, headline, detail = _describe(run)
        warned = [str(f.get("code")) for f in run.findings if f.get("severity") == "warning"]
        if warned and tone == "pass":
            tone, detail = (
                "warn",
                f"{detail} It has a warning ({', '.join(dict.fromkeys(warned))}).",
            )
        whose = "Your run"
        if self._shows_an_earlier_run:
            whose, tone, headline = "The curves are of", "open", "Press Run to train."
            detail = "Nothing has run with these settings yet."
        elif run.folder != snapshot.run:
            whose, headline = "It is", f"Not this tab's run. {headline}"
        elif headline == _LEARNING and self.job.status.state == "paused":
            headline = "Paused."
        source = f"{whose} {run.folder.name}, on {run.manifest.get('device')}."
        if len(run.series) >= MAX_SERIES:
            source += f" Only its first {MAX_SERIES} series are read."
        if run.damaged_lines:
            source += f" {run.damaged_lines:,} damaged lines of its metrics were skipped."
        return tone, headline, f"{detail}\n{source}"

    def record(self) -> Record | None:
        if self._comparing:
            return self._comparing.record()
        if self._shows_an_earlier_run or not (self._shows_a_choice or is_current(self.job.status)):
            return job_record(self.job.status)
        run = self._runs.shown
        if isinstance(run, LogFollower) and run.report:
            return Record(run.name, run.report)
        return record_of(run) if isinstance(run, RunFollower) else None

    def close(self) -> None:
        self._runs.logs.close()
        super().close()

    @property
    def _shows_a_choice(self) -> bool:
        """Whether the visitor has chosen to look at something other than this tab's run."""
        own = getattr(self.job.status.snapshot, "run", None)
        is_own = own and own == getattr(self._runs.shown, "folder", None)
        return bool(self._comparing) or not (self._runs.is_automatic or is_own)

    @property
    def _shows_an_earlier_run(self) -> bool:
        """Whether the curves are left over from settings that this tab had before."""
        folder = getattr(self._runs.shown, "folder", None)
        is_own = folder == getattr(self.job.status.snapshot, "run", None)
        return self._runs.is_automatic and folder in self._own_runs and not is_own

    def _follow_runs(self) -> None:
        if own := getattr(self.job.status.snapshot, "run", None):
            self._own_runs.add(own)
        shown_changed, earlier_changed = self._runs.poll(own)
        run, earlier = self._runs.shown, self._runs.earlier
        curves = self._choice.curves(run, self._show_scene(run, shown_changed or earlier_changed))
        for plot, curve in zip((self._return, *self._curves), curves, strict=True):
            switched = curve != plot.curve
            if switched:
                plot.switch_to(curve)
                plot.plot.visible = curve != NO_CURVE or plot is self._return
            if switched or shown_changed or earlier_changed:
                plot.display(run, earlier)
        if shown_changed or earlier_changed:
            self._name_curves(run, earlier)

    def _follow_comparison(self) -> None:
        if (comparing := self._compare.poll()) is not self._comparing:
            self._figures.forget(self._comparing)
            self._comparing = comparing
            self._figures.show(comparing or self._live)
            self._lay_out_side()

    def _show_scene(self, run: Followed | None, grew: bool) -> tuple[Curve, ...]:
        """Returns the curves that suit the run."""
        ours = (
            run if isinstance(run, RunFollower) and run.manifest.get("command") == "train" else None
        )
        preset = ours.manifest["settings"].get("preset") if ours else None
        kind = scene_type(preset if run else self._preset.value)
        if type(self._scene) is not kind:
            self._scene, grew = kind(), True
            self._beside.objects, self._below.objects = self._scene.beside(), self._scene.figures()
        self._scene.listed_runs = [entry.folder.name for entry in self._runs.siblings]
        self._scene.earlier = self._runs.earlier
        self._scene.display(ours, grew)
        return self._scene.curves(ours)

    def _name_curves(self, run: Followed | None, earlier: list[Followed]) -> None:
        legend = self._return.plot.legend[0]
        names = legend_labels([run, *earlier])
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
    summary = log.report.summary()
    tone, headline = summary.tone, summary.headline
    lines = [finding.located_message for finding in log.report.findings[:3]]
    is_growing = log.seconds_idle < _IDLE_SECONDS
    if is_growing and tone == "pass":
        tone, headline = "open", "No fault so far."
    growing = "It is growing." if is_growing else "It is followed if it grows."
    if len(log.series) >= MAX_DRAWN_SERIES:
        growing += " No more than these can be drawn, though all are checked."
    lines = [summary.reason, f"{log.name}: {len(log.series):,} series. {growing}", *lines]
    return tone, headline, "\n".join(filter(None, lines))


def _describe_watched(run: RunFollower) -> Verdict:
    try:
        report = Report.from_dict(run.document(REPORT))
    except (KeyError, TypeError):
        return "open", "A watched script is starting.", run.folder.name
    summary = report.summary()
    detail = f"{summary.reason} The Debug tab has the details.".lstrip()
    return summary.tone, summary.headline, f"{detail}\n{progress_of(run, report)}"


def _describe(run: RunFollower) -> Verdict:
    status = run.status
    if errors := [found for found in run.findings if found.get("severity") == "error"]:
        finding = errors[0]
        said = [f"{found.get('message')} {found.get('fix')}" for found in errors[:2]]
        return "fail", f"Fail ({finding.get('code')}).", "\n".join(said)
    before, after = status.get("initial_return"), status.get("final_return")
    finished = status.get("state") == "finished"
    if finished and isinstance(before, int | float) and isinstance(after, int | float):
        detail = (
            f"Fresh episodes returned {figure(before)} before training and {figure(after)} after."
        )
        draws = status.get("audited_draws")
        audit = f" The sampler passed its audit on {draws:,} draws." if type(draws) is int else ""
        if not isinstance(goal := status.get("goal"), int | float):
            return "pass", "Finished.", detail + audit
        detail += f" The goal is {goal:g}.{audit}"
        return ("pass", "Solved.", detail) if after >= goal else ("warn", "Not solved.", detail)
    if finished:
        return "pass", "Finished.", "There was no environment to play fresh episodes in."
    last = run.series["return"].last if "return" in run.series else None
    detail = (
        f"Return {figure(last[1])} at step {last[0]:,.0f}."
        if last
        else "Too few episodes have ended to tell."
    )
    if status.get("state") in ("stopped", "interrupted") or run.seconds_idle > _IDLE_SECONDS:
        return "open", "Not running.", f"{detail} `workbench train --resume RUN` carries a run on."
    return "open", _LEARNING, detail
