"""The Timing tab's section that races samplers and environments."""

from collections.abc import Iterator
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.snapshots import counted, duration
from workbench.engine.pool import Engine
from workbench.reporting.html import brief_cards, table
from workbench.reporting.summary import Tone
from workbench.timing.contest.standing import ContestSnapshot
from workbench.timing.results import TimingSnapshot
from workbench.timing.settings import (
    OURS,
    TimingSettings,
)
from workbench.views.chooser.controls import MODE_BUTTONS
from workbench.views.chooser.view import SubjectView
from workbench.views.common.form import FULL_WIDTH
from workbench.views.common.plot_data import Column, Series, saves_as
from workbench.views.common.plots import (
    plot_row,
)
from workbench.views.common.sweep_plots import (
    STATISTICS,
    Sweep,
    SweepPlot,
    our_sweeps,
    sweeps_of,
    time_columns,
)
from workbench.views.common.text import Text, Verdict
from workbench.views.visitors import is_local

_DETAILS = "Every timing"
_ENV_HELP = "Give `file.py:factory`, a Gymnasium id such as `Acrobot-v1`, or a built-in name."
_SAMPLER, _ENVIRONMENT = "A sampler", "An environment"
_HOW = (
    "Contenders take turns. Dots are medians and whiskers quartiles. The first call, which "
    "compiles or loads, and a warm-up are not counted.\n\n`Categorical` and `multinomial` are "
    "torch's own samplers; a cumsum compares a uniform number with each row's running sum."
)
_COLUMNS = {
    "Ours is": "The ratio of the two median times, for the same work in the same run.",
    "Median": "The middle of the timed rounds, which one slow round does not move.",
    "Quartiles": "Half of the rounds took between these two times.",
    "First call": "The first call also compiles or loads, so it is kept out of the median.",
}


class TimingView(SubjectView):
    """Plots the times of the chosen subject, or of our kernels, beside their peers'."""

    question = "How fast is it, beside what you would otherwise use?"
    settings_type = TimingSettings
    runs_unasked = False

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, exclusive=is_local())
        self._kind = pmui.RadioButtonGroup(
            label="What to time?",
            options=[_SAMPLER, _ENVIRONMENT],
            value=_SAMPLER,
            size="small",
            sx=MODE_BUTTONS,
            **FULL_WIDTH,
        )
        self._laid_out: object = None
        self._left_env = ""
        """What was in the environment's field when a sampler was chosen instead."""
        self._kind.param.watch(self._switch, "value")
        self._plots, self._sweeps = pn.Column(sizing_mode="stretch_width"), list[SweepPlot]()
        self._bar = pmui.LinearProgress(value=0, sizing_mode="stretch_width", margin=(4, 8))
        self._findings = Text("brief")
        self._comparisons, self._details = Text("comparisons"), Text("details")
        self._timed: TimingSnapshot | None = None
        saves_as(self._comparisons, self._comparison_series)
        saves_as(self._details, self._detail_series)
        self._lay_out_plots(our_sweeps())

    def controls(self) -> list[Any]:
        is_env, has_a_subject = self._laid_out = self._mode()
        rows: list[Any] = [self.form.widgets["env"] if is_env else self.chooser]
        rows += [self.pair("threads", "rounds")]
        if is_env:
            rows += [self.pair("max_elements")]
        elif has_a_subject:
            rows += [self.pair("max_elements"), self.pair("shape")]
        else:
            rows += [self.pair("max_elements", "ppo_seeds"), self.pair("samplers", "cartpole")]
        return [self._kind, *rows, Text("hint", _HOW)]

    def figures(self) -> list[Any]:
        return [self._bar, self._findings, self._plots, self._comparisons, self._details]

    def write_the_choice(self) -> bool:
        if self.form.shown("env"):  # A link may have set it.
            self._kind.value = _ENVIRONMENT
        is_env = self._kind.value == _ENVIRONMENT
        self.chooser.editor.visible = not is_env
        if not is_env:
            return super().write_the_choice()
        named = self.form.shown("env").strip()
        self.form.object_to("" if named else f"Name the environment. {_ENV_HELP}")
        return False

    def refresh(self) -> None:
        super().refresh()
        if self._laid_out not in (None, self._mode()):
            self.form.forget_errors("shape", "ppo_seeds")
            self._lay_out_side()

    def progress(self, snapshot: TimingSnapshot) -> str:
        return " · ".join(filter(None, [snapshot.summary, counted(snapshot.threads, "CPU thread")]))

    def verdict(self, snapshot: TimingSnapshot) -> Verdict:
        if self.job.exclusive:
            conditions = "Timings are taken with all other jobs paused."
        else:
            conditions = "Contended: other jobs keep running, because only the host may pause them."
        report, is_paused = snapshot.report, self.job.status.state == "paused"
        if isinstance(snapshot, ContestSnapshot):
            return self._contest_verdict(snapshot, conditions, is_paused)
        if not snapshot.results:
            how = " To race your own sampler, choose Your file or Editor." * is_paused
            return "open", "Press Run to time." if is_paused else "Timing.", conditions + how
        notes = [*(finding.message for finding in report.findings), *report.not_checked.values()]
        clean = self.job.exclusive and not notes
        tone: Tone = "warn" if not clean else "pass" if report.conclusive else "open"
        words = [report.reason, conditions, *notes, *report.data["notes"]]
        return tone, "Timed.", " ".join(filter(None, words))

    def draw(self, snapshot: TimingSnapshot) -> None:
        standing = snapshot.standing if isinstance(snapshot, ContestSnapshot) else None
        self._bar.value = round(100 * snapshot.progress)
        findings = snapshot.report.summary().findings if standing else []
        self._findings.show_elements(*brief_cards(findings))
        self._lay_out_plots(sweeps_of(standing) if standing else our_sweeps(snapshot.results))
        before, self._timed = self._timed, snapshot
        if before and before.results == snapshot.results and snapshot.results:
            return
        for sweep in self._sweeps:
            sweep.display(snapshot.results)
        label = snapshot.device + ("" if self.job.exclusive else ", contended")
        if standing:
            headings, rows = standing.table()
            title = f"{standing.label} on {label}"
            self._comparisons.show_elements(table(title, ["Work", *headings], rows))
        else:
            speed_ups = (
                (c.work, duration(c.ours.median), c.rival, duration(c.theirs.median), c.speed)
                for c in snapshot.comparisons
            )
            headings = ["Work", "Ours", "Against", "Theirs", "Ours is"]
            title = f"Speed-ups on {label}"
            self._comparisons.show_elements(table(title, headings, speed_ups, _COLUMNS))
        timings = (
            (r.work, t.contender, t.device, duration(t.median), t.quartiles, duration(t.first_call))
            for r in snapshot.results
            for t in r.timings
        )
        headings = ["Work", "Contender", "On", "Median", "Quartiles", "First call"]
        self._details.show_elements(table(_DETAILS, headings, timings, _COLUMNS))

    def _contest_verdict(
        self, snapshot: ContestSnapshot, conditions: str, is_paused: bool
    ) -> Verdict:
        standing, tone = snapshot.standing, snapshot.report.summary().tone
        if not standing.finished:
            doing = "Press Run to time" if is_paused else "Timing"
            fault = f"It {standing.fault}. " * bool(standing.fault)
            return tone, f"{doing} {standing.name}.", fault + conditions
        if tone != "fail" and (standing.fault or not self.job.exclusive):
            tone = "warn"
        return tone, standing.answer, "\n" + " ".join([*standing.notes, conditions])

    def _mode(self) -> tuple[bool, bool]:
        """Whether an environment is to be timed, and whether anything but our kernels is."""
        is_own = bool(self.chooser.value) or self.form.shown("sampler") != OURS
        return self._kind.value == _ENVIRONMENT, is_own

    def _switch(self, event: Any) -> None:
        if event.new == _SAMPLER:
            self._left_env = self.form.shown("env")
            self.form.submit({"env": ""}, objection="The sampler is being chosen.")
        elif not self.form.shown("env"):
            self.form.fill({"env": self._left_env})

    def _lay_out_plots(self, sweeps: list[Sweep]) -> None:
        if sweeps != [each.sweep for each in self._sweeps]:
            self._sweeps, self._timed = [*map(SweepPlot, sweeps)], None
            self._plots.objects = [plot_row(*(each.plot for each in self._sweeps))]

    def _comparison_series(self) -> Iterator[Series]:
        """Yields each ratio of the first table. Their times are in the second."""
        timed = self._timed
        pairs = [(c.work, c.ours, c.theirs) for c in timed.comparisons] if timed else []
        if isinstance(timed, ContestSnapshot):
            for row, result in enumerate(timed.results):
                column = Column(f"{result.work}: not timed", "", [result.untimed])
                yield Series("Speed-ups", timed.standing.label, [column], first_row=row)
            raced = (result for result in timed.results if not result.untimed)
            pairs = [(r.work, r.timings[0], other) for r in raced for other in r.timings[1:]]
        for row, (work, own, other) in enumerate(pairs):
            ratio = [other.median / own.median]
            column = Column(f"against {other.contender}", "times as fast", ratio)
            yield Series(
                "Speed-ups", own.contender, [column], [work], "work", own.device, None, row
            )

    def _detail_series(self) -> Iterator[Series]:
        results = self._timed.results if self._timed else ()
        for row, (work, each) in enumerate((r.work, t) for r in results for t in r.timings):
            columns = time_columns([each], {**STATISTICS, "first_call": "first call"})
            yield Series(_DETAILS, each.contender, columns, [work], "work", each.device, None, row)
