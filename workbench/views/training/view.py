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

from workbench.core.errors import InputError
from workbench.core.settings import Settings
from workbench.engine.handle import Status
from workbench.engine.pool import Engine
from workbench.engine.quota import Account, admit
from workbench.learn.ppo.settings import TrainSettings
from workbench.learn.presets import PRESETS
from workbench.learn.settings import RunSettings, TrainingSnapshot
from workbench.reporting.run_keys import run_key
from workbench.runs.folder import SCRIPT_COMMANDS
from workbench.runs.follower import MAX_SERIES, RunFollower
from workbench.runs.record import Record, record_of
from workbench.views.common.curves import NO_CURVE, Curve, CurveChoice, CurvePlot
from workbench.views.common.followed_logs import Followed, LogFollower
from workbench.views.common.form import CONTROL, more_settings
from workbench.views.common.linked import Linked
from workbench.views.common.plots import add_legend, plot_row, plot_rows
from workbench.views.common.run_picker import RunPicker, legend_labels
from workbench.views.common.run_view import RunView
from workbench.views.common.saved_run import SavedRun
from workbench.views.common.stack import Stack
from workbench.views.common.text import Text, Verdict
from workbench.views.common.validity import WITHHELD, is_current
from workbench.views.export.buttons import job_record
from workbench.views.training.comparison import CompareSwitch, RunComparison
from workbench.views.training.findings import RunFindings
from workbench.views.training.scenes.base import ON_POLICY_CURVES, Scene
from workbench.views.training.scenes.on_policy import RolesScene
from workbench.views.training.scenes.registry import scene_type
from workbench.views.training.verdicts import describe_log, describe_training, describe_watched

_POLL_SECONDS = 0.18
_OPEN = "Open this run"
_NONE, _NEXT = "none", "next"
"""A link's `mine` while the tab has no run. With `next`, the one that is shown was its last."""


class TrainingView(RunView):
    """Trains a preset, and draws the curves of its run or of any other run or log."""

    question = "Is the agent learning?"
    settings_type = TrainSettings
    draws_its_job = False

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._runs, self._guest = RunPicker(engine), engine.guest
        self._preset = pmui.Select(
            label="Preset", value=TrainSettings.preset, options=list(PRESETS), **CONTROL
        )
        self._preset.param.watch(self._choose_preset, "value")
        self._compare = CompareSwitch(engine.guest, self._runs)
        self.linked = {
            "preset": self._preset,
            "mine": Linked(self._name_mine, self._open_mine),
            **self._runs.linked,
            "compare": self._compare,
            "curves": Linked(lambda: self._curve_choice.value, self._choose_curves),
            "role": Linked(lambda: getattr(self._scene, "role", ""), self._choose_role),
        }
        self._open = pmui.Button(
            label=_OPEN, size="small", visible=False, on_click=self._open_shown, margin=(4, 10)
        )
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
        self._last_live: Path | None = None
        """The run that "Mine" leads back to, after a look at saved ones."""
        self._earlier: Path | None = None
        """The run that this tab had before its settings changed."""
        self._only_shows = ""
        """A link's `mine`, until its `run` has been chosen."""
        self._why_not_opened: dict[Path, str] = {}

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
        return [self._open, self._findings.text]

    def figures(self) -> list[Any]:
        return [self._figures]

    def _lay_out_curves(self) -> pn.Column:
        plots = [curve.plot for curve in self._curves]
        top = pn.Row(plot_row(self._return.plot), self._beside, sizing_mode="stretch_width")
        return pn.Column(top, self._below, *plot_rows(plots, 4), sizing_mode="stretch_width")

    def _choose_preset(self, event: Any) -> None:
        self._runs.prefer(event.new, keeps_the_choice=self._is_opening)
        self.switch_to(PRESETS[event.new]())

    def show_settings(self, settings: RunSettings) -> None:
        admit(Account(self._guest), settings, typed=True)
        self._preset.value = settings.preset
        self.form.fill(settings.values())

    def configure(self, settings: Settings) -> None:
        if not self._is_opening:
            self._earlier, self._last_live = self.folder or self._earlier, None
        super().configure(settings)

    def _rows(self, names: Sequence[str]) -> list[Any]:
        """Lays out numbers two to a row. The other controls need the whole width."""
        fields, rows = self.form.asked.fields(), []
        for numeric, run in itertools.groupby(names, lambda n: isinstance(fields[n], param.Number)):
            together, size = list(run), 2 if numeric else 1
            rows += [together[i : i + size] for i in range(0, len(together), size)]
        return [self.pair(*row) for row in rows]

    def progress(self, snapshot: TrainingSnapshot) -> str:
        return snapshot.summary + " in this tab" * self._shows_another_run

    def draw(self, snapshot: TrainingSnapshot) -> None:
        """Does nothing: the snapshot only names the folder, which `refresh` follows."""

    def refresh(self) -> None:
        self._follow_job()
        if is_due := self._runs.choice.is_due:
            self._follow_choice()
        is_due |= self.folder != self._runs.own
        if is_due or time.monotonic() - self._polled_at >= _POLL_SECONDS:
            self._polled_at = time.monotonic()
            self._follow_runs()
            self._follow_comparison()
            self._open.visible = self._shows_a_run_to_open and not self._comparing
            # A report leaves out a status that is not of the run which it is about.
            self._status.set_classes(*[WITHHELD] * self._shows_another_run)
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
            return describe_log(run)
        if run.manifest.get("command") in SCRIPT_COMMANDS:
            return describe_watched(run)
        tone, headline, detail = describe_training(run)
        warned = [str(f.get("code")) for f in run.findings if f.get("severity") == "warning"]
        if warned and tone == "pass":
            tone, detail = (
                "warn",
                f"{detail} It has a warning ({', '.join(dict.fromkeys(warned))}).",
            )
        whose, advice = "Your run", self.how_to_go_on(self.job.status)
        if self._shows_an_earlier_run:
            whose, tone, headline = "The curves are of", "open", "Press Run to train."
            detail, advice = "Nothing has run with these settings yet.", ""
        elif run.folder != self.folder:
            whose, headline = "It is", f"Not this tab's run. {headline}"
            advice = f"{_OPEN} for its settings, and to control it." * self._open.visible
            advice = self._why_not_opened.get(run.folder, advice)
        detail = f"{detail} {advice}".rstrip()
        entry = self._runs.choice.entry
        whose += f" “{entry.name}”," if entry and entry.is_renamed else ""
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
        is_own = self.folder and self.folder == self._shown_folder
        return bool(self._comparing) or not (self._runs.is_automatic or is_own)

    @property
    def _shown_folder(self) -> Path | None:
        return self._runs.shown.folder if self._runs.shown else None

    @property
    def _shows_an_earlier_run(self) -> bool:
        """Whether the curves are left over from settings that this tab had before."""
        return not self.folder and self._earlier is not None and self._earlier == self._shown_folder

    @property
    def _shows_another_run(self) -> bool:
        """Whether the verdict is of something other than the job that the status line is of."""
        is_other = self._shown_folder not in (None, self.folder) and not self._shows_an_earlier_run
        return bool(self._comparing) or is_other

    @property
    def _shows_a_run_to_open(self) -> bool:
        entry = self._runs.choice.entry
        if not entry or entry.command != "train" or entry.folder in self._why_not_opened:
            return False
        return entry.folder != self.folder and self._engine.may_resume(entry.folder)

    @property
    def _curve_choice(self) -> CurveChoice:
        return self._comparing.curve_choice if self._comparing else self._choice

    def _choose_curves(self, names: str) -> None:
        self._follow_comparison()
        self._curve_choice.value = names

    def _choose_role(self, name: str) -> None:
        if isinstance(self._scene, RolesScene):
            self._scene.role = name

    def _name_mine(self) -> str:
        """Names this tab's run for a link, unless that is the one shown, which `run` names."""
        if self.folder:
            return "" if self.folder == self._shown_folder else run_key(self.folder)
        if self._shows_an_earlier_run:
            return _NEXT
        return _NONE if self._shows_a_run_to_open else ""

    def _open_mine(self, text: str) -> None:
        if text in (_NONE, _NEXT):
            self._only_shows = text
        else:
            self.open_by_key(text)

    def _open_shown(self, _: object) -> None:
        self._runs.choice.value = self._runs.choice.value

    def _follow_choice(self) -> None:
        """Opens a training run that is chosen, so that status, settings and buttons are its own."""
        choice = self._runs.choice
        entry = choice.runs.find(choice.chosen) if choice.chosen else None
        only_shows, self._only_shows = self._only_shows, ""
        if entry and only_shows:
            self._earlier = entry.folder if only_shows == _NEXT else None
        elif entry and entry.command == "train":
            self._try_to_open(entry.folder)
        elif not choice.chosen and self._last_live:
            self._try_to_open(self._last_live)
        elif not choice.chosen and self.folder:
            self.leave_run()

    def _try_to_open(self, folder: Path) -> None:
        try:
            if folder != self.folder and self._engine.may_resume(folder):
                self.open_run(folder)
        except InputError as error:
            why = "It names files on the server." if self._guest else str(error)
            self._why_not_opened[folder] = f"It cannot be resumed here. {why}"

    def _follow_runs(self) -> None:
        if not isinstance(self.job, SavedRun):
            self._last_live = self.folder
        shown_changed, earlier_changed = self._runs.poll(self.folder)
        run, earlier = self._runs.shown, self._runs.earlier
        ours = self._show_scene(run, shown_changed or earlier_changed)
        # A script that crashed at once has no curves, and must not hide those of its overlays.
        is_bare = run and not run.series and run.manifest.get("command") in SCRIPT_COMMANDS
        leading = next((each for each in earlier if is_bare and each.series), run)
        curves = self._choice.curves(leading, ours)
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
            self._beside.visible = bool(self._beside.objects)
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
